"""Run exports with SGLang's own code on a CPU, in SGLang's environment. Usage: sglang_runner.py JOBS.json

SGLang's own are the parser of the command, the configs, the loader, the target's and the drafter's classes, the capture
of the taps and the sharing of the embedding and head. The drafting loop is this file's, and
`sglang_stand_ins.py` has all else that is not SGLang's.
"""

# ruff: noqa: E402  # the stand-ins must be in place before SGLang is imported
import gc
import json
import multiprocessing
import os
import sys
import traceback
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

os.environ.update(SGLANG_USE_CPU_ENGINE="1", TORCHDYNAMO_DISABLE="1")
os.environ.update(HF_HUB_OFFLINE="1", SGLANG_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo")

import sglang_stand_ins

sglang_stand_ins.install()

import prometheus_client
import torch
from safetensors.torch import save_file
from sglang.srt.configs.device_config import DeviceConfig
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.distributed import parallel_state
from sglang.srt.hf_transformers import get_tokenizer
from sglang.srt.managers.utils import GenerationBatchResult
from sglang.srt.model_executor.forward_batch_info import CaptureHiddenMode, ForwardBatch, ForwardMode
from sglang.srt.model_executor.model_runner_components import attention_backend_setup, spec_aux_hidden_state
from sglang.srt.model_loader import get_model, loader
from sglang.srt.models.registry import ModelRegistry
from sglang.srt.observability.metrics_collector import SchedulerMetricsCollector
from sglang.srt.runtime_context import SpawnRanks, get_spec, override_platform, publish
from sglang.srt.server_args import prepare_server_args
from sglang.srt.speculative import dflash_worker_v2
from sglang.srt.speculative.dspark_components.dspark_config import resolve_runtime_config
from sglang.srt.speculative.eagle_worker_v2 import EagleDraftWorker
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm
from sglang.srt.speculative.standalone_worker_v2 import StandaloneDraftWorker

DEPTH = 3


def parse(command, *more):
    """Return the server's arguments, with all that SGLang derives from them."""
    assert command[:2] == ["sglang", "serve"]
    arguments = prepare_server_args([*command[2:], *more])
    arguments.resolve_once()
    return arguments


def load_plainly(config):
    return get_model(model_config=config, load_config=LoadConfig(), device_config=DeviceConfig("cpu"))


def load(config):
    """Load a model whose parameters start as NaN. Return it, and the stored tensors whose values it does not hold."""
    build = loader._initialize_model
    stored = {}

    def build_poisoned(*arguments, **keywords):
        model = build(*arguments, **keywords)
        for parameter in model.parameters():
            parameter.data.fill_(torch.nan)
        load_weights = model.load_weights

        def load_and_note(weights):
            stored.update(weights)
            return load_weights(stored.items())

        model.load_weights = load_and_note
        return model

    with patch.object(loader, "_initialize_model", build_poisoned):
        model = load_plainly(config)
    held = torch.cat([parameter.flatten() for parameter in model.parameters()]).nan_to_num(torch.inf).sort().values

    def is_held(tensor):
        return torch.equal(held[torch.searchsorted(held, tensor).clamp(max=len(held) - 1)], tensor)

    return model, sorted(name for name, tensor in stored.items() if tensor.is_floating_point() and not is_held(tensor))


def share_with_drafter(target, target_config, drafter, algorithm):
    """Let SGLang's draft worker hand on the target's embedding and head. Return its map to the target's tokens."""
    worker = object.__new__(StandaloneDraftWorker if algorithm.is_standalone() else EagleDraftWorker)
    worker.speculative_algorithm = algorithm
    runner = SimpleNamespace(model=target, model_config=target_config, load_config=LoadConfig())
    worker.target_worker = SimpleNamespace(model_runner=runner)
    worker.draft_runner = SimpleNamespace(model=drafter)
    worker.init_token_map()
    worker.init_lm_head()
    return worker.hot_token_id


def forward(model, tokens, first_position, hidden_states=None, **keywords):
    """Return a model's output for some tokens of one sequence: the last one's logits, and the states of all."""
    length = len(tokens)
    batch = ForwardBatch(
        forward_mode=ForwardMode.EXTEND,
        batch_size=1,
        input_ids=tokens,
        req_pool_indices=torch.tensor([0]),
        seq_lens=torch.tensor([first_position + length]),
        out_cache_loc=None,
        seq_lens_sum=first_position + length,
        positions=first_position + torch.arange(length),
        extend_seq_lens=torch.tensor([length]),
        extend_seq_lens_cpu=[length],
        capture_hidden_mode=CaptureHiddenMode.FULL,
        spec_info=SimpleNamespace(hidden_states=None if hidden_states is None else hidden_states.clone()),
    )
    return model(tokens, batch.positions, batch, **keywords)


def chain_logits(drafter, tokens, features, first_anchor, *, reads_first_token):
    """Return the logits [anchors, depth, draft vocabulary] of chains whose drafts are forced to be the text."""
    by_anchor = []
    for anchor in range(first_anchor, len(tokens) - DEPTH - 1):
        text = tokens[0 if reads_first_token else 1 : anchor + 2]
        output = forward(drafter, text, 0, features[: anchor + 1])
        logits = [output.next_token_logits[0].clone()]
        for step in range(1, DEPTH):
            token = tokens[anchor + 1 + step][None]
            output = forward(drafter, token, len(text) + step - 1, output.hidden_states[-1:])
            logits.append(output.next_token_logits[0].clone())
        by_anchor.append(torch.stack(logits))
    return torch.stack(by_anchor)


def model_configs(arguments):
    """Return the configs of the target and the drafter, as SGLang's workers make them."""
    target = ModelConfig.from_server_args(arguments)
    path = arguments.speculative_draft_model_path
    drafter = ModelConfig.from_server_args(arguments, path, is_draft_model=True, context_length=target.context_len)
    return target, drafter


def load_pair(job):
    """Return the target, which captures the drafter's taps, the drafter, the target's config, and how loading went."""
    default_dtypes = [str(config.dtype) for config in model_configs(parse(job["command"], "--device", "cpu"))]
    arguments = parse(job["command"], "--device", "cpu", "--dtype", "float32")
    publish(arguments, role="scheduler", ranks=SpawnRanks(world_rank=0))
    parallel_state.init_distributed_environment(1, 0, f"file://{job['output']}.store", 0, backend="gloo")
    parallel_state.initialize_model_parallel()

    target_config, drafter_config = model_configs(arguments)
    target = load_plainly(target_config)
    drafter, dropped = load(drafter_config)
    taps = spec_aux_hidden_state.resolve_spec_aux_hidden_state_config(
        server_args=arguments, model_config=target_config, spec_algorithm=algorithm(), is_draft_worker=False
    )
    attention_backend_setup.configure_aux_hidden_state_capture(
        model=target,
        eagle_use_aux_hidden_state=taps.eagle_use_aux_hidden_state,
        eagle_aux_hidden_state_layer_ids=taps.eagle_aux_hidden_state_layer_ids,
        dflash_use_aux_hidden_state=taps.dflash_use_aux_hidden_state,
        dflash_target_layer_ids=taps.dflash_target_layer_ids,
        is_dspark=taps.is_dspark,
    )
    report = {"class": type(drafter).__name__, "dropped": dropped, "default_dtypes": default_dtypes}
    return target, drafter, target_config, report


def algorithm():
    return SpeculativeAlgorithm.from_string(get_spec().speculative_algorithm)


def left_random(model):
    return [name for name, parameter in model.named_parameters() if parameter.isnan().any()]


@torch.no_grad()
def run_models(job):
    """Save the target's features and the drafter's logits for a text, and return how the drafter was loaded."""
    target, drafter, target_config, report = load_pair(job)
    token_map = share_with_drafter(target, target_config, drafter, algorithm())
    tokens = torch.tensor(job["tokens"])
    features = forward(target, tokens, 0).hidden_states
    logits = chain_logits(
        drafter, tokens, features, job["prompt_length"] - 1, reads_first_token=algorithm().is_standalone()
    )
    save_file({"features": features.contiguous(), "logits": logits}, f"{job['output']}.safetensors")
    return report | {
        "left_random": left_random(drafter),
        "token_map": None if token_map is None else token_map.tolist(),
    }


class DFlashRounds:
    """Runs a DFlash or a DFlash2 with the parts of SGLang's worker that need no GPU."""

    def __init__(self, target, target_config, drafter, num_verified):
        self.target = target
        self.drafter = drafter
        self.block_size = num_verified
        drafter.set_block_size(num_verified)
        config = drafter.draft_config
        self.head = drafter.lm_head = dflash_worker_v2._resolve_dflash_sampling_head(
            drafter, target, has_own_lm_head=config.has_own_lm_head, draft_tp_size=1
        )
        self.worker = SimpleNamespace(
            target_worker=SimpleNamespace(
                model_runner=SimpleNamespace(model_config=target_config),
                tokenizer=get_tokenizer(target_config.model_path),
            ),
            draft_model=drafter,
            draft_model_runner=SimpleNamespace(token_to_kv_pool=sglang_stand_ins.Pool()),
        )
        self.mask_token_id = dflash_worker_v2.DFlashWorkerV2._resolve_mask_token_id(
            self.worker, mask_token=config.mask_token, mask_token_id=config.mask_token_id
        )

    def run(self, features, block, previous_tokens):
        """Return what one round computes, by name, if the tokens before its drafts are forced."""
        drafter = self.drafter
        positions = torch.arange(len(features))
        context = drafter.project_target_hidden(features)
        dflash_worker_v2.DFlashWorkerV2._append_target_hidden_sequential(self.worker, context, positions, positions)
        embedded = dflash_worker_v2._resolve_dflash_embedding_module(drafter, self.target)(block)
        states = forward(drafter, block, len(features), input_embeds=embedded).hidden_states[None]
        (drafting_states,) = dflash_worker_v2._draft_rows(drafter, states)
        logits = drafting_states @ self.head.weight[: drafter.config.vocab_size].T
        if drafter.candidate_selector is None:
            return {"logits": logits}

        candidates, scores = dflash_worker_v2._selector_lattice(drafter, states, block[:1])
        greedily = {"temperatures": torch.ones(1), "greedy_mask": torch.tensor([True])}
        (drafts,), _ = drafter.candidate_selector.sample_path(
            candidate_ids=candidates, scores=scores, uniforms=torch.zeros(1, len(logits)), **greedily
        )
        # Each slot as a block of its own, whose root is the forced token.
        candidates, scores = dflash_worker_v2._selector_lattice(drafter, states[0].unfold(0, 2, 1).mT, previous_tokens)
        return {"logits": logits.fill_(-torch.inf).scatter(1, candidates[:, 0], scores[:, 0, 0]), "drafts": drafts}


class DSparkRounds:
    """Runs a DSpark, whose class does all but the loop itself."""

    def __init__(self, target, target_config, drafter, num_verified):
        self.drafter = drafter
        settings = resolve_runtime_config(
            draft_hf_config=drafter.config,
            speculative_num_draft_tokens=num_verified,
            target_vocab_size=target_config.vocab_size,
        )
        self.mask_token_id = settings.mask_token_id
        self.block_size = settings.gamma + (not drafter.sample_from_anchor)
        drafter.attach_shared_modules(embed_tokens=target.get_input_embeddings(), lm_head=target.lm_head)

    def run(self, features, block, previous_tokens):
        """Return what one round computes, by name, if the tokens before its drafts are forced."""
        drafter = self.drafter
        positions = torch.arange(len(features))
        pool = sglang_stand_ins.Pool()
        drafter.write_target_hidden_kv(target_hidden=features, pool=pool, positions=positions, cache_loc=positions)
        states = forward(drafter, block, len(features)).hidden_states[-len(previous_tokens) :]
        logits, confidence_features = drafter.compute_base_logits(states)
        bias, _ = drafter.markov_head.step_bias(previous_tokens, hidden_states=states, state=None)
        if drafter.confidence_head is None:
            return {"logits": logits + bias}
        _, (confidence,) = drafter.compute_confidence(
            anchor_tokens=block[:1],
            draft_tokens=previous_tokens.roll(-1)[None],
            confidence_features=confidence_features,
        )
        return {"logits": logits + bias, "confidence": confidence}


@torch.no_grad()
def run_blocks(job):
    """Save the target's features and a block drafter's rounds for a text, and return how the drafter was loaded."""
    os.environ.update(job["environment"])
    num_verified = resolve_arguments(job)["speculative_num_draft_tokens"]
    with patch.object(SpeculativeAlgorithm, "handle_server_args"):  # it has just run for a GPU, and refuses a CPU
        target, drafter, target_config, report = load_pair(job)
    rounds = (DSparkRounds if algorithm().is_dspark() else DFlashRounds)(target, target_config, drafter, num_verified)

    tokens = torch.tensor(job["tokens"])
    features = forward(target, tokens, 0).hidden_states
    by_anchor = []
    for root in range(job["prompt_length"], len(tokens) - num_verified + 1):
        block = torch.tensor([tokens[root], *[rounds.mask_token_id] * (rounds.block_size - 1)])
        by_anchor.append(rounds.run(features[:root], block, tokens[root : root + num_verified - 1]))
    outputs = {name: torch.stack([each[name] for each in by_anchor]) for name in by_anchor[0]}
    save_file({"features": features.contiguous(), **outputs}, f"{job['output']}.safetensors")
    return report | {"left_random": left_random(drafter)}


def resolve_arguments(job):
    """Return the settings that the server would take on a machine with these GPUs."""
    with override_platform(**job["platform"]):
        return parse(job["command"], "--device", "cuda").resolved_dict()


def set_taps(job):
    """Return the layers that a target's class would capture for each list of ids. The model itself is not built."""
    model_class, _ = ModelRegistry.resolve_model_cls([job["architecture"]])
    captured = []
    for layer_ids in job["layer_ids"]:
        model = SimpleNamespace(
            pp_group=SimpleNamespace(is_last_rank=True),
            config=SimpleNamespace(num_hidden_layers=job["num_layers"]),
            model=SimpleNamespace(),
        )
        model_class.set_eagle3_layers_to_capture(model, layer_ids)
        captured.append(model.model.layers_to_capture)
    return captured


def list_hooks(job):
    """Return which of the drafters' hooks each class has, for the classes that can be imported here."""
    hooks = ("get_embed_and_head", *(f"set_{name}_layers_to_capture" for name in ("eagle3", "dflash", "dspark")))
    return {name: [hasattr(model, hook) for hook in hooks] for name, model in ModelRegistry.models.items()}


def count_rounds(job):
    """Return the pages of metrics before and after two ranks have served some rounds together."""
    arguments = parse(job["command"], "--device", "cpu")
    publish(arguments, role="scheduler", ranks=SpawnRanks(world_rank=0))
    labels = {"model_name": "tiny", "engine_type": "unified", "tp_rank": 0, "pp_rank": 0, "moe_ep_rank": 0}
    collector = SchedulerMetricsCollector(labels=labels, server_args=arguments)
    collector.observe_queue_time(1.0)
    before = prometheus_client.generate_latest().decode()
    collector.increment_realtime_tokens(None, prefill_compute_tokens=500)
    for batch_size, accepted in job["rounds"]:
        result = SimpleNamespace(num_correct_drafts=accepted, num_non_draft_tokens_per_req=1)
        tokens = GenerationBatchResult.get_num_generated_tokens(result, batch_size)
        collector.increment_realtime_tokens(None, decode_tokens=tokens)
        collector.increment_realtime_spec_verify_calls(batch_size)
    collector.token_usage.labels(**labels).set(0.5)
    for rank in (0, 1):
        collector.labels = labels | {"tp_rank": rank}
        collector.observe_queue_time(0.25)
        collector.increment_retracted_reqs(3, 0, 0)
    return [before, prometheus_client.generate_latest().decode()]


TASKS = {
    task.__name__: task for task in (run_models, run_blocks, resolve_arguments, set_taps, list_hooks, count_rounds)
}


def run(job):
    os.chdir(job["folder"])
    try:
        report = TASKS[job["task"]](job)
    except (Exception, SystemExit):  # argparse exits
        report = {"error": traceback.format_exc()}
    Path(f"{job['output']}.json").write_text(json.dumps(report, default=str))


def main():
    torch.set_num_threads(1)
    jobs = json.loads(Path(sys.argv[1]).read_text())
    os.chdir(jobs[0]["folder"])
    with patch.object(SpeculativeAlgorithm, "handle_server_args"):  # it refuses a CPU for a block drafter
        parse(jobs[0]["command"], "--device", "cpu")  # it imports much, which each process would otherwise repeat
    gc.freeze()
    for job in jobs:
        # SGLang keeps its settings in globals, so each job has a process of its own.
        process = multiprocessing.get_context("fork").Process(target=run, args=[job])
        process.start()
        process.join()


main()
