"""The `ringattn-nn` command.

Each sub-command is a module here with `add_arguments(parser)` and `run(args) -> int`. One that runs on several ranks
calls `ranks.add_nproc(parser)`, and may have a `validate(args)`, which is called before any rank is started.
"""

from __future__ import annotations

import argparse
import importlib
import io
import sys
from collections.abc import Sequence
from types import ModuleType

from ringattn_nn import __version__
from ringattn_nn.cli import failures, ranks

COMMANDS = {
    "info": "show which backends and communication libraries can run here",
    "check": "test the collectives and the attention modules on the ranks that it is launched on",
    "plan": "compare the layouts' balance, traffic and memory for a job",
    "bench": "time attention beside its peers",
    "run": "run an unchanged script, in which every transformers Trainer is sequence-parallel",
    "finetune": "fine-tune a HuggingFace model on long sequences",
    "evaluate": "measure the loss of models on long files, in all and by position",
    "generate": "ask a model about a long file",
}


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    ranks.follow_parent()
    if isinstance(sys.stdout, io.TextIOWrapper):  # file names and samples may not fit the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    args = None
    try:
        command, args = _parse(words)
        status = _run(command, args, words)
    except KeyboardInterrupt:
        return failures.INTERRUPTED
    except Exception as error:
        return failures.report(error, with_traceback=getattr(args, "traceback", False))
    ranks.leave_world()
    return status


def _parse(words: list[str]) -> tuple[ModuleType, argparse.Namespace]:
    parser = argparse.ArgumentParser(prog="ringattn-nn", description="Exact sequence-parallel attention for PyTorch.")
    parser.add_argument("--version", action="version", version=f"ringattn-nn {__version__}")
    choices = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        command_parser = choices.add_parser(name, help=summary, description=summary[0].upper() + summary[1:] + ".")
        # Only the chosen command is imported, so that one's missing extra does not break the others.
        if words[:1] == [name]:
            importlib.import_module(f"{__name__}.{name}").add_arguments(command_parser)
            command_parser.add_argument("--traceback", action="store_true", help="show where an error came from")
    args = parser.parse_args(words or ["--help"])
    return sys.modules[f"{__name__}.{args.command}"], args


def _run(command: ModuleType, args: argparse.Namespace, words: list[str]) -> int:
    count = ranks.ranks_to_start(getattr(args, "nproc", None))
    if hasattr(command, "validate") and not ranks.is_local_rank():
        command.validate(args)
    if count and not getattr(args, "dry_run", False):
        return ranks.run_local_ranks(count, words, on_cpu=getattr(args, "device", None) == "cpu")
    return command.run(args)
