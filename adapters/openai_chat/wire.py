"""The chat completions format, in and out. No I/O."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from fanjoin.adapters.provider_errors import stream_error
from fanjoin.dispatch.faults import Fault
from fanjoin.kernel.errors import ModelError
from fanjoin.kernel.model import LogProbs, Message, Part, Reasoning, Request, TokenCap, ToolCall
from fanjoin.kernel.records import Usage
from fanjoin.kernel.values import digest, to_text


def wire_name(name: str) -> str:
    """A tool's name within what providers allow."""
    plain = re.sub(r"[^A-Za-z0-9_-]", "_", name)
    return name if plain == name and len(name) <= 64 else f"{plain[:57]}_{digest(name)[:6]}"


def request_body(request: Request) -> dict[str, Any]:
    body: dict[str, Any] = {
        "messages": [_message(each) for each in request.messages],
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    if request.tools:
        functions = [
            {"name": wire_name(tool.name), "description": tool.description, "parameters": tool.schema}
            for tool in request.tools
        ]
        body["tools"] = [{"type": "function", "function": function} for function in functions]
        if not request.parallel_tool_calls:
            body["parallel_tool_calls"] = False
    return body


def _message(message: Message) -> dict[str, Any]:
    wire: dict[str, Any] = {"role": message.role, "content": message.text}
    if message.tool_calls:
        wire["content"] = message.text or None
        wire["tool_calls"] = [
            {
                "id": call.id,
                "type": "function",
                "function": {"name": wire_name(call.name), "arguments": call.arguments},
            }
            for call in message.tool_calls
        ]
    if message.tool_call_id is not None:
        wire["tool_call_id"] = message.tool_call_id
    return wire


class _OpenCall(NamedTuple):
    given_id: str
    id: str
    arguments: list[str]

    def is_whole(self) -> bool:
        with suppress(ValueError):
            return json.loads("".join(self.arguments)) is not None
        return False


class ChunkReader:
    """Turns the chunks of one completion, or one whole completion, into parts."""

    def __init__(self, request: Request) -> None:
        self._names = {wire_name(tool.name): tool.name for tool in request.tools}
        self._open_calls: dict[int | None, _OpenCall] = {}
        self._ids: set[str] = set()
        self._earlier_calls = sum(len(message.tool_calls) for message in request.messages)
        self._refusal = ""
        self._only_usage = False
        self.finish_reason: str | None = None

    def read(self, chunk: Mapping[str, Any], *, whole: bool) -> Iterator[Part]:
        groq = chunk.get("x_groq") or {}
        if error := chunk.get("error") or groq.get("error"):
            raise stream_error(error)
        choices = [choice for choice in chunk.get("choices") or () if not choice.get("index")]
        for choice in choices:
            # Perplexity streams the whole message so far beside each delta.
            yield from self._delta(choice.get("message" if whole else "delta") or {}, whole=whole)
            if scored := (choice.get("logprobs") or {}).get("content"):
                yield LogProbs(tuple(float(token["logprob"]) for token in scored))
            self.finish_reason = choice.get("finish_reason") or ("stop" if whole else self.finish_reason)
        if usage := chunk.get("usage") or groq.get("usage"):
            self._only_usage = not choices
            if "prompt_tokens" in usage or "completion_tokens" in usage:
                yield _usage(usage)

    def end(self, *, saw_done: bool) -> Iterator[Part]:
        """Raise unless the reply ended as the model meant it to, or at its token cap."""
        if self._refusal:
            raise ModelError(f"the model refused: {self._refusal}", fault=Fault("final"))
        if self.finish_reason in ("length", "model_length"):
            yield TokenCap()
        elif self.finish_reason in ("content_filter", "error", "insufficient_system_resource", "abort"):
            fault = Fault("final" if self.finish_reason == "content_filter" else "transient")
            raise ModelError(f"the provider stopped the reply: {self.finish_reason}", fault=fault)
        elif self.finish_reason is None and not (saw_done and self._only_usage):
            raise ModelError("the stream ended before the reply did")

    def _delta(self, delta: Mapping[str, Any], *, whole: bool) -> Iterator[Part]:
        if reasoning := delta.get("reasoning_content") or delta.get("reasoning"):
            yield Reasoning(str(reasoning))
        if refusal := delta.get("refusal"):
            self._refusal = (self._refusal + refusal)[:1000]
            yield Reasoning(refusal)
        content = delta.get("content") or []
        blocks: list[Any] = [{"type": "text", "text": content}] if isinstance(content, str) else content
        for block in blocks:
            if block.get("type") == "text":
                yield block["text"]
            else:
                yield Reasoning("".join(each.get("text", "") for each in block.get("thinking") or ()))
        for position, piece in enumerate(delta.get("tool_calls") or ()):
            function = piece.get("function") or {}
            name, arguments = function.get("name") or "", function.get("arguments") or ""
            index, text = position if whole else piece.get("index"), to_text(arguments)
            call = self._call(index, piece.get("id") or "", name, text)
            call.arguments.append(text)
            yield ToolCall(self._names.get(name, name), text, id=call.id)

    def _call(self, index: int | None, given: str, name: str, text: str) -> _OpenCall:
        """Servers omit ids, repeat them, omit indexes, or give every call index 0."""
        known = self._open_calls.get(index)
        if (
            known is None
            or (given != known.given_id if given else name and index is None)
            or (name and text.startswith("{") and known.is_whole())
        ):
            # Mistral accepts nothing but nine letters or digits.
            ours = (
                given
                if given and given not in self._ids
                else f"call{self._earlier_calls + len(self._ids):05}"
            )
            self._ids.add(ours)
            known = self._open_calls[index] = _OpenCall(given, ours, [])
        self._open_calls[None] = known
        return known


def _usage(usage: Mapping[str, Any]) -> Usage:
    cost = usage.get("cost")
    return Usage(
        input_tokens=int(usage.get("prompt_tokens") or 0),
        output_tokens=int(usage.get("completion_tokens") or 0),
        cached_tokens=int((usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0),
        cost=cost if isinstance(cost, int | float) else None,
    )
