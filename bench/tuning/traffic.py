"""The classes of runs that share a quota."""

import math
import random
import statistics
from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass, field

from fanjoin.bench.comparison.estimates import percentile
from fanjoin.bench.simulation.virtual_time import in_virtual_time
from fanjoin.bench.tuning.demand import Demand
from fanjoin.bench.tuning.replay import replay
from fanjoin.bench.tuning.script import Script
from fanjoin.dispatch.checks import require_seconds
from fanjoin.dispatch.limits.caller import require_priority_and_tenant
from fanjoin.kernel.models.tokens import Accounting
from fanjoin.kernel.trace.reading import Source, Trace

Traces = Source | Trace | Iterable[Source | Trace]

SLOWEST_RATE, FASTEST_RATE = 1e-4, 1e6


@dataclass(frozen=True)
class Traffic:
    """One class of runs in the `mix` of `tune`, such as chat or a batch."""

    traces: Traces = field(repr=False)
    """Results, their traces, or files and folders of those."""
    _: KW_ONLY
    rate: float | None = None
    """Runs that arrive in a second. With none, it is an endless `run_many`, which takes what is left."""
    p95: float | None = None
    """The goal: the seconds within which 95% of its runs are to end."""
    priority: int = 0

    def __post_init__(self) -> None:
        if self.p95 is not None:
            require_seconds("p95", self.p95)
        if self.p95 == math.inf:
            raise ValueError("p95 must be finite")
        rate = self.rate
        if rate is not None and not (isinstance(rate, int | float) and SLOWEST_RATE <= rate <= FASTEST_RATE):
            raise ValueError(
                f"rate must be runs a second, from {SLOWEST_RATE} to {FASTEST_RATE:,.0f}, not {rate!r}"
            )
        require_priority_and_tenant(self.priority, None)


class RunClass:
    """A `Traffic`, prepared for replay. It keeps a sample of its scripts, of no more than `most`."""

    def __init__(self, traffic: Traffic, scripts: list[Script], accounting: Accounting, most: int) -> None:
        self.rate, self.goal, self.priority = traffic.rate, traffic.p95, traffic.priority or 0
        self.demand = Demand(scripts, accounting)
        self.calls = mean_calls(scripts)
        sample = random.Random(0).sample(scripts, min(len(scripts), most))
        seconds = in_virtual_time(replay([(0, script) for script in sample], {}, accounting))
        self.unlimited = dict(sorted(zip(sample, seconds, strict=True), key=lambda pair: pair[1]))
        """The seconds that each takes under no limits, from the shortest to the longest."""
        self.run_length, self.unlimited_p95 = statistics.fmean(seconds), percentile(seconds, 95)
        self.demand_of = {script: Demand([script], accounting) for script in sample}


def mean_calls(scripts: list[Script]) -> float:
    return statistics.fmean(len(script.parts) + len(script.calls) for script in scripts)
