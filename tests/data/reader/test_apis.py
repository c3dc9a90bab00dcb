"""Logs of each chat API read like the same chat in OpenAI's shape, or name the field that cannot be applied."""

import csv
import json
import shlex

import pytest

from drafthead.configs.loader import load_recipe
from drafthead.configs.sections.data import SourceSettings
from drafthead.data.chat.conversation import Conversation, Message, ToolCall
from drafthead.data.chat.rendering import Rendering
from drafthead.data.reader import read_conversations, stream_conversations
from drafthead.data.skipped import Skipped
from drafthead.errors import InputError
from support.templates import SIMPLE, chat_of
from support.tiny import write_jsonl

S = Message("system", "S")
Q = Message("user", "Q")
A = Message("assistant", "A")
OPEN = Message("assistant", "")
CALLING = Message("assistant", "T", "R", (ToolCall("f", '{"X": 1}', "a"), ToolCall("f", '{"X": 2}', "b")))
RESULTS = (Message("tool", "one", tool_call_id="a"), Message("tool", "two", tool_call_id="b"))
USER = Q.as_openai()
ASSISTANT = A.as_openai()
SCHEMA = {"type": "object", "properties": {"X": {"type": "integer"}}}
FUNCTION = {"name": "f", "description": "D", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": FUNCTION}]
AGENT_CHAT = Conversation((S, Q, CALLING, *RESULTS, Q, A), tools=json.dumps(TOOLS))

OPENAI = {"model": "m", "messages": [message.as_openai() for message in AGENT_CHAT.messages[:-1]], "tools": TOOLS}
ANTHROPIC = {
    "system": [{"type": "text", "text": "x-anthropic-billing-header: 1"}, {"type": "text", "text": "S"}],
    "tools": [{"name": "f", "description": "D", "input_schema": SCHEMA, "cache_control": {"type": "ephemeral"}}],
    "tool_choice": {"type": "auto"},
    "thinking": {"type": "enabled", "budget_tokens": 1024},
    "messages": [
        USER,
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "R", "signature": "x"},
                {"type": "redacted_thinking", "data": "x"},
                {"type": "text", "text": "T"},
                {"type": "tool_use", "id": "a", "name": "f", "input": {"X": 1}},
                {"type": "tool_use", "id": "b", "name": "f", "input": {"X": 2}},
            ],
        },
        {
            "role": "user",
            "content": [
                {"type": "tool_result", "tool_use_id": "a", "content": "one"},
                {"type": "tool_result", "tool_use_id": "b", "content": [{"type": "text", "text": "two"}]},
                {"type": "text", "text": "Q"},
            ],
        },
    ],
}
RESPONSES = {
    "instructions": "S",
    "tools": [{"type": "function", **FUNCTION}],
    "text": {"format": {"type": "text"}},
    "input": [
        {"role": "user", "content": [{"type": "input_text", "text": "Q"}]},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "R"}]},
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "T"}]},
        {"type": "function_call", "id": "fc_1", "call_id": "a", "name": "f", "arguments": '{"X":1}'},
        {"type": "function_call", "id": "fc_2", "call_id": "b", "name": "f", "arguments": '{"X":2}'},
        {"type": "function_call_output", "call_id": "a", "output": "one"},
        {"type": "function_call_output", "call_id": "b", "output": "two"},
        USER,
    ],
}
BEDROCK = {
    "system": [{"text": "S"}, {"cachePoint": {"type": "default"}}],
    "toolConfig": {
        "tools": [{"toolSpec": {"name": "f", "description": "D", "inputSchema": {"json": SCHEMA}}}],
        "toolChoice": {"auto": {}},
    },
    "messages": [
        {"role": "user", "content": [{"text": "Q"}]},
        {
            "role": "assistant",
            "content": [
                {"reasoningContent": {"reasoningText": {"text": "R"}}},
                {"text": "T"},
                {"toolUse": {"toolUseId": "a", "name": "f", "input": {"X": 1}}},
                {"toolUse": {"toolUseId": "b", "name": "f", "input": {"X": 2}}},
            ],
        },
        {
            "role": "user",
            "content": [
                {"toolResult": {"toolUseId": "a", "content": [{"text": "one"}]}},
                {"toolResult": {"toolUseId": "b", "content": [{"text": "two"}]}},
                {"text": "Q"},
            ],
        },
    ],
}
GEMINI = {
    "systemInstruction": {"parts": [{"text": "S"}]},
    "tools": [{"function_declarations": [FUNCTION]}],
    "contents": [
        {"parts": [{"text": "Q", "function_call": None}]},
        {
            "role": "model",
            "parts": [
                {"text": "R", "thought": True},
                {"text": "T"},
                {"functionCall": {"id": "a", "name": "f", "args": {"X": 1}}},
                {"functionCall": {"id": "b", "name": "f", "args": {"X": 2}}},
            ],
        },
        {"role": "user", "parts": [{"functionResponse": {"id": "a", "response": "one"}}]},
        {"role": "user", "parts": [{"functionResponse": {"id": "b", "response": "two"}}, {"text": "Q"}]},
    ],
}
OUTPUT = [{"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "A"}]}]
EXCHANGES = {
    "openai": (OPENAI, {"choices": [{"message": ASSISTANT}]}),
    "anthropic": (ANTHROPIC, {"type": "message", "role": "assistant", "content": [{"type": "text", "text": "A"}]}),
    "responses": (RESPONSES, {"object": "response", "output": OUTPUT}),
    "bedrock": (BEDROCK, {"output": {"message": {"role": "assistant", "content": [{"text": "A"}]}}}),
    "gemini": (GEMINI, {"candidates": [{"content": {"role": "model", "parts": [{"text": "A"}]}}]}),
    "ollama": (OPENAI, {"message": ASSISTANT, "done": True}),
}
TOKENIZER = chat_of("{{ [reasoning_effort, enable_thinking, Persona, documents] and '' }}" + SIMPLE).tokenizer


def rendering(arguments=None):
    """Return a recipe's rendering with a template that reads every variable."""
    return Rendering(arguments or {}, lambda: TOKENIZER, is_from_recipe=True)


@pytest.fixture
def read(tmp_path):
    """Return a function that reads one record as a source's only row."""

    def read_record(record, template_args=None, **settings):
        source = SourceSettings(path=str(write_jsonl(tmp_path / "log.jsonl", [record])), **settings)
        (conversation,) = stream_conversations(source, Skipped(), rendering=rendering(template_args))
        return conversation

    return read_record


@pytest.mark.parametrize("api", EXCHANGES)
def test_each_api_gives_the_same_chat_in_each_envelope(api, read):
    request, response = EXCHANGES[api]
    assert read(request | {"response": response}) == AGENT_CHAT
    assert read({"ts": 1, "system": "billing", "request": request, "response": response}) == AGENT_CHAT
    assert read({"request": {"body": json.dumps(request)}, "response": {"body": response}}) == AGENT_CHAT
    assert read({"input": {"inputBodyJson": request}, "output": {"outputBodyJson": response}}) == AGENT_CHAT
    unanswered = (*AGENT_CHAT.messages[:-1], OPEN)
    assert read({"custom_id": "1", "url": "/v1/chat/completions", "body": request}).messages == unanswered
    assert read({"custom_id": "1", "params": request}).messages == unanswered
    assert read({"request": request, "response": {"error": {"message": "Too many"}}}).messages == unanswered
    assert read({"request": request, "response": 'data: {"choices": []}'}).messages == unanswered


@pytest.mark.parametrize("api", EXCHANGES)
def test_a_log_reads_alike_from_a_table_and_from_a_document(api, tmp_path):
    request, response = EXCHANGES[api]
    record = request | {"response": response}
    with (tmp_path / "log.csv").open("w") as file:
        cells = [cell if isinstance(cell, str) else json.dumps(cell) for cell in record.values()]
        csv.writer(file).writerows([record, cells])
    (tmp_path / "log.json").write_text(json.dumps(record, indent=1))
    assert read_conversations(tmp_path / "log.csv") == [AGENT_CHAT]
    assert read_conversations(tmp_path / "log.json") == [AGENT_CHAT]


@pytest.mark.parametrize(
    ("record", "messages"),
    [
        ({"instructions": "S", "input": "Q", "output": OUTPUT}, [S, Q, A]),
        (
            {"instructions": "S", "input": [{"role": "developer", "content": "D"}, USER]},
            [S, S._replace(content="D"), Q, OPEN],
        ),
        ({"system": "S", "messages": [S.as_openai(), USER]}, [S, Q, OPEN]),
        ({"request": {"system": "S", "prompt": "Q"}, "response": {"response": "A", "context": [1]}}, [S, Q, A]),
        ({"prompt": "Q", "choices": [{"text": "A", "finish_reason": "stop"}]}, [Q, A]),
        ({"messages": [USER, ASSISTANT], "response": {"choices": [{"message": ASSISTANT}]}}, [Q, A]),
        ({"question": "Q", "choices": [{"text": "An option"}]}, [Q, OPEN]),
        ({"question": "Q", "documents": ["d"], "template": "{{x}}", "think": "true", "reasoning": "R"}, [Q, OPEN]),
        ({"prompt": "Q", "params": {"prompt": "short"}}, [Q, OPEN]),
    ],
)
def test_keys_are_told_apart_by_what_stands_beside_them(record, messages, read):
    assert list(read(record).messages) == messages


def test_a_gateway_may_keep_the_tools_apart_and_the_task_outside(read):
    conversation = read({"task": "geo", "request": {"messages": [USER], "model_parameters": {"tools": TOOLS}}})
    assert conversation == Conversation((Q, OPEN), task="geo", tools=json.dumps(TOOLS))


def test_columns_bring_the_rest_of_a_nested_request_along(read):
    columns = {"messages": "call.messages", "response": "said"}
    assert read({"call": ANTHROPIC, "said": "A"}, columns=columns) == AGENT_CHAT
    assert read({"call": RESPONSES, "said": "A"}, columns=columns | {"messages": "call.input"}) == AGENT_CHAT
    flattened = {f"call.{key}": value for key, value in ANTHROPIC.items()}
    assert read(flattened | {"said": "A"}, columns=columns) == AGENT_CHAT
    with pytest.raises(InputError, match="`documents` cannot be applied"):
        read({"call": {"messages": [USER], "documents": [{"text": "d"}]}}, columns=columns)


def test_an_image_beside_a_result_is_dropped_and_counted(tmp_path, caplog):
    blocks = [{"type": "tool_result", "tool_use_id": "a", "content": "one"}, {"type": "image", "source": {}}]
    record = {"body": {"messages": [USER, CALLING.as_openai(), {"role": "user", "content": blocks}]}}
    (conversation,) = read_conversations(write_jsonl(tmp_path / "log.jsonl", [record]))
    assert conversation.messages == (Q, CALLING, RESULTS[0], OPEN)
    assert "(image: 1)" in caplog.text


CHAT = {"model": "m", "messages": [USER], "tools": TOOLS}
UNAPPLIED = [
    ("tool_choice", CHAT | {"tool_choice": "required"}),
    ("tool_choice", CHAT | {"tool_choice": {"type": "tool", "name": "f"}}),
    ("function_call", CHAT | {"function_call": {"name": "f"}}),
    ("tools", CHAT | {"tools": [{"type": "web_search_20250305", "name": "web_search"}]}),
    ("documents", CHAT | {"documents": [{"text": "d"}]}),
    ("chat_template", CHAT | {"chat_template": "{{ messages }}"}),
    ("chat_template_kwargs", CHAT | {"extra_body": {"chat_template_kwargs": {"enable_thinking": False}}}),
    ("reasoning_effort", CHAT | {"reasoning_effort": "high"}),
    ("truncate_prompt_tokens", CHAT | {"truncate_prompt_tokens": 8}),
    ("add_special_tokens", CHAT | {"add_special_tokens": True}),
    ("add_generation_prompt", CHAT | {"add_generation_prompt": False}),
    ("continue_final_message", {"messages": [USER, ASSISTANT], "continue_final_message": "TRUE"}),
    ("prefix", {"messages": [USER, ASSISTANT | {"prefix": True}]}),
    ("messages", {"custom_id": "1", "params": {"messages": [USER, ASSISTANT]}}),
    ("messages", {"request": {"messages": [USER, ASSISTANT]}, "response": ASSISTANT | {"content": "nd so on"}}),
    ("suffix", {"model": "m", "prompt": "Q", "suffix": "}"}),
    ("url", {"url": "/v1/embeddings", "body": {"input": "Q"}}),
    ("previous_response_id", {"input": RESPONSES["input"][5:6], "previous_response_id": "resp_1"}),
    ("conversation", {"input": "Q", "conversation": "conv_1"}),
    ("prompt", {"input": "Q", "prompt": {"id": "pmpt_1"}}),
    ("input", {"input": [USER, {"type": "item_reference", "id": "msg_1"}]}),
    ("status", {"input": [USER, ASSISTANT | {"status": "in_progress"}]}),
    ("reasoning.effort", {"input": "Q", "reasoning": {"effort": "low"}}),
    ("thinking", CHAT | {"thinking": {"type": "disabled"}}),
    ("output_config.effort", CHAT | {"output_config": {"effort": "low"}}),
    ("mcp_servers", CHAT | {"mcp_servers": [{"name": "x"}]}),
    ("toolConfig.toolChoice", BEDROCK | {"toolConfig": {"toolChoice": {"any": {}}}}),
    ("toolConfig", GEMINI | {"toolConfig": {"functionCallingConfig": {"mode": "ANY"}}}),
    ("cachedContent", GEMINI | {"cachedContent": "cachedContents/1"}),
    ("thinkingConfig", GEMINI | {"generationConfig": {"thinkingConfig": {"thinkingBudget": 0}}}),
    ("context", {"request": {"model": "m", "prompt": "Q", "context": [1, 2]}, "response": {"response": "A"}}),
    ("raw", {"model": "m", "prompt": "Q", "raw": True}),
    ("template", {"model": "m", "prompt": "Q", "template": "{{ .Prompt }}"}),
    ("think", CHAT | {"think": False}),
]


@pytest.mark.parametrize(("field", "record"), UNAPPLIED, ids=[field for field, _ in UNAPPLIED])
def test_a_field_that_is_not_applied_costs_its_row_and_is_named(field, record, tmp_path):
    source = SourceSettings(path=str(write_jsonl(tmp_path / "log.jsonl", [record, CHAT])))
    skipped = Skipped()
    assert len(list(stream_conversations(source, skipped, max_unusable=0.5, rendering=rendering()))) == 1
    assert skipped.counts == {f"`{field}` cannot be applied": 1}


def test_ordinary_values_cost_nothing(read, caplog):
    nulls = dict.fromkeys(("previous_response_id", "reasoning_effort", "chat_template", "documents", "conversation"))
    defaults = {"add_generation_prompt": True, "continue_final_message": False, "chat_template_kwargs": {}}
    others = {"tool_choice": "auto", "temperature": 1, "user": "7", "usage": {}, "response_format": {"type": "text"}}
    assert read(CHAT | nulls | defaults | others) == Conversation((Q, OPEN), tools=json.dumps(TOOLS))
    assert read({"messages": [USER], "tool_choice": "none"}) == Conversation((Q, OPEN))
    assert not caplog.text


@pytest.mark.parametrize(
    ("fields", "template_args"),
    [
        (
            {"chat_template_kwargs": {"enable_thinking": False, "Persona": "it's me"}},
            {"enable_thinking": False, "Persona": "it's me"},
        ),
        ({"reasoning_effort": "low"}, {"reasoning_effort": "low"}),
        ({"thinking": {"type": "disabled"}}, {"enable_thinking": False, "reasoning_effort": "none"}),
    ],
)
def test_the_suggested_template_args_make_a_row_usable(fields, template_args, read):
    with pytest.raises(InputError) as error:
        read(CHAT | fields)
    override = shlex.split(error.value.cure.partition("give the recipe ")[2].partition(". If")[0])
    assert load_recipe("quickstart", override).generation.template_args == template_args
    assert read(CHAT | fields, template_args).messages == (Q, OPEN)
    with pytest.raises(InputError, match="cannot be applied"):
        read(CHAT | fields, dict.fromkeys(template_args, "other"))


def test_a_format_for_the_reply_keeps_its_row_and_gets_a_warning(read, caplog):
    assert read({"input": "Q", "text": {"format": {"type": "json_object"}}}).messages == (Q, OPEN)
    assert "`response_format` holds the reply to a format" in caplog.text
