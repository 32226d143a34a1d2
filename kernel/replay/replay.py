"""Giving out what a journal holds, in its order, until the run has caught up with it."""

import asyncio
import heapq
from collections import OrderedDict
from itertools import count

from fanjoin.kernel.budget import Ledger
from fanjoin.kernel.effects import WriteGate
from fanjoin.kernel.journal.entries import Entry, StepEntry, TaskEntry
from fanjoin.kernel.journal.index import JournalIndex, PathHistory
from fanjoin.kernel.journal.store import JournalError
from fanjoin.kernel.records import Step, Task
from fanjoin.kernel.replay.decoder import Decoder
from fanjoin.kernel.scope import Services
from fanjoin.kernel.values.convert import to_json

# How long a planner's own code may wait for something other than the kernel, beyond twice its old time.
_SECONDS_BEFORE_DIVERGENCE = 30


class Replay:
    """The progress of a resumed run through its journal. Making one holds back the run's new calls."""

    def __init__(
        self, index: JournalIndex, decoder: Decoder, services: Services, tool_names: list[str]
    ) -> None:
        self.index, self.decoder = index, decoder
        self._services, self._control, self._tool_names = services, services.control, tool_names
        self.unclaimed = dict(index.histories)
        in_order = sorted(index.histories.items(), key=lambda pair: pair[1].order)
        self.expected = OrderedDict(pair for pair in in_order if not pair[1].last.optional)
        """The paths that a faithful replay has yet to ask for."""
        self._is_over = False
        self._time = 0.0
        self._turns: list[tuple[int, int, asyncio.Future[None]]] = []
        self._arrivals = count()
        services.writes.by_written_form = index.has_lost_values
        self._control.hold()

    def start(self) -> None:
        self._control.watch(self._give_turns())

    def claim(self, path: str) -> PathHistory | None:
        """What is recorded for a path that the run has come to."""
        self.expected.pop(path, None)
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
            self.expected.pop(within, None)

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

    def restore_effects(self, called: TaskEntry, task: Task, plan: WriteGate) -> None:
        """Restore what a task left behind besides its outcome."""
        services = self._services
        services.recorder.details |= called.details or {}
        if task.cause == "denied" and not task.items:
            services.writes.deny(task)
        if task.effect == "write" and task.attempts:
            services.writes.record(task, plan)

    def finish(self) -> None:
        """The run will ask for nothing more that is recorded. It goes live if it has left nothing out."""
        if self._is_over or self._control.is_halted:
            return
        if missed := next(iter(self.expected.values()), None):
            self.diverge(f"it does not make the recorded call {missed.last.path}")
            return
        self._is_over = True
        # A tool that runs again may not come the same way, but its earlier writes must still count.
        for called in filter(None, (history.called for history in self.unclaimed.values())):
            self.restore_effects(called, self.decoder.task(called.task), WriteGate())
        self._control.go_live()

    def diverge(self, how: str) -> None:
        started = self.index.started
        tools = "" if self._tool_names == started.tools else f" and the tools {started.tools}"
        self._control.hold()
        self._control.fail(
            JournalError(
                f"run {self._services.recorder.run_id!r} diverges from its journal: {how}. Resume it with "
                f"the planner, prompts, tools and output that it began with (it had the planner "
                f"{started.planner}{tools}), and put whatever can change in run.step"
            )
        )

    async def _give_turns(self) -> None:
        idle = self._services.idle
        with self._control.uncharged():
            while not (self._is_over or self._control.is_halted):
                await idle.drain()
                if not self._is_next_turn_early() and self._give_turn():
                    continue
                if (expected := next(iter(self.expected.values()), None)) is None:
                    self.finish()
                elif idle.running_calls:
                    await idle.next_change()
                else:
                    took = max(expected.last.time - self._time, 0)
                    is_stuck = await idle.is_stuck(_SECONDS_BEFORE_DIVERGENCE + 2 * took)
                    if is_stuck and (idle.running_planners or not self._give_turn()):
                        self.finish()

    def _is_next_turn_early(self) -> bool:
        """Whether something happened before the next turn that has not been asked for yet."""
        return bool(
            self._turns and self.expected and next(iter(self.expected.values())).order < self._turns[0][0]
        )

    def _give_turn(self) -> bool:
        while self._turns:
            if not (turn := heapq.heappop(self._turns)[-1]).done():
                turn.set_result(None)
                return True
        return False
