"""Calling a tool's own code, so that whatever it does ends its task alone."""

import asyncio
import contextvars
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager, nullcontext
from functools import partial
from typing import Any, Self

from fanjoin.dispatch.concurrency import Nursery
from fanjoin.dispatch.faults import Fault, Throttled
from fanjoin.dispatch.http_faults import status_fault
from fanjoin.dispatch.limits.permit import Permit
from fanjoin.kernel.errors import RunError, ToolError, Unanswered, describe, feedback, leaf
from fanjoin.kernel.pausing.idle import IdleTracker, awaited
from fanjoin.kernel.records import Task, TaskState
from fanjoin.kernel.scope import Scope
from fanjoin.kernel.tools.parameters import ToolContext
from fanjoin.kernel.tools.tool import AnyTool
from fanjoin.kernel.trace.observer import Watch
from fanjoin.kernel.values.convert import digest

MAX_THREADS = 256

_FINAL = Fault("final")

# Not the loop's own pool: that is small, and stuck tools would starve the host's name lookups.
_threads = ThreadPoolExecutor(MAX_THREADS, thread_name_prefix="fanjoin-tool")
_in_threads: set["ToolAttempt"] = set()


def threads_at_work() -> bool:
    """Whether a sync tool is running, perhaps long after its task ended. Python waits for those at exit."""
    return bool(_in_threads)


class TaskEnded(Exception):
    """Ends a task in a state other than "done", unless its `fault` allows another try."""

    def __init__(self, state: TaskState, error: str, told: str | None = None, fault: Fault = _FINAL) -> None:
        super().__init__(error)
        self.state, self.error, self.feedback, self.fault = state, error, told or error, fault

    @classmethod
    def of(cls, error: BaseException, state: TaskState, prefix: str = "", fault: Fault = _FINAL) -> Self:
        error = leaf(error)
        return cls(state, prefix + describe(error), prefix + feedback(error), fault)


def _must_travel_on(error: BaseException, *, stopping: bool) -> bool:
    """A `CancelledError` that we did not cause is the tool's own fault, like any other exception."""
    if isinstance(error, asyncio.CancelledError):
        return stopping
    return isinstance(error, KeyboardInterrupt | GeneratorExit)


def _fault_of(error: BaseException) -> Fault:
    if isinstance(error, Throttled):
        return Fault("throttled", error.retry_after)
    if isinstance(error, ToolError | RunError):  # the tool's verdict, or a call that had its own retries
        return _FINAL
    response = getattr(error, "response", None)  # as httpx, requests and most SDKs raise them
    if isinstance(status := getattr(response, "status_code", None), int) and status >= 400:
        return status_fault(status, getattr(response, "headers", None) or {})
    return Fault("transient")


async def ask_guard(tool: AnyTool, args: dict[str, Any], context: Any, nursery: Nursery) -> None:
    if tool.guard is None:
        return
    verdict = await consult(tool.guard, dict(args), context, nursery)
    if isinstance(verdict, str) or not verdict:
        raise TaskEnded("rejected", f"not allowed: {verdict or 'the guard did not return true'}")


async def consult(rule: Callable[[Any, Any], Any], subject: Any, context: Any, nursery: Nursery) -> Any:
    """Ask one of the caller's functions about a call. If it fails, the call is rejected."""
    try:
        return await awaited(rule(subject, context))
    except BaseException as error:
        if _must_travel_on(error, stopping=nursery.stopping):
            raise
        raise TaskEnded.of(error, "rejected", "not allowed: ") from None


class ToolAttempt:
    """One execution of a tool. Closing it returns its permit, once the work has ended."""

    __slots__ = (
        "_call",
        "_deadline",
        "_left",
        "_nursery",
        "_over",
        "_permit",
        "_returned",
        "_stops",
        "_thread",
        "_tool",
        "_waits",
    )

    def __init__(self, tool: AnyTool, nursery: Nursery, permit: Permit | None, call: object) -> None:
        """`call` is what stands for it in the run's activity."""
        self._tool, self._nursery, self._permit, self._call = tool, nursery, permit, call
        self._waits = self._stops = 0
        self._left = 0.0
        self._deadline: asyncio.Timeout | None = None
        self._thread: asyncio.Future[Any] | None = None
        self._over = self._returned = False

    def close(self) -> None:
        self._over = True
        if (permit := self._permit) is None:
            return
        if self._thread is None or self._thread.done():
            permit.release()
        else:
            # A thread cannot be stopped, so it counts against the quota for as long as it works.
            self._thread.add_done_callback(lambda _: permit.release())

    async def run(self, task: Task, scope: Scope | None, watch: Watch | None) -> Any:
        """Give the tool's value, or raise `TaskEnded`. A tool that takes a `ToolContext` needs a `scope`."""
        try:
            if self._tool.timeout is None and scope is None and watch is None:
                value = await self._apply(task.args)
            else:
                value = await self._apply_within(task, scope, watch)
        except BaseException as error:
            if _must_travel_on(error, stopping=self._being_stopped()):
                raise
            failure = self._failure(error)
            if self._permit is not None:
                self._permit.failed(failure.fault)
            raise failure from None
        finally:
            self._returned = True
        if self._permit is not None:
            self._permit.accepted()
        return value

    async def _apply_within(self, task: Task, scope: Scope | None, watch: Watch | None) -> Any:
        if self._tool.timeout is not None:
            self._deadline = asyncio.timeout(self._tool.timeout)
        with watch.within(task.path) if watch else nullcontext():
            async with self._deadline or nullcontext():
                if scope is None:
                    return await self._apply(task.args)
                async with scope.nursery:
                    return await self._apply(task.args | self._context_arguments(scope, task.path))

    def _failure(self, error: BaseException) -> TaskEnded:
        if not (self._timed_out() or isinstance(error, Unanswered)):
            return TaskEnded.of(error, "failed", fault=_fault_of(leaf(error)))
        message = f"timed out after {self._tool.timeout:g} s" if self._timed_out() else str(error)
        if self._tool.effect == "write":
            return TaskEnded("unknown", f"{message}, and may have taken effect")
        return TaskEnded("failed", message, fault=Fault("transient"))

    def _context_arguments(self, scope: Scope, path: str) -> dict[str, ToolContext[Any]]:
        scope.waiting = partial(self._waiting, scope.shared.activity, asyncio.current_task())
        if self._tool.effect != "write":  # only its timeout ends a write
            scope.timers += (self._clock_stopped,)
        key = digest([scope.shared.recorder.run_id, path])
        context = ToolContext(scope.shared.context, scope.shared.open_run(scope), path, key)
        return dict.fromkeys(self._tool.context_parameters, context)

    @asynccontextmanager
    async def _waiting(self, activity: IdleTracker, task: asyncio.Task[Any] | None) -> AsyncIterator[None]:
        """While a tool waits for its `ctx.run`, it holds no permit, and is more a planner than a call."""
        self._waits += 1
        if self._waits == 1:
            activity.awake.add(task)
            activity.end(self._call)
        async with (
            self._permit.released(self._goes_on, self._clock_stopped) if self._permit else nullcontext()
        ):
            try:
                yield
            finally:
                self._waits -= 1
                if not self._waits:
                    activity.awake.discard(task)
                    if not self._returned:
                        activity.begin(self._call)

    def _apply(self, args: dict[str, Any]) -> Any:
        return self._tool.apply(args) if self._tool.is_async else self._apply_in_thread(args)

    async def _apply_in_thread(self, args: dict[str, Any]) -> Any:
        in_context: Any = contextvars.copy_context().run
        self._thread = asyncio.get_running_loop().run_in_executor(_threads, in_context, self._in_thread, args)
        value, error = await asyncio.shield(self._thread)
        if error is not None:
            raise error
        return await awaited(value)

    def _in_thread(self, args: dict[str, Any]) -> tuple[Any, BaseException | None]:
        # An error is handed back as a value: a future cannot carry StopIteration, and nobody may be waiting.
        _in_threads.add(self)
        try:
            return None if self._over else self._tool.apply(args), None
        except BaseException as error:
            return None, error
        finally:
            _in_threads.remove(self)

    @contextmanager
    def _clock_stopped(self) -> Iterator[None]:
        """Waiting for an approval, or to get its place back, does not count against the timeout."""
        if self._deadline is None or self._timed_out() or self._returned:
            yield
            return
        clock = asyncio.get_running_loop().time
        if (when := self._deadline.when()) is not None:
            self._left = when - clock()
            self._deadline.reschedule(None)
        self._stops += 1
        try:
            yield
        finally:
            self._stops -= 1
            if not self._stops and not self._returned:
                self._deadline.reschedule(clock() + self._left)

    def _timed_out(self) -> bool:
        return self._deadline is not None and self._deadline.expired()

    def _being_stopped(self) -> bool:
        return self._nursery.stopping and self._tool.effect != "write"

    def _goes_on(self) -> bool:
        return not (self._returned or self._timed_out() or self._being_stopped())
