"""Running one function over many items at once, each with a `Run` of its own."""

import asyncio
from collections import OrderedDict, deque
from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from typing import Any, Generic, Self, TypeVar

from fanjoin.dispatch.concurrency import Notifier, Nursery
from fanjoin.kernel.errors import leaf
from fanjoin.kernel.journal.entries import BranchChosen, StepEntry
from fanjoin.kernel.scope import Scope

T = TypeVar("T")


class Branches(Generic[T]):
    """Entering starts every branch, and leaving cancels those that have not ended."""

    def __init__(
        self,
        scope: Scope,
        fn: Callable[[Any, Any], Awaitable[T]],
        items: Iterable[Any],
        name: str | None,
        *,
        record: bool = False,
    ) -> None:
        self._records, self._name = record, name or name_of(fn)
        self._scope, self._fn, self._items = scope, fn, list(items)
        self._unreported = set(range(len(self._items)))
        self._endings: OrderedDict[int, asyncio.Task[T]] = OrderedDict()
        self._ended = Notifier()

    async def __aenter__(self) -> Self:
        self._path = path = self._scope.path_for("map", [self._name, self._items])
        replay = self._scope.shared.replay
        record = replay.claim(path) if replay else None
        self._chosen_before = deque(record.choices if record else ())
        position = self._scope.next_position()
        self._nursery = Nursery(self._scope.nursery)
        for index, item in enumerate(self._items):
            scope = self._scope.child(f"{path}/{index}", (*position, index), nursery=Nursery(self._nursery))
            self._nursery.spawn(self._run(scope, item)).add_done_callback(partial(self._report, index))
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._nursery.stop()
        if (replay := self._scope.shared.replay) is not None:
            for index in self._unreported:
                replay.adopt(self._scope, f"{self._path}/{index}")

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> tuple[int, T | Exception]:
        if not self._unreported:
            raise StopAsyncIteration
        index, task = await self._next_ending(matters=lambda _: True)
        try:
            return index, task.result()
        except Exception as error:
            return index, error

    async def results(self) -> list[T]:
        """In the order of the items. The first error is raised."""
        results: dict[int, T] = {}
        while self._unreported:
            index, task = await self._next_ending(
                matters=lambda task: task.cancelled() or bool(task.exception())
            )
            results[index] = task.result()
        return [results[index] for index in range(len(results))]

    async def _next_ending(self, matters: Callable[[asyncio.Task[T]], bool]) -> tuple[int, asyncio.Task[T]]:
        """Timing chooses, so a choice that `matters` is recorded, and a replay makes it again."""
        shared, chosen = self._scope.shared, self._chosen_before.popleft() if self._chosen_before else None
        while not (self._endings if chosen is None else chosen in self._endings):
            await shared.activity.wait(self._ended.wait())
        index = next(iter(self._endings)) if chosen is None else chosen
        task = self._endings.pop(index)
        self._unreported.remove(index)
        if chosen is None and matters(task):
            shared.transcript.write(self._scope, BranchChosen(path=self._path, index=index))
        return index, task

    async def _run(self, scope: Scope, item: Any) -> T:
        value: T
        replay = scope.shared.replay
        if replay and (record := replay.claim(scope.path)) and isinstance(record.last, StepEntry):
            await replay.turn(scope, record.last, record.order)
            replay.adopt(scope, scope.path)
            value = replay.value(record.last.value)
            return value
        try:
            with scope.shared.activity.planning():
                async with scope.nursery:
                    value = await self._fn(scope.shared.open_run(scope), item)
        except BaseExceptionGroup as group:
            raise leaf(group) from None
        if self._records:
            scope.shared.transcript.write(scope, StepEntry(path=scope.path, name="", value=value))
        return value

    def _report(self, index: int, task: asyncio.Task[T]) -> None:
        self._endings[index] = task
        self._ended.notify_all()


def name_of(code: object) -> str:
    """A name for a function or planner that is the same in every process."""
    return str(getattr(code, "__qualname__", type(code).__qualname__))
