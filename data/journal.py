"""A server's replies, kept as they arrive, so that a killed run asks for none of them again."""

import json
from contextlib import suppress
from pathlib import Path

from drafthead.data.generation import Reply
from drafthead.files import FORMAT_VERSION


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
