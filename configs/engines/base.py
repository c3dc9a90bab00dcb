"""The half of the engine contract that needs no torch: what an engine serves, on what hardware, and what it counts.

An `EngineSpec` describes an engine, with a `Mode` for each method that it serves. A `Serving` is one drafter on one
engine, and says whether that works. The other half, which writes files and commands, is `export/engines/base.py`.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel

from drafthead.configs.accelerators import Accelerator, AcceleratorChoice, AcceleratorName, accelerator_of
from drafthead.configs.engines.cache_format import CacheFormat
from drafthead.configs.engines.flags import flag_of, words_of
from drafthead.configs.engines.parallelism import AttentionHeads, Parallelism
from drafthead.configs.engines.settings import EngineSettings
from drafthead.configs.engines.traits import cure_for_traits, describe_traits
from drafthead.configs.methods import LOOKUP_ROPE, METHODS
from drafthead.configs.target_facts import TargetFacts, published_taps
from drafthead.errors import InputError

MIN_LAYERS_FOR_PUBLISHED_TAPS = 7
# With any of these flags, a server gives each device whole experts.
EXPERT_PARALLEL_FLAGS = {"--enable-expert-parallel", "-ep", "--expert-parallel-size", "--ep-size", "--ep"}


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
    shards_attention: bool = True  # it splits the target's and the drafter's heads without padding them

    # How it drafts.
    depths: Literal["any", "up_to_trained", "only_trained"] = "any"
    greedy_only: bool = False  # the target cannot sample
    samples_drafts: bool = False
    depth_by_batch_size: bool = False  # it takes a depth for each range of batch sizes
    trees: bool = False
    # Its trees may skip no rank, as it gives a node's n children the n best guesses. And every branch must reach the
    # full depth, as it pads a short one with other nodes, which it may then accept, changing the text.
    packed_trees: bool = False
    dynamic_trees: bool = False  # it takes only a tree's size, and picks the nodes in each round by a beam search

    # What it stores.
    reduced_head: bool = False  # it has a token map; without one, each head is spread over the whole vocabulary
    copies_embed_head: bool = False  # it needs copies of the target's embedding and head, where a drafter shares them


class MetricNames(NamedTuple):
    """The names on an engine's Prometheus page. None stands for a figure that it does not publish."""

    rounds: str | None = None  # a counter of the rounds that verified drafts
    drafted: str | None = None  # a counter of the draft tokens that were verified
    accepted: str | None = None  # a counter of those that were accepted
    round_tokens: str | None = None  # or else one of all tokens that the rounds yield, the target's own included
    round_token_labels: Mapping[str, str] = {}  # which choose those tokens, if that counter counts others too
    queue_seconds: str | None = None  # a counter of the time that requests waited
    queued: str | None = None  # a counter of those requests
    preemptions: str | None = None
    kv_cache_usage: tuple[str, ...] = ()  # a gauge from 0 to 1, under each name that it has had
    model_label: str = "model_name"  # the label that holds the served model's name
    copy_labels: tuple[str, ...] = ()  # series that differ only in these labels count the same events


class NgramRule(NamedTuple):
    """The lengths of the text's ending that an engine's n-gram lookup tries to match."""

    shortest: int
    longest: int


class DrafterShape(NamedTuple):
    """Everything about a drafter that an engine must support beyond the plain method."""

    traits: Collection[str] = ()
    taps: tuple[int, ...] = ()  # if they are known
    language_model: Mapping[str, Any] = {}  # the transformers config of a drafter that is a whole language model
    heads: AttentionHeads | None = None  # of the drafter's own attention, if it has any and they are known
    window: int | None = None  # that attention's sliding window
    layer: Mapping[str, Any] = {}  # the keys of a Llama config, for a drafter that is one decoder layer
    other_embedding: bool = False  # its own embedding is known not to be a copy of the target's


class DepthRange(NamedTuple):
    """The depth to draft while the batch has from `first` to `last` requests. At depth 0 nothing is drafted."""

    first: int
    last: int
    depth: int


class Drafting(BaseModel, frozen=True):
    """What the engine drafts in each round."""

    depth: int = 0
    tree: list[list[int]] | None = None  # paths of ranks; without them it drafts a chain
    sampled: bool = False
    by_batch_size: list[DepthRange] = []  # without them `depth` holds for all. The last holds for any larger batch.

    @property
    def depths(self) -> list[int]:
        """The depths at which it drafts under any load, ascending."""
        return sorted({self.depth, *(load.depth for load in self.by_batch_size if load.depth)})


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

    hardware: AcceleratorName = "H100"  # what it is assumed to run on. It runs on any accelerator of that kind.
    min_tensor_parallel: int = 1
    expert_block_parts: int = 1  # into how many parts it can cut a block of an FP8 expert, to share it among devices
    multi_node_flags: str | None = None  # what each machine's command needs; None if it runs on only one
    config_override_flag: str | None = None  # by which a RoPE that is meant for the target reaches the drafter too

    metrics: MetricNames = MetricNames()
    ngram_rule: NgramRule | None = None  # None if it has no n-gram lookup by such a rule
    estimate_caveat: str | None = None  # a sentence to show beside a speed-up that is estimated for it

    @abstractmethod
    def modes(self, settings: EngineSettings) -> Mapping[str, Mode]:
        """Return the mode of each method that the engine serves with these settings."""

    def obstacles(self, serving: "Serving", target: TargetFacts) -> Iterator[Obstacle]:
        """Yield the reasons against serving this target that a `Mode` cannot express."""
        yield from ()

    def takes_trees(self, serving: "Serving") -> bool:
        """Return whether a mode that has trees has them for this target and drafter too."""
        return True

    def sharded_sizes(self, serving: "Serving") -> dict[str, int]:
        """Return, by name, the sizes beyond the target's that the tensor-parallel degree must divide."""
        return {}

    def cautions(self, serving: "Serving") -> Iterator[str]:
        """Yield a sentence for each thing that is not known to work. They are shown before training, and on cards."""
        yield from ()

    def default_version(self, serving: "Serving") -> object:
        """Return the version to assume where the settings name none. It may try each by `serving.with_settings`."""
        return self.versions[0]

    def parse_version(self, text: str) -> object:
        """Return the value of `version_key` that `check --engine-version` names."""
        return text

    def runs_on(self, accelerator: AcceleratorChoice) -> bool:
        """Return whether the engine runs on this accelerator."""
        return accelerator_of(accelerator).kind == accelerator_of(self.hardware).kind


@dataclass(frozen=True, kw_only=True)
class Serving:
    """A drafter on an engine. Whatever is not known yet is left out, and is no obstacle.

    `ExportSettings.serving` makes one from a recipe.
    """

    engine: EngineSpec
    given_settings: EngineSettings  # the engine's own section, which may leave its version open
    method: str
    target: TargetFacts | None = None
    shape: DrafterShape = field(default_factory=DrafterShape)
    target_samples: bool = False  # the temperature is above 0
    drafting: Drafting = field(default_factory=Drafting)

    @cached_property
    def settings(self) -> EngineSettings:
        """The engine's own section, with its version filled in."""
        key = self.engine.version_key
        if key is None or self.given_settings.value(key) is not None:
            return self.given_settings
        return self.given_settings.changed(**{key: self.engine.default_version(self)})

    @property
    def accelerator(self) -> Accelerator:
        """The chip that the degree is sized for, and that the manifests ask for."""
        return accelerator_of(self.given_settings.accelerator or self.engine.hardware)

    @property
    def mode(self) -> Mode | None:
        """What the engine can do with this method, or None if it lacks the method."""
        mode = self.engine.modes(self.settings).get(self.method)
        if mode and mode.trees and not self.engine.takes_trees(self):
            return replace(mode, trees=False)
        return mode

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

    @cached_property
    def parallelism(self) -> Parallelism:
        """How the target, which must be known, is spread over devices."""
        assert self.target is not None
        mode = self.mode
        sizes = {name: getattr(self.target, name) for name in mode.sharded_sizes} if mode else {}
        return Parallelism(
            target=self.target,
            accelerator=self.accelerator,
            given_degree=self.settings.tensor_parallel,
            replicas=self.settings.replicas,
            stages=self.settings.stages,
            min_degree=self.engine.min_tensor_parallel,
            spans_machines=self.engine.multi_node_flags is not None,
            sharded_sizes=sizes | self._block_counts(self.target) | self.engine.sharded_sizes(self),
            shards_attention=mode is not None and mode.shards_attention,
            drafter_heads=self.shape.heads,
        )

    def _block_counts(self, target: TargetFacts) -> dict[str, int]:
        """Return the counts of FP8 blocks that the degree must divide, as the weights of a block share one scale."""
        counts: dict[str, int] = {}
        if not self.accelerator.holds_quantized_weights:
            return counts
        if target.dense_blocks:
            counts["a layer's FP8 blocks"] = target.dense_blocks
        if target.expert_blocks and EXPERT_PARALLEL_FLAGS.isdisjoint(map(flag_of, self.settings.args)):
            counts["an expert's FP8 blocks"] = target.expert_blocks * self.engine.expert_block_parts
        return counts

    @property
    def cache_format(self) -> CacheFormat:
        """How the engine holds the cache of the target, which must be known."""
        assert self.target is not None
        stored_type = self.target.kv_cache_type if self.accelerator.holds_quantized_weights else None
        return CacheFormat.of(self.settings.args, stored_type, self.tensor_parallel)

    @property
    def tensor_parallel(self) -> int:
        """The number of devices that serve the target together."""
        return self.parallelism.degree

    @property
    def is_possible(self) -> bool:
        """Whether the engine can serve this drafter."""
        return next(self.obstacles(), None) is None

    def with_settings(self, **values: object) -> "Serving":
        """Return a copy in which these keys of the engine's section are changed."""
        return replace(self, given_settings=self.given_settings.changed(**values))

    def served_methods(self) -> list[str]:
        """Return the methods whose plain form the engine serves for this target, with these settings."""
        return [method for method in METHODS if replace(self, method=method, shape=DrafterShape()).is_possible]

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
        title = METHODS[self.method].title or self.method
        cause = f"export.{self.engine.name}.depth cannot be {depth} for a {title} drafter of depth {trained_depth}"
        if self.mode.depths == "only_trained" and depth != trained_depth:
            raise InputError(cause, f"Set it to {trained_depth}, or unset it.")
        if self.mode.depths == "up_to_trained" and depth > trained_depth:
            raise InputError(cause, f"Set it to at most {trained_depth}, or unset it.")

    @property
    def has_lookup_rope(self) -> bool:
        """Whether the drafter has, or will be trained with, a RoPE that is not modelled on its target's."""
        if self.shape.layer:
            return bool(self.shape.layer["rope_parameters"] == LOOKUP_ROPE)
        return METHODS[self.method].has_lookup_rope

    def cautions(self) -> Iterator[str]:
        """Yield what a user should know before training for an engine that is expected to serve this drafter."""
        yield from self.engine.cautions(self)
        if self.target is None:
            return
        if problem := self.parallelism.lack_of_memory():
            key = "tensor_parallel" if self.settings.tensor_parallel else "accelerator"
            yield f"{self.engine.title} {problem}. For more memory, change export.{self.engine.name}.{key}."
        if self.parallelism.machines == 1:
            return
        accelerator = self.accelerator
        yield (
            f"It takes {self.parallelism.machines} machines of {accelerator.devices_per_machine} {accelerator.name} to "
            f"serve this target with {self.engine.title}, so the export has no manifests, and each machine's command "
            f"needs {self.engine.multi_node_flags}. For other hardware, set export.{self.engine.name}.accelerator."
        )

    def obstacles(self) -> Iterator[Obstacle]:
        """Yield each reason why the engine cannot serve this drafter, the most basic first."""
        mode = self.mode
        if mode is None:
            yield Obstacle(f"has no {self.method}")
            return
        yield from self._drafter_obstacles(mode)
        yield from self._rope_obstacles()
        if self.target is None:
            return
        yield from self._target_obstacles(mode, self.target)
        yield from self.engine.obstacles(self, self.target)
        yield from self._degree_obstacles()

    def _drafter_obstacles(self, mode: Mode) -> Iterator[Obstacle]:
        traits = set(self.shape.traits)
        if mode.num_taps and self.shape.taps and len(self.shape.taps) != mode.num_taps:
            traits.add("tap_count")
        if unsupported := traits - set(mode.traits):
            cause = f"cannot express this {self.method} drafter's {describe_traits(unsupported)}"
            yield Obstacle(cause, cure_for_traits(unsupported))
        if mode.greedy_only and self.target_samples:
            yield Obstacle(f"decodes {self.method} only greedily, and generation.temperature is above 0")
        if self.drafting.sampled and not mode.samples_drafts:
            yield Obstacle(
                f"drafts only greedily with {self.method}, and eval.drafts is sampled", "Set eval.drafts=greedy."
            )

    def _rope_obstacles(self) -> Iterator[Obstacle]:
        flag = self.engine.config_override_flag
        if flag and self.has_lookup_rope and any("rope" in word for word in words_of(flag, self.settings.args)):
            yield Obstacle(
                f"gives the RoPE in {flag} to the drafter too, and an {self.method} drafter needs its own",
                f"Take it out of export.{self.engine.name}.args, and put it into a copy of the target's config.json.",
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
        parallelism = self.parallelism
        if unmet := parallelism.unmet_rule(parallelism.degree):
            yield Obstacle(
                f"needs a tensor-parallel degree that {unmet}, which {parallelism.degree} does not",
                f"Set export.{self.engine.name}.tensor_parallel={parallelism.nearest_working_degree()}.",
            )
        elif parallelism.machines > 1 and not parallelism.spans_machines:
            yield Obstacle(
                f"runs on one machine, which has no {parallelism.devices_label}",
                f"Set export.{self.engine.name}.tensor_parallel={parallelism.nearest_working_degree()}.",
            )
        # An engine that spans machines has other ways to spread a target, so for that this is only a caution.
        elif not (parallelism.spans_machines or parallelism.given_degree) and (problem := parallelism.lack_of_memory()):
            yield Obstacle(problem, f"Set export.{self.engine.name}.accelerator to one with more memory.")
