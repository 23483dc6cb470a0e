"""One forward pass on a shard, and the masks that carry it to the model's layers.

The layers get the call among their arguments, so activation checkpointing finds it again in the backward pass. None of
these is a dataclass, because FSDP2's mixed precision copies those.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from typing import Any, NoReturn

from torch import Tensor

from ringattn_nn.config import SPConfig
from ringattn_nn.hf.enable.patterns import Pattern, has_overlay, read_pattern
from ringattn_nn.hf.layers.indexers import Indexer
from ringattn_nn.hf.layers.pooled import PooledKeys
from ringattn_nn.hf.layers.scans import Scan
from ringattn_nn.modules import HybridSPAttention

NO_INDEXERS = "this kind of call takes no layer with an indexer or with pooled keys"


class Call(ABC):
    """What layers ask for where they need more than their own tokens. Training, generation and the probe answer."""

    config: SPConfig
    real: Tensor  # `[batch, seq_len]`: the attention mask of the whole sequence
    keywords: Collection[str] = ()  # the caller's, which the model passes on to every layer
    sharded_inputs: Collection[str] = ()  # besides the tokens; a mask made from one would know only a shard
    has_attended = False  # from here on, an `arange` within a layer is attention's and not the layer's

    def pattern(self, request: Mapping[str, Any]) -> Pattern:
        if self.sharded_inputs and has_overlay(request):
            names = ", ".join(self.sharded_inputs)
            raise ValueError(f"the text layers build a custom attention mask from {names}, which cannot be sharded")
        return read_pattern(request, *self.real.shape)

    @abstractmethod
    def attend(
        self, attention: HybridSPAttention, pattern: Pattern, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None
    ) -> Tensor:
        """`attention` has the pattern's `causal` and `window`. The tensors are `[batch, tokens, heads, head_dim]`."""

    @abstractmethod
    def scan(self, scan: Scan) -> Tensor:
        """The scan's output for this rank's tokens."""

    @abstractmethod
    def local_mask(self) -> Tensor | None:
        """`[batch, tokens]`, false at this rank's padding and spare slots. None if there are none."""

    @abstractmethod
    def token_counts(self) -> Tensor:
        """`[batch or 1, tokens]`: what `arange` over an unsharded document gives for this rank's tokens."""

    def choose(self, indexer: Indexer) -> Any:
        """What `Indexer.choose` gives for this rank's queries."""
        raise ValueError(NO_INDEXERS)

    def attend_to_chosen(
        self, attention: HybridSPAttention, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, indices: Tensor
    ) -> Tensor:
        """As `attend`, to the keys that `choose` has named in `[batch, tokens, k]`."""
        raise ValueError(NO_INDEXERS)

    def pool(self, compressor: Indexer) -> PooledKeys:
        """The pooled keys of the documents in which this rank has queries."""
        raise ValueError(NO_INDEXERS)

    def attend_with_lse(
        self, attention: HybridSPAttention, pattern: Pattern, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """As `attend`, for a result that is merged with that of pooled keys."""
        raise ValueError(NO_INDEXERS)

    def run_decoder(self, forward: Callable[..., Any], arguments: dict[str, Any]) -> Any:
        return forward(**arguments)

    def whole(self, hidden: Tensor) -> Tensor:
        """Every rank's tokens, for a pooler."""
        return hidden

    def check_eager(  # noqa: B027
        self, eager: Callable[..., Any], query: Tensor, key: Tensor, value: Tensor, options: Mapping[str, Any]
    ) -> None:
        """Only the probe looks at a layer's eager attention."""


class CallMask:
    """The `attention_mask` that the model gets. To code that reads it, it is the mask of the whole sequence."""

    def __init__(self, call: Call) -> None:
        self.call = call
        self.ndim, self.shape = 2, call.real.shape
        self.was_read = False

    def read(self) -> Tensor:
        self.was_read = True
        return self.call.real.long()

    def to(self, *args: Any, **kwargs: Any) -> CallMask:
        return self

    view = to  # GPT-2 flattens its mask first

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(self.read(), name)

    def __getitem__(self, index: Any) -> Tensor:
        return self.read()[index]

    def __eq__(self, other: Any) -> Any:
        return self.read() == other

    def __ne__(self, other: Any) -> Any:
        return self.read() != other

    __hash__ = object.__hash__

    @classmethod
    def __torch_function__(cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def read(value: Any) -> Any:
            if type(value) in (list, tuple):
                return type(value)(map(read, value))
            return value.read() if isinstance(value, cls) else value

        return function(*read(args), **{name: read(value) for name, value in (kwargs or {}).items()})


class LayerMask:
    """What a layer gets in place of a `[batch, 1, queries, keys]` mask. A layer that scans gets one with no pattern."""

    UNREADABLE = "a layer reads or changes its attention mask outside AttentionInterface, where no such tensor exists"
    STANDS_FOR: tuple[str, ...] = ()  # arguments of the attention function that say what this mask says

    def __init__(self, call: Call, pattern: Pattern | None) -> None:
        self.call, self.pattern = call, pattern

    def attend(self, attention: HybridSPAttention, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> Tensor:
        assert self.pattern is not None
        return self.call.attend(attention, self.pattern, q, k, v, sinks)

    def to(self, *args: Any, **kwargs: Any) -> LayerMask:
        return self

    def __getitem__(self, index: Any) -> Any:
        everything = (Ellipsis, slice(None), slice(0, None))
        if isinstance(index, tuple) and all(not isinstance(part, Tensor) and part in everything for part in index):
            return self
        raise ValueError(self.UNREADABLE)

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(self.UNREADABLE)

    @classmethod
    def __torch_function__(cls, *args: Any, **kwargs: Any) -> Any:
        raise ValueError(cls.UNREADABLE)


class PaddingMask(LayerMask):
    """In place of the `[batch, tokens]` mask of the layers that scan."""

    def __init__(self, call: Call) -> None:
        super().__init__(call, None)

    def bool(self) -> Tensor:
        mask = self.call.local_mask()
        return self.call.real.new_ones(()) if mask is None else mask


def call_among(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Call | None:
    """The call that a layer's arguments belong to."""
    return next((value.call for value in (*args, *kwargs.values()) if isinstance(value, (CallMask, LayerMask))), None)
