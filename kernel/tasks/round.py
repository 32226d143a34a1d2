"""One plan's tasks, wired into a fetching unit."""

from collections.abc import Callable, Sequence
from typing import Any, Self

from fanjoin.kernel.errors import TaskEnded
from fanjoin.kernel.records import Task, TaskState
from fanjoin.kernel.scope import Scope
from fanjoin.kernel.tasks.lifecycle import LiveTask
from fanjoin.kernel.tasks.nodes import CheckNode, Node, PromiseNode
from fanjoin.kernel.tasks.references import Each
from fanjoin.kernel.tasks.state import PlanState, TaskNode
from fanjoin.kernel.tools.tool import AnyTool
from fanjoin.kernel.trace.recorder import Position

TaskFactory = Callable[[PlanState, Task, Position], LiveTask]

# An `each` task takes the gravest state among its items.
_GRAVEST_FIRST: tuple[TaskState, ...] = ("unknown", "rejected", "failed", "skipped", "cancelled")

_WIDE_EACHES_IN_A_PLAN = 10


class Round(PlanState):
    """The kernel's side of an open `Plan`: one round of planning, whose tasks start as they are submitted.

    A clean exit ends the plan and waits for them. Any other exit cancels them.
    """

    def __init__(self, scope: Scope, new_task: TaskFactory, *, origin: PlanState | None = None) -> None:
        super().__init__(scope, origin)
        self.nodes: list[LiveTask] = []
        self._new_task = new_task
        self._write_after: list[Node] = []
        self._each_items = 0
        self._promises: dict[PromiseNode, str] = {}

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            if kind is None:
                for promise, label in list(self._promises.items()):
                    self.break_promise(promise, f"unknown task: the plan ended without {label}")
                self.unit.close()
                self.gate.end_plan()
                await self.scope.services.idle.wait(self.unit.drain())
        finally:
            try:
                await self.nursery.stop()
            finally:
                for node in self.nodes:
                    if node.task.state == "pending":
                        node.end(TaskEnded("cancelled", "stopped", "its plan was stopped"))

    def list_task(self, id: int, path: str, tool: str, args: dict[str, Any]) -> LiveTask:
        """Make a task's node, which must then be submitted or rejected."""
        recorder = self.scope.services.recorder
        task = Task(id=id, path=path, tool=tool, args=args, planned=recorder.now())
        node = self._new_task(self, task, self.scope.next_position())
        self.nodes.append(node)
        if self.origin is self:
            recorder.list_task(node.position, task)
        return node

    def submit(
        self,
        node: LiveTask,
        tool: AnyTool,
        inputs: Sequence[Node] = (),
        template: dict[str, Any] | None = None,
        each: tuple[str, Each] | None = None,
    ) -> None:
        """Schedule a task. What can be checked without its inputs is checked at once."""
        node.tool, node.task.effect = tool, tool.effect
        try:
            if template is None:
                node.written, node.task.args = node.task.args, tool.signature.validate(node.task.args)
            else:
                node.template, node.each = template, each
                tool.signature.check_names(node.task.args.keys())
        except Exception as error:
            self.reject(node, error)
            return
        self.scope.services.recorder.task_changed(node.task)
        if inputs or tool.effect == "write":
            self._note_edges(inputs)
        node.inputs = tuple(inputs)  # most have none, and the empty tuple takes no memory
        if tool.effect == "write":
            node.inputs = [*inputs, *self._write_after]
            check = CheckNode(node, node.check)
            self.unit.add(check, inputs)
            inputs, self._write_after = [check, *self._write_after], [node]
        if self.writers:
            node.writers_before = len(self.writers)
        self.unit.add(node, inputs)
        if tool.may_write:
            self.writers.append(node)
            if tool.effect != "write":  # later writes wait for those that it delegates
                self._write_after.append(self.ending_of([node]))

    def reject(self, node: TaskNode, error: Exception) -> None:
        node.reject(error)
        self.unit.outcome(node, succeeded=node.succeeded())

    def promise(self, label: str) -> PromiseNode:
        promise = PromiseNode(self)
        self._promises[promise] = label
        self.gate.held.add(promise)
        return promise

    def keep_promise(self, promise: PromiseNode, target: Any, inputs: Sequence[Node]) -> None:
        self._close_promise(promise)
        promise.target, promise.inputs = target, inputs
        self._note_edges(inputs)
        self.unit.add(promise, inputs)

    def break_promise(self, promise: PromiseNode, reason: str) -> None:
        self._close_promise(promise)
        promise.failure = TaskEnded("rejected", "invalid", reason)
        self.unit.outcome(promise, succeeded=False)

    def ending_of(self, inputs: Sequence[Node]) -> PromiseNode:
        ending = PromiseNode(self, inputs)
        self._note_edges(inputs)
        self.unit.add(ending, inputs, lenient=True)
        return ending

    async def fan_out(self, node: TaskNode) -> list[Any]:
        """Call the tool once for each item, under the same rules as any plan."""
        assert node.each is not None
        task, (name, each) = node.task, node.each
        self._each_items += len(task.args[name])
        if self._each_items > (limit := _WIDE_EACHES_IN_A_PLAN * each.limit):
            error = f"the each() calls of one plan may have {limit:,} items in all"
            raise TaskEnded("rejected", "invalid", error)
        async with Round(node.inner_scope(nursery=self.nursery), self._new_task, origin=self) as items:
            for index, value in enumerate(task.args[name]):
                items.list_task(task.id, f"{task.path}/{index}", task.tool, task.args | {name: value})
            task.items = tuple(item.task for item in items.nodes)
            node.start()
            for index, item in enumerate(items.nodes):
                items.submit(item, node.tool)
                if (
                    node.calls
                ):  # validating again has generated other defaults than those that were authorized
                    item.calls, item.task.args = [node.calls[index]], node.calls[index].args
        for state in _GRAVEST_FIRST:
            for index, item_task in enumerate(task.items):
                if item_task.state == state:
                    raise TaskEnded.like(item_task, prefix=f"item {index}: ")
        return [item_task.value for item_task in task.items]

    def _close_promise(self, promise: PromiseNode) -> None:
        if self._promises.pop(promise, None) is None:
            raise RuntimeError("this promise has been kept or broken already")
        self.gate.held.discard(promise)

    def _note_edges(self, inputs: Sequence[Node]) -> None:
        """Tell the graph how the inputs from earlier plans ended, and the quotas that it has changed."""
        self.scope.services.owner.revision += 1
        for node in inputs:
            if node.plan is not self:
                self.unit.outcome(node, succeeded=node.succeeded())
