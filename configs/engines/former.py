"""What each engine can serve, as read from its source, and the nearest setting when it cannot."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from drafthead.configs.engines.base import DrafterShape, Drafting
from drafthead.configs.engines.fit import fit_engines
from drafthead.configs.sections.export import Engine, ExportSettings, Generation
from drafthead.configs.target_facts import TargetFacts, published_taps
from drafthead.errors import InputError

__all__ = [
    "DEVICES_PER_MACHINE",
    "LAST_VLLM_WITH_MEDUSA",
    "MODES",
    "NAMES",
    "Drafting",
    "Serving",
    "Shape",
    "TargetFacts",
    "fit_engines",
    "published_taps",
]
Shape = DrafterShape
Method = str
NAMES: dict[Engine, str] = {"vllm": "vLLM", "nxdi": "NxDI"}
LAST_VLLM_WITH_MEDUSA = (0, 32)
NEEDS_INIT = " and a small LM of the target's family in drafter.init"
# Half of a device, the rest being for the cache: an 80 GB GPU, and one of a Trainium2 chip's four logical cores.
WEIGHT_BYTES_PER_DEVICE: dict[Engine, float] = {"vllm": 40e9, "nxdi": 12e9}
LARGEST_SHARE = 0.8  # of a device that weights may take, when there are no more devices
DEVICES_PER_MACHINE: dict[Engine, int] = {"vllm": 8, "nxdi": 64}

# Model types whose class in vLLM 0.32 has no embedding, head or hidden states where EAGLE looks for them.
NO_EMBEDDING = ("bloom", "dbrx", "falcon", "gpt-sw3", "gpt2", "gpt_bigcode", "gpt_neox", "gptj", "opt")
NO_HEAD = ("cohere", "cohere2", "cohere2_moe", "gemma2", "gemma3n", "gemma3n_text")
NO_TAPS = (
    *("cohere", "cohere2", "ernie4_5_moe", "exaone4", "exaone_moe", "gemma", "gemma2", "gemma3", "gemma3_text"),
    *("gemma3n", "gemma3n_text", "glm4", "glm4_moe", "glm4_moe_lite", "granitemoe", "granitemoeshared", "mixtral"),
    *("nemotron", "olmoe", "qwen2_moe", "stablelm"),
)
NXDI_FAMILIES = ("dbrx", "gemma3", "gemma3_text", "llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe")


class Mode(NamedTuple):
    """One method on one engine."""

    traits: Collection[str] = ()  # the departures from the plain method that it can express
    only: Collection[str] = ()  # the model types that it serves, if not all
    never: Collection[str] = ()
    sharded: Collection[str] = ("num_heads",)  # the target's sizes that the tensor-parallel degree must divide
    fixed_taps: bool = False
    greedy_only: bool = False
    same_family: bool = False  # it builds the drafter with the target's class
    reduced_head: bool = False  # else a head is spread over the whole vocabulary
    samples_drafts: bool = False
    trees: bool = False
    # NxDI takes a node's children for its best guesses in order. And it pads a short branch with other nodes, which it
    # may then accept: that changes the text.
    packed_trees: bool = False


_BIASES_AND_EMBEDDING = ("attention_bias", "own_embedding")
_NORMS = ("norm_before_fc", "norm_before_residual")
_NXDI_MEDUSA = Mode(only=["llama"], sharded=["vocab_size"], greedy_only=True, trees=True)
_NXDI_EAGLE = Mode(
    [*_BIASES_AND_EMBEDDING, "fc_bias", "own_head"],
    only=["llama"],
    sharded=["hidden_size"],
    trees=True,
    packed_trees=True,
)
_NXDI_DRAFT_MODEL = Mode(only=NXDI_FAMILIES, same_family=True)
MODES: dict[tuple[Engine, Generation | None], dict[Method, Mode]] = {
    ("vllm", None): {
        "eagle3": Mode(
            [*_BIASES_AND_EMBEDDING, *_NORMS, "fc_norm", "norm_output", "qk_norm", "sliding_window", "tap_count"],
            never=NO_TAPS + NO_EMBEDDING,
            reduced_head=True,
            samples_drafts=True,
        ),
        # An own head is left out, once it has proved to be a copy of the target's.
        "eagle": Mode([*_BIASES_AND_EMBEDDING, "own_head"], never=NO_HEAD + NO_EMBEDDING, samples_drafts=True),
        "medusa": Mode(["several_blocks"]),
        "draft_model": Mode(samples_drafts=True),
    },
    ("nxdi", 1): {"eagle": _NXDI_EAGLE, "medusa": _NXDI_MEDUSA, "draft_model": _NXDI_DRAFT_MODEL},
    ("nxdi", 2): {
        "eagle3": Mode(_BIASES_AND_EMBEDDING, only=["llama"], sharded=["hidden_size"], fixed_taps=True),
        "eagle": _NXDI_EAGLE,
        "medusa": _NXDI_MEDUSA,
        "draft_model": _NXDI_DRAFT_MODEL,
    },
    ("nxdi", 3): {"eagle3": Mode([*_NORMS, "own_embedding"], only=["llama", "gpt_oss"], reduced_head=True)},
}


@dataclass(frozen=True)
class Serving:
    """A drafter on an engine. What is not known yet is left out, and raises no objection."""

    engine: Engine
    settings: ExportSettings
    method: Method
    target: TargetFacts | None = None
    shape: Shape = field(default_factory=Shape)
    sampled: bool = False
    drafting: Drafting = field(default_factory=Drafting)

    @property
    def generation(self) -> Generation | None:
        return self.settings.nxdi.generation if self.engine == "nxdi" else None

    @property
    def mode(self) -> Mode | None:
        return MODES[self.engine, self.generation].get(self.method)

    @property
    def tensor_parallel(self) -> int:
        """As set, or else the smallest power of two at which the weights fit, if it divides the target.

        On a whole machine the weights may take most of each device. Only vLLM goes beyond one machine.
        """
        if given := self.settings.of(self.engine).tensor_parallel:
            return given
        degree = 2 if self.engine == "nxdi" and self._divides(2) else 1  # every Neuron chip has two cores or more
        while self._share_of_device(degree) > 0.5 and self._divides(2 * degree):
            if degree == DEVICES_PER_MACHINE[self.engine] and (self.engine == "nxdi" or self._fits(degree)):
                break
            degree *= 2
        return degree

    def _share_of_device(self, degree: int) -> float:
        """Return how much of each device's memory the target's weights take, in 16 bits."""
        assert self.target is not None
        return 2 * self.target.parameters / degree / (2 * WEIGHT_BYTES_PER_DEVICE[self.engine])

    def _fits(self, degree: int) -> bool:
        return self._share_of_device(degree) <= LARGEST_SHARE

    def obstacle(self, trained: bool = False, continued: bool = False) -> InputError | None:
        """Why the engine cannot serve this, with the nearest settings at which it could."""
        cause = next(self._causes(), None)
        if cause is None:
            return None
        name = NAMES[self.engine] + (f" (generation {self.generation})" if self.generation else "")
        nearest = [setting for setting, other in self._neighbours(trained) if not any(other._causes())]
        nearest += [
            f"{second} with {first}"
            for first, between in self._neighbours(trained)
            for second, other in between._neighbours(trained)
            if between.method != self.method and other.method == between.method and not any(other._causes())
            if first not in nearest and second not in nearest
        ]
        if continued:  # its checkpoint fixes the method
            nearest = [setting for setting in nearest if "drafter.method" not in setting]
        cure = f"The nearest that works: {', or '.join(nearest[:3])}." if nearest else "No setting changes that."
        return InputError(f"{name} {cause}", cure)

    def _causes(self) -> Iterator[str]:
        mode, target, method = self.mode, self.target, self.method
        if mode is None:
            yield f"has no {method}"
            return
        traits, taps = set(self.shape.traits), self.shape.taps
        if len(taps) not in (0, 3) and not mode.fixed_taps:
            traits.add("tap_count")
        if lacking := sorted(traits - set(mode.traits)):
            yield f"cannot express this {method} drafter's {', '.join(lacking)}"
        if mode.greedy_only and self.sampled:
            yield f"decodes {method} only greedily, and generation.temperature is above 0"
        if self.drafting.sampled and not mode.samples_drafts:
            yield f"drafts only greedily with {method}, and eval.drafts is sampled"
        if target is None:
            return
        family = target.model_type
        if family in mode.never or (mode.only and family not in mode.only):
            yield f"cannot serve {method} for a {family} target"
        if mode.same_family and (own := self.shape.language_model.get("model_type", family)) != family:
            yield f"builds a draft model with the class of its {family} target, and this one is a {own}"
        if mode.fixed_taps and target.num_layers < 7:
            yield f"serves {method} only for a target of 7 layers or more, and this one has {target.num_layers}"
        elif mode.fixed_taps and not set(taps) <= set(fixed := published_taps(target.num_layers)):
            yield f"always reads the target's layers {fixed}, and this drafter reads {taps}"
        if self.generation and self.max_model_len > target.max_positions:
            yield f"cannot compile for {self.max_model_len} tokens, as the target has {target.max_positions} positions"
        if self.engine == "nxdi" and not self._fits(cores := DEVICES_PER_MACHINE["nxdi"]):
            yield f"cannot fit {target.parameters / 1e9:.0f}B parameters on the {cores} cores of one Trainium2 machine"
        if not self._divides(degree := self.tensor_parallel):
            sizes = ", ".join(f"{name} {size}" for name, size in self._sharded().items())
            yield f"needs a tensor-parallel degree that divides {sizes}, which {degree} does not"

    def _sharded(self) -> dict[str, int]:
        sizes = {name: getattr(self.target, name) for name in self.mode.sharded} if self.mode and self.target else {}
        if self.engine == "vllm" and (heads := self.shape.language_model.get("num_attention_heads")):  # NxDI pads them
            sizes["the draft model's heads"] = heads
        if self.mode and self.mode.fixed_taps:  # it also shards every length that is compiled
            sizes |= {"export.nxdi.max_model_len": self.max_model_len, "the shortest bucket": 128}
        return sizes

    @property
    def max_model_len(self) -> int:
        """NxDI compiles for a fixed length."""
        return self.settings.nxdi.max_model_len or min(4096, self.target.max_positions if self.target else 4096)

    def _divides(self, degree: int) -> bool:
        return all(size % degree == 0 for size in self._sharded().values())

    def _neighbours(self, trained: bool) -> Iterator["tuple[str, Serving]"]:
        """The same with one setting changed, nearest first. For a trained drafter, another method is the farthest."""
        if self.drafting.sampled:
            yield "eval.drafts=greedy", replace(self, drafting=Drafting())
        if given := self.settings.of(self.engine).tensor_parallel:
            degree = next(2**power for power in reversed(range(given.bit_length())) if self._divides(2**power))
            yield self._with("tensor_parallel", degree)
        if self.generation and self.target:
            yield self._with("max_model_len", min(self.target.max_positions, self.max_model_len // 128 * 128))
        for generation in (2, 3, 1) if self.generation else ():
            yield self._with("generation", generation)
        engines = [
            (f"--engine {engine}" if trained else f"export.engines=[{engine}]", replace(self, engine=engine))
            for engine in NAMES
        ]
        methods = [
            (
                "training anew with " * trained + f"drafter.method={method}" + NEEDS_INIT * (method == "draft_model"),
                replace(self, method=method, shape=Shape()),
            )
            for method in sorted(MODES["vllm", None], key=lambda method: method != self.method)
        ]
        if self.shape != Shape():  # the method itself may do, without its levers or its checkpoint
            plain = "drafter.taps, drafter.norms and drafter.init unset"
            plain = "a drafter.init of the target's model type" if self.shape.language_model else plain
            methods[0] = "training anew with " * trained + plain, methods[0][1]
        yield from engines + methods if trained else methods + engines

    def _with(self, key: str, value: int) -> "tuple[str, Serving]":
        settings = self.settings.with_setting(self.engine, key, value)
        return f"export.{self.engine}.{key}={value}", replace(self, settings=settings)
