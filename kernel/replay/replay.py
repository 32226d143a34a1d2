"""Giving a planner that is executed again what it was given before.

Recorded outcomes are handed out in the order in which they happened. No new call starts until all have
been asked for, so a program that does not fit the journal is found out before it does anything.
"""

import asyncio
import heapq
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import count
from typing import TYPE_CHECKING, Any

from fanjoin.kernel.effects import WriteGate
from fanjoin.kernel.journal.entries import Entry, StepEntry, TaskEntry
from fanjoin.kernel.journal.index import JournalIndex, PathHistory
from fanjoin.kernel.records import IN_DOUBT, ModelCall, Step, Task
from fanjoin.kernel.tools.tool import AnyTool
from fanjoin.kernel.values.classes import Classes
from fanjoin.kernel.values.codec import decode
from fanjoin.kernel.values.convert import to_json

if TYPE_CHECKING:
    from fanjoin.kernel.scope import Scope


class Replay:
    def __init__(
        self, past: JournalIndex, kept: list[Any] | None, tools: Iterable[AnyTool], output: Any
    ) -> None:
        self.past, self._kept = past, kept
        self.unclaimed = dict(past.records)
        in_order = sorted(past.records.items(), key=lambda pair: pair[1].order)
        self.awaited = OrderedDict(pair for pair in in_order if not pair[1].last.optional)
        """The records that a faithful replay has yet to ask for."""
        self.over = False
        self.time = 0.0
        """How far into the run it has come."""
        self._classes = Classes([output, *(hint for tool in tools for hint in tool.hints)])
        self._turns: list[tuple[int, int, asyncio.Future[None]]] = []
        self._arrivals = count()

    def claim(self, path: str) -> PathHistory | None:
        self.awaited.pop(path, None)
        return self.unclaimed.pop(path, None)

    async def turn(self, scope: "Scope", entry: Entry, order: int) -> None:
        """Wait for the moment at which `entry` happened."""
        if not self.over:
            self.excuse_under(entry.path)
            turn = asyncio.get_running_loop().create_future()
            heapq.heappush(self._turns, (order, next(self._arrivals), turn))
            scope.shared.activity.stir()
            await scope.shared.activity.wait(turn)
            self.time = max(self.time, entry.time)
        scope.ledger.restore_refusals(entry.refusals)

    def excuse_under(self, path: str) -> None:
        """The code that would ask for those records will not be executed."""
        for within in self.past.under(path):
            self.awaited.pop(within, None)

    def is_next_early(self) -> bool:
        """Whether something happened before the next turn that has not been asked for yet."""
        return bool(
            self._turns and self.awaited and next(iter(self.awaited.values())).order < self._turns[0][0]
        )

    def give_turn(self) -> bool:
        while self._turns:
            if not (turn := heapq.heappop(self._turns)[-1]).done():
                turn.set_result(None)
                return True
        return False

    def value(self, stored: Any, tool: AnyTool | None = None) -> Any:
        return decode(stored, self._classes if tool is None else Classes(tool.hints), self._kept)

    def task(self, stored: Task, tool: AnyTool | None = None) -> Task:
        task = replace(
            stored,
            args={name: self.value(each, tool) for name, each in stored.args.items()},
            value=self.value(stored.value, tool),
            items=tuple(self.task(each, tool) for each in stored.items),
            replayed=True,
        )
        if task.state == "pending":
            task.state, task.error, task.feedback = "unknown", IN_DOUBT, IN_DOUBT
        return task

    def model_call(self, record: PathHistory) -> ModelCall:
        call, parts = record.call, [part for piece in record.takes[-1] for part in piece.entry.parts]
        text = "".join(each for each in parts if isinstance(each, str))
        return replace(
            call, reply=text, state="cut" if call.state == "pending" else call.state, replayed=True
        )

    def adopt(self, scope: "Scope", path: str) -> None:
        """Add what happened under `path` to the run, as no code will ask for it."""
        recorder = scope.shared.recorder
        for record in sorted(self._claim_under(path), key=lambda each: each.order):
            if record.takes:
                if record.call.started is not None:
                    recorder.model_calls.append(self.model_call(record))
            elif isinstance(step := record.last, StepEntry) and step.name:
                value = to_json(self.value(step.value))
                recorder.steps.append(Step(path=step.path, name=step.name, value=value, ended=step.time))
            elif (called := record.called) is not None:
                remember(scope, called, task := self.task(called.task), WriteGate())
                if called.position is not None:  # another task may have its place, if timing decided that
                    recorder.list_task((*called.position, -1, record.order), task)

    def remember_unclaimed(self, scope: "Scope") -> None:
        """A tool that runs again may not come the same way, but its earlier writes must still count."""
        for record in self.unclaimed.values():
            if record.called is not None:
                remember(scope, record.called, self.task(record.called.task), WriteGate())

    def _claim_under(self, path: str) -> Iterator[PathHistory]:
        return filter(None, map(self.claim, self.past.under(path)))


def remember(scope: "Scope", called: TaskEntry, task: Task, plan: WriteGate) -> None:
    """Restore what a task left behind besides its outcome."""
    shared = scope.shared
    shared.recorder.details |= called.details or {}
    if called.denied and not task.items:
        shared.written.deny(task)
    if task.effect == "write" and task.attempts:
        shared.written.record(task, plan)
