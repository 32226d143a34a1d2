import asyncio
from contextlib import suppress

from fanjoin import Budget, Exhausted, Kernel, ReAct, ToolContext
from support.models import Scripted


async def streamed(planner, model=None, tools=()):
    """The answer as a reader has it after each change, by time, and the result."""
    text, seen = "", []
    async with Kernel(planner, model=model or Scripted(), tools=tools).stream("?") as events:
        async for event in events:
            if event.type in ("answer_delta", "answer_reset"):
                text = text + event.text if event.type == "answer_delta" else ""
                seen.append((event.time, text))
    return dict(seen), event.result


async def draft(run, question):
    for step in ("a", None, "b", "c"):
        await asyncio.sleep(1)
        run.answer_delta(step) if step else run.answer_reset()
    await asyncio.sleep(1)
    return "bcd"


def outer(inner, **options):
    async def solve(run, question):
        run.answer_delta("> ")
        try:
            answer = await run.solve(inner, question, **options)
        except Exhausted as error:
            answer = f"only {error.partial}"
        await asyncio.sleep(1)
        return f"> {answer}"

    return solve


async def test_a_nested_strategy_streams_as_the_outer_planner():
    async def router(run, question):
        return await run.solve(ReAct(), question, stream_answer=True)

    seen, result = await streamed(router, Scripted([1, "It is", 1, " Oslo."]))
    assert (seen, result.answer) == ({1: "It is", 2: "It is Oslo."}, "It is Oslo.")


async def test_a_nested_reset_withdraws_only_its_own_part():
    seen, _ = await streamed(outer(draft, stream_answer=True))
    assert seen == {0: "> ", 1: "> a", 2: "> ", 3: "> b", 4: "> bc", 5: "> bcd"}


async def test_it_streams_through_every_level_that_asks_for_it():
    seen, _ = await streamed(outer(outer(draft, stream_answer=True), stream_answer=True))
    assert seen[4] == "> > bc"
    seen, _ = await streamed(outer(outer(draft, stream_answer=True)))
    assert seen == {0: "> ", 7: "> > bcd"}


async def test_what_an_unfinished_planner_streamed_is_withdrawn_and_is_its_partial():
    seen, result = await streamed(outer(draft, stream_answer=True, budget=Budget(seconds=4.5)))
    assert (seen[4.5], result.answer) == ("> ", "> only bc")


async def test_a_planner_that_is_given_up_is_withdrawn():
    async def impatient(run, question):
        with suppress(TimeoutError):
            await asyncio.wait_for(run.solve(draft, question, stream_answer=True), 1.5)
        await asyncio.sleep(1)
        return "z"

    assert (await streamed(impatient))[0] == {1: "a", 1.5: "", 2.5: "z"}


async def test_only_the_first_of_two_at_once_streams():
    async def both(run, question):
        return (await asyncio.gather(*(run.solve(draft, each, stream_answer=True) for each in "xy")))[0]

    assert (await streamed(both))[0] == {1: "a", 2: "", 3: "b", 4: "bc", 5: "bcd"}


async def test_a_tool_s_planner_is_no_part_of_the_answer():
    async def delegate(ctx: ToolContext):
        return await ctx.run.solve(draft, "?", stream_answer=True)

    async def planner(run, question):
        return (await run.call(delegate)).upper()

    assert (await streamed(planner))[0] == {5: "BCD"}
