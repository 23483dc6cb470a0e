"""MLPs and norms computed in slices of the sequence, so that their wide activations exist for one slice at a time."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from ringattn_nn.hf.enable.swaps import ForwardWrapper
from ringattn_nn.hf.probe.shards import gathered_by_parts, most_among_holders

# The classes of gated norms and of the mixers of several residual streams, which save many times their input.
GATES = ("RMSNormGated", "GatedResidual", "HyperConnection")


def find_mlps(decoder: nn.Module) -> list[nn.Module]:
    """By their names. Hybrids such as Nemotron-H give every kind of block one name, and so there by their classes."""
    mlps = [module for name, module in decoder.named_modules() if name.rpartition(".")[2] in ("mlp", "feed_forward")]
    if not (mlps := mlps or outermost_mlps(decoder)):
        raise ValueError(
            "mlp_slice needs layers named mlp or feed_forward, or classes whose names end in MLP or MoE, and "
            f"{type(decoder).__name__} has none"
        )
    return mlps


def outermost_mlps(module: nn.Module) -> list[nn.Module]:
    """By the names of their classes."""
    if type(module).__name__.endswith(("MLP", "MoE")):
        return [module]
    return [mlp for child in module.children() for mlp in outermost_mlps(child)]


def find_norms(decoder: nn.Module, mlps: list[nn.Module]) -> list[nn.Module]:
    """Those in plain PyTorch, which save their input in fp32. A fused one has a `forward` of its own."""
    inside = {module for mlp in mlps for module in mlp.modules()}
    norms = (
        module for module in decoder.modules() if type(module).__name__.endswith("RMSNorm") and module not in inside
    )
    return [norm for norm in norms if "forward" not in vars(norm) and [p.ndim for p in norm.parameters()] in ([], [1])]


def join_router_logits(decoder: nn.Module, args: Any, output: Any) -> None:
    """A hook for the decoder. transformers has recorded them once per slice, and expects them once per layer."""
    logits = output.get("router_logits") if isinstance(output, dict) else None
    if logits and all(isinstance(layer, Tensor) and layer.ndim == 2 for layer in logits):
        output["router_logits"] = torch.cat(logits).split(output[0].shape[:2].numel())


def with_router_logits_joined(decoder: nn.Module, forward: Callable[..., Any], /, **arguments: Any) -> Any:
    """A sharded call may move them between ranks before the decoder's hooks run, as it does for shared prefixes."""
    join_router_logits(decoder, (), output := forward(**arguments))
    return output


class Slices:
    """One of an adapter's changes."""

    def __init__(self, decoder: nn.Module, mlps: list[nn.Module], tokens: int) -> None:
        self.norms: list[SlicedForward] = [SlicedNorm(norm, tokens) for norm in find_norms(decoder, mlps)]
        self.mlps = [SlicedForward(mlp, tokens) for mlp in mlps]
        gates = (module for module in decoder.modules() if mlps and type(module).__name__.endswith(GATES))
        self.norms += [SlicedGate(gate, tokens, decoder) for gate in gates if "forward" not in vars(gate)]
        self.hooks = [decoder.register_forward_hook(join_router_logits)] if mlps else []

    def renew(self) -> None:
        """A trainer applies Liger after `enable`. Its norms need no slices."""
        for mlp in self.mlps:
            mlp.renew()

    def remove(self) -> None:
        changes: list[Any] = [*self.hooks, *self.mlps, *self.norms]
        for change in changes:
            change.remove()


class SlicedForward(ForwardWrapper):
    """Each slice is computed again in the backward pass."""

    def __init__(self, module: nn.Module, tokens: int) -> None:
        super().__init__(module)
        self.tokens = tokens
        self.gathered: list[nn.Parameter] = []

    @torch.compiler.assume_constant_result
    def parts_gather(self) -> bool:
        """The weights are kept as first seen, since FSDP2 may have put whole ones in their place by a recomputation."""
        found = gathered_by_parts(self.module)
        self.gathered = found and (self.gathered or found)
        return bool(self.gathered)

    def sizes(self, rows: int, size: int) -> int | list[int]:
        """For `split`. Where each slice gathers weights, all ranks take as many as the one with the longest batch."""
        return self.sizes_in_step(rows, size) if self.parts_gather() else size

    @torch.compiler.disable
    def sizes_in_step(self, rows: int, size: int) -> int | list[int]:
        [count] = most_among_holders(self.gathered, -(-rows // size))
        return size if count <= 1 else [(rows + index) // count for index in reversed(range(count))]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) != 1 or any(getattr(ids, "shape", None) != args[0].shape[:-1] for ids in kwargs.values()):
            raise ValueError("mlp_slice needs an MLP that takes the hidden states alone, by position; leave it off")
        return in_slices(self.stock, args[0], self.sizes(args[0].shape[:-1].numel(), self.tokens), **kwargs)


class SlicedNorm(SlicedForward):
    """For an RMS norm. Any unusual call runs whole."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) != 1 or args[0].ndim < 3 or torch.compiler.is_compiling():  # which fuses it
            return self.stock(*args, **kwargs)
        hidden = args[0]
        heads = min(hidden.shape[1:-1]) if hidden.ndim > 3 else 1  # a norm of q or k has a row per head
        return in_slices(self.stock, hidden, self.tokens * heads)


class SlicedGate(SlicedForward):
    """For a module that takes and returns several tensors, each `[batch, tokens, ...]` or `[tokens * heads, size]`."""

    def __init__(self, module: nn.Module, tokens: int, decoder: Any) -> None:
        super().__init__(module, tokens)
        self.hidden_size = decoder.config.hidden_size

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs or not all(isinstance(value, Tensor) for value in args):
            return self.stock(*args, **kwargs)
        dim = int(args[0].ndim > 2)
        size = self.tokens if dim else self.tokens * max(1, self.hidden_size // args[0].shape[1])
        sizes = self.sizes(args[0].shape[dim], size)
        if not isinstance(sizes, list) and args[0].shape[dim] <= sizes:
            return self.stock(*args)
        pieces = zip(*(value.split(sizes, dim) for value in args), strict=True)
        results = [checkpoint(self.stock, *piece, use_reentrant=False) for piece in pieces]
        if isinstance(results[0], Tensor):
            return torch.cat(results, dim)
        return tuple(torch.cat(parts, dim) for parts in zip(*results, strict=True))


def in_slices(function: Callable[..., Any], hidden: Tensor, size: int | list[int], **ids: Tensor) -> Any:
    """`function(hidden, **ids)`, computed for `size` rows at a time. `ids` have one number for each row."""
    if not isinstance(size, list) and hidden.shape[:-1].numel() <= size:
        return function(hidden, **ids)
    rows = hidden.reshape(1, -1, hidden.shape[-1])

    def of_slice(index: int, piece: Tensor) -> Any:
        own = {name: value.reshape(1, -1).split(size, dim=1)[index] for name, value in ids.items()}
        if not torch.is_grad_enabled():
            return function(piece, **own)
        return checkpoint(partial(function, **own) if own else function, piece, use_reentrant=False)

    if torch.compiler.is_compiling() or not (rows.requires_grad and torch.is_grad_enabled()):
        results = [of_slice(index, piece) for index, piece in enumerate(rows.split(size, dim=1))]
    else:
        rows, results = SavedWhole.apply(rows, size), []
        for index, piece in enumerate(rows.split(size, dim=1)):
            with saved_tensors_hooks(partial(SavedWhole.pack, rows.grad_fn, index), lambda get: get()):
                results.append(of_slice(index, piece))
    if isinstance(results[0], Tensor):
        return torch.cat(results, dim=1).view(*hidden.shape[:-1], -1)  # Hy4's norm returns its factor alone
    # A mixture of experts also returns its router's scores, a row per token.
    output, *scores = (torch.cat(pieces, dim=-2) for pieces in zip(*results, strict=True))
    return output.view_as(hidden), *scores


class SavedWhole(torch.autograd.Function):
    """Saves the input of all slices before the first one runs.

    A checkpointed layer is recomputed up to the last tensor that it saves, so that ends here, and the MLP runs no more
    often than it would unsliced.
    """

    @staticmethod
    def forward(ctx: Any, rows: Tensor, size: int | list[int]) -> Tensor:
        ctx.save_for_backward(rows)
        ctx.size, ctx.slices = size, {}
        return rows.view_as(rows)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        ctx.slices = {}
        return gradient, None

    @staticmethod
    def pack(ctx: Any, index: int, tensor: Tensor) -> Callable[[], Tensor]:
        def get() -> Tensor:
            if index not in ctx.slices:  # a checkpoint gives out its tensors only once
                ctx.slices = dict(enumerate(ctx.saved_tensors[0].detach().split(ctx.size, dim=1)))
            return ctx.slices.pop(index)

        return get if tensor.numel() else tensor.detach  # older checkpoints also save an empty tensor
