"""How many runs a kernel takes on."""

import math

from fanjoin.dispatch.checks import require_count
from fanjoin.dispatch.limits.fair_queue import Caller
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
        self._present = 0

    def enter(self, caller: Caller) -> Permit | None:
        """Admit a run, or raise `Overloaded`, without waiting.

        The run must acquire the permit before it works, and call `leave` whatever happens.
        """
        if self._present >= self._max_runs + self._max_queued:
            raise Overloaded(f"the kernel is full: max_runs={self._max_runs}, max_queued={self._max_queued}")
        self._present += 1
        return Permit(self._limits, caller) if self._limits else None

    def leave(self, permit: Permit | None) -> None:
        self._present -= 1
        if permit is not None:
            permit.release()
