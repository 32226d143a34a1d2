"""What a quota knows of the run and the call that ask it."""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Literal

from fanjoin.dispatch.checks import require_instance

_MAX_PRIORITY = 10**12  # so that Redis holds it exactly

Group = tuple[int, str | None]
"""A priority and a tenant."""


@dataclass(eq=False, slots=True)
class QueueOwner:
    """A run, by which a queue groups and ranks its calls. Queues remember it until `end` is called."""

    priority: int = 0
    tenant: str | None = None
    kind: Hashable = None
    """Runs of one kind and priority are expected to be alike in their time and their calls."""
    has_begun: bool = False
    """Whether a request of it has been let through, so that dropping the run would waste that."""
    outcome: Literal["finished", "timed out"] | None = None
    revision: int = 0
    """Incremented whenever the weights of its calls may have changed."""
    on_end: list[Callable[["QueueOwner"], None]] = field(default_factory=list)

    @property
    def group(self) -> Group:
        return self.priority, self.tenant

    def end(self) -> None:
        for callback in self.on_end:
            callback(self)
        self.on_end.clear()


@dataclass(frozen=True, slots=True)
class Caller:
    """What a queue ranks a call by: its run, its deadline, and its weight."""

    owner: QueueOwner = field(default_factory=QueueOwner)
    deadline: float = math.inf
    weight: Callable[[], int] = int
    """Gives how much work waits for this call. It is a function, as that grows while the plan streams."""


@lru_cache
def kind_of_run(planner: str, seconds: float | None) -> Hashable:
    """Time budgets within a factor of two count as one, as a caller may pass on what is left of its own."""
    return planner, seconds and math.frexp(seconds)[1]


def require_priority_and_tenant(priority: object, tenant: object) -> None:
    """Either may be `None`."""
    if priority is not None and (
        isinstance(priority, bool) or not isinstance(priority, int) or abs(priority) > _MAX_PRIORITY
    ):
        raise ValueError(f"priority must be a whole number between -10**12 and 10**12, not {priority!r}")
    if tenant is not None:
        require_instance("tenant", tenant, str)
