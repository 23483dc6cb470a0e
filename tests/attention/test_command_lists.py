"""A repeated pass runs from a list, and nothing but the host's time may show it."""

import gc
import io
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.autograd.graph import saved_tensors_hooks
from torch.overrides import TorchFunctionMode

import ringattn_nn as ra
from ringattn_nn.attention import dry_run, repeats
from ringattn_nn.backends.cpu import OpenMpBackend
from ringattn_nn.bench import meters
from ringattn_nn.bench.stand_ins import Replay
from tests.attention.test_exactness import DRAWN_BACKENDS, is_exact
from tests.support.backends import Target, target_of
from tests.support.cases import STRIDES, Case, restride
from tests.support.strategies import examples, full_cases

PLAIN = Case(256, heads=4, key_heads=2, head_dim=32, dtype=torch.bfloat16)
PACKED = replace(PLAIN, documents=((39, 160, 57),))


@pytest.fixture(params=["openmp", "hopper"], scope="module")
def target(request):
    found = target_of(request.param)
    return found if request.param == "hopper" else Target(DRAWN_BACKENDS["openmp-with-rows"], found.device)


@pytest.fixture
def listed(monkeypatch):
    """The lists that have run."""
    runs, make = [], repeats.command_list

    def noted(commands, *tensors):
        if results := commands(*tensors):
            runs.append(commands)
        return results

    monkeypatch.setattr(repeats, "command_list", lambda *job: (made := make(*job)) and partial(noted, made))
    return runs


class Layers:
    """One rank's calls under one plan. Its first call runs the executor."""

    def __init__(self, target, case=PLAIN, ring=1, rank=0, copies=True, backend=None):
        wire = Replay(rank, ring, copies=copies) if ring > 1 else None
        config = ra.SPConfig(wire, backend=backend or target.backend, deterministic=True)
        self.case, self.device, self.module = case, target.device, ra.RingAttention(config, **case.options())
        self.plan = config.plan(case.queries, layout="zigzag", causal=case.causal, window=case.window, **case.masks())
        self.kv_plan = self.plan if case.keys is None else config.plan(case.keys, attention_mask=case.key_mask())

    def tensors(self, seed):
        whole = replace(self.case, seed=seed).inputs(self.device)
        plans = {"q": self.plan, "k": self.kv_plan, "v": self.kv_plan, "dout": self.plan}
        return [restride(plan.shard(whole[name]), self.case.strides) for name, plan in plans.items()]

    def __call__(self, q, k, v, dout):
        qkv = [each.detach().requires_grad_() for each in (q, k, v)]
        out, lse = self.module(*qkv, self.plan, kv_plan=self.kv_plan, return_lse=True)
        upstream = [dout, lse.detach().nan_to_num(neginf=0)][: 1 + self.case.lse_gradient]
        return out.detach(), lse.detach(), *torch.autograd.grad([out, lse][: len(upstream)], qkv, upstream)

    def warmed(self):
        for seed in (101, 102):
            self(*self.tensors(seed))
        return self


def assert_same_bits(found, expected):
    torch.testing.assert_close(found, expected, atol=0, rtol=0, check_stride=True)


@examples(60)
@given(data=st.data())
def test_a_later_layer_gets_the_bits_of_a_first(target, data):
    case = data.draw(full_cases(target.dtypes, (8, 32, 64), longest=140, pad_cross_queries=True))
    ring = data.draw(st.sampled_from([1, 2, 3, 8]))
    job = target, replace(case, dropout=0.0), ring, data.draw(st.integers(0, ring - 1))
    later = Layers(*job).warmed()
    assert_same_bits(later(*later.tensors(0)), Layers(*job)(*later.tensors(0)))


@pytest.mark.parametrize("case", [PLAIN, PACKED], ids=["causal", "packed"])
@pytest.mark.parametrize("ring", [1, 8])
def test_both_passes_run_from_lists_from_the_second_call(target, listed, case, ring):
    layers = Layers(target, case, ring, ring - 1)
    for seed in range(3):
        layers(*layers.tensors(seed))
    assert len(listed) == 4 and listed[0] is listed[2] and listed[1] is listed[3]


@pytest.mark.parametrize("ring", [2, 4])
def test_on_real_ranks(ranks, ring):
    target_of("openmp")
    ranks.run(is_exact, PACKED, (ring, 1), "zigzag", backend="openmp-with-rows", earlier_layers=2)


def shifted(x):
    return x.new_empty(x.numel() + 1)[1:].view(x.shape).copy_(x)


OTHER_LAYOUTS = {
    **{kind: lambda tensors, kind=kind: [restride(each, kind) for each in tensors] for kind in STRIDES},
    "unaligned": lambda tensors: [*map(shifted, tensors)],
    "k is v": lambda tensors: [tensors[index] for index in (0, 1, 1, 3)],
    "fused": lambda tensors: [*torch.cat(tensors[:3], 2).split([4, 2, 2], 2), tensors[3]],
    "a sum's gradient": lambda tensors: [*tensors[:3], tensors[3][0, 0, 0, 0].expand_as(tensors[3])],
    "one KV head, expanded": lambda tensors: [tensors[0], tensors[1][:, :, :1].expand(-1, -1, 2, -1), *tensors[2:]],
}


@pytest.mark.parametrize("layout", OTHER_LAYOUTS)
@pytest.mark.parametrize("ring", [1, 4])
def test_layouts_may_alternate(target, layout, ring):
    layers = Layers(target, ring=ring)
    for seed in range(3):
        for tensors in (OTHER_LAYOUTS[layout](layers.tensors(seed)), layers.tensors(seed)):
            assert_same_bits(layers(*tensors), Layers(target, ring=ring)(*tensors))


def test_a_hook_may_hand_back_other_strides_but_no_other_dtype(target):
    layers = Layers(target).warmed()
    tensors = layers.tensors(0)
    expected = layers(*tensors)
    for _ in range(3):
        with saved_tensors_hooks(lambda x: x, lambda x: restride(x, "heads first") if x.dim() == 4 else x):
            assert_same_bits(layers(*tensors), expected)
    as_half = saved_tensors_hooks(lambda x: x, lambda x: x.half() if x.shape == tensors[1].shape else x)
    for _ in range(2):  # refused in a list, and then in the executor
        with as_half, pytest.raises(ValueError, match=f'backend "{target.backend.name}": .*dtype'):
            layers(*tensors)


def test_a_hook_that_hands_back_other_shapes_gets_no_list_that_is_not_its_own(target):
    layers = Layers(target).warmed()
    tensors = layers.tensors(0)
    expected = layers(*tensors)
    for _ in range(3):
        longer = saved_tensors_hooks(lambda x: x, lambda x: x.repeat(1, 2, 1, 1) if x.shape == tensors[1].shape else x)
        with longer, pytest.raises(RuntimeError, match="invalid gradient"):
            layers(*tensors)
    assert_same_bits(layers(*tensors), expected)


def test_a_backward_pass_that_a_compiled_function_starts(target):
    layers = Layers(target, PACKED, ring=4)
    backward = torch.compile(lambda out, dout: out.backward(dout), backend="eager")
    for seed in range(4):
        *qkv, dout = tensors = layers.tensors(seed)
        expected = Layers(target, PACKED, ring=4)(*tensors)[2:]
        backward(layers.module(*(each.requires_grad_() for each in qkv), layers.plan), dout)
        assert_same_bits([each.grad for each in qkv], expected)


def test_a_transport_may_swap_a_message_s_memory(target):
    later, first = (Layers(target, ring=4, copies=False) for _ in range(2))
    assert_same_bits(later.warmed()(*later.tensors(0)), first(*later.tensors(0)))


def test_threads_may_share_a_list(target):
    layers = Layers(target).warmed()
    jobs = [layers.tensors(seed) for seed in range(16)]
    with ThreadPoolExecutor(4) as pool:
        assert_same_bits([*pool.map(lambda job: layers(*job), jobs)], [layers(*job) for job in jobs])


@pytest.mark.parametrize("ring", [1, 8])
def test_a_list_holds_no_more_memory_than_the_executor(target, listed, ring, monkeypatch):
    layers = Layers(target, replace(PLAIN, queries=1024), ring, ring - 1).warmed()
    tensors = layers.tensors(0)
    monkeypatch.setattr(torch._C, "_len_torch_dispatch_stack", lambda: 0)  # on the CPU, the meter is a dispatch mode
    with_lists = meters.peak_bytes(lambda: layers(*tensors), target.device)
    assert len(listed) == 4
    monkeypatch.setattr(torch._C, "_len_torch_dispatch_stack", lambda: 1)
    assert 0 < with_lists <= meters.peak_bytes(lambda: layers(*tensors), target.device)
    assert len(listed) == 4


def test_a_profile_keeps_its_ranges(target):
    layers = Layers(target, ring=4).warmed()
    with torch.profiler.profile() as profile:
        layers(*layers.tensors(0))
    assert {"ringattn_nn.compute forward 1", "ringattn_nn.wait gradients 1"} <= {each.name for each in profile.events()}


def test_a_list_made_for_evaluation_serves_outside_inference_mode(target, listed):
    layers = Layers(target, PACKED, ring=4)
    q, k, v, _ = layers.tensors(0)
    with torch.inference_mode():
        expected, _ = (layers.module(q, k, v, layers.plan) for _ in range(2))
    out = layers.module(q, k, v, layers.plan)
    assert len(listed) == 2 and not out.is_inference() and torch.equal(out, expected)


def test_without_function_modes_the_executor_runs(target, listed):
    layers = Layers(target, replace(PLAIN, lse_gradient=True))
    with torch._C.DisableTorchFunction():
        assert_same_bits(layers(*layers.tensors(0)), layers.warmed()(*layers.tensors(0)))
    assert not listed


def test_the_callers_function_mode_meets_no_meta_tensor(target, listed):
    class Devices(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            seen.update(each.device.type for each in (*args, result) if isinstance(each, torch.Tensor))
            return result

    layers, seen = Layers(target, ring=4), set()
    with Devices():
        layers.warmed()
    assert listed and "meta" not in seen


def test_a_signal_handler_that_lands_in_a_dry_run_gets_to_its_end(target, monkeypatch):
    saved, launch = io.BytesIO(), dry_run._Notes.launch

    def interrupted(*arguments):
        saved.seek(0)
        torch.save(torch.arange(3.0).clone(), saved)
        launch(*arguments)

    monkeypatch.setattr(dry_run._Notes, "launch", interrupted)
    later, first = Layers(target).warmed(), Layers(target)
    assert torch.load(io.BytesIO(saved.getvalue()), weights_only=True).tolist() == [0, 1, 2]
    assert_same_bits(later(*later.tensors(0)), first(*later.tensors(0)))


def test_a_subclass_of_a_backend_sees_every_call():
    class Counting(OpenMpBackend):
        calls = 0

        def forward(self, *arguments):
            self.calls += 1
            return super().forward(*arguments)

    layers = Layers(target_of("openmp"), backend=(backend := Counting())).warmed()
    layers(*layers.tensors(0))
    assert backend.calls == 3


def test_a_list_is_freed_with_its_plan(target, listed):
    layers = Layers(target, PACKED, ring=4).warmed()
    table = weakref.ref(listed.pop().__globals__["tables"][0])
    listed.clear()
    gc.disable()
    try:
        del layers.plan, layers.kv_plan
        assert table() is None
    finally:
        gc.enable()


def test_a_dry_run_imports_nothing():
    """Some operators on meta tensors import the compiler, which takes seconds."""
    target_of("openmp")
    script = """
import sys, torch, ringattn_nn as ra
x = torch.ones(1, 64, 2, 32, requires_grad=True)
step = lambda: torch.autograd.grad(ra.attention(x, x, x, backend="openmp"), x, x.detach())
step()
before = set(sys.modules)
step()
assert set(sys.modules) == before
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_on_another_stream_and_in_a_cuda_graph(listed):
    layers = Layers(target_of("hopper"), PACKED).warmed()
    tensors, others, stream = layers.tensors(0), layers.tensors(1), torch.cuda.Stream()
    expected = layers(*others)
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(2):
            layers(*tensors)
    listed.clear()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        results = layers(*tensors)
    torch._foreach_copy_(tensors, others)
    graph.replay()
    assert len(listed) == 2
    assert_same_bits(results, expected)


def test_running_out_of_gpu_memory_is_torch_s_error():
    target = target_of("hopper")
    with pytest.raises(torch.OutOfMemoryError):
        target.backend.allocator(target.device)((1 << 40,), (1,), torch.uint8)
