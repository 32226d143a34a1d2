"""Identical reads of one run share one execution while it is in flight."""

import asyncio

import pytest
from pydantic import SecretStr

from fanjoin import Budget, Compiler, Kernel, ToolContext, tool
from support.models import Scripted
from support.runs import run_plan, solve, states


@pytest.fixture
def fetch(shop):
    @tool(effect="read")
    async def fetch(key, seconds: float = 10):
        shop.calls.append(key)
        sent = list(shop.sent)
        await asyncio.sleep(seconds)
        return sent if key != "bad" else 1 / 0

    return fetch


async def test_they_share_its_value_or_its_error_and_its_cost(shop, fetch):
    plan = ['1. fetch("a")\n2. fetch(each(["bad", "bad"]))\n', 4, '3. fetch(key="a", seconds=10)']
    result = await run_plan(plan, [fetch], budget=Budget(tool_calls=2))
    assert (shop.calls, states(result), result.seconds) == (["a", "bad"], ["done", "failed", "done"], 10)
    assert [(task.started, task.attempts) for task in result.tasks[::2]] == [(0, 1), (4, 0)]


async def test_a_read_that_has_ended_is_no_cache_and_runs_share_nothing(shop, fetch):
    kernel = Kernel(
        Compiler(), model=Scripted('1. fetch("a")\n2. fetch("a", after=[1])\n3. finish(0)'), tools=[fetch]
    )
    await asyncio.gather(kernel.run("?"), kernel.run("?"))
    assert len(shop.calls) == 4


@pytest.mark.parametrize(
    "keys", [[1, True], ["1", 1], [SecretStr("a"), SecretStr("b")], [object(), object()]]
)
async def test_arguments_that_only_look_alike_are_not_shared(shop, fetch, keys):
    await solve(lambda run, _: run.map(lambda run, key: run.call(fetch, {"key": key}), keys))
    assert len(shop.calls) == 2


@pytest.mark.parametrize("first_starts", [0, 1.5], ids=["before the write", "during it"])
async def test_a_read_after_a_write_never_gets_an_older_value(shop, fetch, first_starts):
    plan = f'1. wait({first_starts})\n2. fetch("a", after=[1])\n3. send("x", 2)\n4. fetch("a", after=[3])'
    result = await run_plan(plan, [fetch, *shop.tools])
    assert (result.tasks[1].value, result.tasks[3].value) == ([], ["x"])


async def test_cancelling_the_first_caller_does_not_fail_the_others(shop, fetch):
    async def planner(run, _):
        impatient = asyncio.wait_for(run.call(fetch, {"key": "a"}), 3)

        async def patient():
            await asyncio.sleep(1)
            return await run.call(fetch, {"key": "a"})

        return (await asyncio.gather(impatient, patient(), patient(), return_exceptions=True))[1:]

    assert ((await solve(planner)).answer, len(shop.calls)) == ([[], []], 2)


async def test_a_child_s_spent_budget_does_not_fail_its_parent_s_read():
    @tool(effect="read")
    async def ponder(ctx: ToolContext):
        return await ctx.run.ask("1") + await ctx.run.ask("2")

    async def planner(run, _):
        child = asyncio.create_task(
            run.solve(lambda run, _: run.call(ponder), "?", budget=Budget(model_calls=1))
        )
        await asyncio.sleep(0.1)
        return (await asyncio.gather(run.call(ponder), child, return_exceptions=True))[0]

    assert (await solve(planner, Scripted([1, "a"]))).answer == "aa"


async def test_a_read_that_calls_itself_does_not_wait_for_itself():
    depths = iter([2, 1, 0])

    @tool(effect="read")
    async def dig(ctx: ToolContext):
        return await ctx.run.call(dig) if next(depths) else "bottom"

    assert (await run_plan("1. dig()", [dig])).tasks[0].value == "bottom"
