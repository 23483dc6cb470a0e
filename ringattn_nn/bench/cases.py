"""What is measured: one case, and the named suites."""

from __future__ import annotations

import math
import random
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from ringattn_nn.plan.masks import Window

K = 1024


@dataclass(frozen=True)
class Case:
    """One problem to time, and the peers to time it beside."""

    name: str
    queries: int  # over all ranks
    keys: int | None = None
    batch: int = 1
    heads: int = 32
    key_heads: int = 8
    head_dim: int = 128
    value_dim: int | None = None
    dtype: torch.dtype = torch.bfloat16
    causal: bool = True
    window: Window | None = None
    documents: tuple[int, ...] | None = None
    mask: tuple[str, tuple[int, ...]] | None = None  # a name in masks.py, and its arguments
    indices: tuple[int, int] | None = None  # each query chooses this many runs of keys, of this length
    softcap: float | None = None
    deterministic: bool = False
    backward: bool = True
    ring: int = 1
    ulysses: int = 1
    replay: bool = False  # one process plays the slowest rank
    link: float = 0.0  # bytes a second of a replay's modelled link. With 0, messages take no time
    within_node: bool = False  # that link is NVLink
    mean_document: int = 0  # of the batches that are drawn for a replay over a link
    graph: bool = False  # all sides run in CUDA graphs
    peers: tuple[str, ...] = ()

    @property
    def key_count(self) -> int:
        """Over all ranks."""
        return self.keys or self.queries

    @property
    def ranks(self) -> int:
        """Real or replayed."""
        return self.ring * self.ulysses


def random_documents(count: int, tokens: int) -> tuple[int, ...]:
    """The lengths of `count` documents, cut from the tokens at random."""
    cuts = torch.randperm(tokens - 1, generator=torch.Generator().manual_seed(0))[: count - 1] + 1
    return tuple(end - begin for begin, end in pairwise([0, *sorted(cuts.tolist()), tokens]))


def drawn_documents(mean: int, tokens: int, seed: int) -> tuple[int, ...]:
    """Log-normal lengths with sigma 1, as corpora have."""
    draw = np.random.default_rng(seed)
    lengths: list[int] = []
    while tokens:
        lengths.append(min(tokens, int(mean * np.exp(draw.normal() - 0.5)) + 1))
        tokens -= lengths[-1]
    return tuple(lengths)


_FASTEST = ("fa4", "fa3", "cudnn")


def _models() -> list[Case]:
    """Shapes that models have. Unless the name says otherwise: causal, one row, 32 heads and 8 KV heads of 128."""
    case = partial(Case, peers=_FASTEST)
    return [
        case("8k", 8 * K),
        case("32k", 32 * K),
        case("full 8k", 8 * K, causal=False),
        case("2 x 8k", 8 * K, batch=2),
        case("4 x 4k", 4 * K, batch=4),
        case("full 4 x 4k", 4 * K, batch=4, causal=False),
        case("16 x 2k", 2 * K, batch=16),
        case("8k, 32/32", 8 * K, key_heads=32),
        case("8k, 28/4", 8 * K, heads=28, key_heads=4),
        case("8k, 32/2", 8 * K, key_heads=2),
        case("64k, 4/1", 64 * K, heads=4, key_heads=1),
        case("full 32k, 12/12", 32 * K, heads=12, key_heads=12, causal=False),
        case("16k, size 64", 16 * K, head_dim=64),
        case("8k, 32/32 of 80", 8 * K, key_heads=32, head_dim=80),
        case("8k, 32/32 of 96", 8 * K, key_heads=32, head_dim=96),
        case("16k, 16/16 of 192", 16 * K, heads=16, key_heads=16, head_dim=192),
        case("16k, 16/16 of 192 and 128", 16 * K, heads=16, key_heads=16, head_dim=192, value_dim=128),
        case("16k, 16/8 of 256", 16 * K, heads=16, head_dim=256),
        case("32k, documents of 4k", 32 * K, documents=drawn_documents(4 * K, 32 * K, 0)),
        case("32k, documents of 500", 32 * K, documents=drawn_documents(500, 32 * K, 0)),
        case("32k, window 4096", 32 * K, window=(4095, 0)),
        case("32k, window 128, 64/8 of 64", 32 * K, heads=64, head_dim=64, window=(127, 0)),
        case("8k, softcap", 8 * K, softcap=30.0),
        case("8k, deterministic", 8 * K, deterministic=True),
    ]


def _drawn() -> list[Case]:
    """Shapes that the kernels were not tuned on: 16k to 48k tokens in all, in rows that are no multiple of a tile."""
    draw, cases = random.Random(2), []  # take a new seed after any tuning
    for _ in range(10):
        batch, group, head_dim = draw.randint(1, 16), draw.randint(1, 16), draw.choice((64, 96, 128, 128, 192, 256))
        length, causal = draw.randint(16 * K, 48 * K) // batch | 1, draw.random() < 0.75
        key_heads = max(1, draw.randint(16, 48) // group)
        name = f"{'' if causal else 'full '}{batch}x{length}, {key_heads * group}/{key_heads} of {head_dim}"
        shape = batch, key_heads * group, key_heads, head_dim
        cases.append(Case(name, length, None, *shape, causal=causal, peers=_FASTEST))
    return cases


def _masked(name: str, tokens: int, mask: str, *arguments: int) -> Case:
    return Case(name, tokens, causal=False, mask=(mask, arguments), peers=("cudnn-flex", "flex"))


def _masks() -> list[Case]:
    video = _masked("64k video, sliding tiles", 64 * K, "sliding_tiles", 4, 8, 8, 256, 3)
    return [
        _masked("2 x (8k + 8 answers of 1k)", 32 * K, "shared_prompts", 2, 8 * K, 8, K),
        _masked("8 x (2k + 8 answers of 256)", 32 * K, "shared_prompts", 8, 2 * K, 8, 256),
        _masked("32k, window 4096, first 4", 32 * K, "window_with_first_tokens", 32 * K, 4 * K, 4),
        _masked("block diffusion, 2 x 16k", 32 * K, "block_diffusion", 16 * K, 32),
        _masked("32k, tree of depth 12", 32 * K, "agent_tree", 32 * K, 12, 8, 0),
        replace(video, heads=24, key_heads=24),
    ]


def _drawn_masks() -> list[Case]:
    """One mask of each kind, in sizes and with heads that the kernels were not tuned on."""
    draw = random.Random(1)  # take a new seed after any tuning
    pick, cases = draw.randint, []
    groups, prompt, answers, answer = pick(2, 4), pick(K, 6 * K), pick(4, 16), pick(200, 800)
    tree, windowed, clean = pick(16 * K, 48 * K), pick(16 * K, 48 * K), pick(8 * K, 16 * K)
    frames, frame, *video = pick(12, 30), pick(900, 1800), pick(3, 5), pick(4, 6), pick(4, 6), 32 * pick(6, 12)
    drawn: list[tuple[Any, ...]] = [
        ("prompts", groups * (prompt + answers * answer), "shared_prompts", groups, prompt, answers, answer),
        ("tree", tree, "agent_tree", tree, pick(4, 16), pick(4, 16), pick(0, 99)),
        ("window", windowed, "window_with_first_tokens", windowed, pick(K, 6 * K), pick(1, 300)),
        ("diffusion", 2 * clean, "block_diffusion", clean, 4 << pick(0, 4)),
        ("frames", frames * frame, "causal_video", frames, frame, pick(2, 6)),
        ("tiles", math.prod(video), "sliding_tiles", *video, 3),
    ]
    for name, tokens, mask, *arguments in drawn:
        group, head_dim = pick(1, 8), draw.choice((64, 128, 128, 128, 256))
        key_heads = pick(16, 40) // group
        case = _masked(f"{name} {tokens}, {key_heads * group}/{key_heads} of {head_dim}", tokens, mask, *arguments)
        cases.append(replace(case, heads=key_heads * group, key_heads=key_heads, head_dim=head_dim))
    return cases


def _masks_over_a_link() -> list[Case]:
    cases = (
        _masked("8 x 8k, window 4096, first 4", 64 * K, "window_with_first_tokens", 64 * K, 4 * K, 4),
        _masked("8 x 8k, shared prompts", 64 * K, "shared_prompts", 4, 8 * K, 8, K),
    )
    return [replace(case, ring=8, replay=True, link=50e9, peers=()) for case in cases]


def _indexed() -> list[Case]:
    """Qwen4's heads and budget."""
    qwen4 = partial(Case, heads=16, key_heads=2, head_dim=256, indices=(512, 4), peers=("trl",))
    return [qwen4("16k, 2,048 keys each", 16 * K), qwen4("32k x 256k, 2,048 keys each", 32 * K, 256 * K)]


def _replay() -> list[Case]:
    ring = Case("", 64 * K, ring=8, replay=True, peers=("ring-cudnn", "ring-flash", "unsharded"))
    documents = random_documents(16, 64 * K)
    return [
        replace(ring, name="8 ranks x 8k"),
        replace(ring, name="8 ranks x 2k", queries=16 * K),
        replace(ring, name="8 ranks x 8k, 16 documents", documents=documents, peers=("unsharded",)),
    ]


def _link() -> list[Case]:
    ring = Case("", 64 * K, ring=8, replay=True, link=50e9)
    node = replace(ring, queries=32 * K, link=300e9, within_node=True)
    return [
        replace(ring, name="8 x 8k, documents of 500", mean_document=500),
        replace(ring, name="8 x 8k, documents of 4k", mean_document=4 * K),
        replace(ring, name="8 x 16k, documents of 16k", mean_document=16 * K, queries=128 * K),
        replace(ring, name="8 x 8k, window 4096", window=(4095, 0)),
        replace(ring, name="64 x 8k, documents of 32k", mean_document=32 * K, queries=512 * K, ring=64),
        replace(ring, name="8 x 8k, causal"),
        replace(node, name="8 x 8k, causal, in a node", queries=64 * K),
        replace(node, name="8 x 4k, causal, in a node"),
        replace(node, name="8 x 2k, causal, in a node", queries=16 * K),
        replace(node, name="Ulysses 8 x 4k, causal", ring=1, ulysses=8),
        replace(node, name="Ulysses 8 x 4k, documents", ring=1, ulysses=8, mean_document=4 * K),
    ]


def _host_time() -> list[Case]:
    alone = Case("a module, 128 tokens", 128, peers=("sdpa",))
    return [alone, replace(alone, name="8 ranks x 128", queries=8 * 128, ring=8, replay=True, peers=("shard-sdpa",))]


def _few_queries() -> list[Case]:
    short = Case("", 128, causal=False, backward=False, graph=True, peers=("cudnn",))
    return [replace(short, name=f"128 queries, {keys}k keys", keys=keys * K) for keys in (1, 2, 4)]


def _decode() -> list[Case]:
    return [Case("1 query, 128k keys", 1, 128 * K, causal=False, backward=False, graph=True, peers=("sdpa", "cudnn"))]


def _memory() -> list[Case]:
    rings = [Case(f"{ranks} ranks x 4k", ranks * 4 * K, ring=ranks, replay=True) for ranks in (4, 64)]
    return [*rings, *(Case(f"one device, {length}k", length * K) for length in (4, 40))]


_ON_CPU = Case("", 4 * K, heads=8, key_heads=8, head_dim=64, dtype=torch.float32, peers=("sdpa",))


def _cpu() -> list[Case]:
    return [
        replace(_ON_CPU, name=f"{name}, head size {head_dim}", dtype=dtype, head_dim=head_dim)
        for name, dtype in (("fp32", torch.float32), ("bf16", torch.bfloat16))
        for head_dim in (64, 128)
    ]


def _two_ranks() -> list[Case]:
    return [
        replace(_ON_CPU, name="ring of 2", ring=2, peers=("ring-cpu",)),
        replace(_ON_CPU, name="Ulysses of 2", ulysses=2, peers=("ulysses-sdpa",)),
    ]


def suites() -> dict[str, list[Case]]:
    """The cases of each suite, by its name."""
    return {
        "models": _models(),
        "drawn": _drawn(),
        "masks": _masks(),
        "drawn-masks": _drawn_masks(),
        "link-masks": _masks_over_a_link(),
        "indexed": _indexed(),
        "replay": _replay(),
        "link": _link(),
        "host-time": _host_time(),
        "few-queries": _few_queries(),
        "decode": _decode(),
        "memory": _memory(),
        "cpu": _cpu(),
        "two-ranks": _two_ranks(),
    }
