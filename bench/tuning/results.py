"""What the tuner found, as data and in words."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

from fanjoin.bench.tuning.forecast import Forecast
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
    goal: float
    limits: Limits | None
    """For the model. `None` if the goal is out of reach."""
    forecast: Forecast
    """Under `limits`, or else under the whole quota."""
    binding: str | None
    """Such as "tpm" or "search:concurrency". `None` if there is no quota, or no larger one would help."""
    unlimited_p95: float
    uses: list[Use] = field(repr=False)
    by_concurrency: list[Forecast] = field(repr=False)
    by_rate: list[Forecast] = field(repr=False)
    """Under the whole quota."""
    traces: int
    simulated: bool
    notes: list[str]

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
        return " ".join(self._sentences())

    def _sentences(self) -> Iterator[str]:
        p95, throughput = self.forecast.p95, self.forecast.throughput
        goal = f"A p95 of {self.goal:g} s at {runs_a_second(self.rate)} is"
        if self.limits is not None:
            yield f"{goal} within reach: these limits give {seconds(p95)}."
        elif self.forecast.load is None:
            yield f"{goal} out of reach: a single request is larger than all of {self.binding}."
        elif p95 is None:
            yield f"{goal} out of reach: the quota sustains only {runs_a_second(round(throughput, 3))},"
            yield "so the queue would grow without end."
        else:
            yield f"{goal} out of reach: the whole quota gives {seconds(p95)}."
        if self.binding is not None:
            yield f"The binding limit is {self.binding}."
        if self.limits is None and self.unlimited_p95 > self.goal:
            yield f"No quota is enough: with no waiting at all, the p95 is {seconds(self.unlimited_p95)}."
        elif self.limits is None:
            lower = [each.rate for each in self.by_rate if each.rate < self.rate and each.meets(self.goal)]
            yield from (f"The goal is met at {runs_a_second(rate)}." for rate in lower[-1:])


def conditions(tuning: Tuning) -> str:
    kind = "simulated " * tuning.simulated + ("run" if tuning.traces == 1 else "runs")
    return f"Replayed in virtual time from {tuning.traces:,} {kind}, arriving at random."


def seconds(time: float | None) -> str:
    return "unbounded" if time is None else f"{time:.2f} s"


def tables(tuning: Tuning) -> dict[str, Table]:
    """By their headings: the needs, and the two curves."""
    uses = [["Limit", "Needed", "Allowed", "Share"]]
    for limit, needed, allowed in tuning.uses:
        given = ["-", "-"] if allowed is None else [f"{allowed:,}", f"{needed / allowed:.0%}"]
        uses.append([limit, f"{needed:,.{int(needed < 100)}f}", *given])
    by_concurrency = {str(each.concurrency or "no cap"): each for each in tuning.by_concurrency}
    by_rate = {f"{each.rate:g}": each for each in tuning.by_rate}
    return {
        f"What {runs_a_second(tuning.rate)} would need": uses,
        "By concurrency, at that rate": _curve("Concurrency", by_concurrency, tuning.goal),
        "By arrival rate, under the whole quota": _curve("Arrivals/s", by_rate, tuning.goal),
    }


def runs_a_second(rate: float) -> str:
    return f"{rate:g} run{'s' * (rate != 1)} a second"


def _curve(heading: str, forecasts: dict[str, Forecast], goal: float) -> Table:
    table = [[heading, "Runs/s", "p50", "p95", "Goal"]]
    for label, each in forecasts.items():
        met = "met" if each.meets(goal) else "missed"
        table.append(
            [
                label,
                f"{each.throughput:,.{2 if each.throughput >= 0.1 else 4}f}",
                seconds(each.p50),
                seconds(each.p95),
                met,
            ]
        )
    return table
