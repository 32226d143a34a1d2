"""How a task is named, on a page and in a terminal."""

from fanjoin.kernel.prefetch.showing import is_shown
from fanjoin.kernel.records import GuessedRead, ModelCall, Task, is_expression
from fanjoin.kernel.values.previews import preview

NOT_TAKEN = "not taken"
UNUSED = "unused"


def source_of(task: Task) -> str | None:
    """The text of an expression. A tool of the same name has an effect, and its arguments are no source."""
    source = task.args.get("source") if is_expression(task) else None
    return source if isinstance(source, str) else None


def number_of(task: Task, index: int | None) -> str:
    """An item goes by its `index` in its line, as it does in errors. No plan numbered a guess."""
    if isinstance(task, GuessedRead):
        return "guess:"
    if is_shown(task):
        return "shown:"
    return f"{task.id}." if index is None else f"[{index}]"


def as_written(task: Task, limit: int) -> str:
    if (source := source_of(task)) is not None:
        return preview(source, limit)
    return f"{task.tool}({preview(list(task.args.values()), limit)[1:].removesuffix(']')})"


def state_of(record: Task | ModelCall) -> str:
    """A false condition is no fault, so it does not read as "skipped". Nor is a guess that went wrong."""
    if isinstance(record, GuessedRead) and record.used_by is None:
        return UNUSED
    return NOT_TAKEN if isinstance(record, Task) and record.cause == "not_taken" else record.state
