"""The page of `fanjoin compare`."""

from collections.abc import Iterator
from xml.etree.ElementTree import Element

from fanjoin.bench.comparison.estimates import NEVER
from fanjoin.bench.comparison.report import HEADINGS, Report, faults, guesses, seconds, summary_row, times
from fanjoin.bench.comparison.results import Comparison, Trial
from fanjoin.bench.pages.markup import tag
from fanjoin.bench.pages.page import note, notice, page, section, side_by_side, table
from fanjoin.bench.pages.plots import Bar, Point, bar_plot, colour, line_plot
from fanjoin.kernel.values.previews import preview

_MOST_MISSES = 100
_MAX_CELL_CHARS = 300


def comparison_page(report: Report) -> str:
    return page(
        "Planners compared" + (" (simulated)" if report.model is None else ""),
        (notice if report.assumptions else note)(report.conditions),
        note(" ".join(report.notes)),
        (
            section(name, note(about) if about else None, _findings(found))
            for name, about, found in report.sections
        ),
    )


def _findings(comparison: Comparison) -> Iterator[Element]:
    yield table(HEADINGS, (summary_row(*each) for each in comparison.planners.items()))
    yield from map(note, guesses(comparison))
    yield from map(notice, faults(comparison))
    curves = {name: _finished_by(comparison, name) for name in comparison.planners}
    if comparison.speedups:
        yield _speedups(comparison)
    yield side_by_side(
        tag("div", _times(comparison, "p50"), _times(comparison, "p95")),
        line_plot("Runs finished, in percent", curves, x_label="seconds"),
    )
    if misses := [each for each in comparison.trials if not each.finished or each.right is False]:
        shown = f"; the first {_MOST_MISSES} are shown" if len(misses) > _MOST_MISSES else ""
        rows = map(_miss, misses[:_MOST_MISSES])
        yield tag(
            "details",
            tag("summary", f"Failed or wrong: {len(misses)} of {len(comparison.trials)} runs{shown}"),
            table(("Planner", "Question", "Expected", "Outcome"), rows, text_columns=4),
        )


def _speedups(comparison: Comparison) -> Element:
    names, bars = list(comparison.planners), []
    for each in comparison.speedups:
        low, median, high = (
            None if each.meaningless else _drawable(value) for value in (each.low, each.median, each.high)
        )
        figure, _, remark = times(each).partition(" ")
        bars.append(
            Bar(
                f"{each.planner} over {each.over} {remark}",
                median,
                figure,
                None if low is None or high is None else (low, high),
                colour(names.index(each.planner)),
            )
        )
    return bar_plot("Speed-up", bars, level=1)


def _times(comparison: Comparison, measure: str) -> Element:
    found = {name: getattr(summary, measure) for name, summary in comparison.planners.items()}
    bars = [
        Bar(name, _drawable(time), seconds(time), colour=colour(index))
        for index, (name, time) in enumerate(found.items())
    ]
    return bar_plot(f"Time, {measure}", bars)


def _drawable(value: float | None) -> float | None:
    return None if value == NEVER else value


def _finished_by(comparison: Comparison, planner: str) -> list[Point]:
    """Steps that stop short of 100 by the share of runs that failed."""
    ends = sorted(each.seconds for each in comparison.trials if each.planner == planner)
    step = 100 / len(ends)
    return [(end, step * count) for done, end in enumerate(ends) if end < NEVER for count in (done, done + 1)]


def _miss(trial: Trial) -> list[str]:
    result = trial.result
    outcome = result.answer if trial.finished else f"{result.status}: {result.reason}"
    cells = (trial.planner, f"{trial.number}. {trial.question.text}", trial.question.answer or "", outcome)
    return [preview(cell, _MAX_CELL_CHARS) for cell in cells]
