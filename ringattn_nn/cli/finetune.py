"""`ringattn-nn finetune`."""

from __future__ import annotations

import argparse
import signal
from pathlib import Path

from ringattn_nn import finetune as jobs
from ringattn_nn.cli.failures import SIGNAL_BASE
from ringattn_nn.cli.model_flags import MODEL_HELP, add_data, add_model_changes, add_ranks, options_of
from ringattn_nn.cli.options import positive_float, positive_int
from ringattn_nn.cli.ranks import ranks_to_start
from ringattn_nn.finetune.inputs import check_output, find_data, output_folder
from ringattn_nn.finetune.options import CHOICES, DEFAULT_LORA_RANK, FinetuneOptions


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", required=True, help=MODEL_HELP)
    parser.add_argument("--dry-run", action="store_true", help="show what would be trained on, and load no weights")

    data = add_data(parser, usual_split="train", usual_unit="a line of a .txt file, all of a .md or .rst file")
    data.add_argument("--seq-len", type=positive_int, help="tokens to pack into a row (default: 4096)")

    held_out = parser.add_argument_group("held-out data")
    held_out.add_argument("--eval-data", nargs="+", action="extend", type=Path, metavar="PATH", help="as --data")
    held_out.add_argument("--eval-split", help="of --eval-data, or else of --data (default: validation, or test)")
    held_out.add_argument("--eval-share", type=positive_float, help="hold out this share of the documents, as in 0.05")
    held_out.add_argument("--eval-every", type=positive_int, metavar="STEPS", help="default: as --save-every")

    add_model_changes(parser, usual_length="--seq-len")

    output = parser.add_argument_group("output")
    output.add_argument("--output", type=Path, help="the folder for the model, plot and checkpoints")
    earlier_work = output.add_mutually_exclusive_group()
    earlier_work.add_argument("--resume", action="store_true", help="go on from its last whole checkpoint")
    earlier_work.add_argument("--overwrite", action="store_true", help="replace the run that it holds")
    saving = output.add_mutually_exclusive_group()
    saving.add_argument("--save-every", type=positive_int, metavar="STEPS", help="default: 100, and on SIGTERM")
    saving.add_argument("--no-checkpoints", action="store_true", help="save only the final model")
    output.add_argument("--merge", action="store_true", help="at the end, add the LoRA adapter into the weights")
    output.add_argument("--report-to", nargs="+", metavar="NAME", help="tensorboard, wandb, or another of Trainer's")

    training = parser.add_argument_group("training")
    length = training.add_mutually_exclusive_group()
    length.add_argument("--steps", type=positive_int, help="optimizer steps")
    length.add_argument("--epochs", type=positive_float, help="passes over the data (default: 1)")
    training.add_argument("--batch-size", type=positive_int, help="rows per group at a time (default: 1)")
    training.add_argument("--accumulate", type=positive_int, metavar="BATCHES", help="per step (default: 1)")
    training.add_argument("--lr", type=positive_float, help="peak learning rate (default: 2e-5, or 2e-4 with --lora)")
    training.add_argument("--warmup", type=float, help="steps, or below 1 a share of them (default: 0.03)")
    training.add_argument("--schedule", choices=CHOICES["schedule"], help="after the warm-up (default: linear)")
    training.add_argument("--weight-decay", type=float, help="AdamW's (default: 0)")
    training.add_argument(
        "--lora",
        type=positive_int,
        nargs="?",
        const=True,
        metavar="RANK",
        help=f"train a LoRA adapter instead of all weights (default rank: {DEFAULT_LORA_RANK})",
    )
    training.add_argument("--seed", type=int, help="default: 0")
    training.add_argument("--verify", action="store_true", help="check the first batch against unsharded attention")

    ranks = add_ranks(parser)
    ranks.add_argument("--fsdp", action="store_true", help="shard weights and optimizer state over all ranks")
    ranks.add_argument("--activation-checkpointing", action="store_true", help="compute each layer twice")
    ranks.add_argument("--keep-attention", action="store_true", help="checkpoint, but compute attention only once")
    ranks.add_argument("--offload", action="store_true", help="checkpoint, and hold what is saved in host memory")
    ranks.add_argument("--liger", action="store_true", help="Liger's fused norms, RoPE and activations")


def validate(args: argparse.Namespace) -> None:
    options = options_of(FinetuneOptions, args)
    jobs.require_packages(*(["peft"] if options.lora else []))
    if not args.dry_run and ranks_to_start(args.nproc):  # otherwise this process is about to check for itself
        with output_folder(options).claimed():
            check_output(options)
        if not options.resume:
            find_data(options)


def run(args: argparse.Namespace) -> int:
    options = options_of(FinetuneOptions, args)
    if args.dry_run:
        jobs.dry_run(options)
        return 0
    return 0 if jobs.finetune(options).finished else SIGNAL_BASE + signal.SIGTERM
