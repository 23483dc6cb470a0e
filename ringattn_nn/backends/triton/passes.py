"""The host's side of the kernels: from the contract's tensors to the kernels' arguments and grids."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ringattn_nn.backends.contract import (
    BackwardPass,
    Block,
    Intervals,
    OutAndLse,
    RowGroups,
    ScoreParams,
)
from ringattn_nn.backends.tile_mask import TILE, TileMask, count_tiles
from ringattn_nn.backends.triton import compiler, operands
from ringattn_nn.backends.triton.arguments import (
    Groups,
    Lse,
    Message,
    Start,
    Statistics,
    Sums,
)
from ringattn_nn.backends.triton.compiler import Kernel
from ringattn_nn.backends.triton.tiles import Tile

# A split must be worth the launches that join it to the others, of which the backward pass needs more.
FORWARD_SPLIT_COLUMNS, BACKWARD_SPLIT_COLUMNS = 256, 1024
PROGRAMS_PER_MULTIPROCESSOR = 2


def forward(
    q: Tensor, k: Tensor, v: Tensor, block: Block, scores: ScoreParams, so_far: OutAndLse | None, final: bool
) -> OutAndLse:
    (batch, queries, heads, _), value_dim, device = q.shape, v.shape[3], q.device
    many, few, merge = compiler.forward_kernels(device, operands.variant(q, value_dim, scores, block.tiles is not None))
    group, mask = min(scores.group, heads), block.tiles or block.keys_of_query
    attend = few if queries * group <= 2 * few.tile.rows else many
    grid = _grid(attend.tile, k, mask, group, value_dim, FORWARD_SPLIT_COLUMNS)
    splits, (start, out, lse) = grid[1], forward_buffers(q, value_dim, scores, so_far, final)
    sizes = operands.sizes(q, k, scores, out is start.out and splits == 1)
    inputs = (
        operands.operand(q),
        operands.operand(k),
        operands.operand(v),
        operands.bounds(mask),
        operands.rules(scores, block),
        sizes,
        start,
    )
    if splits == 1:
        attend(grid, *inputs, operands.result(out), Lse(lse, 1))
    else:
        parts = operands.result(lse.new_empty((splits, *out.shape))), Lse(lse.new_empty((splits, *lse.shape)), splits)
        attend(grid, *inputs, *parts)
        grid = batch * queries * heads, -(-value_dim // compiler.MERGE_WIDTH), 1
        merge(grid, *parts, sizes, operands.result(out), Lse(lse, 1))
    return OutAndLse(operands.trimmed(out, value_dim), lse)


def forward_buffers(
    q: Tensor, value_dim: int, scores: ScoreParams, so_far: OutAndLse | None, final: bool
) -> tuple[Start, Tensor, Tensor]:
    """What a launch starts from, and the output and lse that it writes. The output may be the one that it reads."""
    (batch, queries, heads, _), dtype = q.shape, q.dtype if final else torch.float32
    if so_far is None:
        start = Start(None, None, 0, operands.plain(scores.sinks), int(scores.sinks is not None))
    else:
        start = Start(operands.readable(so_far.out), so_far.lse, 1, None, 0)
    in_place = start.out is not None and start.out.dtype == dtype
    out = start.out if in_place else q.new_empty((batch, queries, heads, operands.aligned(value_dim)), dtype=dtype)
    # Never in place: several programs may read one query's.
    return start, out, q.new_empty((batch, heads, queries), dtype=torch.float32)


class TritonBackward(BackwardPass):
    def __init__(
        self, q: Tensor, result: OutAndLse, dout: Tensor, dlse: Tensor | None, scores: ScoreParams, deterministic: bool
    ) -> None:
        (batch, queries, heads, _), variant = q.shape, operands.variant(q, dout.shape[3], scores)
        row_statistics = compiler.statistics_kernel(q.device, q.dtype)
        self._variant, self._deterministic = variant, deterministic
        self._q, self._scores, self._q_operand, self._dout = q, scores, operands.operand(q), operands.operand(dout)

        stride = operands.aligned(queries) + TILE  # a last tile of queries goes past the end
        lse, delta = q.new_empty((2, batch, heads, stride), dtype=torch.float32).unbind()
        self._statistics, self.delta = Statistics(lse, delta, stride), delta.narrow(2, 0, queries)
        grid = batch * heads * -(-queries // row_statistics.tile.rows), 1, 1
        given = (
            Lse(result.lse.contiguous(), 1),
            Lse(None, 0) if dlse is None else Lse(operands.plain(dlse.contiguous()), 1),
        )
        row_statistics(
            grid,
            operands.operand(result.out),
            self._dout,
            *given,
            operands.sizes(q, q, scores, False),
            self._statistics,
        )

        self._dq: Tensor | None = None  # its own kernel's sum so far, in fp32 unless the only block has been added
        atomic = compiler.sums_dq_atomically(compiler.chip_of(q.device).family, variant, deterministic)
        self._atomic_dq = lse.new_zeros((batch, heads, stride, variant.qk_width)) if atomic else None

    def add_block(self, k: Tensor, v: Tensor, block: Block, dk: Tensor, dv: Tensor, accumulate: bool = False) -> None:
        q, scores, mask = self._q, self._scores, block.tiles or block.keys_of_query
        variant = self._variant._replace(tiled=block.tiles is not None)
        *for_dq, key_gradients = compiler.backward_kernels(q.device, variant, self._deterministic)
        inputs, rules = (
            (self._q_operand, operands.operand(k), operands.operand(v), self._dout, self._statistics),
            operands.rules(scores, block),
        )

        def add(
            kernel: Kernel, mask: Intervals | TileMask, group: int, totals: list[Tensor], begun: bool, *rest: Sums
        ) -> None:
            dim = max(total.shape[3] for total in totals)
            grid, bounds = _grid(kernel.tile, k, mask, group, dim, BACKWARD_SPLIT_COLUMNS), operands.bounds(mask)
            if grid[1] == 1 and all(map(operands.is_aligned, totals)):
                kernel(
                    grid,
                    *inputs,
                    bounds,
                    rules,
                    operands.sizes(q, k, scores, begun),
                    *map(operands.result, totals),
                    *rest,
                )
                return
            shapes = ((grid[1], *total.shape[:3], operands.aligned(total.shape[3])) for total in totals)
            parts = [q.new_empty(shape, dtype=torch.float32) for shape in shapes]
            kernel(
                grid, *inputs, bounds, rules, operands.sizes(q, k, scores, False), *map(operands.result, parts), *rest
            )
            for total, part in zip(totals, parts, strict=True):
                (total.add_ if begun else total.copy_)(part.sum(0)[..., : total.shape[3]])

        if for_dq:
            dq, begun = self._sum_of_dq(block.only)
            add(for_dq[0], mask, min(scores.group, q.shape[2]), [dq], begun)
        add(key_gradients, mask.transposed, 1, [dk, dv], accumulate, Sums(self._atomic_dq))

    def _sum_of_dq(self, only_term: bool) -> tuple[Tensor, bool]:
        """Where a launch puts its part of dq, and whether a value is there already."""
        q, begun = self._q, self._dq is not None
        if self._dq is None:
            shape = *q.shape[:3], operands.aligned(q.shape[3])
            self._dq = q.new_empty(shape, dtype=q.dtype if only_term else torch.float32)
        return self._dq, begun

    def finish(self) -> Tensor:
        q = self._q
        if self._atomic_dq is not None:
            return q.new_empty(q.shape).copy_(self._atomic_dq[:, :, : q.shape[1], : q.shape[3]].transpose(1, 2))
        return q.new_zeros(q.shape) if self._dq is None else operands.trimmed(self._dq.to(q.dtype), q.shape[3])


def gather_rows(parts: Sequence[Tensor], rows: Tensor) -> Tensor | None:
    """None if the kernel cannot read the parts in place."""
    if not (rows.numel() and all(map(operands.is_aligned, parts))):
        return None
    (_, tokens, heads, _), dim = parts[0].shape, sum(part.shape[3] for part in parts)
    message, first = parts[0].new_empty(rows.shape[0] * heads * dim), operands.operand(parts[0])
    second = operands.operand(parts[1]) if len(parts) == 2 else first._replace(dim=0)
    gather, _ = compiler.message_kernels(message.device, message.dtype)
    gather((rows.shape[0], 1, 1), first, second, Message(message, rows.contiguous(), tokens, heads, dim))
    return message


def add_rows(dk: Tensor, dv: Tensor, terms: Tensor, groups: RowGroups) -> bool:
    """Whether the kernel could take these tensors."""
    terms = terms.view(1, -1, dk.shape[2], dk.shape[3] + dv.shape[3])
    if not (terms.is_contiguous() and all(map(operands.is_aligned, (dk, dv, terms)))):
        return False
    _, add = compiler.message_kernels(dk.device, terms.dtype if dk.dtype == torch.float32 else dk.dtype)
    where = Groups(groups.targets.contiguous(), groups.starts.contiguous(), groups.order.contiguous(), dk.shape[2])
    add((groups.targets.shape[0], 1, 1), operands.result(dk), operands.result(dv), operands.result(terms), where)
    return True


def _grid(
    tile: Tile, k: Tensor, mask: Intervals | TileMask, group: int, dim: int, least_columns: int
) -> tuple[int, int, int]:
    """Tiles of rows, splits of their columns, and slices of the head. Columns are split only to fill the GPU.

    Each row of the mask stands for `group` rows of the tiles.
    """
    (batch, _, kv_heads, _), rows, columns = k.shape, mask.rows * group, mask.columns
    if isinstance(mask, TileMask):
        if mask.rows > TILE:  # the ragged tile may come at any turn
            rows = count_tiles(mask.rows) * TILE * group
    elif mask.table is None:
        columns = min(columns, mask.band[1] - mask.band[0] + mask.rows)
    tiles, slices = batch * kv_heads * -(-rows // tile.rows), -(-dim // tile.slice) if tile.slice else 1
    room = PROGRAMS_PER_MULTIPROCESSOR * compiler.chip_of(k.device).multiprocessors // (tiles * slices)
    return tiles, max(1, min(room, columns // least_columns, compiler.MOST_SPLITS)), slices
