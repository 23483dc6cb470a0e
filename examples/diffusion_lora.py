"""Train a LoRA for Wan on a folder of clips, each with its caption in a .txt file of the same name.

torchrun --nproc-per-node 8 examples/diffusion_lora.py --clips clips/ --ulysses 4
"""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
from diffusers import WanPipeline
from diffusers.utils import load_video
from peft import LoraConfig, get_peft_model_state_dict
from torch.nn.functional import mse_loss
from torch.nn.parallel import DistributedDataParallel

import ringattn_nn as ra
from ringattn_nn import diffusion

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="Wan-AI/Wan2.1-T2V-1.3B-Diffusers")
parser.add_argument("--clips", type=Path, required=True, help="of any sizes that divide by 16, and 4n + 1 frames")
parser.add_argument("--ulysses", type=int, help="how many ranks share a clip; by default all")
parser.add_argument("--steps", type=int, default=1000)
parser.add_argument("--output", default="lora")
options = parser.parse_args()

device = ra.init_distributed()
config = ra.SPConfig.from_degrees(ulysses=options.ulysses or dist.get_world_size())
replica, replicas = dist.get_rank() // config.size, dist.get_world_size() // config.size
torch.manual_seed(replica)  # the ranks that share a clip draw the same noise and timesteps

dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
pipe = WanPipeline.from_pretrained(options.model, dtype={"default": dtype, "vae": torch.float32}).to(device)
mean, std = (
    torch.tensor(pipe.vae.config[name], device=device).view(-1, 1, 1, 1) for name in ("latents_mean", "latents_std")
)


@torch.no_grad()
def encode(clip):
    frames = [frame.convert("RGB") for frame in load_video(str(clip))]
    pixels = pipe.video_processor.preprocess_video(frames).to(device)
    latents = (pipe.vae.encode(pixels).latent_dist.mode() - mean) / std
    caption = clip.with_suffix(".txt").read_text()
    return latents, pipe.encode_prompt(caption, do_classifier_free_guidance=False, max_sequence_length=512)[0]


samples = [encode(clip) for clip in sorted(options.clips.iterdir()) if clip.suffix in (".mp4", ".gif")]
pipe.text_encoder = pipe.vae = None

transformer = pipe.transformer.requires_grad_(False).train()
transformer.add_adapter(LoraConfig(r=16, lora_alpha=16, target_modules=["to_q", "to_k", "to_v", "to_out.0"]))
trained = [weight for weight in transformer.parameters() if weight.requires_grad]
for weight in trained:
    weight.data = weight.data.float()
transformer.enable_gradient_checkpointing()
diffusion.enable(transformer, config)
model = DistributedDataParallel(transformer)  # over all ranks: their average is the right gradient
optimizer = torch.optim.AdamW(trained, lr=1e-4)

for step in range(options.steps):
    latents, prompt = samples[(step * replicas + replica) % len(samples)]
    noise, level = torch.randn_like(latents), torch.rand(1, device=device)
    velocity = model(latents.lerp(noise, level).to(dtype), 1000 * level, prompt).sample
    loss = mse_loss(velocity.float(), noise - latents)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if dist.get_rank() == 0:
        print(f"step {step}: loss {loss.item():.4f}")

if dist.get_rank() == 0:
    WanPipeline.save_lora_weights(options.output, get_peft_model_state_dict(transformer))
