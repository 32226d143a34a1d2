"""Finding a capacity that nobody declared, from which calls are throttled. No I/O.

After a refusal the estimate drops to what was seen to work: the calls still in flight, or the rate that
was accepted. Halving would waste a quarter of the quota. It rests there, because every probe costs a
refusal. Then it climbs, by one step at first and then ever faster, in case the capacity has come back.

The constants were set against `bench/cases/auto.py`.
"""

import math

from fanjoin.dispatch.limits.history import MEMORY, Diagnosis, History, Sample

_FIRST_WINDOW = 8

# A rest lasts for this many calls, and for this many times as long as the provider stayed closed.
_REST_CALLS = 35
_REST_CLOSURES = 20

_RATE_MARGIN = 0.03
_RATE_STEP = 0.045
_CLIMB_KEPT = 0.85

_FIRST_HOLD = 0.1
_LONGEST_HOLD = 6.0
_LONG_CLOSURE = 3.0


class Capacity:
    def __init__(self) -> None:
        self._start_over()

    def _start_over(self) -> None:
        self.next_start = -math.inf
        self._history, self._diagnosis = History(), Diagnosis()
        self._window = _FIRST_WINDOW
        self._rate: float | None = None
        """Calls a second, once the cap seems to be on rate. Then the window does not count."""
        self._proven_rate, self._refused_rate = 0.0, math.inf

        self._refusals = self._refusals_in_a_row = 0
        self._refused_at = self._closed_at = self._rest_until = -math.inf
        self._rested = 0
        self._climbing_since: float | None = None
        self._climbed = 0.0
        """In calls that were accepted above the window, or in seconds at the higher rate."""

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
        seconds_a_step = 1 if self._diagnosis.at_new_height else max(4, 3 / self._rate)
        return self._rate * (1 + _RATE_STEP * self._climb(seconds_a_step))

    def started(self, now: float, level: int, *, in_demand: bool) -> Sample:
        self._history.add(start := Sample(now, self._refusals, level, in_demand or level + 1 >= self.window))
        gap = max(1 / self.rate, self._hold())
        self.next_start = max(self.next_start, now - min(gap / 10, 0.005)) + gap  # a late timer costs no rate
        return start

    def accepted(self, start: Sample, now: float) -> None:
        start.verdict = "accepted"
        if start.refusals_known != self._refusals:
            return
        if self._hold():
            self.next_start = min(self.next_start, self._history.last_start + 1 / self.rate)
        if self._refusals_in_a_row and now - self._closed_at > MEMORY + _LONGEST_HOLD:
            self._start_over()  # no quota stays shut for so long: that was an outage, and taught nothing
        self._refusals_in_a_row = 0
        if not start.in_demand:  # or the estimate would climb untested
            return
        self._rested += 1
        if self._climbing_since is not None:
            self._climbed += start.level >= self._window if self._rate is None else 1 / self.rate
        elif self._has_rested(now):
            self._climbing_since = now

    def throttled(self, start: Sample, now: float, in_flight: int, pause: float) -> None:
        window = self.window
        self._history.refuse(start)
        # A call that was sent before the last refusal was known brings no news.
        if start.refusals_known == self._refusals:
            self._note_refusal(start, now, in_flight)

        reopening = max(now + pause, self.next_start)
        on_rate = self._diagnosis.points_to_rate(so_far=self._rate is not None)
        self._rate = self._accepted_rate(reopening) if on_rate else None
        if in_flight or window < math.inf:
            self._window = int(min(window, in_flight or window))
        self._history.reopen(reopening, now)

        self._rest_until = reopening + min(_REST_CLOSURES * (now + pause - self._closed_at), MEMORY)
        self._rested, self._climbed = 0, 0
        self._climbing_since = reopening if self._diagnosis.at_new_height else None

    def _note_refusal(self, start: Sample, now: float, in_flight: int) -> None:
        if not self._refusals_in_a_row:
            self._closed_at, self._refused_rate, self._proven_rate = now, self.rate, 0
            if self._rate is not None and self._climbing_since is not None:
                # A rate that lasted through a rest still holds. The climb's was partly paid from savings.
                climb = self._history.rate_between((self._climbing_since + now) / 2, now)
                self._proven_rate = max(self._rate, climb * _CLIMB_KEPT)
        if not self._refusals_in_a_row or not in_flight:
            highest = self._history.highest_accepted(self._refusals)
            self._diagnosis.weigh(start.level, highest, pacing=self._rate is not None)
        self._refused_at = now
        self._refusals += 1
        self._refusals_in_a_row += 1
        self.next_start = max(self.next_start, start.time + self._hold())

    def _accepted_rate(self, until: float) -> float | None:
        if (rates := self._history.rates(until)) is None:
            return None
        since_refusal, last_minute = rates
        if until - self._closed_at > _LONG_CLOSURE:  # only a provider that counts whole minutes does that
            return min(last_minute, self._refused_rate) * (1 - _RATE_MARGIN)
        measured = min(max(since_refusal, last_minute / 2), self._refused_rate)
        return max(measured * (1 - _RATE_MARGIN), self._proven_rate)

    def _has_rested(self, now: float) -> bool:
        weight = max((now - self._refused_at) / MEMORY, 1)  # few calls count for more as a refusal grows old
        return now >= self._rest_until and self._rested * weight >= _REST_CALLS

    def _climb(self, step: float) -> float:
        return 0 if self._climbing_since is None else min(1 + self._climbed / step, 1000) ** 2

    def _hold(self) -> float:
        """While one refusal follows another, calls go ever further apart."""
        if (doublings := self._refusals_in_a_row - 2) < 0:
            return 0
        return min(max(_FIRST_HOLD, 1 / self.rate) * 2.0 ** min(doublings, 10), _LONGEST_HOLD)
