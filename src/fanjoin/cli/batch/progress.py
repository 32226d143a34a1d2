"""How far a batch has got: a bar in a terminal, and elsewhere a line now and then."""

import asyncio
import sys
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn
from rich.table import Column

from fanjoin.cli.terminal import display
from fanjoin.dispatch.concurrency import Nursery

_SECONDS_PER_FRAME, _SECONDS_PER_LINE = 0.25, 10


class BatchProgress:
    """The count of questions by how they ended. Those that finished `earlier` are no part of the rate."""

    def __init__(self, total: int, earlier: int) -> None:
        self.counts = Counter(finished=earlier)
        self._total, self._earlier = total, earlier

    @property
    def summary(self) -> str:
        return f"{self.counts['finished']:,} of {self._total:,} finished{self._others}"

    def line(self, seconds: float) -> str:
        ended = self.counts.total()
        text = f"{ended:,}/{self._total:,}{self._others}"
        if ended == self._earlier or not seconds:
            return text
        rate = (ended - self._earlier) / seconds
        left = timedelta(seconds=round((self._total - ended) / rate))
        return f"{text}, {60 * rate:,.1f}/min, {left} left"

    @asynccontextmanager
    async def shown(self) -> AsyncIterator[None]:
        console = Console(stderr=True)
        is_live = sys.stderr.isatty() and console.is_interactive
        words = TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True))
        bar = Progress(BarColumn(), words, console=console, transient=True, auto_refresh=False)
        task = bar.add_task(self.line(0), total=self._total, completed=self._earlier)

        async def tick() -> None:
            clock = asyncio.get_running_loop().time
            began = clock()
            while True:
                await asyncio.sleep(_SECONDS_PER_FRAME if is_live else _SECONDS_PER_LINE)
                line = self.line(clock() - began)
                if is_live:
                    bar.update(task, description=line, completed=self.counts.total(), refresh=True)
                else:
                    display.tell(line)

        with bar if is_live else nullcontext():
            async with Nursery() as nursery:
                nursery.spawn(tick())
                yield

    @property
    def _others(self) -> str:
        return "".join(f", {count:,} {name}" for name, count in self.counts.items() if name != "finished")
