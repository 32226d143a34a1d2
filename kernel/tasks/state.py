"""The state of a running plan and of its tasks, and how each change is recorded and announced."""

import asyncio
from abc import abstractmethod
from collections.abc import Sequence
from copy import copy
from functools import cached_property
from operator import attrgetter
from typing import Any

from fanjoin.dispatch.concurrency import Notifier, Nursery
from fanjoin.dispatch.deadline import Deadline
from fanjoin.dispatch.fetching import FetchingUnit
from fanjoin.kernel.effects import WriteGate, is_barred
from fanjoin.kernel.errors import TaskEnded
from fanjoin.kernel.journal.entries import ApprovalAsked, TaskEntry
from fanjoin.kernel.pausing.approvals import ApprovalRequest
from fanjoin.kernel.records import Task, TaskState
from fanjoin.kernel.scope import Scope
from fanjoin.kernel.tasks.large_values import LargeValues
from fanjoin.kernel.tasks.nodes import Node, PromiseNode
from fanjoin.kernel.tasks.references import Each
from fanjoin.kernel.tools.arguments import Call, Identity
from fanjoin.kernel.tools.tool import AnyTool
from fanjoin.kernel.trace.recorder import Position
from fanjoin.kernel.values.digests import digest_arguments

CYCLE = "cycle: it waits for itself, through references, after=, or the order of writes"

_GRAVEST_FIRST: tuple[TaskState, ...] = ("unknown", "rejected", "failed", "skipped", "cancelled")
_path_of = attrgetter("task.path")


class PlanState:
    """What the tasks of one plan share: a scope, a graph, and the gate before their writes."""

    _turns: dict[Notifier, None] | None = None
    """Those of the tasks that wait for their turn to write."""

    def __init__(self, scope: Scope, origin: "PlanState | None") -> None:
        self.scope, self._origin = scope, origin
        self.nursery = Nursery(scope.nursery)
        self.gate = WriteGate()
        self.unit = FetchingUnit[Node](self.nursery, scope.services.idle.notify)
        self._planner = asyncio.current_task()

    @property
    def origin(self) -> "PlanState":
        """The plan that the planner wrote. The items of an `each` run in a plan of their own within it."""
        return self if self._origin is None else self._origin

    @cached_property
    def large_values(self) -> LargeValues:
        return LargeValues(self.scope.services)

    @abstractmethod
    async def fan_out(self, node: "TaskNode") -> list[Any]:
        """Give the values of a task with an `each` argument, or raise `TaskEnded`."""

    def all_of(self, inputs: Sequence[Node], *, lenient: bool = False) -> PromiseNode:
        """A node that succeeds once its inputs have or, if it is `lenient`, once they have ended."""
        self.add(promise := PromiseNode(self, inputs), lenient=lenient)
        return promise

    def add(self, node: Node, *, lenient: bool = False) -> None:
        """Put a node that is no task into the graph."""
        if isinstance(node, PromiseNode):  # a chain of these must not look like a run that is stuck
            node.on_end = self.scope.services.idle.notify
        self.note_edges(node.inputs)
        self.unit.add(node, node.inputs, lenient=lenient)

    def extend(self, node: Node, inputs: Sequence[Node]) -> None:
        assert isinstance(node.inputs, list)
        node.inputs += inputs
        self.note_edges(inputs)
        self.unit.extend(node, inputs)

    def note_edges(self, inputs: Sequence[Node]) -> None:
        """Tell the graph how the inputs from earlier plans ended, and the quotas that it has changed."""
        self.scope.services.owner.revision += 1
        for node in inputs:
            if node.plan is not self:
                self.unit.outcome(node, succeeded=node.succeeded())

    def graph_changed(self) -> None:
        for turn in self._turns or ():
            turn.notify_all()

    async def wait_for_writes(self, last_write: Node, node: Node) -> None:
        """Wait until the writes before `node` are done, or raise `TaskEnded`."""
        turn, changed = self.all_of([last_write]), Notifier()
        self._turns = turns = self._turns or {}
        turn.on_end, turns[changed] = changed.notify_all, None
        try:
            while not turn.has_ended():
                if self.unit.waits_for_one(last_write, node):
                    return  # they need its result, so they come after it
                await self.scope.services.idle.wait(changed.wait())
        finally:
            del turns[changed]
        if not turn.succeeded():
            raise turn.consequence()

    def block_writes(self, reason: str) -> None:
        self.gate.block(reason)
        self.origin.gate.block(reason)
        self.scope.services.approvals.changed.notify_all()  # a write that will be skipped needs no approval

    async def wait_for(self, node: "TaskNode") -> None:
        by_planner = asyncio.current_task() is self._planner and not self.gate.plan_ended
        while node.task.state == "pending":
            if by_planner:
                if self.gate.held and self.unit.waits_for(node, self.gate.held):
                    raise RuntimeError(
                        f"task {node.task.id} ({node.task.tool}) cannot end while its plan is open, as it "
                        "waits for a write or a promise; await it after the `async with run.plan()` block"
                    )
                self.gate.watcher = node.on_end()
            await self.scope.services.idle.wait(node.on_end().wait())


class TaskNode(Node):
    """A task in its plan's graph. `lifecycle.py` takes it through its states."""

    plan: PlanState
    tool: AnyTool
    """A call that was rejected as it was written has none."""

    # Most tasks never need these, so they are class attributes, which cost a task no memory.
    inputs: Sequence[Node] = ()
    template: dict[str, Any] | None = None
    """The arguments, if they still hold references."""
    each: tuple[str, Each] | None = None
    """The parameter for whose items the tool is called, if there is one."""
    written: dict[str, Any] | None = None
    """The arguments before validation, until `calls` is made of them."""
    calls: Sequence[Call] | None = None
    """Its own call, or those of its `each`, if they must be authorized or recorded."""
    doubt: TaskEnded | None = None
    """The ending of an earlier attempt that may have taken effect."""
    arguments = written_digest = ""
    """The digests of the final ones and the written ones, if the run may have to be resumed."""
    approval: ApprovalRequest | None = None
    was_started_before = False
    """Whether it had been started when the run was resumed, so that the budget has counted it."""
    last_write: Node | None = None
    """It succeeds once the writes that its plan has before it are done."""
    is_item = is_expression = False
    starts = 0
    _on_end: Notifier | None = None

    def __init__(self, plan: PlanState, task: Task, position: Position) -> None:
        self.plan, self.task, self.position = plan, task, position

    @property
    def gate(self) -> WriteGate:
        return self.plan.gate

    @property
    def nursery(self) -> Nursery:
        return self.plan.nursery

    @property
    def deadlines(self) -> Sequence[Deadline]:
        return self.plan.scope.deadlines

    # Its place in the graph

    def skip(self, cause: Node) -> None:
        self.end(cause.consequence())

    def refuse_cycle(self) -> None:
        self.end(TaskEnded("rejected", "invalid", CYCLE))

    def succeeded(self) -> bool:
        """A task that was not taken holds nothing up. Those that ask for its value are not taken either."""
        return self.task.state == "done" or self.task.cause == "not_taken"

    def consequence(self) -> TaskEnded:
        error = f"it waited for task {self.task.id}, which ended as {self.task.state}"
        return TaskEnded("skipped", "dependency", error)

    def has_ended(self) -> bool:
        return self.task.state != "pending"

    def unblocks(self) -> int:
        return self.plan.unit.unblocks(self)

    def on_end(self) -> Notifier:
        self._on_end = self._on_end or Notifier()
        return self._on_end

    def inner_scope(self, attempt: int = 1, **changes: Any) -> Scope:
        """The scope of the calls that are made within this task."""
        scope = self.plan.scope
        path = self.task.path if attempt == 1 else f"{self.task.path}/try{attempt}"
        return scope.child(path, (*self.position, attempt), enclosing=(*scope.enclosing, self), **changes)

    def attempt_number(self) -> int:
        return self.task.attempts

    # Its place among the writes

    def may_yet_run(self) -> bool:
        return self.task.state == "pending" and (self.tool.effect != "write" or not self._blocked_by())

    async def wait_for_checks(self) -> None:
        """Wait until its plan has ended, and all that can be checked by now has been."""
        await self.gate.wait(self)
        while self.plan.unit.unbegun and not self.nursery.stopping:
            await self.plan.unit.next_turn()
            await self.gate.wait(self)

    async def turn_to_write(self) -> None:
        await self.wait_for_checks()
        if self.last_write is not None:
            await self.plan.wait_for_writes(self.last_write, self)

    def confirm_write(self) -> None:
        """Raise `TaskEnded` unless its plan is still sound, and no other plan has made the same write."""
        if reason := self._blocked_by():
            raise TaskEnded("skipped", "unsound_plan", f"writes need a sound plan, and {reason}")
        writes, task, call = self.plan.scope.services.writes, self.task, self.own_call()
        writes.refuse_repeat(call.identity, self.plan.origin.gate)
        if task.original_args is not None:  # a default that the approver has replaced is one no longer
            left = [each for each in call.defaults if task.args[str(each[0])] is call.args[str(each[0])]]
            writes.refuse_repeat(Identity(task.tool, task.args, left), self.plan.origin.gate)

    def _blocked_by(self) -> str | None:
        gates = (each.gate for each in (self, *self.plan.scope.enclosing))
        return next((gate.blocked_by for gate in gates if gate.blocked_by), None)

    # Its changes of state

    def start(self) -> None:
        recorder = self.plan.scope.services.recorder
        self.task.started = recorder.now()
        recorder.task_changed(self.task)

    def succeed(self, value: Any) -> None:
        if self.task.state == "pending":
            self.task.state, self.task.value = "done", value
            self._record_end()

    def end(self, ending: TaskEnded) -> None:
        task = self.task
        if task.state == "pending":
            task.state, task.cause, task.denial_reason = ending.state, ending.cause, ending.denial_reason
            task.error, task.feedback = ending.error, ending.feedback
            if is_barred(task) and not self.each:
                self.plan.scope.services.writes.bar(
                    task, self.own_call().identity if task.effect else Identity(task.tool, task.args)
                )
            self._record_end()

    def reject(self, error: Exception) -> None:
        """It cannot run as it was written."""
        self.end(error if isinstance(error, TaskEnded) else TaskEnded.of(error, "rejected", "invalid"))

    def record_start(self) -> None:
        """Write down the intent of a call that may not be repeated."""
        self.starts += 1
        self.plan.scope.record(self.entry(copy(self.task)))

    def record_request(self, request: ApprovalRequest) -> None:
        pending, defaults = request.pending, request.call.defaults
        self.plan.scope.record(
            ApprovalAsked(
                path=pending.path,
                pending=pending,
                arguments=request.shown.digest,
                defaults=defaults,
                written=digest_arguments(request.call.written),
            )
        )

    @abstractmethod
    async def check_edit(self, request: ApprovalRequest) -> None: ...

    def own_call(self) -> Call:
        return (
            self.calls[0] if self.calls else Call(self.task.path, self.tool, self.task.args, self.task.args)
        )

    def _record_end(self) -> None:
        scope = self.plan.scope
        self.task.ended = scope.services.recorder.now()
        if self.inputs:
            self.task.needs = tuple(map(_path_of, tasks_behind(self.inputs)))
        scope.record_later(self)
        self._announce_end()

    def _announce_end(self) -> None:
        task, services = self.task, self.plan.scope.services
        # A denial leaves the plan sound. Decisions come in any order, which must not decide what is written.
        if task.state == "rejected" and task.cause != "denied":
            self.plan.block_writes(f"task {task.id} was rejected")
        if services.approvals.undecided:
            services.approvals.withdraw(self)
        services.recorder.task_changed(task)
        if services.idle.is_watched:
            services.idle.notify()
        if self._on_end is not None:
            self._on_end.notify_all()

    def entry(self, snapshot: Task | None = None) -> TaskEntry:
        task = snapshot or self.task
        entry = TaskEntry(
            time=task.ended or 0,
            path=task.path,
            task=task,
            position=None if self.is_item else self.position,
            arguments=self.arguments,
            defaults=self.calls[0].defaults if self.calls and not self.each else (),
            written=self.written_digest,
            optional=task.state == "cancelled",
        )
        if task.attempts and task.effect and self.tool.context_parameters:
            details = self.plan.scope.services.recorder.details
            entry.runs_planner = self.tool.only_delegates
            entry.details = {
                path: details[path] for path in details if f"{path}/".startswith(f"{task.path}/")
            }
        return entry


def tasks_behind(nodes: Sequence[Node]) -> list[TaskNode]:
    """The tasks among `nodes`, and those that the other nodes stand for."""
    if len(nodes) == 1 and isinstance(nodes[0], TaskNode):
        return [nodes[0]]
    tasks, seen, stack = [], set(), [*nodes[::-1]]
    while stack:
        if (node := stack.pop()) not in seen:
            seen.add(node)
            if isinstance(node, TaskNode):
                tasks.append(node)
            else:
                stack += reversed(node.inputs)
    return tasks


def ending_of_items(items: Sequence[Task]) -> TaskEnded | None:
    """A task takes the gravest state among its items."""
    for state in _GRAVEST_FIRST:
        for index, item in enumerate(items):
            if item.state == state and item.cause != "not_taken":
                return TaskEnded.like(item, prefix=f"item {index}: ")
    return None
