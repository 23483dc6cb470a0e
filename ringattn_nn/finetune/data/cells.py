"""The cells of one row of a table."""

from __future__ import annotations

from typing import Any

from ringattn_nn.finetune.data.arrow_rows import ArrowRow
from ringattn_nn.finetune.data.chats import without_nulls
from ringattn_nn.finetune.data.json_rows import JsonError, parse
from ringattn_nn.finetune.data.lines import VISIBLE, DataError, clean, folded, shown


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

    def take_json(self, *columns: str) -> Any:
        """A CSV cell holds a list as text."""
        value = self.take(*columns)
        try:
            return parse(value) if isinstance(value, str) else value
        except JsonError as error:
            raise DataError(f"column {self.filled(*columns)[0]!r} is not a JSON list ({error.fault})") from error


def is_filled(value: Any) -> bool:
    return bool(VISIBLE.search(value)) if isinstance(value, str) else value is not None and value != []
