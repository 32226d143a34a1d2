"""Reading pydantic-ai's events, and telling a whole reply from a broken one. No I/O."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from pydantic_ai import messages as ai
from pydantic_ai.models import StreamedResponse
from pydantic_core import to_jsonable_python

from fanjoin.adapters.http.conversation import wire_name
from fanjoin.adapters.http.reply_reader import reported_usage
from fanjoin.adapters.http.thinking import PartOrder
from fanjoin.adapters.openai_responses.commentary import CommentaryCheck, has_warning
from fanjoin.adapters.pydantic_ai.request import is_a
from fanjoin.dispatch.faults import Fault
from fanjoin.kernel.errors import FINAL, CutOff, ModelError
from fanjoin.kernel.models.model import (
    Commentary,
    Part,
    Reasoning,
    Request,
    ResponseInfo,
    TokenCap,
    ToolCall,
)
from fanjoin.kernel.records import Usage


class EventReader:
    """The reader of one streamed response."""

    def __init__(self, response: StreamedResponse, request: Request, origin: str) -> None:
        self._response, self._order = response, PartOrder(origin)
        self._names = {wire_name(tool.name): tool.name for tool in request.tools}
        self._call_ids: dict[int, str] = {}
        self._commentary: set[int] = set()
        self._check = CommentaryCheck(is_warned=has_warning(request))
        self._has_begun = self._has_content = False

    @property
    def stop_reason(self) -> str:
        """In the provider's words. Once there is one, the reply is whole."""
        details = self._response.provider_details or {}
        if "finish_reason" not in details and is_a(self._response, "OpenAIStreamedResponse"):
            return ""  # pydantic-ai makes one up for a chat stream that was cut
        return str(details.get("finish_reason") or self._response.finish_reason or "")

    def read(self, event: ai.ModelResponseStreamEvent) -> Iterator[Part]:
        if not self._has_begun:  # so that a reply that is abandoned has what is known of it
            self._has_begun = True
            yield from self._accounts(final=False)
        match event:
            case ai.PartDeltaEvent(delta=ai.TextPartDelta(content_delta=text)):
                yield from self._text(event.index, text)
            case ai.PartDeltaEvent(delta=ai.ThinkingPartDelta(content_delta=text)) if text:
                yield Reasoning(text)
            case ai.PartDeltaEvent(delta=ai.ToolCallPartDelta(args_delta=arguments)) if (
                event.index in self._call_ids  # the provider runs its own tools
            ):
                yield ToolCall("", _as_json(arguments), id=self._call_ids[event.index])
            case ai.PartStartEvent():
                yield from self._start(event.index, event.part)
            case ai.PartEndEvent():
                yield from self._note(event.index, event.part)

    def end(self) -> Iterator[Part]:
        """Raise unless the reply ended as the model meant it to, or at its token cap."""
        response, reason = self._response, self.stop_reason
        yield from self._accounts(final=True)
        if response.state == "suspended":
            raise CutOff("the provider paused the reply, as its own tools took too many steps")
        if "context_window" in reason and not self._has_content:
            raise ModelError("the context has no room for a reply", fault=Fault("final", context_full=True))
        if response.finish_reason == "length":
            yield TokenCap()
        elif response.finish_reason == "content_filter":
            said = (response.provider_details or {}).get("refusal") or reason
            raise ModelError(f"the provider stopped the reply: {said}", fault=FINAL)
        elif response.finish_reason == "error":
            raise ModelError(f"the provider stopped the reply: {reason}")
        elif not reason and response.provider_url:  # a model in this process gives no reason
            raise ModelError("the stream ended before the reply did")
        else:
            self._check.require_whole_reply()
            yield from self._check.release()

    def _start(self, index: int, part: ai.ModelResponsePart) -> Iterator[Part]:
        if isinstance(part, ai.TextPart):
            if (part.provider_details or {}).get("phase") == "commentary":
                self._commentary.add(index)
            yield from self._text(index, part.content)
        elif isinstance(part, ai.ThinkingPart):
            yield Reasoning(part.content)
        elif isinstance(part, ai.ToolCallPart):
            self._has_content = True
            yield from self._check.add_native_call()
            # The kernel joins pieces by their id, and some servers give one id to several calls.
            id = part.tool_call_id
            id = self._call_ids.setdefault(index, f"{id}_{index}" if id in self._call_ids.values() else id)
            yield ToolCall(self._names.get(part.tool_name, part.tool_name), _as_json(part.args), id=id)

    def _text(self, index: int, text: str) -> Iterator[Part]:
        if index in self._commentary:
            yield Commentary(text)
        elif text:
            self._has_content = True
            yield from self._check.add_text(text)

    def _note(self, index: int, part: ai.ModelResponsePart) -> Iterator[Part]:
        """Keep what the provider wants back with this part, such as its signature."""
        fields = _fields(part, "id", "provider_name", "provider_details")
        source = _fields(self._response, "model_name", "provider_name", "canonical_system")
        noted = {"part": fields, "response": source}
        is_signed = "provider_details" in fields
        if isinstance(part, ai.ThinkingPart):
            fields |= {"content": part.content, **_fields(part, "signature")}
            yield from self._order.note("thinking", noted, needed=True)
        elif isinstance(part, ai.ToolCallPart):
            yield from self._order.note("call", noted, needed=is_signed)
        elif isinstance(part, ai.TextPart) and index in self._commentary:
            self._check.add_remark(part.content)
            yield Commentary("\n")
            yield from self._order.note("commentary", noted | {"text": part.content}, needed=True)
        elif isinstance(part, ai.TextPart):
            yield from self._order.note("text", noted, chars=len(part.content), needed=is_signed)

    def _accounts(self, *, final: bool) -> Iterator[ResponseInfo | Usage]:
        response, usage = self._response, self._response.usage
        yield ResponseInfo(
            id=response.provider_response_id or "", model=response.model_name, finish_reason=self.stop_reason
        )
        if usage.input_tokens or usage.output_tokens:
            yield reported_usage(
                usage.input_tokens,
                usage.output_tokens,
                final=final and bool(self.stop_reason or not response.provider_url),
                cached_tokens=usage.cache_read_tokens,
                cache_write_tokens=usage.cache_write_tokens,
                cost=None if usage.cost is None else float(usage.cost),
            )


def _as_json(arguments: str | Mapping[str, object] | None) -> str:
    return json.dumps(arguments, ensure_ascii=False) if isinstance(arguments, Mapping) else arguments or ""


def _fields(record: object, *names: str) -> dict[str, Any]:
    values = {name: getattr(record, name) for name in names}
    return {name: to_jsonable_python(value, fallback=str) for name, value in values.items() if value}
