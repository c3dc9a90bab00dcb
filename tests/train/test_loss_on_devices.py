"""The loss's precision, waits and memory, on the CPU and, where there is one, on a GPU."""

from contextlib import nullcontext

import pytest
import torch

from drafthead.configs.sections.train import TrainSettings
from drafthead.models.batch import Document, pack
from drafthead.train.loss import Objective
from drafthead.train.target import TrainingTarget
from support.cuda import ON_GPU
from support.twins import documents


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=ON_GPU)])
def device(request):
    return torch.device(request.param)


def step_on(device, target, drafter, texts, **settings):
    """Move the drafter to this device, and return a function that gives its loss and all its gradients there."""
    embed_head = target.without_layers(device)
    drafter.tie_to_target(embed_head.embedding, embed_head.teacher.weight)
    features = [target.features(text.tokens, drafter.config.taps) for text in texts]
    batch = pack(texts, features, 3, device)
    scales = torch.tensor([0.5, 0.3, 0.2, 0], device=device)
    train = TrainSettings(**settings)
    objective = Objective(drafter, TrainingTarget(data=None), embed_head.teacher, drafter.vocabulary, train)

    def step():
        sampled = objective.with_sampled_anchors(batch, seeds=[(index,) for index in range(len(texts))])
        loss = sum(objective(piece, scales)[0] for piece in objective.pieces(sampled))
        gradients = torch.autograd.grad(loss, list(drafter.parameters()))
        return loss, torch.cat([gradient.flatten() for gradient in gradients])

    return step


def test_bfloat16_follows_float32_on_the_cpu_and_keeps_float32_gradients(device, target, any_drafter):
    texts = documents(target, 4)
    _, expected = step_on(torch.device("cpu"), target, any_drafter, texts, precision="float32")()
    _, gradients = step_on(device, target, any_drafter, texts, precision="bfloat16")()
    assert gradients.dtype == torch.float32
    assert not torch.equal(gradients.cpu(), expected)
    assert torch.cosine_similarity(gradients.cpu(), expected, dim=0) > 0.99


@pytest.mark.parametrize("any_drafter", ["eagle3", "eagle", "medusa", "dflash2", "dspark", "toy_block"], indirect=True)
@pytest.mark.parametrize("loss", ["soft", "hard", "lk"])
def test_forward_and_backward_never_wait_for_the_device(device, target, any_drafter, loss, monkeypatch):
    """On a CPU, the meta device stands in: it has no values, so whatever reads one fails."""
    on_gpu = device.type == "cuda"
    if not on_gpu:
        monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())
    step = step_on(device if on_gpu else torch.device("meta"), target, any_drafter, documents(target, 2), loss=loss)
    set_strictness = torch.cuda.set_sync_debug_mode if on_gpu else lambda _: None
    set_strictness("error")
    try:
        _, gradients = step()
    finally:
        set_strictness("default")
    assert gradients.shape == (sum(map(torch.numel, any_drafter.parameters())),)


@pytest.mark.parametrize("any_drafter", ["eagle3"], indirect=True)
@pytest.mark.parametrize("prompt", [200, 600])
def test_a_step_keeps_no_tensor_of_tokens_by_tokens(device, target, any_drafter, prompt):
    text = Document.of_reply([5] * prompt, [300] * (1000 - prompt))
    step = step_on(device, target, any_drafter, [text], micro_batch_tokens=200)
    kept_sizes = []

    def keep(tensor):
        kept_sizes.append(tensor.numel())
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        step()
    assert len(text) * 48 < max(kept_sizes) < len(text) * 200
