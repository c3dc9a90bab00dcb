"""The recipe: every setting of a run. `None` stands for a default that follows the target or the data.

`make docs` writes the docstring under each key into docs/recipe.md, with "Default: ..." in the place of its value.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from pydantic import (
    PrivateAttr,
)

from drafthead.configs.methods import METHOD_DEFAULTS, METHOD_KEYS
from drafthead.configs.sections.base import (
    Name,
    Section,
)
from drafthead.configs.sections.data import DataSettings
from drafthead.configs.sections.drafter import DrafterSettings
from drafthead.configs.sections.eval import EvalSettings
from drafthead.configs.sections.export import ExportSettings
from drafthead.configs.sections.target import GenerationSettings, TargetSettings
from drafthead.configs.sections.train import JOINT_DEFAULTS, TrackingSettings, TrainSettings
from drafthead.errors import InputError

SIZED_KEYS = ("drafter.vocab_size", "train.batch_tokens", "train.learning_rate")  # whose defaults `sized_for` gives
SMALL_WIDTH = 1024  # the largest hidden size of a small target
LORA_RATE = 10  # times that of a whole draft model
WARM_START_RATE = 0.5  # of that from scratch


class Recipe(Section):
    target: TargetSettings
    data: DataSettings = DataSettings()
    generation: GenerationSettings = GenerationSettings()
    drafter: DrafterSettings = DrafterSettings()
    train: TrainSettings = TrainSettings()
    eval: EvalSettings = EvalSettings()
    export: ExportSettings = ExportSettings()
    tracking: TrackingSettings = TrackingSettings()
    output: Name = "runs/drafter"
    """The run folder."""
    _defaults: dict[str, Any] = PrivateAttr(default_factory=dict)
    _unmarked_origins: tuple["Recipe", ...] = PrivateAttr(default=())

    @property
    def defaults(self) -> dict[str, Any]:
        """The values that a run filled in, by dotted key. One that has been changed since is the user's."""
        return {key: value for key, value in self._defaults.items() if self.value(key) == value}

    @property
    def unmarked_origins(self) -> tuple["Recipe", ...]:
        """If it was saved without its defaults marked, the recipes that they may have been chosen for."""
        return self._unmarked_origins

    def marked(self, defaults: Mapping[str, Any], unmarked_origins: Iterable["Recipe"] = ()) -> "Recipe":
        recipe = self.model_copy()
        recipe._defaults, recipe._unmarked_origins = dict(defaults), tuple(unmarked_origins)
        return recipe

    def as_given(self, keys: Iterable[str] | None = None) -> "Recipe":
        """Unset the defaults that a run filled in, or those among `keys`, so that they can be chosen anew."""
        recipe, defaults = self, self.defaults
        for key in defaults.keys() & set(defaults if keys is None else keys):
            recipe = recipe.without(key)
            del defaults[key]
        return recipe.marked(defaults, self.unmarked_origins)

    def foreign_keys(self) -> list[str]:
        """Return the keys that only other methods take."""
        special = {key for usual in METHOD_DEFAULTS.values() for key in usual.keys}
        return sorted(special - set(METHOD_DEFAULTS[self.drafter.method].keys))

    def check_method(self) -> None:
        """Refuse settings that the method cannot follow."""
        method, drafter, joint = self.drafter.method, self.drafter, self.train.joint
        for key in self.foreign_keys():
            if self.value(key):
                takers = " or ".join(name for name, usual in METHOD_DEFAULTS.items() if key in usual.keys)
                raise InputError(f"{method} takes no {key}", f"Unset the key, or set drafter.method to {takers}.")
        if method == "draft_model" and not drafter.init:
            raise InputError(
                "A draft model starts from a small language model",
                "Name one that shares the target's tokenizer in drafter.init.",
            )
        if drafter.rebuild_vocabulary and not drafter.init:
            raise InputError("drafter.rebuild_vocabulary is for a warm start", "Set drafter.init, or unset the key.")
        if method == "medusa" and self.is_given("drafter.depth"):  # its default is not known without the target
            for engine in self.export.engines:
                self.export.require_heads(engine, drafter.depth)
        if joint and self.target.adapter:
            raise InputError(
                "train.joint trains an adapter of its own, so it takes no target.adapter",
                "Merge yours into its model, and name the result in target.model.",
            )
        if self.target.quantization and (joint or self.target.adapter or self.train.fsdp):
            key = "train.joint" if joint else "target.adapter" if self.target.adapter else "train.fsdp"
            raise InputError(f"{key} needs the target's weights as they are", "Unset it, or target.quantization.")
        if joint and self.train.fsdp:
            raise InputError(
                "train.joint has the target write at each validation, which a sharded one cannot",
                "Unset train.fsdp, and save memory with train.activation_checkpointing or target.device_map.",
            )
        if joint and self.data.validation_samples == 0:
            raise InputError("train.joint measures its drift on validation prompts", "Unset data.validation_samples.")

    def sized_for(self, hidden_size: int, vocab_size: int) -> "Recipe":
        """Fill in the vocabulary, the batch and the rate, which follow the target's size."""
        recipe, small = self.as_given(SIZED_KEYS), hidden_size <= SMALL_WIDTH
        taught = min(recipe.drafter.vocab_size or (8192 if small else 32000), vocab_size)
        # Adam's best rate falls as the width grows; at 4096, EAGLE-3 gets the published 4e-4 and Medusa 1e-3.
        rate = METHOD_DEFAULTS[self.drafter.method].rate_at_unit_width / max(hidden_size, 160) ** 0.5
        rate *= LORA_RATE if self.train.lora else WARM_START_RATE if self.drafter.init else 1
        train = recipe.train.by_default(batch_tokens=2048 if small else 32768, learning_rate=float(f"{rate:.1g}"))
        return recipe.changed(drafter=recipe.drafter.changed(vocab_size=taught), train=train)

    def with_method_defaults(self) -> "Recipe":
        """Fill in every default that follows the method, also of the keys that it does not take."""
        recipe = self.as_given(METHOD_KEYS)
        usual, joint = METHOD_DEFAULTS[self.drafter.method], recipe.train.joint
        if joint:
            joint = joint.by_default(recipe="self_distillation" if self.data.regenerate else "two_stage")
            joint = joint.by_default(**JOINT_DEFAULTS[str(joint.recipe)])
        train = recipe.train.changed(joint=joint).by_default(
            optimizer=usual.optimizer,
            # The target is then on its way to the data's answers, and the original is no teacher for those.
            loss="hard" if joint and joint.recipe == "two_stage" else "soft",
            teacher_temperature=usual.teacher_temperature,
            unroll_depth=usual.unroll_depth or self.drafter.depth,
            regression_weight=usual.regression_weight,
            feature_noise=usual.feature_noise,
        )
        return recipe.changed(train=train)
