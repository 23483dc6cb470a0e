"""`mlp_slice`, `keep_attention` and `offload`, round a model's decoder and whatever checkpoints its layers."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts

from ringattn_nn.attention.entry import is_traced
from ringattn_nn.attention.tape import Tape
from ringattn_nn.config import SPConfig
from ringattn_nn.hf import upstream
from ringattn_nn.hf.layers.mlp import Slices, with_router_logits_joined
from ringattn_nn.hf.memory import offload
from ringattn_nn.hf.memory.estimate import FP32, Degrees, host_bytes, layer_shape
from ringattn_nn.hf.memory.host import check_host_memory

NORM_SLICE = 16384  # tokens; long enough that the host's work for a slice hides behind the device's


class Saving:
    """One of an adapter's changes."""

    def __init__(self, decoder: Any, config: SPConfig, keep_attention: bool, offloads: bool) -> None:
        self.decoder, self.keep_attention, self.offloads = decoder, keep_attention, offloads
        self.degrees = Degrees(config.ring_size, config.ulysses_size)
        self.pools = offload.Pools()
        self.slices: Slices | None = None

    def slice_norms(self) -> None:
        """Without `mlp_slice` too. A layer's two norms would save four times its input, and are cheap to run again."""
        if self.slices is None:
            self.slices = Slices(self.decoder, [], NORM_SLICE)

    def around(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        """The decoder's forward, for the call that is about to run."""
        if self.slices is not None or self.keep_attention:
            self.renew()
        if self.slices is not None and self.slices.mlps:
            forward = partial(with_router_logits_joined, self.decoder, forward)
        return partial(self.offloaded, forward) if self.offloads and torch.is_grad_enabled() else forward

    @torch.compiler.assume_constant_result  # so that it runs while torch.compile traces, outside the graph
    def renew(self) -> bool:
        """At each call, since a trainer switches on checkpointing and Liger after `enable`."""
        if self.slices is not None:
            self.slices.renew()
        if self.keep_attention and torch.is_grad_enabled():
            self.wrap_checkpoints()
        return True

    def wrap_checkpoints(self) -> None:
        places = self.checkpoints()
        for module, name in places:
            if not isinstance(vars(module)[name], KeepingCheckpoint):
                vars(module)[name] = KeepingCheckpoint(vars(module)[name])
        if not places and self.decoder.training:
            warnings.warn(
                "keep_attention has nothing to do, as no layer is checkpointed by transformers or checkpoint_wrapper",
                stacklevel=2,
            )

    def checkpoints(self) -> list[tuple[nn.Module, str]]:
        """The modules that hold a checkpoint function, and its name there."""
        names = [attribute.checked() for attribute in upstream.CHECKPOINT_FUNCTIONS]
        return [(module, name) for module in self.decoder.modules() for name in names if name in vars(module)]

    @torch.compiler.disable(recursive=False)
    def offloaded(self, forward: Callable[..., Any], /, **arguments: Any) -> Any:
        offloading = self.start_offloading(arguments)
        if offloading is None:
            return forward(**arguments)
        with offloading.running():
            return forward(**arguments)

    @torch.compiler.disable
    def start_offloading(self, arguments: dict[str, Any]) -> offload.Offloading | None:
        inputs = arguments["inputs_embeds"] if arguments.get("input_ids") is None else arguments["input_ids"]
        if not offload.has_own_memory(inputs.device):
            return None
        pool, kind, weights = self.pools[inputs.device], inputs.device.type, self.decoder.dtype
        # FSDP may compute in a narrower dtype than the weights have here, and a refusal must not be a false one.
        stored = 2 if any(map(upstream.is_fsdp_module, self.decoder.modules())) else weights.itemsize
        itemsize = torch.get_autocast_dtype(kind).itemsize if torch.is_autocast_enabled(kind) else stored
        layers = layer_shape(self.decoder.config)._replace(fp32_residual=stored == FP32)
        needed = host_bytes(layers, inputs.shape[:2].numel(), self.degrees, self.keep_attention, itemsize)
        check_host_memory(needed, pool.bytes)
        return offload.Offloading(pool)

    def remove(self) -> None:
        self.pools.clear()
        if self.slices is not None:
            self.slices.remove()
        for module, name in self.checkpoints():
            if isinstance(vars(module)[name], KeepingCheckpoint):
                vars(module)[name] = vars(module)[name].stock


class KeepingCheckpoint:
    """Stands in for a checkpoint function, reentrant or not."""

    def __init__(self, stock: Callable[..., Any]) -> None:
        self.stock = stock

    def __call__(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return self.stock(function, *args, **kwargs, use_reentrant=False, context_fn=keeping_contexts)
        return self.stock(partial(run_with, Tape(offload.holding.get()), function), *args, **kwargs)


@torch.compiler.disable(recursive=False)
def run_with(tape: Tape, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """A checkpointed function, whose attention calls go on the tape."""
    with tape:
        return function(*args, **kwargs)


def keeping_contexts() -> tuple[Any, Any]:
    """A compiled checkpoint saves the operator's results. After a graph break it runs eagerly, and needs the tape."""
    if is_traced(None):
        return create_selective_checkpoint_contexts(keep_the_operator)
    tape = Tape(offload.holding.get())
    return tape, tape


def keep_the_operator(context: Any, operator: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
    """The policy of selective checkpointing that saves only attention's results."""
    is_attention = operator is torch.ops.ringattn_nn.attention.default
    return CheckpointPolicy.MUST_SAVE if is_attention else CheckpointPolicy.PREFER_RECOMPUTE
