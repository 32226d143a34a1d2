"""The turnstile behind a `Limits`.

Calls wait in a fair queue. When a place is free, one of them becomes the head, and waits in its own task
until the pause, the pace and the last minute all allow it. Nobody passes the head, so small requests
cannot starve a large one.
"""

import asyncio
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from fanjoin.dispatch.bell import Bell
from fanjoin.dispatch.capacity import Capacity, Start
from fanjoin.dispatch.fair_queue import Caller, FairQueue
from fanjoin.dispatch.faults import Fault, Refused
from fanjoin.dispatch.meter import Entry, Meter
from fanjoin.dispatch.pause import Pause

RATES = ("rpm", "tpm", "input_tpm", "output_tpm")

Amounts = Mapping[str, int]
"""What a call counts for, by the names in `RATES`."""

_TICK = 1e-6
_NOTICEABLE_WAIT = 0.002


@dataclass(eq=False, slots=True)
class Ticket:
    caller: Caller
    expected: Amounts
    """Empty for a call that only takes back its place."""
    least: Amounts
    entries: dict[str, Entry] = field(default_factory=dict)
    start: Start | None = None
    turn: asyncio.Future[None] | None = None
    admitted: bool = False


@dataclass(slots=True)
class Tally:
    admitted: int = 0
    waits: int = 0
    wait_seconds: float = 0
    throttles: int = 0


class Quota:
    def __init__(self) -> None:
        self.in_flight = 0
        self.tally = Tally()
        self.pause = Pause()
        self.meters: dict[str, Meter] = {}
        self.capacity: Capacity | None = None
        self._cap = math.inf
        self._declared: dict[str, int] = {}
        self._advertised: dict[str, int] = {}
        self._burst: int | None = None
        self._queue = FairQueue[Ticket]()
        self._head: Ticket | None = None
        self._choosing = False
        self._changed = Bell()
        self._loop: asyncio.AbstractEventLoop | None = None

    @property
    def queued(self) -> int:
        return len(self._queue) + (self._head is not None)

    def now(self) -> float:
        return 0 if self._loop is None else self._loop.time()

    def places(self) -> float:
        return self._cap if self.capacity is None else self.capacity.window

    def configure(self, concurrency: int | Literal["auto"] | None, rates: Amounts, burst: int | None) -> None:
        self._cap = concurrency if isinstance(concurrency, int) else math.inf
        self.capacity = (self.capacity or Capacity()) if concurrency == "auto" else None
        self._declared, self._burst = dict(rates), burst
        self._set_meters()

    async def enter(self, ticket: Ticket) -> None:
        """Take a place, and charge the ticket. Raises `Refused`."""
        self._attach()
        if refusal := self._refusal(ticket):
            raise refusal
        arrived = self.now()
        # Under a cap a call queues even if there is room, so that the best of several newcomers gets it.
        if not self.meters and self.places() == math.inf and await self.enter_if_spare(ticket):
            return
        await self._wait_turn(ticket)
        if (waited := self.now() - arrived) > _NOTICEABLE_WAIT:
            self.tally.waits += 1
            self.tally.wait_seconds += waited

    async def enter_if_spare(self, ticket: Ticket) -> bool:
        """Like `enter`, unless the call would have to wait, or anyone else does."""
        return not self.queued and await self._admit_without_waiting(ticket)

    def leave(self) -> None:
        self.in_flight -= 1
        self._wake()

    def accepted(self, ticket: Ticket, advertised: Amounts) -> None:
        if self.capacity is not None and ticket.start is not None:
            self.capacity.accepted(ticket.start, self.now())
            self._learn(advertised)
            self._wake()

    def failed(self, ticket: Ticket, fault: Fault) -> None:
        if fault.kind in ("throttled", "transient") and self.pause.begin(self.now(), fault.retry_after or 0):
            self._turn_away_the_hopeless()
        if fault.kind != "throttled":
            return
        self.tally.throttles += 1
        if self.capacity is not None and ticket.start is not None:
            self.capacity.throttled(ticket.start, self.now(), self.in_flight - 1, fault.retry_after or 0)
            self._learn(fault.advertised)

    def settle(self, ticket: Ticket, used: Amounts) -> None:
        for name, entry in ticket.entries.items():
            if name in used:
                entry.meter.settle(entry, used[name], self.now())
        self._wake()

    async def _wait_turn(self, ticket: Ticket) -> None:
        ticket.turn = asyncio.get_running_loop().create_future()
        self._queue.add(ticket, ticket.caller)
        self._wake()
        try:
            await ticket.turn
            if self._head is ticket:
                while not await self._admit_without_waiting(ticket):
                    await self._wait_for_change(ticket)
                await self._admit_followers()
        except asyncio.CancelledError:
            if ticket.admitted:  # in the same instant
                self.settle(ticket, dict.fromkeys(ticket.entries, 0))
                self.leave()
            raise
        finally:
            self._queue.discard(ticket)
            if self._head is ticket:
                self._head = None
                self._wake()

    async def _admit_followers(self) -> None:
        """If each had to become the head first, a busy event loop would let only a few through a second."""
        while follower := self._next_in_line():
            if not await self._admit_without_waiting(follower):
                self._head = follower
                return

    async def _admit_without_waiting(self, ticket: Ticket) -> bool:
        now = self.now()
        if self._opens_at(ticket, now) > now or self._refusal(ticket):
            return False
        if ticket.expected:
            self.tally.admitted += 1
            self.pause.started(now)
            for name, (meter, amount) in self._amounts(ticket).items():
                ticket.entries[name] = await meter.admit(amount, now)
            if self.capacity is not None:
                ticket.start = self.capacity.started(now, self.in_flight, in_demand=bool(self._queue))
        self.in_flight += 1
        ticket.admitted = True
        return True

    async def _wait_for_change(self, ticket: Ticket) -> None:
        if refusal := self._refusal(ticket):
            raise refusal
        opening = self._opens_at(ticket, self.now())
        alarm = (
            asyncio.get_running_loop().call_at(opening + _TICK, self._changed.ring)
            if opening < math.inf
            else None
        )
        try:
            await self._changed.wait()
        finally:
            if alarm is not None:
                alarm.cancel()

    def _opens_at(self, ticket: Ticket, now: float) -> float:
        if self.in_flight >= self.places():
            return math.inf
        if not ticket.expected:
            return now
        moments = [meter.opens_at(amount, now) for meter, amount in self._amounts(ticket).values()]
        return max(self.pause.next_start, self.capacity.next_start if self.capacity else now, *moments)

    def _amounts(self, ticket: Ticket) -> dict[str, tuple[Meter, int]]:
        # A guess at the reply's length must not keep out a request that could fit.
        return {
            name: (meter, min(ticket.expected[name], meter.limit))
            for name, meter in self.meters.items()
            if name in ticket.expected
        }

    def _wake(self) -> None:
        if self._head is not None:
            self._changed.ring()
        elif self._queue and not self._choosing and self._loop is not None:
            # Two turns of the loop later, so that tasks that are just starting can queue and be compared.
            self._choosing = True
            self._loop.call_soon(self._loop.call_soon, self._choose)

    def _choose(self) -> None:
        self._choosing = False
        self._head = self._head or self._next_in_line()

    def _next_in_line(self) -> Ticket | None:
        """Wakes the ticket, which must by then be admitted or be the head."""
        while self._queue and self.in_flight < self.places():
            ticket = self._queue.pop()
            if ticket.turn is not None and not ticket.turn.done():
                ticket.turn.set_result(None)
                return ticket
        return None

    def _refusal(self, ticket: Ticket) -> Refused | None:
        for name, meter in self.meters.items():
            if (needed := ticket.least.get(name, 0)) > meter.limit:
                return Refused(
                    f"the request counts as {needed:,} tokens, and can never fit {name}={meter.limit:,}"
                )
        if ticket.expected and self.pause.until > max(ticket.caller.deadline, self.now()):
            return Refused(
                f"throttled for {self.pause.until - self.now():.0f} s more, which is past the deadline"
            )
        return None

    def _turn_away_the_hopeless(self) -> None:
        for ticket in self._queue.items():
            if ticket.turn is not None and not ticket.turn.done() and (refusal := self._refusal(ticket)):
                ticket.turn.set_exception(refusal)
        self._wake()

    def _learn(self, advertised: Amounts) -> None:
        if advertised.items() - self._advertised.items():
            self._advertised |= advertised
            self._set_meters()

    def _set_meters(self) -> None:
        advertised = self._advertised if self.capacity else {}
        for name in RATES:
            limits = [each[name] for each in (self._declared, advertised) if name in each]
            if not limits:
                self.meters.pop(name, None)
            elif name in self.meters:
                self.meters[name].set(min(limits), self._burst_of(name, min(limits)))
            else:
                self.meters[name] = Meter(min(limits), self._burst_of(name, min(limits)))
        self._wake()

    def _burst_of(self, name: str, limit: int) -> float:
        ten_seconds = math.ceil(limit / 6)
        return ten_seconds if name != "rpm" else self._burst or min(max(limit // 60, 10), ten_seconds)

    def _attach(self) -> None:
        """A quota may outlive its event loop, as one at a module's top level does."""
        old, new = self._loop, asyncio.get_running_loop()
        if old is new:
            return
        if old is not None and old.is_running() and (self.in_flight or self.queued):
            raise RuntimeError("these Limits are in use on another event loop; give each loop its own")
        if old is not None and abs(old.time() - new.time()) > 1:  # one of the two runs in virtual time
            self.pause, self.meters, self.capacity = Pause(), {}, self.capacity and Capacity()
        self._loop, self._queue, self._head = new, FairQueue(), None
        self.in_flight, self._choosing, self._changed = 0, False, Bell()
        for meter in self.meters.values():
            meter.restart_pacer()
        self._set_meters()
