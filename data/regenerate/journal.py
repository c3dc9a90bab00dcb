"""The replies of one author and sampling, by prompt. Each is stored as it arrives, so a killed run loses none.

A journal is a folder of files with one reply on each line. Every writer appends to a file of its own, and claims a
prompt before it answers it. So any number of processes may use one journal, and none writes what another does.
"""

import hashlib
import json
import re
import threading
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar
from uuid import uuid4

import numpy as np

from drafthead.data.claims import Claims
from drafthead.data.regenerate.local import Reply, Request
from drafthead.files import FORMAT_VERSION

# The author's id for replies that the target wrote, here or on a server and under any name.
TARGET_AUTHOR = "the target"
# The kinds of writers, each of which has a folder.
LOADED = "loaded"  # the target in this process
STATES_SERVER = "states-server"  # a server that gives the target's hidden states too
SERVED = "served"  # any other
WRITERS = (LOADED, STATES_SERVER, SERVED)
_LINE_START = re.compile(rb'\{"format_version":%d,"prompt":"([0-9a-f]+)"' % FORMAT_VERSION)

Key = TypeVar("Key")


class Triage(NamedTuple, Generic[Key]):
    """Some requests, by what is to become of each."""

    found: dict[Key, Reply]
    claimed: dict[Key, Request]  # the caller must `add` or `release` each
    busy: dict[Key, Request]  # another writer is answering them


class Journal:
    """Finds, claims and adds replies. Any thread may use it. Only the place of each reply is kept in memory."""

    def __init__(self, folder: Path, read_folders: Sequence[Path], claims: Claims, name: str) -> None:
        """Write to `folder`, and read all `read_folders`. Journals that have one `name` share their claims."""
        self.num_added = 0
        self.tokens_added = 0
        self._file = folder / f"{uuid4().hex}.jsonl"
        self._read_folders = read_folders
        self._claims = claims
        self._name = name
        self._places: dict[str, list[tuple[Path, int]]] = defaultdict(list)  # the file and offset, by prompt
        self._bytes_read: dict[Path, int] = defaultdict(int)
        self._lock = threading.Lock()

    def triage(self, requests: Mapping[Key, Request]) -> Triage[Key]:
        """Return the stored reply to each request, or else claim the request if no other writer has."""
        result: Triage[Key] = Triage({}, {}, {})
        with self._lock:
            for key, request in requests.items():
                if reply := self._find(request):
                    result.found[key] = reply
                elif self._claims.take(self._claim_name(request)):
                    result.claimed[key] = request
                else:
                    result.busy[key] = request
            if result.claimed:  # their earlier holders may have finished them since the last look
                self._read_new_lines()
            for key, request in list(result.claimed.items()):
                if reply := self._find(request):
                    result.found[key] = reply
                    self.release([result.claimed.pop(key)])
        return result

    def add(self, request: Request, reply: Reply, *, is_new: bool = True) -> None:
        """Append a reply at once, and give up the claim on its request. One that is not new is not counted."""
        with self._lock:
            self._file.parent.mkdir(parents=True, exist_ok=True)
            with self._file.open("a", encoding="utf-8") as file:
                file.write(journal_line(request.prompt, reply, request.max_new_tokens))
            if is_new:
                self.num_added += 1
                self.tokens_added += len(reply.tokens)
        self.release([request])

    def release(self, requests: Iterable[Request]) -> None:
        """Give up the claims on these requests, so that another writer may answer them."""
        for request in requests:
            self._claims.release(self._claim_name(request))

    def _claim_name(self, request: Request) -> str:
        return f"{self._name} {_prompt_key(request.prompt)}"

    def _find(self, request: Request) -> Reply | None:
        """Return the stored reply. One that was written under another length limit serves unless that cut it sooner."""
        limit = request.max_new_tokens
        for path, offset in self._places.get(_prompt_key(request.prompt), ()):
            if request.measured and path.parent.name != self._file.parent.name:
                continue  # acceptance is exact only on the very tokens that this run's target would write
            # A line that is damaged or gone counts as missing, so its reply is written again.
            with suppress(ValueError, LookupError, TypeError, FileNotFoundError), path.open("rb") as file:
                file.seek(offset)
                entry = json.loads(file.readline())
                tokens = entry["tokens"]
                if entry["finished"] or entry["limit"] >= limit:
                    return Reply(tokens[:limit], finished=entry["finished"] and len(tokens) <= limit, features=None)
        return None

    def _read_new_lines(self) -> None:
        for folder in self._read_folders:
            for path in sorted(folder.glob("*.jsonl")):
                if path.stat().st_size > self._bytes_read[path]:
                    self._read_end_of(path)

    def _read_end_of(self, path: Path) -> None:
        with path.open("rb") as file:
            file.seek(self._bytes_read[path])
            for line in file:
                if not line.endswith(b"\n"):  # it is still being written, or a kill has torn it
                    break
                if match := _LINE_START.match(line):
                    self._places[match[1].decode()].append((path, self._bytes_read[path]))
                self._bytes_read[path] += len(line)


def journal_line(prompt: Sequence[int], reply: Reply, limit: int) -> str:
    """Return the line that stores a reply which might have had `limit` tokens. It holds only a hash of the prompt."""
    entry = {"prompt": _prompt_key(prompt), "limit": limit, "finished": reply.finished, "tokens": reply.tokens}
    return json.dumps({"format_version": FORMAT_VERSION, **entry}, separators=(",", ":")) + "\n"


def _prompt_key(prompt: Sequence[int]) -> str:
    return hashlib.sha256(np.asarray(prompt, dtype="<i4").tobytes()).hexdigest()[:32]
