"""The kernels for indexed attention. They run on a GPU, or on the CPU under TRITON_INTERPRET=1."""

from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from ringattn_nn.backends import indexed
from ringattn_nn.backends.contract import Block, Intervals, ScoreParams
from tests.attention.test_exactness import is_exact
from tests.backends.test_kernels import GENERAL, variants
from tests.support.backends import target_of
from tests.support.cases import Case, assert_exact, on_one_device
from tests.support.ranks import RankPool

ways = pytest.mark.parametrize("gathers", [False, True], ids=["tiles", "gathered"])


@pytest.fixture(params=["triton", "hopper"], scope="module")
def target(request):
    target = target_of(request.param)
    if not target.backend.takes_tile_masks:
        pytest.skip("it takes no tile masks")
    return target


@pytest.fixture(scope="module")
def gpu(target):
    if target.device.type == "cpu":
        pytest.skip("too slow for the interpreter")
    return target


@contextmanager
def forced(gathers, piece_bytes=1 << 16):
    """That way, with small pieces."""
    from ringattn_nn.backends.triton import indexed_passes

    used = "forward" if gathers else "bits_of"
    with (
        mock.patch.multiple(indexed, GATHER_COST=0 if gathers else 1 << 40, KEYS_AT_ONCE=piece_bytes // 256),
        mock.patch.object(indexed, "_passes_first_use_check", lambda *_: True),  # or else it would be the spy's caller
        mock.patch.object(indexed_passes, "PIECE_BYTES", piece_bytes),
        mock.patch.object(indexed_passes, used, wraps=getattr(indexed_passes, used)) as spy,
    ):
        yield
    assert spy.called


@ways
def test_a_small_case(target, gathers):
    head_dim = 12 if target.takes(torch.float16, 12) else 16
    case = Case(
        3, 50, heads=2, key_heads=1, head_dim=head_dim, top_k=30, dtype=torch.float16, window=(40, 0), **GENERAL
    )
    with forced(gathers, 1 << 12 if gathers else 1 << 13):
        assert_exact(case, on_one_device(case, *target))


@ways
@variants
@pytest.mark.parametrize(("head_dim", "value_dim"), [(40, 40), (128, 128), (192, 128), (256, 256), (512, 512)])
def test_every_head_size(gpu, gathers, variant, head_dim, value_dim):
    if not gpu.takes(torch.bfloat16, head_dim):
        pytest.skip("it does not take such heads")
    sizes = {"head_dim": head_dim, "value_dim": value_dim, "dtype": torch.bfloat16, "lse_gradient": True}
    cases = (
        Case(300, batch=2, heads=6, key_heads=2, top_k=100, documents=((200, 100), (1, 299)), **sizes, **variant),
        Case(2, 900, heads=20, key_heads=1, top_k=600, seed=1, **sizes, **variant),
    )
    for case in cases:
        with forced(gathers):
            assert_exact(case, on_one_device(case, *gpu))


@ways
@pytest.mark.filterwarnings("error")
def test_the_first_use_check_passes(gpu, gathers):
    way = indexed._Gathered if gathers else indexed.Indexed
    assert indexed._passes_first_use_check(way, gpu.device, torch.bfloat16, 128)


@pytest.mark.parametrize("shift", [0, 1], ids=["right", "wrong"])
def test_kernels_that_fail_their_first_use_check_are_left_out(monkeypatch, recwarn, shift):
    kernels = SimpleNamespace(
        find_slots=lambda indices, block: indexed._find_slots(indices + shift, block), bits_of=indexed._bits_of
    )
    monkeypatch.setattr(indexed, "_kernels", lambda: kernels)
    monkeypatch.setattr(indexed, "_passes_first_use_check", indexed._passes_first_use_check.__wrapped__)
    chosen = chosen_way(monkeypatch, torch.empty(1, 1, 1, 8), Intervals.everything(1, 9), False, is_tested=False)
    assert chosen._kernels is (None if shift else kernels)
    assert ["failed the first-use check" in str(warning.message) for warning in recwarn] == [True] * shift


def chosen_way(monkeypatch, q, intervals, deterministic, is_tested=True):
    monkeypatch.setattr(indexed.TritonBackend, "why_unsuited", lambda *_: None)
    monkeypatch.setattr(indexed.TritonBackend, "why_unavailable", lambda _: None)
    monkeypatch.setattr(indexed.TritonBackend, "has_run_on", lambda *_: is_tested)
    scores = ScoreParams(1.0, q.shape[2], indices=torch.empty(1, 1, 2048))
    return indexed.indexed(indexed.TritonBackend(), q, q.shape[3], [Block(intervals)], scores, deterministic)


def is_exact_when_forced(gathers, case, *arguments, **options):
    with forced(gathers):
        is_exact(case, *arguments, device="cuda", **options)


def test_across_ranks(gpu):
    case = Case(700, batch=2, heads=6, key_heads=3, dtype=torch.bfloat16, top_k=64, padding=((5, 0), (0, 300)))
    with RankPool(4, device="cuda") as pool:
        for gathers, degrees in ((True, (4, 1)), (True, (2, 2)), (False, (2, 2))):
            pool.run(is_exact_when_forced, gathers, case, degrees, "zigzag", backend=gpu.backend.name)


def test_deterministic_gradients_repeat(gpu, monkeypatch):
    monkeypatch.setattr(indexed, "GATHER_COST", 0)
    case = Case(900, heads=4, key_heads=1, dtype=torch.bfloat16, top_k=200)
    first, second = (on_one_device(case, *gpu, deterministic=True) for _ in range(2))
    assert all(torch.equal(first[name], second[name]) for name in first)


@pytest.mark.parametrize(
    ("keys", "window", "group", "deterministic", "gathers"),
    [
        (16384, None, 8, False, False),
        (262144, None, 8, False, True),
        (262144, 4096, 8, False, False),
        (262144, None, 1, False, False),
        (262144, None, 8, True, False),
    ],
)
def test_it_gathers_where_few_of_the_visible_keys_are_chosen(monkeypatch, keys, window, group, deterministic, gathers):
    pytest.importorskip("triton")
    q = torch.empty(1, 1, group, 256, dtype=torch.bfloat16)
    chosen = chosen_way(monkeypatch, q, Intervals(keys, keys, band=(-(window or keys), 1)), deterministic)
    assert (type(chosen) is not indexed.Indexed) == gathers
