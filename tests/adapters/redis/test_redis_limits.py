"""A shared quota. Two `RedisLimits` of one name are as far apart as two processes."""

import asyncio
import json
import math
import random
import sys
import time
from contextlib import suppress

import pytest
from redis import Redis

from fanjoin import Budget, Compiler, Kernel, Throttled, ToolContext, tool
from fanjoin.adapters import RedisLimits, Usage
from fanjoin.adapters.redis import connection, quota_client
from fanjoin.bench.cases import shared_quota
from fanjoin.bench.cases.support.load import ask
from fanjoin.dispatch.faults import Fault, Refused
from fanjoin.dispatch.limits.caller import Caller
from fanjoin.dispatch.limits.permit import Permit
from support import real_time
from support.command import execute
from support.models import Scripted
from support.runs import now, run_plan, solve
from support.servers import DURABLE, redis_server

KEY = "fanjoin:quota:q"


class Fleet:
    def __init__(self, server):
        self.server, self.redis = server, Redis.from_url(server.url)

    def __call__(self, **settings):
        return RedisLimits(self.server.url, "q", **settings)

    def state(self):
        return json.loads(self.redis.hget(KEY, "state"))

    def held(self):
        return sum(member["held"] for member in self.state()["members"].values())

    def skip(self, seconds):
        """Move the quota's clock on."""
        script = """local state = cjson.decode(redis.call('HGET', KEYS[1], 'state'))
            state.real = state.real - ARGV[1]
            redis.call('HSET', KEYS[1], 'state', cjson.encode(state))"""
        self.redis.eval(script, 1, KEY, seconds)


@pytest.fixture
def fleet(request):
    with redis_server(*getattr(request, "param", ())) as server:
        yield (fleet := Fleet(server))
        # Or each that holds a slot would call the stopped server for ever, and delay the exit by a second.
        for client in list(quota_client._clients):
            client.release(math.inf)
            client.flush()
        fleet.redis.close()


def permit(limits, tokens=0, seconds=600):
    return Permit(limits, Caller(deadline=now() + seconds), lambda: {"tpm": tokens})


async def taken(limits, tokens=0, seconds=600):
    await asyncio.wait_for((held := permit(limits, tokens, seconds)).acquire(), 20)
    return held


async def is_spare(limits, tokens=0):
    spare = await (held := permit(limits, tokens)).acquire(only_if_spare=True)
    held.release()
    return spare


async def until(condition):
    async with asyncio.timeout(20):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.01)


async def use(fleet, limits, reserved=0, used=None):
    held = await taken(limits, reserved)
    held.settle({"tpm": reserved if used is None else used})
    held.release()
    await until(lambda: not fleet.held())


@real_time
async def test_tools_share_places_and_all_come_back(fleet, shop):
    tools = [tool(shop.wait, limits=fleet(concurrency=3)) for _ in range(3)]
    kernels = [
        Kernel(Compiler(), model=Scripted(f"1. wait(each({[0.05] * 8}))\n2. finish(0)"), tools=[each])
        for each in tools
    ]
    results = await asyncio.gather(*(kernel.run("?") for kernel in kernels))
    assert ({result.tasks[0].state for result in results}, shop.most_working) == ({"done"}, 3)
    await until(lambda: not fleet.held())


@real_time
async def test_a_waiter_shows_as_queued_and_its_process_is_not_passed(fleet):
    busy, other = fleet(concurrency=1), fleet(concurrency=1)
    first = await taken(busy)
    waiting = asyncio.create_task(taken(other))
    await until(lambda: any("wants" in member for member in fleet.state()["members"].values()))
    backlog = asyncio.create_task(taken(busy))
    await until(lambda: busy.stats().queued == 1)
    assert (other.stats().in_flight, other.stats().queued, other.stats().admitted) == (0, 1, 0)
    first.release()
    second = await waiting
    assert not backlog.done()
    second.release()
    (await backlog).release()


@real_time
async def test_runs_still_take_turns_while_redis_is_what_they_wait_for(fleet):
    other, model = fleet(concurrency=20), Scripted("ok", limits=fleet(concurrency=20))
    held, kernel = [await taken(other) for _ in range(20)], Kernel(ask, model=model)
    large = asyncio.create_task(kernel.run("?", planner=lambda run, _: run.map(ask, map(str, range(30)))))
    await until(lambda: model.limits.stats().queued == 30)
    small = asyncio.create_task(kernel.run("small"))
    await until(lambda: model.limits.stats().queued == 31)
    for each in held:
        each.release()
    await asyncio.gather(small, large)
    assert [each.messages[-1].text for each in model.requests].index("small") <= 3


@real_time
async def test_the_minute_is_shared_and_passes_on_the_server_s_clock(fleet):
    for _ in range(3):
        await use(fleet, fleet(rpm=3, burst=9))
    fleet.skip(50)
    assert not await is_spare(fleet(rpm=3, burst=9))
    fleet.skip(11)
    assert await is_spare(fleet(rpm=3, burst=9))


@real_time
async def test_the_pace_is_shared(fleet):
    await use(fleet, fleet(rpm=6, burst=1))
    assert not await is_spare(fleet(rpm=6, burst=1))
    fleet.skip(10)
    assert await is_spare(fleet(rpm=6, burst=1))


@real_time
async def test_unused_tokens_come_back_and_an_overrun_is_paid_for(fleet):
    model = Scripted(["ok", Usage(input_tokens=10, output_tokens=1)], limits=fleet(tpm=6000))
    await solve(ask, model, question="x" * 20_000)
    await use(fleet, fleet(tpm=6000), 5900, used=15_000)
    for spare in (False, True):
        fleet.skip(62)
        assert await is_spare(fleet(tpm=6000), 2500) == spare


@real_time
async def test_a_postponed_request_counts_from_then(fleet):
    held = await taken(fleet(rpm=1))
    fleet.skip(30)
    held.postpone()
    held.release()
    await until(lambda: not fleet.held())
    fleet.skip(45)
    assert not await is_spare(fleet(rpm=1, burst=9))


@real_time
@pytest.mark.parametrize(("seconds", "stands_aside"), [(600, False), (25, True)])
async def test_nobody_passes_a_large_request_unless_it_cannot_make_its_deadline(fleet, seconds, stands_aside):
    await use(fleet, fleet(tpm=6000), 3000)
    fleet.skip(15)
    large, members = fleet(tpm=6000), len(fleet.state()["members"])
    waiting = asyncio.create_task(permit(large, 5000, seconds).acquire())
    await until(lambda: len(fleet.state()["members"]) > members)
    if stands_aside:
        await until(
            lambda: not any("wants" in quota_client for quota_client in fleet.state()["members"].values())
        )
    assert (await is_spare(fleet(tpm=6000), 10), waiting.done()) == (stands_aside, False)
    waiting.cancel()


@real_time
async def test_cancelled_waiters_leak_no_place_and_are_charged_nothing(fleet):
    quotas, started = [fleet(concurrency=2, rpm=100_000) for _ in range(3)], []

    async def call(limits):
        held = permit(limits)
        with suppress(TimeoutError):
            async with asyncio.timeout(random.uniform(0, 0.004)):
                await held.acquire()
                started.append(held)
                await asyncio.sleep(0.001)
        held.release()

    for _ in range(80):
        await asyncio.gather(*map(call, quotas * 2))
    await use(fleet, quotas[0])
    await until(lambda: (fleet.held(), fleet.state()["meters"]["rpm"]["logged"]) == (0, len(started) + 1))
    assert {(each.stats().in_flight, each.stats().queued) for each in quotas} == {(0, 0)}


@real_time
async def test_nesting_cannot_deadlock_on_a_single_shared_place(fleet):
    async def nest(quota):
        @tool(limits=quota)
        async def dig(depth: int, ctx: ToolContext):
            await ctx.run.ask("?")
            return await ctx.run.map(lambda run, _: run.call(dig, {"depth": depth - 1}), "ab") if depth else 0

        kernel = Kernel(lambda run, _: run.call(dig, {"depth": 2}), model=Scripted("ok", limits=quota))
        return (await kernel.run("?", budget=Budget(seconds=20))).answer

    assert await asyncio.gather(*(nest(fleet(concurrency=1)) for _ in range(2))) == [[[0, 0], [0, 0]]] * 2
    await until(lambda: not fleet.held())


@real_time
async def test_a_pause_stops_every_process(fleet):
    await solve(ask, Scripted([Throttled(retry_after=100)], limits=fleet()), budget=Budget(seconds=50))
    await until(lambda: fleet.state()["paused"] > 0)
    hasty = await solve(ask, Scripted("ok", limits=(other := fleet())), budget=Budget(seconds=50))
    assert ("past the deadline" in hasty.reason, 50 < other.stats().paused_seconds <= 100) == (True, True)
    fleet.skip(100)
    await use(fleet, fleet())


@pytest.mark.slow
@real_time
async def test_a_live_process_renews_its_places_even_if_its_loop_is_blocked(fleet):
    held = await taken(fleet(concurrency=1, lease_seconds=1))
    time.sleep(1.3)  # noqa: ASYNC251
    quota_client = next(iter(fleet.state()["members"].values()))
    assert (quota_client["expires"] > 1.3, await is_spare(fleet(concurrency=1))) == (True, False)
    held.release()


@pytest.mark.slow
@real_time
async def test_a_process_that_exits_gives_its_places_back_at_once(fleet):
    script = f"""
import asyncio, sys, fanjoin
from {RedisLimits.__module__} import RedisLimits
assert "redis" not in sys.modules
call = fanjoin.tool(asyncio.sleep, limits=RedisLimits({fleet.server.url!r}, "q", concurrency=1))
async def nothing(request):
    yield ""
model = fanjoin.adapters.FunctionModel(nothing)
kernel = fanjoin.Kernel(lambda run, _: run.call(call, {{"delay": 0}}), model=model)
print(asyncio.run(kernel.run("?")).status)"""
    assert (await execute(sys.executable, "-c", script), fleet.held()) == ((0, "finished\n", ""), 0)


@pytest.mark.slow
@real_time
async def test_while_redis_is_down_nothing_starts_and_the_cause_is_named(fleet, monkeypatch):
    monkeypatch.setattr(connection, "OUTAGE_SECONDS", 0.3)
    model = Scripted("ok", limits=fleet(rpm=600))
    fleet.server.kill()
    result = await solve(ask, model)
    assert (result.status, "cannot be reached" in result.reason, model.requests) == ("failed", True, [])
    attempts, kernel = model.limits._quota._client._serial, Kernel(ask, model=model)
    assert {result.status for result in await asyncio.gather(*map(kernel.run, "?" * 200))} == {"failed"}
    assert model.limits._quota._client._serial - attempts < 100
    fleet.server.start()
    assert (await solve(ask, model)).answer == "ok"


@real_time
@pytest.mark.parametrize("fleet", [DURABLE], indirect=True)
async def test_a_durable_redis_can_restart_under_a_quota(fleet):
    limits = fleet(rpm=2, burst=2)
    await use(fleet, limits)
    fleet.server.kill()
    held, _ = await asyncio.gather(taken(limits), asyncio.to_thread(fleet.server.start))
    held.release()
    assert not await is_spare(fleet(rpm=2, burst=2))


@real_time
@pytest.mark.parametrize("snapshot", [False, True])
async def test_a_quota_whose_counts_were_lost_closes_for_a_minute(fleet, snapshot):
    limits = fleet(rpm=600)
    await use(fleet, limits)
    if snapshot:
        fleet.redis.save()
    await use(fleet, limits)
    fleet.server.kill()
    fleet.server.start()
    fleet.redis.close()
    for each in (limits, fleet(rpm=600)):
        with pytest.raises(Refused, match="lost the shared quota's counts"):
            await taken(each, seconds=30)
    fleet.skip(61)
    await use(fleet, limits)


@real_time
async def test_places_and_a_pause_are_declared_again_after_a_loss(fleet):
    held = await taken(fleet(concurrency=1, lease_seconds=0.6))
    held.failed(Fault("throttled", 100))
    await until(lambda: fleet.state()["paused"] > 0)
    fleet.redis.flushall()
    await until(lambda: fleet.redis.exists(KEY) and fleet.held() == 1 and fleet.state()["paused"] > 50)
    held.release()


@real_time
async def test_a_raised_limit_reaches_a_call_that_waits_for_redis(fleet):
    held, limits = await taken(fleet(concurrency=1)), fleet(concurrency=1)
    waiting = asyncio.create_task(taken(limits))
    await until(lambda: len(fleet.state()["members"]) == 2)
    limits.update(concurrency=2)
    (await waiting).release()
    held.release()
    assert repr(limits) == f"RedisLimits('{fleet.server.url}', 'q', concurrency=2)"


async def test_a_virtual_clock_does_not_jump_while_redis_is_asked(fleet, shop):
    result = await run_plan("1. wait(each([10, 10, 10]))", [tool(shop.wait, limits=fleet(concurrency=1))])
    assert (result.status, round(result.seconds, -1)) == ("finished", 30)


@pytest.mark.parametrize("setting", [{"rpm": 0}, {"rps": 1}, {"lease_seconds": 0}, {"name": ""}])
def test_a_bad_setting_raises_at_construction(setting):
    with pytest.raises((TypeError, ValueError), match=next(iter(setting))):
        RedisLimits("redis://127.0.0.1", **{"name": "q", **setting})


@pytest.mark.alone
@pytest.mark.slow
def test_four_processes_keep_to_one_quota_and_a_killed_one_s_places_come_back(fleet):
    outcome = shared_quota.measure(fleet.server.url, seconds=8, lease=1.5)
    requests, tokens = (sum(amount for _, amount in outcome.charges(quota)) for quota in ("rpm", "tpm"))
    # Each has its burst, and then its pace. The lower bounds leave room for a loaded machine.
    assert 0.6 < requests / (shared_quota.RPM * (1 + outcome.seconds) / 60) <= 1
    assert 0.6 < tokens / (shared_quota.TPM * (10 + outcome.seconds) / 60) <= 1
    assert max(level for _, level in outcome.levels()) == shared_quota.PLACES
    assert outcome.full_again_after() < 4
