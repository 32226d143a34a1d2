"""How a command ends when it does not succeed."""

from typing import NoReturn

import typer

from fanjoin.cli.terminal import display

NOT_FINISHED, BAD_INPUT, PAUSED, JOURNAL_FAILED, BUSY, INTERRUPTED = 1, 2, 3, 4, 5, 130


def stop(message: str, code: int) -> NoReturn:
    display.tell(message)
    raise typer.Exit(code)
