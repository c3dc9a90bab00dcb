"""What each stage holds on one device at its peak, in bytes by part. The terms follow the code that allocates them."""

import math
from dataclasses import replace

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from drafthead.data.regenerate.jobs import shards_per_group
from drafthead.models.causal_lm import decoder_of
from drafthead.models.costs.cache_size import cache_size
from drafthead.models.costs.sizes import Size, model_size
from drafthead.models.decoding.batch import HEADROOM, PREFILL_TOKENS
from drafthead.models.decoding.kv_cache import key_value_shape
from drafthead.models.drafters.draft_model import DraftModel
from drafthead.models.target.device_map import QUANTIZED_BYTES, USABLE, layers_by_device, takes_all_devices
from drafthead.models.target.model import CPU_CACHE_BYTES, pass_tokens
from drafthead.train.initialize import SAMPLE_TOKENS
from drafthead.train.loss import chunk_rows
from drafthead.train.plan.meta_run import MetaRun
from drafthead.train.sampler import micro_batch_tokens, most_anchors

# On a CPU, the imports take 0.37 GB, and a tokenizer and kernels the rest. On a GPU, a guess at CUDA's and NCCL's.
PROCESS_BYTES = {"cpu": 0.45e9, "cuda": 1.5e9}
MACHINE = 8  # devices
LOGIT_COPIES = 6  # of a chunk, at most. The plain loss needs half: it works on the draft's logits in place

Parts = dict[str, float]


def needs_sharding(run: MetaRun) -> bool:
    """Whether training would not fit with the whole target on each rank."""
    too_large = is_spread(run) or sum(training_memory(replace(run, fsdp=False)).values()) > USABLE * run.machine.memory
    return run.ranks > 1 and run.may_shard and too_large


def is_spread(run: MetaRun) -> bool:
    """Whether one rank writes and evaluates with all of a machine's devices."""
    machine, token_bytes = run.machine, _slot_bytes(run)
    return takes_all_devices(
        run.recipe.target, machine.device, machine.memory, run.devices, lambda: target_bytes(run), token_bytes
    )


def target_bytes(run: MetaRun) -> float:
    """Return the size of the whole target once it is loaded."""
    return run.ends * run.value_bytes + _layer_weights(run)


def data_memory(run: MetaRun) -> Parts:
    """Evaluation holds the same, and the drafter."""
    data, work, on_cpu = run.recipe.data, run.work, run.machine.device.type == "cpu"
    parts = _held(run, spread := _spread(run))
    rows, sampled = written_at_once(run), run.recipe.generation.temperature > 0
    parts["key-value cache"] = rows * _row_bytes(run) / spread
    prefill = max(PREFILL_TOKENS, work.longest)  # which has a cache of its own
    parts["activations"] = prefill * (_slot_bytes(run) + _pass_bytes(run))
    parts["logits"] = rows * run.files.facts.vocab_size * 4 * (LOGIT_COPIES if sampled else 1)
    if run.cached and on_cpu:  # a group's, and the joined copy of one shard's
        shards = shards_per_group(run.machine.device), 1
        shares = sum(min(count * data.batch_size / work.train.samples, 1) for count in shards)
        parts["features"] = shares * work.train.tokens * run.feature_bytes
    return _peak(parts, _loading(run, spread))


def written_at_once(run: MetaRun) -> int:
    """As many replies as the room for their keys and values allows."""
    data, work = run.recipe.data, run.work
    unused = (run.machine.memory - sum(_held(run, _spread(run)).values())) * _spread(run)
    room = unused / 2 if run.machine.device.type == "cuda" else CPU_CACHE_BYTES
    waiting = work.train.samples if data.regenerate and not data.server else work.validation.samples
    return max(1, min(data.batch_size, waiting, int(room / _row_bytes(run))))


def _row_bytes(run: MetaRun) -> int:
    """Return the size of the keys and values of one reply that is being written."""
    return (run.work.longest + HEADROOM) * _slot_bytes(run)


def _slot_bytes(run: MetaRun) -> int:
    """Return what drafthead's own decoder needs for each token that it has read."""
    return cache_size(run.files.config).per_slot * run.value_bytes


def training_memory(run: MetaRun) -> Parts:
    train, config, work, size = run.recipe.train, run.drafter.config, run.work, run.size
    live, shards = not run.cached or bool(train.joint), _spread(run) if run.ranks == 1 else 1
    if run.fsdp:  # over one machine, if there is room
        roomy = _layer_weights(run) / MACHINE < run.machine.memory / 2
        shards = min(run.ranks, MACHINE) if roomy else run.ranks
    held = _held(run, shards if live else math.inf)
    weights, head = 4 * (run.own + run.adapter), run.taught * config.hidden_size
    at_once, share = micro_batch_tokens(train, run.machine.device), work.train.supervised_tokens / work.train.tokens
    rows = max(work.longest, min(at_once, (train.batch_tokens or 0) / run.ranks, work.train.tokens))
    anchors = min(rows * share, most_anchors(train, config, run.machine.device, work.longest))
    heads = sum(weight.numel() for weight in set(map(run.drafter.head, range(run.depth))) if weight.requires_grad)
    accumulates = (train.batch_tokens or 0) / run.ranks > at_once
    whole = run.files.facts.vocab_size
    logits = whole if train.loss == "lk" or train.joint else run.taught
    passed = rows if run.fsdp else max(work.longest, min(rows, pass_tokens(run.machine.device)))
    copies = LOGIT_COPIES if logits == whole else LOGIT_COPIES // 2
    parts = held | {
        "drafter": weights + 2 * run.own * run.autocast,
        # A micro-batch's share of a head's gradient is formed apart, and under autocast each chunk's too. DDP keeps
        # a copy of all.
        "gradients": 4 * run.trained * min(run.ranks, 2) + (4 * accumulates + 2 * run.autocast) * heads,
        "optimizer": 4 * run.moments,
        "gathered": 3 * _layer_weights(run) / size.layers * run.fsdp,  # one computes; the next is fetched and copied
        "teacher": (run.taught < whole) * run.taught * size.width * run.value_bytes + 4 * head * config.borrows_head,
        "features": rows * run.feature_bytes * (2 + bool(train.feature_noise) * 4 / run.value_bytes),
        "activations": _activations(run, rows, anchors) + live * passed * _pass_bytes(run),
        "logits": min(anchors * run.depth, chunk_rows(run.machine.device, logits)) * logits * 4 * copies,
    }
    sample = min(SAMPLE_TOKENS, work.train.tokens) * run.feature_bytes  # and three float32 copies at its anchors
    starting = held | {"drafter": weights + 8 * head, "features": sample * (1 + 3 * share * 4 / run.value_bytes)}
    # A checkpoint is written from a copy on the host, while training goes on.
    parts["checkpoint"] = 4 * (run.trained + run.moments) * (run.machine.device.type == "cpu")
    return _peak(parts, starting, _loading(run, shards) if live else {})


def _activations(run: MetaRun, rows: float, anchors: float) -> float:
    """What autograd keeps of a micro-batch."""
    train, drafter, config = run.recipe.train, run.drafter, run.drafter.config
    value, width = 2 if run.autocast else 4, config.hidden_size
    # Each depth's state: listed, stacked, and with two copies of its gradient. Regression adds four more.
    kept = anchors * run.depth * width * 4 * (8 if train.regression_weight else 4)
    if train.joint:
        kept += rows * _model_bytes(run, run.target, run.value_bytes, adapted=True)
    if isinstance(drafter, DraftModel):
        return kept + rows * _model_bytes(run, drafter.lm, value, bool(train.lora))
    if not config.layer:
        return kept + anchors * run.depth * width * 2 * value
    layer = config.llama()
    queries = _widths(layer)[0]
    attention = rows * 2 * queries * value  # the kernel's queries and outputs cover prompt rows too
    level = anchors * (_layer_bytes(width, queries, layer.intermediate_size, value) + 4 * value * width) + attention
    entering = rows * width * (max(len(config.taps), 2) * value + 16 + 2 * value)  # `fc`, two norms, their join
    return kept + entering + level * (1 if train.activation_checkpointing else run.depth)


def _model_bytes(run: MetaRun, model: PreTrainedModel, value: int, adapted: bool) -> float:
    """What a language model keeps of one token for the backward pass."""
    queries, inner = _inner_widths(size := model_size(model), model.config)
    normed = any(name.endswith("q_norm") for name, _ in model.named_modules())  # its queries and keys
    layer = _layer_bytes(size.width, queries, inner, value) + 12 * queries * normed
    layer += 4 * (5 * size.width + queries + inner) * (adapted and value == 2)  # peft copies each input to float32
    return layer + size.layers * 4 * size.width if run.recipe.train.activation_checkpointing else size.layers * layer


def _layer_bytes(width: int, queries: int, inner: float, value: int) -> float:
    """Two norms keep three float32 vectors each; attention its inputs and output; the MLP four wide vectors."""
    return 24 * width + value * 4 * (queries + inner)


def _pass_bytes(run: MetaRun) -> float:
    """What one token needs in a pass of the target without gradients: no more than one layer would keep."""
    return _layer_bytes(run.size.width, *_inner_widths(run.size, run.files.config), run.value_bytes)


def _widths(layer: PreTrainedConfig) -> tuple[int, int]:
    """Of the queries, and of the keys."""
    heads, head_size = key_value_shape(layer)
    return layer.num_attention_heads * head_size, heads * head_size


def _inner_widths(size: Size, config: PreTrainedConfig) -> tuple[int, float]:
    """Of the queries, and of the MLP or the experts that one token wakes."""
    queries, keys = _widths(config.get_text_config(decoder=True).per_layer_config[0])
    return queries, (size.active / size.layers / size.width - 2 * (queries + keys)) / 3


def _layer_weights(run: MetaRun) -> float:
    """The bytes of all of the target but its embedding and head."""
    stored = dict(getattr(run.target.config, "quantization_config", None) or {}).get("quant_method")
    # Where the hardware lacks a format, transformers widens the weights as it loads them.
    widened = run.machine.device.type != "cuda" or (stored == "fp8" and "A100" in run.machine.name)
    kind = run.recipe.target.quantization or (None if widened else stored)
    layers = [part for part in decoder_of(run.target).modules() if isinstance(part, nn.Linear)]
    linear, experts = sum(part.weight.numel() for part in layers), run.size.experts
    packed = {"4bit": linear, "8bit": linear, "fp8": linear + experts, "mxfp4": experts}.get(str(kind), 0)
    return (run.size.stored - run.ends - packed) * run.value_bytes + packed * QUANTIZED_BYTES.get(str(kind), 0)


def _spread(run: MetaRun) -> float:
    """Return how many times more layers the target has than the device that holds most."""
    return run.size.layers / max(layers_by_device(run.size.layers, min(run.devices, MACHINE) if is_spread(run) else 1))


def _held(run: MetaRun, shards: float) -> Parts:
    process = PROCESS_BYTES.get(run.machine.device.type, PROCESS_BYTES["cpu"])
    target = run.ends * run.value_bytes + _layer_weights(run) / shards
    start = bool(run.recipe.drafter.init) and run.machine.device.type == "cpu"  # it stays on the host, beside its copy
    return {"process": process, "target": target, "drafter.init": 4 * run.own * start}


def _loading(run: MetaRun, shards: float) -> Parts:
    """A CPU holds the mapped files beside the weights that it converts them to."""
    stored = getattr(run.files.config.dtype, "itemsize", 2)
    converted = run.machine.device.type == "cpu" and stored != run.value_bytes
    return _held(run, shards) | {"mapped files": converted * stored * run.size.stored}


def _peak(*moments: Parts) -> Parts:
    return {name: round(size) for name, size in max(moments, key=lambda parts: sum(parts.values())).items() if size}
