import json
import re

import pytest
from pydantic import BaseModel

from fanjoin import (
    Compiler,
    Kernel,
    Message,
    ModelError,
    PastCall,
    PlanAndExecute,
    ReAct,
    ReWOO,
    Task,
    ToolError,
)
from fanjoin.adapters import Anthropic, Fault, FunctionModel, ToolCall
from fanjoin.kernel.values.convert import to_text
from fanjoin.kernel.values.previews import preview
from fanjoin.planners.toolkit.prompting import outcomes
from support.dialects import Wire, written
from support.journals import Notebook
from support.models import Scripted
from support.runs import run_plan, solve, states

HITS = [{"url": f"https://example.org/{number}", "score": number} for number in range(500)]
FULL = ModelError("the context is full", fault=Fault("final", context_full=True))


class Page(BaseModel):
    hits: list[dict]
    cursor: str


def done(value, id=1):
    return Task(id=id, path="", tool="t", args={}, state="done", value=value, planned=0)


def items_of(text):
    """The items of the first shortened list in a text, and its length."""
    items, count, length = re.search(r"(\[\{.*?), \.\.\. shortened: (\d+) of (\d+) items\]", text).groups()
    assert len(json.loads(f"{items}]")) == int(count)
    return json.loads(f"{items}]"), int(length)


@pytest.mark.parametrize("limit", [200, 333, 8000])
@pytest.mark.parametrize(
    "value", [HITS, {"hits": HITS, "cursor": "c9"}, Page(hits=HITS, cursor="c9")], ids=type
)
def test_a_shortened_list_keeps_whole_items_and_gives_its_length(value, limit):
    text = preview(value, limit)
    items, length = items_of(text)
    assert (items, length, limit - 70 < len(text) <= limit) == (HITS[: len(items)], 500, True)
    assert value is HITS or text.endswith('"cursor": "c9"}')


def test_a_preview_is_whole_if_it_fits_and_never_over_its_limit():
    doubled = ["x"]
    for _ in range(80):
        doubled = [doubled, {"again": doubled}]
    for value in ([], {}, ["a" * 300, "b"], {1: HITS[:3], "b": "c\n" * 99}, dict.fromkeys(range(150)), {3}):
        whole = to_text(value)
        assert preview(value, len(whole)) == whole
        assert all(len(preview(value, limit)) <= limit for limit in range(1, len(whole), 7))
    assert len(preview(doubled, 8000)) <= 8000


def test_lists_that_share_a_report_keep_whole_items():
    texts = outcomes([done(HITS), done("short"), done(HITS, 3)], each=8000, total=1000, sliceable=True)
    assert (items_of(texts[0])[1], texts[1], sum(map(len, texts)) <= 1000) == (500, "short", True)
    assert texts[2].endswith("An expression can filter or slice all of $3.)")
    assert "expression" not in outcomes([done(HITS)], each=500, total=500)[0]


async def test_the_good_items_of_a_failed_task_stay_visible():
    async def fetch(number: int):
        if number % 50:
            raise ToolError("not found " * 1000)
        return f"page {number}"

    (task,) = (await run_plan(f"1. fetch(each({list(range(200))}))", [fetch])).tasks
    (text,) = outcomes([task], each=2000, total=2000)
    assert all(f"[{number}] page {number};" in text for number in (0, 50, 100, 150))
    assert (text.startswith("failed: item 1"), text.endswith("of 200 items)")) == (True, True)


async def hits():
    return HITS


def cramped(chars, *replies):
    """A model that refuses a longer request, and otherwise follows its script."""
    script = Scripted(*replies)

    async def reply(request):
        if sum(len(message.text) for message in request.messages) > chars:
            raise FULL
        async for part in script.stream(request):
            yield part

    return FunctionModel(reply), script


STEP = '{"steps": [{"id": 1, "goal": "Look", "tool": "hits", "args": {}}], "more": true}'


@pytest.mark.parametrize(
    ("planner", "replies"),
    [
        (ReAct(), [[ToolCall("hits", "{}")], "Many."]),
        (ReAct(protocol="text"), ["Action: hits()", "Many."]),
        (PlanAndExecute(), [STEP, '{"steps": []}', "Many.", "Yes"]),
    ],
    ids=["native", "text", "plan_and_execute"],
)
async def test_a_full_context_costs_results_and_nothing_else(planner, replies):
    model, script = cramped(7000, *replies)
    question, instructions = "Why? " * 400, "Be brief. " * 200
    result = await Kernel(planner, model=model, tools=[hits], instructions=instructions).run(question)
    assert (result.answer, len(result.tasks), len(script.requests)) == ("Many.", 1, len(replies))
    for request in script.requests[1:]:
        sent = "\n".join(message.text for message in request.messages)
        assert (question in sent, instructions in sent, items_of(sent)[1]) == (True, True, 500)


@pytest.mark.parametrize("planner", [Compiler(), ReAct(), ReWOO(), PlanAndExecute()], ids=type)
async def test_a_full_context_costs_earlier_reads_and_never_the_name_of_a_write(planner):
    read = PastCall(tool="hits", args="{}", effect="read", state="done", outcome=preview(HITS, 4000))
    write = PastCall(tool="send", args="{}", effect="write", state="done", outcome="x" * 100)
    history = [Message("user", "Mail.", calls=(write,) * 50), Message("user", "Look.", calls=(read, read))]
    model, script = cramped(4500, "Many.")
    assert (await solve(planner, model, [hits], history=history)).answer == "Many."
    (sent,) = (each.text for each in script.requests[0].messages if each.text.startswith("Mail."))
    assert f"Writes among them: send, {50 - sent.count('- send')} done" in sent


async def test_a_full_context_costs_the_native_results_of_earlier_turns():
    asked = Message("assistant", "", tool_calls=(ToolCall("hits", "{}", id="c"),))
    history = [Message("user", "Look."), asked, Message("tool", to_text(HITS), tool_call_id="c")]
    assert (await solve(ReAct(), cramped(4000, "Many.")[0], [hits], history=history)).answer == "Many."


def steps(*more, **first):
    return json.dumps({"steps": [{"id": 1, "goal": "Look", "tool": "hits", **first}, *more]})


SUM_UP = {"id": 2, "goal": "Sum up", "dependencies": [1]}


@pytest.mark.parametrize(
    ("planner", "replies"),
    [
        (ReWOO(), ["#E1 = hits[]\n#E2 = LLM[Sum up #E1]", "Lots."]),
        (PlanAndExecute(check_goal=False), [steps(SUM_UP), "Lots."]),
        (PlanAndExecute(check_goal=False), [steps(success_criteria="It has hits"), "Yes"]),
    ],
    ids=["worker", "executor", "checker"],
)
async def test_a_step_s_long_input_is_cut(planner, replies):
    result = await solve(planner, cramped(5000, *replies, "Many.")[0], [hits])
    assert (result.answer, states(result)) == ("Many.", ["done", "done"])


async def test_an_executor_that_has_written_is_not_started_again(shop):
    model = Scripted(steps(SUM_UP), [ToolCall("send", '{"text": "a"}')], [FULL])
    result = await solve(PlanAndExecute(), model, [hits, *shop.tools])
    assert (result.status, len(model.requests), shop.sent) == ("failed", 3, ["a"])


async def test_many_short_results_are_cut():
    async def row(number: int):
        return f"{number} " + "y" * 140

    model, script = cramped(5000, "".join(f"{n}. row({n})\n" for n in range(1, 41)), "Many.")
    assert (await solve(Compiler(), model, [row])).answer == "Many."
    assert "40 yyy" in script.requests[1].messages[-1].text


async def test_anthropic_s_context_is_full_if_it_had_no_room_for_a_word():
    full = written(Anthropic, ending="model_context_window_exceeded")
    wire = Wire(written(Anthropic, ToolCall("hits", "{}", id="c")), full, written(Anthropic, "Many."))
    assert (await solve(ReAct(), wire.model(Anthropic), [hits])).answer == "Many."


async def test_a_result_that_repeats_the_question_does_not_get_the_question_cut(shop):
    question = "Why? " * 400
    model = Scripted(
        [ToolCall("echo", json.dumps({"value": question})), ToolCall("hits", "{}")], [FULL], "ok"
    )
    await solve(ReAct(), model, [*shop.tools, hits], question)
    assert (len(model.requests), model.requests[-1].messages[1].text) == (3, question)


@pytest.mark.parametrize(("script", "requests"), [([[ToolCall("hits", "{}")], [FULL]], 6), ([[FULL]], 1)])
async def test_it_is_asked_again_only_so_often_and_only_if_something_got_shorter(script, requests):
    model = Scripted(*script, retries=2)
    result = await solve(ReAct(max_result_chars=30_000), model, [hits])
    assert (result.status, result.reason, len(model.requests)) == ("failed", FULL.reason, requests)


async def test_a_replay_knows_that_the_context_was_full():
    book, model = Notebook(), Scripted([ToolCall("hits", "{}")], [FULL], "Many.")
    await Kernel(ReAct(), model=model, tools=[hits], journal=book).run("?", run_id="r")
    refused = next(index for index, line in enumerate(book.lines["r"]) if FULL.reason in line)
    again = Scripted("Still many.")
    result = await Kernel(ReAct(), model=again, tools=[hits], journal=book.cut("r", refused + 1)).resume("r")
    assert (result.answer, again.requests[0].messages) == ("Still many.", model.requests[2].messages)
