"""A transport and a backend of a user's own."""

from dataclasses import replace

import pytest
import torch
import torch.distributed as dist

import ringattn_nn as ra
from ringattn_nn.backends import Backend
from ringattn_nn.backends.contract import BackwardPass, OutAndLse, accumulator_dtype, nothing_seen
from ringattn_nn.comm import Transport
from tests.support.cases import Case, across_ranks, assert_exact
from tests.support.ranks import relaying


class Works:
    def __init__(self, *works):
        self.works = works

    def wait(self):
        for work in self.works:
            work.wait()


class WorldTransport(Transport):
    def __init__(self):
        self.rank, self.size = dist.get_rank(), dist.get_world_size()

    def shift(self, send, receive, distance, label):
        to, source = (self.rank + distance) % self.size, (self.rank - distance) % self.size
        return Works(dist.isend(send, to), dist.irecv(receive, source))

    def all_to_all(self, send, send_counts, receive, receive_counts, label):
        assert send.dim() == receive.dim() == 1
        return Works(dist.all_to_all_single(receive, send, list(receive_counts), list(send_counts), async_op=True))

    def all_gather(self, tensor, label):
        pieces = [torch.empty_like(tensor) for _ in range(self.size)]
        dist.all_gather(pieces, tensor)
        return torch.stack(pieces)

    def all_reduce(self, tensor, label):
        dist.all_reduce(tensor)

    def all_gather_bytes(self, message, label):
        return [bytes(row) for row in self.all_gather(torch.tensor(list(message), dtype=torch.uint8), label).tolist()]


def logits_and_values(q, k, v, block, scores):
    """`[batch, heads, queries, keys]` and `[batch, heads, keys, head_dim]`."""
    assert k.shape == v.shape and q.numel() and k.numel()
    key_head = (torch.arange(q.shape[2]) + scores.first_head % scores.group) // scores.group
    logits = torch.einsum("bqhd,bkhd->bhqk", q, k[:, :, key_head]) * scores.scale
    if scores.slopes is not None:
        distance = block.query_positions[:, None] - block.key_positions[..., None, None, :]
        logits = logits - scores.slopes[..., None, None] * distance.abs()
    lo, hi = block.keys_of_query.bounds(q.device)[:, :, None, :, None]
    key = torch.arange(k.shape[1])
    return logits.masked_fill((key < lo) | (key >= hi), -torch.inf), v[:, :, key_head].transpose(1, 2)


class DenseBackend(Backend):
    name = "dense"

    def why_unavailable(self):
        return None

    def why_unsuited(self, device, dtype, head_dim):
        return None if dtype == torch.float32 else "it takes float32"

    def forward(self, q, k, v, block, scores, so_far, final):
        out, lse = so_far or nothing_seen(q, scores.sinks, accumulator_dtype(q.dtype))
        logits, values = logits_and_values(q, k, v, block, scores)
        total = torch.logaddexp(lse, logits.logsumexp(-1))
        base = total.nan_to_num(neginf=0)[..., None]
        merged = out.transpose(1, 2) * (lse[..., None] - base).exp() + (logits - base).exp() @ values
        return OutAndLse(merged.transpose(1, 2).contiguous(), total)

    def backward(self, q, result, dout, dlse, scores, deterministic):
        return DenseBackward(q, result, dout, dlse, scores)


class DenseBackward(BackwardPass):
    def __init__(self, q, result, dout, dlse, scores):
        self.q, self.lse, self.dout, self.scores, self.dq = (
            q,
            result.lse,
            dout.transpose(1, 2),
            scores,
            torch.zeros(q.shape),
        )
        self.delta = (result.out * dout).sum(-1).mT - (0 if dlse is None else dlse)

    def add_block(self, k, v, block, dk, dv, accumulate=False):
        assert dk.is_contiguous() and dv.is_contiguous()
        with torch.enable_grad():
            leaves = [each.detach().requires_grad_() for each in (self.q, k, v)]
            logits, values = logits_and_values(*leaves, block, self.scores)
            weights = (logits - self.lse.nan_to_num(neginf=0)[..., None]).exp()
            found = torch.autograd.grad((weights * (self.dout @ values.mT - self.delta[..., None])).sum(), leaves)
        self.dq += found[0]
        for target, gradient in zip((dk, dv), found[1:], strict=True):
            target.copy_(target + gradient if accumulate else gradient)

    def finish(self):
        return self.dq


DENSE = Case(40, batch=2, key_heads=2, head_dim=8, alibi=True, sinks=True, lse_gradient=True)
PACKED = replace(DENSE, documents=((30, 10), (3, 37)), padding=((0, 4), (2, 0)))
RAGGED = replace(PACKED, value_dim=5, alibi="per row", holes=(((8, 21),), ()), blocks=(((0, 9),), ()))


def extensions_are_exact(group):
    config = ra.SPConfig(**{group: WorldTransport()}, backend=DenseBackend())
    for case, relay in ((DENSE, True), (DENSE, False), (PACKED, False), (RAGGED, False)):
        with relaying(relay):
            assert_exact(case, across_ranks(case, config, "auto"))


@pytest.mark.parametrize("group", ["ring_group", "ulysses_group"])
def test_a_transport_and_a_backend_of_ones_own(ranks, group):
    ranks.run(extensions_are_exact, group)
