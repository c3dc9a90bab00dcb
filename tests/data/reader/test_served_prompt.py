"""A row gives the prompt that was served and the answer that was written, or names the field that prevents it."""

import json

import pandas as pd
import pytest

from drafthead.data.chat.conversation import Message
from drafthead.data.chat.rendering import Rendering
from drafthead.data.reader import read_conversations
from drafthead.errors import InputError
from support.reading import first_messages
from support.templates import SIMPLE, chat_of
from support.tiny import write_jsonl

SYSTEM = {"role": "system", "content": "S"}
USER = {"role": "user", "content": "Q"}
CHAT = {"model": "m", "messages": [USER]}
TOOLS = [{"type": "function", "function": {"name": "f"}}]
CHUNK = json.dumps({"choices": [{"delta": {"content": "a"}}]})
LINE = json.dumps({"message": {"role": "assistant", "content": "a"}, "done": False})
THINKING = "{% generation %}{{ enable_thinking }}{% endgeneration %}" + SIMPLE


def under(template, **arguments):
    return Rendering(arguments, lambda: chat_of(template).tokenizer)


def blocks(kind, *texts):
    return [{"type": kind, kind: text} for text in texts]


@pytest.fixture
def read(tmp_path):
    """Return a function that reads one record, from JSONL or from a flattened table."""

    def read_record(record, rendering=None, flat=False):
        path = write_jsonl(tmp_path / "log.jsonl", [record])
        if flat:
            path = tmp_path / "log.csv"
            pd.json_normalize(record).to_csv(path, index=False)
        (conversation,) = read_conversations(path, rendering)
        return conversation

    return read_record


@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"system": "S", "body": CHAT}, "S|Q|"),
        ({"system": "S", "input": CHAT, "completion": "A"}, "S|Q|A"),
        ({"system": "outer", "body": {"instructions": "S", "input": "Q"}}, "S|Q|"),
        ({"prompt": "clean", "response": "A", "request": CHAT}, "clean|A"),
        ({"messages": [USER | {"content": "clean"}], "request": CHAT}, "clean|"),
        ({"conversation": "c7", "input": 812, "request": CHAT}, "Q|"),
        ({"request": CHAT, "response": {"choices": [{"message": {"content": "A"}}]}}, "Q|A"),
        ({"prompt": "Q", "answer": "A", "output.tokens": 3, "input.tokens": 4}, "Q|A"),
        (CHAT | {"system": blocks("text", "A.", "B.")}, "A.B.|Q|"),
        (CHAT | {"instructions": "S"}, "S|Q|"),
        ({"prompt": "Q", "system_instruction": {"parts": [{"text": "S"}]}}, "S|Q|"),
        ({"prompt": "Be brief. Q", "instructions": "Be brief."}, "Be brief. Q|"),
        ({"system": "gpt-4", "messages": [SYSTEM, USER]}, "S|Q|"),
        ({"system": blocks("text", "T"), "messages": [SYSTEM, USER]}, "T|S|Q|"),
        (CHAT | {"tools": TOOLS, "tool_choice": "null", "system": "NULL"}, "Q|"),
        ({"input": "Q", "previous_response_id": "NULL", "prompt": "NULL"}, "Q|"),
        ({"time": 1, "text": "Q", "input": 812, "output": 64}, "Q|"),
        ({"time": 1, "prompt": "Q", "input": 812}, "Q|"),
        ({"time": 1, "prompt": "Q", "input": "", "output": 64}, "Q|"),
        (CHAT | {"time": 1, "input": "1.2k", "output": 64}, "Q|"),
        ({"input": "12", "output": "144"}, "12|144"),
        ({"time": 1, "input": "2+2", "output": "4"}, "2+2|4"),
        ({"time": 1, "instruction": "Root", "input": "25", "output": "5"}, "Root\n\n25|5"),
        ({"question": "Double", "input": "4", "output": "8"}, "Double\n\n4|8"),
        ({"prompt": "2+2", "input": "", "output": "4"}, "2+2|4"),
        (CHAT | {"response": f"data: {CHUNK}\n\n"}, "Q|"),
        (CHAT | {"response": f"event: x\ndata: {CHUNK[:20]}"}, "Q|"),
        (CHAT | {"response": '{"error": {"message": "Busy"}}'}, "Q|"),
        (CHAT | {"status": 500, "response": "Internal Server Error"}, "Q|"),
        ({"request": CHAT, "status": 500, "response": "Internal Server Error"}, "Q|"),
        ({"request": CHAT, "response": f"{LINE}\n{LINE}"}, "Q|"),
        ({"request": CHAT, "response": f"[{CHUNK}]"}, "Q|"),
        ({"request": CHAT, "status": 200, "response": "data: none"}, "Q|data: none"),
        (CHAT | {"response": '{"done": false, "message": "x"}'}, 'Q|{"done": false, "message": "x"}'),
        ({"role": "assistant", "input": "Q", "output": "A"}, "Q|A"),
        ({"type": "function", "prompt": "Q"}, "Q|"),
    ],
)
def test_a_row_gives_its_texts(record, expected, flat, read):
    assert "|".join(message.content for message in read(record, flat=flat).messages) == expected


@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize(
    ("record", "reason"),
    [
        ({"time": 1, "input": 812, "output": 64}, "token counts"),
        ({"time": 1, "prompt": 812, "completion": 64}, "token counts"),
        ({"url": "/v1/completions", "body": {"prompt": "Q"}}, "`url`"),
        ({"prompt": "Q", "response": {"object": "text_completion"}}, "`prompt`"),
        ({"type": "assistant", "text": "A"}, "one message"),
        ({"role": "assistant", "input": "A"}, "one message"),
        ({"chat_id": 1, "role": "bot", "user_message": "A"}, "one message"),
        (
            {
                "messages": [
                    USER,
                    {"role": "user", "content": [{"type": "tool_result", "content": [{"type": "tool_reference"}]}]},
                ]
            },
            "`tool_reference`",
        ),
        (CHAT | {"instructions": [{"step": 1}]}, "`instructions`"),
        ({"input": "Q", "reasoning": {"effort": "none"}}, "`reasoning.effort`"),
        ({"body": CHAT, "chat_template_kwargs": {"enable_thinking": False}}, "`chat_template_kwargs`.*Leave out such"),
    ],
)
def test_a_row_names_why_it_is_unusable(record, reason, flat, read):
    with pytest.raises(InputError, match=reason):
        read(record, under(THINKING), flat)


def test_a_wrapped_request_takes_only_the_tools_that_it_lacks(read):
    assert json.loads(read({"tools": TOOLS, "body": CHAT}).tools) == TOOLS
    assert json.loads(read({"tools": [{"name": "g"}], "body": CHAT | {"functions": TOOLS}}).tools) == TOOLS


def test_thinking_blocks_are_joined_with_nothing(read):
    answer = {"role": "assistant", "content": [*blocks("thinking", "a", "b"), *blocks("text", "A")]}
    assert read({"messages": [USER, answer]}).messages[-1] == Message("assistant", "A", "ab")


def test_a_name_is_kept_only_for_a_template_that_prints_it(read):
    record = {"messages": [USER | {"name": "bob"}]}
    assert read(record, under(SIMPLE)) == read(CHAT)
    template = SIMPLE.replace("{{ m.content }}", "{{ m.name }}{{ m.content }}")
    opening = read(record, under(template)).opening
    assert chat_of(template).template_for("").render(opening) == "<user>bobQ<end>"


@pytest.mark.parametrize(
    "fields",
    [
        {"reasoning_effort": "medium"},
        {"thinking": {"type": "disabled"}},
        {"think": False},
        {"chat_template_kwargs": {"custom_instructions": "x", "enable_thinking": False, "xml_tools": []}},
        {"documents": ["d"]},
        {"chat_template": "llama3"},
        {"chat_template": SIMPLE},
    ],
)
def test_a_field_that_the_template_never_reads_costs_no_row(fields, read, caplog):
    assert read(CHAT | fields, under(SIMPLE)) == read(CHAT)
    assert not caplog.text
    assert read(CHAT | fields) == read(CHAT)
    assert f"`{next(iter(fields))}` is not applied" in caplog.text


def test_a_flattened_argument_keeps_its_type(read):
    record = CHAT | {"chat_template_kwargs": {"enable_thinking": False}}
    assert read(record, under(THINKING, enable_thinking=False), flat=True) == read(CHAT)


def test_a_base_model_continues_a_prompt_that_had_no_template(read):
    assert read({"url": "/v1/completions", "body": {"prompt": "Q"}}, under(None)) == read({"text": "Q"})


def test_instructions_that_columns_name_are_no_system_prompt(tmp_path):
    path = write_jsonl(tmp_path / "f.jsonl", [{"dish": "Soup", "instructions": "Boil it."}])
    assert first_messages(str(path), columns={"prompt": "dish", "response": "instructions"}) == ["Soup"]
