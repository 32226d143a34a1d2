"""What a reader of `kernel.stream` receives."""

from collections import OrderedDict
from copy import copy
from dataclasses import dataclass, replace
from typing import Literal, Self

from fanjoin.dispatch.concurrency import Notifier
from fanjoin.kernel.records import ModelCall, Task
from fanjoin.kernel.trace.result import Result


@dataclass(slots=True)
class TaskEvent:
    """A change in a task: it was planned, is ready, has started or has ended."""

    path: str
    time: float
    task: Task
    type: Literal["task"] = "task"


@dataclass(slots=True)
class ProgressEvent:
    """What a running tool has reported with `ctx.progress`."""

    path: str
    time: float
    task: Task
    text: str
    type: Literal["progress"] = "progress"


@dataclass(slots=True)
class ModelCallEvent:
    """A change in a model call: it has started, has its first token, met a fault or has ended."""

    path: str
    time: float
    call: ModelCall
    type: Literal["model_call"] = "model_call"


@dataclass(slots=True)
class AnswerDelta:
    """The next piece of the answer."""

    path: str
    time: float
    text: str
    type: Literal["answer_delta"] = "answer_delta"


@dataclass(slots=True)
class AnswerReset:
    """The withdrawal of all the pieces of the answer so far."""

    path: str
    time: float
    type: Literal["answer_reset"] = "answer_reset"


@dataclass(slots=True)
class ResultEvent:
    """The last event of a run."""

    path: str
    time: float
    result: Result
    type: Literal["result"] = "result"


Event = TaskEvent | ProgressEvent | ModelCallEvent | AnswerDelta | AnswerReset | ResultEvent


class Mailbox:
    """The events that a reader has not taken yet.

    It holds the latest event of each type for each task and model call, and one stretch of answer. So it
    grows only with the run's own record, and the run never waits for it.
    """

    def __init__(self) -> None:
        self._unread: OrderedDict[tuple[str, str], Event] = OrderedDict()
        self._unread_text: list[str] = []
        self._closed = False
        self._crash: BaseException | None = None
        self._arrival = Notifier()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        while not self._unread:
            if self._closed:
                self.raise_crash()
                raise StopAsyncIteration
            await self._arrival.wait()
        _, event = self._unread.popitem(last=False)
        if event.type == "answer_delta":
            if len(self._unread_text) > 1:  # not changed in place, as other listeners have it too
                event = AnswerDelta(event.path, event.time, "".join(self._unread_text))
            self._unread_text.clear()
        return event

    def put(self, event: Event) -> None:
        match event:
            case AnswerDelta():
                self._unread_text.append(event.text)
            case TaskEvent() | ProgressEvent():
                event = replace(event, task=copy(event.task))  # the record goes on changing
            case ModelCallEvent():
                event = replace(event, call=copy(event.call))
            case AnswerReset():
                self._unread.pop(("answer_delta", event.path), None)
                self._unread_text.clear()
        key = (event.type, event.path)
        self._unread[key] = event
        self._unread.move_to_end(key)
        self._arrival.notify_all()

    def close(self, crash: BaseException | None) -> None:
        self._closed, self._crash = True, crash
        self._arrival.notify_all()

    def raise_crash(self) -> None:
        """Raise, once, the bug that ended the run without a result."""
        crash, self._crash = self._crash, None
        if crash is not None:
            raise crash
