"""A model that takes the whole batch, shards it inside, and returns whole results, so a loss needs no change."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial, update_wrapper
from typing import Any

import torch
from torch import Tensor, nn

from ringattn_nn.exactness import replaced
from ringattn_nn.hf.enable.adapter import require_adapter
from ringattn_nn.hf.enable.batch import shard_batch
from ringattn_nn.hf.enable.forward import plan_of
from ringattn_nn.hf.enable.mask import ShardedMask
from ringattn_nn.hf.enable.shares import group_sum, with_summed_gradient
from ringattn_nn.hf.enable.support import (
    CACHE_KEYWORDS,
    TOWERS,
    has_stock_forward,
    head_kind,
    parameter_names,
    transformers_model,
)
from ringattn_nn.hf.enable.whole_batch import HIDES_A_KEY
from ringattn_nn.hf.generation.loop import generate
from ringattn_nn.hf.prefixes.sharing import PrefixSharing
from ringattn_nn.hf.trainers.fused_head import fused_scores, with_shifted_ids
from ringattn_nn.hf.trainers.logprobs import STEP_SETTINGS
from ringattn_nn.hf.trainers.outputs import Shard, WholeOutput
from ringattn_nn.noise import take_first_ranks_generator


@dataclass
class CallSettings:
    """What the trainer knows of the calls that are being made."""

    layout: str
    sharing: PrefixSharing
    shards_generation: bool = False
    always_divides: bool = False  # by num_items_in_batch, even a loss that the stock model takes as its batch's mean
    chunked_loss: bool = False  # the caller is transformers' own compute_loss, which reads nothing but the loss
    drops_outputs: bool = False  # an evaluation asks for them, and keeps the loss alone
    gathers_at_once: bool = False  # the caller iterates over the output
    keeps_logits_local: bool = False  # the caller is one of those that `LocalLogits` serves
    is_sharded: bool = True  # but for the unsharded side of a `StepCheck`
    caller_shards: bool = False  # it has called `shard_batch` itself


class WholeBatchModel:
    """Stands in for the `forward` of an enabled model and of its backbone, inside any peft, DDP or FSDP2 wrapper."""

    def __init__(self, model: nn.Module, settings: CallSettings) -> None:
        self.model: Any = transformers_model(model)
        self.config = require_adapter(model).config
        self.settings = settings
        self.is_running = False

    @contextmanager
    def in_place(self) -> Iterator[None]:
        with ExitStack() as stack:
            for module in {self.model, self.model.base_model}:
                # No `StandIn`: its frames share their code with `enable`'s, and would use up the compiler's 8 versions.
                forward = update_wrapper(partial(self.forward, module, module.forward), module.forward, updated=())
                stack.enter_context(replaced(module, forward=forward))
            stack.enter_context(replaced(self.model, **{STEP_SETTINGS: self.settings}))
            if hasattr(self.model, "generate"):
                stand_in = partial(self.generate, self.model.generate, self.model.forward)
                stack.enter_context(replaced(self.model, generate=stand_in))
            yield

    def generate(self, stock_generate: Any, own_forward: Any, /, *args: Any, **options: Any) -> Any:
        in_our_generate = self.model.forward is not own_forward
        with replaced(self, is_running=True):
            if in_our_generate or not self.settings.shards_generation:
                return stock_generate(*args, **options)
            # TRL's own config always sets this, which is no request of the user's to decode without a graph.
            options = {"disable_compile": bool(self.model.generation_config.disable_compile)} | options
            result: Any = generate(self.model, *args, **options)
        # Only rank 0's generator has moved on with the sampling, and the ranks go on to shuffle the samples alike.
        take_first_ranks_generator(self.config, getattr(result, "sequences", result).device)
        return result

    @torch.compiler.disable(recursive=False)  # the model is compiled, and not this object, which is new at each step
    def forward(self, module: Any, stock_forward: Callable[..., Any], /, *args: Any, **keywords: Any) -> Any:
        if self.is_running:
            return stock_forward(*args, **keywords)
        call, settings = by_name(module, args, keywords), self.settings
        is_shard = plan_of(call) is not None
        settings.caller_shards |= is_shard and "per_token" not in call
        if not is_shard:
            call["chunked_loss"] = keywords.pop("chunked_loss", settings.chunked_loss)
            if not settings.is_sharded or self.runs_whole(module, call):
                return stock_forward(*args, **keywords)
        self.is_running = True
        try:
            if is_shard or needs_whole_sequence(call):
                return stock_forward(*args, **keywords)
            return self.sharded_forward(module, stock_forward, call)
        finally:
            self.is_running = False

    def runs_whole(self, module: nn.Module, call: dict[str, Any]) -> bool:
        """A forward of the user's own gets the whole batch. The backbone that it calls then shards that."""
        entry = require_adapter(self.model).entries[0]
        takes_shards = call["chunked_loss"] or "fused_lm_head" in call or "sp_plan" in entry.parameters
        return module is not self.model.base_model and not takes_shards and entry.is_foreign()

    @torch.compiler.disable(recursive=False)
    def sharded_forward(self, module: Any, forward: Callable[..., Any], call: dict[str, Any]) -> Any:
        as_dict, keep = call.pop("return_dict", module.config.return_dict), call.pop("logits_to_keep", 0)
        call.pop("skip_logits", None)  # for Liger's loss, which is left out
        chunked_loss = call.pop("chunked_loss")
        is_fused = call.get("fused_lm_head", False)
        batch = with_shifted_ids(call) if is_fused else call
        count = call.get("num_items_in_batch") if self.settings.always_divides else None
        local = shard_whole(batch, self.config, layout=self.settings.layout, num_items_in_batch=count, model=module)
        plan = local["sp_plan"]
        pools = module is self.model and head_kind(module) == "whole"
        local["attention_mask"].only_targets_are_read = is_fused
        self.settings.sharing.offer(local["attention_mask"])
        with neftune_as_on_whole(self.model, plan.seq_len):
            if is_fused:
                return fused_scores(module, forward, call, local)
            output = forward(**local, chunked_loss=chunked_loss, return_dict=True)
        whole = whole_output(module, output, local["attention_mask"], keep, pools)
        if not as_dict:
            return whole.to_tuple()
        if self.settings.gathers_at_once:
            return whole.as_stock()
        logits = whole.unread("logits")
        if self.settings.keeps_logits_local and isinstance(logits, Shard) and logits.kept is None:
            whole["logits"] = logits._replace(stays_local=True)
        return whole


shard_whole = torch.compiler.disable(shard_batch)


def by_name(module: nn.Module, args: tuple[Any, ...], keywords: dict[str, Any]) -> dict[str, Any]:
    call = dict(zip(parameter_names(module) if args else (), args, strict=False)) | keywords
    return {name: value for name, value in call.items() if value is not None}


def needs_whole_sequence(call: dict[str, Any]) -> bool:
    """Such a call runs on every rank as it would in one process, which is right but saves nothing."""
    reasons = {
        "a key-value cache": call.get("use_cache") or any(name in call for name in CACHE_KEYWORDS),
        "output_attentions": call.get("output_attentions"),
        "a bias as attention_mask": is_bias(call.get("attention_mask")),
    }
    for reason, given in reasons.items():
        if given:
            warnings.warn(f"a model call with {reason} is not sharded: every rank runs it whole", stacklevel=2)
            return True
    return False


def is_bias(mask: Any) -> bool:
    """Whether it does more than hide the same keys from all heads."""
    if not isinstance(mask, Tensor) or mask.ndim != 4:
        return False
    return mask.shape[1] > 1 or (mask.dtype != torch.bool and not ((mask == 0) | (mask <= HIDES_A_KEY)).all())


@torch.compiler.disable
def whole_output(module: Any, output: Any, mask: ShardedMask, logits_to_keep: Tensor | int, pools: bool) -> WholeOutput:
    """A head that `pools` has been given all tokens, and so its results are whole already."""
    plan, kept = mask.plan, None
    is_own = not has_stock_forward(module)  # its output may have any fields
    fewest_dims = 2 if is_own else 3
    if isinstance(logits_to_keep, Tensor):
        kept = logits_to_keep.cpu()
    elif logits_to_keep:
        kept = torch.arange(plan.seq_len)[-logits_to_keep:]

    def whole(name: str, value: Any) -> Any:
        first = value[0] if isinstance(value, tuple) and value else value
        if name == "loss":
            return group_sum(value, plan.config)
        if name == "router_logits" and isinstance(first, Tensor) and first.ndim == 2:
            return Shard(value, plan, rows=len(first) // plan.local_len)
        per_token = isinstance(first, Tensor) and first.ndim >= fewest_dims and first.shape[1] == plan.local_len
        if per_token and (name == "hidden_states" or not (pools or name.startswith(TOWERS))):
            return Shard(value, plan, kept if name == "logits" else None)
        is_pooled = pools or name in ("aux_loss", "pooler_output") or (is_own and not name.startswith(TOWERS))
        return with_summed_gradient(value, plan.config) if isinstance(value, Tensor) and is_pooled else value

    stock_type: type = type(output)
    return WholeOutput.like(stock_type)({name: whole(name, value) for name, value in output.items()})


@contextmanager
def neftune_as_on_whole(model: Any, seq_len: int) -> Iterator[None]:
    """NEFTune divides its noise by the root of the length that the embedding sees."""
    embedding = model.get_input_embeddings()
    alpha = getattr(embedding, "neftune_noise_alpha", None)
    if alpha is None:
        yield
        return

    def rescale(module: Any, args: Any, output: Tensor) -> None:
        module.neftune_noise_alpha = alpha * math.sqrt(output.shape[1] / seq_len)

    try:
        with embedding.register_forward_hook(rescale, prepend=True):
            yield
    finally:
        embedding.neftune_noise_alpha = alpha
