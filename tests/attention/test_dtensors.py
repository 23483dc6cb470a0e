"""Tensor parallelism and sequence parallelism together."""

import functools

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard

import ringattn_nn as ra
from tests.support.cases import Case, assert_exact

OPTIONS = {
    "batch": 2,
    "head_dim": 8,
    "value_dim": 4,
    "dropout": 0.3,
    "alibi": "per row",
    "sinks": True,
    "lse_gradient": True,
}


@functools.cache
def meshes():
    return init_device_mesh("cpu", (2, 2), mesh_dim_names=("sp", "tp"))


def distributed(whole, mesh, placement):
    return DTensor.from_local(whole, mesh, [Replicate()], run_check=False).redistribute(mesh, [placement]).detach()


def is_exact(case, strategy, compiled):
    mesh, config = meshes()["tp"], ra.SPConfig.from_mesh(meshes(), **{strategy: "sp"})
    plan, inputs, along = config.plan(case.queries), case.inputs(), 1 if case.heads_first else 2

    def spread(name):
        placement = Shard(along) if inputs[name].shape[2] % 2 == 0 else Replicate()
        shard = plan.shard(inputs[name]).transpose(2, along)
        return distributed(shard, mesh, placement).requires_grad_(name != "dout")

    q, k, v, dout = map(spread, ("q", "k", "v", "dout"))
    sinks = inputs["sinks"].requires_grad_()
    attend = ra.HybridSPAttention(config, **case.options(), heads_first=case.heads_first)
    attend = torch.compile(attend, fullgraph=True, backend="aot_eager") if compiled else attend
    torch.manual_seed(case.seed)
    out, lse = attend(q, k, v, plan, alibi_slopes=inputs["alibi_slopes"], sinks=sinks, return_lse=True)
    assert out.placements == (Shard(along),) and out.to_local().shape[along] == case.heads // 2
    dlse = distributed(plan.shard(inputs["dlse"], 2), mesh, Shard(1))
    torch.autograd.backward([out, lse], [dout, dlse])
    tensors = {"out": out.detach(), "dq": q.grad, "dk": k.grad, "dv": v.grad}
    results = {name: plan.gather(each.full_tensor().transpose(2, along)) for name, each in tensors.items()}
    assert_exact(
        case, results | {"lse": plan.gather(lse.full_tensor().detach(), 2), "dsinks": config.all_reduce(sinks.grad)}
    )


@pytest.mark.parametrize(
    ("case", "strategy", "compiled"),
    [
        (Case(11, heads=8, key_heads=2, **OPTIONS), "ring", False),
        (Case(11, heads=6, key_heads=1, heads_first=True, **OPTIONS), "ulysses", False),
        (Case(11, heads=4, key_heads=2, heads_first=True, **OPTIONS), "ring", True),
    ],
)
def test_heads_sharded_over_a_mesh(ranks, case, strategy, compiled):
    if compiled and torch.__version__ < "2.6":
        pytest.skip("this torch cannot trace a mesh's get_local_rank")
    ranks.run(is_exact, case, strategy, compiled)


def refusals():
    x = torch.ones(1, 4, 2, 8)
    by_heads, by_tokens = (DTensor.from_local(x, meshes()["tp"], [Shard(dim)]) for dim in (2, 1))
    with pytest.raises(ValueError, match="tokens are sharded by the plan"):
        ra.attention(by_tokens, by_tokens, by_tokens)
    with pytest.raises(TypeError, match="so k must be one too"):
        ra.attention(by_heads, x, by_heads)
    with pytest.raises(ValueError, match="all 4 query heads"):
        ra.attention(by_heads, by_heads, by_heads, sinks=torch.ones(2))


def test_other_placements_are_refused(ranks):
    ranks.run(refusals)


def only_attention_takes_them():
    config, mesh = ra.SPConfig.from_mesh(meshes(), ring="sp"), meshes()["tp"]
    plan, x = config.plan(2), torch.ones(1, 1, 1, 8)
    by_heads, whole = (DTensor.from_local(x, mesh, [each]) for each in (Shard(2), Replicate()))
    for call in (plan.shard, plan.gather, plan.to_heads, config.all_reduce, config.all_gather):
        with pytest.raises(TypeError, match="is a DTensor, which only attention takes"):
            call(by_heads)
    with pytest.raises(TypeError, match="ids is a DTensor"):
        plan.compare_also(ids=whole)
    with pytest.raises(ValueError, match="only their head sizes may differ"):
        ra.attention(by_heads, whole, by_heads)


def test_plans_and_collectives_refuse_them_by_name(ranks):
    ranks.run(only_attention_takes_them)
