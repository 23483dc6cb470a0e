"""The rows of JSON and JSON Lines, each with its place.

Local text files do not go through the readers of `datasets`, which give no line numbers, and turn text such as "NA",
"007" or a date into a null, a number or a timestamp.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from itertools import count
from typing import Any

from ringattn_nn.finetune.data.lines import LOOKAHEAD, VISIBLE, DataError, Record, Scanner, rest_of
from ringattn_nn.finetune.data.shelf import Shelf, with_strings

DECODER = json.JSONDecoder(strict=False)
LONG_VALUE = object()
QUOTED = 30  # characters, in a message
# Whole escapes only, and never the first half of a surrogate pair without a look at what follows.
INSIDE_STRING = re.compile(
    r'(?:[^"\\]+|\\[^u]|\\u(?![dD][89abAB]).{4}|\\u.{4}(?:\\u[dD][c-fC-F]..|(?=.{6}|[^\\])))*', re.DOTALL
)


class JsonError(DataError):
    def __init__(self, line: int, fault: str) -> None:
        super().__init__(f"line {line}: not valid JSON ({fault})")
        self.fault = fault


def json_line_records(parts: Iterator[str], shelf: Shelf) -> Iterator[Record]:
    for number, line in enumerate(parts, 1):
        if not line.endswith("\n"):
            if (stream := JsonStream(rest_of("line", line, parts), shelf, number)).peek():
                yield f"line {number}", stream.only_value()
        elif VISIBLE.search(line):
            yield f"line {number}", parse_line(number, line)


def parse_line(number: int, line: str) -> Any:
    try:
        return DECODER.decode(line.rstrip())  # JSON knows fewer kinds of space
    except json.JSONDecodeError as error:
        raise JsonError(number, f"column {error.pos + 1}: {fault_of(error)}") from error
    except RecursionError as error:
        raise JsonError(number, "nested too deeply") from error


def fault_of(error: json.JSONDecodeError) -> str:
    """With the text that is there, which shows a comment or a Markdown fence for what it is."""
    before, there = error.doc[: error.pos].rstrip(), error.doc[error.pos :][:QUOTED].partition("\n")[0]
    if before.endswith(",") and there.startswith(("]", "}")):
        return f"a comma before {there[0]!r}"
    return re.sub(r"( starting)? at$", "", error.msg) + (f" at {there!r}" if there else " at the end")


def json_records(parts: Iterator[str], shelf: Shelf) -> Iterator[Record]:
    """Lists of objects, or one object after another. Only one object is in memory at a time."""
    stream, items = JsonStream(parts, shelf), count(1)
    while stream.peek():
        if stream.take("["):
            yield from ((f"item {next(items)}", stream.value()) for _ in stream.members("]"))
        else:
            yield f"line {stream.line}", stream.value()


def parse_text(text: str, shelf: Shelf) -> Any:
    """JSON that a cell holds as text."""
    return JsonStream(iter(shelf.pieces_of(text)), shelf).only_value()


class JsonStream(Scanner):
    """`json` parses every value that is short. A long one is taken apart here, and its strings are abridged."""

    def __init__(self, parts: Iterator[str], shelf: Shelf, line: int = 1) -> None:
        super().__init__(parts, line)
        self.shelf = shelf

    def peek(self) -> str:
        """Moves to the next character that is no space; "" at the end."""
        while not (found := VISIBLE.search(self.text, self.position)):
            if not self.read_more(Shelf.PART):
                return ""
        self.move_to(found.start())
        return found[0]

    def take(self, character: str) -> bool:
        return self.peek() == character and self.skip(character)

    def only_value(self) -> Any:
        value = self.value()
        if self.peek():
            raise JsonError(self.line, "Extra data")
        return value

    def value(self, is_in_long: bool = False) -> Any:
        self.peek()
        line = self.line
        try:
            value = self.short_value()
            if value is LONG_VALUE:
                return self.long_value()
            return with_strings(value, lambda text: self.shelf.abridge([text])) if is_in_long else value
        except RecursionError as error:
            raise JsonError(line, "nested too deeply") from error

    def short_value(self) -> Any:
        """Doubles what it holds until the value is whole, so that it is parsed only a few times."""
        while True:
            held = len(self.text) - self.position
            try:
                value, end = DECODER.raw_decode(self.text, self.position)
            except json.JSONDecodeError as error:
                line = self.line + self.text.count("\n", self.position, min(error.pos, len(self.text.rstrip())))
                may_go_on = error.msg.startswith("Unterminated") or error.pos > len(self.text) - LOOKAHEAD
                if may_go_on and held >= Shelf.LONG:
                    return LONG_VALUE
                if not (may_go_on and self.read_more(max(Shelf.PART, held))):
                    raise JsonError(line, fault_of(error)) from error
            else:
                may_go_on = isinstance(value, int | float) and end > len(self.text) - LOOKAHEAD
                length = end - self.position
                if not (may_go_on and self.read_more()):
                    self.move_to(self.position + length)
                    return value

    def long_value(self) -> Any:
        if self.take("["):
            return [self.value(is_in_long=True) for _ in self.members("]")]
        if self.take("{"):
            return {self.name(): self.value(is_in_long=True) for _ in self.members("}")}
        line = self.line
        self.take('"')
        try:
            text = self.shelf.abridge(DECODER.decode(f'"{piece}"') for piece in self.run(INSIDE_STRING))
        except json.JSONDecodeError as error:
            raise JsonError(line, fault_of(error)) from error
        if not self.skip('"'):
            raise JsonError(line, "Unterminated string")
        return text

    def name(self) -> str:
        if self.peek() == '"':
            name = self.shelf.restore(self.value())
            if self.take(":"):
                return name
        raise JsonError(self.line, "Expecting a name in double quotes, and ':'")

    def members(self, end: str) -> Iterator[None]:
        """Stops before each member of the list or object that has been opened."""
        if not self.take(end):
            yield
            while self.take(","):
                yield
            if not self.take(end):
                raise JsonError(self.line, f"expecting ',' or '{end}'; is the file cut short?")
