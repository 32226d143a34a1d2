"""A limit per minute, on requests or on tokens.

The pacer, from aiolimiter, spreads the calls out. It cannot enforce the limit by itself: it admits a burst on
top of its rate, and takes no refunds. So a log of the last minute enforces it.
"""

import heapq
from bisect import bisect_left
from dataclasses import dataclass, field

# A little over a minute, because a request reaches the provider some time after it is admitted.
WINDOW = 60.5

# Whoever spends the burst fills the log early, and then nobody can start for as long as the burst was worth,
# minute after minute. So in a busy minute, the less urgent calls leave this share of it alone.
BURST_LEFT = 0.9

_STEPS = 2**20


@dataclass(order=True, slots=True)
class Charge:
    """An amount in a meter's log, which counts against the limit until it expires."""

    expiry: float
    amount: int = field(compare=False)
    meter: "Meter" = field(compare=False)


class Meter:
    """One limit per minute: a log of recent charges that enforces it, and a pacer that smooths it."""

    def __init__(self, limit: int, burst: float) -> None:
        self._log: list[Charge] = []
        self._logged = 0
        self._debt = 0
        """What calls used beyond their charge. It is charged as room comes free, ahead of any call."""
        self._credit = 0.0
        """What calls were charged but did not use. Later calls spend it without waiting for the pacer."""
        self.limit, self.burst = limit, burst
        self.restart_pacer()

    def set(self, limit: int, burst: float) -> None:
        if (limit, burst) != (self.limit, self.burst):
            self.limit, self.burst, self._credit = limit, burst, 0
            self.restart_pacer()

    def restart_pacer(self) -> None:
        """Make a new pacer, since aiolimiter can change neither its rate nor its event loop."""
        from aiolimiter import AsyncLimiter  # slow to import, and only a rate needs it

        self._pacer = AsyncLimiter(self.burst, 60 * self.burst / self.limit)

    def opens_at(self, amount: int, now: float, *, leaves_burst: bool = False) -> float:
        """`now` if there is room for `amount`, or else when to look again."""
        self._expire(now)
        if self._logged + amount > self.limit:
            return self._log[0].expiry
        due = self._due(amount)
        if leaves_burst and 2 * self._logged > self.limit:
            due += BURST_LEFT * (self.burst - due)
        if self._pacer.has_capacity(due):
            return now
        # Waiting inside aiolimiter could not be cut short by a new limit, and in virtual time a rounding
        # error makes it spin. It does not tell its level, so the part of `due` that fits is searched for.
        fits = bisect_left(
            range(_STEPS), True, key=lambda step: not self._pacer.has_capacity(due * step / _STEPS)
        )
        return now + due * (1 - (fits - 1) / _STEPS) * 60 / self.limit

    async def admit(self, amount: int, now: float) -> Charge:
        """Charge `amount`. Call it only when `opens_at` gives `now`, and it never waits."""
        await self._pacer.acquire(due := self._due(amount))
        self._credit -= min(amount, self.burst) - due
        return self._charge(amount, now)

    def is_half_free(self, now: float) -> bool:
        self._expire(now)
        return 2 * (self._logged + 1) <= self.limit and self._pacer.has_capacity((self.burst + 1) / 2)

    def fits_by(self, amount: int, deadline: float) -> bool:
        """Whether the log will have room by then, if nothing more is admitted or refunded."""
        return sum(entry.amount for entry in self._log if entry.expiry >= deadline) + amount <= self.limit

    def postpone(self, entry: Charge, now: float) -> Charge:
        """Move a charge to `now`, because its request was sent later than it was admitted."""
        self._expire(now)
        amount = entry.amount
        self._lower(entry, 0, now)
        return self._charge(amount, now)

    def settle(self, entry: Charge, used: int, now: float) -> None:
        self._expire(now)
        if used > entry.amount:
            self._debt += used - entry.amount
            self._pay_debt(now)
        elif entry.expiry > now:
            self._credit = min(self._credit + max(min(entry.amount, self.burst) - used, 0), self.burst)
            self._lower(entry, used, now)

    def _charge(self, amount: int, now: float) -> Charge:
        heapq.heappush(self._log, entry := Charge(now + WINDOW, amount, self))
        self._logged += amount
        return entry

    def _lower(self, entry: Charge, amount: int, now: float) -> None:
        if entry.expiry > now:
            self._logged -= entry.amount - amount
            entry.amount = amount

    def _pay_debt(self, now: float) -> None:
        if (paid := min(self._debt, self.limit - self._logged)) > 0:
            self._debt -= paid
            self._charge(paid, now)

    def _due(self, amount: int) -> float:
        """How much of `amount` to draw from the pacer: at most a burst. The log limits the rest."""
        return max(min(amount, self.burst) - self._credit, 0)

    def _expire(self, now: float) -> None:
        while self._log and self._log[0].expiry <= now:
            entry = heapq.heappop(self._log)
            self._logged -= entry.amount
            self._pay_debt(entry.expiry)
        self._pay_debt(now)
