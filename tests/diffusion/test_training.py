import copy
from functools import partial
from itertools import product
from unittest.mock import Mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from ringattn_nn import SPConfig, diffusion
from ringattn_nn.diffusion import blocks
from tests.diffusion import tiny
from tests.diffusion.references import TOLERANCE, error, errors, gradients, loss_of, output_of, step
from tests.support.ranks import config_of
from tests.support.sweeps import only


def with_lora(model, dropout=0.0):
    peft = pytest.importorskip("peft")
    targets = ["to_q", "to_k", "to_v", "proj_out"]
    model.add_adapter(peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False, lora_dropout=dropout))
    return model.train()


def test_blocks_of_one_kind_are_probed_once_whatever_the_lora_scale(monkeypatch):
    model, inputs = tiny.build("Wan")
    monkeypatch.setattr(blocks, "probe", probe := Mock(wraps=blocks.probe))
    diffusion.enable(with_lora(model), SPConfig())
    with torch.no_grad():
        for scale in (1.0, 0.5):
            model(**inputs, attention_kwargs={"scale": scale})
    assert probe.call_count == 1


def wrap_attention(model):
    for block in model.transformer_blocks:
        block.attn = checkpoint_wrapper(block.attn)


def wrap_blocks(model):
    for index, block in enumerate(model.transformer_blocks):
        model.transformer_blocks[index] = checkpoint_wrapper(block)


CHECKPOINTS = {
    "diffusers'": lambda model: model.enable_gradient_checkpointing(),
    "reentrant": lambda model: model.enable_gradient_checkpointing(partial(checkpoint, use_reentrant=True)),
    "wrapped blocks": wrap_blocks,
    "wrapped attention": wrap_attention,
}


def two_resolutions(kind):
    model, inputs = tiny.build("HunyuanVideo")
    CHECKPOINTS[kind](model if kind == "reentrant" else with_lora(model))
    return max(errors(model, config_of(2), inputs, tiny.hunyuan(frames=1, width=6)))


@pytest.mark.parametrize("kind", only(["diffusers'"], list(CHECKPOINTS)))
def test_two_resolutions_before_one_checkpointed_backward_pass(pair, kind):
    assert max(pair.run(two_resolutions, kind)) < TOLERANCE


def fully_sharded(model):
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*model.blocks, model.proj_out, model):
        fully_shard(module, mesh=mesh)
    return model


def wrapped(wrap, ring, ulysses):
    """The first replica meets a new resolution, and probes, when the other does not."""
    model, config = with_lora(tiny.build("Wan")[0]), config_of(ring, ulysses)
    model.enable_gradient_checkpointing()
    replicas = dist.get_world_size() // config.size
    calls = [[tiny.video(frames=frames) for frames in (1, 3 if replica == 0 else 1)] for replica in range(replicas)]
    stock = copy.deepcopy(model)
    for inputs in (inputs for of_replica in calls for inputs in of_replica):
        step(stock, inputs)
    parallel = wrap(diffusion.enable(model, config))
    for inputs in calls[dist.get_rank() // config.size]:
        loss_of(output_of(parallel, inputs)).backward()
    return error(gradients(model), gradients(stock) / replicas)


@pytest.mark.parametrize(
    ("wrap", "degrees"),
    only([(fully_sharded, (2, 1))], list(product([DistributedDataParallel, fully_sharded], [(2, 2), (2, 1)]))),
)
def test_the_average_of_ddp_and_fsdp2_is_stocks_gradient(ranks, wrap, degrees):
    assert max(ranks.run(wrapped, wrap, *degrees)) < TOLERANCE


def in_4_bits():
    bnb, peft = pytest.importorskip("bitsandbytes"), pytest.importorskip("peft")
    model = tiny.build("Flux")[0]
    for name, linear in [(name, part) for name, part in model.named_modules() if type(part) is torch.nn.Linear]:
        layer = bnb.nn.Linear4bit(
            linear.in_features, linear.out_features, compute_dtype=torch.float32, quant_type="nf4"
        )
        layer.load_state_dict(linear.state_dict())
        model.set_submodule(name, layer.to("cpu"))
    assert model.proj_out.weight.dtype == torch.uint8
    model.is_loaded_in_4bit = True  # diffusers itself quantises only on a GPU
    lora = peft.LoraConfig(r=2, target_modules=["to_q", "proj_out"], init_lora_weights=False)
    return peft.get_peft_model(model, lora).train()


def quantised():
    return max(errors(in_4_bits(), config_of(2), tiny.build("Flux")[1], stock=in_4_bits()))


@pytest.mark.sweep
def test_qlora_inside_pefts_wrapper(pair):
    pytest.importorskip("bitsandbytes")
    assert max(pair.run(quantised)) < TOLERANCE


def gradient_of_latents():
    model, inputs = tiny.build("Wan")
    latents = inputs["hidden_states"].requires_grad_()
    (expected,) = torch.autograd.grad(loss_of(model(**inputs).sample), latents)
    (found,) = torch.autograd.grad(loss_of(diffusion.enable(model, config_of(2))(**inputs).sample), latents)
    return error(found, expected)


def test_an_inputs_gradient_is_whole_on_every_rank(pair):
    assert max(pair.run(gradient_of_latents)) < TOLERANCE


def with_dropout():
    model, inputs = tiny.build("Wan")
    diffusion.enable(with_lora(model, 0.5), config_of(2))
    recomputed, masks = copy.deepcopy(model), []
    recomputed.enable_gradient_checkpointing()
    dropout = model.blocks[0].attn1.to_q.lora_dropout["default"]
    dropout.register_forward_hook(lambda _, __, x: masks.append(x == 0))
    results = []
    for version in (model, recomputed):
        torch.manual_seed(0)
        results.append(step(version, inputs)[1])
    return error(*results), masks[-1], torch.rand(1)


def test_dropout_differs_by_rank_and_leaves_the_generators_in_step(pair):
    (first_error, first_mask, first_draw), (second_error, second_mask, second_draw) = pair.run(with_dropout)
    assert max(first_error, second_error) < TOLERANCE
    assert not torch.equal(first_mask, second_mask) and first_draw == second_draw
