"""Attention layers that choose their keys with an indexer, or pool them: their wrappers and their masks."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from ringattn_nn.attention.merging import merge
from ringattn_nn.exactness import replaced
from ringattn_nn.hf import upstream
from ringattn_nn.hf.enable.attention import NAME_PREFIX
from ringattn_nn.hf.enable.call import Call, LayerMask, call_among
from ringattn_nn.hf.enable.patterns import CAUSAL
from ringattn_nn.hf.enable.support import parameter_names
from ringattn_nn.hf.enable.swaps import ForwardWrapper, functions_swapped, names_in
from ringattn_nn.hf.layers.indexers import Indexer, map_tensors
from ringattn_nn.hf.layers.pooled import PooledKeys
from ringattn_nn.hf.layers.rope import goes_by_length
from ringattn_nn.modules import HybridSPAttention


def wrap_indexed_layers(decoder: nn.Module) -> list[ForwardWrapper]:
    """Install the wrappers of all such layers and of their parts, and return them."""
    wrappers: list[ForwardWrapper] = []
    for layer in decoder.modules():
        compressor = getattr(layer, "compressor", None)
        if upstream.TOPK_MASK in names_in(layer):
            wrappers.append(IndexedForward(layer))
        elif isinstance(compressor, nn.Module) and names_in(compressor) & set(upstream.INDEX_KEY_FUNCTIONS):
            wrappers += [PoolingForward(layer), CompressorForward(layer := compressor)]
        else:
            continue
        if isinstance(indexer := getattr(layer, "indexer", None), nn.Module):
            wrappers.append(IndexerForward(indexer))
    for name in upstream.INDEXED_ATTENTION if wrappers else ():
        name.checked()
    return wrappers


def compression_mask(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Stands in for `create_compression_mask`."""
    call = call_among(args, kwargs)
    return stock(*args, **kwargs) if call is None else CompressionMask(call, None)


class CompressionMask(LayerMask):
    """In place of the counts of real tokens that indexers take."""

    def __getitem__(self, index: Any) -> Tensor:
        """DeepSeek V4 makes its default positions from them."""
        return self.call.real.cumsum(1)[index]


class ChosenKeys(LayerMask):
    """In place of the mask of an indexer's choice: `[batch, tokens, k]`, or with groups of heads before the tokens."""

    STANDS_FOR = ("indices", "block_indices")

    def __init__(self, call: Call, indices: Tensor) -> None:
        super().__init__(call, CAUSAL)
        self.indices = indices

    def repeat_interleave(self, heads: int, dim: int) -> ChosenKeys:
        """From groups to their heads."""
        return self

    def attend(self, attention: HybridSPAttention, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> Tensor:
        if self.indices.ndim == 3:
            return self.call.attend_to_chosen(attention, q, k, v, sinks, self.indices)
        count = self.indices.shape[1]
        parts = *(x.chunk(count, 2) for x in (q, k, v)), [None] * count if sinks is None else sinks.chunk(count)
        groups = zip(*parts, self.indices.unbind(1), strict=True)
        return torch.cat([self.call.attend_to_chosen(attention, *group) for group in groups], 2)


class WindowAndPooledKeys(LayerMask):
    """In place of both masks of a layer that pools. Its compressor leaves its results here, and returns empty ones."""

    dtype = torch.float32
    pooled: PooledKeys
    indices: Tensor | None = None

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.cat and isinstance(args[0][0], cls) and not any(part.numel() for part in args[0][1:]):
            return args[0][0]
        raise ValueError(cls.UNREADABLE)

    def attend(self, attention: HybridSPAttention, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> Tensor:
        assert self.pattern is not None
        in_window = self.call.attend_with_lse(attention, self.pattern, q, k, v, sinks)
        return merge(in_window, self.pooled.attend(attention, q, self.indices))[0]


class UnderName:
    """A model's config, for code that acts on the name of the attention implementation."""

    def __init__(self, config: Any, name: str | None = None) -> None:
        self.config, attribute = config, upstream.ATTENTION_NAME.checked()
        setattr(self, attribute, name or getattr(config, attribute).removeprefix(NAME_PREFIX))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.config, name)


class IndexedForward(ForwardWrapper):
    """For an attention layer that turns indices into a mask."""

    @torch.compiler.disable(recursive=False)
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = call_among(args, kwargs)

        def mask_of(stock: Callable[..., Any], config: Any, topk_indices: Tensor, *args: Any, **kwargs: Any) -> Any:
            if call is None:
                return stock(UnderName(config), topk_indices, *args, **kwargs)
            return ChosenKeys(call, topk_indices)

        with functions_swapped(self.module, {upstream.TOPK_MASK: mask_of}):
            return self.stock(*args, **kwargs)


class IndexerForward(ForwardWrapper):
    """Has the call run the indexer, for the queries of this rank."""

    @torch.compiler.disable
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call, config = call_among(args, kwargs), vars(self.module).get("config")
        # Under any name but sdpa and eager, MiniMax's indexer leaves the tokens to a kernel of its own.
        name = None if call is None else "sdpa"
        with nullcontext() if config is None else replaced(self.module, config=UnderName(config, name)):
            if call is None:
                return self.stock(*args, **kwargs)
            return map_tensors(call.choose(indexer_of(self, args, kwargs)), lambda indices: indices.movedim(1, -2))


class PoolingForward(ForwardWrapper):
    """For an attention layer that appends pooled keys to those of its window."""

    @torch.compiler.disable(recursive=False)
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        arguments = dict(zip(parameter_names(self.module), args, strict=False)) | kwargs
        masks = arguments["attention_mask"]
        if isinstance(masks, dict) and isinstance(window := masks.get("sliding_attention"), LayerMask):
            arguments["attention_mask"] = dict.fromkeys(masks, WindowAndPooledKeys(window.call, window.pattern))
        return self.stock(**arguments)


class CompressorForward(ForwardWrapper):
    """Has the call pool the keys, and leaves them with the mask."""

    @torch.compiler.disable
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        mask = next((value for value in (*args, *kwargs.values()) if isinstance(value, WindowAndPooledKeys)), None)
        if mask is None:
            return self.stock(*args, **kwargs)
        compressor, indexer = indexer_of(self, args, kwargs), getattr(self.module, "indexer", None)
        mask.pooled = mask.call.pool(compressor)
        mask.indices = None if indexer is None else indexer(*args, **kwargs)
        no_keys = mask.pooled.keys.detach()[:, :0].transpose(1, 2)
        return no_keys, no_keys.new_zeros((*compressor.shape, 0), dtype=torch.bool)


def indexer_of(wrapper: ForwardWrapper, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Indexer:
    """That call of the wrapped indexer or compressor."""
    module = wrapper.module
    if upstream.gathers_weights_inside(module):
        raise ValueError(
            f"the ranks run {type(module).__name__} unequally often, so its parts cannot gather their own weights, as "
            "under ZeRO-3; use FSDP2 on whole layers"
        )
    if any(map(goes_by_length, module.modules())):
        raise ValueError(f"{type(module).__name__} runs in chunks, and so takes no RoPE that depends on the length")
    return Indexer(module, wrapper.stock, dict(zip(parameter_names(module), args, strict=False)) | kwargs)
