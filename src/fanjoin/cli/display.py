"""What `fanjoin run` shows: tasks as they go, then the waterfall and the answer."""

import asyncio
import json
import os
import sys
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager, nullcontext, redirect_stdout

from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from fanjoin import Result
from fanjoin.cli.waterfall import Waterfall, one_line, printable
from fanjoin.kernel.events import Event
from fanjoin.kernel.values import to_text

_LIVE_ANSWER_CHARS = 200


def tell(message: str) -> None:
    """One line on standard error."""
    print(f"fanjoin: {one_line(message)}", file=sys.stderr)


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


async def watch(events: AsyncIterator[Event], waterfall: Waterfall) -> Result:
    """Follow a run to its result. In a terminal, show it live."""
    console, clock = Console(stderr=True), asyncio.get_running_loop().time
    began = clock()

    def picture() -> Group:
        last = max(console.height - 6, 1)
        table = waterfall.table(clock() - began, console.width, last=last, plain=console.options.ascii_only)
        return Group(table, Text(one_line(waterfall.answer[-_LIVE_ANSWER_CHARS:])))

    live = Live(console=console, get_renderable=picture, transient=True, refresh_per_second=10)
    with live if sys.stderr.isatty() else nullcontext():
        async for event in events:
            waterfall.take(event)
            if event.type == "result":
                return event.result
    raise AssertionError("every run ends with a result")


def show(result: Result, waterfall: Waterfall) -> None:
    console = Console(highlight=False, width=None if sys.stdout.isatty() else 110)
    if result.tasks or result.status != "failed":  # or else the line that names the cause says it all
        for line in console.render_lines(
            waterfall.table(result.seconds, console.width, plain=console.options.ascii_only), pad=False
        ):
            text = Text.assemble(*((segment.text, segment.style or "") for segment in line))
            text.rstrip()
            console.print(text)
        counts = f"{_count(result.usage.model_calls, 'model call')}, {_count(len(result.tasks), 'task')}"
        console.print(Text(f"{result.status} in {result.seconds:.2f} s: {counts}", "dim"))
    if result.status == "finished":
        print(f"\n{printable(to_text(result.answer))}")
    elif result.partial is not None:
        print(f"\nPartial answer: {printable(to_text(result.partial))}")


def show_json(result: Result) -> None:
    print(json.dumps(result.trace), flush=True)
    os.dup2(2, 1)  # a tools file may still print at exit


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
