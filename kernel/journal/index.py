"""A run's entries, sorted by what they are about. No I/O."""

import asyncio
import re
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

from fanjoin.kernel.budget import Budget, caps
from fanjoin.kernel.journal.entries import (
    ApprovalAsked,
    ApprovalDecided,
    BranchChosen,
    CallOpened,
    Entry,
    Rebudgeted,
    ReplyEntry,
    RunEnded,
    RunStarted,
    TaskEntry,
    TimedOut,
    Waited,
    load_all,
)
from fanjoin.kernel.journal.store import JournalError
from fanjoin.kernel.records import ModelCall, Pending, Usage, has_cause, total_usage

_CHARS_PER_TURN, _ENTRIES_PER_TURN = 200_000, 1000

_NAME = re.compile(r"(?::[0-9a-f]+(?:\.\d+)?|/round\d+)(?=/|\Z)")


class Chunk(NamedTuple):
    """A piece of a reply, with its place among all the run's entries."""

    order: int
    entry: ReplyEntry


@dataclass(eq=False, repr=False)
class PathHistory:
    """All that is known of one path."""

    last: Entry
    order: int
    attempts: list[list[Chunk]] = field(default_factory=list)
    """The attempts at a reply, as far as its reader had them."""
    asked: list[ApprovalAsked] = field(default_factory=list)
    choices: list[int] = field(default_factory=list)
    called: TaskEntry | None = None
    starts: int = 0
    """How often its call was about to start."""

    @property
    def call(self) -> ModelCall:
        return self.attempts[-1][-1].entry.call


@dataclass(eq=False, slots=True)
class NamedCall:
    """A recorded model call, plan, single task, nested planner, `map` or step."""

    path: str
    time: float
    """When it was made."""
    is_model: bool
    opened: CallOpened | None = None
    """Format 1 has none."""
    is_optional: bool = True
    is_void: bool = False
    """Whether it may answer only the very same request, as when it was made under a budget since raised."""
    has_outcome: bool = False
    last_time: float = 0
    """When the last thing happened in it."""


class JournalIndex:
    """A stored run, as a replay needs it: its settings, its decisions and the history of each path."""

    def __init__(self, run_id: str, lines: Sequence[str], budget: Budget | None = None) -> None:
        """If a `budget` changes the run's caps, what the old ones refused is forgotten."""
        for _ in self._read(run_id, lines, budget):
            pass

    @classmethod
    async def load(cls, run_id: str, lines: Sequence[str], budget: Budget | None = None) -> Self:
        """The same, but other runs go on while a long journal is read."""
        index = cls.__new__(cls)
        for _ in index._read(run_id, lines, budget):
            await asyncio.sleep(0)
        return index

    def _read(self, run_id: str, lines: Sequence[str], budget: Budget | None) -> Iterator[None]:
        """It yields where the event loop should have a turn."""
        entries, chars = [], 0
        for line, entry in zip(lines, load_all(run_id, lines), strict=True):
            entries.append(entry)
            if (chars := chars + len(line)) > _CHARS_PER_TURN:
                chars = 0
                yield
        if not entries or not isinstance(entries[0], RunStarted):
            raise JournalError(f"the journal of run {run_id!r} is damaged: its first entry is missing")
        started = next(each for each in reversed(entries) if isinstance(each, RunStarted))
        stored_caps = next(
            each.caps for each in reversed(entries) if isinstance(each, RunStarted | Rebudgeted)
        )
        self.started, self.caps = started, caps(budget, stored_caps)
        self.is_rebudgeted = rebudgeted = self.caps != stored_caps
        self.seconds = max(entry.time for entry in entries)
        self.ended = entries[-1] if isinstance(entries[-1], RunEnded) else None
        self.is_over = self.ended is not None and self.ended.status in (
            ("finished",) if rebudgeted else ("finished", "exhausted")
        )
        self.has_lost_values = any('{"$":"lost"' in line for line in lines)
        self.decisions: dict[str, bool | str] = {}
        self.edits: dict[str, dict[str, Any]] = {}
        self.named: dict[str, NamedCall] = {}
        self.asked: dict[str, Pending] = {}
        self.histories: dict[str, PathHistory] = {}
        self._decided_at: dict[str, float] = {}
        self._waits: list[Waited] = []
        if rebudgeted and not self.is_over:
            entries.append(Rebudgeted(caps=self.caps))
        for order, entry in enumerate(_standing(entries, self.ended if self.is_over else None)):
            self._sort(entry, order)
            if (order + 1) % _ENTRIES_PER_TURN == 0:
                yield
        self._paths = sorted(self.histories)
        raised_at = max((at for at, each in enumerate(entries) if isinstance(each, Rebudgeted)), default=0)
        for entry in entries[:raised_at]:
            if entry.refusals and entry.refusals[-1] and (call := self.named.get(entry.path)):
                call.is_void |= isinstance(entry, CallOpened) or call.opened is None

    def under(self, path: str) -> list[str]:
        return self._paths[bisect_left(self._paths, f"{path}/") : bisect_left(self._paths, f"{path}0")]

    def delay_before(self, opened: CallOpened) -> float:
        """At most how long its planner's own code had run before it made this call."""
        if previous := self.named.get(opened.after):
            return self.named[opened.path].time - previous.last_time
        around = self.named_around(opened.path)[:-1]
        return self.named[opened.path].time - (self.named[around[-1]].time if around else 0)

    def last_attempt(self, path: str) -> int:
        """The number of the last attempt of a tool that made any call through its `ctx.run`."""
        tries = (re.match(r"/try(\d+)/", each[len(path) :]) for each in self.under(path))
        return max((int(each[1]) for each in tries if each), default=1)

    def spent_under(self, path: str, *, whole_run: bool) -> tuple[float, int, Usage]:
        """Seconds, tool calls and the use of models."""
        histories = [self.histories[each] for each in self.under(path)]
        calls = [each.call for each in histories if each.attempts]
        tasks = [each.called.task for each in histories if each.called]
        starts = [call.ready for call in calls] + [task.planned for task in tasks]
        since = 0 if whole_run else min(starts, default=0)
        until = self.seconds if whole_run else max((each.last.time for each in histories), default=0)
        waited = sum(each.seconds for each in self._waits if since < each.time <= until)
        if not whole_run:  # its clock also stood still while others worked
            for asked in (each for history in histories for each in history.asked):
                waited += min(self._decided_at.get(asked.pending.id, until), until) - asked.time
        return (
            max(until - since - waited, 0),
            sum(task.attempts > 0 for task in tasks),
            total_usage([call.usage for call in calls if call.started is not None]),
        )

    def _sort(self, entry: Entry, order: int) -> None:
        match entry:
            case ApprovalDecided():
                self.decisions[entry.id], self._decided_at[entry.id] = entry.verdict, entry.time
                self.edits |= {entry.id: entry.args} if entry.args else {}
            case Waited():
                self._waits.append(entry)
        if entry.path:
            self._sort_under_names(entry)
        if not entry.path or isinstance(entry, CallOpened):
            return
        history = self.histories.setdefault(entry.path, PathHistory(entry, order))
        history.last, history.order = entry, order
        match entry:
            case ReplyEntry():
                if entry.afresh or not history.attempts:
                    history.attempts.append([])
                history.attempts[-1].append(Chunk(order, entry))
            case TaskEntry():
                history.called = entry
                history.starts += entry.task.state == "pending"
            case ApprovalAsked():
                history.asked.append(entry)
                self.asked[entry.pending.id] = entry.pending
            case BranchChosen():
                history.choices.append(entry.index)

    def _sort_under_names(self, entry: Entry) -> None:
        if isinstance(entry, CallOpened):
            call = self.named.setdefault(entry.path, NamedCall(entry.path, entry.time, entry.is_model))
            call.opened, call.is_optional = entry, call.is_optional and entry.optional
            call.last_time = call.last_time or entry.time
            return
        began = entry.call.ready if isinstance(entry, ReplyEntry) else entry.time
        began = entry.task.planned if isinstance(entry, TaskEntry) else began
        for path in self.named_around(entry.path):
            is_model = isinstance(entry, ReplyEntry) and path == entry.path
            call = self.named.get(path) or self.named.setdefault(path, NamedCall(path, began, is_model))
            call.time = call.time if call.opened else min(call.time, began)
            call.has_outcome |= not isinstance(entry, ReplyEntry) or bool(entry.parts)
            call.is_optional, call.last_time = call.is_optional and entry.optional, entry.time

    def named_around(self, path: str) -> list[str]:
        return [path[: found.end()] for found in _NAME.finditer(path)]


def _standing(entries: list[Entry], final: Entry | None) -> list[Entry]:
    """The entries that bind a replay. What only led up to a failure does not, or it would fail again."""
    kept: list[Entry] = []
    for entry in entries:
        if isinstance(entry, Rebudgeted):
            kept = [again for each in kept if (again := _without_refusal(each))]
        elif isinstance(entry, RunEnded) and entry.status in ("failed", "exhausted") and entry is not final:
            _reopen_last(kept, entry.cause)
        kept.append(entry)
    return kept


def _without_refusal(entry: Entry) -> Entry | None:
    if not (entry.refusals and entry.refusals[-1]):
        return entry
    return _reopened(replace(entry, refusals=(), optional=True))


def _reopen_last(entries: list[Entry], cause: str | None) -> None:
    """From the last progress on, or from the `cause` if a sibling made progress after that."""
    start = next((at + 1 for at in reversed(range(len(entries))) if _is_progress(entries[at])), 0)
    start = min(start, next((at for at in reversed(range(len(entries))) if entries[at].path == cause), start))
    entries[start:] = [
        replace(again, optional=True) for each in entries[start:] if (again := _reopened(each))
    ]


def _is_progress(entry: Entry) -> bool:
    match entry:
        case ReplyEntry():
            return entry.ending == "done" and not entry.refusals
        case TaskEntry(task=task):
            return task.state in ("pending", "done")
    return not isinstance(entry, BranchChosen | CallOpened | TimedOut | Waited)


def _reopened(entry: Entry) -> Entry | None:
    """The entry without a failure that need not happen again. A tool's own outcome always stands."""
    match entry:
        case ReplyEntry() if entry.ending != "done":
            return replace(entry, ending=None, optional=True) if entry.call.started is not None else None
        case TaskEntry(task=task) if task.state not in ("pending", "done") and not has_cause(task, "denied"):
            return entry if task.attempts and not entry.runs_planner else None
        case BranchChosen() | TimedOut():
            return None
    return entry
