"""One batch, sharded and unsharded, to see whether a model can be trusted."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ringattn_nn.hf.models.adapter import Adapter, require_adapter
from ringattn_nn.hf.models.batch import WholeBatch, count_targets, labels_of, shard_batch, to_device
from ringattn_nn.hf.models.support import transformers_model

# Relative errors. In 16 bits, two correct attention kernels differ by a few percent in a deep model's gradient.
TOLERANCES = {torch.bfloat16: 5e-2, torch.float16: 1e-2}
FULL_PRECISION_TOLERANCE = 1e-4


@dataclass(frozen=True)
class Verification:
    """Errors are relative; the gradient's is over all trainable parameters together. True if both are small."""

    loss: float
    stock_loss: float
    gradient_error: float
    worst_parameter: str
    tolerance: float

    @property
    def loss_error(self) -> float:
        return abs(self.loss - self.stock_loss) / max(abs(self.stock_loss), torch.finfo().tiny)

    @property
    def ok(self) -> bool:
        return self.loss_error <= self.tolerance and self.gradient_error <= self.tolerance

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        verdict = "match" if self.ok else f"MISMATCH, most of all in {self.worst_parameter}"
        return (
            f"{verdict}: loss {self.loss:.6f} sharded, {self.stock_loss:.6f} unsharded; relative error of the loss "
            f"{self.loss_error:.1e}, of the gradient {self.gradient_error:.1e} (tolerance {self.tolerance:.0e})"
        )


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
    count = int(count_targets(batch))
    if count == 0:
        raise ValueError("verify needs a batch in which some label counts; all of these are ignored")

    with torch.enable_grad(), evaluating(model):
        loss = model(**shard_batch(batch, adapter.config, layout=layout, num_items_in_batch=count)).loss
        gradients = gradients_of(loss, parameters)
        with stock_attention(model, adapter):
            calls = stock_calls(WholeBatch(batch))
            losses = [model(**call, num_items_in_batch=count, use_cache=False).loss for call in calls]
            stock_loss = torch.stack(losses).sum()
            stock_gradients = gradients_of(stock_loss, parameters)

    errors, norms = [], []
    for gradient, stock in zip(gradients, stock_gradients, strict=True):
        errors.append((adapter.config.all_reduce(gradient.float().contiguous()) - stock).norm())
        norms.append(stock.float().norm())
    return Verification(
        loss=adapter.config.all_reduce(loss.detach().float().reshape(1)).item(),
        stock_loss=stock_loss.item(),
        gradient_error=(torch.stack(errors).norm() / torch.stack(norms).norm()).item(),
        worst_parameter=list(parameters)[int(torch.stack(errors).argmax())],
        tolerance=default_tolerance(model, device) if tolerance is None else tolerance,
    )


def default_tolerance(model: nn.Module, device: torch.device) -> float:
    dtypes = {parameter.dtype for parameter in model.parameters()}
    if torch.is_autocast_enabled(device.type):
        dtypes.add(torch.get_autocast_dtype(device.type))
    return max(TOLERANCES.get(dtype, FULL_PRECISION_TOLERANCE) for dtype in dtypes)


def gradients_of(loss: Tensor, parameters: dict[str, nn.Parameter]) -> tuple[Tensor, ...]:
    return torch.autograd.grad(loss, list(parameters.values()), allow_unused=True, materialize_grads=True)


def stock_calls(whole: WholeBatch) -> Iterator[dict[str, Tensor]]:
    """The batch as it is; or each document alone, as stock attention does not keep them apart in every case."""
    documents, targets = whole.documents(), whole.targets()
    assert targets is not None
    labels = labels_of(targets)
    call = {**whole.per_token(), "position_ids": whole.positions(documents), "labels": labels, "shift_labels": targets}
    call["attention_mask"] = torch.ones_like(targets) if whole.real is None else whole.real.long()
    if documents is None or not documents.diff().any():
        yield call
        return
    for row, row_documents in enumerate(documents):
        start = 0
        for length in row_documents.unique_consecutive(return_counts=True)[1].tolist():
            document = {name: tensor[row : row + 1, start : start + length] for name, tensor in call.items()}
            start += length
            if document["attention_mask"].any():
                yield document


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        for module, training in modes:
            module.training = training


@contextmanager
def stock_attention(model: nn.Module, adapter: Adapter) -> Iterator[None]:
    inner = transformers_model(model)
    # SDPA has no softcap, and some releases drop it silently.
    has_softcap = getattr(inner.config.get_text_config(), "attn_logit_softcapping", None) is not None
    inner.set_attn_implementation("eager" if has_softcap else adapter.unsharded_attention)
    try:
        yield
    finally:
        inner.set_attn_implementation(adapter.attention)
