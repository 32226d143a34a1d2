"""A chat completions server on loopback that follows a script."""

import json
from contextlib import asynccontextmanager

from fanjoin.bench.simulation.http_server import HttpResponse, serve


def event(delta=None, finish=None, **fields):
    chunk = {"choices": [{"index": 0, "delta": delta or {}, "finish_reason": finish}], **fields}
    return f"data: {json.dumps(chunk, ensure_ascii=False)}\n\n".encode()


DONE = b"data: [DONE]\n\n"


def says(text):
    return HttpResponse(event({"content": text}) + event(finish="stop") + DONE)


def calls(name, **args):
    call = {"index": 0, "id": "c1", "function": {"name": name, "arguments": json.dumps(args)}}
    return HttpResponse(event({"tool_calls": [call]}) + event(finish="tool_calls") + DONE)


def refuses(status, message, **headers):
    body = json.dumps({"error": {"message": message}}).encode()
    return HttpResponse(body, status, {"content-type": "application/json", **headers})


@asynccontextmanager
async def provider(*script):
    """Gives its URL and requests.

    Each step is a response, text, or a function of the request. The last one repeats.
    """
    requests = []

    @asynccontextmanager
    async def respond(request):
        step = script[min(len(requests), len(script) - 1)]
        requests.append(request)
        step = step(request) if callable(step) else step
        yield says(step) if isinstance(step, str) else step

    async with serve(respond) as url:
        yield f"{url}/v1", requests
