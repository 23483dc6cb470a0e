"""Feeding the model the tokens of a conversation that a `ShardedCache` lacks, chunk by chunk."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ringattn_nn.exactness import replaced, tensors_in
from ringattn_nn.hf.enable.adapter import Adapter
from ringattn_nn.hf.enable.boundary import check_mask_is_ours, cut_arguments
from ringattn_nn.hf.enable.call import CallMask, LayerMask
from ringattn_nn.hf.enable.patterns import Pattern
from ringattn_nn.hf.generation.cache import ShardedCache
from ringattn_nn.hf.generation.cached_call import CachedCall
from ringattn_nn.hf.generation.chunks import FirstChunk, chunk_of
from ringattn_nn.hf.generation.indexed import IndexedPass
from ringattn_nn.hf.generation.store import NO_TOKEN
from ringattn_nn.hf.probe.probe_call import ProbeCall
from ringattn_nn.hf.probe.shards import most_among_shards
from ringattn_nn.modules import HybridSPAttention
from ringattn_nn.noise import independent_noise


class PromptCall(CachedCall):
    """For a whole conversation, of which the cache may hold the start. With `may_share`, equal rows are read once."""

    def __init__(
        self,
        adapter: Adapter,
        cache: ShardedCache,
        token_ids: Tensor,
        real: Tensor,
        chunk_size: int | None,
        may_share: bool,
    ) -> None:
        super().__init__(adapter, cache, real)
        self.token_ids, self.chunk_size, self.may_share = token_ids.cpu().long(), chunk_size, may_share
        self.rows = torch.arange(len(real), device="cpu")  # those that the running chunk takes
        self.patterns: dict[Pattern, Pattern] = {}  # with their blocks cut to the chunk

    def feed(self, forward: Callable[..., Any], arguments: dict[str, Any], hides_logits: bool = False) -> Any:
        """The last token goes alone, in every row. Then all ranks get its logits, and no others are computed."""
        all_real, all_rows, real, device = self.real, self.rows, self.real.cpu(), self.real.device
        counts = real.cumsum(1) - 1
        if arguments.get("position_ids") is None:
            arguments = {**arguments, "position_ids": counts.clamp(min=0).to(device)}
        prompts, prompt_of_row = self.first_equal_rows(real, arguments).unique(return_inverse=True)
        shares = len(prompts) < len(real) and self.cache.join(prompt_of_row)
        self.rows = prompts if shares else all_rows
        columns, ends = self.chunk_ends(real, tokens_in_blocks(arguments.get("attention_mask"), real))
        has_windows = bool(getattr(self.adapter.decoder.config, "sliding_window", None))
        no_logits = {"logits_to_keep": real.new_zeros(0, dtype=torch.long, device=device)} if hides_logits else {}
        for _ in range(most_among_shards(self.adapter.decoder, len(ends))[0] - len(ends)):
            self.idle(forward)

        for start, end in zip([0, *ends], ends, strict=False):
            if shares and end == ends[-1]:
                self.cache.fork(prompt_of_row)
                self.rows, columns = all_rows, columns[prompt_of_row]
            self.real, self.piece, self.patterns = all_real[self.rows], columns[:, start:end], {}
            self.chunk = chunk_of(self.cache, self.picked(counts + 1, self.piece) - 1, device, has_windows)
            self.columns = self.chunk.shard(self.piece)
            if self.adapter.has_indexers:
                self.cache.real, self.indexed = real, IndexedPass(self.chunk, real, self.piece, self.cache.lengths)
            local = cut_arguments(arguments, real.shape, partial(self.picked, columns=self.columns))
            local |= no_logits if end < ends[-1] else {}
            local |= {"attention_mask": CallMask(self)} if isinstance(local.get("attention_mask"), CallMask) else {}
            with nullcontext() if end == start + 1 else independent_noise(self.config, self.adapter.model, device):
                output = forward(**local)
            self.cache.commit(self.picked(self.token_ids, self.piece), self.chunk.positions)
        return output

    def first_equal_rows(self, real: Tensor, arguments: Mapping[str, Any]) -> Tensor:
        """For each row, the first that has the same inputs."""
        if len(real) == 1:
            return self.rows
        features = [self.token_ids, real]
        if arguments.get("inputs_embeds") is not None:  # the same tokens may stand for other images
            features.append(arguments["inputs_embeds"].sum(2, dtype=torch.float32).cpu())
        seen: dict[bytes, int] = {}
        keys = (b"".join(feature[row].numpy().tobytes() for feature in features) for row in range(len(real)))
        first = self.rows.new_tensor([seen.setdefault(key, row) for row, key in enumerate(keys)])
        if len(seen) < len(real):
            own, others = (cut_arguments(arguments, real.shape, itemgetter(rows)) for rows in (slice(None), first))
            pairs = zip(tensors_in(list(own.values())), tensors_in(list(others.values())), strict=True)
            first = first if self.may_share and all(torch.equal(*pair) for pair in pairs) else self.rows
        of_ranks = self.config.all_gather_bytes(first.numpy().tobytes(), "comparing the prompts")
        return first if len(set(of_ranks)) == 1 else self.rows

    def chunk_ends(self, real: Tensor, in_block: Tensor) -> tuple[Tensor, list[int]]:
        """The columns of the tokens to compute, and where in them each chunk ends."""
        columns = self.uncached(real)
        if self.cache.get_seq_length() and self.picked(in_block, columns).any():
            self.cache.reset()  # only a first chunk can look ahead
            columns = self.uncached(real)
        last = columns.shape[1] - 1
        step = self.chunk_size or max(last, 1)
        first_end = min(last, max([step, *(self.picked(in_block, columns).any(0).nonzero()[:, 0] + 1).tolist()]))
        return columns, sorted({*range(first_end, last, step), last, last + 1} - {0})

    def idle(self, forward: Callable[..., Any]) -> None:
        """A pass that only takes part in the gathering of sharded weights."""
        ids = self.token_ids[:1, -1:].to(self.real.device)
        call = ProbeCall(torch.ones_like(ids, dtype=torch.bool), ids.shape)
        with replaced(self.adapter, call=call):
            forward(input_ids=ids, position_ids=ids * 0, attention_mask=CallMask(call), use_cache=False)

    def uncached(self, real: Tensor) -> Tensor:
        """The columns of the real tokens that the cache lacks, padded on the left."""
        columns = [row.nonzero()[:, 0] for row in real[self.rows]]
        self.cache.keep_common_start([row[own] for row, own in zip(self.token_ids[self.rows], columns, strict=True)])
        flipped = [own[cached:].flip(0) for own, cached in zip(columns, self.cache.lengths.tolist(), strict=True)]
        return pad_sequence(flipped, batch_first=True, padding_value=NO_TOKEN).flip(1)

    def picked(self, whole: Tensor, columns: Tensor) -> Tensor:
        """Those columns of each running row, with 0 for `NO_TOKEN`."""
        columns = columns.to(whole.device)
        values = whole[self.rows.to(whole.device)[:, None], columns]
        return values.masked_fill((columns == NO_TOKEN).view(*columns.shape, *[1] * (whole.ndim - 2)), 0)

    def token_counts(self) -> Tensor:
        return self.columns.clamp(min=0).to(self.real.device)

    def attend(
        self, attention: HybridSPAttention, pattern: Pattern, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None
    ) -> Tensor:
        if pattern.blocks is not None and pattern not in self.patterns:
            blocks = self.picked(pattern.blocks.cpu() + 1, self.piece) - 1
            if not isinstance(self.chunk, FirstChunk) and (blocks >= 0).any():
                raise ValueError("the prompt ends in a block of tokens that see each other, such as an image; add text")
            self.patterns[pattern] = replace(pattern, blocks=blocks)
        return super().attend(attention, self.patterns.get(pattern, pattern), q, k, v, sinks)


class MediaCall(PromptCall):
    """The model merges its images into the whole prompt, and only its decoder goes chunk by chunk."""

    def run_decoder(self, forward: Callable[..., Any], arguments: dict[str, Any]) -> Any:
        check_mask_is_ours(arguments)
        return self.feed(forward, {name: value for name, value in arguments.items() if name != "logits_to_keep"})


def tokens_in_blocks(masks: Any, real: Tensor) -> Tensor:
    """`[batch, tokens]`: true where tokens see later ones, as those of an image may."""
    found = torch.zeros_like(real)
    for mask in masks.values() if isinstance(masks, Mapping) else [masks]:
        if isinstance(mask, LayerMask) and mask.pattern is not None and mask.pattern.blocks is not None:
            found |= mask.pattern.blocks.cpu() >= 0
    return found
