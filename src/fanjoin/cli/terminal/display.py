"""What `fanjoin run` shows: tasks as they go, then the waterfall and the answer."""

import asyncio
import io
import json
import os
import sys
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout

from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from fanjoin import Result
from fanjoin.bench.pages.markup import printable
from fanjoin.cli.terminal.waterfall import Waterfall, one_line
from fanjoin.kernel.trace.events import Event
from fanjoin.kernel.values.convert import to_text

_LIVE_ANSWER_CHARS = 200


def tell(message: str) -> None:
    """One line on standard error."""
    print(f"fanjoin: {one_line(message)}", file=sys.stderr)


def aligned(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    """The rows in columns. Padded here, as a table fitted to the window would cut figures short."""
    first, *widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for name, *cells in rows:
        yield "  ".join([one_line(name).ljust(first), *map(str.rjust, cells, widths)])


@contextmanager
def stdout_reserved() -> Iterator[None]:
    """Send what tools print, and what their child processes print, to standard error."""
    sys.stdout.flush()
    real = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(real, 1)
        os.close(real)


def escape_unencodable() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


class Screen:
    """The display of a run's events, which is redrawn live when standard error is a terminal."""

    def __init__(self) -> None:
        self.waterfall = Waterfall()
        self._render: Callable[[], Group] | None = None
        self._live: Live | None = None
        self._is_suspended = False

    async def watch(self, events: AsyncIterator[Event]) -> Result:
        console, clock = Console(stderr=True), asyncio.get_running_loop().time
        waterfall = self.waterfall
        began = clock()

        def render() -> Group:
            last, plain = max(console.height - 6, 1), console.options.ascii_only
            table = waterfall.table(clock() - began, console.width, last=last, plain=plain)
            return Group(table, Text(one_line(waterfall.answer[-_LIVE_ANSWER_CHARS:])))

        waterfall.answer, self._render = "", render if sys.stderr.isatty() else None
        self._redraw()
        try:
            async for event in events:
                waterfall.update(event)
                began = min(began, clock() - event.time)  # a run that is resumed began earlier
                if event.type == "result":
                    return event.result
        finally:
            self._render = None
            self._redraw()
        raise AssertionError("every run ends with a result")

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """Hide the live display for the length of the block, so that a prompt can use the terminal."""
        self._is_suspended = True
        self._redraw()
        try:
            yield
        finally:
            self._is_suspended = False
            self._redraw()

    def _redraw(self) -> None:
        if self._live is not None:
            self._live.stop()
            self._live = None
        if self._render is not None and not self._is_suspended:
            # Not the old `Live`, which would begin by erasing as many lines as it last drew.
            self._live = Live(
                console=Console(stderr=True),
                get_renderable=self._render,
                transient=True,
                refresh_per_second=10,
            )
            self._live.start()


def show(result: Result, waterfall: Waterfall) -> None:
    console = Console(highlight=False, width=None if sys.stdout.isatty() else 110)
    # A run that failed before any task needs only its error message.
    if result.tasks or result.status != "failed":
        for line in console.render_lines(
            waterfall.table(result.seconds, console.width, plain=console.options.ascii_only), pad=False
        ):
            text = Text.assemble(*((segment.text, segment.style or "") for segment in line))
            text.rstrip()
            console.print(text)
        counts = f"{counted(result.usage.model_calls, 'model call')}, {counted(len(result.tasks), 'task')}"
        console.print(Text(f"{result.status} in {result.seconds:.2f} s: {counts}", "dim"))
    if result.status == "finished":
        print(f"\n{printable(to_text(result.answer))}")
    elif result.partial is not None:
        print(f"\nPartial answer: {printable(to_text(result.partial))}")


def show_json(data: object) -> None:
    print(json.dumps(data), flush=True)
    os.dup2(2, 1)  # the user's tools may print at exit, which must not follow the JSON


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
