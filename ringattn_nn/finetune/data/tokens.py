"""From documents to tokens. A token that is not trained on is stored as `~id`, so below 0."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable, Iterator
from itertools import groupby, starmap
from typing import Any, NamedTuple

import numpy as np

from ringattn_nn.finetune.data.chats import Chat
from ringattn_nn.finetune.data.documents import Completion, Document
from ringattn_nn.finetune.data.lines import DataError
from ringattn_nn.finetune.data.pretokenized import Tokens
from ringattn_nn.finetune.data.templates import Span, Template, write_instruction

# In characters. A tokenizer needs some 150 bytes for each one that it is given at once.
WINDOW = 1 << 16
OVERLAP = 1 << 11
ID, START, END = range(3)  # the columns of a window's tokens


class Text(NamedTuple):
    text: str
    spans: list[Span] | None  # trained on; None stands for all
    is_whole: bool = False  # a chat template has written the special tokens already


class Encoder:
    def __init__(self, tokenizer: Any, train_on: str | None = None) -> None:
        self.tokenizer, self.train_on, self.template = tokenizer, train_on, Template(tokenizer)
        self.vocabulary = len(tokenizer)
        bare, framed = (tokenizer("a", add_special_tokens=added)["input_ids"] for added in (False, True))
        start = next(index for index in range(len(framed) + 1) if framed[index : index + len(bare)] == bare)
        self.before, self.after = framed[:start], framed[start + len(bare) :]

    def fingerprint(self) -> str:
        """Changes whenever the tokens may."""
        tokenizer = self.tokenizer
        rules = tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else tokenizer.get_vocab()
        state = [rules, tokenizer.chat_template, tokenizer.special_tokens_map, self.before, self.after, self.train_on]
        return hashlib.sha256(json.dumps(state, sort_keys=True).encode()).hexdigest()

    def encode(self, documents: Iterable[tuple[str, Document]]) -> Iterator[Iterator[np.ndarray]]:
        """For each document, which comes with its file and line, its tokens in parts."""
        for are_tokens, run in groupby(documents, lambda placed: isinstance(placed[1], Tokens)):
            items: Any = starmap(self.given if are_tokens else self.text_at, run)
            yield from items if are_tokens else self.encode_texts(items)

    def given(self, place: str, tokens: Tokens) -> Iterator[np.ndarray]:
        if not 0 <= min(tokens.ids) <= max(tokens.ids) < self.vocabulary:
            raise ValueError(
                f"{place}: 'input_ids' go beyond the model's {self.vocabulary:,} tokens; are they another's?"
            )
        ids = np.array(tokens.ids, np.int32)
        return iter([ids if self.train_on == "all" else np.where(tokens.is_trained, ids, ~ids)])

    def encode_texts(self, texts: Iterable[Text]) -> Iterator[Iterator[np.ndarray]]:
        waiting: list[Text] = []
        size = 0
        for text in texts:
            if size + len(text.text) > WINDOW:
                yield from self.encode_together(waiting)
                waiting, size = [], 0
            if len(text.text) > WINDOW and self.tokenizer.is_fast:
                yield self.framed(text, self.windows(text.text))
            else:
                waiting.append(text)
                size += len(text.text)
        yield from self.encode_together(waiting)

    def text_at(self, place: str, document: str | Completion | Chat) -> Text:
        try:
            text = self.text_of(document)
        except DataError as error:
            raise ValueError(f"{place}: {error}") from error
        if text.spans is not None and not self.tokenizer.is_fast:
            raise ValueError(f"{type(self.tokenizer).__name__} does not say where its tokens lie; pass --train-on all")
        return text

    def text_of(self, document: str | Completion | Chat) -> Text:
        if isinstance(document, str):
            return Text(document, None)
        if isinstance(document, Completion):
            text = "".join(document)
            return Text(text, None if self.train_on == "all" else [(len(document.prompt), len(text))])
        return self.text_of_chat(document)

    def text_of_chat(self, chat: Chat) -> Text:
        only_assistant = self.train_on == "assistant" or (self.train_on is None and chat.prompt_turns is not None)
        if self.tokenizer.chat_template is not None:
            return Text(*self.template.write(chat, only_assistant), is_whole=True)
        if not chat.is_instruction:
            raise DataError(
                "this is a chat, but the model has no chat template; use an instruct model, or pass --chat-template"
            )
        return Text(*write_instruction(chat, only_assistant))

    def encode_together(self, texts: list[Text]) -> Iterator[Iterator[np.ndarray]]:
        with_offsets = any(text.spans is not None for text in texts)
        for text, tokens in zip(texts, self.tokenize([text.text for text in texts], with_offsets), strict=True):
            yield self.framed(text, [tokens])

    def tokenize(self, texts: list[str], with_offsets: bool) -> Iterator[np.ndarray]:
        if not texts:
            return
        options = {"add_special_tokens": False, "return_attention_mask": False, "verbose": False}
        encoded = self.tokenizer(texts, return_offsets_mapping=with_offsets, **options)
        for index, ids in enumerate(encoded["input_ids"]):
            tokens = np.zeros((len(ids), 3), np.int64)
            tokens[:, ID] = ids
            if with_offsets and ids:
                tokens[:, START:] = encoded["offset_mapping"][index]
            yield tokens

    def windows(self, text: str) -> Iterator[np.ndarray]:
        """The tokens that the whole text would give.

        A window's edges may be tokenized wrongly. So windows overlap, and are joined where they agree. Where they do
        not, inside a very long word, the first one grows.
        """

        def window(start: int, stop: int) -> np.ndarray:
            return next(self.tokenize([text[start:stop]], with_offsets=True)) + np.array([0, start, start])

        def between(tokens: np.ndarray, start: int, stop: int) -> np.ndarray:
            return tokens[(tokens[:, START] >= start) & (tokens[:, START] < stop)]

        start, done, stop = 0, 0, WINDOW
        current = window(start, stop)
        while stop < len(text):
            boundaries = between(current, stop - OVERLAP, stop - OVERLAP * 3 // 4)[:, START]
            next_start = int(boundaries[0]) if len(boundaries) else stop - OVERLAP
            following = window(next_start, next_start + WINDOW)
            joint, end = stop - OVERLAP // 2, stop - OVERLAP // 4
            shared = between(current, joint, end)
            if len(shared) and np.array_equal(shared, between(following, joint, end)):
                yield between(current, done, joint)
                start, done, stop, current = next_start, joint, next_start + WINDOW, following
            else:
                stop += stop - start
                current = window(start, stop)
        yield between(current, done, len(text) + 1)

    def framed(self, text: Text, parts: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        """Marks what is not trained on, and gives a text its special tokens and an end-of-sequence token."""
        if not text.is_whole:
            yield np.array(self.before, np.int32)
        last, spans = None, np.array(sorted(text.spans or ()), np.int64).reshape(-1, 2)
        for tokens in parts:
            ids = tokens[:, ID].astype(np.int32)
            last = int(ids[-1]) if len(ids) else last
            yield ids if text.spans is None else np.where(overlaps(tokens, spans), ids, ~ids)
        if not text.is_whole:
            end = self.tokenizer.eos_token_id
            is_ended = end is None or [last, *self.after][-1] == end
            yield np.array(self.after if is_ended else [*self.after, end], np.int32)


def overlaps(tokens: np.ndarray, spans: np.ndarray) -> np.ndarray:
    """`spans` is `[count, 2]`, in order."""
    starts = np.append(spans[:, 0], np.iinfo(spans.dtype).max)
    return starts[np.searchsorted(spans[:, 1], tokens[:, START], side="right")] < tokens[:, END]
