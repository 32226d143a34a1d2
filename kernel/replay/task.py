"""A task of a resumed run, set against what the journal says of its path."""

from dataclasses import fields
from typing import TYPE_CHECKING

from fanjoin.kernel.errors import Rejected
from fanjoin.kernel.journal.index import PathHistory
from fanjoin.kernel.records import Task
from fanjoin.kernel.replay.replay import Replay, remember
from fanjoin.kernel.values.codec import holds_lost

if TYPE_CHECKING:
    from fanjoin.kernel.tasks.lifecycle import TaskNode


class ReplayedTask:
    def __init__(self, node: "TaskNode", replay: Replay, record: PathHistory) -> None:
        self._node, self._replay, self._record = node, replay, record
        self.called = called = record.called
        self.has_outcome = called is not None and called.task.state not in ("pending", "cancelled")
        self.was_started = called is not None and called.task.attempts > 0
        self.starts = record.starts
        self.approval = next(
            (each.pending for each in record.asked if each.pending.reason == "approval"), None
        )
        self.in_doubt = (
            called is not None
            and self.was_started
            and not (self.has_outcome or called.runs_planner or called.task.effect == "read")
        )

    @property
    def verdict(self) -> bool | str | None:
        return self._replay.past.verdicts.get(self.approval.id) if self.approval else None

    async def take_turn(self) -> None:
        """Check that the call is the recorded one, and wait for the moment of its outcome if it has one."""
        node, recorded = self._node, [(each.pending.tool, each.arguments) for each in self._record.asked]
        recorded += (
            [(self.called.task.tool, self.called.arguments)]
            if self.called and (self.has_outcome or self.in_doubt)
            else []
        )
        for tool, arguments in recorded:
            if tool != node.task.tool:
                self._diverge(f"calls {node.task.tool}, and the recorded one called {tool}")
            elif arguments not in ("", node.arguments):
                self._diverge(f"calls {tool} with other arguments than the recorded ones")
        if self.called is not None and self.has_outcome:
            await self._replay.turn(node.round.scope, self.called, self._record.order)
        elif self.called is not None and self.in_doubt:
            remember(
                node.round.scope,
                self.called,
                self._replay.task(self.called.task, node.tool),
                node.round.origin.gate,
            )

    def check_rejection(self, error: Exception) -> None:
        """It cannot run as it is written now. That is a divergence if it could before."""
        could_run = self.approval or self.was_started or (self.called and self.called.task.state == "done")
        if could_run and not self._replay.past.has_lost_values:
            self._diverge(f"can no longer run ({error})")

    def restore(self) -> None:
        node, scope = self._node, self._node.round.scope
        assert self.called is not None
        recorded = self._replay.task(self.called.task, getattr(node, "tool", None))
        if node.arguments:
            recorded.args = node.task.args
        for each in fields(Task):
            setattr(node.task, each.name, getattr(recorded, each.name))
        node.denied, node.over_budget = self.called.denied, self.called.over_budget
        remember(scope, self.called, node.task, node.round.origin.gate)

    def _diverge(self, how: str) -> None:
        self._node.round.scope.shared.sitting.diverge(f"the task {self._node.task.path} {how}")


def refuse_lost(task: Task, replay: Replay) -> None:
    if replay.past.has_lost_values and holds_lost(task.args):
        raise Rejected("it needs a result that could not be kept while the run was stopped; fetch that again")
