"""The table of methods."""

from drafthead.configs.schema import DrafterSettings, Method
from drafthead.models.drafter import Drafter, DrafterConfig
from drafthead.models.eagle import Eagle
from drafthead.models.eagle3 import Eagle3
from drafthead.models.medusa import Medusa
from drafthead.models.target import Target

METHODS: dict[Method, type[Drafter]] = {"eagle3": Eagle3, "eagle": Eagle, "medusa": Medusa}


def configure(settings: DrafterSettings, target: Target) -> DrafterConfig:
    """The shape of the drafter that the recipe asks for on this target."""
    architecture, whole = METHODS[settings.method].architecture(target.layer_config), target.identity.vocab_size
    return DrafterConfig(
        method=settings.method,
        depth=settings.depth,
        hidden_size=target.identity.hidden_size,
        vocab_size=whole,
        draft_vocab_size=whole if architecture.get("borrows_head") else settings.vocab_size or whole,
        **architecture,
    )


def build(config: DrafterConfig) -> Drafter:
    return METHODS[config.method](config)
