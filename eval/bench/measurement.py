"""What one server was asked and what it did: all that a comparison needs, and so all that a saved side holds."""

import json
import math
import random
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Self

from pydantic import Field, JsonValue, ValidationError, model_validator

from drafthead.configs.sections.base import Amount, Count, Natural, Positive, Section
from drafthead.configs.sections.target import GenerationSettings
from drafthead.data.chat.conversation import Conversation
from drafthead.data.chat.tool_calls import has_result, with_ids
from drafthead.errors import InputError
from drafthead.files import FORMAT_VERSION, read_versioned, write_text

SIDES = ("baseline", "candidate")
REQUESTS_PER_CONNECTION = 4  # in each repeat, so that most requests run at the full load
MIN_REQUESTS = 8  # in each repeat, so that the fewest repeats still give a p95


class ChatPrompt(Section):
    """The messages and tools of one chat request, in OpenAI's format."""

    task: str
    messages: list[dict[str, JsonValue]]
    tools: tuple[JsonValue, ...] = ()

    @staticmethod
    def from_conversation(conversation: Conversation) -> "ChatPrompt":
        """Return all of a conversation before its first answer that is not followed by a logged tool result."""
        messages = with_ids(conversation.messages)  # a server refuses calls and results without them
        end = next(index for index in conversation.answer_indices if not has_result(messages, index))
        return ChatPrompt(
            task=conversation.task,
            messages=[message.as_openai() for message in messages[:end]],
            tools=json.loads(conversation.tools or "[]"),
        )


class BenchWorkload(Section):
    """The prompts, sampling and loads of a test. Two sides must share all of them to be compared."""

    prompts: Annotated[list[ChatPrompt], Field(min_length=1)]
    generation: GenerationSettings = GenerationSettings()
    max_new_tokens: Count = 128
    concurrency: list[Count] = Field([1, 8, 32], min_length=1)
    repeats: Annotated[int, Field(ge=3)] = 6  # before the first look at the result: a load may get more

    @property
    def is_greedy(self) -> bool:
        """Whether replies are decoded without sampling."""
        return not self.generation.temperature

    def request_order(self, concurrency: int, repeat_index: int) -> list[int]:
        """Return the prompt indices of one repeat: whole passes over all prompts, shuffled alike for both sides."""
        num_prompts = len(self.prompts)
        min_requests = max(REQUESTS_PER_CONNECTION * concurrency, MIN_REQUESTS)
        rng = random.Random(repeat_index)
        order = []
        for _ in range(math.ceil(min_requests / num_prompts)):
            order += rng.sample(range(num_prompts), num_prompts)
        return order


class TimedReply(Section):
    """The result of one request. Times are in seconds since the request was sent."""

    prompt: Natural  # the index in the workload's prompts
    error: str | None = None  # the kind of failure, never the server's words
    text: str = ""
    chunks: tuple[Amount, ...] = ()  # when each chunk with text arrived
    finished: Amount = 0.0  # when the chunk with the finish reason arrived, as a last token may have no text
    prompt_tokens: Natural | None = None  # this and the next are None if the server sent no `usage`
    tokens: Natural | None = None


class EngineCounters(Section):
    """By how much the engine's counters rose during a repeat. A counter that it does not publish is None."""

    rounds: Amount | None = None
    drafted: Amount | None = None
    accepted: Amount | None = None
    queue_seconds: Amount | None = None
    queued: Amount | None = None
    preemptions: Amount | None = None
    kv_cache_peak: Amount | None = None


class Repeat(Section):
    """One uninterrupted stretch of requests to one side at one load."""

    replies: Annotated[list[TimedReply], Field(min_length=1)]
    seconds: Positive
    client_lag: Amount = 0.0  # by how many seconds the client itself was late, on average
    engine: EngineCounters = EngineCounters()


class SideMeasurement(Section):
    """Every repeat that one server was put through. It is saved as `baseline.json` or `candidate.json`."""

    session: str  # shared by two sides that took turns
    url: str
    model: str | None
    workload: BenchWorkload
    loads: list[list[Repeat]]  # the repeats at each of `workload.concurrency`

    @property
    def replies(self) -> list[TimedReply]:
        """The replies of every repeat at every load."""
        return [reply for repeats in self.loads for reply in replies_of(repeats)]

    def repeats_at(self, concurrency: int) -> list[Repeat]:
        """Return the repeats of one load."""
        return self.loads[self.workload.concurrency.index(concurrency)]

    @model_validator(mode="after")
    def _require_complete(self) -> Self:
        has_every_load = len(self.loads) == len(self.workload.concurrency)
        if not has_every_load or any(len(repeats) < self.workload.repeats for repeats in self.loads):
            raise ValueError("a load or a repeat is missing")
        if any(reply.prompt >= len(self.workload.prompts) for reply in self.replies):
            raise ValueError("a prompt is missing")
        return self

    def save(self, path: Path) -> None:
        """Write the side as JSON, without indentation, as it holds the time of every chunk."""
        write_text(path, json.dumps({"format_version": FORMAT_VERSION, **self.model_dump()}) + "\n")

    @staticmethod
    def load(path: Path) -> "SideMeasurement":
        """Read a side that `save` wrote, and refuse any other file."""
        cure = "Name a baseline.json or candidate.json that `drafthead bench --output` wrote, or measure again."
        try:
            return SideMeasurement.model_validate(read_versioned(path))
        except InputError as error:
            raise InputError(error.cause, cure) from None
        except ValidationError as error:
            problem = error.errors()[0]
            key = ".".join(map(str, problem["loc"])) or "contents"
            raise InputError(f"{path} is not a saved side ({key}: {problem['msg']})", cure) from None


Sides = dict[str, SideMeasurement]  # by the side's name


def replies_of(repeats: Iterable[Repeat]) -> list[TimedReply]:
    """Return the replies of several repeats as one list."""
    return [reply for repeat in repeats for reply in repeat.replies]


def successful(replies: Iterable[TimedReply]) -> list[TimedReply]:
    """Return the replies whose requests did not fail."""
    return [reply for reply in replies if not reply.error]


def require_same_workload(first: BenchWorkload, second: BenchWorkload, subject: str) -> None:
    """Refuse two workloads that differ. `subject` names them in the message, as in "The two sides"."""
    for key, value in first:
        other_value = getattr(second, key)
        if value != other_value:
            values = "" if key == "prompts" else f" ({value} against {other_value})"
            raise InputError(
                f"{subject} differ in {key}{values}, so they cannot be compared",
                "Measure both sides alike. Beside a saved result, an option that is left out takes the saved value.",
            )
