"""Boolean tensors, FlexAttention's `mask_mod`s and its `BlockMask`s as ranges, a strip of queries at a time."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.overrides import TorchFunctionMode

from ringattn_nn import upstream
from ringattn_nn.plan.key_ranges import Detail, RangeMask
from ringattn_nn.plan.layouts import TILE

MaskMod = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
_Strip = Callable[[int, int, int], Tensor]  # from a batch row and a range of queries to bool `[queries, keys]`
_PAIRS_AT_ONCE = {"cpu": 1 << 21}
_PAIRS_ON_A_GPU = 1 << 25
# Above both, bits are the smaller, and the ranges are too many to plan with.
_MOST_RANGES_PER_QUERY, _MOST_RANGES_PER_TILE = 64, 2 * TILE
_ONE_FOR_ALL_HEADS = "one mask serves all heads. Call attention once for each group of heads that share a mask"


def ranges_of_tensor(mask: Tensor) -> RangeMask:
    """From bool `[rows, queries, keys]`."""
    if mask.stride(0) == 0:
        mask = mask[:1]
    return _scan(lambda row, begin, end: mask[row, begin:end], *mask.shape, mask.device)  # type: ignore[call-arg]


def without_heads(mask: Tensor) -> Tensor:
    """From `[rows, heads, ...]`, all of which must be alike."""
    if mask.shape[1] > 1 and mask.stride(1) and not all(torch.equal(head, mask[:, 0]) for head in mask.unbind(1)[1:]):
        raise ValueError(f"mask depends on the head, but {_ONE_FOR_ALL_HEADS}")
    return mask[:, 0]


def ranges_of_block_mask(mask: Any) -> RangeMask | MaskFunction:
    """As in FlexAttention's kernels, `mask_mod` decides only within the partial blocks."""
    partial = _blocks(mask.kv_num_blocks, mask.kv_indices)
    has_full = mask.full_kv_num_blocks is not None
    full = _blocks(mask.full_kv_num_blocks, mask.full_kv_indices) if has_full else torch.zeros_like(partial)
    (queries, keys), (block_queries, block_keys), device = mask.shape[-2:], mask.BLOCK_SIZE, partial.device
    partial, full = (pad(blocks, (0, max(-(-keys // block_keys) - blocks.shape[2], 0))) for blocks in (partial, full))
    key_blocks = torch.arange(keys, device=device) // block_keys

    def strip(row: int, begin: int, end: int) -> Tensor:
        query_blocks = torch.arange(begin, end, device=device) // block_queries
        undecided, visible = partial[row % len(partial), query_blocks], full[row % len(full), query_blocks]
        columns, visible = undecided.any(0)[key_blocks].nonzero()[:, 0], visible[:, key_blocks]
        if len(columns):
            decided = _evaluate(mask.mask_mod, row, begin, end, columns)
            visible[:, columns] |= undecided[:, key_blocks[columns]] & decided
        return visible

    if _Trial(mask.mask_mod).uses_row and len(partial) == 1:  # FlexAttention gives it every row's number all the same
        return MaskFunction(mask.mask_mod, queries, keys, strip, device)
    return _scan(strip, len(partial), queries, keys, device)


class MaskFunction:
    """A `mask_mod`. It does not say how many rows and keys there are, so only a call can settle them."""

    rows = 1  # it suits any batch

    def __init__(
        self,
        mask_mod: MaskMod,
        queries: int,
        keys: int | None = None,
        strip: _Strip | None = None,
        device: torch.device | None = None,
    ) -> None:
        self.queries, self.keys, self._mask_mod, self._strip = queries, keys, mask_mod, strip
        trial = _Trial(mask_mod)
        self._uses_row, self._device = trial.uses_row, device or trial.device
        self._read = [(tensor, upstream.version_of(tensor)) for tensor in trial.tensors if not tensor.is_inference()]
        self._known: dict[tuple[int, int], RangeMask] = {}
        self.hint: RangeMask | None = None
        self._is_settled = False  # the hint holds for every call of self-attention

    def evaluate_ahead(self, batch: int | None) -> None:
        """For a plan, on the guess that it is for self-attention. Tokens are placed by the result."""
        keys = self.keys or self.queries
        if self._index_error(batch or 1, keys) is None:
            self.hint = self.for_call(batch or 1, keys)
            self._is_settled = batch is not None or not self._uses_row

    def for_call(self, batch: int, keys: int) -> RangeMask:
        if self.keys not in (None, keys):
            raise ValueError(f"mask covers {self.keys} keys, but the whole sequence of k has {keys}")
        rows = batch if self._uses_row else 1
        if (rows, keys) not in self._known:
            if any(upstream.version_of(tensor) != version for tensor, version in self._read):
                raise RuntimeError("a tensor that the mask's function reads has changed since its plan was made")
            if error := self._index_error(rows, keys):
                raise ValueError(f"mask does not cover {rows} rows of {self.queries} queries and {keys} keys: {error}")
            columns = torch.arange(keys, device=self._device)
            strip = self._strip or (lambda row, begin, end: _evaluate(self._mask_mod, row, begin, end, columns))
            self._known[rows, keys] = _scan(strip, rows, self.queries, keys, self._device)
        return self._known[rows, keys]

    def __reduce__(self) -> Any:
        """Most functions cannot be pickled, but their values can."""
        if self._is_settled:
            return copy.copy, (self.hint,)
        return MaskFunction, (self._mask_mod, self.queries, self.keys, self._strip, self._device)

    def _index_error(self, rows: int, keys: int) -> IndexError | None:
        """Tried on single indices, since a GPU would answer a whole strip with a fatal assertion."""
        try:
            self._mask_mod(*torch.tensor([rows - 1, 0, self.queries - 1, keys - 1], device="cpu").clamp(min=0))
        except IndexError as error:
            return error
        return None


class _Trial(TorchFunctionMode):
    """Runs a `mask_mod` on one pair, and notes what it reads."""

    _BLIND_TO_VALUES = ("__get__", "new_ones", "new_zeros", "new_full")

    def __init__(self, mask_mod: MaskMod) -> None:
        super().__init__()
        self.tensors: list[Tensor] = []
        row, head, query, key = (torch.zeros((), dtype=torch.int64, device="cpu") for _ in range(4))
        with self:
            result = mask_mod(row, head, query, key)
        if not isinstance(result, Tensor) or result.dtype != torch.bool or result.dim():
            found = f"{result.dtype} of shape {list(result.shape)}" if isinstance(result, Tensor) else repr(result)
            raise TypeError(f"mask(b, h, q, kv) returned {found}; it must return one boolean, as a tensor")
        if any(tensor is head for tensor in self.tensors):
            raise ValueError(f"mask depends on the head, its second argument, but {_ONE_FOR_ALL_HEADS}")
        self.uses_row = any(tensor is row for tensor in self.tensors)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.__name__ not in self._BLIND_TO_VALUES:
            self.tensors += _tensors_in([args, [*(kwargs or {}).values()]])
        return func(*args, **(kwargs or {}))

    @property
    def device(self) -> torch.device:
        """That of the tensors which it reads. If there are none, an accelerator that is already in use."""
        for tensor in self.tensors:
            if tensor.dim() or not tensor.is_cpu:
                return tensor.device
        return torch.device(next((kind for kind in ("cuda", "xpu") if getattr(torch, kind).is_initialized()), "cpu"))


def _tensors_in(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, (tuple, list)):
        for item in value:
            yield from _tensors_in(item)


def _evaluate(mask_mod: MaskMod, row: int, begin: int, end: int, columns: Tensor) -> Tensor:
    from torch.nn.attention.flex_attention import create_mask  # it takes a second to import

    def shifted(b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        return mask_mod(b + row, h, q + begin, columns[kv])

    return create_mask(shifted, 1, 1, end - begin, len(columns), columns.device)[0, 0]


def _blocks(counts: Tensor, indices: Tensor) -> Tensor:
    """A `BlockMask`'s lists as bool `[rows, query blocks, key blocks]`."""
    counts, indices = counts[(None,) * (3 - counts.dim())], indices[(None,) * (4 - indices.dim())]
    listed = torch.arange(indices.shape[3], device=indices.device) < counts[..., None]
    columns = torch.where(listed, indices + 1, 0).long()
    blocks = listed.new_zeros((*listed.shape[:3], int(columns.max()) + 1)).scatter_(3, columns, True)
    return without_heads(blocks[..., 1:])


def _scan(strip: _Strip, rows: int, queries: int, keys: int, device: torch.device) -> RangeMask:
    key_tiles = -(-keys // TILE)
    height = max(_PAIRS_AT_ONCE.get(device.type, _PAIRS_ON_A_GPU) // max(keys, 1) // TILE, 1) * TILE
    counts, bounds = [np.zeros(1, np.int64)], [np.zeros((0, 2), np.int32)]
    grid, bits, patterns = None, [np.full((1, TILE, TILE // 8), 255, np.uint8)], 1
    for row in range(rows):
        for begin in range(0, queries, height):
            visible = strip(row, begin, min(begin + height, queries))
            edges = _edges(visible)
            # The choice is made for each tile of queries, so that it is the same on any device.
            is_fine = _are_too_fine(visible, edges)
            if is_fine is not None:
                tiles = _tiles_of(visible)
                occupied = tiles.any(3).any(2)
                coarse = occupied.repeat_interleave(TILE, 0).repeat_interleave(TILE, 1)[: len(visible), :keys]
                edges = _edges(torch.where(is_fine.repeat_interleave(TILE)[: len(visible), None], coarse, visible))
                query_tile, key_tile = (detailed := occupied & is_fine[:, None]).cpu().numpy().nonzero()
                grid = np.zeros((rows, -(-queries // TILE), key_tiles), np.int32) if grid is None else grid
                grid[row, begin // TILE + query_tile, key_tile] = patterns + np.arange(len(key_tile))
                bits.append(np.packbits(tiles[detailed].cpu().numpy(), 2, bitorder="little"))
                patterns += len(key_tile)
            query, key = edges.nonzero().int().cpu().numpy().T
            counts.append(np.bincount(query[::2], minlength=len(visible)))
            bounds.append(key.reshape(-1, 2))
    lo, hi = np.concatenate(bounds).T.copy()
    detail = None if grid is None else Detail(grid, np.concatenate(bits))
    return RangeMask(rows, queries, keys, np.concatenate(counts).cumsum(), lo, hi, detail)


def _edges(visible: Tensor) -> Tensor:
    """`[queries, keys + 1]`: where a range begins or ends."""
    bordered = pad(visible, (1, 1))
    return bordered[:, 1:] ^ bordered[:, :-1]


def _tiles_of(visible: Tensor) -> Tensor:
    """`[query tiles, key tiles, TILE, TILE]`."""
    whole = pad(visible, (0, -visible.shape[1] % TILE, 0, -len(visible) % TILE))
    return whole.unfold(0, TILE, TILE).unfold(1, TILE, TILE)


def _are_too_fine(visible: Tensor, edges: Tensor) -> Tensor | None:
    """Which tiles of queries have too many ranges, if any has."""
    if edges.count_nonzero() <= 2 * TILE * _MOST_RANGES_PER_QUERY:
        return None
    ranges = pad(edges.sum(1), (0, -len(edges) % TILE)).view(-1, TILE).sum(1) // 2
    is_fine = ranges > TILE * _MOST_RANGES_PER_QUERY
    if is_fine.any():
        is_fine &= ranges > _MOST_RANGES_PER_TILE * _tiles_of(visible).any(3).any(2).sum(1)
    return is_fine if is_fine.any() else None
