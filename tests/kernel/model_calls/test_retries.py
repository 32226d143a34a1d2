import asyncio
from itertools import pairwise

import httpx
import pytest

from fanjoin import (
    Budget,
    Compiler,
    Kernel,
    Limits,
    ModelError,
    ReAct,
    Throttled,
    ToolContext,
    ToolError,
    tool,
)
from fanjoin.adapters import Usage
from fanjoin.bench import in_virtual_time
from fanjoin.bench.cases import soak
from fanjoin.bench.cases.support.load import ask
from fanjoin.dispatch.faults import Fault
from support.models import Scripted
from support.runs import now, run_plan, solve, states

DOWN = [OSError("down")]


def failure(kind):
    return [ModelError(kind, fault=Fault(kind))]


async def test_a_retried_call_is_one_call_and_keeps_its_path():
    result = await solve(ask, Scripted(DOWN, DOWN, "ok", retries=2), budget=Budget(model_calls=1))
    (call,) = result.trace["model_calls"]
    assert (result.answer, result.usage.model_calls, call["attempts"], call["error"]) == ("ok", 1, 3, None)


async def test_backoff_grows_is_jittered_and_ends_with_the_last_error():
    results = [await solve(ask, Scripted(DOWN, retries=3)) for _ in range(20)]
    assert {(result.status, result.reason) for result in results} == {("failed", "OSError: down")}
    assert all(1.75 <= result.seconds <= 3.5 for result in results)
    assert len({result.seconds for result in results}) > 15


async def test_a_retry_that_would_miss_the_deadline_is_not_waited_for():
    result = await solve(ask, Scripted(DOWN, retries=99), budget=Budget(seconds=10))
    assert (result.status, result.reason, result.seconds < 10) == ("failed", "OSError: down", True)


@pytest.mark.parametrize(
    ("reply", "retries", "requests"),
    [
        (failure("final"), 3, 1),
        (failure("unavailable"), 3, 1),
        (DOWN, 3, 4),
        ([Throttled()], 1, 26),
        ([Throttled()], 0, 1),
    ],
)
async def test_each_kind_of_fault_has_its_own_allowance(reply, retries, requests):
    model = Scripted(reply, retries=retries)
    assert ((await solve(ask, model)).status, len(model.requests)) == ("failed", requests)


async def test_being_throttled_does_not_use_up_the_retries():
    model = Scripted(*[[Throttled()]] * 10, DOWN, "ok", retries=1)
    assert (await solve(ask, model)).answer == "ok"


async def test_no_permit_is_held_during_a_backoff():
    kernel = Kernel(ask, model=Scripted(DOWN, "ok", retries=1, limits=Limits(concurrency=1)))
    retried, other = await asyncio.gather(kernel.run("?"), kernel.run("?"))
    assert (retried.seconds > 0, other.seconds) == (True, 0)


async def test_a_cut_reply_is_asked_for_again_and_its_tokens_count():
    usage = Usage(input_tokens=10, output_tokens=5)
    result = await solve(ask, Scripted(["par", usage, *DOWN], ["whole", usage], retries=1))
    assert (result.answer, result.usage.input_tokens, result.usage.model_calls) == ("whole", 20, 1)


async def test_retries_cannot_overrun_a_token_budget():
    result = await solve(ask, Scripted(["x" * 400, *DOWN], retries=50), budget=Budget(tokens=350))
    assert (result.status, result.usage.input_tokens + result.usage.output_tokens <= 350) == (
        "exhausted",
        True,
    )


@pytest.mark.parametrize("planner", [Compiler(), ReAct()], ids=["compiler", "react"])
async def test_an_answer_that_breaks_off_starts_afresh_for_its_reader(shop, planner):
    plan = ["1. nothing()"] if isinstance(planner, Compiler) else []
    model = Scripted(*plan, ["It was", 1, *DOWN], ["It is so."], retries=1)
    async with Kernel(planner, model=model, tools=shop.tools).stream("?") as events:
        seen = [getattr(each, "text", each.type) async for each in events if each.type.startswith("answer")]
    assert seen == ["It was", "answer_reset", "It is so."]


@pytest.mark.parametrize(
    ("before_the_cut", "purposes"), [("1. sea", "plan plan join"), ('1. search("a")\n', "plan join")]
)
async def test_a_plan_is_asked_for_again_only_if_it_had_dispatched_nothing(shop, before_the_cut, purposes):
    again = ['1. search("a")'] if purposes.count("plan") == 2 else []
    model = Scripted(
        [before_the_cut, *DOWN], *again, "Finish(done)", retries=2, fallbacks=[Scripted("never")]
    )
    result = await solve(Compiler(), model, shop.tools)
    assert (result.answer, model.purposes, len(shop.calls)) == ("done", purposes.split(), 1)


@pytest.mark.parametrize(
    "reply", [DOWN, ["cut", *DOWN], failure("unavailable"), [Throttled(retry_after=999)]]
)
async def test_fallbacks_take_over_in_order(reply):
    fallbacks = [Scripted(DOWN), Scripted("third"), Scripted("fourth")]
    assert (await solve(ask, Scripted(reply, retries=1, fallbacks=fallbacks))).answer == "third"


async def test_a_bad_request_does_not_fall_back_but_one_too_large_for_a_quota_does():
    assert (await solve(ask, Scripted(failure("final"), fallbacks=[Scripted("spare")]))).status == "failed"
    model = Scripted("main", limits=Limits(tpm=100), fallbacks=[Scripted("spare")])
    assert [(await solve(ask, model, question=each)).answer for each in ("x" * 999, "?")] == ["spare", "main"]


async def test_a_model_that_is_down_is_passed_over_until_one_call_finds_it_back():
    main = Scripted(DOWN, [1, "main"], fallbacks=[Scripted("spare")])
    kernel, answers = Kernel(ask, model=main), []
    for pause, together in ((0, 1), (10, 2), (25, 3), (0, 2)):
        await asyncio.sleep(pause)
        answers.append(
            [each.answer for each in await asyncio.gather(*(kernel.run("?") for _ in range(together)))]
        )
    assert answers == [["spare"], ["spare"] * 2, ["main", "spare", "spare"], ["main"] * 2]


async def test_one_run_s_short_deadline_does_not_mark_a_model_as_down():
    model = Scripted([Throttled(retry_after=2)], "main", fallbacks=[Scripted("spare")])
    assert [(await solve(ask, model, budget=Budget(seconds=each))).answer for each in (1, 60)] == [
        "spare",
        "main",
    ]


async def test_if_every_model_was_down_they_are_still_tried():
    model = Scripted(DOWN, "back", fallbacks=[Scripted(DOWN)])
    assert [(await solve(ask, model)).answer for _ in range(2)] == [None, "back"]


def http_error(status, **headers):
    return httpx.HTTPStatusError("", request=None, response=httpx.Response(status, headers=headers))


@pytest.mark.parametrize(
    ("options", "error", "attempts", "state"),
    [
        ({}, OSError(), 1, "failed"),
        ({"effect": "read"}, OSError(), 1, "failed"),
        ({"retries": 2}, OSError(), 3, "failed"),
        ({"retries": 3, "effect": "write"}, OSError(), 4, "done"),
        ({"retries": 3}, ToolError("no such city"), 1, "failed"),
        ({"retries": 3}, http_error(404), 1, "failed"),
        ({"retries": 3}, http_error(503), 4, "done"),
        ({"retries": 3, "timeout": 1}, "hang", 4, "done"),
        ({"retries": 3, "timeout": 1, "effect": "write"}, "hang", 1, "unknown"),
        ({"effect": "read"}, Throttled(), 4, "done"),
        ({"effect": "read"}, http_error(429), 4, "done"),
        ({"effect": "write"}, Throttled(), 1, "failed"),
        ({}, Throttled(), 1, "failed"),
        ({"retries": 1}, Throttled(), 4, "done"),
    ],
    ids=str,
)
async def test_a_tool_is_repeated_only_as_its_effect_and_retries_allow(options, error, attempts, state):
    keys = []

    async def flaky(ctx: ToolContext):
        keys.append(ctx.idempotency_key)
        if len(keys) <= 3:
            raise await asyncio.sleep(99) if error == "hang" else error

    (task,) = (await run_plan("1. flaky()", [tool(flaky, **options)], budget=Budget(tool_calls=1))).tasks
    assert (task.state, task.attempts, len(keys), len(set(keys))) == (state, attempts, attempts, 1)


async def test_a_tool_s_retries_pass_its_limits_and_honour_retry_after():
    times = []

    @tool(retries=3, limits=Limits(rpm=6))
    async def flaky():
        times.append(now())
        raise http_error(503, **{"retry-after": "25"} if len(times) == 1 else {})

    await run_plan("1. flaky()", [flaky])
    assert [int(later - earlier + 0.01) for earlier, later in pairwise(times)] == [25, 10, 10]


async def test_a_write_is_not_tried_again_once_its_run_is_stopped_or_its_guard_refuses(shop):
    send = tool(shop.send, effect="write", retries=5)
    stopped = await run_plan('1. send("fail", 5)', [send], budget=Budget(seconds=1))
    verdicts = iter([True, True, False])
    refused = await run_plan('1. send("fail")', [tool(send, guard=lambda *_: next(verdicts))])
    assert [(task.state, task.attempts) for task in stopped.tasks + refused.tasks] == [
        ("failed", 1),
        ("rejected", 1),
    ]


async def test_the_calls_of_each_try_have_paths_of_their_own(shop):
    @tool(retries=1)
    async def outer(ctx: ToolContext):
        await ctx.run.call(shop.nothing)
        raise OSError

    result = await run_plan("1. outer()", [outer])
    assert (states(result), len({task.path for task in result.tasks})) == (["failed", "done", "done"], 3)


@pytest.mark.slow
def test_under_faults_every_run_ends_with_a_true_status():
    statuses, _ = in_virtual_time(soak.measure(2))
    assert (statuses["untrue"], statuses.total(), statuses["finished"] > 490) == (0, 500, True)
