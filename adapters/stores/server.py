"""A journal on a server that many machines share: its threads, retries, grouped writes and leases.

The server's client is a blocking one, used from threads. So it belongs to no event loop, and leases are
renewed while the loop is busy. Each kind of server supplies a `ServerStore`.
"""

import os
import secrets
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import timedelta
from functools import partial
from typing import Protocol, TypeVar

from fanjoin.adapters.stores import stored
from fanjoin.adapters.stores.threads import Threads
from fanjoin.dispatch.checks import require_seconds
from fanjoin.kernel.journal.store import Journal, JournalError, Lease, StoredRun

T = TypeVar("T")

RETRY_SECONDS = 0.2

_LEASE_RANGE = (0.1, 86_400)
_REMEMBERED_LEASES = 10_000


class ServerFailure(Exception):
    """An error from a server, without any password. `transient` tells whether a retry may help."""

    def __init__(self, message: str, *, transient: bool) -> None:
        super().__init__(message)
        self.transient = transient


def require_lease(seconds: float) -> None:
    require_seconds("lease_seconds", seconds)
    if not _LEASE_RANGE[0] <= seconds <= _LEASE_RANGE[1]:
        raise ValueError(f"lease_seconds must be between {_LEASE_RANGE[0]} and a day, not {seconds!r}")


@dataclass(frozen=True, kw_only=True)
class Write:
    """Entries to add to a run, numbered from `first`, and its new status."""

    run_id: str
    lease: str
    first: int
    entries: Sequence[str]
    status: str
    id: str
    """Stored with the run, so that a write which is sent twice is recognised."""
    outcome: Future[None] = field(default_factory=Future)


class ServerStore(Protocol):
    """The operations of a journal on a server.

    Each blocks, and may raise `ServerFailure`. Each is safe to repeat, since a reply can get lost.
    """

    threads: int
    """How many operations it takes at once."""
    group_chars: int
    """Writes that wait together are given to `append` together, up to this size."""
    lease_seconds: float

    @property
    def outage_seconds(self) -> float:
        """For how long a transient failure is retried."""

    def read(self, run_id: str) -> list[str]: ...

    def claim(self, run_id: str, lease: str, create: tuple[str, str] | None) -> list[str]: ...

    def append(self, writes: Sequence[Write]) -> Mapping[str, JournalError]:
        """Give the errors of the writes that were refused, by their ids. Raising fails them all."""

    def renew(self, leases: dict[str, str]) -> None:
        """Extend these leases, each of which is given with its run's id."""

    def release(self, run_id: str, lease: str) -> None: ...

    def runs(self, status: str | None) -> Iterable[StoredRun]: ...

    def prune(self, seconds: float, unfinished: bool) -> int: ...

    def close(self) -> None: ...


class ServerJournal(Journal):
    """A store's operations, off the event loop, with its leases kept alive."""

    def __init__(self, store: ServerStore) -> None:
        self._session = Session(store)

    async def read(self, run_id: str) -> Sequence[str]:
        session = self._current_session()
        return await session.call(lambda: session.store.read(run_id))

    async def claim(self, run_id: str, *, create: tuple[str, str] | None = None) -> Lease:
        lease = _Lease(self._current_session(), run_id)
        try:
            await lease.acquire(create)
        except BaseException:
            await lease.release()
            raise
        return lease

    async def runs(self, *, status: str | None = None) -> list[StoredRun]:
        session = self._current_session()
        return await session.call(lambda: list(session.store.runs(status)))

    async def prune(self, *, older_than: timedelta, unfinished: bool = False) -> int:
        session, seconds = self._current_session(), stored.age_in_seconds(older_than)
        return await session.call(lambda: session.store.prune(seconds, unfinished))

    async def aclose(self) -> None:
        session = self._current_session()
        await session.threads.close(session.store.close)

    def _current_session(self) -> "Session":
        if self._session.pid != os.getpid():  # a forked child has neither its parent's threads nor its leases
            self._session = Session(self._session.store)
        return self._session


class Session:
    """One process's use of the journal: its threads, and the leases that it keeps renewing."""

    def __init__(self, store: ServerStore) -> None:
        self.store, self.pid, self.threads = store, os.getpid(), Threads(store.threads)
        self.unreleased: deque[tuple[str, str]] = deque(maxlen=_REMEMBERED_LEASES)
        """The runs whose leases could not be given back during an outage, with those leases."""
        self._writes: deque[Write] = deque()
        self._grouping = threading.Lock()
        self._leases: dict[str, str] = {}
        self._changed = threading.Condition()
        self._renewing = False
        self._outage: ServerFailure | None = None

    async def call(self, step: Callable[[], T], *, retry: bool = True) -> T:
        """Run `step` in a thread, retrying while the server is unreachable."""
        return await self.threads.run(partial(self._attempt, step, time.monotonic(), retry=retry))

    async def append(self, write: Write) -> None:
        """Whichever write gets a thread first takes along those that are waiting."""
        self._writes.append(write)
        await self.threads.run(partial(self._store_up_to, write, time.monotonic()))

    def _attempt(self, step: Callable[[], T], asked: float, *, retry: bool = True) -> T:
        """Time counts from when it was `asked` for, so a backlog that waits for threads fails together."""
        error = self._outage
        while error is None or time.monotonic() < asked + self.store.outage_seconds:
            try:
                result = step()
            except ServerFailure as caught:
                error, self._outage = caught, caught if caught.transient else None
                if not (retry and caught.transient):
                    break
                time.sleep(RETRY_SECONDS)
            else:
                self._outage = None
                return result
        raise JournalError(f"the journal's {error}")

    def _store_up_to(self, write: Write, asked: float) -> None:
        while group := self._next_group(write):
            refused: Mapping[str, Exception]
            try:
                refused = self._attempt(partial(self.store.append, group), asked)
            except Exception as error:
                refused = {each.id: error for each in group}
            for each in group:
                if each.id in refused:
                    each.outcome.set_exception(refused[each.id])
                else:
                    each.outcome.set_result(None)
        write.outcome.result()

    def _next_group(self, write: Write) -> list[Write]:
        """The writes that have waited longest, or none if a thread has taken `write` already."""
        group: list[Write] = []
        with self._grouping:
            if write.outcome.running() or write.outcome.done():
                return group
            room = self.store.group_chars
            while self._writes:
                room -= sum(map(len, self._writes[0].entries))
                if group and room <= 0:
                    break
                group.append(self._writes.popleft())
                group[-1].outcome.set_running_or_notify_cancel()
        return group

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
            except (ServerFailure, JournalError):
                wait = min(usual, RETRY_SECONDS)


class _Lease(Lease):
    """Ownership of one run, which expires on the server unless it is renewed."""

    def __init__(self, session: Session, run_id: str) -> None:
        self._session, self._store, self._run_id = session, session.store, run_id
        self._token = secrets.token_hex(16)
        self._length = self._writes = 0
        self._released = False

    async def acquire(self, create: tuple[str, str] | None) -> None:
        session = self._session
        # A run that an outage stopped need not wait for its own process's lease to expire.
        for earlier in [each for each in session.unreleased.copy() if each[0] == self._run_id]:
            await session.call(partial(self._store.release, *earlier))
            with suppress(ValueError):  # another claim has done the same
                session.unreleased.remove(earlier)
        self.entries = await session.call(lambda: self._store.claim(self._run_id, self._token, create))
        self._length = len(self.entries)
        session.start_renewing(self._token, self._run_id)

    async def append(self, entries: Sequence[str], status: str) -> None:
        if self._released or self._session.pid != os.getpid():
            raise stored.lost(self._run_id)
        self._writes += 1
        write = Write(
            run_id=self._run_id,
            lease=self._token,
            first=self._length,
            entries=list(entries),
            status=status,
            id=f"{self._token}.{self._writes}",
        )
        await self._session.append(write)
        self._length += len(entries)

    async def release(self) -> None:
        if self._released or self._session.pid != os.getpid():
            return
        self._released = True
        self._session.stop_renewing(self._token)
        try:
            await self._session.call(lambda: self._store.release(self._run_id, self._token), retry=False)
        except JournalError:
            self._session.unreleased.append((self._run_id, self._token))
