"""Writing down a run's calls for the turns that follow it."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from fanjoin.kernel.models.model import PastCall
from fanjoin.kernel.records import Task
from fanjoin.kernel.values.convert import preview

MAX_VALUE_CHARS, MIN_VALUE_CHARS = 4000, 125

_MAX_TURN_CHARS = 160_000
_MAX_COPIED_ITEMS = 1000

Outcome = tuple[Task, Any]


def outcomes_of(tasks: Iterable[Task]) -> Iterator[Outcome]:
    """Each single call, with its value.

    Every run pays for this, so nothing is converted yet. The value is copied one level deep instead, since a
    caller may well sort or extend the list that it was given.
    """
    for task in tasks:
        if task.items:
            yield from outcomes_of(task.items)
        elif task.tool != "expression" and task.cause != "not_taken":
            value = task.value
            is_copied = type(value) in (list, dict, set) and len(value) <= _MAX_COPIED_ITEMS
            yield task, value.copy() if is_copied else value


def past_calls(outcomes: Sequence[Outcome]) -> tuple[PastCall, ...]:
    paths = {task.path for task, _ in outcomes}
    told = [(task, value) for task, value in outcomes if not _is_private(task, paths)]
    # Each later run of the conversation stores these again.
    limit = min(max(_MAX_TURN_CHARS // max(len(told), 1), MIN_VALUE_CHARS), MAX_VALUE_CHARS)
    return tuple(
        PastCall(
            tool=preview(task.tool, MIN_VALUE_CHARS),
            args=preview(task.args, limit),
            original_args="" if task.original_args is None else preview(task.original_args, limit),
            effect=task.effect or "",
            state=task.state,
            outcome=preview(value if task.state == "done" else _why(task), limit),
        )
        for task, value in told
    )


def _is_private(task: Task, paths: set[str]) -> bool:
    """Whether a tool's own code looked it up. No model was meant to see that: it may be a credential."""
    if task.effect == "write" or task.state == "unknown":
        return False
    path = task.path
    while path := path.rpartition("/")[0]:
        if path in paths:
            return True
        if path.rpartition("/")[2].startswith("solve:"):
            break
    return False


def _why(task: Task) -> str:
    if task.state == "pending":
        return f"it had not {'ended' if task.attempts else 'run'} when the turn paused for approval"
    feedback = task.feedback or ""
    if task.effect == "write" and task.attempts and task.state != "unknown" and task.cause != "tool_error":
        return f"it had started, and may have taken effect: {feedback}"
    return feedback
