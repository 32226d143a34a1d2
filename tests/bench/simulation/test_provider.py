"""The simulated provider, in process and over HTTP."""

import asyncio
import re

import httpx
import pytest

from fanjoin import Budget, Kernel, ReAct
from fanjoin.adapters import OpenAIChat, ToolCall
from fanjoin.bench import Faults, Latency, ProviderQuota, SimulatedProvider
from fanjoin.bench.cases.support.load import ask, fullest_minute
from support import real_time
from support.runs import solve

INSTANT = Latency(first_token=0, tokens_per_second=1e9, refusal=0)


async def test_a_reply_takes_its_first_token_and_then_its_length():
    provider = SimulatedProvider(
        lambda _: "word" * 11, latency=Latency(first_token=2, sigma=0, tokens_per_second=5)
    )
    result = await solve(ask, provider.model(), question="x" * 40)
    assert (result.seconds, result.usage.input_tokens, result.usage.output_tokens) == (4, 10, 11)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("quota", "at_once", "after_ten_seconds"),
    [
        (ProviderQuota(concurrency=7), 7, 7),
        (ProviderQuota(rpm=120), 120, 0),
        (ProviderQuota(rpm=120, enforcement="bucket"), 120, 20),
        (ProviderQuota(rpm=120, enforcement="second"), 2, 2),
        (ProviderQuota(tpm=1000, accounting="openai"), 10, 0),
        (ProviderQuota(tpm=1000, accounting="anthropic"), 100, 0),
    ],
)
async def test_its_quota_refuses_what_is_over(quota, at_once, after_ten_seconds):
    provider = SimulatedProvider(lambda _: "ok", latency=Latency(sigma=0), quota=quota)

    async def served():  # a model each, so that no pause is shared
        runs = (
            Kernel(ask, model=provider.model(retries=0, max_tokens=100)).run("x" * 40) for _ in range(150)
        )
        results, _ = await asyncio.gather(asyncio.gather(*runs), asyncio.sleep(10))
        return sum(result.status == "finished" for result in results)

    assert [await served(), await served()] == [at_once, after_ten_seconds]


def test_the_fullest_minute_includes_both_its_ends():
    assert fullest_minute([(0, 1), (60, 2), (60.5, 1), (200, 2)]) == 3
    assert fullest_minute([(0, 5), (60, 2)]) == 7


@real_time
@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("throttle", "HTTP 429"),
        ("server_error", "HTTP 503"),
        ("stall", "timed out"),
        ("cut", "connection|cut"),
    ],
)
async def test_each_fault_shows_both_ways(fault, cause):
    provider = SimulatedProvider(lambda _: "word" * 9, latency=INSTANT, faults=Faults(**{fault: 1}))
    options = {"retries": 0, "timeout": 0.1 if fault == "stall" else 30}
    async with provider.serve() as url:
        for model in (provider.model(**options), OpenAIChat("m", base_url=url, **options)):
            async with Kernel(ask, model=model) as kernel:
                assert re.search(cause, (await kernel.run("?")).reason)


@real_time
async def test_tool_calls_usage_and_the_token_cap_are_the_same_both_ways(shop):
    def reply(request):
        if request.messages[-1].role == "tool":
            return " and ".join(message.text for message in request.messages[-2:])
        return [ToolCall("search", '{"query": "a"}'), ToolCall("search", '{"query": "b"}')]

    provider, outcomes = SimulatedProvider(reply, latency=INSTANT), []
    async with provider.serve() as url:
        for model in (provider.model(), OpenAIChat("m", base_url=url)):
            async with Kernel(ReAct(parallel=True), model=model, tools=[shop.search]) as kernel:
                result = await kernel.run("?")
                capped = await kernel.run("?", planner=ask, budget=Budget(tokens=8))
            outcomes.append((result.answer, result.usage, capped.status))
    assert outcomes[0] == outcomes[1]
    assert outcomes[0][::2] == ("<a> and <b>", "exhausted")


@real_time
async def test_it_answers_a_plain_client_that_does_not_stream():
    async with (
        SimulatedProvider(lambda _: "Hello there", latency=INSTANT).serve() as url,
        httpx.AsyncClient() as client,
    ):
        response = await client.post(
            f"{url}/chat/completions", json={"messages": [{"role": "user", "content": "Hi"}]}
        )
    assert response.json()["choices"][0]["message"]["content"] == "Hello there"
