"""Sending through the caller's `httpx2.AsyncClient`, as users of the makers' SDKs have one.

It is a fork of httpx, with the same interface but classes of its own. They are translated here.
"""

from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from typing import Any

import httpx
import httpx2

from fanjoin.dispatch.concurrency import shielded


async def post(
    client: httpx2.AsyncClient, url: httpx.URL, headers: httpx.Headers, body: bytes, timeout: httpx.Timeout
) -> httpx.Response:
    request = client.build_request(
        "POST", str(url), headers=headers.raw, content=body, timeout=httpx2.Timeout(**timeout.as_dict())
    )
    with _httpx_errors():
        response = await client.send(request, stream=True, follow_redirects=False)
    kept = [(name, value) for name, value in response.headers.raw if name.lower() != b"content-encoding"]
    return httpx.Response(response.status_code, headers=kept, stream=_DecodedBody(response))


class _DecodedBody(httpx.AsyncByteStream):
    """An httpx2 response's body, as httpx reads one."""

    def __init__(self, response: httpx2.Response) -> None:
        self._response, self._stream = response, response.stream

    async def __aiter__(self) -> AsyncIterator[bytes]:
        with _httpx_errors():
            async for chunk in self._response.aiter_bytes():
                yield chunk

    async def aclose(self) -> None:
        # Not through the response, which counts as closed even if its closing was cancelled.
        if isinstance(self._stream, httpx2.AsyncByteStream):
            await shielded(self._stream.aclose())


@contextmanager
def _httpx_errors() -> Iterator[None]:
    try:
        yield
    except httpx2.RequestError as error:
        twin: Any = getattr(httpx, type(error).__name__, httpx.TransportError)
        raise twin(str(error)) from None
