"""Runs over loopback HTTP on a simulated model, as a multiple of the bound set by tokens and tools."""

import asyncio
import math
import statistics
import time
from typing import Any, NamedTuple

from fanjoin.adapters import OpenAIChat
from fanjoin.bench.cases.support.load import Table
from fanjoin.bench.simulation.provider import CHARS_PER_TOKEN, Latency, SimulatedProvider
from fanjoin.kernel.kernel import Kernel
from fanjoin.planners.compiler.compiler import Compiler

LATENCY = Latency(sigma=0)
ANSWER = "Final Answer: " + "word " * 13 + "."  # 20 tokens
REPEATS = 5


class Step(NamedTuple):
    """One tool call of a workload: its duration, and the numbers of the calls that it needs."""

    seconds: float
    needs: tuple[int, ...] = ()


WORKLOADS = {
    "two lookups": [Step(0.6), Step(0.9)],
    "eight lookups": [Step(0.3 + 0.1 * n) for n in range(8)],
    "lookups, then sums": [Step(0.4), Step(1.2), Step(0.6), Step(0.3, (1, 3)), Step(0.3, (2, 4))],
    "a chain of ten": [Step(0.2, (n,) if n else ()) for n in range(10)],
    "fifty lookups": [Step(0.6)] * 50,
}


async def work(seconds: float, needs: list[Any]) -> float:
    """Take some time."""
    await asyncio.sleep(seconds)
    return seconds


def plan_lines(steps: list[Step]) -> list[str]:
    calls = [f"work({step.seconds:g}, [{', '.join(f'${each}' for each in step.needs)}])" for step in steps]
    return [f"{number}. {call}" for number, call in enumerate([*calls, "join()"], 1)]


def arrival(chars: int) -> float:
    """When the token that holds the last of the first `chars` characters is sent."""
    return LATENCY.first_token + (math.ceil(chars / CHARS_PER_TOKEN) - 1) / LATENCY.tokens_per_second


def bound(steps: list[Step]) -> float:
    """The run's time if all but the model and the tools took none."""
    lines = plan_lines(steps)
    ended: list[float] = []
    for number, step in enumerate(steps, 1):
        written = arrival(
            len("\n".join(lines[:number])) + 1
        )  # its line break shows that no condition follows
        ended.append(max([written, *(ended[each - 1] for each in step.needs)]) + step.seconds)
    plan_ended = arrival(len("\n".join(lines).removesuffix(")")))
    return max(plan_ended, *ended) + arrival(len(ANSWER))


async def measure(steps: list[Step]) -> list[float]:
    """The seconds of each run. The first includes opening a connection."""

    provider = SimulatedProvider(
        lambda request: "\n".join(plan_lines(steps)) if request.messages[-1].text == "Go." else ANSWER,
        latency=LATENCY,
    )
    times = []
    async with (
        provider.serve() as url,
        Kernel(Compiler(), model=OpenAIChat("m", base_url=url, api_key=""), tools=[work]) as kernel,
    ):
        for _ in range(REPEATS):
            began = time.perf_counter()
            result = await kernel.run("Go.")
            times.append(time.perf_counter() - began)
            if result.status != "finished" or [task.state for task in result.tasks] != ["done"] * len(steps):
                raise RuntimeError(f"the run went wrong, so its time means nothing: {result}")
    return times


def report() -> Table:
    table = [["Workload", "Bound", "Median", "Worst"]]
    for name, steps in WORKLOADS.items():
        ratios = [seconds / bound(steps) for seconds in asyncio.run(measure(steps))]
        table.append(
            [
                name.capitalize(),
                f"{bound(steps):.2f} s",
                f"{statistics.median(ratios):.3f}",
                f"{max(ratios):.3f}",
            ]
        )
    return table
