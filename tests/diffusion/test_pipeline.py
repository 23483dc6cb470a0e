"""A whole tiny pipeline, and the scripts of examples/ on it."""

import runpy
import sys
from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image

from ringattn_nn import diffusion
from tests.diffusion import tiny
from tests.diffusion.references import TOLERANCE, error
from tests.support.ranks import config_of

transformers = pytest.importorskip("transformers")
EXAMPLES = Path(__file__).parents[2] / "examples"
PROMPT = "a heron"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wan")
    vocabulary = [(piece, 0.0) for piece in ("<pad>", "</s>", "<unk>", "▁a", "▁heron")]
    encoder = transformers.UMT5Config(vocab_size=8, d_model=tiny.FEATURES, d_kv=4, d_ff=8, num_layers=1, num_heads=1)
    diffusers.WanPipeline(
        transformer=tiny.build("Wan")[0],
        tokenizer=transformers.T5Tokenizer(vocab=vocabulary, extra_ids=0),
        text_encoder=transformers.UMT5EncoderModel(encoder),
        vae=diffusers.AutoencoderKLWan(
            base_dim=2, z_dim=4, dim_mult=[1] * 4, num_res_blocks=1, latents_mean=[0.0] * 4, latents_std=[1.0] * 4
        ),
        scheduler=diffusers.UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True),
    ).save_pretrained(folder)
    return folder


def generate(pipe, **options):
    pipe.set_progress_bar_config(disable=True)
    size = {"num_frames": 9, "height": 16, "width": 48, "num_inference_steps": 2}
    return pipe(PROMPT, generator=torch.Generator().manual_seed(0), **size, **options).frames[0]


def sharded_video(folder):
    pipe = diffusers.WanPipeline.from_pretrained(folder)
    diffusion.enable(pipe.transformer, config_of(2))
    pipe.enable_model_cpu_offload(device="cpu")
    return generate(pipe, output_type="pt")


def test_a_pipeline_gives_stocks_video(pair, folder):
    expected = generate(diffusers.WanPipeline.from_pretrained(folder), output_type="pt")
    for video in pair.run(sharded_video, folder):
        assert error(video - expected.mean(), expected - expected.mean()) < 5 * TOLERANCE


def run_script(name, *arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / name))


def test_the_generating_script(pair, folder, tmp_path):
    ours, stock = str(tmp_path / "ours.gif"), str(tmp_path / "stock.gif")
    options = "--prompt", PROMPT, "--size", 9, 16, 48, "--steps", 2, "--output", ours
    pair.run(run_script, "diffusion_generate.py", "--model", folder, *options)
    diffusers.utils.export_to_gif(generate(diffusers.WanPipeline.from_pretrained(folder), output_type="pil"), stock)
    found, expected = (
        np.stack([frame.convert("RGB") for frame in diffusers.utils.load_video(path)]).astype(int)
        for path in (ours, stock)
    )
    assert found.shape == (9, 16, 48, 3) and np.abs(found - expected).mean() < 0.5 < expected.std()


def test_the_training_script(pair, folder, tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (5, 16, 48, 3), dtype=np.uint8)
    for name, clip in (("wide", pixels), ("narrow", pixels[:, :, :32])):
        diffusers.utils.export_to_gif([Image.fromarray(frame) for frame in clip], str(tmp_path / f"{name}.gif"))
        (tmp_path / f"{name}.txt").write_text(PROMPT)
    options = "--clips", tmp_path, "--steps", 2, "--output", tmp_path / "lora"
    pair.run(run_script, "diffusion_lora.py", "--model", folder, *options)
    pipe = diffusers.WanPipeline.from_pretrained(folder)
    pipe.load_lora_weights(tmp_path / "lora")
    learned = [weight for name, weight in pipe.transformer.named_parameters() if "lora_B" in name]
    assert len(learned) == 16 and all(weight.any() for weight in learned)
