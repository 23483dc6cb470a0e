"""An answer about long files."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np
import torch
import transformers

from ringattn_nn import hf
from ringattn_nn.finetune.data.chats import Chat
from ringattn_nn.finetune.data.tokens import Encoder, Text
from ringattn_nn.finetune.inputs import read_prompt
from ringattn_nn.finetune.models import Pretrained
from ringattn_nn.finetune.options import GenerateOptions
from ringattn_nn.finetune.world import World, from_first_rank, is_first_rank

DECODING: dict[str, Any] = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}


def generate(options: GenerateOptions, stream: bool = False) -> str:
    """Ask a model about long files, as `ringattn-nn generate` does. Every rank makes the same call.

    Args:
        options: the command's flags.
        stream: whether the first rank prints the answer as it comes.

    Returns:
        The answer, without the prompt or special tokens, on every rank.
    """
    world = World.join(options)
    if world.replicas > 1:
        raise ValueError(f"one answer has no use for {world.replicas} replicas; drop --ring, or start fewer ranks")
    pretrained = Pretrained.find(options.model, options)
    tokenizer = pretrained.tokenizer
    ids = from_first_rank(lambda: tokens_of(read_prompt(options), tokenizer)).to(world.device)
    notes = [f"prompt: {ids.shape[1]:,} tokens", *pretrained.lengthen(options, ids.shape[1] + options.max_new_tokens)]
    note("\n".join([*notes, str(world)]))

    model = hf.enable(
        pretrained.load_for_inference(world.dtype, world.device), world.config, mlp_slice=options.mlp_slice
    )
    transformers.set_seed(options.seed)
    stops = stop_tokens(model.generation_config.eos_token_id, tokenizer)
    sampling = {"temperature": options.temperature} if options.temperature else {}
    is_shown = stream and is_first_rank()
    answer = hf.generate(
        model,
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=options.max_new_tokens,
        prefill_chunk_size=options.prefill_chunk,
        eos_token_id=stops or None,
        pad_token_id=next(iter(stops), 0),
        num_beams=1,
        do_sample=bool(sampling),
        streamer=transformers.TextStreamer(tokenizer, skip_prompt=True, **DECODING) if is_shown else None,
        **sampling,
    )[0, ids.shape[1] :].tolist()
    if answer[-1] not in stops:
        note(f"the answer was cut at --max-new-tokens {options.max_new_tokens}")
    return tokenizer.decode(answer, **DECODING)


def tokens_of(prompt: str, tokenizer: Any) -> torch.Tensor:
    """A question to a chat model, or a text for any other to go on with."""
    encoder = Encoder(tokenizer)
    start = encoder.before
    if tokenizer.chat_template is not None:
        chat = Chat([{"role": "user", "content": prompt}])
        prompt, start = encoder.template.render(encoder.template.form_for(chat)(chat), add_generation_prompt=True), []
    parts = next(encoder.encode_texts([Text(prompt, None, is_whole=True)]))
    return torch.from_numpy(np.concatenate([np.array(start, np.int64), *parts]))[None]


def stop_tokens(of_model: int | list[int] | None, tokenizer: Any) -> list[int]:
    """Training ends a text with the tokenizer's token, which the model's config may not list."""
    listed = of_model if isinstance(of_model, list) else [of_model]
    return list(dict.fromkeys(token for token in (*listed, tokenizer.eos_token_id) if token is not None))


def note(text: str) -> None:
    if is_first_rank():
        print(text, file=sys.stderr, flush=True)
