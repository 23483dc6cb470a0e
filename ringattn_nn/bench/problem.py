"""A case's tensors on one rank, our own run of it, and the check of that run against the oracle."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial

import torch
from torch import Tensor

from ringattn_nn.bench.cases import Case
from ringattn_nn.bench.masks import MASKS, Mask
from ringattn_nn.bench.stand_ins import Eavesdropper, IdleBackend, Replay
from ringattn_nn.config import SPConfig
from ringattn_nn.modules import HybridSPAttention
from ringattn_nn.plan.key_ranges import KeyRanges
from ringattn_nn.plan.masks import MaskArguments, SequenceMasks, key_bounds, read_tokens, read_window
from ringattn_nn.reference import dense_attention
from ringattn_nn.sequence_plan import SequencePlan

# Runs a pass, and returns the output and then any gradients, each as `[batch, tokens, heads, head_dim]`.
Passes = Callable[[], Iterable[Tensor]]
CHECKED_QUERIES = 16
DRAWN_ROWS = 1024  # of indices at once
_HOST = torch.device("cpu")


def document_ids(case: Case, device: torch.device) -> Tensor | None:
    """`[batch, queries]`, if the case has documents."""
    if case.documents is None:
        return None
    lengths = torch.tensor(case.documents)
    return torch.arange(len(lengths)).repeat_interleave(lengths).expand(case.batch, -1).to(device)


def mask_of(case: Case, device: torch.device) -> Mask | None:
    """The case's general mask, if it has one."""
    return case.mask and MASKS[case.mask[0]](device, *case.mask[1])


def indices_of(case: Case, device: torch.device) -> Tensor | None:
    """`[batch, queries, k]`, if the case has indices: random runs among the causal keys, in no order."""
    if case.indices is None:
        return None
    (runs, length), generator, chunks = case.indices, torch.Generator(device).manual_seed(0), []
    starts, within = torch.arange(0, case.key_count, length, device=device), torch.arange(length, device=device)
    for query in torch.arange(case.key_count - case.queries, case.key_count, device=device)[:, None].split(DRAWN_ROWS):
        scores = torch.rand((len(query), len(starts)), generator=generator, device=device)
        chosen = starts[scores.masked_fill_(starts > query, -1).topk(runs).indices]
        keys = (chosen[..., None] + within).flatten(1)
        chunks.append(keys.masked_fill_(keys > query, -1).int())
    return torch.cat(chunks).repeat(case.batch, 1, 1)


def operations(case: Case) -> float:
    """Of all ranks. Per unmasked pair and head, the forward pass has two products and the backward pass five."""
    queries = read_tokens(case.queries, MaskArguments(document_ids=document_ids(case, _HOST)), _HOST)
    keys = None if case.key_count == case.queries else SequenceMasks(case.key_count)
    lo, hi = key_bounds(read_window(case.causal, case.window), queries, keys, case.queries, _HOST)[:, 0]
    if mask := mask_of(case, _HOST):
        lo, hi = mask.ranges.clamp(lo[:, None, None], hi[:, None, None]).unbind(2)
    if case.indices:
        hi = hi.minimum(lo + math.prod(case.indices))
    of_keys, of_values = case.head_dim, case.value_dim or case.head_dim
    per_pair = 2 * (of_keys + of_values) + 2 * (3 * of_keys + 2 * of_values) * case.backward
    return float(per_pair * case.heads * case.batch * int((hi - lo).sum()))


def check_close(name: str, found: Tensor, expected: Tensor) -> None:
    """Raise if the difference, by its norm, is more than rounding explains."""
    error = float((found.detach().float() - expected.detach().float()).norm())
    size = max(float(expected.detach().float().norm()), 1e-3)
    if not error <= size * (1e-4 if found.dtype.itemsize >= 4 else 2e-2):
        raise RuntimeError(f"{name} is off by {error / size:.2g} of its size, so the case was not timed")


class Problem:
    """A case's plans, and this rank's shards of random q, k, v and dout."""

    def __init__(self, case: Case, config: SPConfig, device: torch.device) -> None:
        self.case, self.config, self.device = case, config, device
        self.ids, self.mask = document_ids(case, device), mask_of(case, device)
        self.indices = indices_of(case, device)
        self.plan, self.kv_plan = self._plans(config)
        generator = torch.Generator(device).manual_seed(config.rank)

        def draw(tokens: int, heads: int) -> list[Tensor]:
            shapes = ((case.batch, tokens, heads, dim) for dim in (case.head_dim, case.value_dim or case.head_dim))
            return [torch.randn(shape, generator=generator, device=device, dtype=case.dtype) for shape in shapes]

        self.q, self.dout = draw(self.plan.local_len, case.heads)
        self.k, self.v = draw(self.kv_plan.local_len, case.key_heads)

    def _plans(self, config: SPConfig) -> tuple[SequencePlan, SequencePlan]:
        case = self.case
        ids, mask = document_ids(case, _HOST), self.mask and KeyRanges(self.mask.ranges[None])
        plan = config.plan(case.queries, mask=mask, document_ids=ids, causal=case.causal, window=case.window)
        return plan, plan if case.key_count == case.queries else config.plan(case.key_count, causal=False)

    def step(self, attend: Callable[[Tensor, Tensor, Tensor], Tensor], heads_first: bool = False) -> Passes:
        """The case's passes through `attend`, which may want `[batch, heads, tokens, head_dim]` views."""
        arrange: Callable[[Tensor], Tensor] = (lambda x: x.transpose(1, 2)) if heads_first else (lambda x: x)
        q, k, v = (arrange(x).detach().requires_grad_(self.case.backward) for x in (self.q, self.k, self.v))
        dout = arrange(self.dout)

        def run() -> Iterable[Tensor]:
            out = attend(q, k, v)
            gradients = torch.autograd.grad(out, (q, k, v), dout) if self.case.backward else ()
            return map(arrange, (out.detach(), *gradients))  # lazily, so that a peer is not timed for the views

        return run

    def ours(self, config: SPConfig | None = None) -> Passes:
        """Through a module and a plan, as a model runs it."""
        return self.step(self._module(config))

    def in_layers(self, count: int, new_plan: bool = False) -> Callable[[], object]:
        """That many forward calls and then one backward pass through all, as in a model."""
        planned = self._module(None)
        layers = [[x.detach().requires_grad_() for x in (self.q, self.k, self.v)] for _ in range(count)]
        leaves = [leaf for layer in layers for leaf in layer]

        def run() -> object:
            attend = self._module(self.config) if new_plan else planned
            return torch.autograd.grad([attend(*layer) for layer in layers], leaves, [self.dout] * count)

        return run

    def _module(self, config: SPConfig | None) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
        plan, kv_plan = (self.plan, self.kv_plan) if config is None else self._plans(config)
        module = HybridSPAttention(
            config or self.config, causal=self.case.causal, window=self.case.window, softcap=self.case.softcap
        )
        indices = None if self.indices is None else plan.shard(self.indices)
        return partial(module, plan=plan, kv_plan=kv_plan, indices=indices)

    def prepare_replay(self) -> None:
        """Have the next run of a replayed rank get what the others would send it, so that it can be checked."""
        wire = self.config.ring_transport
        assert isinstance(wire, Replay)
        heard = []
        for rank in range(wire.size):
            peer = Eavesdropper(rank, wire)
            self.ours(SPConfig(peer, backend=IdleBackend(), check=False))()
            if not peer.heard:  # a relayed ring, which hands the rank's own shard back
                return
            heard.append(peer.heard)
        wire.incoming.extend(torch.cat(pieces) for pieces in zip(*heard, strict=True))

    def check(self, results: Sequence[Tensor]) -> None:
        """Compare the output and dq of some queries, in the first group of heads, with the oracle."""
        case = self.case
        real = int((self.plan.indices >= 0).sum())
        slots = torch.linspace(0, max(real - 1, 0), min(real, CHECKED_QUERIES)).long()
        query = self.plan.indices[slots]
        ahead = torch.arange(case.key_count) - (query + case.key_count - case.queries)[:, None]
        window = read_window(case.causal, case.window)
        visible = (-ahead <= window.left) & (ahead <= window.right)
        if self.ids is not None:
            ids = self.ids[0].cpu()
            visible &= ids[query, None] == ids
        if self.mask:
            visible &= self.mask.sees(
                query[:, None].to(self.device), torch.arange(case.key_count, device=self.device)
            ).cpu()
        if self.indices is not None:
            every_key = torch.arange(case.key_count)
            visible &= torch.stack([torch.isin(every_key, chosen) for chosen in self.indices[0, query].cpu()])
        sample = (slice(None), slots, slice(case.heads // case.key_heads))
        q = self.q[sample].float().requires_grad_()
        out, _ = dense_attention(q, self._whole(self.k), self._whole(self.v), visible[None], softcap=case.softcap)
        expected = out, torch.autograd.grad(out, q, self.dout[sample].float())[0]
        for name, found, truth in zip(("our output", "our dq"), results, expected, strict=False):
            check_close(name, found[sample], truth)

    def _whole(self, shard: Tensor) -> Tensor:
        """The first KV head of all ranks, in order. A replayed rank sees its own shard on every rank."""
        return self.kv_plan.gather(shard[:, :, :1]).float()
