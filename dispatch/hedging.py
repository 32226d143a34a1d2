"""A second attempt at a call that is slower than 95% of its kind. The first to answer wins."""

import asyncio
import bisect
from collections import deque
from collections.abc import Callable, Coroutine
from typing import Any, Generic, TypeVar

import anyio

from fanjoin.dispatch.concurrency import Notifier, Nursery
from fanjoin.dispatch.limits.permit import Acquirable

T = TypeVar("T")

_DEFAULT_SHARE = 0.1
_FEWEST_TIMES = 20
_MOST_TIMES = 500
_MOST_SAVED = 10.0  # so that a long calm does not pay for doubling the load when a provider is struggling


class Racer:
    """An attempt's place in a race. This base class is for an attempt that has no rival."""

    __slots__ = ("nursery",)

    def __init__(self, nursery: Nursery) -> None:
        self.nursery = nursery
        """It is stopping if this attempt has been cancelled."""

    async def begin(self, permit: Acquirable | None) -> None:
        """Wait until a request may be sent. A hedge that finds no spare quota is cancelled here."""
        if permit is not None:
            await permit.acquire()

    def win(self) -> None:
        """Say that the answer has begun to come, which cancels the other attempt."""


Attempt = Callable[[Racer], Coroutine[Any, Any, T]]


def hedge_share(hedge: bool | float) -> float:
    """The share of extra calls that a `hedge` option allows."""
    if not isinstance(hedge, int | float) or not 0 <= hedge <= 1:
        raise ValueError(f"hedge must be True, or a share of extra calls between 0 and 1, not {hedge!r}")
    return _DEFAULT_SHARE if hedge is True else float(hedge)


class Hedging:
    """The recent latencies of one model or tool, and the number of extra calls that it has earned."""

    def __init__(self, hedge: bool | float) -> None:
        self.share = hedge_share(hedge)
        self.saved = 0.0
        self._recent: deque[float] = deque()
        self._sorted: list[float] = []

    async def race(self, attempt: Attempt[T], nursery: Nursery) -> T:
        async with Nursery(nursery) as racers:
            return await _Race(self, attempt, racers).run()

    @property
    def p95(self) -> float | None:
        return self._sorted[len(self._sorted) * 95 // 100] if len(self._sorted) >= _FEWEST_TIMES else None

    def observe(self, seconds: float) -> None:
        self.saved = min(self.saved + self.share, _MOST_SAVED)
        if len(self._recent) == _MOST_TIMES:
            del self._sorted[bisect.bisect_left(self._sorted, self._recent.popleft())]
        self._recent.append(seconds)
        bisect.insort(self._sorted, seconds)


class _Race(Generic[T]):
    """A first attempt, and the second that starts if the first is late."""

    def __init__(self, hedging: Hedging, attempt: Attempt[T], nursery: Nursery) -> None:
        self._hedging, self._attempt, self._nursery = hedging, attempt, nursery
        self._loop = asyncio.get_running_loop()
        self._racers: dict[Racer, asyncio.Task[T]] = {}
        self._winner: Racer | None = None
        self._began: float | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._ended = Notifier()

    async def run(self) -> T:
        first = self._start()
        try:
            while not (
                self._racers[self._winner].done()
                if self._winner
                else all(each.done() for each in self._racers.values())
            ):
                await self._ended.wait()
        finally:
            if self._timer is not None:
                self._timer.cancel()
        return self._racers[self._winner or first].result()

    async def begin(self, racer: Racer, permit: Acquirable | None) -> None:
        hedging = self._hedging
        if racer is next(iter(self._racers)):
            if permit is not None:
                await permit.acquire()
            if self._began is None:
                self._began = self._loop.time()  # time in a queue says nothing about the provider
                if hedging.p95 is not None:
                    # A hair later, so that a service whose time never varies is never hedged.
                    self._timer = self._loop.call_later(hedging.p95 * 1.001 + 0.001, self._hedge)
        elif hedging.saved >= 1 and (permit is None or await permit.acquire(only_if_spare=True)):
            hedging.saved -= 1
        else:
            racer.nursery.cancel()  # a hook would take any other exception for the service's failure
            await anyio.sleep_forever()

    def win(self, racer: Racer) -> None:
        if racer.nursery.stopping:
            raise asyncio.CancelledError
        if self._winner is None:
            self._winner = racer
            if self._began is not None:  # or a hook has answered, which says nothing about the provider
                # If the hedge won, the first would have taken longer still, which leaves the p95 as it is.
                self._hedging.observe(self._loop.time() - self._began)
            for other in self._racers.keys() - {racer}:
                other.nursery.cancel()

    def _hedge(self) -> None:
        if (
            self._winner is None
            and not self._nursery.stopping
            and not any(each.done() for each in self._racers.values())
        ):
            self._start()

    def _start(self) -> Racer:
        racer = _Rival(self, Nursery(self._nursery))
        self._racers[racer] = racer.nursery.spawn(self._try(racer))
        self._racers[racer].add_done_callback(lambda _: self._ended.notify_all())
        return racer

    async def _try(self, racer: Racer) -> T:
        value = await self._attempt(racer)
        racer.win()
        return value


class _Rival(Racer):
    """One of the two racers of a `_Race`."""

    __slots__ = ("_race",)

    def __init__(self, race: _Race[Any], nursery: Nursery) -> None:
        super().__init__(nursery)
        self._race = race

    async def begin(self, permit: Acquirable | None) -> None:
        await self._race.begin(self, permit)

    def win(self) -> None:
        self._race.win(self)
