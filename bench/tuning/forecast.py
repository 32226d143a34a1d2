"""What one setting of the limits does to runs that arrive at random, at a steady rate, and to any batches."""

import math
import random
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from fanjoin.bench.comparison.estimates import percentile
from fanjoin.bench.simulation.virtual_time import in_virtual_time
from fanjoin.bench.tuning.arrivals import Arrivals, typical_arrivals
from fanjoin.bench.tuning.demand import CONCURRENCY, Caps
from fanjoin.bench.tuning.replay import Ended, Stream, replay_mix
from fanjoin.bench.tuning.script import Script
from fanjoin.bench.tuning.shares import Share, divide, loads
from fanjoin.bench.tuning.traffic import RunClass, Traffic, mean_calls
from fanjoin.dispatch.limits.limits import Limits
from fanjoin.kernel.models.tokens import Accounting

_CALLS = 3000  # in the usual replay: about a second's work
_FEWEST_RUNS, _MOST_RUNS = 20, 600
_LONGEST = 4  # times the usual number of runs
_RUN_LENGTHS = 10  # arrivals go on for at least this many times a run's length
_OVERLOAD = 1.1  # times what a class can get: enough to keep its queue from emptying

# A rare class is replayed more often than it comes, to give it a p95, on up to this share of the spare quota.
_RUNS_FOR_A_P95, _LENT_TO_RARE = 50, 0.05


@dataclass(frozen=True, kw_only=True)
class ClassForecast:
    """The predicted throughput and latency of one class of runs."""

    rate: float | None
    """`None` for a batch."""
    priority: int
    goal: float | None
    throughput: float
    p50: float | None = None
    p95: float | None = None
    """Both are `None` if its queue grows without end, or if it is a batch that gets nothing."""

    @property
    def is_met(self) -> bool:
        """Without a goal, a class has only to keep up with its rate, if it has one."""
        if self.p95 is None:
            return self.goal is None and self.rate is None
        return self.goal is None or self.p95 <= self.goal


@dataclass(frozen=True, kw_only=True)
class Forecast:
    """The predicted throughput and latency at one arrival rate, under one set of limits.

    In a mix, the figures leave out batches, and the latencies are those of the slowest class.
    """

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
    classes: dict[str, ClassForecast] = field(default_factory=dict, hash=False, repr=False)
    """By name. Without a mix there is one, "all"."""

    def meets(self, goal: float) -> bool:
        return self.p95 is not None and self.p95 <= goal

    @property
    def meets_goals(self) -> bool:
        return all(each.is_met for each in self.classes.values())


class Sample(NamedTuple):
    """The size of one replay."""

    share: float
    """Of the traffic, against that share of each limit, to keep the replay fast."""
    seconds: float
    """For which arrivals are counted. Those of a shorter time before find the queues empty, and are not."""
    runs: dict[RunClass, int]
    """How many are counted, of each class that has a rate."""
    rare: list[RunClass]
    """The classes that are replayed more often than they come."""


class Forecaster:
    """The maker of forecasts, which replays a sample of the scripts in virtual time."""

    def __init__(self, mix: Mapping[str, tuple[Traffic, list[Script]]], accounting: Accounting) -> None:
        self._accounting = accounting
        self.classes = {
            name: RunClass(traffic, scripts, accounting, _LONGEST * _usual_runs(mean_calls(scripts)))
            for name, (traffic, scripts) in mix.items()
        }
        self.batches = [each for each in self.classes.values() if each.rate is None]
        self.rate = sum(each.rate or 0 for each in self.classes.values())

    def rates(self, rate: float) -> dict[RunClass, float]:
        """Of the classes that have one, scaled alike to add up to `rate`."""
        return {each: rate * (each.rate / self.rate) for each in self.classes.values() if each.rate}

    def capacity(self, caps: Caps) -> float:
        """The runs a second, batches aside, that would use up the scarcest of these."""
        if not all(each.demand.capacity(caps) for each in self.classes.values()):
            return 0
        load = max(loads(caps, self.rates(1)).values(), default=0)
        return 1 / load if load else math.inf

    def forecast(self, caps: Caps, rate: float) -> Forecast:
        capacity, rates = self.capacity(caps), self.rates(rate)
        found = {
            each: ClassForecast(rate=rates.get(each), priority=each.priority, goal=each.goal, throughput=0)
            for each in self.classes.values()
        }
        for each, figures in self._figures(caps, rates).items() if capacity else ():
            found[each] = replace(found[each], **figures)
        slowest = max((found[each] for each in rates), key=lambda each: (each.p95 is None, each.p95 or 0))
        return Forecast(
            rate=rate,
            concurrency=caps.get(CONCURRENCY),
            load=rate / capacity if capacity else None,
            throughput=sum(found[each].throughput for each in rates),
            p50=slowest.p50,
            p95=slowest.p95,
            classes={name: found[each] for name, each in self.classes.items()},
        )

    def sample(self, caps: Caps, rates: Mapping[RunClass, float]) -> Sample | None:
        """`None` if no class keeps up, so that there is no latency to find."""
        shares = divide(caps, rates, self.batches)
        if not (steady := [each for each in rates if shares[each].load < 1]):
            return None
        flows = {each: share.throughput for each, share in shares.items()}
        flows |= {each: _OVERLOAD * flows[each] for each in rates if each not in steady}
        total, load = sum(flows.values()), max(shares[each].load for each in steady)
        usual = _usual_runs(sum(each.calls * flow for each, flow in flows.items()) / total)
        most, to_settle = _LONGEST * usual, total * _RUN_LENGTHS * max(each.run_length for each in flows)
        # The nearer a queue is to its limit, the longer it takes to show how long it gets.
        wanted = max(usual, 5 / (1 - load) ** 2) * total / min(flows[each] for each in steady)
        share = most / max(to_settle, most)
        seconds = min(max(wanted, to_settle), most) / (total * share)

        runs, rare = {each: round(flows[each] * share * seconds) for each in rates}, []
        for each in steady:
            lent = _LENT_TO_RARE * (1 - load) * each.demand.capacity(caps) * share * seconds / len(steady)
            if (enough := max(int(min(_RUNS_FOR_A_P95, usual, runs[each] + lent)), 1)) > runs[each]:
                runs[each] = enough
                rare.append(each)
        return Sample(share, seconds, runs, rare)

    def _figures(self, caps: Caps, rates: Mapping[RunClass, float]) -> dict[RunClass, dict[str, Any]]:
        shares = divide(caps, rates, self.batches)
        # A finite replay would hide that a queue grows without end, so such a class keeps these.
        figures = {each: {"throughput": share.throughput} for each, share in shares.items()}
        if (sample := self.sample(caps, rates)) is None:
            return figures
        rng, start = random.Random(0), sample.seconds / _RUN_LENGTHS
        arrivals = {each: _arrivals(each, caps, shares[each], sample, rng) for each in rates}
        streams = [Stream(each.priority, arrivals[each]) for each in rates]
        batches = [each for each in self.batches if shares[each].throughput]
        streams += (Stream(each.priority, backlog=_backlog(each, rng)) for each in batches)
        limits = self._limits(caps, sample.share)
        until = 2 * start + sample.seconds  # so that the last arrivals still have a batch behind them
        ends = in_virtual_time(replay_mix(streams, limits, self._accounting, until))
        for each, ended in zip([*rates, *batches], ends, strict=True):
            if each not in rates:
                times = [run.seconds for run in ended if start <= run.moment < start + sample.seconds]
                figures[each] = _latencies(times) | {"throughput": len(times) / sample.seconds / sample.share}
            elif shares[each].load < 1:
                figures[each] = _of_arrivals(each, rates[each], arrivals[each], ended, sample)
        return figures

    def _limits(self, caps: Caps, share: float) -> dict[str, Limits]:
        settings: dict[str, dict[str, Any]] = defaultdict(dict)
        for cap, limit in caps.items():
            largest = max(each.demand.largest[cap] for each in self.classes.values())
            settings[cap.owner][cap.setting] = math.ceil(max(limit * share, largest))
        return {owner: Limits(**each) for owner, each in settings.items()}


def _usual_runs(calls: float) -> int:
    return min(max(round(_CALLS / calls), _FEWEST_RUNS), _MOST_RUNS)


def _arrivals(runs: RunClass, caps: Caps, share: Share, sample: Sample, rng: random.Random) -> Arrivals:
    if not (count := sample.runs[runs]):
        return []
    scarcest = sorted(caps.items(), key=lambda pair: runs.demand.capacity(dict([pair])))[:1]
    cost = {script: 1 / each.capacity(dict(scarcest)) for script, each in runs.demand_of.items()}
    # Scaled so that the class alone loads its queue as much as it does with those that it waits behind.
    mean = sum(cost.values()) / len(cost)
    scale = share.load * sample.seconds / count / mean if mean else 0
    start = sample.seconds / _RUN_LENGTHS
    periods = [(max(count // _RUN_LENGTHS, 1), start), (count, start + sample.seconds)]
    return typical_arrivals(runs.unlimited, {each: scale * cost[each] for each in cost}, periods, rng)


def _backlog(runs: RunClass, rng: random.Random) -> list[Script]:
    return rng.sample(list(runs.unlimited), len(runs.unlimited))


def _of_arrivals(
    runs: RunClass, rate: float, arrivals: Arrivals, ended: list[Ended], sample: Sample
) -> dict[str, float]:
    early = len(arrivals) - sample.runs[runs]
    # Some of a limit can go unused, as when one request fits in a minute's tokens but two do not.
    delays = [run.seconds - runs.unlimited[script] for (_, script), run in zip(arrivals, ended, strict=True)]
    if min(delays[-early:]) - max(delays[:early]) > (duration := arrivals[-1][0]) / _RUN_LENGTHS:
        return {"throughput": rate * duration / ended[-1].moment}
    return _latencies([run.seconds for run in ended[early:]]) | {"throughput": rate}


def _latencies(times: list[float]) -> dict[str, float]:
    return {"p50": percentile(times, 50), "p95": percentile(times, 95)} if times else {}
