"""Where an MCP server is: behind a command, at a URL, or in an object of the SDK's."""

import os
import shlex
import sys
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import httpx2
from anyio.streams.memory import MemoryObjectReceiveStream
from mcp import StdioServerParameters, stdio_client
from mcp.client.streamable_http import streamable_http_client
from mcp.server import MCPServer, Server

from fanjoin.kernel.errors import NotDelivered

_MAX_EVENT_BYTES = 64 * 2**20
_CONNECT_SECONDS = 10


class HTTPRefusal(NotDelivered, httpx2.RequestError):
    """An HTTP 401, 403 or 429, raised so that the status gets past the SDK, which would drop it.

    The kernel reads `response`, as it does for any tool's error.
    """

    def __init__(self, response: httpx2.Response) -> None:
        super().__init__(f"HTTP {response.status_code} {response.reason_phrase}")
        self.response = response


class Endpoint:
    """The way to reach an MCP server. This base class passes on an object of the SDK's."""

    can_reopen = False
    """Whether it serves more than one session. A caller's transport can be entered only once."""

    def __init__(self, server: Any) -> None:
        self._server = server

    def __str__(self) -> str:
        """Names it in errors, without the arguments, paths and queries that may hold a key."""
        return "the MCP server"

    def transport(self) -> Any:
        """What `mcp.Client` takes, for one session."""
        return self._server

    def has_exited(self) -> bool:
        """Whether the process of the latest session has closed its output."""
        return False


class _Command(Endpoint):
    """A server that is started as a child process, and spoken to over its standard streams."""

    can_reopen = True
    _output: object = None

    def __str__(self) -> str:
        return f"the MCP server run by {Path(self._server.command).name}"

    @asynccontextmanager
    async def transport(self) -> AsyncIterator[Any]:
        # A host or a notebook may have replaced sys.stderr with something that a child cannot inherit.
        async with stdio_client(self._server, sys.__stderr__ or sys.stderr) as streams:
            self._output = streams[0]
            yield streams

    def has_exited(self) -> bool:
        output = self._output
        return isinstance(output, MemoryObjectReceiveStream) and not output.statistics().open_send_streams


class _URL(Endpoint):
    """A server that is reached over streamable HTTP."""

    can_reopen = True

    def __init__(self, url: str, headers: Mapping[str, str] | None) -> None:
        super().__init__(url)
        self._headers = headers

    def __str__(self) -> str:
        return f"the MCP server at {urlsplit(self._server).netloc.rpartition('@')[2]}"

    @asynccontextmanager
    async def transport(self) -> AsyncIterator[Any]:
        async with (
            # A tool's own `timeout` and `limits` are the ones that count.
            httpx2.AsyncClient(
                headers=self._headers,
                timeout=httpx2.Timeout(None, connect=_CONNECT_SECONDS),
                limits=httpx2.Limits(max_connections=None, max_keepalive_connections=20),
                event_hooks={"response": [_raise_refusal]},
            ) as http,
            streamable_http_client(
                self._server,
                http_client=http,
                max_sse_event_size=_MAX_EVENT_BYTES,
                keep_open_on_network_error=True,
            ) as streams,
        ):
            yield streams


async def _raise_refusal(response: httpx2.Response) -> None:
    request = response.request
    is_probe = request.headers.get("mcp-method") == "server/discover"  # an older server may refuse it anyhow
    if response.status_code in (401, 403, 429) and request.method == "POST" and not is_probe:
        raise HTTPRefusal(response)


def endpoint_of(server: Any, env: Mapping[str, str] | None, headers: Mapping[str, str] | None) -> Endpoint:
    is_url = isinstance(server, str) and server.lower().startswith(("http://", "https://"))
    is_command = isinstance(server, Sequence | os.PathLike) and not is_url
    if headers is not None and not is_url:
        raise ValueError("headers needs a server that is a URL")
    if env is not None and not is_command:
        raise ValueError("env needs a server that is a command")
    for name, value in {**(env or {}), **(headers or {})}.items():
        if not isinstance(value, str):
            raise TypeError(f"the value of {name} must be text, not {type(value).__name__}")
    if is_url:
        if not urlsplit(server).hostname:
            raise ValueError("the MCP server's URL has no host")
        return _URL(server, headers)
    if is_command:
        program, *arguments = _words(server)
        return _Command(StdioServerParameters(command=program, args=arguments, env=dict(env or {})))
    if isinstance(server, StdioServerParameters):
        return _Command(server)
    if not isinstance(server, MCPServer | Server | AbstractAsyncContextManager):
        raise TypeError(f"an MCP server must be a command or a URL, not {type(server).__name__}")
    return Endpoint(server)


def _words(command: Any) -> list[str]:
    """A line is split as a shell would split it, but no shell runs it."""
    if isinstance(command, str):
        try:
            command = shlex.split(command.replace("\\", "\\\\") if os.name == "nt" else command)
        except ValueError as error:
            raise ValueError(f"the MCP server's command cannot be read: {str(error).lower()}") from None
    if not command:
        raise ValueError("the MCP server's command is empty")
    return [os.fspath(word) for word in (command if isinstance(command, Sequence) else [command])]
