import asyncio

import pytest

from fanjoin import Budget, Kernel, Overloaded
from fanjoin.bench.cases.support.load import ask
from support.models import Scripted


def kernel_of(**options):
    return Kernel(ask, model=Scripted([10, "ok"]), **options)


async def test_runs_work_queue_or_are_shed_at_once():
    kernel = kernel_of(max_runs=2, max_queued=3)
    *taken, shed = await asyncio.gather(*(kernel.run("?") for _ in range(6)), return_exceptions=True)
    assert [result.seconds for result in taken] == [10, 10, 20, 20, 30]
    assert (type(shed), str(shed)) == (Overloaded, "the kernel is full: max_runs=2, max_queued=3")
    assert (await kernel.run("?")).seconds == 10


async def test_a_stream_is_shed_on_entry_before_any_response_could_have_begun():
    kernel = kernel_of(max_runs=1, max_queued=0)
    async with kernel.stream("?"):
        with pytest.raises(Overloaded):
            await kernel.stream("?").__aenter__()
        await asyncio.sleep(11)
        assert (await kernel.run("?")).status == "finished"  # the first has ended, though its block has not


async def test_time_in_the_queue_counts_against_the_budget():
    kernel = kernel_of(max_runs=1)
    first = asyncio.create_task(kernel.run("?"))
    await asyncio.sleep(1)
    late = await kernel.run("?", budget=Budget(seconds=3))
    assert (late.status, late.seconds, late.usage.model_calls, (await first).status) == (
        "exhausted",
        3,
        0,
        "finished",
    )


@pytest.mark.parametrize("steps", range(12))
async def test_a_place_comes_back_however_its_run_ends(steps):
    async def buggy(run, question):
        raise KeyError

    kernel = kernel_of(max_runs=1, max_queued=1)
    async with kernel.stream("?"), kernel.stream("?"):
        for _ in range(steps):
            await asyncio.sleep(0)
    with pytest.raises(KeyError):
        await kernel.run("?", planner=buggy)
    assert [result.seconds for result in await asyncio.gather(kernel.run("?"), kernel.run("?"))] == [10, 20]


async def test_closing_ends_the_queued_runs_too():
    kernel = kernel_of(max_runs=1)
    runs = asyncio.gather(kernel.run("?"), kernel.run("?"))
    await asyncio.sleep(1)
    await kernel.aclose()
    assert [result.reason for result in await runs] == ["the kernel was closed"] * 2


@pytest.mark.parametrize("options", [{"max_runs": 0}, {"max_runs": 1, "max_queued": -1}, {"max_queued": 5}])
def test_bad_settings_raise_at_construction(options):
    with pytest.raises(ValueError, match="max_"):
        kernel_of(**options)
