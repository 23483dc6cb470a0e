"""A short piece of a batch, on which a trainer's step can run unsharded."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from ringattn_nn.hf.enable.batch import IGNORE_INDEX

MEDIA = re.compile("pixel|image|video|audio|input_features|feature_attention_mask|grid")
PLACEHOLDER = re.compile("(image|video|audio|vision).*_token_(id|index)$")
TOKENS = re.compile(r"(^|_)(input|prompt|completion|token)_ids$|^inputs_embeds$")


def token_shapes(inputs: Any) -> Iterator[tuple[int, int]]:
    """`(rows, tokens)` of each sequence in it. GRPO has prompts and completions, and a collator may nest batches."""
    for name, value in inputs.items() if isinstance(inputs, Mapping) else ():
        if isinstance(value, Tensor) and value.ndim >= 2 and TOKENS.search(str(name)):
            yield len(value), value.shape[1]
        yield from token_shapes(value)
    for value in inputs if type(inputs) in (list, tuple) else ():
        yield from token_shapes(value)


def media_in(batch: Any) -> list[str]:
    """The names of its images, video and audio."""
    names = batch if isinstance(batch, Mapping) else ()
    return sorted(name for name in names if MEDIA.search(str(name)) and isinstance(batch[name], Tensor))


def placeholder_ids(config: Any) -> set[int]:
    """The tokens of a multimodal model that stand for media, or that mark where those begin and end."""
    return {value for name, value in vars(config).items() if PLACEHOLDER.search(name) and isinstance(value, int)}


def short_piece(inputs: Any, tokens: int, placeholders: Collection[int] | None) -> Any:
    """A copy of `inputs` with all its rows, each cut to about `tokens` tokens.

    A row becomes one document, as stock models do not keep packed ones apart in every case. Given the ids that stand
    for images and audio as `placeholders`, those become text, and the media None.
    """
    if type(inputs) in (list, tuple):
        return type(inputs)(short_piece(value, tokens, placeholders) for value in inputs)
    if not isinstance(inputs, Mapping):
        return inputs.clone() if isinstance(inputs, Tensor) else inputs
    piece = {name: short_piece(value, tokens, placeholders) for name, value in inputs.items() if not is_tensor(value)}
    tensors = {name: value for name, value in inputs.items() if is_tensor(value)}
    media = {name: tensors.pop(name) for name in media_in(tensors)}
    cut = {}
    for rows, length in set(token_shapes(tensors)):
        per_token = {name: value for name, value in tensors.items() if value.shape[:2] in ((rows, length), (1, length))}
        columns = columns_at_edges(per_token, length, tokens)
        for name, value in tensors.items():
            if name.endswith("position_ids") and value.shape[-1] == length:
                cut[name] = torch.arange(len(columns)).to(value).repeat(*value.shape[:-1], 1)
            elif name.endswith("attention_mask") and value.shape[2:] == (length, length):
                cut[name] = value[:, :, columns][..., columns]
            elif name in per_token:
                cut[name] = as_one_document(name, value[:, columns])
            elif value.shape[:2] == (rows, length - 1):  # shifted already
                cut.setdefault(name, value[:, columns[1:] - 1])
            elif name.startswith("cu_seq_lens"):
                cut[name] = torch.arange(rows + 1).to(value) * len(columns)
            elif len(columns) < length and not value.is_floating_point() and not name.startswith("label"):
                cut.setdefault(name, value.clamp(max=len(columns) - 1) if value.dtype != torch.bool else value)
    piece |= {name: cut[name] if name in cut else value.clone() for name, value in tensors.items()}
    if placeholders is not None and media:
        piece, media = without_placeholders(piece, placeholders), dict.fromkeys(media)
    piece |= media
    return type(inputs)({name: piece[name] for name in inputs})  # type: ignore[call-arg]


def is_tensor(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim > 0


def columns_at_edges(per_token: Mapping[str, Tensor], length: int, count: int) -> Tensor:
    """The columns nearest to where a row's tokens, or its labels, begin and end. So every row keeps some of each."""
    edges = [torch.tensor([0, length - 1])]
    for name, value in per_token.items():
        if value.ndim == 2 and name.endswith(("mask", "labels")):
            marked = (value != (0 if name.endswith("mask") else IGNORE_INDEX)).byte()
            edges += [marked.argmax(1).cpu(), length - 1 - marked.flip(1).argmax(1).cpu()]
    places, index = torch.cat(edges).unique(), torch.arange(length)
    after = torch.bucketize(index, places)
    distance = torch.minimum(places[after] - index, (index - places[after - 1]).abs())
    return distance.argsort(stable=True)[: max(count, len(places))].sort().values


def as_one_document(name: str, value: Tensor) -> Tensor:
    if name == "seq_idx":
        return torch.zeros_like(value)
    return (value != 0).to(value.dtype) if name.endswith("attention_mask") else value


def without_placeholders(piece: dict[str, Any], placeholders: Collection[int]) -> dict[str, Any]:
    text_id = min(set(range(len(placeholders) + 1)) - set(placeholders))
    for name, value in piece.items():
        if isinstance(value, Tensor) and name.endswith("type_ids"):
            value.zero_()
        elif isinstance(value, Tensor) and name.endswith("_ids") and TOKENS.search(name):
            value.masked_fill_(torch.isin(value, value.new_tensor(list(placeholders))), text_id)
    return piece
