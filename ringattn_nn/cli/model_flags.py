"""The flags of `finetune`, `evaluate` and `generate`, made from the fields of their options."""

from __future__ import annotations

import argparse
from contextlib import suppress
from dataclasses import MISSING, fields
from functools import cache, partial
from typing import Any, TypeVar

from ringattn_nn.cli.ranks import add_nproc
from ringattn_nn.finetune.options import SWITCH, Kind, ModelOptions, flag

Options = TypeVar("Options", bound=ModelOptions)
EXCLUSIVE = (("steps", "epochs"), ("resume", "overwrite"), ("save_every", "no_checkpoints"))


def add_flags(parser: argparse.ArgumentParser, options: type[ModelOptions]) -> None:
    add_nproc(parser)
    group_of = cache(parser.add_argument_group)
    pair_of = cache(lambda title, pair: group_of(title).add_mutually_exclusive_group())
    for field in sorted(fields(options), key=lambda field: field.default is not MISSING):
        title, kind, text, aliases = (field.metadata[key] for key in ("group", "kind", "help", "aliases"))
        how: dict[str, Any] = {"action": "store_true"}
        if kind is not SWITCH:
            how = {"type": partial(parsed, kind), "metavar": kind.metavar, "nargs": kind.nargs}
            how |= {"+": {"action": "extend"}, "?": {"const": True}, None: {}}[kind.nargs]
            text += f" (default: {field.default})" * (field.default not in (MISSING, None, (), ""))
        group = next((pair_of(title, pair) for pair in EXCLUSIVE if field.name in pair), group_of(title))
        names, is_required = aliases or [flag(field.name)], field.default is MISSING
        group.add_argument(*names, dest=field.name, default=None, required=is_required, help=text, **how)


def parsed(kind: Kind, text: str) -> Any:
    with suppress(ValueError):
        if kind.accepts(value := kind.parse(text)):
            return value
    raise argparse.ArgumentTypeError(f"must be {kind.wanted}, got {text!r}")


def options_of(options: type[Options], args: argparse.Namespace) -> Options:
    given = {field.name: getattr(args, field.name) for field in fields(options)}
    return options(**{name: value for name, value in given.items() if value is not None})
