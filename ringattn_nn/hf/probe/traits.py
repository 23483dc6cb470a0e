"""Finding out by experiment what a model does round its layers: to its positions, its logits and its loss."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ringattn_nn.exactness import tensors_in
from ringattn_nn.hf import upstream
from ringattn_nn.hf.enable.foreign import foreign_code_of, is_foreign
from ringattn_nn.hf.enable.positions import Numbering, known_numberings
from ringattn_nn.hf.enable.support import head_kind
from ringattn_nn.hf.layers.wrappers import find_scanning_layers
from ringattn_nn.hf.loss.chunked import LogitTransform, token_losses
from ringattn_nn.hf.loss.head import fitted_transform, known_logits
from ringattn_nn.hf.loss.stand_in import LossStandIn
from ringattn_nn.hf.probe.data_flow import only_rotates
from ringattn_nn.hf.probe.trials import Trials, logits_in

LOSS_TOLERANCE = 1e-5


class Traits(NamedTuple):
    """What a sharded call must know of a model."""

    numbering: Numbering | None = Numbering()  # of a batch with no position_ids; None for an unknown one
    shares_positions: bool = False  # it counts 0, 1, 2, ..., and one row of those serves a whole batch
    transform: LogitTransform | None = None  # None if the model does more than that after its head
    loss_is_plain: bool = True  # the cross entropy of its logits, and nothing else
    loss_takes_count: bool = True  # it hands num_items_in_batch on to its loss
    draws_noise: bool = True
    has_foreign_code: bool = True
    scans: bool = True
    counts_in: str | None = None  # a buffer that sums over the tokens
    is_plainly_causal: bool = False  # a query sees all earlier tokens, or those of a window or chunk
    only_rotates: bool = False  # positions serve RoPE alone, so that only their distances matter


def traits_of(trials: Trials) -> Traits:
    """All but those that the caller knows better: `draws_noise`, `has_foreign_code` and `counts_in`."""
    ids, real = trials.varied_batch()
    call = trials.run(ids, real).call
    expected = call.hidden[real].float().nan_to_num()
    traits = Traits(numbering_of(trials, ids, real, expected), scans=bool(find_scanning_layers(trials.decoder)))
    traits = traits._replace(is_plainly_causal=call.is_plainly_causal)
    if traits.numbering == Numbering():
        traits = traits._replace(shares_positions=shares_positions(trials, ids, real, expected))
        traits = traits._replace(only_rotates=only_rotates(trials))
    if not trials.with_head:
        return traits
    head, ids = head_kind(trials.model), ids.masked_fill(ids == (trials.pad_id or 0), trials.ids[0])
    if trials.model.get_output_embeddings() is not None:
        traits = traits._replace(transform=transform_of(trials, ids, real))
    if head == "next_token" and any(kind in ("forward", "loss_function") for kind, _ in foreign_code_of(trials.model)):
        return with_traits_of_own_loss(trials, traits, ids)
    if head == "next_token":
        traits = traits._replace(loss_is_plain=loss_is_plain(trials, ids))
    if head in ("next_token", "token"):
        traits = traits._replace(loss_takes_count=loss_takes_count(trials, ids))
    return traits


def numbering_of(trials: Trials, ids: Tensor, real: Tensor, expected: Tensor) -> Numbering | None:
    """Which positions give what the model computes when it is given none."""
    errors = {}
    for numbering in known_numberings(trials.pad_id):
        positions = numbering.positions(real, ids, None)
        if positions.max() > max(2 * trials.far - 1, 2 * ids.shape[1]):  # past the end of a learned table
            continue
        errors[numbering] = error_with(trials, positions, ids, real, expected)
        if errors[numbering] == 0:
            break
    best = min(errors, key=errors.__getitem__)
    if not errors[best] <= trials.tolerance / 10:
        return None
    return with_padding_numbered(trials, best, ids, real) if best.skips_masked else best


def with_padding_numbered(trials: Trials, numbering: Numbering, ids: Tensor, real: Tensor) -> Numbering:
    """The position is read from what the model hands to its parts, as a guess could lie outside a learned table."""
    real = real & real.flip(1)
    handed: list[Tensor] = []

    def note(module: nn.Module, args: Any, kwargs: Any) -> None:
        handed.extend(tensor for tensor in tensors_in([args, kwargs]) if tensor.shape == ids.shape)

    with ExitStack() as hooks:
        for module in trials.decoder.modules():
            hooks.enter_context(module.register_forward_pre_hook(note, with_kwargs=True))
        expected = trials.run(ids, real).call.hidden.float()
    for positions in (tensor.to(trials.device) for tensor in handed if tensor.dtype == torch.long):
        for guess in numbering._replace(at_masked=int(positions[~real][0])), numbering._replace(repeats_at_masked=True):
            if torch.equal(guess.positions(real, ids, None), positions):
                found = trials.run(ids, real, position_ids=positions).call.hidden.float()
                return guess if (found - expected).norm() <= trials.tolerance / 10 * expected.norm() else numbering
    return numbering


def shares_positions(trials: Trials, ids: Tensor, real: Tensor, expected: Tensor) -> bool:
    """Whether one row of positions serves a whole batch."""
    try:
        return error_with(trials, Numbering().positions(real[:1], None, None), ids, real, expected) == 0
    except (RuntimeError, IndexError, ValueError):
        return False


def error_with(trials: Trials, positions: Tensor, ids: Tensor, real: Tensor, expected: Tensor) -> float:
    """The relative error of the hidden states with these positions."""
    found = trials.run(ids, real, position_ids=positions).call.hidden[real].float().nan_to_num()
    return ((found - expected).norm() / expected.norm()).item()


def transform_of(trials: Trials, ids: Tensor, real: Tensor) -> LogitTransform | None:
    """What the model does to the output of its head; None if that is more than a scale and a softcap."""
    head, raw = trials.model.get_output_embeddings(), []
    with head.register_forward_hook(lambda module, args, output: raw.append(output.clone())):
        logits = logits_in(trials.run(ids, real).output)
    if len(raw) != 1 or logits is None or raw[0].shape != logits.shape:
        return None
    try:
        with head.register_forward_hook(lambda *_: known_logits()):
            transform = fitted_transform(trials.run(ids, real).output["logits"])
    except (RuntimeError, IndexError, ValueError, AssertionError):  # it does something to some tokens of the vocabulary
        return None
    if transform is None:
        return None
    error = (transform.apply(raw[0].float()) - logits).abs().max()
    return transform if error <= 4 * torch.finfo(raw[0].dtype).eps * logits.abs().max() else None


def with_traits_of_own_loss(trials: Trials, traits: Traits, ids: Tensor) -> Traits:
    """No experiment can tell that the user's loss is a cross entropy; only that it is transformers' very result."""
    if is_foreign(upstream.own_loss_function(trials.model)):
        return traits._replace(loss_is_plain=False)
    given: dict[str, Any] = {"labels": ids.clone(), "shift_labels": ids, "num_items_in_batch": ids.numel()}
    with (stand_in := LossStandIn(ids.device)).in_place(trials.model):
        output = trials.run(ids, torch.ones_like(ids, dtype=torch.bool), **given).output
    is_plain = stand_in.is_all_of(output, given, ids)
    return traits._replace(loss_is_plain=is_plain, loss_takes_count="num_items_in_batch" in stand_in.options)


def loss_is_plain(trials: Trials, ids: Tensor) -> bool:
    """Whether its loss is the cross entropy of its logits."""
    output = trials.run(ids, torch.ones_like(ids, dtype=torch.bool), labels=ids).output
    loss, logits = loss_in(output), logits_in(output)
    if loss is None or logits is None:
        return loss is None
    plain = token_losses(logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten()).mean()
    return bool((plain - loss).abs() <= max(LOSS_TOLERANCE, 2 * torch.finfo(loss.dtype).eps) * loss.abs())


def loss_takes_count(trials: Trials, ids: Tensor) -> bool:
    """Whether it divides its loss by `num_items_in_batch`."""
    real, labels = torch.ones_like(ids, dtype=torch.bool), torch.zeros_like(ids)
    first, second = (loss_in(trials.run(ids, real, labels=labels, num_items_in_batch=count).output) for count in (1, 8))
    return first is None or second is None or bool(first > 2 * second)


def loss_in(output: Any) -> Tensor | None:
    """The loss of a ModelOutput or a tuple."""
    return output.get("loss") if isinstance(output, Mapping) else next(tensors_in(output), None)
