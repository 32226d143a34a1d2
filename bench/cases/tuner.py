"""The tuner's predicted p95, against runs on the real clock over loopback HTTP. The provider is simulated."""

import asyncio
import random
from collections.abc import Sequence
from itertools import cycle
from typing import Any

from fanjoin.adapters import OpenAIChat
from fanjoin.bench.cases.support.load import Table
from fanjoin.bench.comparison.estimates import percentile
from fanjoin.bench.questions.question import Question
from fanjoin.bench.simulation.provider import Latency
from fanjoin.bench.simulation.virtual_time import in_virtual_time
from fanjoin.bench.simulation.workload import Workload
from fanjoin.bench.simulation.world import ToolTime
from fanjoin.bench.tuning.replay import MODEL, replay
from fanjoin.bench.tuning.script import Script
from fanjoin.bench.tuning.traffic import Traffic
from fanjoin.bench.tuning.tuner import tune
from fanjoin.dispatch.concurrency import Nursery
from fanjoin.dispatch.limits.limits import Limits
from fanjoin.kernel.kernel import Kernel
from fanjoin.kernel.tools.tool import tool
from fanjoin.kernel.trace.reading import read_traces
from fanjoin.kernel.trace.result import Result
from fanjoin.planners.compiler.compiler import Compiler

SPEED = 4
"""The workload runs this many times faster than usual, so that a p95 takes minutes to measure."""
RATE = 4.5
SEEDS = (1, 2, 3)
"""Of the arrivals. A few bursts decide a p95, so that of one draw varies by as much as the target allows."""

# The limits of the model and of the tool. About three quarters of each are needed.
QUOTAS: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "concurrency=4": ({"concurrency": 4}, {}),
    "rpm=720, burst=1": ({"rpm": 720, "burst": 1}, {}),
    "search: concurrency=10": ({}, {"concurrency": 10}),
}

# Chat at half the rate goes first, and a batch takes the rest.
CHAT_RATE, MIX_CONCURRENCY = RATE / 2, 4


def moments(runs: int, rate: float, seed: int) -> list[float]:
    """The arrivals are Poisson, and drawn apart from the tuner's own."""
    rng = random.Random(seed)
    return sorted(rng.uniform(0, runs / rate) for _ in range(runs))


async def serve(
    work: Workload,
    questions: Sequence[Question],
    model: Limits,
    search: Limits,
    rate: float = RATE,
    batch: Sequence[Question] = (),
    seed: int = 1,
) -> tuple[list[Result], float]:
    """Gives the results of `questions`, and how many runs of the `batch` behind them ended in a second."""
    clock, tools = asyncio.get_running_loop().time, [tool(each, limits=search) for each in work.tools]
    of_batch: list[Result] = []

    async def work_off() -> None:
        async with kernel.run_many((each.text for each in cycle(batch)), priority=-1) as results:
            async for _, result in results:
                of_batch.append(result)

    async with (
        work.provider.serve() as url,
        Kernel(
            Compiler(), model=OpenAIChat("m", base_url=url, api_key="", limits=model), tools=tools
        ) as kernel,
        Nursery() as nursery,
    ):
        began, runs, behind = clock(), [], nursery.spawn(work_off())
        for moment, question in zip(moments(len(questions), rate, seed), questions, strict=True):
            await asyncio.sleep(began + moment - clock())
            runs.append(nursery.spawn(kernel.run(question.text)))
        results = await asyncio.gather(*runs)
        throughput = len(of_batch) / (clock() - began)
        behind.cancel()
    for result in (*results, *of_batch):
        result.raise_for_status()
    return results, throughput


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
    recorded, _ = asyncio.run(serve(work, work.questions[:traces], Limits(), Limits()))

    table = [["Limit", "Figure", "Predicted", "Measured", "Error", "Error in replaying the measured runs"]]
    for name, quotas in QUOTAS.items():
        model, search = (Limits(**settings) for settings in quotas)
        tuning = tune(recorded, rate=RATE, p95=60, quota=model, tool_quotas={"search": search})
        predicted = tuning.by_concurrency[-1].p95  # under the whole quota
        results, seconds = [], []
        for seed in SEEDS:
            model, search = (Limits(**settings) for settings in quotas)
            drawn, _ = asyncio.run(serve(work, work.questions[traces:], model, search, seed=seed))
            results += drawn
            seconds += _replayed_seconds(drawn, quotas, seed)
        replayed = f"{percentile(seconds, 95) / _p95(results) - 1:+.1%}"
        table.append([name, "p95", *_compared(predicted, _p95(results), " s"), replayed])

    name, quota = f"concurrency={MIX_CONCURRENCY}, a mix", Limits(concurrency=MIX_CONCURRENCY)
    mix = {"chat": Traffic(recorded, rate=CHAT_RATE), "batch": Traffic(recorded, priority=-1)}
    classes = tune(mix=mix, quota=quota).forecast.classes
    chat, batch = work.questions[traces::2], work.questions[traces + 1 :: 2]
    results, throughput = asyncio.run(serve(work, chat, quota, Limits(), CHAT_RATE, batch))
    return [
        *table,
        [name, "chat's p95", *_compared(classes["chat"].p95, _p95(results), " s"), "-"],
        [name, "the batch's runs a second", *_compared(classes["batch"].throughput, throughput, ""), "-"],
    ]


def _p95(results: list[Result]) -> float:
    return percentile((result.seconds for result in results), 95)


def _replayed_seconds(
    results: list[Result], quotas: tuple[dict[str, Any], dict[str, Any]], seed: int
) -> list[float]:
    """The same runs at the same moments leave nothing to chance, so any error is the replay's own."""
    arrivals = list(zip(moments(len(results), RATE, seed), map(Script, read_traces(results)), strict=True))
    limits = {MODEL: Limits(**quotas[0]), "search": Limits(**quotas[1])}
    return in_virtual_time(replay(arrivals, limits, "strict"))


def _compared(predicted: float | None, measured: float, unit: str) -> list[str]:
    assert predicted is not None
    error = f"{predicted / measured - 1:+.1%}" if measured else "-"
    return [f"{predicted:.2f}{unit}", f"{measured:.2f}{unit}", error]


if __name__ == "__main__":
    for row in report():
        print(f"| {' | '.join(row)} |")
