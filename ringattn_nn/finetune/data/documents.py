"""From a row of a table to a document: a text, a chat, or a prompt with its completion."""

from __future__ import annotations

import re
from typing import Any, NamedTuple

from ringattn_nn.finetune.data.arrow_rows import ArrowRow
from ringattn_nn.finetune.data.chats import (
    MEDIA,
    OVERRIDES,
    Chat,
    Message,
    messages_of,
    objects_of,
    with_system,
    without_nulls,
)
from ringattn_nn.finetune.data.json_rows import JsonError, parse
from ringattn_nn.finetune.data.lines import VISIBLE, DataError, clean, folded, plain_line_ends, shown

CHAT_COLUMNS = ("messages", "conversations", "conversation")
ANSWER_COLUMNS = ("completion", "output", "response")
SYSTEM_COLUMNS, TOOL_COLUMNS = ("system", "system_prompt"), ("tools", "functions")
PLACEHOLDER = re.compile(r"<\|?(image|img|audio|video)\w*\|?>", re.IGNORECASE)
# A header names one of these.
MAIN_COLUMNS = ("text", *CHAT_COLUMNS, "prompt", "instruction", "chosen")


class Completion(NamedTuple):
    prompt: str
    completion: str


Document = str | Chat | Completion


class Cells:
    """Finds columns whatever their letter case, and remembers which were read."""

    def __init__(self, cells: Any, is_version_2: bool = False) -> None:
        if not isinstance(cells, dict):
            raise DataError(f'want an object such as {{"text": "..."}}, got {shown(cells)}')
        self.values = without_nulls(cells) if isinstance(cells, ArrowRow) else cells
        self.names, self.is_version_2 = list(cells), is_version_2
        self.unread = {name: None for name, value in self.values.items() if is_filled(value)}

    def has(self, *columns: str) -> bool:
        return any(folded(name) == folded(column) for name in self.names for column in columns)

    def filled(self, *columns: str) -> list[str]:
        """The columns among these that hold something, the exact spelling first."""
        names = [name for column in columns for name in self.values if folded(name) == folded(column)]
        return sorted((name for name in names if is_filled(self.values[name])), key=lambda name: name not in columns)

    def take(self, *columns: str) -> Any:
        name = next(iter(self.filled(*columns)), None)
        self.unread.pop(name, None)
        return self.values.get(name)

    def take_text(self, *columns: str) -> str:
        value = self.take(*columns)
        if not isinstance(value, str | None):
            raise DataError(f"column {self.filled(*columns)[0]!r} must hold text, got {shown(value)}")
        return clean(value or "")


def is_filled(value: Any) -> bool:
    return bool(VISIBLE.search(value)) if isinstance(value, str) else value is not None and value != []


def document_of(row: Cells, column: str | None, needs_answer: bool) -> Document:
    """An empty row gives an empty text."""
    document = chosen_document(row, column, needs_answer)
    media = [name for name in row.filled(*MEDIA) if row.values[name] != "[]" and name in row.unread]
    # Beside a plain text, or a column that was chosen, a picture may be mere decoration.
    is_aside = (column is not None or isinstance(document, str)) and not (media and PLACEHOLDER.search(str(document)))
    if media and document and not (is_aside or row.is_version_2):
        raise DataError(f"only text can be trained on, but this row has {listed(media)}; leave out such rows")
    return document


def chosen_document(row: Cells, column: str | None, needs_answer: bool) -> Document:
    if column is not None:
        if not row.has(column):
            raise no_column(row, repr(column))
        return whole_document(row, row.filled(column))
    if row.has("chosen") and row.has("rejected") and row.filled("chosen", "rejected"):
        raise DataError(
            f"the columns {listed(row.filled('chosen', 'rejected'))} hold preference data, which is for a trainer such "
            "as DPO. To train on one column that holds whole texts or chats, name it with --column"
        )
    names = row.filled("text", *CHAT_COLUMNS)
    if any(row.values[name] != row.values[names[0]] for name in names[1:]):
        raise DataError(f"the columns {listed(names)} each hold a document; choose one with --column")
    # Alpaca itself also has each row written out as `text`, which does not show where the answer starts.
    by_parts = needs_answer and row.filled("instruction", "prompt") and row.filled(*ANSWER_COLUMNS)
    if names and (not by_parts or row.filled(*CHAT_COLUMNS)):
        return whole_document(row, names)
    if row.has("instruction") and row.has(*ANSWER_COLUMNS):
        return instruction_of(row)
    if row.has("prompt") and row.has(*ANSWER_COLUMNS):
        return completion_of(row)
    if row.has("text", *CHAT_COLUMNS):
        return ""
    raise no_column(
        row, "'text', 'messages' or 'conversations', nor 'prompt' and 'completion' or 'instruction' and 'output'"
    )


def no_column(row: Cells, wanted: str) -> DataError:
    return DataError(
        f"no column {wanted}; it has {', '.join(map(shown, row.names)) or 'none'}. Choose one with --column"
    )


def listed(names: list[str]) -> str:
    return " and ".join(map(repr, names))


def whole_document(row: Cells, names: list[str]) -> Document:
    if not names:
        return ""
    name, value = names[0], row.take(names[0])
    if isinstance(value, str) and folded(name) in CHAT_COLUMNS:  # a CSV cell
        try:
            value = parse(value)
        except JsonError as error:
            raise DataError(f"column {name!r} is not a JSON list of messages ({error.fault})") from error
    if isinstance(value, str | None):
        return clean(value or "")
    if not isinstance(value, list):
        raise DataError(f"column {name!r} must hold text or a list of chat messages, got {shown(value)}")
    return chat_of(row, messages_of(value, row.is_version_2)) if value else ""


def chat_of(row: Cells, messages: list[Message], answers: int | None = None, is_instruction: bool = False) -> Chat:
    messages = with_system(row.take(*SYSTEM_COLUMNS), messages)
    tools = objects_of(row.take(*TOOL_COLUMNS), "tools")
    overrides = {index: message.pop(OVERRIDES) for index, message in enumerate(messages) if OVERRIDES in message}
    prompt_turns = None if answers is None else len(messages) - answers
    return Chat(messages, tools or None, prompt_turns, is_instruction, variables_of(row), overrides)


def variables_of(row: Cells) -> dict[str, Any]:
    """What a template takes besides messages and tools."""
    if row.is_version_2:
        return {}
    variables = next(iter(objects_of(row.take("chat_template_kwargs"), "chat_template_kwargs")), {})
    documents = row.take("documents") or []
    if isinstance(documents, str) and documents.lstrip().startswith(("[", "{")):  # a CSV cell
        documents = parse(documents)
    listed = documents if isinstance(documents, list) else [documents]
    documents = objects_of([{"text": item} if isinstance(item, str) else item for item in listed], "documents")
    return variables | {"documents": documents} if documents else variables


def instruction_of(row: Cells) -> Document:
    question = "\n\n".join(filter(None, (row.take_text("instruction"), row.take_text("input", "context"))))
    if not (answer := row.take_text(*ANSWER_COLUMNS)):
        return ""
    history = row.take("history") or []
    if not (isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history)):
        raise DataError(f"column 'history' must hold pairs of a question and an answer, got {shown(history)}")
    turns = [turn for pair in (*history, (question, answer)) for turn in zip(("user", "assistant"), pair, strict=True)]
    messages = messages_of([{"role": role, "content": text} for role, text in turns], row.is_version_2)
    return chat_of(row, messages, is_instruction=True)


def completion_of(row: Cells) -> Document:
    if any(row.values[name] is False for name in row.filled("label")):
        raise DataError(
            "the columns 'prompt', 'completion' and 'label' hold preference data, and this completion is marked as "
            "bad. Keep only the rows to learn from"
        )
    prompt, completion = row.take("prompt") or "", row.take(*ANSWER_COLUMNS)
    if completion is None:
        return ""
    if (
        isinstance(prompt, str)
        and isinstance(completion, str)
        and not (row.filled(*SYSTEM_COLUMNS, *TOOL_COLUMNS) or variables_of(row))
    ):
        return Completion(plain_line_ends(prompt), plain_line_ends(completion))  # the spaces between them count
    asked, answered = (
        messages_of(cell if isinstance(cell, list) else [{"role": role, "content": cell}], row.is_version_2)
        for cell, role in ((prompt, "user"), (completion, "assistant"))
    )
    return chat_of(row, asked + answered, answers=len(answered))
