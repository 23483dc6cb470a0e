"""What the ring asks of a backend. Tensors are `[batch, tokens, heads, head_dim]`, and none is empty."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from ringattn_nn.backends.abi import KEY_CHUNK
from ringattn_nn.backends.tile_mask import TileMask


@dataclass(frozen=True, eq=False)
class Intervals:
    """Row `i` sees the columns `[lo[i], hi[i])`. Neither bound ever decreases.

    `table` is contiguous int32 `[2, batch or 1, rows]`. Without it the bounds are `i + band[0]` and `i + band[1]`,
    clamped to the columns, which needs no memory and no kernel launch.
    """

    rows: int
    columns: int
    table: Tensor | None = None
    band: tuple[int, int] = (0, 0)
    typical_size: int = 0  # of the table's intervals that are not empty, if the host knows it

    @staticmethod
    def everything(rows: int, columns: int) -> Intervals:
        return Intervals(rows, columns, band=(-rows, columns))

    def bounds(self, device: torch.device) -> Tensor:
        """The table, written out if this is a band."""
        if self.table is not None:
            return self.table
        row = torch.arange(self.rows, dtype=torch.int32, device=device)
        return torch.stack([row + shift for shift in self.band]).clamp_(0, self.columns)[:, None]

    @property
    def abi_fields(self) -> tuple[int, ...]:
        """As the C ABI's `ra_intervals`."""
        if self.table is None:
            return 0, 0, 0, *self.band, 0
        lo, batch = self.table.data_ptr(), self.table.shape[1]
        hi = lo + batch * self.rows * self.table.element_size()
        return lo, hi, self.rows if batch > 1 else 0, 0, 0, self.typical_size

    @cached_property
    def transposed(self) -> Intervals:
        """The rows that see each column."""
        if self.table is None:
            return Intervals(self.columns, self.rows, band=(1 - self.band[1], 1 - self.band[0]))
        column = torch.arange(self.columns, dtype=torch.int32, device=self.table.device)
        column = column.expand(*self.table.shape[:2], -1).contiguous()
        table = torch.searchsorted(self.table.flip(0), column, right=True, out_int32=True)
        return Intervals(self.columns, self.rows, table)

    @cached_property
    def longest_first(self) -> Tensor:
        """A table's chunks of `KEY_CHUNK` rows, in the order of their work: contiguous int32 `[batch or 1, chunks]`.

        Chunks that end at the same column, as those of one document do, stay together, since they read the same data.
        """
        assert self.table is not None
        last_rows = torch.arange(KEY_CHUNK - 1, self.rows + KEY_CHUNK - 1, KEY_CHUNK, device=self.table.device)
        ends = self.table[1].index_select(1, last_rows.clamp_(max=self.rows - 1))
        longest_of_run = (ends - self.table[0, :, ::KEY_CHUNK]).gather(1, torch.searchsorted(ends, ends))
        return longest_of_run.argsort(dim=1, descending=True, stable=True).int().contiguous()


class Block(NamedTuple):
    """How the queries relate to one block of keys."""

    keys_of_query: Intervals
    # Global positions, contiguous int32 `[queries]` and `[keys]`. Present when `ScoreParams.needs_positions`.
    # The keys' are `[batch, keys]` where the rows hold different keys.
    query_positions: Tensor | None = None
    key_positions: Tensor | None = None
    beside_transfers: int = 0  # messages travel meanwhile, and on a GPU their kernels need that many multiprocessors
    only: bool = False  # no other block comes for these queries in this pass
    # If given, it says which keys each query sees, and the intervals hold all keys; see `Backend.takes_tile_masks`.
    tiles: TileMask | None = None


class ScoreParams(NamedTuple):
    """How a query and a key become a weight.

    Slopes and sinks are contiguous `[local heads]`, in the accumulator's dtype. Slopes may be `[batch, local heads]`.
    """

    scale: float
    group: int  # query heads per KV head
    first_head: int = 0  # the global index of local head 0
    softcap: float | None = None
    dropout: float = 0.0
    seed: Tensor | None = None  # int64 `[1]`, on the tensors' device
    slopes: Tensor | None = None
    sinks: Tensor | None = None
    indices: Tensor | None = None  # `[batch, queries, k]`. `indexed.py` turns them into `Block.tiles`

    @property
    def needs_positions(self) -> bool:
        return self.slopes is not None or self.dropout > 0 or self.indices is not None


class OutAndLse(NamedTuple):
    """Attention over the blocks seen so far. Both tensors are contiguous."""

    out: Tensor
    lse: Tensor  # `[batch, heads, queries]`


def accumulator_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def batch_stride(tensor: Tensor | None) -> int:
    """Of `[n]`, `[1, n]` or `[batch, n]`: 0 where all rows share one."""
    return tensor.stride(0) if tensor is not None and tensor.dim() == 2 and len(tensor) > 1 else 0


def nothing_seen(q: Tensor, sinks: Tensor | None, dtype: torch.dtype, value_dim: int | None = None) -> OutAndLse:
    """The softmax before any key: output 0, and `lse` -inf or the sink."""
    batch, queries, heads, head_dim = q.shape
    lse = q.new_full((batch, heads, queries), -torch.inf, dtype=accumulator_dtype(q.dtype))
    if sinks is not None:
        lse.copy_(sinks[:, None])
    return OutAndLse(q.new_zeros((batch, queries, heads, value_dim or head_dim), dtype=dtype), lse)


class RowGroups(NamedTuple):
    """Row `targets[i]` gets the terms `order[starts[i] : starts[i + 1]]`. All are int32, and no target repeats."""

    targets: Tensor
    starts: Tensor
    order: Tensor


class BackwardPass(ABC):
    """The gradients of one set of queries, block of keys by block of keys."""

    delta: Tensor  # `[batch, heads, queries]`: rowsum(out * dout) - dlse

    @abstractmethod
    def add_block(self, k: Tensor, v: Tensor, block: Block, dk: Tensor, dv: Tensor, accumulate: bool = False) -> None:
        """Add this block's part to dq. Overwrite `dk` and `dv`, or add to them if `accumulate`.

        They are contiguous, in the accumulator's dtype or, to be overwritten, in the input's.
        """

    @abstractmethod
    def finish(self) -> Tensor:
        """dq, contiguous, in the dtype of q."""


class Backend(ABC):
    name: str
    takes_tile_masks = False  # whether it reads `Block.tiles`. If not, a call with a general mask is refused

    def takes_value_dim(self, head_dim: int, value_dim: int) -> bool:
        """Whether v, the output and their gradients may have this head size of their own. If not, they are padded."""
        return False

    @abstractmethod
    def why_unavailable(self) -> str | None:
        """What keeps it from running on this machine, with the remedy; None if it can run."""

    @abstractmethod
    def why_unsuited(self, device: torch.device, dtype: torch.dtype, head_dim: int) -> str | None:
        """What keeps it from taking such tensors; None if it takes them. Loads nothing."""

    def describe(self) -> str:
        """What it runs on here, in a few words. Asked only when it is available."""
        return "available"

    @abstractmethod
    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, block: Block, scores: ScoreParams, so_far: OutAndLse | None, final: bool
    ) -> OutAndLse:
        """Merge one block into `so_far`, which is used up; None starts from the sinks.

        The output has the dtype of q if `final`, else the accumulator's.
        """

    @abstractmethod
    def backward(
        self, q: Tensor, result: OutAndLse, dout: Tensor, dlse: Tensor | None, scores: ScoreParams, deterministic: bool
    ) -> BackwardPass: ...

    def gather_rows(self, parts: Sequence[Tensor], rows: Tensor) -> Tensor:
        """A message: those rows of one or two tensors, side by side, as `[rows, heads, their dims]` flattened.

        Row `b * tokens + t` is token t of batch row b, and `rows` is int32. Here tensors may be empty.
        """
        joined = parts[0] if len(parts) == 1 else torch.cat(tuple(parts), 3)
        return joined.flatten(0, 1).index_select(0, rows).flatten()

    def add_rows(self, dk: Tensor, dv: Tensor, terms: Tensor, groups: RowGroups) -> None:
        """Add a message's rows to dk and dv, in the accumulator's dtype and always in one order. All are contiguous."""
        heads, dims = dk.shape[2], (dk.shape[3], dv.shape[3])
        wide = terms.view(-1, heads * sum(dims)).to(accumulator_dtype(terms.dtype))
        sums = torch.nn.functional.embedding_bag(
            groups.order, wide, groups.starts, mode="sum", include_last_offset=True
        )
        for own, added in zip((dk, dv), sums.view(-1, heads, sum(dims)).split(dims, 2), strict=True):
            rows = own.flatten(0, 1)
            rows[groups.targets] = (rows[groups.targets] + added).to(own.dtype)
