"""Carries our keywords past another trainer's `__init__`, which comes first and would refuse them."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

Init = TypeVar("Init", bound=Callable[..., None])
CARRIED = "_carried_options"


def carrying_options(stock_init: Init, own_init: Callable[..., None]) -> Init:
    """`stock_init`, which also takes the keyword-only parameters of `own_init`."""
    names = inspect.getfullargspec(inspect.unwrap(own_init)).kwonlyargs

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        vars(self).setdefault(CARRIED, {}).update({name: kwargs.pop(name) for name in names if name in kwargs})
        stock_init(self, *args, **kwargs)

    return cast(Init, __init__)


def with_carried_options(own_init: Init) -> Init:
    @functools.wraps(own_init)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        own_init(self, *args, **vars(self).pop(CARRIED, {}) | kwargs)

    return cast(Init, __init__)
