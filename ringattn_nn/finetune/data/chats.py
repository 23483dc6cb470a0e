"""Chats of the OpenAI and ShareGPT formats, as the messages that a chat template takes."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from typing import Any

from ringattn_nn.finetune.data.lines import DataError, clean, folded, plain_line_ends, shown
from ringattn_nn.finetune.data.overrides import FLAGS, RANGES, Override, overrides_of

Message = dict[str, Any]

ROLES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bot", "ai", "model", "function_call", "tool_call"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "tool_response"), "tool"),
}
USUAL_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")
CALLING_ROLES = ("function_call", "tool_call")
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
USUAL_FIELDS = ("role", "content", "name", "tool_calls", "tool_call_id", *REASONING_FIELDS)
CALL_FIELDS = ("type", "id", "call_id", "index", "function", "name")  # besides its arguments
MEDIA = tuple(kind + ending for kind in ("image", "audio", "video") for ending in ("", "s"))
OVERRIDES = "ringattn_overrides"  # of a message, until it joins a chat
TEXT_PARTS = ("text", "input_text", "output_text")


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    tools: list[dict[str, Any]] | None = None
    prompt_turns: int | None = None  # of a prompt and completion: the messages of the prompt
    is_instruction: bool = False  # an Alpaca row, which has a format of its own for models with no template
    variables: dict[str, Any] = field(default_factory=dict)  # more for the template, such as `documents`
    overrides: dict[int, list[Override]] = field(default_factory=dict)  # by the message's index


def messages_of(items: list[Any], is_version_2: bool) -> list[Message]:
    """A call that follows the assistant's words or another call is part of that turn."""
    messages: list[Message] = []
    for item in items:
        message = message_of(item, is_version_2)
        is_call = "tool_calls" in message and not any(map(message.get, ("content", *REASONING_FIELDS)))
        if is_version_2 or not (is_call and messages and messages[-1]["role"] == message["role"]):
            messages.append(message)
            continue
        turn = messages.pop()
        if (Override(False) in turn.get(OVERRIDES, ())) != (Override(False) in message.get(OVERRIDES, ())):
            raise DataError("a tool call is one turn with the message before it, so both or neither can be trained on")
        messages.append(message | turn | {"tool_calls": [*turn.get("tool_calls", ()), *message["tool_calls"]]})
    return messages


def message_of(item: Any, is_version_2: bool = False) -> Message:
    """Version 2 of the output folder left a message's flags and media to the template."""
    given = item if isinstance(item, dict) else {}
    fields = {folded(name): value for name, value in given.items() if value is not None}
    if "from" in fields and ("value" in fields or "role" not in fields):
        fields["role"] = str(fields.pop("from"))
        fields |= {"content": fields.pop("value")} if "value" in fields else {}
    elif "value" in fields and "content" not in fields:
        fields["content"] = fields.pop("value")
    role = folded(fields["role"]) if isinstance(fields.get("role"), str) else None
    places = ("tool_calls", "function_call", *(["content"] if role in CALLING_ROLES else []))
    calls = calls_of([fields.pop(name, None) for name in places])
    fields |= {name: plain_line_ends(fields[name]) for name in REASONING_FIELDS if isinstance(fields.get(name), str)}
    if calls:
        fields["tool_calls"] = calls
    if not role or not ("content" in fields or calls):
        raise DataError(f'a chat message must look like {{"role": "user", "content": "..."}}, got {shown(item)}')
    texts = texts_of(fields.get("content", ""))
    if not is_version_2:
        if media := next(filter(fields.get, MEDIA), None):
            raise DataError(f"only text can be trained on, but a message has {media!r}; leave out such rows")
        overrides = overrides_of(fields, texts)
        fields = {name: value for name, value in fields.items() if name not in (*FLAGS, *RANGES)}
        fields |= {OVERRIDES: overrides} if overrides else {}
    return fields | {"role": ROLES.get(role, role), "content": clean("".join(texts))}


def calls_of(places: list[Any]) -> list[dict[str, Any]]:
    """A template reads a call's name and arguments, and would write any other form as a call with none."""
    first, *others = [calls for place in places if (calls := objects_of(place, "tool calls"))] or [[]]
    if any(list(map(function_of, calls)) != list(map(function_of, first)) for calls in others):
        raise DataError("a message has different tool calls in two of its fields; keep them in 'tool_calls'")
    for call in first:
        function = function_of(call)
        has_more = any(value and name not in CALL_FIELDS for name, value in (call | function).items())
        if not isinstance(function.get("name"), str) or (has_more and function.get("arguments") is None):
            raise DataError(f'a tool call must look like {{"name": "...", "arguments": {{...}}}}, got {shown(call)}')
    return first


def texts_of(content: Any) -> list[str]:
    if isinstance(content, str):
        return [content]
    if not isinstance(content, list):
        raise DataError(f"a chat message's content must be text, got {shown(content)}")
    parts = [{"text": part} if isinstance(part, str) else part for part in content]
    for part in parts:
        if not (
            isinstance(part, dict) and part.get("type", "text") in TEXT_PARTS and isinstance(part.get("text"), str)
        ):
            raise DataError(
                f"only text can be trained on, but a message has the part {shown(part)}; leave out such rows"
            )
    return [part["text"] for part in parts]


def objects_of(value: Any, what: str) -> list[dict[str, Any]]:
    """Tools or tool calls: a list or a single one, as objects or as JSON text."""
    if isinstance(value, str):
        try:
            value = json.loads(value) if value.strip() else None
        except json.JSONDecodeError as error:
            raise DataError(f"{what} must be JSON, got {shown(value)} ({error.msg})") from error
    if isinstance(value, list):
        return [found for item in value for found in objects_of(item, what)]
    if value is None:
        return []
    if not isinstance(value, dict):
        raise DataError(f'{what} must look like {{"name": "...", ...}}, got {shown(value)}')
    return [value]


def function_of(tool_or_call: dict[str, Any]) -> dict[str, Any]:
    inner = tool_or_call.get("function")
    return inner if isinstance(inner, dict) else tool_or_call


def with_function(tool_or_call: dict[str, Any], **changes: Any) -> dict[str, Any]:
    changed = function_of(tool_or_call) | changes
    return changed if function_of(tool_or_call) is tool_or_call else tool_or_call | {"function": changed}


def with_system(system: Any, messages: list[Message]) -> list[Message]:
    if system is None or not (first := message_of({"role": "system", "content": system}))["content"]:
        return messages
    if messages[0]["role"] != "system":
        return [first, *messages]
    if messages[0]["content"] != first["content"]:
        raise DataError("the column 'system' and the chat's own system message differ; keep one of them")
    return messages


def without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: without_nulls(item) for name, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value
