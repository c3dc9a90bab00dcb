"""Read a checkpoint as its author meant it. An engine may read the same files otherwise."""

from drafthead.configs.engines import TargetFacts
from drafthead.export.artifact import Artifact
from drafthead.export.importers import eagle as original_eagle
from drafthead.export.importers import medusa as original_medusa
from drafthead.export.importers import specforge, speculators
from drafthead.export.state_dict import causal_lm as language_model
from drafthead.export.state_dict.adapter import StateDictAdapter, reading_config


def describe(artifact: Artifact, target: TargetFacts | None) -> StateDictAdapter:
    with reading_config():
        if artifact.method == "draft_model":
            return language_model.describe(artifact, target)
        if artifact.method == "medusa":
            return original_medusa.describe(artifact, target)
        if speculators.recognises(artifact):
            return speculators.describe(artifact, target)
        if specforge.recognises(artifact):
            return specforge.describe(artifact, target)
        return original_eagle.describe(artifact, target)
