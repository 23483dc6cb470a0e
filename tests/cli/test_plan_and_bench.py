import json
from unittest import mock

import pytest
import torch

import ringattn_nn as ra
from ringattn_nn.bench import meters, runner
from ringattn_nn.bench.cases import Case
from ringattn_nn.bench.problem import Problem, operations
from ringattn_nn.bench.replay import replayed
from ringattn_nn.bench.runner import run_case
from ringattn_nn.bench.stand_ins import Replay
from ringattn_nn.cli import main
from tests.support.ranks import config_of

CPU = torch.device("cpu")
TORCHS_RING = "torch.distributed.tensor.experimental._context_parallel"  # a peer that an older torch lacks
SMALL = {"heads": 4, "key_heads": 4, "head_dim": 16, "dtype": torch.float32}
NEEDS_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")
PNG = b"\x89PNG"


def test_plan_prints_each_layout_and_draws(capsys, tmp_path):
    pytest.importorskip("matplotlib")
    assert main(f"plan --seq-len 65536 --ring 8 --window 4096 --draw {tmp_path}/tiles.png".split()) == 0
    rows = {words[0]: words[1:] for line in capsys.readouterr().out.splitlines() if (words := line.split())}
    assert rows["contiguous"][:4] == ["planned", "2", "97%", "32.0"] and rows["contiguous"][-1] == "auto"
    assert rows["rank"][0] == "7" and rows["rank"][-1] == "#" * 12 + "|"
    assert (tmp_path / "tiles.png").read_bytes().startswith(PNG)


def test_plan_draws_any_mask(capsys, tmp_path):
    pytest.importorskip("matplotlib")
    (tmp_path / "blocks.py").write_text("def mask(b, h, q, kv): return q // (seq_len // 4) == kv // (seq_len // 4)")
    assert main(f"plan --seq-len 2048 --ring 4 --mask-from {tmp_path}/blocks.py --draw {tmp_path}/m.png".split()) == 0
    rows = {words[0]: words[1:] for line in capsys.readouterr().out.splitlines() if (words := line.split())}
    assert rows["contiguous"][:4] == ["none", "1", "100%", "0.0"] and rows["zigzag"][0] == "planned"
    assert (tmp_path / "m.png").read_bytes().startswith(PNG)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("plan --seq-len 100 --documents 30,60", "add up to 90"),
        ("plan --seq-len 100 --heads 9 --key-heads 2", "--heads is 9"),
        ("plan --seq-len 99999999999", "--seq-len is 99999999999; the limit"),
        ("plan --seq-len 100 --batch 65536", "--batch is 65536; the limit"),
        ("plan --seq-len 100 --link-bandwidth 50", "in bytes a second"),
        ("bench", "name a suite"),
        ("bench fast", "no suite 'fast'"),
        ("bench link --trace", "takes neither --trace nor --peers"),
        ("bench cpu --heads 4", "--heads describes your own case"),
        ("bench --seq-len 64 --replay", "--replay plays one rank"),
    ],
)
def test_bad_command_lines(capsys, words, message):
    assert main(words.split()) == 1
    assert message in capsys.readouterr().err


def test_operations_count_unmasked_pairs():
    assert operations(Case("", 4, heads=1, head_dim=1, backward=False)) == 4 * 10
    assert operations(Case("", 4, heads=2, head_dim=8, documents=(1, 3))) == 4 * 7 * 16 * 3.5
    assert operations(Case("", 2, keys=5, heads=1, head_dim=1, window=(1, 0), backward=False)) == 4 * 4


def test_bench_writes_figures_plots_and_a_timeline(capsys, tmp_path):
    pytest.importorskip(TORCHS_RING)
    shape = "--seq-len 512 --heads 2 --head-dim 16 --dtype fp32 --ring 2 --replay --device cpu --threads 1"
    threads = torch.get_num_threads()
    assert main(f"bench {shape} --peers ring-cpu unsharded sdpa flex varlen --trace --output {tmp_path}".split()) == 0
    torch.set_num_threads(threads)
    (row,) = json.loads((tmp_path / "own.json").read_text())["rows"]
    assert row["tflops"] == pytest.approx(row["operations"] / row["seconds"] / 1e12) and row["peak_bytes"] > 0
    assert set(row["peers"]) == {"ring-cpu", "unsharded"}
    assert capsys.readouterr().out.count("did not run: NotImplementedError: it runs on one device") == 3
    assert (tmp_path / "own.png").read_bytes().startswith(PNG)
    names = {event.get("name") for event in json.loads(next(tmp_path.glob("*.trace.json")).read_text())["traceEvents"]}
    assert {f"ringattn_nn.{name} forward 0" for name in ("compute", "exchange", "wait")} <= names


@pytest.mark.sweep
def test_a_replay_over_a_link_is_checked_and_waits_for_its_messages(monkeypatch):
    monkeypatch.setattr(runner, "DRAWN_BATCHES", 1)
    monkeypatch.setattr(meters, "CPU_ROUNDS", (1, 0.01))
    case = Case("", 256, **SMALL, ring=2, replay=True, link=2e6, window=(49, 0), mean_document=10**5)
    row = run_case(case, ra.SPConfig(), CPU)
    assert row["seconds"] > 2 * 49 * 2 * 4 * 16 * 4 / 2e6
    assert row["shares_of_ideal"] == [row["peers"]["unsharded"]["ratio"]]
    without_planning = row["peers"]["unsharded"]["seconds"] / (row["seconds"] - row["planning_seconds"])
    assert row["share_without_planning"] == pytest.approx(without_planning)


@pytest.mark.parametrize("device", [CPU, pytest.param(torch.device("cuda"), marks=NEEDS_GPU)], ids=str)
@pytest.mark.parametrize(("ring", "ulysses", "link"), [(4, 1, 0), (1, 4, 1e9)], ids=["ring", "ulysses"])
def test_a_replays_peak_counts_what_it_receives(device, ring, ulysses, link, monkeypatch):
    monkeypatch.setattr(meters, f"{'CPU' if device == CPU else 'GPU'}_ROUNDS", (1, 0.01))
    monkeypatch.setattr(runner, "slowest_rank", lambda case, options, device: replayed(case, ring - 1, options, device))
    case = Case("", 1024, **SMALL, ring=ring, ulysses=ulysses, replay=True, link=link, window=(500, 0))
    wires = (Replay(size - 1, size) if size > 1 else None for size in (ring, ulysses))
    into_its_own_buffers = Problem(case, ra.SPConfig(*wires), device).ours()
    results = sum(result.nbytes for result in into_its_own_buffers())
    expected = meters.peak_bytes(into_its_own_buffers, device)
    assert run_case(case, ra.SPConfig(), device)["peak_bytes"] == pytest.approx(expected, rel=0.02)
    assert expected > results


def test_a_wrong_result_is_not_timed():
    problem = Problem(Case("", 64, **SMALL), ra.SPConfig(), CPU)
    out, dq, *_ = problem.ours()()
    with pytest.raises(RuntimeError, match="our dq is off"):
        problem.check([out, dq * 1.01])


@mock.patch.object(meters, "CPU_ROUNDS", (1, 0.01))
def bench_on_real_ranks(folder):
    for degrees, peer in (({"ring": 4}, "ring-cpu"), ({"ulysses": 4}, "ulysses-sdpa")):
        row = run_case(Case(peer, 512, **SMALL, **degrees, peers=(peer,)), config_of(), CPU, folder)
        assert row["peers"][peer]["ratio"] > 0 and 0 <= row["share_not_hidden"] <= 1


def test_bench_on_real_ranks(ranks, tmp_path):
    pytest.importorskip(TORCHS_RING)
    ranks.run(bench_on_real_ranks, tmp_path)
