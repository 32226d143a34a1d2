import asyncio
import json

import pytest
from hypothesis import strategies as st

from fanjoin import ChainOfThought, Compiler, Kernel, ModelError, ReAct, tool
from fanjoin.adapters import Anthropic, CallPiece, TokenCap, ToolCall
from fanjoin.bench.simulation.http_server import HttpResponse
from fanjoin.planners.compiler.plan_argument import PlanArgument
from support import real_time
from support.dialects import ADAPTERS, Thought, Wire, error, written
from support.journals import Notebook
from support.models import Scripted
from support.provider import provider
from support.runs import solve, starts, states
from support.sampling import for_all
from support.tools import Workshop

NATIVE = Compiler(protocol="native")


def call(name, id="", **args):
    return ToolCall(name, json.dumps(args), id=id)


def plan(text, id="p", *, size=10_000, pause=0, name="run_plan"):
    """A call of `run_plan`, in pieces."""
    arguments = json.dumps({"plan": text})
    pieces = [arguments[start : start + size] for start in range(0, len(arguments), size)]
    return [step for piece in pieces for step in (pause, ToolCall(name, piece, id=id))]


def piece(text, id="p"):
    return ToolCall("run_plan", text, id=id)


def replies_to(model, index=-1):
    return [message.text for message in model.requests[index].messages if message.role == "tool"]


async def test_a_model_that_never_plans_is_treated_as_under_parallel_react():
    script = [
        ["Hm.", 1, call("wait", seconds=2), 1, call("send", text="a"), call("boom")],
        [call("serch"), call("send", text="b")],
        'search("a")',
        "ok",
    ]
    seen = []
    for planner in (ReAct(parallel=True), NATIVE):
        model = Scripted(*script)
        result = await solve(planner, model, Workshop().tools)
        tasks = [(task.path, task.state, task.started) for task in result.tasks]
        seen.append((result.answer, result.seconds, tasks, [each.messages for each in model.requests]))
    assert seen[0] == seen[1]


async def test_tools_are_offered_with_their_result_types():
    async def count(word: str) -> list[int]:
        """Count it."""

    model = Scripted("Hello.")
    assert (await solve(NATIVE, model, [count])).answer == "Hello."
    (request,) = model.requests
    offered, run_plan = request.tools
    assert (offered.description, request.parallel_tool_calls) == ("Count it.\nReturns: list[integer]", True)
    assert (run_plan.name, run_plan.schema["required"]) == ("run_plan", ["plan"])


async def test_tasks_start_in_the_middle_of_the_argument(shop):
    turn = [piece('{"plan": "1. wait(5)\\n'), 1, piece("2. wait(1)\\n3. wait(1, $2)\\n"), 9, piece('"}')]
    model = Scripted(turn, "ok")
    assert starts(await solve(NATIVE, model, shop.tools)) == [0, 1, 2]
    assert replies_to(model) == ["$1 = 5.0\n$2 = 1.0\n$3 = 1.0"]


@pytest.mark.parametrize("size", [1, 2, 3, 7, 1000])
async def test_finish_ends_the_run_in_one_call_at_any_chunk_size(shop, size):
    model = Scripted(plan('1. search("é\\"😀")\n2. finish("It is ${1}.")', size=size))
    result = await solve(Compiler(protocol="native", max_tasks=1), model, shop.tools)
    assert (result.answer, len(model.requests)) == ('It is <é"😀>.', 1)


@for_all(st.text(st.characters(exclude_categories=())), st.booleans(), st.integers(1, 9), examples=500)
def test_the_argument_is_decoded_as_json_would(text, ascii, size):
    arguments, reader = json.dumps({"plan": text}, ensure_ascii=ascii), PlanArgument()
    early = "".join(reader.feed(arguments[start : start + size]) for start in range(0, len(arguments), size))
    assert early + reader.close(arguments) == json.loads(arguments)["plan"]
    assert early == text or any(0xD800 <= ord(char) < 0xE000 for char in text)


@pytest.mark.parametrize(
    ("turn", "said"),
    [
        (plan("1. boom()\n2. finish($1)"), "$1 (boom) failed"),
        (plan("1. record()\n2. finish($1.size)"), "size"),
        ([*plan('1. finish("a")'), call("boom")], "not sent"),
        ([*plan('1. finish("a")'), *plan('1. finish("b")', "q")], "not sent"),
    ],
)
async def test_a_finish_that_may_be_untrue_goes_back_to_the_model(shop, turn, said):
    model = Scripted(turn, "ok")
    assert ((await solve(NATIVE, model, shop.tools)).answer, said in replies_to(model)[0]) == ("ok", True)


async def test_plans_and_plain_calls_in_one_reply_keep_their_numbers_and_the_order_of_their_writes(shop):
    first, second = '{"plan": "1. search(\\"a\\")\\n2. send($1, 3)\\n', '3. send(\\"b\\")"}'
    overtaking = [call("send", "c", text="c"), *plan('1. search("d")\n2. send($1)', "q", size=9)]
    model = Scripted([call("send", "s", text="0"), piece(first), *overtaking, piece(second)], "ok")
    result = await solve(NATIVE, model, shop.tools)
    assert shop.sent == ["0", "<a>", "b", "c", "<d>"]
    assert len({task.path for task in result.tasks}) == len(result.tasks) == 7
    assert {each.tool_call_id: each.text for each in model.requests[1].messages[-4:]} == {
        "s": "sent 0",
        "p": "$1 = <a>\n$2 = sent <a>\n$3 = sent b",
        "c": "sent c",
        "q": "$1 = <d>\n$2 = sent <d>",
    }


async def test_a_later_turn_can_use_an_earlier_plan_s_values(shop):
    model = Scripted(plan("1. record()"), [call("search", query="a")], plan("3. echo($1.kg)\n4. finish($3)"))
    result = await solve(NATIVE, model, shop.tools)
    assert (result.answer, [task.id for task in result.tasks]) == (3, [1, 2, 3])


async def test_a_user_s_run_plan_keeps_its_name(shop):
    own = tool(shop.search, name="run_plan")
    model = Scripted([call("run_plan", query="a")], plan('1. run_plan("b")\n2. finish($1)', name="run_plan_"))
    result = await solve(NATIVE, model, [own])
    assert ([each.name for each in model.requests[0].tools], result.answer) == (
        ["run_plan", "run_plan_"],
        "<b>",
    )
    assert replies_to(model) == ["<a>"]


BEGUN = '{"plan": "1. search(\\"a\\")\\n2. send($1)\\n'


@pytest.mark.parametrize(
    ("ending", "said"),
    [
        ([piece("3. sea"), TokenCap()], "cut off"),
        ([ModelError("gone")], "cut off"),
        ([], "not valid JSON"),
        ([piece('3. search("b")"}')], "not valid JSON"),
        ([piece('", "dry_run": true}')], 'only "plan"'),
        ([piece('", "plan": "1. join()"}')], 'only "plan"'),
    ],
)
async def test_a_broken_argument_makes_no_write_and_leaves_a_history_that_servers_accept(shop, ending, said):
    model = Scripted([piece(BEGUN), 1, *ending], "ok")
    result = await solve(NATIVE, model, shop.tools)
    assert (result.answer, states(result)[:2], shop.sent) == ("ok", ["done", "skipped"], [])
    (echoed,), (told,) = model.requests[1].messages[-2].tool_calls, replies_to(model)
    assert (json.loads(echoed.arguments)["plan"][:12], said in told) == ('1. search("a', True)


@pytest.mark.parametrize("arguments", ["", "{}", '{"plan": ["1. echo(1)"]}', '{"plan": "Search for it."}'])
async def test_a_call_that_holds_no_plan_is_rejected(shop, arguments):
    model = Scripted([piece(arguments)], "ok")
    assert states(await solve(NATIVE, model, shop.tools)) == ["rejected"]
    assert "bad arguments" in model.said()


async def test_a_reply_that_breaks_before_its_first_task_is_asked_for_again(shop):
    model = Scripted([piece('{"plan": "1. sea'), ModelError("gone")], plan('1. finish("a")'), retries=1)
    assert (await solve(NATIVE, model, shop.tools)).answer == "a"


async def test_an_endless_plan_is_stopped(shop):
    model = Scripted(plan("".join(f"{number}. echo({number})\n" for number in range(1, 99)), size=5), "ok")
    result = await solve(Compiler(protocol="native", max_tasks=2), model, shop.tools)
    (echoed,) = model.requests[1].messages[-2].tool_calls
    assert (states(result), "2. echo(2)" in echoed.arguments) == (["done", "done", "rejected"], True)


async def test_the_planner_s_model_has_the_first_turn_and_the_joiner_s_the_rest(shop):
    first, later = Scripted(plan("1. record()")), Scripted("ok")
    planner = Compiler(protocol="native", planner_model=first, joiner_model=later)
    assert ((await solve(planner, tools=shop.tools)).answer, len(first.requests)) == ("ok", 1)


TWO_EFFECTS = '1. search("a")\n2. wait(1, $1)\n3. send($1)\n4. search("b")\n5. finish($3)'


async def test_a_crash_at_any_entry_repeats_no_side_effect():
    book, script = Notebook(), plan(TWO_EFFECTS, size=4, pause=1)
    kernel = Kernel(NATIVE, model=Scripted(script), tools=Workshop().tools, journal=book)
    assert (await kernel.run("?", run_id="r")).answer == "sent <a>"
    answers = set()
    for length in range(1, len(book.lines["r"])):
        shop, stored = Workshop(), [json.loads(line) for line in book.lines["r"][:length]]
        begun = [each["task"] for each in stored if each["kind"] == "called"]
        model = Scripted("went on" if any(each.get("parts") for each in stored) else script)
        result = await Kernel(NATIVE, model=model, tools=shop.tools, journal=book.cut("r", length)).resume(
            "r"
        )
        assert not [task for task in begun if [task["tool"], task["args"]] in shop.calls]
        assert not (shop.sent and any(task["tool"] == "send" for task in begun))
        if result.answer == "went on" and begun:
            assert (shop.sent, replies_to(model)[0][:8]) == ([], "$1 = <a>")
        answers.add(result.answer or result.status)
    assert answers == {"sent <a>", "went on", "paused"}


@pytest.mark.parametrize("journal", [None, Notebook], ids=["no journal", "a journal"])
async def test_a_pause_for_a_call_in_the_middle_of_the_argument_goes_on_with_the_same_plan(shop, journal):
    tools = [tool(each, approval=each.name == "wait") for each in shop.tools]
    model = Scripted(plan(TWO_EFFECTS, size=4, pause=1))
    kernel = Kernel(NATIVE, model=model, tools=tools, journal=journal and journal())
    paused = await kernel.run("?")
    result = await kernel.resume(paused.run_id, approve=[paused.pending[0].id])
    assert (result.answer, len(model.requests), len(shop.calls), shop.sent) == ("sent <a>", 1, 2, ["<a>"])


async def test_only_a_planner_that_asks_for_pieces_gets_them(shop):
    async def planner(run, _):
        async with run.stream("?", tools=run.tools, pieces_of=["search"]) as reply:
            return [part async for part in reply]

    early = [ToolCall("", '{"a"', id="s"), ToolCall("search", ":", id="s"), ToolCall("echo", "{", id="e")]
    model = Scripted([*early, ToolCall("", "1}", id="s"), ToolCall("", "}", id="e")])
    assert (await solve(planner, model, shop.tools)).answer == [
        CallPiece("search", '{"a":', id="s"),
        ToolCall("search", '{"a":1}', id="s"),
        ToolCall("echo", "{}", id="e"),
    ]


@pytest.mark.parametrize("adapter", ADAPTERS)
async def test_through_each_adapter(shop, adapter):
    text = '1. search("a")\n2. pair($1, "' + "b" * 40 + '")'
    events = written(adapter, Thought("Hm."), call("run_plan", "p", plan=text), call("echo", "e", value=1))

    async def slowly():
        for each in events:
            yield each
            await asyncio.sleep(1)

    wire = Wire(slowly, written(adapter, "ok"))
    result = await solve(NATIVE, wire.model(adapter), shop.tools)
    assert (result.answer, states(result), starts(result)[1] - starts(result)[0]) == ("ok", ["done"] * 3, 1)
    first, second = wire.bodies
    eager = [each["name"] for each in first["tools"] if each.get("eager_input_streaming")]
    assert ("run_plan" in eager) == (adapter is Anthropic)
    assert all(each in json.dumps(second) for each in ("Hm.", "$1 = <a>", "2. pair($1"))


@real_time
@pytest.mark.parametrize("adapter", ADAPTERS)
async def test_over_a_socket(shop, adapter):
    events = written(adapter, "I will look.", call("run_plan", "p", plan='1. search("a")\n2. finish($1)'))
    async with provider(HttpResponse(b"".join(events))) as (url, requests):
        model = adapter("m", base_url=url, api_key="key")
        async with Kernel(NATIVE, model=model, tools=shop.tools) as kernel:
            result = await kernel.run("?")
    assert (result.answer, len(requests)) == ("<a>", 1)


async def test_a_server_that_refuses_eager_arguments_is_asked_without(shop):
    wire = Wire(error(400, "tools.9.eager_input_streaming: Extra inputs"), written(Anthropic, "ok"))
    assert (await solve(NATIVE, wire.model(Anthropic), shop.tools)).answer == "ok"
    assert "eager" not in json.dumps(wire.bodies[1])


def test_an_unknown_protocol_is_refused():
    with pytest.raises(ValueError, match="protocol"):
        Compiler(protocol="json")


@pytest.mark.parametrize(
    "text",
    [
        json.dumps({"name": "run_plan", "arguments": {"plan": '1. send("a")'}}),
        """run_plan('1. send("a")')""",
        'I will do it.\n1. send("a")',
    ],
)
async def test_a_plan_that_is_written_as_text_is_no_answer(shop, text):
    assert (await solve(NATIVE, Scripted(text, "Asked again."), shop.tools)).answer == "Asked again."


@pytest.mark.parametrize(
    "planner", [NATIVE, ReAct(), Compiler(), ChainOfThought()], ids=["native", "react", "text", "role"]
)
async def test_an_answer_that_was_asked_for_as_json_may_look_like_a_call(shop, planner):
    route = {"tool": "search", "args": {"query": "a"}}
    result = await solve(planner, Scripted(json.dumps(route)), shop.tools, output=dict)
    assert result.answer == route


async def test_a_plan_can_reach_all_of_a_plain_call_s_long_list():
    async def rows():
        return list(range(5000))

    model = Scripted([call("rows")], plan("2. finish($1[4999])"))
    assert (await solve(NATIVE, model, [rows])).answer == 4999
    assert "can filter or slice all of $1" in replies_to(model)[0]


@pytest.mark.parametrize(("ending", "sent"), [("", ["a"]), ("  # if you agree", [])])
async def test_a_plan_s_expressions_and_held_writes_are_as_in_text(shop, ending, sent):
    text = f'1. [send(x) for x in ["a", "b"] if search(x) == "<a>"]{ending}\n2. finish(f"Sent {{len($1)}}.")'
    result = await solve(NATIVE, Scripted(plan(text, size=3), "Held."), shop.tools)
    assert (shop.sent, result.answer) == (sent, "Sent 1." if sent else "Held.")


async def test_a_runaway_plan_is_closed(shop):
    text = '1. send("a")' + "".join(f"\n{n}. after=[1]" for n in range(2, 200))
    model = Scripted(plan(text, size=14, pause=1), "Sorry.")
    result = await solve(NATIVE, model, shop.tools)
    assert (shop.sent, result.seconds < 10, "incomplete" in replies_to(model)[0]) == ([], True, True)
