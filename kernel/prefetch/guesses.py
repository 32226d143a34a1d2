"""One run's guesses: starting them, handing them over, dropping them, and learning from the run."""

import asyncio
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from fanjoin.kernel.conversation.recording import is_by_a_tool, offered_names, outcomes_of
from fanjoin.kernel.effects import have_equal_arguments
from fanjoin.kernel.errors import TaskEnded
from fanjoin.kernel.models.model import Request
from fanjoin.kernel.prediction.steps import Called, Guess, Said
from fanjoin.kernel.prefetch.prefetcher import Prefetcher
from fanjoin.kernel.prefetch.reading import GuessNode, scope_beside
from fanjoin.kernel.prefetch.showing import ShownReads
from fanjoin.kernel.prefetch.steps import plain_result, step_of, steps_of_history
from fanjoin.kernel.records import GuessedRead, Task
from fanjoin.kernel.scope import Scope
from fanjoin.kernel.tools.tool import AnyTool, Toolbox
from fanjoin.kernel.trace.events import Event, TaskEvent
from fanjoin.kernel.trace.recorder import ROOT
from fanjoin.kernel.values.convert import copy_arguments
from fanjoin.kernel.values.fingerprint import fingerprint

_MAX_AGE = 60.0  # seconds; a result that has lain longer, as while an approver thought, is read again
_MAX_WAIT = 30.0  # a wrong guess that hangs must not keep the model from being asked

_Key = tuple[AnyTool, bytes]


@dataclass(eq=False, slots=True)
class _Started:
    """A guess that no task has taken yet."""

    guess: Guess
    node: GuessNode
    reading: asyncio.Task[None]


class Guesses:
    """The guesses of one run."""

    def __init__(self, prefetcher: Prefetcher, root: Scope, question: str) -> None:
        self._prefetcher, self._root, self._recorder = prefetcher, root, root.services.recorder
        self._tools = {each.name: each for each in _guessable(root.tools)}
        self._schemas = {name: each.schema for name, each in self._tools.items()}
        self._offered = offered_names(root.tools)
        self._question, self._earlier = Said(question), list(steps_of_history(root.history, root.tools))
        self._forecast = prefetcher._predictor.begin(self._earlier, self._schemas)
        self._shown, self._may_show = ShownReads(self._recorder), prefetcher._next_run_may_show()
        self._scope = scope_beside(root, self._guess_changed)

        self._open: dict[_Key, _Started] = {}
        self._by_path: dict[str, _Started] = {}
        self._asked: set[_Key] = set()
        """The reads that the run has made since anything last changed."""
        self._changing: set[str] = set()
        """The paths of the calls under way that may change what a read gives."""
        self._steps: dict[str, Called] = {}
        self._unused = 0
        """It includes those that a guard or a quota refused, since each has cost a check."""
        self._lacks_likely_read = False
        """Whether the model must ask for a read anyway, so that waiting for the others would save nothing."""

        self._recorder.listen(self._take)
        self._start(self._forecast.after(self._question))

    # What the run asks

    async def take_over(self, tool: AnyTool, task: Task, start: Callable[[], None]) -> GuessedRead | None:
        self._asked.add(key := (tool, fingerprint(task.args)))
        if (started := self._open.get(key)) is None or not have_equal_arguments(task, started.node.record):
            return None
        del self._open[key]
        if not self._is_fresh(started):
            return None
        node, record = started.node, started.node.record
        node.is_claimed = True
        if record.started is not None:
            start()
        try:
            if record.state == "pending":
                await asyncio.wait([started.reading])
        finally:
            node.nursery.cancel()
        if record.state != "done":
            return None
        if task.started is None:
            start()
        if record.used_by is None:  # or it has been shown, and the budget has counted it
            task.attempts = 1
            self._count_as_used(record, task)
        return record

    async def show(self, scope: Scope, request: Request) -> Request:
        if scope.in_tool:
            return request
        if self._may_show:
            left = scope.ledger.ends_at - asyncio.get_running_loop().time()
            ends = self._recorder.now() + min(_MAX_WAIT, left / 4)
            # What is shown can make further reads likely.
            while records := await self._likely_reads(scope, ends):
                if not (tasks := self._shown.add(scope, request, records)):
                    break
                for record, task in zip(records, tasks, strict=True):
                    self._count_as_used(record, task)
                for task in tasks:
                    self._recorder.task_changed(task)
        return self._shown.within(request, scope.tools)

    def close(self) -> None:
        """The run has ended, and so have its guesses."""
        made = self._recorder.guesses = [each for each in self._recorder.guesses if each.started is not None]
        self._prefetcher._counts["unused"] += sum(each.used_by is None for each in made)

    def learn(self) -> None:
        if self._tools:
            calls = (self._steps.get(task.path) for task, _ in outcomes_of(self._recorder.tasks_under(())))
            self._prefetcher._predictor.learn(
                self._earlier, [self._question, *filter(None, calls)], self._schemas
            )

    # Following the run

    def _take(self, event: Event) -> None:
        if not isinstance(event, TaskEvent) or (task := event.task).effect is None:
            return
        if not task.attempts or task.items:
            return
        tool = self._root.tools.get(task.tool)
        only_delegates = tool is not None and tool.only_delegates
        if task.effect != "read" and not only_delegates:
            self._drop_all()
            # After a timeout it may still take effect at any time.
            is_over = task.state != "pending" and task.state != "unknown" and task.cause != "timeout"
            (self._changing.discard if is_over else self._changing.add)(task.path)
        # No model was meant to see a private call, so nothing may be guessed from one.
        is_private = task.tool not in self._offered or is_by_a_tool(task.path)
        if task.state != "pending" and not (is_private or only_delegates) and self._tools:
            self._steps[task.path] = step = step_of(task)
            self._lacks_likely_read = False
            self._start(self._forecast.after(step))

    def _drop_all(self) -> None:
        for started in self._open.values():
            started.node.nursery.cancel()
        self._open.clear()
        self._asked.clear()

    # Guessing

    def _start(self, guesses: Iterable[Guess]) -> None:
        if self._changing or not self._root.services.control.is_live or self._root.nursery.stopping:
            return
        for guess in guesses:
            if self._unused >= self._prefetcher.max_guesses:
                self._note_failure(guess)
                return
            tool = self._tools[guess.tool]
            with suppress(Exception):  # a validator is the user's code, and may raise anything
                args = tool.signature.validate(copy_arguments(guess.args))
                if (key := (tool, fingerprint(args))) not in self._asked and key not in self._open:
                    self._open[key] = self._spawn(guess, tool, args)

    def _spawn(self, guess: Guess, tool: AnyTool, args: dict[str, object]) -> _Started:
        number = len(self._recorder.guesses) + 1
        record = GuessedRead(
            id=number,
            path=f"{ROOT}/guess:{number}",
            tool=tool.name,
            args=args,
            effect="read",
            planned=self._recorder.now(),
            chance=guess.chance,
        )
        self._recorder.guesses.append(record)
        self._unused += 1
        node = GuessNode(self._scope, tool, record)
        started = self._by_path[record.path] = _Started(guess, node, node.begin())
        started.reading.add_done_callback(partial(_end_if_stopped, node))
        return started

    def _guess_changed(self, event: Event) -> None:
        if not isinstance(event, TaskEvent):
            return
        record, started = event.task, self._by_path[event.path]
        if record.state == "pending":
            self._prefetcher._counts["started"] += record.started is not None
        elif record.state != "done":
            self._note_failure(started.guess)
        elif not started.node.is_claimed:  # or its task is about to report the same
            self._start(self._forecast.after_guess(started.guess, plain_result(record.value)))

    def _note_failure(self, guess: Guess) -> None:
        self._lacks_likely_read |= guess.is_confident

    def _count_as_used(self, record: GuessedRead, task: Task) -> None:
        record.used_by = task.path
        self._unused -= 1
        self._prefetcher._counts["used"] += 1

    def _is_fresh(self, started: _Started) -> bool:
        ended = started.node.record.ended
        return ended is None or self._recorder.now() - ended <= _MAX_AGE

    async def _likely_reads(self, scope: Scope, until: float) -> list[GuessedRead]:
        """Wait for those that a model in this scope could ask for. Give them, if all of them are done."""
        idle = scope.services.idle
        while not self._lacks_likely_read:
            likely = [
                each
                for each in self._open.values()
                if each.guess.is_confident
                and each.node.record.used_by is None
                and each.node.record.state in ("pending", "done")
                and scope.tools.get(each.guess.tool) is each.node.tool
                and self._is_fresh(each)
            ]
            if not all(each.guess.saves_reply for each in likely):
                break  # the model has more to ask for, and may as well write that while they run
            if not (running := [each.reading for each in likely if each.node.record.state == "pending"]):
                return [each.node.record for each in likely]
            if (left := until - self._recorder.now()) <= 0:
                self._lacks_likely_read = True
                break
            with idle.working():
                await idle.wait(asyncio.wait(running, timeout=left, return_when=asyncio.FIRST_COMPLETED))
        return []


def _end_if_stopped(node: GuessNode, _: object) -> None:
    node.end(TaskEnded("cancelled", "stopped", "the guess was dropped"))


def _guessable(tools: Toolbox) -> Iterator[AnyTool]:
    """Those of the run come last, since they count if a planner within a tool has one of the same name."""
    for each in tools:
        if each.delegates_to and not (each.guard or each.approval):  # a guess would go round those
            yield from _guessable(each.delegates_to)
    yield from (each for each in tools if each.prefetch)
