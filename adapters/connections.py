"""HTTP connections that survive constant cancellation.

httpx's own pool can leak a slot when a request is cancelled, and its cost grows with the square of
its size. So each request leases a client with a single connection. One whose request did not end
cleanly is closed, not used again.
"""

import asyncio
import os
import ssl
from collections import deque
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from functools import cache

import httpx

from fanjoin.dispatch.crew import shielded

_IDLE_SECONDS = 60
_ONE_CONNECTION = httpx.Limits(max_connections=1, keepalive_expiry=_IDLE_SECONDS)
_CONNECT_SECONDS = 10

# How a kept-alive connection fails if the server closed it just as the request went out.
_STALE = (httpx.RemoteProtocolError, httpx.ReadError, httpx.WriteError)


class StaleConnection(httpx.TransportError):
    """The next request gets a new connection. It is the caller's to make, as it counts against the quota."""


class Connections:
    def __init__(self, *, client: httpx.AsyncClient | None, timeout: float, use_proxies: bool = True) -> None:
        """With the caller's own `client`, every request goes through that, and it is never closed."""
        self._given, self._use_proxies = client, use_proxies
        self._timeout = httpx.Timeout(timeout, connect=min(timeout, _CONNECT_SECONDS))
        self._idle: deque[tuple[float, httpx.AsyncClient]] = deque()
        self._fresh_owed = 0
        self._loop: asyncio.AbstractEventLoop | None = None
        if client is None:
            try:
                self._new_client()  # the first takes some 70 ms, which should not stall a running service
            except (OSError, ValueError, ImportError, httpx.InvalidURL) as error:
                raise ValueError(
                    f"the environment's proxy or certificate settings are unusable: {type(error).__name__}"
                ) from error

    @asynccontextmanager
    async def post(
        self, url: httpx.URL, headers: Mapping[str, str], body: bytes
    ) -> AsyncIterator[httpx.Response]:
        if self._loop is not (loop := asyncio.get_running_loop()):
            self._loop, self._idle = loop, deque()  # a connection belongs to the loop that opened it
        idle, response = self._idle, None
        while idle and idle[0][0] < loop.time() - _IDLE_SECONDS:
            await shielded(idle.popleft()[1].aclose())  # what a past peak opened
        was_kept = bool(idle) and not self._fresh_owed
        self._fresh_owed = max(self._fresh_owed - 1, 0)
        client = self._given or (idle.pop()[1] if was_kept else self._new_client())
        try:
            request = client.build_request("POST", url, headers=headers, content=body, timeout=self._timeout)
            try:
                response = await client.send(request, stream=True)
            except _STALE as error:
                if not was_kept:
                    raise
                self._fresh_owed += 1
                raise StaleConnection(str(error) or type(error).__name__) from error
            yield response
        finally:
            if response is None or not response.is_closed or idle is not self._idle:
                await shielded(self._discard(client, response))
            elif client is not self._given:
                idle.append((loop.time(), client))

    async def aclose(self) -> None:
        """Close the idle connections. Those in use are closed as their requests end."""
        idle, self._idle = self._idle, deque()
        if self._loop is asyncio.get_running_loop():
            for _, client in idle:
                await client.aclose()

    def _new_client(self) -> httpx.AsyncClient:
        verify = _ssl_context(os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR"))
        return httpx.AsyncClient(verify=verify, limits=_ONE_CONNECTION, trust_env=self._use_proxies)

    async def _discard(self, client: httpx.AsyncClient, response: httpx.Response | None) -> None:
        if response is not None:
            await response.aclose()
        if client is not self._given:
            await client.aclose()


@cache
def _ssl_context(*_environment: str | None) -> ssl.SSLContext:
    return httpx.create_ssl_context()  # takes some 30 ms, so all clients share it
