"""Runs NxD Inference's own loader and model code on the CPU: `nxdi_runner.py NXDI_CHECKOUT NXD_CHECKOUT JOBS.json`.

It needs an interpreter of its own, with torch and nxdi-requirements.txt. JOBS.json lists jobs, each with `arguments`
(of `inference_demo`), `neuron_config` (a JSON file of the same settings), `tokens`, `prompt_length`, `depth` and
`output`. A job writes its draft logits to `<output>.safetensors` and a report to `<output>.json`. The tokens
must fit in --max-context-length, and in --seq-len with a round of drafts to spare.

Overridden: float32, one rank, a batch of one. Graphs run eagerly in NxD's CPU mode instead of being compiled, so this
says nothing about the compiler, kernels or sharding.
"""

import ast
import json
import logging
import os
import re
import sys
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import neuron_stand_ins
import torch
from safetensors.torch import save_file

OVERRIDES = {"torch_dtype": torch.float32, "tp_degree": 1, "batch_size": 1, "compile_only": True}
ENVIRONMENT = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "DO_NOT_TRACK": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "NXD_CPU_MODE": "1",
}


def start(checkouts):
    """Makes NxDI importable, which is why the functions below import it themselves."""
    os.environ.update(ENVIRONMENT)
    sys.dont_write_bytecode = True
    sys.path += [str(Path(checkout, "src")) for checkout in checkouts]
    neuron_stand_ins.install()
    from neuronx_distributed.parallel_layers import parallel_state

    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    parallel_state.initialize_model_parallel(skip_collective_init=True)
    parallel_state.initialize_speculative_draft_group(1)


def compare_settings(settings, from_flags):
    from neuronx_distributed_inference.models.config import NeuronConfig, to_dict

    with mock.patch.object(logging, "warning") as warning:
        ours, theirs = to_dict(NeuronConfig(**settings)), to_dict(from_flags)
    # NxDI names what it ignores only in a warning, which ends in a dict.
    texts = [call.args[0].partition("Unexpected keyword arguments: ")[2] for call in warning.call_args_list]
    unknown = [key for text in texts if text for key in ast.literal_eval(text)]
    sampling = "on_device_sampling_config"  # ignores unknown keys without a warning
    unknown += [f"{sampling}.{key}" for key in settings.get(sampling) or () if key not in ours[sampling]]
    differing = sorted(key for key in settings if ours.get(key) != theirs.get(key))
    return {"unknown_settings": unknown, "differing_settings": differing}


def build(job):
    """Runs `inference_demo` up to the compiler, and returns the application that it would have compiled."""
    from neuronx_distributed_inference import inference_demo

    with mock.patch.object(sys, "argv", ["inference_demo", *job["arguments"]]):
        arguments = inference_demo.parse_args()
    stock = inference_demo.MODEL_TYPES[arguments.model_type][arguments.task_type]
    _, from_flags = inference_demo.create_neuron_config(stock, arguments)
    report = compare_settings(json.loads(Path(job["neuron_config"]).read_text()), from_flags)

    built = []

    class Uncompiled(stock):  # a new class for each job: the loader leaves its name prefix on the class
        def compile(self, *_, **__):
            built.append(self)

    vars(arguments).update(OVERRIDES)
    inference_demo.run_inference(Uncompiled, arguments)
    return built[0], report


class Graph:
    """One of the graphs that NxDI would compile, with its weights loaded."""

    def __init__(self, application, wrapper):
        from neuronx_distributed.trace.trace import preprocess_checkpoint

        instance = wrapper.get_model_instance()
        instance.load_module()
        self.wrapper = wrapper
        self.model, self.state = instance.get(bucket_rank=-1)  # state: each cache -> the output that replaces it
        weights = application.checkpoint_loader_fn()
        # The loader copies attention weights one level down, as in self_attn.qkv_proj.q_proj, and drops the originals.
        places = {re.sub(r"(qkv|o)_proj\.(?=[qkvo]_proj)", "", name) for name in self.model.state_dict()}
        places |= {re.sub(r"([qk])_layernorm", r"\1_norm", name) for name in places}  # and renames Qwen3's norms
        self.dropped = sorted(weights.keys() - places - self.model.state_dict().keys())
        preprocess_checkpoint(self.model, weights)
        self.model.load_state_dict(weights, strict=False)
        needed = {name for name, tensor in self.model.named_parameters() if tensor not in self.state}
        self.missing = sorted(needed - weights.keys())

    def __call__(self, tokens, position=0):
        """Reads a prompt, or one token at `position`."""
        mask = torch.ones(1, position or len(tokens), dtype=torch.long)
        positions = position + torch.arange(len(tokens))[None]
        greedy = torch.ones(1, 3)  # top-k, top-p, temperature
        inputs = self.wrapper.pad_inputs(torch.tensor([tokens]), mask, positions, torch.tensor([0]), greedy)
        outputs = self.model(*inputs)
        for cache, index in self.state.items():
            cache.copy_(outputs[index])
        return outputs

    def share_state(self, other):
        for mine, theirs in zip(self.state, other.state, strict=True):
            mine.data = theirs.data


def logits_of(heads, graph, *inputs):
    """What `heads` compute during a call: the graph itself returns only tokens."""
    seen = []
    with ExitStack() as hooks:
        for head in heads:
            hooks.enter_context(head.register_forward_hook(lambda _, __, logits: seen.append(logits[0, -1].clone())))
        graph(*inputs)
    return torch.stack(seen)


def fused_logits(prefill, decode, tokens, anchor, depth):
    """One round of NxDI's own loop, each drafted token swapped for the true one."""
    draft = decode.model.draft_model
    assert depth < decode.model.neuron_config.speculation_length, "NxDI drafts speculation_length - 1 tokens"
    truth = iter(tokens[anchor + 2 :])
    prefill(tokens[: anchor + 1])
    with draft.register_forward_hook(lambda _, __, outputs: [torch.tensor([[next(truth, 0)]]), *outputs[1:]]):
        return logits_of([draft.lm_head], decode, [tokens[anchor + 1]], anchor + 1)[:depth]


def fused_generation(prefill, decode, prompt, length):
    """Greedy decoding in whole rounds, until prompt and text hold at least `length` tokens."""
    text, drafts, accepted = [prefill(prompt)[0][0, 0].item()], [], []
    verifier = decode.model.target_model
    with verifier.register_forward_pre_hook(lambda _, inputs: drafts.append(inputs[0][0, 1:].tolist())):
        while len(prompt) + len(text) < length:
            padded = decode(text[-1:], len(prompt) + len(text) - 1)[0]
            emitted = padded[padded != decode.model.acceptance_padding_token].tolist()
            text += emitted
            accepted.append(len(emitted) - 1)
    return {"drafts_per_round": len(drafts[0]), "text": text, "drafts": drafts, "accepted": accepted}


def run(job):
    from neuronx_distributed.utils.medusa_utils import generate_medusa_buffers

    tokens, prompt_length, depth = job["tokens"], job["prompt_length"], job["depth"]
    anchors = range(prompt_length - 1, len(tokens) - depth - 1)
    application, report = build(job)
    prefill = Graph(application, application.context_encoding_model)
    report |= {"missing": prefill.missing, "dropped": prefill.dropped}
    if application.neuron_config.is_medusa:
        heads = [getattr(prefill.model, f"medusa_head_{index}") for index in range(depth)]
        logits = [logits_of(heads, prefill, tokens[: anchor + 1]) for anchor in anchors]
        depths = generate_medusa_buffers(application.neuron_config.medusa_tree)["medusa_position_ids"]
        report |= {"tree_nodes": len(depths), "tree_depth": depths.max().item()}
    else:
        decode = Graph(application, application.fused_spec_model)
        decode.share_state(prefill)
        chain = not application.neuron_config.enable_token_tree
        logits = [fused_logits(prefill, decode, tokens, at, depth) for at in anchors] if chain else [torch.zeros(0)]
        report |= fused_generation(prefill, decode, tokens[:prompt_length], len(tokens))
    save_file({"logits": torch.stack(logits)}, f"{job['output']}.safetensors")
    Path(f"{job['output']}.json").write_text(json.dumps(report))


if __name__ == "__main__":
    nxdi, nxd, jobs = sys.argv[1:]
    start([nxdi, nxd])
    with torch.no_grad():
        for job in json.loads(Path(jobs).read_text()):
            run(job)
