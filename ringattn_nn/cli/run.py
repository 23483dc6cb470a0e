"""`ringattn-nn run`: an unchanged script or module, in which every `Trainer` is sequence-parallel."""

from __future__ import annotations

import argparse
import importlib.abc
import importlib.machinery
import os
import runpy
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from ringattn_nn.cli import ranks
from ringattn_nn.cli.options import positive_int
from ringattn_nn.comm import init_distributed
from ringattn_nn.comm.launchers import detect_launch

TRAINER_MODULE = "transformers.trainer"
TORCHRUN_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.allow_abbrev = False  # or argparse would take some of the script's flags for ours
    parser.usage = "ringattn-nn run [--nproc N] [--ring R] [--ulysses U] (SCRIPT | -m MODULE) ARGS"
    ranks.add_nproc(parser)
    ring = "ranks in a ring (default: the cp_size of a parallelism_config, or all that are left)"
    parser.add_argument("--ring", type=positive_int, metavar="R", help=ring)
    ulysses = "ranks that exchange heads (default: the sp_size of a parallelism_config, or 1)"
    parser.add_argument("--ulysses", type=positive_int, metavar="U", help=ulysses)
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="a module, and its arguments")
    parser.add_argument("script", nargs=argparse.REMAINDER, help="a Python file, and its arguments")


def validate(args: argparse.Namespace) -> None:
    if not (args.module or args.script):
        raise ValueError("give a script to run, or -m and a module")
    if not args.module and not Path(args.script[0]).exists():
        raise FileNotFoundError(f"there is no script {args.script[0]}; a module is run with -m")
    if args.nproc and args.nproc % (size := (args.ring or 1) * (args.ulysses or 1)):
        raise ValueError(f"--ring x --ulysses is {size}, which does not divide --nproc {args.nproc}")


def run(args: argparse.Namespace) -> int:
    # Under torchrun's variables the script's libraries start the world, with the backend and timeout that they choose.
    if detect_launch(os.environ) is not None and not all(name in os.environ for name in TORCHRUN_VARIABLES):
        init_distributed()
    if not torch.cuda.device_count() and not torch.xpu.device_count():
        os.environ.setdefault("ACCELERATE_USE_CPU", "true")  # or each rank would train alone
    words = args.module + args.script if args.module else args.script
    sys.argv = list(words)
    sys.path.insert(0, str(Path.cwd() if args.module else Path(words[0]).resolve().parent))
    with_traceback, args.traceback = args.traceback, True  # errors from here on are the script's
    with every_trainer(args.ring, args.ulysses) as made:
        try:
            if args.module:
                runpy.run_module(words[0], run_name="__main__", alter_sys=True)
            else:
                runpy.run_path(words[0], run_name="__main__")
        except SystemExit as stop:
            if stop.code or {"-h", "--help"} & set(words):
                raise
    args.traceback = with_traceback
    if not made:
        raise ValueError(
            f"{words[0]} made no transformers Trainer in this process, so nothing was sequence-parallel. If it starts "
            "processes of its own, run the script that those run; a plain loop needs hf.enable and hf.shard_batch"
        )
    return 0


@contextmanager
def every_trainer(ring: int | None, ulysses: int | None) -> Iterator[list[str]]:
    """Inside, making a `Trainer` of any class gives its sequence-parallel subclass. Yields the names of those made."""
    made: list[str] = []
    is_on = True

    def new(cls: type[Any], *args: Any, **kwargs: Any) -> Any:
        if not is_on:
            return object.__new__(cls)
        from ringattn_nn.hf.trainers.parallelism import Degrees
        from ringattn_nn.hf.trainers.trainer import sequence_parallel

        trainer = object.__new__(sequence_parallel(cls))
        trainer.default_degrees = Degrees(ring, ulysses)
        made.append(cls.__name__)
        return trainer

    def patch(module: ModuleType) -> None:
        module.Trainer.__new__ = staticmethod(new)

    # A script may set variables, such as HF_HOME, that transformers reads as it is imported. So it comes first.
    if TRAINER_MODULE in sys.modules:
        patch(sys.modules[TRAINER_MODULE])
    else:
        sys.meta_path.insert(0, AfterImport(TRAINER_MODULE, patch))
    try:
        yield made
    finally:
        is_on = False  # Python cannot undo an assignment to __new__


class AfterImport(importlib.abc.MetaPathFinder):
    """Calls `action(module)` when the module called `name` has been imported."""

    def __init__(self, name: str, action: Callable[[ModuleType], None]) -> None:
        self.name, self.action = name, action

    def find_spec(self, name: str, path: Any, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        spec: Any = importlib.machinery.PathFinder.find_spec(name, path) if name == self.name else None
        if spec is not None:
            execute = spec.loader.exec_module
            spec.loader.exec_module = lambda module: (execute(module), self.action(module))
        return spec
