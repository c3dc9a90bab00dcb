"""The half of the engine contract that needs no torch: what an engine serves, on what hardware, and what it counts.

An `EngineSpec` describes an engine, with a `Mode` for each method that it serves. A `Serving` is one drafter on one
engine, and says whether that works. The other half, which writes files and commands, is `export/engines/base.py`.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel

from drafthead.configs.accelerators import ACCELERATORS, AcceleratorName
from drafthead.configs.sections.base import Degree, Depth, Name, Section
from drafthead.configs.target_facts import TargetFacts, published_taps
from drafthead.errors import InputError

Version = tuple[int, ...]

BYTES_PER_WEIGHT = 2  # engines hold weights in half precision
PREFERRED_WEIGHT_SHARE = 0.5  # of a device's memory; the rest is for the KV cache
LARGEST_WEIGHT_SHARE = 0.8  # when the machine has no more devices
MIN_LAYERS_FOR_PUBLISHED_TAPS = 7


class EngineSettings(Section):
    """The keys of `export.NAME` that every engine has. An engine's subclass may add more."""

    tensor_parallel: Degree | None = None
    """The tensor-parallel degree of the serve command and the manifests. Default: by the target's size."""
    image: Name | None = None
    """The container image of the Kubernetes manifests. Default: the engine's own."""
    depth: Depth | None = None
    """The number of tokens that the server drafts in each round. Default: the predicted best."""


@dataclass(frozen=True, kw_only=True)
class Mode:
    """What one engine can do with one method."""

    # Which drafters and targets it takes.
    traits: Collection[str] = ()  # the departures from the plain method that it can express
    only_families: Collection[str] = ()  # the targets' model types that it serves, if not all
    excluded_families: Collection[str] = ()
    needs_target_family: bool = False  # it builds the drafter with the target's class
    num_taps: int | None = None  # how many taps a drafter must have, if not any number
    fixed_taps: bool = False  # it reads the published taps, whatever the drafter's config says
    sharded_sizes: Collection[str] = ("num_heads",)  # the `TargetFacts` that the tensor-parallel degree must divide

    # How it drafts.
    depths: Literal["any", "up_to_trained", "only_trained"] = "any"
    greedy_only: bool = False  # the target cannot sample
    samples_drafts: bool = False
    trees: bool = False
    # Its trees may skip no rank, as it gives a node's n children the n best guesses. And every branch must reach the
    # full depth, as it pads a short one with other nodes, which it may then accept, changing the text.
    packed_trees: bool = False

    # What it stores.
    reduced_head: bool = False  # it has a token map; without one, each head is spread over the whole vocabulary
    copies_embed_head: bool = False  # it needs copies of the target's embedding and head, where a drafter shares them


class MetricNames(NamedTuple):
    """The names on an engine's Prometheus page. None stands for a figure that it does not publish."""

    rounds: str | None = None  # a counter of the rounds that verified drafts
    accepted: str | None = None  # a counter of the draft tokens that were accepted
    queue_seconds: str | None = None  # a counter of the time that requests waited
    queued: str | None = None  # a counter of those requests
    preemptions: str | None = None
    kv_cache_usage: tuple[str, ...] = ()  # a gauge from 0 to 1, under each name that it has had
    model_label: str = "model_name"  # the label that holds the served model's name


class NgramRule(NamedTuple):
    """The lengths of the text's ending that an engine's n-gram lookup tries to match."""

    shortest: int
    longest: int


class DrafterShape(NamedTuple):
    """Everything about a drafter that an engine must support beyond the plain method."""

    traits: Collection[str] = ()
    taps: tuple[int, ...] = ()  # if they are known
    language_model: Mapping[str, Any] = {}  # the transformers config of a drafter that is a whole language model


class Drafting(BaseModel, frozen=True):
    """What the engine drafts in each round."""

    depth: int = 0
    tree: list[list[int]] | None = None  # paths of ranks; without them it drafts a chain
    sampled: bool = False


class Obstacle(NamedTuple):
    """One reason why an engine cannot serve a drafter."""

    cause: str  # a sentence without its subject, the engine: "has no eagle3"
    cure: str | None = None  # None if it takes another method or another engine


class EngineSpec(ABC):
    """What an engine serves and counts. A subclass sets the attributes, and implements `modes`."""

    name: str  # as in `export.engines: [NAME]`, `export.NAME.*` and `--engine NAME`
    title: str  # as in messages
    settings_class: type[EngineSettings] = EngineSettings

    # If its versions serve different things: the key of its section that chooses one, and its values, best first.
    version_key: str | None = None
    versions: Sequence[object] = ()

    hardware: AcceleratorName = "H100"  # what its manifests ask for. It runs on any accelerator of that kind.
    device_memory: float = 80e9  # the bytes of one device, as the engine counts devices
    devices_per_machine: int = 8
    min_tensor_parallel: int = 1
    spans_machines: bool = True

    metrics: MetricNames = MetricNames()
    ngram_rule: NgramRule | None = None  # None if it has no n-gram lookup
    estimate_caveat: str | None = None  # a sentence to show beside a speed-up that is estimated for it

    @abstractmethod
    def modes(self, settings: EngineSettings) -> Mapping[str, Mode]:
        """Return the mode of each method that the engine serves with these settings."""

    def obstacles(self, serving: "Serving", target: TargetFacts) -> Iterator[Obstacle]:
        """Yield the reasons against serving this target that a `Mode` cannot express."""
        yield from ()

    def sharded_sizes(self, serving: "Serving") -> dict[str, int]:
        """Return, by name, the sizes beyond the target's that the tensor-parallel degree must divide."""
        return {}

    def parse_version(self, text: str) -> Version:
        """Return the major and minor version that `check --engine-version` names."""
        if match := re.match(r"v?(\d+)\.(\d+)", text):
            return int(match[1]), int(match[2])
        raise InputError(f"--engine-version cannot be {text}", f"For {self.name}, give a version such as 0.32.0.")

    def settings_for_version(self, settings: EngineSettings, version: Version) -> EngineSettings:
        """Return the settings with which `check` reads a drafter for this version of the engine."""
        return settings

    def runs_on(self, accelerator: AcceleratorName) -> bool:
        """Return whether the engine runs on this accelerator."""
        return ACCELERATORS[accelerator].kind == ACCELERATORS[self.hardware].kind


@dataclass(frozen=True, kw_only=True)
class Serving:
    """A drafter on an engine. Whatever is not known yet is left out, and is no obstacle.

    `ExportSettings.serving` makes one from a recipe.
    """

    engine: EngineSpec
    settings: EngineSettings  # the engine's own section
    method: str
    target: TargetFacts | None = None
    shape: DrafterShape = field(default_factory=DrafterShape)
    target_samples: bool = False  # the temperature is above 0
    drafting: Drafting = field(default_factory=Drafting)

    @property
    def mode(self) -> Mode | None:
        """What the engine can do with this method, or None if it lacks the method."""
        return self.engine.modes(self.settings).get(self.method)

    @property
    def engine_label(self) -> str:
        """The engine's title for messages, with its version where the settings choose one."""
        if key := self.engine.version_key:
            return f"{self.engine.title} ({key} {self.settings.value(key)})"
        return self.engine.title

    @property
    def keeps_reduced_head(self) -> bool:
        """Whether the engine holds only the draft vocabulary's rows of a head. False for a method that it lacks."""
        return self.mode is not None and self.mode.reduced_head

    @property
    def copies_embed_head(self) -> bool:
        """Whether the export holds copies of the target's embedding and head. False for a method that it lacks."""
        return self.mode is not None and self.mode.copies_embed_head

    @property
    def runs_all_heads(self) -> bool:
        """Whether the engine always drafts as deep as the drafter was trained, whatever the settings say."""
        return self.mode is not None and self.mode.depths == "only_trained"

    @property
    def tensor_parallel(self) -> int:
        """The degree that is set, or else the smallest power of two that holds the weights and divides the target."""
        if self.settings.tensor_parallel:
            return self.settings.tensor_parallel
        engine = self.engine
        degree = engine.min_tensor_parallel if self._divides(engine.min_tensor_parallel) else 1
        while self._weight_share(degree) > PREFERRED_WEIGHT_SHARE and self._divides(2 * degree):
            fills_machine = degree == engine.devices_per_machine
            if fills_machine and (self.fits_one_machine or not engine.spans_machines):
                break
            degree *= 2
        return degree

    @property
    def fits_one_machine(self) -> bool:
        """Whether all devices of one machine hold the target's weights, with a little room for the KV cache."""
        return self._weight_share(self.engine.devices_per_machine) <= LARGEST_WEIGHT_SHARE

    @property
    def is_possible(self) -> bool:
        """Whether the engine can serve this drafter."""
        return next(self.obstacles(), None) is None

    def with_settings(self, **values: object) -> "Serving":
        """Return a copy in which these keys of the engine's section are changed."""
        return replace(self, settings=self.settings.changed(**values))

    def served_methods(self) -> list[str]:
        """Return the methods whose plain form the engine serves for this target, with these settings."""
        methods = self.engine.modes(self.settings)
        return [method for method in methods if replace(self, method=method, shape=DrafterShape()).is_possible]

    def chain_depth(self, *, trained_depth: int, best_depth: int | None) -> int:
        """Return the depth of the engine's chain: the one that is set, or else the best one that it can draft."""
        if self.runs_all_heads:
            return trained_depth
        if self.settings.depth:
            return self.settings.depth
        if best_depth is None:
            return trained_depth
        if self.mode and self.mode.depths == "up_to_trained":
            return min(best_depth, trained_depth)
        return best_depth

    def require_depth(self, trained_depth: int) -> None:
        """Refuse an `export.NAME.depth` at which the engine cannot run a drafter that was trained to this depth."""
        depth = self.settings.depth
        if self.mode is None or depth is None:
            return
        heads = f"{trained_depth} {self.method.capitalize()} heads"
        cause = f"export.{self.engine.name}.depth cannot be {depth} with {heads}"
        if self.mode.depths == "only_trained" and depth != trained_depth:
            raise InputError(cause, f"Set it to {trained_depth}, or unset it.")
        if self.mode.depths == "up_to_trained" and depth > trained_depth:
            raise InputError(cause, f"Set it to at most {trained_depth}, or unset it.")

    def obstacles(self) -> Iterator[Obstacle]:
        """Yield each reason why the engine cannot serve this drafter, the most basic first."""
        mode = self.mode
        if mode is None:
            yield Obstacle(f"has no {self.method}")
            return
        yield from self._drafter_obstacles(mode)
        if self.target is None:
            return
        yield from self._target_obstacles(mode, self.target)
        yield from self.engine.obstacles(self, self.target)
        yield from self._degree_obstacles()

    def _drafter_obstacles(self, mode: Mode) -> Iterator[Obstacle]:
        traits = set(self.shape.traits)
        if mode.num_taps and self.shape.taps and len(self.shape.taps) != mode.num_taps:
            traits.add("tap_count")
        if unsupported := sorted(traits - set(mode.traits)):
            yield Obstacle(
                f"cannot express this {self.method} drafter's {', '.join(unsupported)}",
                "Train a drafter with drafter.taps, drafter.norms and drafter.init unset.",
            )
        if mode.greedy_only and self.target_samples:
            yield Obstacle(f"decodes {self.method} only greedily, and generation.temperature is above 0")
        if self.drafting.sampled and not mode.samples_drafts:
            yield Obstacle(
                f"drafts only greedily with {self.method}, and eval.drafts is sampled", "Set eval.drafts=greedy."
            )

    def _target_obstacles(self, mode: Mode, target: TargetFacts) -> Iterator[Obstacle]:
        family = target.model_type
        is_listed = family in mode.only_families or not mode.only_families
        if family in mode.excluded_families or not is_listed:
            yield Obstacle(f"cannot serve {self.method} for a {family} target")

        drafter_family = self.shape.language_model.get("model_type", family)
        if mode.needs_target_family and drafter_family != family:
            yield Obstacle(
                f"builds a draft model with the class of its {family} target, and this one is a {drafter_family}",
                "Train from a drafter.init of the target's model type.",
            )

        if not mode.fixed_taps:
            return
        fixed_taps = published_taps(target.num_layers)
        if target.num_layers < MIN_LAYERS_FOR_PUBLISHED_TAPS:
            yield Obstacle(
                f"serves {self.method} only for a target of {MIN_LAYERS_FOR_PUBLISHED_TAPS} layers or more, "
                f"and this one has {target.num_layers}"
            )
        elif not set(self.shape.taps) <= set(fixed_taps):
            yield Obstacle(
                f"always reads the target's layers {fixed_taps}, and this drafter reads {self.shape.taps}",
                "Train a drafter with drafter.taps and drafter.init unset.",
            )

    def _degree_obstacles(self) -> Iterator[Obstacle]:
        degree = self.tensor_parallel
        if self._divides(degree):
            return
        powers_of_two = [2**exponent for exponent in range(degree.bit_length())]
        working_degree = max(filter(self._divides, powers_of_two))
        sizes = ", ".join(f"{name} {size}" for name, size in self._sharded_sizes().items())
        yield Obstacle(
            f"needs a tensor-parallel degree that divides {sizes}, which {degree} does not",
            f"Set export.{self.engine.name}.tensor_parallel={working_degree}.",
        )

    def _sharded_sizes(self) -> dict[str, int]:
        sizes: dict[str, int] = {}
        if self.mode and self.target:
            sizes = {name: getattr(self.target, name) for name in self.mode.sharded_sizes}
        return sizes | self.engine.sharded_sizes(self)

    def _divides(self, degree: int) -> bool:
        return all(size % degree == 0 for size in self._sharded_sizes().values())

    def _weight_share(self, degree: int) -> float:
        """Return the share of each device's memory that the target's weights take at this degree."""
        assert self.target is not None
        return BYTES_PER_WEIGHT * self.target.parameters / degree / self.engine.device_memory
