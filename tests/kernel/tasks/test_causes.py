import asyncio

import pytest

from fanjoin import Budget, Compiler, Kernel, Limits, Throttled, ToolContext, tool
from support.journals import Notebook
from support.models import Scripted
from support.runs import run_plan, solve
from support.tools import Workshop


async def consult(ctx: ToolContext):
    return await ctx.run.ask("?", model=Scripted([RuntimeError("down")]))


async def busy():
    raise Throttled(retry_after=100)


def tools():
    shop = Workshop()
    return [
        *shop.tools,
        consult,
        tool(shop.price, name="guarded", guard=lambda *_: False),
        tool(shop.echo, name="gated", approval=True),
        tool(shop.wait, name="slow", timeout=1),
        tool(shop.wait, name="slow_write", timeout=1, effect="write"),
        tool(busy, limits=Limits()),
    ]


@pytest.mark.parametrize(
    ("plan", "state", "cause"),
    [
        ("1. price()", "done", None),
        ("1. nonesuch()", "rejected", "invalid"),
        ("1. echo($2)\n2. echo($1)", "rejected", "invalid"),
        ("1. guarded()", "rejected", "guard"),
        ("1. gated(1)", "rejected", "denied"),
        ("1. gated(each([1]))", "rejected", "denied"),
        ("1. echo(each([1, 2, 3, 4]))", "rejected", "budget"),
        ("1. busy()\n2. wait(1)\n3. busy(after=[2])", "failed", "quota"),
        ("1. boom()", "failed", "error"),
        ("1. consult()", "failed", "model_error"),
        ("1. slow(2)", "failed", "timeout"),
        ("1. slow_write(2)", "unknown", "timeout"),
        ("1. boom()\n2. echo($1)", "skipped", "dependency"),
        ('1. nonesuch()\n2. send("hi")', "skipped", "unsound_plan"),
        ("1. wait(99)", "cancelled", "stopped"),
    ],
)
async def test_a_task_says_why_it_is_not_done(plan, state, cause):
    budget = Budget(tool_calls=3, seconds=30)
    result = await run_plan(plan, tools(), budget=budget, approver=lambda *_: "too dear")
    task = result.tasks[-1]
    assert (task.state, task.cause, result.trace["tasks"][-1]["cause"]) == (state, cause, cause)
    assert task.denial_reason == ("too dear" if cause == "denied" else None)


async def test_a_repeated_write():
    model = Scripted('1. send("hi")', "Replan(again)", '2. send("hi")', "Finish(done)")
    assert [task.cause for task in (await solve(Compiler(), model, tools())).tasks] == [None, "repeat"]


@pytest.mark.parametrize("delegates", [False, True])
async def test_only_a_tool_that_delegates_is_executed_again_unasked(delegates):
    shop, journal = Workshop(), Notebook()

    async def errand(ctx: ToolContext):
        await ctx.run.call("send", {"text": "hi"})
        return await ctx.run.call("wait", {"seconds": 10})

    async def planner(run, question):
        return await run.call(tool(errand, delegates_to=shop.tools if delegates else None))

    kernel = Kernel(planner, model=Scripted(), tools=shop.tools, journal=journal)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(kernel.run("?", run_id="r"), 5)
    result = await kernel.resume("r")
    if delegates:  # `wait` is in doubt, and the tool around it is not
        assert [each.tool for each in result.pending] == ["wait"]
    else:
        assert ([each.tool for each in result.pending], result.tasks[0].cause) == (["errand"], "interrupted")
    assert shop.sent == ["hi"]


async def test_a_write_that_delegates_is_still_a_write():
    @tool(effect="write", delegates_to=[])
    async def errand(ctx: ToolContext):
        return "done"

    model = Scripted("1. errand()", "Replan(again)", "2. errand()", "Finish(done)")
    assert [task.cause for task in (await solve(Compiler(), model, [errand])).tasks] == [None, "repeat"]


def test_only_a_tool_with_a_context_can_delegate():
    with pytest.raises(TypeError, match="ToolContext"):
        tool(Workshop().price, delegates_to=[])
