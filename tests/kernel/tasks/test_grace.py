"""Code that swallows its cancellation is cancelled again after ten seconds."""

import asyncio
from contextlib import suppress

import pytest

from fanjoin import Budget, tool
from support.runs import now, run_plan, solve


async def stubborn(times: int):
    for _ in range(times):
        with suppress(asyncio.CancelledError):
            await asyncio.sleep(3600)
    await asyncio.sleep(3600)


@pytest.mark.parametrize("times", [0, 1, 3])
async def test_a_tool_outlives_the_budget_by_one_grace_for_each_cancellation_that_it_swallows(times):
    result = await run_plan(f"1. stubborn({times})", [stubborn], budget=Budget(seconds=5))
    assert (result.tasks[0].state, round(result.seconds)) == ("cancelled", 5 + 10 * times)


@pytest.mark.parametrize(("effect", "state"), [("read", "failed"), ("write", "unknown")])
async def test_a_timeout_is_enforced_again(effect, state):
    result = await run_plan("1. stubborn(2)", [tool(stubborn, effect=effect, timeout=5)])
    assert (result.status, result.tasks[0].state, result.tasks[0].cause) == ("finished", state, "timeout")
    assert result.seconds == pytest.approx(25)


async def test_a_caller_that_cancels_waits_for_one_grace():
    began = now()
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(run_plan("1. stubborn(1)", [stubborn]), 5)
    assert now() - began == pytest.approx(15)


async def test_a_planner_is_cancelled_again_too():
    assert (await solve(lambda *_: stubborn(1), budget=Budget(seconds=5))).seconds == pytest.approx(15)


async def test_the_grace_does_not_cut_short_a_write_that_has_started():
    @tool(effect="write")
    async def pay():
        await asyncio.sleep(50)

    result = await run_plan("1. pay()", [pay], budget=Budget(seconds=5))
    assert (result.tasks[0].state, round(result.seconds)) == ("done", 50)
