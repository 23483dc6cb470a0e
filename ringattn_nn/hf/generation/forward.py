"""What transformers' loop calls in place of the model's forward."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from ringattn_nn.hf.enable.adapter import Adapter
from ringattn_nn.hf.enable.call import CallMask
from ringattn_nn.hf.enable.support import CACHE_KEYWORDS
from ringattn_nn.hf.generation.cache import ShardedCache
from ringattn_nn.hf.generation.cached_call import CachedCall, MediaCall, PromptCall


class CachedForward:
    """The cache that transformers keeps stays empty, so its first call is whole. Later it tells the true length.

    A model that drops that cache, as Phi-3 does when its RoPE switches, wants all keys computed again.
    """

    def __init__(self, adapter: Adapter, cache: ShardedCache, chunk_size: int | None) -> None:
        self.adapter, self.cache, self.chunk_size = adapter, cache, chunk_size
        self.entry, self.model_forward = adapter.entries[0], adapter.model.forward
        self.__signature__ = inspect.signature(adapter.model.forward)  # generate reads it
        self.stock_cache: Any = None
        self.history: list[dict[str, Tensor]] = []
        self.length = 0

    def __call__(self, **arguments: Any) -> Any:
        caches = [each for name in CACHE_KEYWORDS if (each := arguments.pop(name, None)) is not None]
        mask, ids = arguments.pop("attention_mask", None), arguments["input_ids"]
        columns = slice(-1, None) if self.history else slice(None)
        real = torch.ones_like(ids[:, columns], dtype=torch.bool) if mask is None else mask[:, columns] != 0
        new: dict[str, Tensor] = {
            name: arguments[name][..., columns] for name in ("input_ids", "position_ids") if name in arguments
        }
        self.history.append({**new, "real": real})
        self.length += real.shape[1]

        if len(self.history) == 1:
            output = self.prompt(arguments, real)
        elif caches:
            output = self.step(arguments | new)
        else:
            self.cache.reset()
            whole = {name: torch.cat([each[name] for each in self.history], -1) for name in self.history[0]}
            real = whole.pop("real")
            output = self.prompt(arguments | whole, real)

        if self.stock_cache is None:
            self.stock_cache = caches[0] if caches else DynamicCache(config=self.entry.module.config)
            self.stock_cache.get_seq_length = lambda *args, **kwargs: self.length
        name = next(name for name in CACHE_KEYWORDS if name in output.__dataclass_fields__)
        return type(output)(**{**output, name: self.stock_cache})

    def prompt(self, arguments: dict[str, Any], real: Tensor) -> Any:
        if not real[:, -1].all():
            raise ValueError("attention_mask ends in padding, from which nothing can be continued; pad on the left")
        largest = int(real.sum(1).max()) - 1
        regime = self.adapter.rope.regime(largest)
        if self.cache.origin.get("rope") != regime:
            self.cache.reset()
        extras = self.entry.extra_inputs(arguments)
        kind = MediaCall if extras and self.entry.has_towers else PromptCall
        call = kind(self.adapter, self.cache, arguments["input_ids"], real, self.chunk_size)
        call.keywords, arguments = list(arguments), {**arguments, "attention_mask": CallMask(call)}
        with self.adapter.running(call, largest):
            if kind is MediaCall:
                output = self.model_forward(**arguments | {"use_cache": False})
            else:
                call.sharded_inputs = extras
                output = call.feed(self.model_forward, arguments, "logits_to_keep" in self.entry.parameters)
        self.cache.origin["rope"] = regime
        return output

    def step(self, arguments: dict[str, Any]) -> Any:
        ids, largest = arguments["input_ids"], self.cache.get_seq_length()
        real = ids.new_ones((), dtype=torch.bool).expand(len(ids), self.length)
        call = CachedCall(self.adapter, self.cache, ids, real)
        call.keywords = list(arguments)
        windows = {getattr(layer, "sliding_window", 0) for layer in getattr(self.stock_cache, "layers", ())}
        is_the_models_own = hasattr(type(self.adapter.decoder.config), "sliding_window")  # and no stray setting
        if is_the_models_own and len(windows) == 1 and 0 < min(windows) <= largest:
            call.kept_keys = windows.pop()
        if self.cache.origin["rope"] != self.adapter.rope.regime(largest):
            self.cache.origin["rope"] = None  # keys of two kinds, as in transformers' cache, serve this turn only
        with self.adapter.running(call, largest):
            return call.feed(self.model_forward, {**arguments, "attention_mask": CallMask(call)})
