"""Reinforcement learning at long context on one device: decoding, and updates beside stock TRL.

Run it with `python -m ringattn_nn.bench.rl`. The models have random weights, in bf16.
"""

from __future__ import annotations

import argparse
import gc
import statistics
import tempfile
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

from ringattn_nn import hf
from ringattn_nn.bench.meters import copy_bandwidth
from ringattn_nn.config import SPConfig

K = 1024
LLAMA_3 = {"vocab_size": 128256, "num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 2**18}
LLAMA_8B = LLAMA_3 | {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
LLAMA_1B = LLAMA_3 | {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
TOY = LLAMA_3 | {"vocab_size": 512, "hidden_size": 256, "intermediate_size": 64, "num_hidden_layers": 2}
WORDS = 256  # of the tokenizer; the first is the end of text


class Update(NamedTuple):
    """One optimizer step of a trainer of TRL's, on `answers` answers to each of `prompts` prompts."""

    trainer: str
    prompt_tokens: int
    answers: int
    answer_tokens: int
    prompts: int = 1


UPDATES = {
    "grpo": Update("GRPO", 16 * K, 8, K),
    "dpo": Update("DPO", 32 * K, 2, 500),
    "unshared": Update("DPO", 16, 2, 8 * K),
}


def make_llama(shape: dict[str, Any], device: torch.device) -> Any:
    """A stock model, which never ends its text."""
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**shape, eos_token_id=None, tie_word_embeddings=shape["hidden_size"] < 4096)
    with device:
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, attn_implementation="sdpa")


class Clock(transformers.generation.BaseStreamer):
    """Notes when each generated token reaches the host."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, value: Tensor) -> None:
        if value.ndim == 1:  # and not the prompt
            self.times.append(time.perf_counter())

    def end(self) -> None:
        """Nothing is held back."""


def decoding(model: Any, prompt: Tensor, cache: hf.ShardedCache, bandwidth: float, **options: Any) -> dict[str, Any]:
    """The speed of `hf.generate` after that prompt. The limit is to read the weights and keys once for each token."""
    clock, shape = Clock(), model.config
    hf.generate(model, prompt, attention_mask=torch.ones_like(prompt), past_key_values=cache, streamer=clock, **options)
    weights = sum(weight.nbytes for part in (model.model.layers, model.lm_head) for weight in part.parameters())
    keys = 2 * shape.num_hidden_layers * shape.num_key_value_heads * shape.head_dim * model.dtype.itemsize
    limit = bandwidth / (weights + keys * prompt.shape[1])
    rate = (len(clock.times) - 1) / (clock.times[-1] - clock.times[0])  # with the capture of its graph
    return {"tokens/s": rate, "limit": limit, "share of the limit": rate / limit}


def decoding_rows(shape: dict[str, Any], device: torch.device, divisor: int) -> Iterator[dict[str, Any]]:
    """After 32k and 128k tokens, with a graph and without."""
    bandwidth, config = copy_bandwidth(device), SPConfig()
    model = hf.enable(make_llama(shape, device).eval(), config)
    for tokens in (32 * K // divisor, 128 * K // divisor):
        prompt, cache = torch.randint(shape["vocab_size"], (1, tokens), device=device), hf.ShardedCache(config)
        for graph, new_tokens in ((True, max(4, 512 // divisor)), (False, max(4, 32 // divisor))):
            row = decoding(model, prompt, cache, bandwidth, max_new_tokens=new_tokens, disable_compile=not graph)
            yield {"after": tokens, "graph": graph, **row}


class StepTimer(transformers.TrainerCallback):
    """The seconds of each optimizer step, its forward and backward passes included."""

    def __init__(self, device: torch.device) -> None:
        self.synchronize = torch.get_device_module(device).synchronize
        self.seconds: list[float] = []

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self.synchronize()
        self.start = time.perf_counter()

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.synchronize()
        self.seconds.append(time.perf_counter() - self.start)


def make_trainer(update: Update, shape: dict[str, Any], device: torch.device, steps: int, **ours: Any) -> Any:
    """With TRL's defaults: AdamW and activation checkpointing. Stock, unless `ours` has options of `SPTrainer`."""
    import trl
    from datasets import Dataset
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({f"w{number}": number for number in range(WORDS)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", eos_token="w0")
    generator = torch.Generator().manual_seed(0)

    def draw(count: int) -> list[int]:
        return torch.randint(1, WORDS, (count,), generator=generator).tolist()

    def text(count: int) -> str:
        return "".join(f" w{number}" for number in draw(count))

    def rollout(prompts: list[str], trainer: Any) -> dict[str, Any]:
        """Takes the place of sampling, which is no part of an update."""
        answers = [[*draw(update.answer_tokens - 1), 0] for _ in prompts]
        return {"prompt_ids": [prompt_ids[prompt] for prompt in prompts], "completion_ids": answers, "logprobs": None}

    rows = [{"prompt": text(update.prompt_tokens)} for _ in range(steps * update.prompts)]
    arguments: dict[str, Any]
    parts: dict[str, Any]
    if update.trainer == "GRPO":
        prompt_ids = {row["prompt"]: tokenizer(row["prompt"]).input_ids for row in rows}
        arguments = {"num_generations": update.answers, "per_device_train_batch_size": update.answers * update.prompts}
        parts = {"rollout_func": rollout, "reward_funcs": first_token}
    else:
        rows = [row | {side: text(update.answer_tokens) for side in ("chosen", "rejected")} for row in rows]
        arguments = {"max_length": None, "per_device_train_batch_size": update.prompts}
        parts = {"ref_model": make_llama(shape, device)}
    quiet = {"save_strategy": "no", "report_to": "none", "disable_tqdm": True, "logging_steps": 1}
    args = getattr(trl, f"{update.trainer}Config")(
        tempfile.gettempdir(), max_steps=steps, use_cpu=device.type == "cpu", **quiet, **arguments
    )
    stock = getattr(trl, f"{update.trainer}Trainer")
    parts |= {"args": args, "train_dataset": Dataset.from_list(rows), "processing_class": tokenizer}
    trainer = (hf.sequence_parallel(stock) if ours else stock)(make_llama(shape, device), **parts, **ours)
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def first_token(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """A reward that costs nothing."""
    return [ids[0] / WORDS for ids in completion_ids]


def timed_steps(trainer: Any, device: torch.device) -> dict[str, Any]:
    """The median step. The first is left out, as it also warms up."""
    trainer.add_callback(timer := StepTimer(device))
    trainer.train()
    first = trainer.state.log_history[0]
    return {"seconds": statistics.median(timer.seconds[1:]), "first gradient's norm": first["grad_norm"]}


def update_rows(update: Update, shape: dict[str, Any], device: torch.device, steps: int) -> Iterator[dict[str, Any]]:
    """Stock TRL, and ours with and without sharing."""
    ours: dict[str, Any] = {"sp_config": SPConfig()}
    for side, options in {"stock": {}, "ours": ours, "not sharing": ours | {"share_prefixes": False}}.items():
        gc.collect()  # a trainer refers to itself
        yield {"side": side, **timed_steps(make_trainer(update, shape, device, steps + 1, **options), device)}


def main() -> None:
    """Read the flags, and print a line for each row."""
    parser = argparse.ArgumentParser(prog="python -m ringattn_nn.bench.rl", description=__doc__)
    parser.add_argument("suites", nargs="+", choices=["decode", *UPDATES])
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--steps", type=int, default=3, help="timed updates per side, after a warm-up")
    parser.add_argument("--toy", action="store_true", help="a tiny model, and few tokens")
    args = parser.parse_args()
    if args.steps < 1:
        parser.error("--steps must be at least 1")
    if not torch.get_device_module(args.device).is_available():
        parser.error(f"there is no {args.device} device here; try --device cpu --toy")
    divisor = 256 if args.toy else 1
    for suite in args.suites:
        if update := UPDATES.get(suite):
            prompt, answer = (max(2, tokens // divisor) for tokens in (update.prompt_tokens, update.answer_tokens))
            update = update._replace(prompt_tokens=prompt, answer_tokens=answer)
            rows = update_rows(update, TOY if args.toy else LLAMA_1B, args.device, args.steps)
        else:
            rows = decoding_rows(TOY if args.toy else LLAMA_8B, args.device, divisor)
        for row in rows:
            rounded = {name: f"{value:.4g}" if isinstance(value, float) else value for name, value in row.items()}
            print(f"{suite}:", ", ".join(f"{name} {value}" for name, value in rounded.items()), flush=True)


if __name__ == "__main__":
    main()
