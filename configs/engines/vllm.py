"""What vLLM serves and counts, in each of its versions. `vllm_releases.py` has what was read from their source."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Annotated

from pydantic import BeforeValidator

from drafthead.configs.engines.base import EngineSpec, MetricNames, Mode, NgramRule, Obstacle, Serving
from drafthead.configs.engines.flags import value_of
from drafthead.configs.engines.positions import can_raise_position_limit, served_length, text_keys
from drafthead.configs.engines.settings import EngineSettings
from drafthead.configs.engines.vllm_releases import (
    TAPPING_METHODS,
    Release,
    TargetSupport,
    nearest_release,
    releases,
    series,
    whole_version,
)
from drafthead.configs.sections.base import Name
from drafthead.configs.target_facts import TargetFacts
from drafthead.errors import InputError

EAGLE3 = Mode(
    traits=(
        *("attention_bias", "own_embedding", "qk_norm", "several_layers", "sliding_window"),
        *("norm_before_fc", "fc_norm", "norm_before_residual", "norm_output"),
    ),
    samples_drafts=True,
    reduced_head=True,
)
# The export leaves the drafter's own head out, once that has proved to be a copy of the target's.
EAGLE = Mode(traits=("attention_bias", "own_embedding", "own_head"), samples_drafts=True)
# A block drafter takes no depths by batch size: vLLM would run the deepest block and cut its drafts short, and those
# are not the drafts of the smaller block that was evaluated.
BLOCK_TRAITS = (
    *("attention_bias", "own_embedding", "own_head", "separate_head"),
    *("sliding_window", "mixed_windows", "mixed_causality"),
)
DFLASH = Mode(
    traits=(*BLOCK_TRAITS, "reduced_vocabulary"), depths="up_to_trained", samples_drafts=True, reduced_head=True
)
DFLASH2 = replace(DFLASH, traits=(*BLOCK_TRAITS, "scaled_ends", "any_top_k"), reduced_head=False)
DRAFT_MODEL = Mode(samples_drafts=True)
# It runs on the old model runner, which would pay for depths by batch size with its full CUDA graphs.
OWN_MEDUSA = Mode(traits=("several_blocks",), depths="up_to_trained")
PLUGIN_MEDUSA = replace(OWN_MEDUSA, reduced_head=True)

# By release, the architectures whose own class in vLLM gives no taps, and for which EAGLE-3 has run on the Transformers
# backend. The source cannot show that a model runs there, so `tests/engines/test_real_vllm_families.py` does.
TAPPED_ON_BACKEND = {
    "0.36.0": (
        "Cohere2ForCausalLM",
        "CohereForCausalLM",
        "Gemma2ForCausalLM",
        "Gemma3ForCausalLM",
        "MixtralForCausalLM",
    ),
}

TRY_IT_FIRST = "Before a long training, serve a drafter of a few steps, and see that its drafts are accepted."

_IMAGE_TAG = re.compile(r"vllm-openai[\w-]*:v(\d+\.\d+\.\d+)")


def _as_version(value: object) -> str:
    """Return a recipe's version of vLLM in full. As a number, 0.40 has become 0.4, so such a number is refused."""
    if isinstance(value, float) and re.fullmatch(r"\d+\.[1-9]", str(value)):
        raise ValueError(f"Input could mean {value}0.0 or {value}.0, so write all three numbers")
    version = whole_version(str(value))
    if version is None:
        raise ValueError(f"Input should be a version of vLLM, such as {releases()[0].version}")
    return version


class VllmSettings(EngineSettings):
    """The recipe's `export.vllm` section."""

    reserved_flags = {
        "--speculative-config": "depth",
        "-sc": "depth",
        "--spec-method": "drafter.method",
        "--spec-model": "output",
        "--spec-tokens": "depth",
        "--model": "target.model",
        "--served-model-name": "served_name",
        "--tensor-parallel-size": "tensor_parallel",
        "-tp": "tensor_parallel",
    }
    replica_flags = ("--data-parallel-size", "-dp")
    stage_flags = ("--pipeline-parallel-size", "-pp")

    version: Annotated[str, BeforeValidator(_as_version)] | None = None
    """The [version of vLLM](vllm.md#versions) that will serve the drafter. Default: the one in the tag of `image`, if
    that is vLLM's own, or else the newest that drafthead knows."""
    image: Name | None = None
    """The container image of the Kubernetes manifests. Default: vLLM's own, of that version."""


def vllm_version(serving: Serving) -> tuple[int, ...]:
    """Return the major and minor version of the vLLM that serves a drafter."""
    return series(serving.settings.value("version"))


def vllm_release(serving: Serving) -> Release:
    """Return what the chosen version serves. For an unknown version, that is the nearest known one's."""
    return nearest_release(serving.settings.value("version"))


def is_known_version(serving: Serving) -> bool:
    """Return whether drafthead has read the source of the chosen version's series."""
    return vllm_version(serving) == series(vllm_release(serving).version)


def has_own_medusa(serving: Serving) -> bool:
    """Return whether the chosen version serves Medusa without drafthead's plugin."""
    return vllm_release(serving).own_medusa


def needs_medusa_plugin(serving: Serving) -> bool:
    """Return whether drafthead's plugin serves this drafter."""
    return serving.method == "medusa" and serving.mode is not None and not has_own_medusa(serving)


def needs_backend_flag(serving: Serving) -> bool:
    """Return whether the export moves the target to the Transformers backend, as only that gives its taps."""
    return serving.method in TAPPING_METHODS and _given_implementation(serving) is None and _has_run_on_backend(serving)


def target_support(serving: Serving) -> TargetSupport:
    """Return what the target, which must be known, offers a drafter under the export's command."""
    assert serving.target is not None
    release = vllm_release(serving)
    if _given_implementation(serving) == "transformers" or needs_backend_flag(serving):
        runs = _has_run_on_backend(serving) or "backend" in (release.offers(serving.target) or ())
        return release.backend_support(serving.target, runs=runs)
    return release.support(serving.target)


def short_draft_problem(serving: Serving, length: int | None) -> str | None:
    """Return in words what comes of a draft model that takes so many tokens, or None if the target takes no more."""
    if serving.target is None or length is None or length >= serving.target.max_positions:
        return None
    problem = f"The draft model takes {length} tokens and the target {serving.target.max_positions}"
    if vllm_release(serving).lowers_length_to_drafts:
        return f"{problem}, so with it vLLM refuses any text of more than {length}"
    return f"{problem}, so vLLM may fail on a text of more than {length}"


def _given_implementation(serving: Serving) -> str | None:
    """Return the value of any `--model-impl` among the user's own flags."""
    return value_of("--model-impl", serving.settings.args)


def _has_run_on_backend(serving: Serving) -> bool:
    target = serving.target
    if target is None or target.remote_code:
        return False
    release = vllm_release(serving)
    return release.architecture_of(target.model_type, target.architecture) in TAPPED_ON_BACKEND.get(release.version, ())


def _version_in_image(settings: EngineSettings) -> str | None:
    tag = _IMAGE_TAG.search(settings.image or "")
    return tag[1] if tag else None


def _lack(serving: Serving, target: TargetFacts) -> str | None:
    """Return why the nearest known version cannot serve the method for this target, in a sentence without subject."""
    # vLLM drops an EAGLE-1's own head.
    borrows_head = serving.method == "eagle" or {"own_head", "separate_head"}.isdisjoint(serving.shape.traits)
    lack = target_support(serving).lack(serving.method, borrows_head=borrows_head)
    return lack and f"cannot serve {serving.method} for a {target.model_type} target, whose class {lack}"


def _block_modes(release: Release) -> dict[str, Mode]:
    def with_either_first_slot(mode: Mode) -> Mode:
        return replace(mode, traits=(*mode.traits, "other_first_slot"))

    modes = {"dflash": DFLASH, "dflash2": DFLASH2}
    if release.dflash_from_anchor:
        modes = {method: with_either_first_slot(mode) for method, mode in modes.items()}
    return modes | {"dspark": with_either_first_slot(DFLASH)}


class VllmSpec(EngineSpec):
    """vLLM on GPUs."""

    name = "vllm"
    title = "vLLM"
    settings_class = VllmSettings
    version_key = "version"
    versions = tuple(release.version for release in releases())
    expert_block_parts = 4  # it refines the scales of blocks of 128 to blocks of 32
    multi_node_flags = "--nnodes, --node-rank and --master-addr, and --headless on all but the first"
    config_override_flag = "--hf-overrides"
    metrics = MetricNames(
        rounds="vllm:spec_decode_num_drafts_total",
        drafted="vllm:spec_decode_num_draft_tokens_total",
        accepted="vllm:spec_decode_num_accepted_tokens_total",
        queue_seconds="vllm:request_queue_time_seconds_sum",
        queued="vllm:request_queue_time_seconds_count",
        preemptions="vllm:num_preemptions_total",
        kv_cache_usage=("vllm:kv_cache_usage_perc", "vllm:gpu_cache_usage_perc"),
    )
    ngram_rule: NgramRule = NgramRule(shortest=2, longest=5)  # its prompt_lookup_min and prompt_lookup_max

    def modes(self, settings: EngineSettings) -> Mapping[str, Mode]:
        version = settings.value("version") or self._version_for(settings)
        release = nearest_release(version)
        modes = {"eagle3": EAGLE3, "eagle": EAGLE, "draft_model": DRAFT_MODEL}
        if release.method_plugins:
            modes["medusa"] = PLUGIN_MEDUSA
        # A version from before the known ones may stop at a key that it lacks.
        if release.depth_by_batch_size and series(version) >= series(release.version):
            modes = {method: replace(mode, depth_by_batch_size=True) for method, mode in modes.items()}
        if release.own_medusa:
            modes["medusa"] = OWN_MEDUSA
        if release.block_drafters:
            modes |= _block_modes(release)
        return modes

    def obstacles(self, serving: Serving, target: TargetFacts) -> Iterator[Obstacle]:
        if is_known_version(serving) and (lack := _lack(serving, target)):
            yield Obstacle(lack)

    def cautions(self, serving: Serving) -> Iterator[str]:
        version = serving.settings.value("version")
        yield from self._unverified(serving)
        in_image = _version_in_image(serving.settings)
        if in_image and series(in_image) != series(version):
            yield f"The export is for vLLM {version}, and export.vllm.image holds {in_image}. Change one of the two."
        if needs_medusa_plugin(serving):
            yield (
                f"vLLM {version} has no Medusa of its own, so it needs drafthead's plugin, which the export brings. "
                "vLLM calls the interface for such plugins experimental, so keep to that version."
            )
        if serving.target and needs_backend_flag(serving):
            yield (
                f"vLLM's own class for a {serving.target.model_type} target gives no inner hidden states, so both "
                "commands have --model-impl transformers. That backend may differ in speed: compare the drafter's "
                "server with the one that you run today."
            )
        yield from self._draft_model_cautions(serving)

    def default_version(self, serving: Serving) -> str:
        return self._version_for(serving.given_settings)

    def parse_version(self, text: str) -> str:
        """Return in full the version that `check --engine-version` names."""
        version = whole_version(text)
        if version is None:
            raise InputError(f"--engine-version cannot be {text}", f"Give a version of vLLM, as in {self.versions[0]}.")
        return version

    def _version_for(self, settings: EngineSettings) -> str:
        return _version_in_image(settings) or releases()[0].version

    def _unverified(self, serving: Serving) -> Iterator[str]:
        version = serving.settings.value("version")
        target = serving.target
        nearest = vllm_release(serving).version
        if not is_known_version(serving):
            lack = _lack(serving, target) if target else None
            clause = f", which {lack}" if lack else ""
            yield (
                f"vLLM {version} is unverified: drafthead knows {self.versions[-1]} to {self.versions[0]}, and takes "
                f"it for {nearest}{clause}. {TRY_IT_FIRST}"
            )
        if target and not target_support(serving).is_known_for(serving.method):
            yield (
                f"This target is unverified: the source of vLLM {nearest} does not show that it serves "
                f"{serving.method} for a {target.architecture or target.model_type}. {TRY_IT_FIRST}"
            )

    def _draft_model_cautions(self, serving: Serving) -> Iterator[str]:
        language_model = serving.shape.language_model
        if not language_model:
            return
        release = vllm_release(serving)
        family = language_model["model_type"]
        if release.architecture_of(family) not in release.architectures:
            yield f"This draft model is unverified: vLLM {release.version} lists no {family} model. {TRY_IT_FIRST}"
        keys = text_keys(language_model)
        if not can_raise_position_limit(keys) and (problem := short_draft_problem(serving, served_length(keys))):
            yield f"{problem}. Its kind of RoPE allows no higher limit, so choose another model if you need one."


VLLM = VllmSpec()
