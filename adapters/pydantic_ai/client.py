"""A pydantic-ai model and its SDK's client: making them, opening a response, and closing them."""

import asyncio
import inspect
import os
from contextlib import AsyncExitStack, ExitStack, suppress
from functools import partial
from typing import Any, cast

from pydantic_ai.direct import model_request, model_request_stream
from pydantic_ai.models import CompletedStreamedResponse, Model, StreamedResponse, infer_model
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.providers import Provider, infer_provider_class

from fanjoin.adapters.pydantic_ai import bedrock
from fanjoin.adapters.pydantic_ai.request import SentRequest, is_a

_AWS_SECRETS = ("AWS_BEARER_TOKEN_BEDROCK", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
_UNTIL_BLOCKED_SECONDS = 0.02


class Client:
    """The way to one pydantic-ai model. It closes only a model that it has made from a name."""

    def __init__(self, model: Model | str, base_url: str | None) -> None:
        self._owns_model = isinstance(model, str)
        if isinstance(model, str):
            model = _named(model, base_url)
        elif not isinstance(model, Model):
            raise TypeError(f"model must be a pydantic-ai model or its name, not {type(model).__name__}")
        elif base_url is not None:
            raise ValueError("base_url needs the model's name. A model has its provider's URL")
        self.model = model
        self.members = _members(self.model)
        """The models that may get a request."""
        self._held: AsyncExitStack | None = None

    async def open(self, stack: AsyncExitStack, sent: SentRequest) -> StreamedResponse:
        """Give the response, which `stack` closes."""
        if self._owns_model:
            # pydantic-ai counts a model's users, and closes its connections when the last one leaves.
            await stack.enter_async_context(self.model)
            if self._held is None:
                self._held = AsyncExitStack()
                await self._held.enter_async_context(self.model)
        with ExitStack() as sending:
            for client in self._boto_clients():
                sending.enter_context(bedrock.sending(client, stack))
            if not all(map(_can_stream, self.members)):
                return await self._unstreamed(sent)
            response = await stack.enter_async_context(
                model_request_stream(
                    self.model,
                    sent.messages,
                    model_settings=sent.settings,
                    model_request_parameters=sent.parameters,
                )
            )
        if is_a(response, "GeminiStreamedResponse"):
            stack.push_async_callback(_cancel_read, response)
        return response

    def secrets(self) -> list[str]:
        providers = [each.provider for each in self.members if each.provider is not None]
        names = [*_AWS_SECRETS, *(name for each in providers for name in each.credential_env_vars)]
        # Google's client has its key in an inner one.
        clients = [getattr(each.client, "_api_client", each.client) for each in providers]
        keys = [*map(os.getenv, names), *(getattr(each, "api_key", None) for each in clients)]
        return [each for each in keys if isinstance(each, str)]

    async def aclose(self) -> None:
        held, self._held = self._held, None
        if held is not None:
            await held.aclose()
            for client in self._boto_clients():
                client.close()

    async def _unstreamed(self, sent: SentRequest) -> StreamedResponse:
        reply = await model_request(
            self.model, sent.messages, model_settings=sent.settings, model_request_parameters=sent.parameters
        )
        response = CompletedStreamedResponse(
            reply, model_request_parameters=sent.parameters, replay_events=True
        )
        response.finish_reason = reply.finish_reason or "stop"
        return response

    def _boto_clients(self) -> list[Any]:
        return [it.provider.client for it in self.members if it.provider and is_a(it, "BedrockConverseModel")]


def _can_stream(model: Model) -> bool:
    if isinstance(model, FunctionModel):
        return model.stream_function is not None
    return type(model).request_stream is not Model.request_stream


async def _cancel_read(response: StreamedResponse) -> None:
    """Closing google-genai's stream leaves its connection open. Cancelling a blocked read closes it."""
    with suppress(Exception):
        async with asyncio.timeout(_UNTIL_BLOCKED_SECONDS):
            async for _ in response:
                pass


def _named(name: str, base_url: str | None) -> Model:
    try:
        return infer_model(name) if base_url is None else infer_model(name, partial(_provider_at, base_url))
    except ImportError:
        raise  # it names the package
    except Exception as error:  # each SDK has its own
        hint = " Set AWS_DEFAULT_REGION." if "region_name" in str(error) else ""
        raise ValueError(f"pydantic-ai cannot use {name!r}: {error}{hint}") from None


def _provider_at(base_url: str, name: str) -> Provider[Any]:
    provider: Any = infer_provider_class(name)
    if "base_url" not in inspect.signature(provider).parameters:
        raise ValueError(f"its provider {name!r} takes no base URL")
    return cast(Provider[Any], provider(base_url=base_url))


def _members(model: Model) -> list[Model]:
    if isinstance(model, FallbackModel):
        return [member for each in model.models for member in _members(each)]
    return _members(model.wrapped) if isinstance(model, WrapperModel) else [model]
