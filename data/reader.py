"""Read files of prompts or conversations."""

from collections import Counter
from pathlib import Path

from drafthead.data.conversation import Conversation
from drafthead.data.layouts import LayoutError, to_conversation
from drafthead.data.records import read_records
from drafthead.errors import InputError
from drafthead.files import user_path

SEED_PROMPTS = Path(__file__).parent / "prompts" / "seeds.jsonl"
EVALUATION_PROMPTS = Path(__file__).parent / "prompts" / "evaluation.jsonl"


def read_conversations(path: str | Path, skipped: Counter[str] | None = None) -> list[Conversation]:
    """Read a JSON or JSONL file. Records with a blank prompt are left out, and counted in `skipped`."""
    path, conversations = user_path(path), []
    for line, record in read_records(path):
        try:
            conversation = to_conversation(record)
        except LayoutError as error:
            raise InputError(f"{path}, line {line}: {error.args[0]}", error.args[1]) from None
        if conversation:
            conversations.append(conversation)
        elif skipped is not None:
            skipped["blank prompt"] += 1
    if not conversations:
        raise InputError(f"{path} holds no prompt", "Give a JSON or JSONL file with at least one.")
    return conversations
