"""General masks for drawn cases: a pattern, the form in which it is passed, and its dense truth."""

from typing import NamedTuple

import torch
from torch.nn.functional import pad

import ringattn_nn as ra
from ringattn_nn.backends.tile_mask import FULL, TILE, unpack_bits

FINE_PATTERNS = ("noise", "dilated")
PATTERNS = ("ranges", "sliding", "tiles", "few keys", *FINE_PATTERNS)
FORMS = ("boolean", "KeyRanges", "mask_mod", "BlockMask")


class MaskCase(NamedTuple):
    pattern: str = "ranges"
    form: str = "KeyRanges"
    per_row: bool = False
    seed: int = 0

    def ranges(self, batch, queries, keys):
        """In any order; some overlap, are empty or reversed, or reach beyond the keys."""
        generator, rows = torch.Generator().manual_seed(self.seed), batch if self.per_row else 1

        def draw(low, high, *shape):
            return torch.randint(low, high, (rows, *shape), generator=generator)

        query, key = torch.arange(queries)[:, None], torch.arange(keys)
        if self.pattern == "ranges":
            begin = draw(-3, keys + 3, queries, self.seed % 4)
            end = begin + draw(-2, keys // 2 + 2, queries, self.seed % 4)
        elif self.pattern == "sliding":
            begin = draw(-queries, keys + 1, 1, 3) + query * (draw(0, 3, 1, 3) - 1)
            end = begin + draw(0, keys + 2, 1, 3)
        elif self.pattern == "few keys":
            begin = draw(0, keys + 1, 1, 2).expand(-1, queries, -1)
            end = begin + draw(0, 3, queries, 2)
        elif self.pattern == "tiles":
            size = (8, 64, TILE)[self.seed % 3]
            begin = key[::size].expand(rows, queries, -1)
            end = begin + size * draw(0, 2, queries // size + 1, begin.shape[2])[:, query[:, 0] // size]
        else:
            begin = key.expand(rows, queries, -1)
            seen = draw(0, 2, queries, keys) if self.pattern == "noise" else (query + key + draw(0, 2, 1, 1)) % 2
            end = begin + seen
        return torch.stack([begin, end], -1)

    def dense(self, batch, queries, keys):
        ranges, key = self.ranges(batch, queries, keys), torch.arange(keys)
        if self.pattern in FINE_PATTERNS:
            return ranges[..., 0] < ranges[..., 1]
        return ((ranges[..., :1] <= key) & (key < ranges[..., 1:])).any(2)

    def argument(self, batch, queries, keys, device="cpu"):
        if self.form == "KeyRanges":
            return ra.KeyRanges(self.ranges(batch, queries, keys).to(device))
        dense = self.dense(batch, queries, keys).to(device)
        if self.form == "boolean":
            return dense

        def mask_mod(b, h, q, kv):
            return dense[b, q, kv] if self.per_row else dense[0][q, kv]

        if self.form == "mask_mod" or torch.__version__ < "2.6":  # whose BlockMask rounds its lengths up
            return mask_mod
        from torch.nn.attention.flex_attention import create_block_mask

        size = (TILE, 32)[self.seed % 2]
        return create_block_mask(mask_mod, batch if self.per_row else None, None, queries, keys, device, size)


def dense_of_tiles(mask):
    """A `TileMask` as bool `[batch or 1, rows, columns]`."""
    dense = pad(torch.zeros(len(mask.starts), mask.rows, mask.columns), (0, TILE, 0, TILE)).bool()
    for row, starts in zip(dense, mask.starts.tolist(), strict=True):
        for row_tile in range(len(starts) - 1):
            entries = slice(starts[row_tile], starts[row_tile + 1])
            assert (mask.tiles[entries].diff() > 0).all()
            for tile, pattern in zip(mask.tiles[entries].tolist(), mask.patterns[entries].tolist(), strict=True):
                square = row[row_tile * TILE :, tile * TILE :][:TILE, :TILE]
                square[:] = True if pattern == FULL else unpack_bits(mask.bits[pattern])
    assert not dense[:, mask.rows :].any() and not dense[:, :, mask.columns :].any()
    return dense[:, : mask.rows, : mask.columns]
