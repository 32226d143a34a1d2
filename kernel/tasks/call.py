"""A ready task's call of its tool: budget, permit, guard, and then retries and hedges."""

import asyncio
from collections.abc import Awaitable
from typing import TYPE_CHECKING, Any

from fanjoin.dispatch.concurrency import Nursery, shielded
from fanjoin.dispatch.faults import Refused
from fanjoin.dispatch.hedging import Attempt
from fanjoin.dispatch.limits.permit import Permit
from fanjoin.dispatch.retry import Retries
from fanjoin.kernel.errors import Exhausted
from fanjoin.kernel.tasks.attempt import TaskEnded, ToolAttempt, ask_guard

if TYPE_CHECKING:
    from fanjoin.kernel.tasks.lifecycle import TaskNode


class ToolInvocation:
    __slots__ = ("_failed_at", "_node", "_retries", "_scope", "_tool")

    def __init__(self, node: "TaskNode") -> None:
        self._node, self._tool, self._scope = node, node.tool, node.round.scope
        self._retries: Retries | None = None
        self._failed_at: float | None = None

    async def run(self) -> None:
        """End the task as done, or raise `TaskEnded`."""
        node, tool, ledger, shared = self._node, self._tool, self._scope.ledger, self._scope.shared
        if (shared.replay is not None or shared.sitting.halted) and not tool.runs_planner:
            await shared.sitting.live()
        paid = node.recall is not None and node.recall.was_started
        try:
            if not paid:
                ledger.charge("tool_calls")  # first, so that a call that it refuses costs no quota
        except Exhausted as error:
            node.over_budget = True
            raise TaskEnded.of(error, "rejected") from None
        shared.activity.begin(self)
        try:
            while True:
                try:
                    return node.end("done", value=await tool.hedging.run(self._attempt, node.round.nursery))
                except TaskEnded as error:
                    if (delay := self._delay_after(error)) is None:
                        raise
                await asyncio.sleep(delay)
        finally:
            shared.activity.end(self)
            if tool.context_parameters:
                shared.approvals.hosts.pop(node, None)
            if not node.task.attempts and not paid:
                ledger.refund("tool_calls")

    def _delay_after(self, error: TaskEnded) -> float | None:
        tool, scope = self._tool, self._scope
        repeatable = tool.effect == "read" or tool.retries > 0
        self._retries = self._retries or Retries(
            tool.retries, scope.ledger.deadline, waits_if_throttled=repeatable
        )
        self._failed_at = scope.shared.recorder.now()
        return self._retries.delay_after(error.fault)

    async def _attempt(self, leg: Attempt) -> Any:
        node, tool, task = self._node, self._tool, self._node.task
        permit = Permit(tool.limits, self._scope.caller(node)) if tool.limits else None
        execution = ToolAttempt(tool, leg.nursery, permit, self)
        try:
            if permit or tool.hedge or tool.guard or node.petition or tool.effect == "write":
                await self._clear(leg, permit)
            if self._failed_at is not None and task.attempts:
                task.queued += self._scope.shared.recorder.now() - self._failed_at
                self._failed_at = None
            task.attempts += 1
            if task.attempts == 1:
                self._failed_at = None
                node.start()
                if tool.effect != "read" and not tool.runs_planner and self._record_intent():
                    await self._scope.shared.transcript.durable()
                    if permit is not None:
                        permit.postpone()
            if tool.effect == "write":
                return await shielded(self._write(execution))
            try:
                return await self._execute(execution)
            except TaskEnded as error:
                if error.fault.kind == "final":
                    leg.win()  # a verdict is an answer too
                raise
        finally:
            execution.close()

    async def _clear(self, leg: Attempt, permit: Permit | None) -> None:
        """Wait for the permit, and then check what may have changed while the task was waiting."""
        node, tool = self._node, self._tool
        try:
            await leg.begin(permit)
        except Refused as error:
            raise TaskEnded.of(error, "failed") from None
        if tool.guard is not None and (
            tool.effect == "write" or permit or node.task.attempts or node.petition
        ):
            await ask_guard(tool, node.task.args, self._scope.shared.context, leg.nursery)
            if permit is not None:
                permit.postpone()
        if tool.effect == "write":
            node.confirm_write()
        if node.petition is not None and not node.task.attempts:
            node.petition.confirm()

    def _record_intent(self) -> bool:
        """Tell whether the call must now wait for the journal."""
        node, shared = self._node, self._scope.shared
        if self._tool.effect == "write":
            shared.written.record(node.task, node.round.origin.gate)
        if self._tool.context_parameters:
            shared.approvals.hosts[node] = None
        if shared.transcript.lease is None:
            return False
        node.note_start()
        return True

    async def _write(self, execution: ToolAttempt) -> None:
        """The outcome is recorded here, because whoever waits for it may have been cancelled."""
        try:
            with self._scope.shared.reading:
                self._node.end("done", value=await self._execute(execution))
        except TaskEnded as error:
            if self._node.round.nursery.stopping:
                self._node.end_by(error)
            raise

    def _execute(self, execution: ToolAttempt) -> Awaitable[Any]:
        task, scope = self._node.task, None
        if self._tool.context_parameters:
            # A write holds the lock until it ends, so writes within it take turns on a lock of their own.
            lock = asyncio.Lock() if self._tool.effect == "write" else self._scope.write_lock
            # A resumed tool takes up its last try, whose calls it must not repeat.
            replay = self._scope.shared.replay
            attempt = task.attempts + (replay.past.last_try(task.path) - 1 if replay else 0)
            in_tool = self._scope.in_tool or not self._tool.runs_planner
            scope = self._node.inner_scope(
                attempt, nursery=Nursery(), write_lock=lock, output=None, in_tool=in_tool
            )
        return execution.run(task, scope, self._scope.shared.recorder.watch)
