"""`ringattn-nn evaluate`."""

from __future__ import annotations

import argparse
from pathlib import Path

from ringattn_nn import finetune as jobs
from ringattn_nn.cli.model_flags import MODEL_HELP, add_data, add_model_changes, add_ranks, options_of
from ringattn_nn.cli.options import positive_int
from ringattn_nn.finetune.options import EvaluateOptions


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--model",
        dest="models",
        required=True,
        nargs="+",
        action="extend",
        metavar="MODEL",
        help=f"{MODEL_HELP}. Several are shown side by side",
    )
    parser.add_argument(
        "--output", type=Path, default=Path(), help="a folder for loss_by_position.png and .csv, or a .png file's name"
    )
    data = add_data(parser, usual_split="validation, or test", usual_unit="the file")
    data.add_argument(
        "--seq-len", type=positive_int, help="a longer document is cut (default: the longest context among the models)"
    )
    add_model_changes(parser, usual_length="--seq-len")
    add_ranks(parser)


def validate(args: argparse.Namespace) -> None:
    options_of(EvaluateOptions, args)
    jobs.require_packages()


def run(args: argparse.Namespace) -> int:
    jobs.evaluate(options_of(EvaluateOptions, args))
    return 0
