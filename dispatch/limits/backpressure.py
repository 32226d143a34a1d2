"""Holding back new runs from which a quota further on would only take more than it can serve.

A queue can put begun runs first, but a run reaches a tool's queue only after it has paid for a plan. So no
more runs may be under way than the busiest of those quotas serves at once, or in a tenth of their time
budget. The others wait here, where they cost nothing. What a run needs is learned from those that end.
"""

import asyncio
from collections import deque
from collections.abc import Sequence
from statistics import fmean

from fanjoin.dispatch.limits.caller import Caller, QueueOwner
from fanjoin.dispatch.limits.limits import Limits
from fanjoin.dispatch.limits.permit import Permit
from fanjoin.dispatch.limits.quota import Quota

_SHARE_OF_BUDGET = 0.1
_RECENT_RUNS = 30
_FEWEST_RUNS = 2

# Until a run has finished.
_FIRST_RUNS = 16
_FIRST_GUESS_OF_CALLS = 4

# Runs that have no use for a quota are held back too. So unless most use it, more would be lost than saved.
_LEAST_SHARE_OF_USERS = 0.75
_PRESUMED_USERS = 12


class _Demand:
    """What recent runs asked of one quota."""

    def __init__(self, limits: Limits) -> None:
        self.quota: Quota = limits._quota
        self._limits, self._settings = limits, dict(limits._settings)
        self._has_asked: deque[bool] = deque(maxlen=_RECENT_RUNS)
        self._costs: deque[float] = deque(maxlen=_RECENT_RUNS)
        """Of those that finished, in seconds of the whole quota."""

    def observe(self, owner: QueueOwner) -> None:
        cost = self.quota.queue.cost_of(owner)
        if owner.outcome == "finished" or (owner.outcome and cost is not None):
            self._has_asked.append(cost is not None)
        if owner.outcome == "finished":
            self._costs.append(cost or 0)

    def room(self, seconds: float) -> int | None:
        """How many runs the quota serves at once or in this time. `None` if it should hold none back."""
        if self._settings != self._limits._settings:  # the costs were shares of other limits
            self._settings = dict(self._limits._settings)
            self._costs.clear()
        users, runs = sum(self._has_asked) + _PRESUMED_USERS, len(self._has_asked) + _PRESUMED_USERS
        if users < _LEAST_SHARE_OF_USERS * runs:
            return None
        cost, fewest = fmean(self._costs or [0]), _FEWEST_RUNS
        if not cost:
            cost, fewest = _FIRST_GUESS_OF_CALLS * self.quota.cost_of_a_request(), _FIRST_RUNS
        return max(int(seconds / cost), fewest, self.quota.at_once()) if cost else None


class Backpressure:
    """The gate for runs of one kind and priority that may reach the same quotas."""

    def __init__(self) -> None:
        self._limits = Limits()
        self._demands: list[_Demand] = []
        self._horizon = 0.0
        self._overstays = 0
        """The runs that were slow while nobody queued for those quotas. Each makes room for one more."""

    async def wait(self, caller: Caller, limits: Sequence[Limits], budget: float) -> None:
        """Wait until the run may begin. `budget` is in seconds."""
        demands = self._demands = self._demands or [_Demand(each) for each in limits]
        owner, loop, permit = caller.owner, asyncio.get_running_loop(), Permit(self._limits, caller)
        timer: asyncio.TimerHandle | None = None

        def leave(_: QueueOwner) -> None:
            if timer is not None:
                timer.cancel()
                for each in demands:
                    each.observe(owner)
                self._resize()
            permit.release()

        def check() -> None:
            """A run that is slow for another reason must not keep the others out."""
            nonlocal timer
            if any(each.quota.queue.is_waiting(owner) for each in demands):
                timer = loop.call_later(self._horizon / 2, check)
            else:
                self._overstays += self._limits._quota.queued > 0
                self._resize()
                permit.release()

        owner.on_end.append(leave)  # before the quotas' queues add theirs, which forget the run
        self._horizon = budget * _SHARE_OF_BUDGET
        self._resize()
        await permit.acquire_place()
        timer = loop.call_later(self._horizon / 2, check)

    def _resize(self) -> None:
        if not self._limits._quota.queued or any(each.quota.queued for each in self._demands):
            self._overstays = 0
        rooms = [room for each in self._demands if (room := each.room(self._horizon))]
        runs = min(rooms) + self._overstays if rooms else None
        if runs != self._limits._settings.get("concurrency"):
            self._limits.update(concurrency=runs)
