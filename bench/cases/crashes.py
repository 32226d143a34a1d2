"""Runs of a scripted agent, killed with SIGKILL at seeded points, and resumed from SQLite and Postgres."""

import asyncio
import math
import mmap
import os
import random
import select
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from itertools import count, cycle
from pathlib import Path

from fanjoin.adapters.postgres.journal import PostgresJournal
from fanjoin.adapters.sqlite.journal import SQLiteJournal
from fanjoin.bench.cases.support.crash_agent import EFFECTS, CallLog, crash_kernel, faults, recorded_marks
from fanjoin.bench.cases.support.load import Table
from fanjoin.bench.cases.support.servers import PostgresServer, find_program
from fanjoin.kernel.journal.store import Journal, UnknownRun
from fanjoin.kernel.kernel import Kernel

KILLS = 200
STRATEGIES = {"Compiler": False, "Nested": True}

_RUN = "order"
_SECONDS = 0.02
_LEASE_SECONDS = 0.3
_LONGEST_SECONDS = 60
_MOMENTS = {
    "plan": "while a plan streamed",
    "quote": "during a read",
    "reserve": 'during a "once" call',
    "charge": "during a write",
    "ship": "during a write",
    "join": "while a joiner or judge wrote",
    "ask": "while a joiner or judge wrote",
}


def _kernel(folder: Path, nested: bool, url: str | None) -> tuple[Kernel, CallLog, Journal]:
    """Each folder has a new journal, so that kills also land in the making of its tables."""
    call_log = CallLog(folder / "call_log")
    journal = (
        PostgresJournal(url, schema=folder.name, lease_seconds=_LEASE_SECONDS)
        if url
        else SQLiteJournal(folder / "runs.db")
    )
    return crash_kernel(call_log, journal, nested=nested, seconds=_SECONDS), call_log, journal


def _in_child(kernel: Kernel, step: Callable[..., None] | None) -> int:
    """Fork a process for the run. `step` is called at each call and return of a function, in any thread."""
    for thread in threading.enumerate():  # those of a closed journal are about to end
        if thread is not threading.current_thread():
            thread.join()
    if child := os.fork():
        return child

    async def work() -> None:
        async with kernel:
            threading.setprofile(step)
            sys.setprofile(step)
            (await kernel.run(_RUN, run_id=_RUN)).raise_for_status()
        sys.setprofile(None)

    try:
        asyncio.run(work())
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def _was_killed(child: int) -> bool:
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if code not in (0, -signal.SIGKILL):
        raise RuntimeError("the run failed before it was killed")
    return code != 0


def _kill_at_step(kernel: Kernel, point: float) -> float | None:
    """Kill after `point` calls and returns, which mostly lands in the kernel's or the journal's code.

    Gives the run's length in those steps if it ended first.
    """
    with mmap.mmap(-1, 8) as shared, memoryview(shared).cast("q") as steps:

        def step(*_: object) -> None:
            steps[0] += 1
            if steps[0] > point:
                os.kill(os.getpid(), signal.SIGKILL)

        return None if _was_killed(_in_child(kernel, step)) else steps[0]


def _kill_at_time(kernel: Kernel, point: float) -> float | None:
    """Kill after `point` seconds, which mostly lands in a call or a write to disk.

    Gives the run's length in seconds if it ended first.
    """
    watched, held = os.pipe()
    began, child = time.monotonic(), _in_child(kernel, None)
    os.close(held)
    if not select.select([watched], [], [], min(point, _LONGEST_SECONDS))[0]:
        os.kill(child, signal.SIGKILL)
    os.close(watched)
    return None if _was_killed(child) else time.monotonic() - began


def _moments(call_log: CallLog) -> set[str]:
    if under_way := {_MOMENTS[call.kind] for call in call_log.under_way()}:
        return under_way
    return {"with no call under way" if call_log.calls() else "before the first call"}


async def _recover(folder: Path, nested: bool, url: str | None) -> Counter[str]:
    kernel, call_log, journal = _kernel(folder, nested, url)
    tally = Counter(f"Killed {moment}" for moment in _moments(call_log))
    async with kernel:
        await asyncio.sleep(_LEASE_SECONDS if url else 0)  # the server may still be carrying out a last claim
        while await journal.runs(status="running"):  # noqa: ASYNC110 - the dead owner's lease runs out
            await asyncio.sleep(0.01)
        try:
            recorded = recorded_marks(_RUN, await journal.read(_RUN))
        except UnknownRun:
            recorded = set()
        result = await kernel.run(_RUN, run_id=_RUN)
        doubted = [each.id for each in result.pending if each.reason == "unknown" and each.tool in EFFECTS]
        tally["Paused, naming an unknown call" if doubted else "Finished on resuming"] += 1
        if doubted:
            result = await kernel.resume(_RUN, deny=doubted)
    tally["Calls on record at the kill"] = len(recorded)
    tally["Runs that did not finish"] = result.status != "finished"
    tally.update(faults(call_log.calls(), recorded, [result]))
    return tally


def measure(kills: int, *, nested: bool, url: str | None = None, seed: int = 0) -> Counter[str]:
    """One kill falls in each of `kills` equal stretches of the run, measured by turns in steps and in time.

    The journal is in Postgres if there is a `url`. This process must have no other threads.
    """
    rng, tally = random.Random(seed), Counter[str]()
    with tempfile.TemporaryDirectory() as root:
        folders = (Path(tempfile.mkdtemp(dir=root)) for _ in count())
        asyncio.run(_recover(next(folders), nested, url))  # so that no child spends its run on imports
        lengths = {
            kill: kill(_kernel(next(folders), nested, url)[0], math.inf) or 0
            for kill in (_kill_at_step, _kill_at_time)
        }
        for stretch, kill in zip(range(kills), cycle(lengths)):
            share = (stretch + rng.random()) / kills
            while shorter := kill(_kernel(folder := next(folders), nested, url)[0], share * lengths[kill]):
                lengths[kill] = min(shorter, 0.99 * lengths[kill])
            tally.update(asyncio.run(_recover(folder, nested, url)))
            tally["Kills"] += 1
    return tally


def report(kills: int = KILLS) -> Table:
    with ExitStack() as stack:
        urls: dict[str, str | None] = {"SQLite": None}
        if find_program("initdb"):
            urls["Postgres"] = stack.enter_context(PostgresServer()).url
        else:
            print("Left out: Postgres is not installed.", file=sys.stderr)
        columns = {
            f"{strategy}, {store}": measure(kills // len(STRATEGIES), nested=nested, url=url)
            for store, url in urls.items()
            for strategy, nested in STRATEGIES.items()
        }
    tallies = columns.values()
    names = dict.fromkeys(name for tally in tallies for name in tally)
    firsts = ("Kills", "Killed", "Finished", "Paused")
    rows = [name for first in firsts for name in sorted(names) if name.startswith(first)]
    return [
        ["", *columns],
        *([name, *(f"{tally[name]:,}" for tally in tallies)] for name in dict.fromkeys([*rows, *names])),
    ]


if __name__ == "__main__":
    print(*(" | ".join(row) for row in report(*map(int, sys.argv[1:]))), sep="\n")
