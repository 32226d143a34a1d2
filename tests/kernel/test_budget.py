import asyncio

import pytest

from fanjoin import Budget, Compiler, Exhausted, Kernel, Limits, Price, as_tool
from fanjoin.adapters import FunctionModel
from fanjoin.kernel.records import Usage
from support.models import Scripted
from support.runs import run_plan, solve, states


async def ask_many(run, _):
    async with run.as_completed(lambda run, n: run.ask(f"{n}?"), range(600)) as outcomes:
        return sum([isinstance(outcome, str) async for _, outcome in outcomes])


@pytest.mark.parametrize(("budget", "calls"), [(Budget(model_calls=7), 7), (None, 500)])
async def test_model_calls_are_reserved_so_a_fan_out_cannot_overrun(budget, calls):
    model = Scripted([1, "ok"])
    result = await solve(ask_many, model, budget=budget)
    assert (len(model.requests), result.usage.model_calls) == (calls, calls)
    assert (result.status, result.answer, result.partial) == ("exhausted", None, calls)
    assert result.reason == f"the budget of {calls} model calls is spent"


async def test_an_omitted_field_inherits_and_none_lifts_it():
    kernel = Kernel(ask_many, model=Scripted("ok"), budget=Budget(model_calls=3))
    assert (await kernel.run("?", budget=Budget(seconds=5))).partial == 3
    assert (await kernel.run("?", budget=Budget(model_calls=None))).answer == 600


async def test_tool_calls_stop_at_the_budget_and_one_last_call_writes_the_partial_answer(shop):
    model = Scripted("1. echo(0)\n2. echo(each([1, 2, 3, 4]))", "Final Answer: so far")
    result = await solve(Compiler(), model, shop.tools, budget=Budget(tool_calls=3))
    assert (len(shop.calls), result.status, result.answer, result.partial) == (3, "exhausted", None, "so far")
    with pytest.raises(Exhausted, match="3 tool calls"):
        result.raise_for_status()


async def test_the_deadline_keeps_what_was_done(shop):
    result = await run_plan(
        ["1. wait(1)\n2. wait(100)\n3. echo($2)\n", 100], shop.tools, budget=Budget(seconds=5)
    )
    assert (result.status, result.seconds, states(result)) == (
        "exhausted",
        5,
        ["done", "cancelled", "cancelled"],
    )


async def test_the_deadline_keeps_the_answer_so_far(shop):
    model = Scripted("1. nothing()", ["Final Answer: It is", 1000, " late."])
    result = await solve(Compiler(), model, shop.tools)
    assert (result.status, result.seconds, result.answer, result.partial) == ("exhausted", 300, None, "It is")


@pytest.mark.slow
@pytest.mark.parametrize("obedient", [True, False])
async def test_tokens_hold_under_a_fan_out_even_if_the_provider_ignores_the_cap(obedient):
    async def reply(request):
        length = min(900, request.max_tokens) if obedient else 900
        for _ in range(length):
            yield "abcd"
        yield Usage(input_tokens=5, output_tokens=length)

    result = await solve(ask_many, FunctionModel(reply), budget=Budget(tokens=10_000))
    assert result.status == "exhausted"
    assert 9_900 <= result.usage.input_tokens + result.usage.output_tokens <= 10_000


async def test_a_large_token_budget_leaves_a_fan_out_concurrent():
    model = Scripted([1, "ok"])
    planner = lambda run, _: run.map(lambda run, n: run.ask(f"{n}?"), range(20))  # noqa: E731
    assert (await solve(planner, model, budget=Budget(tokens=100_000))).seconds == 1


@pytest.mark.parametrize(
    ("tokens", "calls", "least", "most"),
    [
        (30_000, 1, 25_000, 25_000),
        (9_000, 1, 8_900, 9_000),
        (10**6, 20, 25_000, 25_000),
        (10**5, 10, 9_900, 10_100),
    ],
)
async def test_replies_get_room_to_reason_and_parallel_ones_share_it(tokens, calls, least, most):
    model = Scripted([1, "ok"])
    planner = lambda run, _: run.map(lambda run, n: run.ask(f"{n}?"), range(calls))  # noqa: E731
    result = await solve(planner, model, budget=Budget(tokens=tokens))
    caps = [request.max_tokens for request in model.requests]
    assert (result.seconds, least <= min(caps), max(caps) <= most, sum(caps) <= tokens) == (
        1,
        True,
        True,
        True,
    )


@pytest.mark.parametrize("budget", [Budget(tokens=100_000), Budget(cost=1)], ids=["tokens", "cost"])
async def test_the_first_replies_leave_room_for_calls_that_come_later(budget):
    async def ask(run, number):
        await asyncio.sleep(number)
        return await run.ask(f"{number}?")

    model = Scripted([10, "ok"], price=Price(input=10, output=10))
    await solve(lambda run, _: run.map(ask, range(8)), model, budget=budget)
    assert (model.requests[0].max_tokens, model.most_open) == (25_000, 8)


async def test_long_replies_do_not_use_up_a_quota_that_is_charged_their_caps():
    model = Scripted([1, "ok"], limits=Limits(tpm=20_000))
    result = await solve(lambda run, _: run.ask("?"), model, budget=Budget(tokens=10**6))
    assert (result.answer, model.requests[0].max_tokens) == ("ok", 4096)


async def test_a_prompt_that_cannot_fit_is_never_sent():
    model = Scripted("ok")
    result = await solve(lambda run, _: run.ask("x" * 4000), model, budget=Budget(tokens=500))
    assert (result.status, model.requests) == ("exhausted", [])


@pytest.mark.parametrize("budget", [Budget(model_calls=1), Budget(seconds=2), Budget(tool_calls=0)])
async def test_a_child_that_spends_its_own_budget_fails_alone(shop, budget):
    inner = as_tool(
        Compiler(),
        name="inner",
        description="",
        tools=shop.tools,
        model=Scripted("1. wait(3)", "ok"),
        budget=budget,
    )
    result = await run_plan('1. inner("q")', [inner])
    assert (result.answer, result.tasks[0].state, "budget" in result.tasks[0].error) == (
        "done",
        "failed",
        True,
    )


async def test_a_child_s_budget_cannot_lift_its_parent_s():
    model = Scripted("ok")
    planner = lambda run, q: run.solve(ask_many, q, budget=Budget(model_calls=None))  # noqa: E731
    result = await solve(planner, model, budget=Budget(model_calls=4))
    assert (result.status, len(model.requests)) == ("exhausted", 4)


async def test_spending_exactly_the_budget_is_finished(shop):
    result = await run_plan("1. nothing()", shop.tools, budget=Budget(model_calls=2, tool_calls=1))
    assert result.status == "finished"


@pytest.mark.parametrize(
    "field", [{"seconds": 0}, {"seconds": float("nan")}, {"tokens": -1}, {"tool_calls": "9"}]
)
def test_a_bad_budget_raises_at_construction(field):
    with pytest.raises(ValueError, match=f"{next(iter(field))} must be"):
        Budget(**field)
