"""The fetching unit: carries out the graph's commands, so each job starts the moment its inputs exist."""

import asyncio
from collections import deque
from collections.abc import Callable, Iterable
from typing import Generic, Protocol, Self, TypeVar

from fanjoin.dispatch.concurrency import Notifier, Nursery
from fanjoin.dispatch.graph import Command, Graph, Skip, Start

STARTS_PER_TURN = 50
"""One turn of the event loop runs all that is ready, so thousands of quick jobs would hold up other runs."""


class Job(Protocol):
    """A node of the graph. One of its three methods is called, once, unless the nursery stops first."""

    async def run(self) -> bool:
        """Do the work, and tell whether dependents may use it."""

    def skip(self, cause: Self) -> None:
        """The input `cause` did not succeed."""

    def refuse_cycle(self) -> None:
        """The job waits for itself."""


J = TypeVar("J", bound=Job)


class FetchingUnit(Generic[J]):
    """The driver of a `Graph`, which runs each job that is ready as an asyncio task."""

    __slots__ = (
        "_backlog",
        "_crash",
        "_graph",
        "_idle",
        "_loop",
        "_nursery",
        "_on_backlog",
        "_running",
        "unbegun",
    )

    def __init__(self, nursery: Nursery, on_backlog: Callable[[], None] = lambda: None) -> None:
        """`on_backlog` is called in each turn of the event loop in which ready jobs are left for later."""
        self._nursery, self._loop, self._on_backlog = nursery, asyncio.get_running_loop(), on_backlog
        self._backlog: deque[J] | None = None
        self._graph: Graph[J] = Graph()
        self._running = 0
        self.unbegun = 0
        """How many jobs have their inputs, and have yet to get their first turn of the event loop."""
        self._crash: BaseException | None = None
        self._idle = Notifier()

    def add(self, job: J, inputs: Iterable[J] = (), *, lenient: bool = False) -> None:
        """Inputs may be added later, but each must be added or given an `outcome` before `close`."""
        if commands := self._graph.add(job, inputs, lenient=lenient):
            self._carry_out(commands)

    def extend(self, job: J, inputs: Iterable[J]) -> None:
        """A job that runs may give more inputs to one that waits for it."""
        self._carry_out(self._graph.extend(job, inputs))

    def outcome(self, job: J, *, succeeded: bool) -> None:
        """Settle a job that ran here, or one that never will."""
        if commands := self._graph.succeed(job) if succeeded else self._graph.fail(job):
            self._carry_out(commands)

    def close(self) -> None:
        self._carry_out(self._graph.close())

    def clear(self) -> None:
        """Let go of all jobs, once the nursery has stopped."""
        self._graph, self._backlog = Graph(), None

    def waits_for(self, job: J, others: set[J]) -> bool:
        return self._graph.waits_for(job, others)

    def waits_for_one(self, job: J, other: J) -> bool:
        return self._graph.waits_for_one(job, other)

    def unblocks(self, job: J) -> int:
        return self._graph.unblocks(job)

    async def next_turn(self) -> None:
        """Wait for a later turn of the event loop, and for the end of any backlog."""
        await (self._idle.wait() if self._backlog else asyncio.sleep(0))

    async def drain(self) -> None:
        """Wait until nothing runs. After `close`, every job has then settled."""
        while self._running and self._crash is None:
            await self._idle.wait()
            if not (self._running or self._crash or self._nursery.stopping):
                self.close()  # the jobs that ran may have added a cycle
        if self._crash is not None:
            raise self._crash
        if self._nursery.stopping:
            raise asyncio.CancelledError

    def _carry_out(self, commands: list[Command[J]]) -> None:
        for command in commands:
            if isinstance(command, Start):
                self.unbegun += 1
                if self.unbegun > STARTS_PER_TURN:
                    self._backlog = self._backlog or deque()
                    self._backlog.append(command.node)
                else:
                    self._nursery.spawn(self._run(command.node), self._ended, self._loop)
                    self._running += 1
            elif isinstance(command, Skip):
                command.node.skip(command.cause)
            else:
                command.node.refuse_cycle()

    async def _run(self, job: J) -> None:
        self.unbegun -= 1
        if self._backlog:  # each job that begins makes room for another in the next turn
            self._nursery.spawn(self._run(self._backlog.popleft()), self._ended)
            self._running += 1
            self._on_backlog()
            if not self._backlog:
                self._idle.notify_all()
        succeeded = await job.run()
        if not self._nursery.stopping:
            self.outcome(job, succeeded=succeeded)
        # The last to end wakes `drain` by its callback.
        if self._running > 1 and self._nursery.leave(asyncio.current_task(self._loop)):
            self._running -= 1

    def _ended(self, task: asyncio.Task[None]) -> None:
        self._running -= 1
        if not task.cancelled():
            error = task.exception()
            self._crash = self._crash or error
        if self._crash is not None or not self._running or task.cancelled():
            self._idle.notify_all()
