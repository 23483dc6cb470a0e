"""The suites that compare with the fastest peers, and FlashAttention's calling conventions on a stand-in for it."""

import sys
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask

import ringattn_nn as ra
from ringattn_nn.bench import meters, peers, report
from ringattn_nn.bench.cases import Case, suites
from ringattn_nn.bench.problem import Problem, indices_of, mask_of
from ringattn_nn.bench.runner import run_case
from ringattn_nn.reference import dense_attention

SMALL = {"batch": 2, "heads": 4, "key_heads": 2, "head_dim": 16, "dtype": torch.float32}


def stand_in(unbounded, returns_lse):
    def dense(q, k, v, causal, softcap, deterministic, window_size=(unbounded, unbounded)):
        ahead = torch.arange(k.shape[1]) - torch.arange(q.shape[1])[:, None]
        left, right = (k.shape[1] if side == unbounded else side for side in window_size)
        visible = (-ahead <= left) & (ahead <= (0 if causal else right))
        return dense_attention(q, k, v, visible[None], softcap=softcap or None)[0]

    def varlen(*qkv, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, **options):
        assert max_seqlen_q == max_seqlen_k == cu_seqlens_k.diff().max()
        pieces = ([tensor[None, begin:end] for tensor in qkv] for begin, end in pairwise(cu_seqlens_q))
        return torch.cat([dense(*piece, **options)[0] for piece in pieces])

    def wrap(function):
        return (lambda *args, **options: (function(*args, **options), None)) if returns_lse else function

    return SimpleNamespace(flash_attn_func=wrap(dense), flash_attn_varlen_func=wrap(varlen))


@pytest.mark.parametrize(
    "options", [{"value_dim": 8}, {"window": (5, None)}, {"documents": (10, 1, 29)}, {"softcap": 2.0}], ids=str
)
def test_flash_attention_gets_the_case_and_sdpa_declines_what_it_lacks(monkeypatch, options):
    monkeypatch.setitem(sys.modules, "flash_attn.cute", stand_in(None, True))
    monkeypatch.setitem(sys.modules, "flash_attn_interface", stand_in(-1, False))
    monkeypatch.setattr(meters, "CPU_ROUNDS", (1, 0.001))
    case = Case("", 40, **SMALL, **options, peers=("fa4", "fa3", "sdpa"))
    row = run_case(case, ra.SPConfig(backend="torch"), torch.device("cpu"))
    assert set(row["absent"]) == (set() if "value_dim" in options else {"sdpa"})


@pytest.mark.parametrize(
    "mask",
    [
        ("shared_prompts", (2, 15, 3, 5)),
        ("agent_tree", (60, 5, 4, 1)),
        ("window_with_first_tokens", (60, 9, 4)),
        ("block_diffusion", (30, 4)),
        ("causal_video", (10, 6, 3)),
        ("sliding_tiles", (3, 4, 5, 1, 3)),
    ],
    ids=lambda mask: mask[0],
)
def test_both_forms_of_a_mask_agree_and_are_what_is_timed(monkeypatch, mask):
    monkeypatch.setattr(meters, "CPU_ROUNDS", (1, 0.001))
    case, token = Case("", 60, **SMALL, causal=False, mask=mask, peers=("sdpa",)), torch.arange(60)
    ranges, sees = mask_of(case, torch.device("cpu"))
    visible = sees(token[:, None], token)
    assert torch.equal(((ranges[..., :1] <= token) & (token < ranges[..., 1:])).sum(1), visible.long())
    assert ranges.flatten(1).diff().min() >= 0 and 0 < visible.sum() < 60 * 60
    row = run_case(case, ra.SPConfig(backend="torch"), torch.device("cpu"))
    assert row["operations"] == 14 * 16 * 4 * 2 * visible.sum() and "no general masks" in row["absent"]["sdpa"]


@pytest.mark.parametrize("keys", [60, 200])
def test_indices_are_distinct_causal_keys_and_are_what_is_timed(monkeypatch, keys):
    monkeypatch.setattr(meters, "CPU_ROUNDS", (1, 0.001))
    case = Case("", 60, keys, **SMALL, indices=(5, 4), peers=("sdpa",))
    indices = indices_of(case, torch.device("cpu"))
    times_chosen = (indices[0, ..., None] == torch.arange(keys)).sum(1)
    assert times_chosen.max() == 1 and not times_chosen.triu(keys - 59).any()
    row = run_case(case, ra.SPConfig(backend="torch"), torch.device("cpu"))
    assert row["operations"] == pytest.approx(14 * 16 * 4 * 2 * int(times_chosen.sum()), rel=0.05)
    assert "indices" in row["absent"]["sdpa"]


def test_flex_attention_gets_the_block_mask_that_it_would_make_itself():
    case = Case("", 700, **SMALL, causal=False, mask=("window_with_first_tokens", (700, 300, 4)))
    problem = Problem(case, ra.SPConfig(backend="torch"), torch.device("cpu"))
    found = peers.block_mask(problem, problem.mask.sees)
    expected = create_block_mask(found.mask_mod, None, None, 700, 700, device="cpu")
    for name in ("kv_num_blocks", "kv_indices", "full_kv_num_blocks", "full_kv_indices", "q_indices", "full_q_indices"):
        assert torch.equal(getattr(found, name), getattr(expected, name))


def test_the_mean_is_over_the_fastest_peer_of_each_case():
    ratios = {"a": {"fa4": 2.0, "cudnn": 3.0}, "b": {"fa4": 4.0, "cudnn": 0.5}, "c": {"fa4": 8.0}}
    rows = [
        {"case": {"name": name}, "peers": {peer: {"ratio": ratio} for peer, ratio in of_case.items()}}
        for name, of_case in ratios.items()
    ]
    assert report.means(rows) == [
        "geometric mean: 4.00x fa4",
        "geometric mean: 2.00x the fastest peer; the least is 0.50x, in b",
    ]


def test_drawn_shapes_repeat_and_fill_no_tile():
    drawn = suites()["drawn"]
    assert drawn == suites()["drawn"] and len(set(drawn)) == 10
    assert all(case.queries % 2 and case.heads % case.key_heads == 0 and 1 <= case.batch <= 16 for case in drawn)
