"""What `ringattn-nn finetune`, `evaluate` and `generate` do, for Python. See docs/command.md."""

from __future__ import annotations

import importlib
import importlib.util
from typing import TYPE_CHECKING, Any

from ringattn_nn.finetune.options import EvaluateOptions, FinetuneOptions, GenerateOptions

if TYPE_CHECKING:
    from ringattn_nn.finetune.data.rows import Counts
    from ringattn_nn.finetune.evaluation import Evaluation, evaluate
    from ringattn_nn.finetune.generation import generate
    from ringattn_nn.finetune.job import Outcome, finetune
    from ringattn_nn.finetune.preview import dry_run

__all__ = [
    "Counts",
    "EvaluateOptions",
    "Evaluation",
    "FinetuneOptions",
    "GenerateOptions",
    "Outcome",
    "dry_run",
    "evaluate",
    "finetune",
    "generate",
]

_MODULES = {
    "Counts": "data.rows",
    "Evaluation": "evaluation",
    "Outcome": "job",
    "dry_run": "preview",
    "evaluate": "evaluation",
    "finetune": "job",
    "generate": "generation",
}
_NEEDED_PACKAGES = ("transformers", "accelerate", "datasets", "matplotlib", "tqdm")


def require_packages(*more: str) -> None:
    if missing := [name for name in (*_NEEDED_PACKAGES, *more) if importlib.util.find_spec(name) is None]:
        raise ImportError(f"this needs {', '.join(missing)}: pip install 'ringattn_nn[hf]'")


def __getattr__(name: str) -> Any:
    # transformers takes seconds to import, which `--help` and a refusal should not.
    if name in _MODULES:
        require_packages()
        return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
