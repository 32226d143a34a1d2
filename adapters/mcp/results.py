"""The result of an MCP call as a value that references can index. No I/O."""

import json
from contextlib import suppress
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

from fanjoin.kernel.errors import RemoteError
from fanjoin.kernel.tools.signature import SchemaSignature
from fanjoin.kernel.values.attachment import Attachment, decode_base64, media_type_of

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
        attachments = {
            data: plain
            for block, plain in zip(result.content, blocks, strict=True)
            if (data := _data_of(block)) is not None
        }
        value = structured["result"] if wrapped else structured
        return _with_attachments(value, attachments) if attachments else value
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


def _plain(block: "ContentBlock") -> str | Attachment | dict[str, Any]:
    """A link stays a dictionary, and is never fetched."""
    if block.type == "text":
        return block.text
    if block.type == "resource" and isinstance(text := getattr(block.resource, "text", None), str):
        return text
    if (data := _data_of(block)) is None:
        return block.model_dump(mode="json", exclude_none=True, exclude={"meta", "annotations"})
    if block.type != "resource":
        return _attachment(data, block.mime_type)
    name = unquote(block.resource.uri.partition("?")[0].rpartition("/")[2])
    return _attachment(data, block.resource.mime_type or media_type_of(name), name)


def _data_of(block: "ContentBlock") -> str | None:
    """The base64 of an image, a sound or a binary resource."""
    if block.type == "resource":
        return getattr(block.resource, "blob", None)
    return getattr(block, "data", None)


def _attachment(data: str, media_type: str | None, name: str = "") -> Attachment | str:
    """One that is refused becomes a note. The call has been made, so the rest of its result must stand."""
    try:
        return Attachment(decode_base64(data), media_type=media_type or "application/octet-stream", name=name)
    except ValueError as error:
        return f"[an attachment was left out: {error}]"


def _with_attachments(value: Any, attachments: dict[str, Any]) -> Any:
    """Keep the shape that the tool's schema promises: plans rely on it. Only an object gains a field.

    Servers often repeat a block's base64 in a field, and then the attachment takes its place.
    """
    unplaced = dict(attachments)

    def place(part: Any) -> Any:
        if isinstance(part, dict):
            return {key: place(each) for key, each in part.items()}
        if isinstance(part, list):
            return [place(each) for each in part]
        if isinstance(attachments.get(part), Attachment):
            unplaced.pop(part, None)
            return attachments[part]
        return part

    value = place(value)
    if not unplaced or not isinstance(value, dict):
        return value
    key = "attachments"
    while key in value:
        key = f"_{key}"
    return {**value, key: list(unplaced.values())}


def _parsed(text: str) -> Any:
    """Servers without structured content put JSON in their text. Text such as "1.10" or "null" stays text."""
    with suppress(ValueError, RecursionError):
        if text.lstrip().startswith(("{", "[")):
            return json.loads(text)
    return text
