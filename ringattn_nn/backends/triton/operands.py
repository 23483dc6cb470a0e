"""From the contract's tensors and options to the kernels' arguments."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import pad

from ringattn_nn.backends.contract import (
    Block,
    Intervals,
    ScoreParams,
    batch_stride,
)
from ringattn_nn.backends.tile_mask import TileMask
from ringattn_nn.backends.triton import compiler
from ringattn_nn.backends.triton.arguments import (
    ALIGNMENT_BYTES,
    ALIGNMENT_ELEMENTS,
    Bounds,
    Operand,
    Result,
    Rules,
    Sizes,
)
from ringattn_nn.backends.triton.tile_lists import tile_lists
from ringattn_nn.backends.triton.tiles import Variant, widths_of

MAX_TOKEN_STRIDE = 1 << 28  # so that it has 31 bits in bytes


def variant(q: Tensor, value_dim: int, scores: ScoreParams, tiled: bool = False) -> Variant:
    general = scores.softcap is not None or scores.slopes is not None or scores.dropout > 0 or not scores.scale > 0
    tf32 = q.dtype == torch.float32 and compiler.chip_of(q.device).has_tf32 and allows_tf32()
    return Variant(q.dtype, *widths_of(q.shape[3], value_dim), general, tf32, tiled)


def allows_tf32() -> bool:
    matmul = torch.backends.cuda.matmul
    # From torch 2.9 on there is a second setting, and reading the first raises once the second has been used.
    return bool(matmul.fp32_precision == "tf32" if hasattr(torch.backends, "fp32_precision") else matmul.allow_tf32)


def aligned(count: int) -> int:
    return count + -count % ALIGNMENT_ELEMENTS


def is_aligned(tensor: Tensor) -> bool:
    batch_stride, token_stride, head_stride, element_stride = tensor.stride()
    address, counts = tensor.data_ptr(), batch_stride | token_stride | head_stride | tensor.shape[3]
    whole_vectors = address % ALIGNMENT_BYTES == 0 and counts % ALIGNMENT_ELEMENTS == 0
    return whole_vectors and address != 0 and element_stride == 1 and token_stride <= MAX_TOKEN_STRIDE


def readable(tensor: Tensor) -> Tensor:
    """The tensor itself if the kernels can read it, else a contiguous copy whose heads are padded with zeros."""
    if is_aligned(tensor):
        return tensor
    copy = tensor.clone(memory_format=torch.contiguous_format)
    return pad(copy, (0, missing)) if (missing := -tensor.shape[3] % ALIGNMENT_ELEMENTS) else copy


def trimmed(tensor: Tensor, dim: int) -> Tensor:
    return tensor if tensor.shape[3] == dim else tensor[..., :dim].contiguous()


def plain(tensor: Tensor | None) -> Tensor | None:
    # The result of an asynchronous collective has no memory of its own until an operator reads it.
    return tensor if tensor is None or tensor.data_ptr() else tensor.clone()


def operand(tensor: Tensor) -> Operand:
    tensor = readable(tensor)
    batch_stride, token_stride, head_stride, _ = tensor.stride()
    return Operand(tensor, batch_stride, token_stride * tensor.itemsize, head_stride, tensor.shape[3])


def result(tensor: Tensor) -> Result:
    dim = tensor.shape[-1]
    return Result(0, None, tensor, dim) if tensor.dtype == torch.float32 else Result(1, tensor, None, dim)


def bounds(mask: Intervals | TileMask) -> Bounds:
    if isinstance(mask, TileMask):
        table, tiles, patterns = mask.derived(tile_lists)
        return Bounds(
            table, 1, table.stride(0) if len(table) > 1 else 0, 0, 0, 0, mask.columns, tiles, patterns, mask.bits
        )
    if mask.table is None:
        return Bounds(None, 0, 0, 0, *mask.band, mask.columns)
    batch = mask.table.shape[1]
    return Bounds(mask.table, 1, mask.rows if batch > 1 else 0, batch * mask.rows, 0, 0, mask.columns)


def rules(scores: ScoreParams, block: Block) -> Rules:
    return Rules(
        scores.scale,
        scores.softcap or 0.0,
        1 / scores.softcap if scores.softcap else 0.0,
        plain(scores.slopes),
        int(scores.slopes is not None),
        batch_stride(scores.slopes),
        scores.seed,
        int(scores.dropout * 2**32),
        1 / (1 - scores.dropout),
        block.query_positions,
        block.key_positions,
        batch_stride(block.key_positions),
    )


def sizes(q: Tensor, k: Tensor, scores: ScoreParams, accumulate: bool) -> Sizes:
    (batch, queries, heads, _), (_, keys, kv_heads, _) = q.shape, k.shape
    return Sizes(batch, queries, keys, heads, kv_heads, scores.group, scores.first_head, int(accumulate))
