"""docs/reference.md is what the docstrings give, and they describe the arguments that there are."""

import importlib
import inspect
import re

import pytest

from tools import write_reference as reference

pytest.importorskip("transformers")
pytest.importorskip("diffusers")


def test_the_page_is_current():
    assert reference.PAGE.read_text() == reference.page(), "run `make reference`"


def documented_calls():
    for package, names in reference.public_names().items():
        for name in names:
            yield name, (value := getattr(importlib.import_module(package), name))
            members = vars(value) if inspect.isclass(value) else ()
            yield from ((f"{name}.{member}", getattr(value, member)) for member in members if member[0] != "_")


def test_docstrings_name_the_arguments_of_their_signatures():
    wrong, checked = {}, 0
    for name, function in documented_calls():
        sections = (
            dict(reference.SECTION.findall(inspect.cleandoc(function.__doc__ or ""))) if callable(function) else {}
        )
        if "Args" in sections:
            described = set(re.findall(r"\w+", " ".join(re.findall(r"^    (\S.*?):", sections["Args"], re.MULTILINE))))
            parameters = inspect.signature(function).parameters
            named = {name for name, parameter in parameters.items() if "*" not in str(parameter)[0]} - {"self"}
            is_open = len(named | {"self"}) < len(parameters.keys() | {"self"})  # it takes *args or **kwargs
            checked += 1
            if differing := (named - described) | (set() if is_open else described - named):
                wrong[name] = differing
    assert checked and not wrong
