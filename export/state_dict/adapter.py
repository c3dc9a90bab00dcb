"""How a format stores a drafter. One table of names serves to write it, to read it and to check it."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from pydantic import ValidationError
from torch import Tensor

from drafthead.errors import DraftheadError, InputError, first_line, listed
from drafthead.export.findings import Finding, error
from drafthead.export.state_dict.vocabulary import token_map_findings, token_map_tensors, with_smallest_vocabulary
from drafthead.models.drafters.attention import STATIC_ROPE
from drafthead.models.drafters.base import Drafter, DrafterConfig
from drafthead.models.drafters.registry import build
from drafthead.models.files.weights import Weights

RESTORE = "Export it again, or restore the file."
OUR_LIMIT = "That is a limit of drafthead's, and no fault of the drafter: an engine may serve it as it is."


class StateDictError(InputError):
    """A config describes no drafter. To `check` this is a finding."""


@dataclass(frozen=True)
class StateDictAdapter:
    config: DrafterConfig
    name_of: Callable[[str], str | None]  # the format's name for a tensor of ours; None if it stores no such thing
    ignored: str = r"t2d"  # a pattern for stored tensors that take no part in drafting
    target: str | None = None  # where the format names it
    doubts: Sequence[Finding] = ()  # where the files could mean something else

    @property
    def token_map(self) -> str | None:
        return self.name_of("vocabulary")

    def skeleton(self) -> dict[str, Tensor]:
        with torch.device("meta"), reading_config():
            return build(self.config).state_dict()

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: tuple(tensor.shape) for ours, tensor in self.skeleton().items() if (name := self.name_of(ours))}

    def stored(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        """Our tensors as the format holds them."""
        if "fc_scales" in weights:
            scales = weights["fc_scales"].repeat_interleave(self.config.hidden_size)
            weights = weights | {"fc.weight": weights["fc.weight"] * scales}
        tensors = {name: weights[ours] for ours in self.skeleton() if (name := self.name_of(ours))}
        return tensors | (token_map_tensors(weights["vocabulary"], self.config.vocab_size) if self.token_map else {})

    def findings(self, weights: Weights) -> Iterator[Finding]:
        """Where the stored tensors depart from this layout. Of their values it reads only the token map."""
        shapes = self.shapes()
        missing = [name for name in shapes if name not in weights]
        extra = [name for name in weights if name not in shapes and not re.fullmatch(self.ignored, name)]
        sizes = {name: (weights.shape(name), shape) for name, shape in shapes.items() if name in weights}
        wrong = {name: (found, wanted) for name, (found, wanted) in sizes.items() if found != wanted}
        yield from tensor_findings(missing, extra, wrong)
        if self.token_map in weights and self.token_map not in wrong:
            yield from token_map_findings(weights, str(self.token_map), self.config.vocab_size)

    def load(self, weights: Weights, place: str) -> Drafter:
        if finding := next(self.findings(weights), None):
            raise InputError(f"{place} cannot be read. {finding.problem}", finding.cure)
        return self._assemble(weights, place).eval()

    def _assemble(self, weights: Weights, place: str) -> Drafter:
        if (rope := self.config.layer.get("rope_parameters", {}).get("rope_type", "default")) not in STATIC_ROPE:
            raise InputError(
                f"{place} uses {rope} RoPE, which changes with the input's length, and drafthead cannot replay that",
                OUR_LIMIT,
            )
        state = {}
        for ours, like in self.skeleton().items():
            if name := self.name_of(ours):
                # An embedding is only looked up, so it stays as small as it came.
                state[ours] = weights[name].to(weights[name].dtype if ours == "own_embedding" else like.dtype)
            else:
                state[ours] = torch.full(like.shape, ours == "fc_scales", dtype=like.dtype)  # a bias is 0
        config, state = with_smallest_vocabulary(self.config, state, offsets=self.token_map != "token_map")
        network = build(config)
        network.load_state_dict(state, assign=True)
        return network


def tensor_findings(
    missing: Sequence[str], extra: Sequence[str], wrong: Mapping[str, tuple[Sequence[int], Sequence[int]]]
) -> Iterator[Finding]:
    """`wrong` holds the stored shape and the right one."""
    if missing:
        yield error("missing", f"It lacks {listed(missing)}, which would be left unfilled or refused", RESTORE)
    if extra:
        yield error(
            "extra",
            f"Its config leaves no place for {listed(extra)}, which would be dropped in silence or refused",
            "Restore the config key that calls for it; if there is none, remove what was never trained.",
        )
    if wrong:
        sizes = [f"{name} is {list(found)} and not {list(wanted)}" for name, (found, wanted) in wrong.items()]
        yield error("shape", f"Against its config, {listed(sizes)}", RESTORE)


@contextmanager
def reading_config() -> Iterator[None]:
    """Someone else's config can hold anything, and transformers raises many types for it."""
    try:
        yield
    except (DraftheadError, OSError):
        raise
    except Exception as found:
        reason = f"{found} is missing or unknown" if isinstance(found, KeyError) else " ".join(str(found).split())[:200]
        if isinstance(found, ValidationError):
            reason = f"{found.errors()[0]['loc'][0]}: {found.errors()[0]['msg']}"
        raise StateDictError(f"Its config describes no drafter ({reason or first_line(found)})", RESTORE) from None
