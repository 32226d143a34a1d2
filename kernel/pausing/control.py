"""Holding back a run's new calls, and halting the run."""

import asyncio
from collections.abc import Callable, Coroutine, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from fanjoin.dispatch.concurrency import Notifier, Nursery
from fanjoin.dispatch.deadline import Deadline
from fanjoin.kernel.journal.entries import Waited
from fanjoin.kernel.journal.writer import JournalWriter
from fanjoin.kernel.pausing.idle import IdleTracker
from fanjoin.kernel.records import Pending
from fanjoin.kernel.trace.recorder import Recorder


class RunControl:
    """The switch that lets a run start new calls.

    A run is live from its start or, if it was resumed, once it has caught up with its journal. It is halted
    for good when it pauses or its journal fails.
    """

    def __init__(
        self,
        nursery: Nursery,
        deadline: Deadline,
        recorder: Recorder,
        writer: JournalWriter,
        idle: IdleTracker,
    ) -> None:
        self.nursery = nursery
        """The run's outermost one."""
        self.is_live, self.is_halted = True, False
        self.pending: Sequence[Pending] = ()
        """What the run has paused on."""
        self.fault: Exception | None = None
        """What has halted the run, if that was no pause."""
        self._deadline, self._recorder, self._writer, self._idle = deadline, recorder, writer, idle
        self.harmless_calls = self._passes = 0
        self._changed = Notifier()
        self.on_halt: list[Callable[[], None]] = [self._changed.notify_all]
        """A write outlasts a halt, so whatever may be waiting within one must be woken."""
        writer.on_failure.append(self.fail)

    async def wait_until_live(self, *, is_harmless: bool = False) -> None:
        """A call that `is_harmless` if it is repeated may be let through earlier."""
        passes = self._passes
        self.harmless_calls += is_harmless
        try:
            while not self.is_live:
                if self.is_halted:
                    raise asyncio.CancelledError
                if is_harmless and self._passes > passes:
                    return
                await self._idle.wait(self._changed.wait())
        finally:
            self.harmless_calls -= is_harmless

    def let_harmless_calls_through(self) -> None:
        self._passes += 1
        self._changed.notify_all()

    def hold(self) -> None:
        """Start no call, and store no entry, until `go_live`."""
        self.is_live, self._writer.is_held = False, True

    def go_live(self) -> None:
        self.is_live = True
        self._writer.release()
        self._changed.notify_all()

    def watch(self, watcher: Coroutine[Any, Any, None]) -> None:
        """Start a task that follows the idle tracker. If it fails, so does the run."""
        self._idle.is_watched = True
        self.nursery.spawn(watcher, self._check_on)

    @contextmanager
    def uncharged(self) -> Iterator[None]:
        """The time of the block counts against no budget, now or after the run is resumed."""
        began = self._recorder.now()
        try:
            with self._deadline.paused():
                yield
        finally:
            if (seconds := self._recorder.now() - began) > 0.001:
                self._writer.write(Waited(seconds=seconds))

    def pause(self, pending: Sequence[Pending]) -> None:
        self.pending = pending
        self._halt()

    def fail(self, fault: Exception) -> None:
        self.fault = self.fault or fault
        self._halt()

    def _halt(self) -> None:
        """Cancel everything, without any of that counting as an outcome."""
        if self.is_halted:
            return
        self.is_live, self.is_halted = False, True
        self._writer.seal()
        self._recorder.freeze({each.path for each in self.pending if each.reason == "unknown"})
        self.nursery.cancel()
        for callback in self.on_halt:
            callback()

    def _check_on(self, watcher: asyncio.Task[None]) -> None:
        if not watcher.cancelled() and isinstance(error := watcher.exception(), Exception):
            self.fail(error)
