"""The options with which `plan` and `bench` describe an attention problem."""

from __future__ import annotations

import argparse
import importlib.util

import torch

from ringattn_nn.bench.cases import random_documents
from ringattn_nn.cli.options import positive_int
from ringattn_nn.plan.masks import Window

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
# Applied by `fill_defaults`, so that a command can first tell which options were given.
DEFAULTS = {"batch": 1, "heads": 32, "head_dim": 128, "dtype": "bf16", "ring": 1, "ulysses": 1, "mask": "causal"}
NAMES = (*DEFAULTS, "key_heads", "window", "documents", "random_documents")


def add_arguments(parser: argparse._ActionsContainer) -> None:
    parser.add_argument("--batch", type=positive_int, help="rows (default: 1)")
    parser.add_argument("--heads", type=positive_int, help="query heads (default: 32)")
    parser.add_argument(
        "--key-heads", "--kv-heads", type=positive_int, help="KV heads (default: 8, or --heads if that is given)"
    )
    parser.add_argument("--head-dim", type=positive_int, help="default: 128")
    parser.add_argument("--dtype", choices=DTYPES, help="default: bf16")
    parser.add_argument("--ring", type=positive_int, help="ranks in the ring (default: 1)")
    parser.add_argument("--ulysses", type=positive_int, help="ranks that split the heads (default: 1)")
    parser.add_argument("--mask", choices=("causal", "full"), help="default: causal")
    parser.add_argument("--window", type=window, metavar="LEFT[,RIGHT]", help="keys seen on each side; empty for all")
    parser.add_argument("--documents", type=counts, metavar="A,B,...", help="the lengths of packed documents")
    parser.add_argument("--random-documents", type=positive_int, metavar="N", help="N documents of random lengths")


def fill_defaults(args: argparse.Namespace) -> argparse.Namespace:
    """A checked copy of `args`, with every option set and `documents` as lengths."""
    given = {name: value for name, value in vars(args).items() if value is not None}
    shape = argparse.Namespace(**vars(args) | DEFAULTS | {"key_heads": args.heads or 8} | given)
    if shape.heads % shape.key_heads:
        raise ValueError(f"--heads is {shape.heads}; it must be a multiple of --key-heads, {shape.key_heads}")
    if shape.random_documents and shape.documents:
        raise ValueError("--documents and --random-documents both describe the documents; pass only one")
    if shape.random_documents:
        if shape.random_documents > shape.seq_len:
            raise ValueError(f"--random-documents is {shape.random_documents}, more than the {shape.seq_len} tokens")
        shape.documents = random_documents(shape.random_documents, shape.seq_len)
    if shape.documents and sum(shape.documents) != shape.seq_len:
        raise ValueError(
            f"--documents add up to {sum(shape.documents)}; they must add up to --seq-len, {shape.seq_len}"
        )
    shape.dtype = DTYPES[shape.dtype]
    return shape


def counts(text: str) -> tuple[int, ...]:
    return tuple(map(positive_int, text.split(",")))


def window(text: str) -> Window:
    sides = [side.strip() for side in text.split(",")]
    if len(sides) > 2 or not all(side.isdecimal() for side in sides if side):
        raise argparse.ArgumentTypeError(f"want LEFT or LEFT,RIGHT, whole numbers from 0, got {text!r}")
    left, right = (int(side) if side else None for side in [*sides, ""][:2])
    return left, right


def require_matplotlib(option: str) -> None:
    if importlib.util.find_spec("matplotlib") is None:
        raise ImportError(f"{option} draws with matplotlib, which is not installed: install the `bench` extra")
