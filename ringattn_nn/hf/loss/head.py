"""Runs a model's head on a chunk of tokens at a time, so that `[tokens, vocabulary]` logits never exist."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel
from transformers.loss.loss_utils import ForCausalLMLoss, ForMaskedLMLoss

from ringattn_nn.hf import upstream
from ringattn_nn.hf.enable.batch import IGNORE_INDEX
from ringattn_nn.hf.enable.foreign import is_foreign
from ringattn_nn.hf.enable.support import decoder_of, head_kind
from ringattn_nn.hf.enable.swaps import StandIn
from ringattn_nn.hf.loss.chunked import LogitTransform, chunks_of, linear_loss, token_losses
from ringattn_nn.hf.probe.shards import gathered_by_parts, most_among_holders

# The first shows a scale, and the last a softcap.
KNOWN_LOGITS = (2.0**-20, -40.0, -3.0, 0.0, 1.0, 12.0, 90.0, 2.0**40)
LogitsOf = Callable[[Tensor, Tensor], Tensor]  # from some rows of hidden states, and their numbers


class PerToken:
    """Passed to a sharded call as `per_token`, it puts `function(logits, rows)` in the place of the output's logits.

    `function` maps `[n, vocabulary]` logits to `[n, ...]`; `rows` are their places in the flattened `[batch, tokens]`
    shard. It runs again in the backward pass. Tokens at which `where` is false cost nothing, and get 0.
    """

    def __init__(self, function: Callable[[Tensor, Tensor], Tensor], where: Tensor | None = None) -> None:
        self.function, self.where = function, where

    def over(self, hidden: Tensor, logits_of: LogitsOf, gathered: Sequence[nn.Parameter] = ()) -> Tensor:
        """`gathered` are the weights that each call of `logits_of` gathers. Their ranks take equally many chunks."""
        flat = hidden.flatten(0, -2)
        wanted = flat.new_ones(len(flat), dtype=torch.bool) if self.where is None else self.where.flatten()
        if len(wanted) != len(flat):
            raise ValueError(f"the head got {len(flat)} tokens, but there are {len(wanted)} labels")
        chunks = chunks_of(wanted.to(flat.device))
        chunks += [chunks[0][:0]] * (most_among_holders(gathered, len(chunks))[0] - len(chunks))
        places = torch.cat(chunks)
        pieces = flat[places].split([len(rows) for rows in chunks])

        def of_chunk(piece: Tensor, rows: Tensor) -> Tensor:
            return self.function(logits_of(piece, rows), rows)

        found = torch.cat(
            [checkpoint(of_chunk, *pair, use_reentrant=False) for pair in zip(pieces, chunks, strict=True)]
        )
        results = found.new_zeros(len(flat), *found.shape[1:]).index_copy(0, places.to(found.device), found)
        return results.unflatten(0, hidden.shape[:-1])


class Wanted(NamedTuple):
    """What to make of the logits: the summed loss for these targets, or a function's results, or both."""

    targets: Tensor | None
    per_token: PerToken | None

    def over(
        self, hidden: Tensor, logits_of: LogitsOf, gathered: Sequence[nn.Parameter] = ()
    ) -> tuple[Tensor | None, Tensor | None]:
        loss = None
        if self.targets is not None:
            targets = self.targets.flatten().to(hidden.device)
            losses = PerToken(lambda logits, rows: token_losses(logits, targets[rows]), targets != IGNORE_INDEX)
            loss = losses.over(hidden, logits_of, gathered).sum()
        return loss, None if self.per_token is None else self.per_token.over(hidden, logits_of, gathered)


def check_chunkable(model: PreTrainedModel) -> None:
    """A head that has no vocabulary has nothing to save, and is left as it is."""
    kind = head_kind(model)
    if kind == "none":
        raise unchunkable(model, "it has no language-model head")
    if kind == "next_token" and model.loss_function not in (ForCausalLMLoss, ForMaskedLMLoss):
        raise unchunkable(model, "it has a loss_function of its own")


def unchunkable(model: nn.Module, reason: str) -> ValueError:
    """The error for a model whose loss cannot be taken in chunks."""
    return ValueError(
        f"chunked_loss does not fit {type(model).__name__}: {reason}. Pass chunked_loss=False to hf.enable or to the "
        "trainer, which takes it also in a script under `ringattn-nn run`"
    )


def known_logits() -> Tensor:
    """`[1, 1, n]`, on the host."""
    return torch.tensor([[KNOWN_LOGITS]], dtype=torch.float32, device="cpu")


def fitted_transform(result: Tensor) -> LogitTransform | None:
    """The scale and softcap that turn `known_logits` into `result`, if any do."""
    if result.shape != known_logits().shape:
        return None
    scale, largest = result[0, 0, 0].item() / KNOWN_LOGITS[0], result[0, 0, -1].item()
    scale = 1.0 if abs(scale - 1) < 1e-6 else scale
    transform = LogitTransform(scale, largest if 0 < largest < scale * KNOWN_LOGITS[-1] / 2 else None)
    return transform if explains(transform, result) else None


def explains(transform: LogitTransform, result: Tensor) -> bool:
    """Whether it turns `known_logits` into `result`."""
    expected = transform.apply(known_logits())
    fits = result.shape == expected.shape and not result.requires_grad  # a trained scale needs its gradient
    return fits and torch.allclose(result.to(expected), expected)


def run_in_chunks(
    model: PreTrainedModel,
    forward: Callable[..., Any],
    arguments: dict[str, Any],
    wanted: Wanted,
    transform: LogitTransform | None,
    token_ids: Tensor | None,
) -> tuple[Any, Tensor | None, Tensor | None]:
    """The model's output, whose logits mean nothing, and what is wanted. `transform` is the probe's."""
    head = model.get_output_embeddings()
    # A hook of the user's must be given logits, and their gradient.
    if transform is not None and not any(map(is_foreign, [*upstream.hooks_of(head), *upstream.global_hooks()])):
        output, results = inside_the_head(head, lambda: forward(**arguments), wanted, transform)
        if results is not None:
            return output, *results
    return through_the_model(model, forward, arguments, wanted, token_ids)


def inside_the_head(head: nn.Module, call_model: Callable[[], Any], wanted: Wanted, transform: LogitTransform) -> Any:
    """All is computed inside the call to the head, because that is where FSDP2 has the head's weight at hand.

    The rest of the model's forward gets a few known logits instead, on the host. What it makes of them shows whether
    `transform` still holds; if not, there are no results.
    """
    stock = head.forward
    is_plain = "forward" not in vars(head) and type(head).forward is nn.Linear.forward
    results = []

    def in_chunks(hidden: Tensor) -> tuple[Tensor | None, Tensor | None]:
        def logits_of(piece: Tensor, rows: Tensor) -> Tensor:
            return transform.apply(stock(piece))

        if not is_plain or wanted.targets is None or wanted.targets.shape != hidden.shape[:-1]:
            return wanted.over(hidden, logits_of, gathered_by_parts(head))
        weight: Any = head.weight
        bias: Any = head.bias
        loss = linear_loss(hidden.flatten(0, -2), weight, bias, wanted.targets.flatten().to(hidden.device), transform)
        return loss, wanted._replace(targets=None).over(hidden, logits_of)[1]

    def swap_for_known(module: nn.Module, args: Any, result: Any) -> Tensor:
        results.append(result)
        return known_logits()

    with StandIn(head, in_chunks), head.register_forward_hook(swap_for_known):
        output = call_model()
    return output, results[0] if len(results) == 1 and explains(transform, output.logits) else None


def through_the_model(
    model: PreTrainedModel,
    forward: Callable[..., Any],
    arguments: dict[str, Any],
    wanted: Wanted,
    token_ids: Tensor | None,
) -> tuple[Any, Tensor | None, Tensor | None]:
    """For any other head: the model's forward runs for each chunk, with a decoder that hands that chunk back."""
    decoder = decoder_of(model)
    if decoder is model:
        raise unchunkable(model, "its layers are no model of their own, apart from its head")
    if any(map(upstream.is_fsdp_module, (decoder, model.get_output_embeddings()))):
        raise unchunkable(
            model, "it changes its logits or has a hook on its head, and FSDP wraps that apart from the root"
        )
    stock, decoded = decoder.forward, []

    def first_token_only(*args: Any, **kwargs: Any) -> Any:
        decoded.append(stock(*args, **kwargs))
        return type(decoded[0])(**{**decoded[0], "last_hidden_state": decoded[0][0][:, :1]})

    with StandIn(decoder, first_token_only):
        output = forward(**arguments)
    hidden, output_type = decoded[0][0], type(decoded[0])
    token_ids = hidden.new_zeros(hidden.shape[:2], dtype=torch.long) if token_ids is None else token_ids

    as_dict = {} if model.config.return_dict else {"return_dict": True}

    def logits_of(piece: Tensor, rows: Tensor) -> Tensor:
        count = len(rows)
        if not count:  # models fail on an empty batch
            piece, rows = torch.cat([piece, piece.new_zeros(1, piece.shape[1])]), rows.new_zeros(1)
        with StandIn(decoder, lambda *args, **kwargs: output_type(last_hidden_state=piece[None])):
            ids = token_ids.flatten()[rows.to(token_ids.device)][None]
            return forward(input_ids=ids, **as_dict).logits[0, :count]

    return output, *wanted.over(hidden, logits_of, list(filter(upstream.is_zero_parameter, model.parameters())))
