"""In bf16 on a GPU's kernels, with two ranks that share it over NCCL."""

import copy

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_map_only

from ringattn_nn import diffusion
from tests.diffusion import tiny
from tests.diffusion.references import error, output_of, step
from tests.support.ranks import RankPool, config_of

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")
DEVICE = "cuda"


@pytest.fixture(scope="module")
def gpu_pair():
    with RankPool(2, DEVICE) as pool:
        yield pool


def on_device(name):
    model, inputs = tiny.build(name)
    return model.to(DEVICE), tree_map_only(torch.Tensor, lambda x: x.to(DEVICE), inputs)


def errors_over_stocks(name, ring, ulysses):
    (model, inputs), config = on_device(name), config_of(ring, ulysses)
    model.enable_gradient_checkpointing()
    with sdpa_kernel(SDPBackend.MATH):
        exact = step(copy.deepcopy(model), inputs)
        with torch.autocast(DEVICE, torch.bfloat16):
            stock = step(copy.deepcopy(model), inputs)
    with torch.autocast(DEVICE, torch.bfloat16):
        output, gradient = step(diffusion.enable(model, config), inputs)
    ours = output, config.all_reduce(gradient) / config.size
    return [error(ours[at], exact[at]) / error(stock[at], exact[at]) for at in range(2)]


@pytest.mark.parametrize("degrees", [(2, 1), (1, 2)], ids=["ring", "Ulysses"])
@pytest.mark.parametrize("name", ["Flux", "WanVACE", "HunyuanVideo, token replace"])
def test_output_and_gradient_are_as_close_as_stocks(gpu_pair, name, degrees):
    assert all(ratio < 2 for ratios in gpu_pair.run(errors_over_stocks, name, *degrees) for ratio in ratios)


@torch.no_grad()
def compiled_and_offloaded():
    model, inputs = on_device("Wan")
    exact = output_of(model, inputs)
    with torch.autocast(DEVICE, torch.bfloat16):
        stock = error(output_of(model, inputs), exact)
        offloaded = diffusion.enable(copy.deepcopy(model).cpu(), config_of(2))
        offloaded.enable_group_offload(torch.device(DEVICE), num_blocks_per_group=1, use_stream=True)
        diffusion.enable(model, config_of(2)).compile_repeated_blocks(fullgraph=True)
        return [error(output_of(version, inputs), exact) / stock for version in (offloaded, offloaded, model)]


def test_offloading_on_a_stream_and_compiled_blocks(gpu_pair):
    assert all(ratio < 2 for ratios in gpu_pair.run(compiled_and_offloaded) for ratio in ratios)
