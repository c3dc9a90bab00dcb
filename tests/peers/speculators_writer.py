"""Have speculators write EAGLE-3 checkpoints, and record what its own forward pass proposes from each.

Usage: .venv-speculators/bin/python speculators_writer.py TARGET TOKENS.json OUT
"""

import argparse
import shutil
import tempfile
from pathlib import Path

import torch
from peer_case import DEPTH, DRAFT_VOCAB, Case, scatter_norms
from speculators.models.eagle3 import Eagle3DraftModel
from speculators.models.eagle3.data import shift_batch
from speculators.train.checkpointer import SingleGPUCheckpointer
from speculators.train.cli import build_draft_model
from speculators.train.config import TrainConfig
from speculators.train.vocab_mapping import build_vocab_mappings_from_distribution

STEPS = 8
# Flags of `speculators train`. The default attention and loss kernels need a GPU; neither is saved in a checkpoint.
COMMON = f"--speculator-type eagle3 --ttt-steps {DEPTH} --draft-attn-impl sdpa --loss-implementation eager"
VARIANTS = {
    "default": "",
    # It refuses fc_norm together with its default norm_before_fc.
    "qwen3": "--draft-arch qwen3 --fc-norm --no-norm-before-fc --no-norm-before-residual --target-layer-ids 0 7 20",
    "trained_embedding": "--embed-requires-grad",
}


def forward(case, drafter, args):
    """The peer's training forward on the sequence. Returns the loss."""
    length = len(case.tokens)
    row = shift_batch(
        {
            "input_ids": case.tokens,
            "hidden_states": case.features(drafter.target_layer_ids),  # its ids go to vLLM, where they name inputs
            "verifier_last_hidden_states": case.states[-1],
            "loss_mask": case.loss_mask,
            "lengths": torch.tensor([length]),
            "position_ids": torch.arange(length),
        }
    )
    row["document_ids"] = torch.zeros(row.pop("lengths").item(), dtype=torch.long)
    options, _ = drafter.get_trainer_kwargs(**vars(args))
    _, loss, _ = drafter(**{name: value[None] for name, value in row.items()}, **options)
    return loss


def write(case, variant, flags):
    torch.manual_seed(0)
    recipe = TrainConfig.resolve(["--verifier-name-or-path", case.target, *COMMON.split(), *flags.split()])
    args = argparse.Namespace(**recipe.flatten())
    d2t, t2d = build_vocab_mappings_from_distribution(case.token_counts(), DRAFT_VOCAB, case.model.config.vocab_size)
    drafter = build_draft_model(args, Eagle3DraftModel, t2d, d2t, DRAFT_VOCAB)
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

    folder = case.out / variant
    with tempfile.TemporaryDirectory() as run:
        SingleGPUCheckpointer(run).save_checkpoint(drafter, optimizer, epoch=0)
        shutil.copytree(Path(run, "0"), folder, dirs_exist_ok=True)

    # Load as its --from-pretrained does, but in float32 from the start: a later cast would keep rounded buffers.
    config = Eagle3DraftModel.config_class.from_pretrained(folder)
    config.transformer_layer_config._attn_implementation = args.draft_attn_impl
    saved = Eagle3DraftModel.from_pretrained(folder, config=config, dtype=torch.float32)
    case.record(variant, saved, lambda: forward(case, saved, args))


if __name__ == "__main__":
    torch.compiler.set_stance("force_eager")
    case = Case()
    for variant, flags in VARIANTS.items():
        write(case, variant, flags)
