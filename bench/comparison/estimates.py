"""Statistics of times, among which a run that failed counts as one that never ended.

They all go by rank, so such a run needs no invented time and none is left out.
"""

import math
import statistics
from collections.abc import Iterable, Sequence
from typing import NamedTuple

NEVER = math.inf
CONFIDENCE = 0.95


class Interval(NamedTuple):
    """A confidence interval."""

    low: float
    high: float
    confidence: float


def percentile(values: Iterable[float], rank: int) -> float:
    """The least of the values that `rank` percent of them do not exceed."""
    ordered = sorted(values)
    return ordered[max(math.ceil(len(ordered) * rank / 100), 1) - 1]


def ratio(before: float, after: float) -> float:
    """How many times faster `after` is. Two runs that failed are a tie."""
    if before == after:
        return 1
    return before / after if after else NEVER


def median_ratio(ratios: Iterable[float]) -> float:
    """The median, with a geometric midpoint so that swapping the two planners gives the reciprocal."""
    ordered = sorted(ratios)
    low, high = statistics.median_low(ordered), statistics.median_high(ordered)
    return 1 if (low, high) == (0, NEVER) else math.sqrt(low * high)


def interval_of_median(values: Sequence[float]) -> Interval | None:
    """The sign test's interval, which is exact for any distribution. Under six values cannot reach 95%."""
    ordered, count = sorted(values), len(values)
    if count < 2:
        return None

    # Each value falls below the median as a fair coin falls heads.
    outcomes, trimmed, ways, missing = 2**count, 0, 1, 2
    while True:
        ways = ways * (count - trimmed) // (trimmed + 1)
        if (missing + 2 * ways) / outcomes > 1 - CONFIDENCE:
            return Interval(ordered[trimmed], ordered[-1 - trimmed], min(1 - missing / outcomes, CONFIDENCE))
        trimmed, missing = trimmed + 1, missing + 2 * ways
