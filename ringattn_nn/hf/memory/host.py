"""Whether this machine has the memory that offloading wants to pin."""

from __future__ import annotations

import os
from pathlib import Path

import psutil

GIB = 2**30
PAGE_BYTES = 16 << 20  # a power of two, as torch's allocator of pinned memory rounds up to those
CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def host_memory() -> tuple[int, int]:
    """The total and the available bytes."""
    memory = psutil.virtual_memory()
    limit = CONTAINER_LIMIT.read_text().strip() if CONTAINER_LIMIT.exists() else ""
    total = min(memory.total, int(limit)) if limit.isdecimal() else memory.total
    return total, min(total, memory.available)


def check_host_memory(needed: int, held: int = 0) -> None:
    """Both are this rank's. Pinned memory cannot be swapped out, so the system would kill a process instead."""
    if needed <= held:
        return
    (total, available), ranks = host_memory(), int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if needed * ranks > total or needed - held > available:
        raise ValueError(
            f"offload needs {needed / GIB:.1f} GiB of host memory for each of this machine's {ranks} rank(s), but it "
            f"has {total / GIB:.1f} GiB, with {(available + held) / GIB:.1f} available to this one. Leave "
            "keep_attention off, or use fewer tokens per rank; `ringattn-nn plan --model` compares the options"
        )
