"""Opening a journal's file, and telling it from any other. Everything here blocks."""

import os
import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from fanjoin.adapters.stores.stored import FORMAT, decoded, newer
from fanjoin.kernel.journal.store import JournalError

LOCK_SECONDS = 5.0

_APPLICATION_ID = int.from_bytes(b"fjnl")
_SMALLEST_DATABASE = 512
_LARGEST_CHECKED = 8 << 20  # beyond this a full check would delay the first run, and reads find the damage
_SCHEMA = (
    """CREATE TABLE runs (
        run_id TEXT PRIMARY KEY, status TEXT NOT NULL, created REAL NOT NULL, updated REAL NOT NULL,
        length INTEGER NOT NULL, owner TEXT, lease TEXT, question TEXT NOT NULL)""",
    """CREATE TABLE entries (
        run_id TEXT NOT NULL, number INTEGER NOT NULL, checksum INTEGER NOT NULL, entry TEXT NOT NULL,
        PRIMARY KEY (run_id, number))""",
    f"PRAGMA application_id = {_APPLICATION_ID}",
    f"PRAGMA user_version = {FORMAT}",
)
_CAUSES = {
    sqlite3.SQLITE_BUSY: "is locked by another program",
    sqlite3.SQLITE_CANTOPEN: "cannot be opened; check its permissions, and its folder's",
    sqlite3.SQLITE_CORRUPT: "is corrupt",
    sqlite3.SQLITE_FULL: "cannot grow, because the disk is full",
    sqlite3.SQLITE_IOERR: "cannot be read or written; the disk may be full or failing",
    sqlite3.SQLITE_NOTADB: "is not a fanjoin journal, or is corrupt",
    sqlite3.SQLITE_READONLY: "is read-only, or its folder is",
}

# Closing any descriptor of a file drops the locks that SQLite holds on it, in the whole process.
_creating = threading.Lock()


def connect(path: Path, options: str, timeout: float = 0) -> sqlite3.Connection:
    uri = f"{path.as_uri()}?{options}"
    db = sqlite3.connect(uri, uri=True, timeout=timeout, isolation_level=None, check_same_thread=False)
    db.text_factory = decoded
    return db


def is_busy(error: Exception) -> bool:
    return _code(error) == sqlite3.SQLITE_BUSY


def as_journal_error(path: Path, error: sqlite3.Error | OSError) -> JournalError:
    cause = _CAUSES.get(_code(error), "cannot be used")
    failure = JournalError(f"the journal {path} {cause} ({getattr(error, 'strerror', None) or error})")
    failure.__cause__ = error
    return failure


def _code(error: Exception) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def _inode(path: Path) -> int | None:
    with suppress(FileNotFoundError, NotADirectoryError):
        return path.stat().st_ino
    return None


class File:
    """A journal's database file, which is opened on demand, and again if it has been replaced."""

    def __init__(self, path: Path) -> None:
        self.path, self._log = path, Path(f"{path}-wal")
        self._db: sqlite3.Connection | None = None
        self._identity: list[int | None] = []

    @contextmanager
    def opened(self, *, write: bool, create: bool = False) -> Iterator[sqlite3.Connection]:
        """A journal that is not there yet reads as an empty one, and only `create` makes it."""
        if self._identity != self._identify():  # what is written to a deleted file or log is lost
            self.close()
        if self._db is None and self._exists(create=create):
            if not os.access(self.path, os.W_OK) or not os.access(self.path.parent, os.W_OK):
                if write:
                    raise JournalError(f"the journal {self.path} is read-only, or its folder is")
                # Otherwise SQLite would make a log beside it, and leave that behind.
                with closing(connect(self.path, "mode=ro" if self._log.exists() else "immutable=1")) as db:
                    if self._is_set_up(db):
                        yield db
                        return
            else:
                self._open(create=create)
        if self._db is not None:
            self._is_set_up(self._db)  # a newer version may have converted it meanwhile
            yield self._db
            return
        with closing(sqlite3.connect(":memory:", isolation_level=None)) as empty:
            empty.executescript(";".join(_SCHEMA))
            yield empty

    def close(self) -> None:
        if self._db is not None:
            self._db.close()
        self._db = None

    def _identify(self) -> list[int | None]:
        return [_inode(self.path), _inode(self._log)]

    def _exists(self, *, create: bool) -> bool:
        if not self.path.parent.is_dir():
            raise JournalError(f"the journal {self.path} cannot be opened: its folder does not exist")
        with _creating, suppress(FileExistsError):
            if create:
                os.close(os.open(self.path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
        if not self.path.exists():
            return False
        if not self.path.is_file() or 0 < self.path.stat().st_size < _SMALLEST_DATABASE:
            raise JournalError(f"{self.path} is not a fanjoin journal: it is no SQLite database")
        return True

    def _open(self, *, create: bool) -> None:
        if self._log.exists():
            # Check it read-only first: closing a writer folds the log into a file that may not be ours.
            with closing(connect(self.path, "mode=ro", LOCK_SECONDS)) as reader:
                self._is_set_up(reader)
        db = self._db = connect(self.path, "mode=rw", LOCK_SECONDS)
        try:
            set_up = self._is_set_up(db)
            db.executescript("PRAGMA synchronous = FULL; PRAGMA fullfsync = ON; PRAGMA secure_delete = ON")
            if set_up:
                self._check(db)
            elif create:
                self._set_up(db)
            else:
                self.close()
        except BaseException:
            self.close()
            raise
        self._identity = self._identify()

    def _is_set_up(self, db: sqlite3.Connection) -> bool:
        """Gives false for an empty database, and raises for one that is not a journal of our format."""
        application, version, objects = db.execute(
            "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
        ).fetchone()
        if not (application or version or objects):
            return False
        if application != _APPLICATION_ID or version < 1:
            raise JournalError(f"{self.path} is not a fanjoin journal: it is another program's database")
        if version > FORMAT:
            raise newer(f"the journal {self.path}", version)
        return True

    def _check(self, db: sqlite3.Connection) -> None:
        if self.path.stat().st_size <= _LARGEST_CHECKED:
            [(finding,)] = db.execute("PRAGMA quick_check(1)").fetchall()
            if finding != "ok":
                raise JournalError(f"the journal {self.path} is corrupt ({finding.splitlines()[-1]})")

    def _set_up(self, db: sqlite3.Connection) -> None:
        deadline = time.monotonic() + LOCK_SECONDS
        while True:
            try:
                db.execute("PRAGMA journal_mode = WAL").fetchall()
                break
            except sqlite3.Error as error:  # here SQLite does not wait for a process that is doing the same
                if not is_busy(error) or time.monotonic() > deadline:
                    raise
                time.sleep(0.005)
        with db:
            db.execute("BEGIN IMMEDIATE")
            if not self._is_set_up(db):
                for statement in _SCHEMA:
                    db.execute(statement)
