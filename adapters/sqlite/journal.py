"""`SQLiteJournal`: the runs and their entries, as rows."""

import os
import secrets
import time
from collections.abc import Sequence
from datetime import timedelta
from functools import partial
from pathlib import Path
from sqlite3 import Connection, Cursor
from typing import Any

from fanjoin.adapters.sqlite.worker import Worker
from fanjoin.adapters.stores import stored
from fanjoin.kernel.journal.store import Journal, Lease, StoredRun


class SQLiteJournal(Journal):
    """A journal in one file, for any number of processes on one machine.

    The first run creates the file, readable by its owner alone. Its folder must exist, on a local disk.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        if (given := os.fspath(path)) in ("", ":memory:") or "://" in given:
            raise ValueError("a SQLiteJournal needs the path of a file, not a URL or a database in memory")
        self.path = Path(os.path.realpath(os.path.expanduser(given)))
        self._place = f"the journal {self.path}"
        self._worker = Worker(self.path)
        self._owner = self._worker.owner

    def __repr__(self) -> str:
        return f"SQLiteJournal({str(self.path)!r})"

    async def read(self, run_id: str) -> Sequence[str]:
        def read(db: Connection) -> list[str]:
            with db:
                db.execute("BEGIN")
                return self._entries(db, run_id)

        if not (entries := await self._worker.read(read)):
            raise stored.unknown(self._place, run_id)
        return entries

    async def claim(self, run_id: str, *, create: tuple[str, str] | None = None) -> Lease:
        lease = _Lease(self._worker, run_id)
        try:
            lease.entries = await self._worker.write(partial(self._claim, lease, create), create=bool(create))
        except BaseException:
            await lease.release()
            raise
        return lease

    async def runs(self, *, status: str | None = None) -> list[StoredRun]:
        return await self._worker.read(partial(self._runs, status))

    async def prune(self, *, older_than: timedelta, unfinished: bool = False) -> int:
        return await self._worker.write(partial(self._prune, stored.age_in_seconds(older_than), unfinished))

    async def aclose(self) -> None:
        await self._worker.close()

    def _entries(self, db: Connection, run_id: str) -> list[str]:
        (length,) = _sql(db, "SELECT length FROM runs WHERE run_id = ?", run_id).fetchone() or (0,)
        rows = _sql(db, "SELECT entry, checksum FROM entries WHERE run_id = ? ORDER BY number", run_id)
        return stored.verified(self._place, run_id, length, [(_text(entry), check) for entry, check in rows])

    def _claim(self, lease: "_Lease", create: tuple[str, str] | None, db: Connection) -> list[str]:
        run_id, owner = lease.run_id, self._owner
        mark = _sql(db, "SELECT owner, lease FROM runs WHERE run_id = ?", run_id).fetchone()
        if mark and owner.holds(*mark):
            raise stored.busy(run_id)
        entries = self._entries(db, run_id)
        if mark:
            owner.remove_if_dead(mark[0])
        elif create:
            entries, now = [create[1]], time.time()
            _sql(
                db, "INSERT INTO runs VALUES (?, 'running', ?, ?, 1, '', '', ?)", run_id, now, now, create[0]
            )
            _insert(db, run_id, 0, entries)
        else:
            raise stored.unknown(self._place, run_id)
        owner.add_lease(lease.token)
        _sql(db, "UPDATE runs SET owner = ?, lease = ? WHERE run_id = ?", owner.name, lease.token, run_id)
        return entries

    def _runs(self, status: str | None, db: Connection) -> list[StoredRun]:
        # Find dead owners before reading the runs, or one that ended in between would seem interrupted.
        marks = db.execute("SELECT owner, lease FROM runs WHERE status = 'running'").fetchall()
        dead = {mark for mark in marks if not self._owner.holds(*mark)}
        rows = _sql(
            db,
            "SELECT run_id, question, status, created, updated, owner, lease FROM runs"
            " WHERE status = coalesce(?, status) ORDER BY updated DESC, rowid DESC",
            "running" if status == "interrupted" else status,
        )
        runs = [
            stored.listed(_text(run_id), _text(question), state, created, updated, owned)
            for run_id, question, state, created, updated, owner, lease in rows
            for owned in [bool(owner) and (owner, lease) not in dead]
        ]
        return [run for run in runs if status in (None, run.status)]

    def _prune(self, seconds: float, unfinished: bool, db: Connection) -> int:
        rows = _sql(
            db, "SELECT run_id, status, owner, lease FROM runs WHERE updated <= ?", time.time() - seconds
        )
        expired = [
            (run_id,)
            for run_id, status, *mark in rows
            if (unfinished or status not in stored.UNFINISHED) and not self._owner.holds(*mark)
        ]
        db.executemany("DELETE FROM entries WHERE run_id = ?", expired)
        db.executemany("DELETE FROM runs WHERE run_id = ?", expired)
        self._owner.sweep()
        return len(expired)


class _Lease(Lease):
    """Ownership of one run, which lasts until it is released or its process dies."""

    def __init__(self, worker: Worker, run_id: str) -> None:
        self._worker, self.run_id, self.token = worker, run_id, secrets.token_hex(8)

    async def append(self, entries: Sequence[str], status: str) -> None:
        await self._worker.write(partial(self._append, list(entries), status))

    async def release(self) -> None:
        await self._worker.release(self.token, self._clear_owner)

    def _append(self, entries: list[str], status: str, db: Connection) -> None:
        row = _sql(
            db, "SELECT length FROM runs WHERE run_id = ? AND lease = ?", self.run_id, self.token
        ).fetchone()
        if row is None or self.token not in self._worker.owner.leases:
            raise stored.lost(self.run_id)
        _insert(db, self.run_id, row[0], entries)
        change = "UPDATE runs SET length = length + ?, status = ?, updated = ? WHERE run_id = ?"
        _sql(db, change, len(entries), status, time.time(), self.run_id)

    def _clear_owner(self, db: Connection) -> None:
        _sql(
            db,
            "UPDATE runs SET owner = '', lease = '' WHERE run_id = ? AND lease = ?",
            self.run_id,
            self.token,
        )


def _insert(db: Connection, run_id: str, first: int, entries: Sequence[str]) -> None:
    for number, entry in enumerate(entries, first):
        check = stored.checksum(run_id, number, entry)
        _sql(db, "INSERT INTO entries VALUES (?, ?, ?, ?)", run_id, number, check, entry)


def _sql(db: Connection, statement: str, *values: Any) -> Cursor:
    return db.execute(statement, [_storable(value) for value in values])


def _storable(value: Any) -> Any:
    """Text that is not valid Unicode is stored as a blob."""
    if isinstance(value, str) and not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError:
            return stored.encoded(value)
    return value


def _text(value: object) -> str:
    return stored.decoded(value) if isinstance(value, bytes) else str(value)
