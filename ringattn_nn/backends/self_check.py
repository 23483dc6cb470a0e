"""One small case, both passes, against "torch": what a backend must pass on hardware that it has never run on."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import cache

import torch
from torch import Tensor

from ringattn_nn.backends.contract import Backend, Block, Intervals, RowGroups, ScoreParams
from ringattn_nn.backends.tile_mask import EMPTY, FULL, TILE, TILE_WORDS, TileMask
from ringattn_nn.backends.tiled import TorchBackend

# Whole tiles with and without a mask, and a ragged one, in every backend's tile sizes.
TOKENS, FIRST_BLOCK, HEADS, KV_HEADS, INDICES = 333, 200, 4, 2, 150
# Of each result's norm. Rounding gives a quarter of this or less; fp32 may run as TF32.
TOLERANCES = {torch.bfloat16: 2e-2, torch.float16: 4e-3, torch.float32: 8e-3}
_PATTERNS = [[0, FULL, EMPTY], [EMPTY, EMPTY, EMPTY], [1, 2, EMPTY]]
_ROWS_AND_GROUPS = [300, 7, 300], [7, 300], [0, 1, 3], [1, 0, 2]
_HOST = torch.device("cpu")


@cache
def why_wrong(
    backend: Backend, device: torch.device, dtype: torch.dtype, head_dim: int, indexed: Backend | None = None
) -> str | None:
    """How the backend fails the check on that device, with that dtype and head size; None if it passes.

    To check a backend that takes `ScoreParams.indices`, give as `indexed` the one that it must agree with on the CPU.
    """
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            f'backend "{backend.name}" checks itself at its first use on this GPU, which a CUDA graph cannot capture; '
            "run the call once before capturing it"
        )
    gpu = None if device.type == "cpu" else torch.get_device_module(device)
    if gpu and device.index is None:
        device = torch.device(device.type, gpu.current_device())

    def compare() -> str | None:
        expected = _both_passes(indexed or TorchBackend(), _HOST, dtype, head_dim, bool(indexed))
        try:
            with gpu.device(device) if gpu else nullcontext():
                found = _both_passes(backend, device, dtype, head_dim, bool(indexed))
        except Exception as error:  # compilers and drivers raise all kinds
            last_line = str(error).strip().rpartition("\n")[2]
            return f"it raised {type(error).__name__}: {last_line}"
        for name, truth in expected.items():
            if not (error_size := float((found[name] - truth).norm() / truth.norm())) <= TOLERANCES[dtype]:
                return f'its {name} differs from that of "torch" by {error_size:.2g} of its size'
        return None

    # A new thread has none of the caller's modes: autocast, inference, fake tensors, a checkpoint's recording.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(compare).result()


def _both_passes(
    backend: Backend, device: torch.device, dtype: torch.dtype, head_dim: int, with_indices: bool
) -> dict[str, Tensor]:
    """Three ring steps: with a band, a table of intervals, and a tile mask. Results are in fp32, on the host."""
    generator = torch.Generator().manual_seed(0)
    q, k, v, dout = (
        torch.randn(1, TOKENS, heads, head_dim, generator=generator, dtype=torch.float32).to(device, dtype)
        for heads in (HEADS, KV_HEADS, KV_HEADS, HEADS)
    )
    later = Intervals(TOKENS, TOKENS - FIRST_BLOCK, band=(-TOKENS, 1 - FIRST_BLOCK))
    bits = torch.randint(-(2**31), 2**31, (3, TILE, TILE_WORDS), generator=generator, dtype=torch.int32)
    bits[1:, TOKENS % TILE :] = 0
    tiles = TileMask.from_grid(TOKENS, TOKENS, torch.tensor([_PATTERNS], device=device), bits.to(device))
    steps = [
        (slice(FIRST_BLOCK), Block(Intervals(TOKENS, FIRST_BLOCK, band=(-TOKENS, 1)))),
        (slice(FIRST_BLOCK, None), Block(Intervals(TOKENS, later.columns, later.bounds(device)))),
        (slice(None), Block(Intervals.everything(TOKENS, TOKENS), tiles=tiles)),
    ]
    scores, result = ScoreParams(head_dim**-0.5, HEADS // KV_HEADS), None
    if with_indices:
        indices = torch.randint(-1, TOKENS + 1, (1, TOKENS, INDICES), generator=generator, dtype=torch.int32)
        indices[..., 0] = 0  # so that every query sees a key, and has a finite lse
        scores, positions = (
            scores._replace(indices=indices.sort().values.to(device)),
            torch.arange(TOKENS).to(tiles.tiles),
        )
        steps = [(keys, block._replace(key_positions=positions[keys])) for keys, block in steps]
    for keys, block in steps:
        result = backend.forward(q, k[:, keys], v[:, keys], block, scores, result, final=block is steps[-1][1])
    assert result is not None
    gradients = backend.backward(q, result, dout, None, scores, False)
    parts = [k.new_full((2, *k[:, keys].shape), torch.nan, dtype=torch.float32) for keys, _ in steps]
    for (keys, block), (dk, dv) in zip(steps, parts, strict=True):
        gradients.add_block(k[:, keys], v[:, keys], block, dk, dv)
    dk, dv = torch.cat(parts, 2)
    results = {"output": result.out, "lse": result.lse, "dq": gradients.finish(), "dk": dk, "dv": dv}
    rows, targets, starts, order = (torch.tensor(ints, dtype=torch.int32, device=device) for ints in _ROWS_AND_GROUPS)
    results["message"], sums = backend.gather_rows((k, v), rows), dk.new_zeros((2, *k.shape))
    backend.add_rows(sums[0], sums[1], results["message"], RowGroups(targets, starts, order))
    results["sum of messages"] = sums
    return {name: tensor.to(_HOST, torch.float32) for name, tensor in results.items()}
