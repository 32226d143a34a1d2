"""A conversation as the predictor reads it, from tasks and from earlier turns."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from fanjoin.kernel.conversation.recording import is_by_a_tool, outcomes_of
from fanjoin.kernel.conversation.showing import calls_apart, value_in
from fanjoin.kernel.models.model import Message
from fanjoin.kernel.prediction.steps import Called, Said, Step
from fanjoin.kernel.prefetch.showing import is_shown
from fanjoin.kernel.records import Task
from fanjoin.kernel.tools.tool import Toolbox
from fanjoin.kernel.values.convert import preview, to_json

_MAX_MESSAGES = 200
_MAX_VALUE_CHARS = 50_000
_WITHIN_PLAN = re.compile(r"(/[\d-]+)+$")


def step_of(task: Task) -> Called:
    return Called(
        task.tool,
        {name: _plain(value) for name, value in task.args.items()},
        plain_result(task.value),
        is_read=task.effect == "read",
        was_shown=is_shown(task),
        plan=_WITHIN_PLAN.sub("", task.path),
    )


def steps_of_tasks(tasks: Sequence[Task]) -> Iterator[Called]:
    """The calls that were made for a model."""
    calls = [task for task, _ in outcomes_of(tasks) if task.attempts]
    paths = {task.path for task in calls}
    return (step_of(task) for task in calls if not is_by_a_tool(task, paths))


def steps_of_history(history: Sequence[Message], tools: Toolbox) -> Iterator[Step]:
    messages, calls = calls_apart(history[-_MAX_MESSAGES:], tools, native=False)
    for index, message in enumerate(messages):
        if message.role == "user":
            yield Said(message.text)
        for call in calls.get(index, ()):
            if isinstance(args := value_in(call.args), dict):
                result = value_in(call.outcome) if call.state == "done" else None
                yield Called(call.tool, args, result, is_read=call.effect == "read")


def plain_result(value: Any) -> Any:
    """Many tools give JSON as text, whose fields count like any others."""
    return value_in(preview(value, _MAX_VALUE_CHARS)) if isinstance(value, str) else _plain(value)


def _plain(value: Any) -> Any:
    """The value in JSON's types. Of a large one it is the start, so that its size costs no time."""
    is_simple = value is None or isinstance(value, str | int | float)
    return to_json(value) if is_simple else value_in(preview(value, _MAX_VALUE_CHARS))
