"""Whether a run can still get anywhere by itself.

Calls are `working` or not, and that is known exactly. A planner's code is `awake` unless it is waiting for
the kernel. It may then be about to make a call, or be waiting for ever on a lock of its own.
"""

import asyncio
import inspect
from collections.abc import Awaitable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from fanjoin.dispatch.concurrency import Notifier

T = TypeVar("T")

_TURNS_TO_SETTLE = 16  # of the event loop; far more than an ending needs to wake whoever waits for it


async def awaited(outcome: Any) -> Any:
    """For what a user's function gave, which may be sync or async."""
    return await outcome if inspect.isawaitable(outcome) else outcome


class IdleTracker:
    __slots__ = ("_changed", "_changes", "awake", "is_watched", "working")

    def __init__(self) -> None:
        self.working: set[object] = set()
        self.awake: set[asyncio.Task[Any] | None] = set()
        self.is_watched = False
        self._changes = 0
        self._changed = Notifier()

    def stir(self) -> None:
        self._changes += 1
        self._changed.notify_all()

    def begin(self, call: object) -> None:
        self.working.add(call)
        if self.is_watched:
            self.stir()

    def end(self, call: object) -> None:
        self.working.discard(call)
        if self.is_watched:
            self.stir()

    @contextmanager
    def work(self) -> Iterator[None]:
        self.begin(call := object())
        try:
            yield
        finally:
            self.end(call)

    @contextmanager
    def planning(self) -> Iterator[None]:
        """The current asyncio task runs a planner's code."""
        self.awake.add(task := asyncio.current_task())
        try:
            yield
        finally:
            self.awake.discard(task)
            self.stir()

    async def wait(self, for_kernel: Awaitable[T]) -> T:
        if (task := asyncio.current_task()) not in self.awake:
            return await for_kernel
        self.awake.remove(task)
        self.stir()
        try:
            return await for_kernel
        finally:
            self.awake.add(task)
            self.stir()

    def change(self) -> Awaitable[None]:
        return self._changed.wait()

    async def settle(self) -> None:
        """Wait until all that needs no time has happened."""
        turns, seen = 0, self._changes
        while turns < _TURNS_TO_SETTLE:
            await asyncio.sleep(0)
            turns, seen = turns + 1 if seen == self._changes else 0, self._changes

    async def is_stuck(self, patience: float) -> bool:
        """Given that it has settled and no call is working. Code that is awake gets `patience` seconds."""
        seen = self._changes
        if self.awake:
            await asyncio.wait([self._changed.wait()], timeout=patience)
        return seen == self._changes
