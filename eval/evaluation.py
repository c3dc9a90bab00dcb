"""The evaluation stage: the target answers the prompts, and the drafter is scored on those answers."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Literal

from accelerate.utils import gather_object
from pydantic import ValidationError

from drafthead.configs.schema import MAX_DEPTH, GenerationSettings
from drafthead.data.chat import Chat
from drafthead.data.conversation import Conversation
from drafthead.data.generation import Request, Writer
from drafthead.errors import InputError
from drafthead.eval import decoder
from drafthead.eval.acceptance import Acceptance, summarize
from drafthead.eval.replay import Rounds, replay
from drafthead.files import read_versioned, write_json
from drafthead.models.batch import Document, pack
from drafthead.models.device import process
from drafthead.models.drafter import Drafter
from drafthead.models.target import Target
from drafthead.models.trained import Drift, TrainedDrafter
from drafthead.progress import SILENT, Progress

FORMAT_VERSION = 1
FILE_NAME = "eval.json"


class Evaluation(Acceptance, frozen=True):
    """An acceptance length with the conditions under which it holds."""

    depth: int
    by_task: dict[str, Acceptance]
    mode: Literal["replay", "decode"]
    method: str
    drafter: str  # its fingerprint
    target: str
    prompt_set: str | None
    dtype: str
    generation: GenerationSettings
    max_new_tokens: int
    skipped_prompts: int  # too long for the target
    trained_tokens: int | None  # unknown for someone else's drafter
    drift: Drift | None = None  # after joint training; `target` is then the original of what was run
    key: str = ""  # set by `run`, to know whether this is still current

    def as_json(self) -> dict[str, object]:
        return {"format_version": FORMAT_VERSION, **self.model_dump()}

    def save(self, folder: Path) -> None:
        write_json(folder / FILE_NAME, self.as_json())

    @staticmethod
    def load(folder: Path) -> "Evaluation | None":
        """None if it is missing or unreadable: it can always be measured again."""
        try:
            return Evaluation.model_validate(read_versioned(folder / FILE_NAME, FORMAT_VERSION))
        except (InputError, ValidationError):
            return None


def evaluate(
    drafter: TrainedDrafter,
    target: Target,
    prompts: Sequence[Conversation],
    *,
    depth: int | None = None,
    generation: GenerationSettings | None = None,
    max_new_tokens: int = 128,
    decode: bool = False,
    prompt_set: str | None = None,
    progress: Progress = SILENT,
) -> Evaluation:
    """Score the first answer of each conversation. Depth and sampling default to the drafter's own.

    `prompt_set` names the prompts in the result.
    """
    network, generation = drafter.network, generation or drafter.record.generation
    depth = checked_depth(network, depth)
    if warning := drafter.attach(target):
        progress.note(warning)
    chat = Chat(target, generation)
    asked = [(prompt.task, request_for(prompt, chat, target, max_new_tokens)) for prompt in prompts]
    fitting = [(task, request) for task, request in asked if request.max_new_tokens > 1]
    if not fitting:
        raise InputError(f"No prompt fits the target's {target.max_positions} positions", "Give shorter ones.")
    if len(fitting) < len(asked):
        progress.note(f"{len(asked) - len(fitting)} prompts are too long for the target and were left out.")
    with (
        process().split_between_processes([request for _, request in fitting]) as own,
        progress.task("Evaluating", len(own)) as advance,
    ):
        score = _by_decoding if decode else _by_replay
        rounds = gather_object(score(target, network, own, depth, generation, lambda done: advance(done, "")))
    tasks: dict[str, list[Rounds]] = {}
    for (task, _), accepted in zip(fitting, rounds, strict=True):
        tasks.setdefault(task, []).append(accepted)
    return Evaluation(
        **summarize(rounds, depth).model_dump(),
        depth=depth,
        by_task={task: summarize(found, depth) for task, found in sorted(tasks.items())},
        mode="decode" if decode else "replay",
        method=network.config.method,
        drafter=drafter.fingerprint,
        target=target.identity.model,
        prompt_set=prompt_set,
        dtype=str(target.model.dtype).removeprefix("torch."),
        generation=generation,
        max_new_tokens=max_new_tokens,
        skipped_prompts=len(asked) - len(fitting),
        trained_tokens=drafter.training.supervised_tokens if drafter.record.training else None,
        drift=drafter.drift,
    )


def checked_depth(drafter: Drafter, depth: int | None) -> int:
    deepest = drafter.config.depth if drafter.fixed_depth else MAX_DEPTH
    if depth is not None and not 1 <= depth <= deepest:
        raise InputError(
            f"This {drafter.config.method} drafter cannot draft to depth {depth}", f"Choose 1 to {deepest}."
        )
    return depth or drafter.config.depth


def request_for(prompt: Conversation, chat: Chat, target: Target, max_new_tokens: int) -> Request:
    tokens = chat.prompt(prompt.opening)
    return Request(tokens, min(max_new_tokens, target.max_positions - len(tokens)))


def _by_replay(
    target: Target,
    drafter: Drafter,
    requests: Sequence[Request],
    depth: int,
    generation: GenerationSettings,
    advance: Callable[[float], None],
) -> list[Rounds]:
    writer, rounds = Writer(target, generation, taps=drafter.config.taps), []
    for start in range(0, len(requests), writer.batch_size):  # bounds the features held at once
        group = requests[start : start + writer.batch_size]
        for request, reply in zip(group, writer.write(group, advance), strict=True):
            assert reply.features is not None
            document = Document.of_reply(request.prompt, reply.tokens)
            rounds += replay(drafter, pack([document], [reply.features], depth, target.device))
    return rounds


def _by_decoding(
    target: Target,
    drafter: Drafter,
    requests: Sequence[Request],
    depth: int,
    generation: GenerationSettings,
    advance: Callable[[float], None],
) -> list[Rounds]:
    rounds = []
    for request in requests:
        _prefill, *emitted = decoder.decode(target, drafter, request, depth, generation)
        rounds.append([len(tokens) - 1 for tokens in emitted])
        advance(1)
    return rounds
