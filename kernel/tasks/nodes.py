"""The nodes of a plan's graph.

A task is one node. A write is two: its check runs as soon as its arguments exist, so that a fault in
it is known early, and its call also waits for the write before it.
"""

from abc import abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from fanjoin.kernel.records import TaskState

if TYPE_CHECKING:
    from fanjoin.kernel.tasks.lifecycle import TaskNode
    from fanjoin.kernel.tasks.round import Round


class Node:  # not an ABC, whose isinstance is slow
    __slots__ = ("inputs", "round")
    round: "Round"
    inputs: "Sequence[Node]"

    @abstractmethod
    async def run(self) -> bool: ...
    @abstractmethod
    def skip(self, cause: "Node") -> None: ...
    @abstractmethod
    def refuse_cycle(self) -> None: ...
    @abstractmethod
    def succeeded(self) -> bool: ...
    @abstractmethod
    def consequence(self) -> tuple[TaskState, str]:
        """What becomes of a task that needed this node, given that it did not succeed."""


class CheckNode(Node):
    """The first half of a write."""

    __slots__ = ("_write",)

    def __init__(self, write: "TaskNode") -> None:
        self.round, self._write = write.round, write

    async def run(self) -> bool:
        return await self._write.check()

    def skip(self, cause: Node) -> None:
        self._write.skip(cause)

    def refuse_cycle(self) -> None:
        self._write.refuse_cycle()

    def succeeded(self) -> bool:
        return self._write.succeeded()

    def consequence(self) -> tuple[TaskState, str]:
        return self._write.consequence()


class PromiseNode(Node):
    """Stands in for a task that has not been written yet, or for the moment when some tasks have ended."""

    __slots__ = ("_kept", "fault", "target")

    def __init__(self, round: "Round") -> None:
        self.round, self.inputs = round, ()
        self.target: Any = None
        self._kept = False
        self.fault: tuple[TaskState, str] = ("skipped", "it waited for a task in a cycle")

    async def run(self) -> bool:
        self._kept = True
        return True

    def skip(self, cause: Node) -> None:
        self.fault = cause.consequence()

    def refuse_cycle(self) -> None:
        """The tasks in the cycle are rejected themselves."""

    def succeeded(self) -> bool:
        return self._kept

    def consequence(self) -> tuple[TaskState, str]:
        return self.fault
