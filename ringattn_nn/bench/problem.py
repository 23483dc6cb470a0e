"""A case's tensors on one rank, our own run of it, and the check of that run against the oracle."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from ringattn_nn.bench.cases import Case
from ringattn_nn.config import SPConfig
from ringattn_nn.functional import attention
from ringattn_nn.modules import HybridSPAttention
from ringattn_nn.plan.layouts import deal
from ringattn_nn.plan.masks import key_bounds, read_tokens, read_window
from ringattn_nn.reference import dense_attention

# Runs a pass, and returns the output and then any gradients, each as `[batch, tokens, heads, head_dim]`.
Step = Callable[[], Sequence[Tensor]]
BACKWARD_PER_FORWARD = 2.5
CHECKED_QUERIES = 16
_HOST = torch.device("cpu")


def document_ids(case: Case, device: torch.device) -> Tensor | None:
    if case.documents is None:
        return None
    lengths = torch.tensor(case.documents)
    return torch.arange(len(lengths)).repeat_interleave(lengths).expand(case.batch, -1).to(device)


def operations(case: Case) -> float:
    """Of all ranks: 4 x head size per unmasked pair and head forward, and 2.5 times that backward."""
    queries = read_tokens(case.queries, None, document_ids(case, _HOST), None, _HOST)
    keys = None if case.key_count == case.queries else read_tokens(case.key_count, None, None, None, _HOST)
    lo, hi = key_bounds(read_window(case.causal, case.window), queries, keys, case.queries, _HOST)[:, 0]
    forward = 4 * case.head_dim * case.heads * case.batch * int((hi - lo).sum())
    return forward * (1 + BACKWARD_PER_FORWARD * case.backward)


def check_close(name: str, found: Tensor, expected: Tensor) -> None:
    error = float((found.detach().float() - expected.detach().float()).norm())
    size = max(float(expected.detach().float().norm()), 1e-3)
    if not error <= size * (1e-4 if found.dtype.itemsize >= 4 else 2e-2):
        raise RuntimeError(f"{name} is off by {error / size:.2g} of its size, so the case was not timed")


class Problem:
    def __init__(self, case: Case, config: SPConfig, device: torch.device) -> None:
        self.case, self.config, self.device = case, config, device
        self.ids = document_ids(case, device)
        self.plan = config.plan(case.queries, document_ids=self.ids, causal=case.causal, window=case.window)
        self.kv_plan = self.plan if case.key_count == case.queries else config.plan(case.key_count, causal=False)
        generator = torch.Generator(device).manual_seed(config.rank)

        def draw(tokens: int, heads: int) -> Tensor:
            shape = case.batch, tokens, heads, case.head_dim
            return torch.randn(shape, generator=generator, device=device, dtype=case.dtype)

        self.q, self.dout = (draw(self.plan.local_len, case.heads) for _ in range(2))
        self.k, self.v = (draw(self.kv_plan.local_len, case.key_heads) for _ in range(2))

    def step(self, attend: Callable[[Tensor, Tensor, Tensor], Tensor], heads_first: bool = False) -> Step:
        """The case's passes through `attend`, which may want `[batch, heads, tokens, head_dim]` views."""
        arrange: Callable[[Tensor], Tensor] = (lambda x: x.transpose(1, 2)) if heads_first else (lambda x: x)
        q, k, v = (arrange(each).detach().requires_grad_(self.case.backward) for each in (self.q, self.k, self.v))
        dout = arrange(self.dout)

        def run() -> Sequence[Tensor]:
            out = attend(q, k, v)
            gradients = torch.autograd.grad(out, (q, k, v), dout) if self.case.backward else ()
            return [arrange(each) for each in (out.detach(), *gradients)]

        return run

    def ours(self, config: SPConfig | None = None) -> Step:
        case, config = self.case, config or self.config
        if config.size == 1:
            masks = {"causal": case.causal, "window": case.window, "document_ids": self.ids}
            return self.step(partial(attention, **masks, backend=config.backend, deterministic=config.deterministic))  # type: ignore[arg-type]
        module = HybridSPAttention(config, causal=case.causal, window=case.window)
        return self.step(partial(module, plan=self.plan, kv_plan=self.kv_plan))

    def check(self, results: Sequence[Tensor]) -> None:
        """Compare the output and dq of some queries, in the first group of heads, with the oracle."""
        case = self.case
        real = int((self.plan.indices >= 0).sum())
        slots = torch.linspace(0, max(real - 1, 0), min(real, CHECKED_QUERIES)).long()
        query = self.plan.indices[slots]
        ahead = torch.arange(case.key_count) - (query + case.key_count - case.queries)[:, None]
        reach = read_window(case.causal, case.window)
        visible = (-ahead <= reach.left) & (ahead <= reach.right)
        if self.ids is not None:
            ids = self.ids[0].cpu()
            visible &= ids[query, None] == ids
        sample = (slice(None), slots, slice(case.heads // case.key_heads))
        q = self.q[sample].float().requires_grad_()
        out, _ = dense_attention(q, self._whole(self.k), self._whole(self.v), visible[None])
        expected = out, torch.autograd.grad(out, q, self.dout[sample].float())[0]
        for name, found, truth in zip(("our output", "our dq"), results, expected, strict=False):
            check_close(name, found[sample], truth)

    def _whole(self, shard: Tensor) -> Tensor:
        """The first key head of all ranks, in order. A replayed rank sees its own shard on every rank."""
        order = deal(self.kv_plan.layout, self.config.ring_size, self.kv_plan.local_len * self.config.ulysses_size)
        shards = self.config.all_gather(shard[:, :, :1]).movedim(0, 1).flatten(1, 2)
        return shards[:, order.flatten().argsort()[: self.case.key_count]].float()
