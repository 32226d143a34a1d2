import asyncio
from itertools import chain, repeat

import pytest

from fanjoin import Budget, Kernel, Limits, ModelError, ToolContext, tool
from fanjoin.bench.cases import hedging
from fanjoin.bench.cases.support.load import ask
from fanjoin.dispatch.faults import Fault
from support.models import Scripted
from support.runs import nothing_left_running, solve

USUAL = [[1, "usual"]] * 20


async def after_twenty_usual_calls(*replies, budget=None, **options):
    model = Scripted(*USUAL, *replies, **{"hedge": True} | options)
    for _ in USUAL:
        await solve(ask, model)
    result = await solve(ask, model, budget=budget)
    return result.answer, round(result.seconds, 1), len(model.requests) - len(USUAL)


@pytest.mark.parametrize(
    ("first", "second", "outcome"),
    [
        ([50, "first"], [1, "second"], ("second", 2, 2)),
        ([3, "fir", 1, "st"], [2.5, "second"], ("first", 4, 2)),
        ([0.5, "fir", 50, "st"], [1, "second"], ("first", 50.5, 1)),
        ([3, "first"], [OSError()], ("first", 3, 2)),
        ([2, ModelError("refused", fault=Fault("final"))], [999], (None, 2, 2)),
        ([1.5, OSError()], [1, "second"], ("second", 2, 2)),
        ([1.5, OSError()], [1, OSError()], (None, 2, 2)),
    ],
    ids=[
        "the hedge wins",
        "the hedge loses",
        "only the first token counts",
        "it fails",
        "a verdict ends the race",
        "it rescues",
        "both fail",
    ],
)
async def test_a_late_first_token_is_raced(first, second, outcome):
    assert await after_twenty_usual_calls(first, second) == outcome


@pytest.mark.parametrize(
    "options",
    [
        {"hedge": False},
        {"hedge": 0.01},
        {"limits": Limits(concurrency=1)},
        {"limits": Limits(rpm=30, burst=1)},
        {"budget": Budget(tokens=99_999)},
    ],
    ids=["not asked for", "share used up", "no place", "no rate", "token budget"],
)
async def test_a_hedge_needs_leave_a_share_and_spare_quota(options):
    assert (await after_twenty_usual_calls([50, "first"], "second", **options))[::2] == ("first", 1)


async def test_cancelling_stops_both_tries():
    assert await after_twenty_usual_calls([50, "late"], budget=Budget(seconds=5)) == (None, 5, 2)


@pytest.mark.slow
async def test_hedges_stay_within_their_share_even_if_every_call_is_slower_than_the_last():
    model = Scripted(*([n / 10, "ok"] for n in range(1, 400)), hedge=0.05)
    for _ in range(200):
        await solve(ask, model)
    assert 205 <= len(model.requests) <= 210


@pytest.mark.slow
async def test_hedging_cuts_a_long_tail():
    samples = [0.5 + n / 1000 for n in range(97)] + [20] * 3
    (plain, _), (hedged, extra) = [
        await hedging.measure(samples, hedge=each, calls=1500) for each in (False, True)
    ]
    assert (plain[98] > 19, hedged[98] < 2, extra <= 0.1) == (True, True, True)


async def test_a_slow_read_is_raced_under_one_key_and_the_loser_cleans_up():
    times, keys, tidied = chain(repeat(1, 20), [50, 1]), [], []

    @tool(effect="read", hedge=True, limits=Limits(concurrency=2))
    async def fetch(ctx: ToolContext):
        keys.append(ctx.idempotency_key)
        try:
            await asyncio.sleep(seconds := next(times))
            return seconds
        finally:
            await asyncio.sleep(0)
            tidied.append(seconds)

    kernel = Kernel(
        lambda run, _: run.call("fetch"), model=Scripted(), tools=[fetch], budget=Budget(tool_calls=1)
    )
    with nothing_left_running():
        *_, result = [await kernel.run("?") for _ in range(21)]
    assert (result.answer, round(result.seconds, 1), result.tasks[0].attempts) == (1, 2, 2)
    assert (tidied[-2:], keys[-1] == keys[-2], fetch.limits.stats().in_flight) == ([1, 50], True, 0)


@pytest.mark.parametrize(
    "options", [{"hedge": True}, {"hedge": True, "effect": "write"}, {"hedge": 2, "effect": "read"}]
)
def test_only_a_read_can_be_hedged(shop, options):
    with pytest.raises(ValueError, match="hedge"):
        tool(shop.search, **options)
