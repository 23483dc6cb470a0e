"""The flags of `finetune`, `evaluate` and `generate`, made from the fields of their options."""

from __future__ import annotations

import argparse
from contextlib import suppress
from dataclasses import MISSING, fields
from difflib import get_close_matches
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar

from ringattn_nn.cli.ranks import add_nproc
from ringattn_nn.finetune.options import SWITCH, Kind, ModelOptions, flag

Options = TypeVar("Options", bound=ModelOptions)
EXCLUSIVE = (("steps", "epochs"), ("resume", "overwrite"), ("save_every", "no_checkpoints"), ("column", "columns"))
BY_NARGS: dict[str, dict[str, Any]] = {"+": {"action": "extend"}, "?": {"const": True}}
NULLS = ("", "~", "null", "Null", "NULL")
TRUTHS = dict.fromkeys(("true", "yes", "on"), True) | dict.fromkeys(("false", "no", "off"), False)


def add_flags(parser: argparse.ArgumentParser, options: type[ModelOptions], has_config: bool = False) -> None:
    if has_config:
        parser.add_argument(
            "--config", type=Path, metavar="FILE.yaml", help="options by name, as in `seq_len: 8192`; flags win"
        )
    add_nproc(parser)
    group_of = cache(parser.add_argument_group)
    pair_of = cache(lambda title, pair: group_of(title).add_mutually_exclusive_group())
    for field in sorted(fields(options), key=lambda field: field.default is not MISSING):
        title, kind, text, aliases = (field.metadata[key] for key in ("group", "kind", "help", "aliases"))
        how: dict[str, Any] = {"action": "store_true"}
        if kind is not SWITCH:
            how = {"type": partial(parsed, kind), "metavar": kind.metavar, "nargs": kind.nargs}
            how |= BY_NARGS.get(kind.nargs, {})
            text += f" (default: {field.default})" * (field.default not in (MISSING, None, (), ""))
        group = next((pair_of(title, pair) for pair in EXCLUSIVE if field.name in pair), group_of(title))
        names, is_required = aliases or [flag(field.name)], field.default is MISSING and not has_config
        group.add_argument(*names, dest=field.name, default=None, required=is_required, help=text, **how)


def parsed(kind: Kind, text: str) -> Any:
    with suppress(ValueError):
        value = kind.parse(text)
        if kind.nargs not in (None, "?") or kind.accepts(value):  # a list is checked whole
            return value
    raise argparse.ArgumentTypeError(f"must be {kind.wanted}, got {text!r}")


def options_of(options: type[Options], args: argparse.Namespace) -> Options:
    given = {field.name: value for field in fields(options) if (value := getattr(args, field.name)) is not None}
    if getattr(args, "config", None) is not None:
        outranked = {name for pair in EXCLUSIVE if given.keys() & pair for name in pair}
        given = {
            name: value for name, value in read_config(args.config, options).items() if name not in outranked
        } | given
    if missing := [field.name for field in fields(options) if field.default is MISSING and field.name not in given]:
        raise ValueError(f"{flag(missing[0])} is needed, as a flag or in --config")
    return options(**given)


def read_config(path: Path, options: type[ModelOptions]) -> dict[str, Any]:
    """Values are read as their flags are. YAML's own rules would make text of `1e-4`, and False of the split `no`."""
    import yaml

    try:
        table = yaml.compose(path.read_bytes(), yaml.BaseLoader)
    except yaml.YAMLError as error:
        raise ValueError(f"--config {path} is not valid YAML in UTF-8: {' '.join(str(error).split())}") from error
    if not isinstance(table, yaml.MappingNode):
        raise ValueError(f"--config {path} must have a line for each option, as in `seq_len: 8192`")
    kinds, values = {field.name: field.metadata["kind"] for field in fields(options)}, {}
    for key, node in table.value:
        name, place = (
            str(key.value).strip().lower().lstrip("-").replace("-", "_"),
            f"{path}: line {key.start_mark.line + 1}",
        )
        if name not in kinds:
            close = get_close_matches(name, kinds, 1)
            advice = (
                "pass it as a flag" if name in ("nproc", "dry_run") else f"is it {close[0]}?" if close else "see --help"
            )
            raise ValueError(f"{place}: {key.value} is not an option here; {advice}")
        if name in values:
            raise ValueError(f"{place}: {name} is given twice")
        try:
            values[name] = value_of(kinds[name], node)
        except argparse.ArgumentTypeError as error:
            raise ValueError(f"{place}: {name} {error}") from None
    return {name: value for name, value in values.items() if value is not None}


def value_of(kind: Kind, node: Any) -> Any:
    is_list = kind.nargs not in (None, "?")
    texts = [item.value for item in node.value] if node.id == "sequence" and is_list else [node.value]
    if not all(isinstance(text, str) for text in texts):
        raise argparse.ArgumentTypeError("must be a list of names" if is_list else "must be one value")
    if node.id == "scalar" and node.value in NULLS:
        return None
    if kind is SWITCH or (kind.nargs == "?" and node.value.lower() in TRUTHS):
        return parsed(
            Kind("", lambda text: TRUTHS.get(text.lower()), "true or false", lambda value: value is not None),
            node.value,
        )
    values = [parsed(kind, str(Path(text).expanduser()) if text.startswith("~/") else text) for text in texts]
    return values if is_list else values[0]
