"""A task in a resumed run, set against what the journal says of its path."""

from dataclasses import fields

from fanjoin.kernel.errors import Rejected, TaskEnded
from fanjoin.kernel.journal.entries import ApprovalAsked, TaskEntry
from fanjoin.kernel.journal.index import PathHistory
from fanjoin.kernel.pausing.approvals import ApprovalRequest, denial
from fanjoin.kernel.records import IN_DOUBT, Pending, Task
from fanjoin.kernel.replay.replay import Replay
from fanjoin.kernel.tasks.lifecycle import LiveTask
from fanjoin.kernel.tasks.state import PlanState
from fanjoin.kernel.trace.recorder import Position
from fanjoin.kernel.values.codec import holds_lost
from fanjoin.kernel.values.convert import digest


class ReplayedTask(LiveTask):
    """A task that ends as it is recorded to have ended. If it is not, it goes on from where it had come."""

    _history: PathHistory | None = None
    _called: TaskEntry | None = None
    _asked: Pending | None = None
    """The request for approval that it made before."""
    _has_outcome = _is_in_doubt = False

    def __init__(self, replay: Replay, plan: PlanState, task: Task, position: Position) -> None:
        super().__init__(plan, task, position)
        self._replay = replay

    def may_yet_run(self) -> bool:
        return self.task.state == "pending" if self._is_in_doubt else super().may_yet_run()

    def confirm_write(self) -> None:
        if not self._is_in_doubt:  # that passed when it first started, and has been approved to run again
            super().confirm_write()

    def attempt_number(self) -> int:
        """A tool takes up its last attempt, so that the calls which that made are not repeated."""
        return super().attempt_number() + self._replay.index.last_attempt(self.task.path) - 1

    def record_request(self, request: ApprovalRequest) -> None:
        replay, pending = self._replay, request.pending
        if pending.id in replay.index.asked:
            replay.expected.pop(pending.path, None)
        else:
            super().record_request(request)
        if pending.reason == "unknown":
            histories = filter(None, map(replay.unclaimed.get, replay.index.under(pending.path)))
            request.within = [
                replay.decoder.pending(asked.pending)
                for asked in (history.last for history in histories)
                if isinstance(asked, ApprovalAsked) and asked.pending.id not in replay.index.decisions
            ]

    def reject(self, error: Exception) -> None:
        self._claim()
        could_run = (
            self._asked or self.was_started_before or (self._called and self._called.task.state == "done")
        )
        if could_run and not self._replay.index.has_lost_values:
            self._diverge(f"can no longer run ({error})")
        super().reject(error)

    def end(self, ending: TaskEnded) -> None:
        task = self.task
        if task.state != "pending":
            return
        self._claim()
        decision = self._replay.index.decisions.get(self._asked.id) if self._asked else None
        if self._has_outcome or (self._called and ending.state == "cancelled" and not task.attempts):
            self._restore()  # whatever timing would make of it now
        elif self._is_in_doubt and not task.attempts:
            task.attempts = 1
            in_doubt = TaskEnded("unknown", "interrupted", IN_DOUBT)
            super().end(ending if (ending.state, ending.cause) == ("unknown", "denied") else in_doubt)
        elif ending.state == "skipped" and decision not in (None, True):
            super().end(denial(decision))
        else:
            super().end(ending)

    def _resolve(self) -> None:
        super()._resolve()
        if self._replay.index.has_lost_values and holds_lost(self.task.args):
            raise Rejected(
                "it needs a result that could not be kept while the run was stopped; fetch that again"
            )

    async def _authorize(self) -> None:
        if await self._ends_as_recorded():
            return
        plan, services = self.plan, self.plan.scope.services
        with plan.gate, plan.origin.gate:
            try:
                if self._is_in_doubt:  # it must be shown, whatever its guard says now; that is asked later
                    self._ask_approval(self._calls(), "unknown")
                elif self._asked:  # the request stands, whatever the tool's rule for approval says now
                    with services.idle.working():
                        for args in (calls := self._calls()).values():
                            await self._screen(args)
                    self._ask_approval(calls, "approval")
                else:
                    await super()._authorize()
            except Exception:
                # The journal has no such ending, so it must come after all that the journal has.
                self._replay.skip_subtree(self.task.path)
                await services.control.wait_until_live()
                raise

    async def _ends_as_recorded(self) -> bool:
        if (history := self._claim()) is None:
            return False
        replay, called = self._replay, self._called
        self.arguments = self.arguments or digest(self.task.args)
        for asked in history.asked:
            self._require_same(asked.pending.tool, asked.arguments)
        if called and self._is_in_doubt:
            self._require_same(called.task.tool, called.arguments)
            replay.restore_effects(called, replay.decoder.task(called.task, self.tool), self.plan.origin.gate)
        elif called and self._has_outcome:
            self._require_same(called.task.tool, called.arguments)
            await replay.wait_turn(called, history.order, self.plan.scope.ledger)
            if self.task.state == "pending":
                self._restore()
        return self.task.state != "pending"

    def _claim(self) -> PathHistory | None:
        """It is claimed only when it is needed, so that a task which never gets that far is missed."""
        if history := self._replay.claim(self.task.path):
            self._history, self._called, self.starts = history, history.called, history.starts
            requests = (each.pending for each in history.asked)
            self._asked = next((each for each in requests if each.reason == "approval"), None)
            if called := history.called:
                self._has_outcome = called.task.state not in ("pending", "cancelled")
                self.was_started_before = called.task.attempts > 0
                may_be_repeated = called.runs_planner or called.task.effect == "read"
                self._is_in_doubt = self.was_started_before and not (self._has_outcome or may_be_repeated)
        return self._history

    def _require_same(self, tool: str, arguments: str) -> None:
        if tool != self.task.tool:
            self._diverge(f"calls {self.task.tool}, and the recorded one called {tool}")
        elif arguments not in ("", self.arguments):
            self._diverge(f"calls {tool} with other arguments than the recorded ones")

    def _restore(self) -> None:
        assert self._called is not None
        recorded = self._replay.decoder.task(self._called.task, self.tool if self.task.effect else None)
        if self.arguments:
            recorded.args = self.task.args
        for each in fields(Task):
            setattr(self.task, each.name, getattr(recorded, each.name))
        self._replay.restore_effects(self._called, self.task, self.plan.origin.gate)
        self._announce_end()

    def _announce_end(self) -> None:
        self._replay.restore_subtree(self.task.path)
        super()._announce_end()

    def _diverge(self, how: str) -> None:
        self._replay.diverge(f"the task {self.task.path} {how}")
