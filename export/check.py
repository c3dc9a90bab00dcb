"""Tell whether an engine would draft with a checkpoint's files as their author meant. Nothing here runs a model."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from drafthead.configs.engines.base import Serving
from drafthead.configs.engines.positions import can_raise_position_limit
from drafthead.configs.engines.registry import refusal
from drafthead.configs.methods import LOOKUP_ROPE
from drafthead.configs.sections.export import ExportSettings
from drafthead.configs.target_facts import TargetFacts
from drafthead.errors import InputError, join_names
from drafthead.export import merge_lora
from drafthead.export.artifact import Artifact
from drafthead.export.deploy.places import MERGED_TARGET_FOLDER
from drafthead.export.engines.registry import checkpoint_format, get_engine, read_as_author, read_as_engine
from drafthead.export.findings import Finding, error, warning
from drafthead.export.state_dict.adapter import RESTORE, StateDictError, reading_config
from drafthead.export.state_dict.block import method_fields
from drafthead.export.state_dict.causal_lm import tokenizer_difference
from drafthead.export.state_dict.eagle import TAPS, rope_parameters
from drafthead.models.drafters.block_config import BlockConfig
from drafthead.models.drafters.checkpoint import CONFIG
from drafthead.models.drafters.config import DrafterConfig
from drafthead.models.drafters.draft_model import DraftModelConfig
from drafthead.models.drafters.eagle_config import EagleConfig, layer_like, llama_rope
from drafthead.models.drafters.medusa import MedusaConfig
from drafthead.models.drafters.registry import network_class
from drafthead.models.target.files import TargetFiles
from drafthead.models.target.fingerprint import are_related, sample_values

CHANGED = "changed"  # the topic of tensors that no longer have their exported values
EMBEDDING = "embed_tokens.weight"
STORED_HEAD = re.compile(r"(lm_heads?(\.\d+)?|(medusa_head[._])?\d+\.\d+)\.weight")
HALF_PRECISION_ERROR = 0.02  # the most that a cast explains, as a share of the largest value
IDLE_FIELDS = ("enable_confidence_head", "confidence_head_with_markov")  # they change no draft
VALUES_AT_ONCE = 2**24
USE_OWN_TARGET = "Serve it with its own target."


def check_files(
    artifact: Artifact, engine: str, version: object = None, target: TargetFiles | None = None
) -> list[Finding]:
    """Return what the engine would refuse or misread. Of the target it reads only the config and the tokenizer.

    `version` is what the engine's `parse_version` gives. By default it is the export's own, or else the default.
    """
    findings = [
        *_reading_findings(artifact, _serving_to_check(artifact, engine, version, target), target),
        *_encoding_findings(artifact),
        *value_findings(artifact, artifact.weights),
        *_merged_target_findings(artifact),
    ]
    return list(dict.fromkeys(findings))


def check_target_weights(artifact: Artifact, target: TargetFiles) -> Iterator[Finding]:
    """Yield an error if the drafter was made for other weights than this target's, judging by the embedding alone.

    Call it once `check_files` has found that the sizes agree.
    """
    if not network_class(artifact.method).config_class.reads_hidden_states:  # it needs only the target's text
        return
    embedding = sample_values(target.embedding())
    recorded = artifact.manifest.record.target.embedding_sample if artifact.manifest else None
    if recorded and not are_related(embedding, recorded):
        problem = f"It was made for a model of the same shape as {target.facts.model}, with unrelated weights"
        yield error("target", problem, USE_OWN_TARGET)
    else:
        yield from embedding_findings(artifact, target)


def embedding_findings(artifact: Artifact, target: TargetFiles) -> Iterator[Finding]:
    """Yield an error if a stored embedding is not the target's.

    Trainers copy the target's embedding and freeze it, but some save a random one by mistake, which engines then use.
    """
    for name in artifact.weights:
        is_embedding = name.removeprefix("model.") == EMBEDDING
        if is_embedding and not are_related(sample_values(target.embedding()), sample_values(artifact.weights[name])):
            yield error(
                "embedding",
                f"Its {name} is unrelated to the embedding of {target.facts.model}: it is random, or another model's",
                "If that is its target, `drafthead export --target-embedding` puts the target's in its place. "
                "If not, name its own with --target.",
            )


def value_findings(artifact: Artifact, names: Iterable[str]) -> Iterator[Finding]:
    """Yield what is wrong with the values of these tensors, which are read one at a time."""
    exported_samples = artifact.manifest.samples if artifact.manifest else {}
    non_finite = []
    changed = []
    for name in names:
        tensor = artifact.weights[name]
        if not all(part.float().isfinite().all() for part in tensor.flatten().split(VALUES_AT_ONCE)):
            non_finite.append(name)
        elif name.endswith(".weight") and not tensor.is_floating_point():
            yield error("values", f"{name} holds only integers", RESTORE)
        elif STORED_HEAD.fullmatch(name) and not tensor.any():
            yield error("values", f"{name} holds only zeros", RESTORE)
        elif _has_changed(tensor, exported_samples.get(name)):
            changed.append(name)
    if non_finite:
        yield error("non-finite", f"There is NaN or infinity in {join_names(non_finite)}", RESTORE)
    if changed:
        cure = f"{RESTORE} If you trained it further, delete drafthead.json."
        yield error(CHANGED, f"The values of {join_names(changed)} are not those that were exported", cure)


def _has_changed(tensor: Tensor, exported_sample: list[float] | None) -> bool:
    if not exported_sample or not tensor.numel():
        return False
    exported = torch.tensor(exported_sample)
    present = torch.tensor(sample_values(tensor, len(exported_sample)))
    return bool((present - exported).abs().max() > HALF_PRECISION_ERROR * exported.abs().max())


def _serving_to_check(artifact: Artifact, engine: str, version: object, target: TargetFiles | None) -> Serving:
    """Return the drafter on this engine. An export for the same engine brings its settings, and any its target."""
    manifest = artifact.manifest
    settings = manifest.settings if manifest and manifest.engine == engine else ExportSettings()
    recorded_target = manifest.record.served_target if manifest else None
    serving = settings.serving(engine, artifact.method, target=target.facts if target else recorded_target)
    if version is None and not artifact.is_export_for(engine):
        version = get_engine(engine).version_of_files(artifact)
    if version is None or serving.engine.version_key is None:
        return serving
    return serving.with_settings(**{serving.engine.version_key: version})


def _reading_findings(artifact: Artifact, serving: Serving, target: TargetFiles | None) -> Iterator[Finding]:
    """Read the files as their author meant them and as the engine would, and yield what differs or cannot be read."""
    intended_configs = [artifact.manifest.drafter] if artifact.manifest else []
    try:
        intended = read_as_author(artifact, serving.target)
    except StateDictError as problem:
        yield error("config", problem.cause, problem.cure)
    else:
        intended_configs.append(intended.config)
        serving = replace(serving, shape=intended_configs[0].shape)
        yield from intended.doubts

    if refused := refusal(serving, trained=True):
        yield error("engine", refused.cause, refused.cure)
    else:
        yield from map(_caution_finding, serving.engine.cautions(serving))
    if serving.mode is None:
        return

    try:
        adapter = read_as_engine(artifact, serving)
        yield from adapter.findings(artifact.weights)
        with reading_config():
            yield from checkpoint_format(serving).findings(artifact, adapter, serving=serving)
    except StateDictError as problem:
        yield error("config", problem.cause, problem.cure)
        return

    engine = get_engine(serving.engine.name)
    for config in intended_configs:
        yield from _misreadings(config, adapter.config, serving)
    if serving.target:
        yield from _size_findings(adapter.config, serving.target)
        yield from _position_findings(adapter.config, serving.target, is_raised=engine.raises_position_limit(serving))
    if target:
        yield from _identity_findings(artifact, adapter.config, target)
        yield from _rope_findings(adapter.config, target)
        yield from engine.target_findings(lambda: target, serving)


def _caution_finding(caution: str) -> Finding:
    """Return an engine's caution as a warning. Its first sentence is the problem, and any others are the cure."""
    problem, _, advice = caution.partition(". ")
    return warning("engine", problem.removesuffix("."), advice or "Try it on that engine before you rely on it.")


def _encoding_findings(artifact: Artifact) -> Iterator[Finding]:
    config_file = artifact.repository.find(CONFIG)
    if config_file and json.detect_encoding(config_file.read_bytes()) != "utf-8":
        yield error("config", f"Engines cannot read its {CONFIG}", "Save it as UTF-8 with no byte-order mark.")


def _merged_target_findings(artifact: Artifact) -> Iterator[Finding]:
    """Yield what is wrong with the LoRA adapter and the merged target of an export that has them."""
    manifest = artifact.manifest
    if not (manifest and manifest.record.adapter and artifact.repository.is_local):
        return
    try:
        manifest.record.read_adapter(Path(artifact.repository.name))
        if merge_lora.merged_target_fingerprint(artifact.repository) != manifest.merged_target:
            yield error(
                "target", f"Its folder {MERGED_TARGET_FOLDER} lacks the merged model that it was trained for", RESTORE
            )
    except InputError as problem:
        yield error("target", problem.cause, problem.cure)
    training = manifest.record.training
    if training and training.drift and not training.drift.within_limit:
        cure = "Measure the merged model on your own tasks first."
        yield warning("drift", str(training.drift).removesuffix("."), cure)


# The engine's reading against the author's.


class _Setting(NamedTuple):
    """A setting that leaves every tensor's shape as it is, so that no loader notices when it is misread."""

    topic: str
    name: str


def _misreadings(intended: DrafterConfig, read: DrafterConfig, serving: Serving) -> Iterator[Finding]:
    read_values = _silent_settings(read)
    for setting, value in _silent_settings(intended).items():
        if read_values.get(setting) != value:
            problem = (
                f"{serving.engine.title} would take {read_values.get(setting)} for its {setting.name}, "
                f"which should be {value}"
            )
            yield error(setting.topic, problem, _misreading_cure(setting, intended, serving))
    may_own_head = read.method == "eagle3" or isinstance(read, BlockConfig)
    if may_own_head and read.borrows_head and not intended.borrows_head:
        yield error("missing", "It lacks lm_head.weight, so the target's head would take its place", RESTORE)


def _silent_settings(config: DrafterConfig) -> dict[_Setting, object]:
    settings: dict[_Setting, object] = {_Setting("taps", "taps"): list(config.taps)}
    if isinstance(config, MedusaConfig):
        settings[_Setting("config", "number of heads")] = config.depth
    if isinstance(config, EagleConfig):
        weightless_norms = set(config.switches) & {"norm_before_residual", "norm_output"}
        settings[_Setting("dropped", "norm switches")] = sorted(weightless_norms)
        layer = config.layer | {"rope_parameters": rope_parameters(config.layer), "sliding_window": config.window}
        settings |= _layer_settings(layer)
    if isinstance(config, BlockConfig):
        settings |= _block_settings(config)
    if isinstance(config, DraftModelConfig):
        settings |= _layer_settings(config.language_model.get("text_config", config.language_model))
    return settings


def _block_settings(config: BlockConfig) -> dict[_Setting, object]:
    windows = [layer.window for layer in config.visibility]
    fields = method_fields(config)
    return {
        **_layer_settings(config.layer | {"rope_parameters": rope_parameters(config.layer), "sliding_window": windows}),
        _Setting("causality", "layers' causality"): [layer.causal for layer in config.visibility],
        _Setting("first slot", "sample_from_anchor"): config.sample_from_anchor,
        _Setting("mask token", "mask_token_id"): config.mask_token_id,
        **{_Setting("dropped", name): value for name, value in fields.items() if name not in IDLE_FIELDS},
    }


def _layer_settings(keys: dict[str, Any]) -> dict[_Setting, object]:
    return {
        _Setting("rope", "RoPE"): keys.get("rope_parameters"),
        _Setting("dropped", "sliding window"): keys.get("sliding_window"),
        **{_Setting("config", key): keys.get(key) for key in ("rms_norm_eps", "hidden_act", "head_dim")},
    }


def _misreading_cure(setting: _Setting, intended: DrafterConfig, serving: Serving) -> str:
    taps_last_output = serving.target is not None and serving.target.num_layers in intended.taps
    if setting.topic == "taps" and taps_last_output:
        return (
            f"For an engine that reads the key, set {TAPS} to {list(intended.taps)} at the top level of its config. "
            "`drafthead export` cannot do that, as drafthead does not read the last layer's output."
        )
    return f"Restore its config, or convert it with `drafthead export --engine {serving.engine.name}`."


# The engine's reading against the target.


def _size_findings(config: DrafterConfig, target: TargetFacts) -> Iterator[Finding]:
    wrong_target_cure = "Serve it with its own target, or restore its config."
    if config.reads_hidden_states:
        cures = {"hidden_size": wrong_target_cure, "vocab_size": wrong_target_cure}
    else:
        cures = {"vocab_size": "If the two share a tokenizer, `drafthead export` pads it."}
    for size, cure in cures.items():
        if getattr(config, size) != getattr(target, size):
            problem = f"Its {size} is {getattr(config, size)}, and that of {target.model} is {getattr(target, size)}"
            yield error("target", problem, cure)
    if config.taps and config.taps[-1] > target.num_layers:
        problem = f"Its taps {list(config.taps)} pass the {target.num_layers} layers of {target.model}"
        yield error("taps", problem, wrong_target_cure)


def _position_findings(config: DrafterConfig, target: TargetFacts, *, is_raised: bool) -> Iterator[Finding]:
    """Yield a finding if the drafter's position limit is too low.

    `is_raised` says that the engine corrects that, where the drafter's RoPE allows it.
    """
    if not isinstance(config, EagleConfig | BlockConfig):
        return
    limit = config.layer["max_position_embeddings"]
    if limit >= target.max_positions:
        return
    problem = f"Its position limit is {limit}, and the target's {target.max_positions}"
    cure = f"Set max_position_embeddings to {target.max_positions}."
    if is_raised and can_raise_position_limit(config.layer):
        yield warning("positions", f"{problem}. This version of the engine raises the limit itself", cure)
    else:
        yield error(
            "positions",
            f"{problem}, so an engine may refuse or crash on a longer text",
            cure,
        )


def _identity_findings(artifact: Artifact, config: DrafterConfig, target: TargetFiles) -> Iterator[Finding]:
    """Yield an error if this is not the recorded target, or has another tokenizer than the one beside the drafter."""
    identity = target.identity()
    if artifact.manifest is None:
        if difference := tokenizer_difference(artifact.repository, target.repository):
            problem = f"The tokenizer beside it is not that of {identity.model}: {difference}"
            yield error("tokenizer", problem, USE_OWN_TARGET)
        return
    recorded = artifact.manifest.record.target
    try:
        recorded.compare(identity, reads_states=config.reads_hidden_states)
    except InputError as mismatch:
        tokenizers = {identity.tokenizer_fingerprint, recorded.tokenizer_fingerprint} - {None}
        yield error("tokenizer" if len(tokenizers) > 1 else "target", mismatch.cause, USE_OWN_TARGET)


def _rope_findings(config: DrafterConfig, target: TargetFiles) -> Iterator[Finding]:
    if not isinstance(config, EagleConfig | BlockConfig):
        return
    drafter_rope = llama_rope(rope_parameters(config.layer))
    target_rope = rope_parameters(layer_like(target.config.per_layer_config[0]))
    if drafter_rope not in (target_rope, LOOKUP_ROPE):
        cure = "That is right only if it was trained so; if not, copy the target's settings."
        yield warning("rope", f"Its RoPE is {drafter_rope}, and the target's {target_rope}", cure)
