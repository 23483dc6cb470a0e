"""The probe: first whether a model can be sharded at all, and then its traits."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn

from ringattn_nn.exactness import evaluating
from ringattn_nn.hf.enable.foreign import foreign_code
from ringattn_nn.hf.probe import faults
from ringattn_nn.hf.probe.traits import Traits, traits_of
from ringattn_nn.hf.probe.trials import Trials


class Findings(NamedTuple):
    fault: str | None = None
    traits: Traits = Traits()
    is_conclusive: bool = True


@torch.compiler.disable
def probe(trials: Trials, repair: Callable[[nn.Module], None], tokens: int) -> Findings:
    """For shards of that many tokens. `repair` mends an attention layer that counts its tokens."""
    with trials.session():
        first = trials.run(*trials.varied_batch(), checks_eager=True)
        if any(tensor.isnan().any() for tensor in first.per_token):
            warnings.warn(f"{type(trials.model).__name__} gives NaN, and so could not be checked", stacklevel=1)
            return Findings(is_conclusive=False)
        with evaluating(trials.model):
            fault = faults.why_not_token_by_token(trials, repair)
        # In the model's own mode, as dropout does not stop a NaN.
        if (fault := fault or faults.why_mixed_from_afar(trials, tokens)) is not None:
            return Findings(fault)
        with evaluating(trials.model):
            traits = traits_of(trials)
    has_foreign_code = bool(foreign_code(trials.model))
    return Findings(None, traits._replace(draws_noise=first.drew_noise, has_foreign_code=has_foreign_code))
