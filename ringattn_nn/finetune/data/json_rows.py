"""The rows of JSON and JSON Lines, each with its place.

Local text files do not go through the readers of `datasets`, which give no line numbers, and turn text such as "NA",
"007" or a date into a null, a number or a timestamp.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator
from itertools import count
from typing import Any

from ringattn_nn.finetune.data.lines import VISIBLE, DataError, Record, check_length

DECODER = json.JSONDecoder(strict=False)
# In characters.
READ_AT_ONCE = 1 << 16
LOOKAHEAD = 16  # more than any word or escape of JSON has
QUOTED = 30  # in a message
# What was last read of a list of rows ("" outside one) and the next character give what is then last read.
LIST_SYNTAX = {("", "["): "[", ("[", "]"): "", ("item", "]"): "", ("item", ","): ","}


class JsonError(DataError):
    def __init__(self, line: int, fault: str) -> None:
        super().__init__(f"line {line}: not valid JSON ({fault})")
        self.fault = fault


def json_line_records(lines: Iterator[str]) -> Iterator[Record]:
    for number, line in enumerate(lines, 1):
        if VISIBLE.search(line):
            yield f"line {number}", parse(line, number)


def parse(text: str, number: int = 1) -> Any:
    try:
        return DECODER.decode(text.strip())  # JSON knows fewer kinds of space
    except json.JSONDecodeError as error:
        raise JsonError(
            number, f"column {error.pos + len(text) - len(text.lstrip()) + 1}: {fault_of(error)}"
        ) from error
    except RecursionError as error:
        raise JsonError(number, "nested too deeply") from error


def fault_of(error: json.JSONDecodeError) -> str:
    """With the text that is there, which shows a comment or a Markdown fence for what it is."""
    before, there = error.doc[: error.pos].rstrip(), error.doc[error.pos :][:QUOTED].partition("\n")[0]
    if before.endswith(",") and there.startswith(("]", "}")):
        return f"a comma before {there[0]!r}"
    return re.sub(r"( starting)? at$", "", error.msg) + (f" at {there!r}" if there else " at the end")


def json_records(parts: Iterator[str], longest: int, starts_chat: Callable[[Any], bool]) -> Iterator[Record]:
    """Lists of rows, or one row after another. A list of messages is one row.

    `json.load` would hold a whole corpus, at several times its size.
    """
    text, start, line, last, items = "", 0, 1, "", count(1)
    chat: list[Any] = []

    def read_more() -> bool:
        """Doubles what is held, so that a long row is parsed only a few times."""
        nonlocal text, start
        held, wanted = [text[start:]], max(READ_AT_ONCE, len(text) - start)
        while wanted > 0 and (part := next(parts, "")):
            held.append(part)
            wanted -= len(part)
        if len(held) > 1:
            text, start = "".join(held), 0
        return len(held) > 1

    while (found := VISIBLE.search(text, start)) or read_more():
        if not found:
            continue
        line, start = line + text.count("\n", start, found.start()), found.start()
        if (last, found[0]) in LIST_SYNTAX:
            last, start = LIST_SYNTAX[last, found[0]], start + 1
            if last == "[":
                first_line, length = line, 0
            elif chat and not last:
                yield f"line {first_line}", chat
                chat = []
            continue
        if last == "item":
            break
        try:
            row, end = DECODER.raw_decode(text, start)
        except json.JSONDecodeError as error:
            if error.msg.startswith("Unterminated") or error.pos > len(text) - LOOKAHEAD:
                check_length(len(text) - start, longest, f"line {line}")
                if read_more():
                    continue
            below = text.count("\n", start, min(error.pos, len(text.rstrip())))
            raise JsonError(
                line + below, "a comma before ']'" if found[0] + last == "]," else fault_of(error)
            ) from error
        except RecursionError as error:
            raise JsonError(line, "nested too deeply") from error
        check_length(end - start, longest, f"line {line}")
        if chat or (last == "[" and starts_chat(row)):
            check_length(length := length + end - start, longest, f"line {first_line}")
            chat.append(row)
        else:
            yield f"line {line}, item {next(items)}" if last else f"line {line}", row
        line, start, last = line + text.count("\n", start, end), end, last and "item"
    if last:
        raise JsonError(line, "expecting ',' or ']'; is the file cut short?")
