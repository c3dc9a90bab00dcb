"""How often `bench` says go. Only the servers are simulated: the stopping rule and the verdict are the real ones.

Run this file for the whole table of docs/results.md.
"""

import math
import random
from collections import Counter
from statistics import fmean

from drafthead.eval.bench.comparison import compare_sides
from drafthead.eval.bench.measurement import BenchWorkload, ChatPrompt, Repeat, SideMeasurement, TimedReply
from drafthead.eval.bench.runner import StoppingRule

TRIALS = 200
REQUESTS = 8  # in a repeat: the fewest that bench sends
TOKENS = 100
FIRST_TOKEN_SECONDS = 0.05
TOKEN_SECONDS = 0.01
WORKLOAD = BenchWorkload(prompts=[ChatPrompt(task="", messages=[{"role": "user", "content": "Hello"}])])
# A candidate's time to the first token and time per token, as multiples of the baseline's.
CANDIDATES = {
    "30% slower": (1, 1.3),
    "30% faster": (1, 1 / 1.3),
    "identical": (1, 1),
    "first token just beyond its margin, else 30% faster": (1.201, 1 / 1.3),
}


class SimulatedServer:
    """Both times scatter, each on its own: for a whole repeat together, and by as much again for each request."""

    def __init__(self, seed, scatter, time_factors=(1, 1)):
        self.random = random.Random(seed)
        self.scatter = scatter
        self.time_factors = time_factors
        self.loads = {concurrency: [] for concurrency in WORKLOAD.concurrency}

    def scattered(self, value):
        return value * math.exp(self.random.gauss(0, self.scatter))

    def repeat(self, concurrency):
        first = self.scattered(self.time_factors[0] * FIRST_TOKEN_SECONDS)
        rest = self.scattered(self.time_factors[1] * TOKEN_SECONDS * (TOKENS - 1))
        replies = []
        for _ in range(REQUESTS):
            start = self.scattered(first)
            end = start + self.scattered(rest)
            replies.append(TimedReply(prompt=0, text="Hi", chunks=(start, end), finished=end, tokens=TOKENS))
        return Repeat(replies=replies, seconds=sum(reply.finished for reply in replies) / concurrency)

    def take(self, repeats, loads):
        for concurrency in loads:
            while len(self.loads[concurrency]) < repeats:
                self.loads[concurrency].append(self.repeat(concurrency))
        return SideMeasurement(session="", url="", model=None, workload=WORKLOAD, loads=list(self.loads.values()))


def run(servers, **settings):
    """Measure the servers as the command does, and return the sides."""

    def take(repeats, loads):
        return {side: server.take(repeats, loads) for side, server in servers.items()}

    return StoppingRule(**settings).run(take, WORKLOAD)


def trial(candidate, scatter, number, in_turn=False):
    """Return the comparison of one run. `in_turn` saves the baseline first, as when only one server fits."""
    seed = f"{candidate} {scatter} {number}"
    baseline = {"baseline": SimulatedServer(f"{seed} baseline", scatter)}
    challenger = {"candidate": SimulatedServer(f"{seed} candidate", scatter, CANDIDATES[candidate])}
    if in_turn:
        return compare_sides(run(challenger, saved_sides=run(baseline)))
    return compare_sides(run(baseline | challenger))


def outcomes(candidate, scatter, in_turn=False):
    """Return how many trials had each outcome, and the mean number of repeats of a load."""
    counts = Counter()
    repeats = []
    for number in range(TRIALS):
        result = trial(candidate, scatter, number, in_turn)
        counts[result.outcome] += 1
        repeats += [load.repeats for load in result.loads]
    return counts, fmean(repeats)


if __name__ == "__main__":
    for name in CANDIDATES:
        for scatter in (0.03, 0.05, 0.10, 0.15):
            outcome_counts, mean_repeats = outcomes(name, scatter)
            print(f"{name}, scatter {scatter:.0%}: {dict(outcome_counts)}, {mean_repeats:.0f} repeats", flush=True)
