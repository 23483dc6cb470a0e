"""A whole Llama's training step as one rank of a ring of 8, over a modelled link, with a new packed batch each step.

Run it with `python -m ringattn_nn.bench.llama_rank`. It takes turns with the same steps on plans that were used before,
so the ratio is what a new batch costs. A step is the forward and backward pass, with no optimizer.
"""

from __future__ import annotations

import argparse
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import cycle, islice, pairwise
from typing import Any

import torch
from torch import Tensor

from ringattn_nn.bench import meters
from ringattn_nn.bench.cases import drawn_documents
from ringattn_nn.bench.link import Link
from ringattn_nn.bench.llama_steps import LLAMA_3_8B, TOY, Setting, make_model
from ringattn_nn.bench.replay import one_rank_of
from ringattn_nn.config import SPConfig

RANKS, BANDWIDTH, BATCHES = 8, 50e9, 4
LLAMA_3_1B = LLAMA_3_8B | {"hidden_size": 2048, "intermediate_size": 8192, "tie_word_embeddings": True}
MODELS: dict[str, tuple[dict[str, Any], Setting]] = {
    "1b": (LLAMA_3_1B, Setting(layers=16, checkpointing=False)),
    "8b": (LLAMA_3_8B, Setting(layers=32, checkpointing=True)),
    "toy": (TOY, Setting(layers=2, checkpointing=False)),
}


def packed_batch(tokens: int, vocab_size: int, seed: int) -> dict[str, Tensor]:
    """One row on the host, as a collator gives it. Its documents average a sixteenth of it."""
    input_ids = torch.randint(vocab_size, (1, tokens), generator=torch.Generator().manual_seed(seed))
    positions = torch.cat([torch.arange(length) for length in drawn_documents(tokens // 16, tokens, seed)])[None]
    return {"input_ids": input_ids, "position_ids": positions, "labels": input_ids.masked_fill(positions == 0, -100)}


def train_on(model: Any, shards: Iterable[dict[str, Any]]) -> None:
    """A step on each result of `hf.shard_batch`."""
    for shard in shards:
        inputs = {name: x.to(model.device) if isinstance(x, Tensor) else x for name, x in shard.items()}
        model(**inputs).loss.backward()


def as_loaded(config: SPConfig, batches: Sequence[dict[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    """The batches, round and round, each announced one step ahead as `hf.data_loader` does with real ranks."""
    from ringattn_nn.hf.enable.lookahead import expect

    for batch, following in pairwise(cycle(batches)):
        expect(config, following)
        yield batch


def seconds_per_step(model: Any, config: SPConfig, batches: Sequence[dict[str, Tensor]]) -> dict[str, float]:
    """Of an enabled model, with a "new" plan for every batch and with "used" ones."""
    from ringattn_nn import hf

    shard = partial(hf.shard_batch, config=config, model=model)
    used, new = [*map(shard, batches)], map(shard, as_loaded(config, batches))
    runs = {"new": lambda: train_on(model, islice(new, len(batches))), "used": lambda: train_on(model, used)}
    runs["used"]()
    times = meters.alternate(runs, model.device, SPConfig())
    return {name: seconds / len(batches) for name, seconds in times.items()}


def main() -> None:
    """Read the flags, and print the times."""
    from ringattn_nn import hf

    parser = argparse.ArgumentParser(prog="python -m ringattn_nn.bench.llama_rank", description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="1b")
    parser.add_argument("--tokens", type=int, default=8192, help="of each rank")
    parser.add_argument("--device", type=torch.device, default="cuda")
    args = parser.parse_args()
    if args.tokens < 2:
        parser.error("--tokens must be at least 2")
    if not torch.get_device_module(args.device).is_available():
        parser.error(f"there is no {args.device} device here; try --device cpu --model toy --tokens 64")
    (shape, setting), tokens = MODELS[args.model], RANKS * args.tokens
    config = one_rank_of(RANKS, 1, Link(BANDWIDTH, args.device))
    model = make_model(shape, setting, tokens, args.device, torch.bfloat16)
    hf.enable(model, config, chunked_loss=True)
    times = seconds_per_step(
        model, config, [packed_batch(tokens, shape["vocab_size"], seed) for seed in range(BATCHES)]
    )
    new, used = 1e3 * times["new"], 1e3 * times["used"]
    print(f"a new batch {new:.1f} ms, a used plan {used:.1f} ms, ratio {new / used:.3f}")


if __name__ == "__main__":
    main()
