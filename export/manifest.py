"""`drafthead.json`: what an export is, so that it can be reopened, and later changes to it told."""

from pathlib import Path

from pydantic import BaseModel

from drafthead.configs.engines import Drafting
from drafthead.configs.sections.base import Depth
from drafthead.configs.sections.eval import Drafts
from drafthead.configs.sections.export import Engine, ExportSettings
from drafthead.configs.sections.target import GenerationSettings
from drafthead.files import write_json
from drafthead.models.drafters.base import DrafterConfig
from drafthead.models.drafters.checkpoint import FORMAT_VERSION, Record, read_model
from drafthead.models.files.hub import Repository

MANIFEST = "drafthead.json"


class Score(BaseModel, frozen=True):
    acceptance_length: float
    ci95: tuple[float, float]
    depth: int
    per_depth: list[float]
    paths: list[list[int]] | None = None  # of a tree


class Prediction(BaseModel, frozen=True):
    words: str
    pays: bool  # even at the low end, per token and end to end


class Measurement(BaseModel, frozen=True):
    """The part of an evaluation that decides what is served, and goes on the model card."""

    chains: list[Score]  # from depth 1
    tree: Score | None  # the one that is predicted to be fastest; with no prediction, the smallest
    best_depth: Depth | None
    prediction: str | None  # the speed-up at that depth, in words
    tree_prediction: str | None  # unless the best chain is predicted to be faster
    drafts: Drafts
    prompts: int
    prompt_set: str | None
    max_new_tokens: int
    target: str
    dtype: str
    generation: GenerationSettings
    trained_on_prompts: int | None = None  # how many of the evaluation's prompts; none if that is unknown
    looping_replies: int = 0  # left out of the figures
    pays: bool | None = None  # whether the low end of the prediction beats plain decoding
    chain_predictions: list[Prediction] = []  # from depth 1
    heads_prediction: Prediction | None = None  # for an engine that runs all of Medusa's heads, as a tree
    target_fingerprint: str | None = None  # of the weights that it was measured with

    def prediction_for(self, drafting: Drafting) -> Prediction | None:
        """Return the prediction for what is served. An EAGLE tree has none here, as it is at least the best chain's."""
        if drafting.tree:
            return self.heads_prediction
        return self.chain_predictions[drafting.depth - 1] if drafting.depth <= len(self.chain_predictions) else None


class Manifest(BaseModel, frozen=True):
    engine: Engine
    settings: ExportSettings
    record: Record
    measured: Measurement | None
    drafter: DrafterConfig  # as the engine should read it
    drafting: Drafting
    samples: dict[str, list[float]]  # a few values of each tensor
    merged_target: str | None = None  # the fingerprint of the one in this export
    target_key: str | None = None  # of the exporting user's note of where a local target lies
    files: dict[str, str] | None = None  # a checksum of each other file, as it was written

    @property
    def score(self) -> Score | None:
        """The measured chain or tree that the served one is, or contains."""
        measured, tree = self.measured, self.drafting.tree
        if measured and measured.tree and tree and all(path in tree for path in measured.tree.paths or ()):
            return measured.tree
        return (
            next((chain for chain in measured.chains if chain.depth == self.drafting.depth), None) if measured else None
        )

    def write(self, path: Path) -> None:
        write_json(path, {"format_version": FORMAT_VERSION, **self.model_dump()})

    @staticmethod
    def of(repository: Repository) -> "Manifest | None":
        path = repository.find(MANIFEST)
        return read_model(Manifest, path) if path else None
