"""How a format stores a drafter. One table of tensor names serves to write it, to read it and to check it."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from pydantic import ValidationError
from torch import Tensor

from drafthead.errors import DraftheadError, InputError, first_line, join_names
from drafthead.export.findings import Finding, error
from drafthead.models.drafters.base import Drafter
from drafthead.models.drafters.config import DrafterConfig
from drafthead.models.drafters.registry import build
from drafthead.models.files.weights import Weights

RESTORE = "Export it again, or restore the file."
OUR_LIMIT = "That is a limit of drafthead's, and no fault of the drafter: an engine may serve it as it is."
INTEGER_KEY = re.compile(r"^num_|_(size|dim|ids?|rank|window)$")  # how configs name their counts and indices


class StateDictError(InputError):
    """A checkpoint's files describe no drafter. `check` reports this as a finding."""


@dataclass(frozen=True, kw_only=True)
class StateDictAdapter:
    """A drafter's config, with a format's name for each of its tensors.

    This class only renames tensors, which suits any method. A subclass may also convert their values.
    """

    config: DrafterConfig
    stored_name: Callable[[str], str | None]  # from a name in the drafter's state dict; None if it is not stored
    ignored: str = ""  # a pattern for stored tensors that take no part in drafting
    target: str | None = None  # the target's name, if the files give it
    doubts: Sequence[Finding] = ()  # where the files could mean something else

    def to_stored(self, state_dict: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return a drafter's tensors as the format stores them."""
        return self._renamed({name: state_dict[name] for name in self._skeleton()})

    def stored_shapes(self) -> dict[str, tuple[int, ...]]:
        """Return the shape of each tensor that the files must hold, by its stored name."""
        return {name: tuple(tensor.shape) for name, tensor in self._renamed(self._skeleton()).items()}

    def findings(self, weights: Weights) -> Iterator[Finding]:
        """Yield where the stored tensors' names and shapes depart from the config."""
        shapes = self.stored_shapes()
        actual = {name: weights.shape(name) for name in shapes if name in weights}
        yield from tensor_findings(
            missing=[name for name in shapes if name not in weights],
            extra=[name for name in weights if name not in shapes and not re.fullmatch(self.ignored, name)],
            misshapen={name: (shape, shapes[name]) for name, shape in actual.items() if shape != shapes[name]},
        )

    def load(self, weights: Weights, place: str) -> Drafter:
        """Return the drafter that these stored tensors make, or refuse them. `place` names them in messages."""
        if finding := next(self.findings(weights), None):
            raise InputError(f"{place} cannot be read. {finding.problem}", finding.cure)
        return self._assemble(weights, place).eval()

    def _assemble(self, weights: Weights, place: str) -> Drafter:
        """Build the drafter from stored tensors that are known to fit its config."""
        config, state_dict = self._from_stored(weights)
        drafter = build(config)
        drafter.load_state_dict(state_dict, assign=True)
        return drafter

    def _from_stored(self, weights: Weights) -> tuple[DrafterConfig, dict[str, Tensor]]:
        """Return the drafter's config and state dict. A tensor that is not stored, such as a bias, is zero."""
        state_dict = {}
        for name, template in self._skeleton().items():
            stored = self.stored_name(name)
            if stored is None and name == "vocabulary":
                state_dict[name] = torch.arange(len(template))
            elif stored is None:
                state_dict[name] = torch.zeros(template.shape, dtype=template.dtype)
            elif name == "own_embedding":  # it is only looked up, so it stays as small as it came
                state_dict[name] = weights[stored]
            else:
                state_dict[name] = weights[stored].to(template.dtype)
        return self.config, state_dict

    def _renamed(self, state_dict: dict[str, Tensor]) -> dict[str, Tensor]:
        renamed = {}
        for name, tensor in state_dict.items():
            if stored := self.stored_name(name):
                renamed[stored] = tensor
        return renamed

    def _skeleton(self) -> dict[str, Tensor]:
        """Return the drafter's state dict with shapes and dtypes, but no values."""
        with torch.device("meta"), reading_config():
            return build(self.config).state_dict()


def tensor_findings(
    *, missing: Sequence[str], extra: Sequence[str], misshapen: Mapping[str, tuple[Sequence[int], Sequence[int]]]
) -> Iterator[Finding]:
    """Yield one error for each kind of tensor that does not fit. `misshapen` gives the stored and the right shape."""
    if missing:
        problem = f"The checkpoint lacks {join_names(missing)}, which an engine leaves random or refuses"
        yield error("missing", problem, RESTORE)
    if extra:
        yield error(
            "extra",
            f"Its config leaves no place for {join_names(extra)}, which would be dropped in silence or refused",
            "Restore the config key that calls for it; if there is none, remove what was never trained.",
        )
    if misshapen:
        shapes = [f"{name} is {list(stored)} and not {list(right)}" for name, (stored, right) in misshapen.items()]
        yield error("shape", f"Against its config, {join_names(shapes)}", RESTORE)


@contextmanager
def reading_config() -> Iterator[None]:
    """Turn any failure of the block into a `StateDictError`.

    Someone else's config can hold anything, and transformers raises many types of error for it.
    """
    try:
        yield
    except (DraftheadError, OSError):
        raise
    except Exception as failure:
        raise StateDictError(f"Its config describes no drafter ({_short_reason(failure)})", RESTORE) from None


def refuse_quoted_numbers(keys: Mapping[str, Any]) -> None:
    """Refuse a config that gives a count or an index as text, at any depth."""
    for name, value in keys.items():
        if isinstance(value, Mapping):
            refuse_quoted_numbers(value)
        elif INTEGER_KEY.search(name):
            values = value if isinstance(value, list) else [value]
            if any(isinstance(each, str) and each.isdigit() for each in values):
                raise StateDictError(f"Its {name} is {value!r}", "Write numbers without quotes.")


def _short_reason(failure: Exception) -> str:
    if isinstance(failure, KeyError):
        return f"{failure} is missing or unknown"
    if isinstance(failure, ValidationError):
        problem = failure.errors()[0]
        return f"{problem['loc'][0]}: {problem['msg']}" if problem["loc"] else problem["msg"]
    return " ".join(str(failure).split())[:200] or first_line(failure)
