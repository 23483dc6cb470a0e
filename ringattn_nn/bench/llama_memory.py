"""The suites of `python -m ringattn_nn.bench.llama` for the memory options: length, speed, offloading, the estimate."""

from __future__ import annotations

import gc
import statistics
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ringattn_nn import hf
from ringattn_nn.bench.llama_steps import GIB, Setting, make_batch, make_model, ratio, try_step
from ringattn_nn.config import SPConfig
from ringattn_nn.hf.memory.advice import SLICE, flags_of
from ringattn_nn.hf.memory.estimate import Choices, Degrees, activation_bytes, layer_shape
from ringattn_nn.hf.models.adapter import require_adapter

Rows = Iterator[dict[str, Any]]


class Bench(NamedTuple):
    shape: dict[str, Any]
    device: torch.device
    repeats: int
    tokens: int | None = None  # in the place of the suite's own
    layers: int = 32  # whose weights and gradients are on the device

    def model(self) -> Any:
        gc.collect()
        return make_model(self.shape, Setting(self.layers, checkpointing=True), 1 << 20, self.device, torch.bfloat16)

    def fuse(self, model: Any, with_loss: bool = False) -> bool:
        """Apply Liger where it runs. It changes transformers' RoPE for the whole process."""
        if self.device.type == "cpu":
            return False
        from liger_kernel.transformers import apply_liger_kernel_to_llama

        apply_liger_kernel_to_llama(model=hf.disable(model), fused_linear_cross_entropy=with_loss)
        return True

    def ours(self, model: Any, tokens: int, choices: Choices, layers: int | None = None, warm: bool = True) -> Any:
        """`layers` of them run, and the others' weights and gradients lie idle."""
        config, batch = SPConfig(), make_batch(tokens, 1, self.shape["vocab_size"], self.device)
        options = {name: getattr(choices, name) for name in ("keep_attention", "offload", "mlp_slice")}
        hf.enable(model, config, chunked_loss=True, **options)
        model.model.config.num_hidden_layers = layers = layers or self.layers
        row: dict[str, Any] = {"side": "ours", "tokens": tokens, "layers": layers, "options": flags_of(choices)}
        row |= self.measure(model, lambda: model(**hf.shard_batch(batch, config)).loss, warm)
        step = activation_bytes(
            layer_shape(model.model.config), self.shape["vocab_size"], tokens, Degrees(), choices, 2
        )
        estimated = (step + 2 * sum(each.nbytes for each in model.parameters())) / GIB
        pinned = sum(pool.bytes for pool in require_adapter(model).saving.pools.values()) / GIB
        model.model.config.num_hidden_layers = self.layers
        return row | {"pinned_gib": pinned, "estimated_gib": estimated, "of_peak": ratio(estimated, row["peak_gib"])}

    def measure(self, model: Any, loss_of_batch: Callable[[], Tensor], warm: bool) -> dict[str, Any]:
        """The figures are None if it runs out of memory."""
        tried = [try_step(model, loss_of_batch) for _ in range(1 + self.repeats if warm else 1)]
        if not (steps := [each for each in tried[warm:] if each is not None]):
            return dict.fromkeys(("seconds", "loss", "peak_gib"))
        peak = None if self.device.type == "cpu" else torch.get_device_module(self.device).max_memory_allocated() / GIB
        return {"seconds": statistics.median(each.seconds for each in steps), "loss": steps[-1].loss, "peak_gib": peak}


def length(bench: Bench) -> Rows:
    """One step at 500k tokens through four layers, and through six: the peak must be the same."""
    model = bench.model()
    choices = Choices(keep_attention=True, offload=True, mlp_slice=4 * SLICE, fused=bench.fuse(model))
    for layers in (4, 6):
        yield bench.ours(model, bench.tokens or 500_000, choices, min(layers, bench.layers), warm=False)


def speed(bench: Bench) -> Rows:
    """All layers at 32k: plain checkpointing, then with each option, then stock transformers with all of Liger."""
    model, tokens = bench.model(), bench.tokens or 32768
    plain = bench.ours(model, tokens, Choices())
    yield plain

    def beside_plain(row: dict[str, Any]) -> dict[str, Any]:
        return row | {"speedup": ratio(plain["seconds"], row["seconds"])}

    yield beside_plain(bench.ours(model, tokens, Choices(keep_attention=True)))
    if bench.fuse(model):
        yield beside_plain(bench.ours(model, tokens, Choices(keep_attention=True, fused=True)))
        bench.fuse(model, with_loss=True)
        batch = make_batch(tokens, 1, bench.shape["vocab_size"], bench.device)
        row = {"side": "stock", "tokens": tokens, "layers": bench.layers, "options": "Liger, with its loss"}
        yield beside_plain(row | bench.measure(model, lambda: model(**batch).loss, warm=True))


def offloading(bench: Bench) -> Rows:
    """At 64k, in the quickest setting, where copies have the least to hide behind."""
    model, tokens = bench.model(), bench.tokens or 65536
    choices = Choices(keep_attention=True, mlp_slice=4 * SLICE, fused=bench.fuse(model))
    on_device = bench.ours(model, tokens, choices)
    yield on_device
    moved = bench.ours(model, tokens, choices._replace(offload=True))
    yield moved | {"slowdown": ratio(moved["seconds"], on_device["seconds"])}


def estimate(bench: Bench) -> Rows:
    """The peak of `ringattn-nn plan --model` beside the measured one."""
    model, tokens = bench.model(), bench.tokens or 32768
    yield bench.ours(model, tokens, Choices(), warm=False)
    yield bench.ours(model, tokens, Choices(keep_attention=True, mlp_slice=SLICE), warm=False)
    yield bench.ours(model, 4 * tokens, Choices(offload=True, mlp_slice=SLICE), min(4, bench.layers), warm=False)


SUITES: dict[str, Callable[[Bench], Rows]] = {
    "length": length,
    "speed": speed,
    "offload": offloading,
    "estimate": estimate,
}
