"""The table of tile sizes, and the choice of its row for a GPU and a kind of call."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from ringattn_nn.backends.tile_mask import TILE

MAX_HEAD_DIM = 512
NARROWEST, MLA_WIDTHS = 64, (256, 128)
FEWEST_COLUMNS = 16  # that a matrix product takes


class Tile(NamedTuple):
    """A program holds `rows` rows, and takes `columns` columns a step, with loads `stages - 1` steps ahead."""

    rows: int
    columns: int
    warps: int
    stages: int
    # If not 0, a program makes only this many elements of each head, and sums its products `chunk` elements at a time.
    slice: int = 0
    chunk: int = 0
    # For dk and dv. With a loop of its own for the tiles that need the mask, the weights stay in registers. With one
    # loop they pass through shared memory, and each product deals its tile to the warps in its own best way. Triton 3.6
    # cannot pipeline that form for Hopper's matrix instructions.
    two_loops: bool = True


class Row(NamedTuple):
    forward: Tile
    few_queries: Tile
    query_gradient: Tile
    key_gradients: Tile
    # Instead of the two before, unless the call is deterministic: five products for seven, but atomic sums for dq.
    all_gradients: Tile | None = None


class Family(NamedTuple):
    """GPUs that share their tiles. Rows are keyed by the largest head size that they take."""

    half: dict[int, Row]
    single: dict[int, Row]


def _row(*tiles: tuple[Any, ...], two_loops: bool = True) -> Row:
    forward, few_queries, query_gradient, key_gradients, *fused = (Tile(*fields) for fields in tiles)
    all_gradients = fused[0]._replace(two_loops=False) if fused else None
    return Row(forward, few_queries, query_gradient, key_gradients._replace(two_loops=two_loops), all_gradients)


# Each row lists `Row`'s tiles in order, and each tile `Tile`'s fields.
_SINGLE_IN_64_KIB = {
    64: _row((64, 32, 4, 2), (16, 32, 4, 2), (32, 32, 4, 2), (32, 32, 4, 2)),
    512: _row((64, 32, 8, 2, 128, 32), (16, 32, 4, 2, 128, 32), *[(64, 32, 8, 2, 128, 32)] * 2, two_loops=False),
}
_SINGLE = _SINGLE_IN_64_KIB | {128: _row((32, 32, 4, 2), (16, 32, 4, 2), (32, 32, 4, 2), (32, 32, 4, 2))}
_WHOLE_512, _HALF_OF_512 = (64, 64, 8, 3, 512, 64), (64, 64, 8, 3, 256, 64)
_HOPPER = Family(  # 227 KiB of shared memory
    {
        64: _row((128, 64, 4, 3), (16, 64, 4, 3), (64, 64, 4, 3), (64, 64, 4, 3)),
        128: _row((128, 128, 8, 3), (16, 64, 4, 3), (128, 64, 8, 3), (128, 64, 8, 3)),
        256: _row((128, 64, 8, 2), (16, 32, 4, 3), (128, 32, 8, 3), (32, 32, 4, 2)),
        512: _row((128, 64, 8, 3, 256, 64), (16, 32, 4, 2), _WHOLE_512, _HALF_OF_512, two_loops=False),
    },
    _SINGLE,
)
_BLACKWELL = Family(  # 227 KiB, and 512 columns of tensor memory
    {
        64: _row((128, 64, 4, 3), (16, 64, 4, 3), (128, 64, 4, 3), (128, 64, 8, 3)),
        128: _row((128, 128, 8, 2), (16, 64, 4, 3), (128, 64, 8, 3), (128, 64, 8, 2)),
        256: _row((128, 64, 8, 2), (16, 32, 4, 3), (128, 32, 8, 2), (128, 64, 8, 3, 128, 64)),
        512: _row(
            (128, 64, 8, 3, 256, 64),
            (16, 32, 4, 2),
            (128, 64, 8, 3, 256, 64),
            (128, 64, 8, 3, 128, 64),
            two_loops=False,
        ),
    },
    _SINGLE,
)
_AMPERE = Family(  # 163 KiB
    {
        64: _row((128, 64, 4, 3), (16, 64, 4, 3), (128, 64, 4, 3), (128, 32, 4, 3)),
        128: _row((128, 64, 4, 2), (16, 64, 4, 3), (256, 32, 8, 3), (64, 64, 4, 2), (128, 64, 8, 3), two_loops=False),
        256: _row((64, 64, 4, 2), (16, 32, 4, 3), (64, 64, 8, 2), (64, 64, 8, 2), (64, 64, 8, 2), two_loops=False),
        512: _row(_WHOLE_512, (16, 32, 4, 2), _WHOLE_512, _HALF_OF_512, two_loops=False),
    },
    _SINGLE,
)
_ADA = Family(  # 99 KiB
    {
        64: _row((128, 64, 4, 3), (16, 64, 4, 3), (128, 64, 4, 2), (128, 32, 4, 3)),
        128: _row((128, 64, 8, 3), (16, 64, 4, 3), (128, 32, 8, 3), (128, 32, 8, 3)),
        256: _row((64, 32, 4, 2), (16, 32, 4, 3), (32, 32, 4, 2), (32, 32, 4, 2), two_loops=False),
        512: _row(_WHOLE_512, (16, 32, 4, 2), _WHOLE_512, _HALF_OF_512, two_loops=False),
    },
    _SINGLE,
)
_OTHER = Family(  # 64 KiB
    {
        64: _row((128, 64, 4, 2), (16, 64, 4, 2), (128, 64, 4, 2), (128, 32, 4, 2)),
        128: _row((128, 64, 4, 2), (16, 64, 4, 2), (128, 32, 4, 2), (64, 32, 4, 2)),
        256: _row((64, 32, 4, 2), (16, 32, 4, 2), (64, 32, 4, 1), (32, 32, 4, 1)),
        512: _row((64, 32, 4, 2, 256, 64), (16, 32, 4, 2, 256, 64), *[(32, 32, 4, 2, 256, 64)] * 2, two_loops=False),
    },
    _SINGLE_IN_64_KIB,
)
# On Max a warp has 8 KiB of registers, or 16 KiB in the large mode, to NVIDIA's 32. So tiles are dealt to more warps,
# until each warp's sums take at most 4 KiB.
_INTEL = Family(
    {
        64: _row((128, 64, 16, 2), (16, 64, 4, 2), (128, 32, 16, 2), (128, 32, 16, 2)),
        128: _row((128, 32, 16, 2), (16, 64, 4, 2), (64, 32, 16, 2), (64, 32, 16, 2)),
        256: _row((64, 32, 16, 2), (16, 32, 4, 2), (64, 32, 32, 1), (32, 32, 16, 1)),
        512: _row((64, 32, 16, 2, 256, 64), (16, 32, 4, 2, 256, 64), *[(32, 32, 16, 2, 256, 64)] * 2, two_loops=False),
    },
    {
        64: _row((64, 32, 8, 2), (16, 32, 4, 2), (32, 32, 8, 2), (32, 32, 8, 2)),
        512: _row((64, 32, 16, 2, 128, 32), (16, 32, 4, 2, 128, 32), *[(64, 32, 32, 2, 128, 32)] * 2, two_loops=False),
    },
)
# Forward and backward, in half precision. Memory bounds these kernels, so all GPUs share them.
GATHER_ROWS = 16
GATHER_TILES = {
    width: (Tile(GATHER_ROWS, forward, warps, 2), Tile(GATHER_ROWS, backward, warps, 2))
    for width, forward, backward, warps in ((64, 64, 64, 4), (128, 64, 32, 4), (256, 32, 16, 2), (512, 16, 16, 4))
}
_BY_CAPABILITY: dict[object, Family] = {80: _AMPERE, 87: _AMPERE, 90: _HOPPER, 100: _BLACKWELL, 103: _BLACKWELL}


def family_of(vendor: str, architecture: object) -> Family:
    """For the `backend` and `arch` of a Triton target, such as "cuda" and 86."""
    if vendor == "cuda":
        return _BY_CAPABILITY.get(architecture, _ADA)
    return _INTEL if vendor == "xpu" else _OTHER


class Variant(NamedTuple):
    """All that a set of compiled kernels depends on, but for the GPU."""

    dtype: torch.dtype
    qk_width: int
    v_width: int
    general: bool  # softcap, ALiBi, dropout, or a scale that is not positive
    tf32: bool
    tiled: bool = False  # with a tile mask

    def row(self, family: Family) -> Row:
        rows = family.single if self.dtype == torch.float32 else family.half
        row = rows[min(width for width in rows if width >= self.qk_width)]
        if self.tiled:  # a program's rows must lie in one tile of the mask
            row = row._replace(query_gradient=row.query_gradient._replace(rows=min(row.query_gradient.rows, TILE)))
        if not self.general:
            return row
        return Row(*map(_for_general_scores, (row.forward, row.few_queries, row.query_gradient, row.key_gradients)))


def _for_general_scores(tile: Tile) -> Tile:
    """They need twice the registers, and are masked in every tile."""
    return tile._replace(columns=max(FEWEST_COLUMNS, tile.columns // 2), two_loops=False)


def widths_of(head_dim: int, value_dim: int) -> tuple[int, int]:
    """The sizes at which keys and values run. Only those of MLA, 192 and 128, are common enough to differ."""
    width = max(NARROWEST, 1 << (max(head_dim, value_dim) - 1).bit_length())
    return MLA_WIDTHS if width == MLA_WIDTHS[0] and value_dim <= MLA_WIDTHS[1] else (width, width)
