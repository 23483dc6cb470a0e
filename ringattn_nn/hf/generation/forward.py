"""What transformers' loop calls in place of the model's forward."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import DynamicCache, StoppingCriteria

from ringattn_nn.hf.enable.adapter import Adapter
from ringattn_nn.hf.enable.call import CallMask
from ringattn_nn.hf.enable.hook_watch import HookWatch
from ringattn_nn.hf.enable.support import CACHE_KEYWORDS
from ringattn_nn.hf.generation.cache import ShardedCache
from ringattn_nn.hf.generation.decoding import DecodingCall
from ringattn_nn.hf.generation.graphs import StepGraph
from ringattn_nn.hf.generation.prefill import MediaCall, PromptCall
from ringattn_nn.hf.probe.shards import most_among_shards

# Decoding makes room for this many tokens at a time. In between, windows drop their old keys, and a graph is captured.
MOST_STEPS = 512


class Generation(NamedTuple):
    """What holds for one call of `generate`."""

    chunk_size: int | None
    new_tokens: int | None  # the most, if that is known
    may_share: bool  # equal rows get equal results, unless a hook sees to it that they do not
    hooks: HookWatch
    graph: StepGraph


class CachedForward:
    """The cache that transformers keeps stays empty, so its first call is whole. Later it tells the true length.

    A model that drops that cache, as Phi-3 does when its RoPE switches, wants all keys computed again.
    """

    def __init__(self, adapter: Adapter, cache: ShardedCache, generation: Generation) -> None:
        self.adapter, self.cache, self.generation = adapter, cache, generation
        self.entry, self.model_forward = adapter.entries[0], adapter.model.forward
        self.stock_cache: Any = None
        self.history: list[dict[str, Tensor]] = []  # each call's new tokens and positions
        self.decoding: DecodingCall | None = None

    def __call__(self, **arguments: Any) -> Any:
        caches = [cache for name in CACHE_KEYWORDS if (cache := arguments.pop(name, None)) is not None]
        mask = arguments.pop("attention_mask", None)
        if not self.history:
            self.prompt_mask = torch.ones_like(arguments["input_ids"], dtype=torch.bool) if mask is None else mask != 0
            self.has_interior_padding = bool((self.prompt_mask[:, :-1] > self.prompt_mask[:, 1:]).any())
        columns = slice(-1, None) if self.history else slice(None)
        new = {name: value[..., columns] for name, value in arguments.items() if name in ("input_ids", "position_ids")}
        self.history.append(new)

        if len(self.history) == 1:
            output = self.prompt(arguments, self.prompt_mask)
        elif caches:
            output = self.step(arguments | new)
        else:
            self.finish()
            self.cache.reset()
            whole = {name: torch.cat([call[name] for call in self.history], -1) for name in self.history[0]}
            output = self.prompt(arguments | whole, pad(self.prompt_mask, (0, len(self.history) - 1), value=True))

        if self.stock_cache is None:
            self.stock_cache = caches[0] if caches else DynamicCache(config=self.entry.module.config)
            self.stock_cache.get_seq_length = lambda *args, **kwargs: self.length
        if self.has_interior_padding:
            self.check_no_layer_counts_padding()
        name = next(name for name in CACHE_KEYWORDS if name in output.__dataclass_fields__)
        return type(output)(**{**output, name: self.stock_cache})

    @property
    def length(self) -> int:
        """The columns so far, padding included."""
        return self.prompt_mask.shape[1] + len(self.history) - 1

    def check_no_layer_counts_padding(self) -> None:
        """The cache holds only real tokens, but transformers' windows, chunks and scans also count those between."""
        columns = max(self.length, self.prompt_mask.shape[1] + (self.generation.new_tokens or 0) - 1)
        spans = [reach + 1 for reach in self.cache.reaches.values() if reach is not None] + [self.stock_window()]
        if self.cache.states or any(span and span < columns for span in spans):
            raise ValueError(
                "attention_mask has padding between a row's tokens, which this model's windows, chunks or recurrent "
                "layers would count; move each row's padding to its left. A kept ShardedCache still serves"
            )

    def prompt(self, arguments: dict[str, Any], real: Tensor) -> Any:
        """The output for the last token of a whole conversation."""
        if not real[:, -1].all():
            raise ValueError("attention_mask ends in padding, from which nothing can be continued; pad on the left")
        largest = int(real.sum(1).max()) - 1
        regime, hooks = self.adapter.rope.regime(largest), self.generation.hooks
        if self.cache.origin.get("rope") != regime:
            self.cache.reset()
        had_keys = bool(self.cache.get_seq_length())
        output = self.prefill(arguments, real, largest, self.generation.may_share and not hooks.has_altered)
        # A hook that alters values must see every token of every row.
        missed = hooks.has_altered and (had_keys or self.cache.shared is not None)
        of_ranks = self.cache.config.all_gather_bytes(bytes([missed]), "checking the hooks")
        if most_among_shards(self.adapter.decoder, b"\1" in of_ranks)[0]:
            self.cache.reset()
            output = self.prefill(arguments, real, largest, may_share=False)
        self.cache.origin["rope"] = regime
        return output

    def prefill(self, arguments: dict[str, Any], real: Tensor, largest: int, may_share: bool) -> Any:
        """Compute what the cache lacks. `largest` is the last position of the longest row."""
        extras = self.entry.extra_inputs(arguments)
        kind = MediaCall if extras and self.entry.has_towers else PromptCall
        call = kind(self.adapter, self.cache, arguments["input_ids"], real, self.generation.chunk_size, may_share)
        call.keywords, arguments = list(arguments), {**arguments, "attention_mask": CallMask(call)}
        with self.adapter.running(call, largest):
            if kind is MediaCall:
                return self.model_forward(**arguments | {"use_cache": False})
            call.sharded_inputs = extras
            return call.feed(self.model_forward, arguments, "logits_to_keep" in self.entry.parameters)

    def step(self, arguments: dict[str, Any]) -> Any:
        """The output for one generated token."""
        if self.decoding is None or self.decoding.is_full:
            self.finish()
            left = (self.generation.new_tokens or 0) - len(self.history) + 1
            steps, device = min(left, MOST_STEPS) if left > 0 else MOST_STEPS, arguments["input_ids"].device
            self.decoding = DecodingCall(
                self.adapter, self.cache, self.generation.graph, device, self.length - 1, steps, self.stock_window()
            )
        return self.decoding.step(self.model_forward, arguments)

    def stock_window(self) -> int | None:
        """How many keys transformers' own cache would keep, if it cuts all layers alike."""
        windows = {getattr(layer, "sliding_window", 0) for layer in getattr(self.stock_cache, "layers", ())}
        is_the_models_own = hasattr(type(self.adapter.decoder.config), "sliding_window")  # and no stray setting
        return windows.pop() if is_the_models_own and len(windows) == 1 else None

    def finish(self) -> None:
        """Bring the cache up to date with the generated tokens."""
        if self.decoding is not None:
            self.decoding.finish()
            self.decoding = None


class RunAhead(StoppingCriteria):
    """Stops nothing. Criteria are the last to see a token before transformers waits for it, with the GPU idle."""

    def __init__(self, forward: CachedForward) -> None:
        self.forward = forward

    def __call__(self, input_ids: Tensor, scores: Any, **options: Any) -> Any:
        if self.forward.decoding is not None:
            self.forward.decoding.run_ahead(input_ids[:, -1:])
        return False
