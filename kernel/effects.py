"""The rules that keep a side effect from happening too early, or twice."""

from collections.abc import Hashable, Iterable
from typing import Any

from fanjoin.dispatch.concurrency import Notifier
from fanjoin.kernel.errors import Rejected
from fanjoin.kernel.records import Task
from fanjoin.kernel.values.convert import digest, preview
from fanjoin.kernel.values.fingerprint import fingerprint


class WriteGate:
    """Holds back the writes of a plan, and of plans within it, until the plan has proved sound."""

    def __init__(self) -> None:
        self.plan_ended = False
        self.objection: str | None = None
        self.held: set[Any] = set()
        """The tasks that cannot end before the plan does."""
        self.watcher: Notifier | None = None
        """Rung when a task is held, in case the plan's author is waiting for that task."""
        self._checks = 0
        self._changed = Notifier()

    def object(self, objection: str) -> None:
        self.objection = self.objection or objection

    def end_plan(self) -> None:
        self.plan_ended = True
        self._changed.notify_all()

    def __enter__(self) -> None:
        """A task is being checked. It may yet be rejected, so writes wait for the verdict."""
        self._checks += 1

    def __exit__(self, *_: Any) -> None:
        self._checks -= 1
        self._changed.notify_all()

    async def wait(self, task: Hashable) -> None:
        if not self.plan_ended:
            self.held.add(task)
            if self.watcher is not None:
                self.watcher.notify_all()
        while not self.plan_ended or self._checks:
            await self._changed.wait()


def first_objection(gates: Iterable[WriteGate]) -> str | None:
    return next((gate.objection for gate in gates if gate.objection), None)


class WriteLog:
    """The writes that a run has started, and the calls that were denied.

    One plan may repeat a write on purpose; a later plan may not.
    """

    def __init__(self) -> None:
        self._started: dict[bytes | str, list[tuple[WriteGate, Task]]] = {}
        self.denied: dict[bytes | str, Task] = {}
        self.by_written_form = False
        """Whether calls are compared as they are written out, since a journal has lost some arguments."""

    def deny(self, task: Task) -> None:
        self.denied[self._key(task.tool, task.args)] = task

    def refuse_denied(self, tool: str, args: dict[str, Any]) -> None:
        if self.denied and self._key(tool, args) in self.denied:
            raise Rejected("not asked again: approval for the same call was denied")

    def refuse_repeat(self, tool: str, args: dict[str, Any], plan: WriteGate) -> None:
        for earlier_plan, earlier in self._started.get(self._key(tool, args), ()):
            if earlier_plan is plan or earlier.state == "failed":
                continue
            if earlier.state == "done":
                outcome = f"is done, and gave: {preview(earlier.value, 1000)}"
            else:
                outcome = "was started, and its outcome is unknown"
            raise Rejected(f"not repeated: the same write (task {earlier.id}) {outcome}")

    def record(self, task: Task, plan: WriteGate) -> None:
        self._started.setdefault(self._key(task.tool, task.args), []).append((plan, task))

    def _key(self, tool: str, args: dict[str, Any]) -> bytes | str:
        return digest([tool, args]) if self.by_written_form else fingerprint([tool, args])
