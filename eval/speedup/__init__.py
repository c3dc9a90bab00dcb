"""Predict how much faster a drafter makes its target, from an evaluation's acceptance lengths.

`servings.py` says which engines and hardware it is for, and `server_model.py` holds the arithmetic. That takes the time
of each pass from `roofline.py`, which estimates it, or from `timing.py`, which measures it. `calibration.py` scales
the estimate to a saved A/B test. `summary.py` gathers the results into a `Speedup`.
"""

from transformers import PreTrainedModel

from drafthead.configs.accelerators import Hardware
from drafthead.configs.engines.base import Serving
from drafthead.configs.engines.registry import DEFAULT_ENGINE
from drafthead.configs.sections.export import ExportSettings
from drafthead.data.states_server.remote_target import AnyTarget, require_loaded
from drafthead.eval.result import Evaluation
from drafthead.eval.speedup.calibration import Calibrated, Calibration
from drafthead.eval.speedup.roofline import Roofline
from drafthead.eval.speedup.server_model import AverageRequest, DraftPasses, ServerModel
from drafthead.eval.speedup.servings import Servings
from drafthead.eval.speedup.summary import summarize_speedup
from drafthead.eval.speedup.timing import Timing
from drafthead.models.costs.sizes import Size, model_size, served_drafter_size
from drafthead.models.costs.speedup import Speedup
from drafthead.models.drafters.base import Drafter
from drafthead.models.target.quantization import Quantization


def predict(
    evaluation: Evaluation,
    target: AnyTarget,
    drafter: Drafter,
    accelerator: Hardware | None = None,
    concurrency: int = 1,
    export: ExportSettings | None = None,
) -> Speedup:
    """Predict the speed-up of the evaluation's traffic on one kind of hardware.

    The default `accelerator` is that of the first engine's manifests in `export`. With `local`, drafthead's own decoder
    is timed on this machine. A `concurrency` whose caches do not fit is lowered.
    """
    servings = Servings.of(
        export or ExportSettings(), accelerator, drafter.config, target.identity, evaluation.generation
    )
    if servings.for_verdict is None:
        return _time_locally(evaluation, target, drafter, concurrency)
    return _estimate(evaluation, target, drafter, servings.for_verdict, concurrency)


def with_predictions(
    evaluation: Evaluation,
    target: AnyTarget,
    drafter: Drafter,
    accelerator: Hardware | None = None,
    concurrency: int = 1,
    export: ExportSettings | None = None,
    calibration: Calibration | None = None,
) -> Evaluation:
    """Return the evaluation with the `speedup` that `predict` gives, and with a `speedup_by_engine` for the exports.

    A `calibration` is taken to be of the verdict's engine, and so decides that engine's export too.
    """
    servings = Servings.of(
        export or ExportSettings(), accelerator, drafter.config, target.identity, evaluation.generation
    )
    by_engine = {
        name: _estimate(evaluation, target, drafter, serving, concurrency)
        for name, serving in servings.by_engine.items()
    }
    if servings.for_verdict is None:
        speedup = _time_locally(evaluation, target, drafter, concurrency)
    elif calibration:
        speedup = _estimate(evaluation, target, drafter, servings.for_verdict, concurrency, calibration)
        by_engine[servings.for_verdict.engine.name] = speedup
    elif servings.for_verdict in servings.by_engine.values():
        speedup = by_engine[servings.for_verdict.engine.name]
    else:
        speedup = _estimate(evaluation, target, drafter, servings.for_verdict, concurrency)
    predictions = {"speedup": speedup, "speedup_by_engine": by_engine, "engine_refusal": servings.why_not_served()}
    return evaluation.model_copy(update=predictions)


def _estimate(
    evaluation: Evaluation,
    target: AnyTarget,
    drafter: Drafter,
    serving: Serving,
    concurrency: int,
    calibration: Calibration | None = None,
) -> Speedup:
    """Estimate the speed-up in one engine, on the devices that its export asks for or on a `calibration`'s servers."""

    def estimate(request: AverageRequest, network: Drafter, trained_depth: int) -> tuple[ServerModel, Size, Size]:
        return estimated_server_model(
            request, target.model, target.stored_quantization, network, serving, trained_depth
        )

    request = AverageRequest.of(evaluation, target.max_positions)
    server_model, target_size, drafter_size = estimate(request, drafter, evaluation.trained_depth)
    if calibration:
        calibration.require_load(concurrency)
        tested_drafter = calibration.drafter

        def estimate_tested(tested_request: AverageRequest) -> ServerModel:
            tested_model, _, _ = estimate(tested_request, tested_drafter, tested_drafter.config.depth)
            return tested_model

        costs = Calibrated(server_model.costs, calibration.times, estimate_tested)
        server_model = ServerModel(request, server_model.draft_passes, costs)
    speedup = summarize_speedup(
        evaluation,
        server_model,
        concurrency=concurrency,
        serving=serving,
        target_size=target_size,
        drafter_size=drafter_size,
    )
    return speedup.model_copy(update={"calibrated": calibration is not None})


def estimated_server_model(
    request: AverageRequest,
    target: PreTrainedModel,
    quantization: Quantization | None,
    drafter: Drafter,
    serving: Serving,
    trained_depth: int,
) -> tuple[ServerModel, Size, Size]:
    """Return the model of one engine's server, and the target's and drafter's sizes there. No weight is read."""
    accelerator = serving.accelerator
    target_size = model_size(target, quantization if accelerator.holds_quantized_weights else None)
    drafter_size = served_drafter_size(drafter, reduced_head=serving.keeps_reduced_head)
    num_drafts = serving.chain_depth(trained_depth=trained_depth, best_depth=None)
    roofline = Roofline(
        accelerator, target_size, drafter_size, request.context_length, serving.cache_format, num_drafts
    )
    return ServerModel(request, _draft_passes(drafter, serving), roofline), target_size, drafter_size


def _draft_passes(drafter: Drafter, serving: Serving) -> DraftPasses:
    """Return the drafter's passes in this engine. One that picks its own trees drafts more than it verifies."""
    if serving.mode and serving.mode.dynamic_trees:
        return lambda tree, num_verified: drafter.passes(tree.as_beam(), num_verified)
    return drafter.passes


def _time_locally(evaluation: Evaluation, target: AnyTarget, drafter: Drafter, concurrency: int) -> Speedup:
    """Time drafthead's own decoder. The memory that is reported is what the default engine would take."""
    request = AverageRequest.of(evaluation, target.max_positions)
    timing = Timing(require_loaded(target, "Timing"), drafter, evaluation.generation, request.context_length)
    default_serving = ExportSettings().serving(DEFAULT_ENGINE.name, drafter.config.method)
    return summarize_speedup(
        evaluation,
        ServerModel(request, drafter.passes, timing),
        concurrency=concurrency,
        serving=None,
        target_size=model_size(target.model),
        drafter_size=served_drafter_size(drafter, reduced_head=default_serving.keeps_reduced_head),
    )
