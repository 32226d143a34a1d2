"""What the tuner found, as data and in words."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

from fanjoin.bench.tuning.forecast import ClassForecast, Forecast
from fanjoin.dispatch.limits.limits import Limits

REPORT_VERSION = 1

Table = list[list[str]]
"""A row of headings, and then the rows."""


class Use(NamedTuple):
    """How much of one limit is needed, and how much the quota allows."""

    limit: str
    needed: float
    """On average, at the arrival rate."""
    allowed: int | None


@dataclass(frozen=True, kw_only=True)
class Tuning:
    """The result of `tune`: the limits that it chose, and the forecasts behind them."""

    rate: float
    """In a mix, the sum of the rates."""
    goal: float | None
    """`None` in a mix, where each of `forecast.classes` has its own."""
    limits: Limits | None
    """For the model. `None` if the goal is out of reach."""
    forecast: Forecast
    """Under `limits`, or else under the whole quota."""
    binding: str | None
    """Such as "tpm" or "search:concurrency". `None` if there is no quota, or no larger one would help."""
    unlimited_p95: float
    """The p95 without any limits. In a mix, of the slowest class that has a rate."""
    uses: list[Use] = field(repr=False)
    by_concurrency: list[Forecast] = field(repr=False)
    """At `rate`."""
    by_rate: list[Forecast] = field(repr=False)
    """Under the whole quota."""
    traces: int
    """How many runs the forecasts rest on."""
    simulated: bool
    notes: list[str]
    """Caveats, such as that unfinished runs were left out."""

    @property
    def report(self) -> dict[str, Any]:
        """All of it in JSON's types."""
        return {
            "version": REPORT_VERSION,
            "simulated": self.simulated,
            "traces": self.traces,
            "rate": self.rate,
            "goal": self.goal,
            "reachable": self.limits is not None,
            "verdict": self.verdict,
            "limits": self.limits and dict(self.limits._settings),
            "forecast": asdict(self.forecast),
            "binding": self.binding,
            "unlimited_p95": self.unlimited_p95,
            "uses": [use._asdict() for use in self.uses],
            "by_concurrency": [asdict(each) for each in self.by_concurrency],
            "by_rate": [asdict(each) for each in self.by_rate],
            "notes": self.notes,
        }

    @property
    def verdict(self) -> str:
        return " ".join(self._about_mix() if self.goal is None else self._about_one_class(self.goal))

    def _about_one_class(self, goal: float) -> Iterator[str]:
        p95, throughput = self.forecast.p95, self.forecast.throughput
        asked = f"A p95 of {goal:g} s at {runs_a_second(self.rate)} is"
        if self.limits is not None:
            yield f"{asked} within reach: these limits give {seconds(p95)}."
        elif self.forecast.load is None:
            yield f"{asked} out of reach: a single request is larger than all of {self.binding}."
        elif p95 is None:
            yield f"{asked} out of reach: the quota sustains only {runs_a_second(round(throughput, 3))},"
            yield "so the queue would grow without end."
        else:
            yield f"{asked} out of reach: the whole quota gives {seconds(p95)}."
        if self.binding is not None:
            yield f"The binding limit is {self.binding}."
        if self.limits is None and self.unlimited_p95 > goal:
            yield f"No quota is enough: with no waiting at all, the p95 is {seconds(self.unlimited_p95)}."
        elif self.limits is None:
            lower = [each.rate for each in self.by_rate if each.rate < self.rate and each.meets(goal)]
            yield from (f"The goal is met at {runs_a_second(rate)}." for rate in lower[-1:])

    def _about_mix(self) -> Iterator[str]:
        if self.forecast.load is None:
            yield f"The mix is out of reach: a single request is larger than all of {self.binding}."
            return
        classes = "; ".join(f"{name} {_outcome(each)}" for name, each in self.forecast.classes.items())
        yield f"The mix is {'out of' if self.limits is None else 'within'} reach: {classes}."
        if self.binding is not None:
            yield f"The binding limit is {self.binding}."
        elif self.limits is None:
            yield "No quota is enough: a goal is missed even with no waiting at all."
        if self.limits is None:
            lower = [each.rate for each in self.by_rate if each.rate < self.rate and each.meets_goals]
            yield from (f"It is within reach at {runs_a_second(rate)} in all." for rate in lower[-1:])


def _outcome(forecast: ClassForecast) -> str:
    gets = runs_a_second(float(f"{forecast.throughput:.3g}"))
    if forecast.p95 is None:
        return (
            "gets nothing" if forecast.rate is None else f"gets only {gets}, so its queue grows without end"
        )
    goal = "" if forecast.goal is None else f" against a goal of {forecast.goal:g} s"
    return f"{f'gets {gets} and ' * (forecast.rate is None)}has a p95 of {seconds(forecast.p95)}{goal}"


def conditions(tuning: Tuning) -> str:
    kind = "simulated " * tuning.simulated + ("run" if tuning.traces == 1 else "runs")
    return f"Replayed in virtual time from {tuning.traces:,} {kind}, arriving at random."


def seconds(time: float | None) -> str:
    return "unbounded" if time is None else f"{time:.2f} s"


def tables(tuning: Tuning) -> dict[str, Table]:
    """By their headings: the needs, the two curves and, in a mix, its classes."""
    uses = [["Limit", "Needed", "Allowed", "Share"]]
    for limit, needed, allowed in tuning.uses:
        given = ["-", "-"] if allowed is None else [f"{allowed:,}", f"{needed / allowed:.0%}"]
        uses.append([limit, f"{needed:,.{int(needed < 100)}f}", *given])
    by_concurrency = {str(each.concurrency or "no cap"): each for each in tuning.by_concurrency}
    by_rate = {f"{each.rate:g}": each for each in tuning.by_rate}
    curve = _curve_of_mix if tuning.goal is None else _curve
    found = {
        f"What {runs_a_second(tuning.rate)} would need": uses,
        "By concurrency, at that rate": curve("Concurrency", by_concurrency),
        "By arrival rate, under the whole quota": curve("Arrivals/s", by_rate),
    }
    return found | {"By class": _classes(tuning.forecast)} if tuning.goal is None else found


def runs_a_second(rate: float) -> str:
    return f"{rate:g} run{'s' * (rate != 1)} a second"


def _curve(heading: str, forecasts: dict[str, Forecast]) -> Table:
    table = [[heading, "Runs/s", "p50", "p95", "Goal"]]
    for label, each in forecasts.items():
        table.append([label, _runs(each.throughput), seconds(each.p50), seconds(each.p95), _met(each)])
    return table


def _curve_of_mix(heading: str, forecasts: dict[str, Forecast]) -> Table:
    classes = next(iter(forecasts.values())).classes
    table = [
        [heading, *(f"{name} {'p95' if each.rate else 'runs/s'}" for name, each in classes.items()), "Goals"]
    ]
    for label, forecast in forecasts.items():
        table.append([label, *map(main_figure, forecast.classes.values()), _met(forecast)])
    return table


def main_figure(forecast: ClassForecast) -> str:
    """The p95 or, for a batch, the runs a second."""
    return seconds(forecast.p95) if forecast.rate else _runs(forecast.throughput)


def _classes(forecast: Forecast) -> Table:
    table = [["Class", "Priority", "Arrivals/s", "Runs/s", "p50", "p95", "Goal"]]
    for name, each in forecast.classes.items():
        times = [seconds(time) if each.rate or time is not None else "-" for time in (each.p50, each.p95)]
        goal = "-" if each.goal is None else f"{each.goal:g} s, {'met' if each.is_met else 'missed'}"
        rate = f"{each.rate:g}" if each.rate else "batch"
        table.append([name, str(each.priority), rate, _runs(each.throughput), *times, goal])
    return table


def _runs(throughput: float) -> str:
    return f"{throughput:,.{4 if 0 < throughput < 0.1 else 2}f}"


def _met(forecast: Forecast) -> str:
    return "met" if forecast.meets_goals else "missed"
