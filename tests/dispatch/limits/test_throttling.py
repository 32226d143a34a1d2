"""Pauses, and finding a capacity that was not declared."""

import asyncio
from dataclasses import replace

import pytest

from fanjoin import Budget, Kernel, Limits, Throttled, ToolContext, tool
from fanjoin.bench import Latency, ProviderQuota, SimulatedProvider, in_virtual_time
from fanjoin.bench.cases import auto
from fanjoin.bench.cases.support.capped import Blip, used_after
from fanjoin.bench.cases.support.load import ask, saturate
from support.models import Scripted
from support.runs import run_plan, solve
from support.sampling import slow


async def test_a_retry_after_pauses_everyone_who_then_resume_one_by_one():
    limits = Limits()
    throttled = Kernel(ask, model=Scripted([Throttled(retry_after=10)], [9, "ok"], limits=limits))
    other = Kernel(ask, model=Scripted([9, "ok"], limits=limits))
    first = asyncio.create_task(throttled.run("?"))
    await asyncio.sleep(1)
    assert (limits.stats().paused_seconds, limits.stats().throttles) == (9, 1)
    resumed = sorted(
        result.seconds - 18 for result in await asyncio.gather(*(other.run("?") for _ in range(100)))
    )
    assert (await first).status == "finished"
    assert (resumed[0] >= 0, resumed[5] > 0.1, resumed[50] > 0.5, resumed[-1] < 2) == (True, True, True, True)


async def test_a_pause_that_outlasts_a_deadline_ends_those_runs_at_once():
    model = Scripted([1, Throttled(retry_after=100)], "ok", limits=Limits(concurrency=1))
    kernel = Kernel(ask, model=model, budget=Budget(seconds=30))
    *hopeless, patient = await asyncio.gather(
        kernel.run("?"), kernel.run("?"), kernel.run("?", budget=Budget(seconds=200))
    )
    assert [(result.status, result.seconds) for result in hopeless] == [("failed", 1)] * 2
    assert ("past the deadline" in hopeless[1].reason, patient.status, round(patient.seconds)) == (
        True,
        "finished",
        101,
    )


@pytest.mark.slow
@pytest.mark.parametrize("hint", [False, True])
@pytest.mark.parametrize(
    "quota",
    [
        ProviderQuota(concurrency=8),
        ProviderQuota(rpm=300, enforcement="second"),
        ProviderQuota(rpm=300, sends_limits=True),
        ProviderQuota(rpm=120, enforcement="second"),
        ProviderQuota(rpm=60, enforcement="second"),
        ProviderQuota(rpm=60),
    ],
    ids=["concurrency", "rate", "headers", "120 rpm", "60 rpm", "60 rpm by a window"],
)
def test_auto_follows_a_capacity_down_and_up(quota, hint):
    outcome = in_virtual_time(auto.measure(replace(quota, sends_retry_after=hint)))
    assert (outcome.used >= 0.85, outcome.throttled < 0.05, outcome.lost) == (True, True, 0), outcome


@pytest.mark.parametrize(
    ("seconds", "retry_after"), [slow(1, "none"), (5, "none"), slow(5, "second"), slow(30, "rest")]
)
@pytest.mark.parametrize(("kind", "cap"), [("at once", 4), ("second", 90), ("window", 90)])
async def test_auto_is_back_at_work_in_the_minute_after_a_blip(kind, cap, seconds, retry_after):
    blip = Blip(kind=kind, cap=cap, start=130, seconds=seconds, retry_after=retry_after)
    assert await used_after(blip) >= 0.8


@pytest.mark.slow
@pytest.mark.parametrize("start", [0, 10, 100])
async def test_a_blip_does_not_shut_a_wide_window(start):
    assert await used_after(Blip(kind="at once", cap=40, start=start, seconds=5)) >= 0.8


async def test_auto_raises_a_rate_that_holds_back_a_single_caller():
    provider = SimulatedProvider(
        lambda _: "ok",
        latency=Latency(first_token=0.2, sigma=0),
        quota=ProviderQuota(rpm=60, enforcement="second"),
    )
    kernel = Kernel(ask, model=provider.model(limits=(limits := Limits(concurrency="auto"))))
    await saturate(kernel, lambda: "?", clients=1, seconds=100)
    assert 45 <= limits.stats().rpm <= 75
    provider.quota.rpm = 120
    await saturate(kernel, lambda: "?", clients=1, seconds=100)
    assert limits.stats().rpm >= 100


async def test_stray_refusals_of_light_traffic_do_not_start_pacing():
    model = Scripted([Throttled()], [1, "ok"], [Throttled()], [1, "ok"], limits=Limits(concurrency="auto"))
    for _ in range(2):
        await Kernel(ask, model=model).run("?")
    assert (model.limits.stats().throttles, model.limits.stats().rpm) == (2, None)


async def test_auto_learns_limits_from_headers_but_never_lifts_a_declared_one():
    provider = SimulatedProvider(lambda _: "ok", quota=ProviderQuota(rpm=900, tpm=50_000, sends_limits=True))
    found, declared = Limits(concurrency="auto", rpm=100), Limits(concurrency=4)
    for limits in (found, declared):
        await Kernel(ask, model=provider.model(limits=limits)).run("?")
    assert [(limits.stats().rpm, limits.stats().tpm) for limits in (found, declared)] == [
        (100, 50_000),
        (None, None),
    ]


async def test_a_limit_from_a_header_cannot_lock_a_model_out():
    provider = SimulatedProvider(lambda _: "ok", quota=ProviderQuota(tpm=1000, sends_limits=True))
    kernel = Kernel(ask, model=provider.model(limits=(limits := Limits(concurrency="auto"))))
    await kernel.run("?")
    provider.quota.tpm = 9000
    assert ((await kernel.run("x" * 8000)).status, limits.stats().tpm) == ("finished", 9000)


async def test_a_tool_that_is_throttled_while_its_place_is_lent_leaves_auto_working():
    fates = iter([Throttled(), None])

    async def fetch():
        await asyncio.sleep(1)
        if fate := next(fates):
            raise fate

    @tool(effect="read", limits=Limits(concurrency="auto"))
    async def both(ctx: ToolContext):
        await asyncio.gather(ctx.run.ask("?"), fetch())

    assert (await solve(lambda run, _: run.call(both), Scripted([5, "ok"]))).status == "finished"


@pytest.mark.slow
def test_auto_finds_a_rate_cap_even_if_calls_are_slow():
    quota, slow = (
        ProviderQuota(rpm=300, enforcement="second"),
        Latency(first_token=30, sigma=0.2, tokens_per_chunk=99),
    )
    assert in_virtual_time(auto.measure(quota, phase=200, latency=slow, clients=200)).used >= 0.85


async def test_auto_grows_quickly_until_it_is_first_throttled_and_only_under_demand():
    limits = Limits(concurrency="auto")
    kernel = Kernel(ask, model=Scripted([1, "ok"], limits=limits))
    await saturate(kernel, lambda: "?", clients=1, seconds=100)
    assert limits.stats().concurrency == 8
    assert max(result.seconds for result in await asyncio.gather(*(kernel.run("?") for _ in range(200)))) == 5


async def test_one_stray_refusal_does_not_slow_the_next_fan_out():
    kernel = Kernel(ask, model=Scripted([Throttled()], [1, "ok"], limits=Limits(concurrency="auto")))
    await kernel.run("?")
    assert {
        round(result.seconds, 3) for result in await asyncio.gather(*(kernel.run("?") for _ in range(8)))
    } == {1}


@pytest.mark.slow
async def test_auto_comes_back_after_an_outage_in_which_everything_was_throttled():
    provider = SimulatedProvider(
        lambda _: "ok", latency=Latency(first_token=1, sigma=0), quota=ProviderQuota(concurrency=10)
    )
    kernel, loop = (
        Kernel(ask, model=provider.model(limits=Limits(concurrency="auto"))),
        asyncio.get_running_loop(),
    )
    began, calm = loop.time(), provider.faults
    loop.call_later(30, setattr, provider, "faults", replace(calm, throttle=1))
    loop.call_later(130, setattr, provider, "faults", calm)
    statuses = await saturate(kernel, lambda: "?", clients=20, seconds=220)
    late = [each for each in provider.log if each.status == 200 and 190 <= each.arrived - began < 220]
    assert (set(statuses), len(late) > 0.85 * 300) == ({"finished"}, True), len(late)


async def test_auto_works_for_a_tool_that_says_when_it_is_throttled(shop):
    @tool(effect="read", limits=Limits(concurrency="auto"))
    async def fetch(number: int):
        if shop.working >= 3:
            raise Throttled
        return await shop.wait(1)

    result = await run_plan(f"1. fetch(each({list(range(600))}))", [fetch])
    stats = fetch.limits.stats()
    assert (result.tasks[0].state, result.seconds < 200 / 0.85) == ("done", True)
    assert stats.throttles / stats.admitted < 0.05
