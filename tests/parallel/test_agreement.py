"""D10: ranks that were given different jobs all say so, before any tensor moves."""

import pytest
import torch
import torch.distributed as dist

import ringattn_nn as ra
from tests.support.cases import Case, across_ranks, assert_exact
from tests.support.ranks import config_of


def attend(length=8, batch=1, heads=4, dtype=torch.float32, layout="zigzag", masks=(), grad=True, **options):
    config = config_of(2, 2)
    plan = layout and config.plan(length, layout=layout, **dict(masks))
    q = torch.zeros(batch, -(-length // 4), heads, 8, dtype=dtype, requires_grad=grad)
    call = {name: options.pop(name) for name in ("sinks", "alibi_slopes", "return_lse") if name in options}
    return ra.HybridSPAttention(config, **options)(q, q, q, plan, **call)


def message_when_rank_2_differs(change, shared):
    with pytest.MonkeyPatch.context() as patch:
        for transport in (config_of(2, 2).ring_transport, config_of(2, 2).ulysses_transport):
            for method in ("shift", "all_to_all"):
                patch.setattr(transport, method, lambda *_: pytest.fail("a tensor moved"))
        with pytest.raises(ra.RankMismatchError) as caught:
            attend(**shared | (change if dist.get_rank() == 2 else {}))
    assert_exact(Case(), across_ranks(Case(), config_of(2, 2), "zigzag"))  # and the group still works
    return str(caught.value)


DIFFERENCES = [
    ({"length": 7}, "seq_len is 8 on ranks 0, 1, 3 but 7 on rank 2"),
    ({"batch": 2}, "batch size is 1 on ranks 0, 1, 3 but 2 on rank 2"),
    ({"heads": 2}, "number of heads is 4"),
    ({"dtype": torch.bfloat16}, "dtype is torch.float32 on ranks 0, 1, 3 but torch.bfloat16 on rank 2"),
    ({"causal": True}, "causal is False"),
    ({"window": (2, None)}, "window is"),
    ({"scale": 0.3}, "scale is None"),
    ({"softcap": 3.0}, "softcap is None"),
    ({"dropout": 0.1}, "dropout is 0.0"),
    ({"sinks": torch.ones(4)}, "sinks is None"),
    ({"alibi_slopes": torch.ones(4)}, "alibi_slopes is None"),
    ({"grad": False}, "requires_grad is True"),
    ({"return_lse": True}, "return_lse is False"),
    ({"layout": "striped"}, "layout is zigzag"),
    ({"layout": None}, "layout is zigzag on ranks 0, 1, 3 but absent on rank 2"),
    ({"masks": {"cu_seqlens": [0, 3, 8]}}, "documents and padding is none"),
    ({"sinks": torch.ones(3)}, "bad argument: on rank 2, ValueError: sinks has shape [3]"),
]


@pytest.mark.parametrize(("change", "expected"), DIFFERENCES, ids=[text for _, text in DIFFERENCES])
def test_D10_every_rank_names_the_difference(ranks, change, expected):
    (message,) = set(ranks.run(message_when_rank_2_differs, change, {}))
    assert expected in message


def test_D10_without_a_plan(ranks):
    (message,) = set(ranks.run(message_when_rank_2_differs, {"length": 12}, {"layout": None}))
    assert "length of q is 2 on ranks 0, 1, 3 but 3 on rank 2" in message


def test_D10_other_documents_of_the_same_count(ranks):
    mine, others = ({"masks": {"cu_seqlens": [0, cut, 8]}} for cut in (3, 4))
    (message,) = set(ranks.run(message_when_rank_2_differs, mine, others))
    assert "documents and padding is" in message


def comparisons_in_three_layers(check, with_plan):
    config, count = config_of(4, check=check), []
    plan, x = config.plan(8) if with_plan else None, torch.zeros(1, 2, 1, 8, requires_grad=True)
    with pytest.MonkeyPatch.context() as patch:
        gather = config.ring_transport.all_gather_bytes
        patch.setattr(config.ring_transport, "all_gather_bytes", lambda *args: count.append(1) or gather(*args))
        for window in (None, (1, 0), None):
            x = ra.RingAttention(config, window=window)(x, x, x, plan)
        x.sum().backward()
    return len(count)


@pytest.mark.parametrize(("check", "with_plan", "expected"), [(True, True, 1), (True, False, 3), (False, True, 0)])
def test_one_exchange_per_batch(ranks, check, with_plan, expected):
    assert ranks.run(comparisons_in_three_layers, check, with_plan) == [expected] * 4


def other_misuses():
    config = config_of(2, 2)
    with pytest.raises(ra.RankMismatchError, match=r"plan\.gather: shape is \[1, 2, 3\] on rank 0"):
        config.plan(8).gather(torch.zeros(1, 2, 4 if config.rank else 3))
    with pytest.raises(ra.RankMismatchError, match="requires_grad is True on rank 0"):
        config.plan(8).gather(torch.zeros(1, 2, requires_grad=not config.rank), grad="sum")
    with pytest.raises(ValueError, match=r"^sinks has shape"):  # the same mistake everywhere is no disagreement
        attend(sinks=torch.ones(3))
    crossed, _ = dist.new_subgroups_by_enumeration([[0, 3], [1, 2]])
    with pytest.raises(ra.RankMismatchError, match="do not form a grid"):
        ra.HybridSPAttention(ra.SPConfig(crossed, config.ulysses_group))(*torch.zeros(3, 1, 2, 2, 8))


def test_gather_and_groups_are_compared_too(ranks):
    ranks.run(other_misuses)
