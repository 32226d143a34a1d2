"""What a turn's messages tell of its calls."""

import asyncio
import pickle
from contextlib import suppress
from dataclasses import asdict, fields, replace
from itertools import count

import pytest
from pydantic import BaseModel, Field, computed_field

from fanjoin import (
    Budget,
    Compiler,
    Kernel,
    Message,
    ModelError,
    OutcomeUnknown,
    PlanAndExecute,
    ReAct,
    Reflexion,
    ReWOO,
    Task,
    TaskFailed,
    ToolContext,
    ToolError,
    as_tool,
    tool,
)
from fanjoin.adapters import ToolCall
from fanjoin.kernel.conversation.recording import outcomes_of, past_calls
from support.journals import Notebook
from support.models import Scripted
from support.runs import run_plan, solve


def told(result):
    return [(call.tool, call.state, call.outcome) for each in result.messages for call in each.calls]


async def next_prompt(result):
    model = Scripted("A reply.")
    await solve(lambda run, question: run.ask(question), model, history=result.messages)
    return "\n".join(each.text for each in model.requests[0].messages)


@tool(effect="write", approval=True)
async def refund(amount: int):
    return "refunded"


STEP = '{"steps": [{"id": 1, "goal": "Look", "tool": "search", "args": {"query": "id-7"}}]}'


@pytest.mark.parametrize(
    ("planner", "replies"),
    [
        (Compiler(), ['1. search("id-7")', "Final Answer: Found."]),
        (ReAct(), [[ToolCall("search", '{"query": "id-7"}')], "Found."]),
        (ReAct(protocol="text"), ['Action: search("id-7")', "Final Answer: Found."]),
        (ReWOO(), ["Plan: look\n#E1 = search[id-7]", "Found."]),
        (PlanAndExecute(check_goal=False), [STEP, "Found."]),
        (Reflexion(Compiler(), evaluate=lambda *_: True), ['1. search("id-7")', "Final Answer: Found."]),
    ],
)
async def test_every_planner_shows_the_last_turn_s_results_and_the_texts_stay_plain(shop, planner, replies):
    first = await solve(planner, Scripted(*replies), shop.tools, "Look.")
    assert first.messages == [Message("user", "Look."), Message("assistant", "Found.")]
    await solve(planner, model := Scripted(*replies), shop.tools, "Cancel it.", history=first.messages)
    assert [each.role for each in model.requests[0].messages if "<id-7>" in each.text] == ["user"]


@pytest.mark.parametrize(
    ("status", "joiner", "options"),
    [
        ("failed", [ModelError("down")], {}),
        ("exhausted", "Never asked.", {"budget": Budget(model_calls=1)}),
        ("exhausted", [60, "Too late."], {"budget": Budget(seconds=5)}),
        ("exhausted", "Never asked.", {"budget": Budget(seconds=0.5)}),
        ("paused", "2. refund(5)", {}),
    ],
)
async def test_a_turn_that_did_not_finish_still_tells_of_its_write(shop, status, joiner, options):
    result = await solve(Compiler(), Scripted('1. send("it")', joiner), [*shop.tools, refund], **options)
    assert (result.status, result.messages) == (status, [Message("user", "A question?")])
    prompt = await next_prompt(result)
    assert 'gave "sent it"' in prompt
    assert ('refund with {"amount": 5} is pending: "it had not run' in prompt) == (status == "paused")


async def test_a_write_that_may_have_happened_says_so_without_its_error(shop):
    @tool(effect="write")
    async def pay():
        raise OutcomeUnknown("no answer")

    model = Scripted("1. pay()", '2. send("fail")', "3. boom()", "Final Answer: Sorry.")
    result = await solve(Compiler(), model, [*shop.tools, pay])
    assert [(state, "may have taken effect" in why) for _, state, why in told(result)] == [
        ("unknown", True),
        ("failed", True),
        ("failed", False),
    ]
    assert "hunter2" in result.tasks[2].error
    assert "hunter2" not in str([asdict(each) for each in result.messages])


async def test_an_approver_s_denials_and_edits_are_told_item_by_item():
    def approver(pending, context):
        return {"amount": 200} if pending.args["amount"] == 900 else "too little"

    prompt = await next_prompt(await run_plan("1. refund(each([900, 1]))", [refund], approver=approver))
    edited, denied = (line for line in prompt.splitlines() if line.startswith("- "))
    assert edited.endswith('{"amount": 200} (an approver changed this from {"amount": 900}) gave "refunded"')
    assert ("is rejected" in denied, "too little" in denied) == (True, True)


async def test_a_nested_planner_s_calls_are_told_but_of_a_tool_s_own_only_the_writes(shop):
    async def notify(ctx: ToolContext):
        await ctx.run.call("search", {"query": "token"})
        await ctx.run.call("send", {"text": "mail"})
        return "notified"

    async def look(run, question):
        return len(await run.call("search", {"query": question}))

    expert = as_tool(look, name="expert", description="Asks.", tools=shop.tools)
    result = await run_plan('1. notify()\n2. expert(each(["a"]))', [notify, expert, *shop.tools])
    assert [outcome for *_, outcome in told(result)] == ["notified", "", "3", "<a>"]
    prompt = await next_prompt(result)
    assert ("\n- send is done\n" in prompt, "mail" in prompt, "token" in prompt) == (True, False, False)


async def test_of_a_planner_s_calls_only_those_of_the_run_s_tools_are_told_in_full(shop):
    @tool(effect="read")
    async def credential():
        return "hunter2"

    @tool(effect="write")
    async def log_in(token: str):
        raise ToolError(f"{token} has expired")

    async def planner(run, question):
        with suppress(TaskFailed):
            await run.call(log_in, {"token": await run.call(credential)})
        return await run.call("search", {"query": "a"})

    result = await solve(planner, tools=shop.tools)
    assert told(result) == [("log_in", "failed", ""), ("search", "done", "<a>")]
    assert "hunter2" not in str(asdict(result.messages[0]))


async def test_the_calls_of_a_planner_that_is_a_tool_are_told(shop):
    model = Scripted([ToolCall("search", '{"query": "a"}')], "Found.")
    expert = as_tool(ReAct(), name="expert", description="Asks.", tools=shop.tools, model=model)
    result = await run_plan('1. expert("Look.")', [expert])
    assert told(result) == [("expert", "done", "Found."), ("search", "done", "<a>")]


async def test_a_tool_may_be_named_expression():
    @tool(effect="write")
    async def expression(text: str):
        return "set"

    result = await run_plan('1. expression("smile")\n2. len($1) + 1', [expression])
    assert (len(result.tasks), told(result)) == (2, [("expression", "done", "set")])


def test_computations_and_branches_that_were_not_taken_are_no_calls():
    def task(name, **given):
        return Task(id=1, path=f"run/{name}", tool=name, args={}, planned=0, **{"state": "done"} | given)

    items = (task("taken"), task("other", state="skipped", cause="not_taken"))
    tasks = [task("expression"), task("expression", items=items)]
    assert [call.tool for call in past_calls(list(outcomes_of(tasks)), {"taken", "other", "expression"})] == [
        "taken"
    ]


async def test_values_are_converted_only_if_messages_is_read_and_as_they_were_given():
    conversions = []

    class Ticket:
        def __str__(self):
            conversions.append(self)
            return "ticket"

    async def tickets():
        return [Ticket()]

    async def planner(run, question):
        return len(await run.call(tickets))

    result = await solve(planner, tools=[tickets])
    result.tasks.pop().value.clear()
    assert not conversions
    assert told(result) == [("tickets", "done", '["ticket"]')]
    assert result.messages is result.messages


async def test_a_result_can_be_copied_before_its_messages_are_read(shop):
    result = await run_plan('1. search("a")', shop.tools)
    copies = [pickle.loads(pickle.dumps(result)), replace(result, seconds=0)]
    assert [told(each) for each in copies] == [[("search", "done", "<a>")]] * 2
    assert asdict(result)["messages"][0]["text"] == "A question?"
    assert replace(result, messages=[]).messages == []
    private = [each.name for each in fields(result) if each.name.startswith("_")]
    assert private == ["_question", "_queued", "_model_calls", "_steps", "_guesses", "_group", "_error"]


async def test_many_large_results_make_a_small_message():
    async def page(number: int):
        return "x" * 10_000

    result = await run_plan(f"1. page(each({list(range(200))}))", [page])
    assert (len(told(result)), len(str(told(result))) < 200_000) == (200, True)


async def test_a_resumed_or_stored_run_gives_the_same_messages(shop):
    clock = count()

    class Order(BaseModel):
        card: str = Field(exclude=True)

        @computed_field
        def age(self) -> int:
            return next(clock)

    async def order() -> Order:
        await asyncio.sleep(1)
        return Order(card="4111")

    earlier = (await run_plan('1. search("a")', shop.tools)).messages
    model = Scripted('1. order()\n2. search(each(["b"]))\n3. boom()\n4. refund(9)', "Final Answer: Done.")
    kernel = Kernel(Compiler(), model=model, tools=[order, refund, *shop.tools], journal=Notebook())
    paused = await kernel.run("?", run_id="r", history=earlier)
    resumed = await kernel.resume("r", approve={paused.pending[0].id: {"amount": 2}})
    stored = await kernel.resume("r")
    assert told(resumed)[:-1] == told(paused)[:-1]
    assert list(map(asdict, stored.messages)) == list(map(asdict, resumed.messages))
    assert [name for name, *_ in told(stored)] == ["search", "order", "search", "boom", "refund"]
    assert "4111" not in str(told(stored))
