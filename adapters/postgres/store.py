"""A journal's tables in Postgres, and the transactions on them.

Text is stored as `bytea`, since `text` can hold neither NUL nor half of a surrogate pair. A run's `key` is
the SHA-256 of its id, which may be too long for an index. Every time is the server's.
"""

from collections.abc import Iterable, Iterator, Sequence
from datetime import timedelta
from hashlib import sha256
from typing import Any

from psycopg.sql import SQL, Composed, Identifier, Literal

from fanjoin.adapters.postgres.connections import Connections, PostgresFailure, Rows
from fanjoin.adapters.stores import stored
from fanjoin.adapters.stores.server import Write
from fanjoin.kernel.journal.store import JournalError, StoredRun

_RUNS_A_PRUNE = 200
_UNDEFINED_TABLE = "42P01"

_CREATE = """
CREATE TABLE {schema}.format (version integer PRIMARY KEY);
INSERT INTO {schema}.format VALUES ({version});
CREATE TABLE {schema}.runs (
    key bytea PRIMARY KEY,
    run_id bytea NOT NULL,
    question bytea NOT NULL,
    status text NOT NULL DEFAULT 'running',
    created timestamptz NOT NULL DEFAULT now(),
    updated timestamptz NOT NULL DEFAULT now(),
    length integer NOT NULL DEFAULT 1,
    lease text NOT NULL DEFAULT '',
    expires timestamptz NOT NULL DEFAULT '-infinity',
    last_write text NOT NULL DEFAULT ''
);
CREATE TABLE {schema}.entries (
    key bytea REFERENCES {schema}.runs ON DELETE CASCADE,
    number integer,
    checksum bigint NOT NULL,
    entry bytea NOT NULL,
    PRIMARY KEY (key, number)
)"""

_SIZE = "SELECT coalesce(sum(octet_length(entry)), 0) FROM {schema}.entries WHERE key = {key}"

_READ = """
SELECT length, entry, checksum FROM {schema}.runs LEFT JOIN {schema}.entries USING (key)
WHERE key = {key} ORDER BY number"""

_INSERT = """
WITH new AS (
    INSERT INTO {schema}.runs (key, run_id, question) VALUES ({key}, {run_id}, {question})
    ON CONFLICT DO NOTHING RETURNING key
)
INSERT INTO {schema}.entries SELECT key, 0, {checksum}, {entry} FROM new;"""

_CLAIM = """
UPDATE {schema}.runs SET lease = {lease}, expires = clock_timestamp() + {term}
WHERE key = {key} AND expires <= clock_timestamp();
SELECT lease FROM {schema}.runs WHERE key = {key}"""

# A lease that has run out still serves, as long as nobody else has claimed the run.
_APPEND = """
WITH accepted AS (
    UPDATE {schema}.runs AS run
    SET length = first + count, status = write.status, last_write = id,
        updated = clock_timestamp(), expires = clock_timestamp() + {term}
    FROM unnest(
        {keys}, {leases}::text[], {ids}::text[], {firsts}::int[], {counts}::int[], {statuses}::text[]
    ) AS write (key, lease, id, first, count, status)
    WHERE run.key = write.key AND run.lease = write.lease AND length = first AND last_write <> id
    RETURNING run.key, id
)
INSERT INTO {schema}.entries
SELECT key, number, checksum, entry FROM accepted JOIN unnest(
    {entry_ids}::text[], {numbers}::int[], {checksums}::bigint[], {entries}
) AS new (id, number, checksum, entry) USING (id);
SELECT lease, last_write FROM {schema}.runs WHERE key = ANY({keys})"""

_RECORD_LOSS = """
UPDATE {schema}.runs SET length = {length} WHERE key = {key} AND lease = {lease} AND length < {length}"""

# A row that is locked is being written, which renews it too. Waiting for it could deadlock.
_RENEW = """
UPDATE {schema}.runs SET expires = clock_timestamp() + {term} WHERE key IN (
    SELECT key FROM {schema}.runs JOIN unnest({keys}, {leases}::text[]) AS held (key, lease)
    USING (key, lease) FOR NO KEY UPDATE OF runs SKIP LOCKED
)"""

_RELEASE = "UPDATE {schema}.runs SET lease = '', expires = '-infinity' WHERE key = {key} AND lease = {lease}"

_LIST = """
SELECT run_id, question, status, extract(epoch FROM created), extract(epoch FROM updated), expires > now()
FROM {schema}.runs WHERE status = coalesce({status}, status) ORDER BY updated DESC"""

_PRUNE = """
DELETE FROM {schema}.runs WHERE key IN (
    SELECT key FROM {schema}.runs
    WHERE extract(epoch FROM now() - updated) >= {seconds}
        AND expires <= now() AND status <> ALL({kept}::text[])
    LIMIT {limit} FOR UPDATE SKIP LOCKED
) RETURNING 1"""


class Store:
    """The blocking operations of a journal in Postgres."""

    threads = 4
    group_chars = 1_000_000

    def __init__(self, connections: Connections, schema: str, lease_seconds: float, timeout: float) -> None:
        self._connections, self._schema = connections, schema
        self.lease_seconds, self.outage_seconds = lease_seconds, timeout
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
        question, entry = create or ("", "")
        rows = self._run(
            _INSERT + _CLAIM if create else _CLAIM,
            len(question) + len(entry),
            key=_key(run_id),
            lease=lease,
            run_id=stored.encoded(run_id),
            question=stored.encoded(question),
            entry=stored.encoded(entry),
            checksum=stored.checksum(run_id, 0, entry),
        )
        if not rows:
            raise stored.unknown(self._place, run_id)
        if rows != [(lease,)]:
            raise stored.busy(run_id)
        return self._entries(run_id)

    def append(self, writes: Sequence[Write]) -> dict[str, JournalError]:
        new = [(write, *each) for write in writes for each in enumerate(write.entries, write.first)]
        rows = self._run(
            _APPEND,
            sum(len(entry) for _, _, entry in new),
            keys=_array(_key(write.run_id) for write in writes),
            leases=[write.lease for write in writes],
            ids=[write.id for write in writes],
            firsts=[write.first for write in writes],
            counts=[len(write.entries) for write in writes],
            statuses=[write.status for write in writes],
            entry_ids=[write.id for write, _, _ in new],
            numbers=[number for _, number, _ in new],
            checksums=[stored.checksum(write.run_id, number, entry) for write, number, entry in new],
            entries=_array(stored.encoded(entry) for _, _, entry in new),
        )
        last_writes: dict[str, str] = dict(rows)
        return {
            write.id: self._mismatch(write) if write.lease in last_writes else stored.lost(write.run_id)
            for write in writes
            if last_writes.get(write.lease) != write.id
        }

    def renew(self, leases: dict[str, str]) -> None:
        self._run(_RENEW, keys=_array(map(_key, leases.values())), leases=list(leases))

    def release(self, run_id: str, lease: str) -> None:
        self._rows_if_created(_RELEASE, key=_key(run_id), lease=lease)

    def runs(self, status: str | None) -> Iterator[StoredRun]:
        stored_as = "running" if status == "interrupted" else status
        for run_id, question, *rest in self._run(_LIST, status=stored_as) if self._exists() else ():
            run = stored.listed(stored.decoded(run_id), stored.decoded(question), *rest)
            if status in (None, run.status):
                yield run

    def prune(self, seconds: float, unfinished: bool) -> int:
        kept, count = [] if unfinished else list(stored.UNFINISHED), 0
        while self._exists():
            count += (deleted := len(self._run(_PRUNE, seconds=seconds, kept=kept, limit=_RUNS_A_PRUNE)))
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
        has_schema = self._run("SELECT 1 FROM pg_namespace WHERE nspname = {name}", name=self._schema)
        try:
            self._run(_CREATE if has_schema else "CREATE SCHEMA {schema};" + _CREATE, version=stored.FORMAT)
        except PostgresFailure as error:
            if error.transient:
                raise
            if not self._exists():
                raise JournalError(f"the journal {self._schema!r} cannot be created: {error}") from None

    def _entries(self, run_id: str) -> list[str]:
        ((size,),) = self._run(_SIZE, key=_key(run_id))
        if not (rows := self._run(_READ, size, key=_key(run_id))):
            raise stored.unknown(self._place, run_id)
        found = [(stored.decoded(entry), checksum) for _, entry, checksum in rows if entry is not None]
        return stored.verified(self._place, run_id, rows[0][0], found)

    def _mismatch(self, write: Write) -> JournalError:
        """The owner's write did not fit. If entries are missing, record that, so that nobody resumes."""
        self._run(_RECORD_LOSS, key=_key(write.run_id), lease=write.lease, length=write.first)
        return JournalError(
            f"run {write.run_id!r} in {self._place} does not have the {write.first} entries that its owner"
            " knows of, as after a failover to a replica that lagged"
        )

    def _rows_if_created(self, statements: str, **values: Any) -> Rows | None:
        try:
            return self._run(statements, **values)
        except PostgresFailure as error:
            if error.state != _UNDEFINED_TABLE:
                raise
            return None

    def _run(self, statements: str, size: int = 0, /, **values: Any) -> Rows:
        """psycopg quotes the values."""
        values |= {"schema": Identifier(self._schema), "term": timedelta(seconds=self.lease_seconds)}
        return self._connections.run(SQL(statements).format(**values), size)


def _array(items: Iterable[bytes]) -> Composed:
    """psycopg misquotes a list of bytes where `standard_conforming_strings` is off."""
    return SQL("ARRAY[{}]::bytea[]").format(SQL(",").join(map(Literal, items)))


def _key(run_id: str) -> bytes:
    return sha256(stored.encoded(run_id)).digest()
