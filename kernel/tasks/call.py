"""One call of a tool: its charge to the budget, and its retries and hedges."""

import asyncio
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any

from fanjoin.dispatch.hedging import Racer
from fanjoin.dispatch.retry import RetriedCall, Retries
from fanjoin.kernel.errors import Exhausted, TaskEnded
from fanjoin.kernel.tasks.attempt import ToolAttempt
from fanjoin.kernel.tasks.failures import after_doubt
from fanjoin.kernel.tasks.hooked import HookedAttempt
from fanjoin.kernel.tasks.state import TaskNode
from fanjoin.kernel.values.large import is_large


class ToolInvocation(RetriedCall[Any]):
    """The call of a task that is ready and allowed, through all its attempts."""

    __slots__ = ("_node", "_retries", "_scope")

    def __init__(self, node: TaskNode) -> None:
        super().__init__(node.tool.hedging)
        self._node, self._scope = node, node.plan.scope
        self._retries: Retries | None = None

    async def run(self) -> Any:
        """Give the tool's value, or raise `TaskEnded`."""
        node, ledger, services = self._node, self._scope.ledger, self._scope.services
        # A tool that only delegates may go ahead, since each call that it makes waits here in turn.
        if not services.control.is_live and not node.tool.only_delegates:
            await services.control.wait_until_live(is_harmless=node.tool.effect == "read")
        if not node.was_started_before:
            try:
                ledger.charge("tool_calls")  # first, so that a call that it refuses costs no quota
            except Exhausted as error:
                raise TaskEnded.of(error, "rejected", "budget") from None
        services.idle.begin(node)
        try:
            guesses = services.guesses if node.tool.prefetch else None
            if guesses and (guess := await guesses.take_over(node.tool, node.task, node.start)):
                return guess.value
            value = await self.keep_trying(node.plan.nursery)
            if services.writer.dumps_at_once and is_large(value):
                # Only a plan that stops can cancel this. The call has been made, so its value must stand.
                with suppress(asyncio.CancelledError):
                    await node.plan.origin.large_values.read_result(value, node.task.args)
            return value
        except TaskEnded as ending:
            raise (ending if node.doubt is None else after_doubt(ending, node.doubt)) from None
        finally:
            services.idle.end(node)
            if node.tool.context_parameters:
                services.approvals.running_tools.pop(node, None)
            if not (node.task.attempts or node.was_started_before):
                ledger.refund("tool_calls")

    def attempt(self, racer: Racer) -> Coroutine[Any, Any, Any]:
        kind = HookedAttempt if self._scope.services.hooks.around_tool else ToolAttempt
        return kind(self._node, racer, self).run()

    def delay_after(self, error: Exception) -> float | None:
        if not isinstance(error, TaskEnded):
            return None
        node, tool = self._node, self._node.tool
        may_have_written = tool.effect == "write" and error.cause not in ("tool_error", "quota")
        if may_have_written and (
            error.state == "unknown" or (error.state == "failed" and node.doubt is None)
        ):
            node.doubt = error
        self._retries = self._retries or Retries(
            tool.retries,
            self._scope.ledger.ends_at,
            waits_if_throttled=tool.effect == "read" or tool.retries > 0,
        )
        return self._retries.delay_after(error.fault)
