"""How "auto" chooses: the first-use check, and the agreement among ranks."""

import warnings
from types import MappingProxyType

import pytest
import torch
import torch.distributed as dist
from torch._subclasses import FakeTensorMode

from ringattn_nn import backends
from ringattn_nn.backends import BACKENDS, Backend, agree_on_backend, choose_backend
from ringattn_nn.backends.self_check import why_wrong
from ringattn_nn.backends.tiled import TorchBackend
from ringattn_nn.backends.triton.backend import TritonBackend

CPU = torch.device("cpu")
TENSORS = CPU, torch.float32, 16
RESULTS = ("output", "lse", "dq", "dk", "dv")


class Untested(TorchBackend, TritonBackend):
    """The "torch" backend with a fault, on hardware where it has never run."""

    gather_rows, add_rows = Backend.gather_rows, Backend.add_rows

    def __init__(self, name="first", fault=None, absence=None):
        self.name, self.fault, self.absence, self.launches = name, fault, absence, 0

    def why_unavailable(self):
        return self.absence

    def has_run_on(self, device):
        return False

    def spoil(self, name, tensor):
        if self.fault == name:
            tensor[0, -1] *= 2

    def forward(self, q, k, v, block, scores, so_far, final):
        self.launches += 1
        if self.fault == "compiler":
            raise RuntimeError("at line 7:\nout of resource: shared memory")
        result = super().forward(q, k, v, block, scores, so_far, final)
        if final:
            self.spoil("output", result.out)
            self.spoil("lse", result.lse)
        return result

    def backward(self, *arguments):
        gradients = super().backward(*arguments)
        add_block, finish = gradients.add_block, gradients.finish

        def add_faulty_block(k, v, block, dk, dv):
            if self.fault != "nothing written":
                add_block(k, v, block, dk, dv)
            self.spoil("dk", dk)
            self.spoil("dv", dv)

        gradients.add_block, gradients.finish = add_faulty_block, lambda: finish() * (1.1 if self.fault == "dq" else 1)
        return gradients


def choice_among(candidates, gather=lambda message: [message]):
    """The name of what "auto" takes if these are the CPU's backends, and its warnings."""
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        patch.setattr(
            backends, "BACKENDS", MappingProxyType({**BACKENDS, **{backend.name: backend for backend in candidates}})
        )
        patch.setitem(backends._FASTEST_FIRST, "cpu", [backend.name for backend in candidates])
        return agree_on_backend(*TENSORS, gather).name, [str(warning.message) for warning in caught]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", ["openmp", "torch"])
def test_sound_backends_pass_the_check(name, dtype):
    if reason := BACKENDS[name].why_unavailable():
        pytest.skip(reason)
    assert why_wrong(BACKENDS[name], CPU, dtype, 24) is None


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        *((name, f"its {name} differs") for name in RESULTS),
        ("nothing written", "its dq differs"),
        ("compiler", "it raised RuntimeError: out of resource: shared memory"),
    ],
)
def test_a_backend_that_fails_its_check_is_passed_over_or_refused(fault, reason):
    faulty = Untested(fault=fault)
    name, (warning,) = choice_among([faulty, Untested("second")])
    assert name == "second" and f'"first": it failed its first-use check, as {reason}' in warning
    with pytest.raises(RuntimeError, match=reason):
        choose_backend(faulty, *TENSORS)


def test_only_the_slow_backend_earns_a_warning_when_nothing_failed():
    absent = Untested(absence="it was not built")
    assert choice_among([absent, Untested("second")]) == ("second", [])
    name, (warning,) = choice_among([absent])
    assert name == "torch" and 'on the slow "torch" backend ("first": it was not built)' in warning


def test_the_check_runs_once_and_only_for_what_is_needed():
    first, second = Untested(), Untested("second")
    assert choice_among([first, second]) == ("first", [])
    launches = first.launches
    assert choose_backend(first, *TENSORS) is first
    assert first.launches == launches > 0 and second.launches == 0


@pytest.mark.parametrize(
    "mode",
    [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu"), FakeTensorMode, lambda: torch.device("meta")],
    ids=["no_grad", "inference", "autocast", "fake tensors", "default device"],
)
def test_the_check_ignores_the_callers_modes_and_generator(mode):
    state = torch.get_rng_state()
    with mode():
        verdicts = [why_wrong(Untested(fault=fault), *TENSORS) for fault in (None, "dv")]
    assert verdicts[0] is None and "its dv differs" in verdicts[1]
    assert torch.equal(torch.get_rng_state(), state)


def test_the_check_runs_inside_a_backward_pass():
    leaf, verdicts = torch.ones(1, requires_grad=True), []
    leaf.register_hook(lambda _: verdicts.append(why_wrong(Untested(), *TENSORS)))
    leaf.square().backward()
    assert verdicts == [None]


@pytest.mark.parametrize(
    ("name", "device", "untested"),
    [("xmx", "xpu", True), ("xmx", "cpu", False), ("triton", "xpu", True), ("hopper", "cuda", False)],
)
def test_which_hardware_gets_the_check(name, device, untested):
    assert backends._is_untested(BACKENDS[name], torch.device(device)) == untested


def choose_with_trouble_on_rank_2(trouble):
    def gather(message):
        dist.all_gather_object(messages := [None] * dist.get_world_size(), message)
        assert len(set(map(len, messages))) == 1
        return messages

    return choice_among([Untested(**trouble if dist.get_rank() == 2 else {}), Untested("second")], gather)


@pytest.mark.parametrize(
    ("trouble", "reason"),
    [({"fault": "dk"}, "it failed its first-use check, as its dk differs"), ({"absence": "é" * 999}, "ééé")],
    ids=["wrong", "absent"],
)
def test_all_ranks_take_the_next_backend_if_one_must(ranks, trouble, reason):
    first, *others = ranks.run(choose_with_trouble_on_rank_2, trouble)
    name, (warning,) = first
    assert name == "second" and f'"first" on rank 2: {reason}' in warning
    assert others == [first] * 3
