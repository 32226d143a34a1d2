"""The tool calls of runs, as opposed to their tasks."""

from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

from fanjoin.kernel.records import Task

Outcome = Literal["done", "failed", "rejected", "cancelled"]


class Call(NamedTuple):
    """A call that was made or refused."""

    tool: str
    outcome: Outcome
    error: str = ""

    @property
    def is_fault(self) -> bool:
        return self.outcome in ("failed", "rejected")

    def __str__(self) -> str:
        return f"{self.tool} {self.outcome}: {self.error}"


def calls_of(tasks: Iterable[Task]) -> Iterator[Call]:
    for task in tasks:
        items = list(calls_of(task.items))
        yield from items
        if (outcome := _outcome(task)) is None:
            continue
        call = Call(task.tool, outcome, task.error or "")
        if call.is_fault:
            # An expression may be rejected after its calls have succeeded. Otherwise the fault is an item's.
            if not any(item.is_fault for item in items):
                yield call
        elif task.attempts and not task.items:  # an expression makes no attempts
            yield call


def _outcome(task: Task) -> Outcome | None:
    match task.state:
        case "done" | "failed" | "rejected" | "cancelled":
            return task.state
        case "unknown":
            return "failed"
        case "skipped" if task.cause == "unsound_plan":  # a write that was held
            return "rejected"
    return None
