"""What a cache's keys depend on besides their tokens. If any of it has changed, they are computed again."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ringattn_nn.comm.agreement import fingerprint
from ringattn_nn.exactness import tensors_in
from ringattn_nn.hf.enable.adapter import Adapter
from ringattn_nn.hf.enable.support import decoder_of, transformers_model
from ringattn_nn.hf.generation.cache import ShardedCache


def drop_if_stale(cache: ShardedCache, model: nn.Module, inputs: Mapping[str, object], is_stale: bool) -> None:
    """Afterwards the cache vouches for no model, until a generation that ends well says so again."""
    if cache.get_seq_length():
        now = {**inputs, **model_origin(model)}
        if cache.origin.get("architecture", now["architecture"]) != now["architecture"]:
            raise ValueError("past_key_values was filled by another model")
        is_stale |= any(cache.origin.get(name) != value for name, value in now.items())
        if b"\1" in cache.config.all_gather_bytes(bytes([is_stale]), "checking the cache"):
            cache.reset()
    cache.origin.pop("weights", None)


def model_origin(model: nn.Module) -> dict[str, object]:
    """Equal for two models only if they compute the same keys."""
    inner = transformers_model(model)
    config, device = decoder_of(inner).config, inner.device.type
    # peft keeps which adapters are on, and their scales, in plain attributes.
    attributes = [[item for item in vars(module).items() if is_plain(item[1])] for module in model.modules()]
    settings = repr(
        (attributes, inner.config.to_dict(), torch.is_autocast_enabled(device), torch.get_autocast_dtype(device))
    )
    return {
        "architecture": (config.model_type, getattr(config, "num_hidden_layers", None)),
        "settings": hashlib.blake2b(settings.encode()).hexdigest(),
        "storage": (inner.device, inner.dtype),
        "weights": weights_checksum(model),
    }


def is_plain(value: object) -> bool:
    """Whether its `repr` shows all of it."""
    if isinstance(value, (list, tuple, set, dict)):
        return bool(value) and all(map(is_plain, value.values() if isinstance(value, dict) else value))
    return isinstance(value, (bool, int, float, str))


@torch.no_grad()
def weights_checksum(model: nn.Module) -> list[str]:
    """Reads every weight twice, as two tokens do. Version counters would miss `.data` and fused optimizers."""
    sums: dict[torch.device, list[Tensor]] = {}
    for tensor in (*model.parameters(), *model.buffers()):
        tensor = tensor.to_local() if hasattr(tensor, "to_local") else tensor.data
        if tensor.is_meta or not tensor.numel():
            continue
        tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
        matrix = torch.atleast_2d(tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor).flatten(0, -2)
        sums.setdefault(matrix.device, []).extend(matrix.sum(dim, dtype=torch.float32) for dim in (0, 1))
    return [fingerprint(torch.cat(on_device)) for on_device in sums.values()]


def inputs_origin(adapter: Adapter, input_ids: Tensor, options: Mapping[str, Any]) -> dict[str, object]:
    """Images and token types, described so that more text after them changes nothing."""
    mask = options.get("attention_mask")
    real = torch.ones_like(input_ids, dtype=torch.bool).cpu() if mask is None else mask.cpu() != 0

    def describe(tensor: Tensor) -> str:
        if tensor.shape != real.shape:
            return fingerprint(tensor)
        rows, columns = (tensor.cpu() * real).nonzero().unbind(1)
        return fingerprint(torch.stack([rows, real.cumsum(1)[rows, columns], tensor.cpu()[rows, columns]]))

    extras = {name: list(map(describe, tensors_in(options[name]))) for name in adapter.entries[0].extra_inputs(options)}
    # A layer that numbers its tokens itself counts padding too.
    return {"inputs": extras, "padding": fingerprint((~real).nonzero()) if adapter.counting_layers() else ""}
