"""`ringattn-nn generate`."""

from __future__ import annotations

import argparse
from pathlib import Path

from ringattn_nn import finetune as jobs
from ringattn_nn.cli.model_flags import MODEL_HELP, add_encoding, add_model_changes, add_ranks, options_of
from ringattn_nn.cli.options import positive_int
from ringattn_nn.finetune.inputs import read_prompt
from ringattn_nn.finetune.options import GenerateOptions


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", required=True, help=MODEL_HELP)
    parser.add_argument(
        "--data",
        "--file",
        dest="files",
        nargs="+",
        action="extend",
        type=Path,
        metavar="FILE",
        help="text to put before the prompt",
    )
    parser.add_argument(
        "--prompt", "--question", default="", help="a question, or for a base model a text to go on with"
    )
    add_encoding(parser)
    parser.add_argument("--max-new-tokens", type=positive_int, metavar="TOKENS", help="default: 256")
    parser.add_argument("--temperature", type=float, help="above 0, sample (default: take the likeliest token)")
    parser.add_argument("--seed", type=int, help="default: 0")
    add_model_changes(parser, usual_length="the prompt and the answer")
    ranks = add_ranks(parser)
    ranks.add_argument(
        "--prefill-chunk", type=positive_int, metavar="TOKENS", help="of the prompt at a time (default: 8192)"
    )


def validate(args: argparse.Namespace) -> None:
    jobs.require_packages()
    read_prompt(options_of(GenerateOptions, args))


def run(args: argparse.Namespace) -> int:
    jobs.generate(options_of(GenerateOptions, args), stream=True)
    return 0
