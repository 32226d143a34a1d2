"""What one setting of the limits does to runs that arrive at random, at a steady rate."""

import math
import random
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fanjoin.bench.comparison.estimates import percentile
from fanjoin.bench.simulation.virtual_time import in_virtual_time
from fanjoin.bench.tuning.demand import CONCURRENCY, Caps, Demand
from fanjoin.bench.tuning.replay import replay
from fanjoin.bench.tuning.script import Script
from fanjoin.dispatch.limits.limits import Limits
from fanjoin.kernel.models.tokens import Accounting

_CALLS = 3000  # in the usual replay: about a second's work
_FEWEST_RUNS, _MOST_RUNS = 20, 600
_LONGEST = 4  # times the usual number of runs
_RUN_LENGTHS = 10  # arrivals go on for at least this many times a run's length


@dataclass(frozen=True, kw_only=True)
class Forecast:
    """The predicted throughput and latency at one arrival rate, under one set of limits."""

    rate: float
    """Runs that arrive in a second."""
    concurrency: int | None
    load: float | None
    """The share of the scarcest limit that is needed. `None` if a request is too large ever to fit it."""
    throughput: float
    """Runs that end in a second."""
    p50: float | None = None
    p95: float | None = None
    """Both are `None` if the limits cannot sustain the rate, so that the queue grows without end."""

    def meets(self, goal: float) -> bool:
        return self.p95 is not None and self.p95 <= goal


class Forecaster:
    """The maker of forecasts, which replays a sample of the scripts in virtual time."""

    def __init__(self, scripts: Sequence[Script], accounting: Accounting) -> None:
        self._accounting = accounting
        self.demand = Demand(scripts, accounting)
        calls = statistics.fmean(len(script.parts) + len(script.calls) for script in scripts)
        self._runs = min(max(round(_CALLS / calls), _FEWEST_RUNS), _MOST_RUNS)
        self._most_runs = _LONGEST * self._runs

        sample = random.Random(0).sample(scripts, min(len(scripts), self._most_runs))
        seconds = in_virtual_time(replay([(0, script) for script in sample], {}, accounting))
        self.unlimited = dict(sorted(zip(sample, seconds, strict=True), key=lambda pair: pair[1]))
        """The seconds that each takes under no limits, from the shortest to the longest."""
        self._run_length = statistics.fmean(seconds)

    def share_replayed(self, rate: float) -> float:
        """The share of the traffic to replay, against that share of each limit, to keep a replay fast."""
        return self._most_runs / max(self._runs_to_settle(rate), self._most_runs)

    def forecast(self, caps: Caps, rate: float) -> Forecast:
        capacity = self.demand.capacity(caps)
        load = rate / capacity if capacity else None
        known: dict[str, Any] = {"rate": rate, "concurrency": caps.get(CONCURRENCY), "load": load}
        if load is None or load >= 1:  # the queue grows without end, which a finite replay would hide
            return Forecast(**known, throughput=capacity)

        # The nearer a queue is to its limit, the longer it takes to show how long it gets.
        runs = round(min(max(self._runs, self._runs_to_settle(rate), 5 / (1 - load) ** 2), self._most_runs))
        early = runs // _RUN_LENGTHS  # these find the queues empty, and are not counted
        share, rng = self.share_replayed(rate), random.Random(0)
        scripts = self._pick(early, rng) + self._pick(runs, rng)
        duration = len(scripts) / (rate * share)
        moments = sorted(rng.uniform(0, duration) for _ in scripts)  # Poisson, with exactly this mean rate
        arrivals = list(zip(moments, scripts, strict=True))
        seconds = in_virtual_time(replay(arrivals, self._limits(caps, share), self._accounting))

        # Some of a limit can go unused, as when one request fits in a minute's tokens but two do not.
        delays = [taken - self.unlimited[script] for script, taken in zip(scripts, seconds, strict=True)]
        backlog = min(delays[-early:]) - max(delays[:early])
        if backlog > duration / _RUN_LENGTHS:
            return Forecast(**known, throughput=rate * duration / (moments[-1] + seconds[-1]))
        counted = seconds[early:]
        return Forecast(**known, throughput=rate, p50=percentile(counted, 50), p95=percentile(counted, 95))

    def _runs_to_settle(self, rate: float) -> float:
        return rate * self._run_length * _RUN_LENGTHS

    def _pick(self, count: int, rng: random.Random) -> list[Script]:
        """Pick scripts evenly from the shortest to the longest, so that percentiles do not depend on luck."""
        scripts = list(self.unlimited)
        picked = [scripts[int((index + 0.5) * len(scripts) / count)] for index in range(count)]
        rng.shuffle(picked)
        return picked

    def _limits(self, caps: Caps, share: float) -> dict[str, Limits]:
        settings: dict[str, dict[str, Any]] = defaultdict(dict)
        for cap, limit in caps.items():
            settings[cap.owner][cap.setting] = math.ceil(max(limit * share, self.demand.largest[cap]))
        return {owner: Limits(**each) for owner, each in settings.items()}
