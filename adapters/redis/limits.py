"""`RedisLimits`: a quota in two stages.

A call first passes the local `Quota`, which has the same limits and decides who goes next. It is then pending
until Redis grants it. No more calls become pending than Redis is likely to grant, so most of the waiting is
done in the local fair queue. Redis ranks the first pending call of each process by priority and tenant, and
tells each local queue what its tenants have used elsewhere.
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

from fanjoin.adapters.redis import connection
from fanjoin.adapters.redis.connection import Connection
from fanjoin.adapters.redis.quota_client import Claim, QuotaClient
from fanjoin.adapters.stores.server import require_lease
from fanjoin.dispatch.faults import Fault
from fanjoin.dispatch.limits.caller import Group
from fanjoin.dispatch.limits.limits import LimitOptions, Limits
from fanjoin.dispatch.limits.quota import Quota, Ticket
from fanjoin.dispatch.limits.rates import Amounts

_MAX_PENDING = 64
_LATE = 0.1  # seconds after which a grant is charged again, well within the margin that `WINDOW` allows
_CLOCK_NOISE = 0.05
_NEXT_CALL_SECONDS = 0.25  # far longer than the local queue takes to choose, unless a rate holds it up


class RedisLimits(Limits):
    """One quota for every process that names it on the same Redis. Give them all the same settings.

    Args:
        url: `redis://`, `rediss://` or `unix://`, as redis-py takes it.
        name: Which quota this is.
        lease_seconds: How long after a process's death its places come back.
        settings: As for `Limits`.
    """

    def __init__(
        self, url: str, name: str, *, lease_seconds: float = 15, **settings: Unpack[LimitOptions]
    ) -> None:
        connection.require_name("name", name)
        require_lease(lease_seconds)
        redis = Connection(url, "quota.lua")
        self._quota, self._settings = SharedQuota(redis, f"fanjoin:quota:{name}", lease_seconds), {}
        self._identity = [repr(redis.address), repr(name)]
        self.update(**settings)

    def __repr__(self) -> str:
        settings = [f"{name}={value!r}" for name, value in self._settings.items()]
        return f"RedisLimits({', '.join(self._identity + settings)})"


class SharedQuota(Quota):
    """A local `Quota` whose admissions must also be granted by Redis."""

    def __init__(self, redis: Connection, key: str, lease: float) -> None:
        self._new_client = partial(
            QuotaClient, redis, key, lease, self._on_remote_pause, self._on_remote_grant
        )
        self._client = self._new_client()
        self._claims = WeakKeyDictionary[Ticket, Claim]()
        super().__init__()

    def _reset(self) -> None:
        super()._reset()
        if self._client.pid != os.getpid():
            self._client = self._new_client()
        self._client.release(math.inf)
        self._pending: set[Ticket | Claim] = set()
        """The calls that the local quota has admitted, and that Redis has not answered yet."""
        self._pauses = self._unreported = 0

    def load(self) -> tuple[int, int]:
        return self.in_flight - len(self._pending), self.queued + len(self._pending)

    def configure(self, concurrency: int | Literal["auto"] | None, rates: Amounts, burst: int | None) -> None:
        super().configure(concurrency, rates, burst)
        self._share_settings()
        self._client.ask_again()

    async def try_acquire(self, ticket: Ticket) -> bool:
        self._bind_loop()
        return (
            not self._pending
            and await super().try_acquire(ticket)
            and await self._confirm(ticket, only_if_spare=True)
        )

    async def reacquire(self) -> None:
        if self._cap == math.inf:
            await super().reacquire()
        else:
            self.in_flight += 1  # Redis enforces the cap, and pending calls must not go before this one
        self._pending.add(claim := Claim({}, math.inf, returning=True))
        try:
            await self._ask(claim)
        except BaseException:
            self._free_slot()
            raise
        finally:
            self._remove_pending(claim)

    def release(self, ticket: Ticket) -> None:
        self._unreported += 1
        if self.queued and not self._pending and self._loop is not None:
            # Redis should hear of the next call here first, or it could give the slot to a less urgent one.
            self._loop.call_later(_NEXT_CALL_SECONDS, self._report_releases)
        else:
            self._report_releases()
        super().release(ticket)

    def _report_releases(self) -> None:
        if self._unreported:
            self._client.release(self._unreported)
            self._unreported = 0

    def postpone(self, ticket: Ticket) -> None:
        super().postpone(ticket)
        self._client.postpone(self._claims[ticket])

    def settle(self, ticket: Ticket, used: Amounts) -> None:
        super().settle(ticket, used)
        if claim := self._claims.get(ticket):
            self._client.settle(claim, used)

    def failed(self, ticket: Ticket, fault: Fault, others_in_flight: int) -> None:
        before = self.pause.until
        super().failed(ticket, fault, others_in_flight - len(self._pending))
        if self.pause.until > before:
            self._pauses += 1
            self._client.pause(self.pause.until - self.now())

    async def _admit_without_waiting(self, ticket: Ticket) -> bool:
        if admitted := await super()._admit_without_waiting(ticket):
            self._pending.add(ticket)
            self.counters.admitted -= 1  # until Redis agrees
        return admitted

    async def _confirm(self, ticket: Ticket, *, only_if_spare: bool = False) -> bool:
        while True:
            try:
                claim = await self._claim(ticket, only_if_spare)
            except BaseException:
                self._undo(ticket)
                raise
            if not claim.is_recalled and claim.answer.result():
                self._start(ticket, claim)
                return True
            self._undo(ticket)
            if only_if_spare or not claim.is_recalled or not await self._wait_turn(ticket):
                return False

    async def _claim(self, ticket: Ticket, only_if_spare: bool) -> Claim:
        """Ask Redis, and give the claim once it has its answer."""
        amounts = {name: entry.amount for name, entry in ticket.entries.items()}
        deadline = time.monotonic() + ticket.caller.deadline - self.now()
        while True:
            claim = Claim(amounts, deadline, ticket.caller.owner.group, only_if_spare=only_if_spare)
            pauses = self._pauses
            with self.unsent(ticket, partial(self._client.recall, claim)):
                is_granted = not claim.is_recalled and await self._ask(claim)
            if not is_granted or pauses == self._pauses or self.pause.until <= self.now() + _CLOCK_NOISE:
                return claim
            self._client.withdraw(claim)  # a pause began while the grant was on its way

    async def _ask(self, claim: Claim) -> bool:
        self._share_settings()
        self._client.ask(claim)
        self._report_releases()
        try:
            return await asyncio.get_running_loop().run_in_executor(_FutureExecutor(claim.answer), bool)
        except asyncio.CancelledError:
            self._client.withdraw(claim)
            raise

    def _undo(self, ticket: Ticket) -> None:
        super()._undo(ticket)
        self._remove_pending(ticket)

    def _remove_pending(self, waiter: Ticket | Claim) -> None:
        self._pending.discard(waiter)
        if not self._pending and not self.queued:
            self._client.room = 0  # by the next call it would be out of date
        self._wake()

    def _start(self, ticket: Ticket, claim: Claim) -> None:
        self._remove_pending(ticket)
        self.counters.admitted += 1
        self._claims[ticket] = claim
        if ticket.served_at is not None:
            ticket.served_at = self.now()  # the wait for Redis is not its tenant's use
        super().postpone(ticket)
        if time.monotonic() - (claim.granted_at or 0) > _LATE:
            self._client.postpone(claim)

    def _opens_at(self, ticket: Ticket, now: float) -> float:
        is_full = len(self._pending) >= min(max(self._client.room, 1), _MAX_PENDING)
        return math.inf if is_full else super()._opens_at(ticket, now)

    def _share_settings(self) -> None:
        meters = self.rates.meters.items()
        self._client.concurrency = None if self._cap == math.inf else int(self._cap)
        self._client.rates = {name: {"limit": meter.limit, "burst": meter.burst} for name, meter in meters}

    def _on_remote_pause(self, seconds: float) -> None:
        until = time.monotonic() + seconds

        def apply() -> None:
            if self.now() + (left := until - time.monotonic()) > self.pause.until + _CLOCK_NOISE:
                self._begin_pause(left)

        self._call_in_loop(apply)

    def _on_remote_grant(self, group: Group, seconds: float) -> None:
        cost = max(seconds, self.cost_of_a_request() if self._calls else 0)  # before that, it is a mere guess
        self._call_in_loop(lambda: self.queue.charge_tenant(group, cost))

    def _call_in_loop(self, callback: Callable[[], None]) -> None:
        if self._loop is not None:
            with suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(callback)


class _FutureExecutor(Executor):
    """An executor that only hands back an existing future, so that `run_in_executor` can await it.

    A virtual clock waits for an executor, but would jump past any other way of awaiting a thread.
    """

    def __init__(self, future: Future[Any]) -> None:
        self._future = future

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        return self._future
