"""From acceptance to speed: the tokens of a round, over what the round costs in plain decoding steps."""

from collections.abc import Sequence
from typing import NamedTuple

from drafthead.configs.accelerators import ACCELERATORS, MANIFEST_HARDWARE, AcceleratorName, Hardware
from drafthead.configs.engines import Serving
from drafthead.configs.sections.base import MAX_DEPTH
from drafthead.configs.sections.export import Engine, ExportSettings
from drafthead.eval.acceptance.statistics import Acceptance
from drafthead.eval.result import Evaluation
from drafthead.eval.speedup.cost_model import SERVED_BYTES, TARGET, Costs, Pass
from drafthead.eval.speedup.roofline import Roofline
from drafthead.eval.speedup.timing import Timing
from drafthead.models.costs.sizes import Size, drafter_size, model_size
from drafthead.models.costs.speedup import Range, ServedSpeedup, Speedup, SpeedupAtLoad
from drafthead.models.decoding.tree import Tree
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
    """Predict the speed-up of the evaluation's traffic.

    The default `accelerator` is that of the first engine's manifests in `export`. With `local`, drafthead's own decoder
    is timed on this machine. A `concurrency` whose caches do not fit is lowered.
    """
    export = export or ExportSettings()
    model = Model(evaluation, target.max_positions)
    accelerator = accelerator or MANIFEST_HARDWARE[next(iter(export.engines), "vllm")]
    target_size = model_size(target.model)
    if accelerator == "local":
        timing = Timing(target, drafter, evaluation.generation, model.context)
        return _speedup(model, timing, None, concurrency, target_size, drafter_size(drafter, "vllm"))
    serving = Serving(ACCELERATORS[accelerator].engine, export, drafter.config.method, target.identity)
    generation = export.nxdi.generation if serving.mode else 2  # which has every method
    draft_size = drafter_size(drafter, serving.engine, generation)
    roofline = Roofline(accelerator, target_size, draft_size, model.context, _tensor_parallel(serving, accelerator))
    return _speedup(model, roofline, serving, concurrency, target_size, draft_size)


def predict_by_engine(
    evaluation: Evaluation,
    target: Target,
    drafter: Drafter,
    accelerator: Hardware | None = None,
    concurrency: int = 1,
    export: ExportSettings | None = None,
) -> dict[Engine, Speedup]:
    """Predict for each engine's own hardware: `accelerator` if the engine runs on it, or else its manifests'."""
    hardware = dict(MANIFEST_HARDWARE)
    if accelerator and accelerator != "local":
        hardware[ACCELERATORS[accelerator].engine] = accelerator
    return {
        engine: predict(evaluation, target, drafter, name, concurrency, export) for engine, name in hardware.items()
    }


def _tensor_parallel(serving: Serving, accelerator: AcceleratorName) -> int | None:
    """Return the manifests' degree, unless it is a default that was sized for other hardware."""
    if accelerator == MANIFEST_HARDWARE[serving.engine]:
        return serving.tensor_parallel
    return serving.settings.of(serving.engine).tensor_parallel


def _speedup(
    model: "Model", costs: Costs, serving: Serving | None, concurrency: int, target_size: Size, draft_size: Size
) -> Speedup:
    concurrency = min(concurrency, costs.most)  # an engine would queue the rest
    prefill = model.prefill(costs)
    loads, load = {}, 1
    while load:
        loads[load] = model.at(load, costs, prefill)
        load = costs.next_load(load) or 0
    chosen = loads[concurrency] = loads.get(concurrency) or model.at(concurrency, costs, prefill)
    by_load, level = [loads[load] for load in sorted(loads)], chosen.best_depth - 1
    pays_up_to = max((load.concurrency for load in by_load if load.chain(chosen.best_depth).pays), default=None)
    trees_per_token = model.trees(concurrency, costs)
    tree, score = _served_drafts(model, serving, chosen.best_depth, trees_per_token)
    if tree.branches:
        served = {load: model.speeds(load, costs, prefill, tree, score) for load in sorted(loads)}
    else:
        served = {load.concurrency: Speeds.of(load, tree.depth) for load in by_load}
    return Speedup(
        device=costs.device,
        engine=serving.engine if serving else None,
        estimated=costs.estimated,
        error=costs.error,
        concurrency=concurrency,
        best_depth=chosen.best_depth,
        per_token=chosen.per_token[level],
        per_token_range=chosen.per_token_range[level],
        end_to_end=chosen.end_to_end[level],
        end_to_end_range=chosen.end_to_end_range[level],
        pays=chosen.chain(chosen.best_depth).pays,
        pays_up_to=pays_up_to,
        stops_paying_at=next((load.concurrency for load in by_load if load.concurrency > (pays_up_to or 0)), None),
        served=ServedSpeedup(
            depth=tree.depth,
            nodes=len(tree) if tree.branches else None,
            all_heads=_runs_all_heads(serving),
            acceptance_length=score.acceptance_length,
            ci95=score.ci95,
            **served[concurrency]._asdict(),
            pays_at=[load for load, speeds in served.items() if speeds.pays],
        ),
        by_load=by_load,
        trees_per_token=trees_per_token,
        drafter_bytes=SERVED_BYTES * draft_size.stored,
        drafter_kv_tokens=round(draft_size.stored / target_size.cached),
        kv_overhead=draft_size.cached / target_size.cached,
    )


def _runs_all_heads(serving: Serving | None) -> bool:
    """Say whether this is Medusa on NxDI, whose export is the fastest tree, as deep as there are heads."""
    return bool(serving and serving.method == "medusa" and serving.mode and serving.mode.trees)


def _served_drafts(
    model: "Model", serving: Serving | None, best_depth: int, trees_per_token: list[float]
) -> tuple[Tree, Acceptance]:
    """Return what an export drafts in each round, and its score. A set depth that was not scored gives the best."""
    chains, trees = model.scores.by_depth, model.scores.trees
    depth = serving.settings.of(serving.engine).depth if serving else None
    if _runs_all_heads(serving):
        depth = model.trained_depth
        if trees:
            _, fastest = max(zip(trees_per_token, trees, strict=True), key=lambda pair: (pair[0], pair[1].nodes))
            if Tree.of(fastest.paths).branches:
                return Tree.of([*fastest.paths, *Tree.chain(depth).paths]), fastest
    if not depth or depth > len(chains):
        depth = best_depth
    return Tree.chain(depth), chains[depth - 1]


class Speeds(NamedTuple):
    """The speed-ups of one way to draft, at one load."""

    per_token: float
    per_token_range: Range
    end_to_end: float
    end_to_end_range: Range

    @staticmethod
    def of(load: SpeedupAtLoad, depth: int) -> "Speeds":
        return Speeds(*(getattr(load, name)[depth - 1] for name in Speeds._fields))

    @property
    def pays(self) -> bool:
        return min(self.per_token_range[0], self.end_to_end_range[0]) > 1


class Prefill(NamedTuple):
    """The seconds that one prompt takes."""

    alone: float
    added: float  # to a pass that runs anyway, as engines mix prompts into decoding steps
    drafter: float  # likewise


class Model:
    """A server that always has `load` requests running, each as long as the evaluation's average one."""

    def __init__(self, evaluation: Evaluation, max_positions: int) -> None:
        self.scores = evaluation.judged
        self.prompt = max(1, round(evaluation.prompt_tokens / evaluation.replies))
        # A loop runs on to the length limit, which would make the prefill look cheap.
        self.decoded = max(self.scores.tokens, 1) / max(evaluation.replies - evaluation.looping_replies, 1)
        self.trained_depth = evaluation.trained_depth
        widest = max([MAX_DEPTH, *(tree.nodes for tree in evaluation.trees)]) + 2
        self.context = max(1, min(self.prompt + round(self.decoded / 2), max_positions - widest))

    def prefill(self, costs: Costs) -> Prefill:
        passes = [Pass(level, 1, 0, tokens, 1) for tokens in (self.prompt, 1) for level in (TARGET, 0)]
        seconds = costs.seconds(dict.fromkeys(passes))
        target, drafter, bare_target, bare_drafter = (seconds[one] for one in passes)
        return Prefill(target, max(target - bare_target, 0), max(drafter - bare_drafter, 0))

    def at(self, load: int, costs: Costs, prefill: Prefill) -> SpeedupAtLoad:
        chains, lookup = self.scores.by_depth, self.scores.ngram
        rounds = [self._round(load, Tree.chain(chain.depth), chain.acceptance_length) for chain in chains]
        step, seconds = self._timed(load, rounds, costs)
        paces = [sum(found) / chain.acceptance_length for found, chain in zip(seconds, chains, strict=True)]
        # Lookup drafts for nothing, and only the rounds in which it finds a match verify more than one token.
        depth = len(lookup.per_depth)
        lookup_round = step + (seconds[depth - 1][-1] - step) * lookup.drafts_per_round / depth
        speeds = [self._speeds(load, costs.error, prefill, step, pace) for pace in paces]
        return SpeedupAtLoad(
            concurrency=load,
            per_token=[one.per_token for one in speeds],
            per_token_range=[one.per_token_range for one in speeds],
            end_to_end=[one.end_to_end for one in speeds],
            end_to_end_range=[one.end_to_end_range for one in speeds],
            best_depth=paces.index(min(paces)) + 1,
            ngram_per_token=lookup.acceptance_length * step / lookup_round,
        )

    def speeds(self, load: int, costs: Costs, prefill: Prefill, tree: Tree, score: Acceptance) -> Speeds:
        step, (seconds,) = self._timed(load, [self._round(load, tree, score.acceptance_length)], costs)
        return self._speeds(load, costs.error, prefill, step, pace=sum(seconds) / score.acceptance_length)

    def _speeds(self, load: int, error: float, prefill: Prefill, step: float, pace: float) -> Speeds:
        """Compare the seconds of a token: `step` without a drafter, and `pace` with it."""
        # A request also waits for the prompts of those that arrive while it runs.
        reading = prefill.alone + (load - 1) * prefill.added
        plain = reading + self.decoded * step

        def end_to_end(pace: float) -> float:
            return plain / (reading + load * prefill.drafter + self.decoded * pace)

        slow, fast = pace / (1 - error), pace / (1 + error)
        return Speeds(step / pace, (step / slow, step / fast), end_to_end(pace), (end_to_end(slow), end_to_end(fast)))

    def trees(self, load: int, costs: Costs) -> list[float]:
        trees = self.scores.trees
        rounds = [self._round(load, Tree.of(tree.paths), tree.acceptance_length) for tree in trees]
        step, seconds = self._timed(load, rounds, costs) if trees else (0, [])
        return [tree.acceptance_length * step / sum(found) for tree, found in zip(trees, seconds, strict=True)]

    def _round(self, load: int, tree: Tree, acceptance_length: float) -> list[Pass]:
        """The drafter reads what the last round emitted and runs on each level's inner nodes; the target verifies."""
        first = Pass(0, load, self.context, round(acceptance_length), 1)
        later = [
            Pass(level, load, self.context, len(found), len(found)) for level, found in enumerate(tree.parents_by_level)
        ]
        return [first, *later[1:], Pass(TARGET, load, self.context, len(tree) + 1, len(tree) + 1)]

    def _timed(self, load: int, rounds: Sequence[list[Pass]], costs: Costs) -> tuple[float, list[list[float]]]:
        """The seconds of a plain step, and of each pass of each round."""
        plain = Pass(TARGET, load, self.context, 1, 1)
        seconds = costs.seconds(dict.fromkeys([plain, *(one for passes in rounds for one in passes)]))
        return seconds[plain], [[seconds[one] for one in passes] for passes in rounds]
