"""What a SQLite journal adds to the eight-lookup workload: a simulated model, a real clock and disk."""

import asyncio
import statistics
import tempfile
from functools import wraps
from pathlib import Path
from typing import Any, NamedTuple

from fanjoin.adapters.sqlite.journal import SQLiteJournal
from fanjoin.bench.cases.support.load import Table
from fanjoin.bench.simulation.workload import Workload
from fanjoin.kernel.journal.store import Journal
from fanjoin.kernel.kernel import Kernel
from fanjoin.kernel.tools.tool import Effect, tool
from fanjoin.planners.compiler.compiler import Compiler

PAIRS = 10
EFFECTS: tuple[Effect, ...] = ("read", "once")


class Timing(NamedTuple):
    """The times of one run, in seconds from its start."""

    seconds: float
    starts: list[float]
    """When each tool began, as the tool itself measured it."""
    plan_ended: float
    """When the plan ended, as the provider measured it."""

    @property
    def mid_stream(self) -> int:
        return sum(start < self.plan_ended for start in self.starts)


async def time_run(seed: int, effect: Effect, journal: Journal | None) -> Timing:
    """A seed fixes the question and all its delays. The time includes opening the journal's connection."""
    work, clock = Workload("eight-lookups", size=1, seed=seed), asyncio.get_running_loop().time
    (search,), (question,), starts = work.tools, work.questions, []

    @wraps(search.fn)
    async def watched(**args: Any) -> Any:
        starts.append(clock() - began)
        return await search(**args)

    tools = [tool(watched, effect=effect)]
    async with Kernel(Compiler(), model=work.provider.model(), tools=tools, journal=journal) as kernel:
        began = clock()
        result = await kernel.run(question.text)
        seconds = clock() - began
    if len(starts) != 8 or result.status != "finished" or not (ended := work.provider.log[0].ended):
        raise RuntimeError(f"the run went wrong, so its time means nothing: {result}")
    return Timing(seconds, starts, ended - began)


async def measure(effect: Effect, journal: Journal, pairs: int = PAIRS) -> list[tuple[Timing, Timing]]:
    """Each question without the journal and with it. They take turns to go first."""
    timings = []
    for seed in range(pairs):
        order = (journal, None) if seed % 2 else (None, journal)
        timed = {each: await time_run(seed, effect, each) for each in order}
        timings.append((timed[None], timed[journal]))
    return timings


def report() -> Table:
    table = [["Tools", "Mean run", "Added", "Worst pair", "Median delay of a start", "Started mid-stream"]]
    for effect in EFFECTS:
        # Here, since the system's folder for temporary files may be in memory.
        with tempfile.TemporaryDirectory(dir=".") as folder:
            pairs = asyncio.run(measure(effect, SQLiteJournal(Path(folder, "runs.db"))))
        bare, kept = (statistics.mean(each.seconds for each in side) for side in zip(*pairs, strict=True))
        delays = [late - early for a, b in pairs for early, late in zip(a.starts, b.starts, strict=True)]
        early, still = (sum(each.mid_stream for each in side) for side in zip(*pairs, strict=True))
        table.append(
            [
                f'`"{effect}"`',
                f"{bare:.2f} s",
                f"{kept / bare - 1:.2%}",
                f"{max(b.seconds / a.seconds for a, b in pairs) - 1:.2%}",
                f"{statistics.median(delays) * 1000:.1f} ms",
                f"{still} of {len(delays)}; {early} without the journal",
            ]
        )
    return table


if __name__ == "__main__":
    print(*(" | ".join(row) for row in report()), sep="\n")
