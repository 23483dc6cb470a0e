"""A training step of Llama-3-8B's shape on one device, under the memory options and beside stock transformers.

Run it with `python -m ringattn_nn.bench.llama`. A step is the forward and backward pass, sharding included, with no
optimizer. Each row has its peak's estimate too.
"""

from __future__ import annotations

import argparse
import gc
import json
import statistics
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.models.llama import modeling_llama

from ringattn_nn import hf
from ringattn_nn.bench.llama_steps import GIB, LLAMA_3_8B, TOY, Setting, make_batch, make_model, ratio, try_step
from ringattn_nn.config import SPConfig
from ringattn_nn.exactness import replaced
from ringattn_nn.hf.enable.adapter import require_adapter
from ringattn_nn.hf.memory import offload
from ringattn_nn.hf.memory.advice import SLICE, flags_of
from ringattn_nn.hf.memory.estimate import Choices, Degrees, activation_bytes, host_bytes, layer_shape

Rows = Iterator[dict[str, Any]]
FEW_LAYERS, WARM_UP_LAYERS = 4, 2
REPLACED_BY_LIGER = ("apply_rotary_pos_emb", "LlamaRMSNorm", "LlamaMLP")


class Bench(NamedTuple):
    """The model and the sizes that a suite measures."""

    shape: dict[str, Any]
    device: torch.device
    repeats: int
    tokens: int | None = None  # in the place of the suite's own
    layers: int = 32  # whose weights and gradients are on the device

    @contextmanager
    def model(self, liger: bool = False, ligers_loss: bool = False) -> Iterator[Any]:
        """A new model. Liger's changes to transformers are undone afterwards."""
        gc.collect()  # an enabled model refers to itself
        model = make_model(self.shape, Setting(self.layers, checkpointing=True), 1 << 20, self.device, torch.bfloat16)
        with replaced(modeling_llama, **dict.fromkeys(REPLACED_BY_LIGER if liger else ())):
            if liger:
                from liger_kernel.transformers import apply_liger_kernel_to_llama

                apply_liger_kernel_to_llama(model=model, fused_linear_cross_entropy=ligers_loss)
            yield model

    @property
    def runs_liger(self) -> bool:
        """Liger's kernels need an accelerator."""
        return self.device.type != "cpu"

    def ours(self, tokens: int, choices: Choices, layers: int | None = None, warm: bool = True) -> dict[str, Any]:
        """`layers` of them run, and the others' weights and gradients lie idle."""
        config, batch = SPConfig(), make_batch(tokens, self.shape["vocab_size"], self.device)
        options = {name: getattr(choices, name) for name in ("keep_attention", "offload", "mlp_slice")}
        layers = min(layers or self.layers, self.layers)
        with self.model(choices.fused) as model:
            hf.enable(model, config, chunked_loss=True, **options)
            shape, pools = layer_shape(model.config)._replace(depth=layers), require_adapter(model).saving.pools
            if warm and choices.offload and offload.has_own_memory(model.device):
                needed = host_bytes(shape, tokens, Degrees(), choices.keep_attention, 2)
                pools[model.device].reserve(needed + layers * offload.PAGE_BYTES)  # the warm-up has fewer layers
            row = {"side": "ours", "tokens": tokens, "layers": layers, "options": flags_of(choices)}
            measured = self.measure(model, lambda: model(**hf.shard_batch(batch, config)).loss, layers, warm)
        step = activation_bytes(shape, self.shape["vocab_size"], tokens, Degrees(), choices, 2)
        estimated = (step + 2 * sum(weight.nbytes for weight in model.parameters())) / GIB
        memory = {"pinned_gib": sum(pool.bytes for pool in pools.values()) / GIB, "estimated_gib": estimated}
        return row | measured | memory | {"of_peak": ratio(estimated, measured["peak_gib"])}

    def stock_with_liger(self, tokens: int) -> dict[str, Any]:
        """The row of stock transformers, with all of Liger."""
        batch = make_batch(tokens, self.shape["vocab_size"], self.device)
        row = {"side": "stock", "tokens": tokens, "layers": self.layers, "options": "Liger, with its loss"}
        with self.model(liger=True, ligers_loss=True) as model:
            return row | self.measure(model, lambda: model(**batch).loss, self.layers, warm=True)

    def measure(self, model: Any, loss_of_batch: Callable[[], Tensor], layers: int, warm: bool) -> dict[str, Any]:
        """The figures are None if it runs out of memory."""
        if warm:
            model.model.config.num_hidden_layers = min(WARM_UP_LAYERS, layers)
            try_step(model, loss_of_batch)
        model.model.config.num_hidden_layers = layers
        tried = [try_step(model, loss_of_batch) for _ in range(self.repeats if warm else 1)]
        if not (steps := [step for step in tried if step is not None]):
            return dict.fromkeys(("seconds", "loss", "gradient_norm", "peak_gib"))
        peak = None if self.device.type == "cpu" else torch.get_device_module(self.device).max_memory_allocated() / GIB
        return {
            "seconds": statistics.median(step.seconds for step in steps),
            "loss": steps[-1].loss,
            "gradient_norm": model.model.layers[0].self_attn.k_proj.weight.grad.float().norm().item(),
            "peak_gib": peak,
        }


def length(bench: Bench) -> Rows:
    """A first step, pinning included, at 500k tokens through four layers."""
    choices = Choices(keep_attention=True, offload=True, mlp_slice=SLICE)
    yield bench.ours(bench.tokens or 500_000, choices, FEW_LAYERS, warm=False)


def speed(bench: Bench) -> Rows:
    """All layers at 32k: plain checkpointing, then with each option, then stock transformers with all of Liger."""
    tokens = bench.tokens or 32768
    plain = bench.ours(tokens, Choices())
    yield plain

    def beside_plain(row: dict[str, Any]) -> dict[str, Any]:
        return row | {"speedup": ratio(plain["seconds"], row["seconds"])}

    yield beside_plain(bench.ours(tokens, Choices(keep_attention=True)))
    if bench.runs_liger:
        yield beside_plain(bench.ours(tokens, Choices(keep_attention=True, fused=True)))
        yield beside_plain(bench.stock_with_liger(tokens))


def offloading(bench: Bench) -> Rows:
    """At 64k, in the quickest setting, where copies have the least to hide behind. Four layers must peak as high."""
    tokens = bench.tokens or 65536
    choices = Choices(keep_attention=True, mlp_slice=4 * SLICE, fused=bench.runs_liger)
    on_device = bench.ours(tokens, choices)
    yield on_device
    moved = bench.ours(tokens, choices._replace(offload=True))
    yield moved | {"slowdown": ratio(moved["seconds"], on_device["seconds"])}
    yield bench.ours(tokens, choices._replace(offload=True), FEW_LAYERS, warm=False)


SUITES: dict[str, Callable[[Bench], Rows]] = {"length": length, "speed": speed, "offload": offloading}


def main() -> None:
    """Read the flags, and print a line for each row."""
    parser = argparse.ArgumentParser(prog="python -m ringattn_nn.bench.llama", description=__doc__)
    parser.add_argument("--suite", nargs="+", choices=SUITES, default=["speed"])
    parser.add_argument("--tokens", type=int, help="default: the suite's own")
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--repeats", type=int, default=2, help="timed steps, after a warm-up")
    parser.add_argument("--toy", action="store_true", help="a tiny model instead of Llama-3-8B's shape")
    parser.add_argument("--json", type=Path, help="write the rows here too")
    args = parser.parse_args()
    if (args.tokens is not None and args.tokens < 2) or min(args.repeats, args.layers) < 1:
        parser.error("--tokens must be at least 2, and --repeats and --layers at least 1")
    if not torch.get_device_module(args.device).is_available():
        parser.error(f"there is no {args.device} device here; try --device cpu --toy --tokens 256")
    measured, bench = [], Bench(TOY if args.toy else LLAMA_3_8B, args.device, args.repeats, args.tokens, args.layers)
    for row in (row for suite in args.suite for row in SUITES[suite](bench)):
        rounded = {name: f"{value:.4g}" if isinstance(value, float) else value for name, value in row.items()}
        print(", ".join(f"{name} {value}" for name, value in rounded.items()), flush=True)
        measured.append(row)
        if args.json:
            args.json.write_text(json.dumps(measured, indent=2))


if __name__ == "__main__":
    main()
