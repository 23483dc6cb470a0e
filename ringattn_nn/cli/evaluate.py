"""`ringattn-nn evaluate`."""

from __future__ import annotations

import argparse

from ringattn_nn import finetune as jobs
from ringattn_nn.cli.model_flags import add_flags, options_of
from ringattn_nn.finetune.options import EvaluateOptions


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, EvaluateOptions)
    parser.set_defaults(output=".")


def validate(args: argparse.Namespace) -> None:
    options_of(EvaluateOptions, args)
    jobs.require_packages()


def run(args: argparse.Namespace) -> int:
    jobs.evaluate(options_of(EvaluateOptions, args))
    return 0
