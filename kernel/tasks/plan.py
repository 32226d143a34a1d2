"""What a planner holds inside `async with run.plan()`."""

from collections.abc import Callable, Generator, Iterable, Mapping
from typing import Any

from fanjoin.kernel.errors import Exhausted, Rejected, TaskFailed
from fanjoin.kernel.records import Task, has_cause
from fanjoin.kernel.scope import CALL, ROUND
from fanjoin.kernel.tasks.lifecycle import LiveTask
from fanjoin.kernel.tasks.nodes import Node, PromiseNode
from fanjoin.kernel.tasks.references import (
    Derived,
    Each,
    Reference,
    resolve,
    shown,
    sources,
    substitute,
    with_sources,
)
from fanjoin.kernel.tasks.round import Round
from fanjoin.kernel.tasks.state import TaskNode
from fanjoin.kernel.tools.tool import Tool, ToolLike

MAX_EACH = 1000


class Handle(Reference):
    """A task's future value. Pass it as an argument of a later task, or await it."""

    __slots__ = ("_node",)

    def __init__(self, _node: TaskNode) -> None:
        self._node = _node

    @property
    def task(self) -> Task:
        return self._node.task

    def __await__(self) -> Generator[Any, None, Any]:
        """Give the value. Raises `TaskFailed`, or `Exhausted` if the budget refused the call."""
        yield from self._node.plan.wait_for(self._node).__await__()
        if has_cause(self.task, "budget"):
            raise Exhausted(self._node.plan.scope.ledger.exhausted or str(self.task.error))
        if self.task.state != "done":
            raise TaskFailed(self.task)
        return self.task.value

    def __str__(self) -> str:
        return f"${self.task.id}"

    def _resolve(self) -> Any:
        return self.task.value

    def _sources(self) -> list[Node]:
        return [self._node]


class Promise(Reference):
    """A reference to a task that has not been added yet. One that is never kept rejects its users."""

    __slots__ = ("_label", "_node", "_round")

    def __init__(self, _round: Round, _node: PromiseNode, _label: str) -> None:
        self._round, self._node, self._label = _round, _node, _label

    def keep(self, value: Any) -> None:
        """Stand for `value` from now on. It may be a handle."""
        self._round.keep_promise(self._node, value, _inputs(value, self._round))

    def reject(self, cause: str) -> None:
        """Reject the tasks that use this promise."""
        self._round.break_promise(self._node, cause)

    def __str__(self) -> str:
        return self._label

    def _resolve(self) -> Any:
        return resolve(self._node.target)

    def _sources(self) -> list[Node]:
        return [self._node]


class Plan:
    """An open plan. Each task that is added starts the moment its inputs exist."""

    def __init__(self, _round: Round) -> None:
        self._round = _round
        self._path: str | None = None

    def __len__(self) -> int:
        return len(self._round.nodes)

    @property
    def tasks(self) -> list[Task]:
        return [node.task for node in self._round.nodes]

    def add(
        self,
        tool: str | ToolLike,
        args: Mapping[str, Any] | None = None,
        *,
        after: Iterable[Reference] = (),
        id: int | None = None,
    ) -> Handle:
        """Plan a call, to start the moment its inputs exist. A call that cannot run is recorded as rejected.

        Args:
            tool: One of the run's tools by name, or any function.
            args: By parameter name. Handles may stand anywhere in their lists and dicts.
            after: Tasks that must be done first, though their values are not used.
            id: The task's number in a numbered plan, which then names it in its path.
        """
        args, after = dict(args or {}), list(after)
        if after and not all(isinstance(each, Reference) for each in after):
            raise TypeError("after= takes handles, as plan.add() gives them")
        inputs: list[Node] = []
        try:
            each, given = None, args
            for name, value in args.items():
                if type(value) is Each:
                    each, given = (name, value), args | {name: value.items}
                    break
            template, data = with_sources(given)  # a copy, safe from later edits
            inputs = data + sources(after) if after else data
            if inputs:
                _require_reachable(inputs, self._round)
            found = tool if type(tool) is Tool else self._round.scope.tools.find(tool)
        except Rejected as error:
            # It gets its usual path, since it may be recorded from before its tool was removed.
            name = tool if isinstance(tool, str) else self._round.scope.tools.find(tool).name
            self._round.reject(node := self._list(name, args, shown(args), id, inputs), error)
            return Handle(node)

        if data or each:
            node = self._list(found.name, args, shown(args), id, inputs)
            self._round.submit(node, found, inputs, template, each)
        else:
            node = self._list(found.name, args, template, id, inputs)
            self._round.submit(node, found, inputs)
        return Handle(node)

    def reject(
        self, tool: str, cause: str, args: Mapping[str, Any] | None = None, *, id: int | None = None
    ) -> Handle:
        """Record a call that cannot run. Its dependents, and the plan's writes, are skipped."""
        args = dict(args or {})
        node = self._list(tool, args, shown(args), id, [])
        self._round.reject(node, Rejected(cause))
        return Handle(node)

    def cut(self, reason: str) -> None:
        """Say that the plan is not ending normally. Its writes are skipped, and its other tasks go on."""
        self._round.block_writes(reason)

    def each(self, items: Any, *, limit: int = MAX_EACH) -> Each:
        """An argument that calls the tool once per item of a list, or of a handle's list, concurrently."""
        return Each(items, limit)

    def derive(self, fn: Callable[..., Any], *args: Any, label: str = "$?") -> Reference:
        """An argument that is `fn(*args)`, worked out once the handles among `args` have their values."""
        return Derived(fn, args, label)

    def promise(self, label: str = "$?") -> Promise:
        return Promise(self._round, self._round.promise(label), label)

    def ended(self, *tasks: Reference) -> Reference:
        """For `after=`: these must end first, but need not succeed."""
        return Promise(self._round, self._round.ending_of(_inputs(tasks, self._round)), "null")

    def resolve(self, value: Any) -> Any:
        """`value` with its references filled in. Raises `LookupError` if one has no value."""
        try:
            if not all(node.succeeded() for node in sources(value)):
                raise LookupError("it needs a task that is not done")
            return resolve(value)
        except Rejected as error:
            raise LookupError(str(error)) from None

    def _list(
        self, tool: str, args: dict[str, Any], shown_args: dict[str, Any], id: int | None, inputs: list[Node]
    ) -> LiveTask:
        round, scope = self._round, self._round.scope
        if round.gate.plan_ended or round.nursery.stopping:
            raise RuntimeError("this plan has ended; open another with `async with run.plan()`")
        if id is None:
            needs = [node.task.path for node in inputs if isinstance(node, TaskNode)]
            path = scope.path_for(CALL, [tool, substitute(args, lambda _: None), needs])
            id = next(scope.task_ids)
        else:
            if self._path is None:
                self._path = scope.path_for(ROUND, None)
            path = scope.unique(f"{self._path}/{id}")
        return round.list_task(id, path, tool, shown_args)


def _inputs(value: Any, round: Round) -> list[Node]:
    return _require_reachable(sources(value), round)


def _require_reachable(nodes: list[Node], round: Round) -> list[Node]:
    for node in nodes:
        if node.plan is not round and not (isinstance(node, TaskNode) and node.task.state != "pending"):
            raise ValueError("a reference from another plan can be used only for a task that has ended")
    return nodes
