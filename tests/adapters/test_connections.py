import asyncio

from fanjoin import Kernel
from fanjoin.adapters import OpenAIChat
from fanjoin.bench.http_server import HttpResponse
from support import real_time
from support.provider import event, provider

pytestmark = real_time


def kernel_at(url):
    return Kernel(lambda run, question: run.ask(question), model=OpenAIChat("m", base_url=url))


async def test_a_connection_is_used_again_until_the_kernel_closes():
    async with provider("ok") as (url, requests), kernel_at(url) as kernel:
        await kernel.run("1")
        await kernel.run("2")
        await kernel.aclose()
        assert (await kernel.run("3")).answer == "ok"
    assert [request.connection for request in requests] == [1, 1, 2]


async def test_a_kept_connection_that_dies_before_any_byte_is_replaced_at_once():
    def hang_up(_):
        raise ConnectionError

    async with provider("one", hang_up, "two") as (url, requests), kernel_at(url) as kernel:
        assert [(await kernel.run("?")).answer for _ in range(2)] == ["one", "two"]
    assert [request.connection for request in requests] == [1, 1, 2]


async def test_cancelled_runs_close_their_streams_and_leak_no_connection():
    opened, closed = asyncio.Semaphore(0), asyncio.Semaphore(0)

    async def endless():
        try:
            yield event({"content": "a"})
            opened.release()
            await asyncio.Event().wait()
        finally:
            closed.release()

    def respond(request):
        return "ok" if request.json["messages"][0]["content"] == "last" else HttpResponse(endless())

    async with provider(respond) as (url, _), kernel_at(url) as kernel, asyncio.timeout(60):
        for _ in range(8):
            runs = [asyncio.create_task(kernel.run("?")) for _ in range(20)]
            for _ in runs:
                await opened.acquire()
            for run in runs:
                run.cancel()
            await asyncio.wait(runs)
            for _ in runs:
                await closed.acquire()
        assert (await kernel.run("last")).answer == "ok"
