"""On an accelerator the host does not wait for the ranks' comparison, and still hears of a mismatch in time."""

import time
from types import SimpleNamespace

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import ringattn_nn as ra
from ringattn_nn.bench.stand_ins import Replay
from ringattn_nn.comm.agreement import late, reports


class OtherRanksDiffer(Replay):
    """From `differs` on, the next rank's record is another."""

    differs = aborted = False

    def all_gather(self, tensor, label):
        gathered = super().all_gather(tensor, label).clone()
        if self.differs:
            report = bytes(tensor[: reports.TEXT_BYTES].tolist()).rstrip(b"\0").replace(b"False", b"Maybe")
            gathered[1] = torch.frombuffer(reports.record_of(report, bool(tensor[-1])), dtype=torch.uint8)
        return gathered

    def abort(self):
        self.aborted = True


@pytest.fixture
def with_late_verdicts(monkeypatch):
    """The CPU stands in for an accelerator on which no verdict is there until the host waits for it."""
    waits, wire = [], OtherRanksDiffer(0, 2)
    monkeypatch.setattr(late, "SECONDS_BEFORE_ABORT", 0)
    monkeypatch.setattr(torch.cpu, "set_stream", lambda stream: None, raising=False)
    monkeypatch.setattr(torch.cpu.Event, "record", lambda event, stream: setattr(event, "done", False))
    monkeypatch.setattr(torch.cpu.Event, "query", lambda event: event.done)
    monkeypatch.setattr(torch.cpu.Event, "synchronize", lambda event: waits.append(setattr(event, "done", True)))
    config = ra.SPConfig(wire)
    config.agreement._history.accelerator = torch.device("cpu")
    attend, plan, x = ra.RingAttention(config), config.plan(8), torch.ones(1, 4, 1, 8, requires_grad=True)
    yield SimpleNamespace(layer=lambda x: attend(x, x, x, plan), plan=plan, x=x, waits=waits, wire=wire)
    for verdict in config.agreement._history.open:
        verdict.taken = True


@pytest.mark.parametrize("reentrant", [None, True, False], ids=["plain", "reentrant", "checkpointed"])
def test_on_an_accelerator_the_host_waits_for_no_layer(with_late_verdicts, reentrant):
    job, seen = with_late_verdicts, []
    job.layer(job.x), job.layer(job.x.detach())
    first_use, x = len(job.waits), job.x * 1
    for _ in range(3):
        x.register_hook(lambda _: seen.append(len(job.waits)))
        x = job.layer(x) if reentrant is None else checkpoint(job.layer, x, use_reentrant=reentrant)
    x.sum().backward()
    assert seen == [first_use] * 3
    assert len(job.waits) - first_use == (6 if reentrant is None else 9), "all are read before backward returns"


def test_nor_for_a_layer_that_scans(with_late_verdicts):
    job, seen = with_late_verdicts, []
    x = job.plan.to_tokens(job.plan.to_heads(job.x.expand(-1, -1, 2, -1)), 2)
    first_use = len(job.waits)
    job.x.register_hook(lambda _: seen.append(len(job.waits)))
    job.plan.to_tokens(job.plan.to_heads(x), 2).sum().backward()
    assert seen == [first_use] and len(job.waits) - first_use == 6


@pytest.mark.parametrize("end", ["backward", "gather"])
def test_a_late_verdict_comes_before_the_results_are_used(with_late_verdicts, end):
    job = with_late_verdicts
    job.layer(job.x)
    job.wire.differs = True
    out = job.layer(job.x)
    with pytest.raises(ra.RankMismatchError, match=r"causal is False on rank 0 but Maybe.*cannot be used any more"):
        out.sum().backward() if end == "backward" else job.plan.gather(out)
    assert job.wire.aborted
    with pytest.raises(ra.RankMismatchError, match="cannot be used any more"):
        job.layer(job.x)


def test_a_host_that_is_stuck_behind_a_mismatch_is_freed(with_late_verdicts, capsys):
    job = with_late_verdicts
    job.layer(job.x)
    job.wire.differs = True
    job.layer(job.x)
    job.plan.config.agreement._history.open[0].arrival.done = True
    while not job.wire.aborted:
        time.sleep(0.01)
    with pytest.raises(ra.RankMismatchError):
        job.layer(job.x)
    assert "RankMismatchError: the ranks of the group disagree" in capsys.readouterr().err
