"""The reading of a source at a pacer's pace, and the results of what that starts."""

import asyncio
from collections import deque
from collections.abc import AsyncIterable, AsyncIterator, Callable, Coroutine, Iterable
from functools import partial
from typing import Any, Generic, Self, TypeVar

from fanjoin.dispatch.batch.pacing import Pacer, Place
from fanjoin.dispatch.concurrency import Notifier, Nursery

Item = TypeVar("Item")
Outcome = TypeVar("Outcome")


class Batch(Generic[Item, Outcome]):
    """A run for each item of a source. Entering starts them, and leaving cancels those that are left.

    It gives `(index, outcome)` as they end. If the source or a run raises, no more are started, and the error
    is raised once all the others have been given. Those that are unread can still be read after leaving.
    """

    def __init__(
        self,
        source: Iterable[Item] | AsyncIterable[Item],
        run: Callable[[int, Item, Place], Coroutine[Any, Any, Outcome]],
        pacer: Pacer,
    ) -> None:
        self._source, self._run, self._pacer = source, run, pacer
        self._nursery, self._changed = Nursery(), Notifier()
        self._unread: deque[tuple[int, Outcome, Place]] = deque()
        self._feeder: asyncio.Task[None] | None = None
        self._tasks = 0
        self._error: BaseException | None = None

    async def __aenter__(self) -> Self:
        if self._feeder is not None:
            raise RuntimeError("a batch can be entered only once")
        self._feeder = self._nursery.spawn(self._feed(), self._task_ended)
        self._tasks += 1
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._nursery.stop()

    def __aiter__(self) -> Self:
        if self._feeder is None:
            raise TypeError("enter it first: async with kernel.run_many(questions) as results")
        return self

    async def __anext__(self) -> tuple[int, Outcome]:
        while self._tasks and not self._unread:
            await self._changed.wait()
        if not self._unread:
            error, self._error = self._error, None
            raise error or StopAsyncIteration
        index, outcome, place = self._unread.popleft()
        self._pacer.remove(place)
        return index, outcome

    async def _feed(self) -> None:
        source, index = self._source, 0
        async for item in source if isinstance(source, AsyncIterable) else _as_async(source):
            place = self._pacer.add()
            self._nursery.spawn(self._run(index, item, place), partial(self._run_ended, index, place))
            self._tasks, index = self._tasks + 1, index + 1
            await asyncio.sleep(0)  # one run in a turn, so that an event loop that is overworked gets fewer
            await self._pacer.wait_for_room()

    def _run_ended(self, index: int, place: Place, task: asyncio.Task[Outcome]) -> None:
        self._pacer.end(place)
        if not task.cancelled() and task.exception() is None:
            self._unread.append((index, task.result(), place))
        elif self._feeder is not None and not self._nursery.stopping:
            self._feeder.cancel()
        self._task_ended(task)

    def _task_ended(self, task: asyncio.Task[Any]) -> None:
        self._tasks -= 1
        error = None if task.cancelled() else task.exception()
        if task.cancelled() and not self._nursery.stopping:
            error = RuntimeError("the batch met a CancelledError, but was not cancelled")
        self._error = self._error or error
        self._changed.notify_all()


async def _as_async(items: Iterable[Item]) -> AsyncIterator[Item]:
    for item in items:
        yield item
