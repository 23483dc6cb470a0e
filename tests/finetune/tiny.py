"""A model folder that is the same with every release of transformers, and the command on a rank of the pool."""

import argparse
import contextlib
import csv
import importlib
import io

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from tests.hf.models import make_model

WORDS = ["<end>", "<unknown>", "the", "quick", "brown", "fox", "jumps", "over", "a", "lazy", "dog", "user", "assistant"]
TEMPLATE = "{% for message in messages %}{{ message.role }} {{ message.content }} <end> {% endfor %}"


def sentence(number):
    return " ".join(WORDS[2 + (number + index * (1 + number % 4)) % 9] for index in range(2 + number * 7 % 19))


def word_tokenizer(template=TEMPLATE):
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, "<unknown>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>", chat_template=template)


def seeded_model(**changes):
    model, generator = make_model(**changes), torch.Generator().manual_seed(0)
    for name, weight in sorted(model.state_dict().items()):
        weight.copy_(torch.rand(weight.shape, generator=generator) * 0.4 + (0.8 if "norm" in name else -0.2))
    return model


def write_model(folder, template=TEMPLATE, **changes):
    word_tokenizer(template).save_pretrained(folder)
    seeded_model(**changes).save_pretrained(folder)
    return folder


def run_command(name, *words):
    """What the command printed, or its refusal."""
    command, parser = importlib.import_module(f"ringattn_nn.cli.{name}"), argparse.ArgumentParser()
    command.add_arguments(parser)
    args = parser.parse_args([str(word) for word in words])
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        try:
            assert command.run(args) == 0
        except ValueError as error:
            return f"refused: {error}"
    return printed.getvalue()


def losses(folder, name="loss.csv"):
    return [float(row["loss"]) for row in csv.DictReader((folder / name).read_text().splitlines())]


@torch.no_grad()
def stock_losses(folder, texts, **options):
    """For each text, the loss of each token but the first, from stock transformers in this process."""
    model = AutoModelForCausalLM.from_pretrained(folder, **options)
    documents = (torch.tensor([WORDS.index(word) for word in (*text.split(), "<end>")]) for text in texts)
    return [cross_entropy(model(ids[None]).logits[0, :-1], ids[1:], reduction="none") for ids in documents]
