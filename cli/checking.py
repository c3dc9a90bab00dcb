"""`drafthead check`: the findings in an artifact's files, and a short run that tells broken from weak."""

import re
from pathlib import Path

from pydantic import BaseModel

from drafthead.cli.evaluate import evaluation_prompts, settings_of
from drafthead.configs.engines import NAMES
from drafthead.configs.sections.eval import EvalSettings
from drafthead.configs.sections.export import Engine
from drafthead.configs.sections.target import GenerationSettings
from drafthead.errors import InputError
from drafthead.eval.acceptance.statistics import Acceptance
from drafthead.eval.evaluation import Options, compare
from drafthead.export.artifact import Artifact
from drafthead.export.check import CHANGED, Version, check_files, check_target_weights
from drafthead.export.findings import Finding, error, warning
from drafthead.export.opening import open_artifact, trained_folder
from drafthead.models.target.files import TargetFiles
from drafthead.progress import SILENT, Progress
from drafthead.run_dir import RunFolder

PROBE_PROMPTS, PROBE_TOKENS, PROBE_DEPTH = 8, 64, 3
# Always guessing the commonest token gives about 1.05. Published drafters give 2 and more.
BROKEN_BELOW, WEAK_BELOW = 1.1, 1.5


class Report(BaseModel, frozen=True):
    artifact: str
    engine: Engine
    passed: bool
    findings: list[Finding]
    target: str | None  # whose config it was compared with
    probe: Acceptance | None


def check(
    path: str | Path,
    engine: Engine,
    *,
    target: str | None = None,
    engine_version: str | None = None,
    prompts: str | None = None,
    probe: bool = True,
    progress: Progress = SILENT,
) -> Report:
    """`path` is an artifact, or a run folder that holds its export. The probe runs if `target` has weights."""
    version, exported = _version(engine, engine_version), RunFolder(path).export / engine
    path = exported if exported.is_dir() else path
    if trained_folder(path):
        cure = f"Write its export with `drafthead export --engine {engine}`."
        findings = [error("format", f"It is in drafthead's own format, which {NAMES[engine]} does not read", cure)]
        return Report(artifact=str(path), engine=engine, passed=False, findings=findings, target=None, probe=None)
    artifact, files, measured = Artifact(path), TargetFiles(target) if target else None, None
    findings = check_files(artifact, engine, version, files)
    if files and probe and not _errors(findings) & {"target", "tokenizer", "shape"} and files.weights:
        findings += check_target_weights(artifact, files)
        if _can_run(findings):
            measured, verdicts = _probe(
                artifact, files.facts.model, prompts, CHANGED not in _errors(findings), progress
            )
            findings += verdicts
    return Report(
        artifact=str(path),
        engine=engine,
        passed=not _errors(findings),
        findings=sorted(findings, key=lambda finding: finding.severity),
        target=files.facts.model if files else None,
        probe=measured,
    )


def _errors(findings: list[Finding]) -> set[str]:
    return {finding.topic for finding in findings if finding.severity == "error"}


def _can_run(findings: list[Finding]) -> bool:
    """After any other error, a run would not show what the engine does."""
    return _errors(findings) <= {CHANGED, "positions"}


def _version(engine: Engine, text: str | None) -> Version | None:
    if text is None:
        return None
    if engine == "nxdi" and text not in ("1", "2", "3"):
        raise InputError(
            f"--engine-version cannot be {text}", "For nxdi, give the generation of Neuron's vLLM: 1, 2 or 3."
        )
    if engine == "vllm" and not re.match(r"v?\d+\.\d+", text):
        raise InputError(f"--engine-version cannot be {text}", "For vllm, give a version such as 0.32.0.")
    return tuple(map(int, re.findall(r"\d+", text)[:2]))


def _probe(
    artifact: Artifact, target: str, prompts: str | None, intact: bool, progress: Progress
) -> tuple[Acceptance | None, list[Finding]]:
    try:
        drafter = open_artifact(artifact, target)
    except InputError as refusal:
        return None, [warning("probe", f"It was not run: {refusal.cause}", refusal.cure)]
    folder = RunFolder.holding(Path(artifact.place))
    _, pool = evaluation_prompts(EvalSettings(prompts=prompts or settings_of(folder).prompts), folder)
    options = Options(
        depth=min(PROBE_DEPTH, drafter.network.config.depth),
        generation=GenerationSettings(template_args=drafter.record.generation.template_args),
        max_new_tokens=PROBE_TOKENS,
        turns=1,
    )
    spread = pool[:: max(1, len(pool) // PROBE_PROMPTS)][:PROBE_PROMPTS]
    (found,) = compare([drafter], drafter.load_target(target), spread, options, progress=progress)
    judged = found.judged  # even a broken drafter may predict a reply that loops
    if not judged.prompts:
        problem = "The probe tells nothing, as every reply of the target repeats itself in a loop"
        return None, [warning("probe", problem, "Give other --prompts.")]
    figure = f"its acceptance length is {judged.acceptance_length:.2f} at depth {found.depth}"
    # Files that are still as drafthead trained and proved them are not broken, however little they gain.
    proven = intact and drafter.record.training is not None
    verdicts = []
    if judged.acceptance_length < BROKEN_BELOW and not proven:
        cure = (
            "Check its target, taps and token map against its training, or try --prompts like those it was trained on."
        )
        verdicts.append(error("probe", f"It is broken or untrained: {figure}, hardly above guessing", cure))
    elif judged.acceptance_length < WEAK_BELOW:
        cure = "Train it on more of your own traffic, or measure it on that with `drafthead eval`."
        verdicts.append(warning("probe", f"It works, but is weak: {figure}", cure))
    return Acceptance.model_validate(judged.model_dump()), verdicts
