"""What planners are written against."""

import asyncio
import itertools

import anyio
import pytest

from fanjoin import Exhausted, Kernel, Message, ModelError, TaskFailed
from fanjoin.adapters import FunctionModel
from support.models import Scripted
from support.runs import solve, starts, states


async def test_ask_sends_instructions_and_history_with_text_but_messages_as_they_are():
    async def planner(run, question):
        return await run.ask(question) + await run.ask([Message("user", "bare")])

    model = Scripted("<think>hm</think>a", "b")
    result = await solve(planner, model, instructions="Be kind.", history=[Message("user", "Hi")])
    assert (result.answer, model.purposes) == ("ab", ["ask", "ask"])
    texts = [[message.text for message in request.messages] for request in model.requests]
    assert texts == [["Be kind.", "Hi", "A question?"], ["bare"]]


async def test_leaving_a_stream_abandons_the_reply():
    async def planner(run, question):
        async with run.stream(question) as parts:
            return await anext(parts), model.open_streams

    model = Scripted([1, "first", 100, "second"])
    result = await solve(planner, model)
    assert (result.answer, result.seconds, result.trace["model_calls"][0]["state"]) == (
        ("first", 1),
        1,
        "cancelled",
    )


async def test_call_gives_the_value_or_raises(shop):
    async def planner(run, _):
        with pytest.raises(TaskFailed) as failure:
            await run.call("boom", {})
        return await run.call(shop.add, {"a": 1, "b": 2}), failure.value.task.state

    assert (await solve(planner, tools=shop.tools)).answer == (3, "failed")


async def test_handles_are_arguments_and_awaitable_in_and_after_their_plan(shop):
    async def planner(run, _):
        async with run.plan() as plan:
            slow, record = plan.add("wait", {"seconds": 2}), plan.add("record", {})
            both = plan.add("pair", {"a": [slow], "b": {"kg": record["kg"]}})
            plan.add("nothing", {}, after=[both])
            plan.add("wait", {"seconds": (await record)["kg"]})
        return await run.call("echo", {"value": both})

    result = await solve(planner, tools=shop.tools)
    assert (result.answer, starts(result)) == ([[2], {"kg": 3}], [0, 0, 2, 2, 0, 3])


async def test_map_keeps_order_and_an_error_cancels_the_rest(shop):
    async def step(run, seconds):
        await run.call("wait", {"seconds": abs(seconds)})
        return seconds if seconds > 0 else 1 / 0

    async def planner(run, _):
        with pytest.raises(ZeroDivisionError):
            await run.map(step, [50, -1])
        return await run.map(step, [3, 1, 2]), await run.map(step, [])

    result = await solve(planner, tools=shop.tools)
    assert (result.answer, result.seconds, states(result)[0]) == (([3, 1, 2], []), 4, "cancelled")


async def test_as_completed_gives_outcomes_as_they_end_and_leaving_cancels_the_rest(shop):
    async def planner(run, _):
        async with run.as_completed(
            lambda run, n: run.call("wait", {"seconds": n}), [9, 2, "bad"]
        ) as outcomes:
            return [await anext(outcomes), await anext(outcomes)]

    result = await solve(planner, tools=shop.tools)
    (bad, error), second = result.answer
    assert (bad, type(error), second) == (2, TaskFailed, (1, 2))
    assert states(result) == ["cancelled", "done", "rejected"]


async def test_solve_gives_a_child_its_own_tools_model_output_and_tasks(shop):
    async def inner(run, question):
        await run.call("nothing")
        run.note(tools=[tool.name for tool in run.tools], tasks=len(run.tasks), context=run.context)
        return await run.ask(question)

    async def outer(run, question):
        await run.call("nothing")
        answer = await run.solve(inner, question, tools=[shop.nothing], model=Scripted("7"), output=int)
        run.note(tasks=len(run.tasks), now=await run.step("clock", lambda: 12))
        return answer

    result = await solve(outer, tools=shop.tools, context="c")
    assert (result.answer, result.details["run"]) == (7, {"tasks": 2, "now": 12})
    assert next(iter(result.details.values())) == {"tools": ["nothing"], "tasks": 1, "context": "c"}
    assert [(step["name"], step["value"]) for step in result.trace["steps"]] == [("clock", 12)]


async def test_paths_are_unique_and_do_not_depend_on_timing(shop):
    async def paths(delays):
        async def branch(run, name, delay):
            await asyncio.sleep(delay)
            await run.ask(name)
            await run.call("search", {"query": name})
            await run.call("search", {"query": name})
            await run.map(lambda run, n: run.call("echo", {"value": name}), [name, name])
            await run.solve(lambda run, question: run.call("echo", {"value": question}), name)
            await run.step(name, lambda: name)

        async def planner(run, _):
            await asyncio.gather(*(branch(run, *each) for each in zip("abc", delays, strict=True)))

        trace = (await solve(planner, tools=shop.tools)).trace
        records = trace["tasks"] + trace["model_calls"] + trace["steps"]
        assert len({record["path"] for record in records}) == len(records) == 21
        return {record["path"]: record.get("value") for record in records}

    outcomes = [await paths(delays) for delays in itertools.permutations([1, 2, 3])]
    assert all(outcome == outcomes[0] for outcome in outcomes)


async def test_what_a_planner_left_behind_is_stopped_when_it_returns(shop):
    async def planner(run, _):
        with pytest.raises(ZeroDivisionError):
            await asyncio.gather(
                run.call("wait", {"seconds": 100}), run.ask("?"), run.step("x", lambda: 1 / 0)
            )

    result = await solve(planner, Scripted([100, "late"]), shop.tools)
    assert (result.seconds, shop.working, states(result)) == (0, 0, ["cancelled"])


@pytest.mark.parametrize(
    ("error", "status"),
    [(Exhausted("no luck", partial=1), "exhausted"), (ModelError("no luck", partial=1), "failed")],
)
async def test_a_run_error_gives_its_status_even_from_a_task_group(error, status):
    async def fail():
        raise error

    async def planner(run, _):
        async with anyio.create_task_group() as group:
            group.start_soon(fail)

    result = await solve(planner)
    assert (result.status, result.reason, result.partial, result.answer) == (status, "no luck", 1, None)


async def test_endless_nesting_is_refused():
    async def again(run, question):
        return await run.solve(again, question)

    assert (await solve(again)).reason == "planners are nested more than 32 deep"


@pytest.mark.parametrize("chunk", ["x" * 1000, ""])
async def test_an_endless_reply_is_cut_off(chunk):
    async def endless(request):
        while True:
            yield chunk

    result = await Kernel(lambda run, q: run.ask(q), model=FunctionModel(endless), max_reply_chars=5000).run(
        "?"
    )
    assert (result.status, result.reason) == (
        "exhausted",
        "the reply was cut off at the limit of 5,000 characters",
    )
