"""Writing down what a run does, in the order that it happens.

Each entry follows those that led to it, so whatever a crash leaves of them can be replayed.
"""

import asyncio
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from fanjoin.dispatch.concurrency import Notifier, wait_uncancellable
from fanjoin.kernel.journal.entries import Entry, dump
from fanjoin.kernel.journal.store import Lease

if TYPE_CHECKING:
    from fanjoin.kernel.model_calls.call import LiveReply
    from fanjoin.kernel.scope import Scope
    from fanjoin.kernel.tasks.lifecycle import TaskNode


class JournalWriter:
    """Without a lease it only gathers entries, in case the run pauses."""

    def __init__(self, lease: Lease | None, failed: Callable[[Exception], None], *, may_pause: bool) -> None:
        self.lease = lease
        self.kept: list[Any] | None = [] if lease is None else lease.kept
        self.open_replies: dict[LiveReply, None] = {}
        """Those whose readers may act on them before they end."""
        self.held = self.sealed = False
        self._failed = failed
        # A value can change after its task has ended, but a run that cannot pause should not pay for a copy.
        self.dumps_at_once = may_pause or lease is not None
        self._unstored: list[TaskNode | Entry | str] = []
        self._written = self._stored = 0
        self._writer: asyncio.Task[None] | None = None
        self._progress = Notifier()

    def write(self, scope: "Scope", entry: Entry) -> None:
        if self.sealed:
            return
        self.catch_up(scope, before=entry.path)
        self._add(scope, entry)
        self._store_soon()

    def catch_up(self, scope: "Scope", before: str | None = None) -> None:
        """Write what has arrived of the open replies, since whatever comes next may have come of it."""
        if self.dumps_at_once and not self.sealed and not scope.shared.sitting.root.nursery.stopping:
            for delivery in self.open_replies:
                if delivery.call.path == before:
                    break
                if news := delivery.news():
                    self._add(delivery.scope, news)

    def write_ending(self, scope: "Scope", node: "TaskNode") -> None:
        if self.dumps_at_once or scope.in_tool or scope.ledger.refusals():
            self.write(scope, node.entry(node.task))
        elif not self.sealed:
            self._unstored.append(node)  # its entry can be made later, and will hardly ever be needed

    def release(self) -> None:
        """The replay fitted, so what was `held` back may be stored."""
        self.held = False
        self._store_soon()

    async def durable(self) -> None:
        """Wait until all that was written is safe. If it never will be, the run is being stopped."""
        needed = self._written
        while self._stored < needed and not self.sealed:
            await self._progress.wait()
        if self.sealed:
            raise asyncio.CancelledError

    def seal(self) -> None:
        self.sealed = True
        self._progress.notify_all()

    async def close(self, last: Entry | None, status: str) -> None:
        """Store what is left. Raises `JournalError`."""
        self.seal()
        await wait_uncancellable(lambda: [self._writer] if self._writer and not self._writer.done() else [])
        self._unstored += [last] if last else []
        if self._unstored and not self.held:
            await self._store(status)

    def _add(self, scope: "Scope", entry: Entry) -> None:
        entry.time, entry.refusals = scope.shared.recorder.now(), scope.ledger.refusals()
        entry.optional |= scope.in_tool
        self._unstored.append(dump(entry, self.kept) if self.dumps_at_once else entry)
        self._written += 1

    def _store_soon(self) -> None:
        if self.lease is not None and not self.held and (self._writer is None or self._writer.done()):
            self._writer = asyncio.create_task(self._keep_storing())

    async def _keep_storing(self) -> None:
        """What is written while one batch is being stored makes up the next."""
        try:
            while self._unstored and not self.sealed:
                await self._store("running")
        except Exception as error:
            self.held = True  # a later entry must not be stored without the earlier ones
            self._failed(error)

    async def _store(self, status: str) -> None:
        assert self.lease is not None
        batch, self._unstored = self._unstored, []
        await self.lease.append([self._line(each) for each in batch], status)
        self._stored += len(batch)
        self._progress.notify_all()

    def _line(self, item: "TaskNode | Entry | str") -> str:
        if isinstance(item, str):
            return item
        return dump(item if isinstance(item, Entry) else item.entry(item.task), self.kept)
