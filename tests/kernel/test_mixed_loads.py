"""Runs of unlike lengths and budgets. The rules for overload must not harm those that a quota can serve."""

import asyncio
import random
from collections import Counter

import pytest

from fanjoin import Budget, Kernel, Limits, Overloaded, tool
from fanjoin.adapters import FunctionModel, SQLiteJournal
from fanjoin.dispatch.concurrency import Nursery
from support import real_time


def kernel_of(model_limits=None, tool_limits=None, **options):
    """A question gives the seconds of a model call, then those of a tool's, then how many model calls."""

    async def reply(request):
        await asyncio.sleep(float(request.messages[-1].text.split()[0]))
        yield "ok"

    @tool(effect="read", limits=tool_limits)
    async def look(seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def planner(run, question):
        asking, looking, calls = [*map(float, question.split()), 0, 0][:3]
        await asyncio.gather(*(run.ask(f"{asking} {n}") for n in range(int(calls or 1))))
        return await run.call("look", {"seconds": looking}) if looking else None

    return Kernel(planner, model=FunctionModel(reply, limits=model_limits), tools=[look], **options)


async def later(seconds, run):
    await asyncio.sleep(seconds)
    return await run


async def longest_of(count, kernel, question):
    results = await asyncio.gather(*(kernel.run(question) for _ in range(count)))
    assert {each.status for each in results} == {"finished"}
    return max(each.seconds for each in results)


async def test_no_run_is_held_back_from_a_tool_that_has_a_slot_for_it():
    kernel = kernel_of(tool_limits=Limits(concurrency=50), budget=Budget(seconds=60))
    await kernel.run("2 45")
    assert await longest_of(50, kernel, "2 45") == pytest.approx(47)


async def test_runs_are_no_longer_held_back_once_the_tool_s_limit_is_raised():
    kernel = kernel_of(tool_limits=(limits := Limits(rpm=6)))
    await longest_of(10, kernel, "10 0.1")
    limits.update(rpm=60_000)
    assert await longest_of(100, kernel, "10 0.1") < 11


async def test_slow_runs_do_not_keep_out_one_with_a_short_budget():
    kernel = kernel_of(tool_limits=Limits(rpm=10))
    turn = later(1, kernel.run("0.4", budget=Budget(seconds=10)))
    assert (await asyncio.gather(turn, longest_of(16, kernel, "20")))[0].seconds == pytest.approx(0.4)


@pytest.mark.slow
async def test_few_model_calls_are_wasted_though_some_runs_skip_the_scarce_tool():
    kernel = kernel_of(tool_limits=Limits(rpm=60), budget=Budget(seconds=60))
    questions = random.Random(0).choices(["1 0.1", "1"], [9, 1], k=1000)
    results = await asyncio.gather(*(later(n / 5, kernel.run(each)) for n, each in enumerate(questions)))
    calls = Counter(each.status for each in results if each.usage.model_calls)
    assert calls["exhausted"] < 0.1 * calls.total()


@pytest.mark.slow
async def test_a_scarce_tool_that_few_runs_use_holds_back_no_others():
    kernel = kernel_of(tool_limits=Limits(rpm=10), budget=Budget(seconds=60))
    results = await asyncio.gather(
        *(later(n / 5, kernel.run("1" if n % 10 else "1 0.1")) for n in range(1000))
    )
    assert {each.status for n, each in enumerate(results) if n % 10} == {"finished"}


@pytest.mark.slow
async def test_long_jobs_do_not_make_short_turns_seem_late():
    kernel, draw, time, runs = kernel_of(Limits(concurrency=4)), random.Random(3), 0, []
    for _ in range(1000):
        time += draw.expovariate(3 / 4.4)
        run = kernel.run("20") if draw.random() < 0.2 else kernel.run("0.5", budget=Budget(seconds=15))
        runs.append(later(time, run))
    assert sum(each.status != "finished" for each in await asyncio.gather(*runs)) <= 15


async def test_runs_that_only_seemed_too_late_are_served_once_one_has_proved_quick():
    kernel = kernel_of(Limits(concurrency=8), budget=Budget(seconds=60))
    _, longest = await asyncio.gather(longest_of(8, kernel, "35"), later(1, longest_of(20, kernel, "0.4")))
    assert longest < 37


@pytest.mark.parametrize("calls", [16, 17, 60])
async def test_a_smaller_fan_out_passes_a_larger_one(calls):
    kernel = kernel_of(Limits(concurrency=4))
    async with Nursery() as nursery:
        nursery.spawn(kernel.run("1 0 200"))
        assert (await later(1.5, kernel.run(f"1 0 {calls}"))).seconds <= calls / 2 + 2


@pytest.mark.parametrize("seconds", [None, 300])
async def test_runs_with_short_budgets_do_not_starve_one_with_more_time(seconds):
    kernel = kernel_of(Limits(concurrency=2))

    async def client():
        for _ in range(30):
            await kernel.run("1", budget=Budget(seconds=20))

    async with Nursery() as nursery:
        for _ in range(5):
            nursery.spawn(client())
        assert (await later(3.5, kernel.run("1", budget=Budget(seconds=seconds)))).seconds < 35


@pytest.mark.parametrize("settings", [{"concurrency": 2}, {"rpm": 4}], ids=["concurrency", "rpm"])
async def test_a_tenant_s_waiting_batch_gives_up_the_tenant_s_own_quota_to_its_urgent_run(settings):
    kernel, own = kernel_of(Limits(concurrency=1)), Limits(**settings)
    others = asyncio.gather(*(kernel.run("1") for _ in range(100)))
    batch = asyncio.gather(*(later(0.5, kernel.run("1", priority=-1, limits=own)) for _ in range(5)))
    assert (await later(70.5, kernel.run("1", priority=1, limits=own))).seconds <= 2
    assert {each.status for each in await others + await batch} == {"finished"}


@real_time
async def test_a_displaced_run_is_not_left_in_the_journal_as_interrupted(tmp_path):
    journal = SQLiteJournal(tmp_path / "runs.db")
    async with kernel_of(journal=journal, max_runs=1, max_queued=1) as kernel, Nursery() as nursery:
        nursery.spawn(kernel.run("600"))
        while not kernel._services.admission._limits.stats().in_flight:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        displaced = nursery.spawn(kernel.run("1", run_id="displaced"))
        await asyncio.sleep(0)
        nursery.spawn(kernel.run("1", priority=1))
        with pytest.raises(Overloaded):
            await displaced
        assert [each.run_id for each in await journal.runs(status="failed")] == ["displaced"]
