import copy

import pytest
import torch
from torch.nn.functional import pad
from torch.nn.parallel import DistributedDataParallel

import ringattn_nn as ra
from ringattn_nn import hf
from tests.hf.models import assert_same, gradient_of, make_model, padded_batch, plain_batch, tokens
from tests.support.ranks import config_of

POSITIONS = torch.cat([torch.arange(length) for length in (9, 1, 7)])[None]
PROMPT_ONLY = torch.arange(16) < 11  # so that some ranks have no target
BATCHES = {
    "ids alone": ({"input_ids": tokens(2, 15)}, torch.arange(15) > 0),
    "labels": ({**plain_batch(), "labels": tokens(2, 16, seed=1).masked_fill(PROMPT_ONLY, -100)}, ~PROMPT_ONLY),
    "labels at padding": (padded_batch(), torch.arange(15) > 0),
    "padded": ({**padded_batch(), "labels": None}, torch.tensor([[0] * 4 + [1] * 11, [0] + [1] * 10 + [0] * 4]).bool()),
    "packed": ({"input_ids": tokens(1, 17), "position_ids": POSITIONS}, POSITIONS > 0),
}


def some_loss(logprobs):
    return (logprobs.sum(1) / 10).sigmoid().sum() + logprobs.square().mean()


def compare_with_stock(name, family, degrees):
    (batch, has_target), config, stock = BATCHES[name], config_of(*degrees), make_model(family)
    model, widest = hf.enable(copy.deepcopy(stock), config), []
    logits = stock(**{key: value for key, value in batch.items() if key != "labels"}, use_cache=False).logits
    targets = (batch["input_ids"] if batch.get("labels") is None else batch["labels"]).clamp(min=0)
    expected = pad((logits[:, :-1] / 0.7).log_softmax(-1).gather(2, targets[:, 1:, None])[..., 0], (1, 0)) * has_target
    some_loss(expected).backward()

    wrapped = DistributedDataParallel(model)
    logprobs = hf.token_logprobs(wrapped, batch, temperature=0.7)
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: widest.append(saved.shape[-1:]) or saved, lambda x: x):
        hf.token_logprobs(model, batch)
    hf.backward(some_loss(logprobs), averaged_over=config.size)
    assert torch.equal(logprobs != 0, has_target.expand_as(logprobs))
    assert_same((logprobs, gradient_of(model)), (expected, gradient_of(stock)))
    assert widest and logits.shape[-1:] not in widest  # no logits are kept for the backward pass


@pytest.mark.parametrize(
    ("name", "family", "degrees"),
    [*((name, "llama", (2, 2) if name == "labels" else (2, 1)) for name in BATCHES), ("ids alone", "gemma2", (2, 1))],
)
def test_values_and_gradients_are_stocks(ranks, pair, name, family, degrees):
    (pair if (family, degrees) == ("llama", (2, 1)) else ranks).run(compare_with_stock, name, family, degrees)


def test_bad_arguments():
    model, batch = make_model(), plain_batch()
    with pytest.raises(ValueError, match="not enabled"):
        hf.token_logprobs(model, batch)
    hf.enable(model, ra.SPConfig())
    for temperature in (0, -1.0, float("nan"), "1"):
        with pytest.raises(ValueError, match="temperature"):
            hf.token_logprobs(model, batch, temperature=temperature)
    with pytest.raises(ValueError, match="needs labels"):
        hf.token_logprobs(model, {"inputs_embeds": torch.zeros(1, 4, 32)})
    with pytest.raises(ValueError, match="labels must have shape"):
        hf.token_logprobs(model, batch | {"labels": torch.zeros(2)})
    with pytest.raises(ValueError, match="causal language model"):
        hf.token_logprobs(model.model, batch)
