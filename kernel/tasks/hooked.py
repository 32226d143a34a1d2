"""An attempt at a tool's call, with the kernel's hooks around it."""

import inspect
from dataclasses import replace
from functools import partial
from typing import Any

from fanjoin.dispatch.faults import Fault
from fanjoin.kernel.errors import OutcomeUnknown, TaskEnded, Unanswered
from fanjoin.kernel.hooks import AroundTool, CallTool
from fanjoin.kernel.tasks.attempt import ToolAttempt
from fanjoin.kernel.tasks.failures import after_doubt
from fanjoin.kernel.values.convert import copy_arguments


class HookedAttempt(ToolAttempt):
    """An attempt whose hooks run within the tool's timeout.

    A read is admitted each time that a hook calls it, so an answer from a cache takes nothing from its
    quota. Any other call is admitted and written down first, and a hook can make it only once.
    """

    _is_called = _is_over = _may_have_taken_effect = False
    _tool_failure: tuple[BaseException, TaskEnded] | None = None
    _refusal: TaskEnded | None = None
    """The kernel's own reason not to make the call, which no hook may overrule."""

    async def _admit(self) -> None:
        if self._tool.effect != "read":
            await super()._admit()

    async def _execute(self) -> Any:
        task, is_read = self._node.task, self._tool.effect == "read"
        began = self._services.recorder.now()
        call: CallTool = self._read if is_read else self._call_once
        for hook in reversed(self._services.hooks.around_tool):
            call = partial(self._through, hook, call)
        try:
            value = await call()
        finally:
            self._is_over = True
            if is_read and not self._is_called:  # the hooks were the whole attempt
                self._call.count_attempt(task)
                if task.started is None:
                    self._node.start()
                    task.started = began
        if self._refusal is not None:
            raise self._refusal
        return value

    async def _through(self, hook: AroundTool, call: CallTool) -> Any:
        # Each hook gets a copy, since guards and approvals have seen the arguments.
        task = replace(self._node.task, args=copy_arguments(self._node.task.args))
        value = await hook(task, self._services.context, call)
        if inspect.iscoroutine(value):
            value.close()
            raise TypeError("a hook returned a coroutine: write `return await call()`")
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
            if held := attempt._thread or attempt._permit:
                held.release()

    async def _call_once(self) -> Any:
        if self._is_called:
            raise RuntimeError(f'a hook may call {self._tool.name} only once, since its effect is not "read"')
        self._note_call()
        if self._racer.nursery.stopping:  # the hooks of a write outlast a stop, but may not then begin it
            self._refusal = TaskEnded("cancelled", "stopped", "its plan was stopped")
            raise self._refusal
        self._may_have_taken_effect = True
        try:
            return await super()._execute()
        except Exception as error:
            self._may_have_taken_effect = False
            self._tool_failure = error, super()._failure(error)
            raise

    def _note_call(self) -> None:
        if self._is_over:
            raise RuntimeError(f"a hook called {self._tool.name} after it had returned")
        self._is_called = True

    def _failure(self, error: BaseException) -> TaskEnded:
        if isinstance(error, TaskEnded):  # the call was not admitted
            return error
        failure = self._refusal or super()._failure(error)
        if self._has_timed_out() and not self._is_called:
            return TaskEnded(
                "failed", "timeout", f"a hook {self._timeout_message()}", fault=Fault("transient")
            )
        if self._tool_failure is not None and error is not self._tool_failure[0]:
            # A hook may reword the tool's exception, but cannot know better whether the call took effect.
            own = self._tool_failure[1]
            if own.state == "unknown" or (self._tool.effect == "write" and own.cause != "tool_error"):
                return after_doubt(failure, own, note="; the call may have taken effect")
        is_the_tool_s = self._has_timed_out() or isinstance(error, Unanswered | OutcomeUnknown)
        if self._is_over and self._may_have_taken_effect and not is_the_tool_s:
            # The call must not be tried again for the hook's fault, nor a write be planned again.
            state = "unknown" if self._tool.effect == "write" else failure.state
            return TaskEnded.of(error, state, "error", prefix="the call was made, and then a hook failed: ")
        return failure
