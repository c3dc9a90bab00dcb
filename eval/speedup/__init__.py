"""Predict how much faster a drafter makes its target, from an evaluation's acceptance lengths.

`server_model.py` holds the arithmetic. It takes the time of each pass from `roofline.py`, which estimates it, or from
`timing.py`, which measures it. `summary.py` gathers the results into a `Speedup`.
"""

from drafthead.configs.accelerators import AcceleratorName, Hardware
from drafthead.configs.engines.base import EngineSpec
from drafthead.configs.engines.registry import DEFAULT_ENGINE, ENGINE_SPECS, engine_on, refusal
from drafthead.configs.sections.export import ExportSettings
from drafthead.configs.target_facts import TargetFacts
from drafthead.eval.result import Evaluation
from drafthead.eval.speedup.roofline import Roofline
from drafthead.eval.speedup.server_model import AverageRequest, ServerModel
from drafthead.eval.speedup.summary import summarize_speedup
from drafthead.eval.speedup.timing import Timing
from drafthead.models.costs.sizes import model_size, served_drafter_size
from drafthead.models.costs.speedup import Speedup
from drafthead.models.drafters.base import Drafter
from drafthead.models.target.model import Target


def predict(
    evaluation: Evaluation,
    target: Target,
    drafter: Drafter,
    accelerator: Hardware | None = None,
    concurrency: int = 1,
    export: ExportSettings | None = None,
) -> Speedup:
    """Predict the speed-up of the evaluation's traffic on one kind of hardware.

    The default `accelerator` is that of the first engine's manifests in `export`. With `local`, drafthead's own decoder
    is timed on this machine. A `concurrency` whose caches do not fit is lowered.
    """
    export = export or ExportSettings()
    if accelerator == "local":
        return _time_locally(evaluation, target, drafter, concurrency)
    engine = _verdict_engine(accelerator, export)
    return _estimate(
        evaluation, target, drafter, engine=engine, accelerator=accelerator, concurrency=concurrency, export=export
    )


def with_predictions(
    evaluation: Evaluation,
    target: Target,
    drafter: Drafter,
    accelerator: Hardware | None = None,
    concurrency: int = 1,
    export: ExportSettings | None = None,
) -> Evaluation:
    """Return the evaluation with the `speedup` that `predict` gives, and with a `speedup_by_engine` for the exports.

    Each engine's is estimated for `accelerator` if the engine runs on it, or else for the hardware of its manifests.
    """
    export = export or ExportSettings()
    named = None if accelerator == "local" else accelerator
    by_engine = {
        name: _estimate(
            evaluation, target, drafter, engine=engine, accelerator=named, concurrency=concurrency, export=export
        )
        for name, engine in ENGINE_SPECS.items()
    }
    if accelerator == "local":
        speedup = _time_locally(evaluation, target, drafter, concurrency)
    else:
        speedup = by_engine[_verdict_engine(accelerator, export).name]
    evaluation = evaluation.model_copy(update={"speedup": speedup, "speedup_by_engine": by_engine})
    engine_refusal = why_not_served(evaluation, target.identity, drafter, export)
    return evaluation.model_copy(update={"engine_refusal": engine_refusal})


def why_not_served(evaluation: Evaluation, target: TargetFacts, drafter: Drafter, export: ExportSettings) -> str | None:
    """Return why the engine that the evaluation's speed-up is for cannot serve this drafter, or None if it can."""
    if evaluation.speedup is None or evaluation.speedup.engine is None:
        return None
    serving = export.serving(
        evaluation.speedup.engine,
        drafter.config.method,
        target=target,
        shape=drafter.config.shape,
        target_samples=evaluation.generation.temperature > 0,
    )
    error = refusal(serving, trained=True)
    return str(error) if error else None


def _verdict_engine(accelerator: AcceleratorName | None, export: ExportSettings) -> EngineSpec:
    """Return the engine that the verdict is for."""
    return engine_on(accelerator, preferred=export.engines) if accelerator else export.first_engine


def _estimate(
    evaluation: Evaluation,
    target: Target,
    drafter: Drafter,
    *,
    engine: EngineSpec,
    accelerator: AcceleratorName | None,
    concurrency: int,
    export: ExportSettings,
) -> Speedup:
    """Estimate the speed-up in one engine: on `accelerator` if the engine runs there, or else on its own hardware."""
    if accelerator is None or not engine.runs_on(accelerator):
        accelerator = engine.hardware
    serving = export.serving(engine.name, drafter.config.method, target=target.identity)
    # The default degree is sized for the engine's own hardware, so on any other only a degree that was set holds.
    tensor_parallel = serving.tensor_parallel if accelerator == engine.hardware else serving.settings.tensor_parallel
    request = AverageRequest.of(evaluation, target.max_positions)
    target_size = model_size(target.model)
    drafter_size = served_drafter_size(drafter, reduced_head=serving.keeps_reduced_head)
    roofline = Roofline(accelerator, target_size, drafter_size, request.context_length, tensor_parallel)
    return summarize_speedup(
        evaluation,
        ServerModel(request, drafter.passes, roofline),
        concurrency=concurrency,
        serving=serving,
        target_size=target_size,
        drafter_size=drafter_size,
    )


def _time_locally(evaluation: Evaluation, target: Target, drafter: Drafter, concurrency: int) -> Speedup:
    """Time drafthead's own decoder. The memory that is reported is what the default engine would take."""
    request = AverageRequest.of(evaluation, target.max_positions)
    timing = Timing(target, drafter, evaluation.generation, request.context_length)
    default_serving = ExportSettings().serving(DEFAULT_ENGINE.name, drafter.config.method)
    return summarize_speedup(
        evaluation,
        ServerModel(request, drafter.passes, timing),
        concurrency=concurrency,
        serving=None,
        target_size=model_size(target.model),
        drafter_size=served_drafter_size(drafter, reduced_head=default_serving.keeps_reduced_head),
    )
