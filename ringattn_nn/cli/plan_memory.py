"""`ringattn-nn plan --model`: the memory of a training step under each set of options, from the model's config."""

from __future__ import annotations

import argparse
from typing import Any

import torch
from transformers import AutoConfig

from ringattn_nn.finetune.models import adapter_and_base, blaming, full_name
from ringattn_nn.hf.memory.advice import LADDER, count_parameters, flags_of
from ringattn_nn.hf.memory.estimate import (
    Choices,
    Degrees,
    activation_bytes,
    gathered_bytes,
    host_bytes,
    layer_shape,
    state_bytes,
)
from ringattn_nn.hf.memory.host import GIB, host_memory

H100_GIB = 79.2
USABLE = 0.95  # the rest is for CUDA's context, NCCL's buffers and gaps between allocations


def read_config(args: argparse.Namespace) -> Any:
    """Also gives `args` the model's heads."""
    source = full_name(args.model, "--model")
    with blaming(source):
        _, base = adapter_and_base(source)
        config = AutoConfig.from_pretrained(base)
    layers = layer_shape(config)
    for name in ("heads", "key_heads", "head_dim"):
        if getattr(args, name) is not None:
            raise ValueError(f"--{name.replace('_', '-')} cannot go with --model, whose config gives it")
        setattr(args, name, getattr(layers, name))
    return config


def report(job: argparse.Namespace, config: Any, local_len: int) -> None:
    layers, degrees, itemsize = layer_shape(config), Degrees(job.ring, job.ulysses), job.dtype.itemsize
    layers = layers._replace(fp32_residual=not (job.lora or job.fsdp or job.no_optimizer))
    parameters, adapter = count_parameters(config, job.lora)
    vocabulary, tokens = config.get_text_config().vocab_size, job.batch * local_len
    state = state_bytes(parameters, adapter, itemsize, has_optimizer=not job.no_optimizer)
    if job.fsdp:
        state = state // (job.ring * job.ulysses) + gathered_bytes(layers, vocabulary, parameters, itemsize)
    # Without --fsdp each rank reads all weights, with it its shard, in the dtype that they are trained or kept in.
    loaded_itemsize = itemsize if job.lora or job.no_optimizer else torch.float32.itemsize
    loading = parameters * loaded_itemsize / (job.ring * job.ulysses if job.fsdp else 1) / GIB
    what = "weights and gradients" if job.no_optimizer else "weights, and fp32 gradients and Adam state"
    found = torch.cuda.get_device_properties(0).total_memory / GIB if torch.cuda.is_available() else H100_GIB
    device_gib = job.gpu_memory or found
    host_gib = job.host_memory or host_memory()[0] / GIB / min(job.ring * job.ulysses, 8)

    checkpointing = job.activation_checkpointing or job.keep_attention or job.offload
    given = Choices(checkpointing, job.keep_attention, job.offload, job.mlp_slice, job.liger)
    ladder = [choices._replace(fused=job.liger) for choices in LADDER]
    print(f"\n{job.model}: {parameters / 1e9:.2f}B parameters in {layers.depth} layers; {tokens} tokens on each rank.")
    print(f"Estimated GiB per rank. Of the GPU's, {state / GIB:.1f} are {what}.")
    print(f"Before the first step, loading takes {loading:.1f} GiB of host memory.\n")
    print(f"{'GPU':>8}{'host':>8}  fits  options")
    fitting = []
    for choices in dict.fromkeys([*ladder, given]):
        step = activation_bytes(layers, vocabulary, tokens, degrees, choices, itemsize)
        on_device = (state + step) / GIB
        on_host = host_bytes(layers, tokens, degrees, choices.keep_attention, itemsize) / GIB * choices.offload
        fits = on_device <= USABLE * device_gib and on_host <= USABLE * host_gib
        fitting += [choices] * fits
        mark = "  <- given" * (choices == given != ladder[0])
        print(f"{on_device:>8.1f}{on_host:>8.1f}  {'yes' if fits else 'no':<6}{flags_of(choices) or 'none'}{mark}")
    room = f"{device_gib:.0f} GiB on the GPU and {host_gib:.0f} on the host, per rank"
    if loading > USABLE * host_gib and (job.host_memory or torch.cuda.is_available()):  # else it is another machine's
        print(
            f"\nLoading takes {loading:.1f} GiB, and the host has {host_gib:.0f} per rank. Use --fsdp, on more ranks."
        )
    elif fitting:
        print(f"\nThe cheapest options that fit {room}: {flags_of(fitting[0]) or 'none are needed'}")
    else:
        print(f"\nNothing fits {room}. Use more ranks, or --lora or --fsdp if the weights take the room.")
