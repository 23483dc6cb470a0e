"""Sequence parallelism for HuggingFace causal language models. See docs/finetuning.md."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

try:
    import transformers  # noqa: F401
except ImportError as error:
    raise ImportError("ringattn_nn.hf needs transformers: pip install 'ringattn_nn[hf]'") from error

from ringattn_nn.exactness import Verification
from ringattn_nn.hf.enable.adapter import disable, enable
from ringattn_nn.hf.enable.batch import count_targets, shard_batch
from ringattn_nn.hf.generation.cache import ShardedCache
from ringattn_nn.hf.generation.loop import generate
from ringattn_nn.hf.loss.chunked import backward
from ringattn_nn.hf.probe.verification import verify
from ringattn_nn.hf.trainers.logprobs import token_logprobs

if TYPE_CHECKING:
    from ringattn_nn.hf.trainers.loader import data_loader
    from ringattn_nn.hf.trainers.trainer import SPTrainer, sequence_parallel

__all__ = [
    "SPTrainer",
    "ShardedCache",
    "Verification",
    "backward",
    "count_targets",
    "data_loader",
    "disable",
    "enable",
    "generate",
    "sequence_parallel",
    "shard_batch",
    "token_logprobs",
    "verify",
]

# transformers.Trainer takes seconds to import, and a plain training loop has no use for it.
_IMPORTED_ON_USE = {"SPTrainer": "trainer", "sequence_parallel": "trainer", "data_loader": "loader"}


def __getattr__(name: str) -> Any:
    if name in _IMPORTED_ON_USE:
        return getattr(importlib.import_module(f"ringattn_nn.hf.trainers.{_IMPORTED_ON_USE[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
