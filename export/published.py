"""Read a checkpoint as its author meant it. An engine may read the same files otherwise."""

from typing import Protocol

from drafthead.configs.engines import TargetFacts
from drafthead.export import language_model, original_eagle, original_medusa, specforge, speculators
from drafthead.export.artifact import Artifact
from drafthead.export.layout import Layout, reading_config


class PublishedFormat(Protocol):
    def recognises(self, artifact: Artifact) -> bool: ...
    def describe(self, artifact: Artifact, target: TargetFacts | None) -> Layout: ...


# The last takes all.
FORMATS: tuple[PublishedFormat, ...] = (language_model, original_medusa, speculators, specforge, original_eagle)


def describe(artifact: Artifact, target: TargetFacts | None) -> Layout:
    with reading_config():
        return next(found for found in FORMATS if found.recognises(artifact)).describe(artifact, target)
