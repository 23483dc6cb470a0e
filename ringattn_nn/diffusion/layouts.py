"""What is particular to a class of blocks. The probe finds the rest, and checks this too."""

from __future__ import annotations

from typing import NamedTuple

from torch import nn

from ringattn_nn.diffusion.upstream import context_parallel_inputs


class Layout(NamedTuple):
    stream: str = "hidden_states"  # the argument whose tokens are sharded; if there is none, the first tensor
    token_dim: int = -2
    leading_count: str | None = None  # an argument that counts the first tokens, of which a shard has fewer
    trailing_count: str | None = None


LAYOUTS = {
    "Cosmos3VLTextMoTDecoderLayer": Layout("gen_seq"),
    "ErnieImageSharedAdaLNBlock": Layout(token_dim=-3),
    "HeliosTransformerBlock": Layout(trailing_count="original_context_length"),
    "HunyuanVideoTokenReplaceSingleTransformerBlock": Layout(leading_count="num_tokens"),
    "HunyuanVideoTokenReplaceTransformerBlock": Layout(leading_count="num_tokens"),
}


def layout_of(transformer: nn.Module, path: str, block: nn.Module) -> Layout:
    """From the table, or else from what the transformer's `_cp_plan` says of the first block of that list."""
    for kind in type(block).__mro__:
        if kind.__name__ in LAYOUTS:
            return LAYOUTS[kind.__name__]
    splits = context_parallel_inputs(transformer, path.rpartition(".")[0])
    stream = "hidden_states" if "hidden_states" in splits else next(iter(splits), None)
    return Layout() if stream is None else Layout(stream, splits[stream])
