"""The command line."""

import typer

from fanjoin.cli.run import run

app = typer.Typer(
    add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None
)
app.command()(run)


@app.callback()
def _fanjoin() -> None:
    """Run an LLM agent, starting each task the moment its inputs exist."""


def main() -> None:
    app(prog_name="fanjoin")
