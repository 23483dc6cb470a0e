"""One batch, sharded and unsharded, to see whether a model can be trusted."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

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
from ringattn_nn.hf.enable.adapter import Adapter, require_adapter
from ringattn_nn.hf.enable.batch import count_targets, shard_batch, to_device
from ringattn_nn.hf.enable.boundary import cut_arguments
from ringattn_nn.hf.enable.foreign import foreign_code
from ringattn_nn.hf.enable.support import accepts, head_kind, transformers_model
from ringattn_nn.hf.enable.whole_batch import IGNORE_INDEX, PLAN_KEYS, WholeBatch
from ringattn_nn.hf.loss.chunked import token_losses
from ringattn_nn.hf.loss.router import wants_router_loss
from ringattn_nn.trial_runs import noise_off, state_kept, without_checkpointing

# An ill-conditioned model is allowed this multiple of what rounding does to the stock result, up to a limit.
ROUNDING_MARGIN, LARGEST_TOLERANCE = 4, 5e-2


def verify(
    model: nn.Module, batch: Mapping[str, Any], *, layout: str = "auto", tolerance: float | None = None
) -> Verification:
    """Compare the sharded loss and gradients with the stock model's on the batch as it is. All ranks call it alike.

    The model stays in its mode, with dropout and other noise off. Gradients, buffers and generators are left alone.

    Args:
        model: an enabled model, before FSDP shards it.
        batch: as for `shard_batch`, and small enough for one rank. Without labels, the model predicts `input_ids`.
        layout: that of `shard_batch`.
        tolerance: the relative error that still counts as a match. By default 1e-4, or in 16 bits up to 5e-2.

    Returns:
        The report, which is true for a match.
    """
    adapter = require_adapter(model)
    if isinstance(model, DistributedDataParallel):
        model = model.module
    parameters = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    if not parameters:
        raise ValueError("verify compares gradients, and no parameter of the model requires one")
    if any(hasattr(parameter, "device_mesh") for parameter in parameters.values()):
        raise ValueError("verify needs whole parameters; call it before FSDP shards the model")
    device = next(iter(parameters.values())).device
    batch = with_labels({name: to_device(value, device) for name, value in batch.items() if value is not None})
    if not count_targets(batch, model):
        raise ValueError("verify needs a batch in which some label counts; all of these are ignored")
    functions = [code.function for code in foreign_code(model)]

    def outcome(loss_of: Callable[[], Tensor]) -> Outcome:
        with state_kept(model, functions), noise_off(model), without_checkpointing(model), torch.enable_grad():
            loss = loss_of()
            return Outcome(loss.detach(), gradients_of(loss, parameters))

    def summed(share: Tensor) -> Tensor:
        return adapter.config.all_reduce(share.to(torch.float32, copy=True)).to(share.dtype)

    with replaced(adapter, refuses=False):  # so that the report tells how wrong a refused model would be
        ours = outcome(lambda: loss_in(model(**shard_batch(batch, adapter.config, layout=layout, model=model))))
    ours = Outcome(summed(ours.loss.reshape(1)), [summed(gradient) for gradient in ours.gradients])
    return judged(
        adapter, ours, partial(outcome, partial(loss_of_stock, model, batch)), parameters, tolerance=tolerance
    )


def judged(
    adapter: Adapter,
    ours: Outcome,
    run_stock: Callable[[], Outcome],
    names: Collection[str],
    *,
    tolerance: float | None = None,
    autocast_dtype: torch.dtype = torch.float64,
    largest_tolerance: float = LARGEST_TOLERANCE,
    all_agree: Callable[[bool], bool] = bool,
) -> Verification:
    """The verdict on a sharded outcome, whose gradients have these names.

    `run_stock` is called under the model's stock attention, up to three times. `all_agree` turns one rank's "match"
    into that of all ranks that must call it equally often. `autocast_dtype` is for a step that enters autocast itself.
    """
    by_dtype = max(TOLERANCES.get(autocast_dtype, 0.0), tolerance_for(adapter.model, adapter.model.device, TOLERANCES))
    limit = by_dtype if tolerance is None else tolerance
    # SDPA has no softcap, and some releases drop it silently.
    has_softcap = getattr(adapter.decoder.config, "attn_logit_softcapping", None) is not None
    with stock_attention(adapter, "eager" if has_softcap and adapter.stock_attention == "sdpa" else None):
        report = compared(ours, run_stock(), names, limit)
    if tolerance is not None or all_agree(report.ok):
        return report
    # With huge scores, as Pythia has, SDPA itself is far off, and eager attention as far as its rounding takes it.
    with stock_attention(adapter, "eager"):
        eager = run_stock()
        with adapter.decoder.get_input_embeddings().register_forward_hook(partial(rounded_otherwise, autocast_dtype)):
            own_error = compared(run_stock(), eager, names, limit).gradient_error
    second = compared(ours, eager, names, max(limit, min(ROUNDING_MARGIN * own_error, largest_tolerance)))
    return second if second.ok and not report.ok else report


@contextmanager
def stock_attention(adapter: Adapter, name: str | None = None) -> Iterator[None]:
    """The model attends as before `enable`, or with the implementation of that name."""
    adapter.decoder.set_attn_implementation(name or adapter.stock_attention)
    try:
        yield
    finally:
        adapter.decoder.set_attn_implementation(adapter.attention)


def rounded_otherwise(autocast_dtype: torch.dtype, module: nn.Module, args: Any, embeddings: Tensor) -> Tensor:
    """Every other feature moves by its last bit."""
    odd = torch.arange(embeddings.shape[-1], device=embeddings.device) % 2
    return embeddings * (
        1 + odd.to(embeddings.dtype) * max(torch.finfo(embeddings.dtype).eps, torch.finfo(autocast_dtype).eps)
    )


def with_labels(batch: dict[str, Any]) -> dict[str, Any]:
    """A stock model takes a loss only if it has `labels`, even where it then uses `shift_labels`."""
    if "labels" in batch or ("input_ids" not in batch and "shift_labels" not in batch):
        return batch
    if "shift_labels" in batch:
        return batch | {"labels": batch["shift_labels"]}
    return batch | {"labels": batch["input_ids"].masked_fill(~WholeBatch(batch).real_or_all(), IGNORE_INDEX)}


def loss_in(output: Any) -> Tensor:
    """The loss of a ModelOutput or a tuple."""
    return output["loss"] if isinstance(output, Mapping) else next(tensors_in(output))


def loss_of_stock(model: nn.Module, batch: dict[str, Any]) -> Tensor:
    """On the user's batch; or on each document alone, as stock models do not keep them apart in every case."""
    whole, inner = WholeBatch(batch), transformers_model(model)
    no_cache = {"use_cache": False} if accepts(model, "use_cache") else {}
    documents = whole.documents()
    if documents is None or not documents.diff().any() or whole.dense is not None or head_kind(model) == "whole":
        return loss_in(model(**batch | no_cache))
    if whole.whole_on_every_rank() or wants_router_loss(inner.config, batch):
        raise ValueError("verify runs packed documents one by one, which images and a router loss forbid; unpack them")

    call = {name: value for name, value in batch.items() if name not in (*PLAN_KEYS, "num_items_in_batch")} | no_cache
    call |= {} if whole.real is None else {"attention_mask": whole.real.long()}
    is_shifted = head_kind(model) == "next_token"
    call["targets"] = whole.targets() if is_shifted else batch["labels"]
    summed = []
    for row, row_documents in enumerate(documents):
        ends = row_documents.unique_consecutive(return_counts=True)[1].cumsum(0).tolist()
        for start, end in pairwise([0, *ends]):
            alone = cut_arguments(call, documents.shape, partial(piece_of, row=row, start=start, end=end))
            if (alone["targets"] != IGNORE_INDEX).any():
                summed.append(summed_loss(model, alone, alone.pop("targets"), is_shifted))
    return torch.stack(summed).sum() / batch.get("num_items_in_batch", count_targets(batch, model))


def piece_of(tensor: Tensor, row: int, start: int, end: int) -> Tensor:
    """One document, as a batch of one row."""
    return tensor[row, None, start:end]


def summed_loss(model: nn.Module, call: dict[str, Any], targets: Tensor, is_shifted: bool) -> Tensor:
    """The model's loss is a mean over its labels. Its own shift leaves out a target that lies in the next document."""
    output = model(**call)
    if not is_shifted or "shift_labels" in call:
        return loss_in(output) * (targets != IGNORE_INDEX).sum()
    seen = (targets[:, :-1] != IGNORE_INDEX).sum()
    last = token_losses(output.logits[:, -1], targets[:, -1]).sum()
    return output.loss * seen + last if seen else last
