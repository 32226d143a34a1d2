"""Runs that are hard to execute a second time. Each pauses on `pay`, and must then come out right."""

import asyncio

import pydantic
import pytest

import fanjoin
from fanjoin import Budget, Compiler, Exhausted, JournalError, Kernel, ModelError, ToolContext, as_tool, tool
from support.journals import Notebook
from support.models import Roles, Scripted
from support.runs import states


@pytest.fixture
def pay(shop):
    return tool(shop.send, name="pay", effect="write", approval=True)


def kernel_of(planner, model=None, tools=()):
    return Kernel(planner, model=model or Scripted("A reply."), tools=tools, journal=Notebook())


async def approved(kernel, result=None, **options):
    result = result or await kernel.run("?", run_id="r", **options)
    assert result.status == "paused"
    while result.pending:
        result = await kernel.resume("r", approve=[each.id for each in result.pending])
    assert result.status == "finished"
    return result


def then_pay(first, pay):
    async def planner(run, question):
        await run.solve(first, question)
        return await run.call(pay, {"text": "paid"})

    return planner


def compiled(plan, *joins):
    return Roles(plan=[plan], join=[*joins, "Final Answer: done"])


async def test_a_retried_tool_takes_up_its_last_try(shop, pay):
    failures = [RuntimeError("flaky")]

    @tool(retries=1)
    async def job(ctx: ToolContext):
        if failures:
            raise failures.pop()
        await ctx.run.call("send", {"text": "mail"})
        return await ctx.run.call(pay, {"text": "paid"})

    await approved(kernel_of(Compiler(), compiled("1. job()"), [job, *shop.tools]))
    assert shop.sent == ["mail", "paid"]


async def test_a_write_with_a_secret_argument_is_still_not_repeated(pay):
    created = []

    @tool(effect="write")
    async def create(password: pydantic.SecretStr):
        created.append(password)

    inner = as_tool(
        lambda run, _: run.call(create, {"password": "p"}), name="inner", description="", tools=[create]
    )
    model = compiled('1. inner("?")\n2. pay("paid")', 'Replan: again\n3. create("p")')
    result = await approved(kernel_of(Compiler(), model, [inner, create, pay]))
    assert (states(result)[-1], len(created)) == ("rejected", 1)


async def test_huge_arguments_are_told_apart_too(shop):
    mail = tool(lambda to, body: shop.send(to), name="mail", approval=True)
    kernel = kernel_of(lambda run, _: run.call(mail, {"to": run.context, "body": "x" * 5_000_001}))
    (pending,) = (await kernel.run("?", run_id="r", context="Ada")).pending
    with pytest.raises(JournalError, match="diverges"):
        await kernel.resume("r", approve=[pending.id], context="Mallory")
    assert not shop.sent


async def test_a_pause_waits_for_a_tool_that_works_within_its_run(shop, pay):
    @tool(effect="write")
    async def draft(ctx: ToolContext):
        async with ctx.run.stream("Write") as reply:
            await shop.send(await reply.text(), 20)

    await approved(
        kernel_of(
            Compiler(), Roles(plan=['1. draft()\n2. pay("paid")'], ask=["hi"], join=["ok"]), [draft, pay]
        )
    )
    assert shop.sent == ["hi", "paid"]


async def test_a_strategy_s_callbacks_are_not_called_again(pay):
    called = []

    async def evaluate(run, question, attempt):
        called.append(await run.ask("Is it right?"))
        return await asyncio.sleep(100, True)

    result = await approved(
        kernel_of(then_pay(fanjoin.Reflexion(fanjoin.ChainOfThought(), evaluate=evaluate), pay))
    )
    assert (len(called), result.usage.model_calls) == (1, 2)


async def test_a_planner_may_take_as_long_as_it_took(pay):
    assert (await approved(kernel_of(then_pay(lambda *_: asyncio.sleep(100), pay)))).answer == "sent paid"


@pytest.mark.parametrize("options", [{"approval": True}, {"budget": Budget(seconds=10)}, {"timeout": 10}])
async def test_a_nested_planner_waits_for_approval_while_others_work(shop, pay, options):
    inner = as_tool(then_pay(fanjoin.ChainOfThought(), pay), name="inner", description="", **options)
    model = Roles(plan=['1. inner("?")\n2. wait(20)'], reason=["Final Answer: 1"], join=["ok"])
    result = await approved(kernel_of(Compiler(), model, [inner, shop.wait]))
    assert (states(result), shop.sent) == (["done"] * 3, ["paid"])


async def test_a_reply_that_broke_on_every_try_can_be_made_good(pay):
    broken = ["half", ConnectionError("reset")]
    kernel = kernel_of(
        then_pay(lambda run, _: run.ask("?"), pay), Scripted(broken, broken, "whole", retries=1)
    )
    assert (await kernel.run("?", run_id="r")).status == "failed"
    await approved(kernel, await kernel.resume("r"))


async def test_the_call_that_a_run_failed_on_is_made_again_though_a_sibling_ended_later(shop):
    async def planner(run, _):
        failure, _ = await asyncio.gather(
            run.ask("?"), run.call(shop.wait, {"seconds": 5}), return_exceptions=True
        )
        if isinstance(failure, ModelError):
            raise failure
        return failure

    kernel = kernel_of(planner, Scripted([RuntimeError("down")], "up"))
    assert (await kernel.run("?", run_id="r")).status == "failed"
    assert (await kernel.resume("r")).answer == "up"


async def test_a_nested_deadline_stands_after_the_kernel_was_closed(shop):
    async def planner(run, _):
        with pytest.raises(Exhausted):
            await run.solve(lambda run, _: run.ask("slow"), "?", budget=Budget(seconds=1))
        return await run.ask("next")

    kernel = kernel_of(planner, model := Scripted([10, "late"]))
    running = asyncio.create_task(kernel.run("?", run_id="r"))
    await asyncio.sleep(5)
    await kernel.aclose()
    await running
    assert ((await kernel.resume("r")).answer, model.said()) == ("late", "next")
    assert len(model.requests) == 3


async def test_a_plan_that_was_too_long_reads_the_same(shop, pay):
    plan = [part for n in range(1, 6) for part in (0.1, f'{n}. search("{n}")\n')]
    await approved(kernel_of(then_pay(Compiler(max_tasks=2), pay), compiled(plan), shop.tools))
    assert len(shop.calls) == 2


async def test_a_step_s_provider_failure_is_replayed_as_one(pay):
    async def careful(run, question):
        with pytest.raises(ModelError):
            await run.solve(fanjoin.PlanAndExecute(), question)

    model = Roles(plan=['[{"id": "1", "goal": "Think"}]'], react=[[RuntimeError("down")]])
    await approved(kernel_of(then_pay(careful, pay), model))


async def test_a_stream_that_was_cancelled_with_its_run_is_read_afresh():
    async def planner(run, _):
        async with run.stream("?") as reply:
            return "".join([part async for part in reply])

    kernel = kernel_of(planner, Scripted(["a", 10, "b"]))
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(kernel.run("?", run_id="r"), 5)
    assert (await kernel.resume("r")).answer == "ab"


async def test_what_a_tool_in_doubt_asked_for_stays_pending(pay):
    async def job(ctx: ToolContext):
        return await ctx.run.call(pay, {"text": "paid"})

    kernel = kernel_of(lambda run, _: run.call(job))
    assert (await kernel.run("?", run_id="r")).pending == (await kernel.resume("r")).pending != []
