"""The optional parts of the contract, for a backend that lacks them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from ringattn_nn.backends.contract import Backend, BackwardPass, Block, OutAndLse, RowGroups, ScoreParams


def adapted(backend: Backend, head_dim: int, value_dim: int, per_row: bool = False) -> Backend:
    """`per_row` says that slopes or key positions have a batch dimension."""
    pads = value_dim != head_dim and not backend.takes_value_dim(head_dim, value_dim)
    if per_row and not backend.takes_per_row:
        backend = _RowByRow(backend)
    return _Padded(backend) if pads else backend


class _Adapter(Backend):
    def __init__(self, inner: Backend) -> None:
        self.inner, self.name = inner, inner.name

    def why_unavailable(self) -> str | None:
        return self.inner.why_unavailable()

    def why_unsuited(self, device: torch.device, dtype: torch.dtype, head_dim: int) -> str | None:
        return self.inner.why_unsuited(device, dtype, head_dim)

    def gather_rows(self, parts: Sequence[Tensor], rows: Tensor) -> Tensor:
        return self.inner.gather_rows(parts, rows)

    def add_rows(self, dk: Tensor, dv: Tensor, terms: Tensor, groups: RowGroups) -> None:
        self.inner.add_rows(dk, dv, terms, groups)


class _Padded(_Adapter):
    """Zeros widen the narrower of the keys and the values, which changes no product."""

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, block: Block, scores: ScoreParams, so_far: OutAndLse | None, final: bool
    ) -> OutAndLse:
        width = max(q.shape[3], v.shape[3])
        so_far = so_far and OutAndLse(_widened(so_far.out, width), so_far.lse)
        out, lse = self.inner.forward(
            _widened(q, width), _widened(k, width), _widened(v, width), block, scores, so_far, final
        )
        return OutAndLse(_narrowed(out, v.shape[3]), lse)

    def backward(
        self, q: Tensor, result: OutAndLse, dout: Tensor, dlse: Tensor | None, scores: ScoreParams, deterministic: bool
    ) -> BackwardPass:
        width = max(q.shape[3], dout.shape[3])
        result = OutAndLse(_widened(result.out, width), result.lse)
        inner = self.inner.backward(_widened(q, width), result, _widened(dout, width), dlse, scores, deterministic)
        return _PaddedBackward(inner, q.shape[3], width)


class _PaddedBackward(BackwardPass):
    def __init__(self, inner: BackwardPass, head_dim: int, width: int) -> None:
        self._inner, self._head_dim, self._width = inner, head_dim, width

    @property
    def delta(self) -> Tensor:  # type: ignore[override]
        return self._inner.delta

    def add_block(self, k: Tensor, v: Tensor, block: Block, dk: Tensor, dv: Tensor, accumulate: bool = False) -> None:
        k, v, wide_dk, wide_dv = (_widened(x, self._width) for x in (k, v, dk, dv))
        self._inner.add_block(k, v, block, wide_dk, wide_dv, accumulate)
        narrow, wide = (dv, wide_dv) if wide_dk is dk else (dk, wide_dk)
        narrow.copy_(wide[..., : narrow.shape[3]])

    def finish(self) -> Tensor:
        return _narrowed(self._inner.finish(), self._head_dim)


def _widened(x: Tensor, width: int) -> Tensor:
    return x if x.shape[3] == width else pad(x, (0, width - x.shape[3])).contiguous()


def _narrowed(x: Tensor, width: int) -> Tensor:
    return x if x.shape[3] == width else x[..., :width].clone(memory_format=torch.contiguous_format)


class _RowByRow(_Adapter):
    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, block: Block, scores: ScoreParams, so_far: OutAndLse | None, final: bool
    ) -> OutAndLse:
        rows = []
        for row in _rows(q):
            state = so_far and OutAndLse(so_far.out[row].clone(), so_far.lse[row].clone())
            rules = _block_of(block, row), _scores_of(scores, row)
            rows.append(self.inner.forward(q[row], k[row], v[row], *rules, state, final))
        return OutAndLse(*map(torch.cat, zip(*rows, strict=True)))

    def backward(
        self, q: Tensor, result: OutAndLse, dout: Tensor, dlse: Tensor | None, scores: ScoreParams, deterministic: bool
    ) -> BackwardPass:
        def start(row: slice) -> BackwardPass:
            upstream = dout[row], None if dlse is None else dlse[row].clone()
            state = OutAndLse(result.out[row], result.lse[row].clone())
            return self.inner.backward(q[row], state, *upstream, _scores_of(scores, row), deterministic)

        return _RowByRowBackward([start(row) for row in _rows(q)])


class _RowByRowBackward(BackwardPass):
    def __init__(self, passes: list[BackwardPass]) -> None:
        self._passes = passes

    @property
    def delta(self) -> Tensor:  # type: ignore[override]
        return torch.cat([each.delta for each in self._passes])

    def add_block(self, k: Tensor, v: Tensor, block: Block, dk: Tensor, dv: Tensor, accumulate: bool = False) -> None:
        for row, each in zip(_rows(k), self._passes, strict=True):
            each.add_block(k[row], v[row], _block_of(block, row), dk[row], dv[row], accumulate)

    def finish(self) -> Tensor:
        return torch.cat([each.finish() for each in self._passes])


def _rows(x: Tensor) -> list[slice]:
    return [slice(row, row + 1) for row in range(len(x))]


def _block_of(block: Block, row: slice) -> Block:
    intervals, positions = block.keys_of_query, block.key_positions
    if intervals.table is not None and intervals.table.shape[1] > 1:
        intervals = replace(intervals, table=intervals.table[:, row].contiguous())
    if positions is not None and positions.dim() == 2:
        positions = positions[row.start]
    return block._replace(keys_of_query=intervals, key_positions=positions)


def _scores_of(scores: ScoreParams, row: slice) -> ScoreParams:
    # The dropout generator starts from `seed ^ row`.
    seed = None if scores.seed is None else scores.seed ^ row.start
    slopes = scores.slopes if scores.slopes is None or scores.slopes.dim() == 1 else scores.slopes[row.start]
    return scores._replace(seed=seed, slopes=slopes)
