"""Whole runs: `Compiler` reads a streamed plan, checks and runs its calls, and asks the joiner."""

from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from typing import Any

from fanjoin import Budget, Compiler, Kernel, Result, tool
from fanjoin.adapters import FunctionModel, OpenAIChat
from fanjoin.bench.peers.workloads import (
    ANSWER,
    PAIRS,
    QUESTION,
    GraphTool,
    NumberTool,
    Runner,
    Step,
    TextTool,
    paced,
    tokens,
)
from fanjoin.kernel.models.model import Request


def graph(steps: list[Step], work: GraphTool) -> Runner:
    inputs = [", ".join(f"${each + 1}" for each in step.needs) for step in steps]
    return _at_once([f"work({place}, [{each}])" for place, each in enumerate(inputs)], work, by_token=True)


def wide(count: int, increment: NumberTool, **options: bool) -> Runner:
    return _at_once([f"increment({x})" for x in range(count)], increment, **options)


def deep(count: int, increment: NumberTool, **options: bool) -> Runner:
    return _at_once(["increment(0)", *(f"increment(${n})" for n in range(1, count))], increment, **options)


def pairs(first: NumberTool, second: NumberTool) -> Runner:
    *calls, join = _lines([f"first({n})" for n in PAIRS] + [f"second(${n + 1})" for n in PAIRS])
    kernel = _kernel(lambda: paced(calls, join), [first, second], len(calls))

    async def run() -> Any:
        return (await _finished(kernel)).answer

    return run


@asynccontextmanager
async def agent(url: str, lookup: TextTool, *, export: bool = False) -> AsyncIterator[Runner]:
    async def run() -> Any:
        return (await _finished(kernel, export=export)).answer

    model = OpenAIChat("scripted", base_url=url, api_key="none")
    async with Kernel(Compiler(), model=model, tools=[tool(lookup)]) as kernel:
        yield run


def _at_once(
    calls: list[str], fn: Callable[..., Any], *, by_token: bool = False, export: bool = False
) -> Runner:
    """The model takes no time, and sends a line or a token in each chunk."""
    chunks = tokens("".join(_lines(calls))) if by_token else _lines(calls)

    async def plan() -> AsyncIterator[str]:
        for chunk in chunks:
            yield chunk

    async def run() -> Any:
        return max(task.value for task in (await _finished(kernel, export=export)).tasks)

    kernel = _kernel(plan, [fn], len(calls))
    return run


def _lines(calls: list[str]) -> list[str]:
    """Each ends with its line break, which is when its call can start."""
    return [f"{number}. {call}\n" for number, call in enumerate([*calls, "join()"], 1)]


def _kernel(
    plan: Callable[[], AsyncIterator[str]], tools: Sequence[Callable[..., Any]], calls: int
) -> Kernel:
    async def answer() -> AsyncIterator[str]:
        for token in tokens(f"Final Answer: {ANSWER}"):
            yield token

    async def reply(request: Request) -> AsyncGenerator[str, None]:
        async for chunk in plan() if request.purpose == "plan" else answer():
            yield chunk

    return Kernel(
        Compiler(max_tasks=calls), model=FunctionModel(reply), tools=tools, budget=Budget(tool_calls=calls)
    )


async def _finished(kernel: Kernel, *, export: bool = False) -> Result:
    result = await kernel.run(QUESTION)
    result.raise_for_status()
    if export and len(result.trace["tasks"]) != len(result.tasks):
        raise RuntimeError("the trace lacks tasks")
    return result
