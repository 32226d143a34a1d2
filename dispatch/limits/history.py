"""The recent calls on a quota, from which its capacity is estimated. No I/O."""

import math
from bisect import bisect_left
from dataclasses import dataclass

MINUTE = 60.0

_KEPT_SECONDS = 2.5 * MINUTE  # the longest spell that can teach anything, and the minute before it
_LEVEL_CALLS = 6


@dataclass(eq=False, slots=True)
class Sample:
    """One call, with the load at the moment when it started."""

    time: float
    refusals_known: int
    level: int
    """The other calls in flight at that time, less those that were then refused."""
    in_demand: bool


class History:
    """The calls of the last few minutes that were not refused, oldest first."""

    def __init__(self) -> None:
        self._samples: list[Sample] = []

    def add(self, sample: Sample) -> None:
        if self.age(sample.time) > _KEPT_SECONDS + MINUTE:  # in batches, as each deletion moves the list
            del self._samples[: self._index(sample.time - _KEPT_SECONDS)]
        self._samples.append(sample)

    def refuse(self, sample: Sample) -> None:
        if sample in (later := self._samples[(start := self._index(sample.time)) :]):
            del self._samples[place := start + later.index(sample)]
            for each in self._samples[place:]:
                each.level = max(each.level - 1, 0)

    def count(self, since: float, until: float) -> int:
        return self._index(until) - self._index(since)

    def rate(self, since: float, until: float) -> float:
        """Calls a second. It counts at least one call and one second, and so is never zero or infinite."""
        return max(self.count(since, until), 1) / max(min(until - since, self.age(until)), 1)

    def age(self, now: float) -> float:
        """Seconds since the oldest call, and at least one."""
        return max(now - self._samples[0].time, 1) if self._samples else 1

    def time_of_last(self, calls: int) -> float:
        """When the earliest of the last `calls` started."""
        return self._samples[-calls].time if calls <= len(self._samples) else -math.inf

    def highest_level(self, since: float, until: float) -> int:
        """Over that stretch, or over the last few calls if it had fewer."""
        end = self._index(until)
        start = max(min(self._index(since), end - _LEVEL_CALLS), 0)
        return max((each.level for each in self._samples[start:end]), default=0)

    def _index(self, time: float) -> int:
        return bisect_left(self._samples, time, key=lambda each: each.time)
