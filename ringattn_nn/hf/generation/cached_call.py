"""The `Call` of generation: feeds the tokens that a `ShardedCache` lacks to the model, chunk by chunk."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ringattn_nn.hf.enable.adapter import Adapter
from ringattn_nn.hf.enable.boundary import check_mask_is_ours, cut_arguments
from ringattn_nn.hf.enable.call import Call, CallMask, LayerMask
from ringattn_nn.hf.enable.patterns import Pattern
from ringattn_nn.hf.enable.swaps import replaced
from ringattn_nn.hf.generation.cache import NO_TOKEN, ShardedCache
from ringattn_nn.hf.generation.chunks import Chunk, FirstChunk, chunk_of
from ringattn_nn.hf.layers.scans import Scan
from ringattn_nn.hf.probe.probe_call import ProbeCall
from ringattn_nn.modules import HybridSPAttention
from ringattn_nn.noise import independent_noise


class CachedCall(Call):
    """For one generated token, which every rank takes. `real` covers the conversation so far, this token included."""

    is_step = True
    chunk: Chunk
    kept_keys: int | None = None  # where transformers' own cache would drop the older ones, whatever the mask says

    def __init__(self, adapter: Adapter, cache: ShardedCache, token_ids: Tensor, real: Tensor) -> None:
        self.adapter, self.cache, self.config = adapter, cache, cache.config
        self.token_ids, self.real = token_ids.cpu().long(), real
        self.columns = torch.full((1, 1), real.shape[1] - 1, device="cpu")  # of this rank's tokens in `real`

    def feed(self, forward: Callable[..., Any], arguments: dict[str, Any]) -> Any:
        positions = self.cache.lengths[:, None]
        self.chunk = chunk_of(self.cache, positions, self.real.device, has_windows=False)
        if arguments.get("position_ids") is None:
            arguments = {**arguments, "position_ids": positions.to(self.real.device)}
        return self.extend(forward, arguments, self.token_ids)

    def extend(self, forward: Callable[..., Any], arguments: dict[str, Any], token_ids: Tensor) -> Any:
        try:
            output = forward(**arguments)
        except BaseException:
            if self.chunk.scanned:  # some states are a chunk ahead of the others
                self.cache.reset()
            raise
        self.cache.commit(token_ids, self.chunk.positions, self.chunk.stored)
        return output

    def pattern(self, request: Mapping[str, Any]) -> Pattern:
        pattern = super().pattern(request)
        if not pattern.causal:
            raise ValueError("generate needs causal attention, and this model's is bidirectional")
        if self.kept_keys is not None and pattern.window is None and pattern.chunk is None:
            self.cache.origin["rope"] = None  # as part of a prompt, this token would get other keys
            return replace(pattern, window=(self.kept_keys - 1, 0))
        return pattern

    def attend(
        self, attention: HybridSPAttention, pattern: Pattern, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None
    ) -> Tensor:
        return self.chunk.attend(attention, pattern, q, k, v, sinks)

    def scan(self, scan: Scan) -> Tensor:
        return self.chunk.scan(scan, self.is_step)

    def local_mask(self) -> None:
        """Scans leave padding out."""

    def token_counts(self) -> Tensor:
        return self.columns.clamp(min=0).to(self.real.device)


class PromptCall(CachedCall):
    """For a whole conversation, of which the cache may hold the start."""

    is_step = False

    def __init__(
        self, adapter: Adapter, cache: ShardedCache, token_ids: Tensor, real: Tensor, chunk_size: int | None
    ) -> None:
        super().__init__(adapter, cache, token_ids, real)
        self.chunk_size = chunk_size
        self.patterns: dict[Pattern, Pattern] = {}  # with their blocks cut to the chunk

    def feed(self, forward: Callable[..., Any], arguments: dict[str, Any], hides_logits: bool = False) -> Any:
        """The last token goes alone. Then all ranks get its logits, and no others are computed."""
        real, device = self.real.cpu(), self.real.device
        in_block = tokens_in_blocks(arguments.get("attention_mask"), real)
        columns = self.uncached(real)
        if self.cache.get_seq_length() and picked(in_block, columns).any():
            self.cache.reset()  # only a first chunk can look ahead
            columns = self.uncached(real)
        counts = real.cumsum(1) - 1
        if arguments.get("position_ids") is None:
            arguments = {**arguments, "position_ids": counts.clamp(min=0).to(device)}
        last = columns.shape[1] - 1
        step = self.chunk_size or max(last, 1)
        first_end = min(last, max([step, *(picked(in_block, columns).any(0).nonzero()[:, 0] + 1).tolist()]))
        ends = sorted({*range(first_end, last, step), last, last + 1} - {0})
        has_windows = bool(getattr(self.adapter.decoder.config, "sliding_window", None))
        no_logits = {"logits_to_keep": real.new_zeros(0, dtype=torch.long, device=device)} if hides_logits else {}
        for _ in range(most_among_replicas(self.adapter, len(ends)) - len(ends)):
            self.idle(forward)

        for start, end in zip([0, *ends], ends, strict=False):
            self.piece, self.patterns = columns[:, start:end], {}
            self.chunk = chunk_of(self.cache, picked(counts + 1, self.piece) - 1, device, has_windows)
            self.columns = self.chunk.shard(self.piece)
            local = cut_arguments(arguments, real.shape, partial(picked, columns=self.columns))
            local |= no_logits if end <= last else {}
            with nullcontext() if end == start + 1 else independent_noise(self.config, self.adapter.model, device):
                output = self.extend(forward, local, picked(self.token_ids, self.piece))
        return output

    def idle(self, forward: Callable[..., Any]) -> None:
        """A pass that only takes part in FSDP's gathering of weights."""
        ids = self.token_ids[:1, -1:].to(self.real.device)
        call = ProbeCall(torch.ones_like(ids, dtype=torch.bool), ids.shape)
        with replaced(self.adapter, call=call):
            forward(input_ids=ids, position_ids=ids * 0, attention_mask=CallMask(call), use_cache=False)

    def uncached(self, real: Tensor) -> Tensor:
        """The columns of the real tokens that the cache lacks, padded on the left."""
        columns = [row.nonzero()[:, 0] for row in real]
        rest = self.cache.keep_common_start([row[own] for row, own in zip(self.token_ids, columns, strict=True)])
        flipped = [own.flip(0)[: len(tokens)] for own, tokens in zip(columns, rest, strict=True)]
        return pad_sequence(flipped, batch_first=True, padding_value=NO_TOKEN).flip(1)

    def attend(
        self, attention: HybridSPAttention, pattern: Pattern, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None
    ) -> Tensor:
        if pattern.blocks is not None and pattern not in self.patterns:
            blocks = picked(pattern.blocks.cpu() + 1, self.piece) - 1
            if not isinstance(self.chunk, FirstChunk) and (blocks >= 0).any():
                raise ValueError("the prompt ends in a block of tokens that see each other, such as an image; add text")
            self.patterns[pattern] = replace(pattern, blocks=blocks)
        return super().attend(attention, self.patterns.get(pattern, pattern), q, k, v, sinks)


class MediaCall(PromptCall):
    """The model merges its images into the whole prompt, and only its decoder goes chunk by chunk."""

    def run_decoder(self, forward: Callable[..., Any], arguments: dict[str, Any]) -> Any:
        check_mask_is_ours(arguments)
        return self.feed(forward, {name: each for name, each in arguments.items() if name != "logits_to_keep"})


def most_among_replicas(adapter: Adapter, passes: int) -> int:
    """Under FSDP2, groups with different prompts must still run the layers equally often."""
    mesh = next((each.device_mesh for each in adapter.decoder.parameters() if hasattr(each, "device_mesh")), None)
    if mesh is None or mesh.size() <= adapter.config.size:
        return passes
    most = torch.tensor([passes], device=mesh.device_type)
    for group in mesh.get_all_groups():
        dist.all_reduce(most, dist.ReduceOp.MAX, group)
    return int(most)


def picked(whole: Tensor, columns: Tensor) -> Tensor:
    """Those columns of each row, with 0 for `NO_TOKEN`."""
    columns = columns.to(whole.device)
    values = whole[torch.arange(len(whole), device=whole.device)[:, None], columns]
    return values.masked_fill((columns == NO_TOKEN).view(*columns.shape, *[1] * (whole.ndim - 2)), 0)


def tokens_in_blocks(masks: Any, real: Tensor) -> Tensor:
    found = torch.zeros_like(real)
    for mask in masks.values() if isinstance(masks, Mapping) else [masks]:
        if isinstance(mask, LayerMask) and mask.pattern is not None and mask.pattern.blocks is not None:
            found |= mask.pattern.blocks.cpu() >= 0
    return found
