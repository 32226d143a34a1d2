"""A priority queue whose items can be moved or removed, in amortised O(log n)."""

import heapq
from itertools import count
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class Heap(Generic[T]):
    """Items by key, lowest first. Of equal keys, the one that was set earliest goes first."""

    __slots__ = ("_entries", "_heap", "_serials")

    def __init__(self) -> None:
        self._entries: dict[T, tuple[Any, int, T]] = {}
        self._heap: list[tuple[Any, int, T]] = []
        """It also holds outdated entries, which are skipped, and cleared out when they are the majority."""
        self._serials = count()

    def __len__(self) -> int:
        return len(self._entries)

    def set(self, item: T, key: Any) -> None:
        if (old := self._entries.get(item)) is not None:
            if old[0] == key:
                return
            self.discard(item)
        self._entries[item] = entry = (key, next(self._serials), item)
        heapq.heappush(self._heap, entry)

    def discard(self, item: T) -> None:
        if self._entries.pop(item, None) is not None and len(self._heap) > 2 * len(self._entries):
            self._heap = list(self._entries.values())
            heapq.heapify(self._heap)

    def first(self) -> T:
        while self._entries.get((entry := self._heap[0])[-1]) is not entry:
            heapq.heappop(self._heap)
        return entry[-1]
