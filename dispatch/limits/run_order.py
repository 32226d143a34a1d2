"""The order of one tenant's runs in a queue, and of each run's calls. No I/O.

Under overload, a run that is begun and not finished is waste. So runs go in this order:

1. Small runs that have begun, nearest deadline first.
2. Large runs that have begun, in turn. Between their turns a new run passes them, since it may be smaller.
3. New runs, by arrival. Those with less time pass others, but only for a while, so that none starves.
4. New runs at risk: those that have waited until they may not have time to finish. Left in their place, they
   would make every run begin just before its deadline. The one with most time left goes first.

A run that has spent nothing, and has too little time left to finish, is set aside. That is only a forecast,
so one such run at a time is tried if its tenant has nothing better to do, and one more after each success.
"""

import heapq
from typing import Generic, Literal, TypeVar

from fanjoin.dispatch.limits.caller import Caller
from fanjoin.dispatch.limits.durations import Durations
from fanjoin.dispatch.limits.heap import Heap

T = TypeVar("T")

_MOST_CALLS_OF_A_SMALL_RUN = 16

# A new run counts as having arrived later by this share of its time, or of the longest.
_PATIENCE, _LONGEST_SECONDS = 0.1, 300


class Kind(Generic[T]):
    """What a queue knows of the runs of one kind."""

    def __init__(self) -> None:
        self.durations = Durations()
        self.on_trial: set[QueuedRun[T]] = set()
        """The runs that are served though they seem hopeless."""
        self.most_on_trial = 1
        self.set_aside: dict[QueuedRun[T], None] = {}


class QueuedRun(Generic[T]):
    """One run at one quota, from its first call there to its end."""

    def __init__(self, caller: Caller, kind: Kind[T], arrival: int) -> None:
        self.owner, self.kind, self.arrival = caller.owner, kind, arrival
        self.deadline, self.had, self.due = caller.deadline, 0.0, 0.0
        """When its time runs out, how much it had when it began to wait, and its rank among new runs."""
        self.began_at: float | None = None
        self.outlook: Literal["good", "at risk", "hopeless"] = "good"
        self.calls = 0
        """How many it has asked for, whether they have been served or still wait."""
        self.cost = 0.0
        self.waiting: dict[T, tuple[int, Caller]] = {}
        self._ranked: list[tuple[int, int, T]] = []
        self._revision: int | None = None

    @property
    def is_large(self) -> bool:
        return self.calls > _MOST_CALLS_OF_A_SMALL_RUN

    def add(self, item: T, caller: Caller, now: float) -> None:
        if not self.waiting:
            self._revision, self._ranked = None, []
        # A deadline may be a nested planner's, and the calls around that planner may have more time.
        if not self.waiting or caller.deadline > self.deadline + 1:
            self.deadline, self.had, self.outlook = caller.deadline, caller.deadline - now, "good"
            self.due = now + _PATIENCE * min(self.had, _LONGEST_SECONDS)
        self.calls += 1
        self.waiting[item] = (self.calls, caller)
        if self._revision == self.owner.revision:
            heapq.heappush(self._ranked, (-caller.weight(), self.calls, item))

    def first(self) -> T:
        """The call that unblocks the most work."""
        if len(self.waiting) == 1:
            return next(iter(self.waiting))
        if self._revision != self.owner.revision:
            self._revision = self.owner.revision
            self._ranked = [
                (-caller.weight(), arrival, item) for item, (arrival, caller) in self.waiting.items()
            ]
            heapq.heapify(self._ranked)
        while self._ranked[0][-1] not in self.waiting:
            heapq.heappop(self._ranked)
        return self._ranked[0][-1]


class RunOrder(Generic[T]):
    """The runs of one tenant that have calls to be served."""

    def __init__(self) -> None:
        self.small: Heap[QueuedRun[T]] = Heap()
        self._large: Heap[QueuedRun[T]] = Heap()
        self._new: Heap[QueuedRun[T]] = Heap()
        self._at_risk: Heap[QueuedRun[T]] = Heap()
        self._place_of: dict[QueuedRun[T], Heap[QueuedRun[T]]] = {}
        self._owed = 0
        """How many calls the large runs get before the next new run passes them."""

    def __len__(self) -> int:
        return len(self._place_of)

    @property
    def are_all_at_risk(self) -> bool:
        return len(self._at_risk) == len(self._place_of)

    def update(self, run: QueuedRun[T]) -> None:
        """Put the run where it now belongs. One that has begun at another quota goes before its like."""
        old, is_unspent = self._place_of.pop(run, None), not run.owner.has_begun
        key: tuple[float, ...]
        if not run.waiting or (run.outlook == "hopeless" and is_unspent):
            place, key = None, ()
        elif run.began_at is not None:
            place, key = (self._large, ()) if run.is_large else (self.small, (run.deadline, run.arrival))
        elif run.outlook == "good":
            due = run.due + run.is_large * _PATIENCE * min(run.had, _LONGEST_SECONDS)
            place, key = self._new, (is_unspent, due, run.deadline, run.arrival)
        else:
            place, key = self._at_risk, (is_unspent, -run.deadline, run.arrival)
        if old is not None and old is not place:
            old.discard(run)
        if place is not None:
            self._place_of[run] = place
            place.set(run, key)

    def note_grown(self) -> None:
        """A run that began as a small one is large. The more of those pile up, the rarer passing becomes."""
        self._owed = max(self._owed, _MOST_CALLS_OF_A_SMALL_RUN * (len(self._large) - 1) ** 2)

    def note_served(self, run: QueuedRun[T]) -> None:
        """The caller must `update` the run."""
        if run.began_at is None:
            self._owed = len(self._large)
        elif run.is_large:
            self._owed -= 1
            self._large.discard(run)  # so that it rejoins at the back

    def set_aside_late_runs(self, now: float) -> bool:
        """Tell whether there were any."""
        before = len(self._new), len(self._at_risk)
        while self._new and _is_at_risk(run := self._new.first(), now):
            run.outlook = "at risk"
            self.update(run)
        while self and self.are_all_at_risk and _is_hopeless(run := self._at_risk.first(), now):
            if run in run.kind.on_trial or len(run.kind.on_trial) < run.kind.most_on_trial:
                run.kind.on_trial.add(run)
                break
            run.outlook, run.kind.set_aside[run] = "hopeless", None
            self.update(run)
        return before != (len(self._new), len(self._at_risk))

    def first(self) -> QueuedRun[T]:
        if self.small or not (self._new and self._large):
            return (self.small or self._large or self._new or self._at_risk).first()
        new, large = self._new.first(), self._large.first()
        is_smaller = not new.is_large or 2 * len(new.waiting) <= len(large.waiting)
        return new if self._owed <= 0 and (is_smaller or new.deadline < large.deadline - 1) else large


def _is_at_risk(run: QueuedRun[T], now: float) -> bool:
    return run.deadline - now < run.kind.durations.at_risk_below(run.had)


def _is_hopeless(run: QueuedRun[T], now: float) -> bool:
    return not run.owner.has_begun and run.deadline - now < run.kind.durations.hopeless_below(run.had)
