"""One figure for one contender. The tools keep a log, and a run that skipped any work raises."""

import asyncio
import gc
import statistics
import sys
import time
import tracemalloc
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any

from fanjoin.bench.peers import workloads
from fanjoin.bench.peers.server import model_server
from fanjoin.bench.peers.workloads import (
    ANSWER,
    KEYS,
    PAIRS,
    GraphTool,
    NumberTool,
    Runner,
    Step,
    TextTool,
    value_of,
)

_GRAPH_SEEDS = range(5)
_LEAST_RUNS = 5
_LEAST_CPU_SECONDS = 1.5
_TIMEOUT_SECONDS = 600


class WorkNotDone(Exception):
    """The error of a run that skipped work or gave a wrong result, so that its figure is void."""


async def over_critical_path(build: Callable[[list[Step], GraphTool], Runner]) -> float:
    await _time_graph(build, [Step(0, []), Step(0, [0])])  # pays for what is imported on first use
    graphs = [workloads.random_graph(seed) for seed in _GRAPH_SEEDS]
    return statistics.mean(
        [await _time_graph(build, each) / workloads.critical_path(each) for each in graphs]
    )


async def microseconds_per_task(build: Callable[[int, NumberTool], Runner], count: int) -> float:
    """A run must give the tool each number below `count`, and give back the greatest result."""
    log: list[int] = []

    async def increment(x: int) -> int:
        """Add one."""
        log.append(x)
        return x + 1

    return 1e6 * await _cpu_per_run(build(count, increment), log, range(count), count) / count


async def milliseconds_per_run(open: Callable[[str, TextTool], AbstractAsyncContextManager[Runner]]) -> float:
    log: list[str] = []

    async def lookup(key: str) -> str:
        """Give the value of a key."""
        log.append(key)
        return value_of(key)

    async with model_server() as url, open(url, lookup) as run:
        return 1e3 * await _cpu_per_run(run, log, KEYS, ANSWER)


async def seconds_for_pairs(
    build: Callable[[NumberTool, NumberTool], Runner], seeds: Sequence[int | None]
) -> float:
    log: list[int] = []
    steps = [Step(0, []) for _ in workloads.pairs(None)]  # the first run only warms up

    async def first(x: int) -> int:
        """Do the first half of a pair."""
        await asyncio.sleep(steps[x].seconds)
        log.append(x)
        return x + len(PAIRS)

    async def second(x: int) -> int:
        """Do the second half of a pair."""
        return await first(x)

    async def timed() -> float:
        log.clear()
        seconds, answer = await _timed(run, asyncio.get_running_loop().time)
        _check((sorted(log), answer), (list(range(len(steps))), ANSWER))
        return seconds

    run, times = build(first, second), []
    await timed()
    for seed in seeds:
        steps = workloads.pairs(seed)
        times.append(await timed())
    return statistics.mean(times)


async def bound_for_pairs(seeds: Sequence[int | None]) -> float:
    pace = workloads.SECONDS_PER_CALL
    return statistics.mean(
        workloads.critical_path(workloads.pairs(seed), seconds_per_call=pace) for seed in seeds
    )


async def kib_per_waiting_run(build: Callable[[int, NumberTool], Runner], runs: int, tasks: int = 8) -> float:
    waiting = 0
    all_wait, release = asyncio.Event(), asyncio.Event()

    async def increment(x: int) -> int:
        """Add one."""
        nonlocal waiting
        if not release.is_set():
            if (waiting := waiting + 1) == runs * tasks:
                all_wait.set()
            await release.wait()
        return x + 1

    async def checked_run() -> None:
        _check(await run(), tasks)

    run = build(tasks, increment)
    release.set()
    await checked_run()
    release.clear()
    gc.collect()
    tracemalloc.start()
    async with asyncio.timeout(_TIMEOUT_SECONDS), asyncio.TaskGroup() as group:
        for _ in range(runs):
            group.create_task(checked_run())
        await all_wait.wait()
        await asyncio.sleep(0.1)  # for whatever was under way beside the tools
        gc.collect()
        held, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        release.set()
    return held / runs / 1024


async def seconds_to_import(statement: str) -> float:
    program = f"from time import process_time as cpu; began = cpu(); {statement}; print(cpu() - began)"
    times = []
    for _ in range(1 + _LEAST_RUNS):  # the first may have to compile
        child = await asyncio.create_subprocess_exec(
            sys.executable, "-c", program, stdout=asyncio.subprocess.PIPE
        )
        output, _ = await child.communicate()
        _check(child.returncode, 0)
        times.append(float(output))
    return statistics.median(times[1:])


async def _time_graph(build: Callable[[list[Step], GraphTool], Runner], steps: list[Step]) -> float:
    log: list[tuple[int, list[int]]] = []

    async def work(place: int, inputs: list[int]) -> int:
        """Take some time."""
        await asyncio.sleep(steps[place].seconds)
        log.append((place, inputs))
        return place

    seconds, _ = await _timed(build(steps, work), asyncio.get_running_loop().time)
    _check(sorted(log), [(place, step.needs) for place, step in enumerate(steps)])
    return seconds


async def _cpu_per_run(run: Runner, log: list[Any], calls: Sequence[Any], answer: object) -> float:
    times: list[float] = []
    while len(times) <= _LEAST_RUNS or sum(times[1:]) < _LEAST_CPU_SECONDS:  # the first only warms up
        log.clear()
        seconds, given = await _timed(run, time.process_time)
        _check((sorted(log), given), (list(calls), answer))
        times.append(seconds)
    return statistics.mean(times[1:])  # a median would leave out the collector's rarer passes


async def _timed(run: Runner, clock: Callable[[], float]) -> tuple[float, Any]:
    began = clock()
    outcome = await run()
    return clock() - began, outcome


def _check(found: object, expected: object) -> None:
    if found != expected:
        raise WorkNotDone(f"expected {expected!r:.300} but found {found!r:.300}")
