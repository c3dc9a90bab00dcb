"""Save a run's prepared conversations as a `datasets` dataset, to inspect them or to hand them on."""

import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from drafthead.configs.schema import Recipe
from drafthead.data.context import RunContext
from drafthead.data.regenerate.jobs import ShardJob
from drafthead.data.regenerate.local import OnProgress, Reply, Request
from drafthead.data.regenerate.turns import Dialogue, answer_conversations
from drafthead.data.shards import DataFolder, replies_in
from drafthead.data.splits.pool import Pool
from drafthead.errors import InputError
from drafthead.files import staged, user_path
from drafthead.run_dir import RunFolder

Row = dict[str, Any]


def require_free(recipe: Recipe, folder: Path) -> None:
    """Refuse a place for the dataset that holds anything, or that will once the recipe's data is prepared."""
    run = RunFolder(recipe.output)
    place = folder.resolve()
    in_use = [path.resolve() for path in (*run.parts(), user_path(recipe.data.folder or run.data))]
    if any(path.is_relative_to(place) or place.is_relative_to(path) for path in in_use):
        raise InputError(f"The run keeps its own files in {folder}", "Name a new folder for the dataset.")
    if folder.is_file() or any(folder.glob("*")):
        raise InputError(f"{folder} is not empty", "Name a new folder for the dataset.")


def save_dataset(context: RunContext, pool: Pool, jobs: Sequence[ShardJob], folder: Path) -> None:
    """Write the splits `train` and `validation`, with one row for each conversation that is learnt from or scored."""
    import datasets  # type: ignore[import-untyped]

    require_free(context.recipe, folder)  # again, as the data may have taken days
    text = datasets.Value("string")
    call = {"id": text, "type": text, "function": {"name": text, "arguments": text}}
    message = dict.fromkeys(("role", "content", "reasoning_content", "tool_call_id", "name"), text)
    message_features = message | {"tool_calls": datasets.List(call), "weight": datasets.Value("int8")}
    document = {"input_ids": datasets.List(datasets.Value("int32")), "loss_mask": datasets.List(datasets.Value("bool"))}
    features = datasets.Features(
        {
            "messages": datasets.List(message_features),
            "tools": text,
            "task": text,
            "cut_replies": datasets.Value("int32"),
            "sequences": datasets.List(document),
        }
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
    empty: Reply  # a shard does not hold a reply that is only its stop token

    def write(self, requests: Sequence[Request], advance: OnProgress) -> list[Reply]:
        return [self.replies.get(tuple(request.prompt), self.empty) for request in requests]


def _rows(context: RunContext, pool: Pool, job: ShardJob) -> Iterator[Row]:
    """Go through a shard's conversations again, with the replies that it holds in the place of their answers."""
    chat = context.chat
    settings = context.recipe.data
    generator = None
    if settings.regenerate or job.measured:
        replies = {tuple(prompt): reply for prompt, reply in replies_in(job.shard, chat.stop_tokens)}
        generator = _ShardReplies(replies, empty=Reply(sorted(chat.stop_tokens)[:1], finished=True, features=None))
    conversations = pool.read(job.indices)
    dialogues = answer_conversations(conversations, chat, generator, settings, lambda _: None, measured=job.measured)
    return (_row(dialogue) for dialogue in dialogues if dialogue.documents)


def _row(dialogue: Dialogue) -> Row:
    conversation = dialogue.conversation
    messages = [message.as_openai() | {"weight": 0 if message.context_only else None} for message in dialogue.messages]
    return {
        "messages": messages,
        "tools": conversation.tools or None,
        "task": conversation.task,
        "cut_replies": dialogue.cut_replies,
        "sequences": [
            {"input_ids": document.tokens.tolist(), "loss_mask": document.supervised.tolist()}
            for document in dialogue.documents
        ],
    }
