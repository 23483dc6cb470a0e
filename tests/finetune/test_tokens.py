"""From rows of each shape to the tokens and labels of a batch, against what the model's own template gives."""

import functools
import json
import random
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from ringattn_nn.finetune.data import tokens
from ringattn_nn.finetune.data.corpus import Corpus
from ringattn_nn.finetune.data.packing import Piece, pack
from ringattn_nn.finetune.data.rows import PackedRows, collate
from ringattn_nn.finetune.data.tokens import Encoder

MARKED = (
    "{% if tools %}<start>tools\n{{ tools | tojson }}<stop>\n{% endif %}"
    "{% for m in messages %}<start>{{ m.role + '\\n' }}"
    "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}"
    "{% for call in m.tool_calls or [] %}{{ call.function.name }}{{ call.function.arguments | tojson }}{% endfor %}"
    "<stop>\n{% endgeneration %}{% else %}{{ m.content }}<stop>\n{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<start>assistant\n{% endif %}"
)
UNMARKED = MARKED.replace("{% generation %}", "").replace("{% endgeneration %}", "")
PROSE = "The assistant says it rains in Oslo, and the user asks why.  Café 1234567 😀\n\n    indented\n"


@functools.cache
def trained(kind):
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>"))
    if kind == "bytes":
        tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    else:  # as Llama 2's: a space goes in front, and the whole text is one word
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    special, alphabet = ["<bos>", "<eos>", "<start>", "<stop>", "<unk>"], pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=330, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([PROSE, "aaaaaaaa " * 9], trainer)
    tokenizer.post_processor = processors.TemplateProcessing("<bos> $A", special_tokens=[("<bos>", 0)])
    return tokenizer


def tokenizer_with(template, kind="bytes"):
    return PreTrainedTokenizerFast(
        tokenizer_object=trained(kind), bos_token="<bos>", eos_token="<eos>", chat_template=template
    )


def rows_of(folder, table, tokenizer, train_on=None, seq_len=999):
    (folder / "a.jsonl").write_text("\n".join(map(json.dumps, table)))
    documents = Encoder(tokenizer, train_on).encode(Corpus.of([folder / "a.jsonl"]).with_places())
    return PackedRows.cached(folder / "rows", documents, seq_len, pack)


def ids_and_labels(folder, row, tokenizer, train_on=None):
    batch = collate(list(rows_of(folder, [row], tokenizer, train_on)))
    return batch["input_ids"][0].tolist(), batch["labels"][0].tolist()


def trained_text(folder, row, tokenizer, train_on=None):
    return tokenizer.decode([label for label in ids_and_labels(folder, row, tokenizer, train_on)[1] if label >= 0])


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def sharegpt(*turns):
    return [{"from": speaker, "value": value} for speaker, value in turns]


SYSTEM, ASKS, ANSWERS = said("system", "Be brief."), said("user", "Rain?"), said("assistant", "Yes.")
AGAIN = [said("user", "Yes."), said("assistant", "assistant")]
FUNCTION = {"name": "weather", "description": "Rain or not", "parameters": {"type": "object", "properties": {}}}
TOOLS = [{"type": "function", "function": FUNCTION}]
CALL = {"name": "weather", "arguments": {"city": "Oslo"}}
CALL_AS_TEXT = {"name": "weather", "arguments": '{"city": "Oslo"}'}
WITH_CALL = [
    ASKS,
    said("assistant", "", tool_calls=[{"type": "function", "function": CALL}]),
    said("tool", "wet"),
    ANSWERS,
]
# A row, and the messages and tools that it stands for.
SHAPES = {
    "messages": ({"messages": [SYSTEM, ASKS, ANSWERS, *AGAIN]}, [SYSTEM, ASKS, ANSWERS, *AGAIN], None),
    "a system column": ({"System": "Be brief.", "messages": [ASKS, ANSWERS]}, [SYSTEM, ASKS, ANSWERS], None),
    "text parts": (
        {"messages": [said("user", [{"type": "text", "text": "Ra"}, {"type": "text", "text": "in?"}]), ANSWERS]},
        [ASKS, ANSWERS],
        None,
    ),
    "ShareGPT": ({"conversations": sharegpt(("Human", "Rain?"), ("GPT", "Yes."))}, [ASKS, ANSWERS], None),
    "ShareGPT with tools": (
        {
            "conversations": sharegpt(
                ("human", "Rain?"), ("function_call", json.dumps(CALL)), ("observation", "wet"), ("gpt", "Yes.")
            ),
            "tools": json.dumps(TOOLS),
        },
        WITH_CALL,
        TOOLS,
    ),
    "OpenAI with tools": (
        {
            "messages": [
                ASKS,
                said("assistant", None, tool_calls=[{"id": "1", "type": "function", "function": CALL_AS_TEXT}]),
                said("tool", "wet", tool_call_id="1"),
                ANSWERS,
            ],
            "tools": TOOLS,
        },
        WITH_CALL,
        TOOLS,
    ),
    "OpenAI with functions": (
        {
            "messages": [ASKS, said("assistant", None, function_call=CALL_AS_TEXT), said("function", "wet"), ANSWERS],
            "functions": TOOLS,
        },
        WITH_CALL,
        TOOLS,
    ),
    "calls in a row": (
        {"messages": [ASKS, said("tool_call", json.dumps(CALL)), said("tool_call", json.dumps(CALL)), *WITH_CALL[2:]]},
        [ASKS, said("assistant", "", tool_calls=WITH_CALL[1]["tool_calls"] * 2), *WITH_CALL[2:]],
        None,
    ),
    "words and then a call": (
        {"conversations": sharegpt(("human", "Rain?"), ("gpt", "Wait."), ("function_call", json.dumps(CALL)))},
        [ASKS, WITH_CALL[1] | {"content": "Wait."}],
        None,
    ),
    "Alpaca": ({"instruction": "Rain?", "input": "", "output": "Yes."}, [ASKS, ANSWERS], None),
    "Alpaca with all columns": (
        {"system": "Be brief.", "history": [["Rain?", "Yes."]], "instruction": "Say", "input": "it", "output": "Yes."},
        [SYSTEM, ASKS, ANSWERS, said("user", "Say\n\nit"), ANSWERS],
        None,
    ),
    "query and response": (
        {"system": "Be brief.", "history": [["Rain?", "Yes."]], "query": "Yes.", "response": "assistant"},
        [SYSTEM, ASKS, ANSWERS, *AGAIN],
        None,
    ),
    "input and output": ({"input": "Rain?", "output": "Yes."}, [ASKS, ANSWERS], None),
    "a pair in each turn": (
        {
            "conversation": [
                {"system": "Be brief.", "input": "Rain?", "output": "Yes."},
                {"Human": "Yes.", "assistant": "assistant"},
            ]
        },
        [SYSTEM, ASKS, ANSWERS, *AGAIN],
        None,
    ),
    "a bare list": ([ASKS, ANSWERS], [ASKS, ANSWERS], None),
    "Gemini": (
        {
            "systemInstruction": {"role": "system", "parts": [{"text": "Be brief."}]},
            "contents": [
                {"role": "user", "parts": [{"text": "Ra"}, {"text": "in?"}]},
                {"role": "model", "parts": [{"functionCall": {"name": "weather", "args": {"city": "Oslo"}}}]},
                {"parts": [{"functionResponse": {"name": "weather", "response": {"is": "wet"}}}]},
                {"role": "model", "parts": [{"text": "Yes."}]},
            ],
            "tools": [{"functionDeclarations": [FUNCTION]}],
        },
        [SYSTEM, *WITH_CALL[:2], said("tool", '{"is": "wet"}'), ANSWERS],
        [FUNCTION],
    ),
    "prompt and completion": ({"prompt": [SYSTEM, ASKS], "completion": [ANSWERS]}, [SYSTEM, ASKS, ANSWERS], None),
}


@pytest.mark.parametrize("train_on", [None, "all", "assistant"])
@pytest.mark.parametrize("template", [MARKED, UNMARKED], ids=["marked", "unmarked"])
@pytest.mark.parametrize("shape", SHAPES)
def test_a_chat_gives_the_tokens_and_labels_of_its_template(tmp_path, shape, template, train_on):
    row, messages, tools = SHAPES[shape]
    expected = tokenizer_with(MARKED).apply_chat_template(messages, tools=tools, return_assistant_tokens_mask=True)
    ids, labels = ids_and_labels(tmp_path, row, tokenizer_with(template), train_on)
    only_assistant = train_on == "assistant" or (train_on is None and "completion" in row)
    wanted = [
        token if mask or not only_assistant else -100
        for token, mask in zip(ids, expected["assistant_masks"], strict=True)
    ]
    assert ids == expected["input_ids"] and labels == [-100, *wanted[1:]]


@pytest.mark.parametrize(
    ("columns", "ids", "labels"),
    [
        ({}, [7, 8, 9, 1, 1], [-100, 8, 9, 1, 1]),
        ({"labels": [-100, -100, 9, 1, -100]}, [7, 8, 9, 1, 1], [-100, -100, 9, 1, -100]),
        ({"attention_mask": [0, 1, 1, 1, 0]}, [8, 9, 1], [-100, 9, 1]),
        ({"attention_mask": [1, 1, 1, 0, 0], "labels": [7, 8, 9, 1, -100]}, [7, 8, 9, 1], [-100, 8, 9, 1]),
        ({"completion_mask": [0, 0, 1, 1, 1]}, [7, 8, 9, 1, 1], [-100, -100, 9, 1, 1]),
    ],
    ids=["alone", "labels", "padding", "the pad token is the end token", "a mask"],
)
def test_tokens_are_taken_as_they_are(tmp_path, columns, ids, labels):
    assert ids_and_labels(tmp_path, {"input_ids": [7, 8, 9, 1, 1], **columns}, tokenizer_with(None)) == (ids, labels)


def test_the_tokens_of_another_model_are_refused(tmp_path):
    with pytest.raises(ValueError, match="line 2: 'input_ids' go beyond"):
        rows_of(tmp_path, [{"text": "a b"}, {"input_ids": [1, 99999]}], tokenizer_with(None))


def test_a_text_gets_its_special_tokens_once(tmp_path):
    tokenizer = tokenizer_with(None)
    ids, labels = ids_and_labels(tmp_path, {"text": "It rains"}, tokenizer)
    assert ids == [*tokenizer("It rains")["input_ids"], 1] and labels == [-100, *ids[1:]]
    (tmp_path / "b").mkdir()
    assert ids_and_labels(tmp_path / "b", {"text": "It rains<eos>"}, tokenizer)[0] == ids


@pytest.mark.parametrize(("train_on", "expected"), [(None, " in Oslo<eos>"), ("all", "It rains in Oslo<eos>")])
def test_a_prompt_and_completion_are_joined_as_they_are(tmp_path, train_on, expected):
    row = {"prompt": "It rains", "completion": " in Oslo"}
    assert trained_text(tmp_path, row, tokenizer_with(UNMARKED), train_on) == expected


@pytest.mark.parametrize(
    ("train_on", "expected"),
    [("assistant", "Yes.<eos>"), (None, "### Instruction:\nRain?\n\n### Response:\nYes.<eos>")],
)
def test_alpaca_rows_need_no_template(tmp_path, train_on, expected):
    assert trained_text(tmp_path, SHAPES["Alpaca"][0], tokenizer_with(None), train_on) == expected


@pytest.mark.parametrize("template", [MARKED, UNMARKED], ids=["marked", "unmarked"])
@pytest.mark.parametrize(
    "row",
    [
        {"prompt": [ASKS, ANSWERS, AGAIN[0]], "completion": AGAIN[1:]},
        {"messages": [ASKS, ANSWERS | {"weight": 0}, *AGAIN]},
    ],
)
def test_answers_in_a_prompt_or_of_no_weight_are_not_trained(tmp_path, row, template):
    assert trained_text(tmp_path, row, tokenizer_with(template), "assistant") == "assistant<stop>\n"


def in_parts(*parts):
    return said("assistant", [{"type": "text", "text": text, **flag} for text, flag in parts])


def in_ranges(content, *ranges):
    details = [{"begin_offset": start, "end_offset": last, "train": flag} for start, last, flag in ranges]
    return said("assistant", content, train_detail=details)


# An answer, and what of it is in the loss.
FLAGGED = [
    *((ANSWERS | flag, "") for flag in ({"train": False}, {"training": "false"}, {"loss": False}, {"weight": 0})),
    (in_parts(("Yes.", {"train": False})), ""),
    (in_parts(("It rains", {"train": False}), (" in Oslo", {})), " in Oslo<stop>\n"),
    (in_parts(("It ", {}), ("rains ", {"weight": 0}), ("in Oslo", {"train": True})), "It in Oslo<stop>\n"),
    (in_parts(("It rains", {}), (" in Oslo", {"train": True})) | {"train": False}, " in Oslo"),
    (in_ranges("It rains in Oslo", (0, 7, False), (8, 15, True)), " in Oslo<stop>\n"),
    (in_ranges("It rains in Oslo", (3, 7, True)), " rains<stop>\n"),
    (in_ranges("\r\n\r\nIt\r\nrains in Oslo\n", (8, 12, False)), "It\n in Oslo<stop>\n"),
]


@pytest.mark.parametrize("train_on", [None, "assistant"])
@pytest.mark.parametrize("template", [MARKED, UNMARKED], ids=["marked", "unmarked"])
@pytest.mark.parametrize(("answer", "trained"), FLAGGED)
def test_what_a_message_marks_as_not_trained_is_left_out_of_the_loss(tmp_path, answer, trained, template, train_on):
    before, after = "user\nRain?<stop>\n<start>assistant\n", "<start>user\nYes.<stop>\n<start>assistant\n"
    expected = (trained if train_on else before + trained + after) + "assistant<stop>\n"
    assert trained_text(tmp_path, {"messages": [ASKS, answer, *AGAIN]}, tokenizer_with(template), train_on) == expected


@pytest.mark.parametrize(
    ("flag", "train_on", "expected"),
    [(False, None, "user\n<stop>\n<start>assistant\nYes.<stop>\n"), (True, "assistant", "Rain?Yes.<stop>\n")],
)
def test_a_question_may_have_a_flag_too(tmp_path, flag, train_on, expected):
    row = {"messages": [ASKS | {"train": flag}, ANSWERS]}
    assert trained_text(tmp_path, row, tokenizer_with(UNMARKED), train_on) == expected


@pytest.mark.parametrize("as_text", [False, True], ids=["JSON", "a CSV cell"])
def test_documents_and_other_variables_reach_the_template(tmp_path, as_text):
    documents = [{"title": "Oslo", "text": "It rains"}]
    tokenizer = tokenizer_with("{% for d in documents %}{{ d.title }}: {{ d.text }}{% endfor %}{{ mood }}" + UNMARKED)
    columns = {"documents": documents, "chat_template_kwargs": {"mood": "wet"}}
    row = {"messages": [ASKS, ANSWERS], **{name: json.dumps(v) if as_text else v for name, v in columns.items()}}
    expected = tokenizer.apply_chat_template([ASKS, ANSWERS], documents=documents, mood="wet")["input_ids"]
    assert ids_and_labels(tmp_path, row, tokenizer)[0] == expected


@pytest.mark.parametrize("kind", ["bytes", "sentencepiece"])
def test_a_long_text_gives_the_same_tokens_in_windows(monkeypatch, kind):
    monkeypatch.setattr(tokens, "WINDOW", 512)
    monkeypatch.setattr(tokens, "OVERLAP", 128)
    tokenizer, generator = tokenizer_with(None, kind), random.Random(0)
    words = [*re.split("( )", PROSE) * 9, "<stop>", "a" * 701, " " * 300, "😀" * 200]
    for _ in range(10):
        text = "".join(generator.choices(words, k=2000)) + "."
        parts = list(next(Encoder(tokenizer).encode([("here", text)])))
        assert np.concatenate(parts).tolist() == [*tokenizer(text)["input_ids"], 1] and len(parts) > 9


def test_pieces_with_nothing_to_train_are_counted(tmp_path):
    table = [{"prompt": "q" * 20, "completion": "zz"}, {"text": "qq"}]
    counts = rows_of(tmp_path, table, tokenizer_with(None), seq_len=8).counts
    assert (counts.documents, counts.cut_documents, counts.left_out_pieces, counts.left_out_tokens) == (2, 1, 2, 16)
    assert (counts.tokens, counts.trained_tokens, counts.rows) == (12, 6, 2)


@given(st.lists(st.integers(1, 20), max_size=150))
def test_packing_keeps_every_piece_and_leaves_no_two_rows_that_would_fit_one(lengths):
    pieces = [Piece(number, length) for number, length in enumerate(lengths)]
    rows = list(pack(pieces, 20))
    sizes = sorted(sum(piece.length for piece in row) for row in rows)
    assert sorted(piece for row in rows for piece in row) == pieces
    assert all(size <= 20 for size in sizes) and (len(sizes) < 2 or sizes[0] + sizes[1] > 20)


def test_packing_pairs_short_pieces_with_long_ones_that_come_later():
    assert len(list(pack([Piece(0, 3)] * 100 + [Piece(0, 7)] * 100, 10))) == 100


def test_collate_marks_documents_padding_and_what_is_not_trained():
    batch = collate([[np.array([5, 6]), np.array([7, 8])], [np.array([~3, ~0, 9])]])
    assert batch["input_ids"].tolist() == [[5, 6, 7, 8], [3, 0, 9, 0]]
    assert batch["position_ids"].tolist() == [[0, 1, 0, 1], [0, 1, 2, 0]]
    assert batch["attention_mask"].tolist() == [[1, 1, 1, 1], [1, 1, 1, 0]]
    assert batch["labels"].tolist() == [[-100, 6, -100, 8], [-100, -100, 9, -100]]
