"""The fetching unit: carries out the graph's commands, so each job starts the moment its inputs exist."""

import asyncio
from collections.abc import Iterable
from typing import Generic, Protocol, Self, TypeVar

from fanjoin.dispatch.concurrency import Notifier, Nursery
from fanjoin.dispatch.graph import Command, Graph, Skip, Start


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

    __slots__ = ("_crash", "_graph", "_idle", "_nursery", "_running", "unbegun")

    def __init__(self, nursery: Nursery) -> None:
        self._nursery = nursery
        self._graph: Graph[J] = Graph()
        self._running = 0
        self.unbegun = 0
        """How many jobs have their inputs, and have yet to get their first turn of the event loop."""
        self._crash: BaseException | None = None
        self._idle = Notifier()

    def add(self, job: J, inputs: Iterable[J] = (), *, lenient: bool = False) -> None:
        """Inputs may be added later, but each must be added or given an `outcome` before `close`."""
        self._carry_out(self._graph.add(job, inputs, lenient=lenient))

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
        self._graph = Graph()

    def waits_for(self, job: J, others: set[J]) -> bool:
        return self._graph.waits_for(job, others)

    def unblocks(self, job: J) -> int:
        return self._graph.unblocks(job)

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
                self._nursery.spawn(self._run(command.node), self._ended)
                self._running += 1
            elif isinstance(command, Skip):
                command.node.skip(command.cause)
            else:
                command.node.refuse_cycle()

    async def _run(self, job: J) -> None:
        self.unbegun -= 1
        succeeded = await job.run()
        if not self._nursery.stopping:
            self.outcome(job, succeeded=succeeded)
        # The last to end wakes `drain` by its callback.
        if self._running > 1 and self._nursery.leave():
            self._running -= 1

    def _ended(self, task: asyncio.Task[None]) -> None:
        self._running -= 1
        if not task.cancelled():
            error = task.exception()
            self._crash = self._crash or error
        if self._crash is not None or not self._running:
            self._idle.notify_all()
