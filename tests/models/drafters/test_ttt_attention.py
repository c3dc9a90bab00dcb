"""The unroll's fused attention beside its plain twin, on the CPU and, where there is one, on a GPU."""

from functools import partial

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from drafthead.models.batch import Document, Features, pack
from drafthead.models.drafters.ttt_attention import Context
from support.cuda import ON_GPU

FUSED = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=ON_GPU)])
def device(request):
    return torch.device(request.param)


def plain_attention(queries, context, chain, batch, window):
    """Take one anchor at a time, over a list of all that it sees."""
    outputs = []
    for index, anchor in enumerate(batch.anchors.tolist()):
        rows = slice(anchor - int(batch.positions[anchor]), anchor + 1)
        keys = torch.cat([context[0][rows], *(step_keys[index, None] for step_keys, _ in chain)])
        values = torch.cat([context[1][rows], *(step_values[index, None] for _, step_values in chain)])
        if window:
            keys = keys[-window:]
            values = values[-window:]
        scores = torch.einsum("hd,nhd->hn", queries[index], keys.repeat_interleave(2, dim=1)) / keys.shape[-1] ** 0.5
        outputs.append(torch.einsum("hn,nhd->hd", scores.softmax(-1), values.repeat_interleave(2, dim=1)))
    return torch.stack(outputs)


@pytest.mark.parametrize(
    ("steps", "window", "size"), [(0, None, 16), (3, None, 16), (2, None, 128), (2, 6, 16), (3, 2, 16), (2, 3, 16)]
)
@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 1e-5), (torch.bfloat16, 0.02)])
def test_fused_attention_equals_plain_attention_gradients_too(device, dtype, error, steps, window, size):
    masks = [[0, 0, 1, 1, 1, 0, 0, 1, 1, 1, 1], [0, 0, 0], [0, 1, 1, 1], [0, 0, 0, 0, 1, 1, 1]]
    texts = [Document(torch.zeros(len(mask), dtype=torch.long), torch.tensor(mask).bool()) for mask in masks]
    batch = pack(texts, [Features(torch.zeros(len(mask) - 1, 1), {}) for mask in masks], 1, device)
    num_anchors = len(batch.anchors)
    torch.manual_seed(0)

    def random_heads(num_rows, num_heads, mean):
        return (torch.randn(num_rows, num_heads, size) / 3 + mean).to(device, dtype)

    # With this mean, all scores lie near 40, where bfloat16 alone would misjudge the sink's by a quarter.
    mean = 6.4 * size**-0.25
    tensors = [random_heads(num_anchors, 4, mean)]  # the queries, and then pairs of keys and values
    for num_rows in [len(batch.tokens), *[num_anchors] * steps]:
        tensors += [random_heads(num_rows, 2, mean), random_heads(num_rows, 2, 0)]
    output_gradient = torch.randn(num_anchors, 4, size, device=device)

    def run(attention, dtype):
        inputs = [tensor.to(dtype).detach().requires_grad_() for tensor in tensors]
        context, *chain = zip(inputs[1::2], inputs[2::2], strict=True)
        output = attention(inputs[0], context, chain).double()
        gradients = torch.autograd.grad((output * output_gradient).sum(), inputs, materialize_grads=True)
        return output, torch.cat([gradient.flatten() for gradient in gradients]).double()

    with sdpa_kernel(FUSED):
        actual = run(lambda queries, rows, chain: Context.of(rows, batch).attend(queries, chain, window), dtype)
    expected = run(partial(plain_attention, batch=batch, window=window), torch.float64)
    for fused, plain in zip(actual, expected, strict=True):
        assert (fused - plain).norm() < error * plain.norm()


def test_attention_takes_the_float32_that_a_norm_makes_of_queries_and_keys(device):
    text = Document.of_reply([0] * 6, [0] * 3)
    batch = pack([text], [Features(torch.zeros(8, 1), {})], 1, device)
    queries, keys, values = (torch.randn(rows, 2, 16, device=device).bfloat16() for rows in (2, 8, 8))
    mixed = Context.of((keys.float(), values), batch).attend(queries.float(), [], None)
    assert torch.equal(mixed, Context.of((keys, values), batch).attend(queries, [], None))
