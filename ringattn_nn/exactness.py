"""Holding a sharded model to its stock self: trial runs that leave no trace, their comparison, and the refusal."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

# Relative errors. In 16 bits, two correct attention kernels differ by a few percent in a deep model's gradient.
TOLERANCES = {torch.bfloat16: 5e-2, torch.float16: 1e-2}
FULL_PRECISION_TOLERANCE = 1e-4


@dataclass(frozen=True)
class Verification:
    """What `verify` returns. It is true if the loss and the gradient both match, and prints as a one-line verdict.

    Attributes:
        loss, stock_loss: of the sharded model, and of the unsharded one.
        gradient_error: relative, over all trainable parameters together.
        worst_parameter: the name of the one whose gradient is furthest off.
        tolerance: the greatest relative error that counts as a match.
    """

    loss: float
    stock_loss: float
    gradient_error: float
    worst_parameter: str
    tolerance: float

    @property
    def loss_error(self) -> float:
        """The loss's relative error."""
        return abs(self.loss - self.stock_loss) / max(abs(self.stock_loss), torch.finfo().tiny)

    @property
    def ok(self) -> bool:
        """Whether both errors are within the tolerance."""
        return self.loss_error <= self.tolerance and self.gradient_error <= self.tolerance

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        verdict = "match" if self.ok else f"MISMATCH, most of all in {self.worst_parameter}"
        return (
            f"{verdict}: loss {self.loss:.6f} sharded, {self.stock_loss:.6f} unsharded; relative error of the loss "
            f"{self.loss_error:.1e}, of the gradient {self.gradient_error:.1e} (tolerance {self.tolerance:.0e})"
        )


class Outcome(NamedTuple):
    """A loss, and the gradient of each trained parameter."""

    loss: Tensor
    gradients: Sequence[Tensor]


def compared(found: Outcome, expected: Outcome, names: Iterable[str], tolerance: float) -> Verification:
    """The relative errors of `found`. `names` are those of the gradients."""
    pairs = zip(found.gradients, expected.gradients, strict=True)
    errors = torch.stack([(one.float() - other).norm() for one, other in pairs])
    norm = torch.stack([gradient.float().norm() for gradient in expected.gradients]).norm()
    worst, error = list(names)[int(errors.argmax())], (errors.norm() / norm).item() if errors.any() else 0.0
    return Verification(found.loss.item(), expected.loss.item(), error, worst, tolerance)


def gradients_of(loss: Tensor, parameters: dict[str, nn.Parameter]) -> tuple[Tensor, ...]:
    """With zeros for unused parameters. It leaves `.grad` alone."""
    return torch.autograd.grad(loss, list(parameters.values()), allow_unused=True, materialize_grads=True)


def tolerance_for(model: nn.Module, device: torch.device, by_dtype: Mapping[torch.dtype, float]) -> float:
    """That of the coarsest dtype that it computes in."""
    dtypes = {parameter.dtype for parameter in model.parameters()}
    if torch.is_autocast_enabled(device.type):
        dtypes.add(torch.get_autocast_dtype(device.type))
    return max(by_dtype.get(dtype, FULL_PRECISION_TOLERANCE) for dtype in dtypes)


def refusal(model: nn.Module, reason: str) -> ValueError:
    """The error for a model that cannot be sharded."""
    return ValueError(f"{type(model).__name__} cannot be sharded: {reason}")


@contextmanager
def replaced(module: object, /, **attributes: object) -> Iterator[None]:
    """Set attributes for a while. Whatever a property's setter adds goes too."""
    before = dict(vars(module))
    for name, value in attributes.items():
        setattr(module, name, value)
    changed = [name for name, value in vars(module).items() if name not in before or before[name] is not value]
    try:
        yield
    finally:
        for name in changed:
            del vars(module)[name]
        vars(module).update({name: before[name] for name in changed if name in before})


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Evaluation mode for a while."""
    modes = [(module, module.training) for module in model.modules()]
    for module, _ in modes:  # not model.eval(), which may also exchange kernels
        module.training = False
    try:
        yield
    finally:
        for module, training in modes:
            module.training = training


def uncompiled() -> AbstractContextManager[Any]:
    """Layers that were compiled one by one would be compiled again for the probe."""
    can_switch = hasattr(torch.compiler, "set_stance") and not torch.compiler.is_compiling()
    return torch.compiler.set_stance("force_eager") if can_switch else nullcontext()


def tensors_in(value: Any) -> Iterator[Tensor]:
    """The tensors in nested lists, tuples and mappings."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, (list, tuple, Mapping)):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(part)
