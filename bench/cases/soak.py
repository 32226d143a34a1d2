"""Compiler runs on a simulated provider where a tenth of the requests meet a fault, in virtual time."""

import asyncio
import gc
import tracemalloc
from collections import Counter

from fanjoin.bench.cases.support.load import Table
from fanjoin.bench.simulation.provider import Faults, Latency, SimulatedProvider
from fanjoin.bench.simulation.virtual_time import in_virtual_time
from fanjoin.dispatch.limits.limits import Limits
from fanjoin.kernel.kernel import Kernel
from fanjoin.kernel.models.model import Request
from fanjoin.kernel.tools.tool import tool
from fanjoin.kernel.trace.result import Result
from fanjoin.planners.compiler.compiler import Compiler

FAULTS = Faults(throttle=0.025, server_error=0.025, stall=0.025, cut=0.025)
BATCH = 250


def reply(request: Request) -> str:
    """Plans two calls, and answers with the second one's result only once it has been shown that."""
    question = next(message.text for message in request.messages if message.role == "user")
    if f"$2 = {4 * int(question)}\n" in request.messages[-1].text:
        return f"Final Answer: It is {4 * int(question)} in all."
    return f"1. double({question})\n2. double($1)\n3. join()"


def is_true(result: Result, number: int) -> bool:
    if any(task.state == "pending" for task in result.tasks):
        return False
    if result.status == "finished":
        return bool(result.answer == f"It is {4 * number} in all.")
    return result.answer is None and bool(result.reason)


async def double(number: int) -> int:
    await asyncio.sleep(0.5)
    return 2 * number


async def measure(batches: int, *, seed: int = 0) -> tuple[Counter[str], list[int]]:
    """The count of each status, and the bytes in use after each batch if they are being traced."""
    provider = SimulatedProvider(
        reply, latency=Latency(tokens_per_chunk=4), faults=FAULTS, seed=seed, keep_log=False
    )
    limits = Limits(concurrency=50, rpm=3000, tpm=2_000_000)
    model = provider.model(limits=limits, timeout=10, hedge=True)
    kernel = Kernel(Compiler(examples=[]), model=model, tools=[tool(double, effect="read")], max_runs=100)
    statuses, memory = Counter[str](), []

    async def run(number: int) -> None:
        result = await kernel.run(str(number))
        statuses[result.status if is_true(result, number) else "untrue"] += 1

    for batch in range(batches):
        await asyncio.gather(*map(run, range(batch * BATCH, (batch + 1) * BATCH)))
        if provider.serving or limits.stats().in_flight or len(asyncio.all_tasks()) > 1:
            raise RuntimeError("something outlived its run")
        gc.collect()
        memory.append(tracemalloc.get_traced_memory()[0])
    return statuses, memory


def report() -> Table:
    tracemalloc.start()
    try:
        statuses, memory = in_virtual_time(measure(10_000 // BATCH))
    finally:
        tracemalloc.stop()
    names, marks = ("finished", "failed", "exhausted", "untrue"), (2500, 5000, 7500, 10_000)
    return [
        [*map(str.capitalize, names), f"Memory after {', '.join(f'{mark:,}' for mark in marks)} runs"],
        [
            *(f"{statuses[name]:,}" for name in names),
            ", ".join(f"{memory[mark // BATCH - 1] // 1000}" for mark in marks) + " kB",
        ],
    ]
