"""A chat as the model's template writes it: that nothing is missing, and which characters are the assistant's.

Both are found by rendering the chat again with a numbered mark in each of its parts.
"""

from __future__ import annotations

import json
import re
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from jinja2 import TemplateError

from ringattn_nn.finetune.data.chats import REASONING_FIELDS, Chat, Message, function_of, with_function
from ringattn_nn.finetune.data.lines import DataError, shown
from ringattn_nn.finetune.data.overrides import Override

Span = tuple[int, int]  # of characters
Form = Callable[[Chat], Chat]

MARK = "ringattnMark{}x"  # letters and digits pass through tojson and trim
MARKS = re.compile(MARK.format(r"(\d+)"))
GENERATION_TAG = re.compile(r"\{%-?\s*generation\s*-?%\}")
THOUGHT = re.compile(r"(?<=<think>)(?=\s*[^\s<])")
RENDERING_ERRORS = (TemplateError, TypeError, ValueError, LookupError, AttributeError)
ALPACA_HEADINGS = {"system": "", "user": "### Instruction:\n", "assistant": "### Response:\n"}
MANY_ANSWERS = 32
OTHER_TEMPLATE = "Change the data, or pass another template with --chat-template"


class Turn(NamedTuple):
    """How a chat's text ends if the chat is broken off before an answer, and after it."""

    anchor: int  # where both endings start in the whole chat's text
    before: str
    after: str
    limit: int  # the turn must end before this place, which lies in the next message that is not the assistant's


class Template:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer

    def render(self, chat: Chat, add_generation_prompt: bool = False) -> str:
        return self.tokenizer.apply_chat_template(
            chat.messages,
            tools=chat.tools,
            add_generation_prompt=add_generation_prompt,
            tokenize=False,
            **chat.variables,
        )

    def write(self, chat: Chat, only_assistant: bool) -> tuple[str, list[Span] | None]:
        """The text, and the spans to train on; None stands for all of it."""
        form = self.form_for(chat)
        try:
            text, spans = self.write_with_spans(chat, form) if only_assistant else (self.render(form(chat)), None)
            return text, self.overridden(chat, form, text, spans) if chat.overrides else spans
        except DataError:
            raise
        except RENDERING_ERRORS as error:
            raise DataError(f"the chat template refuses this chat or its first turns: {error}") from error

    def form_for(self, chat: Chat) -> Form:
        """Templates differ in how they want tool calls and contents. The first form that loses nothing is used."""
        marked, parts = with_every_part_marked(chat)
        drops, refusals = [], []
        for form in FORMS:
            try:
                written = self.render(form(marked))
            except RENDERING_ERRORS as error:
                refusals.append(f"refuses this chat: {error}")
                continue
            found = set(map(int, MARKS.findall(written)))
            if lost := [part for number, part in enumerate(parts) if number not in found]:
                drops.append(f"drops {lost[0]}")
            elif form is not with_content_in_parts or "[{'type': 'text'" not in written:  # else it printed the list
                return form
        raise DataError(f"the chat template {[*drops, *refusals][0]}. {OTHER_TEMPLATE}")

    def write_with_spans(self, chat: Chat, form: Form) -> tuple[str, list[Span]]:
        answers = [index for index, message in enumerate(chat.messages) if message["role"] == "assistant"]
        trained = [i for i in answers if i >= (chat.prompt_turns or 0) and chat.messages[i].get("weight") != 0]
        trained = [index for index in trained if Override(False) not in chat.overrides.get(index, ())]
        source = self.tokenizer.get_chat_template(None, chat.tools)
        if trained == answers and GENERATION_TAG.search(source):
            from transformers.utils.chat_template_utils import render_jinja_template  # `--help` must not need it

            chat, names = form(chat), self.tokenizer.special_tokens_map | chat.variables
            render: Any = render_jinja_template  # its annotation leaves out the spans that it returns
            [text], [spans] = render(
                [chat.messages], chat.tools, chat_template=source, return_assistant_tokens_mask=True, **names
            )
            return text, spans
        text = self.render(form(chat))
        return text, self.spans_of_answers(chat, form, text, trained)

    def spans_of_answers(self, chat: Chat, form: Form, text: str, answers: list[int]) -> list[Span]:
        prompts = [index for index, message in enumerate(chat.messages) if message["role"] != "assistant"]
        length, turns = self.turns(with_ends_marked(chat, prompts), form, answers)
        if length != len(text):  # the marks have changed what the template does
            _, turns = self.turns(chat, form, answers)
        return [self.span_of(chat.messages, index, text, turns[index]) for index in answers]

    def overridden(self, chat: Chat, form: Form, text: str, spans: list[Span] | None) -> list[Span]:
        """With what messages say of themselves. A whole answer is its turn, and any other message its content."""
        is_trained = np.full(len(text), spans is None)
        for start, end in spans or ():
            is_trained[start:end] = True
        answers, in_content = {}, []
        for index, overrides in chat.overrides.items():
            for flag, characters in overrides:
                if characters is None and chat.messages[index]["role"] == "assistant":
                    answers[index] = flag
                elif content := chat.messages[index]["content"]:
                    in_content.append((index, flag, characters or (0, len(content))))
        turns = self.spans_of_answers(chat, form, text, list(answers)) if answers else []
        for (start, end), flag in zip(turns, answers.values(), strict=True):
            is_trained[start:end] = flag
        indices = {index for index, _, _ in in_content}
        _, ends = self.anchors(with_ends_marked(chat, indices), form)
        places = {index: places_of(chat.messages, index, text, ends.get(MARK.format(index), 0)) for index in indices}
        for index, flag, characters in in_content:
            start, end = (places[index][offset] for offset in characters)
            if start < end:  # a space belongs to the token after it
                is_trained[start - (text[start - 1 : start] == " ") : end - (text[end - 1] == " ")] = flag
        edges = np.flatnonzero(np.diff(is_trained, prepend=False, append=False)).tolist()
        return list(zip(edges[::2], edges[1::2], strict=True))

    def anchors(self, marked: Chat, form: Form) -> tuple[int, dict[str, int]]:
        """The length of the text without marks, and where in it each mark stood."""
        whole, anchors, removed = self.render(form(marked)), {}, 0
        for mark in MARKS.finditer(whole):
            anchors[mark[0]] = mark.start() - removed
            removed += len(mark[0])
        return len(whole) - removed, anchors

    def turns(self, marked: Chat, form: Form, answers: list[int]) -> tuple[int, dict[int, Turn]]:
        """The length of the text without marks, and the turn of each answer.

        A template may write the start of a chat differently once more follows: it drops thoughts, or moves the system
        prompt. So an ending starts at the last mark, which closes the last message that is not the assistant's.
        """
        length, anchors = self.anchors(marked, form)
        limits = [*sorted(anchors.values()), length + 1]

        def ending(messages: list[Message], add_generation_prompt: bool) -> tuple[int, str]:
            if not messages:  # a template cannot write a chat of none
                return 0, ""
            written = self.render(form(replace(marked, messages=messages)), add_generation_prompt)
            marks = list(MARKS.finditer(written))
            return (anchors[marks[-1][0]], written[marks[-1].end() :]) if marks else (0, written)

        def turn(earlier: list[Message], index: int) -> Turn:
            before, (anchor, after) = ending(earlier, True)[1], ending([*earlier, marked.messages[index]], False)
            return Turn(anchor, before, after, limits[bisect_right(limits, anchor)] - 1)

        # Writing all that is before each answer takes quadratic time. Its last round will do, unless the template
        # looks further back, as one that numbers the rounds does. Answers 1, 2, 4, 8 and so on show that.
        if len(answers) > MANY_ANSWERS:
            tried = [answers[-1], *(answers[1 << power] for power in range((len(answers) - 1).bit_length()))]
            with suppress(*RENDERING_ERRORS):
                turns = {index: turn(last, index) for index, last in last_rounds(marked.messages, set(answers))}
                if all(turns[index] == turn(marked.messages[:index], index) for index in tried):
                    return length, turns
        return length, {index: turn(marked.messages[:index], index) for index in answers}

    def span_of(self, messages: list[Message], index: int, text: str, turn: Turn) -> Span:
        """From the end of the generation prompt to the end of the turn."""
        content = messages[index]["content"].strip()
        differing = (i for i, char in enumerate(turn.before) if not text.startswith(char, turn.anchor + i))
        start = turn.anchor + next(differing, len(turn.before)) if index else max(0, text.find(content))
        if text.startswith(turn.after, turn.anchor):
            end = turn.anchor + len(turn.after)
        else:
            stops = [*self.added_tokens.findall(turn.after)[-1:], *self.end_of_turn]
            stop = re.compile(f"({'|'.join(map(re.escape, stops))})\\s*").search(text, start) if stops else None
            end = stop.end() if stop else start
        has_answer = text.find(content.rpartition("</think>")[2].strip(), start, end) >= 0
        if not (start < end <= turn.limit and has_answer):
            raise DataError(
                f"the chat template does not show where message {index + 1} starts and ends. Pass --train-on all, or "
                "a --chat-template that puts {% generation %} round the assistant's part"
            )
        return start, end

    @cached_property
    def added_tokens(self) -> re.Pattern[str]:
        tokens = sorted(filter(str.strip, self.tokenizer.get_added_vocab()), key=len, reverse=True)
        return re.compile("|".join(map(re.escape, tokens)) or "(?!)")

    @cached_property
    def end_of_turn(self) -> list[str]:
        """The added token that follows an answer in the middle of a chat, if there is one."""
        turns = (("user", "a"), ("assistant", MARK.format(0)), ("user", "b"), ("assistant", "c"))
        probe = Chat([{"role": role, "content": content} for role, content in turns])
        after = self.render(self.form_for(probe)(probe)).partition(MARK.format(0))[2]
        return self.added_tokens.findall(after)[:1]


def write_instruction(chat: Chat, only_assistant: bool) -> tuple[str, list[Span] | None]:
    """Alpaca's own format, for a model that has no chat template."""
    if chat.tools or chat.variables:
        raise DataError(
            f"{next(iter(chat.variables), 'tools')} need a chat template, and the model has none. {OTHER_TEMPLATE}"
        )
    text, spans = "", []
    for message in chat.messages:
        text += ("\n\n" if text else "") + ALPACA_HEADINGS[message["role"]] + message["content"]
        if message["role"] == "assistant":
            spans.append((len(text) - len(message["content"]), len(text)))
    return text, spans if only_assistant else None


def last_rounds(messages: list[Message], answers: set[int]) -> Iterator[tuple[int, list[Message]]]:
    """For each answer, a short chat that ends as the messages before it do: the opening, a question, the last round."""
    opening = next((index for index, message in enumerate(messages) if message["role"] == "user"), len(messages))
    question, latest, start = None, None, None  # the last two: an answer, with the question that came before it
    for index, message in enumerate(messages):
        if index in answers:
            yield index, [*messages[:opening], start[0], *messages[start[1] : index]] if start else messages[:index]
        if message["role"] == "assistant":
            latest = question and (question, index)
        elif message["content"]:
            question, start = message if message["role"] == "user" else question, latest


def places_of(messages: list[Message], index: int, text: str, end: int) -> list[int]:
    """Where each offset of a message's content lies in the text, in which it ends at `end`. Spaces may differ."""
    places = [end]
    for character in reversed(messages[index]["content"]):
        while not character.isspace() and text[end - 1 : end].isspace():
            end -= 1
        if text[end - 1 : end] == character:
            end -= 1
        elif not character.isspace():
            raise DataError(
                f"the chat template rewrites message {index + 1}, which is trained in part. {OTHER_TEMPLATE}"
            )
        places.append(end)
    return places[::-1]


def with_ends_marked(chat: Chat, indices: Iterable[int]) -> Chat:
    messages = list(chat.messages)
    for index in indices:
        if content := messages[index]["content"]:
            messages[index] = messages[index] | {"content": content + MARK.format(index)}
    return replace(chat, messages=messages)


def with_every_part_marked(chat: Chat) -> tuple[Chat, list[str]]:
    """Also what each mark stands for."""
    parts: list[str] = []

    def mark(part: str) -> str:
        parts.append(part)
        return MARK.format(len(parts) - 1)

    def marked_function(tool_or_call: dict[str, Any], what: str) -> dict[str, Any]:
        function = function_of(tool_or_call)
        name, changes = function.get("name"), dict[str, Any]()
        if isinstance(name, str):
            changes["name"] = name + mark(f"{what} {name!r}")
        if arguments := parsed(function.get("arguments")):
            added = mark(f"the arguments of {what} {name!r}")
            changes["arguments"] = arguments | {added: 1} if isinstance(arguments, dict) else f"{arguments}{added}"
        return with_function(tool_or_call, **changes)

    def marked_message(number: int, message: Message) -> Message:
        which, changes = f"message {number} ({message['role']})", dict[str, Any]()
        if content := message["content"]:
            if message["role"] == "assistant":
                content = THOUGHT.sub(lambda _: mark(f"the thoughts in {which}"), content, count=1)
            changes["content"] = content + mark(f"{which}: {shown(message['content'])}")
        if field := next((name for name in REASONING_FIELDS if message.get(name)), None):
            changes[field] = f"{message[field]}{mark(f'the {field} of {which}')}"
        if calls := message.get("tool_calls"):
            changes["tool_calls"] = [marked_function(call, "the tool call") for call in calls]
        return message | changes

    def marked_document(document: dict[str, Any]) -> dict[str, Any]:
        longest = max(document, key=lambda name: len(str(document[name])), default="text")
        return document | {longest: f"{document.get(longest)}{mark('the column documents')}"}

    messages = [marked_message(number, message) for number, message in enumerate(chat.messages, 1)]
    tools = chat.tools and [marked_function(tool, "the tools, such as") for tool in chat.tools]
    variables = dict(chat.variables)
    if documents := variables.get("documents"):
        variables["documents"] = [marked_document(document) for document in documents]
    return replace(chat, messages=messages, tools=tools, variables=variables), parts


def parsed(arguments: Any) -> Any:
    try:
        return json.loads(arguments) if isinstance(arguments, str) else arguments
    except json.JSONDecodeError:
        return arguments


def wrapped(tool_or_call: dict[str, Any]) -> dict[str, Any]:
    if function_of(tool_or_call) is not tool_or_call:
        return tool_or_call
    outer = {name: value for name, value in tool_or_call.items() if name in ("id", "type")}
    return {"type": "function", **outer, "function": {k: v for k, v in tool_or_call.items() if k not in outer}}


def with_calls(chat: Chat, arguments_as: Callable[[Any], Any], no_content: str | None) -> Chat:
    def changed(message: Message) -> Message:
        calls = [
            with_function(wrapped(call), arguments=arguments_as(parsed(function_of(call).get("arguments") or {})))
            for call in message["tool_calls"]
        ]
        return message | {"tool_calls": calls, "content": message["content"] or no_content}

    return replace(chat, messages=[changed(turn) if "tool_calls" in turn else turn for turn in chat.messages])


def as_transformers_has_it(chat: Chat) -> Chat:
    """Arguments are objects, which templates turn into JSON themselves."""
    return with_calls(chat, lambda arguments: arguments, "")


def with_tools_wrapped(chat: Chat) -> Chat:
    return replace(as_transformers_has_it(chat), tools=chat.tools and list(map(wrapped, chat.tools)))


def with_arguments_as_text(chat: Chat, no_content: str | None = "") -> Chat:
    def as_text(arguments: Any) -> str:
        return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)

    return with_calls(with_tools_wrapped(chat), as_text, no_content)


def as_openai_has_it(chat: Chat) -> Chat:
    return with_arguments_as_text(chat, no_content=None)


def with_content_in_parts(chat: Chat) -> Chat:
    chat = with_tools_wrapped(chat)
    messages = [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in chat.messages]
    return replace(chat, messages=messages)


FORMS: tuple[Form, ...] = (
    as_transformers_has_it,
    with_tools_wrapped,
    with_arguments_as_text,
    as_openai_has_it,
    with_content_in_parts,
)
