"""The three attention modules. They differ only in which configs they accept."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from ringattn_nn.agreement import wants_gradient
from ringattn_nn.arguments import Options, read_inputs, read_options
from ringattn_nn.config import SPConfig
from ringattn_nn.engine import jobs, operators
from ringattn_nn.engine.autograd import Attention
from ringattn_nn.plan.masks import Window
from ringattn_nn.sequence_plan import SequencePlan


class HybridSPAttention(nn.Module):
    """Exact attention over a sequence that a group shares: heads split over Ulysses ranks, keys passed round a ring.

    `score = softcap * tanh(scale * q.k / softcap) - slope * |i - j|`

    Args:
        config: the group.
        causal: a query sees no later key.
        window: `(left, right)`, how many keys a query sees on each side of its own position. None is no limit.
        scale: by default `head_dim ** -0.5`.
        softcap: the bound on the scores.
        dropout: the share of weights that is dropped in training mode.
    """

    def __init__(
        self,
        config: SPConfig,
        *,
        causal: bool = False,
        window: Window | None = None,
        scale: float | None = None,
        softcap: float | None = None,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        if not isinstance(config, SPConfig):
            raise TypeError(f"config is a {type(config).__name__}; it must be an SPConfig")
        self._check_degrees(config)
        self.config, self.causal = config, causal
        # As Python numbers, since torch.compile takes NumPy's for tensors.
        _, self.scale, self.softcap, self.dropout = read_options(causal, window, scale, softcap, dropout)
        self.window = window and (window[0] and int(window[0]), window[1] and int(window[1]))

    def _check_degrees(self, config: SPConfig) -> None:
        pass

    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        plan: SequencePlan | None = None,
        *,
        kv_plan: SequencePlan | None = None,
        alibi_slopes: Tensor | None = None,
        sinks: Tensor | None = None,
        return_lse: bool = False,
    ) -> Any:
        """Takes this rank's `[batch, tokens, heads, head_dim]` shards. Returns its output, or `(output, lse)`.

        Args:
            plan: the plan that made the shards. Without one, they are equal consecutive pieces in rank order.
            kv_plan: the plan that sharded k and v, if they are another sequence. The two align at their last tokens.
            alibi_slopes, sinks: `[heads]`, the same on all ranks. The sinks' gradient is this rank's share.
            return_lse: also return the natural log of the softmax's denominator, fp32 `[batch, heads, tokens]`.
        """
        config, plans = self.config, jobs.Plans(plan, None if kv_plan is plan else kv_plan)
        options = self.options()

        def read() -> jobs.Call:
            inputs = read_inputs(q, k, v, alibi_slopes, sinks)
            jobs.check_shards(inputs, config, plans)
            return jobs.Call(inputs, wants_gradient(*inputs), bool(return_lse))

        if torch.compiler.is_compiling() or (isinstance(q, Tensor) and q.is_meta):
            out, lse = operators.sharded_attention(read().inputs, options, config, plans)
        else:
            inputs = jobs.compare_ranks(config, plans, options, read)
            seed = jobs.draw_seed(q.device) if options.dropout else None
            job = jobs.sharded_job(inputs, options, config, plans, seed, jobs.most_stages(config, q))
            out, lse = Attention.apply(job, inputs.q, inputs.k, inputs.v, inputs.sinks, return_lse)
        return (out, lse.float()) if return_lse else out

    def options(self) -> Options:
        """The attributes as they are now, checked."""
        return read_options(self.causal, self.window, self.scale, self.softcap, self.dropout if self.training else 0.0)

    def extra_repr(self) -> str:
        defaults = {"window": None, "scale": None, "softcap": None, "dropout": 0.0}
        chosen = (f", {name}={getattr(self, name)}" for name in defaults if getattr(self, name) != defaults[name])
        return f"{self.config!r}, causal={self.causal}{''.join(chosen)}"


class RingAttention(HybridSPAttention):
    """Every rank keeps all heads of its tokens, and keys and values go round the ring. See `HybridSPAttention`."""

    def _check_degrees(self, config: SPConfig) -> None:
        if config.ulysses_size > 1:
            raise ValueError(f"config has ulysses={config.ulysses_size}; RingAttention needs 1. Use HybridSPAttention")


class UlyssesAttention(HybridSPAttention):
    """An all-to-all gives every rank all tokens of some heads. See `HybridSPAttention`."""

    def _check_degrees(self, config: SPConfig) -> None:
        if config.ring_size > 1:
            raise ValueError(f"config has ring={config.ring_size}; UlyssesAttention needs 1. Use HybridSPAttention")
