"""Text that a chat template has already rendered is not rendered again."""

import json

import pytest

from drafthead.configs.sections.data import DataSettings
from drafthead.data.chat.conversation import Message, ToolCall
from drafthead.data.reader import read_conversations
from drafthead.data.skipped import Skipped
from drafthead.data.splits.pool import Pool
from drafthead.errors import InputError
from support.tiny import write_jsonl

TOOLS = [{"type": "function", "function": {"name": name, "parameters": {"type": "object"}}} for name in "fg"]
INTRODUCTION = "The functions are within <tools></tools> tags."
CALLS = '<tool_call>\n{"name": "f", "arguments": {"x": 1}}\n</tool_call>\n<tool_call>{\'name\': \'g\'}</tool_call>'
RESULTS = "<tool_response>\none\n</tool_response>\n<tool_response>two</tool_response>"
CHATML = "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n"


def hermes_chat(definitions, result_role):
    system = f"{INTRODUCTION}\n<tools>\n{definitions}\n</tools>"
    turns = [("system", system), ("human", "Q"), ("gpt", f"T\n{CALLS}"), (result_role, RESULTS), ("gpt", "A")]
    return {"conversations": [{"from": role, "value": text} for role, text in turns]}


@pytest.mark.parametrize(
    "record",
    [
        hermes_chat(json.dumps(TOOLS), "tool") | {"tools": json.dumps(TOOLS)},
        hermes_chat(str(TOOLS), "human") | {"tools": TOOLS},
        hermes_chat("\n".join(map(json.dumps, TOOLS)), "tool"),
    ],
)
def test_tagged_tools_calls_and_results_become_data(record, tmp_path):
    (conversation,) = read_conversations(write_jsonl(tmp_path / "f.jsonl", [record]))
    assert json.loads(conversation.tools) == TOOLS
    assert conversation.messages == (
        Message("system", INTRODUCTION),
        Message("user", "Q"),
        Message("assistant", "T", tool_calls=(ToolCall("f", '{"x": 1}'), ToolCall("g", "{}"))),
        Message("tool", "one"),
        Message("tool", "two"),
        Message("assistant", "A"),
    )


def test_a_client_that_writes_all_tags_itself_is_left_alone(tmp_path):
    record = hermes_chat(json.dumps(TOOLS), "human")
    (conversation,) = read_conversations(write_jsonl(tmp_path / "f.jsonl", [record]))
    assert [message.content for message in conversation.messages] == [turn["value"] for turn in record["conversations"]]
    assert not conversation.tools


@pytest.mark.parametrize(
    "prompt", [CHATML, "<s>[INST] Q [/INST]", "<|begin_of_text|><|start_header_id|>user<|end_header_id|>\n\nQ"]
)
def test_a_rendered_prompt_is_refused_and_a_question_about_one_is_not(prompt, tmp_path):
    with pytest.raises(InputError, match="line 1: already rendered"):
        read_conversations(write_jsonl(tmp_path / "f.jsonl", [{"prompt": prompt}]))
    assert read_conversations(write_jsonl(tmp_path / "f.jsonl", [{"prompt": f"What is {prompt}?"}]))


def test_a_rendered_text_may_be_learnt_but_not_asked(tmp_path):
    settings = DataSettings(sources=[str(write_jsonl(tmp_path / "f.jsonl", [{"text": CHATML}]))])
    assert Pool.of_sources(settings.changed(regenerate=False), Skipped())[0].messages[0].content == CHATML
    with pytest.raises(InputError, match=r"already rendered.*data.regenerate=false"):
        Pool.of_sources(settings, Skipped())
