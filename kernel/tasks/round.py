"""One plan's tasks, wired into a fetching unit."""

import asyncio
from collections.abc import Sequence
from typing import Any, Self

from fanjoin.dispatch.concurrency import Nursery
from fanjoin.dispatch.fetching import FetchingUnit
from fanjoin.kernel.effects import WriteGate
from fanjoin.kernel.pausing.approvals import Denied
from fanjoin.kernel.records import Task, TaskState
from fanjoin.kernel.scope import Scope
from fanjoin.kernel.tasks.attempt import TaskEnded
from fanjoin.kernel.tasks.lifecycle import TaskNode
from fanjoin.kernel.tasks.nodes import CheckNode, Node, PromiseNode

# An `each` task takes the gravest state among its items.
_GRAVEST_FIRST: tuple[TaskState, ...] = ("unknown", "rejected", "failed", "skipped", "cancelled")

_WIDE_EACHES_IN_A_PLAN = 10


class Round:
    """Tasks start as they are submitted. A clean exit ends the plan and waits; any other cancels them."""

    def __init__(self, scope: Scope, *, origin: "Round | None" = None) -> None:
        self.scope = scope
        self.origin: Round = origin or self
        """The round that the planner wrote. The items of an `each` run in a round of their own within it."""
        self.nursery = Nursery(scope.nursery)
        self.gate = WriteGate()
        self.nodes: list[TaskNode] = []
        self._unit = FetchingUnit[Node](self.nursery)
        self._author = asyncio.current_task()
        self._write_after: list[Node] = []
        self._writers: list[TaskNode] = []
        self._each_items = 0
        self._promises: dict[PromiseNode, str] = {}

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            if kind is None:
                for promise, label in list(self._promises.items()):
                    self.break_promise(promise, f"unknown task: the plan ended without {label}")
                self._unit.close()
                self.gate.end_plan()
                await self.scope.shared.activity.wait(self._unit.drain())
        finally:
            try:
                await self.nursery.stop()
            finally:
                for node in self.nodes:
                    if node.task.state == "pending":
                        node.end("cancelled", "its plan was stopped")

    def record(self, id: int, path: str, tool: str, args: dict[str, Any]) -> TaskNode:
        recorder = self.scope.shared.recorder
        task = Task(id=id, path=path, tool=tool, args=args, planned=recorder.now())
        node = TaskNode(self, task, self.scope.next_position())
        self.nodes.append(node)
        if self.origin is self:
            recorder.list_task(node.position, task)
        return node

    def submit(self, node: TaskNode, inputs: Sequence[Node] = ()) -> None:
        """Schedule a task whose tool is set. What can be checked without its inputs is checked at once."""
        node.task.effect = node.tool.effect
        try:
            if node.template is None:
                node.task.args = node.tool.signature.validate(node.task.args)
            else:
                node.tool.signature.check_names(node.task.args.keys())
        except Exception as error:
            self.reject(node, error)
            return
        self.scope.shared.recorder.task_changed(node.task)
        if inputs or node.tool.effect == "write":
            self._import_outcomes(inputs)
            self.scope.shared.owner.revision += 1
        node.writers_before = len(self._writers)
        node.inputs = inputs
        if node.tool.effect == "write":
            node.inputs = [*inputs, *self._write_after]
            check = CheckNode(node)
            self._unit.add(check, inputs)
            inputs, self._write_after = [check, *self._write_after], [node]
        self._unit.add(node, inputs)
        if node.tool.delegates_writes:
            self._write_after.append(self.ending_of([node]))
        if node.tool.may_write:
            self._writers.append(node)

    async def turn_to_write(self, node: TaskNode) -> None:
        """Hold a write from within `node` until the writes before `node` are done, or raise `TaskEnded`."""
        earlier = self._writers[: node.writers_before]
        if any(self._unit.waits_for(each, {node}) for each in earlier):
            return  # they need its result, so they come after it
        for each in earlier:
            await self.wait_for(each)
            if each.tool.effect == "write" and not each.succeeded():
                raise TaskEnded(*each.consequence())

    def reject(self, node: TaskNode, error: Exception) -> None:
        node.reject(error)
        self._unit.outcome(node, succeeded=node.succeeded())  # a replay may know better

    def unblocks(self, node: TaskNode) -> int:
        return self._unit.unblocks(node)

    def object(self, objection: str) -> None:
        self.gate.object(objection)
        self.origin.gate.object(objection)
        self.scope.shared.approvals.changed.notify_all()  # a write that will be skipped needs no approval

    def promise(self, label: str) -> PromiseNode:
        promise = PromiseNode(self)
        self._promises[promise] = label
        self.gate.held.add(promise)
        return promise

    def keep_promise(self, promise: PromiseNode, target: Any, inputs: Sequence[Node]) -> None:
        self._close_promise(promise)
        promise.target, promise.inputs = target, inputs
        self.scope.shared.owner.revision += 1
        self._import_outcomes(inputs)
        self._unit.add(promise, inputs)

    def break_promise(self, promise: PromiseNode, cause: str) -> None:
        self._close_promise(promise)
        promise.fault = ("rejected", cause)
        self._unit.outcome(promise, succeeded=False)

    def ending_of(self, inputs: Sequence[Node]) -> PromiseNode:
        ending = PromiseNode(self)
        ending.inputs = inputs
        self._import_outcomes(inputs)
        self._unit.add(ending, inputs, lenient=True)
        return ending

    async def wait_for(self, node: TaskNode) -> None:
        by_author = asyncio.current_task() is self._author and not self.gate.plan_ended
        while node.task.state == "pending":
            if by_author:
                if self.gate.held and self._unit.waits_for(node, self.gate.held):
                    raise RuntimeError(
                        f"task {node.task.id} ({node.task.tool}) cannot end while its plan is open, as it "
                        "waits for a write or a promise; await it after the `async with run.plan()` block"
                    )
                self.gate.watcher = node.bell()
            await self.scope.shared.activity.wait(node.bell().wait())

    async def fan_out(self, node: TaskNode) -> list[Any]:
        """Call the tool once for each item, under the same rules as any plan."""
        task, (name,) = node.task, node.each
        self._each_items += len(task.args[name])
        if self._each_items > (limit := _WIDE_EACHES_IN_A_PLAN * node.each[name].limit):
            raise TaskEnded("rejected", f"the each() calls of one plan may have {limit:,} items in all")
        async with Round(node.inner_scope(nursery=self.nursery), origin=self) as items:
            for index, value in enumerate(task.args[name]):
                item = items.record(task.id, f"{task.path}/{index}", task.tool, task.args | {name: value})
                item.tool = node.tool
            task.items = tuple(item.task for item in items.nodes)
            node.start()
            for item in items.nodes:
                items.submit(item)
        node.over_budget = any(item.over_budget for item in items.nodes)
        for state in _GRAVEST_FIRST:
            for index, each in enumerate(task.items):
                if each.state == state:
                    denied = any(item.denied for item in items.nodes)
                    raise (Denied if denied else TaskEnded)(
                        state, f"item {index}: {each.error}", f"item {index}: {each.feedback}"
                    )
        return [each.value for each in task.items]

    def _close_promise(self, promise: PromiseNode) -> None:
        if self._promises.pop(promise, None) is None:
            raise RuntimeError("this promise has been kept or broken already")
        self.gate.held.discard(promise)

    def _import_outcomes(self, inputs: Sequence[Node]) -> None:
        """Tell this round's graph how the inputs from earlier plans ended."""
        for node in inputs:
            if node.round is not self:
                self._unit.outcome(node, succeeded=node.succeeded())
