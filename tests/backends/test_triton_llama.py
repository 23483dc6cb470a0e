"""A randomly initialised Llama trains and generates on the "triton" backend as it does on stock transformers."""

import pytest
import torch

import ringattn_nn as ra
from ringattn_nn import hf
from tests.hf.models import make_model, padded_batch
from tests.support.backends import target_of


@pytest.fixture(scope="module")
def device():
    device = target_of("triton").device
    if device.type == "cpu":
        pytest.skip("it needs a GPU")
    return device


def llama(device):
    return make_model(hidden_size=256, intermediate_size=512, head_dim=128, initializer_range=0.05).to(device)


def test_it_trains(device):
    config = ra.SPConfig(backend="triton")
    batch = {name: tensor.to(device) for name, tensor in padded_batch(333).items()}

    def train(model, inputs):
        optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.1), []
        for _ in range(8):
            with torch.autocast(device.type, torch.bfloat16):
                loss = model(**inputs()).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
        return losses

    stock = train(llama(device), lambda: batch)
    ours = train(hf.enable(llama(device), config), lambda: hf.shard_batch(batch, config))
    assert ours == pytest.approx(stock, rel=1e-2)
    assert ours[-1] < 0.95 * ours[0]


def test_it_generates(device):
    prompt = padded_batch(700)["input_ids"].to(device)
    mask = torch.ones_like(prompt)
    mask[0, :333] = 0
    options = {"attention_mask": mask, "max_new_tokens": 12, "return_dict_in_generate": True, "output_scores": True}
    stock = llama(device).eval().generate(prompt, **options)
    ours = hf.generate(hf.enable(llama(device).eval(), ra.SPConfig(backend="triton")), prompt, **options)
    assert torch.equal(ours.sequences, stock.sequences)
    torch.testing.assert_close(ours.scores, stock.scores, rtol=1e-3, atol=1e-4)
