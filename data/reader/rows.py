"""Take one row of a source through every step that turns it into a conversation."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from drafthead.data.chat.conversation import Conversation
from drafthead.data.reader.apis import as_chat_record
from drafthead.data.reader.apis.envelopes import unwrap
from drafthead.data.reader.apis.openai_chat import constraining_field
from drafthead.data.reader.columns import Columns
from drafthead.data.reader.media import count_media, without_placeholders
from drafthead.data.reader.metadata import metadata_keys
from drafthead.data.reader.rendered import is_rendered, without_tool_tags
from drafthead.data.reader.schemas import LIST_KEYS, as_record, is_chat, to_conversation
from drafthead.data.reader.unusable import BLANK_PROMPT, RENDERED, UnappliedField, Unusable
from drafthead.data.reader.values import first_present

_METADATA = (
    "`{key}` looks like a log's metadata, so it is not joined to the prompt. "
    "A source joins it with `columns: {{input: {key}}}`"
)


class Row(NamedTuple):
    """A row's conversation, and what was left out of it."""

    conversation: Conversation
    media: Counter[str]
    remarks: list[str]  # each quotes no data, so that rows can be counted by it


@dataclass(frozen=True)
class RowReader:
    """Reads the rows of one source. `template_args` are those with which their prompts will be rendered."""

    columns: Columns
    template_args: Mapping[str, Any]
    asks_plain_text: bool = False  # whether a plain text is sure to become a user's message

    def read(self, value: object, origin: str = "") -> Row:
        """Return what a row holds, or raise `Unusable` with the reason why it cannot be used."""
        record = unwrap(as_record(value))
        metadata = metadata_keys(record)
        record = {key: field for key, field in record.items() if key not in metadata}
        record = as_chat_record(self.columns.apply(value, record), self.template_args)
        conversation = without_tool_tags(to_conversation(record, origin))
        media = count_media(record)

        remarks = []
        if metadata and not self.columns.names_the_prompt:
            remarks.append(_METADATA.format(key=metadata[0]))
        if field := constraining_field(record):
            remarks.append(f"`{field}` holds the reply to a format, but the target writes its replies without it")
        # In a list of messages, such text is what a user has really sent.
        if first_present(record, *LIST_KEYS) is None and is_rendered(conversation.opening[-1].content):
            if self.asks_plain_text or not conversation.plain:
                raise Unusable(RENDERED)
            remarks.append("the text is already rendered, and is rendered again if the target is to answer it")
        return Row(without_placeholders(conversation, media), media, remarks)

    def is_record(self, value: object) -> bool:
        """Return whether a JSON value is meant as one record, even a faulty one, rather than wrapping many."""
        fields = as_record(value).values()
        try:
            self.read(value)
        except UnappliedField:  # pandas saves a table as an object of columns, each by the numbers of its rows
            return not all(isinstance(field, dict) and "0" in field for field in fields)
        except Unusable as error:
            return error.reason in (BLANK_PROMPT, RENDERED) or any(map(is_chat, fields))
        return True
