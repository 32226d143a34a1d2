"""One attempt at a tool's call: its quota, its timeout, and its own code, however that fails."""

import asyncio
from collections.abc import AsyncIterator, Awaitable
from contextlib import AbstractContextManager, asynccontextmanager, nullcontext
from functools import partial
from typing import Any, cast

from fanjoin.dispatch.concurrency import Nursery, shielded
from fanjoin.dispatch.deadline import Deadline
from fanjoin.dispatch.faults import Refused
from fanjoin.dispatch.hedging import Racer
from fanjoin.dispatch.limits.permit import Permit
from fanjoin.dispatch.retry import RetriedCall
from fanjoin.kernel.callbacks import consult, is_interruption
from fanjoin.kernel.errors import TaskEnded
from fanjoin.kernel.scope import Scope
from fanjoin.kernel.tasks.failures import ending_after, unanswered
from fanjoin.kernel.tasks.state import TaskNode
from fanjoin.kernel.tasks.threads import ThreadCall
from fanjoin.kernel.tools.tool import AnyTool


class ToolAttempt:
    """One execution of a tool, under one permit of its quota."""

    __slots__ = (
        "_call",
        "_deadline",
        "_has_returned",
        "_node",
        "_permit",
        "_racer",
        "_services",
        "_thread",
        "_tool",
        "_waits",
    )

    def __init__(self, node: TaskNode, racer: Racer, call: RetriedCall[Any]) -> None:
        self._node, self._racer, self._call = node, racer, call
        self._tool, self._services = tool, _ = node.tool, node.plan.scope.services
        self._permit = Permit(tool.limits, node.plan.scope.caller(node)) if tool.limits else None
        self._deadline = None if tool.timeout is None else Deadline(tool.timeout)
        self._thread = (
            None if tool.is_async else ThreadCall(tool, self._permit, self._services.owner.priority)
        )
        self._waits = 0
        self._has_returned = False

    async def run(self) -> Any:
        """Give the tool's value, or raise `TaskEnded`."""
        try:
            await self._admit()
            if self._tool.effect != "write":
                with self:
                    return await self._execute_in_time()
            with self._services.reads:  # and only its timeout may end a write that has started
                return await shielded(self._write(), outlives=self._racer.nursery)
        finally:
            if held := self._thread or self._permit:
                held.release()

    async def _admit(self) -> None:
        """Wait for the quota and a thread, check what may have changed meanwhile, and start the task."""
        node, tool, task, permit = self._node, self._tool, self._node.task, self._permit
        services, is_write = self._services, tool.effect == "write"
        if (thread := self._thread) or permit or tool.hedge:
            try:
                if (place := self._services.place) is None:
                    await self._racer.begin(thread or permit)
                else:
                    with place.waiting(self._services.control.uncharged, tool.limits):
                        await self._racer.begin(thread or permit)
            except Refused as error:
                raise TaskEnded.of(error, "failed", "quota") from None
        if tool.guard and (
            is_write or permit or task.attempts or node.approval or (thread and thread.has_waited)
        ):
            await ask_guard(tool, task.args, services.context, self._racer.nursery)
            if permit:
                permit.postpone()
        if is_write:
            node.confirm_write()
        if node.approval is not None and not task.attempts:
            node.approval.confirm()
        self._call.count_attempt(task)
        if task.attempts > 1:
            return
        node.start()
        if tool.effect == "read" or tool.only_delegates:
            return
        # A call that may not be repeated is written down before it is made.
        if is_write:
            services.writes.record(task, node.own_call().identity, node.plan.origin.gate)
        if tool.context_parameters:
            services.approvals.running_tools[node] = None
        if services.writer.lease is not None:
            node.record_start()
            await services.writer.flush()
            if permit:
                permit.postpone()

    async def _write(self) -> Any:
        with self:
            return await self._execute_in_time()

    def __enter__(self) -> None:
        """The tool runs. Whatever goes wrong in the block leaves it as `TaskEnded`."""

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if error is None or is_interruption(error, stopping=self._is_being_stopped()):
            return
        failure = self._failure(error)
        if failure.fault.kind == "final" and failure.state != "rejected" and failure.cause != "quota":
            self._racer.win()  # the tool has answered, so a hedge would meet the same
        raise failure

    def _execute_in_time(self) -> Awaitable[Any]:
        return self._execute() if self._deadline is None else self._execute_within(self._deadline)

    async def _execute_within(self, deadline: Deadline) -> Any:
        async with deadline:
            return await self._execute()

    def _execute(self) -> Awaitable[Any]:
        """Give what the tool returns, or raise what it raises. A coroutine of ours would cost memory."""
        if self._permit or self._services.recorder.watch or self._tool.context_parameters:
            return self._execute_and_report()
        return self._apply(self._node.task.args)

    async def _execute_and_report(self) -> Any:
        """Tell the tool's quota how it went."""
        task, permit = self._node.task, self._permit
        try:
            with self._services.recorder.within(task.path):
                value = await (
                    self._apply_with_context() if self._tool.context_parameters else self._apply(task.args)
                )
        except BaseException as error:
            if permit and not is_interruption(error, stopping=self._is_being_stopped()):
                permit.failed(self._failure(error).fault)
            raise
        finally:
            self._has_returned = True
        if permit:
            permit.accepted()
        return value

    def _apply(self, args: dict[str, Any]) -> Awaitable[Any]:
        return cast("Awaitable[Any]", (self._thread or self._tool).apply(args))

    def _failure(self, error: BaseException) -> TaskEnded:
        if self._has_timed_out():
            return unanswered(self._timeout_message(), "timeout", self._tool.effect)
        return ending_after(error, self._tool.effect)

    def _has_timed_out(self) -> bool:
        return self._deadline is not None and self._deadline.expired

    def _timeout_message(self) -> str:
        return f"timed out after {self._tool.timeout:g} s"

    def _is_being_stopped(self) -> bool:
        return self._racer.nursery.stopping and self._tool.effect != "write"

    def _timeout_paused(self) -> AbstractContextManager[None]:
        return self._deadline.paused() if self._deadline else nullcontext()

    # The rest is for a tool that takes a `ToolContext`, and so may make calls of its own.

    async def _apply_with_context(self) -> Any:
        task, parameters = self._node.task, self._tool.context_parameters
        scope = self._inner_scope()
        async with scope.nursery:
            return await self._apply(
                task.args | dict.fromkeys(parameters, self._services.tool_context(scope, task))
            )

    def _inner_scope(self) -> Scope:
        node, outer, is_write = self._node, self._node.plan.scope, self._tool.effect == "write"
        return node.inner_scope(
            node.attempt_number(),
            nursery=Nursery(),
            output=None,
            in_tool=outer.in_tool or not self._tool.only_delegates,
            own_task=asyncio.current_task(),
            waiting=partial(self._waiting, asyncio.current_task()),
            # A write holds the lock until it ends, so writes within it take turns on a lock of their own.
            write_lock=asyncio.Lock() if is_write else outer.write_lock,
            # Nothing else can end a write, so its timeout does not pause for an approval within it.
            deadlines=(*outer.deadlines, self._deadline)
            if self._deadline and not is_write
            else outer.deadlines,
        )

    @asynccontextmanager
    async def _waiting(self, tool_task: asyncio.Task[Any] | None) -> AsyncIterator[None]:
        """While a tool waits for its `ctx.run`, it holds no permit, and counts as a planner, not a call."""
        idle = self._services.idle
        self._waits += 1
        if self._waits == 1:
            idle.running_planners.add(tool_task)
            idle.end(self._node)
        async with (
            self._permit.released(self._goes_on, self._timeout_paused) if self._permit else nullcontext()
        ):
            try:
                yield
            finally:
                self._waits -= 1
                if not self._waits:
                    idle.running_planners.discard(tool_task)
                    if not self._has_returned:
                        idle.begin(self._node)

    def _goes_on(self) -> bool:
        return not (self._has_returned or self._has_timed_out() or self._is_being_stopped())


async def ask_guard(tool: AnyTool, args: dict[str, Any], context: Any, nursery: Nursery) -> None:
    if tool.guard is None:
        return
    verdict = await consult(tool.guard, dict(args), context, nursery)
    if isinstance(verdict, str) or not verdict:
        raise TaskEnded("rejected", "guard", f"not allowed: {verdict or 'the guard did not return true'}")
