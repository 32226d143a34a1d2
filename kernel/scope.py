"""The state behind a `Run`: where it stands in the tree of calls, and what it inherits there."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import AbstractAsyncContextManager, AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from itertools import count
from typing import TYPE_CHECKING, Any

from fanjoin.dispatch.concurrency import Nursery
from fanjoin.dispatch.limits.fair_queue import Caller, QueueOwner
from fanjoin.kernel.budget import Ledger
from fanjoin.kernel.effects import WriteGate, WriteLog
from fanjoin.kernel.models.model import Message, Model
from fanjoin.kernel.pausing.idle import IdleTracker
from fanjoin.kernel.tasks.shared_reads import ReadsInFlight
from fanjoin.kernel.tools.tool import Toolbox
from fanjoin.kernel.trace.recorder import ROOT, Position, Recorder
from fanjoin.kernel.values.convert import digest

if TYPE_CHECKING:
    from fanjoin.kernel.journal.writer import JournalWriter
    from fanjoin.kernel.pausing.approvals import Approvals
    from fanjoin.kernel.pausing.supervisor import Supervisor
    from fanjoin.kernel.replay.replay import Replay
    from fanjoin.kernel.run import Run
    from fanjoin.kernel.tasks.lifecycle import TaskNode


@dataclass(slots=True, kw_only=True, eq=False, repr=False)
class Services:
    """What every scope of one run has in common."""

    recorder: Recorder
    transcript: "JournalWriter"
    replay: "Replay | None"
    approvals: "Approvals"
    sitting: "Supervisor"
    context: Any
    max_reply_chars: int
    adopt_model: Callable[[Model], None]
    """Tells the kernel of a model that it must close."""
    open_run: "Callable[[Scope], Run]"
    written: WriteLog = field(default_factory=WriteLog)
    reading: ReadsInFlight = field(default_factory=ReadsInFlight)
    activity: IdleTracker = field(default_factory=IdleTracker)
    owner: QueueOwner


@dataclass(slots=True, kw_only=True, eq=False, repr=False)
class Scope:
    shared: Services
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
    timers: tuple[Callable[[], AbstractContextManager[None]], ...] = ()
    """Each stops a nested planner's deadline or a tool's timeout that is around this scope."""
    gates: "tuple[tuple[WriteGate, TaskNode], ...]" = ()
    """The gate of each plan around this scope, with the task of that plan that leads here."""
    write_lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    waiting: Callable[[], AbstractAsyncContextManager[None]] = nullcontext
    """Entered around each wait for children. In a tool's scope, it frees the tool's permit."""

    kept: Any = field(init=False, default=None)
    task_ids: Iterator[int] = field(init=False, default_factory=lambda: count(1))
    _places: Iterator[int] = field(init=False, default_factory=count)
    _names: dict[str, int] = field(init=False, default_factory=dict)

    def child(self, path: str, position: Position, **changes: Any) -> "Scope":
        return replace(self, path=path, position=position, **{"waiting": nullcontext, **changes})

    def caller(self, *task: "TaskNode") -> Caller:
        """Who asks a quota from here. What waits for an enclosing task waits for the calls within it."""
        nodes = [*task, *(node for _, node in self.gates)]
        return Caller(
            self.shared.owner, self.ledger.deadline, lambda: sum(node.round.unblocks(node) for node in nodes)
        )

    def next_position(self) -> Position:
        return (*self.position, next(self._places))

    def next_round(self) -> str:
        number = self._names["round"] = self._names.get("round", 0) + 1
        return f"{self.path}/round{number}"

    def path_for(self, kind: str, request: object) -> str:
        """Name a call by what it asks. A plain count would change when concurrent calls swap places."""
        return self.unique(f"{self.path}/{kind}:{digest(request)[:12]}")

    def unique(self, path: str) -> str:
        uses = self._names[path] = self._names.get(path, 0) + 1
        return path if uses == 1 else f"{path}.{uses}"
