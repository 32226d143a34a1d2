"""The thread that does a journal's disk work. Writes that wait together share one commit."""

import os
import sqlite3
import threading
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, TypeVar

from fanjoin.adapters.sqlite.file import File, as_journal_error
from fanjoin.adapters.sqlite.owner import Owner
from fanjoin.adapters.stores.threads import Threads
from fanjoin.kernel.journal.store import JournalError

T = TypeVar("T")
Work = Callable[[sqlite3.Connection], T]


@dataclass
class _Write(Generic[T]):
    """A write that waits for the next commit."""

    work: Work[T]
    create: bool
    outcome: Future[T] = field(default_factory=Future)


class Worker:
    """The single thread that reads and writes one journal's file."""

    def __init__(self, path: Path) -> None:
        self._file, self.owner = File(path), Owner(path)
        self._reset()
        weakref.finalize(self, _finalize, self._file, self.owner).atexit = False
        with _forking:
            _workers.add(self)

    def _reset(self) -> None:
        self._thread = Threads(1)
        self._working = threading.Lock()
        self._writes: deque[_Write[Any]] = deque()
        self._owner_clears: list[Work[None]] = []

    async def read(self, work: Work[T]) -> T:
        def read() -> T:
            with self._file.opened(write=False) as db:
                return work(db)

        return await self._submit(read)

    async def write(self, work: Work[T], *, create: bool = False) -> T:
        """Whichever write gets the thread first commits all that are waiting."""
        self._writes.append(write := _Write(work, create))
        await self._submit(lambda: None if write.outcome.done() else self._commit())
        return write.outcome.result()

    async def release(self, lease: str, clear_owner: Work[None]) -> None:
        """Give up a lease, and clear the owner from its run's row.

        Releases that wait together share a commit. The last lease needs none: dropping it deletes the owner's
        lock file, which frees every run that names this owner.
        """

        def drop() -> bool:
            if lease in self.owner.leases:
                self._owner_clears.append(clear_owner)
                self.owner.remove_lease(lease)
            if not self.owner.leases:
                self._owner_clears.clear()
            return clear_owner in self._owner_clears

        if await self._submit(drop):
            await self._submit(lambda: self._commit() if clear_owner in self._owner_clears else None)

    async def close(self) -> None:
        await self._thread.close(lambda: self._locked(self._file.close))

    async def _submit(self, job: Callable[[], T]) -> T:
        return await self._thread.run(lambda: self._locked(job))

    def _locked(self, job: Callable[[], T]) -> T:
        with self._working:
            try:
                return job()
            except (sqlite3.Error, OSError) as error:
                raise as_journal_error(self._file.path, error) from error

    def _commit(self) -> None:
        writes = [self._writes.popleft() for _ in range(len(self._writes))]
        try:
            with self._file.opened(write=True, create=any(each.create for each in writes)) as db, db:
                db.execute("BEGIN IMMEDIATE")
                for clear_owner in self._owner_clears:
                    clear_owner(db)
                results = [(each, self._attempt(each, db)) for each in writes]
        except Exception as error:
            failure = (
                as_journal_error(self._file.path, error)
                if isinstance(error, sqlite3.Error | OSError)
                else error
            )
            for each in writes:
                if not each.outcome.done():
                    each.outcome.set_exception(failure)
            return
        self._owner_clears.clear()  # after a failure they stay, for the next commit
        for each, result in results:
            if not each.outcome.done():
                each.outcome.set_result(result)

    def _attempt(self, write: _Write[T], db: sqlite3.Connection) -> T | None:
        """Run one write in a savepoint, so that its `JournalError` does not fail the others."""
        db.execute("SAVEPOINT write")
        result = None
        try:
            result = write.work(db)
        except JournalError as error:
            db.execute("ROLLBACK TO write")
            write.outcome.set_exception(error)
        db.execute("RELEASE write")
        return result


def _finalize(file: File, owner: Owner) -> None:
    file.close()
    for lease in list(owner.leases):
        owner.remove_lease(lease)


# SQLite's connections must not cross a fork: the child would believe that it had the parent's locks.
_workers = weakref.WeakSet[Worker]()
_stopped: list[Worker] = []
_forking = threading.Lock()


def _before_fork() -> None:
    _forking.acquire()
    _stopped.extend(_workers)
    for worker in _stopped:
        worker._working.acquire()
        worker._file.close()


def _after_fork(*, in_child: bool) -> None:
    while _stopped:
        (worker := _stopped.pop())._working.release()
        if in_child:
            worker.owner.forget()
            worker._reset()
    _forking.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork,
        after_in_parent=lambda: _after_fork(in_child=False),
        after_in_child=lambda: _after_fork(in_child=True),
    )
