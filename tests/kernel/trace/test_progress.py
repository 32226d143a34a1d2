import asyncio
from typing import get_type_hints

from fanjoin import Compiler, Kernel, Run, ToolContext
from support.models import Scripted
from support.runs import run_plan


async def count(to: int, ctx: ToolContext) -> str:
    for number in range(1, to + 1):
        await asyncio.sleep(1)
        await ctx.progress(f"{number} of {to}")
    await asyncio.sleep(0.5)
    return "counted"


async def reports(plan, *, pause=0):
    model, seen = Scripted(plan, "Finish(done)"), []
    async with Kernel(Compiler(), model=model, tools=[count]).stream("?") as events:
        await asyncio.sleep(pause)
        async for event in events:
            if event.type == "progress":
                assert (event.path, event.task.state) == (event.task.path, "pending")
                seen.append((event.time, event.task.id, event.text))
    assert "1 of" not in model.said()
    return seen


async def test_each_report_is_an_event():
    assert await reports("1. count(2)") == [(1, 1, "1 of 2"), (2, 1, "2 of 2")]


async def test_a_slow_reader_gets_the_latest_of_each_task():
    assert await reports("1. count(2)\n2. count(5)", pause=60) == [(2, 1, "2 of 2"), (5, 2, "5 of 5")]


async def test_it_takes_only_text():
    async def careless(ctx: ToolContext):
        await ctx.progress(0.5)

    (task,) = (await run_plan("1. careless()", [careless])).tasks
    assert task.error.startswith("TypeError: progress must be")


async def test_a_tool_can_be_tested_with_a_context_made_by_hand():
    assert await count(1, ToolContext(None, None, "path", "key")) == "counted"
    assert get_type_hints(ToolContext)["run"] is Run
