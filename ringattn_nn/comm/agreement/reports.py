"""What a rank says of a call, and how differences are worded.

A record has one size whatever the call, so ranks in different calls still meet. It holds the fields themselves, since
a verdict that comes late cannot count on a second exchange.
"""

from __future__ import annotations

import ctypes
import hashlib
import zlib
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

# A record: the text, the checksums of up to two tensors, and whether the rank waits for the verdict.
TEXT_BYTES, CHECKSUM_BYTES, RECORD_BYTES = 2016, 8, 2048
COMPARED_BYTES = TEXT_BYTES + 2 * CHECKSUM_BYTES
CHECKSUM = "\x01"  # in a field, stands for the next checksum
ERROR = "error"
THREAD = "the calling thread"  # compared only among the ranks that give it
CALLS_SINCE = "the number of calls since its forward call"
PASS = "the pass"  # which tells a recomputation from the next step's forward call
_PLACE = "operation", PASS, CALLS_SINCE, THREAD
_FIELD_END, _NAME_END = "\x1e", "\x1f"


def fingerprint(tensor: Tensor, in_runs: bool = False) -> str:
    """The shape and a hash of the values, as text. `in_runs` is quicker for integers that seldom change."""
    host = tensor.detach().to("cpu").contiguous()
    if type(host) is not Tensor:  # a subclass may only wrap its memory, as a collective's pending result does
        host = torch.empty(host.shape, dtype=host.dtype, device="cpu").copy_(host)
    if in_runs and host.numel():
        values = host.numpy().ravel()
        ends = np.append(np.flatnonzero(values[1:] != values[:-1]), len(values) - 1)
        host = torch.from_numpy(np.stack([ends, values[ends]]))
    content = (ctypes.c_char * host.nbytes).from_address(host.data_ptr()) if host.nbytes else b""
    return f"{list(tensor.shape)} with checksum {zlib.crc32(content):08x}"


def checksum(tensor: Tensor) -> Tensor:
    """Of a small contiguous tensor's bits and their order, as bytes on its device: the host does not wait for it."""
    return tensor.detach().flatten().view(torch.int32).cumsum(0).sum(0, keepdim=True).view(torch.uint8)


def report_of(fields: Mapping[str, object]) -> bytes:
    """The fields, encoded. Reports can be joined with `+`."""
    return "".join(f"{name}{_NAME_END}{value}{_FIELD_END}" for name, value in fields.items()).encode(errors="replace")


def record_of(report: bytes, waits: bool) -> bytearray:
    """The report in `RECORD_BYTES`. What does not fit is compared by its hash."""
    if len(report) > TEXT_BYTES:
        rest = _FIELD_END.encode() + report_of({"a checksum of it all": hashlib.sha256(report).hexdigest()[:32]})
        report = report[: TEXT_BYTES - len(rest)] + rest
    record = bytearray(report.ljust(RECORD_BYTES, b"\0"))
    record[-1] = waits
    return record


def differences(records: Sequence[bytes]) -> str | None:
    """The message of the `RankMismatchError` that these records call for, if any."""
    first = records[0][:COMPARED_BYTES]
    if all(record.startswith(first) for record in records):
        return None
    reports = [_fields(record) for record in records]
    operation = reports[0]["operation"]
    if any(ERROR in report for report in reports):
        errors = _ranks_by_value([report.get(ERROR) for report in reports])
        operation = next(report["operation"] for report in reports if ERROR in report)
        listed = "; ".join(f"on {ranks}, {error}" for error, ranks in errors.items() if error)
        return f"{operation} was given a bad argument: {listed}"
    names = list(dict.fromkeys(name for report in reports for name in report))
    hint = ". Every rank must run every backward pass" * (len({report.get(PASS) for report in reports}) > 1)
    if len({report["operation"] for report in reports}) > 1:
        names = ["operation"]  # their other fields have nothing to do with each other
    found = []
    for name in names:
        values = _ranks_by_value([report.get(name, "absent") for report in reports])
        if len(values.keys() - {"absent"} if name == THREAD else values) > 1:
            found.append(f"{name} is " + " but ".join(f"{value} on {ranks}" for value, ranks in values.items()))
    return f"the ranks of the group disagree in {operation}: {'; '.join(found)}{hint}" if found else None


def all_waited(records: Sequence[bytes]) -> bool:
    """Whether no rank has gone on to send without the verdict."""
    return all(record[-1] for record in records)


def are_out_of_step(records: Sequence[bytes]) -> bool:
    """Whether the ranks are at different places in their program, so that later calls may agree only by chance."""
    reports = [_fields(record) for record in records]
    return any(len({report[name] for report in reports if name in report}) > 1 for name in _PLACE)


def _fields(record: bytes) -> dict[str, str]:
    text = record[:TEXT_BYTES].rstrip(b"\0").decode(errors="replace")
    for start in range(TEXT_BYTES, COMPARED_BYTES, CHECKSUM_BYTES):
        text = text.replace(CHECKSUM, record[start : start + CHECKSUM_BYTES].hex(), 1)
    fields: dict[str, str] = {}
    for name, _, value in (field.partition(_NAME_END) for field in text.split(_FIELD_END) if field):
        fields[name] = f"{fields[name]}, {value}" if name in fields else value  # `compare_also` takes any name
    return fields


def _ranks_by_value(values: list[str | None]) -> dict[str | None, str]:
    ranks: dict[str | None, list[str]] = {}
    for rank, value in enumerate(values):
        ranks.setdefault(value, []).append(str(rank))
    return {value: f"rank{'s' * (len(numbers) > 1)} {', '.join(numbers)}" for value, numbers in ranks.items()}
