"""The host's side of the kernels: from the contract's tensors to the kernels' arguments and grids."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from ringattn_nn.backends.contract import (
    BackwardPass,
    Block,
    Intervals,
    OutAndLse,
    RowGroups,
    ScoreParams,
    batch_stride,
)
from ringattn_nn.backends.tile_mask import TILE, TileMask, count_tiles
from ringattn_nn.backends.triton import compiler
from ringattn_nn.backends.triton.arguments import (
    ALIGNMENT_BYTES,
    ALIGNMENT_ELEMENTS,
    Bounds,
    Groups,
    Lse,
    Message,
    Operand,
    Result,
    Rules,
    Sizes,
    Start,
    Statistics,
    Sums,
)
from ringattn_nn.backends.triton.compiler import Kernel
from ringattn_nn.backends.triton.tile_lists import tile_lists
from ringattn_nn.backends.triton.tiles import Tile, Variant, widths_of

MAX_TOKEN_STRIDE = 1 << 28  # so that it has 31 bits in bytes
# A split must be worth the launches that join it to the others, of which the backward pass needs more.
FORWARD_SPLIT_COLUMNS, BACKWARD_SPLIT_COLUMNS = 256, 1024
PROGRAMS_PER_MULTIPROCESSOR = 2


def forward(
    q: Tensor, k: Tensor, v: Tensor, block: Block, scores: ScoreParams, so_far: OutAndLse | None, final: bool
) -> OutAndLse:
    (batch, queries, heads, _), value_dim, device = q.shape, v.shape[3], q.device
    many, few, merge = compiler.forward_kernels(device, _variant(q, value_dim, scores, block.tiles is not None))
    group, mask = min(scores.group, heads), block.tiles or block.keys_of_query
    attend = few if queries * group <= 2 * few.tile.rows else many
    grid = _grid(attend.tile, k, mask, group, value_dim, FORWARD_SPLIT_COLUMNS)
    splits, shape = grid[1], (batch, queries, heads, _aligned(value_dim))

    dtype = q.dtype if final else torch.float32
    if so_far is None:
        state, start = None, Start(None, None, 0, _plain(scores.sinks), int(scores.sinks is not None))
    else:
        state = _readable(so_far.out)
        start = Start(state, so_far.lse, 1, None, 0)
    out = state if state is not None and state.dtype == dtype else q.new_empty(shape, dtype=dtype)
    # Never in place: several programs may read one query's.
    lse = q.new_empty((batch, heads, queries), dtype=torch.float32)
    sizes = _sizes(q, k, scores, out is state and splits == 1)
    inputs = _operand(q), _operand(k), _operand(v), _bounds(mask), _rules(scores, block), sizes, start
    if splits == 1:
        attend(grid, *inputs, _result(out), Lse(lse, 1))
    else:
        parts = _result(lse.new_empty((splits, *shape))), Lse(lse.new_empty((splits, *lse.shape)), splits)
        attend(grid, *inputs, *parts)
        grid = batch * queries * heads, -(-value_dim // compiler.MERGE_WIDTH), 1
        merge(grid, *parts, sizes, _result(out), Lse(lse, 1))
    return OutAndLse(_trimmed(out, value_dim), lse)


class TritonBackward(BackwardPass):
    def __init__(
        self, q: Tensor, result: OutAndLse, dout: Tensor, dlse: Tensor | None, scores: ScoreParams, deterministic: bool
    ) -> None:
        (batch, queries, heads, _), variant = q.shape, _variant(q, dout.shape[3], scores, False)
        row_statistics = compiler.statistics_kernel(q.device, q.dtype)
        self._variant, self._deterministic = variant, deterministic
        self._q, self._scores, self._q_operand, self._dout = q, scores, _operand(q), _operand(dout)

        stride = _aligned(queries) + TILE  # a last tile of queries goes past the end
        lse, delta = q.new_empty((2, batch, heads, stride), dtype=torch.float32).unbind()
        self._statistics, self.delta = Statistics(lse, delta, stride), delta.narrow(2, 0, queries)
        grid = batch * heads * -(-queries // row_statistics.tile.rows), 1, 1
        given = Lse(result.lse.contiguous(), 1), Lse(None, 0) if dlse is None else Lse(_plain(dlse.contiguous()), 1)
        row_statistics(grid, _operand(result.out), self._dout, *given, _sizes(q, q, scores, False), self._statistics)

        self._dq: Tensor | None = None  # its own kernel's sum so far, in fp32 unless the only block has been added
        atomic = compiler.sums_dq_atomically(compiler.chip_of(q.device).family, variant, deterministic)
        self._atomic_dq = lse.new_zeros((batch, heads, stride, variant.qk_width)) if atomic else None

    def add_block(self, k: Tensor, v: Tensor, block: Block, dk: Tensor, dv: Tensor, accumulate: bool = False) -> None:
        q, scores, mask = self._q, self._scores, block.tiles or block.keys_of_query
        variant = self._variant._replace(tiled=block.tiles is not None)
        *for_dq, key_gradients = compiler.backward_kernels(q.device, variant, self._deterministic)
        inputs, rules = (self._q_operand, _operand(k), _operand(v), self._dout, self._statistics), _rules(scores, block)

        def add(
            kernel: Kernel, mask: Intervals | TileMask, group: int, totals: list[Tensor], begun: bool, *rest: Sums
        ) -> None:
            dim = max(each.shape[3] for each in totals)
            grid, bounds = _grid(kernel.tile, k, mask, group, dim, BACKWARD_SPLIT_COLUMNS), _bounds(mask)
            if grid[1] == 1 and all(map(_is_aligned, totals)):
                kernel(grid, *inputs, bounds, rules, _sizes(q, k, scores, begun), *map(_result, totals), *rest)
                return
            shapes = ((grid[1], *each.shape[:3], _aligned(each.shape[3])) for each in totals)
            parts = [q.new_empty(shape, dtype=torch.float32) for shape in shapes]
            kernel(grid, *inputs, bounds, rules, _sizes(q, k, scores, False), *map(_result, parts), *rest)
            for total, part in zip(totals, parts, strict=True):
                (total.add_ if begun else total.copy_)(part.sum(0)[..., : total.shape[3]])

        if for_dq:
            (batch, queries, heads, head_dim), begun = q.shape, self._dq is not None
            if self._dq is None:
                dtype = q.dtype if block.only else torch.float32
                self._dq = q.new_empty((batch, queries, heads, _aligned(head_dim)), dtype=dtype)
            add(for_dq[0], mask, min(scores.group, heads), [self._dq], begun)
        add(key_gradients, mask.transposed, 1, [dk, dv], accumulate, Sums(self._atomic_dq))

    def finish(self) -> Tensor:
        q = self._q
        if self._atomic_dq is not None:
            return q.new_empty(q.shape).copy_(self._atomic_dq[:, :, : q.shape[1], : q.shape[3]].transpose(1, 2))
        return q.new_zeros(q.shape) if self._dq is None else _trimmed(self._dq.to(q.dtype), q.shape[3])


def gather_rows(parts: Sequence[Tensor], rows: Tensor) -> Tensor | None:
    """None if the kernel cannot read the parts in place."""
    if not (rows.numel() and all(map(_is_aligned, parts))):
        return None
    (_, tokens, heads, _), dim = parts[0].shape, sum(each.shape[3] for each in parts)
    message, first = parts[0].new_empty(rows.shape[0] * heads * dim), _operand(parts[0])
    second = _operand(parts[1]) if len(parts) == 2 else first._replace(dim=0)
    gather, _ = compiler.message_kernels(message.device, message.dtype)
    gather((rows.shape[0], 1, 1), first, second, Message(message, rows.contiguous(), tokens, heads, dim))
    return message


def add_rows(dk: Tensor, dv: Tensor, terms: Tensor, groups: RowGroups) -> bool:
    """Whether the kernel could take these tensors."""
    terms = terms.view(1, -1, dk.shape[2], dk.shape[3] + dv.shape[3])
    if not (terms.is_contiguous() and all(map(_is_aligned, (dk, dv, terms)))):
        return False
    _, add = compiler.message_kernels(dk.device, terms.dtype if dk.dtype == torch.float32 else dk.dtype)
    where = Groups(groups.targets.contiguous(), groups.starts.contiguous(), groups.order.contiguous(), dk.shape[2])
    add((groups.targets.shape[0], 1, 1), _result(dk), _result(dv), _result(terms), where)
    return True


def _variant(q: Tensor, value_dim: int, scores: ScoreParams, tiled: bool) -> Variant:
    general = scores.softcap is not None or scores.needs_positions or not scores.scale > 0
    tf32 = q.dtype == torch.float32 and compiler.chip_of(q.device).has_tf32 and allows_tf32()
    return Variant(q.dtype, *widths_of(q.shape[3], value_dim), general, tf32, tiled)


def allows_tf32() -> bool:
    matmul = torch.backends.cuda.matmul
    # From torch 2.9 on there is a second setting, and reading the first raises once the second has been used.
    return bool(matmul.fp32_precision == "tf32" if hasattr(torch.backends, "fp32_precision") else matmul.allow_tf32)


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


def _aligned(count: int) -> int:
    return count + -count % ALIGNMENT_ELEMENTS


def _is_aligned(tensor: Tensor) -> bool:
    batch_stride, token_stride, head_stride, element_stride = tensor.stride()
    address, counts = tensor.data_ptr(), batch_stride | token_stride | head_stride | tensor.shape[3]
    whole_vectors = address % ALIGNMENT_BYTES == 0 and counts % ALIGNMENT_ELEMENTS == 0
    return whole_vectors and address != 0 and element_stride == 1 and token_stride <= MAX_TOKEN_STRIDE


def _readable(tensor: Tensor) -> Tensor:
    """The tensor itself if the kernels can read it, else a contiguous copy whose heads are padded with zeros."""
    if _is_aligned(tensor):
        return tensor
    copy = tensor.clone(memory_format=torch.contiguous_format)
    return pad(copy, (0, missing)) if (missing := -tensor.shape[3] % ALIGNMENT_ELEMENTS) else copy


def _trimmed(tensor: Tensor, dim: int) -> Tensor:
    return tensor if tensor.shape[3] == dim else tensor[..., :dim].contiguous()


def _plain(tensor: Tensor | None) -> Tensor | None:
    # The result of an asynchronous collective has no memory of its own until an operator reads it.
    return tensor if tensor is None or tensor.data_ptr() else tensor.clone()


def _operand(tensor: Tensor) -> Operand:
    tensor = _readable(tensor)
    batch_stride, token_stride, head_stride, _ = tensor.stride()
    return Operand(tensor, batch_stride, token_stride * tensor.itemsize, head_stride, tensor.shape[3])


def _result(tensor: Tensor) -> Result:
    dim = tensor.shape[-1]
    return Result(0, None, tensor, dim) if tensor.dtype == torch.float32 else Result(1, tensor, None, dim)


def _bounds(mask: Intervals | TileMask) -> Bounds:
    if isinstance(mask, TileMask):
        table, tiles, patterns = mask.derived(tile_lists)
        return Bounds(
            table, 1, table.stride(0) if len(table) > 1 else 0, 0, 0, 0, mask.columns, tiles, patterns, mask.bits
        )
    if mask.table is None:
        return Bounds(None, 0, 0, 0, *mask.band, mask.columns)
    batch = mask.table.shape[1]
    return Bounds(mask.table, 1, mask.rows if batch > 1 else 0, batch * mask.rows, 0, 0, mask.columns)


def _rules(scores: ScoreParams, block: Block) -> Rules:
    return Rules(
        scores.scale,
        scores.softcap or 0.0,
        1 / scores.softcap if scores.softcap else 0.0,
        _plain(scores.slopes),
        int(scores.slopes is not None),
        batch_stride(scores.slopes),
        scores.seed,
        int(scores.dropout * 2**32),
        1 / (1 - scores.dropout),
        block.query_positions,
        block.key_positions,
        batch_stride(block.key_positions),
    )


def _sizes(q: Tensor, k: Tensor, scores: ScoreParams, accumulate: bool) -> Sizes:
    (batch, queries, heads, _), (_, keys, kv_heads, _) = q.shape, k.shape
    return Sizes(batch, queries, keys, heads, kv_heads, scores.group, scores.first_head, int(accumulate))
