"""The way of a task from planned to ended.

A task is "pending" throughout. It takes these steps in order, and may end at any of them:

    step                                   sets      may end as   with the cause
    wait for its inputs                              skipped      dependency
    fill in and validate its arguments     ready     rejected     invalid
    check that it is no repeat                       rejected     repeat
    ask its guard                                    rejected     guard
    a write: wait for the end of its plan            skipped      unsound_plan
             and for the writes before it            skipped      dependency
    wait for approval                                rejected     denied
    charge the budget                                rejected     budget
    wait for its quota                     started   failed       quota
    run the tool                           ended     done
                                                     failed       error, model_error, timeout, interrupted
    (a write that may have taken effect)             unknown      timeout, interrupted, error, denied

If its plan is stopped first, it ends as "cancelled", with the cause "stopped". A write that has started is
not stopped.
"""

from typing import Any, Literal

from fanjoin.kernel.callbacks import consult
from fanjoin.kernel.errors import TaskEnded
from fanjoin.kernel.tasks.attempt import ask_guard
from fanjoin.kernel.tasks.call import ToolInvocation
from fanjoin.kernel.tasks.references import resolve
from fanjoin.kernel.tasks.state import TaskNode
from fanjoin.kernel.values.convert import digest

Calls = dict[str, dict[str, Any]]
"""Arguments by path."""


class LiveTask(TaskNode):
    """A task that is carried out now."""

    async def run(self) -> bool:
        """Take the task to its end, now that its inputs exist. Tell whether it is done."""
        if self.tool.effect != "write":  # a write has been checked already, by a node of its own
            await self.check()
        if self.task.state == "pending":
            try:
                self.succeed(await self._call())
            except TaskEnded as ending:
                self.end(ending)
        return self.task.state == "done"

    async def check(self) -> bool:
        """Work out the final arguments, and tell whether they may be used."""
        task, tool, services = self.task, self.tool, self.plan.scope.services
        if task.state != "pending":
            return self.succeeded()
        task.ready = services.recorder.now()
        try:
            self._resolve()
            if self.template is not None and not self.each:
                task.args = tool.signature.validate(task.args)
        except Exception as error:
            self.reject(error)
            return self.succeeded()
        if services.writer.dumps_at_once:
            self.arguments = digest(task.args)
        try:
            await self._authorize()
        except Exception as error:
            self.end(error if isinstance(error, TaskEnded) else TaskEnded.of(error, "rejected", "invalid"))
        if task.state != "pending":
            return self.succeeded()
        if tool.effect == "write" or tool.limits is not None or self.approval is not None:
            services.recorder.task_changed(task)  # it is ready, but may have to wait
        return True

    def _resolve(self) -> None:
        if self.template is not None:
            self.task.args = resolve(self.template)
            if self.each:
                name, each = self.each
                self.task.args[name] = each.resolve()

    async def _authorize(self) -> None:
        """Raise `TaskEnded` if the call may not be made. Approval is asked for here, and awaited later."""
        tool, plan, services = self.tool, self.plan, self.plan.scope.services
        if not (tool.effect == "write" or tool.guard or tool.approval or services.writes.denied):
            return
        with plan.gate, plan.origin.gate, services.idle.working():
            gated, rule = {}, tool.needs_approval
            for path, args in self._calls().items():
                services.writes.refuse_denied(tool.name, args)
                await self._screen(args)
                if rule and await consult(rule, dict(args), services.context, plan.nursery):
                    gated[path] = args
            if gated and self.may_yet_run():
                self._ask_approval(gated, "approval")

    def _calls(self) -> Calls:
        """What must be authorized now. The writes of an `each` are, so that none starts if one is bad."""
        task = self.task
        if not self.each:
            return {task.path: task.args}
        if self.tool.effect != "write":
            return {}
        name, _ = self.each
        return {
            f"{task.path}/{index}": self.tool.signature.validate(task.args | {name: item})
            for index, item in enumerate(task.args[name])
        }

    async def _screen(self, args: dict[str, Any]) -> None:
        services = self.plan.scope.services
        if self.tool.effect == "write":
            services.writes.refuse_repeat(self.tool.name, args, self.plan.origin.gate)
        await ask_guard(self.tool, args, services.context, self.plan.nursery)

    def _ask_approval(self, calls: Calls, reason: Literal["approval", "unknown"]) -> None:
        services = self.plan.scope.services
        for path, args in calls.items():
            services.approvals.ask(self, path, args, reason)
        if services.approvals.undecided:
            services.supervisor.start()
        if self.approval is not None:
            self.approval.raise_if_denied()

    async def _call(self) -> Any:
        """Give the task's value, or raise `TaskEnded`."""
        scope, effect = self.plan.scope, self.tool.effect
        if self.each:
            return await self.plan.fan_out(self)
        if effect == "write":
            await self.gate.wait(self)
            for outer in scope.enclosing:
                await outer.gate.wait(outer)
                await outer.turn_to_write()
        if self.approval is not None:
            await scope.services.approvals.wait_for(self.approval)
        call = ToolInvocation(self).run
        if effect == "read":
            enclosing = [each.task for each in scope.enclosing] if scope.enclosing else ()
            return await scope.services.reads.share(
                self.tool, self.task, call, budget=scope.ledger, enclosing=enclosing, start=self.start
            )
        if effect == "write":
            self.confirm_write()
            async with scope.write_lock:
                return await call()
        return await call()
