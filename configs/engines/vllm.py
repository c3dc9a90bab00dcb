"""What vLLM serves and counts, as read from the source of version 0.32."""

from collections.abc import Mapping

from drafthead.configs.engines.base import EngineSettings, EngineSpec, MetricNames, Mode, NgramRule, Serving
from drafthead.configs.sections.base import Degree, Name

# The model types whose class has no embedding, head or hidden states where vLLM's EAGLE looks for them.
NO_EMBEDDING = ("bloom", "dbrx", "falcon", "gpt-sw3", "gpt2", "gpt_bigcode", "gpt_neox", "gptj", "opt")
NO_HEAD = ("cohere", "cohere2", "cohere2_moe", "gemma2", "gemma3n", "gemma3n_text")
NO_TAPS = (
    *("cohere", "cohere2", "ernie4_5_moe", "exaone4", "exaone_moe", "gemma", "gemma2", "gemma3", "gemma3_text"),
    *("gemma3n", "gemma3n_text", "glm4", "glm4_moe", "glm4_moe_lite", "granitemoe", "granitemoeshared", "mixtral"),
    *("nemotron", "olmoe", "qwen2_moe", "stablelm"),
)

MODES = {
    "eagle3": Mode(
        traits=(
            *("attention_bias", "own_embedding", "qk_norm", "sliding_window"),
            *("norm_before_fc", "fc_norm", "norm_before_residual", "norm_output"),
        ),
        excluded_families=NO_TAPS + NO_EMBEDDING,
        samples_drafts=True,
        reduced_head=True,
    ),
    "eagle": Mode(
        # The export leaves the drafter's own head out, once that has proved to be a copy of the target's.
        traits=("attention_bias", "own_embedding", "own_head"),
        excluded_families=NO_HEAD + NO_EMBEDDING,
        samples_drafts=True,
    ),
    "medusa": Mode(traits=("several_blocks",), depths="up_to_trained"),
    "draft_model": Mode(samples_drafts=True),
}


class VllmSettings(EngineSettings):
    """The recipe's `export.vllm` section."""

    tensor_parallel: Degree | None = None
    """The number of GPUs in the serve command and the manifests. Default: the smallest power of two at which the
    target's weights fill at most half of each 80 GB GPU."""
    image: Name | None = None
    """The container image of the Kubernetes manifests. Default: `vllm/vllm-openai:v0.32.0`."""


class VllmSpec(EngineSpec):
    """vLLM on GPUs."""

    name = "vllm"
    title = "vLLM"
    settings_class = VllmSettings
    metrics = MetricNames(
        rounds="vllm:spec_decode_num_drafts_total",
        accepted="vllm:spec_decode_num_accepted_tokens_total",
        queue_seconds="vllm:request_queue_time_seconds_sum",
        queued="vllm:request_queue_time_seconds_count",
        preemptions="vllm:num_preemptions_total",
        kv_cache_usage=("vllm:kv_cache_usage_perc", "vllm:gpu_cache_usage_perc"),
    )
    ngram_rule: NgramRule = NgramRule(shortest=2, longest=5)  # its prompt_lookup_min and prompt_lookup_max

    def modes(self, settings: EngineSettings) -> Mapping[str, Mode]:
        return MODES

    def sharded_sizes(self, serving: Serving) -> dict[str, int]:
        if num_heads := serving.shape.language_model.get("num_attention_heads"):
            return {"the draft model's heads": num_heads}
        return {}


VLLM = VllmSpec()
