"""`Compiler(opening=...)`: a plan that runs before the model is asked."""

import json

import pytest

from fanjoin import Compiler, Kernel, tool
from fanjoin.adapters import ToolCall
from support.models import Scripted
from support.runs import solve, starts, states
from support.tools import Workshop

pytestmark = pytest.mark.parametrize("protocol", ["text", "native"])


def plan_reply(protocol, plan):
    return plan if protocol == "text" else [ToolCall("run_plan", json.dumps({"plan": plan}), id="c")]


async def test_it_runs_at_once_and_the_model_is_shown_it_with_its_results(protocol):
    model = Scripted([1, "It is Oslo."])
    planner = Compiler(protocol=protocol, opening='1. search("capital")\n2. wait(2)')
    result = await solve(planner, model, Workshop().tools)
    assert (result.answer, result.seconds, starts(result)) == ("It is Oslo.", 3, [0, 0])
    (request,) = model.requests
    question, opening, results = request.messages[-3:]
    assert question.text == "A question?"
    assert "2. wait(2)" in opening.text + "".join(call.arguments for call in opening.tool_calls)
    assert "$1 = <capital>" in results.text


async def test_no_model_is_called_if_it_ends_in_finish(protocol):
    planner = Compiler(protocol=protocol, opening='1. add(1, 2)\n2. finish(f"It is {$1:g}.")')
    async with Kernel(planner, model=Scripted(), tools=Workshop().tools).stream("?") as events:
        *earlier, last = [event async for event in events]
    assert (last.result.answer, last.result.usage.model_calls) == ("It is 3.", 0)
    assert "".join(each.text for each in earlier if each.type == "answer_delta") == "It is 3."


@pytest.mark.parametrize("fault", ["boom()", "missing()", 'add("x", 1)'])
async def test_a_fault_in_it_goes_to_the_model_instead_of_its_finish(protocol, fault):
    planner = Compiler(protocol=protocol, opening=f'1. {fault}\n2. finish("All is well.")')
    assert (await solve(planner, Scripted("It failed."), Workshop().tools)).answer == "It failed."


async def test_its_writes_need_a_sound_plan(protocol):
    shop = Workshop()
    planner = Compiler(protocol=protocol, opening='1. send("hello")\n2. missing()')
    assert states(await solve(planner, Scripted("No."), shop.tools)) == ["skipped", "rejected"]
    assert shop.sent == []


async def test_the_model_plans_on_from_its_lines_and_that_is_no_replan(protocol):
    model = Scripted(plan_reply(protocol, "2. echo($1.kg)"), "3 kg")
    planner = Compiler(protocol=protocol, opening="1. record()", max_replans=0)
    result = await solve(planner, model, Workshop().tools)
    assert (result.answer, result.tasks[1].value) == ("3 kg", 3)


@pytest.mark.parametrize("is_async", [False, True])
async def test_a_function_gets_the_question_and_the_context(protocol, is_async):
    def write(question, context):
        return f"1. pair({json.dumps(question)}, {context})\n2. finish($1)"

    async def write_later(question, context):
        return write(question, context)

    planner = Compiler(protocol=protocol, opening=write_later if is_async else write)
    assert (await solve(planner, tools=Workshop().tools, context=7)).answer == ["A question?", 7]


@pytest.mark.parametrize("nothing", [None, "", "\n"])
async def test_a_function_that_gives_nothing_changes_no_request(protocol, nothing):
    models = Scripted("Hello."), Scripted("Hello.")
    await solve(Compiler(protocol=protocol, opening=lambda *_: nothing), models[0])
    await solve(Compiler(protocol=protocol), models[1])
    assert models[0].requests == models[1].requests


async def test_what_is_no_plan_is_the_caller_s_mistake(protocol):
    with pytest.raises(ValueError, match=r"needs a line such as .* 'Load the customer' has none"):
        Compiler(protocol=protocol, opening="Load the customer")
    with pytest.raises(TypeError, match="plan text or a function"):
        Compiler(protocol=protocol, opening=["1. record()"])
    with pytest.raises(ValueError, match="needs a line"):
        await solve(Compiler(protocol=protocol, opening=lambda *_: "Hello"))
    with pytest.raises(TypeError, match="plan text or None, not int"):
        await solve(Compiler(protocol=protocol, opening=lambda *_: 1))


@pytest.mark.parametrize("deployed", ['1. send("new")', lambda *_: None], ids=["other text", "none"])
async def test_a_resumed_run_keeps_the_opening_that_it_began_with(protocol, deployed):
    shop = Workshop()
    tools = [tool(shop.send, effect="write", approval=True)]
    kernel = Kernel(
        Compiler(protocol=protocol, opening='1. send("old")'), model=Scripted("Sent."), tools=tools
    )
    paused = await kernel.run("?")
    assert (paused.status, shop.sent) == ("paused", [])
    planner = Compiler(protocol=protocol, opening=deployed)
    result = await kernel.resume(paused.run_id, approve=[paused.pending[0].id], planner=planner)
    assert (result.answer, shop.sent) == ("Sent.", ["old"])
