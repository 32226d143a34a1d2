"""The way of a task from planned to ended."""

from collections.abc import Sequence
from copy import copy
from typing import TYPE_CHECKING, Any

from fanjoin.dispatch.concurrency import Notifier
from fanjoin.kernel.effects import first_objection
from fanjoin.kernel.errors import Rejected
from fanjoin.kernel.journal.entries import TaskEntry
from fanjoin.kernel.pausing.approvals import ApprovalRequest, Denied, denial
from fanjoin.kernel.records import IN_DOUBT, Task, TaskState
from fanjoin.kernel.replay.task import ReplayedTask, refuse_lost
from fanjoin.kernel.scope import Scope
from fanjoin.kernel.tasks.attempt import TaskEnded
from fanjoin.kernel.tasks.authorization import authorize
from fanjoin.kernel.tasks.call import ToolInvocation
from fanjoin.kernel.tasks.nodes import Node
from fanjoin.kernel.tasks.references import Each, resolve
from fanjoin.kernel.tools.tool import AnyTool
from fanjoin.kernel.trace.recorder import Position
from fanjoin.kernel.values.convert import digest

if TYPE_CHECKING:
    from fanjoin.kernel.tasks.round import Round

_CYCLE = "cycle: it waits for itself, through references, after=, or the order of writes"


class TaskNode(Node):
    # Most tasks never need these, so they stand on the class until one does.
    inputs: Sequence[Node] = ()
    template: dict[str, Any] | None = None
    """The arguments, if they still hold references."""
    arguments = ""
    """The digest of the final ones, if the run may have to be resumed."""
    petition: ApprovalRequest | None = None
    recall: ReplayedTask | None = None
    _bell: Notifier | None = None
    over_budget = denied = False
    writers_before = starts = 0
    tool: AnyTool
    each: dict[str, Each] = {}  # noqa: RUF012 - replaced, never changed

    def __init__(self, round: "Round", task: Task, position: Position) -> None:
        self.round, self.task, self.position = round, task, position

    def bell(self) -> Notifier:
        """It rings when the task ends."""
        self._bell = self._bell or Notifier()
        return self._bell

    @property
    def in_doubt(self) -> bool:
        """Whether it was started before the run was resumed, and nobody knows what came of that."""
        return self.recall is not None and self.recall.in_doubt

    async def run(self) -> bool:
        effect = self.tool.effect
        if effect != "write":
            await self.check()
        if self.task.state != "pending":
            return self.succeeded()
        try:
            if self.each:
                self.end("done", value=await self.round.fan_out(self))
            elif effect == "write":
                await self._write()
            else:
                if self.petition is not None:
                    await self.round.scope.shared.approvals.wait_for(self.petition)
                calling = ToolInvocation(self)
                await (
                    self.round.scope.shared.reading.share(self, calling.run)
                    if effect == "read"
                    else calling.run()
                )
        except TaskEnded as error:
            self.end_by(error)
        return self.succeeded()

    async def check(self) -> bool:
        """Work out the final arguments, and tell whether they may be used."""
        task, tool, shared = self.task, self.tool, self.round.scope.shared
        if task.state != "pending":
            return self.succeeded()
        task.ready = shared.recorder.now()
        try:
            self._resolve()
        except Exception as error:
            self.reject(error)
            return self.succeeded()
        if shared.transcript.dumps_at_once:
            self.arguments = digest(task.args)
        try:
            if shared.replay is not None and await self._ends_as_recorded():
                return self.succeeded()
            if (
                tool.effect == "write"
                or tool.guard
                or tool.approval
                or shared.replay
                or shared.written.denied
            ):
                await authorize(self)
        except Exception as error:
            self.end_by(error if isinstance(error, TaskEnded) else TaskEnded.of(error, "rejected"))
            return False
        if tool.effect == "write" or tool.limits is not None or self.petition is not None:
            shared.recorder.task_changed(task)  # ready, but it may have to wait
        return True

    def skip(self, cause: Node) -> None:
        self.end(*cause.consequence())

    def refuse_cycle(self) -> None:
        self.end("rejected", _CYCLE)

    def succeeded(self) -> bool:
        return self.task.state == "done"

    def consequence(self) -> tuple[TaskState, str]:
        return "skipped", f"it waited for task {self.task.id}, which ended as {self.task.state}"

    def may_yet_run(self) -> bool:
        return self.task.state == "pending" and (
            self.tool.effect != "write" or self.in_doubt or not self._objection()
        )

    def reject(self, error: Exception) -> None:
        """It cannot run as it was written."""
        if recall := self._recalled():
            recall.check_rejection(error)
        self.end_by(TaskEnded.of(error, "rejected"))

    def end_by(self, error: TaskEnded) -> None:
        self.denied |= isinstance(error, Denied) and self.task.state == "pending"
        self.end(error.state, error.error, told=error.feedback)

    def end(
        self, state: TaskState, error: str | None = None, *, told: str | None = None, value: Any = None
    ) -> None:
        task, scope = self.task, self.round.scope
        if task.state != "pending":
            return
        if scope.shared.replay is not None and (recall := self._recalled()):
            if recall.has_outcome or (recall.called and state == "cancelled" and not task.attempts):
                recall.restore()  # whatever timing would make of it now
                self._announce()
                return
            if recall.in_doubt and not task.attempts:
                state, error, told, task.attempts = "unknown", error if self.denied else IN_DOUBT, None, 1
            elif state == "skipped" and recall.verdict not in (None, True):
                state, error, self.denied = "rejected", denial(recall.verdict).error, True
        task.state, task.value, task.error, task.feedback = state, value, error, told or error
        task.ended = scope.shared.recorder.now()
        if self.inputs:
            task.needs = self._needs()
        if self.denied and not self.each:
            scope.shared.written.deny(task)
        scope.shared.transcript.write_ending(scope, self)
        self._announce()

    def start(self) -> None:
        recorder = self.round.scope.shared.recorder
        self.task.started = recorder.now()
        recorder.task_changed(self.task)

    def note_start(self) -> None:
        """Record the intent of a call that may not be repeated."""
        self.starts += 1
        self.round.scope.shared.transcript.write(self.round.scope, self.entry(copy(self.task)))

    def inner_scope(self, attempt: int = 1, **changes: Any) -> Scope:
        scope = self.round.scope
        gates = (*scope.gates, (self.round.gate, self))
        path = self.task.path if attempt == 1 else f"{self.task.path}/try{attempt}"
        return scope.child(path, (*self.position, attempt), gates=gates, **changes)

    def confirm_write(self) -> None:
        if self.in_doubt:
            return  # it passed when it first started, and has been approved to run again
        if objection := self._objection():
            raise TaskEnded("skipped", f"writes need a sound plan, and {objection}")
        try:
            self.round.scope.shared.written.refuse_repeat(
                self.task.tool, self.task.args, self.round.origin.gate
            )
        except Rejected as error:
            raise TaskEnded.of(error, "rejected") from None

    def _resolve(self) -> None:
        task, replay = self.task, self.round.scope.shared.replay
        if self.template is not None:
            task.args = resolve(self.template)
            for name, each in self.each.items():
                task.args[name] = each.resolve()
        if replay is not None:
            refuse_lost(task, replay)
        if self.template is not None and not self.each:
            task.args = self.tool.signature.validate(task.args)

    async def _ends_as_recorded(self) -> bool:
        if (recall := self._recalled()) is None:
            return False
        self.arguments = self.arguments or digest(self.task.args)
        await recall.take_turn()
        if recall.has_outcome:
            self.end("done")
        return self.task.state != "pending"

    def _recalled(self) -> ReplayedTask | None:
        replay = self.round.scope.shared.replay
        if replay is not None and (record := replay.claim(self.task.path)):
            self.recall, self.starts = ReplayedTask(self, replay, record), record.starts
        return self.recall

    async def _write(self) -> None:
        scope = self.round.scope
        await self.round.gate.wait(self)
        for gate, node in scope.gates:
            await gate.wait(node)
            await node.round.turn_to_write(node)
        if self.petition is not None:
            await scope.shared.approvals.wait_for(self.petition)
        self.confirm_write()
        async with scope.write_lock:
            await ToolInvocation(self).run()

    def _objection(self) -> str | None:
        return first_objection([self.round.gate, *(gate for gate, _ in self.round.scope.gates)])

    def _announce(self) -> None:
        task, shared = self.task, self.round.scope.shared
        if task.state == "rejected" and not self.denied:
            self.round.object(f"task {task.id} was rejected")
        if shared.replay is not None:
            shared.replay.adopt(self.round.scope, task.path)
        if shared.approvals.undecided:
            shared.approvals.withdraw(self)
        shared.recorder.task_changed(task)
        if shared.activity.is_watched:
            shared.activity.stir()
        if self._bell is not None:
            self._bell.notify_all()

    def entry(self, task: Task) -> TaskEntry:
        entry = TaskEntry(
            time=task.ended or 0,
            path=task.path,
            task=task,
            position=self.position if self.round.origin is self.round else None,
            arguments=self.arguments,
            denied=self.denied,
            over_budget=self.over_budget,
            optional=task.state == "cancelled",
        )
        if task.attempts and self.tool.context_parameters:
            details = self.round.scope.shared.recorder.details
            entry.runs_planner = self.tool.runs_planner
            entry.details = {
                path: details[path] for path in details if f"{path}/".startswith(f"{task.path}/")
            }
        return entry

    def _needs(self) -> tuple[str, ...]:
        paths: dict[str, None] = {}
        for node in self.inputs:
            for each in (node,) if isinstance(node, TaskNode) else node.inputs:
                if isinstance(each, TaskNode):
                    paths[each.task.path] = None
        return tuple(paths)
