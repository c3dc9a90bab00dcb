"""The worker that times SpecForge's training step: the loss of its EAGLE-3 strategy, and the backward pass."""

import torch
from specforge.algorithms.eagle3.model import OnlineEagle3Model
from specforge.core import loss
from specforge.modeling.draft.llama3_eagle import LlamaForCausalLMEagle3
from specforge.modeling.target.target_head import TargetHead
from specforge.runtime.contracts import TrainBatch
from specforge.training.strategies.base import Eagle3TrainStrategy
from transformers import LlamaConfig
from worker import serve


def make_batches(tensors, by_document):
    """Return a case's documents as SpecForge's batches: one for each document, or one for all."""
    inputs = {
        "input_ids": tensors["tokens"],
        "hidden_state": tensors["taps"],
        "target": tensors["final"],
        "loss_mask": tensors["supervised"].long(),
        "attention_mask": torch.ones_like(tensors["tokens"]),
    }
    num_documents = len(tensors["tokens"])
    batch_size = 1 if by_document else num_documents
    batches = []
    for start in range(0, num_documents, batch_size):
        batch_inputs = {name: tensor[start : start + batch_size] for name, tensor in inputs.items()}
        batches.append(TrainBatch([""], "eagle3", batch_inputs, {"target_repr": "hidden_state"}))
    return batches


def prepare(case, mode):
    """Return the trained weights, and a function that runs one step."""
    vocabulary = case.tensors["vocabulary"]
    on_gpu = case.device.type == "cuda"
    if not on_gpu:  # SpecForge's loss is a Triton kernel, so a CPU gets its own plain implementation instead
        loss.LogSoftmaxLoss.apply = loss._compute_loss
    backend = "flex_attention" if on_gpu else "sdpa"
    config = LlamaConfig.from_pretrained(case.target)
    config.update({"draft_vocab_size": len(vocabulary), "tie_word_embeddings": False})
    drafter = LlamaForCausalLMEagle3(config, attention_backend=backend)
    teacher = TargetHead(case.target)

    drafter.d2t, drafter.t2d = case.token_maps(config.vocab_size)
    head = case.target_weight("lm_head")
    teacher.fc.weight.data = head
    drafter.embed_tokens.weight.data = case.target_weight("model.embed_tokens")
    drafter.lm_head.weight.data = head[vocabulary].float()
    # By default SpecForge trains the drafter's head too, which costs more.
    for module in (teacher, drafter.embed_tokens, drafter.lm_head):
        module.requires_grad_(False)

    # SpecForge's trainer casts the weights, and uses no autocast.
    model = OnlineEagle3Model(drafter.to(case.device, case.dtype), case.depth, backend)
    strategy = Eagle3TrainStrategy(model, target_head=teacher, compact_teacher="compact teacher" in mode)
    batches = make_batches(case.tensors, by_document="by document" in mode)

    def step():
        with torch.compiler.set_stance("default" if "compiled" in mode else "force_eager"):
            for batch in batches:
                (strategy.forward_loss(batch).loss / len(batches)).backward()

    return [weight for weight in drafter.parameters() if weight.requires_grad], step


if __name__ == "__main__":
    serve(prepare)
