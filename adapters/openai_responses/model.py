"""`OpenAIResponses`: the request."""

import re
from collections.abc import Iterator
from typing import Any, ClassVar

from fanjoin.adapters.attachments import Accepts, as_url, file_name, labelled
from fanjoin.adapters.http import gpt
from fanjoin.adapters.http.conversation import NOTHING, breakpoints, wire_name
from fanjoin.adapters.http.model import HttpModel
from fanjoin.adapters.http.schemas import openai_format
from fanjoin.adapters.http.servers import accepted_by
from fanjoin.adapters.http.thinking import ordered_parts
from fanjoin.adapters.http.tool_schemas import tool_schema
from fanjoin.adapters.openai_responses.reader import ResponseReader
from fanjoin.kernel.models.model import Message, Request, ToolCall
from fanjoin.kernel.values.attachment import Attachment, is_image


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
    _optional_marks: ClassVar = {gpt.BREAKPOINT: gpt.BREAKPOINT_REFUSAL, "phase": "phase"}
    _call_ids = re.compile(r".{1,64}")
    _min_cap = 16

    def _configure_for_server(self) -> None:
        if not gpt.takes_sampling(self.name, (self._options.get("reasoning") or {}).get("effort")):
            self._unsupported |= {"temperature", "include"}
        if not gpt.needs_breakpoints(self.name, self._endpoint, self._options):
            self._unsupported.add(gpt.BREAKPOINT)
        self._has_phases = gpt.has_phases(self.name)

    def _usual_attachments(self) -> Accepts:
        return accepted_by(self._endpoint.provider)

    def _fields(self, request: Request) -> dict[str, Any]:
        fields: dict[str, Any] = {
            "input": list(self._input(request)),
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
                    "parameters": tool_schema(tool.schema),
                    "strict": False,  # or optional parameters would become required
                }
                for tool in request.tools
            ]
            fields["parallel_tool_calls"] = None if request.parallel_tool_calls else False
        if request.output_schema:
            fields["text"] = {"format": {"type": "json_schema", **openai_format(request.output_schema)}}
        return fields

    def _input(self, request: Request) -> Iterator[dict[str, Any]]:
        marked = set() if gpt.BREAKPOINT in self._unsupported else breakpoints(request)
        for index, message in enumerate(request.messages):
            if message.role == "assistant":
                yield from self._reply_items(message)
                continue
            content: Any = message.text
            if index in marked or message.attachments:
                content = list(map(_content, labelled(message)))
            if index in marked:
                content[-1][gpt.BREAKPOINT] = {"mode": "explicit"}
            if message.role == "tool":
                yield {"type": "function_call_output", "call_id": message.tool_call_id, "output": content}
            else:
                yield {"role": message.role, "content": content}

    def _reply_items(self, message: Message) -> Iterator[dict[str, Any]]:
        pieces = ordered_parts(message)
        for piece, noted in [each for each in pieces if each[0] != NOTHING] or pieces:
            if piece is None:
                yield noted
            elif isinstance(piece, ToolCall):
                call = {"call_id": piece.id, "name": wire_name(piece.name), "arguments": piece.arguments}
                yield {"type": "function_call", **call, **noted}
            else:
                yield self._message_item(message, piece, noted)

    def _message_item(self, message: Message, text: str, noted: dict[str, Any]) -> dict[str, Any]:
        item: dict[str, Any] = {"role": "assistant", "content": text}
        if "id" in noted and message.tool_calls:  # an id goes back only with its reasoning
            content = [{"type": "output_text", "text": text, "annotations": []}]
            item |= {"type": "message", "id": noted["id"], "status": "completed", "content": content}
        # Examples and history have no phase of their own. This one shows the model where a plan belongs.
        usual = "commentary" if message.tool_calls else "final_answer"
        if (phase := noted.get("phase") or (self._has_phases and usual)) and "phase" not in self._unsupported:
            item["phase"] = phase
        return item


def _content(piece: str | Attachment) -> dict[str, Any]:
    if isinstance(piece, str):
        return {"type": "input_text", "text": piece}
    if is_image(piece):
        return {"type": "input_image", "image_url": as_url(piece), "detail": "auto"}
    if piece.url:
        return {"type": "input_file", "file_url": piece.url}
    return {"type": "input_file", "filename": file_name(piece), "file_data": as_url(piece)}
