"""What each stage holds on one device at its peak, in bytes by part. The terms follow the code that allocates them.

The names of the parts are keys of the plan's JSON.
"""

import math
from dataclasses import replace

from torch import nn

from drafthead.configs.served_states import BATCHES_AHEAD
from drafthead.data.regenerate.jobs import shards_per_group
from drafthead.models.causal_lm import decoder_of
from drafthead.models.costs.activations import ActivationLoad, inner_sizes, layer_bytes, model_bytes
from drafthead.models.decoding.batch import HEADROOM, PREFILL_TOKENS
from drafthead.models.target.device_map import QUANTIZED_BYTES, USABLE_MEMORY_SHARE, layers_by_device, takes_all_devices
from drafthead.models.target.model import CPU_CACHE_BYTES, pass_tokens
from drafthead.train.criteria import criterion_of
from drafthead.train.initialize import FITTING_BATCH_TOKENS, SAMPLE_TOKENS
from drafthead.train.loss import chunk_rows
from drafthead.train.plan.meta_run import MetaRun
from drafthead.train.sampler import max_anchors_per_pass, micro_batch_tokens

CPU_PROCESS_BYTES = 0.45e9  # the imports take 0.37 GB, and a tokenizer and kernels the rest
CUDA_PROCESS_BYTES = 1.5e9  # a guess at what CUDA and NCCL take
DEVICES_PER_MACHINE = 8
FLOAT32_BYTES = 4
BFLOAT16_BYTES = 2
LOGIT_COPIES = 6  # of a chunk, at most. The plain loss needs half, as it works on the draft's logits in place

BytesByPart = dict[str, float]


# Where the weights lie.


def needs_target_sharding(run: MetaRun) -> bool:
    """Return whether the ranks can shard the target, and training would not fit with a whole copy on each."""
    if run.num_ranks == 1 or not run.can_shard:
        return False
    return is_spread(run) or _training_bytes(replace(run, fsdp=False)) > USABLE_MEMORY_SHARE * run.machine.memory


def needs_drafter_sharding(run: MetaRun) -> bool:
    """Return whether training would not fit with the whole drafter on each rank, and sharding it would take less.

    A drafter without `shardable_layers` is gathered whole for each pass and saves little, so it never needs it.
    """
    if not (run.can_shard_drafter and run.drafter.shardable_layers()):
        return False
    unsharded_bytes = _training_bytes(replace(run, shards_drafter=False))
    if unsharded_bytes <= USABLE_MEMORY_SHARE * run.machine.memory:
        return False
    return _training_bytes(replace(run, shards_drafter=True)) < unsharded_bytes


def _training_bytes(run: MetaRun) -> float:
    return sum(training_memory(run).values())


def is_spread(run: MetaRun) -> bool:
    """Return whether one rank writes and evaluates with all of a machine's devices."""
    return not run.served and takes_all_devices(
        run.recipe.target,
        run.machine.device,
        run.machine.memory,
        run.num_devices,
        lambda: target_bytes(run),
        _kv_bytes_per_token(run),
    )


def target_bytes(run: MetaRun) -> float:
    """Return the size of the target once it is loaded, which is without its towers."""
    return run.embed_head_bytes + _table_bytes(run) + _all_layers_bytes(run)


def _table_bytes(run: MetaRun) -> int:
    """Return the size of the embeddings beside the usual one, such as those for each layer. No device shares them."""
    size = run.target_size
    return (size.stored - size.towers - size.body - size.experts - run.embed_head_weights) * run.value_bytes


def _all_layers_bytes(run: MetaRun) -> float:
    """Return the size of the loaded target without its embeddings and its head."""
    size = run.target_size
    if run.stays_quantized:
        return size.body * size.body_weight_bytes + size.experts * size.expert_weight_bytes
    full_bytes = (size.body + size.experts) * run.value_bytes
    quantization = run.recipe.target.quantization
    if quantization is None:
        return full_bytes
    linear_layers = [module for module in decoder_of(run.target).modules() if isinstance(module, nn.Linear)]
    num_quantized = sum(layer.weight.numel() for layer in linear_layers)
    return full_bytes - num_quantized * (run.value_bytes - QUANTIZED_BYTES[quantization])


def _device_map_split(run: MetaRun) -> float:
    """Return the target's layers divided by those on the fullest device. It is 1 unless the target is spread."""
    num_devices = min(run.num_devices, DEVICES_PER_MACHINE) if is_spread(run) else 1
    return run.target_size.layers / max(layers_by_device(run.target_size.layers, num_devices))


def _training_split(run: MetaRun) -> float:
    """Return by how much the target's layers are divided on one device during training."""
    if run.fsdp:  # over one machine, if there is room
        fits_one_machine = _all_layers_bytes(run) / DEVICES_PER_MACHINE < run.machine.memory / 2
        return min(run.num_ranks, DEVICES_PER_MACHINE) if fits_one_machine else run.num_ranks
    return _device_map_split(run) if run.num_ranks == 1 else 1


def _resident(run: MetaRun, layer_split: float) -> BytesByPart:
    """Return what stays on a device throughout a stage in which it holds 1 / `layer_split` of the target's layers."""
    parts = {
        "process": CUDA_PROCESS_BYTES if run.machine.is_cuda else CPU_PROCESS_BYTES,
        "target": run.embed_head_bytes,
    }
    if layer_split < math.inf:
        parts["target"] += _table_bytes(run) + _all_layers_bytes(run) / layer_split
    if run.recipe.drafter.init and run.machine.is_cpu:  # it stays on the host, beside the copy that is trained
        parts["drafter.init"] = FLOAT32_BYTES * run.drafter_weights
    return parts


def _while_loading(run: MetaRun, layer_split: float) -> BytesByPart:
    """Return what loading the target takes. A CPU holds the mapped files beside the weights that it converts."""
    parts = _resident(run, layer_split)
    stored_value_bytes = getattr(run.files.config.dtype, "itemsize", BFLOAT16_BYTES)
    if run.machine.is_cpu and stored_value_bytes != run.value_bytes:
        parts["mapped files"] = stored_value_bytes * (run.target_size.stored - run.target_size.towers)
    return parts


def _pass_bytes_per_token(run: MetaRun) -> float:
    """Return what a token needs in a pass of the target without gradients: no more than one layer would keep."""
    size = run.target_size
    query_size, mlp_size = inner_sizes(size, run.files.config)
    return layer_bytes(size.width * size.streams, query_size, mlp_size, run.value_bytes)


def _largest(*candidates: BytesByPart) -> BytesByPart:
    """Return the candidate with the largest total, in whole bytes and without its empty parts."""
    largest = max(candidates, key=lambda parts: sum(parts.values()))
    return {name: round(size) for name, size in largest.items() if size}


# The data stage.


def data_memory(run: MetaRun) -> BytesByPart:
    """Return the peak of the data stage. Evaluation holds the same, and the drafter."""
    if run.served:
        return _largest(_resident(run, layer_split=math.inf) | _waiting_hidden_states(run))
    layer_split = _device_map_split(run)
    batch_size = generation_batch_size(run)
    prefill_tokens = max(PREFILL_TOKENS, run.workload.longest)  # a prefill has a key-value cache of its own
    logit_copies = LOGIT_COPIES if run.recipe.generation.temperature > 0 else 1
    parts = _resident(run, layer_split)
    parts["key-value cache"] = batch_size * _kv_bytes_per_reply(run) / layer_split
    parts["activations"] = prefill_tokens * (_kv_bytes_per_token(run) + _pass_bytes_per_token(run))
    parts["logits"] = batch_size * run.files.facts.vocab_size * FLOAT32_BYTES * logit_copies
    return _largest(parts | _waiting_hidden_states(run), _while_loading(run, layer_split))


def _waiting_hidden_states(run: MetaRun) -> BytesByPart:
    """Return what the hidden states of a group of shards take until they are stored, with the copy that joins one."""
    if not (run.cached and run.machine.is_cpu):
        return {}
    share = _share_of_data(run, shards_per_group(run.machine.device)) + _share_of_data(run, num_shards=1)
    return {"features": share * run.workload.train.tokens * run.hidden_state_bytes}


def generation_batch_size(run: MetaRun) -> int:
    """Return how many replies the target writes at once, which the room for their keys and values may limit."""
    if run.machine.is_cuda:
        layer_split = _device_map_split(run)
        free_per_device = run.machine.memory - sum(_resident(run, layer_split).values())
        room = free_per_device * layer_split / 2
    else:
        room = CPU_CACHE_BYTES
    to_write = run.workload.train if run.writes_replies else run.workload.validation
    return max(1, min(run.recipe.data.batch_size, to_write.samples, int(room / _kv_bytes_per_reply(run))))


def _kv_bytes_per_token(run: MetaRun) -> int:
    return run.target_size.cache.per_slot * run.value_bytes


def _kv_bytes_per_reply(run: MetaRun) -> int:
    return (run.workload.longest + HEADROOM) * _kv_bytes_per_token(run) + state_bytes_per_reply(run)


def state_bytes_per_reply(run: MetaRun) -> int:
    """Return the size of what a text keeps whatever its length. transformers has recurrent states in float32."""
    cache = run.target_size.cache
    return cache.recurrent * FLOAT32_BYTES + cache.recent * run.value_bytes


def _share_of_data(run: MetaRun, num_shards: int) -> float:
    return min(num_shards * run.recipe.data.batch_size / run.workload.train.samples, 1)


# The training stage.


def training_memory(run: MetaRun) -> BytesByPart:
    """Return the peak of the training stage: that of a step, or of what is done before or between the steps."""
    layer_split = _training_split(run) if _holds_layers(run) else math.inf
    resident = _resident(run, layer_split)
    candidates = [resident | _during_step(run), resident | _while_initializing(run)]
    if run.shards_drafter:
        candidates.append(resident | _while_validating_gathered(run))
    if _holds_layers(run):
        candidates.append(_while_loading(run, layer_split))
    return _largest(*candidates)


def streamed_bytes(run: MetaRun) -> int:
    """Return how much of the host's memory each rank fills with hidden states that a server has sent ahead."""
    if run.cached or not run.served:
        return 0
    return round(BATCHES_AHEAD * _largest_micro_batch(run).rows * run.hidden_state_bytes)


def _holds_layers(run: MetaRun) -> bool:
    return not (run.cached or run.served) or run.recipe.train.joint is not None


def _during_step(run: MetaRun) -> BytesByPart:
    load = _largest_micro_batch(run)
    autocast_copy = BFLOAT16_BYTES * run.drafter_weights if run.uses_autocast else 0
    parts: BytesByPart = {
        "drafter": _master_weight_bytes(run) / run.drafter_split + autocast_copy,
        "gradients": _gradient_bytes(run),
        "optimizer": FLOAT32_BYTES * run.trained.moments / run.drafter_split,
        "gathered": _gathered_target_bytes(run) + _gathered_drafter_bytes(run),
    }
    parts["teacher"] = _teacher_bytes(run)
    parts["features"] = _batch_hidden_state_bytes(run, load)
    parts["activations"] = _autograd_bytes(run, load) + _live_pass_bytes(run, load)
    parts["logits"] = _logit_bytes(run, load)
    if run.machine.is_cpu:  # a checkpoint is written from a copy on the host, while training goes on
        parts["features"] += streamed_bytes(run)
        parts["checkpoint"] = FLOAT32_BYTES * (run.trained.total + run.trained.moments)
    return parts


def _gathered_target_bytes(run: MetaRun) -> float:
    """Return what a sharded target has whole: one layer computes, while the next is fetched and copied."""
    return 3 * _all_layers_bytes(run) / run.target_size.layers if run.fsdp else 0


def _gathered_drafter_bytes(run: MetaRun) -> float:
    """Return what a sharded drafter has whole in a backward pass.

    The weights outside its layers stay, with their gradients. Beside them are either the buffer in which those are
    exchanged, or four layers: one with its gradient, the next one's weights, and the last one's gradient.
    """
    if not run.shards_drafter:
        return 0
    layers = [sum(weight.numel() for weight in layer.parameters()) for layer in run.drafter.shardable_layers()]
    others = run.drafter_weights - sum(layers)
    return FLOAT32_BYTES * (2 * others + max(others, 4 * max(layers, default=0)))


def _while_validating_gathered(run: MetaRun) -> BytesByPart:
    """Return what a sharded drafter's validation takes: all its weights, but no gradients and few activations."""
    parts = _during_step(run)
    load = _largest_micro_batch(run)
    return parts | {
        "drafter": _master_weight_bytes(run) / run.drafter_split,
        "gradients": 0,
        "gathered": _gathered_target_bytes(run) + _master_weight_bytes(run),
        "activations": _autograd_bytes(run, load._replace(checkpointing=True)) + _live_pass_bytes(run, load),
    }


def _while_initializing(run: MetaRun) -> BytesByPart:
    """Return what setting the first weights takes: two copies of the head, a sample of the data, and any fit."""
    counts = run.workload.train
    sample_bytes = min(SAMPLE_TOKENS, counts.tokens) * run.hidden_state_bytes
    reply_share = counts.supervised_tokens / counts.tokens
    anchor_copies = 3 * reply_share * FLOAT32_BYTES / run.value_bytes  # three float32 copies at the sample's anchors
    is_fitted = run.drafter.fitting_tokens and not run.recipe.drafter.init
    fitted_rows = max(min(FITTING_BATCH_TOKENS, counts.tokens), run.workload.longest)
    return {
        "drafter": _master_weight_bytes(run) + 2 * _loss_head_bytes(run),
        "features": sample_bytes * (1 + anchor_copies),
        "activations": run.drafter.fitting_bytes(fitted_rows) if is_fitted else 0,
    }


def _largest_micro_batch(run: MetaRun) -> ActivationLoad:
    train = run.recipe.train
    device = run.machine.device
    workload = run.workload
    usual_rows = min(micro_batch_tokens(train, device), _step_tokens_per_rank(run), workload.train.tokens)
    rows = max(workload.longest, usual_rows)
    anchor_share = run.anchors_per_epoch / workload.train.tokens
    return ActivationLoad(
        rows=rows,
        anchors=min(rows * anchor_share, max_anchors_per_pass(train, run.drafter.config, device, workload.longest)),
        depth=run.unroll_depth,
        value_bytes=BFLOAT16_BYTES if run.uses_autocast else FLOAT32_BYTES,
        checkpointing=train.activation_checkpointing,
        lora=train.lora is not None,
    )


def _step_tokens_per_rank(run: MetaRun) -> float:
    return (run.recipe.train.batch_tokens or 0) / run.num_ranks


def _master_weight_bytes(run: MetaRun) -> int:
    return FLOAT32_BYTES * (run.drafter_weights + run.trained.target_adapter)


def _loss_head_bytes(run: MetaRun) -> int:
    """Return the size of a float32 head for the drafter's states, with a row for each token of the loss."""
    return FLOAT32_BYTES * run.loss_vocab_size * run.drafter.config.hidden_size


def _gradient_bytes(run: MetaRun) -> float:
    num_copies = 2 if run.num_ranks > 1 and not run.shards_drafter else 1  # DDP keeps a copy of all gradients
    size = num_copies * FLOAT32_BYTES * run.trained.total / run.drafter_split
    heads = {run.drafter.head(depth_index) for depth_index in range(run.unroll_depth)}
    head_weights = sum(head.numel() for head in heads if head.requires_grad)
    # A micro-batch's share of a head's gradient is formed apart, and under autocast so is each chunk's.
    if _step_tokens_per_rank(run) > micro_batch_tokens(run.recipe.train, run.machine.device):
        size += FLOAT32_BYTES * head_weights
    if run.uses_autocast:
        size += BFLOAT16_BYTES * head_weights
    return size


def _teacher_bytes(run: MetaRun) -> int:
    """Return the size of the loss's copies of rows of the target's head."""
    size = 0
    if run.loss_vocab_size < run.files.facts.vocab_size:
        size += run.loss_vocab_size * run.target_size.width * run.value_bytes
    if run.drafter.config.borrows_head:  # in the training's precision
        size += _loss_head_bytes(run) // (2 if run.uses_autocast else 1)
    return size


def _batch_hidden_state_bytes(run: MetaRun, load: ActivationLoad) -> float:
    num_copies = 2.0  # of this micro-batch, and of the next
    if run.recipe.train.feature_noise:  # the noisy copy is in float32
        num_copies += FLOAT32_BYTES / run.value_bytes
    return load.rows * run.hidden_state_bytes * num_copies


def _autograd_bytes(run: MetaRun, load: ActivationLoad) -> float:
    """Return what autograd keeps of a micro-batch."""
    train = run.recipe.train
    # Each depth's state is listed, stacked, and has two copies of its gradient. Regression adds four more.
    state_copies = 8 if train.regression_weight else 4
    size = load.anchors * load.depth * run.drafter.config.hidden_size * FLOAT32_BYTES * state_copies
    if train.joint:
        size += load.rows * model_bytes(run.target, run.value_bytes, lora=True, checkpointing=load.checkpointing)
    return size + run.drafter.activation_bytes(load)


def _live_pass_bytes(run: MetaRun, load: ActivationLoad) -> float:
    """Return what the target's pass for a micro-batch's hidden states takes. A sharded one reads all rows at once."""
    if not _holds_layers(run):
        return 0
    rows = load.rows if run.fsdp else max(run.workload.longest, min(load.rows, pass_tokens(run.machine.device)))
    return rows * _pass_bytes_per_token(run)


def _logit_bytes(run: MetaRun, load: ActivationLoad) -> float:
    """Return what one chunk of the loss takes."""
    train = run.recipe.train
    vocab_size = run.files.facts.vocab_size
    logits_per_row = vocab_size if criterion_of(train).needs_mass or train.joint else run.loss_vocab_size
    num_copies = LOGIT_COPIES if logits_per_row == vocab_size else LOGIT_COPIES // 2
    rows = min(load.anchors * load.depth, chunk_rows(run.machine.device, logits_per_row))
    size = rows * logits_per_row * FLOAT32_BYTES * num_copies
    if bias_rank := run.drafter.bias_rank:  # a chunk of the bias, and the loss's copies of its table and that gradient
        size += (rows + 4 * bias_rank) * run.loss_vocab_size * FLOAT32_BYTES
    return size
