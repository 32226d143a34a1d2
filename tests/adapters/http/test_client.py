import asyncio
import gc
import sys
from contextlib import nullcontext

import httpx
import pytest

from fanjoin import Kernel, Limits, Message
from fanjoin.adapters import OpenAIChat
from fanjoin.bench.cases.sockets import open_files
from fanjoin.bench.simulation.http_server import HttpResponse, serve
from fanjoin.kernel.models.model import Request
from support import real_time
from support.command import execute
from support.provider import DONE, event, provider, refuses, says
from support.wires import certified, listening, socks5, tunnelling

pytestmark = real_time


def hang_up(_):
    raise ConnectionError


def kernel_at(url, retries=0, **options):
    return Kernel(
        lambda run, question: run.ask(question),
        model=OpenAIChat("m", base_url=url, retries=retries, **options),
    )


async def answer_from(url, **options):
    async with kernel_at(url, **options) as kernel:
        result = await kernel.run("?")
    return result.answer or result.reason


@pytest.fixture
def use_proxy(monkeypatch):
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name)
    return monkeypatch.setenv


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


async def test_one_dead_connection_has_the_other_idle_ones_replaced_too():
    def respond(request):
        return hang_up(request) if len(requests) > 3 and request.connection <= 3 else "ok"

    async with provider(respond) as (url, requests), kernel_at(url) as kernel:
        await asyncio.gather(*(kernel.run("?") for _ in range(3)))
        assert (await kernel.run("?")).answer == "ok"
    assert [request.connection > 3 for request in requests] == [False] * 4 + [True]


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


@pytest.mark.parametrize("scheme", ["http", pytest.param("https", marks=pytest.mark.slow)])
async def test_cancelling_at_any_step_of_a_request_returns_and_leaks_no_socket(scheme, monkeypatch, tmp_path):
    requests, tls = [], None
    if scheme == "https":
        tls = certified(tmp_path / "ca.pem")
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))

    async def silence(request):
        requests.append(request)
        await asyncio.Event().wait()
        yield b""

    async with (
        serve(lambda request: nullcontext(HttpResponse(silence(request))), tls=tls) as url,
        kernel_at(url) as kernel,
    ):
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


async def test_a_proxy_gets_its_password_with_a_plain_request(use_proxy):
    async with provider("from the proxy") as (proxy, requests), provider("direct") as (url, _):
        use_proxy("http_proxy", proxy.removesuffix("/v1").replace("http://", "ada:p%40ss@"))
        assert await answer_from(url) == "from the proxy"
    assert requests[0].headers["proxy-authorization"] == "Basic YWRhOnBAc3M="


@pytest.mark.parametrize("scheme", ["http", "https"])
async def test_a_tunnel_keeps_the_proxy_s_password_and_the_server_s_key_apart(scheme, use_proxy, tmp_path):
    tls, heads, requests = certified(tmp_path / "ca.pem"), [], []
    async with (
        serve(lambda request: nullcontext(requests.append(request) or says("ok")), tls=tls) as url,
        listening(tunnelling(heads), tls if scheme == "https" else None) as proxy,
    ):
        use_proxy("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
        use_proxy("https_proxy", f"{scheme}://ada:p%40ss@{proxy}")
        async with kernel_at(url, api_key="sk-secret") as kernel:
            assert [(await kernel.run("?")).answer for _ in range(2)] == ["ok", "ok"]
    (head,) = heads
    assert head.startswith(f"CONNECT {url.removeprefix('https://')} ")
    assert ("Basic YWRhOnBAc3M=" in head, "sk-secret" in head) == (True, False)
    assert not any("proxy-authorization" in request.headers for request in requests)


async def test_a_proxy_s_refusal_is_reported_without_its_password(use_proxy):
    async with provider(refuses(407, "no")) as (proxy, _), provider("direct") as (url, _):
        use_proxy("https_proxy", proxy.removesuffix("/v1").replace("//", "//ada:hunter2@"))
        reason = await answer_from(url.replace("http:", "https:"))
    assert ("the connection broke: 407" in reason, "hunter2" in reason) == (True, False)


async def test_a_socks_proxy_is_used(use_proxy):
    pytest.importorskip("socksio")
    ports = []
    async with provider("ok") as (url, _), listening(socks5(ports)) as proxy:
        use_proxy("all_proxy", f"socks5://{proxy}")
        assert (await answer_from(url), ports) == ("ok", [httpx.URL(url).port])


@pytest.mark.parametrize("scheme", ["ftp", "socks5"])
def test_a_proxy_that_cannot_be_used_is_refused_when_the_model_is_made(scheme, use_proxy, monkeypatch):
    monkeypatch.setitem(sys.modules, "socksio", None)
    use_proxy("http_proxy", f"{scheme}://127.0.0.1:1")
    with pytest.raises(ValueError, match="proxy or certificate settings are unusable"):
        kernel_at("http://127.0.0.1:1")


async def test_a_trusted_certificate_for_another_host_is_refused(monkeypatch, tmp_path):
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    async with serve(
        lambda _: nullcontext(says("ok")), tls=certified(tmp_path / "ca.pem", "other.test")
    ) as url:
        assert "mismatch" in await answer_from(url)


async def test_a_certificate_authority_from_the_environment_is_trusted(monkeypatch, tmp_path):
    async with serve(lambda _: nullcontext(says("ok")), tls=certified(tmp_path / "ca.pem")) as url:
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


async def test_the_caller_s_client_carries_every_request_and_stays_open():
    async with provider("ok") as (url, requests), httpx.AsyncClient(headers={"x-team": "a"}) as client:
        assert [await answer_from(url, client=client) for _ in range(2)] == ["ok", "ok"]
        assert not client.is_closed
    assert [(each.headers["x-team"], each.connection) for each in requests] == [("a", 1), ("a", 1)]


async def test_closing_a_model_lets_a_request_under_way_finish():
    begun, closed = asyncio.Event(), asyncio.Event()

    async def reply():
        begun.set()
        await closed.wait()
        yield event({"content": "ok"}, "stop") + DONE

    async with provider(HttpResponse(reply())) as (url, _):
        model = OpenAIChat("m", base_url=url, retries=0)
        run = asyncio.create_task(Kernel(lambda run, question: run.ask(question), model=model).run("?"))
        await begun.wait()
        await model.aclose()
        closed.set()
        assert (await run).answer == "ok"


async def test_a_model_that_is_never_closed_serves_one_event_loop_after_another(caplog):
    async with provider("ok") as (url, requests):
        kernel = kernel_at(url)
        for _ in range(3):
            assert (await asyncio.to_thread(asyncio.run, kernel.run("?"))).answer == "ok"
        del kernel
        gc.collect(1)
    assert ([request.connection for request in requests], caplog.messages) == ([1, 2, 3], [])


NEVER_CLOSES = """
import asyncio, gc, sys
from fanjoin import Kernel
from fanjoin.adapters import OpenAIChat

def new_kernel():
    return Kernel(lambda run, question: run.ask(question), model=OpenAIChat("m", base_url=sys.argv[1]))

async def ask(kernel=None):
    print((await (kernel or new_kernel()).run("?")).answer)

async def ask_and_drop():
    for _ in range(2):
        await ask()
        gc.collect()

kernel = new_kernel()
"""


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["http", "https"])
@pytest.mark.parametrize(
    ("ending", "warnings"),
    [
        ("asyncio.run(ask(kernel)); asyncio.run(ask(kernel))", "error"),
        ("asyncio.run(ask_and_drop())", "error"),
        # asyncio itself has a warning, hidden by default, for a loop that is not shut down.
        (
            "for _ in 'ab': asyncio.new_event_loop().run_until_complete(ask(kernel))",
            "ignore::ResourceWarning",
        ),
    ],
    ids=["kept", "dropped", "loops left open"],
)
async def test_a_program_that_never_closes_its_model_ends_in_silence(
    ending, warnings, scheme, monkeypatch, tmp_path
):
    tls = certified(tmp_path / "ca.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    async with serve(lambda _: nullcontext(says("ok")), tls=tls if scheme == "https" else None) as url:
        outcome = await execute(sys.executable, "-W", warnings, "-c", NEVER_CLOSES + ending, url)
    assert outcome == (0, "ok\nok\n", "")
