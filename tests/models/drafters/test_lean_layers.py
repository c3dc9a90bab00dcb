"""The lean norm and MLP against the usual ones."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaMLP

from drafthead.models.drafters.lean_layers import LeanMLP, LeanRMSNorm

WIDTH = 16
MLP = LlamaConfig(hidden_size=WIDTH, intermediate_size=64, num_attention_heads=2)
TWINS = {
    "norm": lambda: (LeanRMSNorm(WIDTH, 0.1), nn.RMSNorm(WIDTH, 0.1)),
    "mlp": lambda: (LeanMLP(MLP), LlamaMLP(MLP)),
}


def twins(name):
    torch.manual_seed(0)
    lean, usual = TWINS[name]()
    for weight in usual.parameters():
        nn.init.normal_(weight, std=0.5)
    lean.load_state_dict(usual.state_dict())
    return lean, usual


def output_and_gradients(module, inputs):
    output = module(inputs)
    return output, *torch.autograd.grad(output.sin().sum(), [inputs, *module.parameters()])


def kept_values(module, inputs):
    """Return how many values autograd keeps beside the weights and the inputs."""
    sizes = {}

    def keep(tensor):
        sizes[tensor.data_ptr()] = tensor.numel()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        module(inputs)
    given = {tensor.data_ptr() for tensor in [inputs, *module.parameters()]}
    return sum(size for address, size in sizes.items() if address not in given)


@pytest.mark.parametrize("name", TWINS)
@pytest.mark.parametrize("shape", [(5,), (3, 4), (0, 4)])
def test_the_output_and_the_gradients_are_the_usual_ones(name, shape):
    lean, usual = twins(name)
    inputs = torch.randn(*shape, WIDTH, requires_grad=True)
    assert_close(output_and_gradients(lean, inputs), output_and_gradients(usual, inputs), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("name", "values_per_token"), [("norm", 1), ("mlp", 2 * MLP.intermediate_size)])
def test_little_is_kept(name, values_per_token):
    lean, usual = twins(name)
    inputs = torch.randn(3, 4, WIDTH, requires_grad=True)
    assert kept_values(lean, inputs) == 12 * values_per_token < kept_values(usual, inputs)


def test_the_mlp_forms_no_product_twice():
    inputs = torch.randn(3, 4, WIDTH, requires_grad=True)
    flops = []
    for module in twins("mlp"):
        with FlopCounterMode(display=False) as counter:
            module(inputs).sum().backward()
        flops.append(counter.get_total_flops())
    assert flops[0] == flops[1] > 0
