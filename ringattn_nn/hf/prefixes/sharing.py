"""`PrefixSharing`: deciding whether a batch is folded, and which of its tokens are alike."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ringattn_nn.hf.enable.adapter import Adapter
from ringattn_nn.hf.enable.boundary import cut_positions
from ringattn_nn.hf.enable.mask import ShardedMask
from ringattn_nn.hf.enable.sharded_call import ShardedCall
from ringattn_nn.hf.enable.support import mask_hints
from ringattn_nn.hf.enable.whole_batch import LABEL_KEYS
from ringattn_nn.hf.prefixes.obstacles import why_inexact
from ringattn_nn.hf.prefixes.tree import Integers, Paths, Tree
from ringattn_nn.hf.prefixes.tree_call import TreeCall
from ringattn_nn.hf.probe.traits import Traits

logger = logging.getLogger(__name__)
# Below this share of the tokens, as for a chat template's header, planning and moving them costs what it saves.
LEAST_SAVED = 1 / 16
METRIC = "shared_prefixes/saved"


class PrefixSharing:
    """The option `share_prefixes`, and a count of what it has saved.

    None shares wherever that is exact and saves work. True raises where it is not exact. False never shares.
    """

    def __init__(self, share_prefixes: bool | None) -> None:
        if share_prefixes is not None and not isinstance(share_prefixes, bool):
            raise TypeError(f"share_prefixes must be None, True or False, got {share_prefixes!r}")
        self.mode = share_prefixes
        self.tokens = self.saved = 0  # since the last report, padding aside
        self.has_saved = False

    @torch.compiler.disable
    def offer(self, mask: ShardedMask) -> None:
        """Have the model fold this batch, unless its token ids show that there is little to gain."""
        if self.mode is False:
            return
        ids = mask.whole.items.get("input_ids")
        self.tokens += (tokens := int(mask.real.sum()) if mask.is_padded else mask.real.numel())
        if tokens and self.mode:
            mask.sharing = self
        elif tokens and ids is not None and (len(ids) > 1 or mask.documents is not None):
            real = mask.real.cpu().numpy()
            if Paths(real, documents_of(mask)).count_common(on_host(ids)[real][:, None]) >= LEAST_SAVED * tokens:
                mask.sharing = self

    def report(self) -> dict[str, float]:
        """The share of the tokens since the last report that the layers were spared. Nothing until some have been."""
        self.has_saved |= self.saved > 0
        share, self.tokens, self.saved = self.saved / max(self.tokens, 1), 0, 0
        return {METRIC: share} if self.has_saved else {}

    @torch.compiler.disable(recursive=False)
    def run_decoder(
        self,
        adapter: Adapter,
        traits: Traits,
        call: ShardedCall,
        forward: Callable[..., Any],
        arguments: dict[str, Any],
    ) -> Any:
        """The decoder's output for this rank's share of the rows, from a pass over their tree if that is exact."""
        folded = self.folded(adapter, traits, call, arguments)
        return forward(**arguments) if folded is None else folded[0].run_decoder(forward, folded[1])

    @torch.compiler.disable
    def folded(
        self, adapter: Adapter, traits: Traits, call: ShardedCall, arguments: Mapping[str, Any]
    ) -> tuple[TreeCall, dict[str, Any]] | None:
        """The call for the tree, and the decoder's arguments for it. None if it is not exact, or saves too little."""
        if (reason := why_inexact(adapter, traits, call)) is not None:
            if self.mode:
                raise ValueError(f"share_prefixes=True would not be exact: {reason}")
            if call.config.rank == 0:
                say_once(reason)
            return None
        mask = call.batch("sharing prefixes")
        arguments = {name: value for name, value in arguments.items() if name not in LABEL_KEYS}
        shards = {name: value for name, value in arguments.items() if isinstance(value, Tensor) and value.ndim > 1}
        positions = cut_positions(shards.pop("position_ids"), len(mask.real), call.plan.gather)
        integers = {name: call.plan.gather(x.long()) for name, x in shards.items() if not x.is_floating_point()}
        tree, positions = tree_of(adapter, traits, call, positions, list(integers.values()))
        saved = (tokens := int(mask.real.sum())) - int(tree.is_key.sum())
        if saved < max(1, 0 if self.mode else LEAST_SAVED * tokens):
            return None
        self.saved += saved
        tree_call = TreeCall(call, tree, mask_hints(adapter.model).get("window", (None,))[0])
        folding = tree_call.folding
        arguments["position_ids"] = tree_call.plan.shard(positions, -1)
        for name, shard in shards.items():
            arguments[name] = folding.shard(integers[name]).to(shard.dtype) if name in integers else folding.fold(shard)
        return tree_call, arguments


@functools.cache
def say_once(reason: str) -> None:
    """Log why the work is not saved."""
    logger.warning("rows start alike, but each is computed whole: %s. share_prefixes=False silences this", reason)


def tree_of(
    adapter: Adapter, traits: Traits, call: ShardedCall, positions: Tensor, inputs: list[Tensor]
) -> tuple[Tree, Tensor]:
    """The tree, and its `[..., 1, nodes]` positions. `inputs` are the decoder's other integers, for the whole batch."""
    mask = call.batch("sharing prefixes")
    real, has_varying_rope = mask.real.cpu().numpy(), bool(adapter.rope.modules)  # that goes by the padding's too
    kept = np.ones_like(real) if call.padding_is_read or has_varying_rope else real
    real_so_far = np.maximum.accumulate(real, 1)
    # To attention, the padding before a row is a sequence of its own. A scan goes through it.
    paths = Paths(kept, documents_of(mask) + (0 if traits.scans else real_so_far))
    depths = (np.arange(real.shape[1]) - (~real_so_far).sum(1, keepdims=True))[kept]
    depths -= paths.at_first(depths) if mask.documents is not None else 0

    by_axis = on_host(positions).reshape(-1, *real.shape)[:, kept].T
    # RoPE sees only distances, so rows may share whatever their padding adds to their positions.
    offsets = paths.at_first(by_axis) if traits.only_rotates and not has_varying_rope else np.zeros_like(by_axis)
    inputs = [mask.whole.items["input_ids"], *inputs, *([call.whole_counts()] if adapter.counting_layers() else [])]
    features = [on_host(tensor.expand(len(real), *tensor.shape[1:]))[kept] for tensor in inputs]
    features = [feature.reshape(len(depths), -1) for feature in features]
    tree = Tree(paths, np.column_stack([by_axis - offsets, *features]), depths, real[kept])
    of_nodes = torch.from_numpy(((by_axis - offsets)[tree.sources] + offsets[tree.roots]).T.copy())
    return tree, of_nodes.view(*positions.shape[:-2], 1, -1).to(positions)


def documents_of(mask: ShardedMask) -> Integers:
    """`[batch, tokens]`: a number that changes where a document starts."""
    return np.zeros(mask.real.shape, np.int64) if mask.documents is None else on_host(mask.documents)


def on_host(tensor: Tensor) -> Integers:
    return tensor.long().cpu().numpy()
