"""A journal's tables in Postgres, and the statements on them, each of which is a transaction.

A run's `key` is the SHA-256 of its id, which may be too long for an index. Every time is the server's.
"""

from collections.abc import Iterator, Sequence
from datetime import timedelta
from hashlib import sha256
from typing import Any

from psycopg.sql import SQL, Identifier

from fanjoin.adapters.postgres.connections import Connections, PostgresFailure, Rows
from fanjoin.adapters.stores import stored
from fanjoin.adapters.stores.server import Write
from fanjoin.kernel.journal.store import JournalError, StoredRun

_RUNS_A_PRUNE = 200
_UNDEFINED_TABLE = "42P01"

_CREATE = """
CREATE TABLE {schema}.format (version integer PRIMARY KEY);
INSERT INTO {schema}.format VALUES (1);
CREATE TABLE {schema}.runs (
    key bytea PRIMARY KEY,
    run_id text NOT NULL,
    question text NOT NULL,
    status text NOT NULL DEFAULT 'running',
    created timestamptz NOT NULL DEFAULT now(),
    updated timestamptz NOT NULL DEFAULT now(),
    length integer NOT NULL DEFAULT 1,
    lease text NOT NULL,
    expires timestamptz NOT NULL,
    last_write text NOT NULL DEFAULT ''
);
CREATE TABLE {schema}.entries (
    key bytea REFERENCES {schema}.runs ON DELETE CASCADE,
    number integer,
    checksum bigint NOT NULL,
    entry text NOT NULL,
    PRIMARY KEY (key, number)
)"""

_SIZE = "SELECT coalesce(sum(octet_length(entry)), 0) FROM {schema}.entries WHERE key = $1"

_READ = """
SELECT length, entry, checksum FROM {schema}.runs LEFT JOIN {schema}.entries USING (key)
WHERE key = $1 ORDER BY number"""

_INSERT = """
WITH new AS (
    INSERT INTO {schema}.runs (key, lease, expires, run_id, question) VALUES ($1, $2, now() + $3, $4, $5)
    ON CONFLICT DO NOTHING RETURNING key
)
INSERT INTO {schema}.entries SELECT key, 0, $6, $7 FROM new RETURNING 1"""

_CLAIM = """
UPDATE {schema}.runs SET lease = $2, expires = clock_timestamp() + $3
WHERE key = $1 AND (expires <= clock_timestamp() OR lease = $2) RETURNING 1"""

# A lease that has run out still serves, as long as nobody else has claimed the run.
_APPEND = """
WITH accepted AS (
    UPDATE {schema}.runs AS run
    SET length = first + count, status = write.status, last_write = id,
        updated = clock_timestamp(), expires = clock_timestamp() + $1
    FROM unnest($2::bytea[], $3::text[], $4::text[], $5::int[], $6::int[], $7::text[])
        AS write (key, lease, id, first, count, status)
    WHERE run.key = write.key AND run.lease = write.lease AND length = first AND last_write <> id
    RETURNING run.key, id
), inserted AS (
    INSERT INTO {schema}.entries SELECT key, number, checksum, entry
    FROM unnest($8::text[], $9::int[], $10::bigint[], $11::text[]) AS new (id, number, checksum, entry)
    JOIN accepted USING (id)
)
SELECT id FROM accepted"""

_LAST_WRITES = "SELECT lease, last_write FROM {schema}.runs WHERE key = ANY($1)"

_RECORD_LOSS = "UPDATE {schema}.runs SET length = $3 WHERE key = $1 AND lease = $2 AND length < $3"

# A row that is locked is being written, which renews it too. Waiting for it could deadlock.
_RENEW = """
UPDATE {schema}.runs SET expires = clock_timestamp() + $3 WHERE key IN (
    SELECT key FROM {schema}.runs JOIN unnest($1::bytea[], $2::text[]) AS held (key, lease)
    USING (key, lease) FOR NO KEY UPDATE OF runs SKIP LOCKED
)"""

_RELEASE = "UPDATE {schema}.runs SET lease = '', expires = '-infinity' WHERE key = $1 AND lease = $2"

_LIST = """
SELECT run_id, question, status, extract(epoch FROM created), extract(epoch FROM updated), expires > now()
FROM {schema}.runs WHERE status = coalesce($1, status) ORDER BY updated DESC"""

_PRUNE = """
DELETE FROM {schema}.runs WHERE key IN (
    SELECT key FROM {schema}.runs
    WHERE extract(epoch FROM now() - updated) >= $1::float8 AND expires <= now() AND status <> ALL($2::text[])
    LIMIT $3 FOR UPDATE SKIP LOCKED
) RETURNING 1"""


class Store:
    """The blocking operations of a journal in Postgres."""

    threads = 4
    group_chars = 1_000_000

    def __init__(self, connections: Connections, schema: str, lease_seconds: float, timeout: float) -> None:
        self._connections, self._schema = connections, schema
        self.lease_seconds, self.outage_seconds = lease_seconds, timeout
        self._term = timedelta(seconds=lease_seconds)
        self._place = f"the journal {schema!r} at {connections.address}"

    def read(self, run_id: str) -> list[str]:
        if not self._exists():
            raise stored.unknown(self._place, run_id)
        return self._entries(run_id)

    def claim(self, run_id: str, lease: str, create: tuple[str, str] | None) -> list[str]:
        if not self._exists():
            if not create:
                raise stored.unknown(self._place, run_id)
            self._create()
        holder = (_key(run_id), lease, self._term)
        if create:
            question, entry = create
            new = (_escaped(run_id), _escaped(question), stored.checksum(run_id, 0, entry), _escaped(entry))
            if self._run(_INSERT, *holder, *new, size=len(question) + len(entry)):
                return [entry]
        if self._run(_CLAIM, *holder):
            return self._entries(run_id)
        is_stored = self._run(_LAST_WRITES, [_key(run_id)])
        raise stored.busy(run_id) if is_stored else stored.unknown(self._place, run_id)

    def append(self, writes: Sequence[Write]) -> dict[str, JournalError]:
        runs = [(_key(w.run_id), w.lease, w.id, w.first, len(w.entries), w.status) for w in writes]
        entries = [
            (write.id, number, stored.checksum(write.run_id, number, entry), _escaped(entry))
            for write in writes
            for number, entry in enumerate(write.entries, write.first)
        ]
        size = sum(len(entry) for *_, entry in entries)
        accepted = set(self._run(_APPEND, self._term, *_columns(runs, 6), *_columns(entries, 4), size=size))
        if not (rest := [write for write in writes if (write.id,) not in accepted]):
            return {}
        # An earlier try, whose reply was lost, may have stored them.
        last_writes: dict[str, str] = dict(self._run(_LAST_WRITES, [_key(write.run_id) for write in rest]))
        return {
            write.id: self._mismatch(write) if write.lease in last_writes else stored.lost(write.run_id)
            for write in rest
            if last_writes.get(write.lease) != write.id
        }

    def renew(self, leases: dict[str, str]) -> None:
        self._run(_RENEW, list(map(_key, leases.values())), list(leases), self._term)

    def release(self, run_id: str, lease: str) -> None:
        self._rows_if_created(_RELEASE, _key(run_id), lease)

    def runs(self, status: str | None) -> Iterator[StoredRun]:
        stored_as = "running" if status == "interrupted" else status
        for run_id, question, *rest in self._run(_LIST, stored_as) if self._exists() else ():
            run = stored.listed(_unescaped(run_id), _unescaped(question), *rest)
            if status in (None, run.status):
                yield run

    def prune(self, seconds: float, unfinished: bool) -> int:
        kept, count = [] if unfinished else list(stored.UNFINISHED), 0
        while self._exists():
            count += (deleted := len(self._run(_PRUNE, seconds, kept, _RUNS_A_PRUNE)))
            if deleted < _RUNS_A_PRUNE:
                break
        return count

    def close(self) -> None:
        self._connections.close()

    def _exists(self) -> bool:
        """Whether the tables have been created. Raises `JournalError` if they are not in our format."""
        match self._rows_if_created("SELECT version FROM {schema}.format"):
            case None:
                return False
            case [(stored.FORMAT,)]:
                return True
            case [(int(version),)] if version > stored.FORMAT:
                raise stored.newer(self._place, version)
        raise JournalError(f"{self._place} is not a fanjoin journal: its table `format` holds something else")

    def _create(self) -> None:
        """Of several processes that try at once, one succeeds, and the rest fail once it has committed."""
        # Even with IF NOT EXISTS, CREATE SCHEMA needs a right that the owner of an empty schema may lack.
        has_schema = self._run("SELECT 1 FROM pg_namespace WHERE nspname = $1", self._schema)
        try:
            self._run(_CREATE if has_schema else "CREATE SCHEMA {schema};" + _CREATE)
        except PostgresFailure as error:
            if error.transient:
                raise
            if not self._exists():
                raise JournalError(f"the journal {self._schema!r} cannot be created: {error}") from None

    def _entries(self, run_id: str) -> list[str]:
        ((size,),) = self._run(_SIZE, _key(run_id))
        if not (rows := self._run(_READ, _key(run_id), size=size)):
            raise stored.unknown(self._place, run_id)
        found = [(_unescaped(entry), checksum) for _, entry, checksum in rows if entry is not None]
        return stored.verified(self._place, run_id, rows[0][0], found)

    def _mismatch(self, write: Write) -> JournalError:
        """The owner's write did not fit. If entries are missing, record that, so that nobody resumes."""
        self._run(_RECORD_LOSS, _key(write.run_id), write.lease, write.first)
        return JournalError(
            f"run {write.run_id!r} in {self._place} does not have the {write.first} entries that its owner"
            " knows of, as after a failover to a replica that lagged"
        )

    def _rows_if_created(self, statement: str, *values: Any) -> Rows | None:
        try:
            return self._run(statement, *values)
        except PostgresFailure as error:
            if error.state != _UNDEFINED_TABLE:
                raise
            return None

    def _run(self, statement: str, *values: Any, size: int = 0) -> Rows:
        statement = SQL(statement).format(schema=Identifier(self._schema)).as_string()
        return self._connections.run(statement, values, size)


def _columns(rows: Sequence[tuple[Any, ...]], width: int) -> list[list[Any]]:
    return [[row[column] for row in rows] for column in range(width)]


def _escaped(text: str) -> str:
    """No database holds NUL, and only ASCII suits every encoding. A leading backslash marks escaped text."""
    is_plain = text.isascii() and "\0" not in text and not text.startswith("\\")
    return text if is_plain else "\\" + text.encode("unicode_escape").decode()


def _unescaped(text: str) -> str:
    return text[1:].encode().decode("unicode_escape", "replace") if text.startswith("\\") else text


def _key(run_id: str) -> bytes:
    return sha256(stored.encoded(run_id)).digest()
