"""Each conventional layout of a record gives the same conversation."""

import json

import pytest

from drafthead.data.chat.conversation import Message, ToolCall
from drafthead.data.reader.schemas import to_conversation
from drafthead.data.reader.unusable import Unusable

Q = Message("user", "Q")
A = Message("assistant", "A")
S = Message("system", "S")
OPEN = Message("assistant", "")
USER = Q.as_openai()
ASSISTANT = A.as_openai()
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
    conversation = to_conversation(
        {"messages": [USER, {"role": "assistant"} | call, {"role": result, "content": 7}]} | tools
    )
    calling = Message("assistant", "", tool_calls=(ToolCall("f", '{"z": "é", "a": null}'),))
    assert conversation.messages == (Q, calling, Message("tool", "7"), OPEN)
    assert json.loads(conversation.tools) == [{"type": "function", "function": TOOL}]


def test_arguments_that_are_no_json_stay_as_they_were():
    calls = [{"id": "1", "function": {"name": "f", "arguments": '{"cut": '}}]
    conversation = to_conversation([USER, ASSISTANT | {"tool_calls": calls}])
    assert conversation.messages[1].tool_calls == (ToolCall("f", '{"cut": ', "1"),)


def test_tools_may_nest_to_the_limit_and_no_further():
    def record(depth):  # the list, the wrapping and the function take three levels
        return {"prompt": "Q", "tools": [{"name": "f", "x": json.loads("[" * (depth - 3) + "]" * (depth - 3))}]}

    assert to_conversation(record(100)).tools
    with pytest.raises(Unusable, match="nested"):
        to_conversation(record(101))
