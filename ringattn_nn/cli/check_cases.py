"""What `ringattn-nn check` tries. Each case returns this rank's error as a share of what is allowed."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from ringattn_nn.comm import Transport
from ringattn_nn.modules import HybridSPAttention
from ringattn_nn.reference import dense_attention, visible_pairs

# Large enough to take the libraries' paths for bulk data.
MESSAGE_ELEMENTS = 1 << 18
HEADS, KEY_HEADS, HEAD_DIM = 4, 2, 64
TOKENS_PER_RANK = 160
MOST_TOKENS = 1024  # the oracle's cost is their square
FP32_TOLERANCE = 1e-4
WRONG = float("inf")


def _message(sender: int, elements: int, device: torch.device) -> Tensor:
    return torch.arange(elements, dtype=torch.float32, device=device) + sender


def _exact(*pairs: tuple[Tensor, Tensor]) -> float:
    return 0.0 if all(torch.equal(*pair) for pair in pairs) else WRONG


def all_reduce(world: Transport, device: torch.device) -> float:
    """A sum of integers, which is exact in any order."""
    total = torch.full((MESSAGE_ELEMENTS,), world.rank + 1, dtype=torch.int64, device=device)
    world.all_reduce(total, "check")
    return _exact((total, torch.full_like(total, world.size * (world.size + 1) // 2)))


def all_gather(world: Transport, device: torch.device) -> float:
    """Pieces that differ from rank to rank."""
    elements = MESSAGE_ELEMENTS // world.size
    gathered = world.all_gather(_message(world.rank, elements, device), "check")
    return _exact((gathered, torch.stack([_message(rank, elements, device) for rank in range(world.size)])))


def all_to_all(world: Transport, device: torch.device) -> float:
    """Pieces of two sizes and empty ones, as when the ranks do not divide the heads."""
    return _swap(world, device, lambda sender, receiver: (sender + receiver + 1) % 3)


def sparse_all_to_all(world: Transport, device: torch.device) -> float:
    """As packed documents give: the first rank sends only to the last, across all hosts, and then nobody sends."""
    far = _swap(world, device, lambda sender, receiver: (sender, receiver) == (0, world.size - 1))
    return max(far, _swap(world, device, lambda sender, receiver: 0))


def _swap(world: Transport, device: torch.device, size_of: Callable[[int, int], int]) -> float:
    def piece(sender: int, receiver: int) -> Tensor:
        elements = size_of(sender, receiver) * MESSAGE_ELEMENTS // world.size
        return _message(sender * world.size + receiver, elements, device)

    outgoing = [piece(world.rank, rank) for rank in range(world.size)]
    expected = [piece(rank, world.rank) for rank in range(world.size)]
    received = torch.zeros_like(torch.cat(expected))
    world.all_to_all(torch.cat(outgoing), [*map(len, outgoing)], received, [*map(len, expected)], "check").wait()
    return _exact((received, torch.cat(expected)))


def ring_shifts(world: Transport, device: torch.device) -> float:
    """The distances of both passes, in flight together."""
    mine = _message(world.rank, MESSAGE_ELEMENTS, device)
    received = {distance: torch.zeros_like(mine) for distance in (1, -1, -2) if distance % world.size}
    for pending in [world.shift(mine, buffer, distance, "check") for distance, buffer in received.items()]:
        pending.wait()
    senders = {distance: (world.rank - distance) % world.size for distance in received}
    return _exact(*((received[distance], _message(senders[distance], len(mine), device)) for distance in received))


def attention(module: HybridSPAttention, dtype: torch.dtype, device: torch.device) -> float:
    """The output and gradients of a causal module with GQA and a length that needs filler, dense and packed."""
    tokens = min(TOKENS_PER_RANK * module.config.size, MOST_TOKENS) - 1
    documents = ((torch.arange(tokens) >= first).long()[None] for first in (0, tokens // 5))
    return max(_attention_error(module, ids, dtype, device) for ids in documents)


def _attention_error(module: HybridSPAttention, ids: Tensor, dtype: torch.dtype, device: torch.device) -> float:
    tokens = ids.shape[1]
    generator = torch.Generator().manual_seed(0)
    whole = [
        torch.randn(1, tokens, heads, HEAD_DIM, generator=generator).to(dtype)
        for heads in (HEADS, KEY_HEADS, KEY_HEADS, HEADS)
    ]
    plan = module.config.plan(tokens, layout="zigzag", document_ids=ids)
    shards = _with_gradients(lambda *qkv: module(*qkv, plan), [plan.shard(tensor.to(device)) for tensor in whole])

    visible = visible_pairs(tokens, tokens, causal=True, document_ids=ids)

    def dense(precision: torch.dtype, place: torch.device) -> list[Tensor]:
        inputs = [tensor.to(place, precision) for tensor in whole]
        return [
            tensor.cpu() for tensor in _with_gradients(lambda q, k, v: dense_attention(q, k, v, visible)[0], inputs)
        ]

    truths = dense(torch.float64, torch.device("cpu"))
    limits = [FP32_TOLERANCE] * len(truths)
    if dtype != torch.float32:
        # Twice the error of plain attention in this dtype, plus one rounding.
        limits = [
            2 * _largest(plain - truth) + torch.finfo(dtype).eps / 2 * _largest(truth)
            for plain, truth in zip(dense(dtype, device), truths, strict=True)
        ]
    return max(
        _largest(shard.cpu() - plan.shard(truth)) / limit
        for shard, truth, limit in zip(shards, truths, limits, strict=True)
    )


def _with_gradients(attend: Callable[..., Tensor], tensors: list[Tensor]) -> list[Tensor]:
    """From q, k, v and the output's gradient to the output, dq, dk and dv."""
    inputs = [tensor.detach().requires_grad_() for tensor in tensors[:-1]]
    out = attend(*inputs)
    return [out.detach(), *torch.autograd.grad((out * tensors[-1]).sum(), inputs)]


def _largest(tensor: Tensor) -> float:
    return tensor.abs().nan_to_num(WRONG, WRONG).max().item()
