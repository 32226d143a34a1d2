"""Calls that wait for somebody's decision."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from contextlib import ExitStack
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal

from fanjoin.dispatch.concurrency import Notifier
from fanjoin.kernel.journal.entries import ApprovalAsked, ApprovalDecided
from fanjoin.kernel.records import Pending
from fanjoin.kernel.tasks.attempt import TaskEnded, consult
from fanjoin.kernel.values.convert import digest

if TYPE_CHECKING:
    from fanjoin.kernel.tasks.lifecycle import TaskNode

Decision = bool | str
"""True approves. Text denies, and says why."""

DENIED = "approval was denied"

Approver = Callable[[Pending, Any], Awaitable[Decision | None] | Decision | None]


class Denied(TaskEnded):
    """Unlike other rejections, it does not make its plan unsound, as decisions come in any order."""


def denial(verdict: Decision | None) -> Denied:
    return Denied("rejected", f"{DENIED}: {verdict}" if verdict else DENIED)


@dataclass(eq=False, slots=True)
class ApprovalRequest:
    pending: Pending
    node: "TaskNode"
    arguments: str
    """The digest of what was shown."""
    verdict: Decision | None
    deciding: asyncio.Task[None] | None = None

    def raise_if_denied(self) -> None:
        if self.verdict is None or self.verdict is True:
            return
        if self.pending.reason == "unknown":
            raise Denied("unknown", "it was started and may have taken effect; running it again was denied")
        raise denial(self.verdict)

    def confirm(self) -> None:
        """The last check before the call starts."""
        if self.verdict is not True:
            raise TaskEnded("rejected", "it was not approved")
        if digest(self.node.task.args) != self.arguments:
            raise TaskEnded("rejected", "its arguments were changed after they were shown for approval")


class Approvals:
    __slots__ = ("_approver", "_petitions", "_verdicts", "changed", "hosts", "undecided")

    def __init__(self, approver: Approver | None, verdicts: Mapping[str, Decision]) -> None:
        self._approver, self._verdicts = approver, verdicts
        self._petitions: dict[str, ApprovalRequest] = {}
        self.undecided: dict[ApprovalRequest, ExitStack] = {}
        """Each with the nested deadlines and timeouts that stand still for it."""
        self.hosts: dict[TaskNode, None] = {}
        """Tools that are under way, may not be repeated, and may be waiting for an approval within them."""
        self.changed = Notifier()

    def ask(
        self, node: "TaskNode", path: str, args: dict[str, Any], reason: Literal["approval", "unknown"]
    ) -> None:
        """An id names these very arguments and, for a call in doubt, this very start of it."""
        scope, arguments = node.round.scope, digest(args)
        shared, starts = scope.shared, node.starts if reason == "unknown" else None
        id = digest([shared.recorder.run_id, path, node.task.tool, arguments, starts])[:16]
        if (petition := self._petitions.get(id)) is None:
            pending = Pending(id=id, tool=node.task.tool, args=_copied(args), path=path, reason=reason)
            petition = self._petitions[id] = ApprovalRequest(pending, node, arguments, self._verdicts.get(id))
            if shared.replay is not None and id in shared.replay.past.asked:
                shared.replay.awaited.pop(path, None)
            else:
                shared.transcript.write(scope, ApprovalAsked(path=path, pending=pending, arguments=arguments))
            if petition.verdict is None:
                self.undecided[petition] = stopped = ExitStack()
                for stop in scope.timers:
                    stopped.enter_context(stop())
                shared.sitting.supervise()
                shared.activity.stir()
                # A callback that approves by rule would repeat a side effect, so doubt always pauses.
                if self._approver is not None and reason == "approval":
                    petition.deciding = node.round.nursery.spawn(self._decide(self._approver, petition))
        if path == node.task.path:  # an item of an `each` takes over what was asked for it
            petition.node, node.petition = node, petition

    async def wait_for(self, petition: ApprovalRequest) -> None:
        """Return once it is approved, or moot. Raises `Denied`."""
        sitting = petition.node.round.scope.shared.sitting
        while petition.verdict is None and petition.node.may_yet_run():
            if sitting.halted:
                raise asyncio.CancelledError
            await self.changed.wait()
        petition.raise_if_denied()

    def waiting(self) -> list[ApprovalRequest]:
        return [each for each in self.undecided if each.node.may_yet_run()]

    def is_deciding(self) -> bool:
        return any(each.deciding and not each.deciding.done() for each in self.waiting())

    def has_bystander(self) -> bool:
        """Whether a pause would cut short a tool that has no approval of its own to wait for."""
        paths = [each.pending.path for each in self.undecided]
        return not all(any(path.startswith(f"{host.task.path}/") for path in paths) for host in self.hosts)

    def withdraw(self, node: "TaskNode") -> None:
        for petition in [each for each in self.undecided if each.node is node]:
            self.undecided.pop(petition).close()
            if petition.deciding is not None:
                petition.deciding.cancel()

    def suspend(self) -> list[Pending]:
        """What the run is pausing on, in plan order. A tool that the pause cuts short is then in doubt."""
        for node in self.hosts:
            if node.round.scope.shared.transcript.lease is None:
                node.note_start()
            self.ask(node, node.task.path, node.task.args, "unknown")
        waiting = sorted(self.waiting(), key=lambda each: each.node.position)
        return [pending for each in waiting for pending in (each.pending, *self._asked_within(each))]

    def _asked_within(self, petition: ApprovalRequest) -> list[Pending]:
        """What a tool in doubt had asked for. It will ask again if it is run again."""
        replay = petition.node.round.scope.shared.replay
        if replay is None or petition.pending.reason != "unknown":
            return []
        records = (replay.unclaimed.get(path) for path in replay.past.under(petition.pending.path))
        return [
            replace(
                asked.pending, args={name: replay.value(each) for name, each in asked.pending.args.items()}
            )
            for record in records
            if record
            and isinstance(asked := record.last, ApprovalAsked)
            and asked.pending.id not in self._verdicts
        ]

    async def _decide(self, approver: Approver, petition: ApprovalRequest) -> None:
        round, pending = petition.node.round, petition.pending
        shared = round.scope.shared
        try:
            await shared.sitting.live()
            answer = await consult(
                approver, replace(pending, args=_copied(pending.args)), shared.context, round.nursery
            )
        except TaskEnded as failure:
            answer = f"the approver failed ({failure.feedback})"
        finally:
            shared.activity.stir()
        if answer is None or petition not in self.undecided:
            return
        self.undecided.pop(petition).close()
        petition.verdict = answer if isinstance(answer, str) else answer is True
        shared.transcript.write(round.scope, ApprovalDecided(id=pending.id, verdict=petition.verdict))
        if petition.verdict is not True and petition.node.petition is petition:
            petition.node.end_by(denial(petition.verdict))  # it may be far back in the order of writes
        self.changed.notify_all()


def _copied(args: dict[str, Any]) -> dict[str, Any]:
    try:
        return deepcopy(args)
    except Exception:
        return dict(args)
