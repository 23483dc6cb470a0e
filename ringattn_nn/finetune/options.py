"""The options of the three jobs. Each field is the command's flag of the same name, which is made from it."""

# ruff: noqa: RUF009  (`option` is `dataclasses.field`)

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from functools import partial
from numbers import Integral, Real
from pathlib import Path
from typing import Any, NamedTuple

from ringattn_nn.comm.startup import DEVICE_TYPES

FULL_LEARNING_RATE, LORA_LEARNING_RATE = 2e-5, 2e-4
DEFAULT_LORA_RANK = 16
SHARDABLE_OPTIMIZERS = ("adamw", "adamw_torch", "sgd", "adagrad", "rmsprop")
OTHER_OPTIMIZERS = ("adafactor", "adamw_8bit", "paged_adamw_8bit", "paged_adamw_32bit", "lion_8bit", "lion_32bit")
ADAPTER_OPTIONS = ("lora_alpha", "lora_dropout", "lora_target_modules")
MODEL_HELP = "a language model or a LoRA adapter: its name on the Hub, or a folder"
ENCODING_HELP = "of files with no byte-order mark, as in cp1252 or 'old*.csv=cp1252'; may be repeated (default: UTF-8)"


class Kind(NamedTuple):
    """The values that an option takes."""

    metavar: str
    parse: Callable[[str], Any] = str
    wanted: str = ""
    accepts: Callable[[Any], bool] = lambda value: True
    nargs: str | int | None = None  # as argparse's: "+" for a list, "?" if the flag alone means True


def whole(wanted: str, least: int, below: float = math.inf) -> Kind:
    return Kind("N", int, wanted, lambda value: isinstance(value, Integral) and least <= int(value) < below)


def number(wanted: str, accepts: Callable[[Any], bool]) -> Kind:
    return Kind("X", float, wanted, lambda value: isinstance(value, Real) and math.isfinite(value) and accepts(value))


def one_of(*choices: str) -> Kind:
    return Kind(f"{{{','.join(choices)}}}", str, f"one of {', '.join(choices)}", choices.__contains__)


NAME, PATH, SWITCH = Kind("NAME"), Kind("PATH"), Kind("")
NAMES, PATHS = Kind("NAME", nargs="+"), Kind("PATH", nargs="+")
SOME = Kind("NAME", str, "at least one name", bool, nargs="+")
TWO_NAMES = Kind("NAME", str, "two names", lambda names: not isinstance(names, str) and len(names) in (0, 2), nargs=2)
COUNT, SEED = whole("a whole number from 1", 1), whole("from 0 to 2**32 - 1", 0, 2**32)  # NumPy takes no more
LENGTH = whole("at least 2, as one token predicts the next", 2)
RANK = COUNT._replace(metavar="RANK", accepts=lambda value: value is False or COUNT.accepts(value), nargs="?")
ABOVE_ZERO, FROM_ZERO = number("a number above 0", lambda x: x > 0), number("a number from 0", lambda x: x >= 0)
SHARE = number("a share below 1, such as 0.05", lambda x: 0 < x < 1)
WARMUP = number("a share below 1, or a whole number of steps", lambda x: 0 <= x < 1 or (x >= 1 and x % 1 == 0))


def option(group: str, kind: Kind, help: str, *aliases: str, default: Any = None, required: bool = False) -> Any:
    """A field, with what `--help` says of it. `aliases` are its flags, if they are not its name."""
    metadata = {"group": group, "kind": kind, "help": help, "aliases": aliases}
    return field(metadata=metadata) if required else field(default=default, metadata=metadata)


of_model, of_data, of_held_out, of_output, of_training, of_lora, of_ranks, of_answer = (
    partial(option, group)
    for group in ("model", "data", "held-out data", "output", "training", "LoRA", "ranks and memory", "the answer")
)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


@dataclass(kw_only=True)
class ModelOptions:
    """How a model is changed as it loads, and how it is spread over the ranks."""

    rope_scaling: str | None = of_model(one_of("yarn", "linear"), "lengthen the model's context")
    rope_factor: float | None = of_model(ABOVE_ZERO, "by how many times (default: enough for the longest sequence)")
    rope_theta: float | None = of_model(ABOVE_ZERO, "another base for RoPE's frequencies")
    chat_template: str | Path | None = of_model(PATH, "a Jinja file, in the place of the model's template")
    ring: int | None = of_ranks(COUNT, "ranks in a ring (default: all that --ulysses leaves)")
    ulysses: int = of_ranks(COUNT, "ranks that share out the heads", default=1)
    mlp_slice: int | None = of_ranks(COUNT, "compute each MLP in slices of this many tokens")
    dtype: str | None = of_ranks(one_of("fp32", "bf16"), "of the arithmetic (default: bf16, fp32 on CPUs)")
    backend: str = of_ranks(NAME, "the attention kernel; `ringattn-nn info` lists them", default="auto")
    device: str | None = of_ranks(one_of(*DEVICE_TYPES), "by default an accelerator, if there is one")
    timeout: float | None = of_ranks(ABOVE_ZERO, "how many seconds to wait for another rank")

    def __post_init__(self) -> None:
        for declared in fields(self):
            value, kind = getattr(self, declared.name), declared.metadata["kind"]
            if kind.nargs == "+" and isinstance(value, str | Path):
                setattr(self, declared.name, [value])
            elif value is not None and not kind.accepts(value):
                raise ValueError(f"{flag(declared.name)} must be {kind.wanted}, got {value!r}")
        if self.rope_factor is not None and (self.rope_scaling is None or self.rope_factor <= 1):
            raise ValueError("--rope-factor must be above 1, and needs --rope-scaling yarn or linear")


@dataclass(kw_only=True)
class DataOptions(ModelOptions):
    """Which documents are read, and which of their tokens are in the loss."""

    data: Sequence[str | Path] = of_data(
        SOME, "text, JSON, CSV, TSV, Parquet or Arrow files; folders of them; or a Hub data set", required=True
    )
    split: str | None = of_data(NAME, "of a folder or a Hub data set (default: train; to evaluate, validation or test)")
    subset: str | None = of_data(NAME, "the configuration of a Hub data set")
    column: str | None = of_data(NAME, "the one column of texts or chats to read (default: by the columns' names)")
    columns: Sequence[str] = of_data(TWO_NAMES, "the column of questions, and that of their answers", default=())
    text_unit: str | None = of_data(
        one_of("line", "paragraph", "file"),
        "one document of a text file (default: the file, but to train on .txt, a line)",
    )
    encoding: Sequence[str] = of_data(NAMES, ENCODING_HELP, default=())
    quoting: str | None = of_data(one_of("csv", "none"), "none: in CSV and TSV, double quotes are text")
    train_on: str | None = of_data(
        one_of("all", "assistant"), "the tokens in the loss (default: all of a chat, and the completion of a prompt)"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.columns and self.column is not None:
            raise ValueError("--column and --columns exclude each other")


@dataclass(kw_only=True)
class FinetuneOptions(DataOptions):
    """What `finetune` and `dry_run` take. Each field is the flag of the same name."""

    model: str | Path = of_model(NAME, MODEL_HELP, required=True)
    seq_len: int = of_data(LENGTH, "tokens to pack into a row", default=4096)
    eval_data: Sequence[str | Path] | None = of_held_out(PATHS, "as --data")
    eval_split: str | None = of_held_out(NAME, "of --eval-data, or else of --data (default: validation, or test)")
    eval_share: float | None = of_held_out(SHARE, "hold out this share of the documents, as in 0.05")
    eval_every: int | None = of_held_out(COUNT, "steps between evaluations (default: as --save-every)")
    output: str | Path | None = of_output(PATH, "the folder for the model, plot and checkpoints")
    resume: bool = of_output(SWITCH, "go on from its last whole checkpoint", default=False)
    overwrite: bool = of_output(SWITCH, "replace the run that it holds", default=False)
    save_every: int = of_output(COUNT, "steps between checkpoints; SIGTERM also writes one", default=100)
    no_checkpoints: bool = of_output(SWITCH, "save only the final model", default=False)
    merge: bool = of_output(SWITCH, "at the end, add the LoRA adapter into the weights", default=False)
    save_dtype: str | None = of_output(one_of("fp32", "bf16", "fp16"), "of the final model (default: as it came)")
    report_to: Sequence[str] = of_output(NAMES, "tensorboard, wandb, or another of Trainer's", default=())
    steps: int | None = of_training(COUNT, "optimizer steps")
    epochs: float | None = of_training(ABOVE_ZERO, "passes over the data (default: 1, or as the resumed run had it)")
    batch_size: int = of_training(COUNT, "rows per group at a time", default=1)
    accumulate: int = of_training(COUNT, "batches per step", default=1)
    lr: float | None = of_training(ABOVE_ZERO, "peak learning rate (default: 2e-5, or 2e-4 with --lora)")
    warmup: float = of_training(WARMUP, "steps, or below 1 a share of them", default=0.03)
    schedule: str = of_training(one_of("linear", "cosine", "constant"), "after the warm-up", default="linear")
    optimizer: str = of_training(one_of(*SHARDABLE_OPTIMIZERS, *OTHER_OPTIMIZERS), "as in Trainer", default="adamw")
    weight_decay: float = of_training(FROM_ZERO, "the optimizer's weight decay", default=0.0)
    seed: int = of_training(SEED, "of the data's order, and of new weights", default=0)
    verify: bool = of_training(SWITCH, "check the first batch against unsharded attention", default=False)
    lora: int | bool | None = of_lora(RANK, f"train an adapter, not all weights (default rank: {DEFAULT_LORA_RANK})")
    lora_alpha: float | None = of_lora(
        ABOVE_ZERO, "its update is scaled by this over the rank (default: twice the rank)"
    )
    lora_dropout: float | None = of_lora(number("from 0 to below 1", lambda x: 0 <= x < 1), "of its input (default: 0)")
    lora_target_modules: Sequence[str] = of_lora(NAMES, "as in q_proj v_proj (default: all linear layers)", default=())
    load_in_4bit: bool = of_lora(SWITCH, "QLoRA: keep the model's own weights in NF4, by bitsandbytes", default=False)
    fsdp: bool = of_ranks(SWITCH, "shard weights and optimizer state over all ranks", default=False)
    activation_checkpointing: bool = of_ranks(SWITCH, "compute each layer twice", default=False)
    keep_attention: bool = of_ranks(SWITCH, "checkpoint, but compute attention only once", default=False)
    offload: bool = of_ranks(SWITCH, "checkpoint, and hold what is saved in host memory", default=False)
    liger: bool = of_ranks(SWITCH, "Liger's fused norms, RoPE and activations", default=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.activation_checkpointing |= self.keep_attention or self.offload
        has_eval, in_4_bits = self.eval_data or self.eval_split, ["load_in_4bit"] * self.load_in_4bit
        refusals = {
            "--steps and --epochs exclude each other": self.steps and self.epochs,
            "--resume and --overwrite exclude each other": self.resume and self.overwrite,
            "--merge needs --lora: a run without it saves a whole model anyway": self.merge and not self.lora,
            **{f"{flag(name)} needs --lora": not self.lora for name in (*self.adapter_options, *in_4_bits)},
            f"--optimizer {self.optimizer} cannot step the shards of --fsdp": self.fsdp
            and self.optimizer in OTHER_OPTIMIZERS,
            "--eval-share excludes --eval-data and --eval-split": self.eval_share and has_eval,
            "--eval-every needs --eval-data, --eval-split or --eval-share": self.eval_every
            and not (has_eval or self.eval_share),
        }
        for refusal, applies in refusals.items():
            if applies:
                raise ValueError(refusal)

    @property
    def adapter_options(self) -> list[str]:
        """Those that were given for a new adapter."""
        return [name for name in ADAPTER_OPTIONS if getattr(self, name) not in (None, (), [])]

    @property
    def learning_rate(self) -> float:
        """`lr`, or its default."""
        return self.lr or (LORA_LEARNING_RATE if self.lora else FULL_LEARNING_RATE)


@dataclass(kw_only=True)
class EvaluateOptions(DataOptions):
    """What `evaluate` takes. Each field is a flag of the command; `output=None` writes nothing."""

    models: Sequence[str | Path] = of_model(SOME, f"{MODEL_HELP}; several are compared", "--model", required=True)
    output: str | Path | None = of_output(PATH, "a folder for loss_by_position.png and .csv, or a .png file's name")
    seq_len: int | None = of_data(LENGTH, "a longer document is cut (default: the longest context among the models)")


@dataclass(kw_only=True)
class GenerateOptions(ModelOptions):
    """What `generate` takes. Each field is a flag of the command."""

    model: str | Path = of_model(NAME, MODEL_HELP, required=True)
    prompt: str = of_data(Kind("TEXT"), "a question, or a text to go on with", "--prompt", "--question", default="")
    files: Sequence[str | Path] = of_data(PATHS, "text to put before the prompt", "--data", "--file", default=())
    encoding: Sequence[str] = of_data(NAMES, ENCODING_HELP, default=())
    max_new_tokens: int = of_answer(COUNT, "its greatest length", default=256)
    temperature: float = of_answer(FROM_ZERO, "above 0, sample; at 0, take the likeliest token", default=0.0)
    seed: int = of_answer(SEED, "of the sampling", default=0)
    prefill_chunk: int = of_ranks(COUNT, "tokens of the prompt to read at a time", default=8192)
