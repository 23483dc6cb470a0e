"""`ringattn-nn finetune`."""

from __future__ import annotations

import argparse
import signal

from ringattn_nn import finetune as jobs
from ringattn_nn.cli.failures import SIGNAL_BASE
from ringattn_nn.cli.model_flags import add_flags, options_of
from ringattn_nn.cli.ranks import ranks_to_start
from ringattn_nn.finetune.inputs import check_output, find_data, output_folder
from ringattn_nn.finetune.options import FinetuneOptions


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--dry-run", action="store_true", help="show what would be trained on, and load no weights")
    add_flags(parser, FinetuneOptions, has_config=True)


def validate(args: argparse.Namespace) -> None:
    options = options_of(FinetuneOptions, args)
    args.device = options.device  # for --nproc; it may come from --config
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
