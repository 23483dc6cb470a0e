"""Batches with images, laid out as each model's processor does it."""

import pytest
import torch
from transformers import AutoModelForImageTextToText

import ringattn_nn as ra
from ringattn_nn import hf
from tests.hf import references
from tests.hf.models import assert_same
from tests.hf.references import enabled_copy, sharded_loss_and_gradient, stock_loss_and_gradient, text
from tests.hf.tiny import MROPE, PAD, tiny_model
from tests.support.ranks import config_of

IMAGE, START, END, VIDEO = 2, 3, 4, 5
QWEN_TOKENS = {
    "image_token_id": IMAGE,
    "vision_start_token_id": START,
    "vision_end_token_id": END,
    "video_token_id": VIDEO,
}
QWEN_TOWER = {"patch_size": 2, "depth": 2}
SQUARE_TOWER = {"image_size": 12, "patch_size": 4}
PATCH_SIZES = {"glm5_next": 24, "minimax_m3_vl": 24, "dots3_note": 12, "hy_v4_vl": 12}
CHANGES = {
    "qwen2_5_vl": {**QWEN_TOKENS, "text_config": MROPE, "vision_config": {**QWEN_TOWER, "window_size": 8}},
    "qwen3_vl": {
        **QWEN_TOKENS,
        "text_config": MROPE,
        "vision_config": {**QWEN_TOWER, "deepstack_visual_indexes": [0, 1]},
    },
    "qwen3_5": {**QWEN_TOKENS, "text_config": MROPE | {"head_dim": 32}, "vision_config": QWEN_TOWER},
    **dict.fromkeys(("qwen4", "qwen4_moe", "qwen4_exp"), QWEN_TOKENS | {"vision_config": QWEN_TOWER}),
    "glm5_next": {"image_token_id": IMAGE, "video_token_id": VIDEO, "vision_config": QWEN_TOWER},
    "minimax_m3_vl": {"image_token_index": IMAGE, "video_token_index": VIDEO, "vision_config": {"patch_size": 2}},
    "dots3_note": {"image_token_id": IMAGE, "video_token_id": VIDEO, "vision_config": {"patch_size": 2}},
    "hy_v4_vl": {"image_token_id": IMAGE, "vision_config": {"patch_size": 2, "max_image_size": 36}},
    "mistral_large4": {"image_token_index": IMAGE, "vision_config": {"image_size": 12, "patch_size": 2}},
    "gemma3": {"image_token_index": IMAGE, "mm_tokens_per_image": 9, "vision_config": SQUARE_TOWER},
    "llava": {"image_token_index": IMAGE, "vision_config": SQUARE_TOWER},
    "llama4": {
        "image_token_index": IMAGE,
        "vision_config": {
            **{"image_size": 12, "patch_size": 2, "intermediate_size": 128},
            **{"projector_input_dim": 16, "projector_output_dim": 16, "vision_output_dim": 16},
        },
    },
    "gemma4": {
        "image_token_id": IMAGE,
        "text_config": {"use_bidirectional_attention": "vision"},
        "vision_config": {
            "model_type": "gemma4_vision",
            "hidden_size": 32,
            "intermediate_size": 24,
            "num_hidden_layers": 1,
            "num_attention_heads": 4,
            "num_key_value_heads": 4,
            "head_dim": 8,
            "patch_size": 2,
            "pooling_kernel_size": 2,
            "position_embedding_size": 8,
        },
    },
}


def model_of(kind):
    return tiny_model(kind, AutoModelForImageTextToText, **CHANGES[kind]).eval()


def batch_of(kind, seed=0):
    """Two rows with an image of nine tokens each, which is longer than Gemma's window. The second is padded."""
    ids, mask = text(2, 21), torch.ones(2, 21, dtype=torch.long)
    ids[1, :3], mask[1, :3] = PAD, 0
    for row, first in enumerate((2, 7)):
        ids[row, first - 1], ids[row, first : first + 9], ids[row, first + 9] = START, IMAGE, END
    types, generator = (ids == IMAGE).long(), torch.Generator().manual_seed(seed)
    if kind.startswith("qwen"):
        images = {"pixel_values": torch.randn(72, 24, generator=generator), "mm_token_type_ids": types}
        images["image_grid_thw"] = torch.tensor([[1, 6, 6], [1, 2, 18]])
    elif kind in PATCH_SIZES:
        images = {"pixel_values": torch.randn(72, PATCH_SIZES[kind], generator=generator)}
        images["image_grid_thw"] = torch.tensor([[1, 6, 6], [1, 2, 18]])
        if kind == "hy_v4_vl":  # each row of an image ends in one more token
            images = {"pixel_values": images["pixel_values"][:56], "mm_token_type_ids": types}
            images["image_grid_thw"] = torch.tensor([[1, 6, 4], [1, 2, 16]])
    elif kind == "gemma4":
        images = {"pixel_values": torch.rand(2, 36, 12, generator=generator), "mm_token_type_ids": types}
        images["image_position_ids"] = torch.cartesian_prod(torch.arange(6), torch.arange(6)).expand(2, -1, -1)
    else:
        images = {"pixel_values": torch.randn(2, 3, 12, 12, generator=generator)}
        images |= {"token_type_ids": types} if kind == "gemma3" else {}
        images |= {"image_sizes": torch.tensor([[12, 12]] * 2)} if kind == "mistral_large4" else {}
    return {"input_ids": ids, "attention_mask": mask, **images}


def labelled(batch):
    return batch | {"labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}


def trains_and_generates_as_stock(kind, degrees):
    config, stock, batch = config_of(*degrees), model_of(kind), labelled(batch_of(kind))
    model = enabled_copy(stock, config, chunked_loss=True)
    assert_same(sharded_loss_and_gradient(model, batch, config), stock_loss_and_gradient(stock, [batch]), 5e-5)
    cache = hf.ShardedCache(config)
    for seed in (0, 1):  # the same tokens with other images
        options = batch_of(kind, seed) | references.GREEDY | {"pad_token_id": PAD}
        found = hf.generate(model, past_key_values=cache, prefill_chunk_size=5, **options)
        assert references.generation_error(found, stock.generate(**options)) <= 5e-5


@pytest.mark.parametrize(
    ("kind", "degrees"),
    [
        ("qwen3_vl", (2, 1)),
        ("gemma3", (2, 1)),
        pytest.param("gemma3", (2, 2), marks=pytest.mark.sweep),
        ("llava", (1, 2)),
        *(
            pytest.param(kind, (2, 2), marks=pytest.mark.sweep)
            for kind in (
                "qwen2_5_vl",
                "qwen3_5",
                "gemma4",
                "llama4",
                "qwen4",
                "qwen4_moe",
                "qwen4_exp",
                "mistral_large4",
                *PATCH_SIZES,
            )
        ),
    ],
    ids=str,
)
def test_images(pool_for, kind, degrees):
    pool_for(degrees).run(trains_and_generates_as_stock, kind, degrees)


def given_positions_and_token_types():
    config, stock = config_of(2), model_of("qwen2_5_vl")
    positions = torch.stack([torch.arange(21).expand(2, -1) // step for step in (5, 3, 2)])
    batch = labelled(batch_of("qwen2_5_vl")) | {"position_ids": positions}
    model = enabled_copy(stock, config)
    for each in (batch, references.plain()[0] | {"position_ids": positions[..., :19]}):
        assert_same(sharded_loss_and_gradient(model, each, config), stock_loss_and_gradient(stock, [each]))
    assert hf.verify(model, labelled(batch_of("qwen2_5_vl")))
    local = hf.shard_batch(batch, config)
    hidden = model.base_model(**{name: each for name, each in local.items() if name != "labels"})[0]  # as TRL calls it
    real = batch["attention_mask"] == 1
    assert_same(
        [local["sp_plan"].gather(hidden)[real]],
        [stock.base_model(**batch_of("qwen2_5_vl"), position_ids=positions)[0][real]],
    )

    stock, batch = model_of("gemma3"), references.plain()[0] | {"token_type_ids": torch.zeros(2, 19, dtype=torch.long)}
    found = sharded_loss_and_gradient(enabled_copy(stock, config), batch, config)
    assert_same(found, stock_loss_and_gradient(stock, [batch]))


def test_three_axes_of_positions_and_token_types_without_an_image(pair):
    pair.run(given_positions_and_token_types)


def different_images_raise():
    config = config_of(2)
    with pytest.raises(ra.RankMismatchError, match="pixel_values"):
        enabled_copy(model_of("llava"), config)(**hf.shard_batch(batch_of("llava", config.rank), config))


def test_ranks_with_different_images(ranks):
    ranks.run(different_images_raise)
