"""The queue and the counters that enforce a `Limits`.

Calls wait in a fair queue. When a concurrency slot is free, one of them becomes the head, and waits in its
own task until any pause is over and every rate has room. Only a higher priority overtakes the head, so small
requests cannot starve a large one.

A call costs its tenant the seconds of the whole quota that it takes, by the limit that it weighs on most.
"""

import asyncio
import math
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Literal

from fanjoin.dispatch.concurrency import Notifier
from fanjoin.dispatch.faults import Fault, Refused
from fanjoin.dispatch.limits.caller import Caller
from fanjoin.dispatch.limits.capacity import Capacity
from fanjoin.dispatch.limits.fair_queue import FairQueue
from fanjoin.dispatch.limits.history import Sample
from fanjoin.dispatch.limits.meter import WINDOW, Charge, Meter
from fanjoin.dispatch.limits.pause import Pause, too_long
from fanjoin.dispatch.limits.rates import Amounts, Rates

PRIORITY_MEMORY = 300.0  # seconds

_TICK = 1e-6
_NOTICEABLE_WAIT = 0.002
_MOST_SLOTS = 10_000  # so that a call has a cost even where only a pause made it queue
_RECENT_CALLS = 20


@dataclass(eq=False, slots=True, weakref_slot=True)
class Ticket:
    """One call's request to a quota and, once it is admitted, what it was charged."""

    caller: Caller
    expected: Callable[[], Amounts]
    """Gives the tokens to reserve. It is called at admission, as estimates improve while a call waits."""
    least: Amounts
    entries: dict[str, Charge] = field(default_factory=dict)
    sample: Sample | None = None
    turn: asyncio.Future[None] | None = None
    admitted: bool = False
    served_at: float | None = None
    """When it left the queue. It is `None` again once its cost is final."""
    cost: float = 0


@dataclass(slots=True)
class Counters:
    """The running totals that `Limits.stats` reports."""

    admitted: int = 0
    waits: int = 0
    wait_seconds: float = 0
    throttles: int = 0


class Quota:
    """A limiter that admits calls in fair order, within a cap on concurrency, rates and any pause."""

    def __init__(self) -> None:
        self.counters, self.pause, self.rates = Counters(), Pause(), Rates()
        self.capacity: Capacity | None = None
        self._cap = math.inf
        self._seconds_a_call, self._calls = 1.0, 0
        self._loop: asyncio.AbstractEventLoop | None = None
        self._reset()

    def _reset(self) -> None:
        self.in_flight = 0
        self.queue = FairQueue[Ticket](self.now, self._wake)
        self._head: Ticket | None = None
        self.lent: dict[Ticket, Callable[[], bool]] = {}
        """The calls in flight that must give way to any other, each with the function that stops it."""
        self._unsent: dict[Ticket, Callable[[], object]] = {}
        self._reacquiring: deque[asyncio.Future[None]] = deque()
        self._top_priority, self._top_until = 0, -math.inf
        """The highest priority that has asked of late, and when it is forgotten."""
        self._choosing = False
        self._changed, self._configured = Notifier(), Notifier()

    @property
    def queued(self) -> int:
        return len(self.queue)

    def load(self) -> tuple[int, int]:
        """How many calls work, and how many wait."""
        return self.in_flight, self.queued

    def now(self) -> float:
        return 0 if self._loop is None else self._loop.time()

    def slots(self) -> float:
        return self._cap if self.capacity is None else self.capacity.window

    def at_once(self) -> int:
        """How many calls an idle quota would start together, as far as it limits them by number."""
        rpm = self.rates.meters.get("rpm")
        return int(min(self.slots(), rpm.burst if rpm else math.inf, _MOST_SLOTS))

    def cost_of_a_request(self) -> float:
        """In seconds of the whole quota, for a request that takes no tokens."""
        rpm = self.rates.meters.get("rpm")
        return max(self._seconds_a_call / self.slots(), 60 / rpm.limit if rpm else 0)

    def configure(self, concurrency: int | Literal["auto"] | None, rates: Amounts, burst: int | None) -> None:
        self._cap = concurrency if isinstance(concurrency, int) else math.inf
        self.capacity = (self.capacity or Capacity()) if concurrency == "auto" else None
        self.rates.declare(rates, burst, keep_advertised=self.capacity is not None)
        self._configured.notify_all()
        self._wake()

    async def acquire(self, ticket: Ticket) -> None:
        """Wait for a slot, and charge the ticket to the rates. Raises `Refused`."""
        self._bind_loop()
        if refusal := self._refusal(ticket):
            raise refusal
        arrived, priority = self.now(), ticket.caller.owner.priority
        if priority >= self._top_priority or arrived >= self._top_until:
            self._top_priority, self._top_until = priority, arrived + PRIORITY_MEMORY
        if self.lent and self.in_flight + self.queued >= self.slots():
            self._reclaim_slot()
        # Under a cap a call queues even if there is room, so that the best of several newcomers gets it.
        unlimited = not self.rates.meters and self.slots() == math.inf and not self.queued
        admitted = unlimited and await self._admit_without_waiting(ticket)
        while not ((admitted or await self._wait_turn(ticket)) and await self._confirm(ticket)):
            admitted = False
            await self._configured.wait()  # it cannot start before its deadline unless the limits change
        if (waited := self.now() - arrived) > _NOTICEABLE_WAIT:
            self.counters.waits += 1
            self.counters.wait_seconds += waited

    async def try_acquire(self, ticket: Ticket) -> bool:
        """Like `acquire`, unless the call would have to wait, or anyone else does."""
        return not self.queued and await self._admit_without_waiting(ticket)

    def is_slack(self) -> bool:
        """Whether over half of every rate is free. A request's rate cannot be given back, as its slot can."""
        self._bind_loop()
        return all(meter.is_half_free(self.now()) for meter in self.rates.meters.values())

    async def reacquire(self) -> None:
        """Take back a slot that was released for a while. It is no new request, so it goes first."""
        self._reacquiring.append(turn := asyncio.get_running_loop().create_future())
        self._wake()
        try:
            await turn
        except asyncio.CancelledError:
            if not turn.cancelled():
                self._free_slot()
            raise

    @contextmanager
    def unsent(self, ticket: Ticket, recall: Callable[[], object]) -> Iterator[None]:
        """The block waits for something else with an admitted call. A more urgent one may `recall` it."""
        self._unsent[ticket] = recall
        try:
            if (first := self.queue.first()) is not None:  # it may have come since the admission
                self._recall_below(first.caller.owner.priority)
            yield
        finally:
            self._unsent.pop(ticket, None)

    def release(self, ticket: Ticket) -> None:
        if ticket.served_at is not None:
            seconds, ticket.served_at = self.now() - ticket.served_at, None
            self._calls += 1
            self._seconds_a_call += (seconds - self._seconds_a_call) / min(self._calls, _RECENT_CALLS)
            self._set_cost(ticket, seconds)
        self._free_slot()

    def postpone(self, ticket: Ticket) -> None:
        entries = ticket.entries
        entries |= {name: entry.meter.postpone(entry, self.now()) for name, entry in entries.items()}

    def accepted(self, ticket: Ticket, advertised: Amounts) -> None:
        if self.capacity is not None and ticket.sample is not None:
            self.capacity.accepted(ticket.sample, self.now())
            self.rates.learn(advertised)
            self._wake()

    def failed(self, ticket: Ticket, fault: Fault, others_in_flight: int) -> None:
        if fault.kind in ("throttled", "transient"):
            self._begin_pause(fault.retry_after or 0)
        if fault.kind == "throttled":
            self.counters.throttles += 1
            if self.capacity is not None and ticket.sample is not None:
                self.capacity.throttled(ticket.sample, self.now(), others_in_flight, fault.retry_after or 0)
                self.rates.learn(fault.advertised)
        self._wake()

    def settle(self, ticket: Ticket, used: Amounts) -> None:
        for name, entry in ticket.entries.items():
            if name in used:
                entry.meter.settle(entry, used[name], self.now())
        self._wake()

    async def _confirm(self, ticket: Ticket) -> bool:
        """The step at which a shared quota asks Redis. Unless it gives true, the admission is undone."""
        return True

    def _reclaim_slot(self) -> None:
        while self.lent:
            _, give_way = self.lent.popitem()  # the latest has the least work to lose
            if give_way():
                return

    def _undo(self, ticket: Ticket) -> None:
        self.settle(ticket, dict.fromkeys(ticket.entries, 0))
        ticket.entries, ticket.admitted, ticket.served_at = {}, False, None
        self._set_cost(ticket, 0)
        self._free_slot()

    def _set_cost(self, ticket: Ticket, seconds: float) -> None:
        shares = [60 * entry.amount / entry.meter.limit for entry in ticket.entries.values()]
        cost = max([seconds / min(self.slots(), _MOST_SLOTS), *shares])
        self.queue.charge(ticket.caller.owner, cost - ticket.cost)
        ticket.cost = cost

    def _free_slot(self) -> None:
        self.in_flight -= 1
        self._wake()

    def _begin_pause(self, seconds: float) -> None:
        if self.pause.begin(self.now(), seconds):
            for each in self.queue.items():
                if each.turn is not None and not each.turn.done() and (refusal := self._refusal(each)):
                    each.turn.set_exception(refusal)
            self._wake()

    async def _wait_turn(self, ticket: Ticket) -> bool:
        """Queue until admitted. Gives false if the call left, as it cannot start before its deadline."""
        ticket.turn = asyncio.get_running_loop().create_future()
        self.queue.add(ticket, ticket.caller)
        self._overtake(ticket.caller.owner.priority)
        self._wake()
        try:
            while not ticket.admitted:
                if self._head is not ticket:
                    await ticket.turn
                elif await self._admit_without_waiting(ticket):
                    await self._admit_followers()
                elif self._misses_deadline(ticket):
                    return False
                else:
                    await self._wait_for_change(ticket)
            return True
        except asyncio.CancelledError:
            if ticket.admitted:  # it was admitted just as it was cancelled
                self._undo(ticket)
            raise
        finally:
            self.queue.discard(ticket)
            if self._head is ticket:
                self._head = None
                self._wake()

    def _overtake(self, priority: int) -> None:
        """Send what has a lower priority, and has not started, back to the queue."""
        self._recall_below(priority)
        if (head := self._head) is not None and head.caller.owner.priority < priority:
            head.turn, self._head = asyncio.get_running_loop().create_future(), None
            self._changed.notify_all()

    def _recall_below(self, priority: int) -> None:
        for ticket in [each for each in self._unsent if each.caller.owner.priority < priority]:
            self._unsent.pop(ticket)()

    async def _admit_followers(self) -> None:
        """Admit at once the calls behind the head that also fit.

        If each had to become the head first, a busy event loop would admit only a few a second.
        """
        while follower := self._next_in_line():
            if not await self._admit_without_waiting(follower):
                self._head = follower
                return

    async def _admit_without_waiting(self, ticket: Ticket) -> bool:
        now = self.now()
        if self._opens_at(ticket, now) > now or self._refusal(ticket):
            return False
        self.counters.admitted += 1
        self.pause.started(now)
        for name, meter, amount in self._charges(ticket):
            ticket.entries[name] = await meter.admit(amount, now)
        if ticket.turn is not None:
            self.queue.take(ticket)
            ticket.served_at = now
            self._set_cost(ticket, self._seconds_a_call)
        if self.capacity is not None:
            ticket.sample = self.capacity.started(now, self.in_flight, in_demand=bool(self.queue))
        self.in_flight += 1
        ticket.admitted = True
        return True

    async def _wait_for_change(self, ticket: Ticket) -> None:
        if refusal := self._refusal(ticket):
            raise refusal
        opening, loop = self._opens_at(ticket, self.now()), asyncio.get_running_loop()
        timer = loop.call_at(opening + _TICK, self._changed.notify_all) if opening < math.inf else None
        try:
            await self._changed.wait()
        finally:
            if timer is not None:
                timer.cancel()

    def _charges(self, ticket: Ticket) -> list[tuple[str, Meter, int]]:
        return self.rates.charges({"rpm": 1, **ticket.expected()}) if self.rates.meters else []

    def _opens_at(self, ticket: Ticket, now: float) -> float:
        if self.in_flight >= self.slots():
            return math.inf
        is_outranked = ticket.caller.owner.priority < self._top_priority and now < self._top_until
        moments = [
            meter.opens_at(amount, now, leaves_burst=is_outranked)
            for _, meter, amount in self._charges(ticket)
        ]
        return max(self.pause.next_start, self.capacity.next_start if self.capacity else now, *moments)

    def _misses_deadline(self, ticket: Ticket) -> bool:
        deadline = ticket.caller.deadline
        if self.in_flight or deadline > self.now() + WINDOW:  # a call in flight may yet give tokens back
            return False
        return not all(meter.fits_by(amount, deadline) for _, meter, amount in self._charges(ticket))

    def _refusal(self, ticket: Ticket) -> Refused | None:
        if too_large := self.rates.too_large(ticket.least):
            return Refused(too_large)
        if self.pause.until > max(ticket.caller.deadline, self.now()):
            return too_long(self.pause.until - self.now())
        return None

    def _wake(self) -> None:
        while self._reacquiring and self.in_flight < self.slots():
            if not (turn := self._reacquiring.popleft()).done():
                self.in_flight += 1
                turn.set_result(None)
        if self._head is not None:
            self._changed.notify_all()
        elif self.queue and not self._choosing and self._loop is not None:
            # Two turns of the loop later, so that tasks that are just starting can queue and be compared.
            self._choosing = True
            self._loop.call_soon(self._loop.call_soon, self._choose)

    def _choose(self) -> None:
        self._choosing = False
        self._head = self._head or self._next_in_line()

    def _next_in_line(self) -> Ticket | None:
        """Wake the next ticket. The caller must admit it or make it the head before yielding."""
        while self.in_flight < self.slots() and (ticket := self.queue.first()):
            if ticket.turn is not None and not ticket.turn.done():
                ticket.turn.set_result(None)
                return ticket
            self.queue.discard(ticket)
        return None

    def _bind_loop(self) -> None:
        """Adopt the running loop, since a quota at a module's top level may outlive an earlier one."""
        old, new = self._loop, asyncio.get_running_loop()
        if old is new:
            return
        if old is not None and old.is_running() and (self.in_flight or self.queued):
            raise RuntimeError("these Limits are in use on another event loop; give each loop its own")
        other_clock = old is not None and abs(old.time() - new.time()) > 1  # one of them is in virtual time
        if other_clock:
            self.pause, self.capacity = Pause(), self.capacity and Capacity()
        self.rates.restart(forget=other_clock)
        self._loop = new
        self._reset()
