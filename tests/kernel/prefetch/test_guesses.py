"""Hidden guesses save time, and change nothing else."""

import asyncio
from datetime import date

import pytest
from pydantic import BaseModel

from fanjoin import (
    Budget,
    Compiler,
    Kernel,
    Limits,
    Prefetcher,
    PrefetchStats,
    ReAct,
    ToolContext,
    as_tool,
    tool,
)
from fanjoin.bench import in_virtual_time
from fanjoin.kernel.prefetch.steps import plain_result
from support import real_time
from support.journals import Notebook
from support.orders import QUESTION, Clerk, Orders, calling, taught
from support.runs import now, solve

ORDER, PARCEL = ("order", {"id": "A-500"}), ("parcel", {"code": "P-500"})
CANCEL = ("cancel", {"id": "A-500"})
PLANNERS = {
    "compiler": Compiler(),
    "native compiler": Compiler(protocol="native"),
    "react": ReAct(),
    "text react": ReAct(protocol="text"),
}


async def guessing(planner, tools, prefetcher=None, **options):
    prefetcher = prefetcher or await taught()
    return await solve(planner, Clerk(), tools, QUESTION, prefetcher=prefetcher, **options)


def guesses(result):
    return [(each["tool"], each["state"], each["used_by"] is not None) for each in result.trace["guesses"]]


@pytest.mark.parametrize("planner", PLANNERS.values(), ids=PLANNERS)
async def test_reads_start_early_and_the_model_sees_the_same(planner):
    shop, prefetcher, models = Orders(), await taught(), (Clerk(), Clerk())
    plain = await solve(planner, models[0], Orders().tools(), QUESTION)
    result = await solve(planner, models[1], shop.tools(), QUESTION, prefetcher=prefetcher)
    assert (plain.seconds, result.seconds) == (8, 6)
    assert shop.starts == [("order", 0), ("parcel", 1)]
    assert [each.messages for each in models[0].requests] == [each.messages for each in models[1].requests]
    assert result.messages[0].calls == plain.messages[0].calls
    assert [each["used_by"] for each in result.trace["guesses"]] == [task.path for task in result.tasks]
    assert prefetcher.stats() == PrefetchStats(started=2, used=2)


async def test_a_kernel_s_own_runs_teach_it_and_a_tenant_s_prefetcher_learns_apart():
    shared, own = Prefetcher(), Prefetcher()
    kernel = Kernel(ReAct(), model=Clerk(), tools=Orders().tools(), prefetcher=shared)
    times = [
        (await kernel.run(f"Where is order A-{100 + 7 * n}?", prefetcher=own)).seconds for n in range(10)
    ]
    assert (round(times[0]), round(times[-1])) == (8, 6)
    assert round((await kernel.run(QUESTION)).seconds) == 8
    assert shared.stats() == PrefetchStats()


async def test_a_task_takes_over_a_guess_that_is_under_way():
    shop = Orders()
    result = await guessing(calling(ORDER, after=0.25), shop.tools())
    assert (result.seconds, [each[0] for each in shop.calls].count("order")) == (1, 1)


async def test_a_guess_is_handed_on_once_and_only_while_it_is_fresh():
    for planner, calls in ((calling(ORDER, ORDER), 2), (calling(ORDER, after=90), 2), (calling(ORDER), 1)):
        await guessing(planner, (shop := Orders()).tools())
        assert [each[0] for each in shop.calls].count("order") == calls


async def test_only_tools_that_allow_it_are_guessed():
    await guessing(calling(), (shop := Orders()).tools(prefetch=False))
    assert shop.calls == []


@pytest.mark.parametrize("options", [{}, {"effect": "write"}, {"effect": "read", "approval": True}], ids=str)
def test_prefetch_is_for_reads_without_approval(options):
    with pytest.raises(ValueError, match='needs effect="read" and no approval'):
        tool(Orders().order, prefetch=True, **options)


@pytest.mark.parametrize(("owned", "called"), [(["A-500"], ["order"]), ([], [])])
async def test_the_guard_is_asked_first_with_the_run_s_context(owned, called):
    shop, prefetcher = Orders(), await taught()
    tools = shop.tools(guard=lambda args, context: args.get("id") in context)
    await guessing(calling(), tools, prefetcher, context=owned)
    assert [each[0] for each in shop.calls] == called
    assert prefetcher.stats() == PrefetchStats(started=len(called), unused=len(called))


@pytest.mark.parametrize("effect", ["write", "once"])
@pytest.mark.parametrize("after", [0, 0.5, 5])
async def test_no_read_from_before_a_change_answers_for_one_after_it(effect, after):
    shop = Orders()
    tools = [*shop.tools()[:2], tool(shop.cancel, effect=effect)]
    assert (await guessing(calling(CANCEL, ORDER, after=after), tools)).answer["status"] == "cancelled"


async def test_nothing_is_guessed_while_a_write_is_under_way():
    async def planner(run, question):
        await asyncio.gather(run.call("cancel", {"id": "slowly"}), run.call(*ORDER))
        return await run.call(*PARCEL)

    async def cancel(id: str):
        await asyncio.sleep(5)

    shop = Orders()
    await guessing(planner, [*shop.tools()[:2], tool(cancel, effect="write")])
    assert min(time for name, _, time in shop.calls if name == "parcel") == now() - 1


async def test_a_guess_that_failed_is_not_handed_on_nor_tried_again():
    calls = []

    async def order(id: str):
        calls.append(id)
        if len(calls) == 1:
            raise ConnectionError
        return "found"

    result = await guessing(calling(ORDER, after=20), [tool(order, effect="read", prefetch=True, retries=3)])
    assert (result.answer, len(calls), guesses(result)) == ("found", 2, [("order", "failed", False)])


async def test_guesses_end_with_their_run_and_are_no_events_of_it():
    kernel = Kernel(calling(after=0.5), model=Clerk(), tools=Orders().tools(), prefetcher=await taught())
    before = asyncio.all_tasks()
    async with kernel.stream(QUESTION) as events:
        *earlier, last = [event async for event in events]
    assert asyncio.all_tasks() == before
    assert [each.type for each in earlier] == ["answer_delta"]
    assert (last.result.seconds, last.result.tasks) == (0.5, [])
    assert guesses(last.result) == [("order", "cancelled", False)]


async def test_a_guess_counts_against_the_budget_only_once_it_is_used():
    budget = Budget(tool_calls=1)
    assert (await guessing(calling(PARCEL), Orders().tools(), budget=budget)).status == "finished"
    assert (await guessing(calling(ORDER, PARCEL), Orders().tools(), budget=budget)).status == "exhausted"


async def test_unused_guesses_are_capped():
    await guessing(calling(after=5), (shop := Orders()).tools(), await taught(max_guesses=1))
    assert shop.starts == [("order", 0)]


async def test_a_guess_gives_up_its_slot_to_a_real_call_of_any_run():
    limits, other = Limits(concurrency=1), ("order", {"id": "B-1"})
    tools = Orders().tools(limits=limits)
    wrong, real = await asyncio.gather(
        guessing(calling(after=5), tools), solve(calling(other, after=0.25), tools=tools)
    )
    assert (real.seconds, guesses(wrong)) == (1.25, [("order", "cancelled", False)])
    assert limits.stats().in_flight == 0


async def test_a_guess_that_a_task_waits_for_keeps_its_slot():
    shop, prefetcher = Orders(), await taught()
    tools = shop.tools(limits=Limits(concurrency=1))
    kernel = Kernel(calling(ORDER, after=0.25), model=Clerk(), tools=tools)
    first, second = await asyncio.gather(
        kernel.run(QUESTION, prefetcher=prefetcher),
        kernel.run(QUESTION, planner=calling(("order", {"id": "B-1"}), after=0.5)),
    )
    assert (first.seconds, second.seconds, len(shop.calls)) == (1, 2, 2)


async def test_guesses_leave_half_of_a_rate_alone():
    shop = Orders()
    tools = shop.tools(limits=Limits(rpm=12, burst=12))
    for _ in range(5):
        await guessing(calling(after=3), tools)
    assert len(shop.calls) == 6


async def test_a_guess_has_the_context_and_the_hooks_but_may_not_use_the_run():
    seen, model = [], Clerk()

    class Audit:
        async def around_tool(self, task, context, call):
            seen.append(task.tool)
            return await call()

    async def order(id: str, ctx: ToolContext):
        return {"parcel": "P-500", "tenant": ctx.context}

    async def parcel(code: str, ctx: ToolContext):
        try:
            return await ctx.run.ask("Where is order A-500? P-500 is in Oslo")
        except BaseException:
            return "a stand-in"

    tools = [tool(each, effect="read", prefetch=True) for each in (order, parcel)]
    kernel = Kernel(
        calling(ORDER, PARCEL), model=model, tools=tools, hooks=[Audit()], prefetcher=await taught()
    )
    result = await kernel.run(QUESTION, context="acme")
    assert (result.tasks[0].value["tenant"], result.answer) == ("acme", "In Oslo.")
    assert (seen, len(model.requests)) == (["order", "parcel", "parcel"], 1)
    assert guesses(result) == [("order", "done", True), ("parcel", "cancelled", False)]


async def test_the_tools_of_a_planner_within_a_tool_are_guessed():
    shop = Orders()
    desk = as_tool(ReAct(), name="desk", description="Finds orders.", tools=shop.tools())
    result = await guessing(calling(("desk", {"question": QUESTION}), after=0), [desk])
    assert (result.seconds, shop.starts) == (6, [("order", 0), ("parcel", 1)])


async def test_nothing_is_guessed_from_a_call_that_no_model_may_see():
    async def secret(ctx: ToolContext):
        await ctx.run.call("order", {"id": "A-7"})

    shop = Orders()
    tools = [*shop.tools(), tool(secret, effect="read")]
    await solve(calling(("secret", {}), ("secret", {})), tools=tools, prefetcher=await taught())
    assert {each[0] for each in shop.calls} == {"order"}


async def test_a_guess_that_hangs_does_not_hold_up_a_pause():
    async def order(id: str):
        await asyncio.Event().wait()

    tools = [tool(order, effect="read", prefetch=True), tool(Orders().cancel, effect="write", approval=True)]
    result = await guessing(calling(CANCEL), tools)
    assert (result.status, result.seconds) == ("paused", 2)


@pytest.mark.parametrize("show", [False, True])
@pytest.mark.parametrize("has_prefetcher", [False, True])
async def test_a_run_resumes_from_any_point_of_its_journal(show, has_prefetcher):
    book, prefetcher = Notebook(), await taught(show=show)
    await Kernel(ReAct(), model=Clerk(), tools=Orders().tools(), journal=book, prefetcher=prefetcher).run(
        QUESTION, run_id="r"
    )
    for length in range(1, len(book.lines["r"]) + 1):
        shop, cut = Orders(), book.cut("r", length)
        recorded = sum('"kind":"called"' in line for line in cut.lines["r"])
        kernel = Kernel(ReAct(), model=Clerk(), tools=shop.tools(), journal=cut)
        result = await kernel.resume("r", prefetcher=prefetcher if has_prefetcher else None)
        assert (result.answer, [task.tool for task in result.tasks]) == ("In Oslo.", ["order", "parcel"])
        assert len(shop.calls) == 2 - recorded
        assert [task.tool for task in (await kernel.resume("r")).tasks] == ["order", "parcel"]


@pytest.mark.parametrize(
    "gate", [{"guard": lambda args, context: False}, {"approval": True}], ids=["guard", "approval"]
)
async def test_nothing_is_guessed_behind_a_planner_s_guard_or_approval(gate):
    shop = Orders()
    desk = as_tool(ReAct(), name="desk", description="Finds orders.", tools=shop.tools(), **gate)
    await guessing(calling(), [desk])
    assert shop.calls == []


async def test_a_guess_is_not_handed_to_a_call_that_differs_in_a_private_attribute():
    class Account(BaseModel):
        plan: str
        _owner: str = "nobody"

    async def account(id: str):
        found = Account(plan="gold")
        found._owner = id
        return found

    async def owner(account: Account):
        return account._owner

    async def planner(run, question):
        found = await run.call("account", {"id": question.split()[-1]})
        await asyncio.sleep(1)
        return await run.call("owner", {"account": found})

    tools = [tool(each, effect="read", prefetch=True) for each in (account, owner)]
    kernel = Kernel(planner, model=Clerk(), tools=tools, prefetcher=Prefetcher())
    ids = [f"A-{100 + n}" for n in range(10)]
    assert [(await kernel.run(f"Who owns {id}")).answer for id in ids] == ids


@real_time
@pytest.mark.parametrize(("slots", "guessed"), [(1, []), (2, ["A-500"])])
async def test_a_guess_that_cannot_be_stopped_leaves_half_the_slots_free(slots, guessed):
    def order(id: str):
        return id

    prefetcher = await asyncio.to_thread(in_virtual_time, taught())
    tools = [tool(order, effect="read", prefetch=True, limits=Limits(concurrency=slots))]
    result = await guessing(calling(after=0.05), tools, prefetcher)
    assert [each["args"]["id"] for each in result.trace.get("guesses", ())] == guessed


def test_the_predictor_is_given_only_the_start_of_a_large_result():
    rows = [{"id": n, "tags": ("a", "b")} for n in range(5000)]
    start = plain_result({"rows": rows, "day": date(2026, 1, 2)})
    assert (start["day"], start["rows"][0]) == ("2026-01-02", {"id": 0, "tags": ["a", "b"]})
    assert len(start["rows"]) < 100
