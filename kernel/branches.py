"""Running one function over many items at once, each with a `Run` of its own."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from typing import Any, Generic, Self, TypeVar

from fanjoin.dispatch.crew import Crew
from fanjoin.kernel.errors import leaf
from fanjoin.kernel.scope import Scope

T = TypeVar("T")


class Branches(Generic[T]):
    """Entering starts every branch, and leaving cancels those that have not ended."""

    def __init__(self, scope: Scope, fn: Callable[[Any, Any], Awaitable[T]], items: Iterable[Any]) -> None:
        self._scope, self._fn, self._items = scope, fn, list(items)
        self._unreported = len(self._items)
        self._endings: asyncio.Queue[tuple[int, asyncio.Task[T]]] = asyncio.Queue()

    async def __aenter__(self) -> Self:
        path = self._scope.path_for("map", [name_of(self._fn), self._items])
        position = self._scope.next_position()
        self._crew = Crew(self._scope.crew)
        for index, item in enumerate(self._items):
            scope = self._scope.child(f"{path}/{index}", (*position, index), crew=Crew(self._crew))
            self._crew.spawn(self._run(scope, item)).add_done_callback(partial(self._report, index))
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._crew.stop()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> tuple[int, T | Exception]:
        if (ending := await self.next_ending()) is None:
            raise StopAsyncIteration
        index, task = ending
        try:
            return index, task.result()
        except Exception as error:
            return index, error

    async def next_ending(self) -> tuple[int, asyncio.Task[T]] | None:
        if not self._unreported:
            return None
        ending = await self._endings.get()
        self._unreported -= 1
        return ending

    async def _run(self, scope: Scope, item: Any) -> T:
        try:
            async with scope.crew:
                return await self._fn(scope.shared.open_run(scope), item)
        except BaseExceptionGroup as group:
            raise leaf(group) from None

    def _report(self, index: int, task: asyncio.Task[T]) -> None:
        self._endings.put_nowait((index, task))


def name_of(code: object) -> str:
    """A name for a function or planner that is the same in every process."""
    return str(getattr(code, "__qualname__", type(code).__qualname__))
