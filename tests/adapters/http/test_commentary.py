"""Commentary on the Responses API is never read as a plan or an answer, and never lost."""

from itertools import takewhile

import httpx
import pytest

from fanjoin import ChainOfThought, Compiler, ReAct, ReWOO
from fanjoin.adapters import OpenAIResponses, ToolCall, Usage
from support.dialects import Remark, Thought, Wire, gist, parts_of, written
from support.runs import solve

CHECK, PLAN = Remark("I'll check first."), '1. search("a")\n2. send("hi")'
PAID = (Remark("Paid."), "Final Answer: Paid.")


def replies(*script):
    return Wire(*(written(OpenAIResponses, *blocks) for blocks in script))


def phases(body):
    return [(item["content"], item["phase"]) for item in body["input"] if "phase" in item]


@pytest.mark.parametrize(
    ("planner", "reply"),
    [
        (Compiler(), PLAN),
        (ReAct(protocol="text", parallel=True), 'Action: search("a")\nAction: send("hi")'),
        (ReWOO(), "#E1 = search[a]\n#E2 = send[hi]"),
        (
            Compiler(protocol="native"),
            ToolCall("run_plan", "{\"plan\": \"1. search('a')\\n2. send('hi')\"}", id="c"),
        ),
    ],
)
async def test_it_hides_no_line_and_joins_no_answer(planner, reply, shop):
    result = await solve(planner, replies([CHECK, reply], PAID).model(OpenAIResponses), shop.tools)
    assert (result.answer, shop.calls, shop.sent) == ("Paid.", [["search", {"query": "a"}]], ["hi"])
    assert [call["commentary"] for call in result.trace["model_calls"]] == [f"{CHECK}\n", "Paid.\n"]


@pytest.mark.parametrize("planner", [Compiler(), ReAct(), ChainOfThought(), lambda run, q: run.ask(q)])
async def test_it_is_no_part_of_a_direct_answer(planner):
    result = await solve(planner, replies([CHECK, "Oslo", Remark("Done.")]).model(OpenAIResponses))
    assert result.answer == "Oslo"


@pytest.mark.parametrize(
    ("planner", "reply"), [(Compiler(), PLAN), (ReAct(protocol="text"), 'Action: search("a")')]
)
async def test_it_goes_back_with_its_phase(planner, reply, shop):
    wire = replies([Thought("Hm."), CHECK, reply], PAID)
    await solve(planner, wire.model(OpenAIResponses), shop.tools)
    assert phases(wire.bodies[1]) == [(CHECK, "commentary"), (reply, "final_answer")]
    assert not any("id" in item for item in wire.bodies[1]["input"])


async def test_examples_are_final_for_a_model_that_has_phases_unless_its_server_refuses_them():
    refusal = httpx.Response(400, json={"error": {"message": "Unknown parameter: 'input[2].phase'."}})
    wire = Wire(refusal, written(OpenAIResponses, "Oslo"))
    assert (await solve(Compiler(), wire.model(OpenAIResponses, "gpt-6-luna"))).answer == "Oslo"
    assert [{phase for _, phase in phases(body)} for body in wire.bodies] == [{"final_answer"}, set()]


@pytest.mark.parametrize(
    "first",
    [
        [CHECK],
        [Remark(PLAN)],
        [Remark('1. search("a")'), '2. send("too soon")'],
        [Remark('First: 1. send("unsaid")'), "It is sent."],
        [Remark('Action: send("unsaid")'), "It is sent."],
    ],
)
async def test_a_reply_that_would_lose_something_runs_nothing_and_the_model_is_told(first, shop):
    wire = replies(first, [PLAN], PAID)
    result = await solve(Compiler(), wire.model(OpenAIResponses), shop.tools)
    assert (result.answer, len(shop.calls), shop.sent, result.seconds) == ("Paid.", 1, ["hi"], 1)
    assert phases(wire.bodies[1]) == [(first[0], "commentary")]
    assert "Commentary is not read" in wire.bodies[1]["input"][-1]["content"]


@pytest.mark.parametrize(
    "remark",
    [
        PLAN,
        "1. send('draft')",
        'I will use search("b"), then:\n1. Look it up (twice)\n2. Send it',
        'Two steps:\n1. Call `search("a")` to look it up.\n2. Send the result(s).',
    ],
)
async def test_a_draft_that_is_replaced_or_only_prose_costs_no_request(remark, shop):
    wire = replies([Remark(remark), PLAN], PAID)
    await solve(Compiler(), wire.model(OpenAIResponses), shop.tools)
    assert (len(wire.bodies), len(shop.calls), shop.sent) == (2, 1, ["hi"])


async def test_a_model_that_has_been_told_may_draft_calls_that_it_leaves_out(shop):
    drafted = [Remark('3. send("draft")'), PLAN]
    result = await solve(Compiler(), replies(drafted, drafted, PAID).model(OpenAIResponses), shop.tools)
    assert (result.answer, shop.sent) == ("Paid.", ["hi"])


@pytest.mark.parametrize(
    ("planner", "remark", "rest"),
    [(Compiler(), '1. search("a")', '2. send("hi")'), (ReWOO(), "#E1 = search[a]", "#E2 = send[hi]")],
)
async def test_a_plan_that_goes_on_from_commentary_never_runs(planner, remark, rest, shop):
    result = await solve(planner, replies([Remark(remark), rest]).model(OpenAIResponses), shop.tools)
    assert (result.status, shop.sent) == ("failed", [])


async def test_a_report_on_the_calls_that_ran_costs_no_request(shop):
    wire = replies([PLAN], [Remark('1. `search("a")` found it.'), "Paid."])
    result = await solve(Compiler(), wire.model(OpenAIResponses), shop.tools)
    assert (result.answer, len(wire.bodies)) == ("Paid.", 2)


@pytest.mark.parametrize("remark", [CHECK, Remark("1. Call search() first.")])
async def test_the_text_after_it_streams(remark):
    text = '1. search("a")\n2. search("much later")'
    parts = await parts_of(replies([remark, text]).model(OpenAIResponses))
    before_usage = takewhile(lambda part: not isinstance(part, Usage), parts)
    assert gist(list(before_usage))["text"] == text


async def test_a_model_that_writes_nothing_else_fails_with_its_words():
    result = await solve(Compiler(), (wire := replies([CHECK])).model(OpenAIResponses))
    assert (result.status, len(wire.bodies), result.usage.input_tokens) == ("failed", 4, 400)
    assert result.reason.endswith(f"only commentary: {CHECK}")


async def test_commentary_that_reaches_the_token_cap_is_cut_off():
    wire = Wire(written(OpenAIResponses, CHECK, ending="cap"))
    assert (await solve(lambda run, q: run.ask(q), wire.model(OpenAIResponses))).status == "exhausted"


async def test_in_a_reply_that_comes_whole_each_message_begins_a_line():
    said = [("commentary", "Hm."), ("later_phase", "So."), ("final_answer", "One."), (None, "Two.")]
    output = [
        {"type": "message", "phase": phase, "content": [{"type": "output_text", "text": text}]}
        for phase, text in said
    ]
    parts = await parts_of(Wire(httpx.Response(200, json={"output": output})).model(OpenAIResponses))
    assert gist(parts)["text"] == "One.\nTwo."
