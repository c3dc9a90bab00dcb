import json
import shlex

import pytest

from drafthead.configs.loader import load_recipe
from drafthead.configs.sections.data import SourceSettings
from drafthead.data.chat.conversation import Message, ToolCall
from drafthead.data.reader import read_conversations, stream_conversations
from drafthead.data.reader.schemas import to_conversation
from drafthead.data.reader.unusable import Unusable
from drafthead.data.skipped import Skipped
from drafthead.errors import InputError
from support.tiny import write_jsonl

Q, A, S, OPEN = Message("user", "Q"), Message("assistant", "A"), Message("system", "S"), Message("assistant", "")
USER, ASSISTANT = Q.as_openai(), A.as_openai()
IMAGE = {"type": "image_url", "image_url": {"url": "dog.jpg"}}
TOOL = {"name": "f", "parameters": {"type": "object"}}
ARGUMENTS = {"z": "é", "a": None}
CALL = {"name": "f", "arguments": ARGUMENTS}


@pytest.mark.parametrize(
    ("record", "messages"),
    [
        ({"messages": [USER, ASSISTANT], "text": "rendered"}, [Q, A]),
        ({"Messages": [{"Role": "Developer", "Content": "S"}, USER]}, [S, Q, OPEN]),
        ({"messages": json.dumps([USER, ASSISTANT])}, [Q, A]),
        ({"messages": str([USER, ASSISTANT])}, [Q, A]),
        ({"messages": {"role": ["user", "assistant"], "content": ["Q", "A"]}}, [Q, A]),
        ([USER, ASSISTANT], [Q, A]),
        ([{"role": "user", "content": [IMAGE, {"type": "text", "text": "Q"}]}], [Q, OPEN]),
        ([USER, ASSISTANT | {"weight": 0}, USER, ASSISTANT | {"weight": 1}], [Q, A._replace(context_only=True), Q, A]),
        ([USER, ASSISTANT | {"loss": False}], [Q, A._replace(context_only=True)]),
        ({"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}], "system": "S"}, [S, Q, A]),
        ({"instruction": "Q", "input": "", "output": "A", "history": [["Q", "A"]]}, [Q, A, Q, A]),
        ({"Instruction": "Q", "input": "I"}, [Message("user", "Q\n\nI"), OPEN]),
        ({"instruction": "Q", "instances": [{"input": "I", "output": "A"}]}, [Message("user", "Q\n\nI"), A]),
        ({"prompt": "Q", "completion": "A"}, [Q, A]),
        ({"prompt": [USER], "completion": [ASSISTANT]}, [Q, A]),
        ({"question": "Q", "answer": 0}, [Q, Message("assistant", "0")]),
        ({"question": "Q", "answer": ["A", "B"]}, [Q, OPEN]),
        ({"text": "Q", "response": "A"}, [Q, A]),
        ({"turns": ["Q", "Q"]}, [Q, OPEN, Q, OPEN]),
    ],
)
def test_layouts(record, messages):
    conversation = to_conversation(record)
    assert (list(conversation.messages), conversation.plain) == (messages, False)


@pytest.mark.parametrize("record", ["Q", {"text": "Q", "label": 1}, {"prompt": None, "TEXT": "Q"}])
def test_text_without_roles_is_plain(record):
    conversation = to_conversation(record)
    assert (conversation.messages, conversation.plain) == ((Q, OPEN), True)


@pytest.mark.parametrize(
    "fields",
    [
        {"reasoning_content": "R"},
        {"reasoning": "R"},
        {"thinking": "R"},
        {"content": [{"type": "reasoning", "value": "R"}, {"type": "text", "value": "A"}]},
        {"content": [{"type": "thinking", "thinking": "R"}, {"type": "text", "text": "A"}]},
    ],
)
def test_reasoning_is_kept_apart(fields):
    assert to_conversation([USER, ASSISTANT | fields]).messages[1] == A._replace(reasoning="R")


@pytest.mark.parametrize(
    ("call", "result", "tools"),
    [
        ({"tool_calls": [{"function": CALL}]}, "tool", {"tools": [{"type": "function", "function": TOOL}]}),
        ({"function_call": CALL | {"arguments": json.dumps(ARGUMENTS, indent=1)}}, "function", {"functions": [TOOL]}),
        ({"function_call": CALL | {"arguments": json.dumps(json.dumps(ARGUMENTS))}}, "tool", {"tools": [TOOL]}),
        ({"role": "function_call", "content": json.dumps(CALL)}, "observation", {"tools": json.dumps([TOOL])}),
        ({"content": [{"type": "tool_call", "value": json.dumps(CALL)}]}, "tool", {"tools": [TOOL]}),
    ],
)
def test_every_spelling_of_a_tool_call_reads_alike(call, result, tools):
    found = to_conversation({"messages": [USER, {"role": "assistant"} | call, {"role": result, "content": 7}]} | tools)
    calling = Message("assistant", "", tool_calls=(ToolCall("f", '{"z": "é", "a": null}'),))
    assert found.messages == (Q, calling, Message("tool", "7"), OPEN)
    assert json.loads(found.tools) == [{"type": "function", "function": TOOL}]


def test_arguments_that_are_no_json_stay_as_they_were():
    calls = [{"id": "1", "function": {"name": "f", "arguments": '{"cut": '}}]
    found = to_conversation([USER, ASSISTANT | {"tool_calls": calls}])
    assert found.messages[1].tool_calls == (ToolCall("f", '{"cut": ', "1"),)


def test_tools_may_nest_to_the_limit_and_no_further():
    def record(depth):  # the list, the wrapping and the function take three levels
        return {"prompt": "Q", "tools": [{"name": "f", "x": json.loads("[" * (depth - 3) + "]" * (depth - 3))}]}

    assert to_conversation(record(100)).tools
    with pytest.raises(Unusable, match="nested"):
        to_conversation(record(101))


def with_columns(path, columns):
    found = stream_conversations(SourceSettings(path=str(path), columns=columns), Skipped())
    return [list(conversation.messages) for conversation in found]


@pytest.mark.parametrize(
    ("record", "messages"),
    [
        ({"id": "a long identifier", "Best reply": "A", "User's text": "Q"}, [Q, A]),
        ({"frage": "Q", "antwort": "A"}, [Q, A]),
        ({"a.b": {"user": "Q"}, "c": {"bot": "A"}}, [Q, A]),
        ({"task": "x", "history": [{"user": "Q", "bot": "A"}] * 2}, [Q, A, Q, A]),
        ({"log": [{"who": "Human", "said": "Q"}, {"who": "AI", "said": "A"}]}, [Q, A]),
        ({"messages": [{"who": "user", "content": "Q"}]}, [Q, OPEN]),
        ({"request": {"body": [USER, ASSISTANT]}}, [Q, A]),
        ({"data": ["Q", "A"]}, [Q, A]),
    ],
)
def test_the_suggested_columns_work_as_pasted(tmp_path, record, messages):
    path = write_jsonl(tmp_path / "file.jsonl", [record] * 2)
    with pytest.raises(InputError, match=r"file.jsonl, line 1") as error:
        with_columns(path, {})
    recipe = load_recipe("quickstart", shlex.split(error.value.cure.partition("add: ")[2]))
    assert with_columns(path, recipe.data.columns) == [messages] * 2


def test_columns_come_before_conventions_and_leave_other_layouts_alone(tmp_path, caplog):
    records = [{"prompt": "no", "output": "no", "Ask": "Q", "all": ["no", "A"]}, {"prompt": "Q", "output": "A"}]
    path = write_jsonl(tmp_path / "file.jsonl", records)
    assert with_columns(path, {"prompt": "ask", "response": "all.-1", "system": "typo"}) == [[Q, A]] * 2
    assert [record.args[1] for record in caplog.records] == ["typo"]
    with pytest.raises(InputError, match="Did you mean `response`"):
        with_columns(path, {"responce": "all"})


def test_prompts_to_measure_on_get_a_cure_without_columns(tmp_path):
    with pytest.raises(InputError, match="rename `Ask` to `prompt`") as error:
        read_conversations(write_jsonl(tmp_path / "file.jsonl", [{"Ask": "Q"}]))
    assert "columns" not in error.value.cure
