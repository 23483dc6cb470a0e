"""The load-balancing loss of a mixture of experts, which is a product of two means over the whole batch."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ringattn_nn.sequence_plan import SequencePlan

TRIAL_TOKENS = 16


def wants_router_loss(config: Any, arguments: Mapping[str, Any]) -> bool:
    """Whether the call, or else the config, sets `output_router_logits`."""
    asked = arguments.get("output_router_logits")
    return bool(getattr(config.get_text_config(), "output_router_logits", False) if asked is None else asked)


class RouterLoss:
    """Stands in for the model's function, and returns this rank's share."""

    def __init__(self, plan: SequencePlan, real: Tensor) -> None:
        self.plan, self.real = plan, real
        self.was_called = False

    def __call__(self, stock: Callable[..., Any], logits: Any, /, *args: Any, **kwargs: Any) -> Any:
        self.was_called = True
        if not isinstance(logits, tuple) or not logits:
            return stock(logits, *args, **kwargs)
        options = dict(list(inspect.signature(stock).bind(logits, *args, **kwargs).arguments.items())[1:])
        real = self.real if options.get("attention_mask") is not None else torch.ones_like(self.real)
        if is_switch_loss(stock, logits, options):
            return switch_loss(logits, self.plan.shard(real), options["top_k"], self.plan.config.all_reduce)

        # Any other loss is taken on every rank, from all tokens' logits.
        rows = len(real), self.plan.local_len
        if any(layer.ndim != 2 or len(layer) != rows[0] * rows[1] for layer in logits):
            raise ValueError("the router loss (output_router_logits) cannot be sharded: its logits are not per token")
        whole = tuple(self.plan.gather(layer.unflatten(0, rows), grad="sum").flatten(0, 1) for layer in logits)
        return stock(whole, **options) / self.plan.config.size


def switch_loss(logits: Sequence[Tensor], real: Tensor, top_k: int, over_ranks: Callable[[Tensor], Tensor]) -> Tensor:
    """Equation 4 of Fedus et al., "Switch Transformers". Given all ranks' counts, it is a sum over tokens."""
    experts = logits[0].shape[-1]
    weights = real.flatten().to(logits[0].device, torch.float32)[:, None]
    counts, mass = weights.new_zeros(experts), weights.new_zeros(experts)
    for layer in logits:
        probabilities = layer.reshape(-1, experts).to(weights.device).softmax(-1)
        chosen = probabilities.topk(top_k).indices
        counts += torch.zeros_like(probabilities, dtype=counts.dtype).scatter_(1, chosen, 1.0).mul_(weights).sum(0)
        mass = mass + (probabilities * weights).sum(0)
    counts = over_ranks(counts)
    tokens = counts.sum() / top_k
    return experts * (counts / tokens * mass / tokens).sum()


def is_switch_loss(stock: Callable[..., Any], logits: Sequence[Any], options: Mapping[str, Any]) -> bool:
    """Whether the model's function gives `switch_loss` on random logits."""
    if options.keys() != {"num_experts", "top_k", "attention_mask"}:
        return False
    generator = torch.Generator("cpu").manual_seed(0)
    trial = torch.randn(2, TRIAL_TOKENS, logits[0].shape[-1], generator=generator, device="cpu").unbind()
    real = torch.arange(TRIAL_TOKENS, device="cpu")[None] > 2
    expected = stock(trial, **{**options, "attention_mask": real.long()})
    return torch.allclose(switch_loss(trial, real, options["top_k"], lambda counts: counts), expected.float())
