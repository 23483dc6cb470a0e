"""Generate one video on all ranks together.

torchrun --nproc-per-node 8 examples/diffusion_generate.py --prompt "A heron lands on a misty lake"
"""

import argparse

import torch
from diffusers import DiffusionPipeline
from diffusers.utils import export_to_gif, export_to_video

import ringattn_nn as ra
from ringattn_nn import diffusion

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="Wan-AI/Wan2.1-T2V-1.3B-Diffusers")
parser.add_argument("--prompt", required=True)
parser.add_argument("--size", type=int, nargs=3, default=[81, 480, 832], metavar=("FRAMES", "HEIGHT", "WIDTH"))
parser.add_argument("--steps", type=int, default=50)
parser.add_argument("--output", default="video.mp4", help="an .mp4, which needs imageio-ffmpeg, or a .gif")
options = parser.parse_args()

device = ra.init_distributed()
config = ra.SPConfig.from_degrees(ulysses=torch.distributed.get_world_size())
dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
pipe = DiffusionPipeline.from_pretrained(options.model, dtype={"default": dtype, "vae": torch.float32}).to(device)
pipe.set_progress_bar_config(disable=config.rank > 0)
diffusion.enable(pipe.transformer, config)
if getattr(pipe, "transformer_2", None) is not None:  # Wan 2.2 has one for the later steps
    diffusion.enable(pipe.transformer_2, config)

frames, height, width = options.size
video = pipe(
    options.prompt,
    num_frames=frames,
    height=height,
    width=width,
    num_inference_steps=options.steps,
    generator=torch.Generator().manual_seed(0),  # the same noise on every rank
    output_type="pil",
).frames[0]
if config.rank == 0:
    (export_to_gif if options.output.endswith(".gif") else export_to_video)(video, options.output, fps=16)
