"""What vLLM computes from an exported folder, written from its contract alone. It shares no code with drafthead.

`hidden` is transformers' `hidden_states` of the text but for its last token, which the target has just emitted.
"""

import json

import torch
from safetensors.torch import load_file
from torch.nn.functional import silu


def propose(folder, embedding, text, hidden, depth):
    config, tensors = json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")
    if config["model_type"] == "medusa":
        assert config["architectures"] == ["MedusaModel"] and depth <= config["num_heads"]
        return [_medusa(config, tensors, head, hidden[-1][-1]) for head in range(depth)]
    assert (config["model_type"], config["architectures"]) == ("llama", ["LlamaForCausalLMEagle3"])
    layers = len(hidden) - 1
    taps = config.get("eagle_aux_hidden_state_layer_ids", (2, layers // 2, layers - 3))
    states = torch.cat([hidden[i] for i in sorted(taps)], dim=1) @ tensors["fc.weight"].T
    tokens, drafts = list(text[1:]), []
    for _ in range(depth):
        out = _eagle3_layer(config, tensors, embedding[tokens + drafts], states)[-1]
        draft = int((tensors["lm_head.weight"] @ _norm(config, tensors["norm.weight"], out)).argmax())
        drafts.append(draft + (int(tensors["d2t"][draft]) if "d2t" in tensors else 0))
        states = torch.cat([states, out[None]])
    return drafts


def _medusa(config, tensors, head, state):
    for layer in range(config["num_hidden_layers"]):
        name = f"blocks.{head}.layers.{layer}"
        bias = tensors[f"{name}.bias"] if config.get("medusa_fc_bias") else 0
        state = state + silu(tensors[f"{name}.weight"] @ state + bias)
    assert len(tensors[f"lm_heads.{head}.weight"]) == config["vocab_size"]
    return int((tensors[f"lm_heads.{head}.weight"] @ state).argmax())


def _norm(config, weight, x):
    return weight * x / (x.square().mean(-1, keepdim=True) + config["rms_norm_eps"]).sqrt()


def _eagle3_layer(config, tensors, embedded, states):
    def weight(name):
        return tensors[f"layers.0.{name}.weight"]

    size, length = config["head_dim"], len(states)
    x = torch.cat([_norm(config, weight("input_layernorm"), embedded), _norm(config, weight("hidden_norm"), states)], 1)
    q, k, v = ((x @ weight(f"self_attn.{name}_proj").T).view(length, -1, size) for name in "qkv")
    assert config["rope_parameters"]["rope_type"] == "default"
    angles = torch.arange(length)[:, None] / config["rope_parameters"]["rope_theta"] ** (
        torch.arange(0, size, 2) / size
    )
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
