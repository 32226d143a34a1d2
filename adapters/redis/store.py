"""A journal's keys in Redis, and the calls of its script. Each blocks, and is safe to repeat."""

from collections.abc import Iterator, Sequence
from typing import Any

from fanjoin.adapters.redis.connection import Connection, RedisFailure
from fanjoin.adapters.stores import stored
from fanjoin.kernel.journal.store import JournalError, StoredRun

_RUNS_A_CALL = 200


class Store:
    """The blocking operations of a journal in Redis."""

    def __init__(self, url: str, prefix: str, lease_seconds: float, trust_restarts: bool) -> None:
        self.connection, self.lease_seconds = Connection(url, "journal.lua"), lease_seconds
        self._trust_restarts = trust_restarts
        self._prefix = f"{prefix}:journal".encode()
        self._place = f"the journal {prefix!r} at {self.connection.address}"

    def read(self, run_id: str) -> list[str]:
        return self._entries(run_id, self._on_run("read", run_id))

    def claim(self, run_id: str, lease: str, create: tuple[str, str] | None) -> list[str]:
        new = (stored.encoded(create[0]), _with_checksum(run_id, 0, create[1])) if create else ()
        reply = self._on_run("claim", run_id, lease, self.lease_seconds, int(self._trust_restarts), *new)
        if reply[0] == b"restarted" and self._syncs_every_write():
            reply = self._on_run("claim", run_id, lease, self.lease_seconds, 1, *new)
        return self._entries(run_id, reply)

    def append(
        self, run_id: str, lease: str, write: int, first: int, entries: list[str], status: str
    ) -> None:
        values = [_with_checksum(run_id, number, entry) for number, entry in enumerate(entries, first)]
        head = (lease, self.lease_seconds, f"{lease}.{write}", first, status)
        self._require_ok(run_id, self._on_run("append", run_id, *head, *values))

    def renew(self, leases: dict[str, str]) -> None:
        ids = [stored.encoded(run_id) for run_id in leases.values()]
        self._call("renew", ids, self.lease_seconds, *leases)

    def release(self, run_id: str, lease: str) -> None:
        self._call("release", [stored.encoded(run_id)], lease)

    def runs(self) -> Iterator[StoredRun]:
        for key, owned, (question, status, created, updated) in self._on_every_run("describe"):
            run_id, question, status = (stored.decoded(each or b"") for each in (key, question, status))
            yield stored.listed(run_id, question, status, created, updated, bool(owned))

    def prune(self, seconds: float, unfinished: bool) -> int:
        return sum(self._on_every_run("prune", seconds, int(unfinished)))

    def _on_run(self, step: str, run_id: str, *arguments: Any) -> Any:
        key = stored.encoded(run_id)
        return self._call(step, [key], key, *arguments)

    def _on_every_run(self, step: str, *arguments: Any) -> Iterator[Any]:
        with self.connection.translating_errors():
            every_id = self.connection.client.zrevrange(self._prefix + b":runs", 0, -1)
        # Call once even with no runs, so that the format is checked.
        for start in range(0, len(every_id) or 1, _RUNS_A_CALL):
            ids = every_id[start : start + _RUNS_A_CALL]
            yield from self._call(step, ids, *arguments, *ids)[1]

    def _call(self, step: str, ids: Sequence[bytes], *arguments: Any) -> Any:
        keys = [self._prefix + name for name in (b":format", b":runs", *(b":run:" + each for each in ids))]
        reply = self.connection.run(keys, [step, stored.FORMAT, *arguments])
        if reply[0] != b"format":
            return reply
        if reply[1].isdigit() and int(reply[1]) > stored.FORMAT:
            raise stored.newer(self._place, int(reply[1]))
        raise JournalError(f"{self._place} is not a fanjoin journal: another program uses its keys")

    def _syncs_every_write(self) -> bool:
        try:
            with self.connection.translating_errors():
                settings = self.connection.client.config_get("append*")
        except RedisFailure:
            return False  # hosted servers often withhold CONFIG
        return (settings.get("appendonly"), settings.get("appendfsync")) == ("yes", "always")

    def _entries(self, run_id: str, reply: Any) -> list[str]:
        self._require_ok(run_id, reply)
        fields = dict(zip(reply[1][::2], reply[1][1::2], strict=True))
        found = [_split_checksum(fields[name]) for name in sorted(filter(bytes.isdigit, fields), key=int)]
        length = fields.get(b"length", b"")
        return stored.verified(self._place, run_id, int(length) if length.isdigit() else "none", found)

    def _require_ok(self, run_id: str, reply: Any) -> None:
        if reply[0] != b"ok":
            raise self._refusal(run_id, reply[0])

    def _refusal(self, run_id: str, verdict: bytes) -> JournalError:
        run = f"run {run_id!r} in {self._place}"
        return {
            b"unknown": stored.unknown(self._place, run_id),
            b"busy": stored.busy(run_id),
            b"lost": stored.lost(run_id),
            b"vanished": JournalError(
                f"{run} is damaged: it was evicted or deleted. Pruning unfinished runs clears it"
            ),
            b"diverged": JournalError(f"{run} is damaged: Redis no longer holds what its owner wrote"),
            b"restarted": JournalError(
                f"{run} may have lost its last entries, so resuming it could repeat a side effect: Redis has"
                " restarted since, and is not known to sync every write (appendonly yes, appendfsync always)."
                " If nothing was lost, pass trust_restarts=True"
            ),
        }[verdict]


def _with_checksum(run_id: str, number: int, entry: str) -> bytes:
    return b"%d %b" % (stored.checksum(run_id, number, entry), stored.encoded(entry))


def _split_checksum(value: bytes) -> tuple[str, int | None]:
    check, _, entry = value.partition(b" ")
    return stored.decoded(entry), int(check) if check.isdigit() else None
