"""An export's model card, in the Hugging Face Hub's format. It holds names and figures, and none of the user's text."""

import json
import re
from pathlib import Path
from typing import Any

import yaml

from drafthead.configs.engines import NAMES
from drafthead.configs.schema import GenerationSettings
from drafthead.export.kubernetes import MANIFESTS, drafter_folder
from drafthead.export.launch import Deployment, Launch
from drafthead.export.manifest import Manifest, Measurement
from drafthead.models.trained import Record, TrainedDrafter

TITLES = {"eagle3": "EAGLE-3", "eagle": "EAGLE-1", "medusa": "Medusa", "draft_model": "Small-model"}
ALERT_AT = 0.75  # of the measured gain
UNMEASURED_FLOOR = 1.2
NO_BASELINE = 'job!~".*baseline.*"'


def card(drafter: TrainedDrafter, manifest: Manifest, launch: Launch) -> str:
    record, title = manifest.record, f"{TITLES[manifest.drafter.method]} drafter for {NAMES[manifest.engine]}"
    revision = f" at revision {_code(record.target.revision)}" if record.target.revision else ""
    notes = [
        launch.engine_versions,
        *(caution for caution in launch.cautions if caution != launch.engine_versions),
        f"It is meant for {_sampling((manifest.measured or record).generation)}, with no penalties. "
        "A server applies the target's own generation_config.json unless told otherwise.",
        "If this folder moves, change its path in the command.",
    ]
    parts = [
        f"---\n{_yaml(_metadata(manifest, title))}---",
        f"# {title}",
        f"It drafts {_shape(manifest.drafting.depth, manifest.drafting.tree)} per round for "
        f"{_code(record.target.model)}{revision}. Exported by drafthead {record.drafthead_version}.",
        *("## Data", _data(record)),
        *("## Acceptance", _acceptance(manifest)),
        *("## Serving", _block(launch.command, "sh"), "\n".join(f"- {_escaped(note)}" for note in notes)),
        *(f"{caption}:\n\n{_block(command, 'sh')}" for caption, command in launch.other_commands.items()),
        *(["## Kubernetes", _kubernetes(drafter, launch.deployment)] if launch.deployment else []),
        *("## Alert", *_alert(manifest, launch)),
    ]
    return "\n\n".join(parts) + "\n"


def _metadata(manifest: Manifest, title: str) -> dict[str, Any]:
    model, measured = manifest.record.target.model, manifest.measured
    keys: dict[str, Any] = {} if Path(model).is_absolute() else {"base_model": model}  # the Hub refuses a path
    keys["pipeline_tag"] = "text-generation"
    keys["tags"] = ["speculative-decoding", "drafthead", manifest.drafter.method, manifest.engine]
    if measured and (score := manifest.score):
        name = f"Acceptance length with {_shape(score.depth, score.paths)}"
        result = {
            "task": {"type": "text-generation"},
            "dataset": {"type": "custom", "name": _prompt_set(measured)},
            "metrics": [{"type": "acceptance_length", "name": name, "value": round(score.acceptance_length, 3)}],
        }
        keys["model-index"] = [{"name": title, "results": [result]}]
    return keys


def _data(record: Record) -> str:
    training = record.training
    if training is None:
        return f"Unknown: it was converted from {_code(str(record.imported_from))}, whose licence still applies."
    prompts = ", ".join(map(_code, training.sources)) or "the target's own"
    writer = "the target" if training.settings["data.regenerate"] else "the sources' authors"
    return (
        f"Trained for {training.best_step} steps on {training.supervised_tokens:,} reply tokens, written by {writer}, "
        f"in samples of up to {training.settings['data.max_length']:,} tokens. Prompts: {prompts}."
        + (f" It continues {_code(training.init)}, whose licence still applies." if training.init else "")
    )


def _acceptance(manifest: Manifest) -> str:
    measured, score, tree = manifest.measured, manifest.score, manifest.drafting.tree
    if measured is None or score is None:
        command = f"drafthead eval --depth {manifest.drafting.depth} --output DIR"
        return f"Not measured. Run `{command}`, and export again with `--evaluation DIR`."
    interval = f" (95% interval {score.ci95[0]:.2f} to {score.ci95[1]:.2f})" if measured.prompts > 1 else ""
    rates = ", ".join(f"{rate:.1%}" for rate in score.per_depth)
    sampled = " and sampled drafts" * (measured.drafts == "sampled" and not score.paths)
    return (
        f"Acceptance length **{score.acceptance_length:.3f}** tokens per verification{interval}, with "
        f"{_shape(score.depth, score.paths)}{sampled}. Rounds that accept at least 1, 2, ... drafts: {rates}. "
        f"Measured by `drafthead eval` with {_code(measured.target)} in {measured.dtype}, "
        f"at {_sampling(measured.generation)}, on {measured.prompts} "
        f"prompts ({_code(_prompt_set(measured))}) with replies of up to {measured.max_new_tokens} tokens. "
        "It is not a speed-up." + " The served tree contains those drafts, and more." * (tree != score.paths)
    )


def _shape(depth: int, tree: list[list[int]] | None) -> str:
    return f"a tree of {len(tree)} tokens ({depth} deep)" if tree else f"a chain of {depth} token{'s' * (depth > 1)}"


def _kubernetes(drafter: TrainedDrafter, deployment: Deployment) -> str:
    needs = [f"this folder as {_code(drafter_folder(drafter))}"]
    needs += [f"the target as {_code(deployment.target_folder)}"] if deployment.target_folder else []
    text = (
        f"`{MANIFESTS['baseline']}` and `{MANIFESTS['speculative']}` differ only in speculation. Both mount the "
        f"PersistentVolumeClaim `models`, which must be shareable and hold {' and '.join(needs)}."
    )
    if deployment.accelerator == "trainium":
        text += " They claim Trainium2 chips through Neuron's DRA driver, on EKS 1.34 or newer."
    else:
        text += " A gated target takes its token from the Secret `hf-token`, key `token`."
    if deployment.image.startswith("REGISTRY/"):
        text += " In `image`, REGISTRY stands for the host of AWS's public container gallery or of your mirror: "
        text += "replace it, or export with `export.nxdi.image` set."
    return text


def _alert(manifest: Manifest, launch: Launch) -> list[str]:
    known = manifest.score
    floor = 1 + ALERT_AT * (known.acceptance_length - 1) if known else UNMEASURED_FLOOR

    def rate(counter: str) -> str:
        model = json.dumps(manifest.record.target.model, ensure_ascii=False)
        return f"sum by (job) (rate(vllm:{counter}{{model_name={model}, {NO_BASELINE}}}[15m]))"

    text = "This Prometheus rule fires when acceptance " + (
        f"has lost {1 - ALERT_AT:.0%} of its measured gain." if known else f"is below {floor}."
    )
    if launch.counts_drafts:
        length = f"1 + {rate('spec_decode_num_accepted_tokens_total')} / {rate('spec_decode_num_drafts_total')}"
    else:
        old = manifest.settings.nxdi.generation == 1
        steps = "time_per_output_token_seconds_count" if old else "inter_token_latency_seconds_count"
        length = f"{rate('generation_tokens_total')} / {rate(steps)}"
        text += " vLLM does not see NxDI's drafts, so it counts tokens per decoding step."
        text += (
            "" if launch.deployment else " `inference_demo` has no metrics, so your own server must export these two."
        )
    rule = {"alert": "SpeculativeAcceptanceLow", "expr": f"{length} < {floor:.2f}", "for": "30m"}
    rule_file = {"groups": [{"name": "drafthead", "rules": [rule]}]}
    return [text, _block(_yaml(rule_file).rstrip(), "yaml")]


def _prompt_set(measured: Measurement) -> str:
    name = measured.prompt_set or "unnamed"
    return "drafthead's model-written prompts" if name == "shipped" else name


def _sampling(settings: GenerationSettings) -> str:
    rest = f", top_p {settings.top_p:g} and top_k {settings.top_k}" if settings.temperature else ""
    return f"temperature {settings.temperature:g}{rest}"


def _yaml(value: object) -> str:
    return yaml.safe_dump(value, sort_keys=False, allow_unicode=True, width=2**20)


def _fence(text: str, shortest: int) -> str:
    return "`" * max(shortest, 1 + max(map(len, re.findall("`+", text)), default=0))


def _block(text: str, language: str) -> str:
    return f"{_fence(text, 3)}{language}\n{text}\n{_fence(text, 3)}"


def _code(text: str) -> str:
    padding = " " * ("`" in text)
    return _fence(text, 1) + padding + " ".join(text.splitlines()) + padding + _fence(text, 1)


def _escaped(note: str) -> str:
    """Notes are ours, but may end in the user's JSON."""
    words, brace, rest = note.partition("{")
    return words + (_code(brace + rest) if brace else "")
