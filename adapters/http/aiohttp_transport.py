"""An httpx transport over aiohttp, which reads a stream for a third of the CPU time that httpx's own takes.

The httpx-aiohttp package is one too. But it loses what arrived just before a stream was cut, and it reports a
kept-alive connection that had died as a failure to connect.
"""

import asyncio
import base64
import io
import ssl
import weakref
from collections.abc import AsyncIterator
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

import aiohttp
import httpx
import yarl
from aiohttp.connector import Connection
from aiohttp.http import HttpProcessingError

from fanjoin.adapters.http.provider_errors import StaleConnection

_MAX_HEADER_BYTES = 100 * 1024  # as in httpx

_FAILURES = (aiohttp.ClientError, HttpProcessingError, OSError)


@dataclass(slots=True)
class _Socket:
    """The connection that a request was given, which aiohttp does not show if the request fails."""

    transport: asyncio.Transport | None = None
    was_kept_alive: bool = False
    body: aiohttp.StreamReader | None = None

    def abort(self) -> None:
        """aiohttp's own closing waits for the server: to take the rest of the request, and to end TLS."""
        if self.transport is not None:
            with suppress(AttributeError):  # asyncio's, if a TLS transport has been closed twice
                self.transport.abort()


_socket: ContextVar[_Socket] = ContextVar("socket")


class _Connector(aiohttp.TCPConnector):
    """aiohttp's pool of connections, which fills in each request's `_Socket`."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._latest: dict[object, _Socket] = {}
        """That of the latest request on each open connection."""

    async def connect(self, *args: Any, **kwargs: Any) -> Connection:
        connection, socket = await super().connect(*args, **kwargs), _socket.get()
        protocol = connection.protocol
        socket.transport, socket.was_kept_alive = connection.transport, protocol in self._latest
        if protocol is not None and protocol.closed is not None:
            if not socket.was_kept_alive:
                protocol.closed.add_done_callback(partial(self._forget, protocol))
            self._latest[protocol] = socket
        return connection

    def _forget(self, protocol: object, closed: asyncio.Future[None]) -> None:
        if not closed.cancelled():
            closed.exception()  # or asyncio would log a reset that the request has reported
        # After a malformed chunk, aiohttp closes the connection but would leave the body's reader waiting.
        if (body := self._latest.pop(protocol).body) is not None and not body.is_eof():
            body.set_exception(aiohttp.ClientPayloadError())

    def __del__(self, _warnings: Any = None) -> None:
        """aiohttp would log an error, but a model need not be closed."""


class AiohttpTransport(httpx.AsyncBaseTransport):
    """A transport for the running event loop. It sends requests whose bodies are bytes, just as they are."""

    def __init__(self, *, verify: ssl.SSLContext, proxy: httpx.Proxy | None, limits: httpx.Limits) -> None:
        self._connector = _Connector(
            ssl=verify,
            limit=limits.max_connections or 0,
            keepalive_timeout=limits.keepalive_expiry,
            resolver=aiohttp.ThreadedResolver(),  # the system's, even if aiodns is installed
        )
        self._session = aiohttp.ClientSession(
            connector=self._connector,
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=("accept-encoding",),
            auto_decompress=False,
            max_line_size=_MAX_HEADER_BYTES,
            max_field_size=_MAX_HEADER_BYTES,
        )
        weakref.finalize(self, self._session.detach)  # or it too would log an error
        self._proxy = None if proxy is None else yarl.URL(str(proxy.url))
        self._proxy_headers = {}
        if proxy is not None and proxy.raw_auth:
            pair = base64.b64encode(b":".join(proxy.raw_auth)).decode()
            self._proxy_headers["proxy-authorization"] = f"Basic {pair}"

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        is_tunnelled = request.url.scheme == "https"  # then the proxy's credentials must not reach the server
        headers = [(name.decode(), text.decode()) for name, text in request.headers.raw]
        token = _socket.set(socket := _Socket())
        try:
            response = await self._session.request(
                request.method,
                yarl.URL(str(request.url), encoded=True),
                headers=headers if is_tunnelled else [*headers, *self._proxy_headers.items()],
                data=io.BytesIO(request.content),  # aiohttp warns of bytes that are over 1 MiB
                allow_redirects=False,
                proxy=self._proxy,
                proxy_headers=self._proxy_headers if is_tunnelled else None,
                timeout=aiohttp.ClientTimeout(connect=request.extensions["timeout"]["connect"]),
            )
        except BaseException as error:
            socket.abort()
            if isinstance(error, _FAILURES):
                raise _request_error(error, socket) from error
            raise
        finally:
            _socket.reset(token)
        socket.body = response.content
        return httpx.Response(response.status, headers=response.raw_headers, stream=_Body(response, socket))

    async def aclose(self) -> None:
        await self._connector.close()


class _Body(httpx.AsyncByteStream):
    """A response's body. Closing it never waits, so no cancellation can interrupt that."""

    def __init__(self, response: aiohttp.ClientResponse, socket: _Socket) -> None:
        self._response, self._content, self._socket = response, response.content, socket

    def __aiter__(self) -> AsyncIterator[bytes]:
        return self

    async def __anext__(self) -> bytes:
        try:
            chunk = await self._content.readany()
        except (*_FAILURES, RuntimeError) as error:  # the last, if the connection is closed already
            if not (chunk := self._unread_before(error)):
                raise httpx.ReadError("the server did not send the whole body") from error
        if not chunk:
            raise StopAsyncIteration
        return chunk

    async def aclose(self) -> None:
        if self._response.connection is not None:  # aiohttp takes it back when the body's end arrives
            self._socket.abort()
        self._response.close()

    def _unread_before(self, error: Exception) -> bytes:
        """aiohttp raises as soon as a stream is cut, even if it still holds bytes that came before."""
        self._content.set_exception(None)  # type: ignore[arg-type]
        unread = self._content.read_nowait()
        self._content.set_exception(error)
        return unread


def _request_error(error: BaseException, socket: _Socket) -> httpx.TransportError:
    """Some of aiohttp's messages quote the URL, which may hold a key, so only their cause is kept."""
    if isinstance(error, aiohttp.ClientHttpProxyError):
        return httpx.ProxyError(f"{error.status} {error.message}")
    if isinstance(error, aiohttp.ClientResponseError):
        return httpx.RemoteProtocolError(error.message)
    if isinstance(error, aiohttp.ServerDisconnectedError):
        said = "the server disconnected without a response"
    else:
        said = str(error.__cause__ or error)
    if socket.transport is None:
        return httpx.ConnectTimeout("") if isinstance(error, TimeoutError) else httpx.ConnectError(said)
    return StaleConnection(said) if socket.was_kept_alive else httpx.ReadError(said)
