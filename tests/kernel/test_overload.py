"""The order of service, as runs see it."""

import asyncio
import gc
import math
from collections import Counter

import pytest

from fanjoin import Budget, Compiler, Kernel, Limits, Overloaded, as_tool, tool
from fanjoin.adapters import FunctionModel
from fanjoin.bench.cases import priorities
from fanjoin.bench.cases.support.agents import PLANNERS
from fanjoin.bench.cases.support.goodput import Load, measure
from fanjoin.bench.cases.support.load import ask, fullest_minute
from fanjoin.dispatch.concurrency import Nursery
from support import data
from support.journals import Notebook
from support.runs import now
from support.sampling import slow


class Served(FunctionModel):
    """Each call takes a second."""

    def __init__(self, **limits):
        super().__init__(self._reply, limits=Limits(**limits))
        self.asked, self.times = [], []

    async def _reply(self, request):
        self.asked.append(request.messages[-1].text)
        self.times.append(now())
        await asyncio.sleep(1)
        yield "ok"


async def ask_thrice(run, question):
    return [await run.ask(question) for _ in range(3)]


@pytest.mark.parametrize(
    "options",
    [
        {"is_burst": True},
        {"is_burst": True, "scarce": "tool rpm"},
        *(slow({"scarce": each, "times": 10}) for each in ("rpm", "tpm", "tool concurrency")),
        *(slow({"planner": each}) for each in PLANNERS if each != "TreeOfThoughts"),
        slow({"scarce": "concurrency"}),
        slow({"tenants": 1000}),
    ],
    ids=lambda options: " ".join(map(str, options.values())),
)
async def test_nearly_as_many_runs_finish_as_the_quota_allows(options):
    finished, wasted, fullest = await measure(Load(capacity=40, **options))
    assert (finished >= 0.9, wasted < 0.1, fullest <= 1) == (True, True, True)


@pytest.mark.slow
@pytest.mark.parametrize(("setting", "limit"), [("tpm", 900_000), ("concurrency", 50)])
async def test_a_batch_fills_the_quota_and_hardly_slows_the_chat_before_it(setting, limit):
    rows = [row for row in data.public("azure_llm_trace/conv.jsonl.gz") if row["t"] < 400]
    alone, mixed = [await priorities.measure(rows, setting, limit, has_batch=each) for each in (False, True)]
    assert (mixed.p95 <= 1.25 * alone.p95, mixed.used >= 0.95, mixed.fullest <= 1) == (True, True, True)


@pytest.mark.parametrize("limits", [{"concurrency": 2}, {"rpm": 60, "burst": 1}], ids=["concurrency", "rpm"])
@pytest.mark.parametrize("is_nested", [False, True], ids=["plain", "nested"])
async def test_an_urgent_run_waits_one_call_s_time_for_each_call(limits, is_nested):
    async def delegate(run, question):
        return await run.call("inner", {"question": question})

    inner = as_tool(ask_thrice, name="inner", description="Asks.")
    kernel = Kernel(delegate if is_nested else ask_thrice, model=Served(**limits), tools=[inner])
    async with Nursery() as nursery:
        for _ in range(40):
            nursery.spawn(kernel.run("batch"))
        await asyncio.sleep(5.3)
        result = await kernel.run("chat", priority=1)
    assert (result.status, result.seconds <= 6.01, result.trace["priority"]) == ("finished", True, 1)


async def test_an_urgent_run_goes_first_at_a_tool_s_quota():
    @tool(effect="read", limits=Limits(concurrency=1))
    async def look(n: int) -> None:
        await asyncio.sleep(1)

    async def planner(run, question):
        await run.call("look", {"n": 0})

    kernel = Kernel(planner, model=Served(), tools=[look])
    async with Nursery() as nursery:
        for _ in range(100):
            nursery.spawn(kernel.run("batch"))
        await asyncio.sleep(2.5)
        assert (await kernel.run("chat", priority=1)).seconds == pytest.approx(1.5)


async def test_an_urgent_run_takes_the_place_of_the_last_in_a_full_kernel_s_queue():
    kernel = Kernel(ask, model=(model := Served()), max_runs=1, max_queued=2)
    batch = asyncio.gather(*(kernel.run(each) for each in "abc"), return_exceptions=True)
    await asyncio.sleep(0.5)
    await kernel.run("chat", priority=1)
    assert (isinstance((await batch)[2], Overloaded), model.asked) == (True, ["a", "chat", "b"])


async def test_tenants_share_evenly_however_many_runs_each_has():
    kernel = Kernel(ask_thrice, model=(model := Served(concurrency=2)))
    runs = [kernel.run(name, tenant=name) for name in ["large"] * 50 + ["small"] * 10]
    results = await asyncio.gather(*runs)
    assert 18 <= Counter(model.asked[:40])["small"] <= 22
    assert results[-1].trace["tenant"] == "small"


async def test_a_small_run_passes_a_large_one_that_began_earlier():
    async def planner(run, question):
        return await asyncio.gather(*(run.ask(f"{question} {n}") for n in range(int(question))))

    kernel = Kernel(planner, model=Served(concurrency=2), budget=Budget(model_calls=None))
    async with Nursery() as nursery:
        nursery.spawn(kernel.run("200"))
        await asyncio.sleep(5.5)
        assert (await kernel.run("2")).seconds < 3


async def test_waiting_for_a_run_s_own_quota_holds_no_place_in_the_model_s():
    own, kernel = Limits(rpm=2), Kernel(ask, model=(model := Served(concurrency=1)))
    held = asyncio.gather(*(kernel.run("held", limits=own) for _ in range(5)))
    await asyncio.sleep(5)
    assert (await kernel.run("free")).seconds == pytest.approx(1)
    assert {each.status for each in await held} == {"finished"}
    pairs = zip(model.asked, model.times, strict=True)
    assert fullest_minute((time, 1) for name, time in pairs if name == "held") == 2


async def test_a_resumed_run_keeps_its_priority_and_tenant_unless_it_is_given_others():
    @tool(approval=True)
    async def send() -> None: ...

    async def planner(run, question):
        await run.call("send")

    kernel = Kernel(planner, model=Served(), tools=[send], journal=Notebook())
    run_id = (await kernel.run("?", priority=3, tenant="acme")).run_id
    kept, changed = (await kernel.resume(run_id)).trace, (await kernel.resume(run_id, priority=-1)).trace
    assert [(each["priority"], each["tenant"]) for each in (kept, changed)] == [(3, "acme"), (-1, "acme")]


@pytest.mark.slow
async def test_memory_does_not_grow_with_the_tenants_and_priorities_ever_seen():
    async def reply(request):
        yield "ok"

    kernel, counts = Kernel(ask, model=FunctionModel(reply, limits=Limits(concurrency=2)), max_runs=4), []
    for start in (0, 1000):
        await asyncio.gather(
            *(kernel.run("?", tenant=f"t{n}", priority=n % 2 * n) for n in range(start, start + 1000))
        )
        await asyncio.sleep(1)
        gc.collect()
        counts.append(len(gc.get_objects()))
    assert counts[1] - counts[0] < 200


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"priority": "high"}, "priority must be a whole number"),
        ({"priority": math.inf}, "priority must be a whole number"),
        ({"tenant": 7}, "tenant must be"),
        ({"limits": {"rpm": 1}}, "limits must be"),
    ],
    ids=["text", "infinite", "tenant", "limits"],
)
async def test_a_bad_option_is_named(options, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        await Kernel(Compiler(), model=Served()).run("?", **options)
