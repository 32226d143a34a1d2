"""When a batch starts its next run. No I/O.

A quota is busy for as long as some call waits for it, and it serves the runs that have begun before those
that have not. So a batch keeps a few runs waiting for their first call, and adds one whenever one of them is
let through. That needs no knowledge of the limits, and follows them as they change or as others use them.

A run that no quota is holding to its pace must be bounded by count instead. That is one that has met no
limit, or is stuck in a queue further on, or has ended and is not yet read.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

from fanjoin.dispatch.concurrency import Notifier
from fanjoin.dispatch.limits.limits import Limits

_MOST_UNPACED = 64
_MOST_RUNS = 5000  # under limits so high that they never make a call wait

# A large batch keeps more runs in line, so that the quota has work while they are replaced.
_FEWEST_IN_LINE, _RUNS_FOR_EACH_IN_LINE = 2, 8


class Pacer:
    """The count of a batch's runs, by what they are doing. `max_runs` replaces both bounds on it."""

    def __init__(self, max_runs: int | None) -> None:
        self._most_unpaced, self._most_runs = max_runs or _MOST_UNPACED, max_runs or _MOST_RUNS
        self._running: set[Place] = set()
        self._in_line: set[Place] = set()
        self._unpaced: set[Place] = set()
        self._changed = Notifier()

    async def wait_for_room(self) -> None:
        while not self._has_room():
            await self._changed.wait()

    def add(self) -> "Place":
        self._running.add(place := Place(self._sort))
        self._sort(place)
        return place

    def end(self, place: "Place") -> None:
        self._running.remove(place)
        self._in_line.discard(place)
        self._unpaced.add(place)
        self._changed.notify_all()

    def remove(self, place: "Place") -> None:
        """Its result has been read."""
        self._unpaced.remove(place)
        self._changed.notify_all()

    def _has_room(self) -> bool:
        return (
            len(self._running) < self._most_runs
            and len(self._unpaced) < self._most_unpaced
            and len(self._in_line) < _FEWEST_IN_LINE + len(self._running) // _RUNS_FOR_EACH_IN_LINE
        )

    def _sort(self, place: "Place") -> None:
        if place in self._running:
            (self._in_line.add if place.is_in_line else self._in_line.discard)(place)
            (self._unpaced.discard if place.is_paced else self._unpaced.add)(place)
            if self._has_room():
                self._changed.notify_all()


StopClock = Callable[[], AbstractContextManager[None]]


class Place:
    """One run of a batch, which reports its waits.

    Until a limit has let it through, it is the batch that keeps it waiting, which costs it none of its time.
    """

    def __init__(self, changed: Callable[["Place"], None]) -> None:
        self.is_admitted = False
        """Whether its kernel has let its planner start."""
        self.has_begun = False
        """Whether a limit has let a call of it through."""
        self._changed, self._waits, self._has_called = changed, 0, False
        self._free_waits = 0
        self._stopped_clock = ExitStack()

    @property
    def is_in_line(self) -> bool:
        return not self.is_admitted or (self._waits > 0 and not self._has_called)

    @property
    def is_paced(self) -> bool:
        return self.has_begun and not self._waits

    def admit(self) -> None:
        self.is_admitted = True
        self._changed(self)

    @contextmanager
    def waiting(self, stop_clock: StopClock, *quotas: Limits | None) -> Iterator[None]:
        """The block waits to make a call under these quotas or, given none, for the run's admission."""
        is_limited = any(each is not None and each._settings for each in quotas)
        # Later waits under no limit are charged, or a run that waits for a stuck thread would never end.
        is_free = not self.has_begun and (is_limited or not self._has_called)
        if is_free and not self._free_waits:
            self._stopped_clock.enter_context(stop_clock())
        self._waits += 1
        self._free_waits += is_free
        self._changed(self)
        try:
            yield
            self._has_called |= bool(quotas)
            self.has_begun |= is_limited
        finally:
            self._waits -= 1
            self._free_waits -= is_free
            if self.has_begun or not self._free_waits:
                self._stopped_clock.close()
            self._changed(self)
