"""How many runs a kernel takes on."""

import asyncio
import math
from contextlib import suppress

from fanjoin.dispatch.checks import require_count
from fanjoin.dispatch.limits.caller import Caller, Group, QueueOwner
from fanjoin.dispatch.limits.heap import Heap
from fanjoin.dispatch.limits.limits import Limits
from fanjoin.dispatch.limits.permit import Permit


class Overloaded(Exception):
    """The refusal of a run, because `max_runs` and `max_queued` are both reached.

    Nothing was started, so a service can answer 503.
    """


class Admission:
    """The limit on a kernel's runs: how many may work at once, and how many more may queue."""

    def __init__(self, max_runs: int | None, max_queued: int | None) -> None:
        if max_runs is not None:
            require_count("max_runs", max_runs, least=1)
        if max_queued is not None:
            require_count("max_queued", max_queued)
            if max_runs is None:
                raise ValueError("max_queued needs max_runs, or no run would ever queue")
        self._max_runs, self._max_queued = (
            max_runs or math.inf,
            math.inf if max_queued is None else max_queued,
        )
        self._limits = Limits(concurrency=max_runs) if max_runs else None
        self.is_limited = max_runs is not None
        self._present: dict[QueueOwner, asyncio.Timeout | None] = {}
        """Each run that has a place and, while it waits for its turn, the means to interrupt that."""
        self._queued: dict[Group, dict[QueueOwner, None]] = {}
        self._group_of: dict[QueueOwner, Group] = {}
        self._first_to_go = Heap[Group]()

    def enter(self, owner: QueueOwner) -> None:
        """Give a run a place until its owner ends, or raise `Overloaded`. It must `wait` before it works."""
        if self._limits is None:
            return
        if len(self._present) >= self._max_runs + self._max_queued:
            self._make_room(owner)
        self._present[owner] = None
        self._enqueue(owner)
        owner.on_end.append(self._leave)

    async def wait(self, caller: Caller) -> None:
        """Wait for the run's turn. Raises `Overloaded` if another run takes its place in the queue."""
        if self._limits is None:
            return
        owner, permit = caller.owner, Permit(self._limits, caller)
        owner.on_end.append(lambda _: permit.release())
        if owner in self._present:
            self._enqueue(owner)  # a resumed run has only now read its priority and tenant
            with suppress(TimeoutError):
                async with asyncio.timeout(None) as self._present[owner]:
                    try:
                        await permit.acquire_place()
                    finally:
                        self._dequeue(owner)
        if owner not in self._present:
            raise self._full()

    def _make_room(self, owner: QueueOwner) -> None:
        """Turn away the latest run of the lowest priority, of the tenant that has the most in the queue."""
        if not self._first_to_go:
            raise self._full()
        priority, _ = group = self._first_to_go.first()
        own = self._queued.get(owner.group, ())
        if (owner.priority, -len(own) - 1) <= (priority, -len(self._queued[group])):
            raise self._full()
        displaced = next(reversed(self._queued[group]))
        if (waiting := self._present[displaced]) is not None:
            waiting.reschedule(0)
        self._leave(displaced)

    def _full(self) -> Overloaded:
        return Overloaded(f"the kernel is full: max_runs={self._max_runs}, max_queued={self._max_queued}")

    def _leave(self, owner: QueueOwner) -> None:
        self._present.pop(owner, None)
        self._dequeue(owner)

    def _enqueue(self, owner: QueueOwner) -> None:
        if self._group_of.get(owner) != (group := owner.group):
            self._dequeue(owner)
            self._group_of[owner] = group
            self._queued.setdefault(group, {})[owner] = None
            self._rank(group)

    def _dequeue(self, owner: QueueOwner) -> None:
        if (group := self._group_of.pop(owner, None)) is not None:
            del self._queued[group][owner]
            self._rank(group)

    def _rank(self, group: Group) -> None:
        if runs := self._queued[group]:
            self._first_to_go.set(group, (group[0], -len(runs)))
        else:
            del self._queued[group]
            self._first_to_go.discard(group)
