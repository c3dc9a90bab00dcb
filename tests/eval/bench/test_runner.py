"""The stopping rule and the verdict together, on simulated servers."""

import pytest

from drafthead.eval.bench.comparison import compare_sides
from support import bench_simulation
from support.bench_simulation import TRIALS, SimulatedServer


@pytest.mark.slow
@pytest.mark.parametrize("scatter", [0.03, 0.10, 0.15])
def test_a_candidate_30_percent_slower_gets_no_go(scatter):
    counts, _ = bench_simulation.outcomes("30% slower", scatter)
    assert counts["go"] <= 0.01 * TRIALS
    assert counts["no-go"] >= 0.9 * TRIALS


@pytest.mark.slow
@pytest.mark.parametrize("scatter", [0.03, 0.10])
def test_a_candidate_30_percent_faster_gets_a_go(scatter):
    counts, _ = bench_simulation.outcomes("30% faster", scatter)
    assert counts["go"] >= 0.9 * TRIALS


def repeats_of(side):
    return [len(load) for load in side.loads]


class NoisyAtPeak(SimulatedServer):
    def repeat(self, concurrency):
        self.scatter = 0.3 if concurrency == 32 else 0.001
        return super().repeat(concurrency)


def test_only_a_load_that_cannot_tell_gets_more_repeats_up_to_the_limit():
    sides = bench_simulation.run({"baseline": NoisyAtPeak(1, 0), "candidate": NoisyAtPeak(2, 0)}, max_repeats=20)
    assert repeats_of(sides["baseline"]) == repeats_of(sides["candidate"]) == [6, 6, 20]
    assert compare_sides(sides).outcome == "inconclusive"


def test_a_no_go_at_one_load_ends_the_run():
    sides = bench_simulation.run({"baseline": NoisyAtPeak(1, 0), "candidate": NoisyAtPeak(2, 0, time_factors=(1, 1.1))})
    assert repeats_of(sides["candidate"]) == [6, 6, 6]
    assert compare_sides(sides).outcome == "no-go"


def test_a_side_that_is_saved_alone_takes_enough_repeats_for_a_later_go():
    assert repeats_of(bench_simulation.run({"baseline": NoisyAtPeak(1, 0)})["baseline"]) == [6, 6, 48]
    results = [bench_simulation.trial("30% faster", 0.05, number, in_turn=True) for number in range(10)]
    assert all(result.passed for result in results)
