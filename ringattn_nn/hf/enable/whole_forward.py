"""A `forward` of the user's own may do anything with its inputs and its loss. So it runs on the whole batch.

Every rank runs it as one process would. The transformers model that it calls shards whatever it is given, and returns
whole results. In the end the caller gets shards and shares, as from any sharded call.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers.utils import ModelOutput

from ringattn_nn.exactness import refusal
from ringattn_nn.hf import upstream
from ringattn_nn.hf.enable.batch import count_targets, loss_divisor, shard_batch, to_device
from ringattn_nn.hf.enable.mask import ShardedMask
from ringattn_nn.hf.enable.shares import group_sum, with_share_of_gradient, with_summed_gradient
from ringattn_nn.hf.enable.support import TOWERS, Entry, HeadKind, parameter_names, required_names
from ringattn_nn.hf.enable.whole_batch import IGNORE_INDEX, LOSS_KEYS, PLAN_KEYS

NOT_FOR_THE_FORWARD = ("attention_mask", "sp_plan", "chunked_loss")
NOT_FOR_A_SHARD = ("use_cache", "cache_position", "return_dict")


class WholeForward:
    """One call of `module`, with the arguments that `shard_batch` made. `head` is that of the model in it."""

    def __init__(self, module: nn.Module, head: HeadKind, mask: ShardedMask, chunked_loss: bool) -> None:
        self.module, self.head, self.mask, self.chunked_loss = module, head, mask, chunked_loss
        self.plan, self.config = mask.plan, mask.plan.config
        self.sharded_nodes: list[range] = []  # the numbers of the autograd nodes that belong to a shard
        self.whole_nodes: set[Any] = set()

    @torch.compiler.disable(recursive=False)
    def run(self, forward: Callable[..., Any], local: Mapping[str, Any]) -> Any:
        arguments, factor = self.whole_arguments(local), 1.0
        if self.mask.always_divides and "num_items_in_batch" not in parameter_names(self.module):
            count = arguments.pop("num_items_in_batch", None)  # the forward takes the mean over its own batch
            if count is not None:
                own_count: Any = loss_divisor(count_targets(self.mask.whole.items, self.module))
                factor = own_count / to_device(count, own_count.device)
        output = forward(**arguments)
        if not self.sharded_nodes:
            raise refusal(self.module, "it does not call its decoder through forward")

        def share(name: str, whole: Tensor) -> Tensor:
            self.check_takes_no_shard(whole)
            if name == "loss":
                return whole * to_device(factor, whole.device) / self.config.size
            sharded = along_tokens(name, whole, self.head, self.mask.real.shape, self.plan.shard)
            return with_share_of_gradient(whole, self.config) if sharded is None else sharded

        return mapped(output, share, has_loss=any(arguments.get(name) is not None for name in LOSS_KEYS[:2]))

    @torch.compiler.disable
    def whole_arguments(self, local: Mapping[str, Any]) -> dict[str, Any]:
        """The user's batch, with whatever the caller has changed since it was sharded."""
        whole, required = self.mask.whole, required_names(self.module)
        device, per_token = local["position_ids"].device, whole.per_token()
        arguments = {name: to_device(whole.items[name], device) for name in PLAN_KEYS if name in whole.items}
        for name, value in local.items():
            if name in NOT_FOR_THE_FORWARD or (name not in required and self.mask.is_default(name, value)):
                continue
            is_shard = isinstance(value, Tensor) and value.shape[:2] == self.mask.shape
            if name == "position_ids":
                value = self.plan.gather(value, -1)
            elif is_shard and (name in per_token or name not in whole.items):
                value = self.plan.gather(value, grad="sum")
            arguments[name] = value
        if "attention_mask" in required:
            arguments.setdefault("attention_mask", self.mask.real.long().to(device))
        if whole.numbered_mask is not None and self.head == "next_token" and arguments.get("labels") is not None:
            crosses = pad(whole.crosses_documents(), (1, -1)).to(device)
            arguments["labels"] = arguments["labels"].masked_fill(crosses, IGNORE_INDEX)
        return arguments

    @torch.compiler.disable(recursive=False)
    def run_inner(self, entry: Entry, arguments: Mapping[str, Any], run_sharded: Callable[..., Any]) -> Any:
        """The forward has called `entry`'s module, on a whole batch."""
        left_out = NOT_FOR_A_SHARD + (LOSS_KEYS if entry.head == "none" else ())
        batch = {name: value for name, value in arguments.items() if name not in left_out}
        first_node = upstream.next_node_number()
        local = torch.compiler.disable(shard_batch)(batch, self.config, layout=self.mask.layout, model=entry.module)
        local["attention_mask"].sharing = self.mask.sharing
        as_dict, by_default = arguments.get("return_dict"), entry.module.config.return_dict
        local |= {} if as_dict is None and by_default else {"return_dict": True}
        output = run_sharded(local | {"chunked_loss": self.chunked_loss})
        self.sharded_nodes.append(range(first_node, upstream.next_node_number()))
        plan = local["sp_plan"]

        def whole(name: str, value: Tensor) -> Tensor:
            shape = local["attention_mask"].shape
            result = along_tokens(name, value, entry.head, shape, lambda shard: plan.gather(shard, grad="sum"))
            if result is None:
                result = (group_sum if name == "loss" else with_summed_gradient)(value, self.config)
            self.whole_nodes.add(result.grad_fn)
            return result

        output = mapped(output, whole, has_loss="labels" in local)
        as_dict = by_default if as_dict is None else as_dict
        return output.to_tuple() if not as_dict and isinstance(output, ModelOutput) else output

    @torch.compiler.disable
    def check_takes_no_shard(self, result: Tensor) -> None:
        """Its gradient may reach the sharded layers only through the whole results that they returned."""
        nodes = [result.grad_fn]
        while nodes:
            if (node := nodes.pop()) is not None and node not in self.whole_nodes:
                is_sharded = any(upstream.number_of_node(node) in numbers for numbers in self.sharded_nodes)
                if is_sharded and not node.name().startswith("ToCopy"):  # autocast keeps its copies of weights
                    raise refusal(
                        self.module,
                        "its forward takes activations from inside the layers, as a hook gives them, and those are one "
                        "shard's; use output_hidden_states",
                    )
                self.whole_nodes.add(node)
                nodes += [following for following, _ in node.next_functions]


def along_tokens(
    name: str, value: Tensor, head: HeadKind, shape: tuple[int, ...], move: Callable[[Tensor], Tensor]
) -> Tensor | None:
    """`move` applied to a field of an output that has an entry for each of `shape` tokens. None for a pooled one."""
    if name.startswith(TOWERS):
        return value
    if name == "router_logits" and value.ndim == 2 and len(value) == shape[0] * shape[1]:
        return move(value.unflatten(0, shape)).flatten(0, 1)
    is_pooled = name == "pooler_output" or (head == "whole" and name != "hidden_states")
    return move(value) if value.shape[:2] == shape and not is_pooled else None


def mapped(output: Any, function: Callable[[str, Tensor], Tensor], has_loss: bool, name: str = "") -> Any:
    """With `function(name, tensor)` for each tensor. Where fields have no names, a scalar in front is the loss."""
    if isinstance(output, Tensor):
        return function("loss" if has_loss and output.ndim == 0 else name, output)
    if isinstance(output, (tuple, list)):
        names = getattr(output, "_fields", [name] * len(output))
        values = [mapped(value, function, has_loss and not index, names[index]) for index, value in enumerate(output)]
        return type(output)(*values) if hasattr(output, "_fields") else type(output)(values)
    if isinstance(output, dict):
        for field, value in list(output.items()):
            output[field] = mapped(value, function, False, field)
    if not name:  # a dataclass, or what was set on a ModelOutput beside its fields
        for field, value in list(getattr(output, "__dict__", {}).items()):
            if value is not None and not (isinstance(output, dict) and field in output):
                setattr(output, field, mapped(value, function, False, field))
    return output
