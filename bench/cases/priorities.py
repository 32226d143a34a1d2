"""Production arrivals as chat, alone and with an endless batch behind it. Simulated, in virtual time."""

import asyncio
import random
from itertools import repeat
from statistics import quantiles
from typing import Any, NamedTuple

from fanjoin.bench.cases.declared import question
from fanjoin.bench.cases.support.load import Table, ask, fullest_minute, most_at_once, public_data
from fanjoin.bench.simulation.provider import Latency, SimulatedProvider
from fanjoin.bench.simulation.virtual_time import in_virtual_time
from fanjoin.dispatch.concurrency import Nursery
from fanjoin.dispatch.limits.limits import Limits
from fanjoin.kernel.kernel import Kernel

HEAD_START = 120  # seconds in which the batch fills the quota before the first chat turn

# Chat alone takes about half of each, on average.
CASES = [
    ("conv.jsonl.gz", "rpm", 700),
    ("conv.jsonl.gz", "tpm", 900_000),
    ("conv.jsonl.gz", "concurrency", 50),
    ("code.jsonl", "rpm", 300),
    ("code.jsonl", "tpm", 650_000),
    ("code.jsonl", "concurrency", 8),
]


class Outcome(NamedTuple):
    """Chat's latency, and shares of the limit by the provider's own log."""

    p95: float
    used: float
    fullest: float


async def measure(rows: list[Any], setting: str, limit: int, *, has_batch: bool) -> Outcome:
    provider = SimulatedProvider(
        lambda request: "word" * int(request.messages[0].text.partition(" ")[0]),
        latency=Latency(tokens_per_chunk=1000),
    )
    settings: dict[str, Any] = {setting: limit}
    kernel = Kernel(ask, model=provider.model(limits=Limits(**settings), accounting="anthropic"))
    questions, clock = (
        [question(row["input_tokens"], row["output_tokens"]) for row in rows],
        asyncio.get_running_loop().time,
    )

    async def batch() -> None:
        async with kernel.run_many(map(random.Random(0).choice, repeat(questions))) as results:
            async for _ in results:
                pass

    async with Nursery() as nursery:
        if has_batch:
            nursery.spawn(batch())
        began, turns = clock() + HEAD_START, []
        for row, text in zip(rows, questions, strict=True):
            await asyncio.sleep(began + row["t"] - clock())
            turns.append(nursery.spawn(kernel.run(text, priority=1)))
        seconds, ended = [each.seconds for each in await asyncio.gather(*turns)], clock()

    log = [each for each in provider.log if began <= each.arrived]
    if setting == "concurrency":
        calls = [(each.arrived, (each.ended or ended) - each.arrived) for each in log]
        used, fullest = sum(took for _, took in calls), float(most_at_once(calls))
    else:
        charges = [(each.arrived, 1 if setting == "rpm" else each.charged_at_once) for each in log]
        used = 60 * sum(1 if setting == "rpm" else each.real_tokens for each in log)
        fullest = fullest_minute(charges)
    return Outcome(quantiles(seconds, n=20)[-1], used / (ended - began) / limit, fullest / limit)


def report(seconds: float = 3600) -> Table:
    table = [
        ["Trace", "Limit", "Chat's p95 alone", "With the batch", "Ratio", "Used alone", "Used", "Fullest"]
    ]
    for file, setting, limit in CASES:
        if rows := [row for row in public_data(f"azure_llm_trace/{file}") if row["t"] < seconds]:
            alone, mixed = (
                in_virtual_time(measure(rows, setting, limit, has_batch=each)) for each in (False, True)
            )
            times = [f"{alone.p95:.1f} s", f"{mixed.p95:.1f} s", f"{mixed.p95 / alone.p95:.2f}"]
            shares = [f"{each:.1%}" for each in (alone.used, mixed.used, mixed.fullest)]
            table.append([file.partition(".")[0], f"`{setting}={limit:_}`", *times, *shares])
    return table
