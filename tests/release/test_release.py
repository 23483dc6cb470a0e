"""A program written against a release keeps working. tests/finetune holds the released folder's format."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

import ringattn_nn as ra
from ringattn_nn.bench.cases import suites
from tests.release import interface
from tests.release.extensions import DenseBackend, WorldTransport
from tests.support.cases import Case, across_ranks, assert_exact
from tests.support.ranks import relaying

RELEASED = json.loads(Path(__file__).with_name("a88539a.json").read_text())


def split_at_keywords(listed):
    first = next((place for place, each in enumerate(listed) if each.startswith("*")), len(listed))
    return listed[:first], set(listed[first:]) - {"*"}


def takes_every_released_call(released, current):
    (old, old_keywords), (new, new_keywords) = split_at_keywords(released), split_at_keywords(current)
    added = {*new[len(old) :], *new_keywords} - old_keywords
    in_place = len(new) >= len(old) and all(
        now == was or now.startswith(f"{was}=") for was, now in zip(old, new, strict=False)
    )
    return in_place and old_keywords <= {*new, *new_keywords} and all("=" in each or "*" in each for each in added)


def test_every_released_name_and_argument_is_there():
    pytest.importorskip("transformers")
    current = interface.names()
    assert [name for name in RELEASED["names"] if name not in current] == []
    changed = {
        name: current[name]
        for name, was in RELEASED["names"].items()
        if was and not takes_every_released_call(was, current[name])
    }
    assert changed == {}


@pytest.mark.parametrize("command", RELEASED["flags"])
def test_every_released_flag_is_there_with_its_choices(command):
    current = interface.flags(command)
    for flag, choices in RELEASED["flags"][command].items():
        assert flag in current and (current[flag] is None or set(choices or ["any"]) <= set(current[flag])), flag


def test_every_released_suite_is_there():
    assert set(RELEASED["suites"]) <= set(suites("cpu"))


DENSE = Case(40, batch=2, key_heads=2, head_dim=8, alibi=True, sinks=True, lse_gradient=True)
PACKED = replace(DENSE, documents=((30, 10), (3, 37)), padding=((0, 4), (2, 0)))
LATER_OPTIONS = replace(PACKED, value_dim=5, alibi="per row", holes=(((8, 21),), ()), blocks=(((0, 9),), ()))


def extensions_are_exact(group):
    config = ra.SPConfig(**{group: WorldTransport()}, backend=DenseBackend())
    for case, relay in ((DENSE, True), (DENSE, False), (PACKED, False), (LATER_OPTIONS, False)):
        with relaying(relay):
            assert_exact(case, across_ranks(case, config, "auto"))


@pytest.mark.parametrize("group", ["ring_group", "ulysses_group"])
def test_a_released_transport_and_backend_run_every_option(ranks, group):
    ranks.run(extensions_are_exact, group)
