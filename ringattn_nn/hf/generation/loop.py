"""`generate`: transformers' own loop, over a forward pass that fills a `ShardedCache`."""

from __future__ import annotations

import copy
from contextlib import closing
from numbers import Integral
from typing import Any

from torch import Tensor, nn
from transformers import GenerationConfig, LogitsProcessorList, MaxTimeCriteria, StoppingCriteriaList
from transformers.generation import GenerateDecoderOnlyOutput

from ringattn_nn.comm.agreement import agree, fingerprint
from ringattn_nn.exactness import replaced
from ringattn_nn.hf.enable.adapter import Adapter, degrees, require_adapter
from ringattn_nn.hf.enable.hook_watch import HookWatch
from ringattn_nn.hf.enable.support import CACHE_KEYWORDS, check_model, transformers_model
from ringattn_nn.hf.enable.swaps import StandIn
from ringattn_nn.hf.generation.cache import ShardedCache
from ringattn_nn.hf.generation.consensus import FollowFirstRank, own_generator_kept, shared_criteria
from ringattn_nn.hf.generation.forward import CachedForward, Generation, RunAhead
from ringattn_nn.hf.generation.graphs import StepGraph, why_no_graph
from ringattn_nn.hf.generation.origin import drop_if_stale, inputs_origin, model_origin
from ringattn_nn.hf.probe.traits import Traits
from ringattn_nn.hf.upstream import vocabulary_of
from ringattn_nn.noise import has_dropout_on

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


def generate(model: nn.Module, input_ids: Tensor, **options: Any) -> Tensor | GenerateDecoderOnlyOutput:
    """`model.generate` for an enabled model, with the cache sharded. All ranks pass the same, and get the same.

    Args:
        model: an enabled causal language model, or a peft wrapper around one.
        input_ids: `[batch, tokens]`, the whole conversation, padded on the left.
        options: those of `model.generate`, for greedy search and sampling. `prefill_chunk_size` bounds the tokens of
            one forward pass, over all ranks. A `ShardedCache` as `past_key_values` keeps the keys for a later turn.
            `disable_compile=True` decodes without a CUDA graph.

    Returns:
        `[batch * num_return_sequences, tokens + new tokens]`, or with `return_dict_in_generate` transformers' output.
    """
    adapter = require_adapter(model)
    config = adapter.config
    inner: Any = transformers_model(model)
    wrappers_config = vars(model).get("generation_config", inner.generation_config)  # peft's may have its own
    given = [cache for name in CACHE_KEYWORDS if (cache := options.pop(name, None)) is not None]
    cache = given[0] if given else ShardedCache(config)

    def describe() -> dict[str, object]:
        check_model(model, inner)  # peft may have wrapped it since it was enabled
        _check_prompt(input_ids, options.get("attention_mask"), vocabulary_of(inner.get_input_embeddings()))
        if not isinstance(cache, ShardedCache) or degrees(cache.config) != degrees(config):
            raise ValueError(f"past_key_values is {cache!r:.80}; it must be a ShardedCache for {config!r}")
        settings = _checked_settings(wrappers_config, options)
        tensors = {name: fingerprint(value) for name, value in settings.items() if isinstance(value, Tensor)}
        plain = {name: value for name, value in settings.items() if _is_plain(value)}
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
    findings = adapter.examine(0, inner.device, input_ids.shape, with_head=False)
    _check_numbering(adapter, findings, options.get("attention_mask"))
    hooks, inputs = HookWatch(inner), inputs_origin(adapter, input_ids, options)
    drop_if_stale(cache, model, inputs, hooks.has_altered)
    graph = StepGraph(
        config, "disable_compile is set" if settings.get("disable_compile") else why_no_graph(inner, config)
    )
    new_tokens = settings.get("max_new_tokens") or (settings.get("max_length") or 0) - input_ids.shape[1]
    may_share = not (findings.draws_noise or has_dropout_on(inner) or hooks.has_own_forward or adapter.has_indexers)
    generation = Generation(settings.get("prefill_chunk_size"), new_tokens, may_share, hooks, graph)
    forward = CachedForward(adapter, cache, generation)
    options["stopping_criteria"].append(RunAhead(forward))
    with (
        replaced(inner, generation_config=wrappers_config),
        StandIn(inner, forward),
        own_generator_kept(config, input_ids.device),
        hooks.watching(),
        closing(graph),
    ):
        result = inner.generate(input_ids, **_overridden(options))
    forward.finish()
    if (given or not isinstance(result, Tensor)) and not hooks.has_altered:
        cache.origin |= inputs | model_origin(model)
    for name in CACHE_KEYWORDS:
        if not isinstance(result, Tensor) and name in result:
            result[name] = cache
    return result


def _check_numbering(adapter: Adapter, traits: Traits, mask: Tensor | None) -> None:
    """transformers makes positions only for a forward that names them. The cache counts real tokens, from 0."""
    if "position_ids" in adapter.entries[0].parameters or "position_ids" not in adapter.entries[-1].parameters:
        return
    numbering, sees_distances = traits.numbering, traits.only_rotates and not adapter.rope.modules
    padding_matters = mask is not None and ((mask[:, :-1] > mask[:, 1:]).any() if sees_distances else not mask.all())
    if numbering is None or numbering.first or (padding_matters and not numbering.skips_masked):
        raise ValueError(
            f"{type(adapter.model).__name__} names no position_ids, and so does not count a prompt's real tokens from "
            "0, as a ShardedCache does; give it prompts without padding, or name position_ids in its forward"
        )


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
