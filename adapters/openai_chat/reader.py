"""Reading a chat completion, in all the ways that servers write one. No I/O."""

import json
import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from fanjoin.adapters.http.provider_errors import stream_error
from fanjoin.adapters.http.reply_reader import ReplyReader, count, log_probs, reported_usage
from fanjoin.kernel.models.model import Opaque, Part, Reasoning, Request, ToolCall
from fanjoin.kernel.records import Usage
from fanjoin.kernel.values.convert import to_text


class _OpenCall(NamedTuple):
    """A tool call whose arguments are still streaming, with the server's id for it and ours."""

    given_id: str
    id: str
    arguments: list[str]

    def is_whole(self) -> bool:
        with suppress(ValueError):
            return json.loads("".join(self.arguments)) is not None
        return False


class _Thinking:
    """The fields of a message that its server wants back if the message calls tools."""

    def __init__(self) -> None:
        self._field = ""
        self._texts: list[str] = []
        self._details: list[dict[str, Any]] = []
        self._extra: Any = None

    def add(self, delta: Mapping[str, Any]) -> str:
        """Give the thinking in `delta` that can be read."""
        self._extra = delta.get("extra_content") or self._extra
        details = delta.get("reasoning_details") or ()
        for piece in details:
            self._add_detail(piece)
        field = "reasoning_content" if delta.get("reasoning_content") else "reasoning"
        if not (text := delta.get(field)):
            return "".join(piece.get("text") or piece.get("summary") or "" for piece in details)
        self._field = field
        self._texts.append(str(text))
        return str(text)

    def fields(self) -> dict[str, Any]:
        fields = {"extra_content": self._extra} if self._extra else {}
        if self._details:
            return fields | {"reasoning_details": self._details}
        return fields | {self._field: "".join(self._texts)} if self._texts else fields

    def _add_detail(self, piece: Mapping[str, Any]) -> None:
        """A signature covers a whole block, so OpenRouter's fragments must be joined again."""
        block = self._details[-1] if self._details else {}
        differs = any(piece.get(key) != block.get(key) for key in ("type", "index"))
        if not block or differs or "data" in piece or (block.get("signature") and piece.get("text")):
            self._details.append(dict(piece))
            return
        for key, value in piece.items():
            if value:
                block[key] = (block.get(key) or "") + value if key in ("text", "summary") else value


class ChatReader(ReplyReader):
    """The reader of a chat completion, streamed or whole."""

    _expected = "a chat completion"

    def __init__(self, request: Request, origin: str) -> None:
        super().__init__(request, origin)
        self._open_calls: dict[int | None, _OpenCall] = {}
        self._ids: set[str] = set()
        self._thinking, self._thinking_given = _Thinking(), "{}"
        self._early_extra: Any = None
        self._only_usage = False

    def _event(self, event: Any) -> Iterator[Part]:
        if not self._is_described:  # or every token would pay for a generator
            yield from self._describe(event)
        groq = event.get("x_groq") or {}
        error, choices = event.get("error") or groq.get("error"), event.get("choices") or ()
        for choice in choices:
            if choice.get("index"):
                continue
            # Perplexity streams the whole message so far beside each delta.
            if delta := choice.get("delta" if self._streams else "message"):
                if len(delta) == 1 and isinstance(text := delta.get("content"), str) and text:
                    yield text  # nearly every event
                else:
                    yield from self._delta(delta)
            if scored := (choice.get("logprobs") or {}).get("content"):
                yield log_probs(scored)
            self.stop_reason = choice.get("finish_reason") or self.stop_reason
            error = error or choice.get("error")
        if reported := event.get("usage") or groq.get("usage"):
            self._only_usage = not choices
            usage = _usage(reported)
            if usage.input_tokens or usage.output_tokens:  # zeros must not replace an earlier count
                yield usage
        if error := error or (event.get("object") == "error" and event):
            raise stream_error(error)

    def _unstreamed(self, reply: Any) -> Iterator[Part]:
        yield from self._event(reply)
        if "message" not in reply["choices"][0]:
            raise LookupError
        self.stop_reason = self.stop_reason or "stop"

    def _last_parts(self) -> Iterator[Part]:
        if self.done and self._only_usage:  # Snowflake gives no reason
            self.stop_reason = self.stop_reason or "stop"
        if self._ids:
            yield from self._thinking_so_far()

    def _delta(self, delta: Mapping[str, Any]) -> Iterator[Part]:
        content = delta.get("content") or ()
        if thought := self._thinking.add(delta):
            yield Reasoning(thought)
        if refusal := delta.get("refusal"):
            yield self._refuse(refusal)
        blocks: Any = [{"type": "text", "text": content}] if isinstance(content, str) else content
        for block in blocks:
            if block.get("type") == "text":
                yield block["text"]
            else:
                yield Reasoning("".join(each.get("text", "") for each in block.get("thinking") or ()))
        for position, piece in enumerate(delta.get("tool_calls") or ()):
            yield from self._call_piece(piece, piece.get("index") if self._streams else position)

    def _call_piece(self, piece: Mapping[str, Any], index: int | None) -> Iterator[Part]:
        function, extra = piece.get("function") or {}, piece.get("extra_content")
        given, name = piece.get("id") or "", function.get("name") or ""
        text = to_text(function.get("arguments") or "")
        if not (given or name or text or index in self._open_calls):
            self._early_extra = extra or self._early_extra  # Gemini's signature, ahead of its call
            return
        if not self._ids:
            yield from self._thinking_so_far()  # now, as the call may run even if the reply breaks off
        call = self._call(index, given, name, text)
        if extra := extra or self._early_extra:
            self._early_extra = None
            yield Opaque(self._origin, json.dumps({"call": call.id, "extra_content": extra}))
        call.arguments.append(text)
        yield ToolCall(self._tool_name(name), text, id=call.id)

    def _call(self, index: int | None, given: str, name: str, text: str) -> _OpenCall:
        """The call that a piece belongs to. Servers omit or repeat ids, and omit indexes or give all 0."""
        known = self._open_calls.get(index)
        if (
            known is None
            or (given != known.given_id if given else name and index is None)
            or (name and text.startswith("{") and known.is_whole())
        ):
            ours = given
            if not given or given in self._ids:
                earlier = sum(len(message.tool_calls) for message in self._request.messages)
                ours = f"call{earlier + len(self._ids):05}"
            self._ids.add(ours)
            known = self._open_calls[index] = _OpenCall(given, ours, [])
        self._open_calls[None] = known
        return known

    def _thinking_so_far(self) -> Iterator[Opaque]:
        if (fields := json.dumps(self._thinking.fields(), ensure_ascii=False)) != self._thinking_given:
            self._thinking_given = fields
            yield Opaque(self._origin, fields)


def _usage(usage: Mapping[str, Any]) -> Usage:
    prompt, details = count(usage.get("prompt_tokens")), usage.get("prompt_tokens_details") or {}
    cached = map(usage.get, ("prompt_cache_hit_tokens", "num_cached_tokens", "cached_tokens"))
    return reported_usage(
        prompt,
        # Gemini charges for thinking, but counts it only in the total.
        max(count(usage.get("completion_tokens")), count(usage.get("total_tokens")) - prompt),
        cached_tokens=count(details.get("cached_tokens"), *cached),
        cache_write_tokens=count(
            details.get("cache_write_tokens"), details.get("cache_creation_input_tokens")
        ),
        cost=_cost(usage),
    )


def _cost(usage: Mapping[str, Any]) -> float | None:
    cost = usage.get("cost")
    cost = cost.get("total_cost") if isinstance(cost, dict) else cost
    # With the caller's own upstream key, OpenRouter's `cost` is only its fee.
    upstream = (usage.get("cost_details") or {}).get("upstream_inference_cost") if usage.get("is_byok") else 0
    if (
        isinstance(cost, int | float)
        and isinstance(upstream, int | float)
        and 0 <= cost + upstream < math.inf
    ):
        return cost + upstream
    return None
