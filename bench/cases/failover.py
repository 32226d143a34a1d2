"""Two `fanjoin worker` processes on Temporal, with Postgres or Redis. One is killed during a side effect."""

import asyncio
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from fanjoin.adapters.postgres.journal import PostgresJournal
from fanjoin.adapters.redis.journal import RedisJournal
from fanjoin.adapters.temporal.client import TemporalRuns
from fanjoin.bench.cases.support.crash_agent import EFFECTS, CallLog, crash_kernel, faults, recorded_marks
from fanjoin.bench.cases.support.load import Table
from fanjoin.bench.cases.support.servers import PostgresServer, find_program, redis_server, temporal_server

_AGENT = """
from pathlib import Path
from {kind.__module__} import {kind.__name__}
from fanjoin.bench.cases.support.crash_agent import CallLog, crash_kernel

journal = {kind.__name__}({url!r}, lease_seconds={lease})
kernel = crash_kernel(CallLog(Path("call_log")), journal, nested=False, seconds=0.3)
"""
_TIMEOUT_SECONDS = 240


async def _until(condition: Callable[[], object]) -> None:
    while not condition():  # noqa: ASYNC110 - other processes make it so
        await asyncio.sleep(0.01)


def _start_worker(stack: ExitStack, log: Path, *options: str) -> subprocess.Popen[bytes]:
    command = [sys.executable, "-m", "fanjoin.cli", "worker", "agent.py", *options]
    with log.open("wb") as output:
        worker = stack.enter_context(subprocess.Popen(command, cwd=log.parent, stderr=output))
    stack.callback(worker.kill)
    return worker


async def measure(address: str, url: str, *, runs: int, failover: float, lease: float) -> dict[str, float]:
    """A `lease` that is longer than `failover` has the surviving worker wait for it."""
    from temporalio.client import Client

    kind = RedisJournal if url.startswith("redis") else PostgresJournal
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (folder / "agent.py").write_text(_AGENT.format(kind=kind, url=url, lease=lease))
        call_log, journal = CallLog(folder / "call_log"), kind(url)
        logs = [folder / "first.log", folder / "second.log"]
        # Neither has room for all the runs, so both get some.
        options = ("--address", address, "--max-runs", str(max(runs // 3, 1)))
        victim, _ = (_start_worker(stack, log, *options) for log in logs)

        async with (
            asyncio.timeout(_TIMEOUT_SECONDS),
            crash_kernel(call_log, journal, nested=False, seconds=0) as reader,
        ):
            queue = TemporalRuns(await Client.connect(address), journal, failover_seconds=failover)
            await _until(lambda: all("working on" in log.read_text() for log in logs))
            ids = [f"order{number}" for number in range(runs)]

            async def submit_in_turn() -> None:
                for id in ids:
                    await queue.submit(id, run_id=id)
                    await asyncio.sleep(3 / runs)  # so that the kill finds them at different stages

            async def kill_midway() -> float:
                await _until(
                    lambda: any(
                        call.process == victim.pid and EFFECTS.get(call.kind) == "write"
                        for call in call_log.under_way()
                    )
                )
                victim.kill()
                return time.monotonic()

            _, killed = await asyncio.gather(submit_in_turn(), kill_midway())
            recorded = {mark for id in ids for mark in recorded_marks(id, await journal.read(id))}
            states = await asyncio.gather(*map(queue.wait, ids))
            seconds = time.monotonic() - killed
            paused = [each for each in states if {call.reason for call in each.pending} == {"unknown"}]
            for each in paused:
                await queue.decide(each.run_id, deny=[call.id for call in each.pending])
            ended = await asyncio.gather(*map(queue.wait, ids))
            results = [await reader.resume(each.run_id) for each in ended if each.status == "finished"]

        calls = call_log.calls()
        return {
            "Runs": runs,
            "Calls that the kill cut short": sum(call.process == victim.pid for call in call_log.under_way()),
            "Finished": sum(each.status == "finished" for each in states),
            "Paused, naming an unknown call": len(paused),
            "Seconds from the kill until all had finished or paused": round(seconds, 1),
            "Calls on record at the kill": len(recorded),
            "Runs that did not finish": runs - len(results),
            **faults(calls, recorded, results),
        }


def report() -> Table:
    table = [["", "Postgres", "Redis"]]
    if missing := [name for name in ("initdb", "redis-server", "temporal") if find_program(name) is None]:
        print(f"Left out: {missing[0]} is not installed.", file=sys.stderr)
        return table
    tallies = []
    for server in (PostgresServer(), redis_server("--appendonly", "yes", "--appendfsync", "always")):
        with temporal_server() as temporal, server:
            tallies.append(asyncio.run(measure(temporal.address, server.url, runs=60, failover=20, lease=15)))
    return [*table, *([name, *(f"{tally[name]:,}" for tally in tallies)] for name in tallies[0])]


if __name__ == "__main__":
    print(*(" | ".join(row) for row in report()), sep="\n")
