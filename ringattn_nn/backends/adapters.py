"""Values of another head size, for a backend that lacks them."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import pad

from ringattn_nn.backends.contract import Backend, BackwardPass, Block, OutAndLse, ScoreParams


def adapted(backend: Backend, head_dim: int, value_dim: int) -> Backend:
    return backend if value_dim == head_dim or backend.takes_value_dim(head_dim, value_dim) else _Padded(backend)


class BackendAdapter(Backend):
    """Changes the arguments of another backend's passes."""

    def __init__(self, inner: Backend) -> None:
        self.inner, self.name = inner, inner.name

    def why_unavailable(self) -> str | None:
        return self.inner.why_unavailable()

    def why_unsuited(self, device: torch.device, dtype: torch.dtype, head_dim: int) -> str | None:
        return self.inner.why_unsuited(device, dtype, head_dim)


class _Padded(BackendAdapter):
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
