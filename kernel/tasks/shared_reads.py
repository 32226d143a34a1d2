"""Identical reads of one run share one execution while it is in flight."""

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

from fanjoin.kernel.values.fingerprint import fingerprint

if TYPE_CHECKING:
    from fanjoin.kernel.tasks.lifecycle import TaskNode


class ReadsInFlight:
    def __init__(self) -> None:
        self._leaders: dict[tuple[object, bytes], TaskNode] = {}
        self._writes = 0

    def __enter__(self) -> None:
        """A write is under way. No read that began before its end may answer for a later one."""
        self._writes += 1
        self._leaders.clear()

    def __exit__(self, *_: object) -> None:
        self._writes -= 1

    async def share(self, node: "TaskNode", call: Callable[[], Awaitable[None]]) -> None:
        """End `node` as an identical read ends, or else make the `call`."""
        key, task = (node.tool, fingerprint(node.task.args)), node.task
        while (
            (leader := self._leaders.get(key))
            and leader.task.state == "pending"
            and _can_follow(node, leader)
        ):
            if leader.task.started is not None and task.started is None:
                node.start()
            while (outcome := leader.task).state == "pending":
                await leader.bell().wait()
            # A cancellation, a refusal, or a failure under another budget was not meant for us.
            same_budget = leader.round.scope.ledger is node.round.scope.ledger
            if outcome.state == "done" or (outcome.state == "failed" and same_budget):
                task.started = outcome.started if task.started is None else task.started
                node.end(outcome.state, outcome.error, told=outcome.feedback, value=outcome.value)
                return
        if not self._writes:
            self._leaders[key] = node
        try:
            await call()
        finally:
            if self._leaders.get(key) is node:
                del self._leaders[key]


def _can_follow(node: "TaskNode", leader: "TaskNode") -> bool:
    if any(leader is around for _, around in node.round.scope.gates):
        return False
    try:
        return node.task.args == leader.task.args  # a fingerprint passes over private attributes
    except Exception:
        return False
