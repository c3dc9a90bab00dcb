"""A server's replies, kept as they arrive, so that a killed run asks for none of them again."""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from drafthead.configs.sections.target import GenerationSettings
from drafthead.data.regenerate.local import LocalGenerator, Reply, Request
from drafthead.files import FORMAT_VERSION, digest

TARGET = "the target"  # as an author


def reply_keys(
    requests: Sequence[Request], author: str, generation: GenerationSettings, seed: int, stop_tokens: frozenset[int]
) -> list[str]:
    """Return for each request a digest of all that its reply depends on."""
    terms = digest([author, generation.model_dump(), seed, sorted(stop_tokens)])
    return [digest([terms, request.prompt, request.max_new_tokens]) for request in requests]


class Journal:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.replies: dict[str, Reply] = {}
        path.parent.mkdir(parents=True, exist_ok=True)
        for line in path.read_bytes().splitlines() if path.exists() else ():
            with suppress(ValueError, LookupError, TypeError):  # a torn line: its request is sent again
                entry = json.loads(line)
                if entry["format_version"] == FORMAT_VERSION:
                    self.replies[entry["key"]] = Reply(entry["tokens"], entry["finished"], None)

    def add(self, key: str, reply: Reply) -> None:
        entry = {"format_version": FORMAT_VERSION, "key": key, "finished": reply.finished, "tokens": reply.tokens}
        with self.path.open("a", encoding="utf-8") as file:
            file.write("\n" + json.dumps(entry, separators=(",", ":")))  # the break first, to close a torn line
        self.replies[key] = reply


@dataclass(frozen=True)
class JournaledGenerator:
    """The loaded target takes over a shard that a server began for it, and writes only what the journal lacks."""

    writer: LocalGenerator
    journal: Journal

    def write(self, requests: Sequence[Request], advance: Callable[[float], None]) -> list[Reply]:
        writer, journalled = self.writer, self.journal.replies
        keys = reply_keys(requests, TARGET, writer.settings, writer.seed, writer.target.stop_tokens)
        missing = {key: request for key, request in zip(keys, requests, strict=True) if key not in journalled}
        for key, reply in zip(missing, writer.write(list(missing.values()), advance), strict=True):
            self.journal.add(key, reply)
        advance(len(keys) - len(missing))
        return [journalled[key] for key in keys]
