"""`check`, `info` and the command's frame, in forked ranks. test_ranks.py starts the real command."""

import contextlib
import io
import os
import re
import sys

import pytest
import torch.distributed as dist

from ringattn_nn.backends import BACKENDS
from ringattn_nn.cli import COMMANDS, main, ranks
from ringattn_nn.comm.gloo import GlooWire
from tests.comm.jobs import results_of, torchrun_variables


def command(*words):
    output = io.StringIO()
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
        try:
            status = main(words)
        except SystemExit as stop:
            status = stop.code
    return status, output.getvalue()


def test_check_alone():
    variables = {"CCL_OP_SYNC": "1"}
    ((status, report),) = results_of([variables], command, "check", "--device", "cpu", "--backend", "torch")
    assert status == 0
    assert "with CCL_OP_SYNC=1" in report
    assert "1 rank over gloo; launcher: none" in report
    assert "All 6 checks passed" in report


def test_check_measures_the_link_and_suggests_settings():
    (status, report), _ = results_of(torchrun_variables(2), command, "check", "--device", "cpu", "--backend", "torch")
    assert status == 0 and re.search(r"Exchanges .* with compute: \d+% of their time was hidden", report)
    degrees = [eval(f"dict({each})") for each in re.findall(r"from_degrees\((.*?)\)", report)]
    assert [(each["ring"], each.get("ulysses", 1)) for each in degrees] == [(2, 1), (1, 2)]
    assert all(1e5 < each["link_bandwidth"] < 1e12 for each in degrees)


def check_with_a_bad_link():
    send_and_receive = GlooWire.send_and_receive

    def corrupting(wire, send, receive, label):
        if dist.get_rank() == 1:
            send = send._replace(tensor=send.tensor * 1.1)
        return send_and_receive(wire, send, receive, label)

    GlooWire.send_and_receive = corrupting
    return command("check", "--device", "cpu", "--backend", "torch")


def test_check_fails_on_every_rank_and_says_what_is_wrong():
    (first_status, report), second = results_of(torchrun_variables(2), check_with_a_bad_link)
    assert (first_status, second) == (1, (1, ""))
    verdicts = [(line.split()[0], "FAILED" in line) for line in report.splitlines()[4:-2]]
    assert {name for name, failed in verdicts if failed} == {"ring", "RingAttention,", "HybridSPAttention,"}
    assert "FAILED: wrong values on rank 0 " in report
    assert "5 of 11 checks FAILED" in report


def test_info_says_why_a_back_end_cannot_run():
    status, report = command("info")
    assert status == 0
    for name, backend in BACKENDS.items():
        (line,) = (line for line in report.splitlines() if line.split()[:1] == [name])
        assert (backend.why_unavailable() or "yes").splitlines()[0] in line


def without_extras():
    extras = ("transformers", "matplotlib", "datasets", "accelerate", "peft", "tqdm")
    preloaded = [name for name in sys.modules if name.partition(".")[0] in extras]
    sys.modules.update(dict.fromkeys([*extras, *preloaded]))
    return [command(*words) for words in ([], *([name, "--help"] for name in COMMANDS))]


def test_help_needs_no_extra():
    for status, text in results_of([{}], without_extras)[0]:
        assert (status, text[:18]) == (0, "usage: ringattn-nn")


@pytest.mark.parametrize(
    ("variables", "words", "message"),
    [
        ({}, ["check", "--nproc", "0"], "--nproc: want a whole number from 1"),
        ({}, ["check", "--nproc", "100000"], "--nproc starts at most"),
        ({}, ["check", "--timeout", "nan"], "--timeout: want a number above 0"),
        ({}, ["check", "--device", "cpu", "--backend", "hopper"], "--backend hopper cannot run on cpu"),
        ({}, ["chek"], "invalid choice"),
        ({"RANK": "0", "WORLD_SIZE": "4"}, ["check", "--nproc", "2"], "torchrun has started 4 ranks"),
    ],
)
def test_a_users_mistake_is_one_message(variables, words, message):
    ((status, text),) = results_of([variables], command, *words)
    assert status != 0
    assert message in text
    assert "Traceback" not in text


def test_local_ranks_divide_the_cores_unless_the_user_has(monkeypatch, tmp_path):
    monkeypatch.setattr(ranks.torch, "get_num_threads", lambda: 16)
    monkeypatch.setattr(os, "environ", {})
    assert ranks._variables(0, 3, 1234, tmp_path)["OMP_NUM_THREADS"] == "5"
    os.environ["OMP_NUM_THREADS"] = "2"
    assert ranks._variables(0, 3, 1234, tmp_path)["OMP_NUM_THREADS"] == "2"
