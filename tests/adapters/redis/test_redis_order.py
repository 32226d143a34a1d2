"""The order of service on a shared quota. Two `RedisLimits` of one name are as far apart as two processes."""

import asyncio
import json
from collections import Counter

import pytest
from redis import Redis

from fanjoin import Kernel
from fanjoin.adapters import FunctionModel, RedisLimits
from fanjoin.bench.cases.support.load import ask
from fanjoin.dispatch.concurrency import Nursery
from support import real_time
from support.servers import redis_server

pytestmark = real_time


class Provider:
    """Three processes share one slot. A call ends only when the test says, once all have asked Redis."""

    def __init__(self, url, nursery):
        self._redis, self._nursery, self._calls = Redis.from_url(url), nursery, asyncio.Queue()
        self._limits = [RedisLimits(url, "q", concurrency=1) for _ in range(3)]
        self._kernels = [Kernel(ask, model=FunctionModel(self._reply, limits=each)) for each in self._limits]

    def ask(self, process, question, times=1, **options):
        for _ in range(times):
            self._nursery.spawn(self._kernels[process].run(question, **options))

    async def serve(self, count):
        served = []
        for _ in range(count):
            question, end = await self._calls.get()
            await self.settle()
            served.append(question)
            end.set()
        return served

    async def settle(self):
        for _ in range(2):  # a claim may be replaced once
            await asyncio.sleep(0.01)
            while not self._all_have_asked():
                await asyncio.sleep(0.005)

    def _all_have_asked(self):
        members = json.loads(self._redis.hget("fanjoin:quota:q", "state") or '{"members": {}}')["members"]
        return all(
            members.get(each._quota._client._id, {}).get("group") == json.dumps(claim.group)
            and "wants" in members[each._quota._client._id]
            for each in self._limits
            for claim in each._quota._client._pending[:1]
        )

    async def _reply(self, request):
        self._calls.put_nowait((request.messages[-1].text, end := asyncio.Event()))
        await end.wait()
        yield "ok"


@pytest.fixture
async def provider():
    with redis_server() as server:
        async with Nursery() as nursery:
            yield (provider := Provider(server.url, nursery))
        provider._redis.close()
        for each in provider._limits:
            each._quota._client.flush()


@pytest.mark.parametrize("process", [0, 1, 2], ids=["at work", "waiting", "idle"])
async def test_an_urgent_call_is_next_whichever_process_has_it(provider, process):
    provider.ask(0, "first")
    await asyncio.wait_for(provider._calls.put(await provider._calls.get()), 20)
    provider.ask(0, "batch", 3)
    provider.ask(1, "batch", 3)
    await provider.settle()
    provider.ask(process, "urgent", priority=1)
    assert await asyncio.wait_for(provider.serve(8), 20) == ["first", "urgent", *["batch"] * 6]


@pytest.mark.slow
@pytest.mark.parametrize("process", [0, 2], ids=["beside it", "on its own"])
async def test_a_tenant_in_one_process_gets_as_much_as_one_in_many(provider, process):
    for each in {0, 1, 2} - ({process} if process else set()):
        provider.ask(each, "wide", 40, tenant="wide")
    provider.ask(process, "narrow", 40, tenant="narrow")
    assert 22 <= Counter(await asyncio.wait_for(provider.serve(60), 60))["narrow"] <= 38
