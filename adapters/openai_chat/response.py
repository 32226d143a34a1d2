"""Reading one HTTP response to its end, and telling a whole reply from a broken one."""

import asyncio
import json
from collections.abc import AsyncGenerator

import httpx

from fanjoin.adapters.openai_chat.wire import ChunkReader
from fanjoin.adapters.provider_errors import status_error, stream_error
from fanjoin.adapters.sse import MAX_EVENT_CHARS, EventReader
from fanjoin.dispatch.faults import Fault
from fanjoin.kernel.errors import ModelError
from fanjoin.kernel.http_faults import advertised_limits
from fanjoin.kernel.model import Accepted, Part

# Once the reply is whole, all that is worth waiting for is its usage, and then the connection's reuse.
_USAGE_SECONDS = 1.0
_DRAIN_SECONDS = 0.02


async def read_response(response: httpx.Response, reader: ChunkReader) -> AsyncGenerator[Part, None]:
    kind = response.headers.get("content-type", "")
    if not response.is_success:
        raise status_error(response.status_code, response.headers, await _whole_body(response))
    if "html" in kind:
        raise ModelError(
            "the reply is a web page, not a completion (check the base URL)", fault=Fault("unavailable")
        )
    yield Accepted(advertised_limits(response.headers))
    if "json" in kind:  # the server ignored `stream`
        for part in (*_read(reader, "", await _whole_body(response), whole=True), *reader.end(saw_done=True)):
            yield part
        return

    events, saw_done, chunks = EventReader(), False, response.aiter_bytes()
    try:
        while True:
            patience = _DRAIN_SECONDS if saw_done else _USAGE_SECONDS if reader.finish_reason else None
            async with asyncio.timeout(patience):
                if (chunk := await anext(chunks, None)) is None:
                    break
            for event, data in events.feed(chunk):
                saw_done = saw_done or data.strip() == "[DONE]"
                for part in () if saw_done else _read(reader, event, data):
                    yield part
    except (TimeoutError, httpx.TransportError):
        if not (saw_done or reader.finish_reason):
            raise
    if not response.num_bytes_downloaded and not reader.finish_reason and not saw_done:
        raise ModelError("the reply was empty; some servers answer so when the prompt is too long")
    for part in reader.end(saw_done=saw_done):
        yield part


def _read(reader: ChunkReader, event: str, data: str | bytes, *, whole: bool = False) -> list[Part]:
    try:
        chunk = json.loads(data)
        if event == "error":
            raise stream_error(chunk)
        return list(reader.read(chunk, whole=whole))
    except (ValueError, TypeError, AttributeError, LookupError, RecursionError):
        text = data if isinstance(data, str) else data.decode(errors="replace")
        raise ModelError(
            text if event == "error" else f"the reply is not a chat completion: {text}"
        ) from None


async def _whole_body(response: httpx.Response) -> bytes:
    body = bytearray()
    async for chunk in response.aiter_bytes():
        body += chunk
        if len(body) > MAX_EVENT_CHARS:
            raise ModelError(
                f"HTTP {response.status_code}, with a body of more than {MAX_EVENT_CHARS:,} bytes"
            )
    return bytes(body)
