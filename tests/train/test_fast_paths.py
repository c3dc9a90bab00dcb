"""Each fast path beside its plain twin, on the CPU and, where there is one, on a GPU."""

import copy
import json
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from drafthead.configs.sections.train import TrainSettings
from drafthead.errors import InputError
from drafthead.models.batch import Document, Features, pack
from drafthead.models.costs.flops import Text, drafter_flops
from drafthead.models.drafters.ttt_attention import Context
from drafthead.models.parts import compiled
from drafthead.train import job
from drafthead.train.dataloader import Source, one_ahead
from drafthead.train.loss import Objective
from drafthead.train.warm_start import plan_run
from support.cuda import NEEDS_GPU, ON_GPU, on_gpu
from support.runs import assert_same_training, metrics
from support.twins import batch_of, documents

FUSED = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]
HEADS_ALONE = pytest.mark.parametrize("method", ["eagle3", "eagle", "medusa"], indirect=True)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=ON_GPU)])
def device(request):
    return torch.device(request.param)


def plain_attention(queries, context, chain, batch, window):
    """One anchor at a time, over a list of all that it sees."""
    outputs = []
    for i, anchor in enumerate(batch.anchors.tolist()):
        rows = slice(anchor - int(batch.positions[anchor]), anchor + 1)
        seen = [torch.cat([context[j][rows], *(step[j][i : i + 1] for step in chain)]) for j in range(2)]
        keys, values = (states[-(window or 0) :].repeat_interleave(2, dim=1) for states in seen)
        scores = torch.einsum("hd,nhd->hn", queries[i], keys) / queries.shape[-1] ** 0.5
        outputs.append(torch.einsum("hn,nhd->hd", scores.softmax(-1), values))
    return torch.stack(outputs)


@pytest.mark.parametrize(
    ("steps", "window", "size"), [(0, None, 16), (3, None, 16), (2, None, 128), (2, 6, 16), (3, 2, 16), (2, 3, 16)]
)
@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 1e-5), (torch.bfloat16, 0.02)])
def test_fused_attention_equals_plain_attention_gradients_too(device, dtype, error, steps, window, size):
    masks = [[0, 0, 1, 1, 1, 0, 0, 1, 1, 1, 1], [0, 0, 0], [0, 1, 1, 1], [0, 0, 0, 0, 1, 1, 1]]
    texts = [Document(torch.zeros(len(mask), dtype=torch.long), torch.tensor(mask).bool()) for mask in masks]
    batch = pack(texts, [Features(torch.zeros(len(mask) - 1, 1), {}) for mask in masks], 1, device)
    torch.manual_seed(0)
    shapes = [(len(batch.anchors), 4), *[(len(batch.tokens), 2)] * 2, *[(len(batch.anchors), 2)] * 2 * steps]
    # All scores lie near 40, where bfloat16 alone would misjudge the sink's by a quarter.
    given = [
        (torch.randn(*shape, size) / 3 + 6.4 * size**-0.25 * (i == 0 or i % 2)).to(device, dtype)
        for i, shape in enumerate(shapes)
    ]
    pull = torch.randn(*shapes[0], size, device=device)

    def run(attention, dtype):
        queries, *pairs = inputs = [states.to(dtype).detach().requires_grad_() for states in given]
        context, *chain = zip(pairs[::2], pairs[1::2], strict=True)
        output = attention(queries, context, chain).double()
        grads = torch.autograd.grad((output * pull).sum(), inputs, materialize_grads=True)
        return output, torch.cat([grad.flatten() for grad in grads]).double()

    with sdpa_kernel(FUSED):
        found = run(lambda queries, rows, chain: Context.of(rows, batch).attend(queries, chain, window), dtype)
    expected = run(partial(plain_attention, batch=batch, window=window), torch.float64)
    for ours, plain in zip(found, expected, strict=True):
        assert (ours - plain).norm() < error * plain.norm()


def test_attention_takes_the_float32_that_a_norm_makes_of_queries_and_keys(device):
    text = Document.of_reply([0] * 6, [0] * 3)
    batch = pack([text], [Features(torch.zeros(8, 1), {})], 1, device)
    queries, keys, values = (torch.randn(rows, 2, 16, device=device).bfloat16() for rows in (2, 8, 8))
    found = Context.of((keys.float(), values), batch).attend(queries.float(), [], None)
    assert torch.equal(found, Context.of((keys, values), batch).attend(queries, [], None))


def step_on(device, target, drafter, texts, **settings):
    """The objective on this device, and a function that gives its loss and all its gradients."""
    ends, config = target.ends(device), drafter.config
    drafter = copy.deepcopy(drafter).tie_to_target(ends.embedding, ends.teacher.weight)
    features = [target.features(text.tokens, config.taps) for text in texts]
    batch, scales = pack(texts, features, 3, device), torch.tensor([0.5, 0.3, 0.2, 0], device=device)
    objective = Objective(drafter, Source(None), ends.teacher, drafter.vocabulary, TrainSettings(**settings))

    def step():
        loss = sum(objective(piece, scales)[0] for piece in objective.pieces(batch))
        return loss, torch.cat([grad.flatten() for grad in torch.autograd.grad(loss, list(drafter.parameters()))])

    return step


def test_bfloat16_follows_float32_on_the_cpu_and_keeps_float32_gradients(device, target, drafter):
    texts = documents(target, 4)
    plain = step_on(torch.device("cpu"), target, drafter, texts, precision="float32")()[1]
    found = step_on(device, target, drafter, texts, precision="bfloat16")()[1].cpu()
    assert found.dtype == torch.float32
    assert not torch.equal(found, plain)
    assert torch.cosine_similarity(found, plain, dim=0) > 0.99


@HEADS_ALONE
@pytest.mark.parametrize("loss", ["soft", "hard", "lk"])
def test_forward_and_backward_never_wait_for_the_device(device, target, drafter, loss, monkeypatch):
    """On a CPU, the meta device stands in: it has no values, so whatever reads one fails."""
    if device.type == "cpu":
        monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())
    there = torch.device("meta") if device.type == "cpu" else device
    step = step_on(there, target, drafter, documents(target, 2), loss=loss)
    strictness = torch.cuda.set_sync_debug_mode if device.type == "cuda" else lambda _: None
    strictness("error")
    try:
        assert step()[1].shape == (sum(map(torch.numel, drafter.parameters())),)
    finally:
        strictness("default")


@pytest.mark.parametrize("method", ["eagle3"], indirect=True)
@pytest.mark.parametrize("prompt", [200, 600])
def test_a_step_keeps_no_tensor_of_tokens_by_tokens(device, target, drafter, prompt):
    text, kept = Document.of_reply([5] * prompt, [300] * (1000 - prompt)), []
    step = step_on(device, target, drafter, [text], micro_batch_tokens=200)
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor.numel()) or tensor, lambda x: x):
        step()
    assert len(text) * 48 < max(kept) < len(text) * 200


def test_compiled_training_equals_plain_training_and_compiles_no_batch_anew(recipe, target, tmp_path, monkeypatch):
    """Through the compiler's tracing and autograd. Generating code is left out, as it needs a C++ compiler."""
    graphs, backend = [], torch._dynamo.lookup_backend("aot_eager")
    counting = partial(torch.compile, backend=lambda *given: graphs.append(1) or backend(*given))
    monkeypatch.setattr(torch, "compile", counting)
    for name, flag in [("plain", "false"), ("compiled", "true")]:
        trained = job.train(plan_run(recipe(f"train.compile={flag}", f"output={tmp_path / name}"), target))
    assert_same_training(tmp_path / "plain", tmp_path / "compiled")
    assert trained.training.steps >= 7
    assert 6 <= len(graphs) <= 12  # six parts, some of them in two forms


def test_a_first_batch_of_as_many_rows_as_columns_is_not_compiled_apart(monkeypatch):
    graphs, layer = [], torch.nn.Linear(8, 8)
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=lambda graph, _: graphs.append(1) or graph))
    project = compiled(lambda states: layer(states))
    for rows in (8, 11, 5):
        project(torch.ones(rows, 8))
    assert len(graphs) == 1


def test_a_missing_compiler_is_explained(monkeypatch):
    def broken(*_):
        raise RuntimeError("No working C++ compiler found")

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=broken))
    with pytest.raises(InputError, match=r"(?s)No working C\+\+ compiler.*train\.compile=false"):
        compiled(lambda states: states + 1)(torch.ones(2))


@pytest.mark.gpu
@NEEDS_GPU
def test_a_compiled_run_on_a_gpu_learns_as_on_the_cpu(recipe, recipe_file, target, tmp_path):
    job.train(plan_run(recipe(), target))
    overrides = f"output={tmp_path / 'gpu'}", "train.precision=auto", "target.dtype=float32", "train.compile=true"
    done = on_gpu("drafthead", "run", recipe_file, *overrides, "--json")
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["acceptance_length"] > 1
    losses = [[line["loss"] for line in metrics(tmp_path / name)] for name in ("gpu", "run")]
    assert losses[0] == pytest.approx(losses[1], rel=0.1)


def test_the_flops_that_are_logged_are_those_that_are_done(target, drafter):
    depth = 1 if drafter.config.language_model else 3
    batch = batch_of(target, drafter, [Document.of_reply([5] * 10, [300] * 90)], depth)
    objective = Objective(drafter, Source(None), target.teacher, drafter.vocabulary, TrainSettings(precision="float32"))
    in_place = {torch.ops.aten.addmm_: lambda total, left, right, **_: 2 * left[0] * left[1] * right[1]}
    with FlopCounterMode(display=False, custom_mapping=in_place) as counter:
        torch.autograd.grad(objective(batch, torch.ones(depth + 1))[0], list(drafter.parameters()))
    products = sum(count for name, count in counter.get_flop_counts()["Global"].items() if "mm" in str(name))
    text = Text(len(batch.tokens), len(batch.anchors), length=0)  # attention aside
    claimed = drafter_flops(drafter, depth, *objective.teacher.weight.shape, text)
    assert claimed == pytest.approx(products, rel=0.1)


def test_the_next_load_has_begun_and_an_error_waits_for_its_turn():
    asked = []
    loaded = one_ahead(lambda key: 6 // key, (asked.append(key) or key for key in (3, 0, 2, 1)))
    assert (next(loaded), asked) == (2, [3, 0])
    with pytest.raises(ZeroDivisionError):
        next(loaded)
    assert list(one_ahead(abs, [-1, -2, -3])) == [1, 2, 3]
