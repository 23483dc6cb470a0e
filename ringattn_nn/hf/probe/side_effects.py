"""Ways in which tokens meet that no one forward pass shows: in what a module keeps, and in its backward pass."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import Tensor, nn

from ringattn_nn.exactness import tensors_in
from ringattn_nn.hf import upstream
from ringattn_nn.hf.enable.foreign import foreign_code_of
from ringattn_nn.hf.probe.faults import SHAPES, run_alike
from ringattn_nn.hf.probe.trials import Trials
from ringattn_nn.probing import fault_of_gradients
from ringattn_nn.trial_runs import Place, without_checkpointing


def buffers_among(changes: Mapping[Place, Any]) -> list[Place]:
    """The places that are buffers, and no plain attributes."""
    return [(module, name) for module, name in changes if name in dict(module.named_buffers(recurse=False))]


def statistics_of(trials: Trials) -> tuple[str | None, str | None]:
    """Why a buffer would be wrong; and the name of one that sums over tokens, and so holds this rank's share."""
    ids, real = trials.varied_batch()
    batches = [(ids.repeat(copies, 1), real.repeat(copies, 1)) for copies in (1, 2, 3)]
    runs = [trials.run(*batch).changes for batch in (*batches, (ids.flip(1) // 2, real))]
    counts_in = None
    for module, name in dict.fromkeys(place for changes in runs for place in buffers_among(changes)):
        values: list[Any] = [changes.get((module, name), getattr(module, name, None)) for changes in runs]
        if any(value is None or value.shape != values[0].shape for value in values):  # an entry for each row or token
            continue
        once, twice, thrice, other = (value.double().nan_to_num() for value in values)
        rounding = 4 * torch.finfo(values[0].dtype).eps * thrice.abs() if values[0].is_floating_point() else 0
        step, buffer = twice - once, f"the buffer {name} of {trials.name_of(module)}"
        if (step.abs() > rounding).any() and (thrice - twice - step).norm() <= step.norm() / 10:
            counts_in = buffer
        elif ((other - once).abs() > rounding).any() and not is_saturated(values[0]):
            return f"{buffer} keeps a statistic of the tokens, which each rank would take from its own alone", None
    return None, counts_in


def is_saturated(counts: Tensor) -> bool:
    """Whether a long run has made it too large to tell a few tokens more."""
    return counts.is_floating_point() and bool(counts.abs().max() * torch.finfo(counts.dtype).eps > 0.1)


def why_calls_mix(trials: Trials) -> str | None:
    """A batch must give the same result, whichever came before it."""
    batch = trials.varied_batch()
    changes = trials.run(*batch, keeps_changes=True).changes
    expected = trials.run(*batch).call.hidden.float().nan_to_num()
    run_alike(trials, SHAPES[0], keeps_changes=True)
    found = trials.run(*batch).call.hidden.float().nan_to_num()
    if (found - expected).norm() <= trials.tolerance * expected.norm():
        return None
    kept = next((f"{name} of {trials.name_of(module)}" for module, name in changes), "something")
    return f"it keeps {kept} from the call before, which each rank would take from its own tokens alone"


def why_gradients_mix(trials: Trials) -> str | None:
    """Runs the backward pass of each module that has code of the user's, alone, and so past DDP and FSDP."""
    ids = trials.varied_batch()[0].fill_(trials.ids[0])
    ids[:, ::2] = trials.ids[-1]
    faults: list[str | None] = []

    def check(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not torch.is_grad_enabled():  # or else this is within another module's check
            depth = len(trials.stack)
            with torch.enable_grad(), suppress(RuntimeError):  # then it has no backward pass at all
                faults.append(fault_of_backward_pass(trials, module, args, kwargs, ids.numel()))
            del trials.stack[depth:]

    with ExitStack() as hooks, without_checkpointing(trials.model):
        for module in trials.model.modules():
            if any(foreign_code_of(module)) and not upstream.gathers_weights_inside(module):
                hooks.enter_context(module.register_forward_pre_hook(check, with_kwargs=True))
        trials.run(ids, torch.ones_like(ids, dtype=torch.bool))
    return next(filter(None, reversed(faults)), None)  # the innermost


def fault_of_backward_pass(
    trials: Trials, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], tokens: int
) -> str | None:
    """Why the gradients of this call of a module would be wrong on a shard, or None."""

    def first_per_token(values: Any) -> Tensor | None:
        floats = (tensor for tensor in tensors_in(values) if tensor.is_floating_point() and tensor.ndim > 1)
        return next((tensor for tensor in floats if tokens in (len(tensor), tensor.shape[:2].numel())), None)

    if module is trials.model or module is trials.decoder or (given := first_per_token([args, kwargs])) is None:
        return None
    hidden = given.detach().requires_grad_()
    forward = module.forward if upstream.is_fsdp_module(module) else module
    output = first_per_token(
        forward(
            *(hidden.clone() if value is given else value for value in args),
            **{name: hidden.clone() if value is given else value for name, value in kwargs.items()},
        )
    )
    for (owner, name), value in trials.state.changes().items():
        if isinstance(value, Tensor) and value.requires_grad and value.numel() == 1:
            return f"{trials.name_of(owner)} keeps a term of the loss in {name}, which would be that of one shard"
    if output is None or not output.requires_grad:
        return None
    trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
    fault = fault_of_gradients(output, hidden, trained, tokens, trials.tolerance)
    return fault and f"{trials.name_of(module)} {fault}"
