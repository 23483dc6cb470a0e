import copy
import re
import sys
from contextlib import nullcontext

import diffusers
import pytest
import torch
from diffusers import hooks
from torch._dynamo.testing import CompileCounter

import ringattn_nn as ra
from ringattn_nn import diffusion
from ringattn_nn.bench import meters, wan
from tests.diffusion import classes, tiny  # noqa: F401
from tests.diffusion.references import TOLERANCE, error, errors, output_of
from tests.support.ranks import config_of
from tests.support.sweeps import only

STEPS = 6
CACHES = {
    "first block": lambda: hooks.FirstBlockCacheConfig(threshold=0.1),
    "pyramid": lambda: hooks.PyramidAttentionBroadcastConfig(2, cross_attention_block_skip_range=3),
    "faster": lambda: hooks.FasterCacheConfig(is_guidance_distilled=True, attention_weight_callback=lambda _: 0.5),
    "Taylor": lambda: hooks.TaylorSeerCacheConfig(
        2, 1, taylor_factors_dtype=torch.float32, cache_identifiers=[".*attn1", "proj_out"]
    ),
    "magnitude": lambda: hooks.MagCacheConfig(num_inference_steps=STEPS, mag_ratios=[0.99] * STEPS),
    "spectral": lambda: hooks.SeaCacheConfig(threshold=9.0),
}


@torch.no_grad()
def denoise(model, inputs):
    """Only the last frame changes, so a rank that judged by its own tokens would decide otherwise."""
    latents, outputs = inputs["hidden_states"].clone(), []
    for step in range(STEPS):
        latents[:, :, -1] += 0.1
        with model.cache_context("cond", step_index=step, num_inference_steps=STEPS, timestep=500, sigma=0.5):
            outputs.append(output_of(model, inputs | {"hidden_states": latents}))
    return torch.stack(outputs)


def cached(name, cache):
    model, inputs = tiny.build(name, num_layers=3)
    stock, uncached = copy.deepcopy(model), denoise(model, inputs)
    stock.enable_cache(CACHES[cache]())
    diffusion.enable(model, config_of(2)).enable_cache(CACHES[cache]())
    expected = denoise(stock, inputs)
    return error(denoise(model, inputs), expected), error(uncached, expected)


@pytest.mark.parametrize(
    ("name", "cache"),
    only(
        [("Wan", "first block"), ("Wan", "pyramid")],
        [*(("Wan", cache) for cache in CACHES), ("HunyuanVideo", "first block")],
    ),
)
def test_a_cache_skips_what_it_skips_in_stock(pair, name, cache):
    for ours, what_skipping_does in pair.run(cached, name, cache):
        assert ours < TOLERANCE and what_skipping_does > 50 * TOLERANCE


def test_calibrating_a_cache_is_refused():
    model, inputs = tiny.build("Wan")
    diffusion.enable(model, ra.SPConfig()).enable_cache(hooks.MagCacheConfig(calibrate=True))
    with pytest.raises(ValueError, match="MagCache would calibrate on a shard"):
        denoise(model, inputs)


def sequentially(model, folder):
    pytest.importorskip("accelerate").cpu_offload(model, torch.device("cpu"))


def in_groups(model, folder):
    model.enable_group_offload(torch.device("cpu"), num_blocks_per_group=2, offload_to_disk_path=folder)


def in_float8(model, folder):
    model.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32)


def skipping_attention(model, folder):
    diffusers.apply_layer_skip(model, diffusers.LayerSkipConfig([1], "transformer_blocks", False, True, False))


@torch.no_grad()
def prepared(prepare, folder):
    model, inputs = tiny.build("CogView4")
    stock, rank = copy.deepcopy(model), config_of(2).rank
    prepare(stock, f"{folder}/stock {rank}")
    prepare(diffusion.enable(model, config_of(2)), f"{folder}/ours {rank}")
    return max(error(output_of(model, inputs), output_of(stock, inputs)) for _ in range(2))


@pytest.mark.parametrize("prepare", only([sequentially], [sequentially, in_groups, in_float8, skipping_attention]))
def test_offloading_and_other_hooks(pair, prepare, tmp_path):
    assert max(pair.run(prepared, prepare, tmp_path)) < TOLERANCE


@torch.no_grad()
def compiled_blocks(name):
    torch._dynamo.reset()
    model, inputs = tiny.build(name)
    expected, counter = output_of(model, inputs), CompileCounter()
    diffusion.enable(model, config_of(2)).compile_repeated_blocks(fullgraph=True, backend=counter)
    return max(error(output_of(model, inputs), expected) for _ in range(2)), counter.frame_count


@pytest.mark.parametrize("name", only(["Wan"], ["Wan", "QwenImage"]))
def test_compiled_blocks_are_one_graph(pair, name):
    for worst, graphs in pair.run(compiled_blocks, name):
        assert worst < TOLERANCE and graphs == 1


def compiled_training(whole):
    torch._dynamo.reset()
    model, inputs = tiny.build("HunyuanVideo")
    model.enable_gradient_checkpointing()
    stock = copy.deepcopy(model)
    model.compile(backend="aot_eager") if whole else model.compile_repeated_blocks(fullgraph=True, backend="aot_eager")
    calls = inputs, tiny.hunyuan(frames=1, width=6)
    with pytest.warns(UserWarning, match="compile_repeated_blocks") if whole else nullcontext():
        return max(errors(model, config_of(2), *calls, stock=stock))


@pytest.mark.sweep
@pytest.mark.parametrize("whole", [False, True])
def test_compiled_training(pair, whole):
    assert max(pair.run(compiled_training, whole)) < TOLERANCE


def test_the_benchmark_runs(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["wan", "--toy", "--device", "cpu", "--layers", "1"])
    monkeypatch.setattr(meters, "CPU_ROUNDS", (1, 0.001))
    wan.main()
    printed = capsys.readouterr().out
    assert float(re.search(r"^native: .* error (.*)", printed, re.MULTILINE)[1]) < 2e-2
    assert printed.count("of the ideal") == len(wan.GROUPS)
