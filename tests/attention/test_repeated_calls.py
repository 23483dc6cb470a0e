"""A call finds an earlier one's spec by the signature of its arguments. Whatever changes a call must change that."""

from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import pytest
import torch

import ringattn_nn as ra
from ringattn_nn.attention import entry
from ringattn_nn.attention.tape import Tape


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


@pytest.fixture
def resolved(monkeypatch):
    """The calls whose arguments were read."""
    calls, resolve = [], entry.resolve
    monkeypatch.setattr(entry, "resolve", lambda *arguments: calls.append(arguments) or resolve(*arguments))
    return calls


@pytest.mark.parametrize("with_plan", [False, True])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_noticed(resolved, change, with_plan):
    used, fresh = new_job(with_plan), new_job(with_plan)
    for _ in range(3):
        attend(used)
    assert len(resolved) == 1
    for job in (used, fresh):
        CHANGES[change](job)
    expected = attend(fresh)
    resolved.clear()
    for _ in range(3):
        torch.testing.assert_close(attend(used), expected, atol=0, rtol=0)
        assert resolved


def test_heads_first_is_remembered_too(resolved):
    job = new_job(True)
    job.module.heads_first = job.module.causal = True
    assert torch.equal(attend(job), attend(job)) and len(resolved) == 1


def test_a_replay_that_has_no_seed_does_not_switch_dropout_off():
    job, tape = new_job(True), Tape()
    job.module.config = ra.SPConfig(backend="torch")
    with tape:
        without = attend(job)
    job.module.train()
    with tape:
        attend(job)
    assert not torch.equal(attend(job), without)


def test_a_subclass_may_have_options_of_its_own():
    class Cooling(ra.RingAttention):
        temperature = 1.0

        def options(self):
            return super().options()._replace(scale=1 / self.temperature)

    module, qkv = Cooling(ra.SPConfig()), new_job(False).qkv
    for module.temperature in (1.0, 1.0, 4.0):
        assert torch.equal(module(*qkv), ra.attention(*qkv, scale=1 / module.temperature))


def test_sixty_shapes_in_turn_keep_their_specs(resolved):
    module = ra.RingAttention(ra.SPConfig())
    for length in [*range(1, 61)] * 2:
        module(*[torch.ones(1, length, 1, 8)] * 3)
    assert len(resolved) == 60


def test_a_call_that_autocast_leaves_alone_is_not_taken_for_one_that_it_casts(resolved):
    x = torch.ones(1, 4, 1, 8, dtype=torch.bfloat16)
    module = ra.RingAttention(ra.SPConfig())
    for dtype in (torch.bfloat16, torch.bfloat16, torch.float16, torch.float16):
        with torch.autocast("cpu", dtype):
            assert module(x, x, x).dtype == dtype
    assert len(resolved) == 3
