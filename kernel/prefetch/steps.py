"""A conversation as the predictor reads it, from tasks and from earlier turns."""

import re
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

from fanjoin.kernel.conversation.recording import is_by_a_tool, outcomes_of
from fanjoin.kernel.conversation.showing import calls_apart, value_in
from fanjoin.kernel.models.model import Message
from fanjoin.kernel.prediction.fields import MAX_FIELDS, MAX_ITEMS
from fanjoin.kernel.prediction.steps import Called, Said, Step
from fanjoin.kernel.prefetch.showing import is_shown
from fanjoin.kernel.records import Task
from fanjoin.kernel.tools.tool import Toolbox
from fanjoin.kernel.values.convert import Style, to_json, to_text
from fanjoin.kernel.values.foreign import Rows
from fanjoin.kernel.values.previews import preview

_MAX_MESSAGES = 200
_LAZILY = Style(keeps=(Rows,))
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
    return (step_of(task) for task, _ in outcomes_of(tasks) if task.attempts and not is_by_a_tool(task.path))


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
    """The value in JSON's types, with only the parts that the predictor reads, so size costs no time."""
    top, room = [value], MAX_FIELDS
    places: list[tuple[Any, Any]] = [(top, 0)]
    for holder, key in places:
        part = (
            holder[key] if type(holder[key]) in (dict, list, tuple) else to_json(holder[key], style=_LAZILY)
        )
        most = min(room, MAX_ITEMS) + 1 if room > 0 else 0  # one more, so that no item passes for the last
        if isinstance(part, dict):
            part = {to_text(name): each for name, each in islice(part.items(), most)}
            places += [(part, name) for name in part]
        elif isinstance(part, list | tuple | Rows):
            part = list(part[:most])
            places += [(part, index) for index in range(len(part))]
        room -= min(len(part), MAX_ITEMS) if isinstance(part, dict | list) else 0
        holder[key] = part
    return top[0]
