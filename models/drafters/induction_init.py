"""Start an EAGLE-3's attention as a lookup: find the newest two tokens earlier on, and draw what followed them.

Replies repeat themselves and their prompts, and from random weights it takes much data to learn this. A row's input is
[embedding of the next token, hidden state of its own token]. Each token has a short code. The first dimensions of the
hidden state hold the codes of the row's own token and of the one before, as far as the taps tell them.

A value is the code of the row's next token. The heads come in teams of three:

- An *induction* head matches a query's (next token, own token) with a key's (own token, token before), in the
  dimensions that RoPE hardly turns. So it draws the token that followed the match.
- A *self* head draws the newest token, which has no other way into the layer. Its query and all keys are a constant in
  the dimensions that RoPE turns fastest, which scores highest at the same position.
- A *previous* head has that query turned back by one position. It takes out of the stream what the self head put in at
  the depth before.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from drafthead.models.drafters.attention import Attention

SLOW_SHARE = 3 / 4  # of a head's dimensions, which hardly turn under the layer's RoPE and so match at any distance
MAX_HIDDEN_SHARE = 1 / 6  # of the hidden state, that holds codes
INDUCTION_SHARPNESS = 3.9  # the standard deviation of the score of a key that does not match
CONSTANT_SCORE = 9.0  # what each of the constant's dimensions adds to the score of the same position
CONSTANT_TURN = 0.02  # the least radians per position of those dimensions
MIN_CONSTANT_DIMENSIONS = 7  # with fewer, all of them come round to the same angle somewhere in a long text
# The self head also matches the token, as not every embedding has a constant part. This is for each dimension.
SAME_TOKEN_SCORE = 0.5


class Team(NamedTuple):
    """The query heads that draw the same part of a code."""

    induction: int
    self: int
    previous: int


TEAM_SIZE = len(Team._fields)


@dataclass(frozen=True)
class Lookup:
    """The heads and the dimensions that the lookup takes of one layer's attention."""

    attention: Attention

    @property
    def hidden_size(self) -> int:
        """The width of the hidden state, and of an embedding."""
        return self.attention.o_proj.out_features

    @property
    def match_size(self) -> int:
        """The dimensions of the hidden state that hold codes, which is also the width of a match. It is even."""
        return 2 * int(min(SLOW_SHARE * self.attention.head_size, MAX_HIDDEN_SHARE * self.hidden_size) / 2)

    @property
    def earlier_size(self) -> int:
        """How many of those are for the token before. The taps tell less of that than of a row's own."""
        return self.match_size // 3

    @property
    def own_size(self) -> int:
        """How many are for the row's own token."""
        return self.match_size - self.earlier_size

    @property
    def teams(self) -> list[Team]:
        """The teams. No two of them share a key-value head."""
        num_heads = self.attention.q_proj.out_features // self.attention.head_size
        stride = math.ceil(TEAM_SIZE / self._group_size) * self._group_size
        return [Team(*range(first, first + TEAM_SIZE)) for first in range(0, num_heads - TEAM_SIZE + 1, stride)]

    @property
    def fits(self) -> bool:
        """Whether the layer is large enough to hold a lookup."""
        return bool(self.teams and self.earlier_size)

    @property
    def code_size(self) -> int:
        """The width of a token's whole code, of which each team draws a part."""
        return len(self.teams) * self.attention.head_size

    @property
    def drawn_size(self) -> int:
        """The width of all that the teams draw."""
        return TEAM_SIZE * self.code_size

    def wire(self, encoder: Tensor, to_constant: Tensor, code_scale: float) -> None:
        """Set the teams' queries, keys and values.

        `encoder` [code size, hidden] gives a normed embedding's code, and `to_constant` [1, hidden] gives about 1 for
        any. The codes in a normed hidden state are `code_scale` times as large.
        """
        attention = self.attention
        head_size = attention.head_size
        hidden_size = self.hidden_size
        projections = (attention.q_proj, attention.k_proj, attention.v_proj)
        queries, keys, values = (projection.weight.view(-1, head_size, 2 * hidden_size) for projection in projections)

        # RoPE turns the dimensions i and i + half together, and the first ones fastest.
        half = head_size // 2
        num_fast = half - self.match_size // 2
        turns = attention.rotary.inv_freq[:num_fast, None]
        num_constant = min(num_fast, max(MIN_CONSTANT_DIMENSIONS, int((turns > CONSTANT_TURN).sum())))
        middle = [*range(num_constant, num_fast), *range(half + num_constant, half + num_fast)]
        slow = [*range(num_fast, half), *range(half + num_fast, head_size)]

        constant = to_constant * _scale(CONSTANT_SCORE, head_size)
        same_position = encoder.new_zeros(head_size, hidden_size)
        same_position[:num_constant] = constant
        same_position[middle] = encoder[: len(middle)] * _scale(SAME_TOKEN_SCORE, head_size)
        position_before = torch.zeros_like(same_position)
        position_before[:num_constant] = constant * turns[:num_constant].cos()
        position_before[half : half + num_constant] = -constant * turns[:num_constant].sin()
        slow_scale = _scale(INDUCTION_SHARPNESS / math.sqrt(len(slow)), head_size)
        from_hidden = torch.eye(self.match_size, hidden_size, device=encoder.device) * slow_scale / code_scale

        for index, team in enumerate(self.teams):
            queries[list(team)] = 0
            queries[team.induction, slow[: self.own_size], :hidden_size] = encoder[: self.own_size] * slow_scale
            queries[team.induction, slow[self.own_size :], hidden_size:] = from_hidden[: self.earlier_size]
            queries[team.self, :, :hidden_size] = same_position
            queries[team.previous, :, :hidden_size] = position_before
            for key_head in {head // self._group_size for head in team}:
                keys[key_head] = 0
                keys[key_head, :, :hidden_size] = same_position
                keys[key_head, slow, hidden_size:] = from_hidden
                values[key_head] = 0
                values[key_head, :, :hidden_size] = encoder[index :: len(self.teams)]

    def drawn(self, heads: Tensor) -> Tensor:
        """Pick [n, drawn size] from all heads' outputs [n, heads * head size]: a whole code for each role in turn."""
        return torch.unflatten(heads, 1, (-1, self.attention.head_size))[:, self._heads_by_role].mT.flatten(1)

    def set_outputs(self, weight: Tensor) -> None:
        """Make the attention's output this linear map [hidden, drawn size] of what is `drawn`, and nothing else."""
        outputs = self.attention.o_proj.weight.view(self.hidden_size, -1, self.attention.head_size)
        outputs.zero_()
        outputs[:, self._heads_by_role] = weight.unflatten(1, (TEAM_SIZE, self.attention.head_size, -1)).mT

    def code_update(self) -> Tensor:
        """Return the outputs by which the newest token's code takes the place of the row's own, for the next depth."""
        update = self.attention.o_proj.weight.new_zeros(self.hidden_size, self.drawn_size)
        _, from_self, from_previous = update[: self.own_size].chunk(TEAM_SIZE, dim=1)
        from_self.diagonal().fill_(1)
        from_previous.diagonal().fill_(-1)
        return update

    @property
    def _group_size(self) -> int:
        return self.attention.q_proj.out_features // self.attention.k_proj.out_features

    @property
    def _heads_by_role(self) -> Tensor:
        return torch.tensor(self.teams, device=self.attention.o_proj.weight.device).T


def _scale(score: float, head_size: int) -> float:
    """Return the factor on both a query and a key with which a dimension that is 1 in both adds this score."""
    return math.sqrt(score * math.sqrt(head_size))
