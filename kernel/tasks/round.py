"""One plan's tasks, wired into a fetching unit."""

from collections.abc import Callable, Sequence
from typing import Any, Self

from fanjoin.dispatch.fetching import STARTS_PER_TURN
from fanjoin.kernel.errors import TaskEnded
from fanjoin.kernel.records import Task
from fanjoin.kernel.scope import Scope
from fanjoin.kernel.tasks.expressions import Block, Deferred, Expression, Key, Work
from fanjoin.kernel.tasks.lifecycle import LiveTask
from fanjoin.kernel.tasks.nodes import CheckNode, Node, PromiseNode
from fanjoin.kernel.tasks.references import Each, Reference
from fanjoin.kernel.tasks.state import PlanState, TaskNode, ending_of_items
from fanjoin.kernel.tools.tool import AnyTool
from fanjoin.kernel.trace.recorder import Position
from fanjoin.kernel.values.large import is_large

TaskFactory = Callable[[PlanState, Task, Position], LiveTask]

WIDE_EACHES_IN_A_PLAN = 10


class Round(PlanState):
    """The kernel's side of an open `Plan`: one round of planning, whose tasks start as they are submitted.

    A clean exit ends the plan and waits for them. Any other exit cancels them.
    """

    def __init__(self, scope: Scope, new_task: TaskFactory, *, origin: PlanState | None = None) -> None:
        super().__init__(scope, origin)
        self.tasks: list[Task] = []
        self._nodes: list[LiveTask] = []
        self._new_task = new_task
        self.block = Block()
        self._items: list[LiveTask] = []
        """The calls within its expressions."""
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
                for node in (*self._items, *self._nodes):
                    if node.task.state == "pending":
                        node.end(TaskEnded("cancelled", "stopped", "its plan was stopped"))
                # Nodes refer to their plan, so otherwise only the garbage collector could free them.
                self._items, self._nodes = [], []
                self.unit.clear()

    def list_task(self, id: int, path: str, tool: str, args: dict[str, Any]) -> LiveTask:
        """Make a task's node, which must then be submitted or rejected."""
        recorder = self.scope.services.recorder
        task = Task(id=id, path=path, tool=tool, args=args, planned=recorder.now())
        node = self._new_task(self, task, self.scope.next_position())
        self.tasks.append(task)
        self._nodes.append(node)
        if self._origin is None:
            recorder.list_task(node.position, task)
        else:
            node.is_item = True
        return node

    def list_item(self, expression: Expression, key: Key, tool: str, args: dict[str, Any]) -> LiveTask:
        """Like `list_task`, for a call within an expression. Its `key` decides its path and place."""
        owner, now = expression.node, self.scope.services.recorder.now()
        path = f"{owner.task.path}/{'-'.join(map(str, key))}"
        if self.scope.unique(path) != path:
            raise ValueError(f"two calls within task {owner.task.id} have the id {key}")
        task = Task(id=owner.task.id, path=path, tool=tool, args=args, planned=now)
        node = self._new_task(self, task, (*owner.position, *key))
        node.is_item = True
        self._items.append(node)
        expression.add_item(key, node)
        return node

    def submit(
        self,
        node: LiveTask,
        tool: AnyTool,
        block: Block,
        inputs: Sequence[Node] = (),
        template: dict[str, Any] | None = None,
        each: tuple[str, Each] | None = None,
    ) -> None:
        """Schedule a task. What can be checked without its inputs is checked at once."""
        task, is_write = node.task, tool.effect == "write"
        node.tool, task.effect = tool, tool.effect
        try:
            if template is None:
                node.written, task.args = task.args, tool.signature.validate(task.args)
            else:
                node.template, node.each = template, each
                tool.signature.check_names(template.keys())
        except Exception as error:
            self.reject(node, error)
            return
        self.scope.services.recorder.task_changed(task)
        if inputs or is_write:
            self.note_edges(inputs)
        node.inputs = tuple(inputs)  # most have none, and the empty tuple takes no memory
        if is_write:
            self._submit_write(node, block, inputs)
            return
        if block.last_write is not None:
            node.last_write = block.last_write
        self.unit.add(node, inputs)
        if block.expression is not None:
            block.expression.admit(node, inputs, check=inputs if tool.may_write else None)
        if tool.may_write:  # later writes wait for those that it delegates
            block.last_write = self.all_of(_after_writes(block, self.all_of([node], lenient=True)))

    def _submit_write(self, node: LiveTask, block: Block, inputs: Sequence[Node]) -> None:
        node.inputs, check = _after_writes(block, *inputs), CheckNode(node, node.check, inputs)
        self.unit.add(check, inputs)
        self.unit.add(node, _after_writes(block, check))
        block.last_write = node
        if block.expression is not None:
            # A fault in it shuts the gate. A denial must not hold earlier writes, however soon it comes.
            block.expression.admit(node, inputs, check=[*inputs, self.all_of([check], lenient=True)])

    def defer(
        self, block: Block, inputs: Sequence[Node], work: Work, *, may_write: bool, lenient: bool = False
    ) -> Deferred:
        deferred = Deferred(self, inputs, block, work)
        self.add(deferred.result)
        if may_write:
            deferred.block.may_write = True
            block.last_write = deferred.writes_done = self.all_of(_after_writes(block, deferred))
        if block.expression is not None:
            block.expression.admit(deferred, inputs, check=[deferred] if may_write else None)
            self.extend(block.expression, [deferred.result])
        self.add(deferred, lenient=lenient)
        return deferred

    def compute(
        self, node: LiveTask, args: dict[str, Any], build: Callable[[Block], Any], *, may_write: bool
    ) -> None:
        """Schedule a task whose value is what `build` gives, or refers to."""
        node.is_expression = True
        self.scope.services.recorder.task_changed(node.task)
        expression, start = Expression(node, args), PromiseNode(self)
        block = Block(self.block.last_write, expression=expression, may_write=may_write)
        # Nodes can be given more inputs only while they wait, so these wait for `start` until they have some.
        expression.inputs = [start]
        self.add(expression, lenient=True)
        self.unit.add(node, [expression])
        if may_write:
            block.last_write = self.all_of(_after_writes(block, expression.hold_writes(start)))
        expression.value = value = build(block)
        block.has_ended = True
        if isinstance(value, Reference):
            self.extend(expression, value._sources())
        expression.list_items()
        self.block.last_write = block.last_write
        self.unit.outcome(start, succeeded=True)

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
        self.add(promise)

    def break_promise(self, promise: PromiseNode, reason: str) -> None:
        self._close_promise(promise)
        promise.failure = TaskEnded("rejected", "invalid", reason)
        self.unit.outcome(promise, succeeded=False)

    async def fan_out(self, node: TaskNode) -> list[Any]:
        """Call the tool once for each item, under the same rules as any plan."""
        assert node.each is not None
        task, (name, each) = node.task, node.each
        self._each_items += len(task.args[name])
        if self._each_items > (limit := WIDE_EACHES_IN_A_PLAN * each.limit):
            error = f"the each() calls of one plan may have {limit:,} items in all"
            raise TaskEnded("rejected", "invalid", error)
        async with Round(node.inner_scope(nursery=self.nursery), self._new_task, origin=self) as items:
            for index, value in enumerate(task.args[name]):
                items.list_task(task.id, f"{task.path}/{index}", task.tool, task.args | {name: value})
            task.items = tuple(items.tasks)
            node.start()
            per_turn = 1 if is_large(task.args | {name: None}) else STARTS_PER_TURN
            with self.gate:  # an item may yet be rejected
                for index, item in enumerate(items._nodes):
                    if index and index % per_turn == 0:
                        await self.scope.services.idle.next_turn()
                    items.submit(item, node.tool, items.block)
                    if node.calls:  # validating again has generated other defaults than were authorized
                        item.calls, item.task.args = [node.calls[index]], node.calls[index].args
        if ending := ending_of_items(task.items):
            raise ending
        return [item_task.value for item_task in task.items]

    def _close_promise(self, promise: PromiseNode) -> None:
        if self._promises.pop(promise, None) is None:
            raise RuntimeError("this promise has been kept or broken already")
        self.gate.held.discard(promise)


def _after_writes(block: Block, *inputs: Node) -> list[Node]:
    return [*inputs] if block.last_write is None else [*inputs, block.last_write]
