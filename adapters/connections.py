"""HTTP connections that survive constant cancellation.

httpx's own pool can leak a slot when a request is cancelled, and its cost grows with the square of
its size. So each request leases a client with a single connection. One whose request did not end
cleanly is closed, not used again.
"""

import asyncio
import os
import ssl
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from functools import cache

import httpx

from fanjoin.dispatch.crew import shielded

_ONE_CONNECTION = httpx.Limits(max_connections=1, keepalive_expiry=60)
_CONNECT_SECONDS = 10

# How a kept-alive connection fails if the server closed it just as the request went out.
_STALE = (httpx.RemoteProtocolError, httpx.ReadError, httpx.WriteError)


class Connections:
    def __init__(self, *, client: httpx.AsyncClient | None, timeout: float, use_proxies: bool = True) -> None:
        """With the caller's own `client`, every request goes through that, and it is never closed."""
        self._given, self._use_proxies = client, use_proxies
        self._timeout = httpx.Timeout(timeout, connect=min(timeout, _CONNECT_SECONDS))
        self._idle: list[httpx.AsyncClient] = []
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
            self._loop, self._idle = loop, []  # a connection belongs to the loop that opened it
        idle, response = self._idle, None
        client = self._given or (idle.pop() if idle else None)
        try:
            if client is not None:
                try:
                    response = await self._send(client, url, headers, body)
                except _STALE:
                    await self._discard(client)
            if client is None or response is None:
                client = self._given or self._new_client()
                response = await self._send(client, url, headers, body)
            yield response
        finally:
            if response is not None and response.is_closed and idle is self._idle and client is not None:
                idle += [] if client is self._given else [client]
            else:
                await shielded(self._discard(client, response))

    async def aclose(self) -> None:
        """Close the idle connections. Those in use are closed as their requests end."""
        idle, self._idle = self._idle, []
        if self._loop is asyncio.get_running_loop():
            for client in idle:
                await client.aclose()

    async def _send(
        self, client: httpx.AsyncClient, url: httpx.URL, headers: Mapping[str, str], body: bytes
    ) -> httpx.Response:
        request = client.build_request("POST", url, headers=headers, content=body, timeout=self._timeout)
        return await client.send(request, stream=True)

    def _new_client(self) -> httpx.AsyncClient:
        verify = _ssl_context(os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR"))
        return httpx.AsyncClient(verify=verify, limits=_ONE_CONNECTION, trust_env=self._use_proxies)

    async def _discard(
        self, client: httpx.AsyncClient | None, response: httpx.Response | None = None
    ) -> None:
        if response is not None:
            await response.aclose()
        if client is not None and client is not self._given:
            await client.aclose()


@cache
def _ssl_context(*_environment: str | None) -> ssl.SSLContext:
    return httpx.create_ssl_context()  # takes some 30 ms, so all clients share it
