"""`ringattn-nn plan`: compare the layouts for a job, without running it."""

from __future__ import annotations

import argparse
import runpy
from pathlib import Path

import torch

from ringattn_nn.attention.heads import split_heads
from ringattn_nn.cli import shapes
from ringattn_nn.cli.options import positive_float, positive_int
from ringattn_nn.cli.plan_drawing import draw, holdings
from ringattn_nn.config import read_bandwidth
from ringattn_nn.finetune.options import DEFAULT_LORA_RANK, flag
from ringattn_nn.plan.cost import LINK_BANDWIDTH, Rates
from ringattn_nn.plan.estimate import Shape, estimate
from ringattn_nn.plan.layouts import BY_WORK, LAYOUTS
from ringattn_nn.plan.limits import MAX_BATCH, MAX_HEADS, MAX_TOKENS
from ringattn_nn.plan.masks import Mask, MaskArguments, read_plan_tokens, read_window
from ringattn_nn.plan.placement import place
from ringattn_nn.plan.traffic import VisibleKeys

MIB = 2**20
MOST_RANKS = 4096
MOST_STRIPED_TOKENS = 1 << 22  # its runs are single tokens, so counting more would take minutes
MEMORY_SWITCHES = ("activation_checkpointing", "keep_attention", "offload", "liger", "fsdp")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--seq-len", type=positive_int, required=True, help="tokens, over all ranks")
    shapes.add_arguments(parser)
    parser.add_argument(
        "--link-bandwidth", type=float, default=LINK_BANDWIDTH, metavar="BYTES", help="a second (default: 50e9)"
    )
    parser.add_argument(
        "--mask-from", type=Path, metavar="FILE.py", help="a script that is given `seq_len`, and defines any `mask`"
    )
    parser.add_argument("--draw", type=Path, metavar="FILE.png", help="draw which rank holds and computes what")
    memory = parser.add_argument_group("the memory of a training step; the options are those of finetune")
    memory.add_argument("--model", help="its name on the Hub, or a folder; only its config is read")
    for name in MEMORY_SWITCHES:
        memory.add_argument(flag(name), action="store_true")
    memory.add_argument("--mlp-slice", type=positive_int, metavar="TOKENS")
    memory.add_argument("--lora", type=positive_int, nargs="?", const=DEFAULT_LORA_RANK, metavar="RANK")
    memory.add_argument("--no-optimizer", action="store_true", help="only weights and gradients, in --dtype")
    memory.add_argument("--gpu-memory", type=positive_float, metavar="GIB", help="default: this GPU's, or an H100's")
    memory.add_argument(
        "--host-memory",
        type=positive_float,
        metavar="GIB",
        help="per rank (default: a share of this machine's)",
    )


def run(args: argparse.Namespace) -> int:
    if args.model is not None:
        from ringattn_nn.cli import plan_memory  # it needs transformers

        config = plan_memory.read_config(args)
    for name in (*MEMORY_SWITCHES, "mlp_slice", "lora", "no_optimizer", "gpu_memory", "host_memory"):
        if args.model is None and getattr(args, name):
            raise ValueError(f"{flag(name)} needs --model")
    if args.mask_from and args.mask is None:
        args.mask = "full"
    job = shapes.fill_defaults(args)
    limits = {"seq_len": MAX_TOKENS, "batch": MAX_BATCH, "heads": MAX_HEADS, "ring": MOST_RANKS, "ulysses": MOST_RANKS}
    for name, limit in limits.items():
        if getattr(job, name) > limit:
            raise ValueError(f"{flag(name)} is {getattr(job, name)}; the limit is {limit}")
    if job.draw:
        shapes.require_matplotlib("--draw")
    rates, local_len = Rates(read_bandwidth(job.link_bandwidth)), -(-job.seq_len // (job.ring * job.ulysses))
    offsets = job.documents and torch.tensor([0, *job.documents]).cumsum(0)
    general = job.mask_from and _mask_in(job.mask_from, job.seq_len)
    tokens = read_plan_tokens(job.seq_len, MaskArguments(cu_seqlens=offsets, mask=general))
    tokens = tokens._replace(mask=tokens.mask and tokens.mask.for_call(job.batch, job.seq_len))
    window, slots = read_window(job.mask == "causal", job.window), local_len * job.ulysses
    mask = VisibleKeys(window, tokens, None, slots * job.ring)
    (heads,) = split_heads(job.heads, job.key_heads, job.ulysses, 1)
    most_heads, most_key_heads = (max(map(len, shares)) for shares in heads)
    shape = Shape(job.batch, most_heads, most_key_heads, job.head_dim, job.dtype.itemsize)

    chosen = place("auto", tokens, window, job.ring, slots, rates)
    names = [name for name in (*LAYOUTS, BY_WORK) if name != "striped" or job.seq_len <= MOST_STRIPED_TOKENS]
    placements = [
        chosen if name == chosen.layout else place(name, tokens, window, job.ring, slots, rates) for name in names
    ]
    print(f"{job.seq_len} tokens on ring {job.ring} x Ulysses {job.ulysses}: each rank holds {local_len} tokens,")
    print(f"and attends with up to {shape.heads} query and {shape.key_heads} KV heads. The busiest rank, per layer:\n")
    print(
        f"{'layout':<12}{'exchange':<9}{'steps':>6}{'balance':>9}{'sent MiB':>10}{'peak MiB':>10}{'ms':>10}  of ideal"
    )
    for placement in placements:
        relayed, steps, balance, sent, peak, seconds, ideal = estimate(mask, placement, job.ulysses, shape, rates)
        exchange = "relayed" if relayed else "planned" if steps > 1 else "none"
        counts = f"{exchange:<9}{steps:>6}{balance:>9.0%}{sent / MIB:>10.1f}{peak / MIB:>10.1f}"
        times = f"{seconds * 1e3:>10.2f}{ideal / seconds:>10.0%}"
        print(f"{placement.layout:<12}{counts}{times}{'  <- auto' * (placement is chosen)}")
    print(f"\nms: an estimate of both passes on an H100, with {rates.bandwidth / 1e9:g} GB/s between ring ranks.")
    print("sent: forward plus backward. peak: the backward pass, with q, k, v, the output and their gradients.")
    print(f"\nWho holds which tokens under {chosen.layout}:\n{holdings(chosen)}")
    if job.draw:
        draw([(placement.layout, mask, placement) for placement in placements], job.draw)
        print(f"Drew {job.draw}")
    if job.model is not None:
        plan_memory.report(job, config, local_len)
    return 0


def _mask_in(path: Path, seq_len: int) -> Mask:
    names = runpy.run_path(str(path), {"seq_len": seq_len})
    if names.get("mask") is None:
        raise ValueError(f"{path} defines no `mask`; see docs/masks.md")
    return names["mask"]
