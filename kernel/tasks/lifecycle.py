"""The way of a task from planned to ended.

A task is "pending" throughout. It takes these steps in order, and may end at any of them:

    step                                   sets      may end as   with the cause
    wait for its inputs                              skipped      dependency
    fill in and validate its arguments     ready     rejected     invalid
                                                     skipped      not_taken
    check that it is no repeat                       rejected     repeat
    ask its guard                                    rejected     guard
    a write: wait for the end of its plan            skipped      unsound_plan
             and for the writes before it            skipped      dependency
    wait for approval                                rejected     denied
    charge the budget                                rejected     budget
    wait for its quota and a thread        started   failed       quota
    run the tool                           ended     done
                                                     failed       tool_error, error, model_error,
                                                                  timeout, interrupted
    (a write that may have taken effect)             unknown      timeout, interrupted, error, denied

If its plan is stopped first, it ends as "cancelled", with the cause "stopped". A write that has started is
not stopped.
"""

import asyncio
from collections.abc import Awaitable, Sequence
from typing import Any, Literal

from fanjoin.dispatch.fetching import STARTS_PER_TURN
from fanjoin.kernel.callbacks import consult
from fanjoin.kernel.errors import TaskEnded
from fanjoin.kernel.pausing.approvals import ApprovalRequest
from fanjoin.kernel.tasks.attempt import ask_guard
from fanjoin.kernel.tasks.call import ToolInvocation
from fanjoin.kernel.tasks.references import fill_in, substitute
from fanjoin.kernel.tasks.state import TaskNode
from fanjoin.kernel.tools.arguments import Call, Identity
from fanjoin.kernel.values.digests import digest_arguments
from fanjoin.kernel.values.large import is_large


class LiveTask(TaskNode):
    """A task that is carried out now."""

    _is_large = False
    _literals: dict[str, Any] | None = None
    """A write's arguments, with `...` for references. If one finds null, no default may take its place."""

    async def run(self) -> bool:
        """Take the task to its end, now that its inputs exist. Tell whether it is done."""
        task = self.task
        if task.effect != "write" and self._prepare():  # a write has been checked, by a node of its own
            await self._screen_calls()
        if task.state == "pending":
            try:
                self.succeed(await self._call())
            except TaskEnded as ending:
                self.end(ending)
        else:  # a chain of replayed writes, one in each turn, must not look like a run that is stuck
            self.plan.scope.services.idle.notify()
        return task.state == "done" or self.succeeded()

    async def check(self) -> bool:
        """Work out the final arguments, and tell whether they may be used."""
        if self._prepare():
            await self._screen_calls()
        return self.task.state == "pending" or self.succeeded()

    def _prepare(self) -> bool:
        """Fill in and validate the arguments. Tell whether the call has yet to be authorized or recorded."""
        if (task := self.task).state != "pending":
            return False
        tool, services = self.tool, self.plan.scope.services
        is_screened = self._has_rules() or services.writer.dumps_at_once
        try:
            if not self._is_large:
                task.ready = services.recorder.now()
                self._resolve()
                if (self.template is not None or self.is_item) and is_large(task.args):
                    self._is_large = True
                    return True
            if self.template is not None and not self.each:
                self.written, task.args = task.args, tool.signature.validate(task.args, self._literals)
            if is_screened:
                self._make_calls()
        except Exception as error:
            self.reject(error)
            return False
        self.written = self.template = None
        if tool.limits is not None and not is_screened:
            services.recorder.task_changed(task)  # it is ready, but may have to wait
        return is_screened

    async def _prepare_large(self) -> bool:
        """The rest of `_prepare` for large arguments, which take a turn of the loop for themselves."""
        plan, tool, large = self.plan, self.tool, self.plan.origin.large_values
        with plan.gate, plan.origin.gate, plan.scope.services.idle.working():
            await large.wait_turn()
            if not self._prepare():
                return False
            await large.read_arguments(
                self.task.args, are_compared=bool(tool.effect == "write" or tool.approval)
            )
        return self.task.state == "pending"

    def _has_rules(self) -> bool:
        tool = self.tool
        return bool(
            tool.effect == "write" or tool.guard or tool.approval or self.plan.scope.services.writes.barred
        )

    async def _screen_calls(self) -> None:
        task, tool, services = self.task, self.tool, self.plan.scope.services
        if self._is_large and not await self._prepare_large():
            return
        if services.writer.dumps_at_once:
            self.arguments = digest_arguments(task.args)
            if tool.effect != "read" and not self.each:
                self.written_digest = digest_arguments(self.own_call().written)
        try:
            await self._authorize()
        except Exception as error:
            self.end(error if isinstance(error, TaskEnded) else TaskEnded.of(error, "rejected", "invalid"))
        may_wait = tool.effect == "write" or tool.limits is not None or self.approval is not None
        if may_wait and task.state == "pending":
            services.recorder.task_changed(task)

    def _resolve(self) -> None:
        if self.template is not None:
            if self.task.effect == "write":
                items = {self.each[0]: ...} if self.each else {}
                self._literals = substitute(self.template, lambda _: ...) | items
            self.task.args = fill_in(self.template)
            if self.each:
                name, each = self.each
                self.task.args[name] = each.resolve()

    def _make_calls(self) -> None:
        task, tool = self.task, self.tool
        if not self.each:
            self.calls = self.calls or [Call(task.path, tool, self.written or {}, task.args)]
        elif tool.effect == "write":  # its items are authorized now, so that none starts if one is bad
            name, _ = self.each
            items = (task.args | {name: item} for item in task.args[name])
            self.calls = [
                Call(f"{task.path}/{index}", tool, written, tool.signature.validate(written, self._literals))
                for index, written in enumerate(items)
            ]

    async def _authorize(self) -> None:
        """Raise `TaskEnded` if the call may not be made. Approval is asked for here, and awaited later."""
        tool, plan, services = self.tool, self.plan, self.plan.scope.services
        if not self._has_rules():
            return
        with plan.gate, plan.origin.gate, services.idle.working():
            gated, rule = [], tool.needs_approval
            for number, call in enumerate(self.calls or ()):
                if number and (self._is_large or number % STARTS_PER_TURN == 0):
                    await services.idle.next_turn()
                services.writes.refuse_barred(call.identity)
                await self._screen(call.identity)
                if rule and await consult(rule, dict(call.args), services.context, plan.nursery):
                    gated.append(call)
            if gated and self.may_yet_run():
                await self._ask_approval(gated, "approval")

    async def _screen(self, call: Identity) -> None:
        services = self.plan.scope.services
        if self.tool.effect == "write":
            services.writes.refuse_repeat(call, self.plan.origin.gate)
        await ask_guard(self.tool, call.args, services.context, self.plan.nursery)

    async def _ask_approval(self, calls: Sequence[Call], reason: Literal["approval", "unknown"]) -> None:
        services = self.plan.scope.services
        requests = [services.approvals.ask(self, call, reason) for call in calls]
        if services.approvals.undecided:
            services.supervisor.start()
        if self.approval is not None:
            self.approval.raise_if_denied()
        for request in requests:
            if request.decision is True and request.edit and request.edited is None:
                await self.check_edit(request)

    async def check_edit(self, request: ApprovalRequest) -> None:
        """Put an approver's changes through the checks that the call has passed, or raise `TaskEnded`."""
        try:
            args = request.call.edited(request.edit)
        except Exception as error:
            raise TaskEnded.of(error, "rejected", "invalid") from None
        await self._screen(Identity(self.tool.name, args))
        request.edited = args

    def _call(self) -> Awaitable[Any]:
        """Give the task's value, or raise `TaskEnded`. As a coroutine it would cost each task a frame."""
        if self.each:
            return self.plan.fan_out(self)
        if self.tool.effect == "write" or self.approval is not None:
            return self._call_when_allowed()
        return self._share_read() if self.tool.effect == "read" else ToolInvocation(self).run()

    async def _call_when_allowed(self) -> Any:
        scope, is_write = self.plan.scope, self.tool.effect == "write"
        if is_write:
            await self.wait_for_checks()
            for outer in scope.enclosing:
                await outer.turn_to_write()
        if self.approval is not None:
            try:
                await scope.services.approvals.wait_for(self.approval)
            except asyncio.CancelledError:
                if not self.nursery.stopping:  # it is within a write, where other tasks may wait for it
                    self.end(TaskEnded("cancelled", "stopped", "the run was stopped"))
                raise
            self.approval.apply_edit(self.task)
        if not is_write:
            return await (self._share_read() if self.tool.effect == "read" else ToolInvocation(self).run())
        self.confirm_write()
        async with scope.write_lock:
            return await ToolInvocation(self).run()

    def _share_read(self) -> Awaitable[Any]:
        scope, call = self.plan.scope, ToolInvocation(self).run
        enclosing = [each.task for each in scope.enclosing] if scope.enclosing else ()
        return scope.services.reads.share(
            self.tool, self.task, call, budget=scope.ledger, enclosing=enclosing, start=self.start
        )
