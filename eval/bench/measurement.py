"""What one server was asked and what it did: all that a comparison needs, and so all that a saved result holds."""

import json
import math
import random
from pathlib import Path
from typing import Annotated, Self

from pydantic import Field, JsonValue, ValidationError, model_validator

from drafthead.configs.sections.base import Amount, Count, Natural, Positive, Section
from drafthead.configs.sections.target import GenerationSettings
from drafthead.data.chat.conversation import Conversation
from drafthead.data.chat.tool_calls import has_result, with_ids
from drafthead.errors import InputError
from drafthead.files import read_versioned, write_text

FORMAT_VERSION = 1
SIDES = ("baseline", "candidate")
WAVES = 4  # requests a connection in each repeat, so that most of them run at the full load
LEAST_REQUESTS = 8  # in each repeat, so that the fewest repeats still give a p95


class Prompt(Section):
    task: str
    messages: list[dict[str, JsonValue]]
    tools: tuple[JsonValue, ...] = ()

    @staticmethod
    def of(conversation: Conversation) -> "Prompt":
        """All before the first answer that no logged tool result answers."""
        messages = with_ids(conversation.messages)  # a server refuses calls and results without them
        end = next(i for i in conversation.answer_indices if not has_result(messages, i))
        records = [message.as_openai() for message in messages[:end]]
        return Prompt(task=conversation.task, messages=records, tools=json.loads(conversation.tools or "[]"))


class Workload(Section):
    """What two sides must share to be compared."""

    prompts: Annotated[list[Prompt], Field(min_length=1)]
    generation: GenerationSettings = GenerationSettings()
    max_new_tokens: Count = 128
    concurrency: list[Count] = Field([1, 8, 32], min_length=1)
    repeats: Annotated[int, Field(ge=3)] = 6  # before the first look at the result: a load may get more

    @property
    def greedy(self) -> bool:
        return not self.generation.temperature

    def order(self, concurrency: int, repeat: int) -> list[int]:
        """The prompts of one repeat: whole passes over all of them, shuffled alike for both sides."""
        count, shuffler = len(self.prompts), random.Random(repeat)
        passes = math.ceil(max(WAVES * concurrency, LEAST_REQUESTS) / count)
        return [index for _ in range(passes) for index in shuffler.sample(range(count), count)]


class Reply(Section):
    """Times are in seconds since the request was sent."""

    prompt: Natural
    error: str | None = None  # its kind, never the server's words
    text: str = ""
    chunks: tuple[Amount, ...] = ()  # those that held text
    finished: Amount = 0.0  # the chunk that said so: a last token may have no text
    prompt_tokens: Natural | None = None
    tokens: Natural | None = None


class EngineUse(Section):
    """By how much the engine's counters rose. None is what it does not publish."""

    rounds: Amount | None = None
    accepted: Amount | None = None
    queue_seconds: Amount | None = None
    queued: Amount | None = None
    preemptions: Amount | None = None
    kv_cache_peak: Amount | None = None


class Repeat(Section):
    replies: Annotated[list[Reply], Field(min_length=1)]
    seconds: Positive
    client_lag: Amount = 0.0  # by how many seconds the client itself was late, on average
    engine: EngineUse = EngineUse()


class Measurement(Section):
    session: str  # shared by two sides that took turns
    url: str
    model: str | None
    workload: Workload
    loads: list[list[Repeat]]  # by concurrency

    @property
    def replies(self) -> list[Reply]:
        return [reply for load in self.loads for repeat in load for reply in repeat.replies]

    def repeats_at(self, concurrency: int) -> list[Repeat]:
        return self.loads[self.workload.concurrency.index(concurrency)]

    @model_validator(mode="after")
    def _whole(self) -> Self:
        if len(self.loads) != len(self.workload.concurrency) or min(map(len, self.loads)) < self.workload.repeats:
            raise ValueError("a load or a repeat is missing")
        if max(reply.prompt for reply in self.replies) >= len(self.workload.prompts):
            raise ValueError("a prompt is missing")
        return self

    def save(self, path: Path) -> None:
        write_text(path, json.dumps({"format_version": FORMAT_VERSION, **self.model_dump()}) + "\n")

    @staticmethod
    def load(path: Path) -> "Measurement":
        cure = "Name a baseline.json or candidate.json that `drafthead bench --output` wrote, or measure again."
        try:
            return Measurement.model_validate(read_versioned(path, FORMAT_VERSION))
        except InputError as error:
            raise InputError(error.cause, cure) from None
        except ValidationError as error:
            problem = error.errors()[0]
            where = ".".join(map(str, problem["loc"])) or "contents"
            raise InputError(f"{path} is not a saved side ({where}: {problem['msg']})", cure) from None


def require_same(ours: Workload, theirs: Workload, who: str) -> None:
    for key, value in ours:
        if value != (other := getattr(theirs, key)):
            values = "" if key == "prompts" else f" ({value} against {other})"
            raise InputError(
                f"{who} differ in {key}{values}, so they cannot be compared",
                "Measure both sides alike. Beside a saved result, an option that is left out takes the saved value.",
            )
