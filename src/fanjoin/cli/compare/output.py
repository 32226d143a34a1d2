"""Where a comparison goes: the terminal, JSON, a page, and a folder of traces."""

import json as json_module
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path

from fanjoin.bench.comparison.report import HEADINGS, Report, Section, faults, guesses, summary_row, times
from fanjoin.bench.comparison.results import Trial
from fanjoin.bench.pages.comparison import comparison_page
from fanjoin.cli.options import saved
from fanjoin.cli.terminal import display
from fanjoin.cli.terminal.exits import BAD_INPUT, stop
from fanjoin.cli.terminal.waterfall import one_line

_WIDTH = 100


def check_targets(*, html: Path | None, traces: Path | None, questions: Path | None) -> None:
    """Check that the page and the traces can be written, before any tokens are spent."""
    try:
        if html is not None:
            existed = html.exists()
            if questions is not None and saved.is_source(html, [questions]):
                raise ValueError(f"--html would overwrite the questions in {questions}")
            html.open("a").close()
            if not existed:
                html.unlink()
        if traces is not None:
            traces.mkdir(parents=True, exist_ok=True)
            if any(traces.iterdir()):
                raise ValueError(f"--traces needs a new or empty folder, and {traces} has files in it")
    except OSError as error:
        raise saved.cannot_write(error.filename, error) from None


def save_trace(folder: Path, job: str, trial: Trial) -> None:
    """Save a run's trace in its planner's own folder, since `tune` takes the traces of one planner."""
    repeat = f"-{trial.repeat}" * (trial.repeat > 1)
    path = (
        folder / re.sub(r"[^\w-]+", "-", trial.planner).strip("-") / f"{job}-{trial.number:03}{repeat}.json"
    )
    path.parent.mkdir(exist_ok=True)
    path.write_text(json_module.dumps(trial.result.trace), encoding="utf-8")


def publish(report: Report, *, json: bool, html: Path | None) -> None:
    if json:
        display.show_json(report.json)
    else:
        print(*_lines(report), sep="\n", flush=True)
    if html is not None:
        page = comparison_page(report)
        try:
            saved.write(html, page)
        except ValueError as error:
            stop(str(error), BAD_INPUT)
        display.tell(f"wrote {html}")


def _lines(report: Report) -> Iterator[str]:
    yield from textwrap.wrap(one_line(report.conditions), _WIDTH)
    for section in report.sections:
        yield ""
        yield from _section(section)
    yield ""
    yield from textwrap.wrap(" ".join(report.notes), _WIDTH, break_on_hyphens=False)


def _section(section: Section) -> Iterator[str]:
    comparison = section.comparison
    yield one_line(f"== {section.name}. {section.description}")
    yield from display.aligned([HEADINGS, *(summary_row(*each) for each in comparison.planners.items())])
    for speedup in comparison.speedups:
        yield one_line(f"Speed-up of {speedup.planner} over {speedup.over}: {times(speedup)}")
    yield from map(one_line, guesses(comparison))
    yield from map(one_line, faults(comparison))
