"""What would make rows that start alike get different results there."""

from __future__ import annotations

from torch import Tensor, nn
from torch.nn.functional import pad

from ringattn_nn.hf.enable.adapter import Adapter
from ringattn_nn.hf.enable.foreign import foreign_code
from ringattn_nn.hf.enable.sharded_call import ShardedCall
from ringattn_nn.hf.probe.traits import Traits
from ringattn_nn.noise import has_dropout_on


def why_inexact(adapter: Adapter, traits: Traits, call: ShardedCall) -> str | None:
    """Why this call of the decoder cannot share prefixes. None if it can."""
    mask, decoder = call.batch("sharing prefixes"), adapter.decoder
    batch = mask.whole
    has_neftune = decoder.training and hasattr(decoder.get_input_embeddings(), "neftune_noise_alpha")
    if traits.draws_noise or has_dropout_on(decoder) or has_neftune:
        return "dropout or other noise is on, which each row must get its own of"
    if not traits.is_plainly_causal or batch.dense is not None or adapter.entries[-1].has_pooler:
        return "the attention mask is not a causal one, with or without a window"
    if adapter.has_indexers:
        return "an indexer chooses the keys"
    if traits.counts_in is not None:
        return f"{traits.counts_in} counts the tokens"
    others = [name for entry in adapter.entries for name in entry.extra_inputs(batch.items)]
    others += [name for name, tensor in batch.per_token().items() if tensor.is_floating_point()]
    if others := others + ["adapter_names"] * ("adapter_names" in batch.items):
        return f"the batch has {others[0]}, so its token ids do not tell which rows are alike"
    if mask.is_padded and mask.documents is not None:
        return "the batch has both padding and packed documents"
    if call.padding_is_read and call.averages_unseen and has_blind_queries(adapter, mask.real):
        return "eager attention spreads a query at padding over its whole row; load the model with sdpa"
    reason = why_own_code_forbids(decoder) if traits.has_foreign_code else None
    return (reason or "another rank has a hook or forward of its own") if call.on_any_rank(bool(reason)) else None


def why_own_code_forbids(decoder: nn.Module) -> str | None:
    """No trial could clear it: at any step it may keep activations, take their mean or clip their gradients."""
    own = next((code for code in foreign_code(decoder) if code.kind != "loss_function"), None)
    return own and f"{own.module_name or 'the decoder'} has a {own.kind} of its own, which expects to see the rows"


def has_blind_queries(adapter: Adapter, real: Tensor) -> bool:
    """Whether some query at padding may see no key, and have no sink either."""
    config = adapter.decoder.config
    if any(getattr(module, "sinks", None) is not None for module in adapter.decoder.modules()):
        return False
    if getattr(config, "attention_chunk_size", None):
        return True
    window = min(getattr(config, "sliding_window", None) or real.shape[1], real.shape[1])
    keys_before = pad(real.cumsum(1), (window, 0))
    return bool((keys_before[:, window:] == keys_before[:, :-window]).any())
