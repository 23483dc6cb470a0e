"""What PyTorch users take for granted."""

import copy
import gc
import pickle
import weakref
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from torch.distributed._functional_collectives import all_reduce
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor

import ringattn_nn as ra
from ringattn_nn.backends.tiled import TorchBackend
from ringattn_nn.bench.stand_ins import Replay
from tests.support.cases import Case, across_ranks, assert_exact, differentiate, on_one_device
from tests.support.ranks import config_of

SMALL = Case(9, batch=2, key_heads=2, head_dim=8)
EVERYTHING = Case(
    9, batch=2, key_heads=2, head_dim=8, documents=((4, 5), (9,)), padding=((0, 2), (1, 0)), window=(3, 0),
    softcap=5.0, dropout=0.3, alibi=True, sinks=True, lse_gradient=True,
)  # fmt: skip


def leaves(case=SMALL):
    inputs = case.inputs()
    return [inputs[name].requires_grad_() for name in "qkv"]


@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_autocast_casts_mixed_inputs(backend):
    q, k, v = leaves()
    with torch.autocast("cpu", torch.bfloat16):
        out = ra.attention(q, k, v.bfloat16(), backend=backend)
        out.sum().backward()
    assert torch.equal(out, ra.attention(q.bfloat16(), k.bfloat16(), v.bfloat16(), backend=backend))
    assert q.grad.dtype == torch.float32


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_plan_from_evaluation_serves_training(mode):
    q, k, v = leaves()
    with mode():
        config = ra.SPConfig()
        plan, module = config.plan(9, document_ids=EVERYTHING.document_ids()), ra.RingAttention(config)
        evaluated = module(plan.shard(q), k, v, plan)
    trained = module(plan.shard(q), k, v, plan)
    trained.sum().backward()
    assert not evaluated.requires_grad and torch.equal(evaluated, trained) and q.grad.any()


@pytest.mark.parametrize("wanted", range(3))
def test_only_some_inputs_need_a_gradient(wanted):
    qkv = leaves()
    expected = torch.autograd.grad(ra.attention(*qkv).square().sum(), qkv)[wanted]
    some = [each.detach().requires_grad_(index == wanted) for index, each in enumerate(qkv)]
    ra.attention(*some).square().sum().backward()
    torch.testing.assert_close(some[wanted].grad, expected)


def test_gradcheck_with_lse_alone_and_sinks():
    q, k, v = leaves(Case(5, heads=2, key_heads=1, head_dim=3, dtype=torch.float64))
    sinks = torch.randn(2, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda q, k, v, sinks: ra.attention(q, k, v, sinks=sinks), (q, k, v, sinks))
    ra.attention(q, k, v, return_lse=True)[1].sum().backward()
    expected = torch.autograd.grad(torch.einsum("bqhd,bkd->bhqk", q, k[:, :, 0]).mul(3**-0.5).logsumexp(-1).sum(), q)
    torch.testing.assert_close(q.grad, expected[0])


def backward_twice():
    config = config_of(4)
    plan, qkv = config.plan(9, layout="zigzag"), leaves()
    loss = ra.RingAttention(config, dropout=0.2)(*map(plan.shard, qkv), plan).square().sum()
    torch.testing.assert_close(torch.autograd.grad(loss, qkv, retain_graph=True), torch.autograd.grad(loss, qkv))


def test_retain_graph(ranks):
    ranks.run(backward_twice)


def test_a_second_derivative_is_an_error_even_beside_other_terms():
    q, k, v = leaves()
    (dq,) = torch.autograd.grad(ra.attention(q, k, v).sum(), q, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(dq.square().sum() + k.sum(), k)


@pytest.mark.parametrize("options", [{}, {"window": (2, 1), "softcap": 2.0, "scale": 0.5}])
def test_a_repeated_call_gives_what_the_first_did(options):
    qkv = leaves(Case(23, key_heads=2, head_dim=8))

    def results():
        out = ra.attention(*qkv, **options)
        return out, *torch.autograd.grad(out.square().sum(), qkv, create_graph=True)

    first, second = results(), results()
    assert first[0].grad_fn.spec is second[0].grad_fn.spec, "the spec is made once"
    torch.testing.assert_close(second, first)
    with pytest.raises(RuntimeError, match="no second derivative"):
        second[1].sum().backward()
    with pytest.raises(TypeError, match="causal is 0"):  # equal to False, but never checked
        ra.attention(*qkv, **options, causal=0)
    with torch.autocast("cpu", torch.bfloat16):
        assert ra.attention(*qkv, **options).dtype == torch.bfloat16


def test_an_input_changed_in_place_is_noticed():
    q, k, v = leaves()
    slopes = torch.ones(4)
    out = ra.attention(q, k, v, alibi_slopes=slopes)
    slopes += 1
    with pytest.raises(RuntimeError, match="inplace"):
        out.sum().backward()


def test_meta_tensors():
    config = ra.SPConfig(Replay(1, 2), Replay(0, 2))
    with torch.device("meta"):
        q, k = (torch.empty(2, 5, heads, 8, dtype=torch.bfloat16, requires_grad=True) for heads in (6, 3))
        module, plan = ra.HybridSPAttention(config, dropout=0.1), config.plan(19)
        for attend in (partial(module, plan=plan), partial(ra.attention, attention_mask=torch.ones(2, 5))):
            out, lse = attend(q, k, k, return_lse=True)
            assert (out.shape, out.dtype, lse.shape, lse.dtype) == (q.shape, q.dtype, (2, 6, 5), torch.float32)
            assert out.is_meta and torch.autograd.grad(out.sum(), k)[0].shape == k.shape


def test_dropout_is_off_in_eval_mode_and_draws_nothing():
    qkv, module = leaves(), ra.RingAttention(ra.SPConfig(), dropout=0.5)
    assert not torch.equal(module(*qkv), module(*qkv))
    state = torch.get_rng_state()
    assert torch.equal(module.eval()(*qkv), ra.attention(*qkv)) and torch.equal(torch.get_rng_state(), state)


def test_torchs_deterministic_switch_reaches_the_kernel(monkeypatch):
    asked, real = [], TorchBackend.backward
    monkeypatch.setattr(TorchBackend, "backward", lambda *args: asked.append(args[-1]) or real(*args))
    on_one_device(SMALL, "torch")
    torch.use_deterministic_algorithms(True)
    try:
        assert_exact(SMALL, on_one_device(SMALL, "torch"))
    finally:
        torch.use_deterministic_algorithms(False)
    assert asked == [False, True]


def test_repr_copy_and_state():
    module = ra.RingAttention(ra.SPConfig(backend="torch"), causal=True, window=(7, 0))
    text = "RingAttention(SPConfig(ring=1, ulysses=1, rank=0, backend='torch'), causal=True, window=(7, 0))"
    assert repr(module) == repr(copy.deepcopy(module)) == repr(pickle.loads(pickle.dumps(module))) == text
    assert not module.state_dict()
    with pytest.raises(AttributeError):
        module.config.backend = "auto"


def copies_and_meshes():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("ring", "heads"))
    config = copy.deepcopy(ra.SPConfig.from_mesh(mesh, "ring", "heads"))
    assert config.rank == torch.distributed.get_rank() == config_of(2, 2).rank
    assert_exact(SMALL, across_ranks(SMALL, config, "zigzag", wrap=copy.deepcopy))
    assert config.all_reduce(torch.ones(3, 2).T).tolist() == [[4] * 3] * 2
    with pytest.raises(ValueError, match="ring is 'cp'; it must be one of"):
        ra.SPConfig.from_mesh(mesh, ring="cp")


def test_a_config_from_a_mesh_survives_deepcopy(ranks):
    ranks.run(copies_and_meshes)


def lse_in_one_ranks_loss():
    config, case = config_of(1, 4), replace(SMALL, lse_gradient=True)
    plan, inputs, qkv = config.plan(9, layout="contiguous"), case.inputs(), leaves()
    inputs["dlse"][..., plan.local_len :] = 0
    out, lse = ra.UlyssesAttention(config, causal=True)(*map(plan.shard, qkv), plan, return_lse=True)
    loss = (out * plan.shard(inputs["dout"])).sum()
    (loss if config.rank else loss + (lse * plan.shard(inputs["dlse"], 2)).sum()).backward()
    torch.testing.assert_close(config.all_reduce(qkv[1].grad), on_one_device(case, inputs=inputs)["dk"])


def test_only_some_ranks_use_lse(ranks):
    ranks.run(lse_in_one_ranks_loss)


def tensors_that_wrap_others():
    case = replace(SMALL, sinks=True, alibi=True)
    plain = {name: each for name, each in case.inputs().items() if each is not None}
    pending = {name: all_reduce(each / 4, "sum", torch.distributed.group.WORLD) for name, each in plain.items()}
    assert_exact(case, on_one_device(case, inputs=pending | {"dlse": None}))
    with pytest.raises(TypeError, match="sinks is a DTensor, but q is not"):
        ra.attention(*leaves(), sinks=DTensor.from_local(plain["sinks"], init_device_mesh("cpu", (4,))))


def test_asynchronous_results_are_read(ranks):
    ranks.run(tensors_that_wrap_others)


def test_numpy_numbers_are_numbers():
    config = ra.SPConfig.from_degrees(ring=np.int64(1))
    module, qkv = ra.RingAttention(config, scale=1 / np.sqrt(5), window=[np.int64(2), None]), leaves()
    found = torch.compile(module, fullgraph=True, backend="aot_eager")(*qkv)
    torch.testing.assert_close(found, ra.attention(*qkv, scale=5**-0.5, window=(2, None)))


def gather_gradients():
    config = config_of(2, 2)
    plan, weights = config.plan(7, layout="zigzag"), torch.arange(1.0, 8)[None]
    for grad, share in (("slice", 1), ("sum", 1 + 2 + 3 + 4)):
        x = plan.shard(weights).requires_grad_()
        whole = plan.gather(x, grad=grad)
        assert torch.equal(whole, weights)
        (whole * weights * (config.rank + 1 if grad == "sum" else 1)).sum().backward()
        assert torch.equal(x.grad, plan.shard(weights) * share)
    assert plan.gather(plan.shard(weights > 3)).tolist() == (weights > 3).tolist()


def test_gather_gradients(ranks):
    ranks.run(gather_gradients)


def test_a_plan_is_freed_with_its_last_user():
    plan = ra.SPConfig().plan(9)
    memory = weakref.ref(plan.placed)
    gc.disable()
    try:
        out = ra.RingAttention(plan.config)(*leaves(), plan)
        del plan, out
        assert memory() is None
    finally:
        gc.enable()


def pickled_plans():
    config, case = config_of(2, 2), replace(EVERYTHING, dropout=0.0)
    plan = config.plan(9, **case.masks())
    twin, qkv = pickle.loads(pickle.dumps(plan)), leaves()
    attend = ra.HybridSPAttention(config, causal=True)
    found, expected = (each.gather(attend(*map(each.shard, qkv), each)) for each in (twin, plan))
    assert torch.equal(found, expected)
    return plan


def test_a_plan_can_be_pickled(ranks):
    plans = ranks.run(pickled_plans)  # which brings them to a process that has no such groups
    assert sorted(torch.cat([plan.shard(torch.arange(1, 10)[None]) for plan in plans], 1)[0].tolist())[3:] == [
        *range(1, 10)
    ]
    with pytest.raises(RuntimeError, match=r"set plan\.config"):
        plans[0].gather(torch.zeros(1, 3))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")
def test_no_host_sync_and_capture_in_a_cuda_graph():
    case = Case(700, key_heads=2, dtype=torch.bfloat16, documents=((300, 400),), sinks=True)
    inputs, masks = case.inputs("cuda"), case.masks("cuda")
    module = ra.RingAttention(ra.SPConfig(Replay(1, 2), check=False), causal=True, dropout=0.1)
    sharded = partial(module, plan=module.config.plan(1400, cu_seqlens=[0, 500, 1400]), return_lse=True)
    local = partial(ra.attention, causal=True, **masks, return_lse=True)
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        differentiate(sharded, inputs)
        torch.cuda.set_sync_debug_mode("error")
        try:
            differentiate(sharded, inputs), differentiate(local, inputs)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = differentiate(local, inputs)
    inputs["q"].neg_()
    graph.replay()
    assert_exact(case, results, inputs)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")
def test_the_compiler_puts_attention_in_a_cuda_graph():
    case = Case(300, key_heads=2, dtype=torch.bfloat16)
    attend = torch.compile(partial(ra.attention, causal=True, return_lse=True), mode="reduce-overhead", fullgraph=True)
    skips = torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    for seed in range(3):  # warm-up, capture, replay
        torch.compiler.cudagraph_mark_step_begin()
        assert_exact(replace(case, seed=seed), differentiate(attend, replace(case, seed=seed).inputs("cuda")))
    assert torch._dynamo.utils.counters["inductor"]["cudagraph_skips"] == skips
