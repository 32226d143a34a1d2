"""LangGraph, async throughout and with no checkpointer. Graphs are compiled ahead of the run."""

import asyncio
import operator
from functools import partial
from typing import Annotated, Any, TypedDict

from langgraph.func import entrypoint, task
from langgraph.graph import END, START, StateGraph
from langgraph.types import Send

from fanjoin.bench.peers.workloads import GraphTool, NumberTool, Runner, Step


class _ByPlace(TypedDict):
    """A state that holds each step's result under its index."""

    values: Annotated[dict[int, int], operator.or_]


class _Greatest(TypedDict):
    """A state that keeps the greatest result. That is the cheapest reducer: a list would be copied."""

    x: Annotated[int, lambda old, new: max(old, new)]


class _Latest(TypedDict):
    """A state that keeps the last result."""

    x: int


def graph(steps: list[Step], work: GraphTool) -> Runner:
    async def node(place: int, state: _ByPlace) -> _ByPlace:
        return {"values": {place: await work(place, [state["values"][each] for each in steps[place].needs])}}

    builder = StateGraph(_ByPlace)
    for place, step in enumerate(steps):
        builder.add_node(str(place), partial(node, place))
        builder.add_edge([str(each) for each in step.needs] or START, str(place))
    return partial(builder.compile().ainvoke, {"values": {}})


def wide_by_nodes(count: int, increment: NumberTool) -> Runner:
    async def node(x: int, state: _Greatest) -> _Greatest:
        return {"x": await increment(x)}

    builder = StateGraph(_Greatest)
    for x in range(count):
        builder.add_node(str(x), partial(node, x)).add_edge(START, str(x))
    return _runner(builder, count)


def wide_by_send(count: int, increment: NumberTool) -> Runner:
    async def fan_out(state: _Greatest) -> list[Any]:
        return [Send("node", {"x": x}) for x in range(count)]

    async def node(state: _Greatest) -> _Greatest:
        return {"x": await increment(state["x"])}

    return _runner(
        StateGraph(_Greatest).add_node(node).add_conditional_edges(START, fan_out, ["node"]), count
    )


def deep_by_nodes(count: int, increment: NumberTool) -> Runner:
    async def node(state: _Latest) -> _Latest:
        return {"x": await increment(state["x"])}

    builder = StateGraph(_Latest).add_sequence([(str(place), node) for place in range(count)])
    return _runner(builder.add_edge(START, "0"), count)


def deep_by_loop(count: int, increment: NumberTool) -> Runner:
    async def node(state: _Latest) -> _Latest:
        return {"x": await increment(state["x"])}

    async def onward(state: _Latest) -> Any:
        return "node" if state["x"] < count else END

    builder = StateGraph(_Latest).add_node(node).add_edge(START, "node")
    return _runner(builder.add_conditional_edges("node", onward), count)


def functional_graph(steps: list[Step], work: GraphTool) -> Runner:
    async def workflow(_: int) -> None:
        async def when_ready(place: int) -> Any:
            return await as_task(place, [await tasks[each] for each in steps[place].needs])

        tasks = [asyncio.create_task(when_ready(place)) for place in range(len(steps))]
        await asyncio.gather(*tasks)

    as_task = task(work)
    return partial(entrypoint()(workflow).ainvoke, 0)


def functional_wide(count: int, increment: NumberTool) -> Runner:
    async def workflow(_: int) -> Any:
        return max(await asyncio.gather(*map(as_task, range(count))))

    as_task = task(increment)
    return partial(entrypoint()(workflow).ainvoke, 0)


def functional_deep(count: int, increment: NumberTool) -> Runner:
    async def workflow(x: int) -> int:
        for _ in range(count):
            x = await as_task(x)
        return x

    as_task = task(increment)
    return partial(entrypoint()(workflow).ainvoke, 0)


def _runner(builder: Any, count: int) -> Runner:
    async def run() -> Any:
        return (await compiled.ainvoke({"x": 0}, {"recursion_limit": count + 2}))["x"]

    compiled = builder.compile()
    return run
