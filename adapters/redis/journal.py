"""`RedisJournal`: the store, off the event loop, with its leases kept alive."""

import os
import secrets
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import TypeVar

from fanjoin.adapters.redis import connection
from fanjoin.adapters.redis.connection import RedisFailure
from fanjoin.adapters.redis.store import Store
from fanjoin.adapters.stores import stored
from fanjoin.adapters.stores.threads import Threads
from fanjoin.kernel.journal.store import Journal, JournalError, Lease, StoredRun

T = TypeVar("T")

_CONNECTIONS = 16  # Redis syncs the writes that arrive together at once


class RedisJournal(Journal):
    """A journal that many machines share. Redis needs `appendonly yes` and `appendfsync always`.

    Args:
        url: `redis://`, `rediss://` or `unix://`, as redis-py takes it.
        prefix: What its keys begin with. Journals with different prefixes are apart.
        lease_seconds: How long after its owner's death a run can be resumed.
        trust_restarts: Resume runs from before a restart or failover of Redis, even if it may have lost
            writes. A run that is known to have lost some is still refused.
    """

    def __init__(
        self, url: str, *, prefix: str = "fanjoin", lease_seconds: float = 15, trust_restarts: bool = False
    ) -> None:
        connection.require_name("prefix", prefix)
        connection.require_lease(lease_seconds)
        self._store, self._prefix = Store(url, prefix, lease_seconds, trust_restarts), prefix
        self._session = _Session(self._store)

    def __repr__(self) -> str:
        return f"RedisJournal({self._store.connection.address!r}, prefix={self._prefix!r})"

    async def read(self, run_id: str) -> Sequence[str]:
        return await self._current_session().call(lambda: self._store.read(run_id))

    async def claim(self, run_id: str, *, create: tuple[str, str] | None = None) -> Lease:
        lease = _Lease(self._current_session(), run_id)
        try:
            await lease.acquire(create)
        except BaseException:
            await lease.release()
            raise
        return lease

    async def runs(self, *, status: str | None = None) -> list[StoredRun]:
        return await self._current_session().call(
            lambda: [run for run in self._store.runs() if status in (None, run.status)]
        )

    async def prune(self, *, older_than: timedelta, unfinished: bool = False) -> int:
        seconds = stored.age_in_seconds(older_than)
        return await self._current_session().call(lambda: self._store.prune(seconds, unfinished))

    async def aclose(self) -> None:
        await self._current_session().threads.close(self._store.connection.close)

    def _current_session(self) -> "_Session":
        if self._session.pid != os.getpid():  # a forked child has neither its parent's threads nor its leases
            self._session = _Session(self._store)
        return self._session


class _Session:
    """One process's use of the journal: its threads, and the leases that it keeps renewing."""

    def __init__(self, store: Store) -> None:
        self.store, self.pid, self.threads = store, os.getpid(), Threads(_CONNECTIONS)
        self._leases: dict[str, str] = {}
        self._changed = threading.Condition()
        self._renewing = False
        self._outage: RedisFailure | None = None

    async def call(self, step: Callable[[], T], *, retry: bool = True) -> T:
        """Run `step` in a thread, retrying while Redis is unreachable.

        The deadline counts from this call, not from when a thread is free, so a backlog fails together.
        """
        deadline = time.monotonic() + connection.OUTAGE_SECONDS

        def attempt() -> T:
            error = self._outage
            while error is None or time.monotonic() < deadline:
                try:
                    result = step()
                except RedisFailure as caught:
                    error, self._outage = caught, caught if caught.transient else None
                    if not (retry and caught.transient):
                        break
                    time.sleep(connection.RETRY_SECONDS)
                else:
                    self._outage = None
                    return result
            raise JournalError(f"the journal's {error}")

        return await self.threads.run(attempt)

    def start_renewing(self, lease: str, run_id: str) -> None:
        with self._changed:
            self._leases[lease] = run_id
            if not self._renewing:
                self._renewing = True
                threading.Thread(target=self._renew, name="fanjoin-leases", daemon=True).start()

    def stop_renewing(self, lease: str) -> None:
        with self._changed:
            self._leases.pop(lease, None)
            self._changed.notify()

    def _renew(self) -> None:
        wait = usual = self.store.lease_seconds / 3
        while True:
            with self._changed:
                if self._changed.wait_for(lambda: not self._leases, wait):
                    self._renewing = False
                    return
                leases = dict(self._leases)
            try:
                self.store.renew(leases)
                wait = usual
            except (RedisFailure, JournalError):
                wait = min(usual, connection.RETRY_SECONDS)


class _Lease(Lease):
    """Ownership of one run, which expires in Redis unless it is renewed."""

    def __init__(self, session: _Session, run_id: str) -> None:
        self._session, self._store, self._run_id = session, session.store, run_id
        self._token = secrets.token_hex(16)
        self._length = self._writes = 0
        self._released = False

    async def acquire(self, create: tuple[str, str] | None) -> None:
        self.entries = await self._session.call(lambda: self._store.claim(self._run_id, self._token, create))
        self._length = len(self.entries)
        self._session.start_renewing(self._token, self._run_id)

    async def append(self, entries: Sequence[str], status: str) -> None:
        if self._released or self._session.pid != os.getpid():
            raise stored.lost(self._run_id)
        self._writes += 1
        write = (self._run_id, self._token, self._writes, self._length, list(entries), status)
        await self._session.call(lambda: self._store.append(*write))
        self._length += len(entries)

    async def release(self) -> None:
        if self._released or self._session.pid != os.getpid():
            return
        self._released = True
        self._session.stop_renewing(self._token)
        with suppress(JournalError):
            await self._session.call(lambda: self._store.release(self._run_id, self._token), retry=False)
