"""A vision or audio tower whose images, frames or clips are dealt to the ranks of a group.

Each rank encodes its own, and all get the features of all. Their gradient is a share, as that of the tokens is.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers import PreTrainedModel
from transformers.utils import ModelOutput

from ringattn_nn.config import SPConfig
from ringattn_nn.exactness import TOLERANCES, tensors_in, tolerance_for
from ringattn_nn.hf.enable.foreign import foreign_code
from ringattn_nn.hf.enable.shares import group_sum
from ringattn_nn.hf.enable.support import TEXT_INPUTS, decoder_of, parameter_names
from ringattn_nn.hf.enable.swaps import StandIn
from ringattn_nn.trial_runs import noise_off, state_kept

GRID = "grid_thw"  # `[images or videos, 3]`, for towers that take all their patches in one row
PASSED_ON = (*TEXT_INPUTS, "num_items_in_batch")  # they may reach a tower, but are not about its frames
Noise = Callable[[], AbstractContextManager[None]]
_keeps_apart: WeakKeyDictionary[nn.Module, dict[bool, bool]] = WeakKeyDictionary()  # by the tower's `training`


def towers_of(module: nn.Module, decoder: nn.Module) -> Iterator[PreTrainedModel]:
    """The outermost transformers models in `module` that lie beside its decoder."""
    for child in module.children():
        if isinstance(child, PreTrainedModel) and decoder not in child.modules():
            yield child
        elif child is not decoder:
            yield from towers_of(child, decoder)


@contextmanager
def shared_towers(model: PreTrainedModel, config: SPConfig, noise: Noise) -> Iterator[None]:
    """Inside, the model's towers share their work. Under `noise()` a rank draws for itself."""
    with ExitStack() as stack:
        for tower in towers_of(model, decoder_of(model)) if config.size > 1 else ():
            stack.enter_context(StandIn(tower, partial(run_shared, tower, tower.forward, config, noise)))
        yield


class Frames:
    """A tower's arguments, as a row of frames that can be cut anywhere. An image or a clip is one frame."""

    def __init__(self, tower: nn.Module, arguments: dict[str, Any]) -> None:
        names = parameter_names(tower)
        self.arguments, self.main = arguments, names[0]
        own = {name: value for name, value in arguments.items() if name in names or name not in PASSED_ON}
        self.cut = [name for name, value in own.items() if isinstance(value, (Tensor, list, tuple)) and name != GRID]
        pixels, grid = arguments.get(self.main), arguments.get(GRID)
        self.sizes = torch.zeros(0, dtype=torch.long)  # each frame's entries along the first dimension
        if not isinstance(pixels, Tensor) or not pixels.is_floating_point():
            return
        if not all(isinstance(own[name], Tensor) and own[name].shape[:1] == pixels.shape[:1] for name in self.cut):
            return
        if isinstance(grid, Tensor):
            self.grid = grid.cpu()
            self.videos = torch.arange(len(grid)).repeat_interleave(self.grid[:, 0])
            sizes = self.grid[self.videos, 1:].prod(1)
            self.sizes = sizes if sizes.sum() == len(pixels) else self.sizes
        elif pixels.ndim > 2:
            self.sizes = torch.ones(len(pixels), dtype=torch.long)

    def take(self, first: int, end: int) -> dict[str, Any]:
        start, stop = int(self.sizes[:first].sum()), int(self.sizes[:end].sum())
        taken = self.arguments | {name: self.arguments[name][start:stop] for name in self.cut}
        if taken.get(GRID) is not None:
            videos, counts = self.videos[first:end].unique_consecutive(return_counts=True)
            taken[GRID] = torch.cat([counts[:, None], self.grid[videos, 1:]], 1).to(taken[GRID])
        return taken

    def bounds(self, config: SPConfig) -> tuple[int, int]:
        """This rank's frames. Each goes to the rank in whose equal part of all patches its middle lies."""
        ranks = (2 * self.sizes.cumsum(0) - self.sizes) * config.size // (2 * self.sizes.sum())
        return int((ranks < config.rank).sum()), int((ranks <= config.rank).sum())


@torch.compiler.disable(recursive=False)
def run_shared(
    tower: nn.Module,
    forward: Callable[..., Any],
    config: SPConfig,
    noise: Noise,
    /,
    *args: Any,
    **keywords: Any,
) -> Any:
    """Every rank runs the whole tower if its frames may meet, or if it has code of the user's own."""
    frames = Frames(tower, dict(zip(parameter_names(tower), args, strict=False)) | keywords)
    verdicts = _keeps_apart.setdefault(tower, {})
    if len(frames.sizes) and tower.training not in verdicts:  # at the same call in all groups, which may share weights
        verdicts[tower.training] = keeps_frames_apart(tower, forward, frames)
    can_share = len(frames.sizes) > 1 and verdicts[tower.training] and not foreign_code(tower)
    if not all(map(any, config.all_gather_bytes(bytes([can_share]), "sharing a tower's frames"))):
        return forward(*args, **keywords)
    first, end = frames.bounds(config)
    with noise():  # A rank with no frame runs the first, for its part in the collectives of both passes.
        output = forward(**frames.take(*(first, end) if end > first else (0, 1)))
    join = partial(joined, config=config, is_idle=end == first)
    for name, value in list(output.items()):
        output[name] = JoinedStates(value, join) if name == "hidden_states" else join(value)
    return output


@torch.compiler.disable
def keeps_frames_apart(tower: nn.Module, forward: Callable[..., Any], frames: Frames) -> bool:
    """Whether a frame gives the same alone as after one that is NaN."""
    alone = frames.take(0, 1)
    second = alone | {name: torch.cat([alone[name]] * 2) for name in frames.cut}
    second[frames.main] = torch.cat([alone[frames.main] * torch.nan, alone[frames.main]])
    if alone.get(GRID) is not None:
        second[GRID] = alone[GRID] * alone[GRID].new_tensor([2, 1, 1])
    with state_kept(tower, [code.function for code in foreign_code(tower)]), noise_off(tower), torch.no_grad():
        expected, found = forward(**alone), forward(**second)
    torch.clear_autocast_cache()  # its copies of the weights would have no gradient
    tolerance = tolerance_for(tower, alone[frames.main].device, TOLERANCES)
    return isinstance(expected, ModelOutput) and all(
        one.ndim > 0
        and both.shape == (2 * len(one), *one.shape[1:])
        and bool((both[len(one) :] - one).float().norm() <= tolerance * one.float().norm())
        for one, both in zip(tensors_in(expected), tensors_in(found), strict=True)
    )


@torch.compiler.disable
def joined(value: Any, config: SPConfig, is_idle: bool) -> Any:
    """The ranks' parts, end to end along the first dimension."""
    if isinstance(value, (list, tuple)):
        return type(value)(joined(part, config, is_idle) for part in value)
    if not isinstance(value, Tensor):
        return value
    own = value[:0] if is_idle else value
    messages = config.all_gather_bytes(len(own).to_bytes(8, "big"), "joining a tower's features")
    counts = [int.from_bytes(message, "big") for message in messages]
    around = sum(counts[: config.rank]), sum(counts[config.rank + 1 :])
    return group_sum(pad(own, (0, 0) * (own.ndim - 1) + around), config)


class JoinedStates(Sequence[Any]):
    """Every layer's output, joined only when it is read. LLaVA asks for all, and reads one."""

    def __init__(self, states: Sequence[Tensor], join: Callable[[Any], Any]) -> None:
        self.states, self.join = states, join

    def __len__(self) -> int:
        return len(self.states)

    def __getitem__(self, index: Any) -> Any:
        return self.join(self.states[index])
