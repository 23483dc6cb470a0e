"""One call, sharded and stock, to see whether a transformer can be trusted."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ringattn_nn.diffusion.adapter import ATTRIBUTE, diffusers_model
from ringattn_nn.diffusion.upstream import tree_map_only
from ringattn_nn.exactness import (
    TOLERANCES,
    Outcome,
    Verification,
    compared,
    gradients_of,
    replaced,
    tensors_in,
    tolerance_for,
)
from ringattn_nn.trial_runs import noise_off, state_kept, without_checkpointing


@dataclass(frozen=True)
class OutputVerification(Verification):
    """Also holds the output's relative error. The loss is its mean squared distance from fixed noise."""

    output_error: float

    @property
    def ok(self) -> bool:
        return super().ok and self.output_error <= self.tolerance

    def __str__(self) -> str:
        return f"{super().__str__()}; relative error of the output {self.output_error:.1e}"


def verify(
    transformer: nn.Module, inputs: Mapping[str, Any] | None = None, /, *, tolerance: float | None = None, **more: Any
) -> OutputVerification:
    """Compare an enabled transformer with its stock self, in output and gradient.

    Every rank of the group calls this with the same arguments. Dropout is off meanwhile, and `.grad` is left alone.
    Under `torch.no_grad()`, or if nothing requires a gradient, only the outputs are compared.

    Args:
        transformer: an enabled one, before FSDP shards it and before `enable_cache`.
        inputs, more: the keyword arguments of one call, small enough for one rank to run whole.
        tolerance: the largest relative error. By default it goes by the dtype.

    Returns:
        The report, which is true for a match.
    """
    model = diffusers_model(transformer)
    if (adapter := vars(model).get(ATTRIBUTE)) is None:
        raise ValueError(
            "verify needs a transformer that was enabled; call diffusion.enable(transformer, config) first"
        )
    if getattr(model, "is_cache_enabled", False):
        raise ValueError("verify calls the transformer twice, which a cache would notice; call it before enable_cache")
    trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    trained = trained if torch.is_grad_enabled() else {}
    if any(hasattr(weight, "device_mesh") for weight in trained.values()):
        raise ValueError("verify needs whole parameters; call it before FSDP shards the transformer")
    arguments = {**(inputs or {}), **more}

    def run() -> tuple[Tensor, Outcome]:
        # Some forwards empty the lists and dictionaries that they are given.
        results = tensors_in(model(**tree_map_only(Tensor, Tensor.detach, arguments)))
        output = torch.cat([result.flatten().float() for result in results])
        generator = torch.Generator(output.device).manual_seed(0)
        loss = (output - torch.randn(output.shape, generator=generator, device=output.device)).square().mean()
        return output.detach(), Outcome(loss.detach(), gradients_of(loss, trained) if trained else ())

    with noise_off(model), without_checkpointing(model):
        with state_kept(model):
            output, ours = run()
        with state_kept(model), replaced(adapter, is_active=False):
            expected, stock = run()
    config, limit = adapter.config, tolerance_for(model, output.device, TOLERANCES) if tolerance is None else tolerance
    output_error = config.all_gather((output - expected).norm() / expected.norm()).max().item()
    if not trained:
        return OutputVerification(ours.loss.item(), stock.loss.item(), 0.0, "the output", limit, output_error)
    ours = ours._replace(gradients=[config.all_reduce(grad.float() / config.size) for grad in ours.gradients])
    return OutputVerification(**vars(compared(ours, stock, trained, limit)), output_error=output_error)
