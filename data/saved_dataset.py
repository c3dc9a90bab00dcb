"""Save a run's prepared conversations as a `datasets` dataset, to inspect them or to hand them on."""

import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from drafthead.data.context import RunContext
from drafthead.data.regenerate.jobs import ShardJob
from drafthead.data.regenerate.local import OnProgress, Reply, Request
from drafthead.data.regenerate.server import NO_REPLY
from drafthead.data.regenerate.turns import Dialogue, written_turns
from drafthead.data.shards import DataFolder, replies_in
from drafthead.data.splits.pool import Pool
from drafthead.errors import InputError
from drafthead.files import staged

Row = dict[str, Any]


def require_free(folder: Path) -> None:
    """Refuse a place for the dataset that holds anything, before the data is prepared."""
    if folder.is_file() or any(folder.glob("*")):
        raise InputError(f"{folder} is not empty", "Name a new folder for the dataset.")


def save_dataset(context: RunContext, pool: Pool, jobs: Sequence[ShardJob], folder: Path) -> None:
    """Write the splits `train` and `validation`, with one row for each conversation that is learnt from or scored."""
    import datasets  # type: ignore[import-untyped]

    text = datasets.Value("string")
    call = {"id": text, "type": text, "function": {"name": text, "arguments": text}}
    message = dict.fromkeys(("role", "content", "reasoning_content", "tool_call_id", "name"), text)
    message_features = message | {"tool_calls": datasets.List(call), "weight": datasets.Value("int8")}
    document = {"input_ids": datasets.List(datasets.Value("int32")), "loss_mask": datasets.List(datasets.Value("bool"))}
    features = datasets.Features(
        {"messages": datasets.List(message_features), "tools": text, "task": text, "sequences": datasets.List(document)}
    )
    with staged(folder) as partial, tempfile.TemporaryDirectory(dir=folder.resolve().parent) as scratch:
        splits = {}
        for split in DataFolder.SPLITS:
            if split_jobs := [job for job in jobs if job.measured == (split == "validation")]:
                path = str(Path(scratch, f"{split}.arrow"))
                with datasets.arrow_writer.ArrowWriter(features=features, path=path) as writer:
                    for job in split_jobs:
                        for row in _rows(context, pool, job):
                            writer.write(row)
                    writer.finalize()
                splits[split] = datasets.Dataset.from_file(path)
        datasets.DatasetDict(splits).save_to_disk(partial)


@dataclass(frozen=True)
class _ShardReplies:
    """A `ReplyGenerator` that answers with what a shard holds."""

    replies: dict[tuple[int, ...], Reply]  # by prompt

    def write(self, requests: Sequence[Request], advance: OnProgress) -> list[Reply]:
        return [self.replies.get(tuple(request.prompt), NO_REPLY) for request in requests]


def _rows(context: RunContext, pool: Pool, job: ShardJob) -> Iterator[Row]:
    """Go through a shard's conversations again, with the replies that it holds in the place of their answers."""
    chat = context.chat
    settings = context.recipe.data
    generator = None
    if settings.regenerate or job.measured:
        generator = _ShardReplies({tuple(prompt): reply for prompt, reply in replies_in(job.shard, chat.stop_tokens)})
    dialogues = [Dialogue(conversation, job.measured) for conversation in pool.read(job.indices)]
    for turn in written_turns(dialogues, chat, generator, settings, advance=lambda _: None):
        dialogues[turn.dialogue_index].add(turn.request.prompt, turn.reply)
    return (_row(dialogue) for dialogue in dialogues if dialogue.documents)


def _row(dialogue: Dialogue) -> Row:
    conversation = dialogue.conversation
    messages = [message.as_openai() | {"weight": 0 if message.context_only else None} for message in dialogue.messages]
    return {
        "messages": messages,
        "tools": conversation.tools or None,
        "task": conversation.task,
        "sequences": [
            {"input_ids": document.tokens.tolist(), "loss_mask": document.supervised.tolist()}
            for document in dialogue.documents
        ],
    }
