"""A block's arguments, and the ways in which their tensors might line up with its tokens."""

from __future__ import annotations

import functools
import inspect
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ringattn_nn.diffusion.layouts import Layout
from ringattn_nn.diffusion.shards import Span
from ringattn_nn.diffusion.upstream import tree_flatten, tree_unflatten

PLAIN = (type(None), bool, int, float, str, torch.dtype, torch.device, torch.Size)
PROMPT_WORDS = ("encoder", "text", "txt", "context", "audio")
MOST_GUESSES = 200
Spans = tuple[Span | None, ...]


class Arguments:
    """Flattened. `stream` is the place of the hidden states among the leaves. If there are none, `tokens` is 0."""

    def __init__(self, block: nn.Module, layout: Layout, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.leaves, self.structure = tree_flatten((args, kwargs))
        names = [
            *itertools.islice(itertools.chain(_positional(type(block).forward), itertools.repeat("args")), len(args))
        ]
        counts = [len(tree_flatten(value)[0]) for value in (*args, *kwargs.values())]
        self.names = [name for name, count in zip([*names, *kwargs], counts, strict=True) for _ in range(count)]
        self.shapes = [leaf.shape if isinstance(leaf, Tensor) else None for leaf in self.leaves]
        self.layout, self.dim = layout, layout.token_dim
        places = [
            place
            for place, shape in enumerate(self.shapes)
            if shape and len(shape) >= -self.dim and self.leaves[place].is_floating_point()
        ]
        self.stream = min(places, key=lambda place: self.names[place] != layout.stream, default=0)
        self.tokens = self.leaves[self.stream].shape[self.dim] if places else 0

    def signature(self) -> tuple[Any, ...]:
        """All that the probe's findings may depend on."""
        return self.structure, tuple(
            (shape, leaf.dtype) if shape is not None else leaf if isinstance(leaf, int | str) else type(leaf)
            for leaf, shape in zip(self.leaves, self.shapes, strict=True)
        )

    def rebuilt(self, leaves: Sequence[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return tree_unflatten(leaves, self.structure)

    def is_mask(self, place: int) -> bool:
        return "mask" in self.names[place] or self.leaves[place].dtype == torch.bool

    def recounted(self, place: int, leaf: Any, leading: Callable[[int], int], rows: int) -> Any:
        """The argument for a part of `rows` tokens. `leading(n)` is how many of those are among the whole's first n."""
        name = self.names[place]
        if isinstance(leaf, int) and name == self.layout.leading_count:
            return leading(leaf)
        if isinstance(leaf, int) and name == self.layout.trailing_count:
            return rows - leading(self.tokens - leaf)
        return leaf

    def guesses(self) -> Iterator[Spans]:
        """A span or None for each leaf, likeliest first. Sizes cannot tell: a prompt may be as long as a video."""
        options = [self._options(place) for place in range(len(self.leaves))]
        open_places = [place for place, choices in enumerate(options) if len(choices) > 1]

        def every_guess() -> Iterator[Spans]:
            for count in range(len(open_places) + 1):
                for places in itertools.combinations(open_places, count):
                    chosen = (choices[1:] if at in places else choices[:1] for at, choices in enumerate(options))
                    yield from itertools.product(*chosen)

        return itertools.islice(every_guess(), MOST_GUESSES)

    def _options(self, place: int) -> list[Span | None]:
        if place == self.stream:
            return [Span(self.dim)]
        if (shape := self.shapes[place]) is None:
            return [None]
        prompts = {other[1] for at, other in enumerate(self.shapes) if other and len(other) > 2 and at != self.stream}
        leaf, is_mask = self.leaves[place], self.is_mask(place)
        has_features = not is_mask and (leaf.is_floating_point() or len(shape) > 2)
        if not (is_mask or is_noise_in_probe(leaf)):  # the probe could not tell which end is the prompt's
            prompts = set()
        is_prompt = any(word in self.names[place] for word in PROMPT_WORDS)
        likely: list[Span | None] = []
        unlikely: list[Span | None] = []
        for dim in range(-len(shape), 0):
            others = shape[dim] - self.tokens
            if others == 0 or others in prompts:
                spans = likely if not is_prompt and (dim < -1 or not has_features) else unlikely
                spans += dict.fromkeys([Span(dim, others, others), Span(dim, 0, others)])
        return [*likely, None, *unlikely]


def is_noise_in_probe(x: Tensor) -> bool:
    """Other tensors may be indices or timesteps, and keep their values."""
    return (x.is_floating_point() or x.dtype.is_complex) and x.dim() > 1


@functools.cache
def _positional(forward: Callable[..., Any]) -> list[str]:
    parameters = list(inspect.signature(forward).parameters.values())[1:]
    return [parameter.name for parameter in parameters if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD]
