"""HTTP connections to one endpoint that survive constant cancellation.

httpx's own pool can leak a slot when a request is cancelled, and its cost grows with the square of
its size. So each request leases a transport with a single connection. One whose request did not end
cleanly is closed, not used again. No client stands in between: for every request it would merge
URLs and cookies, and log the URL with any key in it.
"""

import asyncio
import os
import ssl
import urllib.request
from collections import deque
from collections.abc import AsyncIterator, Mapping
from functools import cache
from typing import NamedTuple

import httpx

from fanjoin.dispatch.concurrency import shielded

_IDLE_SECONDS = 60
_ONE_CONNECTION = httpx.Limits(max_connections=1, keepalive_expiry=_IDLE_SECONDS)
_TIMEOUTS = httpx.Timeout(None, connect=10)  # `Watchdog` times everything after connecting

# How a kept-alive connection fails if the server closed it just as the request went out.
_STALE = (httpx.RemoteProtocolError, httpx.ReadError, httpx.WriteError)

_Idle = deque[tuple[float, httpx.AsyncHTTPTransport]]


class StaleConnection(httpx.TransportError):
    """The failure of a kept-alive connection that the server had closed.

    The next request gets a new connection. Retrying is left to the caller, as it counts against the quota.
    """


class Lease(NamedTuple):
    """A response, with the connection that it occupies and the pool to return that to."""

    response: httpx.Response
    transport: httpx.AsyncHTTPTransport | None
    pool: _Idle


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


class Connections:
    """A pool of single-connection transports to one URL."""

    def __init__(
        self,
        url: httpx.URL,
        headers: Mapping[str, str],
        *,
        client: httpx.AsyncClient | None,
        use_proxies: bool,
    ) -> None:
        """With the caller's own `client`, every request goes through that, and it is never closed."""
        self._url, self._client = url, client
        self._headers = httpx.Headers(headers)
        self._extensions = {"timeout": _TIMEOUTS.as_dict()}
        self._idle: _Idle = deque()
        self._fresh_needed = 0
        self._loop: asyncio.AbstractEventLoop | None = None
        if client is None:
            self._headers.setdefault("user-agent", "fanjoin")
            try:
                self._proxy = _proxy_for(url) if use_proxies else None
                self._tls = _ssl_context(os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR"))
                self._new_transport()  # the first takes some 40 ms, which should not stall a running service
            except (OSError, ValueError, ImportError, httpx.InvalidURL) as error:
                raise ValueError(
                    f"the environment's proxy or certificate settings are unusable: {type(error).__name__}"
                ) from None

    async def post(self, body: bytes) -> Lease:
        """Wait for the response's head. The lease must then be given to `release`."""
        lease = await self._send(body)
        if isinstance(stream := lease.response.stream, httpx.AsyncByteStream):
            lease.response.stream = _ShieldedStream(stream)
        return lease

    async def _send(self, body: bytes) -> Lease:
        if self._client is not None:
            request = self._client.build_request(
                "POST", self._url, headers=self._headers, content=body, timeout=_TIMEOUTS
            )
            # A redirect would take a key in any header but `authorization` along to another host.
            return Lease(
                await self._client.send(request, stream=True, follow_redirects=False), None, self._idle
            )

        if self._loop is not (loop := asyncio.get_running_loop()):
            self._loop, self._idle = loop, deque()  # a connection belongs to the loop that opened it
        idle = self._idle
        while idle and idle[0][0] < loop.time() - _IDLE_SECONDS:
            await shielded(idle.popleft()[1].aclose())  # idle for too long
        was_kept = bool(idle) and not self._fresh_needed
        self._fresh_needed = max(self._fresh_needed - 1, 0)
        transport = idle.pop()[1] if was_kept else self._new_transport()
        request = httpx.Request(
            "POST", self._url, headers=self._headers, content=body, extensions=self._extensions
        )
        try:
            return Lease(await transport.handle_async_request(request), transport, idle)
        except BaseException as error:
            await shielded(transport.aclose())
            if not (was_kept and isinstance(error, _STALE)):
                raise
            self._fresh_needed += 1
            raise StaleConnection(str(error) or type(error).__name__) from error

    async def release(self, lease: Lease) -> None:
        if not lease.response.is_closed or lease.pool is not self._idle:
            await shielded(_discard(lease))
        elif lease.transport is not None:
            self._idle.append((asyncio.get_running_loop().time(), lease.transport))

    async def aclose(self) -> None:
        """Close the idle connections. Those in use are closed as their requests end."""
        idle, self._idle = self._idle, deque()
        if self._loop is asyncio.get_running_loop():
            for _, transport in idle:
                await transport.aclose()

    def _new_transport(self) -> httpx.AsyncHTTPTransport:
        return httpx.AsyncHTTPTransport(verify=self._tls, limits=_ONE_CONNECTION, proxy=self._proxy)


async def _discard(lease: Lease) -> None:
    await lease.response.aclose()
    if lease.transport is not None:
        await lease.transport.aclose()


def _proxy_for(url: httpx.URL) -> str | None:
    proxies = urllib.request.getproxies()
    proxy = proxies.get(url.scheme) or proxies.get("all")
    if not proxy or any(map(urllib.request.proxy_bypass, (url.host, url.netloc.decode()))):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


@cache
def _ssl_context(*_environment: str | None) -> ssl.SSLContext:
    return httpx.create_ssl_context()  # takes some 30 ms, so all connections share it
