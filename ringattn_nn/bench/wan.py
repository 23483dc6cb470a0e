"""A denoising step of a few Wan 14B layers at 720p and 81 frames: on one device, and as one rank of 8.

Run it with `python -m ringattn_nn.bench.wan`. All sides share the same random weights, and take turns.
"""

from __future__ import annotations

import argparse
import copy
import importlib
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ringattn_nn.bench import meters
from ringattn_nn.bench.link import Link
from ringattn_nn.bench.replay import one_rank_of
from ringattn_nn.config import SPConfig

LATENTS, TOY_LATENTS = (21, 90, 160), (3, 16, 16)  # frames, height and width; a token is 2 x 2 of them
TOY = {"num_attention_heads": 8, "attention_head_dim": 16, "ffn_dim": 64, "text_dim": 32}
PROMPT_TOKENS, RANKS = 512, 8
BACKENDS = ("native", "_native_cudnn", "flash_4_hub")
# The degrees, the link's bytes a second, and whether it is NVLink.
GROUPS = {
    "Ulysses at 50 GB/s": (1, RANKS, 50e9, False),
    "Ulysses on NVLink": (1, RANKS, 300e9, True),
    "2 x 4 at 50 GB/s": (2, 4, 50e9, False),
    "ring at 50 GB/s": (RANKS, 1, 50e9, False),
    "ring on NVLink": (RANKS, 1, 300e9, True),
}


def make_model(layers: int, device: torch.device, **shape: int) -> Any:
    """A stock `WanTransformer3DModel`, in the dtypes that `from_pretrained` gives it for bf16."""
    from diffusers import WanTransformer3DModel

    torch.manual_seed(0)
    with device:
        model: Any = WanTransformer3DModel(num_layers=layers, **shape)
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        is_kept = set(name.split(".")) & set(model._keep_in_fp32_modules)
        tensor.data = tensor.to(torch.float32 if is_kept else torch.bfloat16)
    return model.eval().requires_grad_(False)


def make_inputs(model: Any, latents: tuple[int, int, int]) -> dict[str, Tensor]:
    """Of one call, for one video."""
    noise = partial(torch.randn, device=model.device, dtype=torch.bfloat16)
    return {
        "hidden_states": noise(1, model.config.in_channels, *latents),
        "encoder_hidden_states": noise(1, PROMPT_TOKENS, model.config.text_dim),
        "timestep": torch.tensor([500.0], device=model.device),
    }


def on_backend(model: Any, backend: str) -> Any:
    """The stock model on one of diffusers' attention backends. FlashAttention-4 comes from pip, not the Hub."""
    from diffusers.models import attention_dispatch as dispatch

    name, twin = dispatch.AttentionBackendName(backend), _twin_of(model)
    if backend == "flash_4_hub":
        dispatch._HUB_KERNELS_REGISTRY[name].kernel_fn = importlib.import_module("flash_attn.cute").flash_attn_func
    for processor in twin.attn_processors.values():  # `set_attention_backend` would hold for all sides
        processor._attention_backend = name
    return twin


def enabled(
    model: Any, ring: int = 1, ulysses: int = 1, bandwidth: float | None = None, within_node: bool = False
) -> Any:
    """The model as the first rank of such a group runs it, over a modelled link."""
    from ringattn_nn import diffusion

    link = None if bandwidth is None else Link(bandwidth, model.device, within_node)
    return diffusion.enable(_twin_of(model), one_rank_of(ring, ulysses, link))


@torch.no_grad()
def denoise(model: Any, inputs: dict[str, Tensor]) -> Tensor:
    """One step's prediction."""
    return model(**inputs).sample


def _twin_of(model: Any) -> Any:
    return copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})


def main() -> None:
    """Read the flags, and print a line for each side."""
    parser = argparse.ArgumentParser(prog="python -m ringattn_nn.bench.wan", description=__doc__)
    parser.add_argument("--layers", type=int, default=8, help="of the model's 40")
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--toy", action="store_true", help="a tiny model and video")
    args = parser.parse_args()
    if args.layers < 1:
        parser.error("--layers must be at least 1")
    if not torch.get_device_module(args.device).is_available():
        parser.error(f"there is no {args.device} device here; try --device cpu --toy")
    model = make_model(args.layers, args.device, **TOY if args.toy else {})
    inputs = make_inputs(model, TOY_LATENTS if args.toy else LATENTS)
    sides = {"ours": enabled(model)} | {name: enabled(model, *group) for name, group in GROUPS.items()}
    ours, errors = denoise(sides["ours"], inputs).float(), {}
    for backend in BACKENDS:
        try:
            theirs = denoise(stock := on_backend(model, backend), inputs)
        except (ImportError, RuntimeError) as reason:
            print(f"{backend}: skipped ({reason})")
        else:
            sides[backend], errors[backend] = stock, (ours - theirs).norm() / ours.norm()
    times = meters.alternate(
        {name: partial(denoise, side, inputs) for name, side in sides.items()}, args.device, SPConfig()
    )
    print(f"ours: {1e3 * times['ours']:.1f} ms")
    for name, error in errors.items():
        print(f"{name}: {1e3 * times[name]:.1f} ms, {times[name] / times['ours']:.3f} times ours, error {error:.0e}")
    for name in GROUPS:
        print(f"one rank, {name}: {1e3 * times[name]:.1f} ms, {times['ours'] / RANKS / times[name]:.0%} of the ideal")


if __name__ == "__main__":
    main()
