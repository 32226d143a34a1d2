"""What every model behind HTTP shares: its settings, and one streamed request for each reply."""

import json
import re
from abc import abstractmethod
from collections.abc import AsyncGenerator, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar, Unpack

import httpx

from fanjoin.adapters.attachments import Accepts, Refusals
from fanjoin.adapters.http.caps import CapCeiling
from fanjoin.adapters.http.client import Client, OpenResponse
from fanjoin.adapters.http.endpoint import ApiKey, Endpoint, host_and_port
from fanjoin.adapters.http.fitting import Fitter
from fanjoin.adapters.http.listed_prices import listed_price
from fanjoin.adapters.http.provider_errors import status_error, transport_error
from fanjoin.adapters.http.reply_reader import ReplyReader
from fanjoin.adapters.http.slots import Slots
from fanjoin.adapters.http.sse import MAX_EVENT_CHARS
from fanjoin.adapters.http.truncation import TruncationWatch
from fanjoin.adapters.http.watchdog import Watchdog
from fanjoin.dispatch.checks import require_count, require_seconds
from fanjoin.dispatch.faults import Fault
from fanjoin.dispatch.http_faults import advertised_limits
from fanjoin.kernel.errors import CutOff, ModelError
from fanjoin.kernel.models.model import Accepted, Model, ModelOptions, Part, Request, TokenCap
from fanjoin.kernel.models.tokens import Accounting
from fanjoin.kernel.records import Usage

if TYPE_CHECKING:
    from httpx2 import AsyncClient as Httpx2Client

# Once a reply is whole, all that is worth waiting for is its usage, and then the connection's reuse.
_USAGE_SECONDS = 1.0
_DRAIN_SECONDS = 0.02
_ERROR_BODY_SECONDS = 10

_HAS_SLOTS = "llama.cpp"
_OLLAMA_PORT = 11434
_GROQ_MAX_TOOLS = 128

_ABOUT_THE_SCHEMA = re.compile(r"schema|grammar|response.format|text\.format|output_config", re.IGNORECASE)
_encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


class HttpModel(Model):
    """The base of models behind an HTTP API.

    A subclass gives `_fields` to write the request, and a `_reader` to read the reply.
    """

    _default_provider: ClassVar[str]
    _route: ClassVar[str]
    _reader: ClassVar[type[ReplyReader]]
    _cap_fields: ClassVar[tuple[str, ...]]
    _optional_fields: ClassVar[dict[str, str]]
    """Fields that may be left out, each with a pattern for the error by which a server refuses it."""
    _optional_marks: ClassVar[dict[str, str]]
    """The same for fields of messages and tools. A subclass leaves out those that are `_unsupported`."""
    _headers: ClassVar[Mapping[str, str]] = {}
    _accounting: ClassVar[Accounting | None] = None
    _use_proxies = True
    _call_ids: re.Pattern[str] | None = None
    _min_cap = 1
    _signs_history = False

    def __init__(
        self,
        name: str,
        *,
        provider: str | None = None,
        base_url: str | None = None,
        api_key: ApiKey | None = None,
        max_tokens: int | None = None,
        timeout: float | None = None,
        options: Mapping[str, Any] | None = None,
        headers: Mapping[str, str] | None = None,
        client: "httpx.AsyncClient | Httpx2Client | None" = None,
        media_types: Iterable[str] | None = None,
        **calling: Unpack[ModelOptions],
    ) -> None:
        """
        Args:
            provider: Such as "groq". It gives the base URL and the key's variable their defaults.
            api_key: A key, or a function that gives one for each request. A sync one runs in a thread.
            max_tokens: A cap on every reply.
            timeout: Seconds that a reply may make no progress. By default 180, and 60 in mid-text.
            options: More fields for every request, such as `{"temperature": 0}`. `None` removes a field.
            client: The caller's own client, which is never closed.
            media_types: The attachments that the model takes, such as `["image/*"]`, in place of the
                provider's usual ones. Others become a note, or text if they are text.
            calling: `limits`, `retries`, `hedge`, `fallbacks`, `accounting` and `price`.
        """
        if timeout is not None:
            require_seconds("timeout", timeout)
        self._timeout = timeout
        self._endpoint = endpoint = Endpoint(
            provider or self._default_provider,
            base_url,
            self._route,
            api_key,
            {**self._headers, **(headers or {})},
        )
        self._options: dict[str, Any] = json.loads(json.dumps(dict(options or {})))
        self._unsupported = {field for field, value in self._options.items() if value is None}
        self._ceiling, self._slots = CapCeiling(), Slots()
        is_ollama = endpoint.provider == "ollama" or endpoint.url.port == _OLLAMA_PORT
        self._truncation = TruncationWatch(name) if is_ollama else None
        self._cap_field = ""
        for field in self._cap_fields:
            if (cap := self._options.pop(field, None)) is not None:
                self._cap_field, max_tokens = field, cap
        calling.setdefault("accounting", self._accounting or ("openai" if endpoint.at_openai else "strict"))
        super().__init__(name, max_tokens=max_tokens, **calling)
        self.provider = endpoint.server.provider
        self.address = host_and_port(endpoint.url)
        self.price = self.price or listed_price(name, endpoint.url)
        self._configure_for_server()
        self._fitter = Fitter(
            origin=f"{name} at {endpoint.url.host}{self._route}",
            accepts=self._usual_attachments().with_types(media_types),
            refusals=Refusals(name),
            call_ids=self._call_ids,
            signs_history=self._signs_history,
        )
        self._cap_field = self._cap_field or self._cap_fields[0]
        if self.max_tokens is not None:
            require_count("max_tokens", self.max_tokens, least=self._min_cap)
        self._client = Client(endpoint.url, endpoint.headers, client=client, use_proxies=self._use_proxies)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r} at {self._endpoint.address})"

    async def stream(self, request: Request) -> AsyncGenerator[Part, None]:
        if request.max_tokens is not None and request.max_tokens < self._min_cap:
            yield Usage()  # the budget leaves less than the provider would accept, so nothing is sent
            yield TokenCap()
            return
        await self._slots.wait_for_own(asked := request.messages)
        request, origin = self._as_sent(request)
        body, reader = self._body(request), self._reader(request, origin)
        watchdog, opened, slot, key = Watchdog(self._timeout), None, None, ""
        try:
            self._require_room_for_tools(request)
            key = await watchdog.wait(self._endpoint.fresh_key())
            # A lone surrogate in some result must not fail the request.
            opened = await watchdog.wait(
                self._client.post(_encode(body).encode(errors="replace"), self._endpoint.key_headers(key))
            )
            await self._require_success(opened, watchdog, request, body)
            if _HAS_SLOTS in (self.provider, opened.response.headers.get("server")):
                slot = self._slots.take(asked)
            yield Accepted(advertised_limits(dict(opened.response.headers.items())))
            try:
                while (chunk := await watchdog.wait(anext(opened.chunks, None))) is not None:
                    if slot is not None:
                        slot.note_chunk()
                    part: Part | None = None
                    for part in reader.feed(chunk):
                        if self._truncation and isinstance(part, Usage):
                            self._truncation.check(request, part)
                        yield part
                    if part is None:
                        watchdog.keep_alive()
                    else:
                        watchdog.progress(in_text=isinstance(part, str))
                    if reader.done or reader.stop_reason:
                        watchdog.shorten_deadline(_DRAIN_SECONDS if reader.done else _USAGE_SECONDS)
            except (TimeoutError, httpx.TransportError):
                if not (reader.done or reader.stop_reason):
                    raise
            for part in reader.end():
                if self._truncation and isinstance(part, Usage):
                    self._truncation.check(request, part)
                yield part
            return
        except CutOff:
            raise
        except Exception as error:  # of any kind, since the caller's client may quote the key too
            failure = self._endpoint.failure(
                self.name, error if isinstance(error, ModelError) else transport_error(error), key
            )
        finally:
            watchdog.stop()
            if slot is not None:
                slot.close(is_abandoned=not (reader.done or reader.stop_reason))
            if opened is not None:
                await opened.aclose()
        # Raised outside `except`, so that it does not chain the first error, which may hold a key.
        raise failure

    async def aclose(self) -> None:
        await self._client.aclose()

    @abstractmethod
    def _configure_for_server(self) -> None:
        """Apply what is known of this provider and model before any request."""

    @abstractmethod
    def _usual_attachments(self) -> Accepts:
        """What this provider takes over this API."""

    @abstractmethod
    def _fields(self, request: Request) -> dict[str, Any]:
        """The request's body, but for the model's name and the cap. A field that is `None` is left out."""

    def _adapt(self, request: Request, body: Mapping[str, Any], reason: str) -> bool:
        """Learn from a refused request, and tell whether the next would differ."""
        refused = {
            field
            for field, words in self._optional_fields.items()
            if field in body
            and body[field] != self._options.get(field)
            and re.search(words, reason, re.IGNORECASE)
        }
        refused |= {
            mark
            for mark, words in self._optional_marks.items()
            if re.search(words, reason, re.IGNORECASE) and f'"{mark}":' in _encode(body)
        }
        self._unsupported |= refused
        if not refused and request.output_schema and _ABOUT_THE_SCHEMA.search(reason):
            self._fitter.refuse_schema(request)
            return True
        return bool(refused)

    def _require_room_for_tools(self, request: Request) -> None:
        if self._endpoint.provider == "groq" and len(request.tools) > _GROQ_MAX_TOOLS:
            raise ModelError(
                f"Groq takes at most {_GROQ_MAX_TOOLS} native tools, and this request has "
                f'{len(request.tools)}: give fewer, or use a planner with protocol="text"',
                fault=Fault("refused"),
            )

    def _as_sent(self, request: Request) -> tuple[Request, str]:
        request, origin = self._fitter.fit(request)
        cap = request.max_tokens or self.max_tokens
        return replace(request, max_tokens=cap and self._ceiling.apply(cap, request)), origin

    def _body(self, request: Request) -> dict[str, Any]:
        fields = {"model": self.name, "stream": True, **self._fields(request)}
        body = {
            name: value
            for name, value in fields.items()
            if value is not None and name not in self._unsupported
        }
        for name, given in self._options.items():
            if isinstance(given, dict) and isinstance(body.get(name), dict):
                body[name] = body[name] | given
            elif name == "tools" and name in body:
                body[name] = body[name] + given
            elif given is not None and not (name == "temperature" and name in body):
                body[name] = given
        if request.temperature:
            body.pop("seed", None)  # or every sample would be the same
        if request.max_tokens:
            body[self._cap_field] = request.max_tokens
        return body

    async def _require_success(
        self, opened: OpenResponse, watchdog: Watchdog, request: Request, body: Mapping[str, Any]
    ) -> None:
        response = opened.response
        if not response.is_success:
            watchdog.shorten_deadline(_ERROR_BODY_SECONDS)
            error = status_error(response.status_code, response.headers, await _error_body(opened, watchdog))
            if self._learn_from(response.status_code, error, request, body):
                error.fault = Fault("stale")
            raise error
        if "html" in response.headers.get("content-type", ""):
            raise ModelError(
                "the reply is a web page, not a completion (check the base URL)", fault=Fault("unavailable")
            )

    def _learn_from(self, status: int, error: ModelError, request: Request, body: Mapping[str, Any]) -> bool:
        """Tell whether the next request would differ from this refused one."""
        if error.fault.kind == "malformed":
            return False
        may_be_a_field = status in (400, 422, 500)  # llama-cpp-python answers an unknown one with 500
        if may_be_a_field and not error.fault.context_full and self._adapt(request, body, error.reason):
            return True
        may_be_the_cap = may_be_a_field or error.fault.kind == "refused"
        if (
            may_be_the_cap
            and self.max_tokens == self.default_max_tokens
            and self._ceiling.learn(request, error)
        ):
            return True
        if error.fault.context_full:
            return False
        # OpenRouter answers 404 if no route to the model takes images.
        may_be_an_attachment = may_be_a_field or status in (404, 415)
        return may_be_an_attachment and self._fitter.refusals.learn(request.messages, error.reason)


async def _error_body(opened: OpenResponse, watchdog: Watchdog) -> bytes:
    """Read as much of an error's body as arrives. If it breaks off, the status says enough."""
    body = bytearray()
    with suppress(httpx.HTTPError, OSError):
        while (
            len(body) < MAX_EVENT_CHARS
            and (chunk := await watchdog.wait(anext(opened.chunks, None))) is not None
        ):
            body += chunk
    return bytes(body)
