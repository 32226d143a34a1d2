"""Requests and tokens per minute."""

import asyncio
from contextlib import suppress

import pytest
from hypothesis import strategies as st

from fanjoin import Budget, Kernel, Limits, ToolContext, tool
from fanjoin.adapters import FunctionModel, Usage
from fanjoin.bench import Faults, Latency, ProviderQuota, SimulatedProvider, in_virtual_time
from fanjoin.bench.cases import declared
from fanjoin.bench.cases.support.load import ask, fullest_minute
from fanjoin.dispatch.limits.caller import Caller
from fanjoin.dispatch.limits.permit import Permit
from support.runs import nothing_left_running, now, run_plan
from support.sampling import for_all, slow


class Metered(FunctionModel):
    """Notes when each request starts, and reports the usage that it is told to."""

    def __init__(self, usage=None, seconds=0, **options):
        super().__init__(self._reply, **options)
        self.usage, self.seconds, self.began, self.starts = usage, seconds, now(), []

    async def _reply(self, request):
        self.starts.append(round(now() - self.began, 2))
        await asyncio.sleep(self.seconds)
        yield "ok"
        if self.usage:
            yield self.usage


async def run_all(model, questions, seconds=None):
    kernel = Kernel(ask, model=model, budget=Budget(seconds=seconds))
    return await asyncio.gather(*map(kernel.run, questions))


def tokens(count):
    return "x" * (4 * count - 16)


@pytest.mark.parametrize(("burst", "together"), [(None, 10), (3, 3), (1, 1)])
async def test_a_burst_starts_together_and_the_rest_at_the_full_rate(burst, together):
    model = Metered(limits=Limits(rpm=120, burst=burst))
    await run_all(model, "?" * 14)
    assert model.starts == [0] * together + [n / 2 for n in range(1, 15 - together)]


@pytest.mark.slow
@pytest.mark.parametrize("burst", [None, 60, 500])
async def test_the_burst_is_not_on_top_of_the_first_minute(burst):
    model = Metered(limits=Limits(rpm=60, burst=burst))
    await run_all(model, "?" * 300)
    assert fullest_minute((start, 1) for start in model.starts) == 60
    assert model.starts[-1] < 300


async def test_tools_have_rates_too_and_can_share_a_model_s(shop):
    limits = Limits(rpm=60, burst=1)
    result = await run_plan("1. echo(each([1, 2, 3]))", [tool(shop.echo, limits=limits)])
    assert [item.started for item in result.tasks[0].items] == pytest.approx([0, 1, 2], abs=0.01)
    await run_all(model := Metered(limits=limits), "?")
    assert model.starts == [1]


async def test_an_overrun_is_paid_back_from_later_admissions():
    model = Metered(Usage(input_tokens=10, output_tokens=30_000), limits=Limits(tpm=10_000))
    for _ in range(2):
        await run_all(model, "?")
    assert 180 < model.starts[1] < 250


@pytest.mark.slow
@pytest.mark.parametrize("reply_tokens", [1000, 3900])
async def test_a_backlog_that_was_underestimated_still_averages_out(reply_tokens):
    model = Metered(Usage(input_tokens=10, output_tokens=reply_tokens), seconds=20, limits=Limits(tpm=20_000))
    await run_all(model, "?" * 700, seconds=1800)
    assert 0.9 < len(model.starts) * (10 + reply_tokens) / (30 * 20_000) <= 1.02


async def test_a_slow_guard_cannot_bunch_calls_beyond_the_rate():
    began, times = now(), []

    async def guard(args, context):
        await asyncio.sleep(3 if now() - began < 30 else 0)
        return True

    @tool(limits=Limits(rpm=60), guard=guard)
    async def note(number: int):
        times.append(now())

    await run_plan(f"1. note(each({list(range(200))}))", [note])
    assert (len(times), fullest_minute((time, 1) for time in times)) == (200, 60)


async def test_calls_that_the_budget_refuses_cost_no_quota(shop):
    echo = tool(shop.echo, limits=Limits(rpm=12))
    result = await run_plan(f"1. echo(each({list(range(100))}))", [echo], budget=Budget(tool_calls=2))
    assert (result.seconds, echo.limits.stats().admitted, "2 tool calls" in result.reason) == (0, 2, True)


@pytest.mark.parametrize("limits", [Limits(rpm=6), Limits(concurrency=1)], ids=repr)
async def test_getting_a_lent_place_back_neither_waits_for_the_rate_nor_times_out(limits):
    @tool(limits=limits, timeout=5)
    async def consult(ctx: ToolContext):
        await ctx.run.ask("?")
        await asyncio.sleep(3)

    kernel = Kernel(lambda run, _: run.call(consult), model=Metered(seconds=1))
    assert {result.status for result in await asyncio.gather(*map(kernel.run, "????"))} == {"finished"}


async def test_a_call_that_cannot_make_its_deadline_stands_aside():
    model = Metered(limits=Limits(tpm=10_000))
    await run_all(model, [tokens(2000)])
    large = asyncio.create_task(run_all(model, [tokens(9000)], seconds=50))
    await asyncio.sleep(12)
    assert [(await run_all(model, "?", seconds=30))[0].seconds, (await large)[0].status] == [0, "exhausted"]


async def test_what_was_reserved_but_not_used_is_given_back():
    model = Metered(Usage(input_tokens=10, output_tokens=1), limits=Limits(tpm=6000))
    await run_all(model, [tokens(4000)] * 5)
    assert model.starts[-1] < 1


async def test_openai_s_accounting_charges_the_cap_and_gives_nothing_back():
    starts = {}
    for accounting in ("openai", "anthropic", "strict"):
        provider = SimulatedProvider(lambda _: "ok")
        await run_all(
            provider.model(limits=Limits(tpm=6000), max_tokens=2000, accounting=accounting), "?" * 6
        )
        starts[accounting] = provider.log[-1].arrived - provider.log[0].arrived
    assert (starts["anthropic"] < 5, starts["openai"] > 60, starts["strict"] > 60) == (True, True, True)


@pytest.mark.parametrize(("faults", "billed"), [(Faults(server_error=1), 0), (Faults(cut=1), 4004)])
async def test_a_request_that_was_accepted_is_billed_even_if_nothing_came(faults, billed):
    model = SimulatedProvider(lambda _: "", faults=faults).model(retries=0)
    assert (await run_all(model, [tokens(4004)]))[0].usage.input_tokens == billed


@pytest.mark.parametrize(("cached", "waits"), [(0, True), (3990, False)])
async def test_anthropic_s_accounting_passes_over_cached_input(cached, waits):
    usage = Usage(input_tokens=4000, cached_tokens=cached, output_tokens=1)
    model = Metered(usage, limits=Limits(input_tpm=6000), accounting="anthropic")
    await run_all(model, [tokens(4000)] * 2)
    assert (model.starts[1] > 60) == waits


async def test_replies_can_have_a_limit_of_their_own_and_their_length_is_learnt():
    model = Metered(Usage(input_tokens=9000, output_tokens=1000), seconds=5, limits=Limits(output_tpm=10_000))
    await run_all(model, "?")
    await run_all(model, "?" * 40)
    assert fullest_minute((start, 1000) for start in model.starts) == 10_000


async def test_a_request_that_can_never_fit_is_refused_at_once_and_one_that_just_fits_is_not():
    model = Metered(limits=Limits(tpm=1000))
    fits, too_large = await run_all(model, [tokens(1000), tokens(1001)])
    assert (fits.status, too_large.status, too_large.seconds, too_large.usage.model_calls) == (
        "finished",
        "failed",
        0,
        0,
    )
    assert "1,001 tokens, and can never fit tpm=1,000" in too_large.reason


@pytest.mark.slow
async def test_small_requests_do_not_starve_a_large_one():
    kernel = Kernel(ask, model=Metered(limits=Limits(tpm=10_000)), budget=Budget(seconds=None))

    async def chatter():
        for _ in range(200):
            await kernel.run(tokens(100))

    *_, large = await asyncio.gather(*(chatter() for _ in range(5)), kernel.run(tokens(9000)))
    assert large.seconds < 65


async def test_a_cancelled_waiter_costs_nothing():
    model = Metered(limits=Limits(rpm=6, tpm=100_000))
    await run_all(model, "?" * 500, seconds=9)
    assert (model.limits.stats().queued, model.limits.stats().admitted) == (0, 1)
    await run_all(model, "?")
    assert model.starts == [0, 10]


async def test_limits_can_be_changed_while_calls_wait():
    model = Metered(seconds=100, limits=Limits(rpm=1))
    loop = asyncio.get_running_loop()
    loop.call_later(5, lambda: model.limits.update(rpm=600, concurrency=3))
    loop.call_later(9, lambda: model.limits.update(rpm=None, concurrency=4))
    loop.call_later(10, lambda: model.limits.update(concurrency=1))
    await run_all(model, "?" * 5)
    assert (model.starts, repr(model.limits)) == ([0, 5, 5, 9, 109], "Limits(concurrency=1)")


async def test_a_lowered_rate_still_counts_the_last_minute():
    model = Metered(limits=Limits(rpm=600))
    await run_all(model, "?" * 10)
    model.limits.update(rpm=10)
    await run_all(model, "?")
    assert model.starts[-1] > 60


async def test_stats_show_what_is_in_flight_queued_and_waited():
    model = Metered(seconds=10, limits=Limits(concurrency=2, rpm=600))
    running = asyncio.create_task(run_all(model, "?" * 5))
    await asyncio.sleep(1)
    during = model.limits.stats()
    await running
    after = model.limits.stats()
    assert (during.in_flight, during.queued, during.concurrency, during.rpm) == (2, 3, 2, 600)
    assert (after.in_flight, after.admitted, after.waits, after.wait_seconds) == (0, 5, 3, pytest.approx(40))


def test_a_quota_outlives_its_event_loop():
    limits = Limits(rpm=60, concurrency=1)

    async def use():
        return [result.status for result in await run_all(Metered(limits=limits), "?" * 3)]

    assert [run(use()) for run in (in_virtual_time, asyncio.run, asyncio.run, in_virtual_time)] == [
        ["finished"] * 3
    ] * 4


@pytest.mark.parametrize(
    "change", [{"rpm": 0}, {"tpm": "9"}, {"burst": -1}, {"concurrency": "Auto"}, {"rps": 1}]
)
def test_a_bad_change_raises_and_changes_nothing(change):
    limits = Limits(rpm=5)
    with pytest.raises((TypeError, ValueError), match=next(iter(change))):
        limits.update(**change)
    assert repr(limits) == "Limits(rpm=5)"


calls = st.lists(
    st.tuples(st.floats(0, 5), st.integers(5, 900), st.none() | st.floats(0, 30)), min_size=30, max_size=70
)


@for_all(
    calls,
    st.integers(1, 40),
    st.integers(1000, 9000),
    st.integers(1, 6),
    st.none() | st.integers(1, 50),
    st.integers(0, 99),
    examples=60,
)
def test_no_mix_of_calls_faults_hedges_and_cancellations_overruns_a_quota(
    calls, rpm, tpm, concurrency, burst, seed
):
    provider = SimulatedProvider(
        lambda _: "word" * 5,
        latency=Latency(sigma=1.5),
        quota=ProviderQuota(concurrency=concurrency),
        faults=Faults(server_error=0.1, stall=0.05, cut=0.1),
        seed=seed,
    )
    limits = Limits(rpm=rpm, tpm=tpm, concurrency=concurrency, burst=burst)
    kernel = Kernel(
        ask, model=provider.model(limits=limits, hedge=1, timeout=20), budget=Budget(seconds=None)
    )

    async def call(size, patience):
        with suppress(TimeoutError):
            await asyncio.wait_for(kernel.run("x" * 4 * size), patience)

    async def load():
        with nothing_left_running():
            async with asyncio.TaskGroup() as group:
                for gap, size, patience in calls:
                    await asyncio.sleep(gap)
                    group.create_task(call(size, patience))

    in_virtual_time(load())
    assert fullest_minute((each.arrived, 1) for each in provider.log) <= rpm
    assert fullest_minute((each.arrived, each.charged_at_once) for each in provider.log) <= tpm
    assert 429 not in {each.status for each in provider.log}
    assert (limits.stats().in_flight, limits.stats().queued, provider.serving) == (0, 0, 0)


@pytest.mark.slow
@pytest.mark.parametrize("accounting", ["openai", slow("anthropic")])
@pytest.mark.parametrize("tpm", [100_000, slow(1_000_000)])
def test_a_saturated_quota_is_used_but_not_overrun(accounting, tpm):
    outcome = in_virtual_time(declared.measure(declared.saturating, accounting, 100, tpm, 1024))
    assert (outcome.fullest <= 1, outcome.used >= 0.95, outcome.throttled, outcome.lost) == (True, True, 0, 0)


async def test_a_request_that_is_held_up_keeps_its_charge():
    limits = Limits(rpm=1)
    first, second = Permit(limits, Caller()), Permit(limits, Caller())
    await first.acquire()
    with first.held_up():
        await asyncio.sleep(150)
        assert not await second.acquire(only_if_spare=True)
    await asyncio.sleep(59)
    assert not await second.acquire(only_if_spare=True)
