"""Reading a body in any provider's format, and telling a whole reply from a broken one. No I/O."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

from pydantic_core import from_json

from fanjoin.adapters.http.conversation import wire_name
from fanjoin.adapters.http.provider_errors import stream_error
from fanjoin.adapters.http.sse import MAX_EVENT_CHARS, EventReader
from fanjoin.dispatch.faults import Fault
from fanjoin.kernel.errors import CutOff, ModelError
from fanjoin.kernel.models.model import LogProbs, Part, Reasoning, Request, ResponseInfo, TokenCap
from fanjoin.kernel.records import Usage

# The reasons that providers give for ending a reply. Any other is taken for the model's own choice.
_CAPPED = re.compile(r"length|max_(?:output_)?tokens|context_window")
_FAILED = re.compile(r"error|abort|insufficient|malformed|failed|cancelled")
_FORBIDDEN = re.compile(r"filter|safety|sensitive|recitation|prohibited|incomplete")

_MAX_REFUSAL_CHARS = 4000


class ReplyReader(ABC):
    """The base of readers that turn a response's body into the parts of a reply.

    A subclass gives `_event` for each event of a stream, and `_unstreamed` for a body sent whole.
    """

    _expected: str
    """What the format calls a reply."""

    def __init__(self, request: Request, origin: str) -> None:
        self._request, self._origin = request, origin
        self._events = EventReader()
        self._streams: bool | None = None
        self._body = bytearray()
        self._refusal = ""
        self._is_described = False
        self.stop_reason: str | None = None
        """Once it is set the reply is whole, though its usage may be still to come."""
        self.done = False
        """Nothing more is to come."""

    def feed(self, chunk: bytes) -> Iterator[Part]:
        if self._streams is None and (start := chunk.lstrip()[:1]):
            self._streams = start not in b"{["  # servers mislabel both kinds
        if self._streams:
            return self._read(self._events.feed(chunk))
        if len(self._body) + len(chunk) > MAX_EVENT_CHARS:
            raise ModelError(
                f"the server sent a body of more than {MAX_EVENT_CHARS:,} bytes", fault=Fault("final")
            )
        self._body += chunk
        return iter(())

    def end(self) -> Iterator[Part]:
        """Raise unless the reply ended as the model meant it to, or at its token cap."""
        if self._streams is None:
            raise ModelError("the reply was empty; some servers answer so when the prompt is too long")
        if not self._streams:
            yield from self._read([("", self._body.decode(errors="replace"))])
        if self.stop_reason:
            yield ResponseInfo(finish_reason=self._finish_reason())
        yield from self._last_parts()
        reason = str(self.stop_reason).lower()
        if self._refusal or reason == "refusal":
            raise ModelError(f"the model refused: {self._refusal or 'no reason given'}", fault=Fault("final"))
        if not self.stop_reason:
            said = self._events.stray_text()
            raise ModelError("the stream ended before the reply did" + (said and f": {said}"))
        if reason == "pause_turn":
            raise CutOff("the provider paused the reply, as its own tools took too many steps")
        if _CAPPED.search(reason):
            yield TokenCap()
        elif (failed := _FAILED.search(reason)) or _FORBIDDEN.search(reason):
            fault = Fault("transient" if failed else "final")
            raise ModelError(f"the provider stopped the reply: {self.stop_reason}", fault=fault)

    @abstractmethod
    def _event(self, event: Any) -> Iterator[Part]: ...

    @abstractmethod
    def _unstreamed(self, reply: Any) -> Iterator[Part]: ...

    def _last_parts(self) -> Iterator[Part]:
        yield from ()

    def _finish_reason(self) -> str:
        return str(self.stop_reason)

    def _describe(self, reply: Any) -> Iterator[ResponseInfo]:
        """Give the reply's id and model, the first time that they are named."""
        if not self._is_described and (reply.get("id") or reply.get("model")):
            self._is_described = True
            yield ResponseInfo(id=str(reply.get("id") or ""), model=str(reply.get("model") or ""))

    def _read(self, events: list[tuple[str, str]]) -> Iterator[Part]:
        for kind, data in events:
            self.done = self.done or data.strip() == "[DONE]"
            if self.done or (kind and not _is_of_the_reply(kind, data)) or data.isspace():
                continue
            try:
                body = _from_json(data)
                if kind == "error" or isinstance(body, list):
                    raise stream_error(body)
                if self._streams:
                    yield from self._event(body)
                elif body.get("error") and "usage" not in body:
                    raise stream_error(body)
                else:
                    yield from self._describe(body)
                    yield from self._unstreamed(body)
            except (ValueError, TypeError, AttributeError, LookupError, OverflowError, RecursionError):
                raise ModelError(
                    data if kind == "error" else f"the reply is not {self._expected}: {data}"
                ) from None

    def _refuse(self, words: str) -> Reasoning:
        """Note a refusal's text. It is given as reasoning: paid for, but not read as a plan or answer."""
        self._refusal = (self._refusal + words)[:_MAX_REFUSAL_CHARS]
        return Reasoning(words)

    def _tool_name(self, sent: str) -> str:
        names = [tool.name for tool in self._request.tools] if sent else []
        return sent if sent in names else next((name for name in names if wire_name(name) == sent), sent)


def _is_of_the_reply(kind: str, data: str) -> bool:
    """Whether a named event is part of the reply. A gateway may add events of its own, with any content."""
    return kind in ("message", "error") or (kind != "ping" and data.lstrip().startswith("{"))


def _from_json(data: str) -> Any:
    """pydantic's parser takes a third of the time. But it refuses half of a surrogate pair, as in a token."""
    try:
        return from_json(data)
    except ValueError:
        return json.loads(data)


def reported_usage(prompt: int, reply: int, *, final: bool = True, **details: Any) -> Usage:
    """Servers send zero, or nothing, for what they have not counted. The kernel estimates that part."""
    return Usage(
        input_tokens=prompt, output_tokens=reply, estimated=not (final and prompt and reply), **details
    )


def log_probs(tokens: Any) -> LogProbs:
    return LogProbs(tuple(float(token["logprob"]) for token in tokens))


def count(*spellings: Any) -> int:
    """A count of tokens, from the first of these fields that the server filled."""
    return max(int(next(filter(None, spellings), 0)), 0)
