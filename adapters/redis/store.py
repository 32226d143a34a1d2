"""A journal's keys in Redis, and the calls of its script. Each blocks, and is safe to repeat."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, Literal

from fanjoin.adapters.redis import connection
from fanjoin.adapters.redis.connection import Connection, RedisFailure
from fanjoin.adapters.redis.losses import EXPLANATIONS, LastSeen, RunLost
from fanjoin.adapters.stores import stored
from fanjoin.adapters.stores.server import Write
from fanjoin.kernel.journal.store import JournalError, StoredRun

_RUNS_A_CALL = 200


class Store:
    """The blocking operations of a journal in Redis."""

    threads = 16
    group_chars = 0  # Redis itself syncs the writes that arrive together at once

    def __init__(self, url: str, prefix: str, lease_seconds: float, trust_restarts: bool) -> None:
        self.connection, self.lease_seconds = Connection(url, "journal.lua"), lease_seconds
        self._trust_restarts = trust_restarts
        self._last_seen = LastSeen()
        self._prefix = f"{prefix}:journal".encode()
        self._place = f"the journal {prefix!r} at {self.connection.address}"

    @property
    def outage_seconds(self) -> float:
        return connection.OUTAGE_SECONDS

    def read(self, run_id: str) -> list[str]:
        return self._entries(run_id, self._on_run("read", run_id))

    def claim(self, run_id: str, lease: str, create: tuple[str, str] | None) -> list[str]:
        new = (stored.encoded(create[0]), _with_checksum(run_id, 0, create[1])) if create else ()
        arguments = (lease, self.lease_seconds, int(self._trust_restarts), self._syncs_every_write(), *new)
        reply = self._on_run("claim", run_id, 0, *arguments)
        if reply[0] == b"check marker":
            if not self.connection.has_marker(marker := reply[1]):
                marker = self._call("replace_marker", [], marker, self.connection.load_marker())[1]
            reply = self._on_run("claim", run_id, 1, *arguments)
            if not self.connection.has_marker(marker):  # the claim may have believed a stale one
                raise RedisFailure(f"Redis at {self.connection.address} has just restarted", transient=True)
        return self._entries(run_id, reply)

    def append(self, writes: Sequence[Write]) -> dict[str, JournalError]:
        (write,) = writes
        run_id, first, entries = write.run_id, write.first, write.entries
        values = [_with_checksum(run_id, number, entry) for number, entry in enumerate(entries, first)]
        head = (write.lease, self.lease_seconds, write.id, first, write.status)
        reply = self._on_run("append", run_id, *head, *values)
        if reply[0] != b"ok":
            return {write.id: self._refusal(run_id, reply[0])}
        if entries:
            self._record_seen(run_id, reply[1], first + len(entries) - 1, entries[-1])
        return {}

    def renew(self, leases: dict[str, str]) -> None:
        ids = [stored.encoded(run_id) for run_id in leases.values()]
        for missing in self._call("renew", ids, self.lease_seconds, *leases)[1]:
            with suppress(JournalError):  # reading marks a lost run now, and its next write may be far off
                self.read(leases[missing.decode()])

    def release(self, run_id: str, lease: str) -> None:
        self._call("release", [stored.encoded(run_id)], lease)

    def runs(self, status: str | None) -> Iterator[StoredRun]:
        for key, owned, (question, state, created, updated) in self._on_every_run("describe"):
            run_id, question, state = (stored.decoded(each or b"") for each in (key, question, state))
            run = stored.listed(run_id, question, state, created, updated, bool(owned))
            if status in (None, run.status):
                yield run

    def prune(self, seconds: float, unfinished: bool) -> int:
        return sum(self._on_every_run("prune", seconds, int(unfinished)))

    def close(self) -> None:
        self.connection.close()

    def _on_run(self, step: str, run_id: str, *arguments: Any) -> Any:
        key = stored.encoded(run_id)
        return self._call(step, [key], key, self._last_seen.as_argument(run_id), *arguments)

    def _on_every_run(self, step: str, *arguments: Any) -> Iterator[Any]:
        with self.connection.translating_errors():
            every_id = self.connection.client.zrevrange(self._prefix + b":runs", 0, -1)
        # Call once even with no runs, so that the format is checked.
        for start in range(0, len(every_id) or 1, _RUNS_A_CALL):
            ids = every_id[start : start + _RUNS_A_CALL]
            yield from self._call(step, ids, *arguments, *ids)[1]

    def _call(self, step: str, ids: Sequence[bytes], *arguments: Any) -> Any:
        names = (b":format", b":runs", b":meta", *(b":run:" + each for each in ids))
        reply = self.connection.run(
            [self._prefix + name for name in names], [step, stored.FORMAT, *arguments]
        )
        if reply[0] != b"format":
            return reply
        if reply[1].isdigit() and int(reply[1]) > stored.FORMAT:
            raise stored.newer(self._place, int(reply[1]))
        raise JournalError(f"{self._place} is not a fanjoin journal: another program uses its keys")

    def _syncs_every_write(self) -> Literal["yes", "no", "unknown"]:
        try:
            with self.connection.translating_errors():
                settings = self.connection.client.config_get("*append*")
        except RedisFailure as error:
            if error.transient:
                raise
            settings = {}  # hosted servers often withhold CONFIG
        if "appendfsync" not in settings:
            return "unknown"
        always = (settings.get("appendonly"), settings["appendfsync"]) == ("yes", "always")
        return "yes" if always and settings.get("no-appendfsync-on-rewrite") != "yes" else "no"

    def _entries(self, run_id: str, reply: Any) -> list[str]:
        if reply[0] != b"ok":
            raise self._refusal(run_id, reply[0])
        fields = dict(zip(reply[1][::2], reply[1][1::2], strict=True))
        found = [_split_checksum(fields[name]) for name in sorted(filter(bytes.isdigit, fields), key=int)]
        length = fields.get(b"length", b"")
        entries = stored.verified(self._place, run_id, int(length) if length.isdigit() else "none", found)
        if entries:
            self._record_seen(run_id, fields.get(b"updated", b"0"), len(entries) - 1, entries[-1])
        return entries

    def _record_seen(self, run_id: str, updated: bytes, number: int, entry: str) -> None:
        with suppress(ValueError):  # a damaged time does not make the entries unreadable
            self._last_seen.record(run_id, float(updated), number, stored.checksum(run_id, number, entry))

    def _refusal(self, run_id: str, verdict: bytes) -> JournalError:
        run = f"run {run_id!r} in {self._place}"
        if verdict in EXPLANATIONS:
            return RunLost(f"{run} {EXPLANATIONS[verdict]}")
        return {
            b"unknown": stored.unknown(self._place, run_id),
            b"busy": stored.busy(run_id),
            b"taken": stored.lost(run_id),
            b"diverged": JournalError(f"{run} is damaged: it has entries that its owner does not know of"),
        }[verdict]


def _with_checksum(run_id: str, number: int, entry: str) -> bytes:
    return b"%d %b" % (stored.checksum(run_id, number, entry), stored.encoded(entry))


def _split_checksum(value: bytes) -> tuple[str, int | None]:
    check, _, entry = value.partition(b" ")
    return stored.decoded(entry), int(check) if check.isdigit() else None
