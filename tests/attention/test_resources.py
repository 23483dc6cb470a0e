"""What a pass sends, launches and holds."""

import gc
import os
import threading
import time
from pathlib import Path
from unittest import mock

import pytest
import torch

import ringattn_nn as ra
from ringattn_nn.attention import execute
from ringattn_nn.backends.tiled import TorchBackend
from ringattn_nn.bench.cases import drawn_documents
from ringattn_nn.bench.link import Link
from ringattn_nn.bench.meters import peak_bytes
from ringattn_nn.bench.stand_ins import IdleBackend, Replay
from ringattn_nn.comm.group_transport import GroupTransport
from ringattn_nn.plan.cost import Rates
from ringattn_nn.plan.estimate import Shape, estimate
from ringattn_nn.plan.masks import read_window
from ringattn_nn.plan.traffic import VisibleKeys
from tests.support.ranks import config_of, relaying

CPU = torch.device("cpu")


class Diary(Replay, TorchBackend):
    """A transport and backend that note the order of posts, kernels and waits."""

    def __init__(self, rank, size):
        super().__init__(rank, size)
        self.events, self.messages, self.distances, self.blocks = [], [], [], []

    def _noted(self, send, receive):
        self.events.append("post")
        self.messages.append((send, receive))
        receive.zero_()
        return self

    def shift(self, send, receive, distance, label):
        self.distances.append((distance, send.dtype))
        return self._noted(send, receive)

    def all_to_all(self, send, send_counts, receive, receive_counts, label):
        return self._noted(send, receive)

    def wait(self):
        self.events.append("wait")

    def forward(self, q, k, v, block, *state):
        self.events.append("kernel")
        self.blocks.append(block)
        return super().forward(q, k, v, block, *state)

    def backward(self, *args):
        gradients = super().backward(*args)
        add_block = gradients.add_block
        gradients.add_block = lambda *block: self.events.append("kernel") or add_block(*block)
        return gradients


def one_pass(config, tokens, layout="zigzag", dtype=torch.bfloat16, masks=(), **options):
    plan = config.plan(tokens, layout=layout, **dict(masks))
    module = ra.HybridSPAttention(config, causal=True, **options)
    q, k, v, dout = (torch.randn(1, plan.local_len, heads, 32, dtype=dtype) for heads in (8, 4, 4, 8))
    qkv = [each.requires_grad_() for each in (q, k, v)]
    return lambda: torch.autograd.grad(module(*qkv, plan), qkv, dout)


def diary_of(rank, size, relay=True, **job):
    diary = Diary(rank, size)
    with relaying(relay):
        one_pass(ra.SPConfig(diary, backend=diary, check=False), 8 * size, **job)()
    return diary


def test_every_message_travels_behind_a_kernel():
    forward, backward = "post kernel wait " * 2 + "kernel", "post kernel post wait kernel wait post kernel wait"
    assert " ".join(diary_of(0, 3).events) == f"{forward} {backward}"


def test_short_shards_merge_their_steps_and_still_hide_every_message():
    assert " ".join(diary_of(0, 8, relay=False).events) == "post kernel wait kernel kernel post kernel wait"
    forward, backward = "post kernel wait " * 2 + "kernel", "post kernel post wait kernel post wait kernel wait"
    assert " ".join(diary_of(0, 16, relay=False).events) == f"{forward} {backward}"


def test_two_buffers_and_fp32_gradients():
    messages = diary_of(0, 8).messages
    assert len({tensor.data_ptr() for message in messages[:7] for tensor in message}) == 2
    assert [send.dtype for send, _ in messages[7:]].count(torch.float32) == 7


def test_key_gradients_skip_a_rank_except_for_the_last_hop():
    assert [distance for distance, dtype in diary_of(0, 5).distances if dtype == torch.float32] == [-2, -2, -2, -1]


@pytest.mark.parametrize(
    ("ring", "ulysses", "stages", "expected"),
    [(3, 1, 1, [4, 4, 0]), (1, 2, 2, [4, 4]), (1, 4, 2, [4, 4]), (1, 2, 1, [0]), (1, 1, 1, [0])],
)
def test_kernels_know_when_messages_travel_beside_them(ring, ulysses, stages, expected):
    diary = Diary(0, ring)
    one_pass(ra.SPConfig(diary, Diary(0, ulysses), backend=diary, check=False, ulysses_stages=stages), 24)()
    assert [block.beside_transfers for block in diary.blocks] == expected


def test_only_rows_that_are_seen_travel():
    assert diary_of(0, 8, layout="contiguous").events.count("kernel") == 2, "the first rank sees only its own keys"
    row = 2 * 4 * 32
    window = diary_of(5, 8, layout="contiguous", window=(3, 0))
    assert [(len(send), len(receive)) for send, receive in window.messages] == [(3 * row, 3 * row)] * 2
    assert diary_of(5, 8, layout="contiguous", masks={"cu_seqlens": range(0, 65, 8)}).events == ["kernel"] * 2


def bytes_and_balance(seed):
    config, sent = config_of(4, backend=IdleBackend()), []
    masks = {"cu_seqlens": torch.tensor([0, *drawn_documents(1500, 32768, seed)]).cumsum(0)}
    with pytest.MonkeyPatch.context() as patch:
        for name in ("shift", "all_to_all"):
            real = getattr(GroupTransport, name)
            patch.setattr(
                GroupTransport,
                name,
                lambda self, send, *rest, real=real: sent.append(send.nbytes) or real(self, send, *rest),
            )
        one_pass(config, 32768, "auto", masks=masks)()
        planned, sent[:] = sum(sent), []
        one_pass(config, 32768)()
    plan = config.plan(32768, **masks)
    starts = masks["cu_seqlens"][torch.bucketize(plan.indices, masks["cu_seqlens"], right=True) - 1]
    return planned / sum(sent), int((plan.indices - starts + 1).sum())


@pytest.mark.sweep
def test_packed_documents_send_a_fifth_of_a_ring_with_the_work_level(ranks):
    batches = [list(zip(*ranks.run(bytes_and_balance, seed), strict=True)) for seed in range(8)]
    assert sum(max(shares) for shares, _ in batches) / len(batches) <= 0.2  # one batch is mostly one document
    assert all(max(work) <= 1.15 * sum(work) / 4 for _, work in batches)


def test_ulysses_posts_the_next_stage_before_it_computes():
    diary = Diary(0, 2)
    one_pass(ra.SPConfig(None, diary, backend=diary, check=False, ulysses_stages=2), 16)()
    assert diary.events[:10] == ["post"] * 4 + ["wait"] * 2 + ["kernel", "post", "wait", "wait"]


def test_with_one_key_head_a_rank_ulysses_overlaps_too_and_sends_no_more():
    def diary_with(stages):
        diary = Diary(0, 4)
        one_pass(ra.SPConfig(None, diary, backend=diary, check=False, ulysses_stages=stages), 16)()
        return diary

    whole, staged = diary_with(1), diary_with(2)
    assert " ".join(staged.events).startswith("post post post wait wait kernel post wait kernel")
    assert sum(send.nbytes for send, _ in staged.messages) == sum(send.nbytes for send, _ in whole.messages)


def spec_of(shard, within_node, **options):
    config = ra.SPConfig(Replay(3, 8, Link(300e9, CPU, within_node)), backend=IdleBackend(), check=False)
    plan, module = config.plan(8 * shard, **options), ra.RingAttention(config, causal=True, **options)
    q, k = (torch.empty((), dtype=torch.bfloat16).expand(1, shard, heads, 128) for heads in (32, 8))
    with mock.patch.object(execute, "forward_pass", side_effect=LookupError) as run, pytest.raises(LookupError):
        module(q, k, k, plan)
    return run.call_args.args[0]


def test_within_a_node_short_shards_talk_to_all_ranks_and_leave_more_multiprocessors_free():
    def choices(*job, **options):
        spec = spec_of(*job, **options)
        return type(spec.exchange).__name__, spec.forward_blocks[0].beside_transfers

    assert choices(4096, False) == choices(32768, True) == ("RelayedRing", 4)
    assert choices(4096, True) == ("PlannedExchange", 16)
    assert choices(8192, True, window=(4095, 0)) == ("PlannedExchange", 4), "a lone message has only four channels"


def test_a_step_knows_the_work_by_which_its_free_multiprocessors_are_chosen():
    own, of_neighbour = spec_of(512, True, window=(99, 0)).exchange.steps
    assert of_neighbour.pairs == 99 * 100 // 2 and own.pairs == 512 * 100 - of_neighbour.pairs


@pytest.mark.parametrize("masks", [{}, {"window": (3000, 0)}], ids=["relayed", "planned"])
def test_the_plan_command_counts_what_is_sent_and_held(masks):
    diary, tokens = Diary(4, 8), 8 * 4096
    config = ra.SPConfig(diary, backend=IdleBackend(), check=False)
    layout = "contiguous" if masks else "zigzag"
    placed = config.plan(tokens, layout=layout).placed
    mask = VisibleKeys(read_window(True, masks.get("window")), placed.tokens, None, tokens)
    counted = estimate(mask, placed.placement, 1, Shape(1, 8, 4, 32, 2), Rates())
    one_pass(config, tokens, layout, **masks)()
    assert sum(send.nbytes for send, _ in diary.messages) == counted.bytes_sent
    inputs, running_dq = 4096 * 24 * 32 * 2, 4096 * 8 * 32 * 4
    run = one_pass(ra.SPConfig(Replay(4, 8), backend=IdleBackend(), check=False), tokens, layout, **masks)
    run()
    assert peak_bytes(run, CPU) + inputs + running_dq == pytest.approx(counted.peak_bytes, rel=0.1)


def replayed(size, **options):
    return ra.SPConfig(Replay(size - 1, size), check=False, **options)


def test_a_ring_rank_holds_no_more_in_a_longer_ring():
    def peak(size):
        with relaying():
            run = one_pass(replayed(size), 128 * size)
            run()  # the plan's tables are shared by all layers
        return peak_bytes(run, CPU)

    assert peak(64) == pytest.approx(peak(4), rel=0.05)


def test_the_planned_exchange_holds_no_more_in_a_longer_ring():
    def peak(size):
        run = one_pass(replayed(size, backend=IdleBackend()), 1024 * size, "contiguous")
        run()
        return peak_bytes(run, CPU)

    assert peak(256) <= 1.1 * peak(64) <= 1.1**2 * peak(32)


@pytest.mark.parametrize("relay", [True, False])
def test_a_long_shard_goes_round_the_ring_in_groups_of_heads(relay, monkeypatch):
    def working_set():
        with relaying(relay):
            run = one_pass(replayed(4, backend=IdleBackend()), 4 * 256)
            results = run()
        return peak_bytes(run, CPU) - sum(each.nbytes for each in (results[0], *results))  # the output and gradients

    whole = working_set()
    monkeypatch.setattr(execute, "GROUP_ELEMENTS", 1)
    assert working_set() < 0.4 * whole, "with four groups"


@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_twice_the_length_with_padding_doubles_the_memory(backend):
    def peak(tokens):
        masks = {"attention_mask": torch.arange(tokens)[None] >= 7}
        return peak_bytes(one_pass(replayed(2, backend=backend), tokens, masks=masks), CPU)

    assert peak(2048) <= 2.1 * peak(1024)


def holdings():
    while any(thread.name == "ringattn-watchdog" for thread in threading.enumerate()):  # it leaves when it is idle
        time.sleep(0.05)
    time.sleep(0.1)
    gc.collect()
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    threads, handles = (len(list(Path("/proc/self", folder).iterdir())) for folder in ("task", "fd"))
    return resident, len(gc.get_objects()), threads, threading.active_count(), handles


def growth_over(steps, heads):
    config, weight = config_of(2), torch.randn(16, 16, requires_grad=True)
    optimizer, module = torch.optim.SGD([weight], lr=1e-3), ra.RingAttention(config, causal=True, dropout=0.1)
    for step in range(100 + steps):
        if step == 100:
            before = holdings()
        plan = config.plan(64, layout="zigzag", cu_seqlens=[0, step % 60, 64])
        x = plan.shard(torch.randn(1, 64, heads, 16)) @ weight
        module(x, x, x, plan).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return [after - earlier for after, earlier in zip(holdings(), before, strict=True)]


@pytest.mark.sweep
@pytest.mark.parametrize(("steps", "heads"), [(250, 32), (1000, 8)])
def test_training_steps_leak_nothing(pair, steps, heads):
    for resident, objects, *threads_and_handles in pair.run(growth_over, steps, heads):
        assert resident < 4 << 20 and objects < 200  # one tensor of a step, kept each time, would be 16 MB
        assert all(count <= 0 for count in threads_and_handles)
