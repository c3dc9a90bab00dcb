"""SpecForge's EAGLE-3 exports and training states. They are the original's, but for the meaning of two keys."""

from dataclasses import replace

from drafthead.configs.engines import TargetFacts
from drafthead.errors import InputError
from drafthead.export import original_eagle
from drafthead.export.artifact import Artifact
from drafthead.export.layout import Layout
from drafthead.export.llama_config import TAPS, nested_keys


def recognises(artifact: Artifact) -> bool:
    return artifact.architecture == "LlamaForCausalLMEagle3" and artifact.has(r"midlayer\.")


def describe(artifact: Artifact, target: TargetFacts | None) -> Layout:
    keys = artifact.config
    # Here `norm_output` is the norm before the head, and never changes what is fed back.
    if keys.get("norm_output") is False:
        raise InputError(f"{artifact.place} was trained with no norm before its head", "No engine serves that.")
    inputs = sorted(output + 1 for output in nested_keys(keys).get(TAPS) or ())  # it numbers the layers' outputs
    layout = original_eagle.describe(artifact, target, inputs)
    switches = tuple(switch for switch in layout.config.switches if switch != "norm_output")
    return replace(layout, config=layout.config.model_copy(update={"switches": switches}))
