"""An amount of text, as far as the arithmetic of a pass over it depends on it."""

from typing import NamedTuple


class Text(NamedTuple):
    """How much text a pass covers."""

    rows: float
    anchors: float
    length: float  # of the document that an average row lies in


def attention_flops(hidden_size: int, num_layers: int, text: Text) -> float:
    """Return what one token's attention costs in a forward pass. On average it attends to half of its document."""
    return 2 * hidden_size * num_layers * text.length
