"""Moving tensors between a batch's rows and their tree, each of which is sharded by a plan of its own."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import embedding

from ringattn_nn.hf.prefixes.tree import Tree
from ringattn_nn.sequence_plan import SequencePlan


class Folding:
    """Shards change places by way of whole sequences of a few heads or features, so no rank holds a whole tensor."""

    def __init__(self, tree: Tree, plan: SequencePlan, rows_plan: SequencePlan, device: torch.device) -> None:
        self.plan, self.rows_plan = plan, rows_plan
        self.token_of_node = torch.from_numpy(tree.token_of_node).to(device)
        self.node_of_token = torch.from_numpy(tree.node_of_token).to(device)

    def nodes_of(self, whole: Tensor) -> Tensor:
        """From `[batch, tokens, ...]` to `[1, nodes, ...]`."""
        return whole.flatten(0, 1).index_select(0, self.token_of_node.to(whole.device))[None]

    def shard(self, whole: Tensor) -> Tensor:
        """From `[batch, tokens, ...]` to this rank's nodes."""
        return self.plan.shard(self.nodes_of(whole))

    def to_heads(self, x: Tensor) -> Tensor:
        """From this rank's nodes to `[batch, tokens, own heads, ...]`, with 0 at tokens that were left out."""
        nodes = self.plan.to_heads(x)[0]
        table = torch.cat([nodes, nodes.new_zeros(1, *nodes.shape[1:])]).flatten(1)
        # Unlike indexing, it adds up the gradients of a node's tokens in fp32.
        rows = embedding(self.node_of_token.to(x.device), table, padding_idx=len(nodes))
        return rows.view(*rows.shape[:2], *nodes.shape[1:])

    def to_tokens(self, x: Tensor, heads: int) -> Tensor:
        """The inverse of `to_heads`."""
        return self.plan.to_tokens(self.nodes_of(x), heads)

    def fold(self, x: Tensor) -> Tensor:
        """From a shard of the rows, `[batch, slots, features, ...]`, to one of the tree."""
        return self.to_tokens(self.rows_plan.to_heads(x), x.shape[2])

    def unfold(self, x: Tensor) -> Tensor:
        """The inverse of `fold`. It also takes a router's logits, whose rows and tokens are one dimension."""
        if x.ndim == 2:
            return self.unfold(x.unflatten(0, (1, self.plan.local_len))).flatten(0, 1)
        if x.shape[:2] != (1, self.plan.local_len):  # several streams of hidden states
            return self.unfold(x.movedim(0, -1)).movedim(-1, 0)
        return self.rows_plan.to_tokens(self.to_heads(x), x.shape[2])
