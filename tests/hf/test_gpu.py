"""A randomly initialised Llama on the "hopper" backend. Needs no network."""

import copy

import pytest
import torch

import ringattn_nn as ra
from ringattn_nn import hf
from tests.hf.models import (
    make_model,
    padded_batch,
    plain_batch,
    relative_error,
    sharded_result,
    stock_result,
)

pytestmark = pytest.mark.skipif(
    not torch.cuda.is_available() or torch.cuda.get_device_capability()[0] != 9, reason='"hopper" needs an H100 or H200'
)
DEVICE, BACKEND = "cuda", "hopper"


def wide_model(family="llama", head_dim=128, **changes):
    shape = {"hidden_size": 256, "intermediate_size": 512, "head_dim": head_dim, "initializer_range": 0.05}
    return make_model(family, **shape, **changes).to(DEVICE)


def on_device(batch):
    return {name: tensor.to(DEVICE) for name, tensor in batch.items()}


def packed_batch():
    positions = torch.cat([torch.arange(length) for length in (300, 1, 130, 269)])[None]
    return plain_batch(1, 700) | {"position_ids": positions}


@pytest.mark.parametrize("batch", [padded_batch(333), packed_batch()], ids=["padded", "packed"])
@pytest.mark.parametrize(("family", "head_dim"), [("llama", 128), ("mistral", 64), ("gemma2", 64)])
def test_bf16_gradients_are_as_close_as_stock(family, head_dim, batch):
    model, batch = wide_model(family, head_dim).bfloat16(), on_device(batch)
    _, exact = stock_result(copy.deepcopy(model).float(), batch)
    _, stock = stock_result(model, batch)
    _, ours = sharded_result(model, batch, ra.SPConfig(backend=BACKEND), chunked_loss=True)
    assert relative_error(ours, exact) <= 2 * relative_error(stock, exact)


def test_llama_trains_as_stock_does():
    config, batch = ra.SPConfig(backend=BACKEND), on_device(padded_batch(333))

    def train(model, inputs):
        optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.1), []
        for _ in range(8):
            with torch.autocast(DEVICE, torch.bfloat16):
                loss = model(**inputs()).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
        return losses

    stock = train(wide_model(), lambda: batch)
    ours = train(hf.enable(wide_model(), config, chunked_loss=True), lambda: hf.shard_batch(batch, config))
    assert ours == pytest.approx(stock, rel=1e-2)
    assert ours[-1] < 0.95 * ours[0]
