"""Where a kernel without a journal keeps the runs that have paused."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

from fanjoin.kernel.journal.store import Lease

MAX_CHARS = 256_000_000


class MemoryLease(Lease):
    """The kernel lets one caller at a time at a run, so there is nobody to fence out."""

    def __init__(self, first: str, kept: list[Any] | None, runs: "PausedRuns") -> None:
        self.entries: list[str] = [first]
        self.kept, self.chars, self.finished, self.in_use = kept, len(first), False, True
        self._runs = runs

    async def append(self, entries: Sequence[str], status: str) -> None:
        self.entries += entries
        self.chars += sum(map(len, entries))
        self.finished = status == "finished"

    async def release(self) -> None:
        self._runs.trim()
        self.in_use = False


class PausedRuns:
    """Past its bounds it forgets the runs that have finished since, and then those left alone longest."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._runs: OrderedDict[str, MemoryLease] = OrderedDict()

    def __contains__(self, run_id: object) -> bool:
        return run_id in self._runs

    def add(self, run_id: str, first: str, kept: list[Any] | None) -> Lease:
        lease = self._runs[run_id] = MemoryLease(first, kept, self)
        return lease

    def claim(self, run_id: str) -> Lease | None:
        if (lease := self._runs.get(run_id)) is not None:
            self._runs.move_to_end(run_id)
            lease.in_use = True
        return lease

    def trim(self) -> None:
        chars = sum(lease.chars for lease in self._runs.values())
        for run_id, lease in sorted(self._runs.items(), key=lambda pair: not pair[1].finished):
            if len(self._runs) <= self._most and chars <= MAX_CHARS:
                break
            if not lease.in_use:
                chars -= self._runs.pop(run_id).chars
