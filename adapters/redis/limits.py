"""`RedisLimits`: a quota in two stages.

A call first passes the local turnstile, which has the same limits and decides who goes next. Then it waits in
a short line for Redis to grant it. The turnstile lets no more into that line than Redis is likely to grant,
so the waiting is done in the fair queue.
"""

import asyncio
import math
import os
import time
from collections.abc import Callable
from concurrent.futures import Executor, Future
from contextlib import suppress
from functools import partial
from typing import Any, Literal, Unpack
from weakref import WeakKeyDictionary

from fanjoin.adapters.redis import link
from fanjoin.adapters.redis.link import Link
from fanjoin.adapters.redis.member import Claim, Member
from fanjoin.dispatch.faults import Fault
from fanjoin.dispatch.limits.limits import Limits, Settings
from fanjoin.dispatch.limits.quota import Quota, Ticket
from fanjoin.dispatch.limits.rates import Amounts

_LONGEST_LINE = 64
_LATE = 0.1  # of the half second by which the minute is too long
_CLOCK_NOISE = 0.05


class RedisLimits(Limits):
    """One quota for every process that names it on the same Redis. Give them all the same settings.

    Args:
        url: `redis://`, `rediss://` or `unix://`, as redis-py takes it.
        name: Which quota this is.
        lease_seconds: How long after a process's death its places come back.
        settings: As for `Limits`.
    """

    def __init__(
        self, url: str, name: str, *, lease_seconds: float = 15, **settings: Unpack[Settings]
    ) -> None:
        link.require_name("name", name)
        link.require_lease(lease_seconds)
        redis = Link(url, "quota.lua")
        self._quota, self._settings = SharedQuota(redis, f"fanjoin:quota:{name}", lease_seconds), {}
        self._identity = [repr(redis.address), repr(name)]
        self.update(**settings)

    def __repr__(self) -> str:
        settings = [f"{name}={value!r}" for name, value in self._settings.items()]
        return f"RedisLimits({', '.join(self._identity + settings)})"


class SharedQuota(Quota):
    def __init__(self, redis: Link, key: str, lease: float) -> None:
        self._join = partial(Member, redis, key, lease, self._hear_of_pause)
        self._member = self._join()
        self._claims = WeakKeyDictionary[Ticket, Claim]()
        super().__init__()

    def _empty(self) -> None:
        super()._empty()
        if self._member.pid != os.getpid():
            self._member = self._join()
        self._member.release(math.inf)
        self._line: set[Ticket | Claim] = set()
        """Who has passed the turnstile, and has no answer from Redis yet."""
        self._pauses = 0

    def load(self) -> tuple[int, int]:
        return self.in_flight - len(self._line), self.queued + len(self._line)

    def configure(self, concurrency: int | Literal["auto"] | None, rates: Amounts, burst: int | None) -> None:
        super().configure(concurrency, rates, burst)
        self._share_settings()
        self._member.ask_again()

    async def enter_if_spare(self, ticket: Ticket) -> bool:
        self._attach()
        return (
            not self._line
            and await super().enter_if_spare(ticket)
            and await self._confirm(ticket, only_if_spare=True)
        )

    async def reenter(self) -> None:
        if self._cap == math.inf:
            await super().reenter()
        else:
            self.in_flight += 1  # Redis holds the cap, and calls in the line must not go before this one
        self._line.add(claim := Claim({}, math.inf, returning=True))
        try:
            await self._ask(claim)
        except BaseException:
            self._vacate()
            raise
        finally:
            self._leave_line(claim)

    def leave(self) -> None:
        self._member.release()
        super().leave()

    def postpone(self, ticket: Ticket) -> None:
        super().postpone(ticket)
        self._member.postpone(self._claims[ticket])

    def settle(self, ticket: Ticket, used: Amounts) -> None:
        super().settle(ticket, used)
        if claim := self._claims.get(ticket):
            self._member.settle(claim, used)

    def failed(self, ticket: Ticket, fault: Fault, others_in_flight: int) -> None:
        before = self.pause.until
        super().failed(ticket, fault, others_in_flight - len(self._line))
        if self.pause.until > before:
            self._pauses += 1
            self._member.pause(self.pause.until - self.now())

    async def _admit_without_waiting(self, ticket: Ticket) -> bool:
        if admitted := await super()._admit_without_waiting(ticket):
            self._line.add(ticket)
            self.tally.admitted -= 1  # until Redis agrees
        return admitted

    async def _confirm(self, ticket: Ticket, *, only_if_spare: bool = False) -> bool:
        amounts = {name: entry.amount for name, entry in ticket.entries.items()}
        deadline = time.monotonic() + ticket.caller.deadline - self.now()
        try:
            while True:
                claim, pauses = Claim(amounts, deadline, only_if_spare=only_if_spare), self._pauses
                if not await self._ask(claim):
                    break
                if pauses == self._pauses or self.pause.until <= self.now() + _CLOCK_NOISE:
                    self._start(ticket, claim)
                    return True
                self._member.withdraw(claim)  # a pause began while the grant was on its way
        except BaseException:
            self._undo(ticket)
            raise
        self._undo(ticket)
        return False

    async def _ask(self, claim: Claim) -> bool:
        self._share_settings()
        self._member.ask(claim)
        try:
            return await asyncio.get_running_loop().run_in_executor(_Underway(claim.answer), bool)
        except asyncio.CancelledError:
            self._member.withdraw(claim)
            raise

    def _undo(self, ticket: Ticket) -> None:
        super()._undo(ticket)
        self._leave_line(ticket)

    def _leave_line(self, waiter: Ticket | Claim) -> None:
        self._line.discard(waiter)
        if not self._line and not self.queued:
            self._member.room = 0  # by the next call it would be out of date
        self._wake()

    def _start(self, ticket: Ticket, claim: Claim) -> None:
        self._leave_line(ticket)
        self.tally.admitted += 1
        self._claims[ticket] = claim
        super().postpone(ticket)
        if time.monotonic() - (claim.granted_at or 0) > _LATE:
            self._member.postpone(claim)

    def _opens_at(self, ticket: Ticket, now: float) -> float:
        line_is_full = len(self._line) >= min(max(self._member.room, 1), _LONGEST_LINE)
        return math.inf if line_is_full else super()._opens_at(ticket, now)

    def _share_settings(self) -> None:
        meters = self.rates.meters.items()
        self._member.concurrency = None if self._cap == math.inf else int(self._cap)
        self._member.rates = {name: {"limit": meter.limit, "burst": meter.burst} for name, meter in meters}

    def _hear_of_pause(self, seconds: float) -> None:
        until = time.monotonic() + seconds

        def join_it() -> None:
            if self.now() + (left := until - time.monotonic()) > self.pause.until + _CLOCK_NOISE:
                self._begin_pause(left)

        if self._loop is not None:
            with suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(join_it)


class _Underway(Executor):
    """Lets `run_in_executor` wait for work that has begun. A virtual clock would jump past any other wait."""

    def __init__(self, future: Future[Any]) -> None:
        self._future = future

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        return self._future
