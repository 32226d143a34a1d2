"""The two ways to a simulated provider: a `Model` in process, and chat completions over HTTP."""

import asyncio
import json
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping
from contextlib import AbstractAsyncContextManager, aclosing, asynccontextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Unpack

from fanjoin.adapters.http.provider_errors import status_error
from fanjoin.bench.simulation.http_server import Handler, HttpRequest, HttpResponse
from fanjoin.dispatch.checks import require_seconds
from fanjoin.dispatch.http_faults import advertised_limits
from fanjoin.kernel.errors import ModelError
from fanjoin.kernel.models.model import (
    Accepted,
    Message,
    Model,
    ModelOptions,
    Part,
    Request,
    TokenCap,
    ToolCall,
)
from fanjoin.kernel.records import Usage


class Response(NamedTuple):
    """A simulated provider's response, before it is put into either transport."""

    status: int
    headers: dict[str, str]
    body: str | AsyncGenerator[Part, None]
    """An error's message, or the reply."""


Respond = Callable[[Request], AbstractAsyncContextManager[Response]]


class InProcessModel(Model):
    """A model that calls a simulated provider directly, with no sockets."""

    def __init__(
        self, respond: Respond, *, max_tokens: int | None, timeout: float, **options: Unpack[ModelOptions]
    ) -> None:
        super().__init__("simulated", max_tokens=max_tokens, **options)
        require_seconds("timeout", timeout)
        self._respond, self._timeout = respond, timeout

    async def stream(self, request: Request) -> AsyncGenerator[Part, None]:
        async with self._respond(replace(request, max_tokens=request.max_tokens or self.max_tokens)) as (
            status,
            headers,
            body,
        ):
            if isinstance(body, str):
                raise status_error(status, headers, body.encode())
            yield Accepted(advertised_limits(headers))
            async with aclosing(body):
                while (part := await self._next(body)) is not None:
                    yield part

    async def _next(self, parts: AsyncGenerator[Part, None]) -> Part | None:
        try:
            async with asyncio.timeout(self._timeout):
                return await anext(parts, None)
        except TimeoutError:
            raise ModelError("the server stopped sending, and the request timed out") from None


def chat_completions(respond: Respond) -> Handler:
    @asynccontextmanager
    async def handle(request: HttpRequest) -> AsyncIterator[HttpResponse]:
        async with respond(_read_request(request.json)) as (status, headers, body):
            if isinstance(body, str):
                error = json.dumps({"error": {"message": body}}).encode()
                yield HttpResponse(error, status, headers | {"content-type": "application/json"})
            elif request.json.get("stream"):
                yield HttpResponse(_events(body), status, headers | {"content-type": "text/event-stream"})
            else:
                yield HttpResponse(await _whole(body), status, headers | {"content-type": "application/json"})

    return handle


@dataclass(frozen=True)
class _OfferedTool:
    """A tool as a request over HTTP describes it."""

    name: str
    description: str
    schema: Mapping[str, Any]


def _read_request(body: Any) -> Request:
    functions = [each["function"] for each in body.get("tools", ())]
    return Request(
        messages=tuple(map(_read_message, body["messages"])),
        tools=tuple(
            _OfferedTool(each["name"], each.get("description", ""), each.get("parameters", {}))
            for each in functions
        ),
        parallel_tool_calls=body.get("parallel_tool_calls", True),
        max_tokens=body.get("max_completion_tokens") or body.get("max_tokens"),
    )


def _read_message(message: Any) -> Message:
    calls = [(each["function"], each["id"]) for each in message.get("tool_calls") or ()]
    return Message(
        message["role"],
        message.get("content") or "",
        tool_calls=tuple(ToolCall(function["name"], function["arguments"], id=id) for function, id in calls),
        tool_call_id=message.get("tool_call_id"),
    )


async def _events(parts: AsyncGenerator[Part, None]) -> AsyncGenerator[bytes, None]:
    indexes: dict[str, int] = {}
    finish = "stop"
    async with aclosing(parts):
        async for part in parts:
            match part:
                case str():
                    yield _event({"content": part})
                case ToolCall():
                    finish = "tool_calls"
                    yield _event(
                        {"tool_calls": [{"index": indexes.setdefault(part.id, len(indexes)), **_call(part)}]}
                    )
                case TokenCap():
                    finish = "length"
                case Usage():
                    yield _event({}, finish, usage=_usage(part)) + b"data: [DONE]\n\n"


async def _whole(stream: AsyncGenerator[Part, None]) -> bytes:
    parts = [part async for part in stream]
    calls: dict[str, ToolCall] = {}
    for piece in (part for part in parts if isinstance(part, ToolCall)):
        known = calls.get(piece.id)
        calls[piece.id] = replace(known, arguments=known.arguments + piece.arguments) if known else piece
    text = "".join(part for part in parts if isinstance(part, str))
    message = {
        "role": "assistant",
        "content": text,
        "tool_calls": [_call(each) for each in calls.values()] or None,
    }
    finish = "length" if TokenCap() in parts else "tool_calls" if calls else "stop"
    usage = next(_usage(part) for part in parts if isinstance(part, Usage))
    return json.dumps(
        {"choices": [{"index": 0, "message": message, "finish_reason": finish}], "usage": usage}
    ).encode()


def _event(delta: dict[str, Any], finish: str | None = None, **fields: Any) -> bytes:
    chunk = {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}], **fields}
    return f"data: {json.dumps(chunk)}\n\n".encode()


def _call(piece: ToolCall) -> dict[str, Any]:
    if not piece.name:
        return {"function": {"arguments": piece.arguments}}
    return {
        "id": piece.id,
        "type": "function",
        "function": {"name": piece.name, "arguments": piece.arguments},
    }


def _usage(usage: Usage) -> dict[str, int]:
    prompt, reply = usage.input_tokens, usage.output_tokens
    return {"prompt_tokens": prompt, "completion_tokens": reply, "total_tokens": prompt + reply}
