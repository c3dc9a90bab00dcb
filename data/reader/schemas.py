"""The layouts in which datasets store a conversation. Keys are matched in any letter case."""

import re
from itertools import zip_longest
from typing import Any

from drafthead.data.chat.conversation import STYLES, Conversation, Message
from drafthead.data.reader.messages import ROLE_KEYS, read_messages, read_tools
from drafthead.data.reader.unusable import BLANK_PROMPT, NO_LAYOUT, NOT_JSON, NOT_TEXT, Unusable
from drafthead.data.reader.values import Record, decoded, first, is_blank, lowered, spelled, text

LIST_KEYS = ("messages", "conversations", "conversation", "turns")
PROMPT_KEYS = ("instruction", "prompt", "question", "query", "problem", "input")
LAYOUT_KEYS = (*LIST_KEYS, *PROMPT_KEYS, "text")
ANSWER_KEYS = ("output", "completion", "response", "solution", "answer")


def to_conversation(value: object, origin: str = "") -> Conversation:
    record = as_record(value)
    # `text` often stands beside a layout, as its rendering.
    plain = record.get("text") is not None and not first(record, *LIST_KEYS)
    plain = plain and all(record.get(key) is None for key in PROMPT_KEYS)
    messages = [Message("user", text(record["text"]))] if plain else _messages(record)
    prompts = [message.content for message in messages if message.role == "user"]
    if not prompts or any(map(is_blank, prompts)):
        raise Unusable(BLANK_PROMPT)
    if messages[-1].role != "assistant":
        messages += _answer(first(record, *ANSWER_KEYS))
    if (system := first(record, "system", "system_prompt")) and messages[0].role != "system":
        messages[:0] = read_messages([{"role": "system", "content": system}])
    task, style = first(record, "task", "category"), first(record, "style")
    style = style and re.sub(r"[ _]", "-", str(style).strip().lower())
    tools = read_tools(first(record, "tools", "functions"))
    return Conversation(
        tuple(messages),
        text(task).strip() if isinstance(task, str | int) else "all",
        style if style in STYLES else None,
        tools,
        plain and not tools and messages[1:] == [Message("assistant", "")],
        origin,
    )


def as_record(value: object) -> Record:
    if isinstance(value, dict):
        return lowered(value)
    if isinstance(value, list):
        return {"turns": value}
    return {"text": value} if isinstance(value, str) else {}


def _messages(record: Record) -> list[Message]:
    for key in LIST_KEYS:
        items = decoded(record.get(key))
        if isinstance(items, dict) and all(isinstance(column, list) for column in items.values()):
            # `datasets` has stored lists of objects as objects of lists.
            items = [dict(zip(items, row, strict=False)) for row in zip_longest(*items.values())]
        if isinstance(items, list) and items:
            return _turns(items, record) if key == "turns" and not is_chat(items) else read_messages(items)
        if isinstance(items, str) and items.lstrip().startswith("["):
            raise Unusable(NOT_JSON)
    if isinstance(instances := decoded(record.get("instances")), list) and instances and "instruction" in record:
        record |= as_record(instances[0])  # Self-Instruct; the answer is taken from the record later
    key = next((key for key in PROMPT_KEYS if key in record and not is_blank(record[key])), "")
    if not key:
        if first(record, *LIST_KEYS) is not None:
            raise Unusable(NOT_TEXT)
        raise Unusable(NO_LAYOUT if record.keys().isdisjoint(LAYOUT_KEYS) else BLANK_PROMPT)
    if is_chat(items := decoded(record[key])):
        return read_messages(items)
    extra = first(record, "input", "context") if key != "input" else None
    prompt = text(record[key])
    if isinstance(extra, list | dict):  # passages, or data
        extra = "\n\n".join(extra) if isinstance(extra, list) and {*map(type, extra)} == {str} else spelled(extra)
    if extra is not None and (key != "prompt" or text(extra) not in prompt):
        prompt += f"\n\n{text(extra)}"
    return [*_history(decoded(record.get("history"))), Message("user", prompt)]


def is_chat(items: object) -> bool:
    opening = items[0] if isinstance(items, list) and items else None
    return isinstance(opening, dict) and not lowered(opening).keys().isdisjoint(ROLE_KEYS)


def _turns(prompts: list[Any], record: Record) -> list[Message]:
    answers = decoded(first(record, *ANSWER_KEYS))
    pairs = zip_longest(prompts, answers[: len(prompts)] if isinstance(answers, list) else [])
    messages = _history([list(pair) for pair in pairs])
    return messages if isinstance(answers, list) else messages[:-1]


def _history(pairs: Any) -> list[Message]:
    """Alpaca's earlier turns: [[prompt, answer], ...]."""
    if not isinstance(pairs, list):
        return []
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        return read_messages(pairs)
    return [Message(role, text(said)) for pair in pairs for role, said in zip(("user", "assistant"), pair, strict=True)]


def _answer(value: Any) -> list[Message]:
    """Labels, such as a list of all right answers, leave the prompt unanswered."""
    if is_chat(items := decoded(value)):
        messages = read_messages(items)
        return messages if messages[-1].role == "assistant" else [*messages, Message("assistant", "")]
    return [Message("assistant", "" if isinstance(value, list | dict) else text(value))]
