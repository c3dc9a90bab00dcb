"""Have SpecForge's trainer write EAGLE-3 checkpoints, and record what its own forward pass proposes from each.

Usage: .venv-specforge/bin/python specforge_writer.py TARGET TOKENS.json OUT
"""

import os
import shutil
import tempfile
from collections import Counter
from pathlib import Path

import torch
from peer_case import DEPTH, DRAFT_VOCAB, Case, scatter_norms
from specforge.algorithms.eagle3.data import normalize_offline_sample
from specforge.application.composition import build_application_run, resolve_offline_capture, resolve_run
from specforge.config import Config
from specforge.core import loss
from specforge.data.preprocessing import process_token_dict_to_mappings
from specforge.export import export_to_hf, export_to_sglang
from specforge.modeling.auto import AutoDraftModel
from specforge.modeling.target.target_head import TargetHead
from specforge.runtime.contracts import TrainBatch
from specforge.training.assembly import build_model_bundle
from transformers.utils import cached_file

STEPS = 5  # few, as it trains in bfloat16, which is slow on many CPUs
# The variants that one run yields, and what it changes in the draft config that SpecForge derives from the target.
RUNS = {
    ("sglang", "state"): {},
    ("hf",): {"fc_norm": True, "eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 9, 21]}},
}


def recipe(case, work, **model):
    """An offline run of `specforge train` on one sample, with the given keys of its `model` section."""
    return Config(
        model={"target_model_path": case.target, **model},
        data={"hidden_states_path": str(work / "sample.ckpt"), "dataloader_num_workers": 0},
        training={"num_epochs": STEPS, "learning_rate": 1e-3, "ttt_length": DEPTH, "attention_backend": "sdpa"},
        output_dir=str(work / "run"),
    )


def train(case, work, changes):
    """Run the real trainer, from a warm start that carries scattered norms. Returns the sample, features unrounded."""
    torch.manual_seed(0)
    config = resolve_offline_capture(recipe(case, work)).draft_config
    config.update({"draft_vocab_size": DRAFT_VOCAB, **changes})
    start = AutoDraftModel.from_config(config)
    scatter_norms(start)
    start.save_pretrained(work / "start")
    d2t, t2d = process_token_dict_to_mappings(Counter(case.token_counts()), DRAFT_VOCAB, config.vocab_size)
    torch.save({"d2t": d2t, "t2d": t2d}, work / "vocab.pt")
    run = recipe(case, work, draft_checkpoint_path=str(work / "start"), vocab_mapping_path=str(work / "vocab.pt"))

    # Its ids go to SGLang, where they name layer outputs.
    layer_inputs = [layer + 1 for layer in resolve_offline_capture(run).capture_layers]
    sample = {
        "input_ids": case.tokens,
        "loss_mask": case.loss_mask.long(),
        "aux_hidden_state": case.features(layer_inputs)[None],
        "hidden_state": case.normed_state[None].bfloat16(),  # its teacher is always bfloat16
    }
    torch.save(sample | {"aux_hidden_state": sample["aux_hidden_state"].bfloat16()}, work / "sample.ckpt")
    build_application_run(resolve_run(run)).run()
    return sample


def write(case, variant, work, sample):
    [state] = work.glob("run/*-latest/training_state.pt")
    config, folder = work / "start" / "config.json", case.out / variant
    if variant == "sglang":
        export_to_sglang(str(state), str(config), str(folder))
    elif variant == "hf":
        export_to_hf(str(state), str(config), str(folder), embedding_source=case.target)
    else:
        shutil.copytree(state.parent, folder, dirs_exist_ok=True)
        shutil.copy(config, folder)

    # A warm start reads all three layouts. Only `hf` has an embedding of its own to be read.
    options = {"torch_dtype": "float32", "load_target_embedding": variant != "hf"}
    run = resolve_run(recipe(case, work, draft_checkpoint_path=str(folder), **options))
    saved = build_model_bundle(run.config, algorithm=run.algorithm)
    step = run.algorithm.providers.step.build(saved.model, target_head=saved.target_head)
    tensors = normalize_offline_sample(sample, max_len=len(case.tokens))
    batch = TrainBatch(["sample"], "eagle3", tensors, {"target_repr": "hidden_state"})
    case.record(variant, saved.draft_model, lambda: step.forward_loss(batch))


if __name__ == "__main__":
    case = Case()
    # Given a name, it would download the target's whole repository, ONNX exports included.
    case.target = str(Path(cached_file(case.target, "config.json")).parent)
    # To run on a CPU: no compilation, DDP instead of FSDP, and the plain twin of its Triton loss.
    os.environ.update(SPECFORGE_DEVICE="cpu", FSDP_SHARDING="NO_SHARD")
    torch.compiler.set_stance("force_eager")
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    loss.LogSoftmaxLoss.apply = loss._compute_loss
    # Its own loader finds the target's head only in a sharded checkpoint.
    TargetHead.load_weights = lambda head, **_: head.fc.load_state_dict(case.model.lm_head.state_dict())
    for variants, changes in RUNS.items():
        with tempfile.TemporaryDirectory() as work:
            sample = train(case, Path(work), changes)
            for variant in variants:
                write(case, variant, Path(work), sample)
    torch.distributed.destroy_process_group()
