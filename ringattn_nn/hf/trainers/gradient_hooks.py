"""The user's hooks on parameters, which must see the group's gradient: one that clips a rank's part gets it wrong."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

from torch import Tensor, nn

from ringattn_nn.attention.arguments import is_dtensor
from ringattn_nn.config import SPConfig
from ringattn_nn.hf import upstream
from ringattn_nn.hf.enable.foreign import ForeignCode, is_foreign


def parameter_hooks(model: nn.Module) -> list[ForeignCode]:
    """Those that are the user's own, by their parameters' names."""
    return [
        ForeignCode(name, "hook", hook)
        for name, parameter in model.named_parameters()
        for hooks in upstream.hook_tables_of(parameter)
        for hook in hooks.values()
        if is_foreign(hook)
    ]


@contextmanager
def averaged_before_hooks(parameters: Iterable[nn.Parameter], config: SPConfig) -> Iterator[None]:
    """DDP would take this mean afterwards, and then finds it taken."""

    def average(gradient: Tensor) -> Tensor:
        mean = gradient / config.size
        config.all_reduce(mean.to_local() if is_dtensor(mean) else mean)  # type: ignore[attr-defined]
        return mean

    with ExitStack() as stack:
        for parameter in parameters:
            if parameter.requires_grad:
                handle = stack.enter_context(parameter.register_hook(average))
                hooks = upstream.hook_tables_of(parameter)[0]
                for key in [key for key in hooks if key != handle.id]:  # they run in the order of insertion
                    hooks[key] = hooks.pop(key)
        yield
