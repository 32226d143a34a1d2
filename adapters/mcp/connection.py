"""A connection to an MCP server, which any task may use and whose faults end only their own calls."""

import asyncio
import logging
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
# After this many new sessions in a row that gave no result, there is a pause before each further one.
_QUICK_RENEWALS, _PAUSE_SECONDS = 5, 10

_log = logging.getLogger("fanjoin.mcp")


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
    """A connection to one MCP server, which opens a new session if the server exits or forgets the old one.

    Only a call that needs a new session opens one, so a broken server is never started in a loop. A call
    is sent again only if the server has said that it did not run it.
    """

    def __init__(self, endpoint: Endpoint, connect_timeout: float) -> None:
        self._endpoint, self._connect_timeout = endpoint, connect_timeout
        self._renewal: asyncio.Task[str | None] | None = None
        self._renewals_since_result, self._renewed_at = 0, 0.0
        self._closed = False

    def __str__(self) -> str:
        return str(self._endpoint)

    async def __aenter__(self) -> Self:
        self._session = await self._open()
        self.tools = self._session.tools
        return self

    async def __aexit__(self, *_: object) -> None:
        self._closed = True
        try:
            if renewal := self._renewal:
                renewal.cancel()
                await wait_uncancellable(lambda: () if renewal.done() else (renewal,))
        finally:
            await self._session.close()

    async def call(self, name: str, arguments: dict[str, Any], timeout: float | None) -> CallToolResult:
        """Raise `Unanswered` if the server may have acted, and any other error only if it has not.

        The kernel enforces the tool's `timeout`, and takes a write that reaches it for one that was sent.
        So the call waits at most half of it for a new session.
        """
        try:
            to_json(arguments)  # or the SDK's writer would fail, and take the connection from every caller
        except ValueError:
            raise ToolError("the arguments cannot be sent: they are not valid Unicode or JSON") from None
        patience = None if timeout is None else timeout / 2
        try:
            client = await self._client(patience)
            try:
                result = await client.call_tool(name, arguments)
            except mcp.SessionNotFoundError:  # it forgot us, as in a restart, so it has not run the call
                client = await self._client(patience, forgotten=client)
                result = await client.call_tool(name, arguments)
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
        self._renewals_since_result = 0
        return result

    async def _client(self, patience: float | None, forgotten: mcp.Client | None = None) -> mcp.Client:
        if self._endpoint.can_reopen and not self._closed and self._live_client() in (None, forgotten):
            await self._wait_for_renewal(patience)
        if self._closed:
            raise Unreachable(f"{self} was closed: use its tools within the `mcp_tools` block")
        if (client := self._live_client()) is None:
            raise Unreachable(f"{self} has stopped")
        return client

    def _live_client(self) -> mcp.Client | None:
        return None if self._renewal or self._endpoint.has_exited() else self._session.client

    async def _wait_for_renewal(self, patience: float | None) -> None:
        """All callers share one renewal. It has its own task, so that it outlasts a caller who gives up."""
        if self._renewal is None:
            now = asyncio.get_running_loop().time()
            if self._renewals_since_result >= _QUICK_RENEWALS and now < self._renewed_at + _PAUSE_SECONDS:
                raise Unreachable(f"{self} keeps stopping, so it is tried only every {_PAUSE_SECONDS} s")
            self._renewals_since_result += 1
            self._renewal = start_task(self._renew())
        renewal = self._renewal
        await asyncio.wait([renewal], timeout=patience)
        if not renewal.done():
            raise Unreachable(f"{self} is still starting again, so the call was not sent")
        if not renewal.cancelled() and (failure := renewal.result()):
            raise Unreachable(failure)

    async def _renew(self) -> str | None:
        """Replace the session, or tell why that failed."""
        lost = self._session
        try:
            if self._endpoint.has_exited():
                _log.warning("%s has stopped, and is being started again", self)
                await lost.close()  # first, as what is left of it may hold a port or a lock
            self._session = await self._open()
            await lost.close()  # last, so that its other calls can still hear that they were not run
        except ConnectionError as error:
            return str(error)
        finally:
            self._renewal, self._renewed_at = None, asyncio.get_running_loop().time()
        return None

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


def _cause(error: BaseException) -> str:
    error = leaf(error)
    if isinstance(error, mcp.ConnectionClosedError):
        if isinstance(error.__cause__, HTTPRefusal | httpx2.ConnectError):  # others can quote a header
            return str(error.__cause__)
        return error.message if error.__cause__ else "it closed the connection"
    if isinstance(error, mcp.MCPError | OSError):
        return getattr(error, "strerror", None) or str(error)
    return describe(error)
