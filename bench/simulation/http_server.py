"""As much of HTTP/1.1 as a stand-in for a provider needs, on loopback."""

import asyncio
import json
import ssl
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping
from contextlib import AbstractAsyncContextManager, aclosing, asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from fanjoin.dispatch.concurrency import Nursery


@dataclass(frozen=True)
class HttpRequest:
    """A request, with its body parsed as JSON."""

    target: str
    headers: dict[str, str]
    json: Any
    connection: int
    """Counts the server's connections from 1."""


@dataclass(frozen=True)
class HttpResponse:
    """A response, whole or streamed."""

    body: bytes | AsyncGenerator[bytes, None]
    """A generator is sent as it yields, and is closed if the client leaves."""
    status: int = 200
    headers: Mapping[str, str] = field(default_factory=lambda: {"content-type": "text/event-stream"})


Handler = Callable[[HttpRequest], AbstractAsyncContextManager[HttpResponse]]
"""The block lasts until the response has been sent, or the client has left."""


@asynccontextmanager
async def serve(handler: Handler, *, tls: ssl.SSLContext | None = None) -> AsyncIterator[str]:
    """Give the server's URL. If the handler or a body raises `ConnectionError`, the connection is cut."""
    connections = 0

    def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        nonlocal connections
        connections += 1
        if nursery.stopping:
            writer.close()
        else:
            nursery.spawn(_serve_connection(handler, reader, writer, connections)).add_done_callback(
                lambda _: writer.close()
            )

    async with (
        await asyncio.start_server(accept, "127.0.0.1", 0, backlog=4096, ssl=tls) as server,
        Nursery() as nursery,
    ):
        yield f"http{'s' if tls else ''}://127.0.0.1:{server.sockets[0].getsockname()[1]}"


async def _serve_connection(
    handler: Handler, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, connection: int
) -> None:
    async with Nursery() as nursery:  # reading goes on during a response, to notice a client that leaves
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
                headers = {name.lower(): value for name, _, value in (line.partition(": ") for line in lines)}
                body = await reader.readexactly(int(headers.get("content-length", 0)))
                request = HttpRequest(first.split()[1], headers, json.loads(body or "null"), connection)
                nursery.spawn(_respond(handler, request, writer))


async def _respond(handler: Handler, request: HttpRequest, writer: asyncio.StreamWriter) -> None:
    try:
        async with handler(request) as response:
            await _send(response, writer)
    except Exception as error:
        writer.close()
        if not isinstance(error, ConnectionError):
            asyncio.get_running_loop().call_exception_handler(
                {"message": "handler failed", "exception": error}
            )


async def _send(response: HttpResponse, writer: asyncio.StreamWriter) -> None:
    lines = [f"HTTP/1.1 {response.status} ", *map(": ".join, response.headers.items())]
    if isinstance(response.body, bytes):
        writer.write(_head(*lines, f"content-length: {len(response.body)}") + response.body)
        return
    writer.write(_head(*lines, "transfer-encoding: chunked"))
    async with aclosing(response.body) as chunks:
        async for chunk in chunks:
            writer.write(b"%x\r\n%b\r\n" % (len(chunk), chunk))
            await writer.drain()
    writer.write(b"0\r\n\r\n")


def _head(*lines: str) -> bytes:
    return "\r\n".join([*lines, "", ""]).encode()
