"""Reading a message's events. No I/O."""

import json
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from fanjoin.adapters.anthropic.parameter_names import real_names, with_real_names
from fanjoin.adapters.http.provider_errors import stream_error
from fanjoin.adapters.http.reply_reader import ReplyReader, count, reported_usage
from fanjoin.adapters.http.thinking import PartOrder
from fanjoin.adapters.http.tool_schemas import tool_schema
from fanjoin.dispatch.faults import Fault
from fanjoin.kernel.errors import ModelError
from fanjoin.kernel.models.model import Part, Reasoning, Request, ToolCall
from fanjoin.kernel.records import Usage


class _Block(NamedTuple):
    """A content block that is still streaming."""

    fields: dict[str, Any]
    pieces: list[str]
    real_names: dict[str, str]
    """If a call has any, its arguments are held back until they are whole, and can be renamed."""


class MessageReader(ReplyReader):
    """The reader of a reply from the Messages API."""

    _expected = "a message"

    def __init__(self, request: Request, origin: str) -> None:
        super().__init__(request, origin)
        self._order = PartOrder(origin)
        self._blocks: dict[int, _Block] = {}
        self._counts: dict[str, Any] = {}
        self._bare_call: ToolCall | None = None
        self._has_content = False

    def _event(self, event: Any) -> Iterator[Part]:
        match event.get("type"):
            case "content_block_delta":
                yield from self._add(self._blocks[event["index"]], event["delta"])
            case "content_block_start":
                yield from self._open(event["index"], event["content_block"])
            case "content_block_stop":
                yield from self._close(self._blocks.pop(event["index"]))
            case "message_start":
                yield from self._describe(event["message"])
                yield from self._usage(event["message"].get("usage"), final=False)
            case "message_delta":
                yield from self._stop(event["delta"])
                yield from self._usage(event.get("usage"), final=True)
            case "message_stop":
                self.done = True
            case _ if event.get("error"):
                raise stream_error(event["error"])

    def _unstreamed(self, reply: Any) -> Iterator[Part]:
        for index, block in enumerate(reply["content"]):
            yield from self._open(index, block)
            yield from self._close(self._blocks.pop(index))
        yield from self._stop(reply)
        yield from self._usage(reply.get("usage"), final=True)

    def _last_parts(self) -> Iterator[Part]:
        # A reply that had begun counts as cut off instead, since its planner may have acted on it.
        if self.stop_reason == "model_context_window_exceeded" and not self._has_content:
            raise ModelError("the context has no room for a reply", fault=Fault("final", context_full=True))
        yield from ()

    def _open(self, index: int, fields: dict[str, Any]) -> Iterator[Part]:
        yield from self._release_bare_call()
        block = self._blocks[index] = _Block(fields, [], {})
        if fields["type"] == "tool_use":
            self._has_content = True
            name = self._tool_name(fields["name"])
            if tool := next((each for each in self._request.tools if each.name == name), None):
                block.real_names.update(real_names(tool_schema(tool.schema)))
            yield ToolCall(name, "", id=fields["id"])
        elif fields["type"] in ("text", "thinking"):
            yield from self._add(block, fields)

    def _add(self, block: _Block, delta: Mapping[str, Any]) -> Iterator[Part]:
        """Add a delta to its block. Input to the provider's own tools is ignored, as it runs those."""
        kind = block.fields["type"]
        if kind == "thinking" and delta.get("signature"):
            block.fields["signature"] = delta["signature"]
        if kind in ("text", "thinking") and (text := delta.get(kind)):
            block.pieces.append(text)
            self._has_content |= kind == "text"
            yield text if kind == "text" else Reasoning(text)
        elif kind == "tool_use" and (text := delta.get("partial_json")):
            block.pieces.append(text)
            yield ToolCall("", "" if block.real_names else text, id=block.fields["id"])

    def _close(self, block: _Block) -> Iterator[Part]:
        fields, text = block.fields, "".join(block.pieces)
        match fields["type"]:
            case "text":
                yield from self._order.note("text", {}, chars=len(text))
            case "thinking":
                yield from self._order.note("thinking", fields | {"thinking": text}, needed=True)
            case "redacted_thinking":
                yield from self._order.note("thinking", fields, needed=True)
            case "tool_use":
                yield from self._order.note("call", {})
                arguments = text or json.dumps(fields.get("input") or {}, ensure_ascii=False)
                call = ToolCall("", with_real_names(arguments, block.real_names), id=fields["id"])
                if not text:
                    self._bare_call = call
                elif block.real_names:
                    yield call

    def _stop(self, ending: Mapping[str, Any]) -> Iterator[Part]:
        self.stop_reason = ending.get("stop_reason") or self.stop_reason
        if self.stop_reason in ("tool_use", "end_turn"):
            yield from self._release_bare_call()
        if self.stop_reason == "refusal":
            details = ending.get("stop_details") or {}
            self._refusal = details.get("explanation") or details.get("category") or ""

    def _release_bare_call(self) -> Iterator[ToolCall]:
        """Give a call that had no input, now that what followed shows that the token cap did not cut it."""
        if self._bare_call is not None:
            yield self._bare_call
        self._bare_call = None

    def _usage(self, counts: Mapping[str, Any] | None, *, final: bool) -> Iterator[Usage]:
        """Each report is a total so far, and leaves out or nulls what has not changed."""
        self._counts |= {name: value for name, value in (counts or {}).items() if value is not None}
        fresh, read, written, output = (
            count(self._counts.get(f"{name}_tokens"))
            for name in ("input", "cache_read_input", "cache_creation_input", "output")
        )
        if counts and (fresh or read or written or (final and output)):
            yield reported_usage(
                fresh + read + written, output, final=final, cached_tokens=read, cache_write_tokens=written
            )
