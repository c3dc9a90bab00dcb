"""Have speculators write checkpoints, and record what its own forward pass proposes from each.

Usage: .venv-speculators/bin/python speculators_writer.py TARGET TOKENS.json OUT
"""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch
from peer_case import DEPTH, DRAFT_VOCAB, Case, scatter_norms, scatter_weights
from speculators.model import SpeculatorModel
from speculators.models.eagle3.data import shift_batch
from speculators.train.checkpointer import SingleGPUCheckpointer
from speculators.train.cli import build_draft_model
from speculators.train.config import TrainConfig
from speculators.train.vocab_mapping import build_vocab_mappings_from_distribution

STEPS = 8
# Flags of `speculators train`. The default attention and loss kernels need a GPU; neither is saved in a checkpoint.
KERNELS = "--draft-attn-impl sdpa --loss-implementation eager"
EAGLE3 = f"--speculator-type eagle3 --ttt-steps {DEPTH}"
BLOCK = "--num-layers 2 --mask-token-id 7"
EAGLE3_VARIANTS = {
    "default": "",
    # It refuses fc_norm together with its default norm_before_fc.
    "qwen3": "--draft-arch qwen3 --fc-norm --no-norm-before-fc --no-norm-before-residual --target-layer-ids 0 7 20",
    "trained_embedding": "--embed-requires-grad",
    "two_layers": "--num-layers 2",
}
# Its default window is longer than the text, where it trains what engines compute. It makes a layer causal even so.
BLOCK_VARIANTS = {
    "dflash": f"--speculator-type dflash --block-size {DEPTH + 1} --full-attention-indices 1",
    "dflash2": f"--speculator-type dflash2 --block-size {DEPTH + 1} --selector-rank 32 --target-layer-ids 1 9 17 25",
    "dspark": f"--speculator-type dspark --block-size {DEPTH} --markov-rank 32",
    "reduced_dspark": f"--speculator-type dspark --block-size {DEPTH + 1} --markov-rank 32 --no-sample-from-anchor",
}


def forward(case, drafter, args):
    """The peer's training forward on the sequence. Returns the loss."""
    length = len(case.tokens)
    row = {
        "input_ids": case.tokens,
        "hidden_states": case.features(drafter.target_layer_ids),  # its ids go to vLLM, where they name inputs
        "verifier_last_hidden_states": case.states[-1],
        "loss_mask": case.loss_mask,
        "lengths": torch.tensor([length]),
        "position_ids": torch.arange(length),
    }
    if args.speculator_type == "eagle3":
        row = shift_batch(row)
    row["document_ids"] = torch.zeros(row.pop("lengths").item(), dtype=torch.long)
    options, _ = drafter.get_trainer_kwargs(**vars(args))
    _, loss, _ = drafter(**{name: value[None] for name, value in row.items()}, **options)
    return loss


def new_drafter(case, flags, *, reduced):
    """Return a drafter as `speculators train` starts it with these flags, and their resolved values."""
    torch.manual_seed(0)
    recipe = TrainConfig.resolve(["--verifier-name-or-path", case.target, *KERNELS.split(), *flags.split()])
    args = argparse.Namespace(**recipe.flatten())
    model_class = SpeculatorModel.registry[args.speculator_type]
    vocab_size = case.model.config.vocab_size
    if not reduced:
        return build_draft_model(args, model_class, None, None, vocab_size), args
    d2t, t2d = build_vocab_mappings_from_distribution(case.token_counts(), DRAFT_VOCAB, vocab_size)
    return build_draft_model(args, model_class, t2d, d2t, DRAFT_VOCAB), args


def save_and_load(drafter, optimizer, args, folder):
    with tempfile.TemporaryDirectory() as run:
        SingleGPUCheckpointer(run).save_checkpoint(drafter, optimizer, epoch=0)
        shutil.copytree(Path(run, "0"), folder, dirs_exist_ok=True)

    # Load as its --from-pretrained does, but in float32 from the start: a later cast would keep rounded buffers.
    config = drafter.config_class.from_pretrained(folder)
    config.transformer_layer_config._attn_implementation = args.draft_attn_impl
    return type(drafter).from_pretrained(folder, config=config, dtype=torch.float32)


def write_eagle3(case, variant, flags):
    drafter, args = new_drafter(case, f"{EAGLE3} {flags}", reduced=True)
    scatter_norms(drafter)
    if args.embed_requires_grad:
        # Its forward embeds under no_grad, so training alone would leave the target's embedding as it is.
        embedding = drafter.embed_tokens.weight.data
        embedding += torch.randn_like(embedding) * embedding.std() / 2

    optimizer = torch.optim.AdamW(drafter.parameters(), lr=args.lr)
    for _ in range(STEPS):
        forward(case, drafter, args).backward()
        optimizer.step()
        optimizer.zero_grad()

    saved = save_and_load(drafter, optimizer, args, case.out / variant)
    case.record(variant, saved, lambda: forward(case, saved, args))


@torch.no_grad()
def write_block(case, variant, flags):
    every_anchor = f"--max-anchors {len(case.tokens) - case.prompt_length}"
    drafter, args = new_drafter(case, f"{BLOCK} {every_anchor} {flags}", reduced=variant.startswith("reduced"))
    scatter_weights(drafter)
    saved = save_and_load(drafter, torch.optim.AdamW(drafter.parameters()), args, case.out / variant)
    if args.speculator_type == "dflash2":
        selector = saved.candidate_selector
        with mock.patch.object(selector, "score_candidates", wraps=selector.score_candidates) as scoring:
            forward(case, saved, args)
        # Training slips the label in among the candidates. `select` scores those that an engine would.
        unary_logits, hidden, previous_tokens, _ = scoring.call_args.args
        candidates, scores = selector.select(unary_logits, hidden, previous_tokens)
        logits = torch.full_like(unary_logits, -torch.inf).scatter(-1, candidates, scores)
    else:
        module = sys.modules[type(saved).__module__]
        with mock.patch.object(module, "compute_metrics", wraps=module.compute_metrics) as scoring:
            forward(case, saved, args)
        logits = scoring.call_args.args[0]
    case.record_blocks(variant, logits, saved.block_size, saved.d2t)


if __name__ == "__main__":
    torch.compiler.set_stance("force_eager")
    case = Case()
    for variant, flags in BLOCK_VARIANTS.items():
        write_block(case, variant, flags)
    for variant, flags in EAGLE3_VARIANTS.items():
        write_eagle3(case, variant, flags)
