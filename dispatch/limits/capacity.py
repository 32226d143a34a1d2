"""Finding a capacity that nobody declared, from which calls are throttled. No I/O.

After a refusal (a 429) the estimate drops to what was seen to work: the calls still in flight, or the rate
that was accepted. Halving would waste a quarter of the quota. The estimate stays there for a cooldown,
because every probe for more costs a refusal. Then it probes upwards, by one step at first and then ever
faster, in case the capacity has come back.

The constants were set against `bench/cases/auto.py`.
"""

import math

from fanjoin.dispatch.limits.history import HISTORY_SECONDS, CapClassifier, History, Sample

_FIRST_WINDOW = 8

# A cooldown lasts for this many calls, and for this many times as long as the provider kept refusing.
_COOLDOWN_CALLS = 35
_COOLDOWN_FACTOR = 20

_RATE_MARGIN = 0.03
_RATE_STEP = 0.045
_PROBE_RATE_KEPT = 0.85

_FIRST_BACKOFF = 0.1
_LONGEST_BACKOFF = 6.0
_LONG_THROTTLE = 3.0


class Capacity:
    """An estimate of what the provider allows: a `window` of calls in flight, or a `rate` a second."""

    def __init__(self) -> None:
        self._reset()

    def _reset(self) -> None:
        self.next_start = -math.inf
        self._history, self._classifier = History(), CapClassifier()
        self._window = _FIRST_WINDOW
        self._rate: float | None = None
        """Calls a second, once the cap seems to be on rate. While it is set, the window is not applied."""
        self._proven_rate, self._refused_rate = 0.0, math.inf

        self._refusals = self._refusals_in_a_row = 0
        self._refused_at = self._throttled_at = self._cooldown_until = -math.inf
        self._successes = 0
        self._probing_since: float | None = None
        self._probe_progress = 0.0
        """How far the probe has got: calls accepted above the window, or seconds at the higher rate."""

    @property
    def window(self) -> float:
        if self._rate is not None:
            return math.inf
        if not self._refusals:
            return self._window + self._successes  # slow start, as in TCP: it doubles each round
        return self._window + int(self._probe_steps(step=max(self._window / 4, 3)))

    @property
    def rate(self) -> float:
        if self._rate is None:
            return math.inf
        seconds_a_step = 1 if self._classifier.level_jumped else max(4, 3 / self._rate)
        return self._rate * (1 + _RATE_STEP * self._probe_steps(seconds_a_step))

    def started(self, now: float, level: int, *, in_demand: bool) -> Sample:
        self._history.add(sample := Sample(now, self._refusals, level, in_demand or level + 1 >= self.window))
        gap = max(1 / self.rate, self._backoff())
        # Count from when the call was due, so that a late timer does not lower the rate.
        self.next_start = max(self.next_start, now - min(gap / 10, 0.005)) + gap
        return sample

    def accepted(self, sample: Sample, now: float) -> None:
        sample.outcome = "accepted"
        if sample.refusals_known != self._refusals:
            return
        if self._backoff():
            self.next_start = min(self.next_start, self._history.last_start + 1 / self.rate)
        if self._refusals_in_a_row and now - self._throttled_at > HISTORY_SECONDS + _LONGEST_BACKOFF:
            # No quota refuses for so long, so this was an outage, which says nothing of the cap.
            self._reset()
        self._refusals_in_a_row = 0
        # A call that did not press on the limit is no evidence that it could be higher.
        if not sample.in_demand:
            return
        self._successes += 1
        if self._probing_since is not None:
            self._probe_progress += sample.level >= self._window if self._rate is None else 1 / self.rate
        elif self._has_cooled_down(now):
            self._probing_since = now

    def throttled(self, sample: Sample, now: float, in_flight: int, pause: float) -> None:
        window = self.window
        self._history.refuse(sample)
        # A call sent before the last refusal was known is part of the same overload, so count it once.
        if sample.refusals_known == self._refusals:
            self._note_refusal(sample, now, in_flight)

        reopening = max(now + pause, self.next_start)
        on_rate = self._classifier.points_to_rate(so_far=self._rate is not None)
        self._rate = self._accepted_rate(reopening) if on_rate else None
        if in_flight or window < math.inf:
            self._window = int(min(window, in_flight or window))
        self._history.reopen(reopening, now)

        self._cooldown_until = reopening + min(
            _COOLDOWN_FACTOR * (now + pause - self._throttled_at), HISTORY_SECONDS
        )
        self._successes, self._probe_progress = 0, 0
        self._probing_since = reopening if self._classifier.level_jumped else None

    def _note_refusal(self, sample: Sample, now: float, in_flight: int) -> None:
        if not self._refusals_in_a_row:
            self._throttled_at, self._refused_rate, self._proven_rate = now, self.rate, 0
            if self._rate is not None and self._probing_since is not None:
                # The rate that lasted through the cooldown is proven. The probe's rate is discounted, as part
                # of it came from the provider's burst allowance.
                probed = self._history.rate_between((self._probing_since + now) / 2, now)
                self._proven_rate = max(self._rate, probed * _PROBE_RATE_KEPT)
        if not self._refusals_in_a_row or not in_flight:
            highest = self._history.highest_accepted(self._refusals)
            self._classifier.observe(sample.level, highest, pacing=self._rate is not None)
        self._refused_at = now
        self._refusals += 1
        self._refusals_in_a_row += 1
        self.next_start = max(self.next_start, sample.time + self._backoff())

    def _accepted_rate(self, until: float) -> float | None:
        if (rates := self._history.rates(until)) is None:
            return None
        since_refusal, last_minute = rates
        # So long a refusal means that the provider counts whole minutes.
        if until - self._throttled_at > _LONG_THROTTLE:
            return min(last_minute, self._refused_rate) * (1 - _RATE_MARGIN)
        measured = min(max(since_refusal, last_minute / 2), self._refused_rate)
        return max(measured * (1 - _RATE_MARGIN), self._proven_rate)

    def _has_cooled_down(self, now: float) -> bool:
        weight = max(
            (now - self._refused_at) / HISTORY_SECONDS, 1
        )  # the older the refusal, the more each call counts, so that light traffic cools down too
        return now >= self._cooldown_until and self._successes * weight >= _COOLDOWN_CALLS

    def _probe_steps(self, step: float) -> float:
        return 0 if self._probing_since is None else min(1 + self._probe_progress / step, 1000) ** 2

    def _backoff(self) -> float:
        """The least gap between calls, which doubles while one refusal follows another."""
        if (doublings := self._refusals_in_a_row - 2) < 0:
            return 0
        return min(max(_FIRST_BACKOFF, 1 / self.rate) * 2.0 ** min(doublings, 10), _LONGEST_BACKOFF)
