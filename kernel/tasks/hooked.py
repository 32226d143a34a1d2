"""An attempt at a tool's call, with the kernel's hooks around it."""

from dataclasses import replace
from functools import partial
from typing import Any

from fanjoin.kernel.errors import TaskEnded, Unanswered
from fanjoin.kernel.hooks import CallTool
from fanjoin.kernel.tasks.attempt import ToolAttempt
from fanjoin.kernel.values.convert import copy_arguments


class HookedAttempt(ToolAttempt):
    """An attempt whose hooks run within the tool's timeout.

    A read is admitted each time that a hook calls it, so an answer from a cache takes nothing from its
    quota. Any other call is admitted and written down first, and a hook can make it only once.
    """

    _is_called = _is_over = _may_have_taken_effect = False
    _refusal: TaskEnded | None = None

    async def _admit(self) -> None:
        if self._tool.effect != "read":
            await super()._admit()

    async def _execute(self) -> Any:
        node, services, is_read = self._node, self._services, self._tool.effect == "read"
        # Hooks get a copy, since guards and approvals have seen the arguments.
        task = replace(node.task, args=copy_arguments(node.task.args))
        began = services.recorder.now()
        call: CallTool = self._read if is_read else self._call_once
        for hook in reversed(services.hooks.around_tool):
            call = partial(hook, task, services.context, call)
        try:
            value = await call()
        finally:
            self._is_over = True
            if is_read and not self._is_called:  # the hooks were the whole attempt
                self._call.count_attempt(node.task)
                node.task.started = began if node.task.started is None else node.task.started
        if self._refusal is not None:  # no hook may overrule a guard
            raise self._refusal
        return value

    async def _read(self) -> Any:
        self._note_call()
        attempt = ToolAttempt(self._node, self._racer, self._call)
        attempt._deadline = self._deadline
        try:
            with self._timeout_paused():
                await attempt._admit()
            return await attempt._execute()
        except TaskEnded as ending:
            self._refusal = ending if ending.state == "rejected" else self._refusal
            raise
        finally:
            if attempt._permit:
                attempt._release(attempt._permit)

    async def _call_once(self) -> Any:
        if self._is_called:
            raise RuntimeError(f'a hook may call {self._tool.name} only once, since its effect is not "read"')
        self._note_call()
        self._may_have_taken_effect = self._tool.effect == "write"
        try:
            return await super()._execute()
        except Exception as error:
            self._may_have_taken_effect &= isinstance(error, Unanswered)
            raise

    def _note_call(self) -> None:
        if self._is_over:
            raise RuntimeError(f"a hook called {self._tool.name} after it had returned")
        self._is_called = True

    def _failure(self, error: BaseException) -> TaskEnded:
        if isinstance(error, TaskEnded):  # a read was not admitted
            return error
        failure = self._refusal or super()._failure(error)
        if self._is_over and self._may_have_taken_effect and failure.state == "failed":
            # As a plain failure, the write could be tried or planned again.
            note = "the call was made, and then a hook failed: "
            return TaskEnded.of(error, "unknown", "error", prefix=note)
        return failure
