"""What SGLang serves and counts, as read from the source of the version in `sglang_support.py`."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from drafthead.configs.accelerators import accelerator_of
from drafthead.configs.engines.base import EngineSpec, MetricNames, Mode, Obstacle, Serving
from drafthead.configs.engines.flags import flag_of
from drafthead.configs.engines.settings import EngineSettings
from drafthead.configs.engines.sglang_support import VERSION, layer_ids_for, target_class
from drafthead.configs.target_facts import TargetFacts, default_taps
from drafthead.errors import InputError

BLOCK_TRAITS = ("attention_bias", "own_embedding", "own_head", "sliding_window", "mixed_windows", "mixed_causality")
# No flag chooses how these draft: DFlash always takes the likeliest token, and the others sample as the request does.
BLOCK_MODES = {
    "dflash": Mode(traits=(*BLOCK_TRAITS, "separate_head"), depths="up_to_trained"),
    "dflash2": Mode(traits=(*BLOCK_TRAITS, "scaled_ends"), depths="up_to_trained", samples_drafts=True),
    "dspark": Mode(traits=(*BLOCK_TRAITS, "other_first_slot"), depths="up_to_trained", samples_drafts=True),
}
# An export may hold a drafter's own embedding or head only if that proves to be a copy of the target's.
# Only DFlash's head may be another.
MODES = {
    "eagle3": Mode(
        traits=("own_embedding", "several_layers", "sliding_window", "norm_before_fc", "fc_norm", "norm_output"),
        samples_drafts=True,
        trees=True,
        dynamic_trees=True,
        reduced_head=True,
    ),
    "eagle": Mode(
        traits=("attention_bias", "fc_bias", "own_embedding", "own_head"),
        samples_drafts=True,
        trees=True,
        dynamic_trees=True,
    ),
    "draft_model": Mode(trees=True, dynamic_trees=True),
    **BLOCK_MODES,
}
# On ROCm the target samples only if the drafts are sampled too, which those of a tree never are.
ROCM_MODES = {method: replace(mode, trees=False, greedy_only=not mode.samples_drafts) for method, mode in MODES.items()}

# For these SGLang finds an attention backend that takes a tree. For many others it insists on one that does not.
TREE_FAMILIES = ("llama", "mistral", "phi3", "qwen2", "qwen3")
BACKEND_FLAGS = ("attention-backend", "page-size")  # how the flags end that may rule a tree out
OTHER_TAPS = "Train a drafter with drafter.taps and drafter.init unset."


class SglangSettings(EngineSettings):
    """The recipe's `export.sglang` section."""

    reserved_flags = {
        "--model-path": "target.model",
        "--model": "target.model",
        "--served-model-name": "served_name",
        "--tp-size": "tensor_parallel",
        "--tp": "tensor_parallel",
        "--tensor-parallel-size": "tensor_parallel",
        "--speculative-algorithm": "drafter.method",
        "--speculative-draft-model-path": "output",
        "--speculative-draft-model": "output",
        "--speculative-num-steps": "depth",
        "--speculative-eagle-topk": "depth",
        "--speculative-num-draft-tokens": "depth",
        "--speculative-dflash-block-size": "depth",
        "--speculative-dspark-block-size": "depth",
        "--speculative-use-rejection-sampling": "eval.drafts",
    }
    replica_flags = ("--data-parallel-size", "--dp-size", "--dp")
    stage_flags = ("--pipeline-parallel-size", "--pp-size")


def on_rocm(settings: EngineSettings) -> bool:
    """Return whether these settings are for AMD's GPUs."""
    return settings.accelerator is not None and accelerator_of(settings.accelerator).vendor == "amd"


class SglangSpec(EngineSpec):
    """SGLang on GPUs. Its n-gram lookup drafts trees from all earlier requests, which evaluation does not score."""

    name = "sglang"
    title = "SGLang"
    settings_class = SglangSettings
    multi_node_flags = "--nnodes, --node-rank and --dist-init-addr"
    config_override_flag = "--json-model-override-args"
    metrics = MetricNames(
        # These two rise in every round. `generation_tokens_total` would count each prefill's token too.
        rounds="sglang:realtime_spec_verify_calls_total",
        round_tokens="sglang:realtime_tokens_total",
        round_token_labels={"mode": "decode"},
        queue_seconds="sglang:queue_time_seconds_sum",
        queued="sglang:queue_time_seconds_count",
        preemptions="sglang:num_retracted_requests_total",
        kv_cache_usage=("sglang:token_usage",),
        copy_labels=("tp_rank", "pp_rank", "moe_ep_rank"),
    )

    def modes(self, settings: EngineSettings) -> Mapping[str, Mode]:
        return ROCM_MODES if on_rocm(settings) else MODES

    def parse_version(self, text: str) -> str:
        """Return the one version that `check` knows, and refuse to vouch for any other."""
        if text.removeprefix("v").split(".")[:2] != VERSION.split(".")[:2]:
            cure = f"Leave out --engine-version to check for {VERSION}."
            raise InputError(f"SGLang {text} is unverified, as drafthead knows only {VERSION}", cure)
        return VERSION

    def takes_trees(self, serving: Serving) -> bool:
        families = [serving.target.model_type] if serving.target else []
        if drafter_family := serving.shape.language_model.get("model_type"):
            families.append(drafter_family)
        flags = filter(None, map(flag_of, serving.settings.args))
        chooses_backend = any(flag.endswith(BACKEND_FLAGS) for flag in flags)
        return set(families) <= set(TREE_FAMILIES) and not chooses_backend and not serving.shape.window

    def obstacles(self, serving: Serving, target: TargetFacts) -> Iterator[Obstacle]:
        row = target_class(target)
        if row and row.support(serving.method) == "no":
            yield Obstacle(f"cannot serve {serving.method} for a {target.model_type} target")
        if row and row.support(serving.method) == "wrong":
            yield Obstacle(f"captures the taps of a {target.model_type} target without the residual stream")
        if row and row.support(serving.method) == "scaled":
            yield Obstacle(f"gives a {serving.method} drafter the scaled embedding of a {target.model_type} target")
        if serving.shape.other_embedding:
            cure = "Train a drafter with drafter.init unset."
            yield Obstacle("gives a drafter the target's embedding, and this one has another", cure)
        if serving.method in BLOCK_MODES:
            yield from self._block_obstacles(serving, target)
        else:
            yield from self._eagle_obstacles(serving.shape.taps, target)

    def _block_obstacles(self, serving: Serving, target: TargetFacts) -> Iterator[Obstacle]:
        if 0 in (serving.shape.taps or default_taps(target.num_layers)):
            cure = "Train a drafter with drafter.taps that start at 1 or later."
            yield Obstacle(f"cannot give a {serving.method} drafter tap 0, the target's embedding", cure)
        if serving.settings.stages > 1:
            cure = "Take the size of the pipeline out of export.sglang.args."
            yield Obstacle(f"cannot serve {serving.method} with pipeline parallelism", cure)

    def _eagle_obstacles(self, taps: tuple[int, ...], target: TargetFacts) -> Iterator[Obstacle]:
        if len(taps) == 1:  # it tells the target's states from the drafter's own by their width
            yield Obstacle("would skip the fc of a drafter that has only one tap", OTHER_TAPS)
        if taps and layer_ids_for(taps, target) is None:
            yield Obstacle(f"cannot capture the layers {list(taps)} of a {target.model_type} target", OTHER_TAPS)

    def cautions(self, serving: Serving) -> Iterator[str]:
        if on_rocm(serving.settings) and serving.mode and serving.mode.greedy_only:
            yield f"On AMD's GPUs, SGLang with a {serving.method} drafter answers greedily, whatever a request asks."
        target = serving.target
        if target is None:
            return
        row = target_class(target)
        architecture = target.architecture or target.model_type
        if row is None:
            needs = (
                "" if serving.method == "draft_model" else ", and its fallback to transformers serves only draft models"
            )
            yield f"This target is unverified: SGLang {VERSION} has no class for {architecture}{needs}."
        elif row.support(serving.method) == "unknown":
            yield (
                f"This target is unverified: the source of SGLang {VERSION} does not show that its {architecture} "
                f"gives the states that {serving.method} reads."
            )


SGLANG = SglangSpec()
