"""Every call runs the same program, and finds an earlier call's spec only if nothing has changed."""

import sys
import traceback
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import ringattn_nn as ra
from ringattn_nn.attention.tape import Tape
from ringattn_nn.backends import BACKENDS
from tests.support.backends import target_of
from tests.support.ranks import config_of


@contextmanager
def deterministic():
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def new_job(with_plan):
    config, generator = ra.SPConfig(), torch.Generator().manual_seed(0)
    qkv = [torch.randn(2, 4, 4, 8, generator=generator).requires_grad_() for _ in range(3)]
    module, plan = ra.RingAttention(config, dropout=0.5).eval(), config.plan(4) if with_plan else None
    return SimpleNamespace(config=config, module=module, qkv=qkv, keywords={"plan": plan}, modes=[])


def attend(job):
    torch.manual_seed(0)
    with ExitStack() as stack:
        for mode in job.modes:
            stack.enter_context(mode())
        return job.module(*job.qkv, **job.keywords)


def setting(name, value):
    return lambda job: setattr(job.module, name, value)


def keyword(name, value):
    return lambda job: job.keywords.update({name: value})


def tensors(change, which=slice(None)):
    return lambda job: job.qkv.__setitem__(which, [*map(change, job.qkv[which])])


CHANGES = {
    "causal": setting("causal", True),
    "window": setting("window", (1, 0)),
    "a list for a window": setting("window", [0, 1]),
    "scale": setting("scale", 2.0),
    "softcap": setting("softcap", 0.5),
    "heads_first": setting("heads_first", True),
    "training": lambda job: job.module.train(),
    "config": lambda job: setattr(job.module, "config", ra.SPConfig(backend="torch")),
    "return_lse": keyword("return_lse", True),
    "sinks": keyword("sinks", torch.ones(4)),
    "slopes": keyword("alibi_slopes", torch.ones(4)),
    "plan": lambda job: job.keywords.update(plan=job.config.plan(4, cu_seqlens=[0, 1, 4, 8])),
    "kv_plan": lambda job: job.keywords.update(
        plan=job.keywords["plan"] or job.config.plan(4), kv_plan=job.config.plan(4, attention_mask=torch.eye(2, 4))
    ),
    "dtype": tensors(lambda x: x.double()),
    "batch": tensors(lambda x: x[:1]),
    "KV heads": tensors(lambda x: x[:, :, :2], slice(1, 3)),
    "size of v": tensors(lambda x: x[..., :4], slice(2, 3)),
    "no gradient": tensors(torch.detach),
    "no_grad": lambda job: job.modes.append(torch.no_grad),
    "autocast": lambda job: job.modes.append(lambda: torch.autocast("cpu", torch.bfloat16)),
    "deterministic": lambda job: job.modes.append(deterministic),
}


@pytest.mark.parametrize("with_plan", [False, True])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_noticed(change, with_plan):
    used, fresh = new_job(with_plan), new_job(with_plan)
    attend(used)
    for job in (used, fresh):
        CHANGES[change](job)
    torch.testing.assert_close(attend(used), attend(fresh), atol=0, rtol=0)


def test_a_replay_that_has_no_seed_does_not_switch_dropout_off():
    job, tape = new_job(True), Tape()
    job.module.config = ra.SPConfig(backend="torch")
    with tape:
        without = attend(job)
    job.module.train()
    with tape:
        attend(job)
    assert not torch.equal(attend(job), without)


def frames_at_the_kernel(degrees):
    config, stacks = config_of(*degrees, backend="openmp"), []
    library, package = BACKENDS["openmp"].library, str(Path(ra.__file__).parent)

    def kernel(args, launch=library.ra_forward):
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
        stacks.append(tuple(frame.f_code for frame in frames if frame.f_code.co_filename.startswith(package)))
        return launch(args)

    plan, x = config.plan(16), torch.ones(1, 4, 4, 8, requires_grad=True)
    with mock.patch.object(library, "ra_forward", kernel):
        for _ in range(3):
            ra.HybridSPAttention(config, causal=True)(x, x, x, plan)
    assert len(set(stacks)) == 1 and len(stacks[0]) == 6


@pytest.mark.parametrize("degrees", [(4, 1), (2, 2), (1, 4)], ids=str)
def test_q_reaches_the_kernel_in_the_same_six_frames_at_every_call(ranks, degrees):
    target_of("openmp")
    ranks.run(frames_at_the_kernel, degrees)


def test_a_backward_pass_that_a_compiled_function_starts():
    job = new_job(True)
    expected = torch.autograd.grad(attend(job).sum(), job.qkv)
    torch.compile(lambda out: out.sum().backward(), backend="eager")(attend(job))
    torch.testing.assert_close([x.grad for x in job.qkv], list(expected))
