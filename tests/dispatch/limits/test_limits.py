import asyncio

import pytest

from fanjoin import Compiler, Kernel, Limits, ToolContext, as_tool, tool
from fanjoin.adapters import FunctionModel
from support.models import Scripted
from support.runs import run_plan, solve, starts


async def test_a_tool_s_calls_take_turns_in_order(shop):
    wait = tool(shop.wait, limits=Limits(concurrency=2))
    result = await run_plan("1. wait(1)\n2. wait(3)\n3. wait(1)\n4. wait(1)\n5. wait(1)", [wait])
    assert (starts(result), [task.ready for task in result.tasks]) == ([0, 0, 1, 2, 3], [0] * 5)


async def test_one_object_is_one_quota_across_tools_runs_and_kernels(shop):
    quota = Limits(concurrency=3)
    tools = [tool(shop.wait, name=name, limits=quota) for name in "ab"]
    kernels = [
        Kernel(Compiler(), model=Scripted("1. a(each([1, 1]))\n2. b(1)\n3. finish(0)"), tools=tools)
        for _ in range(2)
    ]
    results = await asyncio.gather(*(kernel.run("?") for kernel in kernels * 3))
    assert (shop.most_working, max(result.seconds for result in results)) == (3, 6)


async def test_a_model_s_streams_take_turns():
    model = Scripted([1, "ok"], limits=Limits(concurrency=2))
    result = await solve(lambda run, _: run.map(lambda run, n: run.ask(f"{n}?"), range(6)), model)
    assert (model.most_open, result.seconds) == (2, 3)


async def test_waiting_for_a_permit_does_not_count_against_the_timeout(shop):
    wait = tool(shop.wait, limits=Limits(concurrency=1), timeout=3)
    assert (await run_plan("1. wait(each([2, 2, 2]))", [wait])).tasks[0].value == [2, 2, 2]


async def test_nesting_cannot_deadlock_on_a_single_permit():
    quota = Limits(concurrency=1)

    async def reply(request):
        yield {"top": "1. inner('a')\n2. inner('b')\n", "a": "1. dig(2)\n", "b": "1. dig(1)\n"}.get(
            request.messages[-1].text, ""
        )
        await asyncio.sleep(1)
        yield "3. finish('ok')"

    @tool(limits=quota)
    async def dig(depth: int, ctx: ToolContext):
        await ctx.run.ask("?")
        return await ctx.run.map(lambda run, _: run.call(dig, {"depth": depth - 1}), range(2)) if depth else 0

    inner = as_tool(Compiler(), name="inner", description="Ask.", tools=[dig])
    result = await solve(Compiler(), FunctionModel(reply, limits=quota), [inner], question="top")
    assert (result.answer, {task.state for task in result.tasks}) == ("ok", {"done"})


async def test_a_stream_frees_its_permit_even_if_its_reader_is_busy():
    async def planner(run, _):
        async with run.stream("outer") as parts:
            return [part + await run.ask("inner") async for part in parts]

    model = Scripted(["a", 1, "b"], "!", limits=Limits(concurrency=1))
    assert (await solve(planner, model)).answer == ["a!", "b!"]


@pytest.mark.parametrize("concurrency", [0, -1, 1.5, "8", True])
def test_a_bad_cap_raises_at_construction(concurrency):
    with pytest.raises(ValueError, match="concurrency must be"):
        Limits(concurrency=concurrency)
