"""The order in which waiting calls are admitted: by priority, then by tenant, then by run. No I/O.

Tenants share by start-time fair queueing. Each has a `usage`, to which the cost of its calls is added, and
the lowest goes next. A tenant that starts to wait is first raised to its priority's `clock`, which is about
the usage of those that have been waiting, so it has saved nothing up.
"""

from collections.abc import Callable, Hashable
from itertools import count
from typing import Generic, TypeVar

from fanjoin.dispatch.limits.caller import Caller, Group, QueueOwner
from fanjoin.dispatch.limits.heap import Heap
from fanjoin.dispatch.limits.recent import Recent
from fanjoin.dispatch.limits.run_order import Kind, QueuedRun, RunOrder

T = TypeVar("T")


class _Level(Generic[T]):
    """The tenants at one priority."""

    def __init__(self, priority: int) -> None:
        self.priority, self.clock = priority, 0.0
        self.tenants: dict[str | None, _Tenant[T]] = {}
        self.waiting: Heap[_Tenant[T]] = Heap()
        self.usage_of_departed: Recent[str | None, float] = Recent(float)
        """Or else a tenant that makes one run at a time would never pay for it."""


class _Tenant(Generic[T]):
    """One tenant's account at one priority. It is kept while the tenant has runs."""

    def __init__(self, name: str | None, level: _Level[T]) -> None:
        self.name, self.level, self.usage = name, level, level.usage_of_departed[name]
        self.order: RunOrder[T] = RunOrder()
        self.runs = self.begun_runs = 0

    @property
    def is_on_credit(self) -> bool:
        """Its only begun run may finish out of turn. Or else, with a tenant each, all runs would begin."""
        return self.begun_runs == 1 and bool(self.order.small)

    def charge(self, cost: float) -> None:
        self.usage += cost
        self.level.clock += cost / (len(self.level.waiting) + (not self.order))
        self.update()

    def update(self) -> None:
        if self.order:
            self.level.waiting.set(self, (self.order.are_all_at_risk, not self.is_on_credit, self.usage))
        else:
            self.level.waiting.discard(self)


class FairQueue(Generic[T]):
    """The calls that wait for one quota. It remembers a run until its owner ends.

    Args:
        wake: Called when calls that were set aside may be served again.
    """

    def __init__(self, now: Callable[[], float] = float, wake: Callable[[], object] = object) -> None:
        self._now, self._wake = now, wake
        self._levels: dict[int, _Level[T]] = {}
        self._waiting: Heap[_Level[T]] = Heap()
        self._runs: dict[QueueOwner, tuple[QueuedRun[T], _Tenant[T]]] = {}
        self._place_of: dict[T, tuple[QueuedRun[T], _Tenant[T]]] = {}
        self._kinds: Recent[Hashable, Kind[T]] = Recent(Kind)
        self._arrivals = count()

    def __len__(self) -> int:
        return len(self._place_of)

    def items(self) -> list[T]:
        return list(self._place_of)

    def is_waiting(self, owner: QueueOwner) -> bool:
        return owner in self._runs and bool(self._runs[owner][0].waiting)

    def cost_of(self, owner: QueueOwner) -> float | None:
        """All that the run has been charged, or `None` if it never asked."""
        return self._runs[owner][0].cost if owner in self._runs else None

    def add(self, item: T, caller: Caller) -> None:
        run, tenant = self._place_of[item] = self._runs.get(caller.owner) or self._join(caller)
        if not tenant.order:
            tenant.usage = max(tenant.usage, tenant.level.clock)
        was_large = run.is_large
        run.add(item, caller, self._now())
        self._update(run, tenant)
        if run.is_large and not was_large and run.began_at is not None:
            tenant.order.note_grown()

    def first(self) -> T | None:
        """The call that should go next. `None` if there is none, or only those of hopeless runs."""
        while self._waiting:
            tenant = self._waiting.first().waiting.first()
            if not tenant.order.set_aside_late_runs(self._now()):
                return tenant.order.first().first()
            self._rank(tenant)
        return None

    def take(self, item: T) -> None:
        """Remove a call that is being served."""
        run, tenant = self._place_of[item]
        if not (tenant.is_on_credit or tenant.order.are_all_at_risk):
            tenant.level.clock = max(tenant.level.clock, tenant.usage)
        tenant.order.note_served(run)
        if run.began_at is None:
            run.began_at, run.outlook = self._now(), "good"
            tenant.begun_runs += 1
        self.discard(item)

    def discard(self, item: T) -> None:
        if (place := self._place_of.pop(item, None)) is not None:
            run, tenant = place
            del run.waiting[item]
            self._update(run, tenant)

    def charge(self, owner: QueueOwner, cost: float) -> None:
        """Add to what a run and its tenant have used. A negative cost is a refund."""
        if cost and (place := self._runs.get(owner)) is not None:
            run, tenant = place
            run.cost += cost
            tenant.charge(cost)

    def charge_tenant(self, group: Group, cost: float) -> None:
        """Add what a tenant has used elsewhere, if it has runs here."""
        priority, name = group
        if (level := self._levels.get(priority)) and (tenant := level.tenants.get(name)):
            tenant.charge(cost)

    def _update(self, run: QueuedRun[T], tenant: _Tenant[T]) -> None:
        tenant.order.update(run)
        self._rank(tenant)

    def _rank(self, tenant: _Tenant[T]) -> None:
        tenant.update()
        if (level := tenant.level).waiting:
            self._waiting.set(level, -level.priority)
        else:
            self._waiting.discard(level)

    def _join(self, caller: Caller) -> tuple[QueuedRun[T], _Tenant[T]]:
        owner = caller.owner
        if (level := self._levels.get(owner.priority)) is None:
            level = self._levels[owner.priority] = _Level(owner.priority)
        if (tenant := level.tenants.get(owner.tenant)) is None:
            tenant = level.tenants[owner.tenant] = _Tenant(owner.tenant, level)
        tenant.runs += 1
        kind = self._kinds[owner.kind, owner.priority]
        self._runs[owner] = QueuedRun(caller, kind, next(self._arrivals)), tenant
        owner.on_end.append(self._leave)
        return self._runs[owner]

    def _end_trial(self, tried: QueuedRun[T]) -> None:
        """The runs that were set aside are judged anew."""
        kind = tried.kind
        kind.on_trial.remove(tried)
        kind.most_on_trial = kind.most_on_trial + 1 if tried.owner.outcome == "finished" else 1
        runs, kind.set_aside = kind.set_aside, {}
        for run in runs:
            if run.outlook == "hopeless":
                run.outlook = "at risk"
                self._update(*self._runs[run.owner])
        self._wake()

    def _leave(self, owner: QueueOwner) -> None:
        run, tenant = self._runs.pop(owner)
        if run.began_at is not None:
            tenant.begun_runs -= 1
            tenant.update()
            if owner.outcome is not None:
                seconds = self._now() - run.began_at
                run.kind.durations.observe(seconds, has_finished=owner.outcome == "finished")
        run.kind.set_aside.pop(run, None)
        if run in run.kind.on_trial:
            self._end_trial(run)
        tenant.runs -= 1
        if not tenant.runs:
            level = tenant.level
            del level.tenants[tenant.name]
            level.usage_of_departed[tenant.name] = tenant.usage
            if not level.tenants:
                del self._levels[level.priority]
