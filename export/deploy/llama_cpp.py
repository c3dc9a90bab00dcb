"""The commands with which llama.cpp converts and serves a block drafter's export, as read from its source."""

import shlex
from collections.abc import Iterator
from dataclasses import dataclass

from drafthead.configs.engines.base import Drafting
from drafthead.configs.engines.traits import describe_traits
from drafthead.configs.target_facts import TargetFacts
from drafthead.export.deploy.places import CHAT_TEMPLATE, Places
from drafthead.export.provenance.local_paths import PLACEHOLDER, is_folder
from drafthead.models.drafters.block_config import BlockConfig
from drafthead.models.drafters.checkpoint import Record
from drafthead.models.drafters.config import DrafterConfig
from drafthead.models.drafters.dflash2 import DFlash2Config

COMMIT = "f5e6915"
CONVERTER = f"{PLACEHOLDER}llama.cpp/convert_hf_to_gguf.py"
SPEC_TYPES = {"dflash": "draft-dflash", "dflash2": "draft-dflash2", "dspark": "draft-dspark"}
# The targets whose graph gives out the inputs of its layers, and whose tokenizer a drafter's converter can read.
TARGETS = (
    *("LlamaForCausalLM", "MistralForCausalLM", "MixtralForCausalLM"),
    *("Qwen3ForCausalLM", "Qwen3NextForCausalLM"),
    *("Qwen3_5ForCausalLM", "Qwen3_5ForConditionalGeneration"),
    *("Qwen3_5MoeForCausalLM", "Qwen3_5MoeForConditionalGeneration"),
    *("Gemma4ForCausalLM", "Gemma4ForConditionalGeneration"),
    *("GraniteForCausalLM", "GraniteMoeForCausalLM", "GptOssForCausalLM", "MiniMaxM2ForCausalLM"),
    *("Lfm2ForCausalLM", "Lfm2MoeForCausalLM"),
)
# The traits that it cannot express, for each method.
_OF_ANY_METHOD = ("attention_bias", "mixed_causality")
_LACKS = {
    "dflash": (*_OF_ANY_METHOD, "other_first_slot", "reduced_vocabulary"),
    "dflash2": (*_OF_ANY_METHOD, "other_first_slot", "reduced_vocabulary"),
    "dspark": _OF_ANY_METHOD,
}


@dataclass(frozen=True, kw_only=True)
class LlamaCppHandover:
    """What a card says of llama.cpp: either its commands, or why it gives none."""

    commands: str | None = None  # one on each line
    obstacle: str | None = None  # a sentence without its subject, llama.cpp
    commit: str = COMMIT


def llama_cpp_handover(
    config: DrafterConfig, record: Record, drafting: Drafting, places: Places, download: str | None = None
) -> LlamaCppHandover | None:
    """Return what the card of a block drafter says, and None for any other. `download` fetches the export."""
    if not isinstance(config, BlockConfig) or config.method not in SPEC_TYPES:
        return None
    if obstacle := next(_obstacles(config, record.target), None):
        return LlamaCppHandover(obstacle=obstacle)
    commands = map(shlex.join, _commands(config, record, drafting, places))
    return LlamaCppHandover(commands="\n".join([*filter(None, [download]), *commands]))


def _commands(config: BlockConfig, record: Record, drafting: Drafting, places: Places) -> Iterator[list[str]]:
    """Yield the commands. They write only outside the export, which is replaced whole."""
    yield ["mkdir", "-p", places.work]
    target = places.served_model(record)
    if not is_folder(target):  # the converter reads the tokenizer from a folder
        revision = ["--revision", record.target.revision] if record.target.revision else []
        hub_id, target = target, f"{places.work}/target"
        yield ["hf", "download", hub_id, *revision, "--local-dir", target]
    target_file, drafter_file = f"{places.work}/target.gguf", f"{places.work}/drafter.gguf"
    yield ["python", CONVERTER, target, "--outfile", target_file]
    yield [
        "python",
        CONVERTER,
        places.export,
        "--target-model-dir",
        target,
        "--outtype",
        "bf16",
        "--outfile",
        drafter_file,
    ]
    speculation = ["--spec-type", SPEC_TYPES[config.method], "--spec-draft-n-max", str(drafting.depth)]
    template = ["--chat-template-file", f"{places.export}/{CHAT_TEMPLATE}"] if record.chat_template else []
    yield ["llama-server", "-m", target_file, "-md", drafter_file, *speculation, "--jinja", *template]


def _obstacles(config: BlockConfig, target: TargetFacts) -> Iterator[str]:
    """Yield each reason why llama.cpp would not start, or would draft otherwise than the drafter was trained to."""
    if target.architecture not in TARGETS:
        yield "is not known to serve a block drafter for this family of targets"
    rope = config.layer["rope_parameters"]
    if rope["rope_type"] == "llama3" or rope.get("mscale_all_dim"):
        yield (
            f"would lose some of this drafter's {rope['rope_type']} scaling of RoPE. "
            "A drafter that is trained with `drafter.plain_rope=true` has none"
        )
    if config.layer["hidden_act"] != "silu":
        yield "would convert this drafter without its activation function"
    if traits := set(config.shape.traits) & set(_LACKS[config.method]):
        yield f"cannot express this drafter's {describe_traits(traits)}"
    if config.method == "dspark" and not config.borrows_head and config.draft_vocab_size == config.vocab_size:
        yield "would convert this drafter without its own head"
    if config.window and config.window < config.block_size and not config.causal:
        yield "would let a slot see later slots beyond this drafter's window"
    if isinstance(config, DFlash2Config) and config.hidden_size < config.selector_top_k * (config.selector_top_k + 1):
        yield f"needs a wider drafter for a selector with {config.selector_top_k} candidates"
