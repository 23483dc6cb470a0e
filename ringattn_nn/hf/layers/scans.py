"""The functions with which transformers' hybrid layers scan along the sequence, run on a share of their heads.

They treat heads, or channels, apart. So the model's own function, which is a fast kernel where one is installed, takes
the whole sequence of some heads. Everything else in such a layer works token by token.
"""

from __future__ import annotations

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextvars import copy_context
from itertools import accumulate
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ringattn_nn.hf import upstream
from ringattn_nn.modes import unobserved

Tensors = dict[str, Tensor]
# Enough for a convolution's taps, and for a state to carry over.
TRIAL_TOKENS = 16


class Axes(NamedTuple):
    """The dimensions of an argument that hold its tokens and its heads."""

    tokens: int | None = None
    heads: int | None = None


class Documents:
    """Those of a flattened batch. All layers get the same tensors, as kernels cache what they derive from them."""

    def __init__(self, lengths: list[int], device: torch.device) -> None:
        self.lengths = lengths
        self.cu_seqlens = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device)
        index = torch.arange(sum(lengths), dtype=torch.int32, device=device)
        self.seq_idx = torch.bucketize(index, self.cu_seqlens[1:], right=True, out_int32=True)[None]


class Scan(ABC):
    """One call of such a function. Here its tensors are `[batch, tokens, heads, ...]`, or `[heads, ...]`."""

    ARGUMENTS: ClassVar[dict[str, Axes | None]]  # in the function's order
    MAIN = "hidden_states"  # the output has its shape
    HEADS_MULTIPLE = 1
    BOUNDARIES: ClassVar[str | None] = "seq_idx"  # the keyword by which a fast kernel takes packed documents
    UNSUPPORTED: ClassVar[tuple[str, ...]] = ()
    RUNS_IN_SLICES = False  # `resume` is differentiable, and as quick as `run`

    slice_tokens: int | None = None  # what `mlp_slice` comes to for this rank's share of the heads

    def __init__(self, function: Callable[..., Any], namespace: Mapping[str, Any], args: Any, kwargs: Any) -> None:
        self.function, self.namespace = function, namespace
        self.positional = list(self.ARGUMENTS)[: len(args)]
        given = dict(zip(self.positional, args, strict=True)) | kwargs
        for name in self.UNSUPPORTED:
            if given.get(name) is not None:
                raise ValueError(f"a layer passes {name} to its scan along the sequence, which cannot be sharded")
        self.axes = {name: axes for name, axes in self.ARGUMENTS.items() if axes and given.get(name) is not None}
        self.tensors = {name: to_standard(given[name], axes) for name, axes in self.axes.items()}
        self.options = {name: value for name, value in given.items() if name not in self.axes}
        self.heads = self.tensors[self.MAIN].shape[2]

    def result(self, output: Tensor) -> Any:
        """What the function would have returned."""
        return from_standard(output, self.axes[self.MAIN])

    def run(self, tensors: Tensors, **options: Any) -> tuple[Tensor, Tensor | None]:
        """The output, and the last state if `options` ask for it."""
        arguments = self.options | options | {name: from_standard(x, self.axes[name]) for name, x in tensors.items()}
        result = self.function(*[arguments.pop(name) for name in self.positional], **arguments)
        output, state = result if isinstance(result, tuple) else (result, None)
        return to_standard(output, self.axes[self.MAIN]), state

    def run_whole(self, tensors: Tensors) -> Tensor:
        """The output for whole rows. Each slice of a long one is computed again in the backward pass."""
        size = self.slice_tokens
        if size is None or not self.RUNS_IN_SLICES or tensors[self.MAIN].shape[1] <= size:
            return self.run(tensors)[0]
        outputs, state, bare = [], None, copy.copy(self)
        bare.tensors = {}  # a checkpoint holds its function until the backward pass
        context = copy_context()  # it chooses the layer's kernel from the Hub, and the backward pass would have none
        for piece in self.split(tensors, size):
            arguments = list(piece), state, *piece.values()
            output, state = checkpoint(context.run, bare.resume_from, *arguments, use_reentrant=False)
            outputs.append(output)
        return torch.cat(outputs, 1)

    def resume_from(self, names: list[str], state: Tensor | None, *tensors: Tensor) -> tuple[Tensor, Any]:
        """A checkpoint saves only those tensors that are arguments themselves."""
        return self.resume(dict(zip(names, tensors, strict=True)), state, is_step=False)

    def split(self, tensors: Tensors, lengths: int | list[int]) -> list[Tensors]:
        """Along the tokens, at once: the backward pass of a slice would fill a tensor of the whole length."""
        pieces = {name: x.split(lengths, 1) for name, x in tensors.items() if self.axes[name].tokens is not None}
        return [tensors | dict(zip(pieces, piece, strict=True)) for piece in zip(*pieces.values(), strict=True)]

    @abstractmethod
    def resume(self, tensors: Tensors, state: Tensor | None, is_step: bool) -> tuple[Tensor, Any]:
        """Go on from a `[batch, heads, ...]` state, and return the next too. `is_step` is for one generated token."""

    def heads_per_rank(self, size: int) -> int:
        return -(-self.heads // (size * self.HEADS_MULTIPLE)) * self.HEADS_MULTIPLE

    def divisible(self, tensor: Tensor, dim: int, size: int) -> Tensor:
        """With heads, or the groups that several heads share, repeated until each rank gets as many of its own."""
        per_rank, groups = self.heads_per_rank(size), tensor.shape[dim]
        served = per_rank if groups == 1 else math.gcd(per_rank, self.heads // groups)
        if size * per_rank == self.heads == served * groups:
            return tensor
        first_heads = torch.arange(0, size * per_rank, served, device=tensor.device).clamp(max=self.heads - 1)
        return tensor.index_select(dim, first_heads // (self.heads // groups))

    def share(self, to_heads: Callable[[Tensor], Tensor], rank: int, size: int) -> Tensors:
        """This rank's heads of every tensor, for all tokens."""
        return {
            name: self.divisible(tensor, 0, size).chunk(size)[rank]
            if self.axes[name].tokens is None
            else to_heads(self.divisible(tensor, 2, size))
            for name, tensor in self.tensors.items()
        }

    def per_token(self, tensors: Tensors, change: Callable[[Tensor], Tensor]) -> Tensors:
        return {name: x if self.axes[name].tokens is None else change(x) for name, x in tensors.items()}

    def run_documents(self, tensors: Tensors, documents: Documents, known: dict[Any, bool]) -> Tensor:
        """Start afresh at each document. `known` remembers which kernels can do that in one call."""
        shape = tensors[self.MAIN].shape
        flat = self.per_token(tensors, lambda x: x.flatten(0, 1)[None])
        kernel = self.function, flat[self.MAIN].device, flat[self.MAIN].dtype, self.options.get("dilation")
        if kernel not in known and sum(documents.lengths) >= TRIAL_TOKENS:
            known[kernel] = self.takes_boundaries(flat)
        return (self.run_packed if known.get(kernel) else self.run_each)(flat, documents).reshape(shape)

    def run_each(self, flat: Tensors, documents: Documents) -> Tensor:
        return torch.cat([self.run_whole(document) for document in self.split(flat, documents.lengths)], 1)

    def run_packed(self, flat: Tensors, documents: Documents) -> Tensor:
        assert self.BOUNDARIES is not None
        return self.run(flat, **{self.BOUNDARIES: getattr(documents, self.BOUNDARIES).to(flat[self.MAIN].device)})[0]

    @unobserved
    @torch.no_grad()
    def takes_boundaries(self, flat: Tensors) -> bool:
        """transformers' PyTorch forms refuse them, or in older releases ignore them. So try it."""
        if self.BOUNDARIES is None:
            return False
        trial = self.per_token(flat, lambda x: x[:, -TRIAL_TOKENS:])
        halves = Documents([TRIAL_TOKENS // 2] * 2, flat[self.MAIN].device)
        try:
            packed = self.run_packed(trial, halves).float()
        except ValueError:
            return False
        apart, joined = self.run_each(trial, halves).float(), self.run(trial)[0].float()
        return bool(4 * (packed - apart).norm() < (joined - apart).norm())


def to_standard(tensor: Tensor, axes: Axes) -> Tensor:
    """From the function's layout to `[batch, tokens, heads, ...]`."""
    if axes.tokens is None:
        return tensor
    tensor = tensor.movedim(axes.tokens, 1)
    return tensor[:, :, None] if axes.heads is None else tensor


def from_standard(tensor: Tensor, axes: Axes) -> Tensor:
    """The inverse of `to_standard`."""
    if axes.tokens is None:
        return tensor
    return (tensor[:, :, 0] if axes.heads is None else tensor).movedim(1, axes.tokens)


PER_HEAD, TOKENS_FIRST, CHANNELS_FIRST = Axes(heads=0), Axes(1, 2), Axes(2, 1)


class Convolution(Scan):
    """A short causal convolution of each channel."""

    ARGUMENTS: ClassVar = {"hidden_states": CHANNELS_FIRST, "weight": PER_HEAD, "bias": PER_HEAD, "activation": None}
    HEADS_MULTIPLE = 8  # causal-conv1d's kernel for channels that lie last in memory
    UNSUPPORTED = ("initial_states",)
    RUNS_IN_SLICES = True

    def resume(self, tensors: Tensors, state: Tensor | None, is_step: bool) -> tuple[Tensor, Any]:
        """The state is the last inputs."""
        x = tensors[self.MAIN]
        taps = (tensors["weight"].shape[-1] - 1) * self.options.get("dilation", 1)
        joined = torch.cat([x.new_zeros(len(x), taps, x.shape[2]) if state is None else state.mT, x], 1)
        return self.run(tensors | {self.MAIN: joined})[0][:, taps:], joined[:, x.shape[1] :].mT.clone()


class GatedDeltaRule(Scan):
    """As in Qwen3.5, with one decay for each head."""

    ARGUMENTS: ClassVar = dict.fromkeys(("query", "key", "value", "g", "beta"), TOKENS_FIRST)
    MAIN, BOUNDARIES, UNSUPPORTED = "value", "cu_seqlens", ("initial_state",)
    STEP = upstream.GATED_DELTA_STEP
    RUNS_IN_SLICES = True

    def result(self, output: Tensor) -> Any:
        return output, None

    def resume(self, tensors: Tensors, state: Tensor | None, is_step: bool) -> tuple[Tensor, Any]:
        if is_step:
            self.function = self.namespace.get(self.STEP, self.function)
        return self.run(tensors, initial_state=state, output_final_state=True)


class KimiDeltaRule(GatedDeltaRule):
    """With one decay for each channel."""

    STEP = upstream.KIMI_DELTA_STEP


class Mamba2(Scan):
    """Mamba-2's scan in chunks."""

    ARGUMENTS: ClassVar = {
        **{"hidden_states": TOKENS_FIRST, "dt": TOKENS_FIRST, "A": PER_HEAD, "B": TOKENS_FIRST, "C": TOKENS_FIRST},
        **{"chunk_size": None, "D": PER_HEAD, "dt_bias": PER_HEAD, "z": TOKENS_FIRST},
    }
    UNSUPPORTED = ("initial_states",)

    def resume(self, tensors: Tensors, state: Tensor | None, is_step: bool) -> tuple[Tensor, Any]:
        if not is_step or state is None:
            return self.run(tensors, initial_states=state, return_final_states=True)
        token = self.per_token(tensors, lambda x: x[:, 0])
        _, heads, head_dim, state_size = state.shape
        for name in {"dt", "D", "dt_bias"} & token.keys():  # the step takes these per channel
            token[name] = token[name][..., None].expand(*token[name].shape, head_dim)
        token["A"] = token["A"][:, None, None].expand(heads, head_dim, state_size)
        step = self.namespace[upstream.MAMBA2_STEP]
        return one_step(step, state, token, self.options.get("dt_softplus", False))[:, None], state


class Mamba(Scan):
    """Mamba's selective scan."""

    ARGUMENTS: ClassVar = {
        **{"hidden_states": CHANNELS_FIRST, "dt": CHANNELS_FIRST, "A": PER_HEAD, "B": Axes(2), "C": Axes(2)},
        **{"D": PER_HEAD, "z": CHANNELS_FIRST, "delta_bias": PER_HEAD},
    }
    BOUNDARIES = None

    def resume(self, tensors: Tensors, state: Tensor | None, is_step: bool) -> tuple[Tensor, Any]:
        """This scan takes no first state, so what follows one goes token by token."""
        if state is None:
            return self.run(tensors, return_last_state=True)
        step, outputs = self.namespace[upstream.MAMBA_STEP], []
        for column in range(tensors[self.MAIN].shape[1]):
            token = {name: x if self.axes[name].tokens is None else x[:, column] for name, x in tensors.items()}
            token |= {"B": token["B"][:, 0], "C": token["C"][:, 0]}
            if "delta_bias" in token:
                token["dt_bias"] = token.pop("delta_bias")
            outputs.append(one_step(step, state, token, self.options.get("delta_softplus", False)))
        return torch.stack(outputs, 1), state


def one_step(step: Callable[..., Tensor], state: Tensor, token: Tensors, softplus: bool) -> Tensor:
    """mamba_ssm's `selective_state_update`, which changes the state in place."""
    positional = [token.pop(name) for name in ("hidden_states", "dt", "A", "B", "C")]
    return step(state, *positional, **token, dt_softplus=softplus)


SCANS: dict[str, type[Scan]] = {
    upstream.CONVOLUTION: Convolution,
    upstream.GATED_DELTA_RULE: GatedDeltaRule,
    upstream.KIMI_DELTA_RULE: KimiDeltaRule,
    upstream.MAMBA2_SCAN: Mamba2,
    upstream.MAMBA_SCAN: Mamba,
}
