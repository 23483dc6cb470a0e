"""Finding a chat's answers in what any template makes of it."""

import re
from pathlib import Path
from unittest import mock

import pytest

from ringattn_nn.finetune.data import templates
from ringattn_nn.finetune.data.chats import Chat
from ringattn_nn.finetune.data.templates import Template
from tests.finetune.test_tokens import (
    AGAIN,
    ANSWERS,
    ASKS,
    CALL,
    CALL_AS_TEXT,
    MARKED,
    SHAPES,
    SYSTEM,
    TOOLS,
    UNMARKED,
    WITH_CALL,
    rows_of,
    said,
    tokenizer_with,
    trained_text,
)

CONTENT_ONLY = "{% for m in messages if m.role != 'system' %}{{ m.role }}: {{ m.content }}<stop>{% endfor %}"


def long_chat(rounds, is_agent=False):
    call = said("assistant", "", tool_calls=[{"id": "abcdefghi", "type": "function", "function": CALL}])
    pairs = (
        (call, said("tool", f"wet {n}", tool_call_id="abcdefghi"))
        if is_agent
        else (said("assistant", f"Yes {n}."), said("user", f"Rain {n}?"))
        for n in range(rounds)
    )
    return Chat([ASKS, *(message for pair in pairs for message in pair), ANSWERS])


@pytest.mark.parametrize("is_agent", [False, True], ids=["questions", "tool calls"])
def test_the_answers_of_a_long_chat_are_found_in_linear_time(is_agent):
    chat, template = long_chat(500, is_agent), Template(tokenizer_with(UNMARKED))
    with mock.patch.object(template, "render", wraps=template.render) as render:
        found = template.write(chat, only_assistant=True)
    assert found == Template(tokenizer_with(MARKED)).write(chat, only_assistant=True)
    assert sum(len(call.args[0].messages) for call in render.call_args_list) < 16 * len(chat.messages)


def test_a_template_that_numbers_the_turns_of_a_long_chat():
    source = MARKED.replace("<start>{{ m.role", "<start>{{ loop.index }}{{ m.role")
    source = source.replace("<start>assistant", "<start>{{ messages | length + 1 }}assistant")
    found, expected = (
        Template(tokenizer_with(template)).write(long_chat(40), only_assistant=True)
        for template in (re.sub("{% (end)?generation %}", "", source), source)
    )
    assert found == expected


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (UNMARKED + "{% if not add_generation_prompt %}<eos>{% endif %}", "Yes.<stop>\nassistant<stop>\n<eos>"),
        (
            UNMARKED.replace("'assistant' %}", "'assistant' %}{{ 'Hm. ' * loop.last }}"),
            "Yes.<stop>\nHm. assistant<stop>\n",
        ),
        (
            "{% for m in messages[1:] %}{% if m.role == 'user' %}[{{ messages[0].content * (loop.revindex < 3) }}"
            "{{ m.content }}]{% else %}{{ m.content }}<eos>{% endif %}{% endfor %}",
            "Yes.<eos>assistant<eos>",
        ),
    ],
    ids=["an end after the last turn", "thoughts in the last turn", "the system prompt in the last question"],
)
def test_templates_that_rewrite_earlier_turns(tmp_path, template, expected):
    assert trained_text(tmp_path, SHAPES["messages"][0], tokenizer_with(template), "assistant") == expected


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"messages": [SYSTEM, ASKS, ANSWERS]}, r"drops message 1 \(system\)"),
        ({"messages": WITH_CALL}, "drops the tool call 'weather'"),
        ({"messages": [ASKS, ANSWERS], "tools": TOOLS}, "drops the tools"),
        ({"messages": [ASKS, ANSWERS], "documents": ["It rains"]}, "drops the column documents"),
        ({"messages": [ASKS, ANSWERS | {"reasoning_content": "Hm."}]}, "drops the reasoning_content of message 2"),
    ],
)
def test_a_template_that_drops_part_of_a_chat_is_an_error(tmp_path, row, cause):
    with pytest.raises(ValueError, match=f"a.jsonl: line 2: the chat template {cause}"):
        rows_of(tmp_path, [{"text": "a b"}, row], tokenizer_with(CONTENT_ONLY))


def test_a_template_may_want_arguments_as_text(tmp_path):
    template = UNMARKED.replace("call.function.arguments | tojson", "'(' + call.function.arguments")
    assert 'assistant\nweather({"city": "Oslo"}' in trained_text(
        tmp_path, {"messages": WITH_CALL}, tokenizer_with(template)
    )


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "llama3", "phi3"])
def test_published_templates_train_what_their_marked_versions_do(name):
    folder = Path(pytest.importorskip("trl").__file__).parent / "chat_templates"
    parts = []
    for source in ((folder / f"{name}{suffix}.jinja").read_text() for suffix in ("", "_training")):
        tokenizer = tokenizer_with(source)
        tokenizer.add_tokens(re.findall(r"<\|\w+\|>", source))
        text, spans = Template(tokenizer).write(Chat([SYSTEM, ASKS, ANSWERS, *AGAIN]), only_assistant=True)
        parts.append(
            [text[start:end].replace("<think>\n\n</think>", "").replace("<eos>", "").strip() for start, end in spans]
        )
    assert parts[0] == list(filter(None, parts[1])) and len(parts[0]) == 2


@pytest.mark.sweep
def test_no_published_template_trains_on_what_is_not_the_assistants():
    call = said("assistant", "", tool_calls=[{"id": "abcdefghi", "type": "function", "function": CALL_AS_TEXT}])
    more = [ANSWERS, said("user", "More?"), said("assistant", "Nope.")]
    plain, with_tools = (
        Chat([ASKS, *more]),
        Chat([ASKS, call, said("tool", "SOAKED", tool_call_id="abcdefghi"), *more], TOOLS),
    )
    files = (Path(pytest.importorskip("trl").__file__).parent / "chat_templates").glob("*.jinja")
    sources = [file.read_text() for file in files if "training" not in file.name]
    took_tools = 0
    for source in sources:
        tokenizer = tokenizer_with(source)
        tokenizer.add_tokens(
            re.findall(r"<[|\uff5c][\w\u2581]+[|\uff5c]?>|<\w+\|>|<\w+_of_\w+>|</?think>|</s>", source)
        )
        for chat in (plain, with_tools):
            try:
                text, spans = Template(tokenizer).write(chat, only_assistant=True)
            except ValueError:
                assert chat is with_tools, source
                continue
            trained = "".join(text[start:end] for start, end in spans)
            assert re.findall(r"Rain\?|Oslo|SOAKED|Yes\.|More\?|Nope\.", trained) == ["Oslo"] * bool(chat.tools) + [
                "Yes.",
                "Nope.",
            ]
            took_tools += chat is with_tools
    assert took_tools > len(sources) / 2


@pytest.mark.sweep
def test_published_templates_give_a_long_chat_the_same_answers_from_its_last_rounds():
    compared = 0
    for file in (Path(pytest.importorskip("trl").__file__).parent / "chat_templates").glob("*.jinja"):
        tokenizer = tokenizer_with(source := file.read_text())
        tokenizer.add_tokens(re.findall(r"<[|\uff5c][\w\u2581]+[|\uff5c]?>|<\w+\|>|<\w+_of_\w+>|</s>", source))
        for chat in (long_chat(11), long_chat(11, is_agent=True)) if "training" not in file.name else ():
            try:
                expected = Template(tokenizer).write(chat, only_assistant=True)
            except ValueError:
                continue
            with mock.patch.object(templates, "MANY_ANSWERS", 2):
                assert Template(tokenizer).write(chat, only_assistant=True) == expected, file.name
            compared += 1
    assert compared > 100
