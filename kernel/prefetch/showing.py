"""Guessed reads as calls already made, in the requests of planners that know nothing of them.

Each batch follows the message that ended the request in which it was first shown, as if the model had asked
for it there. Later requests repeat it in that place, which also keeps the provider's cached prefix. A
request that lacks the message belongs to another conversation, such as a solver's, and gets the batch ahead
of its last question.

A batch is journalled as its tasks, and as a step that holds its place.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from fanjoin.kernel.conversation.showing import MAX_CHARS, record_of
from fanjoin.kernel.journal.entries import StepEntry, TaskEntry
from fanjoin.kernel.models.model import Message, PastCall, Request, ToolCall
from fanjoin.kernel.records import GuessedRead, Step, Task
from fanjoin.kernel.scope import Scope
from fanjoin.kernel.tools.tool import Toolbox
from fanjoin.kernel.trace.recorder import ROOT, Recorder
from fanjoin.kernel.values.convert import digest, to_text
from fanjoin.kernel.values.quoting import without_marks

SHOWN = f"{ROOT}/shown"

_MAX_RESULT_CHARS = 8000

_Place = tuple[int, str]
"""The index of a message, and its digest."""


def is_shown(task: Task) -> bool:
    return task.path.startswith(f"{SHOWN}/")


@dataclass(slots=True)
class _Batch:
    """The reads that were shown together."""

    calls: dict[str, PastCall]
    """By the ids of their native calls."""
    follows: _Place
    precedes: list[_Place] = field(default_factory=list)
    """Its places in other conversations."""


class ShownReads:
    """The reads that a run has shown, including those from before it was resumed."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._batches = [
            _Batch(_calls(self._tasks_of(step)), tuple(step.value))
            for step in recorder.steps
            if step.path.startswith(f"{SHOWN}/")
        ]

    def add(self, scope: Scope, request: Request, reads: Sequence[GuessedRead]) -> list[Task]:
        """Make tasks of the reads. Gives none, unless all of them fit whole and the budget has room.

        They leave at least half of its tool calls, since the model may want others.
        """
        now, path = self._recorder.now(), f"{SHOWN}/{len(self._batches) + 1}"
        tasks = [
            Task(id=id, path=f"{path}/{id}", tool=read.tool, args=read.args, value=read.value, planned=now)
            for id, read in enumerate(reads, 1)
        ]
        batch = _Batch(_calls(tasks), _place(request.messages, len(request.messages) - 1))
        if 2 * len(tasks) > scope.ledger.left("tool_calls") or not _fits([*self._batches, batch]):
            return []
        self._batches.append(batch)
        scope.record(StepEntry(path=path, name="shown", value=list(batch.follows), optional=True))
        self._recorder.steps.append(Step(path=path, name="shown", value=list(batch.follows), ended=now))
        for task in tasks:
            task.state, task.effect, task.attempts = "done", "read", 1
            task.ready = task.started = task.ended = now
            scope.ledger.charge("tool_calls")
            position = (*scope.position_before_next(), len(self._batches), task.id)
            self._recorder.list_task(position, task)
            scope.record(TaskEntry(time=now, path=task.path, task=task, position=position, optional=True))
        return tasks

    def within(self, request: Request, tools: Toolbox) -> Request:
        """The request with the reads of these tools. They are native calls where it offers the tools so."""
        if not self._batches:
            return request
        native = {each.name for each in request.tools}
        groups = [[each] for each in request.messages]
        earlier: dict[int, list[PastCall]] = {}
        for batch in self._batches:
            if not (calls := {id: call for id, call in batch.calls.items() if call.tool in tools}):
                continue
            if _holds(request.messages, batch.follows):
                _append(groups[batch.follows[0]], calls, native)
            elif (index := _other_place(request.messages, batch)) is not None:
                earlier.setdefault(index, []).extend(calls.values())
        for index, made in earlier.items():
            question = groups[index][0]
            groups[index][0] = replace(question, text=f"{record_of(made)}\n\n{question.text}")
        return replace(request, messages=tuple(each for group in groups for each in group))

    def _tasks_of(self, step: Step) -> list[Task]:
        tasks = [each for each in self._recorder.tasks_under(()) if each.path.startswith(f"{step.path}/")]
        return sorted(tasks, key=lambda each: each.id)


def _calls(tasks: Sequence[Task]) -> dict[str, PastCall]:
    # Mistral takes only ids of nine letters and digits.
    return {
        digest(task.path)[:9]: PastCall(
            tool=task.tool, args=to_text(task.args), effect="read", state="done", outcome=to_text(task.value)
        )
        for task in tasks
    }


def _fits(batches: Sequence[_Batch]) -> bool:
    """A planner cannot shorten what it does not know of, nor can a plan refer to it."""
    sizes = [len(call.args) + len(call.outcome) for batch in batches for call in batch.calls.values()]
    return max(sizes) <= _MAX_RESULT_CHARS and sum(sizes) <= MAX_CHARS


def _place(messages: Sequence[Message], index: int) -> _Place:
    message = messages[index]
    return index, digest([message.role, message.text, message.tool_call_id])


def _holds(messages: Sequence[Message], place: _Place) -> bool:
    return place[0] < len(messages) and _place(messages, place[0]) == place


def _other_place(messages: Sequence[Message], batch: _Batch) -> int | None:
    if known := next((each for each in batch.precedes if _holds(messages, each)), None):
        return known[0]
    index = next((at for at in reversed(range(len(messages))) if messages[at].role == "user"), None)
    if index is not None:
        batch.precedes.append(_place(messages, index))
    return index


def _append(messages: list[Message], calls: dict[str, PastCall], native: set[str]) -> None:
    if all(call.tool in native for call in calls.values()):
        made = tuple(ToolCall(call.tool, call.args, id=id) for id, call in calls.items())
        messages.append(Message("assistant", "", tool_calls=made))
        messages += [
            Message("tool", without_marks(call.outcome) or '""', tool_call_id=id)
            for id, call in calls.items()
        ]
    elif (last := messages[-1]).role == "user":
        messages[-1] = replace(last, text=f"{last.text}\n\n{record_of(calls.values())}")
    else:
        messages.append(Message("user", record_of(calls.values())))
