"""The language-model loss in chunks of tokens, so that `[tokens, vocabulary]` logits never exist."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import cross_entropy, linear

from ringattn_nn.backends.contract import accumulator_dtype
from ringattn_nn.hf.enable.batch import IGNORE_INDEX

# Each chunk reads the head and updates its gradient once, which a GPU hides only behind thousands of tokens.
CPU_CHUNK_TOKENS = 256
GPU_CHUNK_TOKENS = 4096
FEWEST_CHUNKS = 4
# The head's gradient is summed before it is divided by the count. A power of two keeps fp16 sums in range, exactly.
FP16_HEADROOM = 256.0


def backward(loss: Tensor, *, averaged_over: int) -> None:
    """`loss.backward()` for a rank's share of the loss, under a DDP or FSDP2 that averages gradients.

    Args:
        loss: the scalar that a sharded call returned.
        averaged_over: the number of ranks that DDP or FSDP2 spans.
    """
    if isinstance(averaged_over, bool) or not isinstance(averaged_over, int) or averaged_over < 1:
        raise ValueError(f"averaged_over must be the number of ranks that DDP or FSDP2 spans, got {averaged_over!r}")
    (loss * averaged_over).backward()


class LogitTransform(NamedTuple):
    """What most models do between their head and their loss, if anything."""

    scale: float = 1.0
    softcap: float | None = None

    def apply(self, logits: Tensor) -> Tensor:
        if self.scale != 1:
            logits = logits * self.scale
        return logits if self.softcap is None else torch.tanh(logits / self.softcap) * self.softcap


def chunks_of(wanted: Tensor) -> list[Tensor]:
    """The indices of the wanted tokens, in even chunks. The others, a prompt for instance, cost nothing."""
    largest = CPU_CHUNK_TOKENS if wanted.device.type == "cpu" else GPU_CHUNK_TOKENS
    return list(wanted.nonzero().squeeze(1).split(min(largest, -(-len(wanted) // FEWEST_CHUNKS))))


def linear_loss(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, transform: LogitTransform
) -> Tensor:
    """The summed cross entropy of a plain linear head, for `[tokens, hidden]`, with no product computed twice."""
    device = hidden.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
    with torch.autocast(device, enabled=False):
        return LinearLoss.apply(hidden, weight, bias, targets, transform, dtype, torch.is_grad_enabled())


def token_losses(logits: Tensor, targets: Tensor) -> Tensor:
    """The cross entropy of each row of `[tokens, classes]`."""
    return cross_entropy(logits.to(accumulator_dtype(logits.dtype)), targets.to(logits.device), reduction="none")


class LinearLoss(torch.autograd.Function):
    """Forms the gradients in the forward pass, while each chunk's logits are at hand. Backward only scales them."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        transform: LogitTransform,
        dtype: torch.dtype,
        grad_enabled: bool,
    ) -> Tensor:
        dhidden, dweight, dbias = (
            torch.zeros_like(tensor) if tensor is not None and needed and grad_enabled else None
            for tensor, needed in zip((hidden, weight, bias), ctx.needs_input_grad, strict=False)
        )
        needs_gradient = any(gradient is not None for gradient in (dhidden, dweight, dbias))
        headroom = FP16_HEADROOM if dtype == torch.float16 else 1.0
        weight, bias = weight.to(dtype), None if bias is None else bias.to(dtype)
        loss = hidden.new_zeros((), dtype=accumulator_dtype(dtype))

        for rows in chunks_of(targets != IGNORE_INDEX):
            chunk = hidden[rows].to(dtype)
            chunk_loss, dlogits = softmax_loss(linear(chunk, weight, bias), targets[rows], transform, needs_gradient)
            loss += chunk_loss
            if dhidden is not None:
                dhidden[rows] = (dlogits @ weight).to(dhidden.dtype)
            if dweight is not None and dweight.dtype == dtype:
                dweight.addmm_(dlogits.T, chunk / headroom)
            elif dweight is not None:
                dweight += dlogits.T @ (chunk / headroom)
            if dbias is not None:
                dbias += dlogits.sum(0, dtype=loss.dtype) / headroom
            del dlogits  # before the next chunk's logits are allocated

        ctx.save_for_backward(dhidden, dweight, dbias)
        ctx.factors = (transform.scale, transform.scale * headroom, transform.scale * headroom)
        return loss

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dloss: Tensor) -> tuple[Tensor | None, ...]:
        # With no dimension, the factor would be rounded to a 16-bit gradient's dtype before the product.
        gradients = (
            None if saved is None else torch.mul(saved, dloss.reshape(1) * factor, out=torch.empty_like(saved))
            for saved, factor in zip(ctx.saved_tensors, ctx.factors, strict=True)
        )
        return *gradients, None, None, None, None


def softmax_loss(
    logits: Tensor, targets: Tensor, transform: LogitTransform, needs_gradient: bool
) -> tuple[Tensor, Tensor]:
    """The summed loss, and `logits` overwritten with their gradient (less the transform's scale) if it is needed."""
    scores = transform.apply(logits)
    log_probabilities = scores.log_softmax(-1, dtype=accumulator_dtype(scores.dtype))
    of_target = log_probabilities.gather(1, targets[:, None])
    if needs_gradient:
        torch.exp(log_probabilities, out=logits)
        logits.scatter_(1, targets[:, None], of_target.expm1().to(logits.dtype))
        if transform.softcap is not None:
            logits *= scores.div_(transform.softcap).square_().neg_().add_(1)  # the slope of tanh
    return -of_target.sum(), logits
