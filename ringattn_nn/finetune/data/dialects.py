"""Turns of a chat that are not messages with a role and a content, as such messages."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any

from ringattn_nn.finetune.data.chats import USUAL_FIELDS
from ringattn_nn.finetune.data.lines import folded
from ringattn_nn.finetune.data.overrides import FLAGS, RANGES

# A turn that has a question and its answer has one name of each.
QUESTIONS = ("human", "user", "instruction", "prompt", "query", "question", "input")
ANSWERS = ("assistant", "gpt", "bot", "completion", "output", "response", "answer")
SPEAKERS, SPEECH = {"role", "from"}, {"content", "value", "parts", "tool_calls"}
KNOWN_FIELDS = {*SPEAKERS, *SPEECH, *USUAL_FIELDS, *FLAGS, *RANGES}


def is_message(item: Any, may_be_row: bool) -> bool:
    """A table may have a message in each row, and then has other columns too, such as the id of its chat."""
    names = set(map(folded, item)) if isinstance(item, dict) else set()
    return bool(names & SPEAKERS and names & SPEECH) and (names <= KNOWN_FIELDS or not may_be_row)


def as_messages(turn: Any) -> Iterator[Any]:
    """What is of no known dialect comes back as it is."""
    if isinstance(turn, list) and len(turn) == 2:
        turn = {"user": turn[0], "assistant": turn[1]}
    fields = {folded(name): value for name, value in turn.items()} if isinstance(turn, dict) else {}
    questions, answers = ([name for name in names if name in fields] for names in (QUESTIONS, ANSWERS))
    if isinstance(fields.get("parts"), list) and "content" not in fields:
        yield from from_gemini(fields)
    elif questions and len(answers) == 1 and not fields.keys() & SPEAKERS:
        if system := fields.pop("system", None):
            yield {"role": "system", "content": system}
        yield from ({"role": "user", "content": text} for name in questions if (text := fields.pop(name)))
        yield {"role": "assistant", "content": fields.pop(answers[0]), **fields}
    else:
        yield turn


def from_gemini(fields: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Its parts are texts, thoughts, calls, or the results of calls."""
    said, more = [], dict[str, Any]()
    for part in fields.pop("parts"):
        keys = {name.replace("_", "").lower(): value for name, value in part.items()} if isinstance(part, dict) else {}
        if isinstance(result := keys.get("functionresponse"), dict):
            content = json.dumps(result.get("response"), ensure_ascii=False)
            yield {"role": "tool", "name": result.get("name"), "content": content}
        elif isinstance(call := keys.get("functioncall"), dict):
            more.setdefault("tool_calls", []).append({"name": call.get("name"), "arguments": call.get("args") or {}})
        elif keys.get("thought"):
            more["reasoning_content"] = more.get("reasoning_content", "") + str(keys.get("text", ""))
        else:
            said.append(part)
    if said or more:
        yield {"role": "user", **fields, "content": said, **more}
