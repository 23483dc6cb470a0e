"""The specs that a plan, or a group for calls without one, has resolved."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

_MOST_SPECS = 64  # an option may change at every step, as an annealed scale does


class SpecCache:
    def __init__(self) -> None:
        self.by_call: dict[Hashable, Any] = {}  # keyed by the arguments as read and checked
        self.by_signature: dict[Hashable, Any] = {}  # some of the same specs, keyed by the arguments as given

    def add(self, key: Hashable, spec: object) -> None:
        if len(self.by_call) >= _MOST_SPECS:
            self.by_call.clear()
            self.by_signature.clear()
        self.by_call[key] = spec

    def add_signature(self, signature: Hashable, spec: object) -> None:
        if len(self.by_signature) >= _MOST_SPECS:
            self.by_signature.clear()
        self.by_signature[signature] = spec
