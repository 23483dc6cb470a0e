"""What a first call works out and keeps must not show in the caller's dispatch modes and transforms."""

from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import ringattn_nn as ra
from ringattn_nn import backends, compat
from ringattn_nn.backends.tiled import TorchBackend
from ringattn_nn.bench.stand_ins import Replay
from ringattn_nn.comm import transport_for
from tests.comm.jobs import results_of
from tests.comm.stand_ins import group_of
from tests.comm.test_nccl import gpu_ranks
from tests.support.backends import target_of
from tests.support.cases import Case
from tests.support.operators import assert_same_operators_again
from tests.support.ranks import config_of

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")
PLAIN = Case(24, batch=2, key_heads=2, head_dim=8)
CASES = [
    PLAIN,
    replace(PLAIN, documents=((4, 20), (24,)), window=(3, 0), dropout=0.3, alibi=True, sinks=True),
    replace(PLAIN, padding=((0, 2), (1, 0)), holes=(((3, 5),), ()), blocks=(((6, 9),), ())),
]


def save_floating_stacks(context, operator, *args, **kwargs):
    is_saved = operator is torch.ops.aten.stack.default and args[0][0].is_floating_point()
    return CheckpointPolicy.MUST_SAVE if is_saved else CheckpointPolicy.PREFER_RECOMPUTE


def test_selective_checkpointing_of_a_plans_first_call():
    attend = ra.RingAttention(ra.SPConfig(), causal=True)
    x = PLAIN.inputs()["q"].requires_grad_()

    def region(x, plan):
        y = attend(x, x, x, plan)
        first, second = torch.stack([y, x]), torch.stack([x, 2 * y])
        return (first.sin() + second.cos()).sum()

    plans = [attend.config.plan(24, block_ids=torch.arange(24).expand(2, -1) // 8) for _ in range(2)]
    contexts = partial(create_selective_checkpoint_contexts, save_floating_stacks)
    losses = checkpoint(region, x, plans[0], use_reentrant=False, context_fn=contexts), region(x, plans[1])
    torch.testing.assert_close(*(torch.autograd.grad(loss, x) for loss in losses))


def run_layer(attend, plan, inputs):
    qkv = [plan.shard(inputs[name]) for name in "qkv"]
    out = attend(*qkv, plan, alibi_slopes=inputs["alibi_slopes"], sinks=inputs["sinks"])
    return plan.gather(plan.to_tokens(plan.to_heads(out), out.shape[2]))


def first_calls_look_like_later_ones(degrees):
    for backend in ("auto", "torch"):
        for case in CASES:
            config = config_of(*degrees, backend=backend)
            attend, plan = ra.HybridSPAttention(config, **case.options()), config.plan(24, **case.masks())
            assert_same_operators_again(partial(run_layer, attend, plan, case.inputs()))
        x = PLAIN.inputs()["q"]
        assert_same_operators_again(partial(ra.HybridSPAttention(config, causal=True), x, x, x))


@pytest.mark.parametrize("degrees", [(1, 1), (4, 1), (2, 2)])
def test_a_first_call_runs_the_operators_of_a_later_one(ranks, degrees):
    ranks.run(first_calls_look_like_later_ones, degrees)


@needs_gpu
@pytest.mark.parametrize("ring", [1, 4])
@pytest.mark.parametrize("backend", ["hopper", "triton"])
def test_so_does_one_on_a_gpu(backend, ring):
    device, wire = target_of(backend).device, Replay(ring - 1, ring)
    wire._noise_for = torch.ones_like  # or else the stand-in fills a cache of its own
    for case in CASES:
        case = replace(case, head_dim=64, dtype=torch.bfloat16)
        config = ra.SPConfig(wire if ring > 1 else None, backend=backend)
        attend, plan = ra.RingAttention(config, **case.options()), config.plan(24, **case.masks())
        assert_same_operators_again(partial(run_layer, attend, plan, case.inputs(device)))


def first_calls_over_nccl():
    device = ra.init_distributed()
    for degrees in ((2, 1), (1, 2)):
        config = ra.SPConfig.from_degrees(*degrees)
        for case in CASES:
            case = replace(case, head_dim=64, dtype=torch.bfloat16)
            attend, plan = ra.HybridSPAttention(config, **case.options()), config.plan(24, **case.masks())
            assert_same_operators_again(partial(run_layer, attend, plan, case.inputs(device)))


@needs_gpu
def test_so_does_one_over_nccl():
    results_of(gpu_ranks(2), first_calls_over_nccl)


def first_calls_of_compat_and_of_a_group():
    x, offsets = torch.ones(1, 14, 2, 8), torch.tensor([0, 4, 14])
    assert_same_operators_again(lambda: compat.zigzag_ring_flash_attn_func(x, x, x, causal=True))
    assert_same_operators_again(lambda: compat.ring_flash_attn_varlen_func(x[0], x[0], x[0], offsets, 10))
    with group_of("xccl") as group:
        transport = transport_for(group, timeout=None)
        assert_same_operators_again(lambda: transport.all_gather(x, "keys"))


def test_so_does_one_through_compat_and_one_that_connects_a_group(pair):
    pair.run(first_calls_of_compat_and_of_a_group)


def test_so_does_one_that_checks_its_backend():
    x = PLAIN.inputs()["q"]
    attend = ra.RingAttention(ra.SPConfig(backend=TorchBackend()))
    with mock.patch.object(backends, "_is_untested", return_value=True):
        assert_same_operators_again(lambda: attend(x, x, x))


TRANSFORMS = {"grad": lambda f: torch.func.grad(lambda x: f(x).sum()), "functionalize": torch.func.functionalize}


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.parametrize("case", CASES[1:], ids=["documents", "holes"])
def test_a_refused_transform_leaves_the_plan_as_it_was(case, backend, transform):
    attend, x = ra.RingAttention(ra.SPConfig(backend=backend), causal=True), case.inputs()["q"]
    used, fresh = (attend.config.plan(24, **case.masks()) for _ in range(2))

    def layer(plan, x):
        return plan.gather(attend(*[plan.shard(x)] * 3, plan))

    with pytest.raises(RuntimeError, match=r"functorch|Functionalize"):
        TRANSFORMS[transform](partial(layer, used))(x)
    assert torch.equal(layer(used, x), layer(fresh, x))
