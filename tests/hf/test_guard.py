"""Models that nobody has seen, which would be wrong on a shard: each is refused at its first sharded call."""

import sys
from types import MethodType

import pytest
import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention
from torch.utils._python_dispatch import TorchDispatchMode

import ringattn_nn as ra
from ringattn_nn import hf
from tests.hf import references
from tests.hf.models import assert_same
from tests.hf.references import sharded_loss_and_gradient, stock_loss_and_gradient
from tests.hf.tiny import tiny_model
from tests.support.ranks import config_of

ALONE = ra.SPConfig()


class Extra(nn.Module):
    """An MLP and something more, behind a gate that starts shut, as new branches do."""

    def __init__(self, mlp, function, gate):
        super().__init__()
        self.mlp, self.function, self.gate = mlp, function, nn.Parameter(torch.tensor(gate))

    def forward(self, hidden):
        return self.mlp(hidden) + (self.gate * self.function(self, hidden)).to(hidden.dtype)


def with_extra(function, gate=0.0):
    model = tiny_model("llama")
    model.model.layers[1].mlp = Extra(model.model.layers[1].mlp, function, gate)
    return model.train()


def first_call(model, batch=None):
    return hf.enable(model, ALONE)(**hf.shard_batch(batch or references.plain()[0], ALONE))


FAULTS = {
    "its own SDPA": (lambda _, x: scaled_dot_product_attention(x, x, x, is_causal=True), 0.0, "mixes tokens"),
    "a product over the tokens": (lambda _, x: (x.mT @ x.new_ones(x.shape[1], x.shape[1])).mT, 0.0, "mixes tokens"),
    "a token shift": (lambda _, x: x.roll(1, 1), 0.0, "mixes tokens"),
    "a long shift": (lambda _, x: nn.functional.pad(x, (0, 0, 12, 0))[:, :-12], 0.0, "mixes tokens"),
    "a mean over the batch": (lambda _, x: x.mean(0), 0.0, "mixes tokens"),
    "only in training": (lambda layer, x: x.cumsum(1) if layer.training else x, 0.0, "mixes tokens"),
    "a count that starts late": (lambda _, x: torch.arange(x.shape[1])[:, None] // 4096 * x, 1.0, "numbers the tokens"),
    "a table cut to the length": (lambda _, x: torch.linspace(0, 50, 99)[: x.shape[1], None], 1.0, "token's place"),
    "a scale by the length": (lambda _, x: x * x.shape[1], 1.0, "length"),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("fault", FAULTS)
def test_a_layer_that_needs_other_tokens_is_named(fault, dtype):
    function, gate, cause = FAULTS[fault]
    with pytest.raises(ValueError, match=rf"model\.layers\.1\.mlp \(Extra\) .*{cause}"):
        first_call(with_extra(function, gate).to(dtype))


class ReadingPastEachRow(TorchDispatchMode):
    """Stands in for oneDNN on AMX."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default):
            result += 0 * args[-2].roll(-1, 0)[:, :1]
        return result


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_a_kernel_that_reads_past_its_row_is_no_fault(kind):
    expected = tiny_model(kind).eval()(**references.plain()[0]).loss
    with ReadingPastEachRow():
        assert_same([first_call(tiny_model(kind).eval()).loss], [expected])


def test_a_layer_that_is_added_later():
    model = tiny_model("llama")
    first_call(model)
    model.model.layers[0].mlp = Extra(model.model.layers[0].mlp, FAULTS["a token shift"][0], 0.0)
    with pytest.raises(ValueError, match="mixes tokens"):
        model(**hf.shard_batch(references.plain()[0], ALONE))
    with pytest.raises(ValueError, match="mixes tokens"):
        hf.generate(model.eval(), references.text(1, 5), max_new_tokens=1)


def test_a_hybrid_whose_layers_are_kernelized_again():
    stock, (batch, calls) = tiny_model("lfm2"), references.packed()
    model = references.enabled_copy(stock, ALONE)
    layer = model.model.layers[0].conv
    for _ in range(2):
        assert_same(sharded_loss_and_gradient(model, batch, ALONE), stock_loss_and_gradient(stock, calls))
        del layer.forward
    layer.forward = MethodType(lambda self, hidden_states, **_: hidden_states.cumsum(1), layer)
    with pytest.raises(ValueError, match="kernel of an unknown kind"):
        sharded_loss_and_gradient(model, batch, ALONE)


def test_an_eager_function_that_changes_the_scores(monkeypatch):
    model = tiny_model("llama", attention="eager")
    module = sys.modules[type(model).__module__]
    stock = module.eager_attention_forward
    monkeypatch.setattr(
        module, "eager_attention_forward", lambda layer, q, *rest, **options: stock(layer, q.tanh(), *rest, **options)
    )
    with pytest.raises(ValueError, match="eager attention"):
        first_call(model)


def with_overlay(patch, overlay, **more):
    model = tiny_model("llama").eval()
    module = sys.modules[type(model).__module__]
    stock = module.create_causal_mask
    patch.setattr(
        module, "create_causal_mask", lambda **arguments: stock(**arguments, and_mask_function=overlay, **more)
    )
    return model


def window_of_its_own_is_exact(ahead):
    with pytest.MonkeyPatch.context() as patch:
        stock, config = (
            with_overlay(
                patch,
                lambda row, head, query, key: query - key < 4,
                or_mask_function=lambda row, head, query, key: key - query <= ahead,
            ),
            config_of(2),
        )
        batch, calls = references.left_padded()
        found = sharded_loss_and_gradient(references.enabled_copy(stock, config), batch, config)
        assert_same(found, stock_loss_and_gradient(stock, calls))


@pytest.mark.parametrize("ahead", [0, 2, 99])
def test_a_window_that_only_the_mask_function_knows(pair, ahead):
    pair.run(window_of_its_own_is_exact, ahead)


def test_positions_of_an_unknown_kind_must_be_given():
    model = tiny_model("llama")

    def doubled(module, args, arguments):
        if arguments.get("position_ids") is None:
            arguments["position_ids"] = 2 * torch.arange(arguments["input_ids"].shape[1])[None]

    model.model.register_forward_pre_hook(doubled, with_kwargs=True)
    with pytest.raises(ValueError, match="put its position_ids in the batch"):
        first_call(model)
    batch = references.plain()[0]
    assert_same(
        [first_call(model, batch | {"position_ids": torch.arange(19)[None]}).loss],
        [model(**batch, position_ids=torch.arange(19)[None]).loss],
    )


def test_generate_refuses_padding_that_a_model_would_count():
    stock, prompt = tiny_model("whisper").eval(), references.prompt()
    model, options = references.enabled_copy(stock, ALONE), references.GREEDY
    with pytest.raises(ValueError, match="names no position_ids"):
        hf.generate(model, **prompt, **options)
    ids = prompt["input_ids"][1:]
    assert references.generation_error(hf.generate(model, ids, **options), stock.generate(ids, **options)) < 1e-5


def test_a_loss_with_a_term_that_is_no_sum_runs_whole():
    model, batch = tiny_model("bamba", z_loss_coefficient=0.1), references.plain()[0]
    assert_same([first_call(model).loss], [model(**batch, use_cache=False).loss])
    with pytest.raises(ValueError, match="z-loss"):
        model(**hf.shard_batch(batch, ALONE), chunked_loss=True)


def test_the_probe_leaves_no_trace():
    def counting(layer, hidden):
        layer.seen += hidden.detach().sum()
        return nn.functional.dropout(hidden, 0.5, layer.training)

    stock, model = (with_extra(counting, 1.0) for _ in range(2))
    results = []
    for each, call in ((stock, lambda: stock(**references.plain()[0])), (model, lambda: first_call(model))):
        each.model.layers[1].mlp.register_buffer("seen", torch.zeros(()))
        torch.manual_seed(1)
        results.append((call().loss, each.model.layers[1].mlp.seen, torch.rand(4)))
    assert_same(*results)
    assert all(module.training for module in model.modules())
