"""Approving a call with other arguments."""

import uuid

import pydantic
import pytest

from fanjoin import Compiler, Kernel, PlanAndExecute, ToolContext, as_tool, tool
from support.journals import Notebook
from support.models import Roles
from support.runs import states


class Memo(pydantic.BaseModel):
    text: str
    id: uuid.UUID = pydantic.Field(default_factory=uuid.uuid4)


@pytest.fixture
def paid():
    return []


@pytest.fixture
def refund(paid):
    async def under_the_cap(args, _):
        return args["amount"] <= 500 or "too much"

    @tool(effect="write", approval=True, guard=under_the_cap)
    async def refund(order: str, amount: float, memo: Memo | None = None):
        paid.append((order, amount, memo) if memo else (order, amount))
        return "refunded"

    return refund


@pytest.fixture(params=["in memory", "journalled"])
def kernel_for(request, refund):
    def make(plan, *joins, tools=(refund,), **options):
        make.model = Roles(plan=[plan], join=[*joins, "Final Answer: done"])
        journal = Notebook() if request.param == "journalled" else None
        return Kernel(Compiler(), model=make.model, tools=tools, journal=journal, **options)

    return make


async def pause(kernel):
    return [each.id for each in (await kernel.run("?", run_id="r")).pending]


async def test_the_edit_is_made_and_the_model_is_told_before_it_answers(kernel_for, paid):
    kernel = kernel_for('1. refund("o1", 250)\n2. finish("I refunded 250.")')
    (id,) = await pause(kernel)
    result = await kernel.resume("r", approve={id: {"amount": "200"}})
    assert (paid, result.answer) == ([("o1", 200)], "done")
    assert 'changed arguments: {"amount": 200.0}) refunded' in kernel_for.model.said("join")[0]
    for task in (result.tasks[0], (await kernel.resume("r")).tasks[0]):
        assert (task.args["amount"], task.original_args["amount"]) == (200, 250)


async def test_an_edit_that_changes_nothing_is_a_plain_approval(kernel_for):
    kernel = kernel_for('1. refund("o1", 250)\n2. finish("I refunded 250.")')
    (pending,) = (await kernel.run("?", run_id="r")).pending
    assert (await kernel.resume("r", approve={pending.id: pending.args})).answer == "I refunded 250."


async def test_it_outlasts_a_pause_before_the_call_can_run(kernel_for, paid):
    kernel = kernel_for('1. refund("o1", 1)\n2. refund("o2", 250)\n3. refund($2, 3)')
    first, second = await pause(kernel)
    for _ in range(2):  # repeating a decision is harmless
        await kernel.resume("r", approve={second: {"amount": 200}})
    for other in ({second: {"amount": 100}}, [second]):
        with pytest.raises(ValueError, match="already, with other arguments"):
            await kernel.resume("r", approve=other)
    (third,) = (await kernel.resume("r", approve=[first])).pending
    await kernel.resume("r", approve={third.id: {}})
    assert paid == [("o1", 1), ("o2", 200), ("refunded", 3)]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ({"amount": "lots"}, "bad arguments: amount"),
        ({"amuont": 200}, "amuont is unknown"),
        ({"amount": 900}, "too much"),
        (200, "arguments by name"),
        (False, "arguments by name"),
    ],
)
async def test_a_bad_edit_changes_nothing(kernel_for, paid, edit, message):
    kernel = kernel_for('1. refund("o1", 5)\n2. refund("o2", 250)')
    first, second = await pause(kernel)
    with pytest.raises(ValueError, match=message):
        await kernel.resume("r", approve={first: {}, second: edit})
    assert (paid, [each.id for each in (await kernel.resume("r")).pending]) == ([], [first, second])


async def test_an_item_of_an_each_is_edited_alone_and_keeps_the_defaults_that_were_shown(kernel_for, paid):
    kernel = kernel_for('1. refund(each(["o1", "o2"]), 250, {"text": "sorry"})')
    first, second = (await kernel.run("?", run_id="r")).pending
    await kernel.resume("r", approve={first.id: {}, second.id: {"amount": 200}})
    assert paid == [("o1", 250, first.args["memo"]), ("o2", 200, second.args["memo"])]
    assert 'item 1: {"amount": 200.0}' in kernel_for.model.said("join")[0]


@pytest.mark.parametrize("amount", [250, 200])
async def test_neither_the_edited_write_nor_the_original_is_repeated(kernel_for, paid, amount):
    kernel = kernel_for('1. refund("o1", 250)', f'Replan: again\n2. refund("o1", {amount})')
    (id,) = await pause(kernel)
    assert states(await kernel.resume("r", approve={id: {"amount": 200}})) == ["done", "rejected"]


@pytest.mark.parametrize("wrap", ["as_tool", "by hand"])
async def test_a_call_within_a_tool_is_checked_too(kernel_for, refund, paid, wrap):
    async def planner(run, _):
        return await run.call("refund", {"order": "o1", "amount": 250})

    async def clerk(question: str, ctx: ToolContext):
        return await planner(ctx.run, question)

    delegate = as_tool(planner, name="clerk", description="", tools=[refund])
    kernel = kernel_for('1. clerk("?")', tools=[delegate] if wrap == "as_tool" else [clerk, refund])
    *outer, inner = await pause(kernel)
    with pytest.raises(ValueError, match="too much"):
        await kernel.resume("r", approve={**dict.fromkeys(outer), inner: {"amount": 900}})
    await kernel.resume("r", approve={**dict.fromkeys(outer), inner: {"amount": 200}})
    assert paid == [("o1", 200)]


async def test_a_call_in_doubt_runs_again_as_it_was_edited(paid):
    @tool(effect="write", approval=True)
    async def refund(amount: int, memo: Memo):
        paid.append((amount, memo, Notebook(journal.lines)))

    def kernel(journal):
        model = Roles(plan=['1. refund(250, {"text": "sorry"})'], join=["ok"])
        return Kernel(Compiler(), model=model, tools=[refund], journal=journal)

    (id,) = await pause(first := kernel(journal := Notebook()))
    await first.resume("r", approve={id: {"amount": 200}})
    resumed = kernel(paid[0][2])
    (doubt,) = (await resumed.resume("r")).pending
    with pytest.raises(ValueError, match="only as it was"):
        await resumed.resume("r", approve={doubt.id: {"amount": 100}})
    await resumed.resume("r", approve=[doubt.id])
    assert paid[0][:2] == paid[1][:2] == (doubt.args["amount"], doubt.args["memo"])


async def test_an_approver_may_edit_and_a_bad_edit_denies(kernel_for, paid):
    answers = {"o1": {"amount": 200}, "o2": None, "o3": {"amount": 900}}
    plan = '1. refund("o1", 250)\n2. refund("o2", 2)\n3. refund("o3", 3)'
    kernel = kernel_for(plan, approver=lambda call, _: answers[call.args["order"]])
    result = await kernel.resume("r", approve=await pause(kernel))
    assert (paid, result.tasks[2].cause) == ([("o1", 200), ("o2", 2)], "denied")
    assert "too much" in result.tasks[2].denial_reason


async def test_a_plan_under_review_is_carried_out_as_it_was_edited(shop):
    model = Roles(plan=['[{"id": 1, "tool": "search", "args": {"query": "a"}}]'], aggregate=["done"])
    kernel = Kernel(PlanAndExecute(review=True, check_goal=False), model=model, tools=shop.tools)
    (review,) = (await kernel.run("?", run_id="r")).pending
    with pytest.raises(ValueError, match="goal"):
        await kernel.resume("r", approve={review.id: {"steps": [{"id": "1"}]}})
    steps = [review.args["steps"][0] | {"args": {"query": "b"}}]
    await kernel.resume("r", approve={review.id: {"steps": steps}})
    assert shop.calls == [["search", {"query": "b"}]]
