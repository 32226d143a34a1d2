"""Finding a capacity that nobody declared, from which calls are throttled. No I/O.

A refusal (a 429) does not say which cap was met, or whether any was. So refusals are grouped into spells,
and nothing is learnt from a spell until a trial call has got through and its length is known.

- A short spell marks the edge of a cap. A cap on calls in flight refuses at the same level each time, above
  any that it has just accepted, and gets a window of that size. Otherwise calls are paced, at about the rate
  that was accepted. Halving the limit, as TCP does, would waste a quarter of the quota.
- A long spell is taken for an outage, and the limit stays as it was. The exceptions are a spell that ends
  just as earlier calls become a minute old, and one that soon follows another: those show a counted quota.

A limit that is only a guess, or has just fallen, is raised at once in search of the edge. A confirmed one is
held for a cooldown, because every probe costs a refusal, and then raised by a small step and ever faster.

The constants were set against simulated providers like those of `bench/cases/auto.py`.
"""

import math
from dataclasses import dataclass
from typing import Literal

from fanjoin.dispatch.limits.history import MINUTE, History, Sample

_FIRST_WINDOW = 8
_SMALL_WINDOW = 3
_BUSY_MINUTE = 12  # calls

# A cooldown lasts for this many calls for each refusal, and this many times as long as the spell.
_WINDOW_COOLDOWN_CALLS = 36
_COOLDOWN_CALLS = 42
_MOST_COOLDOWN_CALLS = 45
_COOLDOWN_FACTOR = 20

# Shares of a rate.
_MARGIN = 0.97
_LEAST_CUT, _DEEPEST_CUT = 0.95, 0.4
_PROBE_KEPT, _GAIN_KEPT = 0.87, 0.25
_FALLEN = 0.8
_CATCH_UP = 1.1  # the pace within a counted minute, so that a stall can be made up
_RATE_STEP = 0.014

# Seconds.
_FIRST_BACKOFF, _LONGEST_BACKOFF = 1.0, 8.0
_LONG_SPELL = 2.5
_RECENT = 10.0
_SLOW_GAP = 2.0


@dataclass(slots=True)
class _Spell:
    """Refusals with no accepted call between them."""

    first: Sample
    window: float
    rate: float
    calls: int
    """Those of the minute before it."""
    refusals: int = 0
    closed_until: float = 0
    """The last time at which the provider is known to refuse."""
    trial: Sample | None = None
    grace: float = 0
    """A trial that is not refused in this many seconds has got through. Its reply may take far longer."""


class Capacity:
    """An estimate of what the provider allows: a `window` of calls in flight, or a `rate` a second."""

    def __init__(self) -> None:
        self.next_start = -math.inf
        self._history = History()
        self._kind: Literal["window", "rate", "minute"] = "window"
        """With "minute", calls are paced and also counted over each minute."""
        self._limit: float = _FIRST_WINDOW
        self._proven_rate = 0.0

        self._spell: _Spell | None = None
        self._refusals, self._refused_levels = 0, (0, 0)
        self._repeats = 0
        """Rises, up to 3, with each spell that fits a cap on calls in flight, and falls with each other."""
        self._reopened_at = self._outage_ended_at = -math.inf

        self._searching = True
        self._cooldown_calls = self._cooldown_until = -math.inf
        self._progress = 0.0
        """The calls since the limit began to rise."""
        self._throughput = math.inf

    @property
    def window(self) -> float:
        if (spell := self._spell) and (self._repeats >= 2 or spell.refusals > 1):
            return min(spell.window, spell.first.level or math.inf)
        if self._kind != "window":
            return math.inf
        if self._searching or not self._progress:
            return self._limit + int(self._progress)  # slow start, as in TCP: it doubles each round
        return self._limit + int((1 + self._progress / max(self._limit / 4, 3)) ** 2)

    @property
    def rate(self) -> float:
        if self._kind == "window":
            return math.inf
        if self._searching or not self._progress:
            return self._limit * (1 + self._progress / max(2 * self._limit, 10)) ** 2
        steps = self._progress / max(3 * self._limit, 2)  # one in three seconds, or in two calls
        return self._limit * (1 + _RATE_STEP * (1 + steps) ** 2)

    def started(self, now: float, level: int, *, in_demand: bool) -> Sample:
        self._end_spell_by(now)
        if self._kind != "window" and not self._spell and (in_demand or now < self.next_start + 0.01):
            self._advance(now)
        self._history.add(sample := Sample(now, self._refusals, level, in_demand or level + 1 >= self.window))
        gap = self._gap()
        if (spell := self._spell) and not spell.trial:
            spell.trial = sample
            if spell.refusals > 1:
                gap = max(gap, 1.2 * spell.grace)
        # Count from when the call was due, so that a late timer does not lower the rate.
        self.next_start = max(self.next_start, now - min(gap / 10, 0.005)) + gap
        if self._kind == "minute":
            allowed = round((self._limit if spell else self.rate) * MINUTE / _MARGIN)
            self._keep_minute_within(max(allowed, spell.calls if spell else 0))
        return sample

    def accepted(self, sample: Sample, now: float) -> None:
        self._end_spell_by(math.inf if self._spell and self._spell.trial is sample else now)
        is_current = not self._spell and sample.time >= self._reopened_at
        # A call that did not press on the limit is no evidence that it could be higher.
        if self._kind == "window" and sample.in_demand and is_current:
            self._advance(now)

    def throttled(self, sample: Sample, now: float, in_flight: int, pause: float) -> None:
        self._history.refuse(sample)
        if self._spell and sample.time <= (first := self._spell.first).time:  # refusals may come out of order
            first.level = min(first.level, sample.level)
        # A call sent before the last refusal was known is part of the same overload, so count it once.
        if sample.refusals_known != self._refusals:
            return
        self._refusals += 1
        if 0 < in_flight < sample.level / 2:
            sample.level = in_flight  # the rest never reached the provider, as when they wait for Redis
        if (spell := self._spell) is None:
            calls = self._history.count(sample.time - MINUTE, now)
            spell = self._spell = _Spell(sample, self.window, self.rate, calls)
            self.next_start = sample.time + 0.5 / spell.rate  # a refused call took nothing from the quota
            if self._kind == "window" and self._repeats < 2 and sample.level:
                # If a trial at the same level then gets through, the cap is on rate.
                self.next_start = now + _FIRST_BACKOFF
            may_be_full = calls > 0.9 * MINUTE * self._limit or self._outage_ended_at > now - MINUTE
            if self._kind == "minute" and may_be_full:
                self._keep_minute_within(calls)
        else:
            backoff = max(_FIRST_BACKOFF, 1 / spell.rate, now - spell.first.time)
            self.next_start = now + min(backoff, _LONGEST_BACKOFF / 2 if pause else _LONGEST_BACKOFF)
        spell.refusals += 1
        spell.trial, spell.grace = None, 2 * (now - sample.time) + (0.01 if spell.refusals < 3 else 0.5)
        spell.closed_until = sample.time + max(pause - 1, 0)  # Retry-After is rounded up to a second

    def _gap(self) -> float:
        if self._kind != "window":
            if self._spell:
                return 1 / min(self._limit, self.rate * _PROBE_KEPT)
            return 1 / self.rate / (_CATCH_UP if self._kind == "minute" else 1)
        # Calls that test a doubtful window are spaced. A cap on rate would refuse a clump at the same level
        # each time, and so pass for a cap on calls in flight.
        if self._repeats > 2 and self._limit > _SMALL_WINDOW:
            return 0
        if self._spell:
            return 1 / self._history.rate(self._spell.first.time - _RECENT, self._spell.closed_until)
        if self._searching or not self._progress:
            return 0
        return 0.8 * (self._limit + 1) / self.window / self._throughput

    def _keep_minute_within(self, calls: int) -> None:
        self.next_start = max(self.next_start, self._history.time_of_last(max(calls, 1)) + MINUTE)

    def _advance(self, now: float) -> None:
        """Count a call that pressed on the limit towards the end of the cooldown, or the next step up."""
        # Sparse calls count as several, so that a low limit or light traffic also recovers.
        calls = max(1 / self.rate / _SLOW_GAP, 1)
        self._cooldown_calls -= calls * max((now - self._reopened_at) / (2 * MINUTE), 1)
        if not self._searching and (self._cooldown_calls > 0 or now < self._cooldown_until):
            return
        # A provider that counts by the minute gives no sign of an overshoot until the minute is full.
        needed = self.rate * (0.5 if self._progress else _MARGIN)
        if self._kind == "minute" and self._history.rate(now - MINUTE, now) < needed:
            return
        self._progress += calls
        if self._progress == 1 and self._kind == "window":
            self._throughput = self._history.rate(self._reopened_at, now)
            self.next_start = max(self.next_start, self._history.time_of_last(1) + self._gap())

    def _end_spell_by(self, now: float) -> None:
        if not (spell := self._spell) or not spell.trial or now < spell.trial.time + spell.grace:
            return
        # If there was no call to try for a long time, that time is no part of the spell.
        began, ended = spell.first.time, min(spell.trial.time, spell.closed_until + 2 * _LONGEST_BACKOFF)
        if spell.closed_until - began <= max(_LONG_SPELL, 1.5 / spell.rate):
            self._learn_edge(spell, ended)
            self._cool_down(spell, ended)
        elif self._learn_quota(spell, ended):
            self._cool_down(spell, ended)
        else:  # an outage; a probe must wait for fresh calls, by which it is spaced
            self._cooldown_calls = max(self._cooldown_calls, _BUSY_MINUTE)
        self._spell, self._reopened_at = None, ended

    def _cool_down(self, spell: _Spell, ended: float) -> None:
        owed = max(self._cooldown_calls, 0) + _COOLDOWN_CALLS * spell.refusals
        self._cooldown_calls = (
            _WINDOW_COOLDOWN_CALLS if self._kind == "window" else min(owed, _MOST_COOLDOWN_CALLS)
        )
        self._cooldown_until = ended + min(_COOLDOWN_FACTOR * (ended - spell.first.time), MINUTE)
        self._progress = 0

    def _learn_quota(self, spell: _Spell, ended: float) -> bool:
        """Learn from a long spell, and tell whether it showed a quota rather than an outage."""
        began, count = spell.first.time, self._history.count
        calls = count(began - MINUTE, ended)
        recurred = began - self._outage_ended_at < MINUTE and ended - began < MINUTE
        by_minute = (
            (recurred or self._repeats < 2)
            and spell.closed_until - began > _RECENT
            and count(spell.closed_until - MINUTE, ended) >= 0.98 * calls
            and count(ended - MINUTE, ended) < calls
        )
        self._outage_ended_at = -math.inf if by_minute else ended
        if not by_minute and not recurred:
            return False
        rate = max(calls, 1) / min(self._history.age(ended), MINUTE) * _MARGIN
        self._searching = not by_minute if self._kind == "window" else rate < _FALLEN * self._limit
        self._kind = "minute" if by_minute or self._kind == "minute" else "rate"
        self._limit, self._proven_rate, self._repeats = rate, rate, 0
        return True

    def _learn_edge(self, spell: _Spell, ended: float) -> None:
        began, level, history = spell.first.time, spell.first.level, self._history
        # Either of the last two levels will do, since one spell may have been a blip.
        last = min(self._refused_levels, key=lambda each: abs(each - level))
        self._refused_levels = level, self._refused_levels[0]
        repeated = level > history.highest_level(self._reopened_at, began) and abs(level - last) <= level / 10
        if not repeated:
            self._repeats = max(self._repeats - 1, 0)
        elif level == last or self._kind == "window":
            is_clear = self._kind != "window" and level > _FIRST_WINDOW  # too exact to be chance
            self._repeats = min(self._repeats + (2 if is_clear else 1), 3)
        is_light = not spell.first.in_demand and spell.calls < _BUSY_MINUTE
        was_passed = spell.trial is not None and 0 < level <= spell.trial.level
        is_stray = is_light or (began - self._reopened_at > 2 * MINUTE and not was_passed)
        if self._repeats >= 2 or (self._kind == "window" and is_stray):
            self._kind, self._limit = "window", min(spell.window, level or spell.window)
            self._searching = not repeated
        elif self._kind == "window":
            self._limit = max(history.rate(began - _RECENT, ended), history.rate(self._reopened_at, ended))
            self._kind, self._searching, self._proven_rate = "rate", True, 0
        elif self._kind == "minute":
            rate = history.rate(began - MINUTE, began) * _MARGIN
            self._limit, self._searching = rate, rate < _FALLEN * self._limit
        else:
            self._lower_rate(spell.rate, ended)

    def _lower_rate(self, refused: float, ended: float) -> None:
        # Between two refusals a provider admits only what its bucket refills, so that stretch shows its true
        # rate, or less if the bucket overflowed. Part of one more call may have been due.
        since = max(self._reopened_at, ended - MINUTE)
        calls = max(self._history.count(since, ended), 1)
        measured = (calls + min(calls / 4, 1)) / max(ended - since, 0.001) * _MARGIN
        if self._progress:
            # A small bucket overflowed until the probe neared its rate, so most of the probe's gain is real.
            # A large one hid a great overshoot, which the next refusal will show.
            kept = max(refused * _PROBE_KEPT, self._limit + (refused - self._limit) * _GAIN_KEPT)
            self._proven_rate = min(measured, refused)
            self._limit = min(max(measured, min(kept, 1.6 * measured)), refused * _MARGIN)
        else:
            proven = self._proven_rate if self._proven_rate < refused * _MARGIN else 0
            self._limit = min(max(measured, proven, refused * _DEEPEST_CUT), refused * _LEAST_CUT)
        self._searching = self._limit < _FALLEN * self._proven_rate
