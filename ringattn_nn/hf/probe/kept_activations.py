"""Whether the user's code holds on to activations, as a hook does that collects them for a loss."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from ringattn_nn.exactness import tensors_in
from ringattn_nn.hf.probe.trials import Trials


def keeps_activations(trials: Trials) -> bool:
    """Whether a value that was computed from the tokens outlives a pass and its output."""
    ids, real = trials.varied_batch()
    with (derived := DerivedFrom(ids)):
        trials.run(ids, real, keeps_changes=True)
    trials.mask = None  # it holds the call, and so the hidden states
    is_kept = any(tensor.is_floating_point() for tensor in derived.tensors)
    trials.state.restore()
    return is_kept


class DerivedFrom(TorchFunctionMode):
    """`tensors` are those that depend on `source`, for as long as anything else refers to them."""

    def __init__(self, source: Tensor) -> None:
        self.tensors: Any = WeakIdKeyDictionary({source: None})

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        inputs = args[:1] if name in ("to", "type_as") else [args, kwargs or {}]  # those read only the other's dtype
        if any(tensor in self.tensors for tensor in tensors_in(inputs)):
            self.tensors.update((tensor, None) for tensor in tensors_in(args[0] if name == "__setitem__" else result))
        return result
