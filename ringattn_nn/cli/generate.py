"""`ringattn-nn generate`."""

from __future__ import annotations

import argparse

from ringattn_nn import finetune as jobs
from ringattn_nn.cli.model_flags import add_flags, options_of
from ringattn_nn.finetune.inputs import read_prompt
from ringattn_nn.finetune.options import GenerateOptions


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, GenerateOptions)


def validate(args: argparse.Namespace) -> None:
    jobs.require_packages()
    read_prompt(options_of(GenerateOptions, args))


def run(args: argparse.Namespace) -> int:
    jobs.generate(options_of(GenerateOptions, args), stream=True)
    return 0
