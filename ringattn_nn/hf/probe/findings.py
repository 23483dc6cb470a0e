"""The probe: first whether a model can be sharded at all, and then its traits. And when to look again."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ringattn_nn.exactness import evaluating
from ringattn_nn.hf import upstream
from ringattn_nn.hf.enable.foreign import foreign_code
from ringattn_nn.hf.enable.support import parameter_names
from ringattn_nn.hf.probe import faults, side_effects
from ringattn_nn.hf.probe.shards import most_among_shards
from ringattn_nn.hf.probe.traits import Traits, traits_of
from ringattn_nn.hf.probe.trials import Result, Trials
from ringattn_nn.trial_runs import noise_off


@dataclass
class Findings:
    """About one entry of a model, in one mode."""

    code: Any = None  # what they are about
    fault: str | None = None
    traits: Traits = Traits()  # noqa: RUF009
    calls: int = 0
    longest: int = 0  # the most tokens on which the user's own code has been tried

    @torch.compiler.disable
    def update(
        self,
        module: nn.Module,
        make_trials: Callable[[bool], Trials],
        repair: Callable[[nn.Module], None],
        shape: tuple[int, int] | None,
    ) -> None:
        """Before a call of `module` on a whole batch of this shape, which is None while torch.compile traces.

        The user's own code may change its ways unseen, so it is tried again at calls 2, 4, 8 and so on, and on longer
        sequences. `make_trials(True)` may leave out the head. `repair` mends an attention layer that counts its tokens.
        """
        foreign, self.calls = foreign_code(module), self.calls + 1
        forwards = hash(tuple(type(part).forward for part in module.modules()))
        code = forwards, upstream.own_loss_function(module), foreign
        is_due = code != self.code or (bool(foreign) and self.calls.bit_count() == 1)
        wishes = [is_due, bool(foreign), shape is not None and shape[1] > self.longest]
        is_due, is_foreign, is_longer = wishes if shape is None else map(bool, most_among_shards(module, *wishes))
        if is_due:
            self.fault, self.traits = probe(make_trials(False), repair, is_foreign, shape)
            self.code, self.longest = code, 0
        if is_foreign and (is_due or is_longer) and self.fault is None and shape is not None:
            with (trials := make_trials(True)).session(), quiet(trials, self.traits.draws_noise):
                self.fault = faults.why_different_when_long(trials, shape)
            self.longest = max(self.longest, shape[1])


def probe(
    trials: Trials, repair: Callable[[nn.Module], None], is_foreign: bool, shape: tuple[int, int] | None
) -> tuple[str | None, Traits]:
    """Why it cannot be sharded, or its traits."""
    with trials.session():
        ids, real = trials.varied_batch()
        first = trials.run(ids, real, checks_eager=True)
        if any(tensor[(ids != trials.pad_id) & real].isnan().any() for tensor in first.per_token[:1]):
            raise ValueError("it gives NaN on ordinary tokens, and so cannot be checked; are its weights finite?")
        with quiet(trials, first.drew_noise):
            fault = faults.why_not_token_by_token(trials, repair) or faults.why_ranks_mix(trials)
        # With noise too, as dropout does not stop a NaN.
        if (fault := fault or faults.why_mixed_from_afar(trials, shape)) is not None:
            return fault, Traits()
        with quiet(trials, first.drew_noise):
            fault, counts_in = side_effects_of(trials, first, is_foreign)
            traits = traits_of(trials)
    return fault, traits._replace(draws_noise=first.drew_noise, has_foreign_code=is_foreign, counts_in=counts_in)


def side_effects_of(trials: Trials, first: Result, is_foreign: bool) -> tuple[str | None, str | None]:
    """The fault, and a buffer that counts tokens. A forward that names `sp_plan` takes care of its own."""
    if "sp_plan" in parameter_names(trials.model) or not (is_foreign or side_effects.buffers_among(first.changes)):
        return None, None
    fault, counts_in = side_effects.statistics_of(trials)
    fault = side_effects.why_calls_mix(trials) or fault
    if is_foreign and trials.with_head and not torch.is_inference_mode_enabled():
        fault = fault or side_effects.why_gradients_mix(trials)
    return fault, counts_in


@contextmanager
def quiet(trials: Trials, draws_noise: bool) -> Iterator[None]:
    """The model stays in its mode, unless its noise is of a kind that only evaluation mode stops."""
    with ExitStack() as stack:
        if draws_noise:
            stack.enter_context(noise_off(trials.model))
            first, second = (trials.run(*trials.varied_batch(), seed=seed).call.hidden for seed in (0, 1))
            if not torch.allclose(first, second, trials.tolerance, trials.tolerance, equal_nan=True):
                stack.enter_context(evaluating(trials.model))
        yield
