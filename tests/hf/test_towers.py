"""A tower's images and frames are shared among the ranks. Against the stock model in one process."""

from unittest import mock

import pytest
import torch
from torch import nn

from tests.hf.models import assert_same
from tests.hf.references import enabled_copy, sharded_loss_and_gradient, stock_loss_and_gradient, text
from tests.hf.test_images import END, START, VIDEO, batch_of, labelled, model_of
from tests.support.ranks import config_of
from tests.support.sweeps import only


def video(frames, side=8):
    """As Qwen3-VL's processor lays it out, with each frame between its own marks."""
    frame = torch.tensor([START, *[VIDEO] * (side * side // 4), END])
    ids = torch.cat([text(1, 3)[0], *(torch.cat([text(1, 1)[0], frame]) for _ in range(frames)), text(1, 5)[0]])[None]
    pixels = torch.randn(frames * side * side, 24, generator=torch.Generator().manual_seed(0))
    media = {"pixel_values_videos": pixels, "video_grid_thw": torch.tensor([[frames, side, side]])}
    return {"input_ids": ids, "labels": ids, "mm_token_type_ids": 2 * (ids == VIDEO).long(), **media}


def saved_by(tower, batch, step):
    """The step's result, and the bytes that autograd keeps from the tower's forward pass, weights aside."""
    weights, saved, call = {weight.data_ptr() for weight in tower.parameters()}, {}, type(tower).__call__
    inputs = {tensor.data_ptr() for tensor in batch.values()}

    def record(tensor):
        if (storage := tensor.untyped_storage()).data_ptr() not in weights:
            is_input = storage.data_ptr() in inputs  # of which every rank holds the whole anyway
            saved[storage.data_ptr()] = tensor.nbytes if is_input else storage.nbytes()
        return tensor

    def recording(*args, **options):
        with torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor):
            return call(*args, **options)

    with mock.patch.object(type(tower), "__call__", recording):  # a hook would count as the user's own code
        return step(), sum(saved.values())


def share_of_memory(kind, batch, degrees):
    config, stock = config_of(*degrees), model_of(kind)
    model = enabled_copy(stock, config, chunked_loss=True)
    name = next(name for name, _ in stock.named_modules() if name.endswith(("visual", "vision_tower", "vision_model")))
    expected, whole = saved_by(stock.get_submodule(name), batch, lambda: stock_loss_and_gradient(stock, [batch]))
    found, own = saved_by(model.get_submodule(name), batch, lambda: sharded_loss_and_gradient(model, batch, config))
    assert_same(found, expected, 5e-5)
    return own / whole


def test_a_video_of_64_frames_on_4_ranks_takes_under_a_third_of_the_memory(ranks):
    shares = ranks.run(share_of_memory, "qwen3_vl", video(64), (2, 2))
    print("of one rank's activations in the tower:", shares)
    assert max(shares) <= 1 / 3


@pytest.mark.parametrize("kind", only(["llava"], ["llava", "gemma3", "gemma4", "llama4", "qwen2_5_vl", "qwen3_5"]))
def test_two_images_on_four_ranks(ranks, kind):
    assert max(ranks.run(share_of_memory, kind, labelled(batch_of(kind)), (4, 1))) < 0.6


def with_mixing_frames():
    config, stock, batch = config_of(2), model_of("llava").train(), labelled(batch_of("llava"))
    embeddings = next(module for module in stock.modules() if hasattr(module, "patch_embedding"))
    embeddings.patch_embedding.weight.data *= 20
    normed = nn.Sequential(embeddings.patch_embedding, nn.BatchNorm2d(embeddings.embed_dim))
    normed.weight, embeddings.patch_embedding = normed[1].weight, normed
    model = enabled_copy(stock, config)
    assert_same(sharded_loss_and_gradient(model, batch, config), stock_loss_and_gradient(stock, [batch]), 5e-5)


def test_a_tower_whose_images_meet_runs_whole(pair):
    pair.run(with_mixing_frames)
