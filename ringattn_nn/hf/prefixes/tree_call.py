"""The `Call` of a decoder that runs on a tree."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from ringattn_nn.hf.enable.call import Call, CallMask, LayerMask
from ringattn_nn.hf.enable.patterns import Pattern
from ringattn_nn.hf.enable.sharded_call import ShardedCall
from ringattn_nn.hf.layers.scans import Scan
from ringattn_nn.hf.prefixes.folding import Folding
from ringattn_nn.hf.prefixes.tree import Tree
from ringattn_nn.modes import unobserved
from ringattn_nn.modules import HybridSPAttention
from ringattn_nn.plan.key_ranges import KeyRanges
from ringattn_nn.plan.layouts import LAYOUTS
from ringattn_nn.sequence_plan import SequencePlan


class TreeCall(Call):
    """Takes the place of `rows` in the decoder. Tokens are placed to suit layers that look `reach` back."""

    def __init__(self, rows: ShardedCall, tree: Tree, reach: int | None) -> None:
        self.rows, self.tree, self.config, self.keywords = rows, tree, rows.config, rows.keywords
        self.real = rows.real.new_ones(1, tree.size)
        self.batch = rows.batch("sharing prefixes")
        layout = self.batch.layout if self.batch.layout in LAYOUTS else "auto"  # another plan's suits only its length
        self.plan = self.config.plan(tree.size, layout=layout, mask=self.ranges(reach, None))
        self.plan.placed.compare_also(rows.plan.placed.also_compared)
        self.plans: dict[tuple[int | None, int | None], SequencePlan] = {(reach, None): self.plan}
        self.folding = Folding(tree, self.plan, rows.plan, self.real.device)

    def run_decoder(self, forward: Callable[..., Any], arguments: dict[str, Any]) -> Any:
        """`arguments` are for this rank's nodes, but for the masks. The output is for its share of the rows."""
        masks = {"attention_mask": self.own_mask(arguments.get("attention_mask"))}
        output = forward(**arguments | masks | ({"sp_plan": self.plan} if "sp_plan" in arguments else {}))
        return self.unfolded(output)

    def own_mask(self, mask: Any) -> Any:
        """A model may have made its layers' masks before it calls its decoder."""
        if isinstance(mask, Mapping):
            return {kind: self.own_mask(value) for kind, value in mask.items()}
        return LayerMask(self, mask.pattern) if isinstance(mask, LayerMask) else CallMask(self)

    def unfolded(self, value: Any) -> Any:
        """An output, or a part of one, for the rows."""
        if isinstance(value, Mapping):
            return type(value)(**{name: self.unfolded(field) for name, field in value.items()})
        if isinstance(value, (tuple, list)):
            return type(value)(map(self.unfolded, value))
        return self.folding.unfold(value) if isinstance(value, Tensor) and value.ndim > 1 else value

    def attend(
        self, attention: HybridSPAttention, pattern: Pattern, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None
    ) -> Tensor:
        if not pattern.causal or pattern.blocks is not None or pattern.function is not None or attention.dropout:
            raise ValueError(
                "a layer's mask or dropout has changed since the model was tried; set share_prefixes=False"
            )
        attention.causal, attention.window = False, None  # the ranges count in depth, and these in the tree's order
        return attention(q, k, v, self.plan_for(pattern.window and pattern.window[0], pattern.chunk), sinks=sinks)

    @torch.compiler.disable
    @unobserved
    def plan_for(self, reach: int | None, chunk: int | None) -> SequencePlan:
        """That of one kind of layer."""
        if (reach, chunk) not in self.plans:
            self.plans[reach, chunk] = self.plan.with_masks(mask=self.ranges(reach, chunk))
        return self.plans[reach, chunk]

    def ranges(self, reach: int | None, chunk: int | None) -> KeyRanges:
        """What each node sees in such a layer."""
        ranges = self.tree.key_ranges(reach, chunk)
        if not self.rows.attends_at_padding:
            ranges[~self.tree.is_key] = 0
        return KeyRanges(torch.from_numpy(ranges)[None])

    def scan(self, scan: Scan) -> Tensor:
        """On the rows, since a scan cannot branch."""
        return self.rows.scan_through(scan, self.folding.to_heads, self.folding.to_tokens)

    def local_mask(self) -> Tensor | None:
        return self.folding.shard(self.rows.real) if self.batch.is_padded else None

    def token_counts(self) -> Tensor:
        return self.folding.shard(self.rows.whole_counts().expand_as(self.rows.real))
