"""A second try of a call that is slower than 95% of its kind. The first to answer wins."""

import asyncio
import bisect
from collections import deque
from collections.abc import Callable, Coroutine
from typing import Any, Generic, TypeVar

from fanjoin.dispatch.concurrency import Notifier, Nursery
from fanjoin.dispatch.limits.permit import Permit

T = TypeVar("T")

_DEFAULT_SHARE = 0.1
_FEWEST_TIMES = 20
_MOST_TIMES = 500
_MOST_SAVED = 10.0  # so that a long calm does not pay for doubling the load when a provider is struggling


class Attempt:
    """One try of a call. By itself it is the only one."""

    __slots__ = ("nursery",)

    def __init__(self, nursery: Nursery) -> None:
        self.nursery = nursery
        """It is stopping if this try has been cancelled."""

    async def begin(self, permit: Permit | None) -> None:
        if permit is not None:
            await permit.acquire()

    def win(self) -> None:
        """Say that the answer has begun to come, which cancels the other try."""


Try = Callable[[Attempt], Coroutine[Any, Any, T]]


class Hedging:
    """What one model or tool has learnt of its own speed, and how many extra calls it has earned."""

    def __init__(self, hedge: bool | float) -> None:
        if not isinstance(hedge, int | float) or not 0 <= hedge <= 1:
            raise ValueError(f"hedge must be True, or a share of extra calls between 0 and 1, not {hedge!r}")
        self.share = _DEFAULT_SHARE if hedge is True else float(hedge)
        self.saved = 0.0
        self._recent: deque[float] = deque()
        self._sorted: list[float] = []

    def run(self, attempt: Try[T], nursery: Nursery) -> Coroutine[Any, Any, T]:
        return self._race(attempt, nursery) if self.share else attempt(Attempt(nursery))

    async def _race(self, attempt: Try[T], nursery: Nursery) -> T:
        async with Nursery(nursery) as legs:
            return await _Race(self, attempt, legs).run()

    @property
    def p95(self) -> float | None:
        return self._sorted[len(self._sorted) * 95 // 100] if len(self._sorted) >= _FEWEST_TIMES else None

    def observe(self, seconds: float) -> None:
        self.saved = min(self.saved + self.share, _MOST_SAVED)
        if len(self._recent) == _MOST_TIMES:
            del self._sorted[bisect.bisect_left(self._sorted, self._recent.popleft())]
        self._recent.append(seconds)
        bisect.insort(self._sorted, seconds)


class _NoSpareQuota(Exception):
    pass


class _Race(Generic[T]):
    def __init__(self, hedging: Hedging, attempt: Try[T], nursery: Nursery) -> None:
        self._hedging, self._attempt, self._nursery = hedging, attempt, nursery
        self._loop = asyncio.get_running_loop()
        self._tries: dict[Attempt, asyncio.Task[T]] = {}
        self._winner: Attempt | None = None
        self._began = 0.0
        self._timer: asyncio.TimerHandle | None = None
        self._ended = Notifier()

    async def run(self) -> T:
        first = self._start()
        try:
            while not (
                self._tries[self._winner].done()
                if self._winner
                else all(each.done() for each in self._tries.values())
            ):
                await self._ended.wait()
        finally:
            if self._timer is not None:
                self._timer.cancel()
        return self._tries[self._winner or first].result()

    async def begin(self, leg: Attempt, permit: Permit | None) -> None:
        hedging = self._hedging
        if leg is next(iter(self._tries)):
            if permit is not None:
                await permit.acquire()
            self._began = self._loop.time()  # time in a queue says nothing about the provider
            if hedging.p95 is not None:
                # A hair later, so that a service whose time never varies is never hedged.
                self._timer = self._loop.call_later(hedging.p95 * 1.001 + 0.001, self._hedge)
        elif hedging.saved >= 1 and (permit is None or await permit.acquire(only_if_spare=True)):
            hedging.saved -= 1
        else:
            raise _NoSpareQuota

    def win(self, leg: Attempt) -> None:
        if leg.nursery.stopping:
            raise asyncio.CancelledError
        if self._winner is None:
            self._winner = leg
            # If the second try won, the first would have taken longer still, which leaves the p95 as it is.
            self._hedging.observe(self._loop.time() - self._began)
            for other in self._tries.keys() - {leg}:
                other.nursery.cancel()

    def _hedge(self) -> None:
        if (
            self._winner is None
            and not self._nursery.stopping
            and not any(each.done() for each in self._tries.values())
        ):
            self._start()

    def _start(self) -> Attempt:
        leg = _RacingAttempt(self, Nursery(self._nursery))
        self._tries[leg] = leg.nursery.spawn(self._try(leg))
        self._tries[leg].add_done_callback(lambda _: self._ended.notify_all())
        return leg

    async def _try(self, leg: Attempt) -> T:
        value = await self._attempt(leg)
        leg.win()
        return value


class _RacingAttempt(Attempt):
    __slots__ = ("_race",)

    def __init__(self, race: _Race[Any], nursery: Nursery) -> None:
        super().__init__(nursery)
        self._race = race

    async def begin(self, permit: Permit | None) -> None:
        await self._race.begin(self, permit)

    def win(self) -> None:
        self._race.win(self)
