"""The recipe: every setting of a run. `None` stands for a default that follows the target or the data.

`make docs` writes the docstring under each key into docs/recipe.md, with "Default: ..." in the place of its value.
"""

from collections.abc import Iterable, Mapping
from typing import Any, NoReturn

from pydantic import PrivateAttr

from drafthead.configs.methods import METHOD_KEYS, METHODS, OPTIONAL_KEYS
from drafthead.configs.sections.base import SMALL_WIDTH, Name, Section
from drafthead.configs.sections.data import DataSettings, ServedStatesSettings
from drafthead.configs.sections.drafter import DrafterSettings
from drafthead.configs.sections.eval import EvalSettings
from drafthead.configs.sections.export import ExportSettings
from drafthead.configs.sections.target import GenerationSettings, TargetSettings
from drafthead.configs.sections.train import JOINT_DEFAULTS, TrackingSettings, TrainSettings
from drafthead.errors import InputError

SIZED_KEYS = ("drafter.vocab_size", "train.batch_tokens", "train.learning_rate")  # whose defaults `sized_for` gives
LORA_RATE = 10  # times the learning rate of a whole draft model
WARM_START_RATE = 0.5  # times the learning rate from scratch


class Recipe(Section):
    """Every setting of a run, with a note of which values were defaults."""

    target: TargetSettings
    data: DataSettings = DataSettings()
    generation: GenerationSettings = GenerationSettings()
    drafter: DrafterSettings = DrafterSettings()
    train: TrainSettings = TrainSettings()
    eval: EvalSettings = EvalSettings()
    export: ExportSettings = ExportSettings()
    tracking: TrackingSettings = TrackingSettings()
    output: Name = "runs/drafter"
    """The run folder, which holds the data, the checkpoints, the drafter, its evaluation and its exports."""
    _defaults: dict[str, Any] = PrivateAttr(default_factory=dict)
    _unmarked_origins: tuple["Recipe", ...] = PrivateAttr(default=())

    @property
    def defaults(self) -> dict[str, Any]:
        """The values that a run filled in, by dotted key. A value that has been changed since counts as the user's."""
        return {key: value for key, value in self._defaults.items() if self.value(key) == value}

    @property
    def unmarked_origins(self) -> tuple["Recipe", ...]:
        """For a recipe that was saved without marking its defaults, the recipes that they may have been chosen for."""
        return self._unmarked_origins

    def marked(self, defaults: Mapping[str, Any], unmarked_origins: Iterable["Recipe"] = ()) -> "Recipe":
        """Return a copy in which these values, by dotted key, are marked as defaults."""
        recipe = self.model_copy()
        recipe._defaults = dict(defaults)
        recipe._unmarked_origins = tuple(unmarked_origins)
        return recipe

    def as_given(self, keys: Iterable[str] | None = None) -> "Recipe":
        """Unset the defaults that a run filled in, or those among `keys`, so that they can be chosen anew."""
        defaults = self.defaults
        unset_keys = set(defaults) if keys is None else defaults.keys() & set(keys)
        recipe = self
        for key in unset_keys:
            recipe = recipe.without(key)
            del defaults[key]
        return recipe.marked(defaults, self.unmarked_origins)

    def foreign_keys(self) -> list[str]:
        """Return the keys of the common sections that only other methods take."""
        return [key for key in OPTIONAL_KEYS if key not in self.drafter.spec.optional_keys]

    def check_method(self) -> None:
        """Refuse settings that the method cannot follow, or that contradict each other."""
        for name in self.drafter.foreign_method_keys():
            takers = [other.name for other in METHODS.values() if name in other.settings.model_fields]
            self._refuse_key(f"drafter.{name}", takers)
        for key in self.foreign_keys():
            if self.value(key):
                self._refuse_key(key, [other.name for other in METHODS.values() if key in other.optional_keys])
        if self.drafter.spec.check:
            self.drafter.spec.check(self)
        if self.drafter.rebuild_vocabulary and not self.drafter.init:
            raise InputError("drafter.rebuild_vocabulary is for a warm start", "Set drafter.init, or unset the key.")
        if self.is_given("drafter.depth"):  # its default is not known without the target
            self.export.require_depth(self.drafter.method, self.drafter.depth)
        self._check_target_use()
        self._check_served_states()

    def sized_for(self, hidden_size: int, vocab_size: int) -> "Recipe":
        """Fill in the draft vocabulary's size, the batch size and the learning rate, which follow the target's size."""
        recipe = self.as_given(SIZED_KEYS)
        is_small = hidden_size <= SMALL_WIDTH
        usual_size = 8192 if is_small else 32000
        default_size = vocab_size if recipe.drafter.method_settings.teaches_all_tokens else usual_size
        draft_vocab_size = recipe.drafter.vocab_size or default_size
        drafter = recipe.drafter.changed(vocab_size=min(draft_vocab_size, vocab_size))
        train = recipe.train.with_nones_filled(
            batch_tokens=2048 if is_small else 32768, learning_rate=self._default_learning_rate(hidden_size)
        )
        return recipe.changed(drafter=drafter, train=train)

    def with_method_defaults(self) -> "Recipe":
        """Fill in every default that follows the method, also of the common keys that the method does not take."""
        recipe = self.as_given(METHOD_KEYS)
        spec = self.drafter.spec
        joint = recipe.train.joint
        if joint:
            joint = joint.with_nones_filled(recipe="self_distillation" if self.data.regenerate else "two_stage")
            joint = joint.with_nones_filled(**JOINT_DEFAULTS[str(joint.recipe)])
        train = recipe.train.changed(joint=joint).with_nones_filled(
            optimizer=spec.optimizer,
            # In two stages the target is on its way to the data's answers, and the original is no teacher for those.
            loss="hard" if joint and joint.recipe == "two_stage" else "soft",
            teacher_temperature=spec.teacher_temperature,
            unroll_depth=spec.unroll_depth or self.drafter.depth,
            regression_weight=spec.regression_weight,
            feature_noise=spec.feature_noise,
        )
        return recipe.changed(drafter=recipe.drafter.with_method_defaults(), train=train)

    def _default_learning_rate(self, hidden_size: int) -> float:
        # Adam's best rate falls as the width grows; at 4096, EAGLE-3 gets the published 4e-4 and Medusa 1e-3.
        rate = self.drafter.spec.base_learning_rate / max(hidden_size, 160) ** 0.5
        if self.train.lora:
            rate *= LORA_RATE
        elif self.drafter.init:
            rate *= WARM_START_RATE
        return float(f"{rate:.1g}")

    def _refuse_key(self, key: str, takers: list[str]) -> NoReturn:
        cure = f"Unset the key, or set drafter.method to {' or '.join(takers)}."
        raise InputError(f"{self.drafter.method} takes no {key}", cure)

    def _check_target_use(self) -> None:
        """Refuse ways to load, shard and train the target that do not go together."""
        joint = self.train.joint
        if joint and self.target.adapter:
            raise InputError(
                "train.joint trains an adapter of its own, so it takes no target.adapter",
                "Merge yours into its model, and name the result in target.model.",
            )
        for key in ("train.joint", "target.adapter", "train.fsdp"):
            if self.target.quantization and self.value(key):
                raise InputError(f"{key} needs the target's weights as they are", "Unset it, or target.quantization.")
        if joint and self.train.fsdp:
            raise InputError(
                "train.joint has the target write at each validation, which a sharded one cannot",
                "Unset train.fsdp, and save memory with train.activation_checkpointing or target.device_map.",
            )
        for key in ("train.joint", "train.lora"):
            if self.train.shard_drafter and self.value(key):
                raise InputError(f"{key} trains an adapter, which cannot be sharded", "Unset train.shard_drafter.")
        if joint and self.data.validation_samples == 0:
            raise InputError("train.joint measures its drift on validation prompts", "Unset data.validation_samples.")

    def _check_served_states(self) -> None:
        """Refuse hidden states from a server without one, or with settings that need the target's layers here."""
        server = self.data.server
        if self.data.features != "server":
            if server and server.states != ServedStatesSettings():
                raise InputError("data.server.states is for data.features=server", "Set that, or unset the keys.")
            return
        if server is None:
            raise InputError(
                "data.features=server needs a server",
                "Set data.server to the URL that it is to have. `drafthead plan` then prints its command.",
            )
        cures = {
            "train.joint": "Unset it, or data.features.",
            "train.fsdp": "Unset it: there are none to shard.",
            "target.device_map": "Unset it: the server places them.",
            "target.quantization": "Unset it, and have the server quantise them.",
            "target.adapter": "Merge it into its model, serve the result, and name that in target.model.",
        }
        for key, cure in cures.items():
            if self.value(key):
                raise InputError(f"{key} needs the target's layers, which data.features=server never loads", cure)
        if self.eval.accelerator == "local":
            raise InputError(
                "eval.accelerator=local times the target's layers, which data.features=server never loads",
                "Name the accelerator that will serve, such as H100.",
            )
