import asyncio
from decimal import Decimal

import pytest
from pydantic import SecretStr

from fanjoin import Budget, Compiler, Kernel, as_tool, tool
from support.models import Scripted
from support.runs import now, run_plan, solve, starts, states


async def test_writes_wait_for_the_plan_s_end_and_go_one_at_a_time_in_plan_order(shop):
    result = await run_plan(
        ['1. wait(7)\n2. send("a ${1}")\n3. send("b")\n4. wait(1)\n', 5, "5. join()"], shop.tools
    )
    assert (starts(result), shop.sent) == ([0, 7, 8, 0], ["a 7.0", "b"])
    assert starts(await run_plan(['1. send("c")\n', 5], shop.tools)) == [5]


@pytest.mark.parametrize(
    "fault", ["serch(1)", "search()", "search(", "echo($9)", "echo($2)", "send(1, 2, 3)"]
)
async def test_a_rejected_task_anywhere_in_the_plan_skips_its_writes(shop, fault):
    result = await run_plan(f'1. send("a")\n2. {fault}\n3. nothing()', shop.tools)
    assert (states(result), shop.sent) == (["skipped", "rejected", "done"], [])


async def test_a_slow_guard_s_refusal_still_comes_before_the_writes(shop):
    async def slow_no(args, context):
        await asyncio.sleep(3)
        return False

    result = await run_plan(
        '1. send("a")\n2. search("b")', [shop.tools[-1], tool(shop.search, guard=slow_no)]
    )
    assert (states(result), shop.sent) == (["skipped", "rejected"], [])


async def test_a_failed_read_stops_only_the_writes_that_need_it(shop):
    result = await run_plan('1. boom()\n2. send("a")\n3. send($1)', shop.tools)
    assert states(result) == ["failed", "done", "skipped"]


async def test_a_write_that_is_not_done_skips_the_later_ones(shop):
    result = await run_plan('1. send(each(["a", "fail", "b"]))\n2. send("c")', shop.tools)
    assert (states(result), shop.sent) == (["failed", "skipped"], ["a"])


async def test_an_order_that_opposes_the_data_is_a_cycle(shop):
    result = await run_plan('1. send($2)\n2. send("b")', shop.tools)
    assert (shop.sent, ["cycle" in task.error for task in result.tasks]) == ([], [True, True])


@pytest.mark.parametrize(("rest", "sent"), [("2. join()", ["a"]), ("2. serch()", [])])
async def test_a_nested_write_waits_for_the_plan_around_it(shop, rest, sent):
    inner = as_tool(
        Compiler(), name="inner", description="", tools=shop.tools, model=Scripted('1. send("a")', "ok")
    )
    result = await run_plan(['1. inner("q")\n', 5, rest], [inner])
    assert (shop.sent, result.tasks[1].started) == (sent, 5 if sent else None)


@pytest.mark.parametrize(
    ("plan", "sent"),
    [
        ('1. inner("a")\n2. send("b")', ["a", "b"]),
        ('1. send("b", 9)\n2. inner("a")', ["b", "a"]),
        ('1. inner("slow")\n2. inner("a")', ["slow", "a"]),
        ('1. send("fail")\n2. inner("a")', []),
        ('1. send($3)\n2. inner("b")\n3. inner("a")', ["a", "sent a", "b"]),
    ],
)
async def test_plan_order_holds_across_nested_planners(shop, plan, sent):
    async def delegate(run, question):
        await asyncio.sleep(len(question))
        return await run.call("send", {"text": question})

    await run_plan(plan, [as_tool(delegate, name="inner", description="", tools=shop.tools), *shop.tools])
    assert shop.sent == sent


@pytest.mark.parametrize("item", ['"evil"', "[]"])
async def test_a_bad_item_of_a_later_write_is_known_before_the_first(shop, item):
    send = tool(shop.send, effect="write", guard=lambda args, _: args["text"] != "evil")
    result = await run_plan(f'1. send("a")\n2. send(each(["b", {item}]))', [send])
    assert (states(result), shop.sent) == (["skipped", "rejected"], [])


class Order:
    def __init__(self, number):
        self.number, self._loaded_as = number, object()


@pytest.mark.parametrize("make", [Order, SecretStr, Decimal, lambda n: {"rows": [*range(2000), n]}])
async def test_writes_are_told_apart_by_their_values_not_by_how_those_print(make):
    async def fetch(number: str):
        return make(number)

    @tool(effect="write")
    async def refund(order): ...

    model = Scripted(*(f'1. fetch("{number}")\n2. refund($1)' for number in "121"), "ok")
    assert states(await solve(Compiler(), model, [fetch, refund]))[1::2] == ["done", "done", "rejected"]


async def test_a_started_write_outlives_cancellation_and_the_next_never_starts(shop):
    kernel, began = (
        Kernel(Compiler(), model=Scripted('1. send("a", 10)\n2. send("b")'), tools=shop.tools),
        now(),
    )
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(kernel.run("?"), 1)
    assert (shop.sent, now() - began) == (["a"], 10)


async def test_a_write_that_ends_after_the_deadline_is_reported_as_done(shop):
    result = await run_plan('1. send("a", 10)\n2. send("b")', shop.tools, budget=Budget(seconds=1))
    assert (result.status, states(result)) == ("exhausted", ["done", "cancelled"])


@pytest.mark.parametrize(
    ("seconds", "state", "outcome"), [(1, "done", "gave: sent a"), (61, "unknown", "its outcome is unknown")]
)
async def test_a_later_round_cannot_repeat_a_write_however_it_is_spelt(shop, seconds, state, outcome):
    model = Scripted(f'1. send("a", {seconds})', f'2. echo("a")\n3. send(seconds={seconds}.0, text=$2)', "ok")
    result = await solve(Compiler(), model, shop.tools)
    assert (states(result), outcome in model.said()) == ([state, "done", "rejected"], True)


async def test_one_plan_may_repeat_itself(shop):
    assert (
        states(await solve(Compiler(), Scripted('1. send("a")\n2. send("a")', "ok"), shop.tools))
        == ["done"] * 2
    )


async def test_branches_that_make_the_same_write_make_it_once(shop):
    async def planner(run, _):
        async with run.as_completed(lambda run, _: run.call("send", {"text": "a"}), range(3)) as outcomes:
            return len([outcome async for outcome in outcomes])

    assert (states(await solve(planner, tools=shop.tools)), shop.sent) == (
        ["done", "rejected", "rejected"],
        ["a"],
    )


async def test_a_tool_that_edits_its_arguments_cannot_hide_a_repeat():
    sent = []

    @tool(effect="write")
    async def mail(to: list[str]):
        sent.append(to.pop())

    await solve(Compiler(), Scripted('1. mail(["ada"])', '2. mail(["ada"])', "ok"), [mail])
    assert sent == ["ada"]


async def test_leaving_a_plan_by_an_error_makes_no_write(shop):
    async def planner(run, _):
        async with run.plan() as plan:
            plan.add("send", {"text": "a"})
            await asyncio.sleep(1)
            raise KeyError("bug")

    with pytest.raises(KeyError):
        await solve(planner, tools=shop.tools)
    assert shop.sent == []


async def test_awaiting_a_write_inside_its_own_plan_raises_instead_of_hanging(shop):
    async def planner(run, _):
        async with run.plan() as plan:
            await plan.add("echo", {"value": plan.add("send", {"text": "a"})})

    with pytest.raises(RuntimeError, match="cannot end while its plan is open"):
        await solve(planner, tools=shop.tools)
