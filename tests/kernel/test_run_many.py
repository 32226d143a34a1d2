import asyncio
from collections import Counter
from itertools import count

import pytest

from fanjoin import Budget, Compiler, Kernel, Limits, Message, RunError, Throttled, tool
from fanjoin.adapters import FunctionModel
from support.journals import Notebook
from support.models import Scripted
from support.runs import ask


def now():
    return asyncio.get_running_loop().time()


class Echo(FunctionModel):
    """Replies with the last message, after `seconds`."""

    def __init__(self, seconds=1, **options):
        super().__init__(self._reply, **options)
        self.seconds, self.asked, self.open, self.most_open = seconds, [], 0, 0

    async def _reply(self, request):
        self.asked.append(text := request.messages[-1].text)
        self.open += 1
        self.most_open = max(self.most_open, self.open)
        try:
            await asyncio.sleep(self.seconds)
        finally:
            self.open -= 1
        yield text


class Source:
    """Numbers as questions, endlessly by default."""

    def __init__(self, size=None):
        self.size, self.read = size, 0

    def __iter__(self):
        for number in count() if self.size is None else range(self.size):
            self.read += 1
            yield str(number)


async def collect(kernel, questions, **options):
    async with kernel.run_many(questions, **options) as results:
        return {index: result async for index, result in results}


async def consume(kernel, size, **options):
    """The statuses, the seconds taken, and the most questions that were held at once."""
    source, statuses, most_held, began = Source(size), Counter(), 0, now()
    async with kernel.run_many(source, **options) as results:
        async for _, result in results:
            most_held = max(most_held, source.read - statuses.total())
            statuses[result.status] += 1
    return dict(statuses), now() - began, most_held


async def test_results_come_as_runs_end_with_their_indexes():
    async def wait(run, question):
        await asyncio.sleep(int(question))
        return question

    results = await collect(Kernel(wait, model=Echo()), ["3", "1", "2"])
    assert [(index, result.answer) for index, result in results.items()] == [(1, "1"), (2, "2"), (0, "3")]
    assert (now(), await collect(Kernel(wait, model=Echo()), [])) == (3, {})


async def test_with_no_limits_64_run_at_once():
    assert await consume(Kernel(ask, model=Echo()), 130) == ({"finished": 130}, 3, 64)


@pytest.mark.parametrize(("max_runs", "max_queued"), [(2, None), (2, 0), (70, 1)])
async def test_max_runs_says_how_many_and_none_is_turned_away(max_runs, max_queued):
    kernel = Kernel(ask, model=Echo(), max_runs=max_runs, max_queued=max_queued, budget=Budget(seconds=1.5))
    assert await consume(kernel, 2 * max_runs) == ({"finished": 2 * max_runs}, 2, max_runs)


@pytest.mark.parametrize("whose", ["model", "run"])
@pytest.mark.parametrize(
    ("limits", "size", "seconds", "held"),
    [
        ({"concurrency": 4}, 40, 10, 12),
        ({"concurrency": 80}, 160, 2, 100),
        ({"rpm": 6, "burst": 1}, 5, 41, 6),
    ],
    ids=["few", "many", "rpm"],
)
async def test_the_quota_stays_busy_and_waiting_to_begin_costs_no_time(whose, limits, size, seconds, held):
    quota = {whose: Limits(**limits)}
    kernel = Kernel(ask, model=Echo(limits=quota.get("model")), budget=Budget(seconds=1.5))
    statuses, took, most_held = await consume(kernel, size, limits=quota.get("run"))
    assert (statuses, took) == ({"finished": size}, pytest.approx(seconds, abs=0.01))
    assert most_held <= held


async def test_a_call_that_meets_no_limit_does_not_start_the_clock_for_the_quota_behind_it():
    router = Echo(0.1)

    async def route(run, question):
        return await run.ask(await run.ask(question, model=router))

    kernel = Kernel(route, model=Echo(limits=Limits(concurrency=1)), budget=Budget(seconds=3))
    assert (await consume(kernel, 10))[:2] == ({"finished": 10}, pytest.approx(10.1))


async def test_time_runs_once_a_run_has_begun():
    kernel = Kernel(ask, model=Echo(5, limits=Limits(concurrency=1)), budget=Budget(seconds=2))
    assert (await consume(kernel, 3))[:2] == ({"exhausted": 3}, 6)


async def test_a_first_call_that_waited_long_is_still_retried():
    limits = Limits(concurrency=1)
    model = Scripted([1, "a"], [1, "b"], [1, "c"], [Throttled()], "d", limits=limits)
    assert (await consume(Kernel(ask, model=model, budget=Budget(seconds=2)), 4))[0] == {"finished": 4}


@pytest.mark.parametrize("seconds", [300, None])
async def test_a_tool_s_quota_stays_busy_behind_a_slow_plan(seconds):
    @tool(effect="read", limits=Limits(concurrency=2))
    async def search():
        await asyncio.sleep(1)

    async def plan(run, question):
        await run.ask(question)
        await run.call(search)

    model = Echo(3, limits=Limits(concurrency=10))
    statuses, took, held = await consume(
        Kernel(plan, model=model, tools=[search], budget=Budget(seconds=seconds)), 120
    )
    assert (statuses, took) == ({"finished": 120}, 3 + 120 / 2)
    assert held < 85


async def test_chat_goes_first_and_the_batch_outlasts_it():
    kernel = Kernel(ask, model=Echo(limits=Limits(concurrency=1)), budget=Budget(seconds=3))
    batch = asyncio.create_task(consume(kernel, 10, priority=-1))

    async def chat():
        return [await kernel.run("hi") for _ in range(5)]

    await asyncio.sleep(2.5)
    turns = [turn for turns in await asyncio.gather(chat(), chat()) for turn in turns]
    assert {(turn.status, turn.seconds <= 2.5) for turn in turns} == {("finished", True)}
    assert (await batch)[:2] == ({"finished": 10}, 20)


async def test_a_run_that_loses_its_place_in_the_queue_tries_again():
    kernel = Kernel(ask, model=(model := Echo()), max_runs=1, max_queued=1, journal=(journal := Notebook()))
    first = asyncio.create_task(kernel.run("first"))
    await asyncio.sleep(0.1)
    batch = asyncio.create_task(consume(kernel, 2, priority=-1))
    await asyncio.sleep(0.1)
    await asyncio.gather(first, kernel.run("urgent"))
    assert ((await batch)[0], model.asked) == ({"finished": 2}, ["first", "urgent", "0", "1"])
    assert len(journal.lines) == 4


async def test_a_slow_source_holds_back_no_result():
    async def source():
        for text in "ab":
            yield text
            await asyncio.sleep(100)

    async with Kernel(ask, model=Echo()).run_many(source()) as results:
        assert [now() async for _ in results] == [1, 101]


async def test_a_slow_reader_stops_the_source_and_costs_no_run_its_time():
    source, kernel = Source(), Kernel(ask, model=Echo(limits=Limits(concurrency=4)))
    async with kernel.run_many(source, budget=Budget(seconds=2)) as results:
        await asyncio.sleep(1000)
        assert source.read <= 70
        assert {(await anext(results))[1].status for _ in range(80)} == {"finished"}


async def test_a_reader_that_gives_up_waiting_loses_nothing():
    async with Kernel(ask, model=Echo()).run_many(["a"]) as results:
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(results), 0.5)
        assert [result.answer async for _, result in results] == ["a"]


async def test_leaving_early_stops_everything():
    limits, tasks = Limits(concurrency=2), asyncio.all_tasks()
    async with Kernel(ask, model=(model := Echo(limits=limits))).run_many(Source()) as results:
        await anext(results)
        await asyncio.sleep(0.5)
    assert (model.open, limits.stats().in_flight, limits.stats().queued) == (0, 0, 0)
    assert (now(), asyncio.all_tasks()) == (1.5, tasks)


async def test_results_that_were_not_read_outlast_the_block():
    async with Kernel(ask, model=Echo()).run_many(Source(), limits=Limits(concurrency=2)) as results:
        await asyncio.sleep(1.5)
    assert [result.answer async for _, result in results] == ["0", "1"]


@pytest.mark.parametrize(("error", "raised"), [(OSError, OSError), (asyncio.CancelledError, RuntimeError)])
async def test_a_source_s_error_follows_the_results_that_were_paid_for(error, raised):
    def source():
        yield from "ab"
        raise error

    async with Kernel(ask, model=Echo()).run_many(source()) as results:
        assert [(await anext(results))[1].answer for _ in range(2)] == ["a", "b"]
        with pytest.raises(raised):
            await anext(results)


async def test_closing_the_kernel_ends_the_batch():
    kernel, statuses = Kernel(ask, model=(model := Echo(limits=Limits(concurrency=2)))), set()

    async def read():
        async with kernel.run_many(Source()) as results:
            async for _, result in results:
                statuses.add(result.reason)

    reading = asyncio.create_task(read())
    await asyncio.sleep(0.5)
    await kernel.aclose()
    with pytest.raises(RuntimeError, match="the kernel was closed"):
        await reading
    assert (statuses, model.asked) == ({"the kernel was closed"}, ["0", "1"])


async def test_a_bad_question_fails_alone():
    async def divide(run, question):
        return 1 / int(await run.ask(question))

    items = ["1", None, "0", {"question": "1", "histroy": []}, {"text": "1"}, "2"]
    results = await collect(Kernel(divide, model=Echo()), items)
    assert [results[index].answer for index in range(6)] == [1, None, None, None, None, 0.5]
    for index, cause in {1: "NoneType", 2: "ZeroDivisionError", 3: "'histroy'", 4: "'text'"}.items():
        assert (results[index].trace["status"], cause in results[index].reason) == ("failed", True)
    assert results[3].trace["question"] == "1"
    with pytest.raises(RunError) as raised:
        results[2].raise_for_status()
    assert (type(raised.value.__cause__), results[2].usage.model_calls) == (ZeroDivisionError, 1)


@pytest.mark.parametrize(
    ("questions", "options", "cause"),
    [("Why?", {}, "not str"), (3, {}, "not int"), ({"a": "b"}, {}, "not dict"), ([], {"tol": 1}, "'tol'")],
)
def test_a_caller_s_mistake_raises_at_once(questions, options, cause):
    with pytest.raises(TypeError, match=cause):
        Kernel(ask, model=Echo()).run_many(questions, **options)


async def test_options_are_for_every_run_and_a_question_may_have_its_own():
    async def tell(run, question):
        return [each.text for each in run.history], run.context

    shared = iter([Message("user", "shared")])
    items = ["a", {"question": "b", "history": [Message("user", "own")], "context": 2}, "c"]
    results = await collect(Kernel(tell, model=Echo()), items, history=shared, context=1)
    assert [results[index].answer for index in range(3)] == [(["shared"], 1), (["own"], 2), (["shared"], 1)]


async def test_a_run_id_names_each_run_so_that_a_journal_repeats_none():
    kernel, items = (
        Kernel(ask, model=(model := Echo()), journal=Notebook()),
        ["a", {"question": "b", "run_id": "x"}],
    )
    for _ in range(2):
        results = await collect(kernel, items, run_id="night")
        assert [(results[at].run_id, results[at].answer) for at in (0, 1)] == [("night-0", "a"), ("x", "b")]
    assert model.asked == ["a", "b"]


async def test_a_paused_run_is_a_result_and_can_be_resumed():
    @tool(effect="write", approval=True)
    async def send():
        return "sent"

    kernel = Kernel(Compiler(), model=Scripted("1. send()\n2. finish($1)"), tools=[send], max_runs=1)
    results = await collect(kernel, ["a", "b"])
    assert [each.status for each in results.values()] == ["paused", "paused"]
    assert (await kernel.resume(results[0].run_id, approve=[results[0].pending[0].id])).answer == "sent"
