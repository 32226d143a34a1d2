"""A request's handle on a quota."""

from collections.abc import AsyncIterator, Callable
from contextlib import AbstractContextManager, asynccontextmanager
from typing import Protocol

import anyio

from fanjoin.dispatch.faults import Fault
from fanjoin.dispatch.limits.fair_queue import Caller
from fanjoin.dispatch.limits.limits import Limits
from fanjoin.dispatch.limits.quota import Ticket
from fanjoin.dispatch.limits.rates import Amounts

_NOTHING: Amounts = {}


class Acquirable(Protocol):
    """What an attempt needs before it may start: a `Permit`, or something that wraps one."""

    async def acquire(self, *, only_if_spare: bool = False) -> bool: ...

    async def borrow(self, give_way: Callable[[], bool]) -> bool: ...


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
            self._held = True
        return self._held

    async def borrow(self, give_way: Callable[[], bool]) -> bool:
        """Take the permit only if the quota can well do without it, and tell whether it is held.

        Args:
            give_way: Called when another request needs the slot. It tells whether that will be released.
        """
        if self._quota.is_slack() and await self.acquire(only_if_spare=True):
            self._quota.lent[self._ticket] = give_way
        return self._held

    def postpone(self) -> None:
        """The request was held up after its admission, and counts from now."""
        self._quota.postpone(self._ticket)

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
            self._quota.release()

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
                    self._quota.release()
                else:
                    self._held = True
