"""The rules for effects: a write happens neither too early nor twice, and identical reads happen once."""

from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass
from itertools import chain
from operator import length_hint
from typing import Any

from fanjoin.dispatch.concurrency import Notifier
from fanjoin.kernel.errors import TaskEnded
from fanjoin.kernel.records import Task
from fanjoin.kernel.tools.arguments import Identity, without
from fanjoin.kernel.values.convert import digest
from fanjoin.kernel.values.fingerprint import fingerprint, fingerprints
from fanjoin.kernel.values.large import is_large
from fanjoin.kernel.values.previews import preview

_Key = tuple[str, bool, bytes] | str
"""A tool, whether the arguments are as they were written, and their fingerprint; or else a digest."""


class WriteGate:
    """The gate that holds back the writes of a plan, and of plans within it, until it has proved sound."""

    def __init__(self) -> None:
        self.plan_ended = False
        self.blocked_by: str | None = None
        """What made the plan unsound, if anything has."""
        self.held: set[Any] = set()
        """The tasks that cannot end before the plan does."""
        self.watcher: Notifier | None = None
        """Notified when a task is held, in case the planner is waiting for that very task."""
        self._checks = 0
        self._changed = Notifier()

    def block(self, reason: str) -> None:
        self.blocked_by = self.blocked_by or reason

    def end_plan(self) -> None:
        self.plan_ended = True
        self._changed.notify_all()

    def __enter__(self) -> None:
        """A task is being checked. It may yet be rejected, so writes wait until that is known."""
        self._checks += 1

    def __exit__(self, *_: Any) -> None:
        self._checks -= 1
        if self.plan_ended and not self._checks:
            self._changed.notify_all()

    async def wait(self, task: object) -> None:
        if not self.plan_ended:
            self.held.add(task)
            if self.watcher is not None:
                self.watcher.notify_all()
        while not self.plan_ended or self._checks:
            await self._changed.wait()


class WriteLog:
    """The writes that a run has started, and the calls that were denied or are otherwise barred.

    One plan may repeat a write on purpose; a later plan may not. A plan is known here by its gate. Calls are
    the same if they were written alike, or if their arguments are equal, with or without their defaults.
    """

    def __init__(self) -> None:
        self._started: dict[_Key, dict[WriteGate, list[Task]]] = {}
        self._plans: set[WriteGate] = set()
        self.barred: dict[_Key, Task] = {}
        self.has_lost_values = False
        """Whether a journal has lost some arguments, which can then be compared only as they are shown."""
        self._has_digests = self._has_orphans = False

    def bar(self, task: Task, call: Identity) -> None:
        self.barred |= dict.fromkeys(self._keys(call), task)

    def refuse_barred(self, call: Identity) -> None:
        for earlier in filter(None, map(self.barred.get, self._keys_to_find(call)) if self.barred else ()):
            if earlier.cause == "denied":
                raise TaskEnded(
                    "rejected", "repeat", "not asked again: approval for the same call was denied"
                )
            raise TaskEnded("rejected", "repeat", f"not repeated: the same call {_outcome(earlier)}")

    def refuse_repeat(self, call: Identity, plan: WriteGate) -> None:
        if self._plans <= {plan}:  # no other plan has written, so the arguments need not be read
            return
        for key in self._keys_to_find(call):
            others = (tasks for other, tasks in self._started.get(key, {}).items() if other is not plan)
            for earlier in chain.from_iterable(others):
                if earlier.cause != "tool_error":
                    error = f"not repeated: the same write (task {earlier.id}) {_outcome(earlier)}"
                    raise TaskEnded("rejected", "repeat", error)

    def record(self, task: Task, call: Identity, plan: WriteGate, *, is_orphan: bool = False) -> None:
        """A write `is_orphan` if a deploy has renamed its tool or parameters. Its values alone then count."""
        keys = [*self._keys(call), *([_values_key(call)] if is_orphan else ())]
        if task.original_args is not None:  # it stands both for what was asked and for what was approved
            keys += self._keys(Identity(task.tool, task.args, call.defaults))
        self._has_orphans |= is_orphan
        self._plans.add(plan)
        for key in keys:
            self._started.setdefault(key, {}).setdefault(plan, []).append(task)

    def _keys(self, call: Identity) -> list[_Key]:
        forms = [call.args, *([without(call.args, call.defaults)] if call.defaults else ())]
        keys: list[_Key] = [digest([call.tool, each]) for each in forms] if self.has_lost_values else []
        written = call.written
        if isinstance(written, str):
            self._has_digests = True
            keys.append(f"{call.tool} {written}")
        differs = isinstance(written, Mapping) and not _is_unchanged(written, call.args)
        found = fingerprints([*forms, *([written] if differs else ())])
        return [*((call.tool, at == len(forms), each) for at, each in enumerate(found)), *keys]

    def _keys_to_find(self, call: Identity) -> list[_Key]:
        keys = self._keys(call)
        if self._has_digests and isinstance(call.written, dict):
            keys.append(f"{call.tool} {digest(call.written)}")
        return [*keys, _values_key(call)] if self._has_orphans else keys


def is_barred(task: Task) -> bool:
    """Whether the same call may not be made again in the run, even though it is no write."""
    return not task.items and (task.cause == "denied" or (task.state == "unknown" and task.effect == "once"))


def _is_unchanged(written: Mapping[str, Any], args: dict[str, Any]) -> bool:
    return len(written) == len(args) and all(written.get(name) is each for name, each in args.items())


def _values_key(call: Identity) -> _Key:
    return digest(sorted(map(digest, without(call.args, call.defaults).values())))


def _outcome(write: Task) -> str:
    if write.state == "done":
        return f"is done, and gave: {preview(write.value, 1000)}"
    if write.state == "failed":
        return "failed after it had started, and may have taken effect"
    return "was started, and its outcome is unknown"


@dataclass(eq=False, slots=True)
class _Read:
    """A read in flight, which identical ones may wait for."""

    task: Task
    budget: object
    ended: Notifier | None = None


class SharedReads:
    """The reads that a run has in flight. Identical ones share one execution."""

    def __init__(self) -> None:
        self._in_flight: dict[tuple[object, object], _Read] = {}
        self._writes = 0

    def __enter__(self) -> None:
        """A write is under way. No read that began before its end may answer for a later one."""
        self._writes += 1
        self._in_flight.clear()

    def __exit__(self, *_: object) -> None:
        self._writes -= 1

    async def share(
        self,
        tool: object,
        task: Task,
        call: Callable[[], Awaitable[Any]],
        *,
        budget: object,
        enclosing: Iterable[Task],
        start: Callable[[], None],
    ) -> Any:
        """Give the value of an identical read or raise its `TaskEnded`. If there is none, make the `call`.

        Args:
            enclosing: The tasks that wait for this one, so that it must not wait for them.
            start: Called if it joins a read that has started.
        """
        key = (tool, _read_key(task.args))
        while (read := self._in_flight.get(key)) and _can_follow(task, read.task, enclosing):
            if read.task.started is not None and task.started is None:
                start()
            read.ended = read.ended or Notifier()
            await read.ended.wait()
            # A cancellation, a refusal, or a failure under another budget was not meant for this task.
            if read.task.state == "done" or (read.task.state == "failed" and read.budget is budget):
                task.started = read.task.started if task.started is None else task.started
                if read.task.state == "failed":
                    raise TaskEnded.like(read.task)
                return read.task.value
        own = _Read(task, budget)
        if not self._writes:
            self._in_flight[key] = own
        try:
            return await call()
        finally:
            if own.ended is not None:
                own.ended.notify_all()
            if self._in_flight.get(key) is own:
                del self._in_flight[key]


def _read_key(args: dict[str, Any]) -> object:
    """Of a large argument only the length counts here. `_can_follow` compares the rest, if it matters."""
    if not is_large(args):
        return fingerprint(args)
    return frozenset(
        (name, each if type(each) is str else length_hint(each) if is_large(each) else fingerprint(each))
        for name, each in args.items()
    )


def _can_follow(task: Task, leader: Task, enclosing: Iterable[Task]) -> bool:
    return not any(leader is each for each in enclosing) and have_equal_arguments(task, leader)


def have_equal_arguments(task: Task, other: Task) -> bool:
    """Equal fingerprints are not enough, since they pass over private attributes."""
    try:
        return task.args == other.args
    except Exception:
        return False
