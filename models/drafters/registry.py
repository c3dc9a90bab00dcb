"""Build a drafter of any method: from a recipe, from a stored config, or from a small language model."""

import pkgutil
from typing import Annotated

from pydantic import BeforeValidator, SerializeAsAny
from transformers import PreTrainedConfig

from drafthead.configs.methods import METHODS
from drafthead.configs.sections.drafter import DrafterSettings
from drafthead.configs.target_facts import TargetFacts
from drafthead.errors import InputError
from drafthead.models.drafters.base import Drafter
from drafthead.models.drafters.config import DrafterConfig

# The first release stored the fields of all methods in every config, with these values where they did not apply.
UNUSED_FIELDS: dict[str, object] = {"layer": {}, "window": None, "blocks": 1, "language_model": {}}


def network_class(method: str) -> type[Drafter]:
    """Return the class of a method's network."""
    network = METHODS[method].network
    resolved = pkgutil.resolve_name(network) if isinstance(network, str) else network
    assert issubclass(resolved, Drafter)
    return resolved


def build(config: DrafterConfig) -> Drafter:
    """Return a new network of this shape, with untrained weights."""
    return network_class(config.method)(config)


def configure(settings: DrafterSettings, target: TargetFacts, layer: PreTrainedConfig) -> DrafterConfig:
    """Return the shape of the drafter that a recipe asks for on this target, whose first layer is `layer`."""
    network = network_class(settings.method)
    fields = network.architecture(settings, layer)
    if settings.taps:
        _require_layer(settings.taps[-1], target)
        fields["taps"] = settings.taps
    draft_vocab_size = settings.vocab_size or target.vocab_size
    return network.config_class(
        method=settings.method,
        depth=settings.depth,
        hidden_size=target.hidden_size,
        vocab_size=target.vocab_size,
        draft_vocab_size=target.vocab_size if fields.get("borrows_head") else draft_vocab_size,
        **fields,
    )


def configure_from_language_model(settings: DrafterSettings, model_config: PreTrainedConfig) -> DrafterConfig:
    """Return the shape of the drafter that a recipe starts from this causal LM, without reading the LM's weights."""
    config_class = network_class(settings.method).config_class
    return config_class.of_language_model(settings.method, settings.depth, model_config)


def parse_config(stored: object) -> DrafterConfig:
    """Read a stored config as the class of the method that it names. A damaged one raises ValidationError."""
    if isinstance(stored, DrafterConfig):
        return stored
    if not isinstance(stored, dict) or str(stored.get("method")) not in METHODS:
        return DrafterConfig.model_validate(stored)  # which says what is wrong
    config_class = network_class(stored["method"]).config_class
    fields = dict(stored)
    for name, unused_value in UNUSED_FIELDS.items():
        if name not in config_class.model_fields and fields.get(name) == unused_value:
            fields.pop(name, None)
    return config_class.model_validate(fields)


# The type of a pydantic field that holds the config of any method.
AnyDrafterConfig = Annotated[SerializeAsAny[DrafterConfig], BeforeValidator(parse_config)]


def _require_layer(tap: int, target: TargetFacts) -> None:
    if tap >= target.num_layers:
        raise InputError(
            f"drafter.taps names layer {tap}, and the target has {target.num_layers} layers",
            f"Choose from 0 to {target.num_layers - 1}: tap i is the input of layer i.",
        )
