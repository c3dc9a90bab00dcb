"""The record of how a drafter was trained, which is stored with each checkpoint and with the finished drafter."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from drafthead.configs.sections.train import DRIFT_LIMITS
from drafthead.data.context import RunContext
from drafthead.data.prepare import PreparedData
from drafthead.data.reader.paths import source_name
from drafthead.data.traffic import describe_traffic
from drafthead.export.wandb_reference import is_reference
from drafthead.models.drafters.checkpoint import Drift, Record, Training
from drafthead.models.files.hub import Repository
from drafthead.models.files.license import read_license
from drafthead.models.target.lora import Adapter


class Score(NamedTuple):
    """What the validation of one step's weights found, if they were validated."""

    step: int
    acceptance_length: float | None = None
    drift: Drift | None = None


class Recorder:
    """Makes the records of one training's weights."""

    def __init__(self, context: RunContext, data: PreparedData, steps: Sequence[Sequence[int]]) -> None:
        """`steps` holds the documents of each step."""
        self._context = context
        self._data = data
        self._steps = steps
        self._reply_tokens = [int(document.supervised.sum()) for document in data.train]
        recipe = context.recipe
        untrained = Record(
            target=context.target.embed_head.identity,
            target_dtype=recipe.target.dtype,
            target_quantization=recipe.target.quantization,
            chat_template=context.chat.template if recipe.target.chat_template else None,
            generation=recipe.generation,
            training=None,
        )
        self._untrained = updated_record(untrained, context, data)

    def supervised_tokens(self, num_steps: int) -> int:
        """Return how many reply tokens the first `num_steps` steps train on, counting each token once."""
        return sum(self._reply_tokens[index] for index in set().union(*self._steps[:num_steps]))

    def record(self, manifest: Mapping[str, Any], steps_done: int, score: Score, adapter: Adapter | None) -> Record:
        """Return the record of the weights that have this score. `manifest` is that of the checkpoints."""
        recipe = self._context.recipe
        training = Training(
            id=manifest["id"],
            settings=manifest["settings"],
            sources=[source_name(source) for source in recipe.data.sources],
            steps=steps_done,
            best_step=score.step,
            supervised_tokens=self.supervised_tokens(score.step),
            written_tokens=self._data.counts.written_tokens,
            logged_tokens=self._data.counts.logged_tokens,
            longest_sample=max(self._data.train.lengths),
            validation_acceptance_length=score.acceptance_length,
            drift=score.drift,
            init=_start_name(self._context),
        )
        fingerprint = adapter.fingerprint if adapter else None
        return self._untrained.model_copy(update={"training": training, "adapter": fingerprint})


def _start_name(context: RunContext) -> str | None:
    """Return the name of `drafter.init` that may be published. That of an artifact has its version, not its alias."""
    place = context.recipe.drafter.init
    start = context.init_drafter
    if place and is_reference(place) and start and start.folder:
        return start.folder.name
    return Repository.at(place).public_name if place else None


def updated_record(record: Record, context: RunContext, data: PreparedData) -> Record:
    """Return the record with what training does not decide: the target's place and licence, traffic, drift limits."""
    selection = context.selection
    has_tools = bool(selection.pool.rows["uses_tools"][selection.usable].any())
    traffic = describe_traffic(context.chat, data.train, has_tools=has_tools)
    target = context.target.embed_head.identity
    target_license = record.target_license or read_license(target)
    record = record.model_copy(update={"target": target, "target_license": target_license, "traffic": traffic})
    training = record.training
    joint = context.recipe.train.joint
    if not (training and training.drift and joint):
        return record
    drift = training.drift.model_copy(update=joint.model_dump(include=DRIFT_LIMITS))
    return record.model_copy(update={"training": training.model_copy(update={"drift": drift})})
