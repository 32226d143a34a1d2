"""`PydanticAIModel`: its settings, and one streamed request for each reply."""

from collections.abc import AsyncGenerator, Iterable, Mapping
from contextlib import AsyncExitStack
from typing import TYPE_CHECKING, Any, Unpack

import httpx

from fanjoin.adapters.http.endpoint import host_and_port
from fanjoin.adapters.http.listed_prices import listed_price
from fanjoin.adapters.http.watchdog import Watchdog
from fanjoin.dispatch.checks import require_instance, require_seconds
from fanjoin.dispatch.faults import Fault
from fanjoin.kernel.errors import CutOff, ModelError
from fanjoin.kernel.models.model import Accepted, Model, ModelOptions, Part, Request

if TYPE_CHECKING:
    from pydantic_ai.models import Model as PydanticAI

_OTEL_NAMES = {
    "azure": "azure.ai.openai",
    "bedrock": "aws.bedrock",
    "google": "gcp.gemini",
    "google-cloud": "gcp.vertex_ai",
    "mistral": "mistral_ai",
    "xai": "x_ai",
}


class PydanticAIModel(Model):
    """A model of pydantic-ai, or its name there, such as "bedrock:NAME" or "google:NAME".

    A model that you pass stays yours to close. Its SDK does not retry fanjoin's requests, and still retries
    those of other code. That cannot be arranged for a retrying transport of your own, or for xAI's and
    Google Interactions' clients: give such a model a client of its own, with retries off.

    Prompts are cached where the provider must be asked for that, unless `settings` has `"cache": False`.
    There are no log probabilities. An attachment's URL goes to OpenAI, Anthropic, Vertex, Groq, Mistral and
    OpenAI-compatible servers. pydantic-ai would download it for the others, such as Bedrock and Gemini, so
    they get a note instead. A model that cannot stream gives its reply at once.

    Each Bedrock reply takes a thread, for which anyio's limit is raised meanwhile. One that is cancelled
    before it has begun is closed only once it begins. boto3 keeps 10 connections and warns of more: pass a
    model whose client has a higher `max_pool_connections`.
    """

    def __init__(
        self,
        model: "PydanticAI | str",
        *,
        base_url: str | None = None,
        max_tokens: int | None = None,
        timeout: float | None = None,
        settings: Mapping[str, Any] | None = None,
        media_types: Iterable[str] | None = None,
        **calling: Unpack[ModelOptions],
    ) -> None:
        """
        Args:
            base_url: In place of the provider's, for a model that is given by name.
            max_tokens: A cap on every reply.
            timeout: Seconds that a reply may make no progress. By default 180, and 60 in mid-text.
            settings: pydantic-ai's `ModelSettings`, such as `{"thinking": "low"}`, over the model's own.
            media_types: The attachments that it takes, such as `["image/*"]`. By default its profile tells.
            calling: `limits`, `retries`, `hedge`, `fallbacks`, `accounting` and `price`.

        Raises:
            ImportError: pydantic-ai or the provider's package is missing.
            ValueError: The name is unknown, or its provider lacks a key or a region.
        """
        try:
            from fanjoin.adapters.pydantic_ai.client import Client
            from fanjoin.adapters.pydantic_ai.request import RequestWriter
        except ImportError as error:
            raise ImportError(
                f'PydanticAIModel needs the "pydantic-ai" extra, fanjoin[pydantic-ai] ({error})'
            ) from error
        if timeout is not None:
            require_seconds("timeout", timeout)
        if settings is not None:
            require_instance("settings", settings, Mapping)
        self._timeout, self._client = timeout, Client(model, base_url)
        inner = self._client.model
        settings = {**(inner.settings or {}), **(settings or {})}
        cap = settings.get("max_tokens") if max_tokens is None else max_tokens
        super().__init__(inner.model_name, max_tokens=cap, **calling)
        url = httpx.URL(inner.base_url or "")
        self.provider = _OTEL_NAMES.get(inner.system, inner.system)
        self.address = host_and_port(url)
        if len(self._client.members) == 1:
            self.price = self.price or listed_price(self.name, url)
        self.caps_replies = all(each.provider is not None for each in self._client.members)
        self._writer = RequestWriter(inner, self._client.members, settings, media_types)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r} at {self.provider})"

    async def stream(self, request: Request) -> AsyncGenerator[Part, None]:
        from fanjoin.adapters.pydantic_ai.errors import model_error
        from fanjoin.adapters.pydantic_ai.reader import EventReader

        sent = self._writer.write(request, request.max_tokens or self.max_tokens)
        watchdog, response = Watchdog(self._timeout), None
        try:
            async with AsyncExitStack() as stack:
                response = await watchdog.wait(self._client.open(stack, sent))
                yield Accepted({})
                reader, events = EventReader(response, request, sent.origin), aiter(response)
                try:
                    while (event := await watchdog.wait(anext(events, None))) is not None:
                        part = None
                        for part in reader.read(event):
                            yield part
                        watchdog.progress(in_text=isinstance(part, str))
                except Exception:
                    if not reader.stop_reason:  # otherwise the reply is whole, and only its usage is lost
                        raise
                for part in reader.end():
                    yield part
            return
        except CutOff:
            raise
        except Exception as error:
            failure = model_error(error, self._client.secrets())
        finally:
            watchdog.stop()
        is_refused = response is None and failure.fault.kind == "final" and not failure.fault.context_full
        if is_refused and self._writer.learn(sent, failure.reason):
            failure.fault = Fault("stale")
        # Raised outside `except`, so that it does not chain the first error, which may hold a key.
        raise ModelError(f"{self.name}: {failure.reason}", fault=failure.fault)

    async def aclose(self) -> None:
        await self._client.aclose()
