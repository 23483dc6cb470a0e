"""Switching a transformers model to sequence-parallel attention, and back."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any, TypeVar

from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from ringattn_nn.config import SPConfig
from ringattn_nn.hf.models import attention
from ringattn_nn.hf.models.head import check_chunkable, has_stock_forward, run_with_chunked_loss
from ringattn_nn.hf.models.mask import ShardedMask
from ringattn_nn.hf.models.mlp import SlicedForward, find_mlps
from ringattn_nn.hf.models.rope import GlobalRope
from ringattn_nn.hf.models.support import check_model, check_outputs, transformers_model

Model = TypeVar("Model", bound=nn.Module)
ADAPTER = "ringattn_adapter"
REPLACED_FORWARD = "ringattn_replaced_forward"
CACHE_KEYWORDS = ("cache", "past_key_values")


def enable(model: Model, config: SPConfig, *, chunked_loss: bool = False, mlp_slice: int | None = None) -> Model:
    """Let `model` take the batches of `shard_batch`, in place. Any other call still gives the stock result.

    With `chunked_loss`, a sharded call with labels returns no logits, and never holds them all. With `mlp_slice`,
    each MLP takes that many tokens at a time, and computes them again in the backward pass.
    """
    if not isinstance(config, SPConfig):
        raise TypeError(f"config must be a ringattn_nn.SPConfig, got {type(config).__name__}")
    if mlp_slice is not None and (isinstance(mlp_slice, bool) or not isinstance(mlp_slice, int) or mlp_slice < 1):
        raise ValueError(f"mlp_slice must be a positive number of tokens or None, got {mlp_slice!r}")
    check_model(model)
    inner = transformers_model(model)
    if chunked_loss:
        check_chunkable(inner)
    mlps = [] if mlp_slice is None else find_mlps(inner.get_decoder())

    disable(model)
    take_own_config(inner)
    adapter = Adapter(inner, config, chunked_loss, mlp_slice)
    adapter.changes += [SlicedForward(mlp, mlp_slice) for mlp in mlps if mlp_slice is not None]
    setattr(inner, ADAPTER, adapter)
    wrap_forward(inner)
    return model


def disable(model: Model) -> Model:
    """Undo `enable`, in place. A model that is not enabled stays as it is."""
    inner = transformers_model(model)
    adapter = vars(inner).pop(ADAPTER, None)
    if adapter is not None:
        for change in adapter.changes:
            change.remove()
        take_own_config(inner)
        inner.set_attn_implementation(adapter.stock_attention)
        unwrap_forward(inner)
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

    def __init__(self, model: PreTrainedModel, config: SPConfig, chunked_loss: bool, mlp_slice: int | None) -> None:
        self.config = config
        self.chunked_loss = chunked_loss
        self.mlp_slice = mlp_slice
        # transformers has a public setter for this, and no getter. A model built from the config of an enabled one
        # starts with our name.
        self.stock_attention = model.config._attn_implementation.removeprefix(attention.NAME_PREFIX)
        usable = self.stock_attention in attention.USABLE_UNDER_OUR_NAME
        self.unsharded_attention = self.stock_attention if usable else model.get_correct_attn_implementation(None)
        self.attention = attention.register(self.unsharded_attention)
        model.set_attn_implementation(self.attention)

        decoder = model.get_decoder()
        self.rope = GlobalRope()
        self.changes: list[Any] = [
            decoder.register_forward_pre_hook(self.enter_decoder, with_kwargs=True),
            decoder.register_forward_hook(self.leave_decoder, always_call=True),
            *self.rope.attach(decoder),
        ]

    def enter_decoder(self, decoder: nn.Module, args: tuple[Any, ...], call: dict[str, Any]) -> Any:
        mask = call.get("attention_mask")
        plan = mask.plan if isinstance(mask, ShardedMask) else call.get("sp_plan")
        if plan is None:
            return None
        if degrees(plan.config) != degrees(self.config):
            raise ValueError(f"the batch was sharded for {plan.config}, but the model was enabled for {self.config}")
        if mask is not None and not isinstance(mask, ShardedMask):
            raise ValueError(
                "a sharded call takes no attention_mask of its own, 4D or 2D; put the [batch, tokens] mask in the "
                "whole batch that goes to shard_batch"
            )
        if call.get("position_ids") is None:
            raise ValueError("a sharded call needs the global position_ids that shard_batch makes")
        check_outputs(decoder.config, call)
        if call.get("use_cache") or any(call.get(name) is not None for name in CACHE_KEYWORDS):
            raise ValueError("use_cache and past_key_values would keep one shard's keys; use ringattn_nn.hf.generate")
        self.rope.group = self.config
        if mask is None:
            mask = ShardedMask(plan, len(call["position_ids"]))
        return args, {**call, "attention_mask": mask, "use_cache": False}

    def leave_decoder(self, decoder: nn.Module, args: Any, output: Any) -> None:
        self.rope.group = None

    def sharded_loss(self, model: PreTrainedModel, stock_forward: Callable[..., Any], call: dict[str, Any]) -> Any:
        """The model's output with this rank's share of the loss."""
        if call.get("shift_labels") is None or call.get("num_items_in_batch") is None:
            raise ValueError("labels in a sharded call need the shift_labels and num_items_in_batch of shard_batch")
        chunked = call.pop("chunked_loss", self.chunked_loss)
        if not chunked and not has_stock_forward(model):
            return stock_forward(**call)

        # Not every model hands these on to its loss, so the loss is taken here.
        labels, targets, count = call.pop("labels"), call.pop("shift_labels"), call.pop("num_items_in_batch")
        as_dict = call.pop("return_dict", None)
        call_model = partial(stock_forward, **call, return_dict=True)
        if chunked:
            summed, output = run_with_chunked_loss(model, call_model, targets)
            loss, logits = summed / (count.to(summed.device) if isinstance(count, Tensor) else count), None
        else:
            output = call_model()
            logits = output.logits
            loss = model.loss_function(logits, labels, logits.shape[-1], shift_labels=targets, num_items_in_batch=count)
        output = type(output)(**{**output, "loss": loss, "logits": logits})
        return output if (model.config.return_dict if as_dict is None else as_dict) else output.to_tuple()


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


def wrap_forward(model: PreTrainedModel) -> None:
    """A hook would not do, as peft calls `forward` directly."""
    if REPLACED_FORWARD in vars(model):
        return

    def forward(self: PreTrainedModel, *args: Any, **call: Any) -> Any:
        stock_forward = vars(self)[REPLACED_FORWARD] or partial(type(self).forward, self)
        adapter = vars(self).get(ADAPTER)
        if adapter is None or call.get("labels") is None or not is_sharded(call) or self.base_model is self:
            return stock_forward(*args, **call)
        return adapter.sharded_loss(self, partial(stock_forward, *args), call)

    # Trainer and generate read the signature. functools.wraps would let accelerate strip this wrapper with its own.
    vars(forward).update(__signature__=inspect.signature(type(model).forward), is_ringattn_forward=True)
    setattr(model, REPLACED_FORWARD, vars(model).get("forward"))
    model.forward = MethodType(forward, model)


def unwrap_forward(model: PreTrainedModel) -> None:
    """If another library has wrapped ours since, ours stays, and passes every call on."""
    if getattr(model.forward, "is_ringattn_forward", False) and not hasattr(model.forward, "__wrapped__"):
        del model.forward
        if (replaced := vars(model).pop(REPLACED_FORWARD)) is not None:
            model.forward = replaced


def is_sharded(call: dict[str, Any]) -> bool:
    return call.get("sp_plan") is not None or isinstance(call.get("attention_mask"), ShardedMask)
