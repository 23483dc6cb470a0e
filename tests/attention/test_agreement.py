"""Ranks that were given different jobs all say so, before any tensor moves."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

import ringattn_nn as ra
from ringattn_nn.attention.arguments import Inputs
from ringattn_nn.attention.spec import Call, resolve
from ringattn_nn.bench.stand_ins import Replay
from ringattn_nn.comm.group_transport import GroupTransport
from tests.support.cases import Case, across_ranks, assert_exact
from tests.support.ranks import config_of

JOB = {"length": 8, "key_length": None, "batch": 1, "heads": 4, "key_heads": 2, "head_dim": 8, "dtype": torch.float32}
JOB |= {"layout": "zigzag", "masks": {}, "grad": True, "config": {}, "value_dim": None}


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
    return ra.HybridSPAttention(config, **changes)(q, k, k[..., : job.value_dim], plan, kv_plan=kv_plan, **call)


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
    ({"key_heads": 1}, "number of KV heads is 2"),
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
    ({"layout": None}, "layout is zigzag on ranks 0, 1, 3 but contiguous on rank 2"),
    ({"value_dim": 4}, "head size of v is 8"),
    ({"config": {"link_bandwidth": 1e9}}, "link_bandwidth is 5"),
    ({"masks": {"block_ids": torch.zeros(1, 8, dtype=torch.int64)}}, "block_ids is none"),
    ({"masks": {"attention_mask": torch.arange(8)[None] != 3}}, "interior padding is none"),
    ({"masks": {"cu_seqlens": [0, 3, 8]}}, "documents and padding is none"),
    ({"sinks": torch.ones(3)}, "bad argument: on rank 2, ValueError: sinks has shape [3]"),
    ({"config": {"backend": "hopper"}}, 'bad argument: on rank 2, ValueError: backend "hopper"'),
]


@pytest.mark.parametrize(("change", "expected"), DIFFERENCES, ids=[text for _, text in DIFFERENCES])
def test_every_rank_names_the_difference(ranks, change, expected):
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
def test_other_values_of_the_same_kind(ranks, shared, change, expected):
    (message,) = set(ranks.run(message_when_rank_2_differs, change, shared))
    assert expected in message


def test_in_the_operator_that_compiled_code_calls(ranks):
    (message,) = set(ranks.run(message_when_rank_2_differs, {"length": 7}, {}, as_operator=True))
    assert "seq_len is 8 on ranks 0, 1, 3 but 7 on rank 2" in message


def spoils_an_option_on_rank_2():
    module, x = ra.RingAttention(config_of(4)), torch.zeros(1, 2, 1, 8)
    module(x, x, x)
    module.scale = "big" if dist.get_rank() == 2 else None
    with pytest.raises(ra.RankMismatchError, match="on rank 2, TypeError: scale is 'big'"):
        module(x, x, x)


def test_an_option_that_is_spoilt_later(ranks):
    ranks.run(spoils_an_option_on_rank_2)


def another_device_on_rank_2():
    """Meta tensors stand in for an accelerator's. A module would not compare them, so this goes below it."""
    config = config_of(4, backend="torch")
    q = torch.zeros(1, 2, 1, 8, device="meta" if config.rank == 2 else "cpu")
    call = Call(Inputs(q, q, q, None, None), ra.RingAttention(config).options(), None, None, False, False)
    with pytest.raises(ra.RankMismatchError, match="device type is cpu on ranks 0, 1, 3 but meta on rank 2"):
        resolve(config.group, lambda: call)


def test_another_device(ranks):
    ranks.run(another_device_on_rank_2)


def comparisons_in_three_layers_and_a_gather(check, with_plan):
    config, count = config_of(4, check=check), []
    plan, x = config.plan(8) if with_plan else None, torch.zeros(1, 2, 1, 8, requires_grad=True)
    with pytest.MonkeyPatch.context() as patch:
        gather = config.ring_transport.all_gather_bytes
        patch.setattr(
            config.ring_transport,
            "all_gather_bytes",
            lambda x, label: count.append("comparing" in label) or gather(x, label),
        )
        for window in (None, (1, 0), None):
            x = ra.RingAttention(config, window=window)(x, x, x, plan)
        x.sum().backward()
        in_layers = sum(count)
        config.plan(8).gather(x)
    return in_layers, sum(count) - in_layers


@pytest.mark.parametrize(("check", "with_plan", "expected"), [(True, True, 6), (True, False, 6), (False, True, 0)])
def test_one_exchange_per_pass(ranks, check, with_plan, expected):
    assert ranks.run(comparisons_in_three_layers_and_a_gather, check, with_plan) == [(expected, int(check))] * 4


def gather(seq_len=8, layout="zigzag", dtype=torch.float32, **options):
    return config_of(2, 2).plan(seq_len, layout=layout).gather(torch.zeros(2, 2, dtype=dtype), **options)


def another_call_on_rank_2():
    config, x = ra.SPConfig.from_degrees(4, timeout=10), torch.zeros(1, 2, 1, 8)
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


def differing_later(change):
    """Rank 2 makes one of two calls that all ranks have made before, with a plan that they have used."""
    config = config_of(4)
    plans = [config.plan(16, layout="zigzag", cu_seqlens=[0, cut, 16]) for cut in (5, 9)]

    def call(shape=(1, 4, 4, 16), dtype=torch.float32, plan=0, grad=True, **options):
        x = torch.ones(shape, dtype=dtype, requires_grad=True)
        with torch.set_grad_enabled(grad):
            return ra.RingAttention(config, **options)(x, x, x, plans[plan])

    call(), call(**change)
    with pytest.raises(ra.RankMismatchError) as caught:
        call(**change if config.rank == 2 else {})
    assert call().isfinite().all()
    return str(caught.value)


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"shape": (1, 4, 8, 8)}, "number of heads is 4 on ranks 0, 1, 3 but 8 on rank 2"),
        ({"scale": 0.1}, "scale is None"),
        ({"causal": True}, "causal is False"),
        ({"plan": 1}, "documents and padding is"),
        ({"dtype": torch.float64}, "dtype is"),
        ({"grad": False}, "requires_grad is True"),
    ],
)
def test_a_difference_after_a_plans_first_use(ranks, change, expected):
    (message,) = set(ranks.run(differing_later, change))
    assert expected in message


def backward_passes_differ(instead):
    config, x = ra.SPConfig.from_degrees(2, 2, timeout=10), torch.ones(1, 2, 2, 8, requires_grad=True)
    attend, plan = ra.HybridSPAttention(config), config.plan(8)
    first, second = attend(x, x, x, plan), attend(x, x, x, plan)
    skips = {
        "forward": lambda: attend(x, x, x, plan),
        "all_reduce": lambda: config.all_reduce(torch.ones(3)),
        "another backward": first.sum().backward,
    }
    with pytest.raises(ra.RankMismatchError) as caught:
        (skips[instead] if config.rank == 2 else second.sum().backward)()
    return str(caught.value)


@pytest.mark.parametrize(
    ("instead", "expected"),
    [
        ("forward", "operation is attention's backward pass on ranks 0, 1, 3 but attention on rank 2"),
        ("all_reduce", "but config.all_reduce on rank 2"),
        ("another backward", "the number of calls since its forward call is"),
    ],
)
def test_a_rank_that_skips_a_backward_pass(ranks, instead, expected):
    (message,) = set(ranks.run(backward_passes_differ, instead))
    assert expected in message


def later_additions_and_collectives():
    config, x = config_of(4), torch.ones(1, 2, 2, 8)
    attend, plan = ra.RingAttention(config), config.plan(8)
    attend(x, x, x, plan)
    plan.compare_also(ids=torch.tensor([config.rank // 3]))
    with pytest.raises(ra.RankMismatchError, match=r"ids is .* on rank 3"):
        attend(x, x, x, plan)
    plan.compare_also(ids=x, **{f"field {number}": x for number in range(99)}, last=torch.tensor([config.rank]))
    with pytest.raises(ra.RankMismatchError, match="a checksum of it all is"):
        attend(x, x, x, plan)
    with pytest.raises(ra.RankMismatchError, match=r"config\.all_gather: shape is \[1\] on rank 0"):
        config.all_gather(torch.ones(1 + bool(config.rank)))
    with pytest.raises(ra.RankMismatchError, match=r"plan\.to_heads: shape is"):
        plan.to_heads(x if config.rank else x[:, :, :1])


def test_what_is_added_to_a_used_plan_is_compared_and_so_are_collectives(ranks):
    ranks.run(later_additions_and_collectives)


def two_threads(same_order):
    config, results = ra.SPConfig(dist.new_group()), {}
    inputs = {name: torch.full((1, 2, 2, 8), float(name)) for name in (1, 2)}
    attend, plan = ra.RingAttention(config), config.plan(8)
    turns = {name: threading.Event() for name in inputs}

    def work(name):
        turns[name].wait()
        try:
            results[name] = attend(*[inputs[name]] * 3, plan)
        except ra.RankMismatchError as error:
            results[name] = error

    threads = {name: threading.Thread(target=work, args=(name,)) for name in inputs}
    for thread in threads.values():
        thread.start()
    for name in (1, 2) if same_order or config.rank % 2 else (2, 1):
        turns[name].set()
        threads[name].join()
    for name, result in results.items():
        assert torch.allclose(result, inputs[name]) if same_order else "the calling thread is" in str(result)


@pytest.mark.parametrize("same_order", [True, False])
def test_two_threads_on_one_config_are_right_or_refused(ranks, same_order):
    ranks.run(two_threads, same_order)


def a_worker_thread_on_the_first_rank():
    config, x = ra.SPConfig(dist.new_group()), torch.ones(1, 2, 2, 8)
    attend = ra.RingAttention(config)
    attend(x, x, x)
    with ThreadPoolExecutor(1) as pool:
        assert torch.allclose(attend(x, x, x) if config.rank else pool.submit(attend, x, x, x).result(), x)


def test_a_lone_worker_thread_stands_in_for_the_main_one(ranks):
    ranks.run(a_worker_thread_on_the_first_rank)


def test_shards_without_their_plan_are_refused():
    config, whole = ra.SPConfig(Replay(0, 2)), torch.ones(1, 1024, 1, 8)
    plan = config.plan(1024, layout="contiguous")
    ra.RingAttention(config, causal=True)(*map(plan.shard, [whole] * 3))
    plan = config.plan(1024)
    shards = [*map(plan.shard, [whole] * 3)]
    ra.RingAttention(config)(*shards)  # with no mask, the order does not matter
    with pytest.raises(ValueError, match=r"without a plan, but SequencePlan\(seq_len=1024, local_len=512"):
        ra.RingAttention(config, causal=True)(*shards)
    ra.RingAttention(config, causal=True)(*shards, config.plan(1024, layout="contiguous"))
    plan.cycle = plan
    del plan
    ra.RingAttention(config, causal=True)(*shards)


def test_a_plan_that_is_used_again_and_again_keeps_few_specs():
    config, x = ra.SPConfig(Replay(0, 2)), torch.ones(1, 4, 1, 8)
    plan = config.plan(8)
    specs = plan.placed.cache(None).specs
    for step in range(1, 101):
        plan.compare_also(ids=torch.tensor([step]))
        ra.RingAttention(config)(x, x, x, plan)
    assert len(specs) == 1
    for step in range(1, 101):
        ra.RingAttention(config, scale=step)(x, x, x, plan)
        assert len(specs) <= 64
