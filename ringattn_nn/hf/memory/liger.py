"""Liger's fused norms, RoPE and activations in a trainer. The loss stays ours, as Liger's knows nothing of shards."""

from __future__ import annotations

import importlib.util
from typing import Any

LOSSES = ("fused_linear_cross_entropy", "cross_entropy")


def check_liger(device_type: str, option: str) -> None:
    """Raise unless Liger's kernels can run as asked."""
    if importlib.util.find_spec("liger_kernel") is None:
        raise ImportError(f"{option} needs liger-kernel, which is not installed: install the `liger` extra")
    if device_type == "cpu":
        raise ValueError(f"{option} needs a GPU: Liger's kernels do not run on CPUs")


def leave_out_ligers_loss(args: Any) -> None:
    """Trainer applies Liger itself, when training starts."""
    if not args.use_liger_kernel:
        return
    chosen = args.liger_kernel_config or {}
    for name in LOSSES:
        if chosen.get(name):
            raise ValueError(f"liger_kernel_config's {name} cannot be sharded; chunked_loss saves as much")
    check_liger(args.device.type, "use_liger_kernel")
    args.liger_kernel_config = {**chosen, **dict.fromkeys(LOSSES, False)}
