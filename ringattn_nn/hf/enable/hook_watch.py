"""Whether the user's hooks only look on. Tokens that are not computed again, as cached or shared ones, skip them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ringattn_nn.exactness import tensors_in
from ringattn_nn.hf import upstream
from ringattn_nn.hf.enable.foreign import foreign_code, is_foreign


class HookWatch:
    """`has_altered` is true once a hook of `model` has changed a tensor, or if there is code that cannot be watched."""

    def __init__(self, model: nn.Module) -> None:
        found = [(model.get_submodule(name), kind, function) for name, kind, function in foreign_code(model)]
        self.modules = list(dict.fromkeys(module for module, kind, _ in found if kind == "hook"))
        forwards = [function is type(module).forward for module, kind, function in found if kind == "forward"]
        self.has_own_forward = bool(forwards)  # which may treat rows unequally
        self.has_altered = not all(forwards) or any(map(is_foreign, upstream.global_hooks()))
        self._before: list[list[Tensor]] = []

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Inside, what goes into each module's hooks is compared with what comes out."""
        with ExitStack() as stack:
            for module in self.modules:
                stack.enter_context(module.register_forward_pre_hook(self._remember, prepend=True, with_kwargs=True))
                stack.enter_context(module.register_forward_pre_hook(self._compare, with_kwargs=True))
                stack.enter_context(module.register_forward_hook(self._remember, prepend=True))
                stack.enter_context(module.register_forward_hook(self._compare))
            yield

    @torch.compiler.disable
    def _remember(self, module: nn.Module, *values: Any) -> None:
        self._before.append([tensor.detach().clone() for tensor in tensors_in(list(values))])

    @torch.compiler.disable
    def _compare(self, module: nn.Module, *values: Any) -> None:
        before, after = self._before.pop(), list(tensors_in(list(values)))
        self.has_altered |= len(before) != len(after) or not all(map(is_unchanged, before, after))


def is_unchanged(before: Tensor, after: Tensor) -> bool:
    """But for the dtype and the device, which FSDP's own hooks set."""
    return before.shape == after.shape and torch.allclose(before.to(after), after.detach(), 0, 0, equal_nan=True)
