"""The general masks that the benchmark times. Each comes in two forms, written apart so that one checks the other."""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor


class Mask(NamedTuple):
    """`ranges` is for us and cuDNN, and `sees(query, key)` for FlexAttention and the oracle."""

    ranges: Tensor  # `[queries, n, 2]`, on the host. A query's bounds never fall
    sees: Callable[[Tensor, Tensor], Tensor]


def shared_prompts(device: torch.device, groups: int, prompt: int, answers: int, answer: int) -> Mask:
    """Each answer sees itself causally, and its group's prompt."""
    return _tree(device, [(0, prompt), *[(1, answer)] * answers] * groups)


def agent_tree(device: torch.device, tokens: int, depth: int, rollouts: int, seed: int) -> Mask:
    """Rollouts of `depth` turns. Each but the first branches off an earlier one at a random turn."""
    draw = random.Random(seed)
    levels = [level for rollout in range(rollouts) for level in range(rollout and draw.randrange(1, depth), depth)]
    ends = list(accumulate(draw.lognormvariate(0, 1) for _ in levels))
    cuts = [0, *(round(tokens * end / ends[-1]) for end in ends)]
    return _tree(device, [(level, cuts[turn + 1] - cuts[turn]) for turn, level in enumerate(levels)])


def window_with_first_tokens(device: torch.device, tokens: int, window: int, first: int) -> Mask:
    """A causal window, and the sequence's first tokens."""
    i = torch.arange(tokens)
    ranges = _ranges((0 * i, (i + 1).clamp(max=first)), (i + 1 - window, i + 1))
    return Mask(ranges, lambda query, key: (key <= query) & ((query - key < window) | (key < first)))


def block_diffusion(device: torch.device, tokens: int, block: int) -> Mask:
    """The clean tokens, then as many noised ones. Every block sees itself and the clean blocks before it."""
    i = torch.arange(2 * tokens)
    start = i % tokens // block * block
    copy = i // tokens * tokens

    def sees(query: Tensor, key: Tensor) -> Tensor:
        own, other = query % tokens // block, key % tokens // block
        return (own == other) & (query // tokens == key // tokens) | (other < own) & (key < tokens)

    return Mask(_ranges((0 * i, start), (copy + start, copy + (start + block).clamp(max=tokens))), sees)


def causal_video(device: torch.device, frames: int, frame: int, window: int) -> Mask:
    """A frame sees the first, itself and those just before it: `window` in all besides the first."""
    own = torch.arange(frames * frame) // frame

    def sees(query: Tensor, key: Tensor) -> Tensor:
        back = query // frame - key // frame
        return (key < frame) | (back >= 0) & (back < window)

    return Mask(_ranges((0 * own, 0 * own + frame), ((own + 1 - window) * frame, (own + 1) * frame)), sees)


def sliding_tiles(device: torch.device, time: int, height: int, width: int, tile: int, window: int) -> Mask:
    """A video in tiles of `tile` tokens. Each sees a cube of `window` tiles a side, which stays inside the video."""
    sides = time, height, width

    def place(token: Tensor) -> tuple[Tensor, ...]:
        return token // (tile * width * height), token // (tile * width) % height, token // tile % width

    def corner(query: Tensor) -> list[Tensor]:
        return [(at - window // 2).clamp(0, side - window) for at, side in zip(place(query), sides, strict=True)]

    def sees(query: Tensor, key: Tensor) -> Tensor:
        t, y, x = ((at >= low) & (at < low + window) for at, low in zip(place(key), corner(query), strict=True))
        return t & y & x

    t, y, x = corner(torch.arange(math.prod(sides) * tile))
    starts = [(((t + dt) * height + y + dy) * width + x) * tile for dt in range(window) for dy in range(window)]
    return Mask(_ranges(*((start, start + window * tile) for start in starts)), sees)


def _tree(device: torch.device, nodes: Sequence[tuple[int, int]]) -> Mask:
    """From each node's level and length, depth first. A token sees its node causally, and the node's ancestors."""
    ends = list(accumulate(length for _, length in nodes))
    ranges = torch.zeros(ends[-1], 1 + max(level for level, _ in nodes), 2, dtype=torch.int64)
    subtree_end = torch.empty(ends[-1], dtype=torch.int32)
    path: list[tuple[int, int]] = []
    for (level, length), end in zip(nodes, ends, strict=True):
        path[level:] = [(end - length, end)]
        ranges[end - length : end, : level + 1] = torch.tensor(path)
        ranges[end - length : end, level, 1] = torch.arange(end - length, end) + 1
        for ancestor in path:
            subtree_end[slice(*ancestor)] = end
    subtree_end = subtree_end.to(device)
    pairs = (tuple(level.unbind(1)) for level in ranges.unbind(1))
    return Mask(_ranges(*pairs), lambda query, key: (key <= query) & (query < subtree_end[key]))


def _ranges(*bounds: Sequence[Tensor]) -> Tensor:
    """A range that would overlap an earlier one begins at its end."""
    return torch.stack([bound for pair in bounds for bound in pair], 1).cummax(1).values.unflatten(1, (-1, 2))


MASKS: dict[str, Callable[..., Mask]] = {
    make.__name__: make
    for make in (shared_prompts, agent_tree, window_with_first_tokens, block_diffusion, causal_video, sliding_tiles)
}
