"""The collectives of a config and of a plan: compared across the ranks, and kept out of traced graphs."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TypeVar, cast

import torch
from torch import Tensor

from ringattn_nn.attention import calls
from ringattn_nn.attention.arguments import check_plain
from ringattn_nn.attention.autograd import first_order_only
from ringattn_nn.attention.entry import is_traced
from ringattn_nn.attention.group import Group
from ringattn_nn.comm.agreement import agree

_Result = TypeVar("_Result")
_Describe = Callable[[], Mapping[str, object]]


def collective(
    group: Group, operation: str, x: Tensor, describe: _Describe, run: Callable[[], _Result], may_be_late: bool = True
) -> _Result:
    """`describe` checks this rank's arguments and returns what the ranks compare. Then `run` moves `x`."""
    if group.grid.size == 1:
        describe()
        return run()

    def checked() -> Mapping[str, object]:
        check_plain(x, "the argument")
        return describe()

    def communicate() -> _Result:
        if is_traced(x) and not (isinstance(x, Tensor) and x.is_meta):
            raise RuntimeError(f"{operation} cannot be traced, since a graph would lack its messages; call it outside")
        with calls.turn(group.agreement):
            agree(group, operation, checked, x if may_be_late else None)
            with group.grid.guard(operation):
                return run()

    return calls.outside_graph(communicate) if torch.compiler.is_compiling() else communicate()


def backward(group: Group, operation: str, number: int, grad: Tensor, run: Callable[[Tensor], Tensor]) -> Tensor:
    """`number` is the forward call's. Ranks that went back through like calls in other orders would mix gradients."""

    def communicate() -> Tensor:
        with calls.turn(agreement := group.agreement):
            if agreement is not None and not grad.is_meta:
                calls.compare_backward(agreement, operation, number, grad.device)
            with group.grid.guard(f"{operation}'s backward pass"):
                return locally(operation, grad, run)

    return calls.outside_graph(communicate) if torch.compiler.is_compiling() else communicate()


def locally(operation: str, grad: Tensor, run: Callable[[Tensor], Tensor]) -> Tensor:
    """A backward pass with no comparison."""
    return cast(Tensor, first_order_only(operation, lambda: (run(grad),), grad)[0])
