"""SpecForge's EAGLE-3 exports and training states. They are the original's, but for the meaning of two keys."""

from dataclasses import replace

from drafthead.configs.engines import TargetFacts
from drafthead.errors import InputError
from drafthead.export import original_eagle
from drafthead.export.artifact import Artifact
from drafthead.export.layout import Layout
from drafthead.export.llama_config import TAPS
from drafthead.models.drafter import DrafterConfig


def recognises(artifact: Artifact) -> bool:
    return artifact.architecture == "LlamaForCausalLMEagle3" and artifact.has(r"midlayer\.")


def describe(artifact: Artifact, target: TargetFacts | None) -> Layout:
    layout, keys = original_eagle.describe(artifact, target), artifact.config
    # Here `norm_output` is the norm before the head, and never changes what is fed back.
    if keys.get("norm_output") is False:
        raise InputError(f"{artifact.place} was trained with no norm before its head", "No engine serves that.")
    own = layout.config.model_dump()
    own["switches"] = [switch for switch in own["switches"] if switch != "norm_output"]
    if TAPS not in keys and (outputs := (keys.get("eagle_config") or {}).get(TAPS)):
        own["taps"] = sorted(layer + 1 for layer in outputs)  # it numbers the layers' outputs, and we their inputs
    return replace(layout, config=DrafterConfig.model_validate(own))
