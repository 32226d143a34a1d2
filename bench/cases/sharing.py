"""Runs and nested planners on one small quota, in virtual time. Every call takes one second."""

import asyncio

from fanjoin.bench.cases.support.load import Table, ask
from fanjoin.bench.simulation.provider import Latency, SimulatedProvider
from fanjoin.bench.simulation.virtual_time import in_virtual_time
from fanjoin.dispatch.concurrency import Nursery
from fanjoin.dispatch.limits.limits import Limits
from fanjoin.kernel.as_tool import as_tool
from fanjoin.kernel.budget import Budget
from fanjoin.kernel.kernel import Kernel
from fanjoin.kernel.models.model import Request
from fanjoin.kernel.tools.tool import tool
from fanjoin.kernel.trace.result import Result
from fanjoin.planners.compiler.compiler import Compiler

ONE_SECOND = Latency(first_token=1, sigma=0, tokens_per_second=1e9)


async def longest_wait_behind_a_large_run() -> float:
    model = SimulatedProvider(lambda _: "ok", latency=ONE_SECOND).model(limits=Limits(concurrency=4))
    kernel = Kernel(ask, model=model, budget=Budget(model_calls=None))
    waits = []
    async with Nursery() as nursery:
        nursery.spawn(kernel.run("?", planner=lambda run, _: run.map(ask, map(str, range(1000)))))
        for attempt in range(50):
            await asyncio.sleep(0.01 + attempt / 50)
            waits.append((await kernel.run("?")).seconds - 1)
    return max(waits)


async def nested_three_deep() -> Result:
    def reply(request: Request) -> str:
        return '1. step("a")\n2. step("b")\n3. join()' if request.purpose == "plan" else "Final Answer: ok"

    async def work(question: str) -> None:
        await asyncio.sleep(1)

    quota = Limits(concurrency=1)
    step = tool(work, name="step", limits=quota)
    for _ in range(3):
        step = tool(as_tool(Compiler(), name="step", description="", tools=[step]), limits=quota)
    return await Kernel(
        Compiler(), model=SimulatedProvider(reply, latency=ONE_SECOND).model(limits=quota), tools=[step]
    ).run("?")


def report() -> Table:
    wait, nested = in_virtual_time(longest_wait_behind_a_large_run()), in_virtual_time(nested_three_deep())
    calls = nested.usage.model_calls + sum(
        task.state == "done" and task.value is None for task in nested.tasks
    )
    return [
        ["Case", "Result"],
        [
            "50 small runs in turn, behind one of 1,000 calls, at `concurrency=4`",
            f"The longest wait is {wait:.2f} calls' time",
        ],
        [
            "Planners nested three deep, all at `concurrency=1`",
            f"{nested.status.capitalize()}: {calls} calls in {nested.seconds:.0f} s",
        ],
    ]
