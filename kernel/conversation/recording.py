"""Writing down a run's calls for the turns that follow it."""

import re
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from fanjoin.kernel.conversation.attachments import attachments_in
from fanjoin.kernel.models.model import Message, PastCall
from fanjoin.kernel.records import Task, is_expression
from fanjoin.kernel.tools.tool import Toolbox
from fanjoin.kernel.values.attachment import LABEL, Attachment
from fanjoin.kernel.values.convert import digest
from fanjoin.kernel.values.previews import preview

MAX_VALUE_CHARS, MIN_VALUE_CHARS = 4000, 125

_MAX_TURN_CHARS = 160_000
_MAX_COPIED_ITEMS = 1000
_PLAN_OR_CALL = re.compile(r"/(?:round\d|call:)")

Outcome = tuple[Task, Any]


class Turn(NamedTuple):
    """What a result's `messages` are made from."""

    history: Sequence[Message]
    question: str
    attachments: Sequence[Attachment]
    outcomes: Sequence[Outcome]
    offered: Container[str]
    answer: str | None

    def messages(self) -> list[Message]:
        calls = past_calls(self.outcomes, self.offered)
        question = Message("user", self.question, attachments=tuple(self.attachments), calls=calls)
        return [
            *self.history,
            question,
            *([] if self.answer is None else [Message("assistant", self.answer)]),
        ]


def turn_key(before: str | None, question: str) -> str:
    """Stands for a conversation up to this question, so that the traces of its turns can be linked."""
    return digest([before, question])


def offered_names(tools: Toolbox) -> set[str]:
    """The tools that are meant for a model: these, and those that they hand to their own planners."""
    return set(tools.names).union(*(offered_names(each.delegates_to) for each in tools if each.delegates_to))


def outcomes_of(tasks: Iterable[Task]) -> Iterator[Outcome]:
    """Each single call, with its value.

    Every run pays for this, so nothing is converted yet. The value is copied one level deep instead, since a
    caller may well sort or extend the list that it was given.
    """
    for task in tasks:
        if task.items:
            yield from outcomes_of(task.items)
        elif not is_expression(task) and task.cause != "not_taken":
            value = task.value
            is_copied = type(value) in (list, dict, set) and len(value) <= _MAX_COPIED_ITEMS
            yield task, value.copy() if is_copied else value


def past_calls(outcomes: Sequence[Outcome], offered: Container[str]) -> tuple[PastCall, ...]:
    """No model was meant to see a private call, which may hold a credential.

    So it is left out, or if it may have changed something, told by its name and state.
    """
    private = {task.path for task, _ in outcomes if task.tool not in offered or is_by_a_tool(task.path)}
    # Each later run of the conversation stores these again.
    limit = min(
        max(_MAX_TURN_CHARS // max(len(outcomes) - len(private), 1), MIN_VALUE_CHARS), MAX_VALUE_CHARS
    )
    return tuple(
        _named(task) if task.path in private else _in_full(task, value, limit)
        for task, value in outcomes
        if task.path not in private or task.effect == "write" or task.state == "unknown"
    )


def is_by_a_tool(path: str) -> bool:
    """Whether a tool's own code made the call, and not a planner that the tool ran.

    After the last planner in its path, one plan or single call then lies within another.
    """
    return len(_PLAN_OR_CALL.findall(path.rpartition("/solve:")[2])) > 1


def _named(task: Task) -> PastCall:
    tool = preview(task.tool, MIN_VALUE_CHARS)
    return PastCall(tool=tool, args="", effect=task.effect or "", state=task.state, outcome=_caveat(task))


def _in_full(task: Task, value: Any, limit: int) -> PastCall:
    why = ": ".join(filter(None, (_caveat(task), task.feedback)))
    outcome = preview(value if task.state == "done" else why, limit)
    named = LABEL.findall(outcome)
    return PastCall(
        tool=preview(task.tool, MIN_VALUE_CHARS),
        args=preview(task.args, limit),
        original_args="" if task.original_args is None else preview(task.original_args, limit),
        effect=task.effect or "",
        state=task.state,
        outcome=outcome,
        attachments=tuple(each for each in attachments_in(value) if each.id in named) if named else (),
    )


def _caveat(task: Task) -> str:
    """What its state alone does not tell."""
    if task.state == "pending":
        return f"it had not {'ended' if task.attempts else 'run'} when the turn paused for approval"
    is_unclear = task.state not in ("done", "unknown") and task.cause != "tool_error"
    if task.effect == "write" and task.attempts and is_unclear:
        return "it had started, and may have taken effect"
    return ""
