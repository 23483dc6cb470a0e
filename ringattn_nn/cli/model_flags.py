"""The flags that `finetune`, `evaluate` and `generate` share. Their defaults are those of the options' classes."""

from __future__ import annotations

import argparse
from dataclasses import fields
from pathlib import Path
from typing import TypeVar

from ringattn_nn.cli.options import positive_float, positive_int
from ringattn_nn.cli.ranks import add_nproc
from ringattn_nn.comm.startup import DEVICE_TYPES
from ringattn_nn.finetune.options import CHOICES, ModelOptions

Options = TypeVar("Options", bound=ModelOptions)
MODEL_HELP = "a language model or a LoRA adapter: its name on the Hub, or a folder"


def options_of(kind: type[Options], args: argparse.Namespace) -> Options:
    given = {field.name: getattr(args, field.name) for field in fields(kind)}
    return kind(**{name: value for name, value in given.items() if value is not None})


def add_data(parser: argparse.ArgumentParser, usual_split: str, usual_unit: str) -> argparse._ArgumentGroup:
    data = parser.add_argument_group("data")
    data.add_argument(
        "--data",
        required=True,
        nargs="+",
        action="extend",
        type=Path,
        metavar="PATH",
        help="text, JSON Lines, JSON, CSV, TSV or Parquet files, compressed or not; folders of them; "
        "save_to_disk folders; or a Hub data set's name",
    )
    data.add_argument("--split", help=f"of a Hub data set or a folder (default: {usual_split})")
    data.add_argument("--subset", help="the configuration of a Hub data set")
    data.add_argument("--column", help="the one column of texts or chats to read (default: by the columns' names)")
    data.add_argument(
        "--text-unit", choices=CHOICES["text_unit"], help=f"what one document of a text file is (default: {usual_unit})"
    )
    add_encoding(data)
    data.add_argument("--quoting", choices=CHOICES["quoting"], help="none: in CSV and TSV, double quotes are text")
    data.add_argument(
        "--train-on",
        choices=CHOICES["train_on"],
        help="the tokens in the loss (default: all of a chat, and the completion of a prompt)",
    )
    return data


def add_encoding(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--encoding",
        action="append",
        metavar="[FILES=]NAME",
        help="of files with no byte-order mark, such as cp1252 or 'old*.csv=cp1252'; may be repeated (default: UTF-8)",
    )


def add_model_changes(parser: argparse.ArgumentParser, usual_length: str) -> None:
    model = parser.add_argument_group("changes to the model")
    model.add_argument("--rope-scaling", choices=CHOICES["rope_scaling"], help="lengthen the model's context")
    model.add_argument(
        "--rope-factor", type=positive_float, help=f"by how many times (default: enough for {usual_length})"
    )
    model.add_argument("--rope-theta", type=positive_float, help="another base for RoPE's frequencies")
    model.add_argument("--chat-template", type=Path, metavar="FILE", help="a Jinja file, in the place of the model's")


def add_ranks(parser: argparse.ArgumentParser) -> argparse._ArgumentGroup:
    ranks = parser.add_argument_group("ranks and memory")
    add_nproc(parser)
    ranks.add_argument("--ring", type=positive_int, help="ranks in a ring (default: all that --ulysses leaves)")
    ranks.add_argument("--ulysses", type=positive_int, help="ranks that share out the heads (default: 1)")
    ranks.add_argument("--mlp-slice", type=positive_int, metavar="TOKENS", help="compute each MLP in slices")
    ranks.add_argument("--dtype", choices=CHOICES["dtype"], help="of the arithmetic (default: bf16, fp32 on CPUs)")
    ranks.add_argument("--backend", help="the attention kernel; `ringattn-nn info` lists them (default: auto)")
    ranks.add_argument("--device", choices=DEVICE_TYPES, help="default: an accelerator if there is one")
    ranks.add_argument("--timeout", type=positive_float, metavar="SECONDS", help="how long to wait for another rank")
    return ranks
