"""EAGLE-3 as SpecForge and TorchSpec save it: the original's tensors, with two config keys of their own."""

from dataclasses import replace

from drafthead.configs.engines import TargetFacts, published_taps
from drafthead.export.artifact import Artifact
from drafthead.export.findings import Finding, warning
from drafthead.export.importers import eagle as original_eagle
from drafthead.export.state_dict.adapter import StateDictAdapter
from drafthead.export.state_dict.eagle import TAPS, named_taps, nested_taps

TORCHSPEC_MARK = "_torchspec_version"


def recognises(artifact: Artifact) -> bool:
    """Other trainers write this layout too, so it does not prove who wrote a checkpoint."""
    if artifact.architecture != "LlamaForCausalLMEagle3":
        return False
    return artifact.has(r"midlayer\.") or TORCHSPEC_MARK in artifact.config


def describe(artifact: Artifact, target: TargetFacts | None) -> StateDictAdapter:
    keys, marked = artifact.config, TORCHSPEC_MARK in artifact.config
    doubts = [] if marked or "norm_output" not in keys else [_older_meaning(bool(keys["norm_output"]))]
    nested, inputs = nested_taps(keys), []
    if nested and not named_taps(keys) and not original_eagle.are_inputs(nested, target):
        inputs = sorted(output + 1 for output in nested)  # both trainers number the layers' outputs
        if not marked and not (target and tuple(inputs) == published_taps(target.num_layers)):
            doubts.append(_other_numbering(nested, inputs))
    return replace(original_eagle.describe(artifact, target, inputs), doubts=doubts)


def _older_meaning(norm_output: bool) -> Finding:
    """Until its pull request 879, of September 2026, SpecForge's `norm_output` was the norm before the head."""
    reading = "the normed state is fed back" if norm_output else "it is a plain EAGLE-3"
    problem = (
        f"Its config has norm_output {str(norm_output).lower()}, which is read as engines read it: {reading}. "
        "Older SpecForge, before its pull request 879, meant the norm before the head by that key"
    )
    if norm_output:
        return warning("meaning", problem, "If that version trained it, remove the key.")
    return warning("meaning", problem, "If that version trained it, its head expects no norm, which no engine serves.")


def _other_numbering(nested: list[int], inputs: list[int]) -> Finding:
    problem = f"Its taps {nested} are read as layers' outputs, as in SpecForge, but nothing says who trained it"
    cure = f"To settle it, give {TAPS} at the top level: {inputs} for outputs, or {nested} for inputs."
    return warning("meaning", problem, cure)
