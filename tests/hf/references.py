"""Batches of each kind, and what a stock model makes of them on one process."""

import copy

import torch
from torch.nn.functional import cross_entropy

from ringattn_nn import hf
from tests.hf.models import gradient_of, relative_error, tokens
from tests.hf.tiny import PAD

LENGTH = 19
PACKED_ROWS = ((11, 2, 6), (3, 16))
GREEDY = {"do_sample": False, "max_new_tokens": 4, "return_dict_in_generate": True, "output_logits": True}


def text(*shape, seed=0):
    """No padding, and none of the low ids that tests give to images."""
    return tokens(*shape, seed=seed) % 50 + 10


def plain():
    batch = {"input_ids": text(2, LENGTH), "labels": text(2, LENGTH)}
    return batch, [batch]


def left_padded():
    mask = (torch.arange(LENGTH) >= torch.tensor([[5], [0]])).long()
    ids = text(2, LENGTH).masked_fill(mask == 0, PAD)
    batch = {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}
    return batch, [batch]


def packed():
    """The batch names its documents and no positions, which are the model's to choose."""
    ids = text(2, LENGTH)
    numbers = torch.stack([torch.arange(len(row)).repeat_interleave(torch.tensor(row)) for row in PACKED_ROWS])
    documents = [piece[None] for row, lengths in zip(ids, PACKED_ROWS, strict=True) for piece in row.split(lengths)]
    labels = ids.masked_fill(numbers != numbers.roll(1, 1), -100)
    return {"input_ids": ids, "seq_idx": numbers, "labels": labels}, [{"input_ids": d, "labels": d} for d in documents]


BATCHES = {"plain": plain, "left-padded": left_padded, "packed": packed}


def stock_loss_and_gradient(model, calls):
    model.zero_grad()
    summed = count = 0
    for call in calls:
        logits = model(**{name: each for name, each in call.items() if name != "labels"}, use_cache=False).logits
        targets = call["labels"][:, 1:].flatten()
        summed = summed + cross_entropy(logits[:, :-1].flatten(0, 1).float(), targets, reduction="sum")
        count += (targets != -100).sum()
    (summed / count).backward()
    return (summed / count).detach(), gradient_of(model)


def sharded_loss_and_gradient(model, batch, config, layout="zigzag", **extra):
    model.zero_grad()
    loss = model(**hf.shard_batch(batch, config, layout=layout, model=model), **extra).loss
    loss.backward()
    return config.all_reduce(loss.detach().reshape(1))[0], config.all_reduce(gradient_of(model))


def error_of(result, expected):
    errors = torch.tensor([relative_error(*pair) for pair in zip(result, expected, strict=True)])
    return errors.nan_to_num(torch.inf).max().item()


def prompt():
    batch = left_padded()[0]
    return {"input_ids": batch["input_ids"][:, :14], "attention_mask": batch["attention_mask"][:, :14]}


def generation_error(found, expected):
    if not torch.equal(found.sequences, expected.sequences):
        return float("inf")
    return error_of(
        *([torch.stack(each.logits).float().nan_to_num(neginf=0).clamp(min=-1e4)] for each in (found, expected))
    )


def enabled_copy(model, config, **options):
    return hf.enable(copy.deepcopy(model), config, **options)


def as_torchs(hook):
    """A hook that only looks on, posing as torch's own so that the run stays one without code of the user's."""
    hook = torch.no_grad()(hook)
    del hook.__wrapped__
    return hook
