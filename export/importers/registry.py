"""Read a checkpoint as its author meant it. An engine may read the same files otherwise."""

from collections.abc import Callable

from drafthead.configs.target_facts import TargetFacts
from drafthead.export.artifact import Artifact
from drafthead.export.importers import block, eagle, medusa, specforge, speculators
from drafthead.export.state_dict import causal_lm
from drafthead.export.state_dict.adapter import StateDictAdapter, StateDictError, reading_config, refuse_quoted_numbers


def _describe_eagle(artifact: Artifact, target: TargetFacts | None) -> StateDictAdapter:
    """Read either EAGLE by the rules of the trainer that its files point to."""
    if speculators.recognises(artifact):
        return speculators.describe(artifact, target)
    if specforge.recognises(artifact):
        return specforge.describe(artifact, target)
    return eagle.describe(artifact, target)


def _describe_block(artifact: Artifact, target: TargetFacts | None) -> StateDictAdapter:
    """Read a block drafter in the format that its config has."""
    if speculators.recognises(artifact):
        return speculators.describe_block(artifact)
    return block.describe(artifact, target)


IMPORTERS: dict[str, Callable[[Artifact, TargetFacts | None], StateDictAdapter]] = {
    "eagle3": _describe_eagle,
    "eagle": _describe_eagle,
    "dflash": _describe_block,
    "dflash2": _describe_block,
    "dspark": _describe_block,
    "medusa": medusa.describe,
    "draft_model": causal_lm.describe,
}


def describe(artifact: Artifact, target: TargetFacts | None) -> StateDictAdapter:
    """Return the drafter that a checkpoint in a published format holds."""
    if artifact.method not in IMPORTERS:
        raise StateDictError(f"No published format is known for {artifact.method}", "Name the run that trained it.")
    with reading_config():
        refuse_quoted_numbers(artifact.config)
        return IMPORTERS[artifact.method](artifact, target)
