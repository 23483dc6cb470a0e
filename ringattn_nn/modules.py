"""The three attention modules. They differ only in which configs they accept."""

from __future__ import annotations

from torch import Tensor, nn

from ringattn_nn.attention import entry
from ringattn_nn.attention.arguments import Options, check_flag, read_options
from ringattn_nn.config import SPConfig
from ringattn_nn.plan.masks import MaskArguments, Window
from ringattn_nn.sequence_plan import SequencePlan

_NO_MASKS = MaskArguments()  # but those of the plans


class HybridSPAttention(nn.Module):
    """Exact attention over a sequence that a group shares: heads split over Ulysses ranks, tokens over a ring.

    `score = softcap * tanh(scale * q.k / softcap) - slope * |i - j|`

    Args:
        config: the group.
        causal: a query sees no later key.
        window: `(left, right)`, how many keys a query sees on each side of its own position. None is no limit.
        scale: by default `head_dim ** -0.5`.
        softcap: the bound on the scores.
        dropout: the share of weights that is dropped in training mode.
        heads_first: take and return `[batch, heads, tokens, head_dim]`, as SDPA does.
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
        heads_first: bool = False,
    ) -> None:
        super().__init__()
        if not isinstance(config, SPConfig):
            raise TypeError(f"config is a {type(config).__name__}; it must be an SPConfig")
        self._check_degrees(config)
        check_flag("heads_first", heads_first)
        self.config, self.causal, self.heads_first = config, causal, heads_first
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
        indices: Tensor | None = None,
        alibi_slopes: Tensor | None = None,
        sinks: Tensor | None = None,
        return_lse: bool = False,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Attend with this rank's shards. Every rank of the group must call it.

        Args:
            q: `[batch, tokens, heads, head_dim]`.
            k, v: `[batch, tokens, kv_heads, head_dim]`; v may have a head size of its own.
            plan: the plan that made the shards. Without one, rank r holds the r-th contiguous chunk.
            kv_plan: the plan that sharded k and v, if they are another sequence. The two align at their last tokens.
            indices: integers `[batch, tokens, k]`, the positions in the whole sequence that each of this rank's queries
                sees, as far as the masks allow. -1 is none, and a position that repeats counts once.
            alibi_slopes: `[heads]` or `[batch, heads]`, the same on all ranks.
            sinks: `[heads]`, the same on all ranks. Their gradient is this rank's share.
            return_lse: also return the natural log of the softmax's denominator, fp32 `[batch, heads, tokens]`.

        Returns:
            This rank's output, with the shape of q and the head size of v; or `(output, lse)`.
        """
        options = self.causal, self.window, self.scale, self.softcap, self.dropout if self.training else 0.0
        masks = plan, None if kv_plan is plan else kv_plan, _NO_MASKS
        given = entry.Arguments(q, k, v, alibi_slopes, sinks, indices, *options, self.heads_first, return_lse, *masks)
        if entry.is_traced(q):
            return entry.attend_as_operator(self.config, given)
        return entry.attend(self.config.group, given)

    def options(self) -> Options:
        """The attributes as they are now, checked."""
        return read_options(self.causal, self.window, self.scale, self.softcap, self.dropout if self.training else 0.0)

    def extra_repr(self) -> str:
        defaults = {"window": None, "scale": None, "softcap": None, "dropout": 0.0, "heads_first": False}
        chosen = (f", {name}={getattr(self, name)}" for name in defaults if getattr(self, name) != defaults[name])
        return f"{self.config!r}, causal={self.causal}{''.join(chosen)}"


class RingAttention(HybridSPAttention):
    """Every rank keeps all heads of its tokens, and gets the keys and values that they see. See `HybridSPAttention`."""

    def _check_degrees(self, config: SPConfig) -> None:
        if config.ulysses_size > 1:
            raise ValueError(f"config has ulysses={config.ulysses_size}; RingAttention needs 1. Use HybridSPAttention")


class UlyssesAttention(HybridSPAttention):
    """An all-to-all gives every rank all tokens of some heads. See `HybridSPAttention`."""

    def _check_degrees(self, config: SPConfig) -> None:
        if config.ring_size > 1:
            raise ValueError(f"config has ring={config.ring_size}; UlyssesAttention needs 1. Use HybridSPAttention")
