"""The journal that the first release kept beside each shard that a server had begun."""

import json
from contextlib import suppress
from pathlib import Path

from drafthead.data.regenerate.local import Reply, Request
from drafthead.data.regenerate.store import Conditions
from drafthead.files import digest


class ShardJournal:
    """A shard's `.replies.jsonl`, whose keys hold the name of the server's model."""

    def __init__(self, path: Path | None, conditions: Conditions) -> None:
        model, generation, seed, stop_tokens = conditions
        self._conditions = digest([model, generation.model_dump(), seed, sorted(stop_tokens)])
        self._replies: dict[str, Reply] = {}
        for line in path.read_bytes().splitlines() if path and path.exists() else []:
            with suppress(ValueError, LookupError, TypeError):  # the line is torn, so its request is sent again
                entry = json.loads(line)
                self._replies[entry["key"]] = Reply(entry["tokens"], finished=entry["finished"], features=None)

    def find(self, request: Request) -> Reply | None:
        """Return the reply to this request, if there is one. It may be empty."""
        if not self._replies:
            return None
        return self._replies.get(digest([self._conditions, request.prompt, request.max_new_tokens]))
