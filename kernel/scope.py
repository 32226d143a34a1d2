"""The state behind a `Run`: where it stands in the tree of calls, and what it inherits there."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import AbstractAsyncContextManager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any, NamedTuple, Protocol

from fanjoin.dispatch.batch.pacing import Place
from fanjoin.dispatch.concurrency import Nursery
from fanjoin.dispatch.deadline import Deadline
from fanjoin.dispatch.limits.caller import Caller, QueueOwner
from fanjoin.dispatch.limits.limits import Limits
from fanjoin.kernel.conversation.attachments import Attachments
from fanjoin.kernel.effects import SharedReads, WriteGate, WriteLog
from fanjoin.kernel.hooks import Hooks
from fanjoin.kernel.journal.entries import CallOpened, Entry
from fanjoin.kernel.journal.writer import JournalWriter, Recordable
from fanjoin.kernel.ledger import Ledger
from fanjoin.kernel.models.model import Message, Model, Request
from fanjoin.kernel.pausing.approvals import Approvals
from fanjoin.kernel.pausing.control import RunControl
from fanjoin.kernel.pausing.idle import IdleTracker
from fanjoin.kernel.pausing.supervisor import Supervisor
from fanjoin.kernel.records import GuessedRead, Task
from fanjoin.kernel.tools.parameters import ContextParameter
from fanjoin.kernel.tools.tool import AnyTool, Toolbox
from fanjoin.kernel.trace.recorder import ROOT, Position, Recorder
from fanjoin.kernel.values.convert import digest


@dataclass(slots=True, kw_only=True, eq=False, repr=False)
class Services:
    """What every scope of one run has in common."""

    recorder: Recorder
    writer: JournalWriter
    idle: IdleTracker
    control: RunControl
    approvals: Approvals
    supervisor: Supervisor
    hooks: Hooks
    attachments: Attachments
    namer: "Namer"
    owner: QueueOwner
    """Stands for the run in the queues of quotas, which runs share fairly."""
    limits: Limits | None
    """A further quota for the run's model calls."""
    place: Place | None
    """If the run is one of a batch."""
    context: Any
    max_reply_chars: int
    adopt_model: Callable[[Model], None]
    """Tells the kernel of a model that it must close."""
    tool_context: "Callable[[Scope, Task], ContextParameter]"
    """Makes the `ToolContext` of a task, whose `run` works in the given scope."""
    writes: WriteLog = field(default_factory=WriteLog)
    reads: SharedReads = field(default_factory=SharedReads)
    guesses: "Guessing | None" = None


class Guessing(Protocol):
    """The guesses of a run that has a prefetcher, as its calls see them."""

    async def take_over(self, tool: AnyTool, task: Task, start: Callable[[], None]) -> GuessedRead | None:
        """Wait for the guess of this very call, and give it if there is one and it succeeds."""

    async def show(self, scope: "Scope", request: Request) -> Request:
        """The request with the reads that its model is shown unasked."""


class CallKind(NamedTuple):
    """What sort of call is being named. `name` stands in its path, and for a model call is its purpose."""

    name: str
    is_model: bool = False
    label: str = ""
    """The name of a nested planner, or of a mapped function."""
    inputs: tuple[str, ...] = ()
    """The digests of its question or its items, if the run may have to be resumed."""


ROUND, CALL, SOLVE, MAP, STEP = map(CallKind, ("round", "call", "solve", "map", "step"))


class EnclosingTask(Protocol):
    """A task as the scopes within it see it."""

    task: Task

    @property
    def gate(self) -> WriteGate:
        """The gate of its plan."""

    def unblocks(self) -> int:
        """How many tasks of its plan wait for it."""

    async def turn_to_write(self) -> None:
        """Wait until its plan has ended and the writes before it are done, or raise `TaskEnded`."""


@dataclass(slots=True, kw_only=True, eq=False, repr=False)
class Scope:
    """A place in the tree of a run's calls. Each planner, branch and tool with a `ToolContext` has one."""

    services: Services
    nursery: Nursery
    ledger: Ledger
    model: Model
    tools: Toolbox
    instructions: str
    history: tuple[Message, ...]
    output: Any
    temperature: float | None = None
    logprobs: bool = False
    path: str = ROOT
    position: Position = ()
    depth: int = 0
    """How many planners are around this one."""
    in_tool: bool = False
    """Whether a user's tool is around it. Unlike a planner, that need not do the same if it runs again."""
    answer_start: int | None = 0
    """Where its planner's answer begins in the run's streamed answer, or `None` if it is no part of that."""
    deadlines: tuple[Deadline, ...] = ()
    """Those of the nested planners and tools around it. They pause while a call from here awaits approval."""
    enclosing: tuple[EnclosingTask, ...] = ()
    """The tasks around it, outermost first."""
    own_task: asyncio.Task[Any] | None = None
    """The asyncio task that runs its planner, branch or tool."""
    write_lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    waiting: Callable[[], AbstractAsyncContextManager[None]] = nullcontext
    """Entered around each wait for children. In a tool's scope, it frees the tool's permit."""

    partial: Any = field(init=False, default=None)
    task_ids: Iterator[int] = field(init=False, default_factory=lambda: count(1))
    _children: int = field(init=False, default=0)
    _counts: dict[str, int] = field(init=False, default_factory=dict)

    def child(self, path: str, position: Position, **changes: Any) -> "Scope":
        not_inherited: dict[str, Any] = {"waiting": nullcontext, "answer_start": None, "own_task": None}
        return replace(self, path=path, position=position, **not_inherited | changes)

    def caller(self, *task: EnclosingTask) -> Caller:
        """Who asks a quota from here. What waits for an enclosing task waits for the calls within it."""
        tasks = (*task, *self.enclosing)
        place = self.services.place
        deadline = self.ledger.ends_at if place is None or place.has_begun else math.inf
        return Caller(self.services.owner, deadline, lambda: sum(each.unblocks() for each in tasks))

    def record(self, entry: Entry) -> None:
        """Write to the journal what has happened here."""
        self.services.writer.write(self.stamped(entry))

    def record_later(self, subject: Recordable) -> None:
        """Like `record`. Most runs have no journal and never pause, so their entries need never be made."""
        if self.services.writer.dumps_at_once or self.in_tool or self.ledger.refusals():
            self.record(subject.entry())
        else:
            self.services.writer.defer(subject)

    def stamped(self, entry: Entry) -> Entry:
        entry.refusals = self.ledger.refusals()
        entry.optional |= self.in_tool
        return entry

    def next_position(self) -> Position:
        self._children += 1
        return (*self.position, self._children - 1)

    def position_before_next(self) -> Position:
        """A place for what a replay does not do again, and that so must not move what follows it."""
        return (*self.position, self._children - 0.5)

    def path_for(self, kind: CallKind, request: object) -> str:
        """The path of a call that is known by what it asks for."""
        namer = self.services.namer
        return namer.name(self, kind, namer.request_digest(request))

    def find_path(self, kind: CallKind, request: object) -> Awaitable[str]:
        """The path of a call that is known by its place, since a deploy may change what it asks for."""
        namer = self.services.namer
        return namer.find(self, kind, namer.request_digest(request))

    def nested(self, kind: CallKind, label: str, inputs: Iterable[object]) -> CallKind:
        digests = [digest(each)[:12] for each in inputs] if self.services.writer.dumps_at_once else ()
        return CallKind(kind.name, label=label, inputs=tuple(digests))

    def count(self, name: str) -> int:
        number = self._counts[name] = self._counts.get(name, 0) + 1
        return number

    def unique(self, path: str, counter: str = "") -> str:
        uses = self._counts[counter + path] = self._counts.get(counter + path, 0) + 1
        return path if uses == 1 else f"{path}.{uses}"

    def is_own_task(self) -> bool:
        return asyncio.current_task() is self.own_task

    def previous_call(self) -> str:
        """The path of the call that the current asyncio task, or the one that started it, last made here."""
        scope, path = _previous_call.get((None, ""))
        return path if scope is self else ""

    def note_call(self, path: str) -> None:
        _previous_call.set((self, path))


_previous_call: ContextVar[tuple[Scope | None, str]] = ContextVar("fanjoin_previous_call")


class Namer:
    """The source of the paths of calls, which never depend on timing.

    A model call from a scope's own asyncio task is numbered. Concurrent calls would swap their numbers, so
    those are named by what they ask for. So is all that leads to a tool, whose idempotency key is its path.
    """

    def request_digest(self, request: object) -> str:
        return digest(request)[:12]

    def name(self, scope: Scope, kind: CallKind, request: str) -> str:
        return self._open(scope, self._fresh(scope, kind, request), kind, request)

    async def find(self, scope: Scope, kind: CallKind, request: str) -> str:
        return self.name(scope, kind, request)

    def _fresh(self, scope: Scope, kind: CallKind, request: str) -> str:
        if kind == ROUND:
            return f"{scope.path}/round{scope.count('round')}"
        if kind.is_model and scope.is_own_task():
            return f"{scope.path}/{kind.name}:{scope.count(f'{kind.name}:')}"
        return scope.unique(f"{scope.path}/{kind.name}:{request}")

    def _open(self, scope: Scope, path: str, kind: CallKind, request: str) -> str:
        entry = CallOpened(
            path=path,
            request=request,
            after=scope.previous_call(),
            is_in_order=scope.is_own_task(),
            is_model=kind.is_model,
            label=kind.label,
            inputs=kind.inputs,
        )
        scope.services.writer.write_with_next(scope.stamped(entry))
        scope.note_call(path)
        return path
