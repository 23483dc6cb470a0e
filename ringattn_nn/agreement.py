"""Making sure that the ranks were given the same job, before any tensor moves.

Transports do not notice a wrong size or dtype: they deliver garbage, hang or abort the process.
"""

from __future__ import annotations

import ctypes
import hashlib
import json
import struct
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

import torch
from torch import Tensor

if TYPE_CHECKING:
    from ringattn_nn.config import SPConfig

_SUMMARY = struct.Struct("<16sq")  # the digest of a report, and its length
_ERROR = "error"


class RankMismatchError(ValueError):
    """The ranks of a group were given different jobs. All of them raise it, with the same message."""


def fingerprint(tensor: Tensor) -> str:
    host = tensor.detach().to("cpu").contiguous()
    content = (ctypes.c_char * host.nbytes).from_address(host.data_ptr()) if host.nbytes else b""
    return f"{list(host.shape)} with checksum {hashlib.blake2b(content, digest_size=6).hexdigest()}"


def agree(config: SPConfig, operation: str, describe: Callable[[], Mapping[str, object]]) -> None:
    """Run `describe`, which checks this rank's arguments, and compare its fields or its error across the group.

    Ranks that agree pay for one small exchange.
    """
    if not config.check or config.size == 1:
        describe()
        return
    failure = None
    try:
        fields = {"operation": operation, **{name: str(value) for name, value in describe().items()}}
    except Exception as error:
        failure, fields = error, {_ERROR: f"{type(error).__name__}: {error}"}
    report = json.dumps(fields).encode()
    label = f"comparing the arguments (of {operation})"  # in brackets, so that ranks in different operations meet
    summary = _SUMMARY.pack(hashlib.blake2b(report, digest_size=16).digest(), len(report))
    digests, lengths = zip(*map(_SUMMARY.unpack, config.all_gather_bytes(summary, label)), strict=True)
    if len(set(digests)) > 1:
        reports = [json.loads(each) for each in config.all_gather_bytes(report.ljust(max(lengths)), label)]
        raise RankMismatchError(_differences(operation, reports)) from failure
    if failure is not None:
        raise failure


def _differences(operation: str, reports: list[dict[str, str]]) -> str:
    if any(_ERROR in report for report in reports):
        errors = _ranks_by_value([report.get(_ERROR) for report in reports])
        listed = "; ".join(f"on {ranks}, {error}" for error, ranks in errors.items() if error)
        return f"{operation} was given a bad argument: {listed}"
    differences = []
    for name in dict.fromkeys(name for report in reports for name in report):
        values = _ranks_by_value([report.get(name, "absent") for report in reports])
        if len(values) > 1:
            differences.append(f"{name} is " + " but ".join(f"{value} on {ranks}" for value, ranks in values.items()))
    return f"the ranks of the group disagree in {operation}: {'; '.join(differences)}"


def _ranks_by_value(values: list[str | None]) -> dict[str | None, str]:
    ranks: dict[str | None, list[str]] = {}
    for rank, value in enumerate(values):
        ranks.setdefault(value, []).append(str(rank))
    return {value: f"rank{'s' * (len(each) > 1)} {', '.join(each)}" for value, each in ranks.items()}


def wants_gradient(*tensors: Tensor | None) -> bool:
    """Whether this rank will run the backward pass, in which the others would wait for it."""
    return torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in tensors)
