"""The search for limits that meet a goal."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from fanjoin.bench.tuning.demand import CONCURRENCY, Cap, Caps
from fanjoin.bench.tuning.forecast import ClassForecast, Forecast, Forecaster
from fanjoin.bench.tuning.replay import MODEL
from fanjoin.bench.tuning.results import Tuning, Use
from fanjoin.bench.tuning.script import Script
from fanjoin.bench.tuning.shares import loads
from fanjoin.bench.tuning.traffic import FASTEST_RATE, SLOWEST_RATE, Traces, Traffic
from fanjoin.dispatch.checks import require_instance
from fanjoin.dispatch.limits.limits import Limits
from fanjoin.kernel.models.tokens import Accounting
from fanjoin.kernel.records import Task
from fanjoin.kernel.trace.reading import Trace, read_traces

_SAFE_LOAD = 0.85  # above it, a small rise in traffic makes a large one in waiting
_SPARE = 0.9  # of the goal, which leaves room for what a replay cannot know
_ALIKE = 1.01
_SHORTFALLS = (0.3, 0.6, 0.9)
_HIGHEST_LOAD = 0.9  # the highest load that is replayed only to draw a curve
_LOADS = (0.25, 0.5, 0.75, _HIGHEST_LOAD, 1.2)
_FEW_TRACES = 20


def tune(
    traces: Traces | None = None,
    *,
    rate: float | None = None,
    p95: float | None = None,
    mix: Mapping[str, Traffic] | None = None,
    quota: Limits | None = None,
    tool_quotas: Mapping[str, Limits] | None = None,
    accounting: Accounting | None = None,
) -> Tuning:
    """Replay runs under a quota, spending no tokens. It uses an event loop of its own.

    High rates are scaled down together with their limits, which tends to overstate waiting. No rate can use
    all of a quota, because `Limits` counts minutes of 60.5 seconds.

    Args:
        traces: Results, their traces, or files and folders of those.
        rate: Runs that arrive in a second.
        p95: The goal: the seconds within which 95% of runs are to end.
        mix: In place of those three, classes of runs that share the quota, by their names.
        quota: What the provider allows. Only its settings are read.
        tool_quotas: The same for tools, by their names.
        accounting: How the provider counts tokens. By default "strict", or Anthropic's way for its models.
    """
    if mix is None and traces is not None and rate is not None and p95 is not None:
        mix = {"all": Traffic(traces, rate=rate, p95=p95)}
    elif mix is None or any(each is not None for each in (traces, rate, p95)):
        raise TypeError("give either traces, rate and p95, or a mix")
    _check_mix(mix)
    of = {name: f" of {name}" if p95 is None else "" for name in mix}
    given = {name: _read(traffic, of[name]) for name, traffic in mix.items()}
    scripts = {name: [Script(each) for each in given[name] if each.status == "finished"] for name in mix}
    all_given = [trace for each in given.values() for trace in each]
    all_scripts = [script for each in scripts.values() for script in each]
    finished = [trace for trace in all_given if trace.status == "finished"]
    caps = _caps(quota, tool_quotas or {}, all_scripts)
    providers = {call.provider for trace in finished for call in trace.model_calls}
    accounting = accounting or ("anthropic" if providers == {"anthropic"} else "strict")

    forecaster = Forecaster({name: (mix[name], scripts[name]) for name in mix}, accounting)
    _check_batches(forecaster, caps)
    best = forecaster.forecast(caps, forecaster.rate)
    # A batch has a use for every slot, so there is no lower concurrency to look for.
    curve = [best] if forecaster.batches else [*_lower_concurrencies(forecaster, caps, best), best]
    chosen, binding = _choose(curve, _needed(forecaster, CONCURRENCY)), _binding(forecaster, caps, best)
    shown = dict.fromkeys([Cap(MODEL, "rpm"), Cap(MODEL, "tpm"), CONCURRENCY, *caps])
    settings = {cap.setting: limit for cap, limit in caps.items() if cap.owner == MODEL}
    return Tuning(
        rate=best.rate,
        goal=p95,
        limits=Limits(**settings | {"concurrency": chosen.concurrency}) if chosen else None,
        forecast=chosen or best,
        binding=None if binding is None else str(binding),
        unlimited_p95=max(each.unlimited_p95 for each in forecaster.classes.values() if each.rate),
        uses=[
            Use(str(cap), _needed(forecaster, cap), caps.get(cap)) for cap in shown if cap.setting != "burst"
        ],
        by_concurrency=curve,
        by_rate=sorted([best, *_other_rates(forecaster, caps, best)], key=lambda each: each.rate),
        traces=len(finished),
        simulated=any(trace.simulated for trace in finished),
        notes=[
            *_about_traces(all_given, {of[name]: scripts[name] for name in mix}, caps),
            *_about_replays(forecaster, caps, best),
        ],
    )


def _check_mix(mix: Mapping[str, Traffic]) -> None:
    require_instance("mix", mix, Mapping)
    for name, traffic in mix.items():
        require_instance("the name of a class", name, str)
        require_instance(f"the class {name}", traffic, Traffic)
    rated = {name: each.priority or 0 for name, each in mix.items() if each.rate is not None}
    if not rated:
        raise ValueError("a mix needs a class with a rate")
    lowest = min(rated, key=rated.__getitem__)
    for name, traffic in mix.items():
        if traffic.rate is None and (traffic.priority or 0) > rated[lowest]:
            raise ValueError(
                f"{name} has no rate and a higher priority than {lowest}, so it would leave that nothing"
            )


def _check_batches(forecaster: Forecaster, caps: Caps) -> None:
    for name, each in forecaster.classes.items():
        if each.rate is None and each.demand.capacity(caps) == math.inf:
            raise ValueError(f"{name} has no rate, and no quota limits it; give it one or the other")


def _read(traffic: Traffic, of_class: str) -> list[Trace]:
    traces = read_traces(traffic.traces, may_be_none=bool(of_class))
    if not any(trace.status == "finished" for trace in traces):
        raise ValueError(f"no trace{of_class} is of a run that finished, so there is nothing to replay")
    return traces


def _needed(forecaster: Forecaster, cap: Cap) -> float:
    return sum(each.demand.needed(cap, each.rate or 0) for each in forecaster.classes.values())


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
    needed = sum(
        each.demand.needed(CONCURRENCY, best.classes[name].throughput)
        for name, each in forecaster.classes.items()
    )
    for too_few in sorted({int(share * needed) for share in _SHORTFALLS} - {0}):
        yield forecaster.forecast({**caps, CONCURRENCY: too_few}, best.rate)
    concurrency = math.ceil(needed / _HIGHEST_LOAD)
    while best.p95 is not None and 0 < concurrency < caps.get(CONCURRENCY, math.inf):
        yield (forecast := forecaster.forecast({**caps, CONCURRENCY: concurrency}, best.rate))
        if _is_within(_ALIKE, forecast, best) and needed / concurrency < _SAFE_LOAD:
            return
        concurrency = math.ceil(concurrency * (1.25 if _is_within(2, forecast, best) else 2))


def _is_within(factor: float, forecast: Forecast, best: Forecast) -> bool:
    return all(_p95(each) <= factor * _p95(best.classes[name]) for name, each in forecast.classes.items())


def _p95(forecast: ClassForecast) -> float:
    return math.inf if forecast.p95 is None else forecast.p95


def _other_rates(forecaster: Forecaster, caps: Caps, best: Forecast) -> Iterator[Forecast]:
    """Forecasts at higher rates if the goals are met, to show the headroom, and otherwise at lower ones."""
    capacity = forecaster.capacity(caps)
    if best.p95 is None:
        capacity = min(capacity, best.throughput)
    for rate in (float(f"{load * capacity:.2g}") for load in _LOADS):
        if SLOWEST_RATE <= rate <= FASTEST_RATE and (
            rate > best.rate if best.meets_goals else rate < best.rate
        ):
            yield forecaster.forecast(caps, rate)


def _choose(curve: Sequence[Forecast], needed: float) -> Forecast | None:
    """The lowest safe concurrency that meets each goal with time to spare, or else as well as any does."""
    best = curve[-1]
    if not best.meets_goals:
        return None
    wanted = {
        name: min(max(each.goal * _SPARE, _p95(each) * _ALIKE), each.goal)
        for name, each in best.classes.items()
        if each.goal is not None
    }
    for each in curve:
        is_safe = each.concurrency and needed / each.concurrency < _SAFE_LOAD and each.meets_goals
        if is_safe and all(_p95(each.classes[name]) <= seconds for name, seconds in wanted.items()):
            return each
    return best


def _binding(forecaster: Forecaster, caps: Caps, best: Forecast) -> Cap | None:
    """The limit that costs the most time or, if none costs any, the one that is nearest to being used up."""
    classes = forecaster.classes
    if best.p95 is not None and any(
        each.unlimited_p95 > (each.goal or math.inf) for each in classes.values()
    ):
        return None
    if forecaster.batches and best.p95 is not None:  # others wait at the limit that a batch keeps full
        used = loads(caps, {each: best.classes[name].throughput for name, each in classes.items()})
        return max(used, key=used.__getitem__)
    capacities = {cap: forecaster.capacity({cap: limit}) for cap, limit in caps.items()}
    scarce = sorted((cap for cap in caps if capacities[cap] < math.inf), key=capacities.__getitem__)

    def slowdown(forecast: Forecast) -> float:
        return max(_p95(forecast.classes[name]) / (each.unlimited_p95 or 1) for name, each in classes.items())

    def slowdown_under_only(cap: Cap) -> float:
        only = {each: limit for each, limit in caps.items() if each == cap or each not in scarce}
        return slowdown(forecaster.forecast(only, best.rate))

    if best.p95 is None or slowdown(best) <= _ALIKE or len(scarce) <= 1:
        return next(iter(scarce), None)
    return max(scarce, key=slowdown_under_only)


def _tool_calls(scripts: Sequence[Script]) -> Iterator[tuple[Task, float]]:
    """Every tool call, with the seconds that it waited for a limit."""
    for span in (span for script in scripts for span in script.parts):
        if isinstance(span.record, Task) and span.record.attempts:
            yield span.record, span.started - span.ready


def _about_traces(given: Sequence[Trace], classes: Mapping[str, list[Script]], caps: Caps) -> Iterator[str]:
    scripts = [script for each in classes.values() for script in each]
    if unfinished := Counter(trace.status for trace in given if trace.status != "finished"):
        counts = ", ".join(f"{number} {status}" for status, number in unfinished.items())
        yield f"Runs that did not finish are left out: {counts}."
    for of_class, each in classes.items():
        if len(each) < _FEW_TRACES:
            count = f"Traces{of_class}: only {len(each)}."
            yield f"{count} A p95 needs {_FEW_TRACES} or more, and is better with 100."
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


def _about_replays(forecaster: Forecaster, caps: Caps, best: Forecast) -> Iterator[str]:
    if best.load is None or (sample := forecaster.sample(caps, forecaster.rates(best.rate))) is None:
        return
    if best.p95 is not None and best.load > _SAFE_LOAD:
        yield f"This needs {best.load:.0%} of the quota. There waits vary widely, and the p95 is rough."
    for name, each in forecaster.classes.items():
        if best.classes[name].p95 is not None and (runs := sample.runs.get(each, math.inf)) < _FEW_TRACES:
            yield f"Runs of {name} that were replayed: only {runs}, so its p95 is rough."
        elif each in sample.rare:
            yield f"Runs of {name} are rare, so more were replayed, which leaves the others a little less."
    if sample.share < 1:
        share = f"{100 * sample.share:.2g}%"
        yield f"For speed, {share} of the traffic was replayed, against that share of each limit."
