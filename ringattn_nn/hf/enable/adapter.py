"""Switching a transformers model to sequence-parallel attention, and back."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, TypeVar

import torch
import transformers
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from ringattn_nn.attention.arguments import check_flag
from ringattn_nn.config import SPConfig
from ringattn_nn.exactness import replaced
from ringattn_nn.hf import upstream
from ringattn_nn.hf.enable import attention
from ringattn_nn.hf.enable.call import Call
from ringattn_nn.hf.enable.foreign import is_foreign
from ringattn_nn.hf.enable.forward import ShardedForward, check_arguments, own_inputs, plan_of
from ringattn_nn.hf.enable.mask import ShardedMask
from ringattn_nn.hf.enable.support import (
    ADAPTER,
    Entry,
    HeadKind,
    check_model,
    decoder_of,
    own_wrapper,
    parameter_names,
    refusal,
    transformers_model,
    with_its_head,
)
from ringattn_nn.hf.enable.swaps import ForwardWrapper, functions_swapped
from ringattn_nn.hf.enable.whole_forward import WholeForward
from ringattn_nn.hf.layers.indexed import compression_mask, wrap_indexed_layers
from ringattn_nn.hf.layers.mlp import Slices, find_mlps
from ringattn_nn.hf.layers.rope import GlobalRope
from ringattn_nn.hf.layers.wrappers import CountingForward, ScanningForward, find_scanning_layers, recurrent_mask
from ringattn_nn.hf.loss.head import check_chunkable
from ringattn_nn.hf.memory.saving import Saving
from ringattn_nn.hf.probe.findings import Findings
from ringattn_nn.hf.probe.traits import Traits
from ringattn_nn.hf.probe.trials import Extras, Trials

Model = TypeVar("Model", bound=nn.Module)
ENTRY_FORWARD = "ringattn_entry_forward"
RECURRENT_MASK = upstream.RECURRENT_MASK.checked()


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

    Args:
        model: a transformers model, or a module that holds one, such as peft's or your own.
        config: the group that shares each sequence.
        chunked_loss: a sharded call with labels returns no logits, and never holds them all.
        mlp_slice: MLPs, norms and scans take that many tokens at a time, and run again in the backward pass.
        keep_attention: activation checkpointing runs neither attention nor its exchange twice.
        offload: what the layers save waits in host memory.

    Returns:
        `model` itself.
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
    adapter.wrapper = own_wrapper(model, inner)
    for module in adapter.entry_modules():
        setattr(module, ADAPTER, adapter)
        if ENTRY_FORWARD in vars(module) and is_foreign(module.forward):  # ours goes round the user's own
            vars(module).pop(ENTRY_FORWARD).remove()
        if ENTRY_FORWARD not in vars(module):
            setattr(module, ENTRY_FORWARD, EntryForward(module))
    return model


def disable(model: Model) -> Model:
    """Undo `enable`, in place.

    Args:
        model: as for `enable`. One that is not enabled stays as it is.

    Returns:
        `model` itself.
    """
    adapter = adapter_of(model)
    if adapter is not None:
        for change in reversed(adapter.changes):
            change.remove()
        for module in adapter.entry_modules():
            delattr(module, ADAPTER)
            if vars(module)[ENTRY_FORWARD].is_outermost():
                vars(module).pop(ENTRY_FORWARD).remove()
        take_own_config(adapter.model)
        if upstream.attention_name(adapter.decoder) == adapter.attention:
            adapter.decoder.set_attn_implementation(adapter.stock_attention)
    return model


def adapter_of(model: nn.Module) -> Adapter | None:
    """None if the model is not enabled."""
    return vars(transformers_model(model)).get(ADAPTER)


def require_adapter(model: nn.Module) -> Adapter:
    """The adapter of a model that must be enabled."""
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
        self.findings: dict[Any, Findings] = {}
        self.take_over_attention()

        holders = [part for part in model.modules() if isinstance(part, PreTrainedModel) and decoder in part.modules()]
        self.entries = [Entry(part, decoder, part is model.base_model is not model) for part in holders]  # outer first
        self.wrapper: nn.Module | None = None  # a module of the user's own round the model
        self.call: Call | None = None  # the one that is running
        self.whole_forward: WholeForward | None = None  # likewise
        self.refuses = True
        self.scan_kernels: dict[Any, bool] = {}
        self.rope = GlobalRope()
        scanning = [ScanningForward(layer, mlp_slice) for layer in find_scanning_layers(decoder)]
        indexed = wrap_indexed_layers(decoder)
        self.has_indexers = bool(indexed)
        self.mask_functions = {RECURRENT_MASK: recurrent_mask} if scanning or indexed else {}
        self.mask_functions |= {upstream.COMPRESSION_MASK: compression_mask} if indexed else {}
        self.changes: list[Any] = [*self.rope.attach(decoder), *scanning, *indexed, self.saving]
        if self.entries[-1].has_pooler:
            self.changes.append(decoder.get_submodule("pooler").register_forward_pre_hook(self.before_pooler))

    def take_over_attention(self) -> None:
        """Whatever the model attends with now is left to do so in unsharded calls."""
        # A model that was built from the config of an enabled one starts with our name.
        self.stock_attention = upstream.attention_name(self.decoder).removeprefix(attention.NAME_PREFIX)
        if attention.is_users_own(self.stock_attention):
            reason = f"sharded calls would not run your attention function {self.stock_attention!r}"
            raise refusal(self.model, f"{reason}; if it is plain attention, set attn_implementation to 'sdpa'")
        is_usable = self.stock_attention in attention.USABLE_UNDER_OUR_NAME
        unsharded = self.stock_attention if is_usable else self.decoder.get_correct_attn_implementation(None)
        self.attention, self.findings = attention.register(unsharded), {}
        self.decoder.set_attn_implementation(self.attention)
        if upstream.attention_name(self.decoder) != self.attention:
            raise refusal(self.model, "its attention does not go through transformers' AttentionInterface")

    def entry_modules(self) -> list[nn.Module]:
        return [*([] if self.wrapper is None else [self.wrapper]), *(entry.module for entry in self.entries)]

    def before_pooler(self, pooler: nn.Module, args: tuple[Any, ...]) -> Any:
        return None if self.call is None else (self.call.whole(args[0]), *args[1:])

    def forward(self, module: nn.Module, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        """Every call of an entry, and of the wrapper, comes here."""
        stock = vars(module)[ENTRY_FORWARD].stock
        if self.call is not None and module is not self.decoder:
            return stock(*args, **keywords)
        if module is self.wrapper:
            return self.wrappers_forward(module, args, keywords)
        depth = [entry.module is module for entry in self.entries].index(True)
        arguments = dict(zip(self.entries[depth].parameters, args, strict=False)) | keywords
        if self.call is not None:
            with functions_swapped(module, self.mask_functions) if self.mask_functions else nullcontext():
                return self.call.run_decoder(self.saving.around(stock), {**arguments, "use_cache": False})
        if plan_of(arguments) is not None:
            if (name := self.replaced_from_outside(depth)) is not None:
                raise refusal(self.model, f"the forward of {name} was replaced after hf.enable; call that again")
            return self.sharded_forward(depth, arguments)
        if self.whole_forward is not None:
            return self.whole_forward.run_inner(self.entries[depth], arguments, partial(self.sharded_forward, depth))
        with self.stock_attention_for(arguments) if module is self.decoder else nullcontext():
            return stock(*args, **keywords)

    def stock_attention_for(self, arguments: dict[str, Any]) -> AbstractContextManager[None]:
        """For a call that is not sharded. FlashAttention runs only under its own name, and else SDPA stands in."""
        if self.stock_attention in attention.USABLE_UNDER_OUR_NAME or torch.compiler.is_compiling():
            return nullcontext()
        if upstream.attention_name(self.decoder) != self.attention:  # the user has set another
            return nullcontext()
        if not (torch.is_grad_enabled() and self.decoder.training and self.saving.checkpoints()):
            return attention.named(self.decoder.config, self.stock_attention)
        positions = arguments.get("position_ids")
        if arguments.get("attention_mask") is not None and arguments["attention_mask"].all() and positions is not None:
            is_packed = bool((positions.diff() < 0).any())
        else:
            is_packed = positions is None and arguments.get("cu_seq_lens_q") is not None
        if is_packed:  # the layers run again in the backward pass, under our name
            raise ValueError(f"only {self.stock_attention} keeps these documents apart; shard the batch, or hf.disable")
        return nullcontext()

    @torch.compiler.assume_constant_result
    def replaced_from_outside(self, depth: int) -> str | None:
        """Such a forward has been given a shard, which it may have taken for the whole batch."""
        outside = (entry.module for entry in self.entries[: depth + 1])
        return next((type(module).__name__ for module in outside if is_foreign(vars(module).get("forward"))), None)

    def wrappers_forward(self, wrapper: nn.Module, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        parameters = parameter_names(wrapper)
        arguments = dict(zip(parameters, args, strict=False)) | keywords
        if not isinstance(arguments.get("attention_mask"), ShardedMask) or "sp_plan" in parameters:
            return vars(wrapper)[ENTRY_FORWARD].stock(*args, **keywords)
        if arguments.get("per_token") is not None:
            raise refusal(wrapper, f"results for each token need its {type(self.model).__name__} itself")
        return self.run_whole(wrapper, self.entries[0].head, arguments)

    def sharded_forward(self, depth: int, arguments: dict[str, Any]) -> Any:
        entry, plan, mask = self.entries[depth], plan_of(arguments), arguments.get("attention_mask")
        assert plan is not None
        if degrees(plan.config) != degrees(self.config):
            raise ValueError(f"the batch was sharded for {plan.config}, but the model was enabled for {self.config}")
        check_arguments(entry, arguments)
        has_labels, is_own = arguments.get("labels") is not None, entry.is_foreign()
        is_chunked = arguments.get("chunked_loss", self.chunked_loss) and has_labels and entry.head == "next_token"
        wants_shard = (
            is_chunked or "sp_plan" in entry.parameters or "per_token" in arguments or "fused_lm_head" in arguments
        )
        can_run_whole = mask is not None and entry.module is not self.decoder and not wants_shard
        if can_run_whole and is_own:
            return self.run_whole(entry.module, entry.head, arguments)
        positions = arguments["position_ids"]
        shape = positions.shape[-2], plan.seq_len
        try:
            traits = self.examine(depth, positions.device, shape, extras=own_inputs(arguments) if is_own else {})
        except ValueError as error:
            if is_own and is_chunked:
                raise ValueError(f"{error}. With chunked_loss=False its own forward gets the whole batch") from error
            raise
        if can_run_whole and has_labels and not traits.loss_is_plain:
            return self.run_whole(entry.module, entry.head, arguments)
        sharing = None if mask is None else mask.sharing
        if mask is not None and "flash" in self.stock_attention:
            arguments["attention_mask"] = mask = mask.under_flash_attention()
            arguments["sp_plan"] = plan = mask.plan
        stock = partial(self.within, entry.module)
        sharded = ShardedForward(entry, stock, arguments, plan, traits, self.scan_kernels, self.stock_attention)
        sharded.call.sharing = None if sharing is None else partial(sharing.run_decoder, self, traits)
        return sharded.run(self.running, self.chunked_loss)

    @torch.compiler.disable(recursive=False)
    def run_whole(self, module: nn.Module, head: HeadKind, arguments: dict[str, Any]) -> Any:
        whole = WholeForward(
            module, head, arguments["attention_mask"], arguments.get("chunked_loss", self.chunked_loss)
        )
        with replaced(self, whole_forward=whole):
            return whole.run(vars(module)[ENTRY_FORWARD].stock, arguments)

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
        self,
        depth: int,
        device: torch.device,
        shape: tuple[int, ...],
        *,
        with_head: bool = True,
        extras: Extras | None = None,
    ) -> Traits:
        """What the probe finds from this entry on, before a whole batch of `shape`. It raises if that is a fault."""
        known_shape = None if torch.compiler.is_compiling() else shape  # a graph must serve any length
        fault, *traits = self.found(depth, device, known_shape, with_head, extras or {})
        if fault is not None and self.refuses:
            raise refusal(self.model, f"{fault} (transformers {transformers.__version__})")
        return Traits(*traits)

    @torch.compiler.assume_constant_result  # so that it runs while torch.compile traces, outside the graph
    def found(self, depth: int, device: torch.device, shape: Any, with_head: bool, extras: Extras) -> tuple[Any, ...]:
        if upstream.attention_name(self.decoder) != self.attention:
            self.take_over_attention()
        for change in self.changes:
            if isinstance(change, ForwardWrapper):
                change.renew()
        if device.type == "meta":
            return None, *Traits()
        module = self.entries[depth].module
        key = depth, with_head, module.training, torch.is_inference_mode_enabled(), *extras
        findings = self.findings.setdefault(key, Findings())
        findings.update(module, partial(self.trials, depth, device, with_head, extras), self.repair_counting, shape)
        return findings.fault, *findings.traits

    def trials(self, depth: int, device: torch.device, with_head: bool, extras: Extras, layers_only: bool) -> Trials:
        module = self.entries[depth].module
        # A sharded call is inside the module's hooks and wrappers, and accelerate's autocast cannot be entered twice.
        forward: Callable[..., Any] = partial(self.within, module) if with_head else module
        if module is not self.decoder and (self.entries[depth].head == "whole" or (layers_only and with_head)):
            module = forward = self.entries[depth + 1].module  # a head that pools is given all tokens
            extras = {}
        return Trials(module, forward, self.running, self.config, device, with_head, extras)

    def repair_counting(self, layer: nn.Module) -> None:
        if layer not in self.counting_layers():
            self.changes.append(CountingForward(layer))

    def counting_layers(self) -> list[nn.Module]:
        return [change.module for change in self.changes if isinstance(change, CountingForward)]


def degrees(config: SPConfig) -> tuple[int, int]:
    """The ring and Ulysses sizes."""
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
