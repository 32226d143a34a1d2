"""Holding back new runs from which a quota further on would only take more than it can serve.

A queue can put begun runs first, but a run reaches a tool's queue only after it has paid for a plan. So no
more runs may be under way than the busiest of those quotas serves in a tenth of their time budget. The others
wait here, where they cost nothing. What a run needs of each quota is learned from those that finish.
"""

import asyncio
import math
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

# If this many recent runs had no use for a quota, holding runs back for it would lose more than it saves.
_RUNS_WITHOUT_USE = 4


class Backpressure:
    """The gate for runs of one kind and priority that may reach the same quotas."""

    def __init__(self) -> None:
        self._limits = Limits()
        self._costs: deque[list[float]] = deque(maxlen=_RECENT_RUNS)
        """For each recent run, the seconds of each quota that it used."""
        self._busiest: float | None = None
        """The seconds that a run needs of the quota that it needs most."""
        self._horizon = math.inf
        self._overstays = 0

    async def wait(self, caller: Caller, limits: Sequence[Limits], budget: float) -> None:
        """Wait until the run may begin. `budget` is in seconds."""
        quotas, owner = [each._quota for each in limits], caller.owner
        loop, permit = asyncio.get_running_loop(), Permit(self._limits, caller)
        timer: asyncio.TimerHandle | None = None

        def leave(_: QueueOwner) -> None:
            if timer is not None:
                timer.cancel()
            if owner.outcome == "finished":
                self._observe([quota.queue.cost_of(owner) for quota in quotas])
                self._resize(quotas)
            permit.release()

        def check() -> None:
            """A run that is slow for another reason must not keep the others out."""
            nonlocal timer
            if any(quota.queue.is_waiting(owner) for quota in quotas):
                timer = loop.call_later(self._horizon / 2, check)
            else:
                self._overstays += 1
                self._resize(quotas)
                permit.release()

        owner.on_end.append(leave)  # before the quotas' queues add theirs, which forget the run
        self._horizon = budget * _SHARE_OF_BUDGET
        self._resize(quotas)
        await permit.acquire_place()
        if self._busiest != 0:
            timer = loop.call_later(self._horizon / 2, check)

    def _observe(self, costs: list[float]) -> None:
        self._costs.append(costs)
        by_quota = zip(*self._costs, strict=True)
        self._busiest = max(
            (fmean(each) for each in by_quota if each.count(0) < _RUNS_WITHOUT_USE), default=0
        )

    def _resize(self, quotas: list[Quota]) -> None:
        if self._busiest or len(self._costs) >= _RUNS_WITHOUT_USE:
            cost, fewest = self._busiest, _FEWEST_RUNS
        else:
            cost = _FIRST_GUESS_OF_CALLS * max(quota.cost_of_a_request() for quota in quotas)
            fewest = _FIRST_RUNS
        runs = max(int(self._horizon / cost), fewest) if cost else None
        if runs is not None and not self._costs:
            runs += self._overstays
        if runs != self._limits._settings.get("concurrency"):
            self._limits.update(concurrency=runs)
