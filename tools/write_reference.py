"""Writes docs/reference.md from the packages' `__all__` and their docstrings. `make reference` runs it."""

from __future__ import annotations

import dataclasses
import importlib
import inspect
import re
import textwrap
from collections.abc import Iterable, Iterator
from enum import Enum
from functools import cached_property
from pathlib import Path
from types import FunctionType
from typing import Any

PAGE = Path(__file__).parents[1] / "docs" / "reference.md"
PACKAGES = ("ringattn_nn", "ringattn_nn.hf", "ringattn_nn.diffusion", "ringattn_nn.finetune", "ringattn_nn.compat")
PARTLY_PUBLIC = {"ringattn_nn.comm": ["LaunchError", "Pending", "Transport"]}
# A member with a docstring is public, but for these, which only the package's own code calls.
INTERNAL = re.compile(
    r"SPConfig\.(all_gather_bytes|reference)|HybridSPAttention\.options|SPTrainer\..*"
    r"|ShardedCache\.(?!nbytes|reset|get_seq_length).*"
)
INTRODUCTION = """# Reference

Every public name, made from the docstrings by `make reference`. **All other names are private**: any module, class,
method or attribute that is not on this page may change in any release. The one exception is
`ringattn_nn.backends.contract`, against which [a backend of your own](architecture.md) is written.

To learn the library, start with [the API guide](api.md). `ringattn-nn COMMAND --help` lists each command's flags.
"""
SECTION = re.compile(r"^(Args|Attributes|Returns|Yields|Raises|Examples?):\n((?:(?:    .*)?(?:\n|$))+)", re.MULTILINE)
WIDTH = 116


def public_names() -> dict[str, list[str]]:
    return {name: importlib.import_module(name).__all__ for name in PACKAGES} | PARTLY_PUBLIC


def page() -> str:
    packages = public_names()
    contents = [f"- [{package}](#{package.replace('.', '')})" for package in packages]
    sections = (part for package, names in packages.items() for part in section(package, names))
    return "\n\n".join([INTRODUCTION.strip(), "\n".join(contents), *filter(None, sections)]) + "\n"


def section(package: str, names: list[str]) -> Iterator[str]:
    module = importlib.import_module(package)
    yield f"## {package}"
    yield as_markdown(module.__doc__ or "")
    alike: dict[tuple[str, ...], list[str]] = {}  # many of compat's functions differ only in their names
    for name in sorted(names, key=str.lower):
        alike.setdefault(tuple(entry(getattr(module, name), name)), []).append(name)
    for parts, same in alike.items():
        yield f"### {listed(same)}"
        yield from (part.replace("{name}", same[0]) for part in parts)


def entry(value: Any, name: str) -> Iterator[str]:
    if isinstance(value, dict):
        yield f"A table of functions, with the keys {listed(value)}."
    elif not callable(value):
        yield f"An object with the attributes {listed(vars(value))}."
    else:
        if not inspect.isclass(value) or shows_its_arguments(value):
            yield call("{name}", value)
        yield as_markdown(docstring_of(value, name))
        yield from members(value) if inspect.isclass(value) else ()


def listed(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def shows_its_arguments(kind: type) -> bool:
    """Not errors, enums and options, nor classes whose objects only the library makes."""
    return "Args:" in str(kind.__doc__) or hasattr(kind, "forward")


def docstring_of(value: Any, name: str) -> str:
    if not value.__doc__ or value.__doc__.startswith(f"{name}("):  # a dataclass makes one up
        raise ValueError(f"{name} is public, and has no docstring")
    return value.__doc__


def members(kind: type) -> Iterator[str]:
    """Its options, properties and methods."""
    if issubclass(kind, Enum):
        yield f"One of {listed(kind.__members__)}."
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    if options := [field for field in fields if "help" in field.metadata]:
        yield table_of(options)
    documented = {
        name: member
        for name, member in vars(kind).items()
        if isinstance(member, (FunctionType, classmethod, staticmethod, property, cached_property))
        and member.__doc__
        and not (name.startswith("_") or INTERNAL.fullmatch(f"{kind.__name__}.{name}"))
    }
    properties = {name: member for name, member in documented.items() if isinstance(member, property | cached_property)}
    if lines := [f"- `{name}`: {' '.join(str(member.__doc__).split())}" for name, member in properties.items()]:
        yield "\n".join(["**Properties:**\n", *lines])
    for name, member in documented.items():
        if name not in properties:
            yield f"#### `{kind.__name__}.{name}`"
            yield call(name, getattr(kind, name))
            yield as_markdown(member.__doc__)


def table_of(options: list[dataclasses.Field[Any]]) -> str:
    groups = list(dict.fromkeys(field.metadata["group"] for field in options))
    rows = ["| Group | Field | Default | Meaning |", "|---|---|---|---|"]
    for field in sorted(options, key=lambda field: groups.index(field.metadata["group"])):
        default = "required" if field.default is dataclasses.MISSING else f"`{field.default!r}`"
        wanted = field.metadata["kind"].wanted
        meaning = field.metadata["help"] + f"; {wanted}" * wanted.startswith("one of")
        rows.append(f"| {field.metadata['group']} | `{field.name}` | {default} | {meaning} |")
    return "\n".join(rows)


def call(name: str, function: Any) -> str:
    """The signature as the source has it, whose annotations are strings."""
    signature, words = inspect.signature(function), []
    for parameter in signature.parameters.values():
        if parameter.kind is parameter.KEYWORD_ONLY and not any(word.startswith("*") for word in words):
            words.append("*")
        stars = {parameter.VAR_POSITIONAL: "*", parameter.VAR_KEYWORD: "**"}.get(parameter.kind, "")
        annotation = f": {parameter.annotation}" if isinstance(parameter.annotation, str) else ""
        default = "" if parameter.default is parameter.empty else f" = {shown(parameter.default)}"
        words += [f"{stars}{parameter.name}{annotation}{default}"] * (parameter.name != "self")
    returned = signature.return_annotation
    ending = f" -> {returned}" if isinstance(returned, str) and not inspect.isclass(function) else ""
    if len(line := f"{name}({', '.join(words)}){ending}") > WIDTH:
        line = "\n".join([f"{name}(", *(f"    {word}," for word in words), f"){ending}"])
    return f"```py\n{line}\n```"


def shown(default: Any) -> str:
    return f"{type(default).__name__}.{default.name}" if isinstance(default, Enum) else repr(default)


def as_markdown(docstring: str) -> str:
    """From Google's style."""

    def converted(found: re.Match[str]) -> str:
        title, body = found[1], textwrap.dedent(found[2]).strip()
        if title.startswith("Example"):
            return f"```py\n{body}\n```\n\n"
        if title in ("Returns", "Yields"):
            return f"**{title}:** {' '.join(body.split())}\n\n"
        items = [" ".join(item.split()).partition(": ") for item in re.split(r"\n(?=\S)", body)]
        lines = [f"- `{names.replace(', ', '`, `')}`: {text}" for names, _, text in items]
        return "\n".join([f"**{title}:**\n", *lines, "\n"])

    text = SECTION.sub(converted, inspect.cleandoc(docstring)).strip()
    return re.sub(r"\bdocs/([\w-]+\.md)", r"[\1](\1)", text)


if __name__ == "__main__":
    PAGE.write_text(page())
