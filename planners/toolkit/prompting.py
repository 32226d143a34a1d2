"""What every planner's prompts are built from: examples, and the outcomes of tasks."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from fanjoin.kernel.models.model import Message
from fanjoin.kernel.records import Task
from fanjoin.kernel.run import Run
from fanjoin.kernel.values.convert import count_mark, has_count_mark, to_json, to_text
from fanjoin.kernel.values.previews import fair_share, first_that_fit, preview, quoted_preview, shorten
from fanjoin.kernel.values.quoting import escaped, is_one_line, without_marks


class Example(NamedTuple):
    """A worked question, shown to the model as chat turns. Compiler and ReAct can share the same ones."""

    question: str
    plan: str
    """In the plan language."""
    results: Sequence[Any] = ()
    """What each call of the plan gave, in order."""
    answer: str = ""
    """It is not needed if the plan ends in `finish`."""


# The built-in examples say what they are, so that a model does not take their tools for its own.
IMAGINARY = "(An example, with imaginary tools.) "
EXAMPLES = (
    Example(
        IMAGINARY + "What do the books in order 17 weigh together?",
        '1. sum(weight(book) for book in order(17).books)\n2. finish(f"They weigh {$1} g.")',
        [{"books": ["Emma", "Dune"]}, 340, 520],
    ),
    Example(
        IMAGINARY + "Why were the Shard and the Eiffel Tower built?",
        '1. look_up("the Shard")\n2. look_up("Eiffel Tower")',
        ["Offices and a hotel, opened in 2013.", "The gateway of the 1889 fair."],
        "The Shard for offices and a hotel, and the Eiffel Tower for the fair of 1889.",
    ),
)


_MAX_REMINDER_CHARS = 300
_MAX_CHANGE_CHARS = 1000
_LEAST_ITEM_CHARS = 100
_ITEM_LABEL = re.compile(r"(?<=[;:] )\[(?=\d+\] )")
# How the parts and the results of our prompts begin.
_HEADING = re.compile(
    r"""\A\W{0,8} (?: (?:results?|step|requirement|task|question|(?:new\ )?answers?|calls|feedback|draft
                       |critique|observation)\b[^:]{0,500}:
                   | E?\d{1,9}\ ?= | [^\s(]{1,128}\(.*\)\ ->\  )""",
    re.IGNORECASE | re.VERBOSE,
)
_SLICE_HINT = " (An expression can filter or slice all of ${}.)"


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
    system = paragraphs(prompt, run.instructions)
    return [
        *([Message("system", system)] if system else []),
        *examples,
        *run.earlier_turns(),
        Message("user", paragraphs(*texts)),
    ]


def section(title: str, body: object, limit: int = 8000) -> str:
    """A titled part of a prompt, or nothing if there is nothing to say."""
    return "" if _is_empty(body) else f"{title}:\n{preview(body, limit)}"


def _is_empty(body: object) -> bool:
    return body is None or (isinstance(body, str) and not body)


def data_section(title: str, body: object, limit: int = 8000) -> str:
    """A `section` whose body may come from a tool."""
    return "" if _is_empty(body) else f"{title}:\n{data_line(body, limit)}"


def answer_section(run: Run, title: str, body: object, limit: int = 8000) -> str:
    """A `section` for an answer or a verdict, which can hold a tool's text only if one has been called."""
    return (data_section if run.tasks else section)(title, body, limit)


def data_line(value: object, limit: int) -> str:
    """A value to stand on a line of its own, where it must not pass for a heading or a result either."""
    return _on_one_line(value, limit, _HEADING)


def _on_one_line(value: object, limit: int, poses: re.Pattern[str] | None = None) -> str:
    """Its `preview` if that is harmless, and otherwise JSON."""
    text = preview(value, limit)
    if type(value) is int or (text and is_one_line(text) and not (poses and poses.search(text))):
        return text
    if not isinstance(value, list | tuple | dict) and isinstance(plain := to_json(value), str):
        text = quoted_preview(plain, limit)
    return shorten(escaped(text), limit)


def numbered_list(items: Iterable[object], limit: int = 2000) -> str:
    return "\n".join(f"{number}. {_on_one_line(item, limit)}" for number, item in enumerate(items, 1))


def in_one_sentence(text: str) -> str:
    """For the words of an error, whose layout does not matter."""
    return without_marks(" ".join(text.split()))


def reminder(question: str) -> str:
    """The question, to repeat after results. Without it a small model answers an example's instead."""
    return f"Question: {shorten(question, _MAX_REMINDER_CHARS)}"


def outcomes(
    tasks: Sequence[Task], *, each: int, total: int, quoted: bool = False, sliceable: bool = False
) -> list[str]:
    """Each task's outcome as text for a model. The longest are shortened first.

    Args:
        quoted: Keep a value from posing as further lines.
        sliceable: Where a list is shortened, say that an expression can filter or slice it.
    """
    return _sharing(
        tasks, lambda task, limit: outcome(task, limit, quoted=quoted, sliceable=sliceable), each, total
    )


def outcome(task: Task, limit: int, *, quoted: bool = False, sliceable: bool = False) -> str:
    """One of `outcomes`, in at most `limit` characters."""
    if task.state == "done" and not task.items and task.original_args is None:  # as nearly all are
        text = _ending(task, limit, quoted)
        if not (sliceable and "..." in text):
            return text
    edits = _edits(task)
    room = max(limit - len(edits), limit // 2, 1)
    text = _ending(task, room, quoted)
    if sliceable and has_count_mark(text):
        hint = _SLICE_HINT.format(task.id)
        text = _ending(task, room - len(hint), quoted) + hint if room > 2 * len(hint) else text
    return shorten(edits + text, limit)


def _sharing(tasks: Sequence[Task], write: Callable[[Task, int], str], each: int, total: int) -> list[str]:
    limit = min(each, max(10 * total // max(len(tasks), 1), 1))  # so that many huge values stay cheap
    texts = [write(task, limit) for task in tasks]
    if sum(lengths := list(map(len, texts))) <= total:
        return texts
    share = fair_share(lengths, total)
    return [
        text if len(text) <= share else write(task, share) for task, text in zip(tasks, texts, strict=True)
    ]


def is_edited(task: Task) -> bool:
    return any(map(is_edited, task.items)) if task.items else task.original_args is not None


def _edits(task: Task) -> str:
    if not is_edited(task):
        return ""
    changes = (
        [(f"item {index}: ", item) for index, item in enumerate(task.items)] if task.items else [("", task)]
    )
    said = "; ".join(f"{which}{_changes(each)}" for which, each in changes if each.original_args is not None)
    return f"(approved only with changed arguments: {said}) "


def _changes(task: Task) -> str:
    asked = task.original_args or {}
    changed = {
        name: each
        for name, each in task.args.items()
        if name not in asked or to_text(each) != to_text(asked[name])
    }
    return escaped(preview(changed, _MAX_CHANGE_CHARS))


def _ending(task: Task, limit: int, quoted: bool) -> str:
    if task.state == "done":
        if quoted:
            return _on_one_line(task.value, limit)
        return shorten(without_marks(preview(task.value, limit)), limit)
    cause = f"{task.state}: {in_one_sentence(task.feedback or '')}"
    if not task.items:
        return shorten(cause, limit)
    head = f"{shorten(cause, max(limit // 4, _LEAST_ITEM_CHARS))} (items: "
    return f"{head}{_items(task.items, limit - len(head) - 1, quoted)})"


def _items(items: Sequence[Task], room: int, quoted: bool) -> str:
    """If there is no room for all, those that are done come first: the task's own cause tells of the rest."""

    def write(item: Task, limit: int) -> str:
        text = _ending(item, max(limit, _LEAST_ITEM_CHARS), quoted)
        return _ITEM_LABEL.sub(r"\\u005b", text)

    labels = [f"[{index}] " for index in range(len(items))]
    endings = _sharing(items, write, room, room - sum(len(label) + 2 for label in labels))
    texts = [label + ending for label, ending in zip(labels, endings, strict=True)]
    if len(first_that_fit(texts, room)) < len(texts):
        order = sorted(range(len(items)), key=lambda index: items[index].state != "done")
        texts = first_that_fit(
            (texts[each] for each in order), room - len(count_mark(len(items), len(items)))
        )
        texts.append(count_mark(len(texts), len(items)))
    return "; ".join(texts)
