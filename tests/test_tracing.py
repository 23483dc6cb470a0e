"""Attention under torch.compile, make_fx and fake tensors."""

import gc
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import ringattn_nn as ra
from ringattn_nn.attention import execute
from ringattn_nn.attention.handles import target_of
from ringattn_nn.attention.remainder import FEW_KEYS
from ringattn_nn.bench.stand_ins import Replay
from tests.support.cases import Case, across_ranks, assert_exact, differentiate, on_one_device
from tests.support.ranks import config_of
from tests.support.sweeps import only
from tests.test_torch_habits import EVERYTHING, SMALL, leaves


def test_opcheck():
    inputs = EVERYTHING.inputs()
    tensors = [*leaves(), inputs["alibi_slopes"], inputs["sinks"].requires_grad_(), torch.tensor([5])]
    tensors.append(replace(EVERYTHING, top_k=7).indices().int())
    settings = [*EVERYTHING.masks().values(), *[None] * 7, [3, 0], [0.3, 5.0, 0.3], "auto"]
    checks = torch.library.opcheck(torch.ops.ringattn_nn.attention.default, (*tensors, *settings))
    tensors = [each.detach() for each in tensors]
    out, lse, (number, _, tensors[-1], *kept) = torch.ops.ringattn_nn.attention(*tensors, *settings)
    arguments = inputs["dout"], inputs["dlse"], number, [*tensors[:3], out, lse, *kept], tensors[1].shape, *tensors[3:]
    backward_checks = torch.library.opcheck(torch.ops.ringattn_nn.attention_backward.default, (*arguments, *settings))
    assert set(checks.values()) == set(backward_checks.values()) == {"SUCCESS"}


@pytest.mark.parametrize("tokens", [FEW_KEYS // 2 - 1, FEW_KEYS // 2, FEW_KEYS])
def test_a_tracer_is_told_the_shapes_that_ulysses_saves(tokens):
    config, qkv = ra.SPConfig(None, Replay(0, 2)), Case(tokens, dtype=torch.bfloat16).inputs()
    settings = [*[None] * 10, config.handle, None, None, [tokens, 0, 0, 1, 0, 1, 2, 0, 1], [0.1, 0.0, 0.0], ""]
    arguments = qkv["q"], qkv["k"], qkv["v"], *settings
    checks = torch.library.opcheck(torch.ops.ringattn_nn.attention.default, arguments, test_utils="test_faketensor")
    assert checks == {"test_faketensor": "SUCCESS"}


@pytest.mark.parametrize("case", [SMALL, replace(EVERYTHING, dtype=torch.bfloat16)], ids=["plain", "everything"])
def test_compiled_attention_is_one_graph_with_the_eager_result(case):
    compiled = torch.compile(ra.attention, fullgraph=True)

    def attend(*qkv, **per_head):
        torch.manual_seed(case.seed)
        return compiled(*qkv, **case.options(), **case.masks(), **per_head, return_lse=True)

    torch.testing.assert_close(differentiate(attend, case.inputs()), on_one_device(case))


def compiled_modules_are_exact():
    for degrees in ((4, 1), (2, 2)):
        torch.compiler.reset()
        compile_module = partial(torch.compile, fullgraph=True, backend="aot_eager")
        config = config_of(*degrees, ulysses_stages=2)
        assert_exact(EVERYTHING, across_ranks(EVERYTHING, config, "zigzag", wrap=compile_module))
        with torch.compiler.set_stance("fail_on_recompile"):  # a new plan is only new data
            assert_exact(EVERYTHING, across_ranks(EVERYTHING, config, "contiguous", wrap=compile_module))
            for masks in ({"documents": None, "padding": None}, {"holes": (((3, 5),), ()), "blocks": (((0, 3),), ())}):
                case = replace(EVERYTHING, **masks)
                assert_exact(case, across_ranks(case, config, "auto", wrap=compile_module))


def compiled_stages_with_one_key_head_are_exact():
    torch.compiler.reset()
    case, config = replace(EVERYTHING, heads=4, key_heads=2), config_of(1, 2, ulysses_stages=2)
    wrap = partial(torch.compile, fullgraph=True, backend="aot_eager")
    assert_exact(case, across_ranks(case, config, "zigzag", wrap=wrap))


def test_compiled_stages_share_the_first_ones_keys(pair):
    pair.run(compiled_stages_with_one_key_head_are_exact)


def compiled_groups_of_heads_are_exact():
    torch.compiler.reset()
    with mock.patch.object(execute, "GROUP_ELEMENTS", 1):
        compile_module = partial(torch.compile, fullgraph=True, backend="aot_eager")
        assert_exact(EVERYTHING, across_ranks(EVERYTHING, config_of(2, 1), "zigzag", wrap=compile_module))


def test_a_compiled_long_shard_runs_in_groups_of_heads(pair):
    pair.run(compiled_groups_of_heads_are_exact)


@pytest.mark.skipif(not hasattr(torch.compiler, "set_stance"), reason="needs torch 2.6")
def test_compiled_modules_are_one_graph(ranks):
    ranks.run(compiled_modules_are_exact)


def backward_from_a_compiled_function(degrees):
    backward = torch.compile(lambda loss: loss.backward(), backend="eager")
    config, qkv = config_of(*degrees), leaves()
    plan, attend = config.plan(9), ra.HybridSPAttention(config, causal=True)
    losses = [plan.gather(attend(*map(plan.shard, qkv), plan)).square().sum() for _ in range(2)]
    expected = torch.autograd.grad(losses[0], qkv)
    backward(losses[1])
    torch.testing.assert_close([each.grad for each in qkv], expected)


@pytest.mark.parametrize(("ring", "ulysses"), only([(2, 1)], [(2, 1), (4, 1), (2, 2)]))
def test_a_compiled_function_may_start_the_backward_pass_of_eager_modules(pool_for, ring, ulysses):
    pool_for((ring, ulysses)).run(backward_from_a_compiled_function, (ring, ulysses))


@pytest.mark.parametrize("mode", ["real", "fake", "symbolic"])
def test_make_fx_records_the_attention(mode):
    def attend(q, k, v):
        out = ra.attention(q, k, v, causal=True)
        return out, *torch.autograd.grad(out.square().sum(), (q, k, v))

    graph, others = make_fx(attend, tracing_mode=mode)(*leaves()), leaves(replace(SMALL, seed=1))
    torch.testing.assert_close(graph(*others), attend(*others))


def test_shard_and_gather_compile_on_one_device():
    module, qkv = ra.RingAttention(ra.SPConfig(), causal=True), leaves()
    compiled = torch.compile(
        lambda plan: plan.gather(module(*map(plan.shard, qkv), plan)), fullgraph=True, backend="aot_eager"
    )
    torch.testing.assert_close(compiled(module.config.plan(9)), module(*qkv))


def test_to_heads_and_back_compiles_for_any_length_on_one_device():
    @torch.compile(fullgraph=True, backend="aot_eager")
    def summed(plan, x):
        return plan.gather(plan.to_tokens(plan.to_heads(x).cumsum(1), 2))

    for length in (9, 12, 14):
        x = torch.randn(1, length, 2, 3, requires_grad=True)
        results = summed(ra.SPConfig().plan(length), x), x.cumsum(1)
        torch.testing.assert_close(*((y, torch.autograd.grad(y.square().sum(), x)) for y in results))


def test_a_plan_that_met_fake_tensors_still_moves_real_ones():
    plan, x = ra.SPConfig().plan(9), torch.arange(9.0)[None]
    with FakeTensorMode(allow_non_fake_inputs=True):
        plan.gather(plan.shard(torch.empty(1, 9)))
    assert plan.gather(plan.shard(x)).tolist() == x.tolist()


def test_a_copied_handle_never_finds_another_plan():
    config = ra.SPConfig()
    copied = config.plan(9).handle.clone()
    others = [config.plan(9) for _ in range(20)]
    with pytest.raises(RuntimeError, match="keep a reference to the plan"):
        target_of(copied)
    assert target_of(others[0].handle.clone()) is others[0].placed


def test_a_compiled_graph_keeps_its_plan_for_the_backward_pass():
    module, qkv = ra.RingAttention(ra.SPConfig(Replay(1, 2), check=False), causal=True), leaves()
    expected = torch.autograd.grad(module(*qkv, module.config.plan(18)).square().sum(), qkv)
    loss = torch.compile(module, fullgraph=True)(*qkv, module.config.plan(18), return_lse=True)[0].square().sum()
    gc.collect()
    torch.testing.assert_close(torch.autograd.grad(loss, qkv), expected)
