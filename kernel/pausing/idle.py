"""Finding out whether a run can still get anywhere by itself."""

import asyncio
from collections.abc import Awaitable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from fanjoin.dispatch.concurrency import Notifier

T = TypeVar("T")

_TURNS_TO_DRAIN = 16  # of the event loop; far more than an ending needs to wake whoever waits for it


class IdleTracker:
    """What is at work in a run.

    For calls that is known exactly. A planner counts as running unless it is waiting for the kernel: it may
    be about to make a call, or be waiting for ever on a lock of its own, and only time can tell which.
    """

    __slots__ = ("_changed", "_changes", "_waiting_tasks", "is_watched", "running_calls", "running_planners")

    def __init__(self) -> None:
        self.running_calls: set[object] = set()
        self.running_planners: set[asyncio.Task[Any] | None] = set()
        self.is_watched = False
        """Until it is, the changes that come with every call are not announced."""
        self._waiting_tasks: set[asyncio.Task[Any] | None] = set()
        self._changes = 0
        self._changed = Notifier()

    def notify(self) -> None:
        self._changes += 1
        self._changed.notify_all()

    def begin(self, call: object) -> None:
        self.running_calls.add(call)
        if self.is_watched:
            self.notify()

    def end(self, call: object) -> None:
        self.running_calls.discard(call)
        if self.is_watched:
            self.notify()

    @contextmanager
    def working(self) -> Iterator[None]:
        """The block counts as a call."""
        self.begin(call := object())
        try:
            yield
        finally:
            self.end(call)

    @contextmanager
    def planning(self) -> Iterator[None]:
        """The current asyncio task runs a planner's code."""
        self.running_planners.add(task := asyncio.current_task())
        try:
            yield
        finally:
            self.running_planners.discard(task)
            self.notify()

    async def wait(self, for_kernel: Awaitable[T]) -> T:
        """Await something of the kernel's. A planner that does so is not running meanwhile."""
        if (task := asyncio.current_task()) not in self.running_planners:
            if not self.is_watched:
                return await for_kernel
            self._waiting_tasks.add(task)
            self.notify()
            try:
                return await for_kernel
            finally:
                self._waiting_tasks.discard(task)
        self.running_planners.remove(task)
        self.notify()
        try:
            return await for_kernel
        finally:
            self.running_planners.add(task)
            self.notify()

    async def next_turn(self) -> None:
        """Let the event loop serve the other runs, in the middle of work that is not done."""
        self.notify()
        await asyncio.sleep(0)

    def next_change(self) -> Awaitable[None]:
        return self._changed.wait()

    async def drain(self) -> None:
        """Wait until all that needs no time has happened."""
        turns, seen = 0, self._changes
        while turns < _TURNS_TO_DRAIN:
            await asyncio.sleep(0)
            turns, seen = turns + 1 if seen == self._changes else 0, self._changes

    def is_blocked(self) -> bool:
        """Whether each running planner only awaits asyncio tasks of its own that wait for the kernel."""
        return all(map(self._is_blocked, self.running_planners))

    def _is_blocked(self, waiting: asyncio.Future[Any] | None) -> bool:
        # Asyncio has no public way to ask what a task awaits. Without these attributes, the answer is no.
        if waiting is None or waiting.done() or waiting in self._waiting_tasks:
            return waiting is not None
        if awaited := getattr(waiting, "_fut_waiter", None):
            return self._is_blocked(awaited)
        children = getattr(waiting, "_children", ())  # those of a `gather`
        return bool(children) and all(map(self._is_blocked, children))

    async def is_stuck(self, patience: float) -> bool:
        """Ask this after `drain`, when no call is running. Running planners get `patience` seconds."""
        seen = self._changes
        if self.running_planners and patience > 0:
            await asyncio.wait([self._changed.wait()], timeout=patience)
        return seen == self._changes
