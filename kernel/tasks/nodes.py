"""The nodes of a plan's graph, apart from tasks themselves."""

from abc import abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from fanjoin.kernel.errors import TaskEnded


class Node:  # not an ABC, whose isinstance is slow
    """A job of the fetching unit."""

    __slots__ = ("inputs", "plan")
    plan: object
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
    def consequence(self) -> TaskEnded:
        """What becomes of a task that needed this node, given that it did not succeed."""

    def has_ended(self) -> bool:
        """Whether a later plan may refer to it."""
        return False


class CheckNode(Node):
    """The first half of a write.

    The check runs as soon as the arguments exist, so that a fault in them is known early. The write's own
    node waits for it, and for the write before.
    """

    __slots__ = ("_check", "_write")

    def __init__(self, write: Node, check: Callable[[], Awaitable[bool]], inputs: Sequence[Node]) -> None:
        self.plan, self.inputs, self._write, self._check = write.plan, inputs, write, check

    async def run(self) -> bool:
        return await self._check()

    def skip(self, cause: Node) -> None:
        self._write.skip(cause)

    def refuse_cycle(self) -> None:
        self._write.refuse_cycle()

    def succeeded(self) -> bool:
        return self._write.succeeded()

    def consequence(self) -> TaskEnded:
        return self._write.consequence()


class PromiseNode(Node):
    """A stand-in for a task that has not been written yet, or for the moment when some tasks have ended."""

    __slots__ = ("_is_fulfilled", "failure", "on_end", "target")

    def __init__(self, plan: object, inputs: Sequence[Node] = ()) -> None:
        self.plan, self.inputs = plan, list(inputs)
        self.on_end: Callable[[], None] | None = None
        self.target: Any = None
        self.failure: TaskEnded | None = None
        self._is_fulfilled = False

    async def run(self) -> bool:
        self._is_fulfilled = True
        self._announce_end()
        return True

    def skip(self, cause: Node) -> None:
        self.failure = cause.consequence()
        self._announce_end()

    def refuse_cycle(self) -> None:
        """The tasks in the cycle are rejected themselves."""
        self.failure = TaskEnded("skipped", "dependency", "it waited for a task in a cycle")
        self._announce_end()

    def succeeded(self) -> bool:
        return self._is_fulfilled

    def consequence(self) -> TaskEnded:
        assert self.failure is not None
        return self.failure

    def has_ended(self) -> bool:
        return self._is_fulfilled or self.failure is not None

    def _announce_end(self) -> None:
        if self.on_end is not None:
            self.on_end()
