"""The search for limits that meet a goal."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence

from fanjoin.bench.comparison.estimates import percentile
from fanjoin.bench.tuning.demand import CONCURRENCY, Cap, Caps
from fanjoin.bench.tuning.forecast import Forecast, Forecaster
from fanjoin.bench.tuning.replay import MODEL
from fanjoin.bench.tuning.results import Tuning, Use
from fanjoin.bench.tuning.script import Script
from fanjoin.dispatch.checks import require_instance, require_seconds
from fanjoin.dispatch.limits.limits import Limits
from fanjoin.kernel.models.tokens import Accounting
from fanjoin.kernel.records import Task
from fanjoin.kernel.trace.reading import Source, Trace, read_traces

_SAFE_LOAD = 0.85  # above it, a small rise in traffic makes a large one in waiting
_SPARE = 0.9  # of the goal, which leaves room for what a replay cannot know
_ALIKE = 1.01
_SHORTFALLS = (0.3, 0.6, 0.9)
_HIGHEST_LOAD = 0.9  # the highest load that is replayed only to draw a curve
_LOADS = (0.25, 0.5, 0.75, _HIGHEST_LOAD, 1.2)
_SLOWEST_RATE, _FASTEST_RATE = 1e-4, 1e6
_FEW_TRACES = 20


def tune(
    traces: Source | Trace | Iterable[Source | Trace],
    *,
    rate: float,
    p95: float,
    quota: Limits | None = None,
    tool_quotas: Mapping[str, Limits] | None = None,
    accounting: Accounting | None = None,
) -> Tuning:
    """Replay runs under a quota, spending no tokens. It uses an event loop of its own.

    Args:
        traces: Results, their traces, or files and folders of those.
        rate: Runs that arrive in a second.
        p95: The goal: the seconds within which 95% of runs are to end.
        quota: What the provider allows. Only its settings are read.
        tool_quotas: The same for tools, by their names.
        accounting: How the provider counts tokens. By default "strict", or Anthropic's way for its models.
    """
    require_goal(rate, p95)
    given = read_traces(traces)
    finished = [trace for trace in given if trace.status == "finished"]
    if not finished:
        raise ValueError("no trace is of a run that finished, so there is nothing to replay")
    scripts = [Script(trace) for trace in finished]
    caps = _caps(quota, tool_quotas or {}, scripts)
    providers = {call.provider for trace in finished for call in trace.model_calls}
    accounting = accounting or ("anthropic" if providers == {"anthropic"} else "strict")

    forecaster = Forecaster(scripts, accounting)
    demand, unlimited = forecaster.demand, percentile(forecaster.unlimited.values(), 95)
    best = forecaster.forecast(caps, rate)
    curve = [*_lower_concurrencies(forecaster, caps, best), best]
    chosen = _choose(curve, p95, demand.needed(CONCURRENCY, rate))
    shown = dict.fromkeys([Cap(MODEL, "rpm"), Cap(MODEL, "tpm"), CONCURRENCY, *caps])
    settings = {cap.setting: limit for cap, limit in caps.items() if cap.owner == MODEL}
    return Tuning(
        rate=rate,
        goal=p95,
        limits=Limits(**settings | {"concurrency": chosen.concurrency}) if chosen else None,
        forecast=chosen or best,
        binding=None
        if (binding := _binding(forecaster, caps, best, unlimited, p95)) is None
        else str(binding),
        unlimited_p95=unlimited,
        uses=[
            Use(str(cap), demand.needed(cap, rate), caps.get(cap)) for cap in shown if cap.setting != "burst"
        ],
        by_concurrency=curve,
        by_rate=sorted([best, *_other_rates(forecaster, caps, best, p95)], key=lambda each: each.rate),
        traces=len(finished),
        simulated=any(trace.simulated for trace in finished),
        notes=[*_about_traces(given, scripts, caps), *_about_replays(forecaster, best)],
    )


def require_goal(rate: float, p95: float) -> None:
    require_seconds("p95", p95)
    if p95 == math.inf:
        raise ValueError("p95 must be finite")
    if not isinstance(rate, int | float) or not _SLOWEST_RATE <= rate <= _FASTEST_RATE:
        raise ValueError(
            f"rate must be runs a second, from {_SLOWEST_RATE} to {_FASTEST_RATE:,.0f}, not {rate!r}"
        )


def _caps(quota: Limits | None, tool_quotas: Mapping[str, Limits], scripts: Sequence[Script]) -> Caps:
    called = {task.tool for task, _ in _tool_calls(scripts)}
    if unknown := tool_quotas.keys() - called:
        known = ", ".join(sorted(called)) or "none"
        raise ValueError(
            f"the traces never call a tool {min(unknown)!r}; the tools that they call are: {known}"
        )
    caps: dict[Cap, int] = {}
    for owner, limits in {MODEL: quota or Limits(), **tool_quotas}.items():
        require_instance("a quota", limits, Limits)
        caps |= {Cap(owner, name): limit for name, limit in limits._settings.items() if limit != "auto"}
    return caps


def _lower_concurrencies(forecaster: Forecaster, caps: Caps, best: Forecast) -> Iterator[Forecast]:
    """Forecasts for a few caps that are too low, then rising until a higher one would gain no time."""
    needed = forecaster.demand.needed(CONCURRENCY, best.throughput)
    for too_few in sorted({int(share * needed) for share in _SHORTFALLS} - {0}):
        yield forecaster.forecast({**caps, CONCURRENCY: too_few}, best.rate)
    concurrency = math.ceil(needed / _HIGHEST_LOAD)
    while best.p95 is not None and 0 < concurrency < caps.get(CONCURRENCY, math.inf):
        yield (forecast := forecaster.forecast({**caps, CONCURRENCY: concurrency}, best.rate))
        if forecast.meets(best.p95 * _ALIKE) and needed / concurrency < _SAFE_LOAD:
            return
        concurrency = math.ceil(concurrency * (1.25 if forecast.meets(2 * best.p95) else 2))


def _other_rates(forecaster: Forecaster, caps: Caps, best: Forecast, goal: float) -> Iterator[Forecast]:
    """Forecasts at higher rates if the goal is met, to show the headroom, and otherwise at lower ones."""
    capacity = forecaster.demand.capacity(caps) if best.p95 is not None else best.throughput
    for rate in (float(f"{load * capacity:.2g}") for load in _LOADS):
        if _SLOWEST_RATE <= rate <= _FASTEST_RATE and (
            rate > best.rate if best.meets(goal) else rate < best.rate
        ):
            yield forecaster.forecast(caps, rate)


def _choose(curve: Sequence[Forecast], goal: float, needed: float) -> Forecast | None:
    """The lowest safe concurrency that meets the goal with time to spare, or else as well as any does."""
    best = curve[-1]
    if best.p95 is None or best.p95 > goal:
        return None
    wanted = min(max(goal * _SPARE, best.p95 * _ALIKE), goal)
    safe = (each for each in curve if each.concurrency and needed / each.concurrency < _SAFE_LOAD)
    return next((each for each in safe if each.meets(wanted)), best)


def _binding(forecaster: Forecaster, caps: Caps, best: Forecast, unlimited: float, goal: float) -> Cap | None:
    """The limit that costs the most time or, if none costs any, the one that is nearest to being used up."""
    capacities = {cap: forecaster.demand.capacity({cap: limit}) for cap, limit in caps.items()}
    scarce = sorted((cap for cap in caps if capacities[cap] < math.inf), key=capacities.__getitem__)
    if not scarce or (best.p95 is not None and unlimited > goal):
        return None
    if best.p95 is None or best.p95 <= unlimited * _ALIKE or len(scarce) == 1:
        return scarce[0]

    def p95_under_only(cap: Cap) -> float:
        only = {each: limit for each, limit in caps.items() if each == cap or each not in scarce}
        return forecaster.forecast(only, best.rate).p95 or math.inf

    return max(scarce, key=p95_under_only)


def _tool_calls(scripts: Sequence[Script]) -> Iterator[tuple[Task, float]]:
    """Every tool call, with the seconds that it waited for a limit."""
    for span in (span for script in scripts for span in script.parts):
        if isinstance(span.record, Task) and span.record.attempts:
            yield span.record, span.started - span.ready


def _about_traces(given: Sequence[Trace], scripts: Sequence[Script], caps: Caps) -> Iterator[str]:
    if unfinished := Counter(trace.status for trace in given if trace.status != "finished"):
        counts = ", ".join(f"{number} {status}" for status, number in unfinished.items())
        yield f"Runs that did not finish are left out: {counts}."
    if len(scripts) < _FEW_TRACES:
        yield f"Traces: only {len(scripts)}. A p95 needs {_FEW_TRACES} or more, and is better with 100."
    if len(models := {call.model for script in scripts for call in script.calls.values()}) > 1:
        yield f"These models are taken to share the one quota: {', '.join(sorted(models))}."
    if guessed := {guess.tool for trace in given for guess in trace.guesses}:
        yield (
            f"A prefetcher's guesses are not replayed, so these tools are busier than shown, and runs are "
            f"slower once they have no quota to spare: {', '.join(sorted(guessed))}."
        )
    waited = {task.tool for task, wait in _tool_calls(scripts) if wait > 0.05 and task.effect != "write"}
    if unlimited := waited - {cap.owner for cap in caps}:
        yield f"Tools that queued in the traces, but have no quota here: {', '.join(sorted(unlimited))}."


def _about_replays(forecaster: Forecaster, best: Forecast) -> Iterator[str]:
    if best.p95 is None:
        return
    if best.load is not None and best.load > _SAFE_LOAD:
        yield f"This needs {best.load:.0%} of the quota. There waits vary widely, and the p95 is rough."
    if (share := forecaster.share_replayed(best.rate)) < 1:
        yield f"For speed, {100 * share:.2g}% of the traffic was replayed, against that share of each limit."
