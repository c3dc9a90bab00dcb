"""The table of methods."""

from transformers import PreTrainedConfig

from drafthead.configs.engines import TargetFacts
from drafthead.configs.methods import Method
from drafthead.configs.sections.drafter import DrafterSettings
from drafthead.errors import InputError
from drafthead.models.drafters.base import Drafter, DrafterConfig
from drafthead.models.drafters.draft_model import DraftModel
from drafthead.models.drafters.eagle import Eagle
from drafthead.models.drafters.eagle3 import Eagle3
from drafthead.models.drafters.medusa import Medusa

METHODS: dict[Method, type[Drafter]] = {"eagle3": Eagle3, "eagle": Eagle, "medusa": Medusa, "draft_model": DraftModel}


def configure(settings: DrafterSettings, target: TargetFacts, layer: PreTrainedConfig) -> DrafterConfig:
    """The shape of the drafter that the recipe asks for on this target."""
    architecture, whole = METHODS[settings.method].architecture(layer), target.vocab_size
    if settings.taps:
        if settings.taps[-1] >= (layers := target.num_layers):
            raise InputError(
                f"drafter.taps names layer {settings.taps[-1]}, and the target has {layers} layers",
                f"Choose from 0 to {layers - 1}: tap i is the input of layer i.",
            )
        architecture["taps"] = settings.taps
    return DrafterConfig(
        method=settings.method,
        depth=settings.depth,
        hidden_size=target.hidden_size,
        vocab_size=whole,
        draft_vocab_size=whole if architecture.get("borrows_head") else settings.vocab_size or whole,
        **{"switches": tuple(settings.norms)} | architecture,
    )


def build(config: DrafterConfig) -> Drafter:
    return METHODS[config.method](config)
