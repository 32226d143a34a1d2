"""A request's handle on a quota."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AbstractContextManager, asynccontextmanager, contextmanager
from functools import partial
from typing import Protocol

import anyio

from fanjoin.dispatch.faults import Fault
from fanjoin.dispatch.limits.caller import Caller
from fanjoin.dispatch.limits.limits import Limits
from fanjoin.dispatch.limits.meter import WINDOW
from fanjoin.dispatch.limits.quota import Ticket
from fanjoin.dispatch.limits.rates import RATES, Amounts

_NOTHING: Amounts = {}


class Acquirable(Protocol):
    """What an attempt needs before it may start: a `Permit`, or something that wraps one."""

    async def acquire(self, *, only_if_spare: bool = False) -> bool: ...

    async def borrow(self, give_way: Callable[[], bool] | None) -> bool: ...


class Permit:
    """One request's slot and charges on a quota, and its way to report how the request went.

    Releasing a permit that is not held does nothing.

    Args:
        expected: Gives the tokens to reserve.
        least: The tokens that the request takes even if its reply is empty.
    """

    __slots__ = ("_held", "_quota", "_released_depth", "_ticket")

    def __init__(
        self,
        limits: Limits,
        caller: Caller,
        expected: Callable[[], Amounts] = dict,
        least: Amounts = _NOTHING,
    ) -> None:
        self._quota = limits._quota
        self._ticket = Ticket(caller, expected, least)
        self._held = False
        self._released_depth = 0

    async def acquire(self, *, only_if_spare: bool = False) -> bool:
        """Wait for admission, and tell whether the permit is held. Raises `Refused` if no wait can help."""
        if only_if_spare:
            self._held = await self._quota.try_acquire(self._ticket)
        else:
            await self._quota.acquire(self._ticket)
            self._held = self._ticket.caller.owner.has_begun = True
        return self._held

    async def acquire_place(self) -> None:
        """Like `acquire`, where no request follows as yet, so that the run has still spent nothing."""
        await self._quota.acquire(self._ticket)
        self._held = True

    async def borrow(self, give_way: Callable[[], bool] | None) -> bool:
        """Take the permit only if the quota can well do without it, and tell whether it is held.

        Args:
            give_way: Called when another request needs the slot. It tells whether that will be released.
                A request that cannot be stopped has none, and leaves half of the slots free instead.
        """
        quota = self._quota
        has_room = give_way is not None or quota.in_flight + 1 <= quota.slots() / 2
        if has_room and quota.is_slack() and await self.acquire(only_if_spare=True) and give_way:
            quota.lent[self._ticket] = give_way
        return self._held

    def postpone(self) -> None:
        """The request was held up after its admission, and counts from now."""
        self._quota.postpone(self._ticket)

    @contextmanager
    def held_up(self) -> Iterator[None]:
        """The block delays the request. Had its charge expired meanwhile, a rate could then be overrun."""

        loop = asyncio.get_running_loop()
        timer: asyncio.TimerHandle

        def renew() -> None:
            nonlocal timer
            self.postpone()
            timer = loop.call_later(WINDOW / 2, renew)

        timer = loop.call_later(WINDOW / 2, renew)
        try:
            yield
            self.postpone()
        finally:
            timer.cancel()

    def accepted(self, advertised: Amounts = _NOTHING) -> None:
        self._quota.accepted(self._ticket, advertised)

    def failed(self, fault: Fault) -> None:
        self._quota.failed(self._ticket, fault, self._quota.in_flight - self._held)

    def settle(self, used: Amounts) -> None:
        self._quota.settle(self._ticket, used)

    def release(self) -> None:
        if self._held:
            self._held = False
            self._quota.lent.pop(self._ticket, None)
            self._quota.release(self._ticket)

    @asynccontextmanager
    async def released(
        self, still_needed: Callable[[], bool], queueing: Callable[[], AbstractContextManager[None]]
    ) -> AsyncIterator[None]:
        """Free the slot while its holder waits for nested calls, which may need that very slot."""
        self._released_depth += 1
        self.release()
        try:
            yield
        finally:
            self._released_depth -= 1
            if not self._released_depth and still_needed():
                with anyio.CancelScope(shield=True), queueing():
                    await self._quota.reacquire()
                # While this waited, another branch of the call may have taken the slot or released it.
                if self._held or self._released_depth or not still_needed():
                    self._quota.release(self._ticket)
                else:
                    self._held = True


class DoublePermit(Permit):
    """A permit that also needs one of its run's own quota. It waits for that first, holding nothing.

    A refusal or a pause says nothing of the run's own quota, so only the other is told of those.
    """

    __slots__ = ("_new_own", "_own")

    def __init__(
        self, own: Limits, limits: Limits, caller: Caller, expected: Callable[[], Amounts], least: Amounts
    ) -> None:
        super().__init__(limits, caller, expected, least)
        self._new_own = partial(Permit, own, caller, expected, least)
        self._own = self._new_own()

    async def acquire(self, *, only_if_spare: bool = False) -> bool:
        while True:
            if not only_if_spare:
                await self._own.acquire_place()
            elif not await self._own.acquire(only_if_spare=True):
                return False
            own = self._own
            try:
                # Or else a batch that waits here would keep its own tenant's urgent calls waiting too.
                async with asyncio.timeout(None) as recall:
                    with own.held_up(), own._quota.unsent(own._ticket, partial(recall.reschedule, 0)):
                        return await super().acquire(only_if_spare=only_if_spare)
            except TimeoutError:
                self._own = self._new_own()
            finally:
                if not self._held:
                    own.settle(dict.fromkeys(RATES, 0))
                    own.release()

    def accepted(self, advertised: Amounts = _NOTHING) -> None:
        super().accepted(advertised)
        self._own.accepted()

    def settle(self, used: Amounts) -> None:
        super().settle(used)
        self._own.settle(used)

    def release(self) -> None:
        super().release()
        self._own.release()
