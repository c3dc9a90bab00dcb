"""End an answer from a source at the token that the target would have stopped at."""

from collections.abc import Container
from dataclasses import dataclass, replace
from typing import NamedTuple


class ClosingTokens(NamedTuple):
    """The tokens that a template writes behind an answer."""

    as_last: list[int]  # when the answer is the last message
    before_next: list[int]  # when the chat goes on, up to the next message's content


@dataclass(frozen=True)
class Ending:
    """How one kind of answer ends under a template: an ordinary one, or a tool call."""

    stop_tokens: frozenset[int]  # an answer ends at the first of these
    end_token: int | None = None  # the one that the template ends such an answer with
    missing: tuple[int, ...] = ()  # the end of the turn, where the template only writes it before the next message
    surplus: tuple[int, ...] = ()  # what the template writes in its place behind the last message

    @staticmethod
    def of(closing: ClosingTokens, stop_tokens: frozenset[int], special_tokens: Container[int]) -> "Ending":
        """Return the ending of an ordinary answer."""
        shared = _common_prefix(closing.as_last, closing.before_next)
        if through_stop := _through_first(shared, stop_tokens):
            return Ending(stop_tokens, end_token=through_stop[-1])
        # In GLM's templates, the next message's role is the stop token.
        if missing := _through_first(closing.before_next[len(shared) :], stop_tokens):
            surplus = closing.as_last[len(shared) :]
            return Ending(stop_tokens, end_token=missing[-1], missing=tuple(missing), surplus=tuple(surplus))
        # A model's config may not name the token that ends its turns.
        if special := [token for token in shared if token in special_tokens]:
            return Ending(stop_tokens | {special[-1]}, end_token=special[-1])
        return Ending(stop_tokens)

    def for_calls(self, closing: ClosingTokens, special_tokens: Container[int]) -> "Ending":
        """Return the ending of a tool call, where this is that of an ordinary answer."""
        if not closing.before_next:  # the template takes no results
            return self
        # A call's own end token may stand behind each of several calls, so it does not join the stop tokens.
        return replace(Ending.of(closing, self.stop_tokens, special_tokens), stop_tokens=self.stop_tokens)

    def close(self, tokens: list[int]) -> list[int]:
        """Return an answer's tokens without what follows its end, or with the end that they lack."""
        closed = _through_first(tokens, self.stop_tokens)
        if not closed:
            closed = [*tokens[: len(tokens) - len(self.surplus)], *self.missing]
        if self.end_token is not None and self.end_token not in self.stop_tokens and self.end_token in closed:
            num_behind_last_end = closed[::-1].index(self.end_token)
            return closed[: len(closed) - num_behind_last_end]
        return closed


def _common_prefix(first: list[int], second: list[int]) -> list[int]:
    prefix = []
    for token, other_token in zip(first, second, strict=False):
        if token != other_token:
            break
        prefix.append(token)
    return prefix


def _through_first(tokens: list[int], wanted: frozenset[int]) -> list[int]:
    """Return the tokens up to and with the first that is wanted, or none if there is no such token."""
    for index, token in enumerate(tokens):
        if token in wanted:
            return tokens[: index + 1]
    return []
