"""`plan.to_heads` and `plan.to_tokens`."""

import pytest
import torch

from tests.support.ranks import group_of


def scan_is_exact(degrees, layout, shape):
    if not (config := group_of(*degrees)):
        return
    torch.manual_seed(0)
    whole, weights = torch.randn(shape, requires_grad=True), torch.randn(shape)
    plan, heads = config.plan(shape[1], layout=layout), shape[2]
    mine = plan.own_heads(heads)
    shard = plan.shard(whole.detach()).requires_grad_()
    by_head = plan.to_heads(shard)
    assert torch.equal(by_head, whole[:, :, mine.start : mine.stop])
    out = plan.to_tokens(by_head.cumsum(1), heads).mul_(2)
    torch.testing.assert_close(out, plan.shard(2 * whole.cumsum(1)))
    out.backward(plan.shard(weights))
    (2 * whole.cumsum(1)).backward(weights)
    torch.testing.assert_close(shard.grad, plan.shard(whole.grad))


@pytest.mark.parametrize("degrees", [(2, 2), (4, 1), (1, 3), (1, 1)], ids=str)
@pytest.mark.parametrize("layout", ["zigzag", "striped"])
@pytest.mark.parametrize("shape", [(2, 13, 7, 3, 2), (1, 2, 8), (2, 16, 1, 5)], ids=str)
def test_a_scan_over_the_whole_sequence(ranks, degrees, layout, shape):
    ranks.run(scan_is_exact, degrees, layout, shape)
