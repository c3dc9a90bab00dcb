"""Run chosen methods of a model in another way for a while: recomputed in the backward pass, or compiled.

torch's `checkpoint_wrapper` and `Module.compile` take whole modules, and stay on them. A part here may span several
modules, which could not be grouped without renaming stored tensors, or lie in a target that must be left as it was.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.fx.experimental import _config as shape_config
from torch.utils.checkpoint import checkpoint

from drafthead.errors import InputError, first_line

Part = tuple[nn.Module, str]  # a module, and the name of one of its methods
Function = Callable[..., Any]


@contextmanager
def wrapping(parts: Iterable[Part], wrap: Callable[[Function], Function]) -> Iterator[None]:
    """Replace each part by `wrap(part)` while this context lasts."""
    with ExitStack() as undo:
        for module, name in parts:
            attributes = vars(module)
            if name in attributes:  # it has been wrapped before
                undo.callback(attributes.update, {name: attributes[name]})
            else:
                undo.callback(attributes.pop, name)
            attributes[name] = wrap(getattr(module, name))
        yield


def recomputed(function: Function) -> Function:
    """Return the function with activation checkpointing, so that autograd keeps only its inputs.

    transformers' own switch works only in training mode, which would also turn on dropout.
    """

    def run(*args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return function(*args, **kwargs)
        return checkpoint(partial(function, **kwargs), *args, use_reentrant=False)

    return run


def compiled(function: Function) -> Function:
    """Return the function compiled once for all numbers of rows."""
    compiled_function = torch.compile(function, dynamic=True)

    def run(*args: Any) -> Any:
        try:
            # Otherwise a first batch with as many rows as a layer is wide is compiled for that size alone.
            with shape_config.patch(use_duck_shape=False):  # type: ignore[attr-defined]
                return compiled_function(*args)
        except torch._dynamo.exc.BackendCompilerFailed as error:
            cure = "It needs a C++ compiler on a CPU, and Triton on a GPU. Install that, or set train.compile=false."
            raise InputError(f"torch.compile failed: {first_line(error.inner_exception)}", cure) from None

    return run
