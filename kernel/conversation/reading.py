"""Messages as a caller may give them: as they are, saved as JSON, or in OpenAI's form."""

from collections.abc import Iterable, Mapping
from typing import Any
from urllib.parse import urlsplit

from pydantic import BaseModel

from fanjoin.dispatch.checks import require_instance
from fanjoin.kernel.models.model import Message, ToolCall
from fanjoin.kernel.values.attachment import PDF, Attachment, decode_base64, is_image, media_type_of
from fanjoin.kernel.values.convert import to_text
from fanjoin.kernel.values.previews import preview

History = Iterable[Message | Mapping[str, Any]]

_TEXT_KEYS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_MEDIA = ("image_url", "input_image", "input_audio", "file", "input_file")


def read_messages(messages: History, name: str = "history") -> tuple[Message, ...]:
    if isinstance(messages, str | bytes | Mapping) or not isinstance(messages, Iterable):
        raise TypeError(f"{name} must be a list of messages, not {type(messages).__name__}")
    read = []
    for index, message in enumerate(messages):
        try:
            read.append(message if isinstance(message, Message) else _message(message))
        except (TypeError, ValueError) as error:
            kind = TypeError if isinstance(error, TypeError) else ValueError
            raise kind(f"{name}[{index}]: {error}") from None
    return tuple(read)


def _message(given: object) -> Message:
    if isinstance(given, BaseModel):  # programs append the SDK's replies to their lists of dicts
        given = given.model_dump()
    if not isinstance(given, Mapping):
        raise TypeError(f"each message must be a Message or a dict, not {type(given).__name__}")
    if "role" not in given:
        raise ValueError("a message needs a 'role'")
    return Message(**given) if "text" in given else _from_openai(given)


def _from_openai(given: Mapping[str, Any]) -> Message:
    role, calls = given["role"], given.get("tool_calls") or []
    if role == "function" or given.get("function_call"):
        raise ValueError("give a function call as 'tool_calls', and its result with the role 'tool'")
    if not ("content" in given or calls or given.get("refusal")):
        raise ValueError("a message needs 'content'")
    if calls and role != "assistant":
        raise ValueError(f"only the role 'assistant' has 'tool_calls', not {role!r}")
    require_instance("'tool_calls'", calls, list)
    content = given.get("content")
    parts = _parts(given.get("refusal") or "" if content is None else content)
    return Message(
        "system" if role == "developer" else role,
        "\n".join(each for each in parts if isinstance(each, str)),
        attachments=tuple(each for each in parts if isinstance(each, Attachment)),
        tool_calls=tuple(map(_call, calls)),
        tool_call_id=_field(given, "tool_call_id", "a tool's message") if role == "tool" else None,
    )


def _parts(content: object) -> list[str | Attachment]:
    if isinstance(content, str):
        return [content]
    if not isinstance(content, list | tuple):
        raise TypeError(f"'content' must be text or a list of parts, not {type(content).__name__}")
    return list(map(_part, content))


def _part(part: Any) -> str | Attachment:
    if isinstance(part, str):
        return part
    kind = _field(part, "type", "a content part")
    if kind in _MEDIA:
        return _attachment(kind, part) or f"[an attachment ({kind}) is left out]"
    if kind not in _TEXT_KEYS:
        raise ValueError(f"a content part has the type {kind!r}, which is none of OpenAI's")
    return _field(part, _TEXT_KEYS[kind], f"a part of type {kind!r}")


def _attachment(kind: str, part: Mapping[str, Any]) -> Attachment | None:
    """`None` for a file that is known only by an id, which means nothing to another provider."""
    # Chat Completions nests what the Responses API does not.
    match part[kind] if isinstance(part.get(kind), Mapping) else part:
        case {"url": str(url)} | {"image_url": str(url)}:
            image = Attachment.from_url(url)  # its URL may well end in ".php"
            return image if is_image(image) else Attachment.from_url(url, media_type="image/*")
        case {"file_url": str(url)}:
            return Attachment.from_url(url, media_type=media_type_of(urlsplit(url).path) or PDF)
        case {"file_data": str(data)} as file:
            name = file.get("filename") or ""
            if data.startswith("data:"):
                read = Attachment.from_url(data)
                return Attachment(read.data, media_type=read.media_type, name=name)
            return Attachment(decode_base64(data), media_type=media_type_of(name) or PDF, name=name)
        case {"data": str(data), "format": str(format)}:
            return Attachment(
                decode_base64(data), media_type="audio/mpeg" if format == "mp3" else f"audio/{format}"
            )
    return None


def _call(call: Any) -> ToolCall:
    id = _field(call, "id", "a tool call")
    name = _field(call.get("function"), "name", "a tool call's 'function'")
    return ToolCall(name, to_text(call["function"].get("arguments") or {}), id=id)


def _field(holder: object, key: str, what: str) -> str:
    if not isinstance(holder, Mapping):
        raise TypeError(f"{what} must be a dict, not {preview(holder, 60)}")
    if not isinstance(value := holder.get(key), str):
        raise ValueError(f"{what} needs {key!r}, as text")
    return value
