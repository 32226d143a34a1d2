"""Ownership of asyncio tasks: whatever a nursery starts has ended by the time it has stopped.

An anyio task group would cancel again at every await, which aborts the clean-up in a tool's
`finally`, and would let one stray `CancelledError` cancel its siblings. A nursery cancels each task
once and then waits, however often its own caller is cancelled meanwhile. Only a task that is still there
after a grace period, and so may have swallowed its cancellation, is cancelled again.
"""

import asyncio
from collections.abc import Callable, Collection, Coroutine
from typing import Any, Self, TypeVar

import anyio

T = TypeVar("T")

OnDone = Callable[[asyncio.Task[Any]], None]

GRACE_SECONDS = 10.0


def start_task(
    work: Coroutine[Any, Any, T], loop: asyncio.AbstractEventLoop | None = None
) -> asyncio.Task[T]:
    """Like `create_task`, but the work never begins before this returns, even under an eager task factory.

    So the caller can note the task first, and a long chain of tasks does not become a deep recursion.
    """
    loop = loop or asyncio.get_running_loop()
    if loop.get_task_factory() is None:
        return loop.create_task(work)

    async def deferred() -> T:
        if task is None:
            await asyncio.sleep(0)
        return await work

    task = None
    task = loop.create_task(deferred())
    task.add_done_callback(lambda _: work.close())  # it may be cancelled before it begins
    return task


class Notifier:
    """A signal that wakes everyone who waits. Use it as `while not condition: await notifier.wait()`."""

    __slots__ = ("_waiters",)

    def __init__(self) -> None:
        self._waiters: list[asyncio.Future[None]] = []

    def wait(self) -> asyncio.Future[None]:
        while self._waiters and self._waiters[0].done():  # or a signal that never comes would keep them all
            del self._waiters[0]
        waiter = asyncio.get_running_loop().create_future()
        self._waiters.append(waiter)
        return waiter

    def notify_all(self) -> None:
        if self._waiters:
            waiters, self._waiters = self._waiters, []
            for waiter in waiters:
                if not waiter.done():
                    waiter.set_result(None)


class Nursery:
    """The owner of some asyncio tasks, and of the nurseries within it."""

    __slots__ = ("_children", "_grace", "_parent", "_tasks", "stopping")

    def __init__(self, parent: "Nursery | None" = None) -> None:
        self.stopping = False
        self._parent: Nursery | None = None
        self._grace: asyncio.TimerHandle | None = None
        self._tasks: dict[asyncio.Task[Any], OnDone | None] = {}
        self._children: dict[Nursery, None] = {}
        if parent is not None:
            self.attach(parent)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.stop()

    def attach(self, parent: "Nursery") -> None:
        """Have `parent` stop this nursery if its owner has not, once the parent's own tasks have ended."""
        if parent.stopping:
            raise asyncio.CancelledError
        self._parent = parent
        parent._children[self] = None

    def spawn(
        self,
        work: Coroutine[Any, Any, T],
        ended: OnDone | None = None,
        loop: asyncio.AbstractEventLoop | None = None,
    ) -> asyncio.Task[T]:
        """`ended` is like a done callback, at a fraction of the cost. It must take the task's error.

        Giving the running `loop` saves the system call that looking it up takes.
        """
        if self.stopping:
            work.close()
            raise asyncio.CancelledError
        task = start_task(work, loop)
        self._tasks[task] = ended
        task.add_done_callback(self._forget)
        return task

    def leave(self, task: asyncio.Task[Any] | None) -> bool:
        """As a task's last act, spare the event loop its done callback. Tell whether `ended` is spared."""
        if task is None or not task.remove_done_callback(self._forget):
            return False
        del self._tasks[task]
        return True

    def cancel(self) -> None:
        """Begin to stop, without waiting."""
        self._cancel_outermost()

    async def stop(self) -> None:
        try:
            await wait_uncancellable(self._cancel_outermost)
        finally:
            if self._parent is not None:
                self._parent._children.pop(self, None)

    def _cancel_outermost(self) -> list[asyncio.Task[Any]]:
        if not self.stopping:
            self.stopping = True
            if self._tasks:
                self._cancel_tasks()
        return list(self._tasks) or [task for child in self._children for task in child._cancel_outermost()]

    def _cancel_tasks(self) -> None:
        for task in self._tasks:
            task.cancel()
        if self._tasks:
            self._grace = task.get_loop().call_later(GRACE_SECONDS, self._cancel_tasks)

    def _forget(self, task: asyncio.Task[Any]) -> None:
        (self._tasks.pop(task) or _mark_error_seen)(task)
        if self._grace is not None and not self._tasks:
            self._grace.cancel()


def _mark_error_seen(task: asyncio.Task[Any]) -> None:
    if not task.cancelled():
        task.exception()  # its owner may have left already, and asyncio would print it


async def wait_uncancellable(unfinished: Callable[[], Collection[asyncio.Task[Any]]]) -> None:
    """Wait until no task is unfinished. A cancellation that comes meanwhile is raised afterwards."""
    cancelled = None
    while tasks := unfinished():
        try:
            with anyio.CancelScope(shield=True):
                await asyncio.wait(tasks)
        except asyncio.CancelledError as error:
            cancelled = error
    if cancelled is not None:
        raise cancelled


async def shielded(work: Coroutine[Any, Any, T], *, outlives: Nursery | None = None) -> T:
    """Run `work` to its end, even if the caller is cancelled. The cancellation is raised afterwards.

    If it came from the nursery that the work `outlives`, the work's own outcome is given instead.
    """
    task = start_task(work)
    task.add_done_callback(_mark_error_seen)
    try:
        await wait_uncancellable(lambda: () if task.done() else (task,))
    except asyncio.CancelledError:
        if outlives is None or not outlives.stopping:
            raise
    return task.result()
