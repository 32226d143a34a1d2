"""The command line."""

import os
import sys

import typer

from fanjoin.cli.batch.command import batch
from fanjoin.cli.compare.command import compare
from fanjoin.cli.run.commands import resume, run
from fanjoin.cli.runs import runs
from fanjoin.cli.tune import tune
from fanjoin.cli.view import view
from fanjoin.cli.worker import worker
from fanjoin.kernel.tasks.threads import threads_at_work

app = typer.Typer(
    add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None
)
app.command()(run)
app.command()(resume)
app.command()(runs)
app.command()(batch)
app.command()(worker)
app.command()(compare)
app.command()(tune)
app.command()(view)


@app.callback()
def _fanjoin() -> None:
    """Run an LLM agent, starting each task the moment its inputs exist."""


def main() -> None:
    try:
        app(prog_name="fanjoin")
    except SystemExit as ending:
        if threads_at_work() and isinstance(ending.code, int):  # a stuck tool must not hang the command
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(ending.code)
        raise
