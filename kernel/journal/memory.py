"""The journal of a kernel that was given none."""

import logging
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from typing import Any

from fanjoin.kernel.journal.store import Journal, Lease, StoredRun, UnknownRun

MAX_CHARS = 256_000_000

_log = logging.getLogger("fanjoin")


class _MemoryLease(Lease):
    """A run in memory, and its lease. The kernel lets one caller at a time at a run, so it is never busy."""

    def __init__(
        self, run: StoredRun, first: str, kept: list[Any] | None, trim: Callable[["_MemoryLease"], None]
    ) -> None:
        self.entries: list[str] = [first]
        self.run, self.kept, self.chars, self.in_use = run, kept, len(first), True
        self._trim = trim

    async def append(self, entries: Sequence[str], status: str) -> None:
        self.entries += entries
        self.chars += sum(map(len, entries))
        self.run = replace(self.run, status=status, updated=datetime.now(UTC))

    async def release(self) -> None:
        self._trim(self)
        self.in_use = False


class MemoryJournal(Journal):
    """A bounded journal in memory, to which a run is added only when it pauses.

    Past its bounds it forgets the runs that have finished since. Then, if there are too many, it forgets
    those left alone longest, and if they hold too much, the largest. The one largest run does not count
    towards `MAX_CHARS`, so that by itself it neither evicts the others nor is lost.
    """

    def __init__(self, max_runs: int) -> None:
        self._max_runs = max_runs
        self._runs: OrderedDict[str, _MemoryLease] = OrderedDict()

    def __contains__(self, run_id: object) -> bool:
        return run_id in self._runs

    def add(self, run_id: str, question: str, first: str, kept: list[Any] | None) -> Lease:
        """Store a run that has been under way for a while, with the values that it has `kept`."""
        now = datetime.now(UTC)
        run = StoredRun(run_id=run_id, question=question, status="running", created=now, updated=now)
        lease = self._runs[run_id] = _MemoryLease(run, first, kept, self._trim)
        return lease

    def kept(self, run_id: str) -> list[Any] | None:
        """A run's values that JSON cannot hold, for reading it without its lease."""
        return self._find(run_id).kept

    async def read(self, run_id: str) -> Sequence[str]:
        return tuple(self._find(run_id).entries)

    async def claim(self, run_id: str, *, create: tuple[str, str] | None = None) -> Lease:
        if create is not None and run_id not in self._runs:
            return self.add(run_id, *create, kept=[])
        lease = self._find(run_id)
        lease.in_use = True
        return lease

    async def runs(self, *, status: str | None = None) -> list[StoredRun]:
        runs = [each.run for each in self._runs.values() if status in (None, each.run.status)]
        return sorted(runs, key=lambda run: run.updated, reverse=True)

    async def prune(self, *, older_than: timedelta, unfinished: bool = False) -> int:
        before = datetime.now(UTC) - older_than
        old = [each.run for each in self._runs.values() if each.run.updated < before and not each.in_use]
        ids = [run.run_id for run in old if unfinished or run.status not in ("paused", "running")]
        for run_id in ids:
            del self._runs[run_id]
        return len(ids)

    async def aclose(self) -> None:
        """Its runs stay, since a kernel can be used again after it is closed."""

    def _find(self, run_id: str) -> _MemoryLease:
        if run_id not in self._runs:
            raise UnknownRun(f"this kernel holds no paused run {run_id!r}, and it has no journal")
        self._runs.move_to_end(run_id)
        return self._runs[run_id]

    def _trim(self, latest: _MemoryLease) -> None:
        by_age = sorted(self._runs.values(), key=lambda lease: lease.run.status != "finished")
        for lease in by_age:
            if len(self._runs) <= self._max_runs:
                break
            if not lease.in_use:
                self._forget(lease, f"more than max_paused={self._max_runs} runs have paused")
        # A run that is under way may be about to finish, so nobody is forgotten for its sake.
        counted = [each for each in self._runs.values() if not each.in_use or each is latest]
        counted.sort(key=lambda lease: (lease.run.status != "finished", -lease.chars))
        for lease in [each for each in counted if not each.in_use]:
            sizes = [each.chars for each in counted]
            if sum(sizes) - max(sizes) <= MAX_CHARS:
                break
            counted.remove(lease)
            self._forget(lease, f"the paused runs hold over {MAX_CHARS:,} characters")

    def _forget(self, lease: _MemoryLease, why: str) -> None:
        del self._runs[lease.run.run_id]
        if lease.run.status != "finished":
            _log.warning("the run %r is forgotten, as %s; give the kernel a journal", lease.run.run_id, why)
