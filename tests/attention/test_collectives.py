"""The collectives of a config and of a plan, under autograd and tracers."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed._functional_collectives import all_reduce
from torch.fx.experimental.proxy_tensor import make_fx

import ringattn_nn as ra
from tests.support.ranks import config_of

MOVES = {
    "plan.gather": lambda plan, x: plan.gather(x, grad="sum"),
    "plan.to_heads": lambda plan, x: plan.to_heads(x),
    "plan.to_tokens": lambda plan, x: plan.to_tokens(x.mT.reshape(1, 4, -1), 2 * plan.config.size),
}


def shard():
    return torch.arange(8.0).view(1, 2, 4).add(dist.get_rank()).requires_grad_()


def backward_passes_in_another_order(name):
    plan = ra.SPConfig.from_degrees(2, timeout=10).plan(4)  # whose groups are lost afterwards
    losses = [MOVES[name](plan, shard()).sum() for _ in range(2)]
    with pytest.raises(ra.RankMismatchError, match=f"{name}'s backward pass: the number of calls since its forward"):
        losses[plan.config.rank].backward()


@pytest.mark.parametrize("name", MOVES)
def test_ranks_that_go_back_through_different_calls_are_told(pair, name):
    pair.run(backward_passes_in_another_order, name)


def second_derivatives():
    plan, x = config_of(2).plan(4), shard()
    for move in (*MOVES.values(), ra.SequencePlan.gather):
        (gradient,) = torch.autograd.grad(move(plan, x).square().sum(), x, create_graph=True)
        with pytest.raises(RuntimeError, match=r"plan\.\w+ has no second derivative"):
            torch.autograd.grad(gradient.sum() + x.sum(), x)


def test_a_second_derivative_is_an_error_even_beside_other_terms(pair):
    pair.run(second_derivatives)


def compiled_step():
    config = config_of(2)

    def step(x, plan):
        whole = plan.gather(plan.to_tokens(plan.to_heads(x * 2).cumsum(1), 4), grad="sum")
        whole.square().sum().backward()
        return whole.detach(), config.all_reduce(x.grad + 1), config.all_gather(x.grad)

    torch.compiler.reset()
    plan = config.plan(4)
    torch.testing.assert_close(torch.compile(step, backend="eager")(shard(), plan), step(shard(), plan))


@pytest.mark.sweep
def test_compiled_code_may_call_them(pair):
    pair.run(compiled_step)


def traced_moves():
    config = config_of(2)
    plan = config.plan(4)
    for move in (plan.gather, plan.to_heads, config.all_reduce, config.all_gather):
        with pytest.raises(RuntimeError, match="cannot be traced"):
            make_fx(lambda x: move(x))(shard())  # noqa: B023


def test_make_fx_is_refused(pair):
    pair.run(traced_moves)


def pending_ids():
    plan, ids = config_of(2).plan(4), torch.arange(4)
    plan.compare_also(pending=all_reduce(ids, "sum", dist.group.WORLD), plain=2 * ids)
    return plan.placed.also_compared


def test_a_collectives_pending_result_is_compared_by_its_values(pair):
    for fields in pair.run(pending_ids):
        assert fields["pending"] == fields["plain"]


@pytest.mark.parametrize("heads", [None, 4.0, -4, True])
def test_to_tokens_needs_a_number_of_heads(heads):
    with pytest.raises(ValueError, match="it must count the heads"):
        ra.SPConfig().plan(2).to_tokens(torch.ones(1, 2, 4), heads)
