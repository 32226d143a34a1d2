"""The result of an MCP call as a value that references can index. No I/O."""

import json
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from fanjoin.kernel.errors import RemoteError
from fanjoin.kernel.tools.signature import SchemaSignature

if TYPE_CHECKING:
    from mcp.types import CallToolResult, ContentBlock

Schema = dict[str, Any]


def value_of(result: "CallToolResult", schema: Schema | None) -> Any:
    """Give the structured content if there is any, and else the blocks: one alone, or several as a list."""
    structured = result.structured_content
    blocks = [_plain(block) for block in result.content]
    if result.is_error:
        said = "\n".join(block for block in blocks if isinstance(block, str))
        raise RemoteError(said or ("it gave no reason" if structured is None else json.dumps(structured)))
    if structured is not None:
        wrapped = _wraps(schema) and isinstance(structured, dict) and structured.keys() == {"result"}
        return structured["result"] if wrapped else structured
    values: list[Any] = [_parsed(block) if isinstance(block, str) else block for block in blocks]
    if len(values) > 1:
        return "\n".join(values) if all(isinstance(value, str) for value in values) else values
    return values[0] if values else None


def result_schema(schema: Schema | None) -> Schema:
    """A schema of what `value_of` gives, for the planner's prompt. Empty if it is not known."""
    if schema is None:
        return {}
    try:
        SchemaSignature({"properties": {"result": schema}})
    except ValueError:
        return {}
    if _wraps(schema):
        definitions = {name: schema[name] for name in ("$defs", "definitions") if name in schema}
        return {**schema["properties"]["result"], **definitions}
    return schema


def _wraps(schema: Schema | None) -> bool:
    """Whether the schema is `{"result": value}`, as SDKs wrap values for protocols that want objects."""
    match schema:
        case {"properties": {"result": dict(), **others}, "required": ["result"]}:
            return not others
    return False


def _plain(block: "ContentBlock") -> str | dict[str, Any]:
    if block.type == "text":
        return block.text
    if block.type == "resource" and isinstance(text := getattr(block.resource, "text", None), str):
        return text
    return block.model_dump(mode="json", exclude_none=True, exclude={"meta", "annotations"})


def _parsed(text: str) -> Any:
    """Servers without structured content put JSON in their text. Text such as "1.10" or "null" stays text."""
    with suppress(ValueError, RecursionError):
        if text.lstrip().startswith(("{", "[")):
            return json.loads(text)
    return text
