"""The forward passes for generated tokens."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ringattn_nn.hf.enable.adapter import Adapter
from ringattn_nn.hf.enable.call import CallMask
from ringattn_nn.hf.enable.patterns import Pattern
from ringattn_nn.hf.generation import graphs
from ringattn_nn.hf.generation.cache import ShardedCache
from ringattn_nn.hf.generation.cached_call import CachedCall
from ringattn_nn.hf.generation.chunks import Steps
from ringattn_nn.hf.generation.fused import FusedLayers
from ringattn_nn.hf.generation.indexed import IndexedPass


class DecodingCall(CachedCall):
    """For up to `steps` generated tokens, which follow `columns` columns. The cache learns of them in `finish`.

    `stock_window` is the number of keys to which transformers' own cache would cut every layer, whatever its mask says.
    """

    is_step = True
    chunk: Steps

    def __init__(
        self,
        adapter: Adapter,
        cache: ShardedCache,
        graph: graphs.StepGraph,
        device: torch.device,
        columns: int,
        steps: int,
        stock_window: int | None,
    ) -> None:
        real = torch.ones((), dtype=torch.bool, device=device).expand(len(cache.lengths), columns + steps)
        super().__init__(adapter, cache, real)
        self.graph, self.columns, self.stock_window, self.all_real = graph, columns, stock_window, real
        self.chunk = Steps(cache, cache.lengths[:, None] + torch.arange(steps, device="cpu"), device)
        self.first_positions, self.longest = cache.lengths[:, None].to(device), cache.get_seq_length()
        self.numbers = torch.arange(steps, device=device).split(1)
        self.token_ids: list[Tensor] = []
        self.kept_keys: int | None = None
        self.reads_mask = False
        self.fused = FusedLayers(adapter.decoder).in_place if graphs.has_graphs(device) else nullcontext

    @property
    def is_full(self) -> bool:
        """Whether all its steps have been taken."""
        return len(self.token_ids) == len(self.numbers)

    def step(self, forward: Callable[..., Any], arguments: dict[str, Any]) -> Any:
        """The model's output for the next token. The GPU may be waiting for it, so this does little."""
        taken = len(self.token_ids)
        largest, self.keywords = self.longest + taken, list(arguments)
        self.kept_keys = self.stock_window if self.stock_window and self.stock_window <= largest else None
        regime = self.adapter.rope.regime(largest)
        if self.cache.origin["rope"] != regime:
            self.cache.origin["rope"] = None  # keys of two kinds, as in transformers' cache, serve this turn only
        tensors = {name: value for name, value in arguments.items() if isinstance(value, Tensor)}
        options = {name: value for name, value in arguments.items() if name not in tensors}
        # A step that is given a new object each time, or reads a tensor that grows, never repeats its key.
        shapes = [(name, tensor.shape, tensor.device) for name, tensor in tensors.items()]
        identities = [(name, id(value)) for name, value in options.items()]
        key = regime, self.kept_keys, shapes, identities, self.reads_mask and taken
        self.options = options  # keeps their ids taken
        run = partial(self.run, partial(forward, **options), taken, largest)
        output = self.graph.run(run, tensors | {"step": self.numbers[taken]}, key)
        self.token_ids.append(arguments["input_ids"])
        return type(output)(**{**output, "logits": output.logits.clone()})

    def run_ahead(self, token_ids: Tensor) -> None:
        """Start on `[batch, 1]` tokens before the host knows if they end the text. A state could not be taken back."""
        graph = self.graph
        if graph.graph is not None and graph.may_run_ahead and not (self.is_full or self.cache.states):
            guess = {name: tensor + 1 for name, tensor in graph.inputs.items() if name in ("position_ids", "step")}
            graph.run_ahead(guess | {"input_ids": token_ids})

    def run(self, forward: Callable[..., Any], taken: int, largest: int, tensors: dict[str, Tensor]) -> Any:
        """One pass, as a graph captures it."""
        tensors = dict(tensors)
        self.chunk.begin(tensors.pop("step"))
        self.real = self.all_real[:, : self.columns + taken + 1]
        if "position_ids" not in tensors:
            tensors["position_ids"] = self.first_positions + self.chunk.step
        if self.adapter.has_indexers:
            real = pad(self.cache.real, (0, self.real.shape[1] - self.cache.real.shape[1]), value=True)
            column = self.cache.lengths.new_full((len(real), 1), real.shape[1] - 1)
            self.indexed = IndexedPass(self.chunk, real, column, self.cache.lengths + taken)
        mask = CallMask(self)
        with self.adapter.running(self, largest), self.fused():
            output = forward(**tensors, attention_mask=mask)
        self.reads_mask |= mask.was_read
        return output

    def finish(self) -> None:
        """Count the tokens as cached."""
        self.graph.close()
        self.cache.commit(torch.cat(self.token_ids, 1).cpu().long(), self.chunk.positions[:, : len(self.token_ids)])

    def pattern(self, request: Mapping[str, Any]) -> Pattern:
        pattern = super().pattern(request)
        if self.kept_keys is not None and pattern.window is None and pattern.chunk is None:
            self.cache.origin["rope"] = None  # as part of a prompt, this token would get other keys
            return replace(pattern, window=(self.kept_keys - 1, 0))
        return pattern

    def token_counts(self) -> Tensor:
        return self.columns + self.chunk.step[None]
