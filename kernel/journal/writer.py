"""Writing down what a run does, in the order that it happens.

Each entry follows those that led to it, so whatever a crash leaves of them can be replayed.
"""

import asyncio
from collections.abc import Callable
from functools import cached_property
from typing import Any, Protocol

from fanjoin.dispatch.concurrency import Notifier, Nursery, start_task, wait_uncancellable
from fanjoin.kernel.journal.entries import Entry, ReplyEntry, TaskEntry, Waited, dump, shared_ids
from fanjoin.kernel.journal.store import Lease
from fanjoin.kernel.values.codec import Encoder
from fanjoin.kernel.values.large import Reader
from fanjoin.kernel.values.shared import SharedParts


class Recordable(Protocol):
    """Something that has ended, and whose entry is made only if it has to be stored."""

    def entry(self) -> Entry: ...


_Unstored = str | Entry | Recordable


class JournalWriter:
    """The queue of a run's entries, which it stores in batches while the run goes on.

    A run without a journal has no lease until it pauses. Until then, its entries are only gathered.

    Args:
        nursery: The run's outermost one.
        now: Gives the seconds since the run began.
    """

    def __init__(
        self, lease: Lease | None, nursery: Nursery, now: Callable[[], float], *, may_pause: bool
    ) -> None:
        self.lease = lease
        self.kept: list[Any] | None = [] if lease is None else lease.kept
        self.open_replies: dict[str, Callable[[], Entry | None]] = {}
        """The replies whose readers may act on them before they end, by path. Each gives what is new."""
        self.is_held = False
        """Whether entries are kept from the store for now."""
        self.on_failure: list[Callable[[Exception], None]] = []
        # A value can change after its task has ended, but a run that cannot pause should not pay for a copy.
        self.dumps_at_once = may_pause or lease is not None
        self._nursery, self._now = nursery, now
        self._is_sealed = False
        self._unstored: list[_Unstored] = []
        self._written = self._stored = 0
        self._storing: asyncio.Task[None] | None = None
        self._progress = Notifier()

    @cached_property
    def _shared(self) -> SharedParts:
        return SharedParts(self.kept, shared_ids(self.lease.entries if self.lease else ()))

    def reader(self) -> Reader:
        """For reading ahead a large value that an entry is about to hold."""
        return Encoder(self._shared).reader()

    def write(self, entry: Entry) -> None:
        # Half a reply can only be replayed as cut off, which a mere cancellation is not worth.
        if not (self._nursery.stopping and _is_cancellation(entry)):
            self._catch_up(before=entry.path)
        self._add(entry)
        self._store_soon()

    def write_with_next(self, entry: Entry) -> None:
        """For an entry that matters only if another follows, and so needs no trip to the store of its own."""
        self._add(entry)

    def defer(self, subject: Recordable) -> None:
        if not self._is_sealed:
            self._unstored.append(subject)

    def _catch_up(self, before: str) -> None:
        """Write what has arrived of the open replies, since whatever comes next may have come of it."""
        if self.dumps_at_once and not self._is_sealed:
            for path, unrecorded in self.open_replies.items():
                if path == before:
                    break
                if entry := unrecorded():
                    self._add(entry)

    def release(self) -> None:
        """Store what has been held."""
        self.is_held = False
        self._store_soon()

    async def flush(self) -> None:
        """Wait until all that was written is safe. If it never will be, the run is being stopped."""
        needed = self._written
        while self._stored < needed and not self._is_sealed:
            await self._progress.wait()
        if self._is_sealed:
            raise asyncio.CancelledError

    def seal(self) -> None:
        """Drop all later entries."""
        self._is_sealed = True
        self._progress.notify_all()

    def discard(self) -> None:
        """The run has ended without a journal or a pause, so nothing will be stored."""
        self._unstored.clear()

    async def close(self, last: Entry | None, status: str) -> None:
        """Store what is left. Raises `JournalError`."""
        self.seal()
        await wait_uncancellable(
            lambda: [self._storing] if self._storing and not self._storing.done() else []
        )
        self._unstored += [last] if last else []
        if self._unstored and not self.is_held:
            await self._store(status)

    def _add(self, entry: Entry) -> None:
        entry.time = self._now()
        if not self._is_sealed:
            self._unstored.append(dump(entry, self._shared) if self.dumps_at_once else entry)
            self._written += 1

    def _store_soon(self) -> None:
        is_idle = self._storing is None or self._storing.done()
        if self.lease is not None and is_idle and not (self.is_held or self._is_sealed):
            self._storing = start_task(self._keep_storing())

    async def _keep_storing(self) -> None:
        """What is written while one batch is being stored makes up the next."""
        try:
            while self._unstored and not self._is_sealed:
                await self._store("running")
        except Exception as error:
            self.is_held = True  # a later entry must not be stored without the earlier ones
            for callback in self.on_failure:
                callback(error)

    async def _store(self, status: str) -> None:
        assert self.lease is not None
        batch, self._unstored = self._unstored, []
        await self.lease.append([self._line(each) for each in batch], status)
        self._stored += len(batch)
        self._progress.notify_all()

    def _line(self, item: _Unstored) -> str:
        if isinstance(item, str):
            return item
        return dump(item if isinstance(item, Entry) else item.entry(), self._shared)


def _is_cancellation(entry: Entry) -> bool:
    match entry:
        case TaskEntry(task=record) | ReplyEntry(call=record):
            return record.state == "cancelled"
    return isinstance(entry, Waited)
