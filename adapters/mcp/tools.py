"""An MCP server's tools as fanjoin's."""

from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, Any, Unpack

from fanjoin.adapters.mcp.results import result_schema, value_of
from fanjoin.dispatch.checks import require_instance, require_known, require_seconds
from fanjoin.kernel.tools.names import MAX_NAME_CHARS, callable_name
from fanjoin.kernel.tools.signature import SchemaSignature
from fanjoin.kernel.tools.tool import AnyTool, Tool, ToolOptions
from fanjoin.kernel.values.convert import digest

if TYPE_CHECKING:
    import mcp

    from fanjoin.adapters.mcp.connection import Connection

CALL_TIMEOUT = 60.0

_OF_ONE_TOOL = ("name", "description", "schema", "returns")


@asynccontextmanager
async def mcp_tools(
    server: str | Sequence[str] | Any,
    *,
    trusted: bool = False,
    only: Collection[str] | None = None,
    prefix: str = "",
    per_tool: Mapping[str, ToolOptions] | None = None,
    env: Mapping[str, str] | None = None,
    headers: Mapping[str, str] | None = None,
    connect_timeout: float = 60,
    **options: Unpack[ToolOptions],
) -> AsyncIterator[list[AnyTool]]:
    """Connect to an MCP server for the length of the block, and give its tools.

    A command that exits is started again by the next call, without its state. Calls wait for that for half
    of their `timeout`, and then fail unsent. After five starts in a row that gave no result, it is started
    at most every ten seconds.

    Images, audio and binary resources become `Attachment`s, or a note if they are empty, damaged or too
    large. Structured content gets them in place of its own copy of their data, or else under "attachments".
    If it is no object, it has no room for those, and they are left out.

    Args:
        server: A command, as one line or as a list; an http(s) URL; or what `mcp.Client` takes.
        trusted: Believe its read-only hints. Every other tool is a "write".
        only: The tools to take, by the server's names. By default, all.
        prefix: Put before each name, to tell the tools of two servers apart.
        per_tool: Options of `tool` for single tools, by the server's names.
        env: Variables for a command, which inherits only HOME, PATH and the like.
        headers: Sent to a URL with every request.
        connect_timeout: Seconds for the server to start and list its tools.
        options: Options of `tool` for all the tools. The `timeout` is 60 seconds by default.

    Raises:
        ConnectionError: The server could not be started or reached, or did not list its tools.
    """
    per_tool = per_tool or {}
    require_instance("trusted", trusted, bool)
    require_instance("prefix", prefix, str)
    require_seconds("connect_timeout", connect_timeout)
    if isinstance(only, str):
        raise TypeError("only must be a list of names")
    shared = [name for name in ToolOptions.__annotations__ if name not in _OF_ONE_TOOL]
    require_known("mcp_tools has no tool option", options, shared)
    for name, own in per_tool.items():
        require_known(f"tool {name!r} has no option", own, ToolOptions.__annotations__)
    try:
        from fanjoin.adapters.mcp.connection import Connection
        from fanjoin.adapters.mcp.endpoints import endpoint_of
    except ImportError as error:
        raise ImportError(f'MCP needs the "mcp" extra, fanjoin[mcp] ({error})') from error

    async with Connection(endpoint_of(server, env, headers), connect_timeout) as connection:
        listed = connection.tools
        if unknown := {*(only or ()), *per_tool} - listed.keys():  # a misspelt name would lose its guard
            raise ValueError(f"{connection} has no tool {min(unknown)!r}; it has {', '.join(listed)}")
        taken = {prefix + name for name in listed}
        yield [
            _make_tool(
                connection,
                each,
                {"name": _usable(prefix + name, taken), "effect": _effect(each, trusted)}
                | {**options, **per_tool.get(name, {})},
            )
            for name, each in listed.items()
            if only is None or name in only
        ]


def _make_tool(connection: "Connection", listed: "mcp.Tool", options: Mapping[str, Any]) -> AnyTool:
    async def call(**arguments: Any) -> Any:
        return value_of(await connection.call(listed.name, arguments, made.timeout), listed.output_schema)

    defaults: dict[str, Any] = {
        "description": listed.description or listed.title or "",
        "schema": _checkable(listed.input_schema),
        "timeout": CALL_TIMEOUT,
    }
    made: AnyTool = Tool(call, **{**defaults, **options})
    if "returns" not in options:
        made.returns = result_schema(listed.output_schema)
    return made


def _effect(listed: "mcp.Tool", trusted: bool) -> str:
    """A tool is a write unless it says that it is read-only and its server is trusted."""
    return "read" if trusted and listed.annotations and listed.annotations.read_only_hint else "write"


def _usable(name: str, taken: set[str]) -> str:
    """The name, or else the nearest that a plan can call. That one is added to `taken`."""
    usable = callable_name(name)
    if len(usable) > MAX_NAME_CHARS or (usable != name and usable in taken):
        usable = f"{usable[: MAX_NAME_CHARS - 7]}_{digest(name)[:6]}"
    taken.add(usable)
    return usable


def _checkable(schema: dict[str, Any]) -> dict[str, Any]:
    """The schema or, if it is invalid, one that takes anything, so that the other tools still load.

    The server checks its arguments too.
    """
    try:
        SchemaSignature(schema)
    except ValueError:
        properties = schema.get("properties")
        named = properties.items() if isinstance(properties, dict) else ()
        return {
            "properties": {name: _description(each) for name, each in named},
            "additionalProperties": True,
        }
    return schema


def _description(schema: object) -> dict[str, str]:
    text = schema.get("description") if isinstance(schema, dict) else None
    return {"description": text} if isinstance(text, str) else {}
