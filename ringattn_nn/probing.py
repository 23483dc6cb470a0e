"""The test that a sharded model must pass: outside attention, every token goes its own way.

An adapter runs the model with an attention that leaves each token to itself, and with one token NaN, which passes even
a gate whose weights are still zero. The NaN must reach no other token, and equal tokens must give equal results,
wherever they stand and however many stand beside them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ringattn_nn.exactness import tensors_in

LEAP = 100
LARGE_GRADIENT = 100.0  # so that clipping shows
# An integer that only picks elements, in these functions, leaves no trace of its value.
INDEXING = ("item", "index", "gather", "scatter", "take")
# Matrix products, and the place of the left factor among their arguments.
PRODUCTS = dict.fromkeys(("linear", "matmul", "__matmul__", "mm", "bmm", "_grouped_mm"), 0) | {"addmm": 1}
# For each hidden state in turn, the module that made it, and along the first dimension features that must be equal.
Trace = list[tuple[nn.Module, Tensor]]


@contextmanager
def stacking(model: nn.Module, stack: list[nn.Module]) -> Iterator[None]:
    """Meanwhile `stack` ends with the modules that are running, or were when one failed."""

    def leave(module: nn.Module, args: Any, output: Any) -> None:
        stack.pop()

    with ExitStack() as hooks:
        for module in model.modules():
            hooks.enter_context(module.register_forward_pre_hook(lambda module, _: stack.append(module), prepend=True))
            hooks.enter_context(module.register_forward_hook(leave))
        yield


@contextmanager
def tracing(
    model: nn.Module, shape: Sequence[int | None], device: torch.device, pick: Callable[[Tensor], Tensor]
) -> Iterator[Trace]:
    """Notes what `pick` takes from each hidden state of that shape which passes between the model's modules."""
    trace: Trace = []

    def note(module: nn.Module, value: Any) -> None:
        tensor = next(tensors_in(value), None)
        if tensor is None or hasattr(tensor, "device_mesh"):
            return
        if tensor.shape == tuple(shape) and tensor.is_floating_point():
            trace.append((module, pick(tensor)))

    with ExitStack() as hooks, RowsApart() if device.type == "cpu" else nullcontext():
        for module in model.modules():
            hooks.enter_context(module.register_forward_hook(lambda module, args, output: note(module, output)))
            for child in module.children():  # what a child is given is its parent's work
                hooks.enter_context(child.register_forward_pre_hook(lambda _, args, by=module: note(by, args[:1])))
        yield trace


def first_to_mix(trace: Trace) -> nn.Module | None:
    """The first module that passed the NaN on to another token."""
    return next((module for module, features in trace if features.isnan().any()), None)


def first_to_differ(trace: Trace, other_trace: Trace, tolerance: float) -> nn.Module | None:
    """The first module that treats equal tokens unequally."""
    if [module for module, _ in trace] != [module for module, _ in other_trace]:
        trace, other_trace = trace[-1:], other_trace[-1:]
    # Rounding grows from layer to layer, and may turn a router. A fault shows at once.
    rounding = 0.0
    for (module, features), (_, others) in zip(trace, other_trace, strict=True):
        values = torch.cat([features, others]).float().nan_to_num(0, 0, 0)  # some models rule logits out with -inf
        spread = ((values.amax(0) - values.amin(0)).max() / values.abs().max().clamp(min=torch.finfo().tiny)).item()
        if spread > max(tolerance, LEAP * rounding):
            return module
        rounding = max(rounding, spread)
    return None


def fault_of_gradients(
    output: Tensor, hidden: Tensor, trained: Sequence[Tensor], tokens: int, tolerance: float
) -> str | None:
    """How tokens meet in the backward pass from `output` to `hidden`, as it reads after a module's name."""

    def gradients(upstream_gradient: Tensor, *more: Tensor) -> tuple[Tensor, ...]:
        whole = upstream_gradient.view_as(output).to(output.dtype)
        return torch.autograd.grad(output, [hidden, *more], whole, retain_graph=True, materialize_grads=True)

    of_all = torch.arange(output.numel(), device=output.device).cos().view(tokens, -1) * LARGE_GRADIENT
    if any(gradient.nan_to_num().any() for gradient in gradients(of_all * 0, *trained)):
        return "attaches a loss of its own to the backward pass, which would see one shard"
    of_first = of_all * (torch.arange(tokens, device=output.device) == 0)[:, None]
    alone, together = (gradients(given)[0].reshape(tokens, -1).float() for given in (of_first, of_all))
    if (alone[0] - together[0]).norm() + alone[1:].norm() > 10 * tolerance * together[0].norm():
        return "mixes the gradients of tokens in the backward pass"
    return None


class CountTracker(TorchFunctionMode):
    """Follows each `arange` over the tokens. One that is used as a number would count from the start of a shard.

    No short batch need show this in its values: Llama 4's temperature begins to change at token 8,192.
    """

    def __init__(self, tokens: int) -> None:
        self.tokens = tokens
        self.stack: list[nn.Module] = []  # the modules that are running
        self.derived: dict[int, tuple[Tensor, set[nn.Module]]] = {}  # holds the tensor, to keep its id taken
        self.in_own_attention: set[nn.Module] = set()
        self.elsewhere: set[nn.Module] = set()

    def sources(self, tensor: Tensor) -> set[nn.Module]:
        return self.derived[id(tensor)][1] if id(tensor) in self.derived else set()

    def ending_in_attention(self, output: Tensor) -> Tensor:
        for source in self.sources(output):
            if source is self.stack[-1]:
                self.in_own_attention.add(source)
            else:
                self.elsewhere.add(source)
        self.derived.pop(id(output), None)
        return output

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        sources: set[nn.Module] = set()
        if func is torch.arange and len(result) == self.tokens:
            sources.add(self.stack[-1])
        read = tensors_in([args, list((kwargs or {}).values())]) if self.derived else ()
        for tensor in (tensor for tensor in read if id(tensor) in self.derived):
            if tensor.is_floating_point() or (args and tensor is args[0]) or not any(word in name for word in INDEXING):
                sources |= self.sources(tensor)
        if sources:
            for tensor in tensors_in(args[0] if name == "__setitem__" else result):
                self.derived[id(tensor)] = tensor, sources
        return result


class RowsApart(TorchFunctionMode):
    """Keeps a NaN to its own row of a matrix product.

    On AMX, oneDNN fills a short last tile with the start of the next row, and multiplies that by zeros.
    """

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        place = PRODUCTS.get(getattr(func, "__name__", ""), len(args))
        if place + 1 >= len(args) or min(args[place].ndim, args[place + 1].ndim) < 2:
            return func(*args, **(kwargs or {}))
        spoiled = args[place].isnan().any(-1, keepdim=True)
        if not spoiled.any():
            return func(*args, **(kwargs or {}))
        result = func(*args[:place], args[place].masked_fill(spoiled, 0), *args[place + 1 :], **(kwargs or {}))
        return result.masked_fill(spoiled, torch.nan)  # not in place, which a DTensor's partial sums forbid
