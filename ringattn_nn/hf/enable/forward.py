"""What a sharded call does round the model's own forward: its inputs, its positions, and its share of the loss."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, cast

import torch
from torch import Tensor
from transformers.modeling_layers import GenericForSequenceClassification
from transformers.utils import ModelOutput

from ringattn_nn.exactness import refusal
from ringattn_nn.hf import upstream
from ringattn_nn.hf.enable.batch import IGNORE_INDEX, LABEL_KEYS, loss_divisor, to_device
from ringattn_nn.hf.enable.call import Call, CallMask
from ringattn_nn.hf.enable.mask import ShardedMask
from ringattn_nn.hf.enable.positions import Numbering
from ringattn_nn.hf.enable.sharded_call import ShardedCall, WholeCall
from ringattn_nn.hf.enable.shares import with_share_of_gradient
from ringattn_nn.hf.enable.support import CACHE_KEYWORDS, TEXT_INPUTS, Entry, check_outputs
from ringattn_nn.hf.enable.swaps import functions_swapped
from ringattn_nn.hf.enable.whole_batch import LOSS_KEYS
from ringattn_nn.hf.enable.whole_forward import along_tokens, mapped
from ringattn_nn.hf.layers.towers import shared_towers
from ringattn_nn.hf.loss import router
from ringattn_nn.hf.loss.chunked import token_losses
from ringattn_nn.hf.loss.head import Wanted, run_in_chunks, unchunkable
from ringattn_nn.hf.loss.stand_in import LossStandIn
from ringattn_nn.hf.probe.traits import Traits
from ringattn_nn.noise import independent_noise
from ringattn_nn.sequence_plan import SequencePlan

CROSS_ATTENTION_KEYS = ("encoder_hidden_states", "cross_attention_states")


def plan_of(arguments: Mapping[str, Any]) -> SequencePlan | None:
    """The plan of a sharded call, or None for any other."""
    mask = arguments.get("attention_mask")
    return mask.plan if isinstance(mask, ShardedMask) else arguments.get("sp_plan")


def own_inputs(arguments: Mapping[str, Any]) -> dict[str, tuple[torch.dtype, tuple[int, ...]]]:
    """The dtype, and the shape for one token, of each tensor that has an entry per token and is no usual input."""
    shape = arguments["position_ids"].shape[-2:]
    tensors = (
        (name, value) for name, value in arguments.items() if isinstance(value, Tensor) and name not in TEXT_INPUTS
    )
    return {name: (tensor.dtype, tuple(tensor.shape[2:])) for name, tensor in tensors if tensor.shape[:2] == shape}


def check_arguments(entry: Entry, arguments: Mapping[str, Any]) -> None:
    """Raise for what no sharded call can take."""
    if not isinstance(arguments.get("attention_mask"), (ShardedMask, type(None))):
        raise ValueError(
            "a sharded call takes no attention_mask of its own, 4D or 2D; put it in the whole batch that goes to "
            "shard_batch"
        )
    if arguments.get("position_ids") is None:
        raise ValueError("a sharded call needs the global position_ids that shard_batch makes")
    if arguments.get("use_cache") or any(arguments.get(name) is not None for name in CACHE_KEYWORDS):
        raise ValueError("use_cache and past_key_values would keep one shard's keys; use ringattn_nn.hf.generate")
    for name in CROSS_ATTENTION_KEYS:
        if arguments.get(name) is not None:
            raise ValueError(f"{name} cannot be sharded, as cross-attention is not supported")
    if arguments.get("ignore_index", IGNORE_INDEX) != IGNORE_INDEX:
        raise ValueError(f"ignore_index cannot be sharded; give the labels that do not count as {IGNORE_INDEX}")
    check_outputs(entry.module.config, arguments)


class ShardedForward:
    """One sharded call of `entry`'s module, whose own forward is `stock`."""

    def __init__(
        self,
        entry: Entry,
        stock: Callable[..., Any],
        arguments: dict[str, Any],
        plan: SequencePlan,
        traits: Traits,
        kernels: dict[Any, bool],
        stock_attention: str,
    ) -> None:
        self.stock_attention = stock_attention
        self.entry, self.model, self.stock, self.plan, self.traits = entry, entry.module, stock, plan, traits
        self.arguments, self.mask = dict(arguments), arguments.get("attention_mask")
        tokens = arguments["inputs_embeds"] if arguments.get("input_ids") is None else arguments["input_ids"]
        self.device, self.shape = tokens.device, (len(tokens), plan.local_len)
        if self.mask is None:
            real = torch.ones((), dtype=torch.bool, device=self.device).expand(len(tokens), plan.seq_len)
        else:
            real = self.mask.real.to(self.device)
        extras = entry.extra_inputs(arguments)
        self.is_whole = entry.head == "whole" or (entry.has_towers and bool(extras))
        self.call = (WholeCall if self.is_whole else ShardedCall)(plan, self.mask, real, list(arguments), kernels)
        if not self.is_whole:
            self.call.sharded_inputs = extras
            self.check_all_are_shards()

    def check_all_are_shards(self) -> None:
        for name, value in self.arguments.items():
            if (
                isinstance(value, Tensor)
                and value.ndim > 1
                and name != "position_ids"
                and value.shape[:2] != self.shape
            ):
                raise ValueError(
                    f"{name} cannot be sharded for {type(self.model).__name__}: it has shape {list(value.shape)}, "
                    "and not one entry for each token"
                )

    def run(self, running: Callable[[Call], AbstractContextManager[None]], chunked_loss: bool) -> Any:
        arguments = self.arguments
        as_dict = arguments.pop("return_dict", None)
        chunked = arguments.pop("chunked_loss", chunked_loss)
        per_token = arguments.pop("per_token", None)
        self.token_ids = arguments.get("input_ids")
        self.is_foreign = self.entry.is_foreign() and not arguments.get("fused_lm_head")  # TRL's skips the forward
        self.own_inputs = list(own_inputs(arguments)) if self.is_foreign else []
        self.check_has_no_filler()
        # A user's own forward is given no keyword that its caller did not give, if that can be helped.
        arguments |= {} if as_dict is None and self.model.config.return_dict else {"return_dict": True}
        arguments["attention_mask"] = CallMask(self.call)
        self.prepare_padding(chunked, per_token)
        if isinstance(self.call, WholeCall):
            self.prepare_whole(self.call)
        elif self.traits.numbering != Numbering() and self.is_default("position_ids"):
            arguments["position_ids"] = self.plan.shard(self.default_positions())
        elif self.shares_positions():
            arguments["position_ids"] = arguments["position_ids"][:1]  # as in stock, the rows share one RoPE table
        if per_token is not None and (self.entry.head == "whole" or self.model.get_output_embeddings() is None):
            raise ValueError(f"per_token needs a language-model head, and {type(self.model).__name__} has none")

        with running(self.call), self.towers() if self.is_whole else self.noise():
            if isinstance(self.call, WholeCall) and self.entry.head == "whole":
                output = self.with_whole_head(self.call)
            elif self.entry.head != "none" and router.wants_router_loss(self.model.config, arguments):
                output = self.with_router_loss(chunked, per_token)
            else:
                output = self.with_loss(chunked, per_token)
        if self.is_foreign and self.entry.head != "whole" and "sp_plan" not in self.entry.parameters:
            mapped(output, self.checked_field, has_loss=True)
        if self.entry.has_pooler and output.get("pooler_output") is not None:
            output["pooler_output"] = with_share_of_gradient(output["pooler_output"], self.plan.config)
        as_dict = self.model.config.return_dict if as_dict is None else as_dict
        return output.to_tuple() if not as_dict and isinstance(output, ModelOutput) else output

    def prepare_padding(self, chunked: bool, per_token: Any) -> None:
        """Queries at padding are skipped only where nothing can read their results, or FlashAttention skips them."""
        mask, arguments, is_eager = self.mask, self.arguments, self.stock_attention == "eager"
        self.call.averages_unseen = is_eager
        if mask is None:
            return
        if mask.whole.dense is not None:
            given = mask.whole.items["attention_mask"]
            if is_eager and not given.is_floating_point():
                raise ValueError("eager attention adds a boolean 4D attention_mask to its scores; give an additive one")
            self.call.averages_unseen = given.is_floating_point() and not given.isneginf().any()
            self.call.attends_at_padding = True
        elif mask.is_padded:
            has_no_logits = (
                chunked and arguments.get("labels") is not None if per_token is None else per_token.where is not None
            )
            only_targets = mask.only_targets_are_read or (has_no_logits and self.entry.head == "next_token")
            outputs = "output_hidden_states", "output_router_logits"
            returns_more = any(arguments.get(name) or getattr(self.model.config, name, False) for name in outputs)
            may_leak = self.is_foreign or self.traits.counts_in is not None
            may_leak |= self.traits.scans and not mask.padding_is_last
            self.call.padding_is_read = returns_more or may_leak or not (only_targets and mask.padding_has_no_target)
            self.call.attends_at_padding = "flash" not in self.stock_attention and (
                self.call.padding_is_read
                or torch.compiler.is_compiling()  # asking the other ranks would break the graph
                or self.call.on_any_rank(self.traits.has_foreign_code)
            )

    def noise(self) -> AbstractContextManager[None]:
        if torch.compiler.is_compiling() and not self.traits.draws_noise:  # it would break the graph
            return nullcontext()
        return independent_noise(self.plan.config, self.model, self.device)

    def towers(self) -> AbstractContextManager[None]:
        if not self.entry.has_towers or torch.compiler.is_compiling():
            return nullcontext()
        return shared_towers(self.model, self.plan.config, self.noise)

    def is_default(self, name: str) -> bool:
        return self.mask is not None and self.mask.is_default(name, self.arguments.get(name))

    def check_has_no_filler(self) -> None:
        if self.traits.counts_in is not None and self.plan.seq_len % (size := self.plan.config.size):
            raise refusal(
                self.model,
                f"{self.traits.counts_in} counts tokens, and would count the filler that evens out the shards of "
                f"{self.plan.seq_len}; pad batches to a multiple of {size} tokens",
            )

    def checked_field(self, name: str, value: Tensor) -> Tensor:
        """A forward of the user's own that ran on a shard may return nothing that it has pooled."""
        known = ["loss", "logits", *["pooler_output"] * self.entry.has_pooler]
        known += ["aux_loss"] * router.wants_router_loss(self.model.config, self.arguments)
        if name not in known and along_tokens(name, value, "none", self.shape, torch.detach) is None:
            reason = f"{name or 'a tensor'} in its output has no entry per token, and so would be that of one shard"
            raise refusal(self.model, reason) if self.entry.head == "none" else unchunkable(self.model, reason)
        return value

    def shares_positions(self) -> bool:
        if self.shape[0] == 1 or not self.traits.shares_positions or torch.compiler.is_compiling():
            return False  # comparing tensors would break the graph
        return self.is_default("position_ids") and self.call.batch("this model").documents is None

    def default_positions(self) -> Tensor:
        numbering, mask = self.traits.numbering, self.call.batch("this model")
        if numbering is None or (not numbering.numbers_padding and self.reads_padding()):
            raise refusal(self.model, "it numbers tokens in a way of its own; put its position_ids in the batch")
        return numbering.positions(mask.real, mask.whole.items.get("input_ids"), mask.documents).to(self.device)

    def reads_padding(self) -> bool:
        return self.call.attends_at_padding and self.call.batch("this model").is_padded

    def prepare_whole(self, call: WholeCall) -> None:
        arguments, sharded = self.arguments, call.batch("a model with images or a pooling head").whole.per_token()
        call.noise = self.noise
        if self.is_default("position_ids"):
            call.positions = self.default_positions
            del arguments["position_ids"]
        else:
            arguments["position_ids"] = self.plan.gather(arguments["position_ids"], -1)
        kept = LABEL_KEYS if self.entry.head != "whole" else ("shift_labels",)
        for name in dict.fromkeys(("input_ids", "inputs_embeds", *sharded)):
            if arguments.get(name) is not None and name not in kept:
                arguments[name] = call.whole(arguments[name])
        arguments.pop("sp_plan", None)

    def with_whole_head(self, call: WholeCall) -> Any:
        """Every rank computes the model's own loss, from the gathered output of the decoder."""
        divides = call.batch("a pooling head").always_divides
        count = (
            self.arguments.pop("num_items_in_batch", None) if divides or self.is_default("num_items_in_batch") else None
        )
        self.arguments.pop("shift_labels", None)
        if type(self.model).forward is GenericForSequenceClassification.forward:  # it scores first, and then picks
            with self.model.get_submodule("score").register_forward_hook(lambda _, args, scores: call.whole(scores)):
                output = self.stock(**self.arguments)
        else:
            call.gathers_output = True
            output = self.stock(**self.arguments)
        if call.decoded is None:
            raise refusal(self.model, "it does not call its decoder through forward")
        results = {name: with_share_of_gradient(value, call.config) for name, value in output.items()}
        results |= {name: call.decoded[name] for name in ("hidden_states", "router_logits") if name in results}
        if "loss" in output:
            results["loss"] = output.loss / call.config.size
            if divides and (labels := self.arguments.get("labels")) is not None:
                results["loss"] = results["loss"] * (labels != IGNORE_INDEX).sum() / to_device(count, self.device)
        return type(output)(**results)

    def with_router_loss(self, chunked: bool, per_token: Any) -> Any:
        self.call.batch("the router loss")
        router_loss = router.RouterLoss(self.plan, self.call.real)
        with functions_swapped(self.model, {upstream.ROUTER_LOSS: router_loss}):
            output = self.with_loss(chunked, per_token, adds_terms=True)
        share = output.get("aux_loss")
        if isinstance(share, Tensor):
            if not router_loss.was_called:
                raise refusal(self.model, "its router loss is of an unknown kind; set output_router_logits=False")
            output["aux_loss"] = self.plan.config.all_reduce(share.detach().clone()) + (share - share.detach())
        return output

    def with_loss(self, chunked: bool, per_token: Any, adds_terms: bool = False) -> Any:
        """With `adds_terms`, the model gets labels and a loss_function that gives 0, and so returns what it adds.

        So does a forward of the user's own, which must add nothing.
        """
        arguments, head, labels = self.arguments, self.entry.head, self.arguments.get("labels")
        is_written_for_shards = "sp_plan" in self.entry.parameters and not chunked
        if head == "none" or (per_token is None and (labels is None or is_written_for_shards)):
            return self.stock(**arguments)
        if self.own_inputs:  # weights for instance, which may change its logits in ways that the probe did not meet
            raise unchunkable(
                self.model, f"its forward is not transformers' own, and is given {', '.join(self.own_inputs)}"
            )
        targets, count = (None, None) if labels is None else self.targets_and_count()
        if labels is not None and (not self.traits.loss_is_plain or (self.is_foreign and adds_terms)):
            raise self.own_loss_error(chunked)

        runs_its_loss = labels is not None and (adds_terms or self.is_foreign)
        inputs = {name: value for name, value in arguments.items() if name not in LOSS_KEYS}
        if labels is not None and runs_its_loss:
            inputs |= {name: arguments[name] for name in LOSS_KEYS if name in arguments} | {"labels": labels.clone()}
        stand_in = LossStandIn(self.device)
        with stand_in.in_place(self.model) if runs_its_loss else nullcontext():
            if per_token is not None or (chunked and self.model.get_output_embeddings() is not None):
                wanted, transform = Wanted(targets, per_token), self.traits.transform
                output, summed, logits = run_in_chunks(
                    self.model, self.stock, inputs, wanted, transform, self.token_ids
                )
            else:
                output = self.stock(**inputs)
                logits = output.logits
                assert targets is not None
                summed = token_losses(logits.flatten(0, 1), targets.flatten()).sum()
        if runs_its_loss and self.is_foreign and not stand_in.is_all_of(output, inputs, labels):
            raise self.own_loss_error(chunked)
        loss = None if summed is None else summed / to_device(count, summed.device)
        if runs_its_loss and adds_terms:
            loss = loss + output.loss
        return type(output)(**{**output, "loss": loss, "logits": logits})

    def own_loss_error(self, chunked: bool) -> ValueError:
        """Where it could have run on the whole batch, it has."""
        reason = "its loss is more than its loss_function's cross entropy of its logits and labels, as with a z-loss"
        if chunked:
            return unchunkable(self.model, reason)
        return refusal(self.model, f"{reason}; name sp_plan among its forward's parameters, and return a share")

    def targets_and_count(self) -> tuple[Tensor, Tensor | int]:
        labels, targets, count = (self.arguments.get(name) for name in LOSS_KEYS)
        if labels is None or labels.shape != self.shape:
            raise ValueError(f"labels must have shape [batch, tokens] for {type(self.model).__name__}")
        if count is None or (targets is None and self.entry.head == "next_token"):
            raise ValueError("labels in a sharded call need the shift_labels and num_items_in_batch of shard_batch")
        is_shifted, mask = self.entry.head == "next_token", self.mask
        counts_itself = not self.traits.loss_takes_count or (not is_shifted and self.is_default("num_items_in_batch"))
        if mask is not None and not mask.always_divides and counts_itself:
            counted: Any = mask.whole.targets() if is_shifted else mask.whole.items["labels"]
            count = loss_divisor((counted != IGNORE_INDEX).sum())
        return cast(Tensor, targets if is_shifted else labels), count
