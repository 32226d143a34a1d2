"""A model that asks for eight lookups and then answers, over HTTP, in a process of its own."""

import json
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from fanjoin.bench.cases.support.servers import serve_parent, server_process
from fanjoin.bench.peers.workloads import ANSWER, KEYS, tokens, value_of
from fanjoin.bench.simulation.http_server import HttpRequest, HttpResponse, serve

# The peers' clients insist on fields that the simulated provider leaves out.
_ENVELOPE = {"id": "chatcmpl-1", "created": 1_700_000_000, "model": "scripted"}
_USAGE = {"prompt_tokens": 100, "completion_tokens": 20, "total_tokens": 120}

_PLAN = "".join(f'{number}. lookup("{key}")\n' for number, key in enumerate(KEYS, 1)) + "9. join()"
_CALLS = [
    {
        "id": f"call_{n}",
        "type": "function",
        "function": {"name": "lookup", "arguments": json.dumps({"key": key})},
    }
    for n, key in enumerate(KEYS)
]


@asynccontextmanager
async def model_server() -> AsyncIterator[str]:
    """Gives the base URL."""
    async with server_process(__name__) as url:
        yield f"{url}/v1"


def reply_to(request: Any) -> dict[str, Any]:
    """The answer goes only to a request that holds every result."""
    said, native = json.dumps(request["messages"]), "tools" in request
    if all(value_of(key) in said for key in KEYS):
        return {"content": ANSWER if native else f"Final Answer: {ANSWER}"}
    return {"content": None, "tool_calls": _CALLS} if native else {"content": _PLAN}


@asynccontextmanager
async def _handle(request: HttpRequest) -> AsyncIterator[HttpResponse]:
    message = reply_to(request.json)
    finish = "tool_calls" if "tool_calls" in message else "stop"
    if request.json.get("stream"):
        yield HttpResponse(_events(message, finish))
    else:
        choice = {"index": 0, "message": {"role": "assistant", **message}, "finish_reason": finish}
        body = {**_ENVELOPE, "object": "chat.completion", "choices": [choice], "usage": _USAGE}
        yield HttpResponse(json.dumps(body).encode(), headers={"content-type": "application/json"})


async def _events(message: dict[str, Any], finish: str) -> AsyncGenerator[bytes, None]:
    yield _delta({"role": "assistant"})
    for token in tokens(message["content"] or ""):
        yield _delta({"content": token})
    for index, call in enumerate(message.get("tool_calls", ())):
        yield _delta(
            {"tool_calls": [{**call, "index": index, "function": call["function"] | {"arguments": ""}}]}
        )
        for token in tokens(call["function"]["arguments"]):
            yield _delta({"tool_calls": [{"index": index, "function": {"arguments": token}}]})
    yield _delta({}, finish)
    yield _event(choices=[], usage=_USAGE)
    yield b"data: [DONE]\n\n"


def _delta(delta: dict[str, Any], finish: str | None = None) -> bytes:
    return _event(choices=[{"index": 0, "delta": delta, "finish_reason": finish}])


def _event(**fields: Any) -> bytes:
    return f"data: {json.dumps({**_ENVELOPE, 'object': 'chat.completion.chunk', **fields})}\n\n".encode()


if __name__ == "__main__":
    serve_parent(serve(_handle))
