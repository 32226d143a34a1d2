"""The order in which waiting calls are admitted. No I/O.

Runs take turns, one call each per round, and within a round the nearest deadline goes first. A run that
joins waits for the next round, so no stream of newcomers can starve an old one. Within a run, the call
that unblocks the most work goes first.
"""

import heapq
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count
from typing import Generic, TypeVar

T = TypeVar("T")


@dataclass(eq=False, slots=True)
class QueueOwner:
    """The identity of a run, by which a queue groups its calls."""

    revision: int = 0
    """Incremented whenever the weights of its calls may have changed."""


@dataclass(frozen=True, slots=True)
class Caller:
    """What a queue ranks a call by: its run, that run's deadline, and its weight."""

    owner: QueueOwner = field(default_factory=QueueOwner)
    deadline: float = math.inf
    weight: Callable[[], int] = int
    """Gives how much work waits for this call. It is a function, as that grows while the plan streams."""


class _RunQueue(Generic[T]):
    """The waiting calls of one run."""

    def __init__(self, owner: QueueOwner, deadline: float) -> None:
        self.owner, self.deadline = owner, deadline
        self.waiting: dict[T, tuple[int, Caller]] = {}
        self._ranked: list[tuple[int, int, T]] = []
        self._revision: int | None = None

    def add(self, item: T, arrival: int, caller: Caller) -> None:
        self.waiting[item] = (arrival, caller)
        if self._revision == self.owner.revision:
            heapq.heappush(self._ranked, (-caller.weight(), arrival, item))

    def first(self) -> T:
        if len(self.waiting) == 1:
            self._revision = None
            return next(iter(self.waiting))
        if self._revision != self.owner.revision:
            self._revision = self.owner.revision
            self._ranked = [
                (-caller.weight(), arrival, item) for item, (arrival, caller) in self.waiting.items()
            ]
            heapq.heapify(self._ranked)
        while (item := heapq.heappop(self._ranked)[-1]) not in self.waiting:
            pass
        return item


class FairQueue(Generic[T]):
    """A queue that is round-robin between runs, and by weight within a run."""

    def __init__(self) -> None:
        self._queues: dict[QueueOwner, _RunQueue[T]] = {}
        self._queue_of: dict[T, _RunQueue[T]] = {}
        self._turns: list[tuple[int, float, int, _RunQueue[T]]] = []
        self._round = 0
        self._arrivals = count()

    def __len__(self) -> int:
        return len(self._queue_of)

    def items(self) -> list[T]:
        return list(self._queue_of)

    def add(self, item: T, caller: Caller) -> None:
        if (queue := self._queues.get(caller.owner)) is None:
            queue = self._queues[caller.owner] = _RunQueue(caller.owner, caller.deadline)
            self._schedule(queue)
        queue.add(item, next(self._arrivals), caller)
        self._queue_of[item] = queue

    def discard(self, item: T) -> None:
        if (queue := self._queue_of.pop(item, None)) is None:
            return
        del queue.waiting[item]
        if not queue.waiting:
            del self._queues[queue.owner]
            # A blocked queue must not grow with every run that left it.
            if len(self._turns) > 2 * len(self._queues):
                self._turns = [turn for turn in self._turns if turn[-1].waiting]
                heapq.heapify(self._turns)

    def pop(self) -> T:
        while True:
            round, _, _, queue = heapq.heappop(self._turns)
            if queue.waiting:
                break
        self._round, item = round, queue.first()
        if len(queue.waiting) > 1:
            self._schedule(queue)
        self.discard(item)
        return item

    def _schedule(self, queue: _RunQueue[T]) -> None:
        heapq.heappush(self._turns, (self._round + 1, queue.deadline, next(self._arrivals), queue))
