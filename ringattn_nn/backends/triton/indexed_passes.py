"""The host's side of the kernels for indexed attention. Slots are places in a block of keys, or -1 for none."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from ringattn_nn.backends.contract import Block, OutAndLse, ScoreParams, batch_stride
from ringattn_nn.backends.tile_mask import TILE, TILE_WORDS, count_tiles
from ringattn_nn.backends.triton import compiler, operands
from ringattn_nn.backends.triton.arguments import Bits, Lists, Lse, Piece, Positions
from ringattn_nn.backends.triton.compiler import Kernel
from ringattn_nn.backends.triton.passes import TritonBackward, forward_buffers

# Atomic sums are fast only in L2, so the backward pass takes the keys in pieces of this many bytes for each KV head.
PIECE_BYTES = 32 << 20


def find_slots(indices: Tensor, block: Block) -> Tensor:
    """Of `[batch, queries, k]` positions, those that the block's intervals show. Of equal neighbours, one counts."""
    positions, slots = block.key_positions, torch.empty_like(indices)
    keys = Positions(positions, batch_stride(positions), 1 << block.keys_of_query.columns.bit_length() - 1)
    kernel, _ = compiler.index_kernels(indices.device)
    kernel(_grid_of_lists(indices), _lists(indices), keys, operands.bounds(block.keys_of_query), _lists(slots))
    return slots


def bits_of(slots: Tensor, keys: slice) -> Tensor:
    """A pattern for every tile of the queries and those keys, row by row."""
    (batch, queries, _), count = slots.shape, keys.stop - keys.start
    bits = slots.new_zeros((batch * count_tiles(queries) * count_tiles(count), TILE, TILE_WORDS))
    _, kernel = compiler.index_kernels(slots.device)
    kernel(_grid_of_lists(slots), _lists(slots), Bits(bits, keys.start, count))
    return bits


def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    slots: Tensor,
    block: Block,
    scores: ScoreParams,
    so_far: OutAndLse | None,
    final: bool,
) -> OutAndLse:
    """As `Backend.forward`, for the slots of sorted `scores.indices`."""
    kernel = compiler.gather_kernel(q.device, operands.variant(q, v.shape[3], scores), backward=False)
    inputs = operands.operand(q), operands.operand(k), operands.operand(v), _lists(slots)
    (piece,), rules = _pieces(block, scores, k.shape[1]), operands.rules(scores, block)
    start, out, lse = forward_buffers(q, v.shape[3], scores, so_far, final)
    sizes = operands.sizes(q, k, scores, out is start.out)
    kernel(_grid(kernel, q, k, scores), *inputs, piece, rules, sizes, start, operands.result(out), Lse(lse, 1))
    return OutAndLse(operands.trimmed(out, v.shape[3]), lse)


class GatherBackward(TritonBackward):
    """`slots_of` gives a block's slots of the sorted `scores.indices`."""

    def __init__(
        self,
        q: Tensor,
        result: OutAndLse,
        dout: Tensor,
        dlse: Tensor | None,
        scores: ScoreParams,
        slots_of: Callable[[Block], Tensor],
    ) -> None:
        super().__init__(q, result, dout, dlse, scores, deterministic=True)  # which gives dq one writer
        self._slots_of = slots_of

    def add_block(self, k: Tensor, v: Tensor, block: Block, dk: Tensor, dv: Tensor, accumulate: bool = False) -> None:
        q, scores, slots = self._q, self._scores, self._slots_of(block)
        kernel = compiler.gather_kernel(q.device, self._variant, backward=True)
        inputs = self._q_operand, operands.operand(k), operands.operand(v), self._dout, self._statistics, _lists(slots)
        sums = [_sums_for(gradient, accumulate) for gradient in (dk, dv)]
        rules, key_bytes = operands.rules(scores, block), (k.shape[3] + v.shape[3]) * (k.itemsize + sums[0].itemsize)
        for piece in _pieces(block, scores, PIECE_BYTES // key_bytes):
            dq, begun = self._sum_of_dq(block.only and piece.count == 1)
            results = map(operands.result, (dq, *sums))
            kernel(_grid(kernel, q, k, scores), *inputs, piece, rules, operands.sizes(q, k, scores, begun), *results)
        for gradient, total in zip((dk, dv), sums, strict=True):
            if total is not gradient:
                (gradient.add_ if accumulate else gradient.copy_)(total[..., : gradient.shape[3]])


def _sums_for(gradient: Tensor, accumulate: bool) -> Tensor:
    if gradient.dtype == torch.float32 and operands.is_aligned(gradient):
        return gradient if accumulate else gradient.zero_()
    return gradient.new_zeros((*gradient.shape[:3], operands.aligned(gradient.shape[3])), dtype=torch.float32)


def _pieces(block: Block, scores: ScoreParams, most_keys: int) -> list[Piece]:
    indices, positions, keys = scores.indices, block.key_positions, block.keys_of_query.columns
    assert indices is not None and positions is not None
    batch, queries, length = indices.shape
    count = -(-keys // most_keys) if queries * length > keys else 1
    last_keys = torch.arange(count + 1, device=indices.device) * keys // count - 1
    # The key before the first has no position, so it takes the one below the first's.
    last_positions = positions[..., None, last_keys.clamp(min=0)] - (last_keys < 0).int()
    ends = last_positions.expand(batch, queries, -1).contiguous()
    cuts = torch.searchsorted(indices, ends, right=True, out_int32=True)
    return [Piece(cuts, index, count) for index in range(count)]


def _lists(tensor: Tensor) -> Lists:
    return Lists(tensor, *tensor.shape[1:])


def _grid_of_lists(tensor: Tensor) -> tuple[int, int, int]:
    batch, queries, length = tensor.shape
    return batch * queries, -(-length // compiler.LIST_WIDTH), 1


def _grid(kernel: Kernel, q: Tensor, k: Tensor, scores: ScoreParams) -> tuple[int, int, int]:
    batch, queries, heads, _ = q.shape
    return batch * k.shape[2] * queries * -(-min(scores.group, heads) // kernel.tile.rows), 1, 1
