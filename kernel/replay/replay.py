"""Giving out what a journal holds, in its order, until the run has caught up with it."""

import asyncio
import heapq
from collections import OrderedDict
from itertools import count
from typing import Any

from fanjoin.kernel.effects import WriteGate, is_barred
from fanjoin.kernel.errors import BadDecision, TaskEnded, feedback
from fanjoin.kernel.journal.entries import ApprovalAsked, Entry, StepEntry, TaskEntry
from fanjoin.kernel.journal.index import JournalIndex, PathHistory
from fanjoin.kernel.journal.store import JournalError
from fanjoin.kernel.ledger import Ledger
from fanjoin.kernel.pausing.approvals import Edit
from fanjoin.kernel.records import Step, Task, asked_args
from fanjoin.kernel.replay.decoder import Decoder
from fanjoin.kernel.replay.namer import ReplayNamer
from fanjoin.kernel.scope import Scope
from fanjoin.kernel.tasks.attempt import ask_guard
from fanjoin.kernel.tools.arguments import Call, Identity
from fanjoin.kernel.values.convert import to_json
from fanjoin.kernel.values.previews import preview

# How long a planner's own code may wait for something other than the kernel before a recorded call is missed.
_SECONDS_BEFORE_MISSING = 30  # beyond twice the time that it took before
_SECONDS_IF_DISPLACED = 0.1


class Replay:
    """The progress of a resumed run through its journal. Making one holds back the run's new calls."""

    def __init__(self, index: JournalIndex, decoder: Decoder, root: Scope, planner: str) -> None:
        self.index, self.decoder = index, decoder
        self._root, self._services, self._control = root, root.services, root.services.control
        assert isinstance(root.services.namer, ReplayNamer)
        self._namer, self._is_renamed = root.services.namer, planner != index.started.planner
        self.unclaimed = dict(index.histories)
        in_order = sorted(index.histories.items(), key=lambda pair: pair[1].order)
        self._expected = OrderedDict(pair for pair in in_order if not pair[1].last.optional)
        """The paths that a faithful replay has yet to ask for."""
        self._required = {path: each for path, each in self._expected.items() if _is_binding(each)}
        """Those of them that the run cannot go on without."""
        self.unchecked_edits: dict[str, Edit] = {}
        """Those that this resume has brought, by id. A bad one must be found before anything is stored."""
        self._is_over = False
        self._time = 0.0
        self._turns: list[tuple[int, int, asyncio.Future[None]]] = []
        self._arrivals = count()
        self._services.writes.has_lost_values = index.has_lost_values
        self._control.hold()

    def start(self) -> None:
        self._control.watch(self._give_turns())

    def excuse(self, path: str) -> None:
        """Expect no more that the run comes to this path."""
        self._expected.pop(path, None)
        self._required.pop(path, None)

    def claim(self, path: str) -> PathHistory | None:
        """What is recorded for a path that the run has come to."""
        self.excuse(path)
        return self.unclaimed.pop(path, None)

    async def wait_turn(self, entry: Entry, order: int, ledger: Ledger) -> None:
        """Wait for the moment at which `entry` happened, and take up what the budget had refused by then."""
        if not self._is_over:
            self.skip_subtree(entry.path)
            turn = asyncio.get_running_loop().create_future()
            heapq.heappush(self._turns, (order, next(self._arrivals), turn))
            self._services.idle.notify()
            await self._services.idle.wait(turn)
            self._time = max(self._time, entry.time)
        ledger.restore_refusals(entry.refusals)

    def skip_subtree(self, path: str) -> None:
        """Expect nothing from under `path`, since the code that would ask for it will not be executed."""
        for within in self.index.under(path):
            self.excuse(within)

    def restore_subtree(self, path: str) -> None:
        """Add to the run's result what happened under `path`, and has not been asked for."""
        recorder, decoder = self._services.recorder, self.decoder
        histories = filter(None, map(self.claim, self.index.under(path)))
        for history in sorted(histories, key=lambda each: each.order):
            if history.attempts:
                if history.call.started is not None:
                    recorder.model_calls.append(decoder.model_call(history))
            elif isinstance(step := history.last, StepEntry) and step.name:
                value = to_json(decoder.value(step.value))
                recorder.steps.append(Step(path=step.path, name=step.name, value=value, ended=step.time))
            elif (called := history.called) is not None:
                self.restore_effects(called, task := decoder.task(called.task), WriteGate())
                if called.position is not None:  # another task may have its place, if timing decided that
                    recorder.list_task((*called.position, -1, history.order), task)

    def restore_effects(
        self,
        called: TaskEntry,
        task: Task,
        plan: WriteGate,
        call: Call | None = None,
        *,
        is_orphan: bool = False,
    ) -> None:
        """Restore what a task left behind besides its outcome. `call` is the same call as it is made now."""
        services = self._services
        services.recorder.details |= called.details or {}
        written = None if call else called.written or None
        recorded = Identity(task.tool, asked_args(task), called.defaults or (), written)
        for identity in (recorded, *([call.identity] if call else ())):
            if is_barred(called.task):
                services.writes.bar(task, identity)
            if task.effect == "write" and task.attempts:
                services.writes.record(task, identity, plan, is_orphan=is_orphan)

    async def finish(self) -> None:
        """The run will ask for nothing more that is recorded. It goes live if it has left out no effect."""
        if self._is_over or self._control.is_halted:
            return
        if missed := self._first_required():
            self.diverge(f"it does not make the recorded call {missed.last.path}, {self._in_words(missed)}")
            return
        await self._check_remaining_edits()
        if self._control.is_halted:
            return
        self._is_over = True
        # A tool that runs again may not come the same way, but its earlier writes must still count.
        for called in filter(None, (history.called for history in self.unclaimed.values())):
            self.restore_effects(called, self.decoder.task(called.task), WriteGate())
        self._control.go_live()

    def diverge(self, how: str) -> None:
        started = self.index.started
        tools = "" if self._root.tools.names == started.tools else f" and the tools {started.tools}"
        self._refuse(
            JournalError(
                f"run {self._services.recorder.run_id!r} diverges from its journal: {how}. Nothing has "
                f"changed. Resume it with a program that makes that call (it had the planner "
                f"{started.planner}{tools}), or deny the call if it is pending. Whatever can change between "
                "two executions of a planner belongs in run.step"
            )
        )

    def refuse_edit(self, id: str, error: Exception) -> None:
        told = error.feedback if isinstance(error, TaskEnded) else feedback(error)
        problem = "cannot be approved with those changes"
        self._refuse(BadDecision(id, f"{problem}: {error}", feedback=f"{problem}: {told}"))

    def _refuse(self, error: Exception) -> None:
        self._control.hold()
        self._control.fail(error)

    async def _give_turns(self) -> None:
        idle = self._services.idle
        while not (self._is_over or self._control.is_halted):
            with self._control.uncharged():
                await self._give_turns_until_live()
            while not self._control.is_live:  # harmless calls have been let through, and their time counts
                await idle.drain()
                if not idle.running_calls:
                    break
                await idle.next_change()

    async def _give_turns_until_live(self) -> None:
        idle, namer, waited = self._services.idle, self._namer, 0.0
        while not (self._is_over or self._control.is_halted):
            await idle.drain()
            already_waited, waited = waited, 0.0
            if namer.release_the_hopeless() or (not self._is_next_turn_early() and self._give_turn()):
                continue
            missing = next(iter(self._expected.values()), None) or self._first_required()
            path = missing.last.path if missing else namer.awaited_path()
            if idle.running_calls and (path or self.unchecked_edits):
                await idle.next_change()
            elif path is None:
                await self.finish()
            elif not await idle.is_stuck((patience := self._patience(path)) - already_waited):
                continue
            elif namer.waiters:
                namer.match_by_place()
            elif self._turns:
                self._expected.pop(path, None)  # it may still come, later than it did
                waited = max(patience, already_waited)
            elif self._first_required() and self._control.harmless_calls and not self._is_renamed:
                self._control.let_harmless_calls_through()  # a deploy may have added them
                return
            elif self._first_required() not in (None, missing):
                self._expected.pop(path, None)
                waited = max(patience, already_waited)
            else:
                await self.finish()

    def _patience(self, path: str) -> float:
        namer = self._namer
        if self._services.idle.is_blocked():
            return 0
        if (
            namer.can_match_at_once()
            or namer.is_displaced(path)
            or (self._is_renamed and not namer.is_slow(path))
        ):
            return _SECONDS_IF_DISPLACED
        history = self.index.histories.get(path)
        ended = history.last.time if history else self.index.named[path].last_time
        return _SECONDS_BEFORE_MISSING + 2 * max(ended - self._time, 0)

    def _first_required(self) -> PathHistory | None:
        """A request for approval that has been denied no longer is."""
        while missed := next(iter(self._required.values()), None):
            decision = self.index.decisions.get(missed.asked[-1].pending.id) if missed.asked else None
            if decision in (None, True) or is_effect(missed.called):
                return missed
            del self._required[missed.last.path]
        return None

    def _in_words(self, missed: PathHistory) -> str:
        record = missed.called.task if missed.called else missed.asked[-1].pending
        recorded = _as_call(record.tool, self.decoder.arguments(record.args))
        new = [
            each for each in self._services.recorder.tasks_under(()) if each.path not in self.index.histories
        ]
        instead = next((_as_call(each.tool, each.args) for each in new if each.tool == record.tool), None)
        if instead == recorded:
            return f"which was {recorded}, but makes the same call at another place"
        return f"which was {recorded}" + (f", and makes {instead}" if instead else "")

    async def _check_remaining_edits(self) -> None:
        """Their calls are within a tool that has yet to run again, so only the run's own tools are known."""
        for id, edit in self.unchecked_edits.items():
            pending = self.decoder.pending(self.index.asked[id])
            if (tool := self._root.tools.get(pending.tool)) is not None:
                try:
                    args = Call(pending.path, tool, pending.args, pending.args).edited(edit)
                    await ask_guard(tool, args, self._services.context, self._root.nursery)
                except Exception as error:
                    self.refuse_edit(id, error)

    def _is_next_turn_early(self) -> bool:
        """Whether something happened before the next turn that has not been asked for yet."""
        return bool(
            self._turns and self._expected and next(iter(self._expected.values())).order < self._turns[0][0]
        )

    def _give_turn(self) -> bool:
        while self._turns:
            if not (turn := heapq.heappop(self._turns)[-1]).done():
                turn.set_result(None)
                return True
        return False


def is_effect(called: TaskEntry | None) -> bool:
    """Whether it is the record of a call that was started, and may not be repeated."""
    return bool(called and called.task.attempts and called.task.effect != "read" and not called.runs_planner)


def _is_binding(history: PathHistory) -> bool:
    return is_effect(history.called) or isinstance(history.last, ApprovalAsked)


def _as_call(tool: str, args: dict[str, Any]) -> str:
    return f"{tool}({preview(args, 300)})"
