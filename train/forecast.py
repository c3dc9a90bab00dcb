"""Forecast what more data would give: acceptance length, speed-up and hours, from trainings on shares of the data."""

from collections.abc import Sequence
from typing import Literal

import torch
from pydantic import BaseModel

from drafthead.data.context import RunContext
from drafthead.data.dataset import PreparedDataset
from drafthead.data.prepare import PreparedData, prepare_data
from drafthead.errors import InputError
from drafthead.eval.speedup import estimated_server_model
from drafthead.eval.speedup.server_model import AverageRequest, ScoredTree
from drafthead.eval.speedup.servings import Servings
from drafthead.models.costs.speedup import Range
from drafthead.models.decoding.tree import Tree
from drafthead.models.drafters.registry import build
from drafthead.progress import SILENT, Progress
from drafthead.run_dir import locked
from drafthead.train.data_shares import SHARES, Share
from drafthead.train.parallelize import require_placeable
from drafthead.train.sampler import plan_steps
from drafthead.train.scaling_curve import FITTED_POINTS, Estimate, Point, ScalingCurve

FACTORS = (2, 4, 10)
MIN_STEPS = 10  # a shorter training is mostly its warm-up and its first weights
MIN_VALIDATION_DOCUMENTS = 16
TIMING_ERROR = 0.2  # the share by which the same work varies in time on one machine


class Measured(BaseModel, frozen=True):
    """One training on a share of the data."""

    share: float
    reply_tokens: int
    steps: int
    acceptance_length: float  # on the validation prompts
    ci95: Range
    speedup: float  # per token
    speedup_range: Range
    training_hours: float


class Predicted(BaseModel, frozen=True):
    """What a multiple of the data would give. A curve that is too flat gives only the hours."""

    factor: int
    reply_tokens: int
    acceptance_length: float | None = None
    acceptance_range: Range | None = None
    speedup: float | None = None
    speedup_range: Range | None = None
    training_hours: float
    data_hours: float | None  # for the replies that are still to be written. None if writing them was not timed
    hours: float  # of both
    hours_range: Range


class Forecast(BaseModel, frozen=True):
    """The content of `forecast.json`."""

    verdict: Literal["rising", "too_flat", "too_short"]
    reason: str
    method: str
    depth: int
    validation_documents: int
    device: str  # that the speed-ups are estimated for
    concurrency: int
    measured: list[Measured] = []
    predicted: list[Predicted] = []


def forecast(context: RunContext, force: bool = False, progress: Progress = SILENT) -> Forecast:
    """Prepare the recipe's data, train on shares of it, and return the forecast. All ranks must call this.

    `force` allows setting aside a training that was made from other data.
    """
    recipe = context.recipe
    if recipe.data.validation_samples is not None and recipe.data.validation_samples < MIN_VALIDATION_DOCUMENTS:
        raise _too_few_to_validate(recipe.data.validation_samples)  # before days of writing replies
    require_placeable(context, runs_target=recipe.data.features == "live")
    with locked(recipe.output):
        data = prepare_data(context, force, progress)
        if len(data.validation) < MIN_VALIDATION_DOCUMENTS:
            raise _too_few_to_validate(len(data.validation))
        _require_whole_epoch(context, data)
        return _forecast_from(context, data, progress)


def _require_whole_epoch(context: RunContext, data: PreparedData) -> None:
    """Refuse a training that stops before it has seen its data, as the gain of more steps would pass for the data's."""
    settings = context.recipe.with_method_defaults().train
    epoch_steps = len(plan_steps(data.train.lengths, settings.changed(epochs=1, max_steps=None)))
    if settings.max_steps and settings.max_steps < epoch_steps:
        raise InputError(
            f"train.max_steps={settings.max_steps} stops before the {epoch_steps} steps of one epoch, "
            "so more data could not help",
            "Unset train.max_steps. The replies are kept.",
        )


def _too_few_to_validate(count: int) -> InputError:
    return InputError(
        f"A forecast needs at least {MIN_VALIDATION_DOCUMENTS} validation prompts, and there are {count}",
        "Set data.validation_samples=128, with as many prompts to spare.",
    )


def _forecast_from(context: RunContext, data: PreparedData, progress: Progress) -> Forecast:
    speedups = _Speedups(context, data.validation)
    depth = context.recipe.drafter.depth
    all_shares = [Share(context, data, share) for share in SHARES]
    # Of a few documents, two shares may hold the same.
    shares = list({share.reply_tokens: share for share in all_shares if share.num_steps >= MIN_STEPS}.values())
    too_short = Forecast(
        verdict="too_short",
        reason=f"The curve is too short to tell: it needs {FITTED_POINTS} shares of the data that train for "
        f"{MIN_STEPS} steps each, and all of it trains for {all_shares[-1].num_steps}. "
        "Raise data.max_samples, or lower train.batch_tokens.",
        method=context.drafter.method,
        depth=depth,
        validation_documents=len(data.validation),
        device=speedups.device,
        concurrency=speedups.concurrency,
    )
    if len(shares) < FITTED_POINTS:
        return too_short

    points = []
    measured = []
    for share in shares:
        result = share.result(progress)
        points.append(Point(share.reply_tokens, result.counts))
        measured.append(_measured(share, points[-1], result.seconds, speedups))
    curve = ScalingCurve(points, depth)
    seconds_per_reply_token = context.reply_store().seconds_per_token(context.reply_conditions)
    predicted = [_predicted(factor, measured[-1], seconds_per_reply_token) for factor in FACTORS]
    if curve.rises:
        predicted = [_with_acceptance(row, curve.at(row.factor), speedups) for row in predicted]
    verdict = "rising" if curve.rises else "too_flat"
    findings = {
        "verdict": verdict,
        "reason": _reason(measured, curve, has_max_steps=bool(context.recipe.train.max_steps)),
    }
    return too_short.model_copy(update=findings | {"measured": measured, "predicted": predicted})


class _Speedups:
    """Estimates the speed-up of the recipe's chain as `eval` would, for requests like the validation documents."""

    def __init__(self, context: RunContext, documents: PreparedDataset) -> None:
        recipe = context.recipe
        target = context.target.embed_head
        files = context.target.files
        accelerator = None if recipe.eval.accelerator == "local" else recipe.eval.accelerator  # nothing is timed
        servings = Servings.of(recipe.export, accelerator, context.drafter, target.identity, recipe.generation)
        assert servings.for_verdict
        with torch.device("meta"):
            embedding = torch.empty(target.embedding.shape)
            drafter = build(context.drafter).tie_to_target(embedding, embedding)
        reply_length = sum(int(document.supervised.sum()) for document in documents) / len(documents)
        prompt_length = max(1, round(sum(documents.lengths) / len(documents) - reply_length))
        request = AverageRequest(prompt_length, reply_length, context_length=prompt_length + round(reply_length / 2))
        self._chain = Tree.chain(recipe.drafter.depth)
        self._model, _, _ = estimated_server_model(
            request, files.skeleton, files.quantization, drafter, servings.for_verdict, recipe.drafter.depth
        )
        self.device = self._model.costs.device
        self.concurrency = min(recipe.eval.concurrency, self._model.costs.max_concurrency)

    def of(self, acceptance: Estimate) -> tuple[float, Range]:
        """Return the speed-up per token. Its range holds that of the acceptance, and the estimate's own error."""
        value, low, high = (
            self._model.tree_speedup(self.concurrency, ScoredTree(self._chain, length)) for length in acceptance
        )
        return value.per_token, (low.per_token_range[0], high.per_token_range[1])


def _measured(share: Share, point: Point, seconds: float, speedups: _Speedups) -> Measured:
    speedup, speedup_range = speedups.of(Estimate(point.acceptance_length, *point.ci95))
    return Measured(
        share=share.share,
        reply_tokens=share.reply_tokens,
        steps=share.num_steps,
        acceptance_length=point.acceptance_length,
        ci95=point.ci95,
        speedup=speedup,
        speedup_range=speedup_range,
        training_hours=seconds / 3600,
    )


def _predicted(factor: int, whole: Measured, seconds_per_reply_token: float | None) -> Predicted:
    """Return the cost of a multiple of the data. The replies that exist are not written again."""
    training_hours = factor * whole.training_hours
    data_hours = None
    if seconds_per_reply_token is not None:
        data_hours = (factor - 1) * whole.reply_tokens * seconds_per_reply_token / 3600
    hours = training_hours + (data_hours or 0)
    return Predicted(
        factor=factor,
        reply_tokens=factor * whole.reply_tokens,
        training_hours=training_hours,
        data_hours=data_hours,
        hours=hours,
        hours_range=((1 - TIMING_ERROR) * hours, (1 + TIMING_ERROR) * hours),
    )


def _with_acceptance(row: Predicted, acceptance: Estimate, speedups: _Speedups) -> Predicted:
    speedup, speedup_range = speedups.of(acceptance)
    figures = {"acceptance_length": acceptance.value, "acceptance_range": (acceptance.low, acceptance.high)}
    return row.model_copy(update=figures | {"speedup": speedup, "speedup_range": speedup_range})


def _reason(measured: Sequence[Measured], curve: ScalingCurve, has_max_steps: bool) -> str:
    lengths = [f"{share.acceptance_length:.2f}" for share in measured[-FITTED_POINTS:]]
    change = f"as the data doubled, the acceptance length went from {' to '.join(lengths)}"
    if not curve.rises:
        return (
            f"The curve is too flat to tell: {change}, which is no steady gain beyond noise. Either the drafter has "
            "learnt what it can from such data, or settings such as train.learning_rate hold it back. "
            "More data.validation_samples, with --force, would show a smaller gain."
        )
    headline = "More data pays less and less" if curve.is_levelling_off else "More data pays"
    condition = " The forecast holds only if train.max_steps rises with the data." if has_max_steps else ""
    return f"{headline}: {change}.{condition}"
