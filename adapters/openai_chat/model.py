"""`OpenAIChat`: one streamed request for each reply."""

import json
import os
import re
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from typing import Any, Unpack

import httpx

from fanjoin.adapters.connections import Connections
from fanjoin.adapters.openai_chat.response import read_response
from fanjoin.adapters.openai_chat.wire import ChunkReader, request_body
from fanjoin.adapters.provider_errors import one_safe_line, transport_error
from fanjoin.dispatch.checks import require_seconds
from fanjoin.dispatch.faults import Fault
from fanjoin.kernel.errors import ModelError
from fanjoin.kernel.model import Model, ModelOptions, Part, Request

_OPENAI = "https://api.openai.com/v1"
_CAP_FIELDS = ("max_tokens", "max_completion_tokens")


class OpenAIChat(Model):
    """A model behind `POST {base_url}/chat/completions`.

    Args:
        base_url: By default `OPENAI_BASE_URL`, or else OpenAI's own.
        api_key: By default `OPENAI_API_KEY`. Other servers may need none.
        max_tokens: A cap on every reply.
        timeout: Seconds that the server may stay silent.
        options: More fields for every request, such as `{"temperature": 0}`. `None` removes a field.
        client: The caller's own client, which is used as it is and never closed.
        calling: `limits`, `retries`, `hedge`, `fallbacks` and `accounting`.
    """

    _use_proxies = True

    def __init__(
        self,
        name: str,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        max_tokens: int | None = None,
        timeout: float = 300,
        options: Mapping[str, Any] | None = None,
        client: httpx.AsyncClient | None = None,
        **calling: Unpack[ModelOptions],
    ) -> None:
        require_seconds("timeout", timeout)
        self._url = _endpoint(base_url or os.environ.get("OPENAI_BASE_URL") or _OPENAI)
        self._key = (os.environ.get("OPENAI_API_KEY", "") if api_key is None else api_key).strip()
        if not re.fullmatch(r"[ -~]*", self._key):
            raise ValueError("the API key holds a line break or a character that is not ASCII")
        self._options = json.loads(json.dumps(dict(options or {})))
        at_openai = self._url.host.endswith(("openai.com", "azure.com"))
        # OpenAI's newer models refuse the old field, and other servers refuse or ignore the new one.
        is_newer = bool(re.match(r"o\d|gpt-[5-9]", str(name)))
        self._cap_field = _CAP_FIELDS[at_openai or is_newer]
        self._not_taken = {"temperature", "logprobs"} if is_newer else set()
        self._not_taken |= {field for field, value in self._options.items() if value is None}
        for field in _CAP_FIELDS:
            if (cap := self._options.pop(field, None)) is not None:
                self._cap_field, max_tokens = field, cap
        super().__init__(
            name,
            max_tokens=max_tokens,
            **ModelOptions(accounting="openai" if at_openai else "strict") | calling,
        )
        self._connections = Connections(client=client, timeout=timeout, use_proxies=self._use_proxies)

    def __repr__(self) -> str:
        return f"OpenAIChat({self.name!r} at {self._address})"

    async def stream(self, request: Request) -> AsyncGenerator[Part, None]:
        sampling = self._sampling(request)
        try:
            async with (
                self._connections.post(self._url, self._headers(), self._body(request, sampling)) as response,
                aclosing(read_response(response, ChunkReader(request))) as parts,
            ):
                async for part in parts:
                    yield part
        except (httpx.HTTPError, ModelError) as error:
            failure = error if isinstance(error, ModelError) else transport_error(error)
            fault = failure.fault
            if fault.kind == "final" and (
                refused := {field for field in sampling if field in failure.reason}
            ):
                self._not_taken |= refused
                fault = Fault("stale")
            secrets = [self._key, self._url.password, *self._url.params.values()]
            raise ModelError(
                f"{self.name} at {self._address}: {one_safe_line(failure.reason, secrets)}",
                fault=fault,
            ) from None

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
            raise ModelError("there is no API key: set OPENAI_API_KEY", fault=Fault("unavailable"))
        return headers

    def _sampling(self, request: Request) -> dict[str, Any]:
        """What a planner would like, and can do without."""
        wanted = {"temperature": request.temperature, "logprobs": request.logprobs or None}
        return {
            field: value
            for field, value in wanted.items()
            if value is not None and field not in self._not_taken
        }

    def _body(self, request: Request, sampling: dict[str, Any]) -> bytes:
        body = {"model": self.name, **request_body(request), **self._options, **sampling}
        if request.temperature:
            body.pop("seed", None)  # or every sample would be the same
        if cap := request.max_tokens or self.max_tokens:
            body[self._cap_field] = cap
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
