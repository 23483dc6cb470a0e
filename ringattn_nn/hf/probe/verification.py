"""One batch, sharded and unsharded, to see whether a model can be trusted."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ringattn_nn.exactness import TOLERANCES, Outcome, Verification, compared, evaluating, gradients_of, tolerance_for
from ringattn_nn.hf.enable.adapter import Adapter, require_adapter
from ringattn_nn.hf.enable.batch import (
    IGNORE_INDEX,
    PLAN_KEYS,
    WholeBatch,
    count_targets,
    labels_of,
    shard_batch,
    to_device,
)
from ringattn_nn.hf.enable.boundary import cut_arguments
from ringattn_nn.hf.enable.forward import LOSS_KEYS
from ringattn_nn.hf.enable.support import head_kind, transformers_model
from ringattn_nn.hf.loss.chunked import token_losses
from ringattn_nn.hf.loss.router import wants_router_loss

# An ill-conditioned model is allowed this multiple of what rounding does to the stock result, up to a limit.
ROUNDING_MARGIN, LARGEST_TOLERANCE = 4, 5e-2


def verify(
    model: nn.Module, batch: Mapping[str, Any], *, layout: str = "auto", tolerance: float | None = None
) -> Verification:
    """Compare loss and gradients of an enabled model with stock attention on the whole batch, which must fit one rank.

    Every rank of the group calls this with the same batch. Dropout is off meanwhile, and `.grad` is left alone.
    Without labels, the model predicts `input_ids`.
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
    batch = {name: to_device(value, device) for name, value in batch.items()}
    if batch.get("labels") is None and batch.get("shift_labels") is None:
        batch["labels"] = batch.get("input_ids")
    count = int(count_targets(batch, model))
    if count == 0:
        raise ValueError("verify needs a batch in which some label counts; all of these are ignored")

    with torch.enable_grad(), evaluating(model):
        with unguarded(adapter):
            loss = model(
                **shard_batch(batch, adapter.config, layout=layout, num_items_in_batch=count, model=model)
            ).loss
        shares = loss.detach().reshape(1), *gradients_of(loss, parameters)
        total, *gradients = (
            adapter.config.all_reduce(each.to(torch.float32, copy=True)).to(each.dtype) for each in shares
        )
        ours = Outcome(total, gradients)
        del shares

        def stock(attention: str) -> Outcome:
            with stock_attention(adapter, attention):
                loss = loss_of_stock(model, WholeBatch(batch), count)
                return Outcome(loss.detach(), gradients_of(loss, parameters))

        # SDPA has no softcap, and some releases drop it silently.
        has_softcap = getattr(adapter.decoder.config, "attn_logit_softcapping", None) is not None
        limit = tolerance_for(model, device, TOLERANCES) if tolerance is None else tolerance
        report = compared(ours, stock("eager" if has_softcap else adapter.unsharded_attention), parameters, limit)
        if report.ok or tolerance is not None:
            return report
        # With huge scores, as Pythia has, SDPA itself is far off, and eager attention as far as its rounding takes it.
        eager = stock("eager")
        with adapter.decoder.get_input_embeddings().register_forward_hook(rounded_otherwise):
            own_error = compared(stock("eager"), eager, parameters, limit).gradient_error
        second = compared(ours, eager, parameters, max(limit, min(ROUNDING_MARGIN * own_error, LARGEST_TOLERANCE)))
        return second if second.ok else report


def rounded_otherwise(module: nn.Module, args: Any, embeddings: Tensor) -> Tensor:
    """Every other feature moves by its last bit."""
    odd = torch.arange(embeddings.shape[-1], device=embeddings.device) % 2
    return embeddings * (1 + odd.to(embeddings.dtype) * torch.finfo(embeddings.dtype).eps)


def loss_of_stock(model: nn.Module, whole: WholeBatch, count: int) -> Tensor:
    """On the user's batch; or on each document alone, as stock models do not keep them apart in every case."""
    call = {name: each for name, each in whole.items.items() if name not in (*PLAN_KEYS, *LOSS_KEYS)}
    head, real, documents = head_kind(model), whole.real_or_all(), whole.documents()
    if whole.real is not None:
        call["attention_mask"] = real.long()
    if head == "whole":
        return model(**call, labels=whole.items["labels"]).loss
    targets = whole.targets() if head == "next_token" else whole.items["labels"].masked_fill(~real, IGNORE_INDEX)
    assert targets is not None
    call["labels"] = labels_of(targets) if head == "next_token" else targets
    if documents is None or not documents.diff().any():
        return share_of(model, call, targets, count)
    if whole.whole_on_every_rank() or wants_router_loss(transformers_model(model).config, call):
        raise ValueError("verify runs packed documents one by one, which images and a router loss forbid; unpack them")
    losses = []
    for row, row_documents in enumerate(documents):
        ends = row_documents.unique_consecutive(return_counts=True)[1].cumsum(0).tolist()
        for start, end in pairwise([0, *ends]):
            document = partial(torch.narrow, dim=1, start=start, length=end - start)
            if (document(targets)[row] != IGNORE_INDEX).any():
                alone = cut_arguments(call, real.shape, lambda x, row=row, cut=document: cut(x)[row, None])  # type: ignore[misc]
                losses.append(share_of(model, alone, document(targets)[row, None], count))
    return torch.stack(losses).sum()


def share_of(model: nn.Module, call: dict[str, Any], targets: Tensor, count: int) -> Tensor:
    """The model's loss is a mean over its labels. A next-token head leaves out the last target, for want of one."""
    output = model(**call, use_cache=False)
    if head_kind(model) != "next_token":
        return output.loss * (targets != IGNORE_INDEX).sum() / count
    seen = (targets[:, :-1] != IGNORE_INDEX).sum()
    last = token_losses(output.logits[:, -1], targets[:, -1]).sum()
    return (output.loss * seen + last if seen else last) / count


@contextmanager
def unguarded(adapter: Adapter) -> Iterator[None]:
    """So that the report tells how wrong a refused model would be."""
    adapter.refuses = False
    try:
        yield
    finally:
        adapter.refuses = True


@contextmanager
def stock_attention(adapter: Adapter, name: str) -> Iterator[None]:
    adapter.decoder.set_attn_implementation(name)
    try:
        yield
    finally:
        adapter.decoder.set_attn_implementation(adapter.attention)
