"""How a planner that works in rounds gives up."""

from collections.abc import Awaitable, Iterable

from fanjoin.kernel.errors import Exhausted, RunError
from fanjoin.kernel.records import Task
from fanjoin.kernel.values.fingerprint import fingerprints

MAX_REPEATS = 3

LAST_CALL = "No more tools can run: {reason}. Give the best answer that you can from what you have."


class RepeatWatch:
    """A watch for a model that asks the same and learns the same, round after round."""

    def __init__(self, unit: str) -> None:
        self._unit = unit
        self._first: list[Task] | None = None
        self._last: list[bytes] | None = None
        self._repeats = 0

    def check(self, tasks: Iterable[Task]) -> str | None:
        """Take the next round, and give a reason if it is time to stop."""
        if self._first is None:  # most runs have one round, which is then never read
            self._first, self._repeats = list(tasks), 1
            return None
        last, this = _prints(self._first) if self._last is None else self._last, _prints(tasks)
        self._repeats = self._repeats + 1 if this == last else 1
        self._last = this
        if self._repeats < MAX_REPEATS:
            return None
        what = (
            "repeated the same calls with the same results" if this else "had no answer and no call that runs"
        )
        return f"{MAX_REPEATS} {self._unit} in a row {what}"


async def give_up(reason: str, last_call: Awaitable[str]) -> Exhausted:
    """The error to raise, with what one last model call makes of the results, if the budget allows one."""
    try:
        return Exhausted(reason, partial=await last_call or None)
    except RunError:
        return Exhausted(reason)


def _prints(tasks: Iterable[Task]) -> list[bytes]:
    return sorted(fingerprints(map(_gist, tasks)))


def _gist(task: Task) -> object:
    # The arguments and causes of a task that never ran name other tasks, whose numbers change every round.
    if task.ready is None and task.state == "skipped":
        return task.tool
    return [task.tool, task.args, task.state, task.value, task.error if task.state == "failed" else None]
