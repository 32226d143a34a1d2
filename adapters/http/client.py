"""Sending a model's requests: through the caller's own client, or straight to an httpx transport.

No httpx client of ours stands in between: for every request it would merge URLs and cookies, and log the URL
with any key in it.
"""

import asyncio
import os
import ssl
import sys
import urllib.request
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from functools import cache, partial
from typing import TYPE_CHECKING, NamedTuple

import httpx

from fanjoin.adapters.http.provider_errors import StaleConnection
from fanjoin.dispatch.concurrency import shielded

if TYPE_CHECKING:
    from httpx2 import AsyncClient as Httpx2Client

_LIMITS = httpx.Limits(max_connections=None, keepalive_expiry=60)
_TIMEOUTS = httpx.Timeout(None, connect=10)  # `Watchdog` times everything after connecting


class _SharedTransport:
    """A transport and its event loop. It is closed once it is retired and unused, or when that loop ends."""

    def __init__(self, transport: httpx.AsyncBaseTransport) -> None:
        self.transport, self.loop = transport, asyncio.get_running_loop()
        self.requests, self.is_retired = 0, False
        self.lifetime = _lifetime(transport)

    async def close_if_due(self) -> None:
        if self.is_retired and not self.requests:
            await shielded(self.lifetime.aclose())


async def _lifetime(transport: httpx.AsyncBaseTransport) -> AsyncGenerator[None, None]:
    """Asyncio closes a generator that is dropped or outlives its loop, so users need not close a model."""
    try:
        yield
    finally:
        await transport.aclose()


class OpenResponse(NamedTuple):
    """A response whose body is still to be read."""

    response: httpx.Response
    chunks: AsyncIterator[bytes]
    shared: _SharedTransport | None = None

    async def aclose(self) -> None:
        try:
            await self.response.aclose()
        finally:
            if self.shared is not None:
                self.shared.requests -= 1
                await self.shared.close_if_due()


class Client:
    """The sender of requests to one URL."""

    def __init__(
        self,
        url: httpx.URL,
        headers: Mapping[str, str],
        *,
        client: "httpx.AsyncClient | Httpx2Client | None",
        use_proxies: bool,
    ) -> None:
        """With the caller's own `client`, every request goes through that, and it is never closed."""
        self._url, self._client = url, client
        self._headers = httpx.Headers(headers)
        self._extensions = {"timeout": _TIMEOUTS.as_dict()}
        self._shared: _SharedTransport | None = None
        if client is not None:
            fork = sys.modules.get("httpx2", httpx)  # whoever has such a client has imported it
            if not isinstance(client, httpx.AsyncClient | fork.AsyncClient):
                raise TypeError(
                    f"client must be an AsyncClient of httpx or httpx2, not {type(client).__name__}"
                )
            return
        self._headers.setdefault("user-agent", "fanjoin")
        try:
            proxy = _proxy_for(url) if use_proxies else None
            tls = _ssl_context(os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR"))
            self._uses_socks = proxy is not None and proxy.url.scheme.startswith("socks")
            if self._uses_socks:
                httpx.AsyncHTTPTransport(verify=tls, proxy=proxy)  # raises without `httpx[socks]`
        except (OSError, ValueError, ImportError, httpx.InvalidURL) as error:
            raise ValueError(
                f"the environment's proxy or certificate settings are unusable: {type(error).__name__}"
            ) from None
        # The import takes 0.15 s. Only a program that makes a model should pay that, and no request.
        from fanjoin.adapters.http.aiohttp_transport import AiohttpTransport

        kind = httpx.AsyncHTTPTransport if self._uses_socks else AiohttpTransport  # aiohttp has no SOCKS
        self._new_transport = partial(kind, verify=tls, proxy=proxy, limits=_LIMITS)

    async def post(self, body: bytes, key_headers: Mapping[str, str]) -> OpenResponse:
        """Wait for the response's head. The response must then be closed."""
        headers = httpx.Headers({**key_headers, **self._headers}) if key_headers else self._headers
        if isinstance(self._client, httpx.AsyncClient):
            request = self._client.build_request(
                "POST", self._url, headers=headers, content=body, timeout=_TIMEOUTS
            )
            # A redirect would take a key in any header but `authorization` along to another host.
            response = await self._client.send(request, stream=True, follow_redirects=False)
            return OpenResponse(response, _shielded_chunks(response))
        if self._client is not None:
            from fanjoin.adapters.http import httpx2_client

            response = await httpx2_client.post(self._client, self._url, headers, body, _TIMEOUTS)
            return OpenResponse(response, response.aiter_bytes())

        request = httpx.Request("POST", self._url, headers=headers, content=body, extensions=self._extensions)
        shared = await self._shared_transport()
        shared.requests += 1
        try:
            response = await shared.transport.handle_async_request(request)
        except BaseException as error:
            shared.requests -= 1
            shared.is_retired |= isinstance(error, StaleConnection)  # its other idle ones may be dead too
            await shared.close_if_due()
            raise
        if self._uses_socks or "content-encoding" in response.headers:
            return OpenResponse(response, _shielded_chunks(response), shared)
        # With nothing to decode, `aiter_bytes` would only pass each chunk through two more generators.
        assert isinstance(response.stream, httpx.AsyncByteStream)
        return OpenResponse(response, aiter(response.stream), shared)

    async def aclose(self) -> None:
        """Close the connections, once the requests under way have ended. Later requests open new ones."""
        shared, self._shared = self._shared, None
        if shared is not None and shared.loop is asyncio.get_running_loop():
            shared.is_retired = True
            await shared.close_if_due()

    async def _shared_transport(self) -> _SharedTransport:
        shared = self._shared
        if shared is None or shared.is_retired or shared.loop is not asyncio.get_running_loop():
            shared = self._shared = _SharedTransport(self._new_transport())
            await anext(shared.lifetime)
        return shared


class _ShieldedStream(httpx.AsyncByteStream):
    """A response stream whose closing cannot be cancelled.

    httpx marks a response closed before closing it, so a cancellation there would leak its connection.
    """

    def __init__(self, stream: httpx.AsyncByteStream) -> None:
        self._stream = stream

    def __aiter__(self) -> AsyncIterator[bytes]:
        return aiter(self._stream)

    async def aclose(self) -> None:
        await shielded(self._stream.aclose())


def _shielded_chunks(response: httpx.Response) -> AsyncIterator[bytes]:
    if isinstance(response.stream, httpx.AsyncByteStream):
        response.stream = _ShieldedStream(response.stream)
    return response.aiter_bytes()


def _proxy_for(url: httpx.URL) -> httpx.Proxy | None:
    proxies = urllib.request.getproxies()
    proxy = proxies.get(url.scheme) or proxies.get("all")
    if not proxy or any(map(urllib.request.proxy_bypass, (url.host, url.netloc.decode()))):
        return None
    return httpx.Proxy(proxy if "://" in proxy else f"http://{proxy}")


@cache
def _ssl_context(*_environment: str | None) -> ssl.SSLContext:
    return httpx.create_ssl_context()  # takes some 30 ms, so all connections share it
