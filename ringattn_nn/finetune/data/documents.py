"""From a row of a table to a document: a text, a chat, a prompt with its completion, or tokens."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ringattn_nn.finetune.data.cells import Cells
from ringattn_nn.finetune.data.chats import MEDIA, OVERRIDES, Chat, Message, messages_of, objects_of, with_system
from ringattn_nn.finetune.data.dialects import as_messages
from ringattn_nn.finetune.data.json_rows import parse
from ringattn_nn.finetune.data.lines import DataError, clean, folded, plain_line_ends, shown
from ringattn_nn.finetune.data.pretokenized import LOSS_MASKS, Tokens, masks_some, tokens_of

Names = tuple[str, ...]  # of one column

CHAT_COLUMNS = ("messages", "conversations", "conversation")
ANSWER_COLUMNS = ("completion", "output", "response")
SYSTEM_COLUMNS, TOOL_COLUMNS = ("system", "system_prompt"), ("tools", "functions")
PLACEHOLDER = re.compile(r"<\|?(image|img|audio|video)\w*\|?>", re.IGNORECASE)


class Completion(NamedTuple):
    prompt: str
    completion: str


Document = str | Chat | Completion | Tokens


class Format(NamedTuple):
    columns: tuple[Names, ...]
    read: Callable[..., Document]  # takes the row, and those
    is_in_version_2: bool = False


def document_of(row: Cells, chosen: Sequence[str], needs_answer: bool) -> Document:
    """`chosen` has none, one or two columns. An empty row gives an empty text."""
    if missing := [name for name in chosen if not row.has(name)]:
        raise no_column(row, repr(missing[0]))
    row_format = chosen_format(chosen) if chosen else format_of(row, needs_answer)
    document = row_format.read(row, *row_format.columns)
    if needs_answer and isinstance(document, Tokens) and not row.filled("labels", *LOSS_MASKS):
        raise DataError("--train-on assistant needs 'labels' beside 'input_ids', to show which tokens are the answer")
    media = [name for name in row.filled(*MEDIA) if row.values[name] != "[]" and name in row.unread]
    # Beside a plain text, or columns that were chosen, a picture may be mere decoration.
    is_aside = (chosen or isinstance(document, str)) and not (media and PLACEHOLDER.search(str(document)))
    if media and document and not (is_aside or row.is_version_2):
        raise DataError(f"only text can be trained on, but this row has {listed(media)}; leave out such rows")
    return document


def chosen_format(chosen: Sequence[str]) -> Format:
    read: Any = pair_of if len(chosen) == 2 else tokens_of if folded(chosen[0]) == "input_ids" else whole_document
    return Format(tuple((name,) for name in chosen), read)


def format_of(row: Cells, needs_answer: bool) -> Format:
    if row.has("chosen") and row.has("rejected") and row.filled("chosen", "rejected"):
        raise DataError(
            f"the columns {listed(row.filled('chosen', 'rejected'))} hold preference data, which is for a trainer such "
            "as DPO. To train on the chosen answers, pass --column chosen if they are whole chats, or name a question "
            "and its answer, as in --columns prompt chosen"
        )
    names = row.filled(*WHOLE.columns[0])
    rivals = row.filled("input_ids") if names and not row.is_version_2 and masks_some(row) else []
    if rivals or any(row.values[name] != row.values[names[0]] for name in names[1:]):
        raise DataError(f"the columns {listed(names + rivals)} each hold a document; choose one with --column")
    known = [form for form in FORMATS[1:] if form.is_in_version_2 or not row.is_version_2]
    present = [form for form in known if all(row.has(*column) for column in form.columns)]
    filled = [form for form in present if all(row.filled(*column) for column in form.columns)]
    # Alpaca itself also has each row written out as `text`, which does not show where the answer starts.
    by_parts = needs_answer and any(len(form.columns) == 2 for form in filled) and not row.filled(*CHAT_COLUMNS)
    if (names and not by_parts) or (not present and row.has(*WHOLE.columns[0])):
        return WHOLE
    if not present:
        raise no_column(row, "'text' or 'messages', nor a known pair such as 'prompt' and 'completion'")
    return (present if row.is_version_2 else filled or present)[0]


def no_column(row: Cells, wanted: str) -> DataError:
    return DataError(
        f"no column {wanted}; it has {', '.join(map(shown, row.names)) or 'none'}. Name a column of texts or chats "
        "with --column, or a question and its answer with --columns"
    )


def listed(names: list[str]) -> str:
    return " and ".join(map(repr, names))


def whole_document(row: Cells, column: Names) -> Document:
    name = next(iter(row.filled(*column)), "")
    value = row.take_json(name) if folded(name) in CHAT_COLUMNS else row.take(*column)
    if isinstance(value, str | None):
        return clean(value or "")
    if not isinstance(value, list):
        raise DataError(f"column {name!r} must hold text or a list of chat messages, got {shown(value)}")
    messages = messages_of([message for turn in value for message in as_messages(turn)], row.is_version_2)
    return chat_of(row, messages) if messages else ""


def gemini_of(row: Cells, column: Names) -> Document:
    """Its system prompt is a turn of its own, and its functions are inside a tool."""
    system = row.take("systemInstruction", "system_instruction")
    row.values = dict(
        row.values, system=system.get("parts") if isinstance(system, dict) else system or row.take("system")
    )
    for name in row.filled("tools"):
        tools = objects_of(row.values[name], "tools")
        row.values[name] = [tool.get("functionDeclarations", tool.get("function_declarations", tool)) for tool in tools]
    return whole_document(row, column)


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
    items = documents if isinstance(documents, list) else [documents]
    documents = objects_of([{"text": item} if isinstance(item, str) else item for item in items], "documents")
    return variables | {"documents": documents} if documents else variables


def pair_of(row: Cells, question: Names, answer: Names) -> Document:
    """Two columns that were chosen."""
    are_texts = not any(isinstance(row.take(*column), list) for column in (question, answer))
    return instruction_of(row, question, answer, more=()) if are_texts else completion_of(row, question, answer)


def instruction_of(row: Cells, questions: Names, answers: Names, more: Names = ("input", "context")) -> Document:
    first = row.filled(*questions)[:1]
    others = [name for name in row.filled(*more) if name not in first]
    question = "\n\n".join(row.take_text(name) for name in (*first, *others[:1]))
    if not (answer := row.take_text(*answers)):
        return ""
    history = row.take_json("history") or []
    if not (isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history)):
        raise DataError(f"column 'history' must hold pairs of a question and an answer, got {shown(history)}")
    turns = [turn for pair in (*history, (question, answer)) for turn in zip(("user", "assistant"), pair, strict=True)]
    messages = messages_of([{"role": role, "content": text} for role, text in turns], row.is_version_2)
    return chat_of(row, messages, is_instruction=True)


def completion_of(row: Cells, prompts: Names, completions: Names) -> Document:
    if any(row.values[name] is False for name in row.filled("label")):
        raise DataError(
            "the columns 'prompt', 'completion' and 'label' hold preference data, and this completion is marked as "
            "bad. Keep only the rows to learn from"
        )
    prompt, completion = row.take(*prompts) or "", row.take(*completions)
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


# A row is of the first format whose columns it has.
FORMATS = (
    WHOLE := Format((("text", *CHAT_COLUMNS),), whole_document, is_in_version_2=True),
    Format((("instruction",), ANSWER_COLUMNS), instruction_of, is_in_version_2=True),
    Format((("prompt",), ANSWER_COLUMNS), completion_of, is_in_version_2=True),
    Format((("instruction", "prompt", "query", "question", "input"), (*ANSWER_COLUMNS, "answer")), instruction_of),
    Format((("contents",),), gemini_of),
    Format((("input_ids",),), tokens_of),
)


def main_columns(is_version_2: bool) -> set[str]:
    """A table's header names one of these."""
    return {
        "chosen",
        *(name for form in FORMATS if form.is_in_version_2 or not is_version_2 for name in form.columns[0]),
    }
