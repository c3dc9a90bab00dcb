"""Where a given answer ends: at the token that the target would have stopped at."""

from collections.abc import Container
from dataclasses import dataclass, replace
from itertools import takewhile


@dataclass(frozen=True)
class Ending:
    """It is found from the tokens that a template writes behind an answer: as the `last` message, and `earlier`."""

    ends: frozenset[int]  # an answer ends at the first of these
    token: int | None = None  # the one that the template ends such an answer with
    missing: tuple[int, ...] = ()  # the end of the turn, where the template only writes it before the next message
    surplus: tuple[int, ...] = ()  # what it writes in that place behind the last message

    @staticmethod
    def of(last: list[int], earlier: list[int], stops: frozenset[int], special: Container[int]) -> "Ending":
        """Return the ending of an ordinary answer."""
        shared = [token for token, _ in takewhile(lambda pair: pair[0] == pair[1], zip(last, earlier, strict=False))]
        if named := _through_first(shared, stops):
            return Ending(stops, named[-1])
        # In GLM's templates, the next message's role is the stop token.
        if missing := _through_first(earlier[len(shared) :], stops):
            return Ending(stops, missing[-1], tuple(missing), tuple(last[len(shared) :]))
        # A model's config may not name the token that ends its turns.
        unnamed = [token for token in shared if token in special][-1:]
        return Ending(stops.union(unnamed), unnamed[0]) if unnamed else Ending(stops)

    def for_calls(self, last: list[int], earlier: list[int], special: Container[int]) -> "Ending":
        """Return the ending of a tool call, where this is that of an ordinary answer."""
        if not earlier:  # the template takes no results
            return self
        # A call's own closing token may stand behind each of several calls, so it does not join `ends`.
        return replace(Ending.of(last, earlier, self.ends, special), ends=self.ends)

    def close(self, tokens: list[int]) -> list[int]:
        """Return an answer's tokens without what follows its end, or with the end that they lack."""
        tokens = _through_first(tokens, self.ends) or [*tokens[: len(tokens) - len(self.surplus)], *self.missing]
        if self.token is not None and self.token not in self.ends and self.token in tokens:
            return tokens[: len(tokens) - tokens[::-1].index(self.token)]
        return tokens


def _through_first(tokens: list[int], wanted: frozenset[int]) -> list[int]:
    """Return the tokens up to and with the first that is wanted, or none if there is no such token."""
    return tokens[: next((i + 1 for i, token in enumerate(tokens) if token in wanted), 0)]
