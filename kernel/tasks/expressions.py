"""The parts of a plan that are worked out while it runs.

Which calls `[fetch(url) for url in $1]` makes is known only once `$1` exists. So the graph can hold a
planner's function: a `Deferred` runs it when its inputs exist, and it adds tasks to the same graph. An
`Expression` is one task of the plan, whose items are all the calls that were added in this way.

Writes keep their order however late they are added. A `Deferred` that may write takes a place in that order
when it is planned, and the writes that it adds share the place.
"""

from bisect import bisect
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any

from fanjoin.kernel.errors import Rejected, TaskEnded
from fanjoin.kernel.tasks.nodes import Node, PromiseNode
from fanjoin.kernel.tasks.references import Each, NotTaken, Reference
from fanjoin.kernel.tasks.state import CYCLE, PlanState, TaskNode, ending_of_items, tasks_behind

Key = tuple[int, ...]


@dataclass(slots=True)
class Block:
    """The place where tasks are being added: the plan itself, an expression, or a deferred function."""

    last_write: Node | None = None
    """It succeeds once all the writes before this place have."""
    deferred: "Deferred | None" = None
    expression: "Expression | None" = None
    may_write: bool = True
    has_ended: bool = False


Work = Callable[[Block], Awaitable[Any]]


class Deferred(Node):
    """A planner's function in the graph. It gives a value, or a reference to one."""

    __slots__ = ("_failure", "_work", "block", "outcome", "result", "writes_done")
    plan: PlanState

    def __init__(self, plan: PlanState, inputs: Sequence[Node], outer: Block, work: Work) -> None:
        self.plan, self.inputs, self._work = plan, inputs, work
        self.block = Block(outer.last_write, self, outer.expression, may_write=False)
        self.result = PromiseNode(plan, [self])
        """It waits for the function, and then for what the function refers to."""
        self.writes_done: PromiseNode | None = None
        """Its place in the order of writes, if it may write."""
        self.outcome: Any = None
        self._failure: TaskEnded | None = None

    async def run(self) -> bool:
        plan, expression = self.plan, self.block.expression
        # It may yet prove faulty, so writes wait for it as they do for a guard.
        with plan.gate, plan.scope.services.idle.working():
            try:
                self.outcome = await self._work(self.block)
            except NotTaken as ending:
                self.outcome = ending
            except Rejected as error:
                self._fail(TaskEnded.of(error, "rejected", "invalid"))
        self.block.has_ended = True
        if isinstance(self.outcome, Reference):
            plan.extend(self.result, self.outcome._sources())
        if self.writes_done is not None and self.block.last_write is not None:
            plan.extend(self.writes_done, [self.block.last_write])
        if expression is not None:
            expression.list_items()
        plan.graph_changed()
        return self._failure is None

    def skip(self, cause: Node) -> None:
        self._failure = cause.consequence()

    def refuse_cycle(self) -> None:
        self._fail(TaskEnded("rejected", "invalid", CYCLE))

    def succeeded(self) -> bool:
        return self._failure is None

    def consequence(self) -> TaskEnded:
        assert self._failure is not None
        return self._failure

    def _fail(self, fault: TaskEnded) -> None:
        expression = self.block.expression
        self._failure = fault if expression is None else expression.reject(fault)


class DeferredValue(Reference):
    """The future value of a `Deferred`."""

    __slots__ = ("_deferred", "_label")

    def __init__(self, deferred: Deferred, label: str) -> None:
        self._deferred, self._label = deferred, label

    def __str__(self) -> str:
        return self._label

    def _resolve(self) -> Any:
        outcome = self._deferred.outcome
        while isinstance(outcome, DeferredValue):  # a long chain of them must not fill the stack
            outcome = outcome._deferred.outcome
        if isinstance(outcome, NotTaken):
            raise NotTaken(outcome.error)
        return outcome._resolve() if isinstance(outcome, Reference) else outcome

    def _sources(self) -> list[Node]:
        return [self._deferred.result]


class Expression(Node):
    """What a computed task waits for: the end of all that its function has added, succeeded or not."""

    __slots__ = (
        "_args",
        "_fault",
        "_follow_a_write",
        "_keys",
        "_writes_checked",
        "items",
        "node",
        "value",
    )
    plan: PlanState
    value: Any
    """Or a reference to it."""

    def __init__(self, node: TaskNode, args: dict[str, Any]) -> None:
        self.plan, self.inputs, self.node, self._args = node.plan, [], node, args
        self.items: list[TaskNode] = []
        self._keys: list[Key] = []
        self._fault: TaskEnded | None = None
        self._writes_checked: PromiseNode | None = None
        self._follow_a_write: set[Node] = set()

    def add_item(self, key: Key, item: TaskNode) -> None:
        at = bisect(self._keys, key)
        self._keys.insert(at, key)
        self.items.insert(at, item)

    def list_items(self) -> None:
        task = self.node.task
        if len(task.items) < len(self.items):
            task.items = tuple([each.task for each in self.items])
            if task.started is None:
                task.ready = self.plan.scope.services.recorder.now()
                self.node.start()

    def reject(self, fault: TaskEnded) -> TaskEnded:
        """The task ends only after its calls, but its plan is unsound from now on. Gives the consequence."""
        self._fault = self._fault or fault
        self.plan.block_writes(reason := f"task {self.node.task.id} was rejected")
        return TaskEnded("skipped", "dependency", reason)

    def hold_writes(self, start: Node) -> PromiseNode:
        """A node for its writes to wait for, so that none is made for only a part of a list.

        It succeeds once all those that need no other's result have their arguments, and are allowed.
        """
        self._writes_checked = self.plan.all_of([start])
        return self._writes_checked

    def admit(self, node: Node, inputs: Sequence[Node], *, check: Sequence[Node] | None = None) -> None:
        """Wait for a node that was added. If it may write, `check` succeeds once it is known to be sound."""
        self.plan.extend(self, [node])
        if self._writes_checked is None:
            return
        early = [each for each in inputs if each not in self._follow_a_write]
        is_late = len(early) < len(inputs)
        if check is not None:
            self.plan.extend(self._writes_checked, early if is_late else check)
        if isinstance(node, Deferred) and is_late:
            self._follow_a_write.add(node)
        if is_late or check is not None:
            self._follow_a_write.add(node.result if isinstance(node, Deferred) else node)

    async def run(self) -> bool:
        node, task = self.node, self.node.task
        own = {each.task.path for each in self.items}
        behind = tasks_behind([*self.inputs, *(each for item in self.items for each in item.inputs)])
        node.inputs = [each for each in behind if each.task.path not in own]
        if self.items and task.effect is not None:  # it stands for the calls of one tool
            given = {name: [item.args.get(name) for item in task.items] for name in self._args}
            task.args = {
                name: given[name] if type(each) is Each else given[name][0]
                for name, each in self._args.items()
            }
        try:
            value = self._value()
        except TaskEnded as ending:
            node.end(ending)
        else:
            if task.started is None:
                task.ready = task.started = self.plan.scope.services.recorder.now()
            node.succeed(value)
        return node.succeeded()

    def _value(self) -> Any:
        if self._fault is not None:  # even in a part that its value does not need
            raise self._fault
        if not isinstance(self.value, Reference):
            return self.value
        for needed in self.value._sources():
            if not needed.succeeded():
                raise ending_of_items(self.node.task.items) or needed.consequence()
        try:
            return self.value._resolve()
        except Rejected as error:
            raise TaskEnded.of(error, "rejected", "invalid") from None

    def skip(self, cause: Node) -> None:
        raise AssertionError("it needs its inputs only to end")

    def refuse_cycle(self) -> None:
        self.node.refuse_cycle()

    def succeeded(self) -> bool:
        return self.node.succeeded()

    def consequence(self) -> TaskEnded:
        return self.node.consequence()
