"""Declared limits against a simulated provider that enforces the same ones, in virtual time."""

import asyncio
import math
import random
from collections import Counter
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, Literal, NamedTuple

from fanjoin.bench.cases.support.load import Table, ask, fullest_minute, public_data, saturate
from fanjoin.bench.simulation.enforcement import ProviderQuota
from fanjoin.bench.simulation.provider import Latency, SimulatedProvider
from fanjoin.bench.simulation.virtual_time import in_virtual_time
from fanjoin.dispatch.concurrency import Nursery
from fanjoin.dispatch.limits.limits import Limits
from fanjoin.kernel.budget import Budget
from fanjoin.kernel.kernel import Kernel

Accounting = Literal["openai", "anthropic"]
Demand = Callable[[Kernel], Awaitable[Counter[str]]]


class Outcome(NamedTuple):
    """The shares of the quota that one load used, and its throttled requests and lost runs."""

    fullest: float
    """The busiest minute's share of either limit, as the provider charged at admission."""
    used: float
    """The share of the binding limit that was used while calls were queued."""
    real_tokens: float
    """The tokens really used in that time, as a share of `tpm`."""
    throttled: int
    lost: int


def question(input_tokens: int, output_tokens: int) -> str:
    return f"{output_tokens} ".ljust(4 * input_tokens, "x")


async def saturating(kernel: Kernel, seconds: float = 600) -> Counter[str]:
    draw = random.Random(0).lognormvariate
    return await saturate(
        kernel,
        lambda: question(
            min(round(draw(math.log(800), 1)), 8000), min(round(draw(math.log(130), 0.85)), 1000)
        ),
        clients=200,
        seconds=seconds,
    )


async def replaying(rows: list[Any], kernel: Kernel) -> Counter[str]:
    clock, runs = asyncio.get_running_loop().time, []
    began = clock()

    async def status_of(row: Any) -> str:
        return (await kernel.run(question(row["input_tokens"], row["output_tokens"]))).status

    async with Nursery() as nursery:
        for row in rows:
            await asyncio.sleep(began + row["t"] - clock())
            runs.append(nursery.spawn(status_of(row)))
        return Counter(await asyncio.gather(*runs))


async def measure(demand: Demand, accounting: Accounting, rpm: int, tpm: int, cap: int | None) -> Outcome:
    quota = ProviderQuota(
        rpm=rpm, tpm=tpm, accounting=accounting, enforcement="window" if accounting == "openai" else "bucket"
    )
    provider = SimulatedProvider(
        lambda request: "word" * int(request.messages[0].text.partition(" ")[0]),
        latency=Latency(tokens_per_chunk=200),
        quota=quota,
    )
    limits, clock = Limits(rpm=rpm, tpm=tpm), asyncio.get_running_loop().time
    busy: set[int] = set()

    async def watch() -> None:
        while True:
            await asyncio.sleep(1.5 - clock() % 1)
            if limits.stats().queued:
                busy.add(int(clock()))

    async with Nursery() as nursery:
        nursery.spawn(watch())
        statuses = await demand(
            Kernel(ask, model=provider.model(limits=limits, max_tokens=cap), budget=Budget(seconds=None))
        )

    log, minutes = provider.log, len(busy) / 60
    while_busy = [each for each in log if int(each.arrived) in busy and each.status == 200]
    return Outcome(
        fullest=max(
            fullest_minute((each.arrived, 1) for each in log) / rpm,
            fullest_minute((each.arrived, each.charged_at_once) for each in log) / tpm,
        ),
        used=max(
            len(while_busy) / rpm,
            sum(each.charged_at_once + each.charged_at_end for each in while_busy) / tpm,
        )
        / minutes,
        real_tokens=sum(each.real_tokens for each in while_busy) / tpm / minutes,
        throttled=sum(each.status == 429 for each in log),
        lost=statuses.total() - statuses["finished"],
    )


def report() -> Table:
    loads: list[tuple[str, Demand, int, int, int | None]] = [
        ("Saturated, replies capped at 1,024", saturating, 500, 2_000_000, 1024),
        ("Saturated, replies capped at 1,024", saturating, 500, 200_000, 1024),
    ]
    for name, file, tpm in (("conversation", "conv.jsonl.gz", 350_000), ("code", "code.jsonl", 300_000)):
        if rows := public_data(f"azure_llm_trace/{file}"):
            loads.append((f"Azure {name} trace", partial(replaying, rows), 500, tpm, None))
    table = [["Load", "rpm, tpm", "Accounting", "Fullest minute", "Used", "Real tokens", "429s", "Runs lost"]]
    accountings: tuple[Accounting, ...] = ("openai", "anthropic")
    for name, demand, rpm, tpm, cap in loads:
        for accounting in accountings:
            *shares, throttled, lost = in_virtual_time(measure(demand, accounting, rpm, tpm, cap))
            table.append(
                [
                    name,
                    f"{rpm}, {tpm:,}",
                    accounting,
                    *(f"{each:.1%}" for each in shares),
                    str(throttled),
                    str(lost),
                ]
            )
    return table
