"""EAGLE-3 as SpecForge and TorchSpec save it: the original code's tensors, with two config keys of their own."""

from dataclasses import replace

from drafthead.configs.target_facts import TargetFacts, published_taps
from drafthead.export.artifact import Artifact
from drafthead.export.findings import Finding, warning
from drafthead.export.importers import eagle
from drafthead.export.state_dict.adapter import StateDictAdapter
from drafthead.export.state_dict.eagle import TAPS, named_taps, nested_taps

TORCHSPEC_MARK = "_torchspec_version"


def recognises(artifact: Artifact) -> bool:
    """Return whether the files have these trainers' layout. Others write it too, so it does not prove who did."""
    if artifact.architecture != "LlamaForCausalLMEagle3":
        return False
    return artifact.has(r"midlayer\.") or TORCHSPEC_MARK in artifact.config


def describe(artifact: Artifact, target: TargetFacts | None) -> StateDictAdapter:
    """Return the EAGLE-3 drafter in these files, with a doubt for each key that could mean something else."""
    keys = artifact.config
    trainer_is_known = TORCHSPEC_MARK in keys
    doubts = []
    if "norm_output" in keys and not trainer_is_known:
        doubts.append(_norm_output_doubt(bool(keys["norm_output"])))

    nested = nested_taps(keys)
    inputs = []
    if nested and not named_taps(keys) and not eagle.must_number_inputs(nested, target):
        inputs = sorted(output + 1 for output in nested)  # both trainers number the layers' outputs
        are_published = target is not None and tuple(inputs) == published_taps(target.num_layers)
        if not trainer_is_known and not are_published:
            doubts.append(_numbering_doubt(nested, inputs))
    return replace(eagle.describe(artifact, target, nested_inputs=inputs), doubts=doubts)


def _norm_output_doubt(norm_output: bool) -> Finding:
    """Warn that SpecForge's `norm_output` was the norm before the head until its pull request 879 of September 2026."""
    if norm_output:
        reading = "the normed state is fed back"
        cure = "If that version trained it, remove the key."
    else:
        reading = "it is a plain EAGLE-3"
        cure = "If that version trained it, its head expects no norm, which no engine serves."
    problem = (
        f"Its config has norm_output {str(norm_output).lower()}, which is read as engines read it: {reading}. "
        "Older SpecForge, before its pull request 879, meant the norm before the head by that key"
    )
    return warning("meaning", problem, cure)


def _numbering_doubt(nested: list[int], inputs: list[int]) -> Finding:
    problem = f"Its taps {nested} are read as layers' outputs, as in SpecForge, but nothing says who trained it"
    cure = f"To settle it, give {TAPS} at the top level: {inputs} for outputs, or {nested} for inputs."
    return warning("meaning", problem, cure)
