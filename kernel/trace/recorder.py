"""The one event stream of a run. The result, the logs and `kernel.stream` are all views of it."""

import asyncio
import math
import time
from bisect import bisect_left, bisect_right, insort
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from itertools import islice
from typing import Any

from fanjoin.dispatch.limits.caller import Group
from fanjoin.kernel.conversation.recording import Turn, outcomes_of
from fanjoin.kernel.errors import RunError
from fanjoin.kernel.models.model import Message, Request
from fanjoin.kernel.records import GuessedRead, ModelCall, Pending, Step, Task, mark_in_doubt, total_usage
from fanjoin.kernel.trace.events import (
    AnswerDelta,
    AnswerReset,
    Event,
    ModelCallEvent,
    ProgressEvent,
    ResultEvent,
    TaskEvent,
)
from fanjoin.kernel.trace.observer import Watch
from fanjoin.kernel.trace.result import Result, status_of
from fanjoin.kernel.values.attachment import Attachment, with_labels
from fanjoin.kernel.values.convert import to_text
from fanjoin.kernel.values.memo import current

ROOT = "run"

_UNWATCHED = nullcontext()

Listener = Callable[[Event], None]

Position = tuple[float, ...]
"""A place in the tree of calls. Sorting by it gives plan order, whatever finished first."""


class Recorder:
    """The records of one run, and the publisher of its events."""

    def __init__(self, run_id: str, listeners: list[Listener], seconds_before: float = 0) -> None:
        self.run_id = run_id
        self.queued = 0.0
        """The seconds that the run waited for its turn to begin."""
        self.group: Group = (0, None)
        self.model_calls: list[ModelCall] = []
        self.steps: list[Step] = []
        self.guesses: list[GuessedRead] = []
        self.details: dict[str, dict[str, Any]] = {}
        self._tasks: dict[Position, Task] = {}
        self._positions: list[Position] = []
        self._answer: list[str] = []
        self._listeners = listeners
        self.watch: Watch | None = None
        self._clock = _clock_of(asyncio.get_running_loop())
        self._began = self._clock() - seconds_before
        self._frozen = False

    def now(self) -> float:
        return self._clock() - self._began

    def listen(self, listener: Listener) -> None:
        self._listeners.append(listener)

    def show_to(self, watch: Watch) -> None:
        self.watch = watch
        self.listen(watch.take)

    def asked(self, call: ModelCall, request: Request) -> None:
        if self.watch is not None:
            self.watch.asked(call, request)

    def within(self, path: str) -> AbstractContextManager[object]:
        return _UNWATCHED if self.watch is None else self.watch.within(path)

    def list_task(self, position: Position, task: Task) -> None:
        self._tasks[position] = task

    def tasks_under(self, position: Position) -> list[Task]:
        positions = self._positions  # each nested planner may ask, so only the new ones are sorted in
        for each in sorted(islice(reversed(self._tasks), len(self._tasks) - len(positions))):
            insort(positions, each)
        first = bisect_right(positions, position)
        last = bisect_left(positions, (*position, math.inf))
        return [self._tasks[each] for each in positions[first:last]]

    def results(self) -> Iterator[Any]:
        """The values of the run's tasks and guesses so far, in no order."""
        unread = [*self._tasks.values(), *self.guesses]
        while unread:
            unread += (task := unread.pop()).items
            yield task.value

    def task_changed(self, task: Task) -> None:
        if self._listeners:
            self._publish(TaskEvent(task.path, self.now(), task))

    def task_progressed(self, task: Task, text: str) -> None:
        if task.state == "pending":
            self._publish(ProgressEvent(task.path, self.now(), task, text))

    def model_call_changed(self, call: ModelCall) -> None:
        self._publish(ModelCallEvent(call.path, self.now(), call))

    @property
    def answer(self) -> str:
        """What has been streamed of it since the last reset."""
        return "".join(self._answer)

    def extend_answer(self, text: str) -> None:
        if text:
            self._answer.append(text)
            if self._listeners:
                self._publish(AnswerDelta(ROOT, self.now(), text))

    def replace_answer(self, text: str, *, start: int = 0) -> None:
        """Make `text` the answer from `start` on. What was streamed is withdrawn only if it differs."""
        streamed = self.answer
        wanted = streamed[:start] + text
        if not wanted.startswith(streamed):
            streamed, self._answer = "", []
            self._publish(AnswerReset(ROOT, self.now()))
        self.extend_answer(wanted[len(streamed) :])

    def freeze(self, in_doubt: Container[str]) -> None:
        """The run is being suspended. The result shows it as it is now, not as that will leave it."""

        def snapshot(task: Task) -> Task:
            task = replace(task, items=tuple(map(snapshot, task.items)))
            if task.path in in_doubt:
                mark_in_doubt(task)
                self.task_changed(task)
            return task

        self._tasks = {position: snapshot(task) for position, task in self._tasks.items()}
        self._frozen = True

    def conclude(
        self,
        question: str,
        history: Sequence[Message],
        answer: Any,
        error: RunError | None,
        *,
        offered: Container[str],
        attachments: Sequence[Attachment] = (),
        pending: Sequence[Pending] = (),
        seconds: float | None = None,
    ) -> Result:
        """Publish the result. By then the deltas since the last reset add up to the answer, or to nothing."""
        self._frozen = False
        streamed, text = self.answer, "" if error else to_text(answer)
        self.replace_answer(text)

        tasks, partial = self.tasks_under(()), None
        self._tasks = {}  # so that their values are freed with the result, and not by the garbage collector
        if error is not None:
            partial = (streamed or None) if error.partial is None else error.partial
        result = Result(
            run_id=self.run_id,
            status=status_of(error),
            answer=answer,
            partial=partial,
            reason=error.reason if error else None,
            usage=total_usage([call.usage for call in self.model_calls if call.started is not None]),
            seconds=self.now() if seconds is None else seconds,
            tasks=tasks,
            pending=list(pending),
            details=self.details,
            _question=with_labels(question, attachments),
            _queued=self.queued,
            _group=self.group,
            _model_calls=self.model_calls,
            _steps=self.steps,
            _guesses=self.guesses,
            _error=error,
            _turn=Turn(
                history, question, attachments, list(outcomes_of(tasks)), offered, None if error else text
            ),
            _memo=current.get(),
        )
        self._publish(ResultEvent(ROOT, result.seconds, result))
        return result

    def _publish(self, event: Event) -> None:
        if not self._frozen:
            for listener in self._listeners:
                listener(event)


def _clock_of(loop: asyncio.AbstractEventLoop) -> Callable[[], float]:
    """Each task reads it four times, and asyncio's own only passes on `time.monotonic`."""
    return time.monotonic if getattr(loop.time, "__func__", None) is asyncio.BaseEventLoop.time else loop.time
