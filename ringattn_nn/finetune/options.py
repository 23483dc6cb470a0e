"""The options of the three jobs. Each field is the command's flag of the same name."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields
from numbers import Integral, Real
from pathlib import Path

CHOICES = {
    "dtype": ("fp32", "bf16"),
    "rope_scaling": ("yarn", "linear"),
    "text_unit": ("line", "paragraph", "file"),
    "quoting": ("csv", "none"),
    "train_on": ("all", "assistant"),
    "schedule": ("linear", "cosine", "constant"),
}
COUNTS = (
    *("ring", "ulysses", "mlp_slice", "seq_len", "save_every", "eval_every", "steps", "batch_size", "accumulate"),
    *("max_new_tokens", "prefill_chunk"),
)
ABOVE_ZERO = ("timeout", "rope_factor", "rope_theta", "eval_share", "epochs", "lr")
FROM_ZERO = ("warmup", "weight_decay", "temperature")
LISTS = ("data", "eval_data", "report_to", "models", "files", "encoding")
SEED_BITS = 32  # NumPy takes no more
FULL_LEARNING_RATE, LORA_LEARNING_RATE = 2e-5, 2e-4
DEFAULT_LORA_RANK = 16


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


@dataclass(kw_only=True)
class ModelOptions:
    """How a model is changed as it loads, and how it is spread over the ranks."""

    rope_scaling: str | None = None
    rope_factor: float | None = None
    rope_theta: float | None = None
    chat_template: str | Path | None = None  # a Jinja file
    ring: int | None = None
    ulysses: int = 1
    mlp_slice: int | None = None
    dtype: str | None = None
    backend: str = "auto"
    device: str | None = None
    timeout: float | None = None

    def __post_init__(self) -> None:
        for name in (field.name for field in fields(self)):
            value = getattr(self, name)
            if name in LISTS and isinstance(value, str | Path):
                setattr(self, name, [value])
            elif value is not None and (wanted := what_is_wanted(name, value)):
                raise ValueError(f"{flag(name)} must be {wanted}, got {value!r}")
        if self.rope_factor is not None and (self.rope_scaling is None or self.rope_factor <= 1):
            raise ValueError("--rope-factor must be above 1, and needs --rope-scaling yarn or linear")


def what_is_wanted(name: str, value: object) -> str | None:
    """None if the value will do."""
    number = float(value) if isinstance(value, Real) and math.isfinite(value) else -1.0
    if name in CHOICES and value not in CHOICES[name]:
        return f"one of {', '.join(CHOICES[name])}"
    if (name in COUNTS or (name == "lora" and value is not False)) and not (
        isinstance(value, Integral) and number >= 1
    ):
        return "a whole number from 1"
    if name == "seq_len" and number < 2:
        return "at least 2, as one token predicts the next"
    if name == "seed" and not (isinstance(value, Integral) and 0 <= number < 2**SEED_BITS):
        return f"from 0 to 2**{SEED_BITS} - 1"
    if name in ABOVE_ZERO and number <= 0:
        return "a number above 0"
    if name in FROM_ZERO and number < 0:
        return "a number from 0"
    if name == "eval_share" and number >= 1:
        return "a share below 1, such as 0.05"
    if name == "warmup" and number > 1 and number % 1:
        return "a share below 1, or a whole number of steps"
    return "at least one name" if name in ("data", "models") and not value else None


@dataclass(kw_only=True)
class DataOptions(ModelOptions):
    data: Sequence[str | Path]
    split: str | None = None
    subset: str | None = None
    column: str | None = None
    text_unit: str | None = None
    encoding: Sequence[str] = ()
    quoting: str | None = None
    train_on: str | None = None


@dataclass(kw_only=True)
class FinetuneOptions(DataOptions):
    model: str | Path
    output: str | Path | None = None  # a dry run needs none
    seq_len: int = 4096
    eval_data: Sequence[str | Path] | None = None
    eval_split: str | None = None
    eval_share: float | None = None
    eval_every: int | None = None
    resume: bool = False
    overwrite: bool = False
    save_every: int = 100
    no_checkpoints: bool = False
    merge: bool = False
    report_to: Sequence[str] = ()
    steps: int | None = None
    epochs: float = 1.0
    batch_size: int = 1
    accumulate: int = 1
    lr: float | None = None
    warmup: float = 0.03
    schedule: str = "linear"
    weight_decay: float = 0.0
    lora: int | bool | None = None  # a rank, or True for the default
    seed: int = 0
    verify: bool = False
    fsdp: bool = False
    activation_checkpointing: bool = False
    keep_attention: bool = False
    offload: bool = False
    liger: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self.activation_checkpointing |= self.keep_attention or self.offload
        has_eval = self.eval_data or self.eval_split or self.eval_share
        refusals = {
            "--resume and --overwrite exclude each other": self.resume and self.overwrite,
            "--merge needs --lora: a run without it saves a whole model anyway": self.merge and not self.lora,
            "--eval-share excludes --eval-data and --eval-split": self.eval_share
            and (self.eval_data or self.eval_split),
            "--eval-every needs --eval-data, --eval-split or --eval-share": self.eval_every and not has_eval,
        }
        for refusal, applies in refusals.items():
            if applies:
                raise ValueError(refusal)

    @property
    def learning_rate(self) -> float:
        return self.lr or (LORA_LEARNING_RATE if self.lora else FULL_LEARNING_RATE)


@dataclass(kw_only=True)
class EvaluateOptions(DataOptions):
    models: Sequence[str | Path]
    output: str | Path | None = None  # a folder or a .png file; None writes nothing
    seq_len: int | None = None  # by default the longest context among the models


@dataclass(kw_only=True)
class GenerateOptions(ModelOptions):
    model: str | Path
    prompt: str
    files: Sequence[str | Path] = ()
    encoding: Sequence[str] = ()
    max_new_tokens: int = 256
    temperature: float = 0.0
    seed: int = 0
    prefill_chunk: int = 8192
