"""Random arrivals that are neither lucky nor unlucky.

Most of a p95's waiting comes from a few bursts. At three quarters of a limit, the p95 of 300 runs therefore
differs by about 10% from one draw of their arrivals to the next, and replaying enough runs to average that
out would take minutes. A queue with a single server costs almost nothing to compute, and suffers from the
same bursts. So many draws are put through that, and the one nearest to their joint p95 is replayed.
"""

import random
from collections.abc import Iterator, Mapping, Sequence

from fanjoin.bench.comparison.estimates import percentile
from fanjoin.bench.tuning.script import Script

Arrivals = list[tuple[float, Script]]

_DRAWS = 60


def typical_arrivals(
    unlimited: Mapping[Script, float],
    cost: Mapping[Script, float],
    periods: Sequence[tuple[int, float]],
    rng: random.Random,
) -> Arrivals:
    """Poisson arrivals, with an exact number in each period.

    Args:
        unlimited: The seconds that each script takes under no limits, from the shortest to the longest.
        cost: The seconds for which each would take up the whole of the scarcest limit.
        periods: For each in turn, its number of runs and the moment at which it ends. Only the last counts.
    """
    picks = [(pick_evenly(list(unlimited), count), end) for count, end in periods]
    draws = [_draw(picks, rng) for _ in range(_DRAWS)]
    times = [list(_in_one_queue(draw, unlimited, cost))[-periods[-1][0] :] for draw in draws]
    joint = percentile((seconds for each in times for seconds in each), 95)
    return draws[min(range(_DRAWS), key=lambda index: abs(percentile(times[index], 95) - joint))]


def pick_evenly(scripts: Sequence[Script], count: int) -> list[Script]:
    """From the first to the last, so that percentiles do not depend on luck."""
    return [scripts[int((index + 0.5) * len(scripts) / count)] for index in range(count)]


def _draw(picks: Sequence[tuple[list[Script], float]], rng: random.Random) -> Arrivals:
    arrivals: Arrivals = []
    start = 0.0
    for scripts, end in picks:
        moments = sorted(rng.uniform(start, end) for _ in scripts)
        arrivals += zip(moments, rng.sample(scripts, len(scripts)), strict=True)
        start = end
    return arrivals


def _in_one_queue(
    arrivals: Arrivals, unlimited: Mapping[Script, float], cost: Mapping[Script, float]
) -> Iterator[float]:
    free_at = 0.0
    for moment, script in arrivals:
        free_at = max(free_at, moment)
        yield free_at - moment + unlimited[script]
        free_at += cost[script]
