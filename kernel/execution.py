"""Calling a tool's own code, so that whatever it does ends its task alone."""

import asyncio
import contextvars
import inspect
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from typing import Any, Self

from fanjoin.dispatch.crew import Crew
from fanjoin.dispatch.limits import Permit
from fanjoin.kernel.errors import describe, feedback, leaf
from fanjoin.kernel.parameters import ToolContext
from fanjoin.kernel.records import TaskState
from fanjoin.kernel.scope import Scope
from fanjoin.kernel.tools import AnyTool
from fanjoin.kernel.values import digest

MAX_THREADS = 256

# Not the loop's own pool: that is small, and stuck tools would starve the host's name lookups.
_threads = ThreadPoolExecutor(MAX_THREADS, thread_name_prefix="fanjoin-tool")
_in_threads: set["Execution"] = set()


def threads_at_work() -> bool:
    """Whether a sync tool is running, perhaps long after its task ended. Python waits for those at exit."""
    return bool(_in_threads)


class NotDone(Exception):
    """Ends a task in a state other than "done"."""

    def __init__(self, state: TaskState, error: str, told: str | None = None) -> None:
        super().__init__(error)
        self.state, self.error, self.feedback = state, error, told or error

    @classmethod
    def of(cls, error: BaseException, state: TaskState, prefix: str = "") -> Self:
        error = leaf(error)
        return cls(state, prefix + describe(error), prefix + feedback(error))


def _must_travel_on(error: BaseException, *, stopping: bool) -> bool:
    """A `CancelledError` that we did not cause is the tool's own fault, like any other exception."""
    if isinstance(error, asyncio.CancelledError):
        return stopping
    return isinstance(error, KeyboardInterrupt | GeneratorExit)


async def ask_guard(tool: AnyTool, args: dict[str, Any], context: Any, crew: Crew) -> None:
    if tool.guard is None:
        return
    try:
        verdict = tool.guard(dict(args), context)
        if inspect.isawaitable(verdict):
            verdict = await verdict
    except BaseException as error:
        if _must_travel_on(error, stopping=crew.stopping):
            raise
        raise NotDone.of(error, "rejected", "not allowed: ") from None
    if isinstance(verdict, str) or not verdict:
        raise NotDone("rejected", f"not allowed: {verdict or 'the guard did not return true'}")


class Execution:
    """One execution of a tool. Entering takes its permit, and leaving returns it once the work has ended."""

    __slots__ = ("_crew", "_deadline", "_over", "_permit", "_thread", "_tool")

    def __init__(self, tool: AnyTool, crew: Crew) -> None:
        self._tool, self._crew = tool, crew
        self._permit = Permit(tool.limits)
        self._deadline: asyncio.Timeout | None = None
        self._thread: asyncio.Future[Any] | None = None
        self._over = False

    async def __aenter__(self) -> Self:
        await self._permit.take()
        return self

    async def __aexit__(self, *_: object) -> None:
        self._over = True
        if self._thread is None or self._thread.done():
            self._permit.give_back()
        else:
            # A thread cannot be stopped, so it counts against the quota for as long as it works.
            self._thread.add_done_callback(lambda _: self._permit.give_back())

    async def run(self, args: dict[str, Any], scope: Scope | None) -> Any:
        """Give the tool's value, or raise `NotDone`. A tool that takes a `ToolContext` needs a `scope`."""
        if self._tool.timeout is not None:
            self._deadline = asyncio.timeout(self._tool.timeout)
        try:
            async with self._deadline or nullcontext():
                if scope is None:
                    return await self._apply(dict(args))
                async with scope.crew:
                    return await self._apply(args | self._context_arguments(scope))
        except BaseException as error:
            if _must_travel_on(error, stopping=self._being_stopped()):
                raise
            if self._timed_out():
                message = f"timed out after {self._tool.timeout:g} s"
                if self._tool.effect == "write":
                    raise NotDone("unknown", f"{message}, and may have taken effect") from None
                raise NotDone("failed", message) from None
            raise NotDone.of(error, "failed") from None

    def _context_arguments(self, scope: Scope) -> dict[str, ToolContext[Any]]:
        scope.waiting = lambda: self._permit.lent(self._goes_on)
        key = digest([scope.shared.recorder.run_id, scope.path])
        context = ToolContext(scope.shared.context, scope.shared.open_run(scope), scope.path, key)
        return dict.fromkeys(self._tool.context_parameters, context)

    async def _apply(self, args: dict[str, Any]) -> Any:
        if self._tool.is_async:
            return await self._tool.apply(args)
        in_context: Any = contextvars.copy_context().run
        self._thread = asyncio.get_running_loop().run_in_executor(_threads, in_context, self._in_thread, args)
        value, error = await asyncio.shield(self._thread)
        if error is not None:
            raise error
        return await value if inspect.isawaitable(value) else value

    def _in_thread(self, args: dict[str, Any]) -> tuple[Any, BaseException | None]:
        # An error is handed back as a value: a future cannot carry StopIteration, and nobody may be waiting.
        _in_threads.add(self)
        try:
            return None if self._over else self._tool.apply(args), None
        except BaseException as error:
            return None, error
        finally:
            _in_threads.remove(self)

    def _timed_out(self) -> bool:
        return self._deadline is not None and self._deadline.expired()

    def _being_stopped(self) -> bool:
        return self._crew.stopping and self._tool.effect != "write"

    def _goes_on(self) -> bool:
        return not (self._over or self._timed_out() or self._being_stopped())
