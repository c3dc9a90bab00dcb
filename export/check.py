"""Would this engine draft with these files as their author meant? Nothing here runs a model."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import torch

from drafthead.configs.engines import NAMES, Serving, TargetFacts
from drafthead.configs.sections.export import Engine, ExportSettings
from drafthead.errors import InputError, listed
from drafthead.export import merge_lora as merged_target
from drafthead.export.artifact import Artifact
from drafthead.export.deploy.launch import MERGED
from drafthead.export.engines import registry as formats
from drafthead.export.findings import Finding, error, warning
from drafthead.export.importers import registry as published
from drafthead.export.state_dict.adapter import RESTORE, StateDictAdapter, StateDictError, reading_config
from drafthead.export.state_dict.causal_lm import first_difference
from drafthead.export.state_dict.eagle import TAPS, rope_of
from drafthead.models.drafters.attention import layer_like
from drafthead.models.drafters.base import DrafterConfig
from drafthead.models.drafters.checkpoint import CONFIG
from drafthead.models.target.files import TargetFiles
from drafthead.models.target.fingerprint import akin, sample

Version = tuple[int, ...]
CHANGED = "changed"
EMBEDDING = "embed_tokens.weight"
HEAD = re.compile(r"(lm_heads?(\.\d+)?|(medusa_head[._])?\d+\.\d+)\.weight")
PAD = "If the two share a tokenizer, `drafthead export` pads it."
FIRST_VLLM_TO_RAISE_POSITIONS = (0, 32)  # the oldest in which it was seen


def check_files(
    artifact: Artifact, engine: Engine, version: Version | None = None, target: TargetFiles | None = None
) -> list[Finding]:
    """For NxDI, `version` is the generation. Of the target it reads the config and the tokenizer."""
    manifest = artifact.manifest
    settings = manifest.settings if manifest and manifest.engine == engine else ExportSettings()
    if version and engine == "nxdi":
        settings = settings.with_setting("nxdi", "generation", version[0])
    facts = target.facts if target else manifest.record.target if manifest else None
    found = _layout_findings(artifact, Serving(engine, settings, artifact.method, facts), version, target)
    if (config := artifact.repository.find(CONFIG)) and json.detect_encoding(config.read_bytes()) != "utf-8":
        found.append(error("config", f"Engines cannot read its {CONFIG}", "Save it as UTF-8 with no byte-order mark."))
    return list(dict.fromkeys([*found, *value_findings(artifact, artifact.weights), *_adapter_findings(artifact)]))


def check_target_weights(artifact: Artifact, target: TargetFiles) -> Iterator[Finding]:
    """Reads the target's embedding alone. Call it once `check_files` has found that the sizes agree."""
    if artifact.method == "draft_model":  # it reads nothing of the target but its text
        return
    embedding = sample(target.embedding())
    recorded = artifact.manifest.record.target.embedding_sample if artifact.manifest else None
    if recorded and not akin(embedding, recorded):
        problem = f"It was made for a model of the same shape as {target.facts.model}, with unrelated weights"
        yield error("target", problem, "Serve it with its own target.")
    else:
        yield from embedding_findings(artifact, target)


def embedding_findings(artifact: Artifact, target: TargetFiles) -> Iterator[Finding]:
    """Trainers copy the target's embedding and freeze it, and some save a random one by mistake. Engines use it."""
    for name in artifact.weights:
        if name.removeprefix("model.") != EMBEDDING:
            continue
        if not akin(sample(target.embedding()), sample(artifact.weights[name])):
            problem = (
                f"Its {name} is unrelated to the embedding of {target.facts.model}: it is random, or another model's"
            )
            cure = (
                "If that is its target, `drafthead export --target-embedding` puts the target's in its place. "
                "If not, name its own with --target."
            )
            yield error("embedding", problem, cure)


def _layout_findings(
    artifact: Artifact, serving: Serving, version: Version | None, target: TargetFiles | None
) -> list[Finding]:
    found: list[Finding] = []
    meant = [artifact.manifest.drafter] if artifact.manifest else []
    try:
        described = published.describe(artifact, serving.target)
        meant.append(described.config)
        found += described.doubts
        serving = replace(serving, shape=meant[0].shape)
    except StateDictError as problem:
        found.append(error("config", problem.cause, problem.cure))
    if refusal := serving.obstacle(trained=True):
        found.append(error("engine", refusal.cause, refusal.cure))
    if serving.mode is None:
        return found
    try:
        layout, engine = formats.view(artifact, serving), formats.ENGINES[serving.engine]
        found += layout.findings(artifact.weights)
        with reading_config():
            found += engine.findings(artifact, layout, serving, version)
    except StateDictError as problem:
        return [*found, error("config", problem.cause, problem.cure)]
    for config in meant:
        found += _misreadings(config, layout.config, serving)
    if serving.target:
        raised = serving.engine == "vllm" and (version or ()) >= FIRST_VLLM_TO_RAISE_POSITIONS
        found += _size_findings(layout.config, serving.target, positions_raised=raised)
    if target:
        found += [*_target_findings(artifact, layout, target), *engine.target_findings(lambda: target, serving)]
    return found


def value_findings(artifact: Artifact, names: Iterable[str]) -> Iterator[Finding]:
    """Reads the tensors of these names, one at a time."""
    samples, broken, changed = artifact.manifest.samples if artifact.manifest else {}, [], []
    for name in names:
        tensor = artifact.weights[name]
        if not all(part.float().isfinite().all() for part in tensor.flatten().split(2**24)):
            broken.append(name)
        elif name.endswith(".weight") and (
            not tensor.is_floating_point() or (HEAD.fullmatch(name) and not tensor.any())
        ):
            yield error("values", f"{name} holds only {'zeros' if tensor.is_floating_point() else 'integers'}", RESTORE)
        elif samples.get(name) and tensor.numel():
            then, now = torch.tensor(samples[name]), torch.tensor(sample(tensor, len(samples[name])))
            if (now - then).abs().max() > 0.02 * then.abs().max():  # more than a cast to half precision explains
                changed.append(name)
    if broken:
        yield error("non-finite", f"There is NaN or infinity in {listed(broken)}", RESTORE)
    if changed:
        cure = f"{RESTORE} If you trained it further, delete drafthead.json."
        yield error(CHANGED, f"The values of {listed(changed)} are not those that were exported", cure)


def _adapter_findings(artifact: Artifact) -> Iterator[Finding]:
    manifest, repository = artifact.manifest, artifact.repository
    if not (manifest and manifest.record.adapter and repository.is_local):
        return
    try:
        manifest.record.read_adapter(Path(repository.name))
        if merged_target.fingerprint(repository) != manifest.merged_target:
            yield error("target", f"Its folder {MERGED} lacks the merged model that it was trained for", RESTORE)
    except InputError as problem:
        yield error("target", problem.cause, problem.cure)
    if (drift := manifest.record.training and manifest.record.training.drift) and not drift.within_limit:
        yield warning("drift", str(drift).removesuffix("."), "Measure the merged model on your own tasks first.")


def _misreadings(meant: DrafterConfig, read: DrafterConfig, serving: Serving) -> Iterator[Finding]:
    """The settings that leave every shape as it is, so that no loader notices them."""

    def aspects(config: DrafterConfig) -> dict[tuple[str, str], object]:
        own = config.language_model.get("text_config", config.language_model)
        norms = [switch for switch in config.switches if switch in ("norm_before_residual", "norm_output")]
        return {
            ("taps", "taps"): list(config.taps),
            ("rope", "RoPE"): rope_of(config.layer) if config.layer else own.get("rope_parameters"),
            ("dropped", "norm switches"): sorted(norms),
            ("dropped", "sliding window"): own.get("sliding_window", config.window),
            ("config", "number of heads"): config.depth if config.method == "medusa" else None,
            **{("config", key): (config.layer or own).get(key) for key in ("rms_norm_eps", "hidden_act", "head_dim")},
        }

    cure = f"Restore its config, or convert it with `drafthead export --engine {serving.engine}`."
    for ((topic, name), own), seen in zip(aspects(meant).items(), aspects(read).values(), strict=True):
        if seen != own:
            problem = f"{NAMES[serving.engine]} would take {seen} for its {name}, which should be {own}"
            yield error(topic, problem, _taps_cure(meant, serving, cure) if topic == "taps" else cure)
    if read.borrows_head and not meant.borrows_head and read.method == "eagle3":
        yield error("missing", "It lacks lm_head.weight, so the target's head would take its place", RESTORE)


def _taps_cure(meant: DrafterConfig, serving: Serving, usual: str) -> str:
    """`export` cannot convert a drafter that taps the target's last output."""
    if not (serving.target and serving.target.num_layers in meant.taps):
        return usual
    return (
        f"For vLLM, set {TAPS} to {list(meant.taps)} at the top level of its config. "
        "`drafthead export` cannot do it: not to read the last layer's output is a limit of drafthead's."
    )


def _size_findings(config: DrafterConfig, target: TargetFacts, positions_raised: bool) -> Iterator[Finding]:
    cure = "Serve it with its own target, or restore its config."
    for size in ("vocab_size",) if config.language_model else ("hidden_size", "vocab_size"):
        if getattr(config, size) != getattr(target, size):
            problem = f"Its {size} is {getattr(config, size)}, and that of {target.model} is {getattr(target, size)}"
            yield error("target", problem, PAD if config.language_model else cure)
    if config.taps and config.taps[-1] > target.num_layers:
        problem = f"Its taps {list(config.taps)} pass the {target.num_layers} layers of {target.model}"
        yield error("taps", problem, cure)
    if (limit := config.layer.get("max_position_embeddings", target.max_positions)) < target.max_positions:
        yield (warning if positions_raised else error)(
            "positions",
            f"Its position limit is {limit}, and the target's {target.max_positions}, so an engine may "
            "refuse or crash on a longer text (vLLM 0.32 raises the limit itself)",
            f"Set max_position_embeddings to {target.max_positions}.",
        )


def _target_findings(artifact: Artifact, layout: StateDictAdapter, target: TargetFiles) -> Iterator[Finding]:
    given, own_target = target.identity(), "Serve it with its own target."
    if artifact.manifest:
        try:
            artifact.manifest.record.target.compare(given, reads_states=artifact.method != "draft_model")
        except InputError as mismatch:
            tokenizers = {given.tokenizer_fingerprint, artifact.manifest.record.target.tokenizer_fingerprint} - {None}
            yield error("tokenizer" if len(tokenizers) > 1 else "target", mismatch.cause, own_target)
    elif difference := first_difference(artifact.repository, target.repository):
        yield error("tokenizer", f"The tokenizer beside it is not that of {given.model}: {difference}", own_target)
    if layout.config.layer:
        ours, theirs = rope_of(layout.config.layer), rope_of(layer_like(target.config.per_layer_config[0]))
        if ours != theirs:
            cure = "That is right only if it was trained so; if not, copy the target's settings."
            yield warning("rope", f"Its RoPE is {ours}, and the target's {theirs}", cure)
