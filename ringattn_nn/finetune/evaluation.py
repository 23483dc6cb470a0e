"""The loss of models on long documents, in all and by position."""

from __future__ import annotations

import math
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from tqdm import tqdm

from ringattn_nn import hf
from ringattn_nn.finetune.data.corpus import Corpus
from ringattn_nn.finetune.data.packing import one_per_row
from ringattn_nn.finetune.data.rows import PackedRows, Row, collate
from ringattn_nn.finetune.data.tokens import Encoder
from ringattn_nn.finetune.inputs import plot_path, read_evaluation_data
from ringattn_nn.finetune.models import Pretrained
from ringattn_nn.finetune.options import EvaluateOptions
from ringattn_nn.finetune.plots import Bin, write_losses_by_position
from ringattn_nn.finetune.preparation import listing_of, not_empty
from ringattn_nn.finetune.world import World, from_first_rank, is_first_rank, say
from ringattn_nn.hf.enable.batch import IGNORE_INDEX

MOST_BINS = 32
LARGEST_EXPONENT = math.log(sys.float_info.max)


class Evaluation(NamedTuple):
    """What `evaluate` returns for one model.

    Attributes:
        model: its name, as it was given.
        tokens: how many are in the loss.
        loss: the mean, in nats per token.
        by_position: `(start, end, tokens, loss)` for each of up to 32 bins of positions.
    """

    model: str
    tokens: int
    loss: float
    by_position: list[Bin]

    @property
    def perplexity(self) -> float:
        """The exponential of `loss`."""
        return math.inf if self.loss > LARGEST_EXPONENT else math.exp(self.loss)


def evaluate(options: EvaluateOptions) -> list[Evaluation]:
    """Measure the loss of models on long documents, as `ringattn-nn evaluate` does. Every rank makes the same call.

    Args:
        options: the command's flags.

    Returns:
        One result for each of `options.models`, the same on every rank.
    """
    world = World.join(options)
    corpus, summary = from_first_rank(partial(read_evaluation_data, options))
    say(listing_of(summary))
    models = [Pretrained.find(name, options) for name in options.models]
    for pretrained in models:
        say(pretrained.lengthen(options, options.seq_len))
    if not (seq_len := options.seq_len or max(pretrained.context or 0 for pretrained in models)):
        raise ValueError(f"{models[0].name} states no max_position_embeddings; pass --seq-len")
    say(str(world))

    results = []
    for name, pretrained in zip(map(str, options.models), models, strict=True):
        rows = from_first_rank(
            partial(pieces_of, name, corpus, Encoder(pretrained.tokenizer, options.train_on), seq_len)
        )
        results.append(evaluation_of(name, *sums_by_position(pretrained, rows, world, options)))
    say(table_of(results))
    if options.output is not None and is_first_rank():
        curves = [
            (result.model, result.by_position, model.context) for result, model in zip(results, models, strict=True)
        ]
        write_losses_by_position(curves, plot := plot_path(options))
        say(f"loss by position: {plot} and {plot.with_suffix('.csv')}")
    dist.barrier()
    return results


def pieces_of(name: str, corpus: Corpus, encoder: Encoder, seq_len: int) -> list[Row]:
    with tempfile.TemporaryDirectory(prefix="ringattn-nn-") as folder:
        rows = PackedRows.cached(Path(folder, "rows"), encoder.encode(corpus.with_places()), seq_len, one_per_row)
        say(
            f"{name}: {rows.counts.documents:,} document(s), {rows.counts.cut_documents:,} of them cut, in "
            f"{len(rows):,} piece(s) of up to {seq_len:,} tokens"
        )
        return [rows[index] for index in range(len(not_empty(rows, corpus)))]


@torch.no_grad()
def sums_by_position(pretrained: Pretrained, rows: list[Row], world: World, options: EvaluateOptions) -> torch.Tensor:
    """`[2, positions]`: the summed loss, and the number of tokens in it."""
    model = pretrained.load_for_inference(world.dtype, world.device)
    hf.enable(model, world.config, mlp_slice=options.mlp_slice)
    sums = torch.zeros(2, max(len(piece) for (piece,) in rows), dtype=torch.float64)
    turns = world.turns(len(rows))
    for index, counts in tqdm(turns, total=-(-len(rows) // world.replicas), leave=False, disable=not is_first_rank()):
        batch = {name: tensor.to(world.device) for name, tensor in collate([rows[index]]).items()}
        losses = -hf.token_logprobs(model, batch)[0]
        if counts and world.config.rank == 0:
            sums[:, : len(losses)] += torch.stack([losses.float(), batch["labels"][0] != IGNORE_INDEX]).cpu()
    return world.sum(sums.float()).double()  # not every device has fp64


def evaluation_of(name: str, losses: torch.Tensor, counts: torch.Tensor) -> Evaluation:
    width, bins = 1 << max(0, math.ceil(math.log2(len(losses) / MOST_BINS))), []
    for start in range(0, len(losses), width):
        end = min(start + width, len(losses))
        if tokens := int(counts[start:end].sum()):
            bins.append(Bin(start, end, tokens, float(losses[start:end].sum()) / tokens))
    return Evaluation(name, int(counts.sum()), float(losses.sum() / counts.sum()), bins)


def table_of(results: list[Evaluation]) -> Iterator[str]:
    width = max(len("model"), *(len(result.model) for result in results))
    yield f"{'model':<{width}} {'tokens':>13} {'loss':>8} {'perplexity':>12}"
    for result in results:
        yield f"{result.model:<{width}} {result.tokens:>13,} {result.loss:>8.4f} {result.perplexity:>12.3f}"
    if len({result.tokens for result in results}) > 1:
        yield "warning: these models split the text into different tokens, so their losses per token do not compare"
