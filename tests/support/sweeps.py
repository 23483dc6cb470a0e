"""Leaves repetitions of a test to `make sweeps`."""

from itertools import product

import pytest


def only(quick, cases):
    """All `cases`, of which `make test` runs those in `quick`."""
    assert all(case in cases for case in quick)
    return [
        pytest.param(*case if isinstance(case, tuple) else [case], marks=() if case in quick else pytest.mark.sweep)
        for case in cases
    ]


def crossed(first, second):
    """Every pair. `make test` runs as few as take each value of both once."""
    first, second = list(first), list(second)
    quick = [(first[i % len(first)], second[i % len(second)]) for i in range(max(len(first), len(second)))]
    return only(quick, list(product(first, second)))
