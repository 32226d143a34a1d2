"""Telling whether the owner of a run is still alive. Everything here blocks.

While a journal object has leases, it holds a lock on an empty file beside the journal, and the system frees
that lock when the process dies. No clock or process id is involved, so a slow owner is never taken for dead,
and a reused process id fools nobody. SQLite takes the lock, because it can on every system, and between
connections of one process too.
"""

import os
import re
import secrets
import sqlite3
from contextlib import closing, suppress
from pathlib import Path

from fanjoin.adapters.sqlite.file import connect, is_busy

_NAME = re.compile("[0-9a-f]{16}")


class Owner:
    """A journal object's identity as an owner of runs: its leases, and the lock that shows it alive."""

    def __init__(self, journal: Path) -> None:
        self._journal = journal
        self._lock: sqlite3.Connection | None = None
        self.name = ""
        self.leases: set[str] = set()

    def add_lease(self, lease: str) -> None:
        """Call it within a write transaction, so that `sweep` cannot see the file before it is locked."""
        self.leases.add(lease)
        if self._lock is None:
            self.name = secrets.token_hex(8)
            file = self._file(self.name)
            os.close(os.open(file, os.O_CREAT | os.O_EXCL, self._journal.stat().st_mode & 0o666))
            lock = connect(file, "mode=rw")
            lock.executescript("PRAGMA journal_mode = OFF; BEGIN EXCLUSIVE")
            self._lock = lock

    def remove_lease(self, lease: str) -> None:
        self.leases.discard(lease)
        if self.name and not self.leases:
            file = self._file(self.name)
            self.forget()
            with suppress(OSError):
                file.unlink()

    def forget(self) -> None:
        """Give up the leases but leave the lock file, as a forked child must: its parent is the owner."""
        if self._lock is not None:
            self._lock.close()
        self._lock, self.name, self.leases = None, "", set()

    def holds(self, owner: str | None, lease: str | None) -> bool:
        """Whether a run whose row names this owner and lease has a live owner."""
        return lease in self.leases if owner == self.name else self.is_alive(owner)

    def is_alive(self, owner: str | None) -> bool:
        if not isinstance(owner, str) or not _NAME.fullmatch(owner):
            return False
        try:
            with closing(connect(self._file(owner), "mode=ro")) as probe:
                probe.execute("PRAGMA schema_version")
        except sqlite3.Error as error:
            if is_busy(error):
                return True
            if self._file(owner).exists():
                raise
        return False

    def sweep(self) -> None:
        """Delete the files of dead owners. Only within a write transaction."""
        prefix = self._file("").name
        for name in os.listdir(self._journal.parent):
            if name.startswith(prefix) and _NAME.fullmatch(owner := name.removeprefix(prefix)):
                self.remove_if_dead(owner)

    def remove_if_dead(self, owner: str | None) -> None:
        if owner and _NAME.fullmatch(owner) and not self.is_alive(owner):
            with suppress(OSError):
                self._file(owner).unlink()

    def _file(self, owner: str) -> Path:
        return Path(f"{self._journal}-owner-{owner}")
