"""`eval.json`: an acceptance length with the conditions under which it holds, and all that was found beside it."""

from pathlib import Path
from typing import Literal, NamedTuple

from pydantic import BaseModel, Field, ValidationError

from drafthead.configs.methods import Method
from drafthead.configs.sections.eval import Drafts
from drafthead.configs.sections.export import Engine
from drafthead.configs.sections.target import GenerationSettings
from drafthead.errors import InputError
from drafthead.eval.acceptance.statistics import Acceptance, Gain
from drafthead.files import read_versioned
from drafthead.models.drafters.checkpoint import Drift

FORMAT_VERSION = 1
FILE_NAME = "eval.json"

Range = tuple[float, float]


def low_end(per_token: Range, end_to_end: Range) -> float:
    """Return the least speed-up that can be counted on, per token or end to end."""
    return min(per_token[0], end_to_end[0])


class ChainScore(Acceptance, frozen=True):
    depth: int
    beyond_trained: bool


class TreeScore(Acceptance, frozen=True):
    depth: int
    nodes: int
    paths: list[list[int]]
    over_chain: Gain  # of the same depth


class LookupScore(Acceptance, frozen=True):
    drafts_per_round: float
    drafter_gain: Gain


class Scores(Acceptance, frozen=True):
    """The headline score of one drafter on a set of replies, and the scores of the other ways to draft for them."""

    by_depth: list[ChainScore]
    trees: list[TreeScore]
    ngram: LookupScore
    gain: Gain | None = None  # over the first drafter of a comparison


class Load(BaseModel, frozen=True):
    concurrency: int
    per_token: list[float]  # this and the next three are for each depth, from 1
    per_token_range: list[Range]
    end_to_end: list[float]
    end_to_end_range: list[Range]
    best_depth: int
    ngram_per_token: float

    def pays(self, depth: int) -> bool:
        return low_end(self.per_token_range[depth - 1], self.end_to_end_range[depth - 1]) > 1


class Served(BaseModel, frozen=True):
    """The speed-up of what an export drafts. A setting or the engine may make that other than the best chain."""

    depth: int
    nodes: int | None  # none for a chain
    all_heads: bool  # the engine runs every head, so no setting gives another depth
    acceptance_length: float
    ci95: Range
    per_token: float
    per_token_range: Range
    end_to_end: float
    end_to_end_range: Range
    pays_at: list[int]  # those of the loads in `by_load` at which both low ends are above 1

    @property
    def low_end(self) -> float:
        return low_end(self.per_token_range, self.end_to_end_range)

    @property
    def pays(self) -> bool:
        return self.low_end > 1

    @property
    def shape(self) -> str:
        return f"a tree of {self.nodes}" if self.nodes else f"depth {self.depth}"


class Speedup(BaseModel, frozen=True):
    device: str
    engine: Engine | None  # none if drafthead's own decoder was timed
    estimated: bool  # and not timed
    error: float  # the share by which the true speed-up per token may be lower or higher
    concurrency: int  # at which the depth and the tree are chosen
    best_depth: int
    per_token: float
    per_token_range: Range
    end_to_end: float
    end_to_end_range: Range
    pays: bool  # even at the low end of both ranges
    pays_up_to: int | None  # the loads, of those in `by_load`, between which that depth stops paying
    stops_paying_at: int | None
    served: Served  # what the verdict is for
    by_load: list[Load]
    trees_per_token: list[float]  # for each of the evaluation's trees
    drafter_bytes: int
    drafter_kv_tokens: int  # what those bytes would hold of the target's KV cache
    kv_overhead: float  # the drafter's own cache, as a share of the target's

    @property
    def chosen_load(self) -> Load:
        return next(load for load in self.by_load if load.concurrency == self.concurrency)

    @property
    def serves_best_chain(self) -> bool:
        return self.served.nodes is None and self.served.depth == self.best_depth

    @property
    def where(self) -> str:
        kind = "an estimate" if self.estimated else "drafthead's own decoder, timed"
        return f"{self.device} ({kind})"

    def range_of(self, per_token: float) -> Range:
        return per_token * (1 - self.error), per_token * (1 + self.error)

    def with_range(self, per_token: float) -> str:
        return times(per_token, self.range_of(per_token))


def times(speedup: float, bounds: Range) -> str:
    return f"{speedup:.2f}x ({bounds[0]:.2f} to {bounds[1]:.2f})"


class Point(BaseModel, frozen=True):
    tokens: int  # seen so far, prompts and repeats included
    value: float


class Curve(BaseModel, frozen=True):
    loss: list[Point]
    acceptance_length: list[Point]  # on the validation prompts
    still_rising: bool | None  # unknown with too few points


class Sample(NamedTuple):
    label: str
    task: str
    question: str
    acceptance_length: float
    pieces: list[tuple[str, bool]]  # of the reply, each with whether it was drafted


class Evaluation(Scores, frozen=True):
    """Its own scores are those of all replies, which are the rounds that an engine would run."""

    depth: int
    tree: list[list[int]] | None  # if the figures above are a tree's
    drafts: Drafts
    mode: Literal["replay", "decode"]
    method: Method
    drafter: str  # its fingerprint
    target: str
    target_fingerprint: str | None
    prompt_set: str | None
    dtype: str
    generation: GenerationSettings
    max_new_tokens: int
    replies: int
    prompt_tokens: int  # of all replies together
    skipped_prompts: int  # too long for the target, or refused by its template
    looping_replies: int
    without_loops: Scores | None  # none if no reply loops
    trained_on_prompts: int | None  # how many of these prompts; none if that is unknown
    trained_tokens: int | None  # unknown for someone else's drafter
    trained_depth: int
    trained_length: int | None
    longest_context: int
    drift: Drift | None = None  # after joint training; `target` is then the original of what was run

    by_task: dict[str, Acceptance]
    by_style: dict[str, Acceptance]
    by_context: dict[str, Acceptance]
    by_turn: dict[str, Acceptance]
    distribution: list[float]  # the share of rounds that accept 0, 1, ... drafts
    per_prompt: list[float | None]  # none for a prompt without a round
    p5: float
    p50: float
    vocabulary_coverage: float
    trees_served: bool  # whether NxDI serves this drafter with a tree
    speedup: Speedup | None = None
    speedup_by_engine: dict[Engine, Speedup] = Field(default={})  # each on the hardware of its export's manifests
    training_curve: Curve | None = None
    samples: list[Sample] = Field(default=[], exclude=True)  # users' text, for the report alone
    key: str = ""  # set by `run`, to know whether this is still current

    @property
    def judged(self) -> Scores:
        """The scores that the speed-up, the verdict and the gate rest on."""
        return self.without_loops or self

    @property
    def shape(self) -> str:
        return f"a tree of {len(self.tree)}" if self.tree else f"a chain of {self.depth}"

    @property
    def fastest_tree(self) -> tuple[TreeScore, float] | None:
        """With its predicted speed-up. Of equals, the larger."""
        paced = zip(self.judged.trees, self.speedup.trees_per_token, strict=True) if self.speedup and self.trees else ()
        return max(paced, key=lambda pair: (pair[1], pair[0].nodes), default=None)

    @property
    def breakdowns(self) -> dict[str, dict[str, Acceptance]]:
        return {"task": self.by_task, "style": self.by_style, "context": self.by_context, "turn": self.by_turn}

    def as_json(self) -> dict[str, object]:
        return {"format_version": FORMAT_VERSION, **self.model_dump()}

    @staticmethod
    def load(folder: Path, drafter: str) -> "Evaluation | None":
        """That of the drafter with this fingerprint, or None if there is none to read: it can be measured again."""
        try:
            stored = read_versioned(folder / FILE_NAME, FORMAT_VERSION)
            found = [Evaluation.model_validate(entry) for entry in stored.get("drafters", [stored])]
        except (InputError, TypeError, ValidationError):
            return None
        return next((evaluation for evaluation in found if evaluation.drafter == drafter), None)
