"""A training step of a few Llama-3-8B layers on one device, beside stock transformers with SDPA.

Run it with `python -m ringattn_nn.bench.llama`. A step is the forward and backward pass, sharding included, with no
optimizer. Both sides use the same weights, and take turns. `--suite` measures the memory options instead.
"""

from __future__ import annotations

import argparse
import gc
import json
import statistics
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ringattn_nn.bench.llama_steps import Measurement, Setting, make_batch, make_model, ratio, try_step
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


# At 32k tokens stock's logits take 47 GiB, which leaves an H100 room for two layers' activations.
SETTINGS = (Setting(layers=4, checkpointing=True), Setting(layers=2, checkpointing=False))


def rows(
    tokens: int,
    device: torch.device,
    shape: dict[str, Any],
    settings: Sequence[Setting],
    dtype: torch.dtype,
    repeats: int,
) -> Iterator[dict[str, Any]]:
    """A row per setting, for one document and for packed ones. Figures of a side that ran out of memory are None."""
    for setting in settings:
        model = make_model(shape, setting, tokens, device, dtype)
        for documents in (1, min(DOCUMENTS, tokens)):
            batch = make_batch(tokens, documents, shape["vocab_size"], device)
            yield {"tokens": tokens, **setting._asdict(), "documents": documents, **compare(model, batch, repeats)}
        del model
        gc.collect()  # an enabled model refers to itself, and stock needs all the room


def compare(model: Any, batch: dict[str, Tensor], repeats: int) -> dict[str, Any]:
    """Both sides' time, memory and loss on one batch, and how far their gradients differ."""
    from ringattn_nn import hf

    config = SPConfig()
    sides: dict[str, tuple[Callable[..., Any], Callable[[], Tensor]]] = {
        "stock": (hf.disable, lambda: model(**batch).loss),
        "ours": (
            partial(hf.enable, config=config, chunked_loss=True),
            lambda: model(**hf.shard_batch(batch, config)).loss,
        ),
    }
    steps: dict[str, list[Measurement]] = {name: [] for name in sides}
    gradients = {}
    for turn in range(repeats):
        for name, (switch, loss_of_batch) in sides.items():
            switch(model)
            # The first step after `enable` also probes the model, which a job does only once.
            is_warm = len(steps[name]) == turn and try_step(model, loss_of_batch) is not None
            if is_warm and (step := try_step(model, loss_of_batch)) is not None:
                steps[name].append(step)
                gradients[name] = model.model.layers[0].self_attn.k_proj.weight.grad.to("cpu", torch.float32, copy=True)

    row: dict[str, Any] = {}
    for name, timed in steps.items():
        row[f"{name}_seconds"] = statistics.median(step.seconds for step in timed) if timed else None
        row[f"{name}_activation_gib"] = timed[-1].activation_gib if timed else None
        row[f"{name}_loss"] = timed[-1].loss if timed else None
    row["speedup"] = ratio(row["stock_seconds"], row["ours_seconds"])
    row["memory_ratio"] = ratio(row["ours_activation_gib"], row["stock_activation_gib"])
    row["gradient_error"] = None  # of the first layer's key projection, which every attention call reaches
    if len(gradients) == len(sides):
        row["gradient_error"] = float((gradients["ours"] - gradients["stock"]).norm() / gradients["stock"].norm())
    return row


def main() -> None:
    """Read the flags, and print a line for each row."""
    from ringattn_nn.bench import llama_memory  # it needs transformers

    parser = argparse.ArgumentParser(prog="python -m ringattn_nn.bench.llama", description=__doc__)
    parser.add_argument("--suite", nargs="+", choices=llama_memory.SUITES, help="see docs/memory.md")
    parser.add_argument("--tokens", type=int, help="default: 32768, or the suite's own")
    parser.add_argument("--layers", type=int, default=32, help="of a suite's model")
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--repeats", type=int, default=2, help="timed steps per side, after a warm-up")
    parser.add_argument("--toy", action="store_true", help="a tiny model instead of Llama-3-8B's shape")
    parser.add_argument("--json", type=Path, help="write the rows here too")
    args = parser.parse_args()
    if (args.tokens is not None and args.tokens < 2) or min(args.repeats, args.layers) < 1:
        parser.error("--tokens must be at least 2, and --repeats and --layers at least 1")
    if not torch.get_device_module(args.device).is_available():
        parser.error(f"there is no {args.device} device here; try --device cpu --toy --tokens 256")
    measured, shape = [], TOY if args.toy else LLAMA_3_8B
    if args.suite is None:
        coming = rows(args.tokens or 32768, args.device, shape, SETTINGS, torch.bfloat16, args.repeats)
    else:
        bench = llama_memory.Bench(shape, args.device, args.repeats, args.tokens, args.layers)
        coming = (row for suite in args.suite for row in llama_memory.SUITES[suite](bench))
    for row in coming:
        rounded = {name: f"{value:.4g}" if isinstance(value, float) else value for name, value in row.items()}
        print(", ".join(f"{name} {value}" for name, value in rounded.items()), flush=True)
        measured.append(row)
        if args.json:
            args.json.write_text(json.dumps(measured, indent=2))


if __name__ == "__main__":
    main()
