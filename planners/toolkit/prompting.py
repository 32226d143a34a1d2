"""What every planner's prompts are built from: examples, and the outcomes of tasks."""

import json
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from fanjoin.kernel.models.model import Message
from fanjoin.kernel.records import Task
from fanjoin.kernel.run import Run
from fanjoin.kernel.values.convert import preview, shorten, to_text
from fanjoin.planners.toolkit.history import earlier_turns


class Example(NamedTuple):
    """A worked question, shown to the model as chat turns. Compiler and ReAct can share the same ones."""

    question: str
    plan: str
    """In the plan language."""
    results: Sequence[Any] = ()
    """What each task of the plan gave, in order."""
    answer: str = ""


# The built-in examples say what they are, so that a model does not take their tools for its own.
IMAGINARY = "(An example, with imaginary tools.) "
COMPARISON = Example(
    IMAGINARY + "Which is taller, the Shard or the Eiffel Tower?",
    '1. height("the Shard")\n2. height("Eiffel Tower")\n3. join()',
    [310, 330],
    "The Eiffel Tower, at 330 m against 310 m.",
)


_MAX_REMINDER_CHARS = 300
_MAX_CHANGE_CHARS = 1000


def read_examples(examples: Iterable[Sequence[Any]]) -> tuple[Example, ...]:
    read = []
    for each in examples:
        match each:
            case [str(question), str(plan)]:
                read.append(Example(question, plan))
            case [str(question), str(plan), [*results], str(answer)]:
                read.append(Example(question, plan, tuple(results), answer))
            case _:
                raise TypeError(f"an example must be Example(question, plan, results, answer), not {each!r}")
    return tuple(read)


def paragraphs(*texts: str) -> str:
    return "\n\n".join(text for text in texts if text)


def conversation(run: Run, prompt: str, *texts: str, examples: Iterable[Message] = ()) -> list[Message]:
    """A role's prompt with the run's instructions, its examples, the history, and what the role is given."""
    return [
        Message("system", paragraphs(prompt, run.instructions)),
        *examples,
        *earlier_turns(run),
        Message("user", paragraphs(*texts)),
    ]


def section(title: str, body: object, limit: int = 8000) -> str:
    """A titled part of a prompt, or nothing if there is nothing to say."""
    return "" if body is None or (isinstance(body, str) and not body) else f"{title}:\n{preview(body, limit)}"


def numbered_list(items: Iterable[object], limit: int = 2000) -> str:
    return "\n".join(f"{number}. {preview(item, limit)}" for number, item in enumerate(items, 1))


def reminder(question: str) -> str:
    """The question, to repeat after results. Without it a small model answers an example's instead."""
    return f"Question: {shorten(question, _MAX_REMINDER_CHARS)}"


def outcomes(tasks: Sequence[Task], *, each: int, total: int, quoted: bool = False) -> list[str]:
    """Each task's outcome as text for a model. `quoted` keeps a value from posing as further lines."""
    limit = min(each, max(10 * total // max(len(tasks), 1), 1))  # so that many huge values stay cheap
    return fit([_outcome(task, limit, quoted) for task in tasks], each=each, total=total)


def is_edited(task: Task) -> bool:
    return any(map(is_edited, task.items)) if task.items else task.original_args is not None


def _outcome(task: Task, limit: int, quoted: bool) -> str:
    ending = _ending(task, limit, quoted)
    if not is_edited(task):
        return ending
    changes = (
        [(f"item {index}: ", item) for index, item in enumerate(task.items)] if task.items else [("", task)]
    )
    said = "; ".join(f"{which}{_changes(each)}" for which, each in changes if each.original_args is not None)
    return f"(approved only with changed arguments: {said}) {ending}"


def _changes(task: Task) -> str:
    asked = task.original_args or {}
    changed = {
        name: each
        for name, each in task.args.items()
        if name not in asked or to_text(each) != to_text(asked[name])
    }
    return preview(changed, _MAX_CHANGE_CHARS)


def _ending(task: Task, limit: int, quoted: bool) -> str:
    if task.state == "done":
        text = preview(task.value, limit)
        return json.dumps(text, ensure_ascii=False) if quoted and ("\n" in text or not text) else text
    share = max(limit // max(len(task.items), 1), 100)
    items = "; ".join(f"[{index}] {_ending(item, share, quoted)}" for index, item in enumerate(task.items))
    return f"{task.state}: {' '.join((task.feedback or '').split())}" + (
        f" (items: {items})" if items else ""
    )


def fit(texts: list[str], *, each: int, total: int) -> list[str]:
    """Shorten the longest texts until none is over `each`, and all together are not over `total`."""
    limit, room = each, total
    for done, length in enumerate(sorted(min(len(text), each) for text in texts)):
        share = room // (len(texts) - done)
        if length > share:
            limit = max(share, 1)
            break
        room -= length
    return [shorten(text, limit) for text in texts]
