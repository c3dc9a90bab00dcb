"""What to serve in a drafter's place, where it does not pay or n-gram lookup is better."""

import json
import shlex
from collections.abc import Mapping

from drafthead.configs.engines import Serving
from drafthead.configs.sections.export import ExportSettings
from drafthead.eval.acceptance import ngram as lookup
from drafthead.eval.report.verdict import better_depth, fastest_of, lookup_is_better
from drafthead.eval.result import Evaluation, Speedup
from drafthead.export.deploy.launch import unspeculated
from drafthead.export.engines.vllm.launch import serve_arguments
from drafthead.models.drafters.checkpoint import TrainedDrafter


def instead(evaluation: Evaluation, speed: Speedup, baseline_command: str | None) -> list[str]:
    """Return the lines that recommend something else on the hardware of `speed`, or none if the drafter is best.

    `baseline_command` serves the target alone. Without one, the lines speak of the user's own command.
    """
    if speed.engine is None:  # a timing of drafthead's own decoder says nothing about an engine
        return []
    verdict = f"On {speed.device} this drafter cannot be counted on to pay."
    lookup_wins = speed.engine == "vllm" and lookup_is_better(speed)
    better = None if speed.served.pays else better_depth(speed)
    if better and not (lookup_wins and speed.chosen_load.ngram_per_token >= speed.per_token):
        return [f"On {speed.device} {speed.served.shape} cannot be counted on to pay. {better}"]
    if lookup_wins:
        verdict = f"On {speed.device} n-gram lookup is predicted to be faster." if speed.served.pays else verdict
        pace, flags = speed.with_range(speed.chosen_load.ngram_per_token), _lookup_flags(evaluation)
        if baseline_command is None:
            return [f"{verdict} For {pace}, add n-gram lookup to your `vllm serve` command instead:", f"  {flags}"]
        return [f"{verdict} For {pace}, serve with n-gram lookup instead:", f"  {baseline_command} {flags}"]
    if speed.served.pays:
        return []
    if baseline_command is None:
        return [f"{verdict} Keep serving the target with your own command, without speculation."]
    return [f"{verdict} Serve the target without it:", f"  {baseline_command}"]


def after_evaluation(
    evaluations: Mapping[str, Evaluation], drafters: Mapping[str, TrainedDrafter], settings: ExportSettings
) -> list[str]:
    """Return the advice for the fastest of these drafters."""
    name, speed = fastest_of(evaluations)
    return instead(evaluations[name], speed, _baseline_command(drafters[name], settings, speed))


def _baseline_command(drafter: TrainedDrafter, settings: ExportSettings, speed: Speedup) -> str | None:
    """Return the command that serves the target alone, unless it would need files that only an export has."""
    record = unspeculated(drafter)
    if speed.engine != "vllm" or record.adapter or record.chat_template:
        return None
    degree = Serving("vllm", settings, drafter.network.config.method, record.target).tensor_parallel
    return shlex.join(serve_arguments(record, record.target.model, degree, folder=""))


def _lookup_flags(evaluation: Evaluation) -> str:
    config = {
        "method": "ngram",
        "num_speculative_tokens": len(evaluation.ngram.per_depth),
        "prompt_lookup_min": lookup.SHORTEST,
        "prompt_lookup_max": lookup.LONGEST,
    }
    return shlex.join(["--speculative-config", json.dumps(config)])
