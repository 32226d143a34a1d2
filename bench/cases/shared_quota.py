"""Four processes on one Redis, on the real clock. Halfway, one is killed. A simulated model keeps count."""

import asyncio
import multiprocessing
import random
import shutil
import sys
import tempfile
import time
from bisect import bisect_left
from collections.abc import AsyncGenerator
from dataclasses import dataclass
from itertools import accumulate, count, pairwise
from multiprocessing.synchronize import Barrier
from pathlib import Path

from fanjoin.adapters.function_model import FunctionModel
from fanjoin.adapters.redis.limits import RedisLimits
from fanjoin.bench.cases.support.load import Table, ask, fullest_minute, saturate
from fanjoin.bench.cases.support.servers import redis_server
from fanjoin.dispatch.limits.limits import LimitOptions
from fanjoin.kernel.kernel import Kernel
from fanjoin.kernel.models.model import Part, Request
from fanjoin.kernel.records import Usage

RPM, TPM, PLACES = 1200, 600_000, 16
QUOTAS: dict[str, LimitOptions] = {
    "rpm": {"rpm": RPM},
    "tpm": {"tpm": TPM},
    "concurrency": {"concurrency": PLACES},
}
PROCESSES, CLIENTS = 4, 12


@dataclass
class Call:
    """One model call, as the simulated model logged it."""

    process: int
    tokens: int
    start: float
    end: float | None = None


@dataclass
class Outcome:
    """The calls of one measurement, and when the process was killed."""

    calls: dict[str, list[Call]]
    """By quota, as the model saw them. Times count from the start of the load."""
    killed: float
    seconds: float

    def levels(self) -> list[tuple[float, int]]:
        """How many calls were working under the cap on concurrency, after each change."""
        calls = self.calls["concurrency"]
        ends = [(call.end or (self.seconds if call.process else self.killed), -1) for call in calls]
        times, steps = zip(*sorted([(call.start, 1) for call in calls] + ends), strict=True)
        return list(zip(times, accumulate(steps), strict=True))

    def places_used(self) -> float:
        levels = self.levels()
        busy = sum(level * (until - since) for (since, level), (until, _) in pairwise(levels))
        return busy / (PLACES * self.seconds)

    def places_lost(self) -> int:
        return sum(call.process == 0 and call.end is None for call in self.calls["concurrency"])

    def full_again_after(self) -> float:
        full = (moment for moment, level in self.levels() if moment > self.killed and level == PLACES)
        return next(full, float("inf")) - self.killed

    def charges(self, quota: str) -> list[tuple[float, int]]:
        return sorted((call.start, call.tokens if quota == "tpm" else 1) for call in self.calls[quota])

    def emptiest_minute(self, quota: str) -> int:
        times, amounts = zip(*self.charges(quota), strict=True)
        totals = [0, *accumulate(amounts)]
        starts = [index for index, moment in enumerate(times) if moment + 60 < self.seconds]
        return int(min(totals[bisect_left(times, times[index] + 60)] - totals[index + 1] for index in starts))


def _work(number: int, url: str, lease: float, folder: Path, ready: Barrier) -> None:
    rng, calls = random.Random(number), count()

    async def load(quota: str) -> None:
        async def reply(request: Request) -> AsyncGenerator[Part, None]:
            # The replies are shorter than the quota expects at first, so there is something to settle.
            usage = Usage(input_tokens=len(request.messages[-1].text) // 4, output_tokens=50)
            call = f"{quota} {number} {next(calls)} {usage.input_tokens + usage.output_tokens}"
            record.write(f"{call} {time.time()}\n")
            await asyncio.sleep(rng.uniform(0.1, 0.5))
            yield "ok"
            yield usage
            record.write(f"{call} {time.time()}\n")

        model = FunctionModel(reply, limits=RedisLimits(url, quota, lease_seconds=lease, **QUOTAS[quota]))
        kernel = Kernel(ask, model=model)
        await saturate(kernel, lambda: "word" * rng.randint(100, 2000), clients=CLIENTS, seconds=3600)

    async def load_all() -> None:
        await asyncio.gather(*map(load, QUOTAS))

    RedisLimits(url, "warm")  # imports the client
    with (folder / str(number)).open("w", buffering=1) as record:
        ready.wait()
        asyncio.run(load_all())


def measure(url: str, *, seconds: float, lease: float) -> Outcome:
    context = multiprocessing.get_context("spawn")
    ready = context.Barrier(PROCESSES + 1)
    with tempfile.TemporaryDirectory() as name:
        workers = [
            context.Process(target=_work, args=(number, url, lease, Path(name), ready), daemon=True)
            for number in range(PROCESSES)
        ]
        for worker in workers:
            worker.start()
        try:
            ready.wait(120)
            began = time.time()
            time.sleep(seconds / 2)
            workers[0].kill()
            workers[0].join()
            killed = time.time() - began
            time.sleep(seconds / 2)
            seconds = time.time() - began
        finally:
            for worker in workers:
                worker.kill()
                worker.join()
        lines = [line for file in Path(name).iterdir() for line in file.read_text().splitlines()]
    return Outcome(_calls(lines, began, seconds), killed, seconds)


def _calls(lines: list[str], began: float, seconds: float) -> dict[str, list[Call]]:
    calls: dict[str, dict[tuple[str, str], Call]] = {quota: {} for quota in QUOTAS}
    for quota, process, number, tokens, stamp in map(str.split, lines):
        if (moment := float(stamp) - began) > seconds:
            continue
        if call := calls[quota].get((process, number)):
            call.end = moment
        else:
            calls[quota][process, number] = Call(int(process), int(tokens), moment)
    return {quota: list(each.values()) for quota, each in calls.items()}


def report() -> Table:
    table = [["Quota", "Calls", "Most at once, or in any minute", "Used"]]
    if shutil.which("redis-server") is None:
        print("Left out: redis-server is not installed.", file=sys.stderr)
        return table
    with redis_server() as server:
        outcome = measure(server.url, seconds=180, lease=15)
    for quota, limit in (("rpm", RPM), ("tpm", TPM)):
        most, least = fullest_minute(outcome.charges(quota)), outcome.emptiest_minute(quota)
        share = sum(amount for _, amount in outcome.charges(quota)) / (limit * outcome.seconds / 60)
        used = f"{share:.1%} overall, and {least / limit:.1%} in the emptiest 60 seconds"
        table.append([f"`{quota}={limit:_}`", f"{len(outcome.calls[quota]):,}", f"{most:,}", used])
    most = max(level for _, level in outcome.levels())
    used = (
        f"{outcome.places_used():.1%} overall. The killed process held {outcome.places_lost()}, and all were"
        f" in use again after {outcome.full_again_after():.1f} s"
    )
    return [*table, [f"`concurrency={PLACES}`", f"{len(outcome.calls['concurrency']):,}", str(most), used]]


if __name__ == "__main__":
    print(*(" | ".join(row) for row in report()), sep="\n")
