"""Embeddings of a token together with the few before it, as in Qwen4's mixtures of experts."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from ringattn_nn.hf.enable.call import Call
from ringattn_nn.hf.enable.swaps import StandIn, names_in
from ringattn_nn.hf.layers.scans import TOKENS_FIRST, Scan, Tensors


@contextmanager
def ngrams_sharded(layer: nn.Module, call: Call) -> Iterator[None]:
    """Inside, the layer's n-gram embeddings see the earlier tokens on other ranks."""
    with ExitStack() as stack:
        for module in layer.children():
            if {"get_conv_state", "context_len", "eos_token_id"} <= names_in(module):
                stack.enter_context(StandIn(module, partial(embedded, call, module, module.forward)))
        yield


def embedded(call: Call, module: Any, forward: Any, input_ids: Tensor, cache: Any = None, **kwargs: Any) -> Tensor:
    """Each token is a row of its own, whose context comes from the cache, as for a generated one."""
    scan = Preceding(preceding, {}, [(input_ids + 1)[..., None, None].expand(-1, -1, 1, module.context_len)], {})
    context = call.scan(scan).flatten(0, 2) - 1
    context = context.masked_fill(context < 0, module.eos_token_id)
    cache = SimpleNamespace(get_conv_state=lambda *args, **kwargs: context, update_conv_state=lambda *_, **__: None)
    return forward(input_ids.reshape(-1, 1), cache, **kwargs).view(*input_ids.shape, -1)


def preceding(ids: Tensor) -> Tensor:
    """From `[batch, tokens, heads, n]` copies of each id to the n ids before it, with 0 before the first."""
    count = ids.shape[3]
    return pad(ids[..., 0], (0, 0, count, 0)).unfold(1, count, 1)[:, :-1]


class Preceding(Scan):
    """`preceding`, as a scan."""

    ARGUMENTS: ClassVar = {"hidden_states": TOKENS_FIRST}
    BOUNDARIES = None

    def resume(self, tensors: Tensors, state: Tensor | None, is_step: bool) -> tuple[Tensor, Any]:
        """The state is the last ids."""
        ids = tensors[self.MAIN]
        batch, tokens, heads, count = ids.shape
        joined = torch.cat(
            [ids.new_zeros(batch, count, heads, count) if state is None else state.transpose(1, 2), ids], 1
        )
        return preceding(joined)[:, count:], joined[:, tokens:].transpose(1, 2).clone()
