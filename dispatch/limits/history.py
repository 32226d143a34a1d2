"""The last minute's calls on a quota, and what they show of the provider's cap. No I/O."""

from collections import deque
from dataclasses import dataclass
from itertools import takewhile
from typing import Literal

HISTORY_SECONDS = 60.0  # seconds

_RATE_SAMPLE = 12  # calls
_CONTRADICTIONS = 3


@dataclass(eq=False, slots=True)
class Sample:
    """One call, with the load at the moment when it started."""

    time: float
    refusals_known: int
    level: int
    """The other calls in flight at that time, less those that were then refused."""
    in_demand: bool
    outcome: Literal["accepted", "refused"] | None = None


class History:
    """The calls that started in the last minute, and when calls could resume after each refusal."""

    def __init__(self) -> None:
        self._samples: deque[Sample] = deque()
        self._reopenings: deque[float] = deque()

    @property
    def last_start(self) -> float:
        return self._samples[-1].time

    def add(self, sample: Sample) -> None:
        while self._samples and self._samples[0].time < sample.time - HISTORY_SECONDS:
            self._samples.popleft()
        self._samples.append(sample)

    def refuse(self, sample: Sample) -> None:
        sample.outcome = "refused"
        for later in takewhile(lambda each: each is not sample, reversed(self._samples)):
            later.level = max(later.level - 1, 0)

    def reopen(self, time: float, now: float) -> None:
        """Note when calls can start again after a refusal."""
        while self._reopenings and self._reopenings[0] < now - HISTORY_SECONDS:
            self._reopenings.popleft()
        self._reopenings.append(time)

    def highest_accepted(self, refusals_known: int) -> int:
        """The most calls in flight that an accepted call met, since the last refusal."""
        recent = takewhile(lambda each: each.refusals_known == refusals_known, reversed(self._samples))
        return max((each.level for each in recent if each.outcome == "accepted"), default=-1)

    def rate_between(self, since: float, until: float) -> float:
        return sum(time >= since for time in self._unrefused()) / max(until - since, 0.001)

    def rates(self, until: float) -> tuple[float, float] | None:
        """The rate since an earlier refusal, and over the whole minute. `None` if there were too few calls.

        Between two refusals a provider admits only what its bucket refills, so that stretch shows its true
        rate, without any burst allowance.
        """
        if len(times := self._unrefused()) < _RATE_SAMPLE:
            return None
        earlier = (each for each in self._reopenings if times[0] <= each <= times[-_RATE_SAMPLE])
        minute = min(max(until - times[0], 0.001), HISTORY_SECONDS)
        return self.rate_between(max(earlier, default=times[0]), until), len(times) / minute

    def _unrefused(self) -> list[float]:
        return [sample.time for sample in self._samples if sample.outcome != "refused"]


class CapClassifier:
    """A guess at whether the provider caps calls in flight or their rate, which a 429 does not say.

    A cap on calls in flight always refuses at the same level, which is above every level that it has just
    accepted. Refusals that contradict this point to a cap on rate.
    """

    def __init__(self) -> None:
        self.level_jumped = False
        """The last refusal came well above the one before, so neither may be the real cap."""
        self._level: int | None = None
        self._contradictions = 0

    def points_to_rate(self, *, so_far: bool) -> bool:
        return self._contradictions >= (1 if so_far else _CONTRADICTIONS)

    def observe(self, level: int, highest_accepted: int, *, pacing: bool) -> None:
        last = self._level
        rose = level > 1 + 1.1 * (last or 0)
        moved = last is not None and (rose or level < last)
        if not level or level <= highest_accepted or moved:
            self._contradictions = min(self._contradictions + 1, _CONTRADICTIONS)
        elif not pacing or level == last != 1:
            self._contradictions = max(self._contradictions - 1, 0)
        self._level, self.level_jumped = level, rose and not pacing
