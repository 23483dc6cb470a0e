"""`generate`: transformers' own loop, over a forward pass that fills a `ShardedCache`."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Integral
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig, LogitsProcessorList, MaxTimeCriteria, StoppingCriteriaList

from ringattn_nn.agreement import agree, fingerprint
from ringattn_nn.hf.generation.cache import NO_TOKEN, ShardedCache
from ringattn_nn.hf.generation.chunks import CachedMask, chunk_of
from ringattn_nn.hf.generation.consensus import FollowFirstRank, own_generator_kept, shared_criteria
from ringattn_nn.hf.models.adapter import CACHE_KEYWORDS, degrees, require_adapter
from ringattn_nn.hf.models.support import check_model, transformers_model

# Each with the values that leave it switched off.
REFUSED_OPTIONS: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("num_beams", "num_beam_groups", "guidance_scale", "logits_to_keep"), (None, 1)),
    **dict.fromkeys(("output_attentions", "output_hidden_states", "output_router_logits"), (None, False)),
    **dict.fromkeys(("token_healing", "penalty_alpha", "use_mtp"), (None, False)),
    **dict.fromkeys(("assistant_model", "prompt_lookup_num_tokens", "assistant_early_exit", "dola_layers"), (None,)),
    **dict.fromkeys(("constraints", "force_words_ids", "custom_generate", "inputs_embeds", "position_ids"), (None,)),
    "cache_implementation": (None,),
    "use_cache": (None, True),
}
# A checkpoint's own choice of cache is no request of the caller's.
OVERRIDDEN = {"use_cache": True, "cache_implementation": None, "prefill_chunk_size": None, "max_time": None}


def generate(model: nn.Module, input_ids: Tensor, **options: Any) -> Any:
    """`model.generate` for an enabled model, with the cache sharded. All ranks pass the same, and get the same.

    Greedy search and sampling work. `prefill_chunk_size` bounds the tokens per forward pass, over all ranks. For a
    later turn, pass the same `ShardedCache` as `past_key_values`, and the whole conversation as `input_ids`.
    """
    config = require_adapter(model).config
    inner: Any = transformers_model(model)
    wrappers_config = vars(model).get("generation_config", inner.generation_config)  # peft's may have its own
    given = [cache for name in CACHE_KEYWORDS if (cache := options.pop(name, None)) is not None]
    cache = given[0] if given else ShardedCache(config)

    def describe() -> dict[str, object]:
        check_model(model)  # peft may have wrapped it since it was enabled
        _check_prompt(input_ids, options.get("attention_mask"), inner.get_input_embeddings().weight.shape[0])
        if not isinstance(cache, ShardedCache) or degrees(cache.config) != degrees(config):
            raise ValueError(f"past_key_values is {cache!r:.80}; it must be a ShardedCache for {config!r}")
        settings = _checked_settings(wrappers_config, options)
        tensors = {name: fingerprint(each) for name, each in settings.items() if isinstance(each, Tensor)}
        plain = {name: each for name, each in settings.items() if _is_plain(each)}
        return {"input_ids": fingerprint(input_ids), "cached tokens": cache.lengths.tolist(), **tensors, **plain}

    agree(config, "generate", describe)
    settings = _checked_settings(wrappers_config, options)
    criteria = list(options.pop("stopping_criteria", None) or ())
    if settings.get("max_time") is not None:
        criteria.append(MaxTimeCriteria(settings["max_time"]))
    processors = [*(options.pop("logits_processor", None) or ()), FollowFirstRank(config)]
    options |= {
        "logits_processor": LogitsProcessorList(processors),
        "stopping_criteria": StoppingCriteriaList(shared_criteria(config, criteria)),
    }
    forward = CachedForward(inner, cache, settings.get("prefill_chunk_size"))
    with (
        _replaced(inner, forward=forward, generation_config=wrappers_config),
        own_generator_kept(config, input_ids.device),
    ):
        result = inner.generate(input_ids, **_overridden(options))
    for name in CACHE_KEYWORDS:
        if not isinstance(result, Tensor) and name in result:
            result[name] = cache
    return result


class CachedForward:
    """Stands in for the model's forward. The cache that transformers keeps stays empty, so its first call is whole."""

    def __init__(self, model: Any, cache: ShardedCache, chunk_size: int | None) -> None:
        self.model_forward = model.forward
        self.rope = require_adapter(model).rope
        self.cache, self.chunk_size = cache, chunk_size
        self.started = False
        self.__signature__ = inspect.signature(model.forward)  # generate reads it

    def __call__(self, input_ids: Tensor, attention_mask: Tensor | None = None, **call: Any) -> Any:
        stock_caches = {name: call.pop(name) for name in CACHE_KEYWORDS if name in call}
        token_ids = input_ids[:, -1:].cpu() if self.started else self._uncached(input_ids, attention_mask)
        self.started = True
        real = token_ids != NO_TOKEN
        positions = torch.where(real, self.cache.lengths[:, None] + real.cumsum(1) - 1, NO_TOKEN)
        # The last token goes alone. Then all ranks get its logits, and no others are computed.
        last = positions.shape[1] - 1
        step = self.chunk_size or max(last, 1)
        no_logits = call | {"logits_to_keep": input_ids.new_zeros(0, dtype=torch.int64)}
        self.rope.largest = int(positions.max())
        try:
            for first in range(0, last, step):
                columns = slice(first, min(first + step, last))
                self._extend(token_ids[:, columns], positions[:, columns], input_ids.device, no_logits)
            output = self._extend(token_ids[:, last:], positions[:, last:], input_ids.device, call)
        finally:
            self.rope.largest = None
        return type(output)(**{**output, **stock_caches})

    def _uncached(self, input_ids: Tensor, attention_mask: Tensor | None) -> Tensor:
        """The real tokens that the cache lacks, padded on the left."""
        token_ids = input_ids.cpu().long()
        real = torch.ones_like(token_ids, dtype=torch.bool) if attention_mask is None else attention_mask.cpu() != 0
        if not real[:, -1].all():
            raise ValueError("attention_mask ends in padding, from which nothing can be continued; pad on the left")
        rest = self.cache.keep_common_start([row[is_real] for row, is_real in zip(token_ids, real, strict=True)])
        return pad_sequence([row.flip(0) for row in rest], batch_first=True, padding_value=NO_TOKEN).flip(1)

    def _extend(self, token_ids: Tensor, positions: Tensor, device: torch.device, call: dict[str, Any]) -> Any:
        chunk = chunk_of(self.cache, positions, device)
        my_ids, my_positions = (chunk.shard(each).clamp(min=0).to(device) for each in (token_ids, positions))
        mask = CachedMask(chunk, *my_ids.shape)
        output = self.model_forward(
            **call | {"input_ids": my_ids, "position_ids": my_positions, "attention_mask": mask, "use_cache": False}
        )
        self.cache.commit(token_ids, positions, chunk.layers_done)
        return output


@contextmanager
def _replaced(model: nn.Module, **attributes: object) -> Iterator[None]:
    before = {name: getattr(model, name) for name in attributes}
    vars(model).update(attributes)
    try:
        yield
    finally:
        vars(model).update(before)


def _check_prompt(input_ids: Tensor, attention_mask: Tensor | None, vocabulary: int) -> None:
    if not isinstance(input_ids, Tensor) or input_ids.is_floating_point():
        raise TypeError(
            f"input_ids is {getattr(input_ids, 'dtype', type(input_ids).__name__)}; it must be a tensor of ids"
        )
    if input_ids.dim() != 2 or not input_ids.numel():
        raise ValueError(f"input_ids has shape {list(input_ids.shape)}; it must be [batch, tokens], and not empty")
    if (unknown := input_ids[(input_ids < 0) | (input_ids >= vocabulary)]).numel():
        raise ValueError(f"input_ids holds {int(unknown[0])}; the model's token ids are 0 to {vocabulary - 1}")
    if attention_mask is not None and attention_mask.shape != input_ids.shape:
        raise ValueError(
            f"attention_mask has shape {list(attention_mask.shape)}, but input_ids {list(input_ids.shape)}; "
            "both must cover the whole conversation, cached tokens included"
        )


def _is_plain(value: object) -> bool:
    """Whether its text is the same on all ranks that were given the same. An object's shows its address."""
    if isinstance(value, (list, tuple)):
        return bool(value) and all(map(_is_plain, value))
    return isinstance(value, (Integral, float, str))


def _checked_settings(of_model: GenerationConfig, options: dict[str, Any]) -> dict[str, Any]:
    """The options in force: the call's, then its generation_config's, then the model's."""
    defaults = of_model.to_diff_dict() | {"use_cache": None, "cache_implementation": None}
    passed = options.get("generation_config")
    settings = defaults | (passed.to_diff_dict() if isinstance(passed, GenerationConfig) else {}) | options
    for name, switched_off in REFUSED_OPTIONS.items():
        value = settings.get(name)
        if isinstance(value, Tensor) or value not in switched_off:
            raise ValueError(
                f"{name} is not supported by ringattn_nn.hf.generate, which does greedy search and sampling from "
                "token ids over a ShardedCache"
            )
    size = settings.get("prefill_chunk_size")
    if size is not None and (isinstance(size, bool) or not isinstance(size, Integral) or int(size) < 1):
        raise ValueError(f"prefill_chunk_size is {size!r}; it must be a number of tokens from 1, or None")
    return settings


def _overridden(options: dict[str, Any]) -> dict[str, Any]:
    """transformers must not chunk, time or cache on its own."""
    options = options | OVERRIDDEN
    if (passed := options.get("generation_config")) is not None:
        options["generation_config"] = passed = copy.deepcopy(passed)
        passed.update(**OVERRIDDEN)
    return options
