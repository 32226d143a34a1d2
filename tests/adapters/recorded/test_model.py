"""What is recorded replays the same, whatever happened while it was recorded."""

import asyncio
import json
from dataclasses import replace

import pytest

from fanjoin import (
    Attachment,
    Budget,
    ChainOfThought,
    Compiler,
    Kernel,
    Limits,
    Message,
    ModelError,
    Price,
    ReAct,
    tool,
)
from fanjoin.adapters import (
    Fault,
    LogProbs,
    Opaque,
    Reasoning,
    RecordedModel,
    Request,
    TokenCap,
    ToolCall,
    Usage,
)
from fanjoin.kernel.models.model import Commentary
from support.models import Roles, Scripted, chunked
from support.runs import ask


@pytest.fixture
def path(tmp_path):
    return tmp_path / "recordings" / "agent.json"


@tool(effect="read")
async def forecast(city: str) -> str:
    return f"Snow in {city}."


async def sample(run, question):
    samples = await run.map(lambda run, _: run.ask(question, temperature=1), range(3))
    return await run.ask(f"Choose from {samples}")


async def read_to_stop(run, question):
    text = ""
    async with run.stream(question) as reply:
        async for part in reply:
            text += part
            if "STOP" in text:
                reply.enough()
    return text


async def run(planner, model, question="Oslo?", **options):
    async with Kernel(planner, model=model, tools=[forecast]) as kernel:
        return await kernel.run(question, **options)


def request(text, **fields):
    return Request(messages=(Message("user", text),), **fields)


async def parts_of(model, asked):
    return [part async for part in model.stream(asked)]


def replies_in(path):
    return [each["replies"] for each in json.loads(path.read_text())["exchanges"]]


def plan_model():
    return Roles(plan=[chunked('1. forecast("Oslo")\n2. join()\n', 3)], join=["Final Answer: Snow"])


def native_model():
    call = [ToolCall("forecast", '{"city"', id="a"), ToolCall("", ': "Oslo"}', id="a")]
    return Scripted([Reasoning("Hm."), Opaque("maker", "signed"), *call], "Snow")


@pytest.mark.parametrize(
    ("planner", "new_model"),
    [
        (Compiler(), plan_model),
        (ReAct(), native_model),
        (Compiler(protocol="native"), native_model),
        (ChainOfThought(), lambda: Scripted("It is cold. The answer is Snow")),
    ],
)
async def test_a_run_replays_without_its_model(path, planner, new_model):
    recorded = await run(planner, RecordedModel(path, new_model()))
    content, unused = path.read_bytes(), new_model()
    for model in (None, unused):
        replayed = await run(planner, RecordedModel(path, model))
        assert (replayed.answer, replayed.usage) == ("Snow", recorded.usage)
        assert [task.value for task in replayed.tasks] == [task.value for task in recorded.tasks]
    assert (unused.requests, path.read_bytes()) == ([], content)


async def test_every_kind_of_part_replays_in_its_pieces(path):
    parts = [
        Reasoning("Let me\n"),
        Reasoning("see"),
        Commentary("I will look."),
        Opaque("maker", '{"signature": "abc"}'),
        "Blå\r\n",
        "\ud83d",
        " done",
        ToolCall("a", '{"x"', id="1"),
        ToolCall("", ": 1}", id="1"),
        ToolCall("b", "{}"),
        ToolCall("b", "{}"),
        TokenCap(),
        LogProbs((-0.5, -1.0)),
        Usage(input_tokens=9, output_tokens=3, cached_tokens=4),
    ]
    assert await parts_of(RecordedModel(path, Scripted(parts)), request("?")) == parts
    assert await parts_of(RecordedModel(path), request("?")) == parts


async def test_only_what_is_missing_is_recorded(path):
    await run(ask, RecordedModel(path, Scripted("one")), "First?")
    model = RecordedModel(path, live := Scripted("two"))
    assert [(await run(ask, model, each)).answer for each in ("First?", "Second?")] == ["one", "two"]
    assert len(live.requests) == 1
    assert (await run(ask, RecordedModel(path), "Second?")).answer == "two"


@pytest.mark.parametrize("first", [[3, "a"], [ModelError("down")], [1, "broken", ModelError("cut")]])
async def test_each_sample_gets_its_own_reply_whichever_ended_first_or_was_retried(path, first):
    live = Scripted(first, [0.1, "b"], "c", "a", retries=1)
    await run(sample, RecordedModel(path, live))
    assert live.said() == "Choose from ['a', 'b', 'c']"
    assert (await run(sample, RecordedModel(path))).status == "finished"


async def test_replies_to_one_request_start_over_after_the_last(path):
    model = RecordedModel(path, Scripted("a", "b"))
    assert [(await run(ask, model)).answer for _ in range(2)] == ["a", "b"]
    model = RecordedModel(path)
    assert [(await run(ask, model)).answer for _ in range(3)] == ["a", "b", "a"]


@pytest.mark.parametrize("rest", [chunked("and so on " * 30, 5), [60, "late"]])
async def test_a_reply_that_the_planner_stopped_reading_stops_there_again(path, rest):
    await run(read_to_stop, RecordedModel(path, Scripted(["ST", "OP!", " x", *rest])))
    for model in (None, unused := Scripted("other")):
        result = await run(read_to_stop, RecordedModel(path, model))
        assert (result.answer, result.trace["model_calls"][0]["state"]) == ("STOP!", "cancelled")
    assert unused.requests == []


@pytest.mark.parametrize(
    ("start", "again"), [([], "Snow"), (["Sn"], "Snow"), (["Ra"], "Snow"), ([ToolCall("a", "{")], "Snow")]
)
async def test_an_interrupted_recording_keeps_what_it_had_and_is_completed_later(path, start, again):
    async def twice(run, question):
        return [await run.ask("First?"), await run.ask(question)]

    with pytest.raises(TimeoutError):
        await asyncio.wait_for(run(twice, RecordedModel(path, Scripted("one", [*start, 60]))), 5)
    assert "lacks the rest of this reply" in (await run(twice, RecordedModel(path))).reason
    assert (await run(twice, RecordedModel(path, Scripted(again)))).answer == ["one", "Snow"]
    assert (await run(twice, RecordedModel(path))).answer == ["one", "Snow"]
    assert [len(each) for each in replies_in(path)] == [1, 1]


async def test_no_call_is_hedged_since_the_loser_would_be_recorded_too(path):
    live = Scripted(*[[0.1, "quick"]] * 30, [60, "slow"], [0.1, "hedged"], hedge=1.0)
    model = RecordedModel(path, live)
    for number in range(31):
        await run(ask, model, f"{number}?")
    assert [len(each) for each in replies_in(path)] == [1] * 31
    assert (await run(ask, RecordedModel(path), "30?")).answer == "slow"


async def test_a_failure_is_not_recorded_but_a_fallbacks_reply_is(path):
    assert (await run(ask, RecordedModel(path, Scripted([ModelError("down")])))).status == "failed"
    assert not path.exists()
    await run(ask, RecordedModel(path, Scripted([ModelError("down")], fallbacks=[Scripted("spare")])))
    assert (await run(ask, RecordedModel(path))).answer == "spare"


async def test_a_full_context_replays_since_the_planner_goes_on_from_it(path):
    full = ModelError("too long", fault=Fault("final", context_full=True))
    await run(ask, RecordedModel(path, Scripted([full])))
    with pytest.raises(ModelError, match="too long") as raised:
        await parts_of(RecordedModel(path), request("Oslo?"))
    assert raised.value.fault.context_full


async def test_a_malformed_reply_replays_since_its_correction_is_another_request(path):
    malformed = ModelError("bad call", fault=Fault("malformed", feedback="Correct it."))
    await run(ask, RecordedModel(path, Scripted([malformed], "Snow")))
    assert (await run(ask, RecordedModel(path))).answer == "Snow"


async def test_a_reply_that_reached_a_cap_is_recorded_again_under_a_higher_one(path):
    await parts_of(RecordedModel(path, Scripted(["Sn", TokenCap()])), request("?", max_tokens=1))
    assert await parts_of(RecordedModel(path, Scripted("Snow")), request("?")) == ["Snow"]
    assert await parts_of(RecordedModel(path), request("?")) == ["Snow"]


async def test_it_has_the_models_settings_and_a_cost_budget_works_without_it(path):
    usage, limits = Usage(input_tokens=1000, output_tokens=10), Limits(concurrency=1)
    model = RecordedModel(
        path, Scripted(["a", usage], limits=limits, retries=5, price=Price(input=1, output=100))
    )
    assert (model.name, model.limits, model.retries) == ("function", limits, 5)
    for each in (lambda: model, lambda: RecordedModel(path)):
        result = await run(ask, each(), budget=Budget(cost=1))
        assert (result.usage.cost, result.trace["model_calls"][0]["model"]) == (0.002, "function")


async def test_two_recorders_share_a_file(path):
    first, second = (RecordedModel(path, Scripted([1, each])) for each in "ab")
    await asyncio.gather(run(ask, first, "First?"), run(ask, second, "Second?"))
    assert (await run(ask, first, "Second?")).answer == "b"
    assert [(await run(ask, RecordedModel(path), each)).answer for each in ("First?", "Second?")] == [
        "a",
        "b",
    ]


async def test_a_request_that_was_not_recorded_fails_at_once_and_shows_the_difference(path):
    model, long = RecordedModel(path, Scripted("a")), "word " * 200
    for each in ("Something else", f"Dear model,\n{long}snow in Oslo?\nThanks", "Dear model"):
        await run(ask, model, each)
    question, spare = f"Dear model,\n{long}snow in Lima?\nThanks", Scripted("spare")
    model = RecordedModel(path)
    model.retries, model.fallbacks = 3, (spare,)
    result = await run(ask, model, question)
    head, old, new = result.reason.splitlines()
    assert (result.status, result.trace["model_calls"][0]["attempts"], spare.requests) == ("failed", 1, [])
    assert f"{path} has no reply to this 'ask' request" in head
    assert (old[0], old[-14:], new[0], new[-14:]) == ("-", 'snow in Oslo?"', "+", 'snow in Lima?"')


@pytest.mark.parametrize(
    ("change", "shown"),
    [
        ({"temperature": 0.7}, "+ temperature: 0.7"),
        ({"tools": (forecast,)}, '+ tools.name: "forecast"'),
        ({"output_schema": {"type": "integer"}}, '+ output_schema.type: "integer"'),
        ({"messages": (Message("user", "?", is_error=True),)}, "+ is_error: true"),
    ],
)
async def test_all_that_decides_a_reply_must_match(path, change, shown):
    await parts_of(RecordedModel(path, Scripted("a")), request("?"))
    with pytest.raises(ModelError) as raised:
        await parts_of(RecordedModel(path), replace(request("?"), **change))
    assert shown in raised.value.reason.splitlines()


async def test_an_attachment_is_matched_by_its_digest_and_is_not_stored(path):
    first, second = (Attachment(each * 300, media_type="image/png") for each in (b"a", b"b"))

    def showing(image):
        return Request(messages=(Message("user", "?", attachments=(image,)),))

    await parts_of(RecordedModel(path, Scripted("a")), showing(first))
    assert first.base64 not in path.read_text()
    assert await parts_of(RecordedModel(path), showing(first)) == ["a"]
    with pytest.raises(ModelError, match=second.id):
        await parts_of(RecordedModel(path), showing(second))
