"""A training step of a few Llama-3-8B layers on one device, beside stock transformers with SDPA.

Run it with `python -m ringattn_nn.bench.llama`. A step is the forward and backward pass, sharding included, with no
optimizer. Both sides use the same weights, and take turns.
"""

from __future__ import annotations

import argparse
import gc
import json
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ringattn_nn.config import SPConfig

LLAMA_3_8B = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
TOY = {
    "vocab_size": 512,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}
DOCUMENTS = 16
GIB = 2**30


class Setting(NamedTuple):
    layers: int
    checkpointing: bool


# At 32k tokens stock's logits take 47 GiB, which leaves an H100 room for two layers' activations.
SETTINGS = (Setting(layers=4, checkpointing=True), Setting(layers=2, checkpointing=False))


class Step(NamedTuple):
    seconds: float
    loss: float
    activation_gib: float | None  # the peak above the weights and their gradients; not measured on a CPU


def run(
    tokens: int = 32768,
    *,
    device: str | torch.device = "cuda",
    shape: dict[str, Any] = LLAMA_3_8B,
    settings: Sequence[Setting] = SETTINGS,
    dtype: torch.dtype = torch.bfloat16,
    repeats: int = 2,
) -> list[dict[str, Any]]:
    """A row per setting, for one document and for packed ones. Figures of a side that ran out of memory are None."""
    return list(rows(tokens, torch.device(device), shape, settings, dtype, repeats))


def rows(
    tokens: int,
    device: torch.device,
    shape: dict[str, Any],
    settings: Sequence[Setting],
    dtype: torch.dtype,
    repeats: int,
) -> Iterator[dict[str, Any]]:
    for setting in settings:
        model = make_model(shape, setting, tokens, device, dtype)
        for documents in (1, min(DOCUMENTS, tokens)):
            batch = make_batch(tokens, documents, shape["vocab_size"], device)
            yield {"tokens": tokens, **setting._asdict(), "documents": documents, **compare(model, batch, repeats)}
        del model
        gc.collect()  # an enabled model refers to itself, and stock needs all the room


def make_model(shape: dict[str, Any], setting: Setting, tokens: int, device: torch.device, dtype: torch.dtype) -> Any:
    from transformers import AutoModelForCausalLM, LlamaConfig

    torch.manual_seed(0)
    config = LlamaConfig(**shape, num_hidden_layers=setting.layers, max_position_embeddings=tokens, use_cache=False)
    with device:
        model = AutoModelForCausalLM.from_config(config, dtype=dtype, attn_implementation="sdpa").train()
    if setting.checkpointing:
        (getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable)()
    return model


def make_batch(tokens: int, documents: int, vocab_size: int, device: torch.device) -> dict[str, Tensor]:
    generator = torch.Generator().manual_seed(0)
    input_ids = torch.randint(vocab_size, (1, tokens), generator=generator)
    batch = {"input_ids": input_ids, "labels": input_ids}
    if documents > 1:
        starts = sorted((torch.randperm(tokens - 1, generator=generator)[: documents - 1] + 1).tolist())
        lengths = torch.tensor([0, *starts, tokens]).diff().tolist()
        positions = torch.cat([torch.arange(length) for length in lengths])[None]
        batch |= {"position_ids": positions, "labels": input_ids.masked_fill(positions == 0, -100)}
    return {name: tensor.to(device) for name, tensor in batch.items()}


def compare(model: Any, batch: dict[str, Tensor], repeats: int) -> dict[str, Any]:
    from ringattn_nn import hf

    config = SPConfig()
    sides: dict[str, tuple[Callable[..., Any], Callable[[], Tensor]]] = {
        "stock": (hf.disable, lambda: model(**batch).loss),
        "ours": (
            partial(hf.enable, config=config, chunked_loss=True),
            lambda: model(**hf.shard_batch(batch, config)).loss,
        ),
    }
    steps: dict[str, list[Step]] = {name: [] for name in sides}
    gradients = {}
    for turn in range(1 + repeats):  # the first warms up
        for name, (switch, loss_of_batch) in sides.items():
            switch(model)
            if len(steps[name]) == turn and (step := try_step(model, loss_of_batch)) is not None:
                steps[name].append(step)
                gradients[name] = model.model.layers[0].self_attn.k_proj.weight.grad.to("cpu", torch.float32, copy=True)

    row: dict[str, Any] = {}
    for name, taken in steps.items():
        timed = taken[1:]
        row[f"{name}_seconds"] = statistics.median(step.seconds for step in timed) if timed else None
        row[f"{name}_activation_gib"] = timed[-1].activation_gib if timed else None
        row[f"{name}_loss"] = timed[-1].loss if timed else None
    row["speedup"] = ratio(row["stock_seconds"], row["ours_seconds"])
    row["memory_ratio"] = ratio(row["ours_activation_gib"], row["stock_activation_gib"])
    row["gradient_error"] = None  # of the first layer's key projection, which every attention call reaches
    if len(gradients) == len(sides):
        row["gradient_error"] = float((gradients["ours"] - gradients["stock"]).norm() / gradients["stock"].norm())
    return row


def try_step(model: Any, loss_of_batch: Callable[[], Tensor]) -> Step | None:
    """None if it runs out of memory. Gradients stay allocated between steps, so that they are not counted."""
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.zero_()
    runtime = None if model.device.type == "cpu" else torch.get_device_module(model.device)
    if runtime is not None:
        runtime.synchronize()
        runtime.reset_peak_memory_stats()
        resident = runtime.memory_allocated()
    start = time.perf_counter()
    try:
        loss = loss_of_batch()
        loss.backward()
    except torch.OutOfMemoryError:
        return None
    if runtime is None:
        return Step(time.perf_counter() - start, loss.item(), None)
    runtime.synchronize()
    return Step(time.perf_counter() - start, loss.item(), (runtime.max_memory_allocated() - resident) / GIB)


def ratio(top: float | None, bottom: float | None) -> float | None:
    return top / bottom if top and bottom else None


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m ringattn_nn.bench.llama", description=__doc__)
    parser.add_argument("--tokens", type=int, default=32768)
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--repeats", type=int, default=2, help="timed steps per side, after one that warms up")
    parser.add_argument("--toy", action="store_true", help="a tiny model instead of Llama-3-8B's shape")
    parser.add_argument("--json", type=Path, help="write the rows here too")
    args = parser.parse_args()
    if args.tokens < 2 or args.repeats < 1:
        parser.error("--tokens must be at least 2, and --repeats at least 1")
    if not torch.get_device_module(args.device).is_available():
        parser.error(f"there is no {args.device} device here; try --device cpu --toy --tokens 256")
    measured = []
    for row in rows(args.tokens, args.device, TOY if args.toy else LLAMA_3_8B, SETTINGS, torch.bfloat16, args.repeats):
        rounded = {name: f"{value:.4g}" if isinstance(value, float) else value for name, value in row.items()}
        print(", ".join(f"{name} {value}" for name, value in rounded.items()), flush=True)
        measured.append(row)
        if args.json:
            args.json.write_text(json.dumps(measured, indent=2))


if __name__ == "__main__":
    main()
