"""Running a planner's code in a scope of its own: a whole planner, or the branches of a `map`."""

import asyncio
from collections import OrderedDict, deque
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from contextlib import suppress
from functools import partial
from typing import Any, Generic, Self, TypeVar

from fanjoin.dispatch.concurrency import Notifier, Nursery
from fanjoin.kernel.errors import Exhausted, RunError, leaf
from fanjoin.kernel.executor import Executor
from fanjoin.kernel.journal.entries import BranchChosen, StepEntry, TimedOut
from fanjoin.kernel.model_calls.ask import ModelClient, messages_of
from fanjoin.kernel.scope import MAP, Scope
from fanjoin.kernel.trace.recorder import ROOT

T = TypeVar("T")


async def answer_of(
    scope: Scope, executor: Executor, solve: Callable[[str], Awaitable[Any]], question: str
) -> Any:
    """Give what a planner's `solve` gives, if that is within its budget and fits its `output`."""
    scope.own_task = asyncio.current_task()
    try:
        with scope.services.idle.planning():
            answer = await solve(question)
        scope.partial = None
        if reason := scope.ledger.exhausted:
            raise Exhausted(reason, partial=answer)
        if scope.output is None:
            return answer
        client = ModelClient(scope, executor.new_reply)
        return await client.validate(answer, scope.output, messages_of(question, scope), "the answer")
    except BaseException as raised:
        error = leaf(raised)
    if isinstance(error, RunError):
        error.partial = error.partial if scope.partial is None else scope.partial
        if (reason := scope.ledger.exhausted) and not isinstance(error, Exhausted):
            raise Exhausted(reason, partial=error.partial) from error
    raise error


async def within_deadline(scope: Scope, executor: Executor, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
    """Do a planner's work until it ends or its time is spent. All that it started ends with it."""
    timed = partial(_timed, scope, executor, work)
    async with scope.nursery:
        # The outermost deadline is not recorded, since the run may be given more time.
        outcome = await (
            timed() if scope.path == ROOT else executor.recorded(scope, scope.path, TimedOut, timed)
        )
    if isinstance(outcome, TimedOut):
        raise Exhausted(
            f"the budget of {scope.ledger.seconds or 0:g} seconds is spent", partial=outcome.value
        )
    return outcome


async def _timed(
    scope: Scope, executor: Executor, work: Callable[[], Coroutine[Any, Any, T]]
) -> T | TimedOut:
    executor.begin_planner(scope)
    try:
        async with scope.nursery:
            solving = scope.nursery.spawn(work())
            with suppress(TimeoutError):
                async with scope.ledger.deadline as deadline:
                    if not deadline.is_due:
                        await scope.services.idle.wait(asyncio.wait([solving]))
            is_in_time = solving.done()
    except asyncio.CancelledError:
        executor.abandon(scope.path)
        raise
    return solving.result() if is_in_time else TimedOut(path=scope.path, value=scope.partial)


class Branches(Generic[T]):
    """One function at work on many items. Entering starts every branch, and leaving cancels the rest."""

    def __init__(
        self,
        scope: Scope,
        executor: Executor,
        fn: Callable[[Scope, Any], Awaitable[T]],
        items: Iterable[Any],
        *,
        name: str,
        record: bool = False,
    ) -> None:
        self._scope, self._executor, self._fn, self._items = scope, executor, fn, list(items)
        self._name, self._records = name, record
        self._unreported = set(range(len(self._items)))
        self._endings: OrderedDict[int, asyncio.Task[T]] = OrderedDict()
        self._ended = Notifier()

    async def __aenter__(self) -> Self:
        kind, request = self._scope.nested(MAP, self._name, self._items), [self._name, self._items]
        # A recorded branch is not executed again, so nothing would notice if it had another item.
        path = (
            self._scope.path_for(kind, request)
            if self._records
            else await self._scope.find_path(kind, request)
        )
        self._path = path
        self._chosen_before = deque(self._executor.choices(path))
        position = self._scope.next_position()
        self._nursery = Nursery(self._scope.nursery)
        for index, item in enumerate(self._items):
            scope = self._scope.child(f"{path}/{index}", (*position, index), nursery=Nursery(self._nursery))
            self._nursery.spawn(self._branch(scope, item)).add_done_callback(partial(self._report, index))
        return self

    async def __aexit__(self, *_: object) -> None:
        self._executor.choices_made(self._path)
        await self._nursery.stop()
        for index in self._unreported:
            self._executor.abandon(f"{self._path}/{index}")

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
        """Timing chooses which branch ends next, so a choice that `matters` is recorded."""
        chosen = self._chosen_before.popleft() if self._chosen_before else None
        while not (self._endings if chosen is None else chosen in self._endings):
            await self._scope.services.idle.wait(self._ended.wait())
        index = next(iter(self._endings)) if chosen is None else chosen
        task = self._endings.pop(index)
        self._unreported.remove(index)
        if chosen is not None and not self._chosen_before:
            self._executor.choices_made(self._path)
        if chosen is None and matters(task):
            self._scope.record(BranchChosen(path=self._path, index=index))
        return index, task

    async def _branch(self, scope: Scope, item: Any) -> T:
        outcome = await self._executor.recorded(
            scope, scope.path, StepEntry, partial(self._work, scope, item)
        )
        value: T = outcome.value if isinstance(outcome, StepEntry) else outcome
        return value

    async def _work(self, scope: Scope, item: Any) -> T | StepEntry:
        scope.own_task = asyncio.current_task()
        try:
            with scope.services.idle.planning():
                async with scope.nursery:
                    value = await self._fn(scope, item)
        except BaseExceptionGroup as group:
            raise leaf(group) from None
        return StepEntry(path=scope.path, name="", value=value) if self._records else value

    def _report(self, index: int, task: asyncio.Task[T]) -> None:
        self._endings[index] = task
        self._ended.notify_all()
