"""`OpenAIChat`: one streamed request for each reply."""

import json
import os
import re
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from typing import Any

import httpx

from fanjoin.adapters.connections import Connections
from fanjoin.adapters.openai_chat.response import read_response
from fanjoin.adapters.openai_chat.wire import ChunkReader, request_body
from fanjoin.adapters.provider_errors import one_safe_line, transport_message
from fanjoin.dispatch.checks import require_count, require_instance, require_seconds
from fanjoin.dispatch.limits import Limits
from fanjoin.kernel.errors import ModelError
from fanjoin.kernel.model import Part, Request

_OPENAI = "https://api.openai.com/v1"


class OpenAIChat:
    """A model behind `POST {base_url}/chat/completions`.

    Args:
        base_url: By default `OPENAI_BASE_URL`, or else OpenAI's own.
        api_key: By default `OPENAI_API_KEY`. Other servers may need none.
        max_tokens: A cap on every reply.
        timeout: Seconds that the server may stay silent.
        options: More fields for every request, such as `{"temperature": 0}`. `None` removes a field.
        client: The caller's own client, which is used as it is and never closed.
    """

    _use_proxies = True

    def __init__(
        self,
        name: str,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        limits: Limits | None = None,
        max_tokens: int | None = None,
        timeout: float = 300,
        options: Mapping[str, Any] | None = None,
        client: httpx.AsyncClient | None = None,
    ) -> None:
        if not isinstance(name, str) or not name.strip():
            raise ValueError(f"a model needs a name, and {name!r} is none")
        if limits is not None:
            require_instance("limits", limits, Limits)
        if max_tokens is not None:
            require_count("max_tokens", max_tokens, least=1)
        require_seconds("timeout", timeout)
        self.name, self.limits, self.max_tokens = name, limits, max_tokens
        self._url = _endpoint(base_url or os.environ.get("OPENAI_BASE_URL") or _OPENAI)
        self._key = (os.environ.get("OPENAI_API_KEY", "") if api_key is None else api_key).strip()
        if not re.fullmatch(r"[ -~]*", self._key):
            raise ValueError("the API key holds a line break or a character that is not ASCII")
        self._options = json.loads(json.dumps(dict(options or {})))
        self._connections = Connections(client=client, timeout=timeout, use_proxies=self._use_proxies)

    def __repr__(self) -> str:
        return f"OpenAIChat({self.name!r} at {self._address})"

    async def stream(self, request: Request) -> AsyncGenerator[Part, None]:
        try:
            async with (
                self._connections.post(self._url, self._headers(), self._body(request)) as response,
                aclosing(read_response(response, ChunkReader(request))) as parts,
            ):
                async for part in parts:
                    yield part
        except (httpx.HTTPError, ModelError) as error:
            message = error.reason if isinstance(error, ModelError) else transport_message(error)
            secrets = [self._key, self._url.password, *self._url.params.values()]
            raise ModelError(f"{self.name} at {self._address}: {one_safe_line(message, secrets)}") from None

    async def aclose(self) -> None:
        await self._connections.aclose()

    @property
    def _address(self) -> str:
        """The base URL, without the parts that may hold credentials."""
        return str(self._url.copy_with(userinfo=b"", query=None)).removesuffix("/chat/completions")

    def _headers(self) -> dict[str, str]:
        headers = {"content-type": "application/json", "accept": "text/event-stream, application/json"}
        if self._key:
            headers["authorization"] = f"Bearer {self._key}"
        elif self._address == _OPENAI:
            raise ModelError("there is no API key: set OPENAI_API_KEY")
        return headers

    def _body(self, request: Request) -> bytes:
        body = {"model": self.name, **request_body(request), **self._options}
        if cap := request.max_tokens or self.max_tokens:
            # OpenAI's newer models refuse the old field, and other servers refuse or ignore the new one.
            is_openai = self._url.host.endswith(("openai.com", "azure.com")) or re.match(
                r"o\d|gpt-[5-9]", self.name
            )
            body["max_completion_tokens" if is_openai else "max_tokens"] = cap
        text = json.dumps(
            {name: value for name, value in body.items() if value is not None}, ensure_ascii=False
        )
        return text.encode(errors="replace")  # a lone surrogate in some result must not fail the request


def _endpoint(base_url: str) -> httpx.URL:
    try:
        url = httpx.URL(base_url.strip())
    except httpx.InvalidURL as error:
        raise ValueError(f"the base URL is not valid: {error}") from None
    if url.scheme not in ("http", "https") or not url.host or (url.port or 0) > 65535:
        raise ValueError("the base URL must look like http://host:port/v1 or https://host/v1")
    return url.copy_with(path=url.path.rstrip("/").removesuffix("/chat/completions") + "/chat/completions")
