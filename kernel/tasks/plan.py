"""What a planner holds inside `async with run.plan()`."""

from collections.abc import Awaitable, Callable, Generator, Iterable, Mapping
from functools import partial
from inspect import iscoroutinefunction
from typing import Any, NoReturn

from fanjoin.kernel.errors import Exhausted, Rejected, TaskFailed
from fanjoin.kernel.records import EXPRESSION, Task, has_cause
from fanjoin.kernel.scope import CALL, ROUND
from fanjoin.kernel.tasks.expressions import Block, DeferredValue, Key
from fanjoin.kernel.tasks.lifecycle import LiveTask
from fanjoin.kernel.tasks.nodes import Node, PromiseNode
from fanjoin.kernel.tasks.references import (
    Derived,
    Each,
    NotTaken,
    Reference,
    read_arguments,
    resolve,
    shown,
    sources,
    substitute,
)
from fanjoin.kernel.tasks.round import Round
from fanjoin.kernel.tasks.state import TaskNode
from fanjoin.kernel.tools.tool import Tool, ToolLike

MAX_EACH = 1000

_SKIP: Any = object()
_ENDED = "this plan has ended; open another with `async with run.plan()`"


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
        return f"${self._node.task.id}"

    def _resolve(self) -> Any:
        if (task := self._node.task).cause is not None:
            raise NotTaken(f"not taken, as it uses task {task.id}")
        return task.value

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

    def __init__(self, _round: Round, _block: Block | None = None) -> None:
        self._round, self._block = _round, _block or _round.block
        self._path: str | None = None

    def __len__(self) -> int:
        return len(self._round.tasks)

    @property
    def tasks(self) -> list[Task]:
        return list(self._round.tasks)

    def add(
        self,
        tool: str | ToolLike,
        args: Mapping[str, Any] | None = None,
        *,
        after: Iterable[Reference] = (),
        id: int | Key | None = None,
    ) -> Handle:
        """Plan a call, to start the moment its inputs exist. A call that cannot run is recorded as rejected.

        Args:
            tool: One of the run's tools by name, or any function.
            args: By parameter name. Handles may stand anywhere in their lists and dicts.
            after: Tasks that must be done first, though their values are not used.
            id: The task's number in a numbered plan, which then names it in its path.
                Within `compute` it is required, and is a tuple of numbers that timing cannot change.
        """
        args, block = dict(args or {}), self._block
        after = list(after)
        if after and not all(isinstance(each, Reference) for each in after):
            raise TypeError("after= takes handles, as plan.add() gives them")
        inputs: list[Node] = []
        try:
            template, shown_args, data, each = read_arguments(args)
            if block.deferred is not None:
                data.append(block.deferred)
            inputs = data + sources(after) if after else data
            if inputs:
                _require_reachable(inputs, self._round)
            found = tool if type(tool) is Tool else self._round.scope.tools.find(tool)
        except Rejected as error:
            # It gets its usual path, since it may be recorded from before its tool was removed.
            name = tool if isinstance(tool, str) else self._round.scope.tools.find(tool).name
            self._round.reject(node := self._list(name, args, shown(args), id, inputs), error)
            return Handle(node)

        if found.may_write:
            self._require_place_among_writes()
        if data or each:
            node = self._list(found.name, args, shown_args, id, inputs)
            self._round.submit(node, found, block, inputs, template, each)
        else:
            node = self._list(found.name, args, template, id, inputs)
            self._round.submit(node, found, block, inputs)
        return Handle(node)

    def compute(
        self,
        fn: Callable[["Plan"], Any],
        args: Mapping[str, Any] | None = None,
        *,
        id: int | None = None,
        tool: str | None = None,
        may_write: bool = False,
    ) -> Handle:
        """Plan a task whose value `fn(plan)` gives, or refers to. It is called at once.

        The calls that it adds to that plan, now or through `then`, are the task's items. No write among them
        is made unless all those that can be checked beforehand are sound.

        Args:
            args: What the task shows as its arguments.
            tool: The name of the run's tool that it is shown as, if all its calls are of that one.
                It then ends with their arguments: a list of them where `args` has an `each`.
            may_write: Whether `fn` may add writes, which then keep this task's place in their order.
        """
        if self._block is not self._round.block:
            raise RuntimeError("only a planner can plan a computed task; within one, use plan.then")
        if iscoroutinefunction(fn):
            raise TypeError("plan.compute takes a function that is not async; within it, use plan.then")
        round, args = self._round, dict(args or {})
        if tool is not None and tool not in round.scope.tools:
            raise ValueError(f"tool= takes the name of one of the run's tools, and {tool!r} is none")
        found = None if tool is None else round.scope.tools[tool]
        node = self._list(tool or EXPRESSION, args, shown(args), id, [])
        if found is not None:
            node.tool, node.task.effect = found, found.effect
        round.compute(node, args, lambda block: Plan(round, block)._build(fn), may_write=may_write)
        return Handle(node)

    def then(
        self,
        fn: Callable[..., Awaitable[Any]],
        *args: Reference,
        may_write: bool = False,
        otherwise: Any = _SKIP,
        label: str = "$?",
    ) -> Reference:
        """Refer to `await fn(plan, *values)`, which is called once the `args` have their values.

        It may add calls to the plan that it is given, if that is within `compute`, and may give a reference
        (for several, use `derive`). It must only compute, since a resumed run calls it again. If it raises
        `Rejected`, the task that it is a part of is rejected.

        Args:
            may_write: As for `compute`, which must then have it too.
            otherwise: The value if one of the `args` has failed. Without it, what needs the value is skipped.
        """
        if not all(isinstance(each, Reference) for each in args):
            raise TypeError("plan.then takes references, as plan.add() gives them")
        if self._block.has_ended or (self._block is self._round.block and self._round.gate.plan_ended):
            raise RuntimeError(_ENDED)
        round, needed = self._round, _inputs(args, self._round)
        if may_write:
            self._require_place_among_writes()
        inputs = needed if self._block.deferred is None else [*needed, self._block.deferred]

        async def work(block: Block) -> Any:
            if otherwise is not _SKIP and not all(each.succeeded() for each in inputs):
                return otherwise
            outcome = await fn(Plan(round, block), *[each._resolve() for each in args])
            if isinstance(outcome, Reference):
                _inputs(outcome, round)
            return outcome

        deferred = round.defer(self._block, inputs, work, may_write=may_write, lenient=otherwise is not _SKIP)
        return DeferredValue(deferred, label)

    def not_taken(self, reason: str) -> NoReturn:
        """Say that there is no value, and that this is no fault. What uses it is not taken."""
        if self._block is self._round.block:
            raise RuntimeError("not_taken is for the plan that is given within plan.compute or plan.then")
        raise NotTaken(reason)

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
        return Promise(self._round, self._round.all_of(_inputs(tasks, self._round), lenient=True), "null")

    def resolve(self, value: Any) -> Any:
        """`value` with its references filled in. Raises `LookupError` if one has no value."""
        try:
            if not all(node.succeeded() for node in sources(value)):
                raise LookupError("it needs a task that is not done")
            return resolve(value)
        except (Rejected, NotTaken) as error:
            raise LookupError(str(error)) from None

    def _build(self, fn: Callable[["Plan"], Any]) -> Any:
        async def end(plan: Plan, ending: Exception) -> NoReturn:
            raise ending

        try:
            return fn(self)
        except (Rejected, NotTaken) as ending:
            return self.then(partial(end, ending=ending))

    def _require_place_among_writes(self) -> None:
        if not self._block.may_write:
            raise ValueError("a function that adds a write must be planned with may_write=True")

    def _list(
        self,
        tool: str,
        args: dict[str, Any],
        shown_args: dict[str, Any],
        id: int | Key | None,
        inputs: list[Node],
    ) -> LiveTask:
        round, scope = self._round, self._round.scope
        if self._block is not round.block or isinstance(id, tuple):
            if self._block.expression is None or not (isinstance(id, tuple) and id):
                raise ValueError("a call within plan.compute has a tuple as its id, and no other call does")
            if self._block.has_ended:
                raise RuntimeError(_ENDED)
            return round.list_item(self._block.expression, id, tool, shown_args)
        if round.gate.plan_ended or round.nursery.stopping:
            raise RuntimeError(_ENDED)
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
        if node.plan is not round and not node.has_ended():
            raise ValueError("a reference from another plan can be used only for a task that has ended")
    return nodes
