"""Switching a transformers model to sequence-parallel attention, and back."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, TypeVar

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from ringattn_nn.attention.arguments import check_flag
from ringattn_nn.config import SPConfig
from ringattn_nn.hf.enable import attention
from ringattn_nn.hf.enable.call import Call
from ringattn_nn.hf.enable.forward import ShardedForward, check_arguments, own_inputs, plan_of
from ringattn_nn.hf.enable.mask import ShardedMask
from ringattn_nn.hf.enable.support import (
    Entry,
    check_model,
    decoder_of,
    has_stock_forward,
    refusal,
    transformers_model,
    with_its_head,
)
from ringattn_nn.hf.enable.swaps import ForwardWrapper, functions_swapped
from ringattn_nn.hf.layers.mlp import Slices, find_mlps
from ringattn_nn.hf.layers.rope import GlobalRope
from ringattn_nn.hf.layers.wrappers import CountingForward, ScanningForward, find_scanning_layers, recurrent_mask
from ringattn_nn.hf.loss.head import check_chunkable
from ringattn_nn.hf.memory.saving import Saving
from ringattn_nn.hf.probe.findings import Findings, probe
from ringattn_nn.hf.probe.traits import Traits
from ringattn_nn.hf.probe.trials import Extras, Trials

Model = TypeVar("Model", bound=nn.Module)
ADAPTER = "ringattn_adapter"
ENTRY_FORWARD = "ringattn_entry_forward"
RECURRENT_MASK = "create_recurrent_attention_mask"


def enable(
    model: Model,
    config: SPConfig,
    *,
    chunked_loss: bool = False,
    mlp_slice: int | None = None,
    keep_attention: bool = False,
    offload: bool = False,
) -> Model:
    """Let `model` take the batches of `shard_batch`, in place. Any other call still gives the stock result.

    With `chunked_loss`, a sharded call with labels returns no logits, and never holds them all. With `mlp_slice`,
    each MLP and norm takes that many tokens at a time, and computes them again in the backward pass. With
    `keep_attention`, activation checkpointing runs neither attention nor its exchange twice. With `offload`, what the
    layers save waits in host memory.
    """
    if not isinstance(config, SPConfig):
        raise TypeError(f"config must be a ringattn_nn.SPConfig, got {type(config).__name__}")
    if mlp_slice is not None and (isinstance(mlp_slice, bool) or not isinstance(mlp_slice, int) or mlp_slice < 1):
        raise ValueError(f"mlp_slice must be a positive number of tokens or None, got {mlp_slice!r}")
    check_flag("keep_attention", keep_attention)
    check_flag("offload", offload)
    inner = with_its_head(transformers_model(model))
    check_model(model, inner)
    if chunked_loss:
        check_chunkable(inner)
    mlps = [] if mlp_slice is None else find_mlps(decoder_of(inner))

    disable(decoder_of(inner))
    take_own_config(inner)
    adapter = Adapter(inner, config, chunked_loss, mlp_slice, keep_attention, offload)
    if mlp_slice is not None:
        adapter.saving.slices = Slices(adapter.decoder, mlps, mlp_slice)
    for entry in adapter.entries:
        setattr(entry.module, ADAPTER, adapter)
        if ENTRY_FORWARD not in vars(entry.module):
            setattr(entry.module, ENTRY_FORWARD, EntryForward(entry.module))
    return model


def disable(model: Model) -> Model:
    """Undo `enable`, in place. A model that is not enabled stays as it is."""
    adapter = adapter_of(model)
    if adapter is not None:
        for change in reversed(adapter.changes):
            change.remove()
        for entry in adapter.entries:
            delattr(entry.module, ADAPTER)
            if vars(entry.module)[ENTRY_FORWARD].is_outermost():
                vars(entry.module).pop(ENTRY_FORWARD).remove()
        take_own_config(adapter.model)
        adapter.decoder.set_attn_implementation(adapter.stock_attention)
    return model


def adapter_of(model: nn.Module) -> Adapter | None:
    return vars(transformers_model(model)).get(ADAPTER)


def require_adapter(model: nn.Module) -> Adapter:
    adapter = adapter_of(model)
    if adapter is None:
        raise ValueError("model is not enabled; call ringattn_nn.hf.enable(model, config) first")
    return adapter


class Adapter:
    """What `enable` did to one model. It is copied along with the model, and is no part of its state_dict."""

    def __init__(
        self,
        model: PreTrainedModel,
        config: SPConfig,
        chunked_loss: bool,
        mlp_slice: int | None,
        keep_attention: bool,
        offload: bool,
    ) -> None:
        self.model, self.config, self.chunked_loss, self.mlp_slice = model, config, chunked_loss, mlp_slice
        self.keep_attention, self.offload = keep_attention, offload
        self.decoder = decoder = decoder_of(model)
        self.saving = Saving(decoder, config, keep_attention, offload)
        # transformers has a public setter for this, and no getter. A model built from the config of an enabled one
        # starts with our name.
        self.stock_attention = decoder.config._attn_implementation.removeprefix(attention.NAME_PREFIX)
        usable = self.stock_attention in attention.USABLE_UNDER_OUR_NAME
        self.unsharded_attention = self.stock_attention if usable else decoder.get_correct_attn_implementation(None)
        self.attention = attention.register(self.unsharded_attention)
        decoder.set_attn_implementation(self.attention)
        if decoder.config._attn_implementation != self.attention:
            raise refusal(model, "its attention does not go through transformers' AttentionInterface")

        holders = (each for each in model.modules() if isinstance(each, PreTrainedModel))
        self.entries = [Entry(each, decoder) for each in holders if decoder in each.modules()]  # outermost first
        self.call: Call | None = None  # the one that is running
        self.findings: dict[Any, Findings] = {}
        self.structure: tuple[Any, ...] = ()  # what they are about: a hash of the modules, and the loss
        self.refuses = True
        self.scan_kernels: dict[Any, bool] = {}
        self.rope = GlobalRope()
        scanning = [ScanningForward(layer) for layer in find_scanning_layers(decoder)]
        self.scans = bool(scanning)
        self.changes: list[Any] = [*self.rope.attach(decoder), *scanning, self.saving]
        if self.entries[-1].has_pooler:
            self.changes.append(decoder.get_submodule("pooler").register_forward_pre_hook(self.before_pooler))

    def before_pooler(self, pooler: nn.Module, args: tuple[Any, ...]) -> Any:
        return None if self.call is None else (self.call.whole(args[0]), *args[1:])

    def forward(self, module: nn.Module, args: tuple[Any, ...], call: dict[str, Any]) -> Any:
        """Every call of an entry comes here."""
        stock = vars(module)[ENTRY_FORWARD].stock
        if self.call is not None and module is not self.decoder:
            return stock(*args, **call)
        depth = [entry.module is module for entry in self.entries].index(True)
        entry = self.entries[depth]
        arguments = dict(zip(entry.parameters, args, strict=False)) | call
        if self.call is not None:
            with functions_swapped(module, {RECURRENT_MASK: recurrent_mask}) if self.scans else nullcontext():
                return self.call.run_decoder(self.saving.around(stock), {**arguments, "use_cache": False})
        plan = plan_of(arguments)
        if plan is None:
            return stock(*args, **call)

        if degrees(plan.config) != degrees(self.config):
            raise ValueError(f"the batch was sharded for {plan.config}, but the model was enabled for {self.config}")
        check_arguments(entry, arguments)
        if "flash" in self.stock_attention and isinstance(mask := arguments.get("attention_mask"), ShardedMask):
            arguments["attention_mask"] = mask = mask.under_flash_attention()
            arguments["sp_plan"] = plan = mask.plan
        extras = {} if has_stock_forward(module) else own_inputs(arguments)
        traits = self.examine(depth, arguments["position_ids"].device, plan.local_len, extras=extras)
        stock = partial(self.within, module)
        sharded = ShardedForward(entry, stock, arguments, plan, traits, self.scan_kernels, self.stock_attention)
        return sharded.run(self.running, self.chunked_loss)

    def within(self, module: nn.Module, /, **arguments: Any) -> Any:
        """The module's own forward, as a part of the running call if there is one."""
        return self.forward(module, (), arguments)

    @contextmanager
    def running(self, call: Call, largest_position: int | None = None) -> Iterator[None]:
        self.call = call
        self.rope.group, self.rope.largest = call.config if largest_position is None else None, largest_position
        try:
            yield
        finally:
            self.call = self.rope.group = self.rope.largest = None

    def examine(
        self, depth: int, device: torch.device, tokens: int, *, with_head: bool = True, extras: Extras | None = None
    ) -> Traits:
        """What the probe finds from this entry on. It runs at first use, and after modules or the loss change."""
        fault, *traits = self.found(
            depth, device, 0 if torch.compiler.is_compiling() else tokens, with_head, extras or {}
        )
        if fault is not None and self.refuses:
            raise refusal(self.model, fault)
        return Traits(*traits)

    @torch.compiler.assume_constant_result  # so that it runs while torch.compile traces, outside the graph
    def found(self, depth: int, device: torch.device, tokens: int, with_head: bool, extras: Extras) -> tuple[Any, ...]:
        for change in self.changes:
            if isinstance(change, ForwardWrapper):
                change.renew()
        loss = self.model.loss_function if self.entries[0].head == "next_token" else None
        structure = hash(tuple(type(module).forward for module in self.model.modules())), loss
        if structure != self.structure:
            self.structure, self.findings = structure, {}
        key = depth, with_head, self.entries[depth].module.training, *extras
        if device.type == "meta":
            return None, *Traits()
        if key not in self.findings or not self.findings[key].is_conclusive:
            self.findings[key] = probe(self.trials(depth, device, with_head, extras), self.repair_counting, tokens)
        return self.findings[key].fault, *self.findings[key].traits

    def trials(self, depth: int, device: torch.device, with_head: bool, extras: Extras) -> Trials:
        module = self.entries[depth].module
        # A sharded call is inside the module's hooks and wrappers, and accelerate's autocast cannot be entered twice.
        forward: Callable[..., Any] = partial(self.within, module) if with_head else module
        if self.entries[depth].head == "whole" and module is not self.decoder:  # that head is given all tokens
            module = forward = self.entries[depth + 1].module
            extras = {}
        return Trials(module, forward, self.running, device, with_head, extras)

    def repair_counting(self, layer: nn.Module) -> None:
        if layer not in self.counting_layers():
            self.changes.append(CountingForward(layer))

    def counting_layers(self) -> list[nn.Module]:
        return [change.module for change in self.changes if isinstance(change, CountingForward)]


def degrees(config: SPConfig) -> tuple[int, int]:
    return config.ring_size, config.ulysses_size


def take_own_config(model: PreTrainedModel) -> None:
    """Models built from one config object would switch attention together."""
    copies: dict[int, Any] = {}
    originals = [
        (module, name, value)
        for module in model.modules()
        for name, value in vars(module).items()
        if isinstance(value, PreTrainedConfig)
    ]
    for module, name, value in originals:
        setattr(module, name, copy.deepcopy(value, copies))


class EntryForward(ForwardWrapper):
    """Sends the calls of a module to its adapter. Inside accelerate's wrapper it outlives that, and serves the next."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        adapter = vars(self.module).get(ADAPTER)
        return self.stock(*args, **kwargs) if adapter is None else adapter.forward(self.module, args, kwargs)
