"""A training step of Qwen4's first four layers, three of gated delta rule and one indexed, on one device.

Run it with `python -m ringattn_nn.bench.qwen4 --tokens 262144`; with `--stock`, transformers runs alone. A step is the
forward and backward pass in bf16 under autocast, with checkpointing and no optimizer. Install flash-linear-attention:
transformers' own form of the delta rule takes most of the time.
"""

from __future__ import annotations

import argparse
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from ringattn_nn import hf
from ringattn_nn.bench.llama_steps import Measurement, make_batch, try_step
from ringattn_nn.config import SPConfig

LAYERS = ["linear_attention"] * 3 + ["indexed_attention"]
OPTIONS: dict[str, Any] = {"chunked_loss": True, "keep_attention": True, "offload": True, "mlp_slice": 8192}


def make_model(device: torch.device) -> Any:
    """With random weights, and with the sizes that transformers gives Qwen4."""
    torch.manual_seed(0)
    shape = {"num_hidden_layers": len(LAYERS), "layer_types": LAYERS, "use_cache": False}
    with device:
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model("qwen4_text", **shape), dtype=torch.bfloat16)
    model.activation_checkpointing_enable()
    return model.train()


def step(model: Any, tokens: int, *, stock: bool) -> Measurement | None:
    """None if it runs out of memory."""
    batch = make_batch(tokens, model.config.vocab_size, model.device)

    @torch.autocast(model.device.type, torch.bfloat16)
    def loss() -> torch.Tensor:
        return model(**batch if stock else hf.shard_batch(batch, SPConfig())).loss

    return try_step(model, loss)


def main() -> None:
    """Print a line for each length."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, nargs="+", required=True)
    parser.add_argument("--stock", action="store_true")
    options = parser.parse_args()
    model = make_model(torch.accelerator.current_accelerator() or torch.device("cpu"))
    if not options.stock:
        hf.enable(model, SPConfig(), **OPTIONS)
    for tokens in options.tokens:
        print(tokens, step(model, tokens, stock=options.stock) or "out of memory")


if __name__ == "__main__":
    main()
