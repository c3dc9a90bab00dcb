"""Take one row of a source through every step that turns it into a conversation."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import NamedTuple

from drafthead.data.chat.conversation import Conversation, Message
from drafthead.data.chat.rendering import Rendering
from drafthead.data.reader.apis import as_chat_record, as_request
from drafthead.data.reader.apis.openai_chat import completions_field, constraining_field
from drafthead.data.reader.apis.template_check import TemplateCheck
from drafthead.data.reader.columns import Columns
from drafthead.data.reader.flattened import nested
from drafthead.data.reader.media import count_media, without_placeholders
from drafthead.data.reader.metadata import metadata_keys
from drafthead.data.reader.rendered import is_rendered, without_tool_tags
from drafthead.data.reader.schemas import (
    ANSWER_KEYS,
    LAYOUT_KEYS,
    LIST_KEYS,
    SYSTEM_KEYS,
    as_record,
    is_chat,
    to_conversation,
)
from drafthead.data.reader.unusable import BLANK_PROMPT, ONLY_COUNTS, RENDERED, UnappliedField, Unusable
from drafthead.data.reader.values import first_present

_METADATA = (
    "`{key}` looks like a log's metadata, so it is not read as text. "
    "A source reads it with `columns: {{{column}: {key}}}`"
)
_SERVED_AS_TEXT = (
    "This prompt went to the Completions API, which adds no chat template. "
    "Leave out such requests, or log the messages that they were made from."
)
_UNREAD_FIELDS = ("preamble", "chat_history")  # of Cohere's first API, and of many applications' own logs
_MAP_THE_FIELD = (
    "Log the whole conversation as `messages`, or name the prompt in a source's `columns` to read it alone."
)


class Row(NamedTuple):
    """A row's conversation, and what was left out of it."""

    conversation: Conversation
    media: Counter[str]
    remarks: list[str]  # each quotes no data, so that rows can be counted by it


@dataclass(frozen=True)
class RowReader:
    """Reads the rows of one source."""

    columns: Columns
    rendering: Rendering
    asks_plain_text: bool = False  # whether a plain text is sure to become a user's message

    def read(self, value: object, origin: str = "") -> Row:
        """Return what a row holds, or raise `Unusable` with the reason why it cannot be used."""
        remarks: list[str] = []
        record = as_request(as_record(nested(value)), remarks)
        metadata = metadata_keys(record)
        record = self.columns.apply(value, {key: field for key, field in record.items() if key not in metadata})
        if metadata and record.keys().isdisjoint(LAYOUT_KEYS):
            raise Unusable(ONLY_COUNTS)
        if not self.columns.names_the_prompt and (field := next(filter(record.get, _UNREAD_FIELDS), None)):
            raise UnappliedField(field, _MAP_THE_FIELD)
        completions = completions_field(record)
        record = as_chat_record(record, TemplateCheck(self.rendering, remarks))
        conversation = without_tool_tags(self._with_printed_names(to_conversation(record, origin)))
        if completions:
            conversation = self._as_continued_text(conversation, completions)
        media = count_media(record)

        if not self.columns.names_the_prompt:
            for key in metadata:
                remarks.append(_METADATA.format(key=key, column="response" if key in ANSWER_KEYS else "input"))
        system = first_present(record, *SYSTEM_KEYS)
        if isinstance(system, str) and not any(system.strip() in message.content for message in conversation.opening):
            remarks.append("the messages begin with a system prompt of their own, so the one beside them is not read")
        if field := constraining_field(record):
            remarks.append(f"`{field}` holds the reply to a format, but the target writes its replies without it")
        # In a list of messages, such text is what a user has really sent.
        if first_present(record, *LIST_KEYS) is None and is_rendered(conversation.opening[-1].content):
            if self.asks_plain_text or not conversation.plain:
                raise Unusable(RENDERED)
            remarks.append("the text is already rendered, and is rendered again if the target is to answer it")
        return Row(without_placeholders(conversation, media), media, remarks)

    def _with_printed_names(self, conversation: Conversation) -> Conversation:
        """Drop the speakers' names if the template prints none, so that they change no hash of the data."""
        if not any(message.name for message in conversation.messages if message.role != "tool"):
            return conversation
        template = self.rendering.template
        if template is None or template.prints_names:
            return conversation
        messages = (
            message if message.role == "tool" else message._replace(name="") for message in conversation.messages
        )
        return replace(conversation, messages=tuple(messages))

    def _as_continued_text(self, conversation: Conversation, field: str) -> Conversation:
        """Return a prompt that was served without a template as plain text, which only a base model continues."""
        template = self.rendering.template
        if template is None or template.sources:
            raise UnappliedField(field, _SERVED_AS_TEXT)
        *_, prompt, answer = conversation.messages
        if answer.content and not self.asks_plain_text:  # the answer may be what is to be learnt
            return conversation
        return replace(conversation, messages=(prompt, Message("assistant", "")), plain=True)

    def is_record(self, value: object) -> bool:
        """Return whether a JSON value is meant as one record, even a faulty one, rather than wrapping many."""
        fields = as_record(value).values()
        try:
            self.read(value)
        except UnappliedField:  # pandas saves a table as an object of columns, each by the numbers of its rows
            return not all(isinstance(field, dict) and "0" in field for field in fields)
        except Unusable as error:
            return error.reason in (BLANK_PROMPT, ONLY_COUNTS, RENDERED) or any(map(is_chat, fields))
        return True
