"""Where a value lies along a plot, in percent: so a plot fits any width, and its text keeps its size."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

_MOST_STEPS = 6


@dataclass(frozen=True)
class Axis:
    """A linear axis from zero, with round ticks."""

    ticks: tuple[float, ...]
    high: float

    @classmethod
    def covering(cls, values: Iterable[float], *, tight: bool = False) -> Self:
        """From zero to a round number or, if `tight`, to the largest value."""
        high = max(values, default=0) or 1
        decade = 10.0 ** math.floor(math.log10(high / _MOST_STEPS))
        step = next(decade * each for each in (1, 2, 5, 10, 20) if decade * each * _MOST_STEPS >= high)
        steps = (math.floor if tight else math.ceil)(round(high / step, 6))
        return cls(tuple(step * each for each in range(steps + 1)), high if tight else step * steps)

    def share(self, value: float) -> float:
        return value / self.high

    def at(self, value: float) -> str:
        return percent(self.share(value))


def percent(share: float) -> str:
    return f"{round(100 * share, 2):g}%"


def tick_label(value: float) -> str:
    for size, suffix in ((1e6, "M"), (1e3, "k")):
        if value >= 10 * size or (value >= size and value % size == 0):
            return f"{value / size:.3g}{suffix}"
    return f"{value:g}"
