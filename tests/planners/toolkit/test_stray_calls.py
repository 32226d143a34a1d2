import json

import pytest
from pydantic import BaseModel

from fanjoin import (
    ChainOfThought,
    Compiler,
    Kernel,
    PlanAndExecute,
    ReAct,
    Reflection,
    Reflexion,
    ReWOO,
    TreeOfThoughts,
)
from fanjoin.planners.language.stray_calls import tries_to_call
from support.journals import Notebook
from support.models import Roles, Scripted, chunked
from support.runs import solve

AS_JSON = '{"name": "search", "arguments": {"query": "a"}}'
CALLS = [
    'search("a")',
    'Let me look.\n`Search(query="a (b")`',
    'search(\n  "a",\n)\nIt is a.',
    'search("a"), search("b")',
    '1. search("a")\n2. join()',
    'search("never closed',
    '[search(query="a")]',
    '```python\nprint(search("a"))\n```',
    '```search("a")```',
    '<think>Hm.</think>Final Answer: search("a")',
    AS_JSON,
    AS_JSON[:-5],
    pytest.param(AS_JSON.replace('"a"', f'"{"a" * 5000}"'), id="long"),
    f"I will search.\n```json\n{json.dumps([json.loads(AS_JSON)], indent=2)}\n```",
    '{"arguments": {"query": "a"}, "name": "search"}',
    '{"action": "search", "action_input": "a"}',
    f'{{"tool_calls": [{{"id": "1", "function": {AS_JSON}}}]}}',
    'One moment. <tool_call>\n{"name": "serch"}\n</tool_call>',
    '<function=search>{"query": "a"}</function>',
    f"[TOOL_CALLS][{AS_JSON}]",
    f"I will look it up: {AS_JSON}",
    f"Final Answer: One moment. <tool_call>{AS_JSON}</tool_call>",
    AS_JSON.replace("search", "functions.search"),
    AS_JSON.replace("search", "serch"),
    '<invoke name="search"><parameter name="query">a</parameter></invoke>',
    "<tool_call>search<arg_key>query</arg_key><arg_value>a</arg_value></tool_call>",
    "<search>\n<query>a</query>\n</search>",
    '<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>search<｜tool▁sep｜>{"query": "a"}',
    '<|channel|>commentary to=functions.search <|message|>{"query": "a"}',
    '```tool_code\nprint(default_api.search(query="a"))\n```',
    'print(default_api.search(query="a"))',
]
ANSWERS = [
    "Use search to find it.",
    'I called search("a"), and it gave nothing.',
    'search("a") gave nothing.',
    'I made these calls:\n- search("a")\n- search("b")',
    'research("a")',
    'Final Answer: Call it so:\nsearch("a")',
    '```python\nimport shop\nsearch("a")\n```',
    f"It sends {AS_JSON} to the server.",
    "Some models write <tool_call> tags, as in `<tool_call>{...}`.",
    '{"name": "search"}',
    '{"name": "Ada", "arguments": ["for", "against"]}',
    json.dumps({"made": [json.loads(AS_JSON)], "found": 3}, indent=2),
]


@pytest.mark.parametrize("text", CALLS)
def test_a_call_in_another_form_is_recognised(text):
    assert tries_to_call(text, ["search"])


@pytest.mark.parametrize("text", ANSWERS)
def test_an_answer_that_quotes_a_call_stays_an_answer(text):
    assert not tries_to_call(text, ["search"])


@pytest.mark.parametrize("line", ["[\n", "search(\n", '\\"', "<tool_call> "])
def test_a_huge_reply_gets_a_verdict(line):
    assert tries_to_call("search(" + line * 100_000 + ")" * 100_001 + "\n<tool_call>{", ["search"])


@pytest.mark.parametrize(
    "planner", [ReAct(), ReAct(protocol="text"), ChainOfThought()], ids=lambda planner: type(planner).__name__
)
async def test_the_model_is_asked_again_and_the_call_is_not_left_in_the_stream(shop, planner):
    model, shown = Scripted(chunked(AS_JSON, 5, pause=1), [1, "It is a."]), []
    async with Kernel(planner, model=model, tools=shop.tools).stream("?") as events:
        async for event in events:
            if event.type == "answer_reset":
                shown.clear()
            elif event.type == "answer_delta":
                shown.append(event.text)
    assert ("".join(shown), "nothing ran" in model.said(), len(model.requests)) == ("It is a.", True, 2)


@pytest.mark.parametrize(
    "planner",
    [ReAct(), ReAct(protocol="text"), ChainOfThought(), Reflection(), PlanAndExecute()],
    ids=lambda planner: type(planner).__name__,
)
async def test_a_model_that_insists_gives_neither_an_answer_nor_a_partial_one(shop, planner):
    model = Scripted(f"<tool_call>{AS_JSON}</tool_call>")
    result = await solve(planner, model, shop.tools)
    assert (result.answer, result.partial, len(model.requests) <= 4) == (None, None, True)


async def test_the_roles_that_sum_up_are_asked_again(shop):
    model = Roles(plan=["#E1 = search[a]"], solve=['search("b")', "It is a."])
    assert (await solve(ReWOO(), model, shop.tools)).answer == "It is a."
    model = Roles(plan=[json.dumps({"response": 'search("a")'}), '{"response": "It is a."}'])
    assert (await solve(PlanAndExecute(check_goal=False), model, shop.tools)).answer == "It is a."
    model = Roles(propose=['Final Answer: search("a")', "Final Answer: a"], judge=["9"])
    assert (await solve(TreeOfThoughts(depth=1, branches=1), model, shop.tools)).answer == "a"


@pytest.mark.parametrize(
    ("planner", "reply", "has_tools"),
    [
        (ChainOfThought(), 'So the answer is search("a")', True),
        (ReAct(protocol="text"), 'Action: Finish[search("a")]', True),
        (Compiler(), 'I must look. Final Answer: search("a")', True),
        (ReAct(), f"<tool_call>{AS_JSON}</tool_call>", False),
    ],
)
async def test_a_call_is_no_answer_behind_any_mark_or_without_tools(shop, planner, reply, has_tools):
    assert (await solve(planner, Scripted(reply, "It is a."), shop.tools * has_tools)).answer == "It is a."


async def test_a_call_is_neither_a_score_nor_a_reflection(shop):
    call = "<tool_call>rate(9)</tool_call>"
    model = Roles(draft=["It is a."], critique=[call], repair=["Score: 10"])
    assert (await solve(Reflection(), model)).details["run"]["scores"] == [10]
    model = Roles(react=["It is a."], judge=["No", "Yes"], reflect=[call])
    assert (await solve(Reflexion(), model, shop.tools)).details["run"]["reflections"] == []


async def test_a_typed_answer_may_name_a_tool(shop):
    class Named(BaseModel):
        name: str

    result = await solve(ReAct(), Scripted('{"name": "search"}'), shop.tools, output=Named)
    assert result.answer == Named(name="search")


@pytest.mark.parametrize("planner", [ReAct(), ChainOfThought()], ids=lambda planner: type(planner).__name__)
@pytest.mark.parametrize(("format", "answer"), [(1, AS_JSON), (2, "It is a.")])
async def test_a_reply_of_format_1_is_read_as_it_was(shop, planner, format, answer):
    book = Notebook()
    await Kernel(planner, model=Scripted(AS_JSON), journal=book).run("?", run_id="r")
    lines = [line.replace('"written_in":2', f'"written_in":{format}') for line in book.lines["r"][:-1]]
    kernel = Kernel(planner, model=Scripted("It is a."), tools=shop.tools, journal=Notebook({"r": lines}))
    assert (await kernel.resume("r")).answer == answer
