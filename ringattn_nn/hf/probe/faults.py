"""Finding out by experiment why a model cannot be sharded.

`probing` has the test; here its input is one token, over and over. Short passes have equally many tokens, so that
they round alike.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ringattn_nn.hf.probe.shards import most_among_shards
from ringattn_nn.hf.probe.trials import POSITION, Trials
from ringattn_nn.probing import CountTracker, Trace, first_to_differ, first_to_mix, tracing

SHAPES = ((5, 7), (7, 5))
OTHER_COLUMN = 4
LONGEST = 256  # for a layer that reaches back further than the short passes are long
# A pass at the whole length holds one layer's activations for all tokens, and must fit where a shard's step does.
MOST_SHARDS_AT_ONCE, ALWAYS_FITS = 4, 2**15
ACROSS_RANKS = (16, 7)


def run_alike(
    trials: Trials, shape: tuple[int, int], nan_at: tuple[Any, int] = (0, 2), **options: Any
) -> tuple[CountTracker, Trace]:
    """A shard of one token, over and over, but for two. The mask is that of a longer sequence, with holes."""
    ids = torch.full(shape, trials.ids[0], device=trials.device)
    positions, is_nan = torch.full_like(ids, POSITION), torch.zeros_like(ids, dtype=torch.bool)
    ids[-1, OTHER_COLUMN], positions[-1, OTHER_COLUMN] = trials.ids[-1], trials.far if shape == SHAPES[0] else 0
    is_nan[nan_at] = True
    is_alike = (ids == trials.ids[0]) & ~is_nan
    real = (torch.arange(2 * shape[1] + 2, device=trials.device) % 3 != 1).expand(shape[0], -1)
    width = getattr(trials.decoder.config, "hidden_size", None)

    def spoil(module: nn.Module, args: Any, embeddings: Tensor) -> Tensor:
        return embeddings.masked_fill(is_nan[..., None], torch.nan) if embeddings.shape[:2] == shape else embeddings

    def extremes(tensor: Tensor) -> Tensor:
        tokens = tensor[is_alike.to(tensor.device)]
        return torch.stack([tokens.amin(0), tokens.amax(0)])

    with (
        trials.embeddings.register_forward_hook(spoil),
        tracing(trials.model, (*shape, width), trials.device, extremes) as trace,
    ):
        call, _, results, *_ = trials.run(ids, real, position_ids=positions, **options)
    if any(result.shape[:2] != shape for result in results):
        raise ValueError("its output does not have one row for each token")
    call.counts.elsewhere.update(*map(call.counts.sources, results))
    return call.counts, [*trace, *((trials.model, extremes(result)) for result in results)]


def why_not_token_by_token(trials: Trials, repair: Callable[[nn.Module], None]) -> str | None:
    """`repair` mends an attention layer that counts its tokens."""
    (first, trace), (second, other_trace) = (run_alike(trials, shape, tracks=True) for shape in SHAPES)
    if (reason := why_mixed(trials, trace) or why_mixed(trials, other_trace)) is not None:
        return reason
    for module in first.elsewhere & second.elsewhere:  # in one pass, a size of the model's may be the tokens'
        return f"{trials.name_of(module)} numbers the tokens itself, without position_ids"
    if counting := first.in_own_attention & second.in_own_attention:
        for layer in counting:
            repair(layer)
        trace, other_trace = (run_alike(trials, shape)[1] for shape in SHAPES)
    return why_unequal(trials, trace, other_trace)


def why_ranks_mix(trials: Trials) -> str | None:
    """Each rank has its NaN in another column, in every row, as expert parallelism deals rows out to the ranks."""
    if trials.group.size == 1:
        return None
    trace = run_alike(trials, ACROSS_RANKS, (slice(None), trials.group.rank % ACROSS_RANKS[1]), **trials.no_logits)[1]
    culprit = first_to_mix(trace)
    if not most_among_shards(trials.model, culprit is not None)[0]:  # the NaNs may all go to one rank's experts
        return None
    return (
        f"{trials.name_of(culprit)} mixes the tokens of ranks that hold different shards, as tensor parallelism does, "
        "and expert parallelism by all-reduce; put those on another dimension of the mesh than sp_config's ranks"
    )


def why_mixed_from_afar(trials: Trials, shape: tuple[int, int] | None) -> str | None:
    """For the shards of a whole batch of that shape."""
    tokens = min(max(0 if shape is None else shape[1] // trials.group.size, SHAPES[0][1]), LONGEST)
    return why_mixed(trials, run_alike(trials, (2, tokens), **trials.no_logits)[1])


def why_different_when_long(trials: Trials, shape: tuple[int, int]) -> str | None:
    """Python may take another branch on the whole batch, which has that shape, than on any shard of it."""
    most = max(ALWAYS_FITS, MOST_SHARDS_AT_ONCE * shape[0] * shape[1] // trials.group.size)
    tokens = min(max(shape[1], SHAPES[0][1]), most)
    short, long = (
        run_alike(trials, tried, **trials.no_logits)[1]
        for tried in (SHAPES[1], (min(shape[0], most // tokens), tokens))
    )
    reason = why_mixed(trials, long) or why_unequal(trials, short, long)
    return reason and f"on {tokens} tokens, {reason}"


def why_mixed(trials: Trials, trace: Trace) -> str | None:
    """Names the first module that passed the NaN on to another token."""
    if (culprit := first_to_mix(trace)) is None:
        return None
    if any(isinstance(module, nn.Conv1d) for module in (culprit, *culprit.children())):
        return f"{trials.name_of(culprit)} mixes tokens in a convolution or recurrent layer of an unknown kind"
    return f"{trials.name_of(culprit)} mixes tokens outside AttentionInterface, or in an unknown recurrent layer"


def why_unequal(trials: Trials, trace: Trace, other_trace: Trace) -> str | None:
    """Names the first module that treats equal tokens unequally."""
    if (culprit := first_to_differ(trace, other_trace, trials.tolerance)) is None:
        return None
    return (
        f"{trials.name_of(culprit)} depends on a token's place, or on the length or the attention_mask of the "
        "sequence, other than through position_ids and AttentionInterface"
    )
