"""The contents of `eval.json`: the acceptance lengths, the conditions under which they hold, and the speed-ups."""

from collections.abc import Collection
from pathlib import Path
from typing import Literal, NamedTuple

from pydantic import BaseModel, Field, ValidationError

from drafthead.configs.sections.eval import Drafts
from drafthead.configs.sections.target import GenerationSettings
from drafthead.errors import InputError
from drafthead.eval.acceptance.statistics import Acceptance, Gain
from drafthead.files import FORMAT_VERSION, read_versioned
from drafthead.models.costs.speedup import Speedup, fastest_tree_index
from drafthead.models.drafters.checkpoint import Drift

FILE_NAME = "eval.json"

# A token is of the first of these kinds that applies. docs/evaluation.md defines them.
TokenKind = Literal["outside_vocabulary", "copy", "long_context", "other"]


class ChainScore(Acceptance, frozen=True):
    """The acceptance of a chain of one depth."""

    depth: int
    beyond_trained: bool


class TreeScore(Acceptance, frozen=True):
    """The acceptance of one searched tree."""

    depth: int
    nodes: int
    paths: list[list[int]]
    over_chain: Gain  # over the chain of the same depth


class NgramScore(Acceptance, frozen=True):
    """The acceptance of n-gram lookup, the baseline that needs no training."""

    drafts_per_round: float
    drafter_gain: Gain  # of the drafter over n-gram lookup


class Scores(Acceptance, frozen=True):
    """The headline score of one drafter on a set of replies, and the scores of the other ways to draft for them."""

    by_depth: list[ChainScore]
    trees: list[TreeScore]
    ngram: NgramScore
    gain: Gain | None = None  # over the first drafter of a comparison


class Rejections(BaseModel, frozen=True):
    """How many drafts the target verified where it wrote one kind of token, and how many of those it rejected."""

    verified: int
    rejected: int


class CurvePoint(BaseModel, frozen=True):
    """A metric's value at one moment of training."""

    tokens: int  # seen so far, prompts and repeats included
    value: float


class TrainingCurve(BaseModel, frozen=True):
    """How the loss and the validation acceptance length changed during training."""

    loss: list[CurvePoint]
    acceptance_length: list[CurvePoint]  # on the validation prompts
    still_rising: bool | None  # None if there are too few points to tell


class TextPiece(NamedTuple):
    """A stretch of a reply's text that is made either of accepted drafts or of the target's own token."""

    text: str
    drafted: bool


class SampleReply(NamedTuple):
    """A reply that the report quotes, with its accepted drafts marked."""

    label: str  # "Best", "Typical" or "Worst"
    task: str
    question: str
    acceptance_length: float
    pieces: list[TextPiece]


class Evaluation(Scores, frozen=True):
    """All that was measured and predicted for one drafter. docs/evaluation.md explains each key.

    The inherited scores cover all replies, as an engine's counters would. `judged` leaves out those that loop.
    """

    depth: int
    tree: list[list[int]] | None  # the paths, if the headline score is a tree's
    drafts: Drafts
    mode: Literal["replay", "decode"]
    method: str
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
    without_loops: Scores | None  # None if no reply loops
    trained_on_prompts: int | None  # how many of these prompts it was trained on; None if that is unknown
    trained_tokens: int | None  # None for someone else's drafter
    trained_depth: int
    depths_interact: bool = False  # a shallower chain is not the start of a deeper one, and has a pass of its own
    trained_length: int | None
    longest_context: int
    drift: Drift | None = None  # after joint training; `target` then names the model without the adapter

    by_task: dict[str, Acceptance]
    by_style: dict[str, Acceptance]
    by_context: dict[str, Acceptance]
    by_turn: dict[str, Acceptance]
    distribution: list[float]  # the share of rounds that accept 0, 1, ... drafts
    per_prompt: list[float | None]  # None for a prompt without a round
    p5: float
    p50: float
    vocabulary_coverage: float
    rejections: dict[TokenKind, Rejections] = Field(default={})  # of a chain, on the replies that do not loop
    trees_served: bool  # whether any engine serves this drafter with a tree
    tree_engines: list[str] = Field(default=[])  # those that do, whether or not they were chosen
    speedup: Speedup | None = None
    speedup_by_engine: dict[str, Speedup] = Field(default={})  # each on the hardware of that engine's manifests
    engine_refusal: str | None = None  # why the engine of `speedup` cannot serve this drafter, if it cannot
    training_curve: TrainingCurve | None = None
    samples: list[SampleReply] = Field(default=[], exclude=True)  # users' text, so only the report gets it
    key: str = ""  # a digest of its inputs, by which `drafthead run` knows whether it is still current

    @property
    def judged(self) -> Scores:
        """The scores that the speed-up, the verdict and --min-acceptance rest on: those of the replies with no loop."""
        return self.without_loops or self

    @property
    def drafts_label(self) -> str:
        """What the headline score drafts, in words: "a tree of 15" or "a chain of 3"."""
        return f"a tree of {len(self.tree)}" if self.tree else f"a chain of {self.depth}"

    @property
    def fastest_tree(self) -> tuple[TreeScore, float] | None:
        """The tree that is predicted to be fastest and its speed-up per token, or None without trees or prediction."""
        if self.speedup is None or not self.trees:
            return None
        trees = self.judged.trees
        speedups = self.speedup.trees_per_token
        index = fastest_tree_index(speedups, [tree.nodes for tree in trees])
        return trees[index], speedups[index]

    @property
    def breakdowns(self) -> dict[str, dict[str, Acceptance]]:
        """The scores of groups of replies, by what they are grouped by."""
        return {"task": self.by_task, "style": self.by_style, "context": self.by_context, "turn": self.by_turn}

    def as_json(self) -> dict[str, object]:
        """Return the contents of `eval.json` for this drafter alone."""
        return {"format_version": FORMAT_VERSION, **self.model_dump()}

    @staticmethod
    def load(folder: Path, fingerprints: Collection[str]) -> "Evaluation | None":
        """Return the evaluation that `folder` holds of the drafter with these fingerprints, or None.

        A missing or damaged file is no error, because an evaluation can be run again.
        """
        try:
            stored = read_versioned(folder / FILE_NAME)
            entries = stored.get("drafters", [stored])
            evaluations = [Evaluation.model_validate(entry) for entry in entries]
        except (InputError, TypeError, ValidationError):
            return None
        return next((evaluation for evaluation in evaluations if evaluation.drafter in fingerprints), None)
