"""Quotas, and the permits that calls hold against them."""

import asyncio
from collections import OrderedDict
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

import anyio

from fanjoin.dispatch.checks import require_count


class Limits:
    """One quota, shared by every model, tool, run and kernel that is given this object.

    Calls are admitted in the order that they arrive. Use it from one event loop at a time.

    Args:
        concurrency: The most calls that may work at once. `None` sets no cap.
    """

    def __init__(self, *, concurrency: int | None = None) -> None:
        if concurrency is not None:
            require_count("concurrency", concurrency, least=1)
        self._concurrency = concurrency
        self._in_flight = 0
        self._queue: OrderedDict[asyncio.Future[None], None] = OrderedDict()

    def __repr__(self) -> str:
        return f"Limits(concurrency={self._concurrency})"

    async def _acquire(self) -> None:
        if self._concurrency is None or self._in_flight < self._concurrency:
            self._in_flight += 1
            return
        turn = asyncio.get_running_loop().create_future()
        self._queue[turn] = None
        try:
            await turn
        except asyncio.CancelledError:
            self._queue.pop(turn, None)
            if turn.done() and not turn.cancelled():
                self._release()  # the turn came in the same instant as the cancellation
            raise

    def _release(self) -> None:
        # The place goes straight to the next in line, so a newcomer cannot jump the queue.
        while self._queue:
            turn, _ = self._queue.popitem(last=False)
            if not turn.done():
                turn.set_result(None)
                return
        self._in_flight -= 1


class Permit:
    """One call's place under a quota. Taking it when held, or returning it when not, does nothing."""

    __slots__ = ("_held", "_limits", "_loans")

    def __init__(self, limits: Limits | None) -> None:
        self._limits = limits
        self._held = False
        self._loans = 0

    async def __aenter__(self) -> None:
        await self.take()

    async def __aexit__(self, *_: object) -> None:
        self.give_back()

    async def take(self) -> None:
        if self._limits is not None and not self._held:
            await self._limits._acquire()
            if self._held or self._loans:  # another branch of the same call moved meanwhile
                self._limits._release()
            else:
                self._held = True

    def give_back(self) -> None:
        if self._limits is not None and self._held:
            self._held = False
            self._limits._release()

    @asynccontextmanager
    async def lent(self, still_needed: Callable[[], bool]) -> AsyncIterator[None]:
        """Free the place while its holder waits for children, who may need that very place."""
        self._loans += 1
        self.give_back()
        try:
            yield
        finally:
            self._loans -= 1
            if not self._loans and still_needed():
                with anyio.CancelScope(shield=True):
                    await self.take()
                if not still_needed():
                    self.give_back()
