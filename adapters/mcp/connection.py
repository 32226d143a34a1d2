"""A connection to an MCP server, which any task may use and whose faults end only their own calls."""

import asyncio
from typing import Any, Self

import anyio
import httpx2
import mcp
from mcp.types import INTERNAL_ERROR, PARSE_ERROR, CallToolResult
from pydantic_core import ValidationError, to_json

from fanjoin.adapters.mcp.endpoints import Endpoint, HTTPRefusal
from fanjoin.dispatch.concurrency import Notifier, start_task, wait_uncancellable
from fanjoin.kernel.errors import NotDelivered, ToolError, Unanswered, describe, leaf

_MAX_PAGES = 1000


class Unreachable(NotDelivered, ConnectionError):
    """The failure to reach a server, which so cannot have run the call."""


class _Session:
    """One client, in a task of its own.

    The SDK's task groups must be left by the task that entered them, and they cancel that task when a
    transport fails. So it cannot be the caller's, which may be a service's lifespan.
    """

    def __init__(self, endpoint: Endpoint) -> None:
        self.client: mcp.Client | None = None
        self.tools: dict[str, mcp.Tool] = {}
        self._failure: Exception | None = None
        self._changed, self._cancel_scope = Notifier(), anyio.CancelScope()
        self._owner = start_task(self._run(endpoint))

    async def opened(self) -> None:
        while self.client is None and self._failure is None:
            await self._changed.wait()
        if self._failure is not None:
            raise self._failure

    async def close(self) -> None:
        # Cancel the scope, not the task: the SDK shields its clean-up only from scopes.
        self._cancel_scope.cancel()
        await wait_uncancellable(lambda: () if self._owner.done() else (self._owner,))

    async def _run(self, endpoint: Endpoint) -> None:
        try:
            with self._cancel_scope:
                # Unchecked results: a write whose result missed its schema has still happened.
                async with mcp.Client(endpoint.transport(), validate_tool_results=False) as client:
                    self.tools, self.client = await _list_tools(client), client
                    self._changed.notify_all()
                    await anyio.sleep_forever()
        except Exception as error:
            self._failure = error
        finally:
            self.client = None
            self._changed.notify_all()


async def _list_tools(client: mcp.Client) -> dict[str, mcp.Tool]:
    tools: dict[str, mcp.Tool] = {}
    cursor = None
    for _ in range(_MAX_PAGES):
        page = await client.list_tools(cursor=cursor)
        tools |= {each.name: each for each in page.tools}
        if not (cursor := page.next_cursor):
            return tools
    raise ConnectionError(f"its list of tools has more than {_MAX_PAGES:,} pages")


class Connection:
    """A connection to one MCP server, which opens a new session if the server forgets the old one."""

    def __init__(self, endpoint: Endpoint, connect_timeout: float) -> None:
        self._endpoint, self._connect_timeout = endpoint, connect_timeout
        self._renewing = asyncio.Lock()
        self._closed = False

    def __str__(self) -> str:
        return str(self._endpoint)

    async def __aenter__(self) -> Self:
        self._session = await self._open()
        self.tools = self._session.tools
        return self

    async def __aexit__(self, *_: object) -> None:
        self._closed = True
        await self._session.close()

    async def call(self, name: str, arguments: dict[str, Any]) -> CallToolResult:
        """Raise `Unanswered` if the server may have acted, and any other error only if it has not."""
        try:
            to_json(arguments)  # or the SDK's writer would fail, and take the connection from every caller
        except ValueError:
            raise ToolError("the arguments cannot be sent: they are not valid Unicode or JSON") from None
        try:
            session = self._session
            try:
                return await self._client().call_tool(name, arguments)
            except mcp.SessionNotFoundError:  # it forgot us, as in a restart, so it has not run the call
                await self._renew(session)
                return await self._client().call_tool(name, arguments)
        except mcp.ConnectionClosedError as error:
            if isinstance(error.__cause__, HTTPRefusal):
                raise error.__cause__ from None
            if isinstance(error.__cause__, httpx2.ConnectError | httpx2.ConnectTimeout):
                raise Unreachable(f"cannot connect to {self}: {_cause(error)}") from None
            raise Unanswered("the connection to the tool's server was lost") from error
        except mcp.MCPError as error:
            kind = Unanswered if error.code in (INTERNAL_ERROR, PARSE_ERROR) else ToolError
            raise kind(error.message) from error
        except ValidationError as error:
            raise Unanswered("the tool's server sent a reply that cannot be read") from error

    def _client(self) -> mcp.Client:
        if self._closed:
            raise Unreachable(f"{self} was closed: use its tools within the `mcp_tools` block")
        if self._session.client is None or self._endpoint.has_exited():
            raise ToolError("the tool's server has stopped")
        return self._session.client

    async def _open(self) -> _Session:
        session = _Session(self._endpoint)
        try:
            async with asyncio.timeout(self._connect_timeout) as deadline:
                await session.opened()
        except BaseException as error:
            await session.close()
            if not isinstance(error, Exception):
                raise
            cause = f"no answer in {self._connect_timeout:g} s" if deadline.expired() else _cause(error)
            raise ConnectionError(f"cannot connect to {self}: {cause}") from None
        return session

    async def _renew(self, lost: _Session) -> None:
        async with self._renewing:
            if self._session is lost:
                fresh = await self._open()
                self._session, spare = (lost, fresh) if self._closed else (fresh, lost)
                await spare.close()


def _cause(error: BaseException) -> str:
    error = leaf(error)
    if isinstance(error, mcp.ConnectionClosedError):
        if isinstance(error.__cause__, HTTPRefusal | httpx2.ConnectError):  # others can quote a header
            return str(error.__cause__)
        return error.message if error.__cause__ else "it closed the connection"
    if isinstance(error, mcp.MCPError | OSError):
        return getattr(error, "strerror", None) or str(error)
    return describe(error)
