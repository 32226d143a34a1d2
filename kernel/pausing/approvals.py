"""Calls that wait for somebody's decision."""

import asyncio
import re
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, Protocol

from fanjoin.dispatch.concurrency import Notifier, Nursery
from fanjoin.dispatch.deadline import Deadline
from fanjoin.kernel.callbacks import consult
from fanjoin.kernel.errors import TaskEnded
from fanjoin.kernel.journal.entries import ApprovalDecided
from fanjoin.kernel.journal.writer import JournalWriter
from fanjoin.kernel.pausing.control import RunControl
from fanjoin.kernel.pausing.idle import IdleTracker
from fanjoin.kernel.records import Pending, Task
from fanjoin.kernel.tools.arguments import Call
from fanjoin.kernel.trace.recorder import Position
from fanjoin.kernel.values.convert import copy_arguments, digest
from fanjoin.kernel.values.digests import digest_arguments
from fanjoin.kernel.values.fingerprint import fingerprint

Decision = bool | str
"""True approves. Text denies, and says why."""

Edit = Mapping[str, Any]
"""An approval, with the arguments that are to be replaced."""

Approver = Callable[[Pending, Any], Awaitable[Decision | Edit | None] | Decision | Edit | None]


class Requester(Protocol):
    """A task as `Approvals` sees it."""

    task: Task
    position: Position
    starts: int
    """How often its call was about to start."""
    approval: "ApprovalRequest | None"

    @property
    def nursery(self) -> Nursery: ...
    @property
    def deadlines(self) -> Sequence[Deadline]: ...
    def may_yet_run(self) -> bool: ...
    def own_call(self) -> Call: ...
    async def check_edit(self, request: "ApprovalRequest") -> None: ...
    def record_request(self, request: "ApprovalRequest") -> None: ...
    def record_start(self) -> None: ...
    def end(self, ending: TaskEnded) -> None: ...


class Shown(NamedTuple):
    """What some arguments were when they were shown for approval."""

    digest: str
    fingerprint: bytes

    @classmethod
    def of(cls, args: dict[str, Any]) -> "Shown":
        return cls(digest_arguments(args), fingerprint(args))


@dataclass(eq=False, slots=True)
class ApprovalRequest:
    """A request for approval of one call, with the decision once there is one."""

    pending: Pending
    requester: Requester
    call: Call
    shown: Shown
    decision: Decision | None
    edit: Edit
    edited: dict[str, Any] | None = None
    """All the arguments, once an `edit` has passed its checks."""
    deciding: asyncio.Task[None] | None = None
    waiter: asyncio.Future[None] | None = None
    within: Sequence[Pending] = ()
    """What a tool in doubt had asked for through its `ctx.run`. It will ask again if it is run again."""

    def raise_if_denied(self) -> None:
        if self.decision is None or self.decision is True:
            return
        if self.pending.reason == "unknown":
            error = "it was started and may have taken effect; running it again was denied"
            raise TaskEnded("unknown", "denied", error, denial_reason=self.decision or None)
        raise denial(self.decision)

    def apply_edit(self, task: Task) -> None:
        if self.edit and self.edited is not None and fingerprint(self.edited) != fingerprint(task.args):
            self.confirm()
            task.original_args, task.args, self.shown = task.args, self.edited, Shown.of(self.edited)

    def confirm(self) -> None:
        """The last check before the call starts."""
        if self.decision is not True:
            raise TaskEnded("rejected", "invalid", "it was not approved")
        args = self.requester.task.args
        # A field that is computed from the clock changes the digest, though nobody has touched it.
        if digest_arguments(args) != self.shown.digest and fingerprint(args) != self.shown.fingerprint:
            raise TaskEnded(
                "rejected", "invalid", "its arguments were changed after they were shown for approval"
            )


def denial(decision: Decision | None) -> TaskEnded:
    reason = decision if decision and isinstance(decision, str) else None
    error = f"approval was denied: {reason}" if reason else "approval was denied"
    return TaskEnded("rejected", "denied", error, denial_reason=reason)


class Approvals:
    """A run's requests for approval. The `approver` decides on them in place, or a later resume does."""

    def __init__(
        self,
        control: RunControl,
        writer: JournalWriter,
        idle: IdleTracker,
        *,
        run_id: str,
        context: Any,
        approver: Approver | None,
        decisions: Mapping[str, Decision],
        edits: Mapping[str, Edit],
    ) -> None:
        self._control, self._writer, self._idle = control, writer, idle
        self._run_id, self._context, self._approver, self._decisions = run_id, context, approver, decisions
        self._edits = edits
        self._requests: dict[str, ApprovalRequest] = {}
        self.undecided: dict[ApprovalRequest, ExitStack] = {}
        """Each with the pauses of the deadlines around it."""
        self._opened_by: dict[Requester, dict[ApprovalRequest, None]] = {}
        self.running_tools: dict[Requester, None] = {}
        """Those that may not be repeated, and may be waiting for an approval within them."""
        self.changed = Notifier()
        control.on_halt.append(self.changed.notify_all)

    def ask(
        self, requester: Requester, call: Call, reason: Literal["approval", "unknown"]
    ) -> ApprovalRequest:
        """An id names these very arguments and, for a call in doubt, this very start of it."""
        task = requester.task
        args = task.args if reason == "unknown" else call.args  # an approver may have changed them
        shown, starts = Shown.of(args), requester.starts if reason == "unknown" else None
        id = digest([self._run_id, call.path, task.tool, shown.digest, starts])[:16]
        id = call.request_ids.setdefault(starts, id)
        if (request := self._requests.get(id)) is None:
            pending = Pending(id=id, tool=task.tool, args=copy_arguments(args), path=call.path, reason=reason)
            request = self._requests[id] = ApprovalRequest(
                pending, requester, call, shown, self._decisions.get(id), self._edits.get(id, {})
            )
            requester.record_request(request)
            if request.decision is None:
                self._open(request)
        if call.path == task.path:  # an item of an `each` takes over the request that was made for it
            request.requester, requester.approval = requester, request
        self._opened_by.setdefault(request.requester, {})[request] = None
        return request

    async def wait_for(self, request: ApprovalRequest) -> None:
        """Return once it is approved, or its task can no longer run. A denial is raised as `TaskEnded`."""
        while request.decision is None and request.requester.may_yet_run():
            if self._control.nursery.stopping:  # the run is halted or cancelled, so no decision will come
                raise asyncio.CancelledError
            request.waiter = self.changed.wait()
            await request.waiter
        request.raise_if_denied()

    def waiting(self) -> Iterator[ApprovalRequest]:
        """The latest first, since the earliest are decided first."""
        return (each for each in reversed(self.undecided) if each.requester.may_yet_run())

    def is_deciding(self) -> bool:
        return any(each.deciding and not each.deciding.done() for each in self.waiting())

    def would_interrupt_tool(self) -> bool:
        """Whether a pause would cut short a tool that has no approval of its own to wait for."""
        paths = [each.pending.path for each in self.undecided] if self.running_tools else []
        around = {path[: slash.start()] for path in paths for slash in re.finditer("/", path)}
        return not all(tool.task.path in around for tool in self.running_tools)

    def withdraw(self, requester: Requester) -> None:
        for request in self._opened_by.pop(requester, ()):
            if request.requester is requester and request in self.undecided:
                self._close(request)
                if request.deciding is not None:
                    request.deciding.cancel()

    def suspend(self) -> list[Pending]:
        """What the run is pausing on, in plan order. A tool that the pause cuts short is then in doubt."""
        for tool in self.running_tools:
            if self._writer.lease is None:  # with a journal, its start was recorded before it began
                tool.record_start()
            self.ask(tool, tool.own_call(), "unknown")
        waiting = [each for each in self.undecided if each.requester.may_yet_run()]
        waiting.sort(key=lambda each: each.requester.position)
        return [pending for each in waiting for pending in (each.pending, *each.within)]

    def _open(self, request: ApprovalRequest) -> None:
        self.undecided[request] = pauses = ExitStack()
        for deadline in request.requester.deadlines:
            pauses.enter_context(deadline.paused())
        self._idle.notify()
        # An approver that goes by rule would repeat a side effect, so a call in doubt always pauses the run.
        if self._approver is not None and request.pending.reason == "approval":
            request.deciding = request.requester.nursery.spawn(self._decide(self._approver, request))

    def _close(self, request: ApprovalRequest) -> None:
        """It wakes only its own task. `changed` would wake all that wait, at every decision."""
        self.undecided.pop(request).close()
        if request.waiter is not None and not request.waiter.done():
            request.waiter.set_result(None)

    async def _decide(self, approver: Approver, request: ApprovalRequest) -> None:
        pending, nursery = request.pending, request.requester.nursery
        try:
            await self._control.wait_until_live()
            shown = replace(pending, args=copy_arguments(pending.args))
            answer = await consult(approver, shown, self._context, nursery)
            if isinstance(answer, Mapping):
                request.edit, answer = copy_arguments(dict(answer)), True
                await request.requester.check_edit(request)
        except TaskEnded as failure:
            what = "the approver's changes were refused" if request.edit else "the approver failed"
            request.edit, answer = {}, f"{what} ({failure.feedback})"
        finally:
            self._idle.notify()
        if answer is None or request not in self.undecided:
            return
        self._close(request)
        request.decision = answer if isinstance(answer, str) else answer is True
        self._writer.write(ApprovalDecided(id=pending.id, verdict=request.decision, args=dict(request.edit)))
        if request.decision is not True and request.requester.approval is request:
            request.requester.end(denial(request.decision))  # it need not wait for its turn among the writes
