import asyncio
from dataclasses import replace

import pytest

from fanjoin import Budget, Kernel, Limits, Message, ModelError, Price, tool
from fanjoin.adapters import TokenCap, Usage
from support.journals import Notebook
from support.models import Scripted
from support.runs import ask, nothing_left_running


class Around:
    def __init__(self, fn):
        self.around_model = fn


async def run(model, *hooks, planner=ask, max_reply_chars=1000, **options):
    kernel = Kernel(planner, model=model, hooks=[*map(Around, hooks)], max_reply_chars=max_reply_chars)
    with nothing_left_running():
        result = await kernel.run("Q", **options)
    assert (model.open_streams, model.limits.stats().in_flight) == (0, 0)
    return result


def marking(mark):
    async def hook(request, context, call):
        asked = Message("user", f"{request.messages[-1].text}{mark}{context}")
        async for part in call(replace(request, messages=(asked,))):
            yield f"{mark}({part})" if isinstance(part, str) else part

    return hook


async def buffering(request, context, call):
    yield "".join([part async for part in call(request) if isinstance(part, str)])


async def test_the_first_hook_is_outermost_for_requests_and_replies():
    model = Scripted(["x", "y"])
    result = await run(model, marking("a"), marking("b"), context=1)
    assert (model.said(), result.answer) == ("Qa1b1", "a(b(x))a(b(y))")
    assert result.trace["model_calls"][0]["reply"] == result.answer


async def test_it_wraps_each_attempt_and_no_replay():
    seen, model = [], Scripted([RuntimeError("down")], "x", retries=1)

    async def hook(request, context, call):
        seen.append(request.purpose)
        async for part in call(request):
            yield part.upper()

    async def planner(run, question):
        return await run.call("echo", {"text": await run.ask(question)})

    async def echo(text: str):
        return text

    kernel = Kernel(
        planner, model=model, tools=[tool(echo, approval=True)], hooks=[Around(hook)], journal=Notebook()
    )
    (pending,) = (await kernel.run("Q", run_id="r")).pending
    assert ((await kernel.resume("r", approve=[pending.id])).answer, seen) == ("X", ["ask", "ask"])


async def test_an_answer_of_its_own_uses_no_quota_and_costs_nothing():
    async def canned(request, context, call):
        yield "canned"

    model = Scripted("x", limits=Limits(rpm=1), price=Price(input=1, output=1))
    result = await run(model, canned)
    assert (result.answer, result.usage, model.limits.stats().admitted) == (
        "canned",
        Usage(model_calls=1, cost=0),
        0,
    )


async def test_every_request_that_it_sends_is_limited_and_billed():
    async def second_opinion(request, context, call):
        for _ in range(2):
            async for part in call(request):
                if isinstance(part, str):
                    yield part

    result = await run(
        Scripted(["x", Usage(input_tokens=5, output_tokens=1)], limits=Limits(rpm=1)), second_opinion
    )
    assert (result.answer, result.usage.input_tokens, result.seconds >= 60) == ("xx", 10, True)


async def test_the_budget_counts_the_request_as_it_is_sent():
    async def inflate(request, context, call):
        async for part in call(replace(request, messages=(Message("user", "word " * 1000),))):
            yield part

    model = Scripted("x")
    result = await run(model, inflate, budget=Budget(tokens=500))
    assert (result.status, model.requests) == ("exhausted", [])


async def test_a_cap_of_its_own_holds_under_a_budget():
    async def cap(request, context, call):
        async for part in call(replace(request, max_tokens=7)):
            yield part

    await run(model := Scripted("x"), cap, budget=Budget(tokens=500))
    assert model.requests[0].max_tokens == 7


@pytest.mark.parametrize("reply", [["half", TokenCap()], ["half", "way"]])
async def test_a_cut_reply_stays_cut_and_what_was_held_back_is_kept(reply):
    result = await run(Scripted(reply), buffering, max_reply_chars=5)
    assert (result.status, result.partial[:4]) == ("exhausted", "half")


async def test_an_endless_hook_is_cut_off():
    async def endless(request, context, call):
        while True:
            yield ""

    assert "limit of 1,000 characters" in (await run(Scripted("x"), endless)).reason


async def test_a_request_that_it_stops_reading_is_closed():
    async def first_part(request, context, call):
        yield await anext(call(request))

    result = await run(Scripted(["x", 100, "y"], limits=Limits(concurrency=1)), first_part)
    assert (result.answer, result.seconds) == ("x", 0)


async def test_a_request_that_it_stops_reading_holds_up_no_other():
    async def asks_again(request, context, call):
        async for _ in call(request):
            break
        async for part in call(request):
            yield part

    result = await run(Scripted(["x", 2, "y"], limits=Limits(concurrency=1)), asks_again)
    assert (result.answer, result.seconds) == ("xy", 4)


async def test_cancelling_closes_the_request_within_the_hooks():
    model = Scripted(["x", 100, "y"])
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(run(model, marking("a"), buffering), 5)
    assert (model.open_streams, model.limits.stats().in_flight) == (0, 0)


async def test_it_may_answer_for_a_model_that_fails():
    async def apologise(request, context, call):
        try:
            async for part in call(request):
                yield part
        except ModelError as error:
            yield f"Sorry: {error}"

    assert (await run(Scripted([RuntimeError("down")]), apologise)).answer == "Sorry: RuntimeError: down"


async def blocks(request, context, call):
    async for part in call(request):
        yield part
        raise ValueError("blocked")


async def blocks_as_a_model_would(request, context, call):
    async for _ in call(request):
        raise ModelError("blocked")
    yield ""


async def yields_a_number(request, context, call):
    async for _ in call(request):
        yield 7


@pytest.mark.parametrize(
    ("hook", "reason"),
    [
        (blocks, "ValueError: blocked"),
        (blocks_as_a_model_would, "blocked"),
        (yields_a_number, "TypeError: a hook must yield text, not int"),
    ],
)
async def test_its_own_failure_fails_the_call_without_another_request(hook, reason):
    spare = Scripted("y")
    model = Scripted("x", retries=2, fallbacks=[spare])
    result = await run(model, hook)
    assert (result.status, result.reason, len(model.requests), spare.requests) == ("failed", reason, 1, [])
