"""Read a source as a run would, for the reader's tests."""

from drafthead.configs.sections.data import SourceSettings
from drafthead.data.reader import stream_conversations
from drafthead.data.skipped import Skipped


def first_messages(path, skipped=None, max_unusable=0.05, **settings):
    """Return the text of each conversation's first message."""
    conversations = stream_conversations(SourceSettings(path=path, **settings), skipped or Skipped(), max_unusable)
    return [conversation.messages[0].content for conversation in conversations]
