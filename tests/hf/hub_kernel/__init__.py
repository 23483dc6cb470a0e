"""Stands in for the Hub's kernels. The `kernels` package loads it, under a name of its own, as it does those."""

from . import layers  # noqa: F401, TID252
