"""D10: ranks that were given different jobs all say so, before any tensor moves."""

from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

import ringattn_nn as ra
from ringattn_nn.arguments import Inputs
from ringattn_nn.comm.group_transport import GroupTransport
from ringattn_nn.engine import jobs
from tests.support.cases import Case, across_ranks, assert_exact
from tests.support.ranks import config_of

JOB = {"length": 8, "key_length": None, "batch": 1, "heads": 4, "key_heads": 2, "head_dim": 8, "dtype": torch.float32}
JOB |= {"layout": "zigzag", "masks": {}, "grad": True, "config": {}}


def attend(**changes):
    """What is not in `JOB` goes to the module or to its call."""
    job = SimpleNamespace(**{name: changes.pop(name, default) for name, default in JOB.items()})
    call = {name: changes.pop(name) for name in ("sinks", "alibi_slopes", "return_lse") if name in changes}
    config = config_of(2, 2, **job.config)
    plan = job.layout and config.plan(job.length, layout=job.layout, **job.masks)
    kv_plan = job.layout and job.key_length and config.plan(job.key_length, layout=job.layout)
    q, k = (
        torch.zeros(job.batch, -(-length // config.size), heads, job.head_dim, dtype=job.dtype, requires_grad=job.grad)
        for length, heads in ((job.length, job.heads), (job.key_length or job.length, job.key_heads))
    )
    return ra.HybridSPAttention(config, **changes)(q, k, k, plan, kv_plan=kv_plan, **call)


def message_when_rank_2_differs(change, shared, as_operator=False):
    with pytest.MonkeyPatch.context() as patch:
        for method in ("shift", "all_to_all"):
            patch.setattr(GroupTransport, method, lambda *_: pytest.fail("a tensor moved"))
        patch.setattr(torch.compiler, "is_compiling", lambda: as_operator)
        with pytest.raises(ra.RankMismatchError) as caught:
            attend(**shared | (change if dist.get_rank() == 2 else {}))
    assert_exact(Case(), across_ranks(Case(), config_of(2, 2), "zigzag"))  # and the group still works
    return str(caught.value)


DIFFERENCES = [
    ({"length": 7}, "seq_len is 8 on ranks 0, 1, 3 but 7 on rank 2"),
    ({"batch": 2}, "batch size is 1 on ranks 0, 1, 3 but 2 on rank 2"),
    ({"heads": 2}, "number of heads is 4"),
    ({"key_heads": 1}, "number of key heads is 2"),
    ({"head_dim": 16}, "head size is 8"),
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
    ({"config": {"deterministic": True}}, "deterministic is False"),
    ({"config": {"ring_exchange": "all_to_all"}}, "ring_exchange is auto"),
    ({"config": {"ulysses_stages": 2}}, "ulysses_stages is None"),
    ({"layout": "striped"}, "layout is zigzag"),
    ({"layout": None}, "layout is zigzag on ranks 0, 1, 3 but absent on rank 2"),
    ({"masks": {"cu_seqlens": [0, 3, 8]}}, "documents and padding is none"),
    ({"sinks": torch.ones(3)}, "bad argument: on rank 2, ValueError: sinks has shape [3]"),
    ({"config": {"backend": "hopper"}}, 'bad argument: on rank 2, ValueError: backend "hopper"'),
]


@pytest.mark.parametrize(("change", "expected"), DIFFERENCES, ids=[text for _, text in DIFFERENCES])
def test_D10_every_rank_names_the_difference(ranks, change, expected):
    (message,) = set(ranks.run(message_when_rank_2_differs, change, {}))
    assert expected in message


@pytest.mark.parametrize(
    ("shared", "change", "expected"),
    [
        ({"layout": None}, {"length": 12}, "length of q is 2 on ranks 0, 1, 3 but 3 on rank 2"),
        ({"layout": None}, {"key_length": 12}, "length of k is 2 on ranks 0, 1, 3 but 3 on rank 2"),
        ({"key_length": 12}, {"key_length": 11}, "kv_plan's seq_len is 12 on ranks 0, 1, 3 but 11 on rank 2"),
        ({"masks": {"cu_seqlens": [0, 4, 8]}}, {"masks": {"cu_seqlens": [0, 3, 8]}}, "documents and padding is"),
        ({"sinks": torch.ones(4)}, {"sinks": torch.zeros(4)}, "sinks is [4] with checksum"),
        ({"alibi_slopes": torch.ones(4)}, {"alibi_slopes": torch.zeros(4)}, "alibi_slopes is [4] with checksum"),
    ],
    ids=["q without a plan", "k without a plan", "kv_plan", "documents", "sinks", "slopes"],
)
def test_D10_other_values_of_the_same_kind(ranks, shared, change, expected):
    (message,) = set(ranks.run(message_when_rank_2_differs, change, shared))
    assert expected in message


def test_D10_in_the_operator_that_compiled_code_calls(ranks):
    (message,) = set(ranks.run(message_when_rank_2_differs, {"length": 7}, {}, as_operator=True))
    assert "seq_len is 8 on ranks 0, 1, 3 but 7 on rank 2" in message


def another_device_on_rank_2():
    """Meta tensors stand in for an accelerator's. A module would not compare them, so this goes below it."""
    config = config_of(4, backend="torch")
    q = torch.zeros(1, 2, 1, 8, device="meta" if config.rank == 2 else "cpu")
    call = jobs.Call(Inputs(q, q, q, None, None), backward_may_follow=False, returns_lse=False)
    with pytest.raises(ra.RankMismatchError, match="device type is cpu on ranks 0, 1, 3 but meta on rank 2"):
        jobs.compare_ranks(config, jobs.Plans(None, None), ra.RingAttention(config).options(), lambda: call)


def test_D10_another_device(ranks):
    ranks.run(another_device_on_rank_2)


def comparisons_in_three_layers_and_a_gather(check, with_plan):
    config, count = config_of(4, check=check), []
    plan, x = config.plan(8) if with_plan else None, torch.zeros(1, 2, 1, 8, requires_grad=True)
    with pytest.MonkeyPatch.context() as patch:
        gather = config.ring_transport.all_gather_bytes
        patch.setattr(config.ring_transport, "all_gather_bytes", lambda *args: count.append(1) or gather(*args))
        for window in (None, (1, 0), None):
            x = ra.RingAttention(config, window=window)(x, x, x, plan)
        x.sum().backward()
        in_layers = len(count)
        config.plan(8).gather(x)
    return in_layers, len(count) - in_layers


@pytest.mark.parametrize(("check", "with_plan", "expected"), [(True, True, 1), (True, False, 3), (False, True, 0)])
def test_one_exchange_per_batch(ranks, check, with_plan, expected):
    assert ranks.run(comparisons_in_three_layers_and_a_gather, check, with_plan) == [(expected, int(check))] * 4


def gather(seq_len=8, layout="zigzag", dtype=torch.float32, **options):
    return config_of(2, 2).plan(seq_len, layout=layout).gather(torch.zeros(2, 2, dtype=dtype), **options)


def another_call_on_rank_2():
    config, x = config_of(4, timeout=10), torch.zeros(1, 2, 1, 8)
    with pytest.raises(ra.RankMismatchError) as caught:
        config.plan(8).gather(x) if config.rank == 2 else ra.RingAttention(config)(x, x, x)
    return str(caught.value)


def test_a_rank_that_makes_another_call_is_named_at_once(ranks):
    for message in ranks.run(another_call_on_rank_2):
        assert "operation is attention on ranks 0, 1, 3 but plan.gather on rank 2" in message


def other_misuses():
    config = config_of(2, 2)
    for name, value in {"seq_len": 7, "layout": "striped", "dtype": torch.int32, "dim": 0, "grad": "sum"}.items():
        with pytest.raises(ra.RankMismatchError, match=rf"plan\.gather: {name} is .* but {value} on rank 2"):
            gather(**{name: value} if config.rank == 2 else {})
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
