"""How a run ended, and its trace."""

from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any, Literal

from fanjoin.kernel.errors import Exhausted, Paused, RunError
from fanjoin.kernel.models.model import Message
from fanjoin.kernel.records import ModelCall, Pending, Step, Task, Usage
from fanjoin.kernel.values.convert import to_json

Status = Literal["finished", "exhausted", "paused", "failed"]

TRACE_VERSION = 1

_FIELDS = {
    kind: [each.name for each in fields(kind) if each.name != "items"] for kind in (Task, Step, Pending)
}


@dataclass(frozen=True, kw_only=True)
class Result:
    """How a run ended, with all that it did."""

    run_id: str
    status: Status
    answer: Any
    """`None` unless the run finished."""
    partial: Any
    """The best that an unfinished run had, if anything."""
    reason: str | None
    """Why the run did not finish."""
    usage: Usage
    seconds: float
    tasks: list[Task] = field(repr=False)
    """In plan order, each followed by the tasks of any planner that it ran."""
    pending: list[Pending]
    """The calls that a paused run waits for, in plan order."""
    details: dict[str, dict[str, Any]] = field(repr=False)
    """What planners noted, by their paths."""
    messages: list[Message] = field(repr=False)
    """The `history` for the next run of this conversation."""
    _question: str = field(repr=False)
    _queued: float = field(repr=False)
    _model_calls: list[ModelCall] = field(repr=False)
    _steps: list[Step] = field(repr=False)
    _error: RunError | None = field(repr=False)

    def raise_for_status(self) -> None:
        """Raise the `RunError` that ended the run, unless it finished."""
        if self._error is not None:
            raise self._error

    @cached_property
    def trace(self) -> dict[str, Any]:
        """The whole run in JSON's types, ready for `json.dump`."""
        return {
            "version": TRACE_VERSION,
            "run_id": self.run_id,
            "question": self._question,
            "status": self.status,
            "answer": to_json(self.answer),
            "partial": to_json(self.partial),
            "reason": self.reason,
            "seconds": self.seconds,
            "queued": self._queued,
            "usage": to_json(self.usage),
            "tasks": [_task_json(task) for task in self.tasks],
            "pending": [_record_json(each) for each in self.pending],
            "model_calls": [to_json(call) for call in self._model_calls],
            "steps": [_record_json(step) for step in self._steps],
            "details": self.details,
        }


def status_of(error: RunError | None) -> Status:
    if error is None:
        return "finished"
    return (
        "paused" if isinstance(error, Paused) else "exhausted" if isinstance(error, Exhausted) else "failed"
    )


def _record_json(record: Task | Step | Pending) -> dict[str, Any]:
    # Field by field, so that one oversized value does not take the others with it.
    return {name: to_json(getattr(record, name)) for name in _FIELDS[type(record)]}


def _task_json(task: Task) -> dict[str, Any]:
    return _record_json(task) | {"items": [_task_json(item) for item in task.items]}
