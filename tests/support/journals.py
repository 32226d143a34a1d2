"""A journal in memory, which a test can cut short as a crash would."""

import asyncio

from fanjoin import JournalError, RunBusy, UnknownRun
from fanjoin.adapters import Journal, Lease


class Notebook(Journal):
    """Each append takes `delay` seconds, and those past the first `room` fail."""

    def __init__(self, runs=None, *, delay=0, room=None):
        self.lines = {run_id: list(lines) for run_id, lines in (runs or {}).items()}
        self.delay, self.room, self.owned = delay, room, set()

    def cut(self, run_id, length):
        return Notebook({run_id: self.lines[run_id][:length]})

    async def read(self, run_id):
        if run_id not in self.lines:
            raise UnknownRun(f"there is no run {run_id!r}")
        return list(self.lines[run_id])

    async def claim(self, run_id, *, create=None):
        if run_id in self.owned:
            raise RunBusy(run_id)
        if create:
            self.lines.setdefault(run_id, [create[1]])
        lease = _Page(self, run_id, await self.read(run_id))
        self.owned.add(run_id)
        return lease

    async def runs(self, *, status=None):
        raise NotImplementedError

    async def prune(self, *, older_than, unfinished=False):
        raise NotImplementedError

    async def aclose(self):
        assert not self.owned


class _Page(Lease):
    def __init__(self, book, run_id, entries):
        self._book, self._run_id, self.entries = book, run_id, entries

    async def append(self, entries, status):
        book = self._book
        await asyncio.sleep(book.delay)
        if book.room is not None:
            if not book.room:
                raise JournalError("the disk is full")
            book.room -= 1
        book.lines[self._run_id] += entries

    async def release(self):
        self._book.owned.remove(self._run_id)
