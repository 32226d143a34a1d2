import json

import pytest
from hypothesis import strategies as st

from fanjoin import Budget, Example, Kernel, ReAct
from fanjoin.adapters import ToolCall
from fanjoin.kernel.models.model import TokenCap
from fanjoin.planners.react.text import TextTurn
from support.models import Scripted, chunked
from support.runs import solve, starts, states
from support.sampling import for_all


def call(name, **args):
    return ToolCall(name, json.dumps(args))


async def test_serial_react_asks_for_one_call_and_sends_back_its_result(shop):
    model = Scripted([ToolCall("search", '{"query": "a"}', id="c1")], "It is a.")
    result = await solve(ReAct(), model, shop.tools)
    first, second = model.requests
    assert (result.answer, first.parallel_tool_calls, first.tools[0].name) == ("It is a.", False, "search")
    assert second.messages[: len(first.messages)] == first.messages
    assert second.messages[-2].tool_calls == (ToolCall("search", '{"query": "a"}', id="c1"),)
    assert (second.messages[-1].role, second.messages[-1].tool_call_id, model.said()) == ("tool", "c1", "<a>")


async def test_the_serial_baseline_starts_its_call_before_the_stream_ends(shop):
    result = await solve(ReAct(), Scripted([1, call("wait", seconds=2), 2], "ok"), shop.tools)
    assert (starts(result), result.seconds) == ([1], 3)


@pytest.mark.parametrize(("parallel", "expected"), [(False, [0, 2, 4]), (True, [0, 0, 0])])
async def test_several_calls_in_a_turn_overlap_only_if_parallel(shop, parallel, expected):
    model = Scripted([call("wait", seconds=2)] * 3, "ok")
    assert starts(await solve(ReAct(parallel=parallel), model, shop.tools)) == expected
    assert [message.role for message in model.requests[1].messages[-4:]] == ["assistant", *["tool"] * 3]


async def test_a_parallel_call_starts_the_moment_its_arguments_are_complete(shop):
    def piece(id, text, name=""):
        return ToolCall(name, text, id=id)

    turn = [
        *(piece("a", '{"query": "}\\', "search"), 1, piece("b", '{"query"', "search"), 1),
        *(piece("a", '""'), 1, piece("a", "}"), 1, piece("b", ': "b"}'), 5),
    ]
    result = await solve(ReAct(parallel=True), Scripted(turn, "ok"), shop.tools)
    assert [(task.value, task.started) for task in result.tasks] == [('<}">', 3), ("<b>", 4)]


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (ToolCall("search", '{"query": '), "is not valid JSON"),
        (ToolCall("search", '["a"]'), "must be an object"),
        (ToolCall("echo", '{"value": NaN}'), "NaN is not a number"),
        (ToolCall("echo", '{"value": ' + "[" * 5000 + "]" * 5000 + "}"), "nested more than 64"),
        (call("search", q="a"), "query is missing"),
        (call("serch", query="a"), "unknown tool"),
        (ToolCall("", "{}"), "unknown tool"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
async def test_a_bad_call_goes_back_to_the_model_in_a_history_that_servers_accept(shop, bad, cause):
    model = Scripted([bad], [call("search", query="a")], "ok")
    result = await solve(ReAct(), model, shop.tools)
    assert (result.answer, states(result), cause in model.said(1)) == ("ok", ["rejected", "done"], True)
    (echoed,) = model.requests[1].messages[-2].tool_calls
    assert (type(json.loads(echoed.arguments)), bool(echoed.name)) == (dict, True)


@pytest.mark.parametrize(
    "action",
    [
        'Action: search("Oslo, $1")',
        'Thought: hm\r\n**Action:** `search(query="Oslo, $1")`',
        "Thought 1: hm\nAction 1: Search[Oslo, $1]",
        'Action: search\nAction Input: {"query": "Oslo, $1"}',
        "Action: search\nAction Input: Oslo, $1",
        'Action: search\nAction Input:\n```json\n{"query": "Oslo, $1"}\n```',
        'Thought: <think>\nAction: boom()\n</think>\nAction: search("Oslo, $1")',
        '<think>Action: boom()</think>search("Oslo, $1")',
    ],
)
@pytest.mark.parametrize("parallel", [False, True])
async def test_text_actions_run_and_an_invented_observation_is_dropped(shop, action, parallel):
    invented = "\nObservation: made up\nAction: boom()\nFinal Answer: made up"
    model = Scripted(chunked(action + invented, 3), "Final Answer: real")
    result = await solve(ReAct(protocol="text", parallel=parallel), model, shop.tools)
    assert (result.answer, shop.calls) == ("real", [["search", {"query": "Oslo, $1"}]])
    assert (model.said(), model.requests[0].tools) == ("Observation: <Oslo, $1>\n\nQuestion: A question?", ())
    assert not any("made up" in message.text for message in model.requests[1].messages)


@pytest.mark.parametrize(("text", "args"), [("", {}), (" one\ntwo", {"query": "one\ntwo"})])
async def test_an_action_s_input_runs_up_to_the_next_label(shop, text, args):
    model = Scripted(
        f"Action: search\nAction Input:{text}\nObservation: x", "Action: Final Answer\nAction Input: A"
    )
    result = await solve(ReAct(protocol="text"), model, shop.tools)
    assert (result.tasks[0].args, result.answer) == (args, "A")


async def test_an_answer_built_on_an_invented_observation_is_not_taken(shop):
    model = Scripted("Thought: hm\nObservation: 5\nFinal Answer: 5", "Final Answer: real")
    assert (await solve(ReAct(protocol="text"), model, shop.tools)).answer == "real"


async def test_the_text_baseline_does_not_wait_for_what_follows_its_action(shop):
    model = Scripted(["Action: wait(1)", 60, "\nObservation: x"], "Final Answer: ok")
    assert (await solve(ReAct(protocol="text"), model, shop.tools)).seconds == 1


async def test_a_preamble_to_a_call_is_withdrawn_from_the_streamed_answer(shop):
    model = Scripted(["Let me look.", 1, call("wait", seconds=1)], ["It is", 1, " so."])
    async with Kernel(ReAct(), model=model, tools=shop.tools).stream("?") as events:
        seen = [getattr(each, "text", each.type) async for each in events if each.type.startswith("answer")]
    assert seen == ["Let me look.", "answer_reset", "It is", " so."]


@pytest.mark.parametrize("parallel", [False, True])
async def test_a_turn_with_a_bad_call_makes_no_write(shop, parallel):
    for bad in (ToolCall("search", "{"), call("serch", query="a"), call("search", q="a")):
        model = Scripted([call("send", text="hi"), bad], "ok")
        result = await solve(ReAct(parallel=parallel), model, shop.tools)
        assert (states(result), shop.sent) == (["skipped", "rejected"], [])


@pytest.mark.parametrize("parallel", [False, True])
async def test_the_writes_of_a_turn_follow_the_rules_of_one_plan(shop, parallel):
    model = Scripted([call("send", text=text) for text in ("a", "a", "fail", "b")], "ok")
    result = await solve(ReAct(parallel=parallel), model, shop.tools)
    assert (states(result), shop.sent) == (["done", "done", "failed", "skipped"], ["a", "a"])


async def test_a_failed_read_does_not_stop_the_serial_calls_after_it(shop):
    model = Scripted([call("wait", seconds=2), call("serch"), call("boom"), call("nothing")], "ok")
    result = await solve(ReAct(), model, shop.tools)
    assert (states(result), starts(result)) == (["done", "rejected", "failed", "done"], [0, None, 2, 2])


async def test_a_turn_that_is_cut_off_makes_no_write(shop):
    result = await solve(ReAct(), Scripted([call("send", text="hi"), TokenCap()], "ok"), shop.tools)
    assert (states(result), shop.sent) == (["skipped"], [])


async def test_text_that_only_the_cut_ended_is_no_argument(shop):
    model = Scripted(["Action: search\nAction Input: Osl", TokenCap()], "Final Answer: ok")
    assert states(await solve(ReAct(protocol="text"), model, shop.tools)) == ["rejected"]


@pytest.mark.parametrize("turn", [[call("search", query="a")], ""])
async def test_three_turns_alike_end_the_run(shop, turn):
    model = Scripted(turn, turn, turn, "Perhaps a.")
    result = await solve(ReAct(), model, shop.tools)
    assert (result.status, result.answer, result.partial) == ("exhausted", None, "Perhaps a.")


async def test_a_long_history_stays_within_its_size_and_keeps_whole_turns(shop):
    model = Scripted(*([call("echo", value=f"{n} " + "x" * 400)] for n in range(60)), "ok")
    result = await solve(ReAct(max_history_chars=5000), model, shop.tools, question="The question?")
    assert (result.answer, "59 x" in model.said()) == ("ok", True)
    for request in model.requests:
        _, question, *turns = request.messages
        assert question.text.startswith("The question?")
        assert [message.role for message in turns] == ["assistant", "tool"] * (len(turns) // 2)
        assert sum(len(m.text) + sum(len(c.arguments) for c in m.tool_calls) for m in turns) <= 5000
    assert "earlier turns are left out" in question.text


async def test_a_model_that_never_answers_ends_at_the_budget(shop):
    model = Scripted(*([call("echo", value=n)] for n in range(99)))
    result = await solve(ReAct(), model, shop.tools, budget=Budget(model_calls=7))
    assert (result.status, states(result)) == ("exhausted", ["done"] * 6 + ["rejected"])


async def test_a_compiler_s_example_is_played_out_as_actions(shop):
    example = Example("Q?", '1. search("a")\n2. pair($1, "of ${1}")\n3. join()', ["A", 2], "Two.")
    model = Scripted("ok")
    await solve(ReAct(protocol="text", examples=[example]), model, shop.tools)
    assert [message.text for message in model.requests[0].messages[1:-1]] == [
        "Q?",
        'Action: search("a")',
        "Observation: A\n\nQuestion: Q?",
        'Action: pair("A", "of A")',
        "Observation: 2\n\nQuestion: Q?",
        "Final Answer: Two.",
    ]


FRAGMENTS = [
    *["Action: ", "Action Input: ", "Thought: ", "Observation: ", "Final Answer: ", "Finish[", "Finish("],
    *["search", "search(", '"a"', "<think>", "</think>", "None", "**", *"()[]{}\"'\n\r :1x"],
]


@for_all(st.lists(st.sampled_from(FRAGMENTS), max_size=20).map("".join), st.booleans(), examples=500)
def test_chunking_changes_nothing(text, several):
    def read(chunks):
        turn = TextTurn(["search"], None, several=several)
        return (
            [action for chunk in chunks for action in turn.feed(chunk)] + turn.close(),
            turn.answer,
            turn.text,
        )

    assert read([text]) == read(text)
