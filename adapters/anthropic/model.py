"""`Anthropic`: the request."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, ClassVar

from fanjoin.adapters.anthropic.parameter_names import wire_key, with_wire_keys
from fanjoin.adapters.anthropic.reader import MessageReader
from fanjoin.adapters.attachments import IMAGES, Accepts, document_text, labelled
from fanjoin.adapters.http.conversation import cache_points, wire_name
from fanjoin.adapters.http.model import HttpModel
from fanjoin.adapters.http.schemas import strict_schema
from fanjoin.adapters.http.thinking import ordered_parts
from fanjoin.adapters.http.tool_schemas import tool_schema
from fanjoin.kernel.models.model import Message, Request, ToolCall
from fanjoin.kernel.values.attachment import PDF, Attachment, is_image

_LONG_CAP = 32_000  # it covers thinking too
_SHORT_CAP = 8192
_EAGER = "eager_input_streaming"
_ACCEPTS = Accepts(
    types=(*IMAGES, PDF, "text/*"),
    url_types=("image/*", PDF),
    max_image_bytes=5 * 2**20,
    max_request_bytes=30_000_000,  # of 32 MB, with the text
    max_count=100,
)


class Anthropic(HttpModel):
    """A model behind `POST {base_url}/v1/messages`. This version of the API takes no temperature."""

    _default_provider = "anthropic"
    _route = "/v1/messages"
    _reader = MessageReader
    _cap_fields = ("max_tokens",)
    _optional_fields: ClassVar = {"tool_choice": "tool_choice|disable_parallel_tool_use"}
    _optional_marks: ClassVar = {_EAGER: _EAGER}
    _headers: ClassVar[Mapping[str, str]] = {"anthropic-version": "2026-10-21"}
    _accounting = "anthropic"
    _call_ids = re.compile(r"[A-Za-z0-9_-]+")

    def _configure_for_server(self) -> None:
        thinking_tokens = (self._options.get("thinking") or {}).get("budget_tokens", 0)
        self._min_cap = thinking_tokens + 1
        if thinking_tokens or self.accounting != "anthropic":  # the others charge the whole cap to `tpm`
            self.max_tokens = self.max_tokens or thinking_tokens + _SHORT_CAP
        elif not self.max_tokens:
            self.max_tokens = self.default_max_tokens = _LONG_CAP
        # The models that still take a thinking budget sign only the thinking, and want it back regardless.
        self._signs_history = self._endpoint.provider == "anthropic" and not thinking_tokens

    def _usual_attachments(self) -> Accepts:
        return _ACCEPTS

    def _fields(self, request: Request) -> dict[str, Any]:
        marked = () if "cache_control" in self._options else cache_points(request)
        turns: list[dict[str, Any]] = []
        fields: dict[str, Any] = {"messages": turns}
        for index, message in enumerate(request.messages):
            blocks, role = list(_blocks(message)), "user" if message.role == "tool" else message.role
            if index in marked:
                blocks[-1]["cache_control"] = {"type": "ephemeral"}
            if role == "system":
                fields["system"] = blocks
            elif turns and turns[-1]["role"] == role:
                turns[-1]["content"] += blocks  # one turn answers all the calls of the last
            else:
                turns.append({"role": role, "content": blocks})
        if request.tools:
            # Otherwise the API holds back each argument until it is whole, and a long one looks like a stall.
            eager = {} if _EAGER in self._unsupported else {_EAGER: True}
            fields["tools"] = [
                {
                    "name": wire_name(tool.name),
                    "description": tool.description,
                    "input_schema": with_wire_keys(tool_schema(tool.schema)),
                    **eager,
                }
                for tool in request.tools
            ]
            if not request.parallel_tool_calls:
                fields["tool_choice"] = {"type": "auto", "disable_parallel_tool_use": True}
        if request.output_schema and (schema := strict_schema(request.output_schema)):
            fields["output_config"] = {"format": {"type": "json_schema", "schema": schema}}
        return fields


def _blocks(message: Message) -> Iterator[dict[str, Any]]:
    if message.role == "tool":
        content = list(map(_block, labelled(message))) if message.attachments else message.text
        failed = {"is_error": True} if message.is_error else {}
        yield {"type": "tool_result", "tool_use_id": message.tool_call_id, "content": content, **failed}
        return
    if message.attachments:
        yield from map(_block, labelled(message))
        return
    for piece, noted in ordered_parts(message):
        if isinstance(piece, ToolCall):
            yield {"type": "tool_use", "id": piece.id, "name": wire_name(piece.name), "input": _input(piece)}
        else:
            yield noted if piece is None else {"type": "text", "text": piece}


def _block(piece: str | Attachment) -> dict[str, Any]:
    if isinstance(piece, str):
        return {"type": "text", "text": piece}
    if piece.url:
        source = {"type": "url", "url": piece.url}
    elif (text := document_text(piece)) is not None:
        source = {"type": "text", "media_type": "text/plain", "data": text}
    else:
        source = {"type": "base64", "media_type": piece.media_type, "data": piece.base64}
    return {"type": "image" if is_image(piece) else "document", "source": source}


def _input(call: ToolCall) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        # A number such as 1e999 would go back as Infinity, which is not JSON.
        if isinstance(arguments := json.loads(call.arguments), dict) and json.dumps(
            arguments, allow_nan=False
        ):
            return {wire_key(name): value for name, value in arguments.items()}
    return {}
