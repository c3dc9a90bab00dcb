"""What an engine computes from an exported folder, written from its contract alone. It shares no code with drafthead.

`hidden` is transformers' `hidden_states` of the text but for its last token, which the target has just emitted.
"""

import json

import torch
from safetensors.torch import load_file
from torch.nn.functional import silu

from support import block_contract


def vllm(folder, model, text, hidden, depth):
    """Return the tokens that vLLM drafts after the text."""
    config, tensors = _read(folder)
    if config["model_type"] == "medusa":
        assert config["architectures"] == ["MedusaModel"]
        assert depth <= config["num_heads"]
        return [_medusa(config, tensors, index, hidden[-1][-1]) for index in range(depth)]
    if "fc.weight" not in tensors:
        assert config["vocab_size"] == model.config.vocab_size
        return _language_model(config, tensors, text, depth)
    assert config["rope_parameters"]["rope_type"] == "default"
    config["rope_theta"] = config["rope_parameters"]["rope_theta"]
    borrowed = {"embed_tokens.weight": model.model.embed_tokens.weight, "lm_head.weight": model.lm_head.weight}
    if config["architectures"][0] in block_contract.ARCHITECTURES:
        return block_contract.drafts(config, borrowed | tensors, text, hidden, depth)
    if config["architectures"] == ["LlamaForCausalLM"]:
        assert "lm_head.weight" not in tensors
        return _eagle(config, borrowed | tensors, text, hidden[-1], depth)
    assert config["architectures"] == ["LlamaForCausalLMEagle3"]
    taps = [hidden[i] for i in sorted(config["eagle_aux_hidden_state_layer_ids"])]
    return _eagle3(config, borrowed | tensors, text, taps, depth)


def nxdi(folder, model, text, hidden, depth):
    """Return the tokens that NxDI drafts after the text. It borrows nothing from the model."""
    settings = json.loads((folder / "neuron_config.json").read_text())
    layers = len(hidden) - 1
    if settings.get("is_medusa"):
        heads = torch.load(folder / "medusa_heads.pt", weights_only=True)
        state = hidden[-1][-1]
        drafts = []
        for name in (f"medusa_head_{i}" for i in range(settings["num_medusa_heads"])):
            block = state + silu(heads[f"{name}.0.linear.weight"] @ state + heads[f"{name}.0.linear.bias"])
            drafts.append(int((heads[f"{name}.1.weight"] @ block).argmax()))
        return drafts
    config, tensors = _read(folder)
    assert config["rope_scaling"] is None
    assert "d2t" not in tensors
    if not settings.get("enable_eagle_speculation"):
        return _language_model(config, tensors, text, settings["speculation_length"] - 1)
    if not settings.get("is_eagle3"):
        return _eagle(config, tensors, text, hidden[-1], settings["speculation_length"] - 1)
    taps = [hidden[output_of + 1] for output_of in (1, layers // 2 - 1, layers - 4)]
    return _eagle3(config, tensors, text, taps, settings["speculation_length"] - 1)


def _read(folder):
    return json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")


def _language_model(config, tensors, text, depth):
    tensors = {name.removeprefix("model."): tensor for name, tensor in tensors.items()}
    drafts = []
    head = tensors["embed_tokens.weight" if config["tie_word_embeddings"] else "lm_head.weight"]
    for _ in range(depth):
        states = tensors["embed_tokens.weight"][text + drafts]
        for i in range(config["num_hidden_layers"]):
            normed = _norm(config, tensors[f"layers.{i}.input_layernorm.weight"], states)
            states = _layer(config, tensors, normed, states, i)
        drafts.append(int((head @ _norm(config, tensors["norm.weight"], states[-1])).argmax()))
    return drafts


def _eagle(config, tensors, text, states, depth):
    drafts = []
    for _ in range(depth):
        fused = torch.cat([tensors["embed_tokens.weight"][text[1:] + drafts], states], dim=1) @ tensors["fc.weight"].T
        out = _layer(config, tensors, fused, fused)[-1]
        drafts.append(int((tensors["lm_head.weight"] @ out).argmax()))
        states = torch.cat([states, out[None]])
    return drafts


def _eagle3(config, tensors, text, taps, depth):
    states = torch.cat(taps, dim=1) @ tensors["fc.weight"].T
    drafts = []
    for _ in range(depth):
        embedded = tensors["embed_tokens.weight"][text[1:] + drafts]
        parts = {"input_layernorm": embedded, "hidden_norm": states}
        both = torch.cat([_norm(config, tensors[f"layers.0.{name}.weight"], x) for name, x in parts.items()], dim=1)
        out = _layer(config, tensors, both, states)
        for i in range(1, config["num_hidden_layers"]):
            out = _layer(config, tensors, _norm(config, tensors[f"layers.{i}.input_layernorm.weight"], out), out, i)
        out = out[-1]
        draft = int((tensors["lm_head.weight"] @ _norm(config, tensors["norm.weight"], out)).argmax())
        drafts.append(draft + (int(tensors["d2t"][draft]) if "d2t" in tensors else 0))
        states = torch.cat([states, out[None]])
    return drafts


def _medusa(config, tensors, head, state):
    for layer in range(config["num_hidden_layers"]):
        name = f"blocks.{head}.layers.{layer}"
        bias = tensors[f"{name}.bias"] if config.get("medusa_fc_bias") else 0
        state = state + silu(tensors[f"{name}.weight"] @ state + bias)
    assert len(tensors[f"lm_heads.{head}.weight"]) == config.get("truncated_vocab_size", config["vocab_size"])
    row = int((tensors[f"lm_heads.{head}.weight"] @ state).argmax())
    return int(tensors["token_map"][row]) if "truncated_vocab_size" in config else row


def _norm(config, weight, x):
    return weight * x / (x.square().mean(-1, keepdim=True) + config["rms_norm_eps"]).sqrt()


def _layer(config, tensors, x, states, index=0):
    def weight(name):
        return tensors[f"layers.{index}.{name}.weight"]

    size = config["head_dim"]
    length = len(states)
    q, k, v = ((x @ weight(f"self_attn.{name}_proj").T).view(length, -1, size) for name in "qkv")
    angles = torch.arange(length)[:, None] / config["rope_theta"] ** (torch.arange(0, size, 2) / size)
    q, k = (torch.complex(*part.chunk(2, -1)) * torch.polar(torch.ones(()), angles)[:, None] for part in (q, k))
    group = config["num_attention_heads"] // config["num_key_value_heads"]
    future = torch.ones(length, length).triu(1).bool()
    heads = []
    for head in range(config["num_attention_heads"]):
        scores = (q[:, head] @ k[:, head // group].conj().T).real / size**0.5
        heads.append(scores.masked_fill(future, -torch.inf).softmax(-1) @ v[:, head // group])
    states = states + torch.cat(heads, dim=1) @ weight("self_attn.o_proj").T
    x = _norm(config, weight("post_attention_layernorm"), states)
    return states + (silu(x @ weight("mlp.gate_proj").T) * (x @ weight("mlp.up_proj").T)) @ weight("mlp.down_proj").T
