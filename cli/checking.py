"""`drafthead check`: the findings in an artifact's files, and a short run that tells broken drafters from weak ones."""

from pathlib import Path
from typing import NamedTuple

from pydantic import BaseModel

from drafthead.cli.evaluate import evaluation_prompts, settings_of
from drafthead.cli.remote import open_remote_target, server_at
from drafthead.configs.engines.registry import engine_spec
from drafthead.configs.sections.eval import EvalSettings
from drafthead.configs.sections.target import GenerationSettings
from drafthead.data.chat.conversation import Conversation
from drafthead.data.chat.rendering import Rendering
from drafthead.errors import InputError
from drafthead.eval.acceptance.statistics import Acceptance
from drafthead.eval.evaluation import Options, compare
from drafthead.export.artifact import Artifact
from drafthead.export.check import CHANGED, check_files, check_target_weights
from drafthead.export.findings import Finding, error, warning
from drafthead.export.opening import open_artifact, trained_folder
from drafthead.export.wandb_reference import downloaded
from drafthead.models.target.files import TargetFiles
from drafthead.progress import SILENT, Progress
from drafthead.run_dir import RunFolder

PROBE_PROMPTS = 8
PROBE_TOKENS = 64
PROBE_DEPTH = 3
# Acceptance lengths. Always guessing the commonest token gives about 1.05, and published drafters give 2 and more.
BROKEN_BELOW = 1.1
WEAK_BELOW = 1.5

# After an error of these topics, the target's weights cannot be compared with the drafter's.
MISMATCH_TOPICS = {"target", "tokenizer", "shape"}
# After an error of any other topic, a run would not show what the engine does.
RUNNABLE_TOPICS = {CHANGED, "positions"}


class CheckReport(BaseModel, frozen=True):
    """The result of checking one artifact for one engine."""

    artifact: str
    engine: str
    passed: bool
    findings: list[Finding]
    target: str | None  # the model whose config it was compared with
    probe: Acceptance | None  # None if it was not run


class _Probe(NamedTuple):
    acceptance: Acceptance | None
    findings: list[Finding]


def check(
    path: str | Path,
    engine: str,
    *,
    target: str | None = None,
    engine_version: str | None = None,
    prompts: str | None = None,
    server: str | None = None,
    probe: bool = True,
    progress: Progress = SILENT,
) -> CheckReport:
    """Return what an engine would refuse or misread in an artifact, or in the export of a run folder.

    If `target` has weights, the drafter is also run on a few `prompts`, unless `probe` is off. With the URL of a
    `server` of hidden states, that loads none of the target's layers.
    """
    spec = engine_spec(engine)
    version = None if engine_version is None else spec.parse_version(engine_version)
    export_in_run = RunFolder(path).export / engine
    if export_in_run.is_dir():
        path = export_in_run
    place = downloaded(path)
    if trained_folder(place):
        problem = f"The drafter is in drafthead's own format, which {spec.title} does not read"
        findings = [error("format", problem, f"Write its export with `drafthead export --engine {engine}`.")]
        return CheckReport(artifact=str(path), engine=engine, passed=False, findings=findings, target=None, probe=None)

    artifact = Artifact(place)
    target_files = TargetFiles(target) if target else None
    findings = check_files(artifact, engine, version, target_files)
    exported_for = artifact.manifest.engine if artifact.manifest else engine
    if exported_for != engine and _error_topics(findings):
        problem = f"This export was made for {exported_for}, and {spec.title} cannot serve it as it is"
        findings.insert(0, error("format", problem, f"Convert it with `drafthead export --engine {engine}`."))
    acceptance = None
    if target_files and probe and _error_topics(findings).isdisjoint(MISMATCH_TOPICS) and target_files.weights:
        findings += check_target_weights(artifact, target_files)
        if _error_topics(findings) <= RUNNABLE_TOPICS:
            is_unchanged = CHANGED not in _error_topics(findings)
            result = _probe(
                artifact, target_files.facts.model, prompts, server, is_unchanged=is_unchanged, progress=progress
            )
            acceptance = result.acceptance
            findings += result.findings
    return CheckReport(
        artifact=str(path),
        engine=engine,
        passed=not _error_topics(findings),
        findings=sorted(findings, key=lambda finding: finding.severity),
        target=target_files.facts.model if target_files else None,
        probe=acceptance,
    )


def _error_topics(findings: list[Finding]) -> set[str]:
    return {finding.topic for finding in findings if finding.severity == "error"}


def _probe(
    artifact: Artifact,
    target: str,
    prompts: str | None,
    server_url: str | None,
    *,
    is_unchanged: bool,
    progress: Progress,
) -> _Probe:
    """Replay the drafter greedily on a few prompts, and judge its acceptance length."""
    try:
        drafter = open_artifact(artifact, target)
    except InputError as refusal:
        return _Probe(
            None, [warning("probe", f"The drafter was not tried on any prompt: {refusal.cause}", refusal.cure)]
        )
    conversations = _probe_prompts(artifact, prompts, Rendering.of_drafter(drafter, target))
    options = Options(
        depth=min(PROBE_DEPTH, drafter.network.config.depth),
        generation=GenerationSettings(template_args=drafter.record.generation.template_args),
        max_new_tokens=PROBE_TOKENS,
        turns=1,
    )
    server = server_at(server_url, RunFolder.containing(Path(artifact.place))) if server_url else None
    running = open_remote_target([drafter], target, server, progress) if server else drafter.load_target(target)
    (evaluation,) = compare([drafter], running, conversations, options, progress=progress)
    scores = evaluation.judged  # without the replies that loop, which even a broken drafter may predict
    if not scores.prompts:
        problem = "The probe tells nothing, as every reply of the target repeats itself in a loop"
        return _Probe(None, [warning("probe", problem, "Give other --prompts.")])
    # Files that are still as drafthead trained and proved them are not broken, however little they gain.
    is_proven = is_unchanged and drafter.record.training is not None
    findings = _judge(scores.acceptance_length, evaluation.depth, is_proven=is_proven)
    return _Probe(Acceptance.model_validate(scores.model_dump()), findings)


def _probe_prompts(artifact: Artifact, prompts: str | None, rendering: Rendering) -> list[Conversation]:
    """Return a few prompts, spread evenly over the named ones, or else over the run's or the shipped ones."""
    run = RunFolder.containing(Path(artifact.place))
    _, conversations = evaluation_prompts(EvalSettings(prompts=prompts or settings_of(run).prompts), run, rendering)
    stride = max(1, len(conversations) // PROBE_PROMPTS)
    return conversations[::stride][:PROBE_PROMPTS]


def _judge(acceptance_length: float, depth: int, *, is_proven: bool) -> list[Finding]:
    figure = f"its acceptance length is {acceptance_length:.2f} at depth {depth}"
    if acceptance_length < BROKEN_BELOW and not is_proven:
        cure = (
            "Check its target, taps and token map against its training, or try --prompts like those it was trained on."
        )
        return [error("probe", f"The drafter is broken or untrained: {figure}, hardly above guessing", cure)]
    if acceptance_length < WEAK_BELOW:
        cure = "Train it on more of your own traffic, or measure it on that with `drafthead eval`."
        return [warning("probe", f"The drafter works, but is weak: {figure}", cure)]
    return []
