"""Whatever a server does on the wire, a model fares as it does through a plain httpx client."""

import asyncio
import gzip
import socket
import zlib
from contextlib import asynccontextmanager, nullcontext

import httpx
import pytest

from fanjoin import Message, ModelError
from fanjoin.adapters import OpenAIChat
from fanjoin.adapters.http import client
from fanjoin.kernel.models.model import Request
from support import real_time
from support.provider import DONE, event, provider
from support.wires import CLOSE, RESET, certified, listening, writing

pytestmark = real_time

TEXT, END = event({"content": "a"}), event(finish="stop") + DONE
CHUNKED = b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n"
BROKE, STALLED = ("transient", "the connection broke"), ("transient", "the reply stalled")


def chunk(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


def whole(body, *headers, status=200):
    return b"\r\n".join([b"HTTP/1.1 %d X" % status, *headers, b"content-length: %d" % len(body), b"", body])


async def outcome(url, question="?", pause=0.0, **options):
    """The text that came, and the kind and words of the failure if there was one."""
    model, text = OpenAIChat("m", base_url=url, **{"timeout": 20, **options}), ""
    try:
        async for part in model.stream(Request(messages=(Message("user", question),))):
            if isinstance(part, str):
                text += part
            elif not text:
                await asyncio.sleep(pause)
    except ModelError as error:
        return text, (error.fault.kind, error.reason.split(": ")[1].split(",")[0])
    finally:
        await model.aclose()
    return text, None


@asynccontextmanager
async def plain_client():
    async with httpx.AsyncClient(verify=client._ssl_context(None, None), trust_env=False) as made:
        yield made


WIRES = {
    "whole": ([whole(TEXT + END)], "a", None),
    "ended by closing": ([b"HTTP/1.0 200 OK\r\n\r\n", TEXT, END, CLOSE], "a", None),
    "early hints": ([b"HTTP/1.1 103 Early Hints\r\n\r\n", whole(TEXT + END)], "a", None),
    "odd headers": ([whole(TEXT + END, b"x: \xff", b"x: " + b"y" * 30_000, b"set-cookie: ;=")], "a", None),
    "gzip": ([whole(gzip.compress(TEXT + END), b"content-encoding: gzip")], "a", None),
    "deflate": ([whole(zlib.compress(TEXT + END), b"Content-Encoding: deflate")], "a", None),
    "not gzip": ([whole(TEXT + END, b"content-encoding: gzip")], "", BROKE),
    "a compressed refusal": (
        [whole(gzip.compress(b"insufficient_quota"), b"content-encoding: gzip", status=429)],
        "",
        ("unavailable", "HTTP 429"),
    ),
    "a refusal that is cut": ([whole(b"busy", status=429)[:-1], CLOSE], "", ("throttled", "HTTP 429")),
    "a redirect": (
        [whole(b"", b"location: /moved", status=307)],
        "",
        ("unavailable", "HTTP 307 (check the base URL)"),
    ),
    "closed at once": ([CLOSE], "", BROKE),
    "reset at once": ([RESET], "", BROKE),
    "not HTTP": ([b"SSH-2.0\r\n\r\n"], "", BROKE),
    "closed in the head": ([CHUNKED[:20], CLOSE], "", BROKE),
    "closed in the body": ([CHUNKED + chunk(TEXT), CLOSE], "a", BROKE),
    "reset in the body": ([CHUNKED + chunk(TEXT), RESET], "a", BROKE),
    "shorter than it said": ([whole(TEXT + END)[: -len(END)], CLOSE], "a", BROKE),
    "closed after the reply": ([CHUNKED + chunk(TEXT + END), CLOSE], "a", None),
    "a malformed chunk": ([CHUNKED + chunk(TEXT), b"HTTP/1.1 500 X\r\n"], "a", BROKE),
}


@pytest.mark.parametrize("wire", WIRES)
@pytest.mark.parametrize("through", [nullcontext, plain_client], ids=["ours", "httpx"])
async def test_what_a_server_writes_decides_the_text_and_the_kind_of_failure(through, wire):
    steps, *expected = WIRES[wire]
    async with listening(writing(*steps)) as address, through() as own:
        assert list(await outcome(f"http://{address}", client=own)) == expected


@pytest.mark.parametrize("wire", ["closed in the body", "a malformed chunk"])
async def test_a_reader_that_lags_gets_what_came_before_the_failure(wire):
    async with listening(writing(*WIRES[wire][0])) as address:
        assert await outcome(f"http://{address}", pause=0.03) == ("a", BROKE)


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["http", "https"])
async def test_a_reader_that_lags_loses_nothing_of_a_long_reply_though_the_server_has_closed(
    scheme, monkeypatch, tmp_path
):
    tls = certified(tmp_path / "ca.pem") if scheme == "https" else None
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem") if tls else "")
    for count in (3_000, 8_000, 20_000):  # on either side of what aiohttp buffers
        async with listening(
            writing(CHUNKED, chunk(TEXT) * count + chunk(END) + chunk(b""), CLOSE), tls
        ) as at:
            assert await outcome(f"{scheme}://{at}", pause=0.3) == ("a" * count, None)


@pytest.mark.parametrize("steps", [[], [CHUNKED]], ids=["before the head", "in the body"])
async def test_a_silent_server_times_out(steps):
    async with listening(writing(*steps)) as address:
        assert await outcome(f"http://{address}", timeout=0.02) == ("", STALLED)


async def test_a_connection_that_is_refused_or_never_completed_is_a_failure_to_connect(monkeypatch):
    failure = ("", ("transient", "cannot connect (check the base URL)"))
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        assert await outcome(f"http://127.0.0.1:{unused.getsockname()[1]}") == failure
    monkeypatch.setattr(client, "_TIMEOUTS", httpx.Timeout(None, connect=0.02))
    async with listening(lambda reader, _: reader.read()) as address:  # it never answers the TLS greeting
        assert await outcome(f"https://{address}") == failure


async def test_a_request_of_megabytes_arrives_whole_and_with_no_header_added():
    question = "é" * 1_000_000
    async with provider("ok") as (url, requests):
        assert await outcome(f"{url}?v=a%2Fb", question, api_key="key") == ("ok", None)
    (request,) = requests
    assert request.json["messages"][0]["content"] == question
    assert request.target == "/v1/chat/completions?v=a%2Fb"
    assert set(request.headers) == {
        *("host", "accept", "user-agent", "authorization", "content-type", "content-length")
    }
