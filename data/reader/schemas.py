"""Turn a record into a conversation, whichever conventional layout it has. Keys match in any letter case."""

import re
from itertools import zip_longest
from typing import Any

from drafthead.data.chat.conversation import STYLES, Conversation, Message
from drafthead.data.reader.messages import CONTENT_KEYS, ROLE_KEYS, read_messages, read_tools, role_of
from drafthead.data.reader.unusable import (
    BLANK_PROMPT,
    MESSAGE_PER_ROW,
    NO_LAYOUT,
    NOT_JSON,
    NOT_TEXT,
    UnappliedField,
    Unusable,
)
from drafthead.data.reader.values import (
    Record,
    as_json,
    as_object,
    as_text,
    decoded,
    first_present,
    is_blank,
    with_lowercase_keys,
)


def _spellings(*names: str) -> tuple[str, ...]:
    """Return names of two words as lowercase keys: from snake case, from camel case, and from a table's header."""
    return tuple(name.replace(" ", separator) for name in names for separator in ("_", "", " "))


# In each of these, an earlier key wins over a later one.
LIST_KEYS = ("messages", "conversations", "conversation", "turns")
_USER_KEYS = _spellings("user prompt", "user message")
PROMPT_KEYS = ("instruction", "prompt", "question", "query", "problem", *_USER_KEYS, "input")
SYSTEM_KEYS = ("system", *_spellings("system prompt", "system message"))
# An API serves these as a system prompt, even ahead of a system message. An adapter puts any other under API_SYSTEM.
API_SYSTEM = "served system prompt"
INSTRUCTION_KEYS = ("instructions", *_spellings("system instruction"))
ANSWER_KEYS = ("output", "completion", "response", "solution", "answer")
LAYOUT_KEYS = (*LIST_KEYS, *PROMPT_KEYS, "text")
_CONVERSATION_ID_KEYS = _spellings("conversation id", "chat id", "thread id", "session id")
_SPEAKER_KEYS = (*ROLE_KEYS, "speaker", "sender", "author", "author.role", *_spellings("author role", "sender type"))
_TYPE_KEYS = ("type", "kind", *_spellings("message type"))
_UNANSWERED = Message("assistant", "")


def to_conversation(value: object, origin: str = "") -> Conversation:
    """Return the conversation that a record holds, or raise `Unusable` with the reason why it holds none."""
    record = as_record(value)
    if _is_one_message(record):
        raise Unusable(MESSAGE_PER_ROW)
    is_bare_text = _is_bare_text(record)
    messages = [Message("user", as_text(record["text"]))] if is_bare_text else _layout_messages(record)
    prompts = [message.content for message in messages if message.role == "user"]
    if not prompts or any(map(is_blank, prompts)):
        raise Unusable(BLANK_PROMPT)
    if messages[-1].role != "assistant":
        messages += _answer_messages(first_present(record, *ANSWER_KEYS))
    messages = _system_messages(record, messages[0], is_bare_text) + messages
    tools = read_tools(first_present(record, "tools", "functions"))
    return Conversation(
        tuple(messages),
        task=_task(record),
        style=_style(record),
        tools=tools,
        plain=is_bare_text and not tools and messages[1:] == [_UNANSWERED],
        origin=origin,
    )


def as_record(value: object) -> Record:
    """Return a value as an object with lowercase keys. A bare list is its `turns`, and a bare string its `text`."""
    if isinstance(value, dict):
        return with_lowercase_keys(value)
    if isinstance(value, list):
        return {"turns": value}
    if isinstance(value, str):
        return {"text": value}
    return {}


def is_chat(items: object) -> bool:
    """Return whether a value is a list that begins with a message that names its role."""
    if not (isinstance(items, list) and items and isinstance(items[0], dict)):
        return False
    return not with_lowercase_keys(items[0]).keys().isdisjoint(ROLE_KEYS)


def _is_one_message(record: Record) -> bool:
    """Return whether a record is a single message of a conversation that goes on in other rows."""
    if first_present(record, *LIST_KEYS) is not None:
        return False
    is_in_conversation = not record.keys().isdisjoint(_CONVERSATION_ID_KEYS)
    has_content = not record.keys().isdisjoint((*CONTENT_KEYS, "message"))
    prompt = first_present(record, *PROMPT_KEYS)
    speaker = role_of({"role": first_present(record, *_SPEAKER_KEYS)})
    if speaker and prompt is None:
        is_lone_prompt = speaker == "user" and "text" in record and not is_in_conversation
        return has_content and not is_lone_prompt
    # Otherwise the word may be a persona or a category, so it takes more to tell an answer by it.
    has_two_sides = first_present(record, *ANSWER_KEYS, *(CONTENT_KEYS if prompt is not None else ())) is not None
    if has_two_sides or is_chat(decoded(prompt)) or (prompt is None and not has_content):
        return False
    if speaker not in (None, "user") and first_present(record, "input") is prompt:
        return True
    words = [str(record[key]).strip().lower() for key in (*_SPEAKER_KEYS, *_TYPE_KEYS) if key in record]
    if is_in_conversation:
        return any(role_of({"role": word}) not in (None, "user") for word in words)
    return "assistant" in words


def _spans_conversations(items: list[Any]) -> bool:
    """Return whether a list holds the messages of several conversations, as a table saved as a JSON array does."""
    ids = {str(first_present(as_record(item), *_CONVERSATION_ID_KEYS)) for item in items}
    return len(ids - {"None"}) > 1


def _system_messages(record: Record, first_message: Message, is_bare_text: bool) -> list[Message]:
    """Return the message for a record's system prompts, without those that its first message already holds.

    Beside a system message, a key such as `system` is often a label, and a chat API would not read it.
    """
    has_own = first_message.role == "system"
    keys = [*(() if is_bare_text else INSTRUCTION_KEYS), API_SYSTEM]
    if not has_own:
        keys += [key for key in SYSTEM_KEYS if not is_blank(record.get(key))][:1]
    texts = []
    for key in keys:
        text = _system_text(record, key)
        may_be_held = has_own or (key in INSTRUCTION_KEYS and record.get("prompt") == first_message.content)
        if text and text not in texts and not (may_be_held and text.strip() in first_message.content):
            texts.append(text)
    return [Message("system", "\n".join(texts))] if texts else []


def _system_text(record: Record, key: str) -> str:
    value = first_present(record, key)
    if not value:
        return ""
    if key in INSTRUCTION_KEYS:  # which may be a list in a table's cell, or Gemini's object of parts
        content = decoded(as_object(value).get("parts", value))
        value = content if isinstance(content, list) else value
    try:
        (message,) = read_messages([{"role": "system", "content": value}])
    except Unusable as error:
        if error.reason == NOT_TEXT and key in INSTRUCTION_KEYS:
            raise UnappliedField(key, "It is read as the system prompt. Give it as text, or rename it.") from None
        raise
    return message.content


def _is_bare_text(record: Record) -> bool:
    """Return whether `text` is the record's only layout. It often stands beside another, as its rendering."""
    if record.get("text") is None or first_present(record, *LIST_KEYS):
        return False
    return all(record.get(key) is None for key in PROMPT_KEYS)


def _task(record: Record) -> str:
    task = first_present(record, "task", "category")
    return as_text(task).strip() if isinstance(task, str | int) else "all"


def _style(record: Record) -> str | None:
    style = first_present(record, "style")
    if not style:
        return None
    style = re.sub(r"[ _]", "-", str(style).strip().lower())
    return style if style in STYLES else None


def _layout_messages(record: Record) -> list[Message]:
    """Return the messages of a record that holds a list of them, or else a prompt."""
    for key in LIST_KEYS:
        items = as_list_of_objects(decoded(record.get(key)))
        if isinstance(items, list) and items:
            if "turns" in record and _spans_conversations(items):
                raise Unusable(MESSAGE_PER_ROW)
            is_user_turns = key == "turns" and not is_chat(items)
            return _turn_messages(items, record) if is_user_turns else read_messages(items)
        if isinstance(items, str) and items.lstrip().startswith("["):
            raise Unusable(NOT_JSON)
    instances = decoded(record.get("instances"))
    if isinstance(instances, list) and instances and "instruction" in record:
        # Self-Instruct. The record is changed in place, as the answer is taken from it later.
        record.update(as_record(instances[0]))
    for key in PROMPT_KEYS:
        if not is_blank(record.get(key)):
            return _prompt_messages(record, key)
    if first_present(record, *LIST_KEYS) is not None:
        raise Unusable(NOT_TEXT)
    raise Unusable(NO_LAYOUT if record.keys().isdisjoint(LAYOUT_KEYS) else BLANK_PROMPT)


def as_list_of_objects(value: Any) -> Any:
    """Turn an object of lists, as `datasets` has stored lists of objects, back into those. Other values stay."""
    if isinstance(value, dict) and all(isinstance(column, list) for column in value.values()):
        return [dict(zip(value, row, strict=False)) for row in zip_longest(*value.values())]
    return value


def _prompt_messages(record: Record, prompt_key: str) -> list[Message]:
    """Return the earlier turns of a record, and then its prompt with any `input` or `context` joined to it."""
    items = decoded(record[prompt_key])
    if is_chat(items):
        return read_messages(items)
    prompt = as_text(record[prompt_key])
    context = None if prompt_key == "input" else first_present(record, "input", "context")
    if context is not None:
        context_text = _context_text(context)
        is_in_prompt_already = prompt_key == "prompt" and context_text in prompt
        if not is_in_prompt_already:
            prompt += f"\n\n{context_text}"
    return [*_history_messages(decoded(record.get("history"))), Message("user", prompt)]


def _context_text(context: object) -> str:
    if isinstance(context, list) and all(isinstance(passage, str) for passage in context):
        return as_text("\n\n".join(context))
    return as_json(context) if isinstance(context, list | dict) else as_text(context)


def _turn_messages(prompts: list[Any], record: Record) -> list[Message]:
    """Return the user's turns, each followed by its answer if the record has a list of answers."""
    answers = decoded(first_present(record, *ANSWER_KEYS))
    if isinstance(answers, list):
        return _history_messages([list(pair) for pair in zip_longest(prompts, answers[: len(prompts)])])
    # A single answer belongs to the last turn, and is added by the caller.
    return _history_messages([[prompt, None] for prompt in prompts])[:-1]


def _history_messages(history: Any) -> list[Message]:
    """Return Alpaca's earlier turns, which are [[prompt, answer], ...] or a list of messages."""
    if not isinstance(history, list):
        return []
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        return read_messages(history)
    messages = []
    for prompt, answer in history:
        messages += [Message("user", as_text(prompt)), Message("assistant", as_text(answer))]
    return messages


def _answer_messages(answer: Any) -> list[Message]:
    """Return the messages that end a conversation. Labels, such as a list of all right answers, are no answer."""
    items = decoded(answer)
    if is_chat(items):
        messages = read_messages(items)
        return messages if messages[-1].role == "assistant" else [*messages, _UNANSWERED]
    if isinstance(answer, list | dict):
        return [_UNANSWERED]
    return [Message("assistant", as_text(answer))]
