"""The fetching unit, seen through whole runs."""

import asyncio
from collections import Counter
from contextlib import suppress
from itertools import pairwise
from typing import Any

import anyio
import pytest
from hypothesis import strategies as st

from fanjoin import Budget, Compiler, Kernel, Limits, tool
from fanjoin.bench import in_virtual_time
from support import data
from support.models import Scripted
from support.runs import nothing_left_running, now, run_plan, states
from support.sampling import for_all, sample_or_whole
from support.tools import Workshop


def time_in_waves(seconds, edges):
    total, left = 0, set(seconds)
    while left:
        wave = {step for step in left if not any(to == step and source in left for source, to in edges)}
        total, left = total + max(seconds[step] for step in wave), left - wave
    return total


@sample_or_whole
def test_asynchow_s_graphs_finish_in_their_optimal_time(whole):
    graphs = [graph for graph in data.public("asynchow/graphs.jsonl") if graph["gold_matches"]]
    tools, lost_by_waves = [tool(Workshop().wait)], set()
    for graph in graphs if whole else graphs[::10]:
        for bound, optimal in enumerate(graph["gold_seconds"]):
            if bound and all(len(set(step["seconds"])) == 1 for step in graph["steps"]):
                continue
            # Some take decades, and a float clock cannot tell such times apart to the microsecond.
            unit = max(optimal / 1000, 1)
            seconds = {step["id"]: step["seconds"][bound] / unit for step in graph["steps"]}
            plan = "\n".join(
                f"{step}. wait({length!r}, after={[source for source, to in graph['edges'] if to == step]})"
                for step, length in seconds.items()
            )
            result = in_virtual_time(run_plan(plan, tools, budget=Budget(seconds=None)))
            assert set(states(result)) == {"done"}
            assert result.seconds == pytest.approx(optimal / unit, abs=1e-4), graph["title"]
            if time_in_waves(seconds, graph["edges"]) > result.seconds + 1e-4:
                lost_by_waves.add(graph["id"])
    assert len(graphs) == 1596
    # So these graphs do tell a good scheduler from a poor one.
    assert len(lost_by_waves) == (282 if whole else 35)


@st.composite
def plans(draw):
    size = draw(st.integers(1, 8))
    return [
        {
            "number": number,
            "tool": draw(st.sampled_from(["read", "read", "limited", "write"])),
            "needs": draw(
                st.lists(st.integers(1, max(number - 1, 1)) | st.integers(1, size + 1), max_size=2)
            ),
            "pause": draw(st.integers(0, 2)),
            "seconds": draw(st.integers(0, 4)),
            "fate": draw(st.sampled_from(["fine"] * 4 + ["raises", "cancels itself", "hangs"])),
        }
        for number in range(1, size + 1)
    ]


class Witness:
    def __init__(self):
        self.runs, self.finished, self.working = Counter(), set(), set()
        self.too_early = []
        options = {"timeout": 9}
        self.tools = [
            tool(self.work, name="read", effect="read", **options),
            tool(self.work, name="limited", limits=Limits(concurrency=1), **options),
            tool(self.work, name="write", effect="write", **options),
        ]

    async def work(self, number: int, seconds: int, fate: str, inputs: list[Any]):
        self.runs[number] += 1
        self.too_early += set(inputs) - self.finished
        self.working.add(number)
        try:
            await asyncio.sleep(1000 if fate == "hangs" else seconds)
            if fate != "fine":
                raise RuntimeError if fate == "raises" else asyncio.CancelledError
            self.finished.add(number)
            return number
        finally:
            self.working.remove(number)


def streamed(plan):
    def line(task):
        inputs = ", ".join(f"${each}" for each in task["needs"])
        return "{number}. {tool}({number}, {seconds}, {fate!r}, [{inputs}])\n".format(inputs=inputs, **task)

    return [step for task in plan for step in (task["pause"], line(task))]


@for_all(plans(), examples=300)
def test_any_graph_runs_each_task_once_and_at_the_first_moment(plan):
    witness = Witness()
    result = in_virtual_time(run_plan(streamed(plan), witness.tools))
    tasks = {task.id: task for task in result.tasks}
    assert (result.status, len(tasks), witness.too_early, witness.working) == (
        "finished",
        len(plan),
        [],
        set(),
    )
    assert witness.runs == Counter(number for number, task in tasks.items() if task.started is not None)
    assert witness.finished == {number for number, task in tasks.items() if task.state == "done"}
    for written in plan:
        task = tasks[written["number"]]
        assert task.state not in ("pending", "cancelled")
        if task.tool != "write" and set(written["needs"]) <= witness.finished:
            assert task.ready == max([task.planned, *(tasks[each].ended for each in written["needs"])])
            assert task.started == task.ready or task.tool == "limited"

    writes = [task for task in result.tasks if task.tool == "write" and task.started is not None]
    assert all(task.started >= sum(each["pause"] for each in plan) for task in writes)
    assert all(a.state == "done" and a.ended <= b.started for a, b in pairwise(writes))


async def cancel_by_asyncio(work, seconds, steps):
    task = asyncio.create_task(work)
    await asyncio.sleep(seconds)
    for _ in range(steps):
        await asyncio.sleep(0)
    task.cancel()
    with suppress(asyncio.CancelledError):
        await task


async def cancel_by_anyio(work, seconds, steps):
    async def run():
        await work

    async with anyio.create_task_group() as group:
        group.start_soon(run)
        await asyncio.sleep(seconds)
        for _ in range(steps):
            await asyncio.sleep(0)
        group.cancel_scope.cancel()
    work.close()


@for_all(
    plans(),
    st.integers(0, 14),
    st.integers(0, 12),
    st.sampled_from([cancel_by_asyncio, cancel_by_anyio]),
    examples=400,
)
def test_cancelling_at_any_point_leaves_nothing_running(plan, seconds, steps, cancel):
    async def check():
        witness, model = (
            Witness(),
            Scripted(streamed(plan), [1, "Finish(done)"], limits=Limits(concurrency=1)),
        )
        kernel = Kernel(Compiler(), model=model, tools=witness.tools)
        with nothing_left_running():
            await cancel(kernel.run("?"), seconds, steps)
        assert (witness.working, witness.too_early, model.open_streams) == (set(), [], 0)
        assert set(witness.runs.values()) <= {1}
        assert now() <= seconds + (9 if any(task["tool"] == "write" for task in plan) else 0)

        async def after(run, _):
            await run.ask("Is the model's permit free?")
            return await run.call("limited", {"number": 0, "seconds": 0, "fate": "fine", "inputs": []})

        assert (await kernel.run("?", planner=after)).answer == 0

    in_virtual_time(check())
