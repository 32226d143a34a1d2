import asyncio
import ssl
from contextlib import nullcontext

import pytest
import trustme

from fanjoin import Kernel, Limits, Message
from fanjoin.adapters import OpenAIChat
from fanjoin.bench.cases.sockets import open_files
from fanjoin.bench.simulation.http_server import HttpResponse, serve
from fanjoin.kernel.models.model import Request
from support import real_time
from support.provider import event, provider, refuses, says

pytestmark = real_time


def hang_up(_):
    raise ConnectionError


def kernel_at(url, retries=0, **options):
    return Kernel(
        lambda run, question: run.ask(question),
        model=OpenAIChat("m", base_url=url, retries=retries, **options),
    )


async def test_a_connection_is_used_again_until_the_kernel_closes():
    async with provider("ok") as (url, requests), kernel_at(url) as kernel:
        await kernel.run("1")
        await kernel.run("2")
        await kernel.aclose()
        assert (await kernel.run("3")).answer == "ok"
    assert [request.connection for request in requests] == [1, 1, 2]


async def test_a_kept_connection_that_dies_before_any_byte_is_replaced_at_once():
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


async def test_cancelling_at_any_step_of_a_request_returns_and_leaks_no_socket():
    async def silence():
        await asyncio.Event().wait()
        yield b""

    async with provider(lambda _: HttpResponse(silence())) as (url, requests), kernel_at(url) as kernel:
        before = open_files()
        for steps in range(70):
            run = asyncio.create_task(kernel.run("?"))
            for _ in range(steps):
                await asyncio.sleep(0)
            run.cancel()
            assert (await asyncio.wait([run], timeout=20))[0], f"a cancellation after {steps} steps was lost"
        for _ in range(200):  # the server, in this same process, closes its ends a moment later
            await asyncio.sleep(0.01 if open_files() > before else 0)
        assert (open_files(), len(requests) > 10) == (before, True)


async def test_the_request_that_replaces_a_dead_connection_counts_against_the_quota():
    async with (
        provider("one", hang_up, "two") as (url, requests),
        kernel_at(url, limits=(limits := Limits())) as kernel,
    ):
        for _ in range(2):
            await kernel.run("?")
    assert limits.stats().admitted == len(requests) == 3


async def test_a_server_s_errors_are_retried_or_not_by_their_kind():
    script = (
        refuses(429, "slow down", **{"retry-after-ms": "10"}),
        refuses(503, "busy", **{"retry-after-ms": "10"}),
        "ok",
        refuses(401, "no"),
    )
    async with provider(*script) as (url, requests), kernel_at(url, retries=1) as kernel:
        assert [(await kernel.run("?")).status for _ in range(2)] == ["finished", "failed"]
    assert len(requests) == 4


async def test_a_proxy_from_the_environment_is_used(monkeypatch):
    async with provider("from the proxy") as (proxy, requests), provider("direct") as (url, _):
        monkeypatch.setenv("http_proxy", proxy.removesuffix("/v1"))
        async with kernel_at(url) as kernel:
            assert (await kernel.run("?")).answer == "direct"
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name)
        async with kernel_at(url) as kernel:
            assert (await kernel.run("?")).answer == "from the proxy"
    assert requests[0].target == f"{url}/chat/completions"


async def test_a_certificate_authority_from_the_environment_is_trusted(monkeypatch, tmp_path):
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    async with serve(lambda _: nullcontext(says("ok")), tls=context) as url:
        async with kernel_at(url) as kernel:
            assert "CERTIFICATE_VERIFY_FAILED" in (await kernel.run("?")).reason
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
        async with kernel_at(url) as kernel:
            assert (await kernel.run("?")).answer == "ok"
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "missing.pem"))
    with pytest.raises(ValueError, match="certificate settings are unusable"):
        kernel_at(url)


async def test_a_request_cancelled_at_any_turn_of_the_loop_does_not_block_the_next():
    async with provider("Hi.") as (url, _):
        model = OpenAIChat("m", base_url=url)

        async def read():
            return [part async for part in model.stream(Request(messages=(Message("user", "?"),)))]

        for turns in range(40):
            assert "Hi." in await asyncio.wait_for(read(), 20)
            reading = asyncio.create_task(read())
            for _ in range(turns):
                await asyncio.sleep(0)
            reading.cancel()
            await asyncio.wait([reading])
        await model.aclose()
