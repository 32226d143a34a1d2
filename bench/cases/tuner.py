"""The tuner's predicted p95, against runs on the real clock over loopback HTTP. The provider is simulated."""

import asyncio
import random
from collections.abc import Sequence
from typing import Any

from fanjoin.adapters import OpenAIChat
from fanjoin.bench.cases.support.load import Table
from fanjoin.bench.comparison.estimates import percentile
from fanjoin.bench.questions.question import Question
from fanjoin.bench.simulation.provider import Latency
from fanjoin.bench.simulation.workload import Workload
from fanjoin.bench.simulation.world import ToolTime
from fanjoin.bench.tuning.tuner import tune
from fanjoin.dispatch.concurrency import Nursery
from fanjoin.dispatch.limits.limits import Limits
from fanjoin.kernel.kernel import Kernel
from fanjoin.kernel.tools.tool import tool
from fanjoin.kernel.trace.result import Result
from fanjoin.planners.compiler.compiler import Compiler

SPEED = 4
"""The workload runs this many times faster than usual, so that a p95 takes minutes to measure."""
RATE = 4.5

# The limits of the model and of the tool. About three quarters of each are needed.
QUOTAS: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "concurrency=4": ({"concurrency": 4}, {}),
    "rpm=720, burst=1": ({"rpm": 720, "burst": 1}, {}),
    "search: concurrency=10": ({}, {"concurrency": 10}),
}


async def serve(work: Workload, questions: Sequence[Question], model: Limits, search: Limits) -> list[Result]:
    """The arrivals are Poisson, and drawn apart from the tuner's own."""
    rng, clock = random.Random(1), asyncio.get_running_loop().time
    moments = sorted(rng.uniform(0, len(questions) / RATE) for _ in questions)
    tools = [tool(each, limits=search) for each in work.tools]
    async with (
        work.provider.serve() as url,
        Kernel(
            Compiler(), model=OpenAIChat("m", base_url=url, api_key="", limits=model), tools=tools
        ) as kernel,
        Nursery() as nursery,
    ):
        began, runs = clock(), []
        for moment, question in zip(moments, questions, strict=True):
            await asyncio.sleep(began + moment - clock())
            runs.append(nursery.spawn(kernel.run(question.text)))
        results = await asyncio.gather(*runs)
    for result in results:
        result.raise_for_status()
    return results


def report(traces: int = 200, runs: int = 600) -> Table:
    """The traces are taken under no limits, and are of other questions than the measured runs."""
    usual = Latency()
    latency = Latency(
        first_token=usual.first_token / SPEED,
        tokens_per_second=usual.tokens_per_second * SPEED,
        tokens_per_chunk=5,
    )
    tool_time = ToolTime(median=ToolTime().median / SPEED)
    work = Workload("eight-lookups", size=traces + runs, latency=latency, tool_time=tool_time)
    recorded = asyncio.run(serve(work, work.questions[:traces], Limits(), Limits()))

    table = [["Limit", "p95 without it", "Predicted p95", "Measured p95", "Error"]]
    for name, quotas in QUOTAS.items():
        model, search = (Limits(**settings) for settings in quotas)
        tuning = tune(recorded, rate=RATE, p95=60, quota=model, tool_quotas={"search": search})
        predicted = tuning.by_concurrency[-1].p95  # under the whole quota
        assert predicted is not None
        results = asyncio.run(serve(work, work.questions[traces:], model, search))
        measured = percentile((result.seconds for result in results), 95)
        times = (f"{time:.2f} s" for time in (tuning.unlimited_p95, predicted, measured))
        table.append([name, *times, f"{predicted / measured - 1:+.1%}"])
    return table


if __name__ == "__main__":
    for row in report():
        print(f"| {' | '.join(row)} |")
