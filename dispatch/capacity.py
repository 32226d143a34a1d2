"""Finding a capacity that nobody declared, from which calls are throttled. No I/O.

A provider may cap the calls in flight or their rate, and a 429 does not say which. A cap on calls in
flight refuses at one level, above all that it has just accepted. Refusals that contradict this point to
a cap on rate.

Either way the estimate drops to what was seen to work: the calls still in flight, or the rate that was
accepted. Halving would waste a quarter of the quota. It rests there, because every probe costs a
refusal. Then it climbs, by one step at first and then ever faster, in case the capacity has come back.
"""

import math
from collections import deque
from dataclasses import dataclass
from itertools import takewhile
from typing import Literal

_FIRST_WINDOW = 8
_CONTRADICTIONS = 3

# A rest lasts for this many calls, and for this many times as long as the provider stayed closed.
_REST_CALLS = 35
_REST_PAUSES = 20

_RATE_MARGIN = 0.03
_CLIMB_KEPT = 0.85
_RATE_SAMPLE = 12  # calls
_MEMORY = 60.0  # seconds

_FIRST_HOLD = 0.1
_LONGEST_HOLD = 6.0
_LONG_CLOSURE = 3.0


@dataclass(eq=False, slots=True)
class Start:
    time: float
    refusals_known: int
    level: int
    """The other calls in flight at that time, less those that were then refused."""
    in_demand: bool
    verdict: Literal["accepted", "refused"] | None = None


class Capacity:
    def __init__(self) -> None:
        self._start_over()

    def _start_over(self) -> None:
        self.next_start = -math.inf
        self._window = _FIRST_WINDOW
        self._rate: float | None = None
        """Calls a second, once the cap seems to be on rate. Then the window does not count."""
        self._contradictions = 0
        self._starts: deque[Start] = deque()
        self._reopenings: deque[float] = deque()
        """When calls could start again after each refusal."""
        self._refused_at = self._closed_at = self._rest_until = -math.inf
        self._refused_level = self._refusals = self._refusals_in_a_row = 0
        self._rate_bounds = (0.0, math.inf)
        self._unsure = False
        """The last refusal came at a new level, so the estimate climbs on without a rest."""
        self._rested = 0
        self._climbed = 0.0
        """In calls that were accepted above the window, or in seconds at the higher rate."""
        self._climbing_since: float | None = None

    @property
    def window(self) -> float:
        if self._rate is not None:
            return math.inf
        if not self._refusals:
            return self._window + self._rested  # it doubles with every round of calls
        return self._window + int(self._climb(step=max(self._window / 4, 3)))

    @property
    def rate(self) -> float:
        if self._rate is None:
            return math.inf
        return self._rate * (
            1 + 1.5 * _RATE_MARGIN * self._climb(step=1 if self._unsure else max(4, 3 / self._rate))
        )

    def started(self, now: float, level: int, *, in_demand: bool) -> Start:
        while self._starts and self._starts[0].time < now - _MEMORY:
            self._starts.popleft()
        self._starts.append(start := Start(now, self._refusals, level, in_demand or level + 1 >= self.window))
        gap = max(1 / self.rate, self._hold())
        self.next_start = max(self.next_start, now - min(gap / 10, 0.005)) + gap  # a late timer costs no rate
        return start

    def accepted(self, start: Start, now: float) -> None:
        start.verdict = "accepted"
        if start.refusals_known < self._refusals:
            return
        if self._hold():
            self.next_start = min(self.next_start, self._starts[-1].time + 1 / self.rate)
        if self._refusals_in_a_row and now - self._closed_at > _MEMORY + _LONGEST_HOLD:
            self._start_over()  # no quota stays shut for so long: that was an outage, and taught nothing
        self._refusals_in_a_row = 0
        if not start.in_demand:  # or the estimate would climb untested
            return
        self._rested += 1
        if self._climbing_since is not None:
            self._climbed += start.level >= self._window if self._rate is None else 1 / self.rate
        elif self._has_rested(now):
            self._climbing_since = now

    def throttled(self, start: Start, now: float, in_flight: int, pause: float) -> None:
        start.verdict, window = "refused", self.window
        for later in takewhile(lambda each: each is not start, reversed(self._starts)):
            later.level = max(later.level - 1, 0)
        if (
            start.refusals_known == self._refusals
        ):  # or it was sent before the last refusal was known, and is no news
            if not self._refusals_in_a_row:
                self._closed_at, self._rate_bounds = now, (self._proven_rate(now), self.rate)
            if not self._refusals_in_a_row or not in_flight:
                self._weigh(start)
            self._refused_at = now
            self._refusals += 1
            self._refusals_in_a_row += 1
            self.next_start = max(self.next_start, start.time + self._hold())

        reopening = max(now + pause, self.next_start)
        on_rate = self._contradictions >= (_CONTRADICTIONS if self._rate is None else 1)
        self._rate = self._accepted_rate(reopening) if on_rate else None
        if in_flight or window < math.inf:
            self._window = int(min(window, in_flight or window))
        while self._reopenings and self._reopenings[0] < now - _MEMORY:
            self._reopenings.popleft()
        self._reopenings.append(reopening)
        self._rest_until = reopening + min(
            _REST_PAUSES * (max(now + pause, self._closed_at) - self._closed_at), _MEMORY
        )
        self._rested, self._climbed, self._climbing_since = 0, 0, reopening if self._unsure else None

    def _has_rested(self, now: float) -> bool:
        # Few calls count for more as the last refusal grows old.
        return (
            now >= self._rest_until
            and self._rested * max((now - self._refused_at) / _MEMORY, 1) >= _REST_CALLS
        )

    def _climb(self, step: float) -> float:
        return 0 if self._climbing_since is None else min(1 + self._climbed / step, 1000) ** 2

    def _hold(self) -> float:
        """While one refusal follows another, calls go ever further apart."""
        if self._refusals_in_a_row < 2:
            return 0
        return float(
            min(max(_FIRST_HOLD, 1 / self.rate) * 2 ** min(self._refusals_in_a_row - 2, 10), _LONGEST_HOLD)
        )

    def _weigh(self, refused: Start) -> None:
        recent = takewhile(lambda each: each.refusals_known == self._refusals, reversed(self._starts))
        highest = max((each.level for each in recent if each.verdict == "accepted"), default=-1)
        rose = refused.level > 1 + 1.1 * self._refused_level
        self._unsure = rose and self._rate is None
        if (
            not refused.level
            or refused.level <= highest
            or refused.level < self._refused_level
            or (rose and self._refusals)
        ):
            self._contradictions = min(self._contradictions + 1, _CONTRADICTIONS)
        elif self._rate is None or refused.level == self._refused_level > 1:
            self._contradictions = max(self._contradictions - 1, 0)
        self._refused_level = refused.level

    def _proven_rate(self, now: float) -> float:
        """A rate that lasted through a rest still holds. The climb's was partly paid for by savings."""
        if self._rate is None or (since := self._climbing_since) is None:
            return 0
        return max(self._rate, self._rate_between((since + now) / 2, now) * _CLIMB_KEPT)

    def _accepted_rate(self, until: float) -> float | None:
        """Between two refusals a provider admits just what it refills, whatever it had saved up before."""
        times = [start.time for start in self._starts if start.verdict != "refused"]
        if len(times) < _RATE_SAMPLE:
            return None
        since = max(
            (each for each in self._reopenings if times[0] <= each <= times[-_RATE_SAMPLE]), default=times[0]
        )
        proven, refused = self._rate_bounds
        last_minute = len(times) / min(max(until - times[0], 0.001), _MEMORY)
        if until - self._closed_at > _LONG_CLOSURE:  # only a provider that counts whole minutes does that
            return min(last_minute, refused) * (1 - _RATE_MARGIN)
        measured = max(self._rate_between(since, until), last_minute / 2)
        return max(min(measured, refused) * (1 - _RATE_MARGIN), proven)

    def _rate_between(self, since: float, until: float) -> float:
        count = sum(start.time >= since and start.verdict != "refused" for start in self._starts)
        return count / max(until - since, 0.001)
