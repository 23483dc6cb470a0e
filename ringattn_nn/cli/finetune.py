"""`ringattn-nn finetune`: its options, and the checks that need no model."""

from __future__ import annotations

import argparse
import importlib.util
from pathlib import Path

from ringattn_nn.cli.finetuning.documents import TEXT_UNITS, Corpus
from ringattn_nn.cli.finetuning.folder import OutputFolder
from ringattn_nn.cli.options import positive_float, positive_int
from ringattn_nn.cli.ranks import add_nproc
from ringattn_nn.comm.startup import DEVICE_TYPES

NEEDED_PACKAGES = ("transformers", "accelerate", "datasets", "matplotlib", "tqdm")
DEFAULT_LORA_RANK = 16
SEED_BITS = 32  # NumPy takes no more


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", required=True, help="a causal language model: its name on the hub, or a folder")

    data = parser.add_argument_group("data")
    data.add_argument(
        "--data",
        required=True,
        nargs="+",
        type=Path,
        metavar="PATH",
        help="text, JSON Lines, JSON, CSV, TSV or Parquet files, or folders of them",
    )
    data.add_argument("--column", help="the column of text or chat messages (default: text, messages or conversations)")
    data.add_argument(
        "--text-unit",
        choices=TEXT_UNITS,
        help="what one document of a text file is (default: a line of a .txt file, all of a .md or .rst file)",
    )
    data.add_argument("--encoding", help="of files that are neither UTF-8, UTF-16 nor UTF-32, such as cp1252")
    data.add_argument("--seq-len", type=positive_int, default=4096, help="tokens to pack into a row (default: 4096)")

    output = parser.add_argument_group("output")
    output.add_argument("--output", required=True, type=Path, help="the folder for the model, plot and checkpoints")
    earlier_work = output.add_mutually_exclusive_group()
    earlier_work.add_argument("--resume", action="store_true", help="go on from its last whole checkpoint")
    earlier_work.add_argument("--overwrite", action="store_true", help="replace the run that it holds")
    saving = output.add_mutually_exclusive_group()
    saving.add_argument("--save-every", type=positive_int, default=100, metavar="STEPS", help="default: 100")
    saving.add_argument("--no-checkpoints", action="store_true", help="save only the final model")

    training = parser.add_argument_group("training")
    length = training.add_mutually_exclusive_group()
    length.add_argument("--steps", type=positive_int, help="optimizer steps")
    length.add_argument("--epochs", type=positive_float, default=1.0, help="passes over the data (default: 1)")
    training.add_argument("--batch-size", type=positive_int, default=1, help="rows per group at a time (default: 1)")
    training.add_argument("--accumulate", type=positive_int, default=1, metavar="BATCHES", help="per step (default: 1)")
    training.add_argument("--lr", type=positive_float, help="peak learning rate (default: 2e-5, or 2e-4 with --lora)")
    training.add_argument(
        "--lora",
        type=positive_int,
        nargs="?",
        const=DEFAULT_LORA_RANK,
        metavar="RANK",
        help=f"train a LoRA adapter instead of all weights (default rank: {DEFAULT_LORA_RANK})",
    )
    training.add_argument("--dtype", choices=("fp32", "bf16"), help="of the arithmetic (default: bf16, fp32 on CPUs)")
    training.add_argument("--seed", type=int, default=0)
    training.add_argument("--verify", action="store_true", help="check the first batch against unsharded attention")

    ranks = parser.add_argument_group("ranks and memory")
    add_nproc(parser)
    ranks.add_argument("--ring", type=positive_int, help="ranks in a ring (default: all that --ulysses leaves)")
    ranks.add_argument("--ulysses", type=positive_int, default=1, help="ranks that share out the heads (default: 1)")
    ranks.add_argument("--fsdp", action="store_true", help="shard weights and optimizer state over all ranks")
    ranks.add_argument("--activation-checkpointing", action="store_true", help="compute each layer twice")
    ranks.add_argument("--mlp-slice", type=positive_int, metavar="TOKENS", help="compute each MLP in slices")
    ranks.add_argument("--backend", default="auto", help="the attention kernel; `ringattn-nn info` lists them")
    ranks.add_argument("--device", choices=DEVICE_TYPES, help="default: an accelerator if there is one")
    ranks.add_argument("--timeout", type=positive_float, metavar="SECONDS", help="how long to wait for another rank")


def validate(args: argparse.Namespace) -> None:
    needed = (*NEEDED_PACKAGES, "peft") if args.lora else NEEDED_PACKAGES
    if missing := [name for name in needed if importlib.util.find_spec(name) is None]:
        raise ImportError(f"finetune needs {', '.join(missing)}: pip install 'ringattn_nn[hf]'")
    if args.seq_len < 2:
        raise ValueError("--seq-len must be at least 2, as one token predicts the next")
    if not 0 <= args.seed < 2**SEED_BITS:
        raise ValueError(f"--seed must be from 0 to 2**{SEED_BITS} - 1, got {args.seed}")
    if Path(args.model).resolve() == args.output.resolve():
        raise ValueError(f"--output {args.output} is the folder of --model; choose another")
    folder = OutputFolder(args.output)
    folder.check(resume=args.resume, overwrite=args.overwrite)
    folder.check_spares("--model", Path(args.model))
    for file in corpus_of(args).files:
        folder.check_spares("--data", file)
    corpus_of(args).summary()


def run(args: argparse.Namespace) -> int:
    from ringattn_nn.cli.finetuning.job import finetune  # imports transformers, which takes seconds

    finetune(args, corpus_of(args))
    return 0


def corpus_of(args: argparse.Namespace) -> Corpus:
    return Corpus.of(args.data, column=args.column, text_unit=args.text_unit, encoding=args.encoding)
