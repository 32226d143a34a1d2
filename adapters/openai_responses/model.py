"""`OpenAIResponses`: the request."""

import re
from collections.abc import Iterator
from typing import Any, ClassVar

from fanjoin.adapters.http.conversation import wire_name
from fanjoin.adapters.http.model import HttpModel
from fanjoin.adapters.http.schemas import openai_format
from fanjoin.adapters.http.thinking import ordered_parts
from fanjoin.adapters.openai_chat.model import ALWAYS_REASONS
from fanjoin.adapters.openai_responses.reader import ResponseReader
from fanjoin.kernel.models.model import Message, Request, ToolCall


class OpenAIResponses(HttpModel):
    """A model behind `POST {base_url}/responses`. The provider is asked to store nothing."""

    _default_provider = "openai"
    _route = "/responses"
    _reader = ResponseReader
    _cap_fields = ("max_output_tokens",)
    _optional_fields: ClassVar = {
        "temperature": "temperature",
        "include": "logprobs",
        "parallel_tool_calls": "parallel.tool.calls",
    }
    _call_ids = re.compile(r".{1,64}")
    _min_cap = 16

    def _configure_for_server(self) -> None:
        if ALWAYS_REASONS.match(self.name.lower()):
            self._unsupported |= {"temperature", "include"}

    def _fields(self, request: Request) -> dict[str, Any]:
        fields: dict[str, Any] = {
            "input": [item for message in request.messages for item in _items(message)],
            "store": False,
            "temperature": request.temperature,
            "include": ["message.output_text.logprobs"] if request.logprobs else None,
        }
        if request.tools:
            fields["tools"] = [
                {
                    "type": "function",
                    "name": wire_name(tool.name),
                    "description": tool.description,
                    "parameters": tool.schema,
                    "strict": False,  # or optional parameters would become required
                }
                for tool in request.tools
            ]
            fields["parallel_tool_calls"] = None if request.parallel_tool_calls else False
        if request.output_schema:
            fields["text"] = {"format": {"type": "json_schema", **openai_format(request.output_schema)}}
        return fields


def _items(message: Message) -> Iterator[dict[str, Any]]:
    if message.role == "tool":
        yield {"type": "function_call_output", "call_id": message.tool_call_id, "output": message.text}
        return
    for piece, noted in ordered_parts(message):
        if piece is None:
            yield noted
        elif isinstance(piece, ToolCall):
            call = {"call_id": piece.id, "name": wire_name(piece.name), "arguments": piece.arguments}
            yield {"type": "function_call", **call, **noted}
        elif "id" in noted:
            content = [{"type": "output_text", "text": piece, "annotations": []}]
            yield {
                "type": "message",
                "role": message.role,
                "status": "completed",
                "content": content,
                **noted,
            }
        else:
            yield {"role": message.role, "content": piece, **noted}
