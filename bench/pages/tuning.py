"""What `fanjoin tune --html` writes."""

from collections.abc import Sequence
from xml.etree.ElementTree import Element

from fanjoin.bench.pages.markup import Content, tag
from fanjoin.bench.pages.page import headline, note, notice, page, section, side_by_side, table
from fanjoin.bench.pages.plots import Bar, bar_plot, colour, line_plot
from fanjoin.bench.tuning.forecast import Forecast
from fanjoin.bench.tuning.results import Tuning, conditions, main_figure, seconds, tables


def tuning_page(tuning: Tuning) -> str:
    capped = [(each.concurrency, each) for each in tuning.by_concurrency if each.concurrency]
    all_plots: list[Content] = [
        _shares(tuning),
        _plots(capped, "Concurrency", tuning.goal),
        _plots([(each.rate, each) for each in tuning.by_rate], "Arrivals a second", tuning.goal),
    ]
    if tuning.goal is None:
        all_plots.append(None)  # the table of classes has none
    subject = "mix" if tuning.goal is None else "goal"
    return page(
        f"The {subject} is {'within' if tuning.limits else 'out of'} reach",
        note(conditions(tuning)),
        headline(_figures(tuning) | {"Binding limit": tuning.binding or "none"}),
        tag("p", tuning.verdict),
        tag("pre", repr(tuning.limits)) if tuning.limits else None,
        map(notice, tuning.notes),
        (
            section(heading, plots, table(rows[0], rows[1:]))
            for (heading, rows), plots in zip(tables(tuning).items(), all_plots, strict=True)
        ),
        note(
            "A latency is unbounded, and has no point in a plot, where runs arrive faster than they can end."
        ),
    )


def _figures(tuning: Tuning) -> dict[str, str]:
    if tuning.goal is None:
        return {
            f"{name}: {'p95' if each.rate else 'runs a second'}": main_figure(each)
            for name, each in tuning.forecast.classes.items()
        }
    return {
        "Goal": f"{tuning.goal:g} s",
        "Predicted p95": seconds(tuning.forecast.p95),
        "With no limits": seconds(tuning.unlimited_p95),
        "Runs a second": f"{tuning.forecast.throughput:,.3g} of {tuning.rate:g}",
    }


def _shares(tuning: Tuning) -> Element | None:
    bars = [
        Bar(limit, needed / allowed, f"{needed / allowed:.0%}", colour=colour(limit == tuning.binding))
        for limit, needed, allowed in tuning.uses
        if allowed
    ]
    return bar_plot("Share of the quota", bars, level=1) if bars else None


def _plots(curve: Sequence[tuple[float, Forecast]], x_label: str, goal: float | None) -> Content:
    if len(curve) < 2:
        return None
    if goal is None:
        return _plots_of_mix(curve, x_label)
    throughput = {"runs that end": [(x, each.throughput) for x, each in curve]}
    plots = [line_plot("Throughput, in runs a second", throughput, x_label=x_label)]
    latency = {
        "p50": [(x, each.p50) for x, each in curve if each.p50 is not None],
        "p95": [(x, each.p95) for x, each in curve if each.p95 is not None],
    }
    if latency["p95"]:
        plots.append(line_plot("Latency, in seconds", latency, x_label=x_label, level=("goal", goal)))
    return side_by_side(plots)


def _plots_of_mix(curve: Sequence[tuple[float, Forecast]], x_label: str) -> Content:
    classes = curve[0][1].classes
    throughput = {name: [(x, each.classes[name].throughput) for x, each in curve] for name in classes}
    plots = [line_plot("Throughput, in runs a second", throughput, x_label=x_label)]
    for name, first in classes.items():
        if points := [(x, p95) for x, each in curve if (p95 := each.classes[name].p95) is not None]:
            level = None if first.goal is None else ("goal", first.goal)
            plots.append(
                line_plot(f"Latency of {name}, in seconds", {"p95": points}, x_label=x_label, level=level)
            )
    return side_by_side(plots)
