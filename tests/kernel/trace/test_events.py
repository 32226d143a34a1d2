import asyncio

from fanjoin import Compiler, Kernel, as_tool
from support.models import Scripted, chunked
from support.runs import nothing_left_running, now


def summary(events):
    details = {"task": lambda event: event.task.state, "answer_delta": lambda event: event.text}
    return [
        (event.time, event.type, details.get(event.type, lambda _: None)(event))
        for event in events
        if event.type != "model_call"
    ]


async def test_events_come_as_things_happen_and_end_with_the_result(shop):
    model = Scripted([1, "1. wait(2)"], [1, "Final Answer: It", 1, " is so."])
    async with Kernel(Compiler(), model=model, tools=shop.tools).stream("?") as events:
        seen = [event async for event in events]
    assert list(dict.fromkeys(summary(seen))) == [
        (1, "task", "pending"),
        (3, "task", "done"),
        (4, "answer_delta", "It"),
        (5, "answer_delta", " is so."),
        (5, "result", None),
    ]
    assert {event.path for event in seen if event.type == "task"} == {"run/round1/1"}


async def test_a_model_call_shows_its_fault_until_a_retry_brings_the_first_token():
    model = Scripted([1, OSError("down")], [1, "It", 1, " is."], retries=1)
    async with Kernel(lambda run, question: run.ask(question), model=model).stream("?") as events:
        calls = [event.call async for event in events if event.type == "model_call"]
    assert [(call.state, call.error, call.first_token is not None) for call in calls] == [
        ("pending", None, False),
        ("pending", "OSError: down", False),
        ("pending", None, True),
        ("done", None, True),
    ]


async def test_an_absent_reader_blocks_nothing_and_gets_one_event_for_each_task(shop):
    answer = "word " * 2000 + "end"
    model = Scripted("1. wait(1)\n2. echo($1)", chunked(f"Final Answer: {answer}", 2, 0.001))
    async with Kernel(Compiler(), model=model, tools=shop.tools).stream("?") as events:
        await asyncio.sleep(100)
        seen = [event async for event in events]
    assert [each[1:] for each in summary(seen)] == [("task", "done")] * 2 + [
        ("answer_delta", answer),
        ("result", None),
    ]
    assert seen[-1].result.seconds < 7


async def test_only_the_outermost_planner_s_answer_streams():
    inner = as_tool(Compiler(), name="inner", description="", model=Scripted("none", "Final Answer: inner"))
    kernel = Kernel(Compiler(), model=Scripted('1. inner("q")\n2. finish("outer")'), tools=[inner])
    async with kernel.stream("?") as events:
        assert [getattr(event, "text", "") async for event in events if "answer" in event.type] == ["outer"]


async def test_a_failed_run_withdraws_what_it_streamed(shop):
    model = Scripted("1. nothing()", ["Final Answer: It is", 1, OSError()])
    async with Kernel(Compiler(), model=model, tools=shop.tools).stream("?") as events:
        assert [event.type async for event in events if event.type != "model_call"][-3:] == [
            "answer_delta",
            "answer_reset",
            "result",
        ]


async def test_leaving_cancels_the_run_and_closes_its_stream(shop):
    model, began = Scripted(["1. wait(50)\n", 50]), now()
    with nothing_left_running():
        async with Kernel(Compiler(), model=model, tools=shop.tools).stream("?"):
            await asyncio.sleep(1)
            assert (shop.working, model.open_streams) == (1, 1)
    assert (shop.working, model.open_streams, now() - began) == (0, 0, 1)


async def test_leaving_at_once_leaves_nothing_behind():
    with nothing_left_running():
        async with Kernel(Compiler(), model=(model := Scripted("1. join()"))).stream("?"):
            pass
    assert model.requests == []
