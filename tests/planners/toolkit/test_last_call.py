import json
from itertools import count

import pytest

from fanjoin import (
    Budget,
    Compiler,
    Kernel,
    PlanAndExecute,
    ReAct,
    Reflection,
    Reflexion,
    ReWOO,
    SelfConsistency,
    ToolContext,
    TreeOfThoughts,
    as_tool,
)
from fanjoin.adapters import FunctionModel, ToolCall
from support.journals import Notebook
from support.models import Roles, Scripted, chunked
from support.runs import solve


class Tireless(FunctionModel):
    """It calls another tool for as long as it may."""

    def __init__(self, last_words="So far."):
        super().__init__(self._reply)
        self.requests, self._numbers, self._last_words = [], count(1), last_words

    async def _reply(self, request):
        self.requests.append(request)
        number, system = next(self._numbers), request.messages[0].text
        if "No more tools" in request.messages[-1].text or request.purpose in ("aggregate", "solve", "work"):
            yield self._last_words
        elif request.tools:
            yield ToolCall("echo", json.dumps({"value": number}))
        elif "Action:" in system:
            yield f"Action: echo({number})"
        elif "#E1" in system:
            yield "\n".join(f"#E{each} = LLM[{each}]" for each in range(1, 9))
        elif '"steps"' in system:
            yield json.dumps({"steps": [{"id": f"{number}.{each}", "goal": "Go"} for each in (1, 2)]})
        else:
            yield f"{number}. echo({number})"


TURN_BY_TURN = {
    "ReAct": ReAct(),
    "text ReAct": ReAct(protocol="text"),
    "Compiler": Compiler(max_replans=99),
    "native Compiler": Compiler(protocol="native"),
}
PLANNERS = TURN_BY_TURN | {
    "ReWOO": ReWOO(),
    "PlanAndExecute": PlanAndExecute(),
    "Reflexion": Reflexion(),
    "Reflection": Reflection(ReAct()),
    "SelfConsistency": SelfConsistency(ReAct(), samples=3),
}


@pytest.mark.parametrize("name", PLANNERS)
@pytest.mark.parametrize("caps", [{"model_calls": 3}, {"model_calls": 8}, {"tool_calls": 3}], ids=str)
async def test_a_run_that_reaches_its_cap_has_a_partial(shop, name, caps):
    model = Tireless()
    result = await solve(PLANNERS[name], model, shop.tools, budget=Budget(**caps))
    assert (result.status, result.partial) == ("exhausted", "So far.")
    assert next(iter(caps)).replace("_", " ") in result.reason
    assert len(model.requests) <= caps.get("model_calls", 99)
    last = model.requests[-1]
    assert (last.tools, [each for each in last.messages if each.tool_calls or each.role == "tool"]) == (
        (),
        [],
    )


@pytest.mark.parametrize("name", TURN_BY_TURN)
@pytest.mark.parametrize(
    ("calls", "words", "ending"),
    [
        (4, "[COMPLETE] It is 3.", ("finished", "It is 3.", None)),
        (4, "It is 3. [COMPLETE]", ("finished", "It is 3.", None)),
        (4, "Final Answer: **[COMPLETE]** It is 3.", ("finished", "It is 3.", None)),
        (4, "<think>[COMPLETE]?</think>[INCOMPLETE] It is 3.", ("exhausted", None, "It is 3.")),
        (4, "[COMPLETE] Its status is [INCOMPLETE]", ("finished", "Its status is [INCOMPLETE]", None)),
        (4, "[INCOMPLETE] Final Answer: It is 3.", ("exhausted", None, "It is 3.")),
        (2, "It is 3.", ("finished", "It is 3.", None)),
        (2, "[INCOMPLETE] It is 3.", ("exhausted", None, "It is 3.")),
    ],
)
async def test_the_model_says_whether_its_last_answer_is_whole(shop, name, calls, words, ending):
    result = await solve(TURN_BY_TURN[name], Tireless(words), shop.tools, budget=Budget(model_calls=calls))
    assert (result.status, result.answer, result.partial) == ending


@pytest.mark.parametrize("name", ["text ReAct", "Compiler"])
@pytest.mark.parametrize(
    "words", ["Action: Finish[3]", "Thought: So.\nFinal Answer: 3", "[COMPLETE] Finish(3)"]
)
async def test_a_text_reply_that_ends_as_usual_has_finished(shop, name, words):
    result = await solve(TURN_BY_TURN[name], Tireless(words), shop.tools, budget=Budget(model_calls=4))
    assert result.answer == "3"


@pytest.mark.parametrize("name", ["ReAct", "text ReAct", "Compiler"])
async def test_the_mark_is_not_streamed(shop, name):
    first = {"ReAct": [ToolCall("nothing", "{}")], "text ReAct": "Action: nothing()"}.get(
        name, "1. nothing()"
    )
    model = Scripted(first, chunked("[COMPLETE] It is 3.", 3, 1))
    async with Kernel(TURN_BY_TURN[name], model=model, tools=shop.tools).stream(
        "?", budget=Budget(model_calls=2)
    ) as events:
        pieces = [getattr(event, "text", "reset") async for event in events if "answer" in event.type]
    assert "".join(pieces) == "It is 3."


@pytest.mark.parametrize(
    ("name", "call"), [("text ReAct", "Action: nothing()"), ("Compiler", "1. nothing()")]
)
async def test_a_model_that_calls_on_after_the_cap_on_tools_is_asked_once_more(shop, name, call):
    model = Scripted(call, call, call, "So far.")
    result = await solve(TURN_BY_TURN[name], model, shop.tools, budget=Budget(tool_calls=1))
    assert (result.partial, len(shop.calls)) == ("So far.", 1)


async def test_an_answer_that_failed_its_check_cannot_declare_itself_whole(shop):
    steps = '[{"goal": "g", "tool": "nothing"}]'
    model = Roles(plan=[steps], aggregate=["Few.", "[COMPLETE] Some."], check=["No. It lacks a number."])
    result = await solve(PlanAndExecute(), model, shop.tools, budget=Budget(model_calls=4))
    assert (result.status, result.partial) == ("exhausted", "Some.")


@pytest.mark.parametrize(
    ("ending", "outcome"), [("join()", (None, "So far.")), ("finish($1)", (["a"] * 3, None))]
)
async def test_the_last_call_waits_for_the_end_of_a_plan_that_may_need_it(ending, outcome):
    async def ask(number: int, ctx: ToolContext):
        return await ctx.run.ask(str(number), model=Scripted("a"))

    model = Scripted(["1. ask(each([1, 2, 3]))\n", 5, f"2. {ending}"], "So far.")
    result = await solve(Compiler(), model, [ask], budget=Budget(model_calls=4))
    assert (result.answer, result.partial, result.usage.model_calls) == (*outcome, 4)


async def test_a_budget_of_one_call_has_none_to_keep_back(shop):
    model = Tireless()
    await solve(ReAct(), model, shop.tools, budget=Budget(model_calls=1))
    assert (bool(model.requests[0].tools), len(shop.calls)) == (True, 1)


async def test_the_last_request_has_the_results_of_native_calls_as_text(shop):
    model = Scripted([ToolCall("echo", '{"value": "a\\nb"}')], "It is.")
    await solve(ReAct(), model, shop.tools, budget=Budget(model_calls=2))
    assert '\n\nResult of echo({"value": "a\\nb"}): "a\\nb"\n\n' in model.said()


@pytest.mark.parametrize(
    ("planner", "reply"),
    [(ReAct(), [ToolCall("nothing", "{}")]), (Compiler(), "1. nothing()"), (Compiler(), "1. [nothing()]")],
)
async def test_no_tool_runs_after_the_last_call(shop, planner, reply):
    result = await solve(planner, Scripted(reply), shop.tools, budget=Budget(model_calls=2))
    assert (result.status, len(shop.calls), result.usage.model_calls) == ("exhausted", 1, 2)


async def test_a_last_plan_that_ends_in_finish_still_runs(shop):
    model = Scripted("1. echo(1)", "2. echo(2)", "3. echo(3)\n4. finish($3)")
    assert (await solve(Compiler(), model, shop.tools, budget=Budget(model_calls=3))).answer == 3


@pytest.mark.parametrize(
    ("ending", "outcome"), [("", (None, "Ours.")), ("\n2. finish($1)", ("So far.", None))]
)
async def test_a_nested_planner_leaves_a_call_only_if_one_is_needed(shop, ending, outcome):
    words = "[COMPLETE] So far." if ending else "So far."
    inner = as_tool(ReAct(), name="inner", description="", tools=shop.tools, model=Tireless(words))
    model = Scripted(f'1. inner("q"){ending}', "[INCOMPLETE] Ours.")
    result = await solve(Compiler(), model, [inner], budget=Budget(model_calls=6))
    assert (result.answer, result.partial, result.usage.model_calls) == (*outcome, 6)


async def test_a_search_that_is_cut_short_in_its_first_level_has_a_partial():
    model = Roles(propose=["Add them\nFinal Answer: 4\nGuess"], judge=["9"])
    assert (await solve(TreeOfThoughts(), model, budget=Budget(model_calls=2))).partial == "4"


@pytest.mark.parametrize("name", TURN_BY_TURN)
async def test_a_resumed_run_takes_no_partial_for_an_answer_and_goes_on_with_more_budget(shop, name):
    book, model = Notebook(), Tireless()
    kernel = Kernel(TURN_BY_TURN[name], model=model, tools=shop.tools, journal=book)
    await kernel.run("?", run_id="r", budget=Budget(model_calls=4))
    crashed = Notebook({"r": book.lines["r"][:-1]})
    again = await Kernel(TURN_BY_TURN[name], model=model, tools=shop.tools, journal=crashed).resume("r")
    assert (again.status, again.partial, len(model.requests)) == ("exhausted", "So far.", 4)
    more = await kernel.resume("r", budget=Budget(model_calls=7))
    assert (more.status, more.partial, len(model.requests), len(shop.calls)) == ("exhausted", "So far.", 7, 5)


@pytest.mark.parametrize("name", ["text ReAct", "Compiler"])
@pytest.mark.parametrize("words", ["Final Answer: 3", "[COMPLETE] Finish(3)"])
async def test_a_whole_last_answer_is_the_same_after_a_crash(shop, name, words):
    book, options = Notebook(), {"model": Tireless(words), "tools": shop.tools}
    await Kernel(TURN_BY_TURN[name], journal=book, **options).run(
        "?", run_id="r", budget=Budget(model_calls=4)
    )
    crashed = Notebook({"r": book.lines["r"][:-1]})
    assert (await Kernel(TURN_BY_TURN[name], journal=crashed, **options).resume("r")).answer == "3"


@pytest.mark.parametrize("name", TURN_BY_TURN)
@pytest.mark.parametrize("call", ["Action: echo(0)", '{"name": "echo", "arguments": {"value": 0}}'])
async def test_a_call_behind_the_mark_is_no_answer(shop, name, call):
    model = Tireless(f"[COMPLETE] {call}")
    result = await solve(TURN_BY_TURN[name], model, shop.tools, budget=Budget(model_calls=2))
    assert (result.status, result.partial, len(shop.calls)) == ("exhausted", None, 1)
