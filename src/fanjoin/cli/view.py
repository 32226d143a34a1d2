"""`fanjoin view`: one run as a page."""

import os
from pathlib import Path
from typing import Annotated

import typer

from fanjoin.bench.pages import view as viewing
from fanjoin.bench.pages.markup import printable
from fanjoin.cli.options import saved
from fanjoin.cli.terminal import display
from fanjoin.cli.terminal.exits import BAD_INPUT, stop


def view(
    trace: Annotated[str, typer.Argument(metavar="TRACE", help=saved.HELP, show_default=False)],
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            metavar="FILE",
            help="By default TRACE's name, with .html. An .svg file gets the timeline as a picture.",
        ),
    ] = None,
    run_id: Annotated[
        str | None, typer.Option(metavar="ID", help="Which of several runs to show. By default, the slowest.")
    ] = None,
) -> None:
    """Write a run's timeline, its critical path and where its time went, as one HTML file."""
    try:
        traces = saved.read([trace])
        chosen = viewing.choose(traces, run_id)
        output = output or _beside(trace)
        saved.check_target(output, [trace])
        saved.write(output, viewing.view(chosen, svg=output.suffix.lower() == ".svg"))
    except ValueError as error:
        stop(str(error), BAD_INPUT)
    if len(traces) > 1 and run_id is None:
        display.tell(f"showing the slowest of {len(traces):,} runs, {chosen.run_id}; --run-id picks another")
    print(printable(str(output)))


def _beside(trace: str) -> Path:
    if os.path.isfile(trace) and trace != saved.STANDARD_INPUT:
        return Path(trace).with_suffix(".html")
    return Path(trace, "trace.html") if os.path.isdir(trace) else Path("trace.html")
