"""Batches with images, straight from each model's own processor."""

import pytest
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForImageTextToText

from tests.hf.models import assert_same
from tests.hf.references import enabled_copy, sharded_loss_and_gradient, stock_loss_and_gradient
from tests.hf.test_images import CHANGES, labelled
from tests.hf.tiny import tiny_model
from tests.support.ranks import config_of

WORDS = ["<pad>", "<unk>", "<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<|video_pad|>", *"abcdefgh"]
IMAGE, START, END = WORDS[2:5]


def tokenizer():
    words = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    words.add_special_tokens(WORDS[:6])
    special = {"image_token": IMAGE, "boi_token": START, "eoi_token": END}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", padding_side="left", extra_special_tokens=special
    )


def processor_and_placeholder(kind):
    square = {"height": 12, "width": 12}
    if kind == "gemma3":
        images = transformers.Gemma3ImageProcessorPil(size=square)
        return transformers.Gemma3Processor(images, tokenizer(), image_seq_length=9), START
    if kind == "llava":
        images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 12}, crop_size=square)
        options = {"patch_size": 4, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
        return transformers.LlavaProcessor(images, tokenizer(), **options), IMAGE
    images = transformers.Qwen2VLImageProcessorPil(patch_size=2, size={"shortest_edge": 16, "longest_edge": 400})
    kinds = {"qwen2_5_vl": transformers.Qwen2_5_VLProcessor, "qwen3_vl": transformers.Qwen3VLProcessor}
    with pytest.MonkeyPatch.context() as patch:  # video processors need torchvision
        patch.setattr(kinds[kind], "check_argument_for_proper_class", lambda *_: None)
        return kinds[kind](images, tokenizer(), None), f"{START}{IMAGE}{END}"


def trains_as_stock(kind):
    processor, image = processor_and_placeholder(kind)
    noise = torch.randint(256, (12, 16, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0)).numpy()
    pictures = [[Image.fromarray(noise)], [Image.fromarray(noise[:8, :12]), Image.fromarray(noise[4:])]]
    texts = [f"a b {image} c d e", f"f {image} g h a {image} b c"]
    batch = labelled(processor(text=texts, images=pictures, padding=True, return_tensors="pt"))
    assert "pixel_values" in batch and not batch["attention_mask"].all()
    config, stock = config_of(2), tiny_model(kind, AutoModelForImageTextToText, **CHANGES[kind]).eval()
    found = sharded_loss_and_gradient(enabled_copy(stock, config, chunked_loss=True), batch, config)
    assert_same(found, stock_loss_and_gradient(stock, [batch]), 5e-5)


@pytest.mark.skipif(not hasattr(transformers, "CLIPImageProcessorPil"), reason="needs processors without torchvision")
@pytest.mark.parametrize("kind", ["qwen2_5_vl", "qwen3_vl", "gemma3", "llava"])
def test_a_processors_own_batch(pair, kind):
    pair.run(trains_as_stock, kind)
