"""How busy `run_many` keeps a quota, and how much it holds at once. Simulated, in virtual time."""

import asyncio
import gc
import tracemalloc
from collections import Counter
from collections.abc import Iterator
from itertools import cycle, islice
from typing import Any, NamedTuple

from fanjoin.bench.cases.support.load import Table
from fanjoin.bench.simulation.enforcement import ProviderQuota
from fanjoin.bench.simulation.provider import Latency
from fanjoin.bench.simulation.virtual_time import in_virtual_time
from fanjoin.bench.simulation.workload import Workload
from fanjoin.dispatch.limits.limits import Limits
from fanjoin.kernel.kernel import Kernel
from fanjoin.kernel.tools.tool import tool
from fanjoin.planners.compiler.compiler import Compiler

_LATENCY = Latency(tokens_per_chunk=20)


class Case(NamedTuple):
    """The one limit that binds, of the model or of its tool."""

    setting: str
    limit: int
    of_tool: bool = False
    is_declared: bool = True
    """If not, only the provider knows it, and `concurrency="auto"` must find it."""


CASES = {
    "`concurrency=16`": Case("concurrency", 16),
    "`rpm=500`": Case("rpm", 500),
    "`tpm=200_000`": Case("tpm", 200_000),
    '`"auto"`, for 20 at once': Case("concurrency", 20, is_declared=False),
    "A tool's `concurrency=20`": Case("concurrency", 20, of_tool=True),
    "A tool's `rpm=1200`": Case("rpm", 1200, of_tool=True),
}


class Outcome(NamedTuple):
    statuses: Counter[str]
    busy: float
    """The share of the limit that was used, from the first question read to the last result."""
    most_held: int
    """The most questions that were read, and whose results were not."""


async def measure(case: Case, questions: int) -> Outcome:
    declared: dict[str, Any] = {case.setting: case.limit if case.is_declared else "auto"}
    quota, clock = Limits(**declared), asyncio.get_running_loop().time
    capacity = None if case.is_declared else ProviderQuota(concurrency=case.limit)
    work = Workload("eight-lookups", latency=_LATENCY, quota=capacity)
    model = work.provider.model(limits=None if case.of_tool else quota)
    tools = [tool(each, limits=quota if case.of_tool else None) for each in work.tools]
    statuses, tasks, tool_seconds, most_held, began = Counter[str](), 0, 0.0, 0, clock()

    def source() -> Iterator[str]:
        nonlocal most_held
        for read, question in enumerate(islice(cycle(work.questions), questions), 1):
            most_held = max(most_held, read - statuses.total())
            yield question.text

    async with Kernel(Compiler(), model=model, tools=tools) as kernel, kernel.run_many(source()) as results:
        async for _, result in results:
            statuses[result.status] += 1
            tasks += len(result.tasks)
            tool_seconds += sum((task.ended or 0) - (task.started or 0) for task in result.tasks)

    served = [each for each in work.provider.log if each.status == 200]
    used = {
        "concurrency": tool_seconds
        if case.of_tool
        else sum((each.ended or 0) - each.arrived for each in served),
        "rpm": 60 * (tasks if case.of_tool else len(served)),
        "tpm": 60 * sum(each.real_tokens for each in served),
    }
    return Outcome(statuses, used[case.setting] / (case.limit * (clock() - began)), most_held)


async def memory_at(*marks: int) -> list[int]:
    """The bytes in use after so many results of an endless batch."""
    work, sizes = Workload("eight-lookups", latency=_LATENCY), []
    model = work.provider.model(limits=Limits(concurrency=16))
    tracemalloc.start()
    try:
        async with (
            Kernel(Compiler(), model=model, tools=work.tools) as kernel,
            kernel.run_many(each.text for each in cycle(work.questions)) as results,
        ):
            for count in range(1, max(marks) + 1):
                await anext(results)
                work.provider.log.clear()
                if count in marks:
                    gc.collect()
                    sizes.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    return sizes


def report(questions: int = 2000) -> Table:
    table = [["Limit", "Finished", "Busy", "Most questions held"]]
    for name, case in CASES.items():
        statuses, busy, most_held = in_virtual_time(measure(case, questions))
        table.append([name, f"{statuses['finished']:,} of {questions:,}", f"{busy:.1%}", str(most_held)])
    few, many = questions // 10, questions // 2  # tracing memory is slow
    early, late = in_virtual_time(memory_at(few, many))
    print(f"Memory: {early / 1e6:.1f} MB after {few:,} results, {late / 1e6:.1f} MB after {many:,}.\n")
    return table
