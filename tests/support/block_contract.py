"""What vLLM computes from a block drafter's plain folder, written from its source. It shares no code with drafthead."""

import torch
from torch.nn.functional import silu

ARCHITECTURES = ("DFlashDraftModel", "DFlash2DraftModel", "Qwen3DSparkModel")


def drafts(config, tensors, text, hidden, depth):
    """Return the tokens that are drafted after the text. `tensors` holds the embedding and head that are borrowed."""
    (architecture,) = config["architectures"]
    own = config["dflash_config"]
    taps = torch.cat([hidden[output_of + 1] for output_of in own["target_layer_ids"]], dim=1)
    context = _norm(config, tensors["hidden_norm.weight"], taps @ tensors["fc.weight"].T)
    num_masks = depth - 1 if config["sample_from_anchor"] else depth
    block = tensors["embed_tokens.weight"][[text[-1]] + [own["mask_token_id"]] * num_masks]
    if architecture == "DFlash2DraftModel":
        block = block * own["input_embedding_scale"]
    for index in range(config["num_hidden_layers"]):
        prefix = f"layers.{index}."
        weights = {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
        block = _layer(config, weights, index, context, block)

    chain = [text[-1]]
    for state in _norm(config, tensors["norm.weight"], block)[-depth:]:
        logits = tensors["lm_head.weight"] @ state
        if architecture == "Qwen3DSparkModel":
            logits += tensors["markov_head.markov_w2.weight"] @ tensors["markov_head.markov_w1.weight"][chain[-1]]
        if architecture == "DFlash2DraftModel":
            row = _selected(own, tensors, logits, state, chain[-1])
        else:
            row = int(logits.argmax())
        chain.append(row + (int(tensors["d2t"][row]) if "d2t" in tensors else 0))
    return chain[1:]


def _selected(own, tensors, logits, state, previous):
    logits = logits * own["output_multiplier"]
    if cap := own.get("final_logit_softcapping"):
        logits = (logits / cap).tanh() * cap
    wanted = tensors["candidate_selector.hidden_projection.weight"] @ state
    wanted *= tensors["candidate_selector.predecessor_codebook"][previous]
    candidates = logits.topk(own["selector_top_k"]).indices.tolist()
    return max(
        candidates, key=lambda token: logits[token] + tensors["candidate_selector.successor_codebook"][token] @ wanted
    )


def _layer(config, weights, index, context, block):
    def attention(slots):
        return _attention(config, weights, index, context, slots)

    def mlp(slots):
        gated = silu(_linear(weights, "mlp.gate_proj", slots)) * _linear(weights, "mlp.up_proj", slots)
        return _linear(weights, "mlp.down_proj", gated)

    for sublayer, norm, conv in [(attention, "input", "attention_conv"), (mlp, "post_attention", "mlp_conv")]:
        normed = _norm(config, weights[f"{norm}_layernorm.weight"], block)
        if config["architectures"] != ["DFlash2DraftModel"]:
            block = block + sublayer(normed)
            continue
        base = weights[f"{conv}.base_kernel"]
        changes = _linear(weights, f"{conv}.kernel_projection", normed).view(len(block), *base.shape[:2], -1)
        kernels = base + changes.repeat_interleave(config["dflash_config"]["conv_group_size"], dim=-1)
        block = block + _convolved(sublayer(_convolved(normed, kernels[:, 0])), kernels[:, 1])
    return block


def _convolved(slots, kernels):
    out = torch.zeros_like(slots)
    for slot, kernel in enumerate(kernels):
        for lag, weights in enumerate(kernel[: slot + 1]):
            out[slot] += weights * slots[slot - lag]
    return out


def _attention(config, weights, index, context, slots):
    assert config["rope_parameters"]["rope_type"] == "default"
    size = config["head_dim"]
    rows = torch.cat([context, slots])
    positions = torch.arange(len(rows))
    q, k, v = (_linear(weights, f"self_attn.{name}_proj", rows).view(len(rows), -1, size) for name in "qkv")
    q, k = _norm(config, weights["self_attn.q_norm.weight"], q), _norm(config, weights["self_attn.k_norm.weight"], k)
    angles = positions[:, None] / config["rope_parameters"]["rope_theta"] ** (torch.arange(0, size, 2) / size)
    q, k = (torch.complex(*part.chunk(2, -1)) * torch.polar(torch.ones(()), angles)[:, None] for part in (q, k))

    distances = positions[len(context) :, None] - positions
    is_sliding = config["layer_types"][index] == "sliding_attention"
    unseen = torch.zeros_like(distances, dtype=torch.bool)
    if is_sliding:
        assert config["use_sliding_window"]
        unseen |= distances.abs() >= config["sliding_window"]
    if config.get("is_causal", is_sliding):
        unseen |= distances < 0
    group = config["num_attention_heads"] // config["num_key_value_heads"]
    heads = []
    for head in range(config["num_attention_heads"]):
        scores = (q[len(context) :, head] @ k[:, head // group].conj().T).real / size**0.5
        heads.append(scores.masked_fill(unseen, -torch.inf).softmax(-1) @ v[:, head // group])
    return _linear(weights, "self_attn.o_proj", torch.cat(heads, dim=1))


def _linear(weights, name, x):
    return x @ weights[f"{name}.weight"].T + weights.get(f"{name}.bias", 0)


def _norm(config, weight, x):
    return weight * x / (x.square().mean(-1, keepdim=True) + config["rms_norm_eps"]).sqrt()
