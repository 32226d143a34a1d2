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
        self._unfinished = 0
        self._limits = [RedisLimits(url, "q", concurrency=1) for _ in range(3)]
        self._kernels = [Kernel(ask, model=FunctionModel(self._reply, limits=each)) for each in self._limits]

    def ask(self, process, question, times=1, **options):
        self._unfinished += times
        for _ in range(times):
            self._nursery.spawn(self._kernels[process].run(question, **options))

    async def serve(self, count):
        served = []
        for _ in range(count):
            question, end = await self._calls.get()
            await self.settle()
            served.append(question)
            self._unfinished -= 1
            end.set()
        return served

    async def settle(self):
        async with asyncio.timeout(20):
            while not self._is_settled():  # noqa: ASYNC110
                await asyncio.sleep(0.002)

    def _is_settled(self):
        """Every call has arrived, and Redis knows of the most urgent one that waits in each process."""
        quotas = [each._quota for each in self._limits]
        if sum(sum(each.load()) for each in quotas) != self._unfinished:
            return False
        members = json.loads(self._redis.hget("fanjoin:quota:q", "state"))["members"]
        # The process that holds the slot asks for the next only when it lets go.
        for quota in [each for each in quotas if each.load()[1] and not each.load()[0]]:
            claims, member = list(quota._client._pending), members.get(quota._client._id, {})
            if not (claims and "wants" in member and member["group"] == json.dumps(claims[0].group)):
                return False
        return True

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
