"""Runs at ten times their usual size: how CPU time and memory grow, and the longest turn of the loop."""

import asyncio
import gc
import selectors
import sys
import tempfile
import threading
import time
import tracemalloc
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from fanjoin.adapters.otel.telemetry import OpenTelemetry
from fanjoin.adapters.sqlite.journal import SQLiteJournal
from fanjoin.bench.cases.support.large_runs import RUNS, LargeRun
from fanjoin.bench.cases.support.load import Table
from fanjoin.kernel.budget import Budget
from fanjoin.kernel.kernel import Kernel
from fanjoin.kernel.run import Run
from fanjoin.kernel.tools.tool import tool
from fanjoin.kernel.trace.events import ResultEvent
from fanjoin.kernel.trace.result import Result

MODES = ("plain", "stream", "telemetry", "sqlite", "memory", "resume")
"""With "memory", a run without a journal pauses at its end and is resumed. "resume" is from SQLite."""

_UNCAPPED = Budget(seconds=None, model_calls=None, tool_calls=None)


class Cost(NamedTuple):
    """The CPU seconds of a run, and of the longest turn of the loop without the garbage collector's."""

    seconds: float
    longest_turn: float
    longest_collection: float
    peak_bytes: int


@tool(approval=True)
async def confirm() -> None:
    """Pauses the run."""


async def prepare(large: LargeRun, mode: str, folder: str) -> tuple[Kernel, Callable[[], Awaitable[Result]]]:
    """The kernel, and what is to be measured."""

    async def pausing(run: Run, question: str) -> Any:
        answer = await run.solve(large.planner, question)
        await run.call("confirm")
        return answer

    pauses = mode in ("memory", "resume")
    kernel = Kernel(
        pausing if pauses else large.planner,
        model=large.model(),
        tools=[*large.tools, confirm] if pauses else large.tools,
        journal=SQLiteJournal(Path(folder, "runs.db")) if mode in ("sqlite", "resume") else None,
        telemetry=_telemetry() if mode == "telemetry" else None,
        approver=lambda pending, _: None if pending.tool == "confirm" else True,
        budget=_UNCAPPED,
    )

    async def start() -> Result:
        return await kernel.run("?", history=large.history)

    async def stream() -> Result:
        async with kernel.stream("?", history=large.history) as events:
            (result,) = [each.result async for each in events if isinstance(each, ResultEvent)]
        return result

    stored = await start() if mode == "resume" else None

    async def resume() -> Result:
        paused = stored or await start()
        return await kernel.resume(paused.run_id, approve=[each.id for each in paused.pending])

    return kernel, resume if pauses else stream if mode == "stream" else start


def _telemetry() -> OpenTelemetry:
    from opentelemetry.sdk.trace import TracerProvider

    return OpenTelemetry(tracer_provider=TracerProvider(), content=True)


class TimedSelector(selectors.DefaultSelector):
    """The loop polls its selector once a turn, so this sees every turn without keeping the loop busy."""

    def __init__(self) -> None:
        super().__init__()
        self.reset()

    def reset(self) -> None:
        self.longest_turn = self.longest_collection = 0.0
        self._turn_began = self._collection_began = time.thread_time()

    def select(self, timeout: float | None = None) -> Any:
        self.longest_turn = max(self.longest_turn, time.thread_time() - self._turn_began)
        ready = super().select(timeout)
        self._turn_began = time.thread_time()
        return ready

    def on_collection(self, phase: str, _: object) -> None:
        if threading.current_thread() is not threading.main_thread():
            return
        if phase == "start":
            self._collection_began = time.thread_time()
        else:
            seconds = time.thread_time() - self._collection_began
            self.longest_collection = max(self.longest_collection, seconds)
            self._turn_began += seconds


def measure(large: LargeRun, mode: str, *, traces_memory: bool = False) -> Cost:
    selector = TimedSelector()
    with (
        tempfile.TemporaryDirectory() as folder,
        asyncio.Runner(loop_factory=lambda: asyncio.SelectorEventLoop(selector)) as runner,
    ):
        kernel, work = runner.run(prepare(large, mode, folder))
        gc.collect()
        gc.callbacks.append(selector.on_collection)
        if traces_memory:
            tracemalloc.start()
        started = time.process_time()
        selector.reset()
        try:
            result = runner.get_loop().run_until_complete(work())
            seconds, peak = time.process_time() - started, tracemalloc.get_traced_memory()[1]
            cost = Cost(seconds, selector.longest_turn, selector.longest_collection, peak)
        finally:
            tracemalloc.stop()
            gc.callbacks.remove(selector.on_collection)
            runner.run(kernel.aclose())
    states = {task.state for task in result.tasks if task.tool != "confirm"}
    if result.status != "finished" or states != {large.ends_as}:
        raise RuntimeError(f"the run went wrong, so its cost means nothing: {result.status}, {states}")
    return cost


def row(name: str, mode: str) -> list[str]:
    """Tracing memory slows a run down, so that takes runs of its own."""
    small, large, small_traced, large_traced = (
        measure(RUNS[name](scale), mode, traces_memory=traces)
        for traces in (False, True)
        for scale in (1, 10)
    )
    return [
        name,
        mode,
        f"{large.seconds:.2f} s",
        f"{large.seconds / small.seconds:.1f}",
        f"{large_traced.peak_bytes / 1e6:.1f} MB",
        f"{large_traced.peak_bytes / small_traced.peak_bytes:.1f}",
        f"{large.longest_turn * 1000:.0f} ms",
        f"{large.longest_collection * 1000:.0f} ms",
    ]


HEADINGS = ["Run", "Mode", "CPU", "Growth", "Peak memory", "Growth", "Longest turn", "Longest collection"]


def report(names: Sequence[str] = tuple(RUNS), modes: Sequence[str] = ("plain", "sqlite")) -> Table:
    for mode in modes:  # so that no row pays for imports
        measure(RUNS["replans"](1), mode)
    return [HEADINGS, *(row(name, mode) for name in names for mode in modes)]


if __name__ == "__main__":  # the arguments are names of runs and of modes; by default, all
    if unknown := set(sys.argv[1:]) - {*RUNS, *MODES}:
        sys.exit(f"{min(unknown)!r} is none of {', '.join([*RUNS, *MODES])}")
    chosen = [[each for each in names if each in sys.argv] or list(names) for names in (RUNS, MODES)]
    print(*(" | ".join(each) for each in report(*chosen)), sep="\n")
