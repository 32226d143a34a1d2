"""A simulated provider: latency, a quota of its own, and faults."""

import asyncio
import json
import math
import random
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Unpack

from fanjoin.bench.simulation.enforcement import Enforcer, ProviderQuota
from fanjoin.bench.simulation.http_server import serve
from fanjoin.bench.simulation.transports import InProcessModel, Response, chat_completions
from fanjoin.dispatch.checks import require_count
from fanjoin.kernel.models.model import Model, ModelOptions, Part, Request, TokenCap, ToolCall
from fanjoin.kernel.records import Usage

CHARS_PER_TOKEN = 4


@dataclass(frozen=True, kw_only=True)
class Latency:
    """The timing of a simulated reply. The first token is log-normal, or drawn from any `samples`."""

    first_token: float = 0.46
    """The median, in seconds."""
    sigma: float = 0.5
    samples: Sequence[float] = ()
    tokens_per_second: float = 50
    tokens_per_chunk: int = 1
    refusal: float = 0.05
    """Seconds until an error comes back."""


@dataclass(frozen=True, kw_only=True)
class Faults:
    """The share of requests that meets each fault, whatever the quota says."""

    throttle: float = 0
    server_error: float = 0
    stall: float = 0
    """The stream falls silent at some point, for ever."""
    cut: float = 0
    """The connection breaks at some point."""


@dataclass(slots=True)
class Served:
    """One request, as the provider saw it."""

    arrived: float
    status: int
    charged_at_once: int = 0
    charged_at_end: int = 0
    real_tokens: int = 0
    ended: float | None = None


class SimulatedProvider:
    """A stand-in for a model provider, with latency, a quota and faults.

    Reach it in process with `model()`, which works in virtual time, or over HTTP with `serve()`.

    Args:
        reply: Gives the text, the tool calls, or a list of both, that answer a request.
        keep_log: Whether `log` lists every request.
    """

    def __init__(
        self,
        reply: Callable[[Request], str | Sequence[str | ToolCall]],
        *,
        latency: Latency | None = None,
        quota: ProviderQuota | None = None,
        faults: Faults | None = None,
        chars_per_token: int = CHARS_PER_TOKEN,
        seed: int = 0,
        keep_log: bool = True,
    ) -> None:
        require_count("chars_per_token", chars_per_token, least=1)
        self._chars_per_token = chars_per_token
        self.latency, self.quota, self.faults = (
            latency or Latency(),
            quota or ProviderQuota(),
            faults or Faults(),
        )
        self.log: list[Served] = []
        self._reply, self._random, self._keep_log = reply, random.Random(seed), keep_log
        self._enforcer = Enforcer(self.quota)

    @property
    def serving(self) -> int:
        """How many replies are under way."""
        return self._enforcer.serving

    def model(
        self, *, max_tokens: int | None = None, timeout: float = 300, **options: Unpack[ModelOptions]
    ) -> Model:
        """It takes what `OpenAIChat` takes, and meets the same statuses and headers."""
        options = ModelOptions(accounting=self.quota.accounting) | options
        return InProcessModel(self._respond, max_tokens=max_tokens, timeout=timeout, **options)

    @asynccontextmanager
    async def serve(self) -> AsyncIterator[str]:
        """Speak chat completions on loopback. Gives the base URL."""
        async with serve(chat_completions(self._respond)) as url:
            yield f"{url}/v1"

    @asynccontextmanager
    async def _respond(self, request: Request) -> AsyncIterator[Response]:
        now, enforcer = asyncio.get_running_loop().time, self._enforcer
        prompt_tokens = self._tokens(_prompt_chars(request))
        price, fault, wait = enforcer.price(prompt_tokens, request.max_tokens), self._draw_fault(), 0.0
        if fault in ("throttle", "server_error"):
            status = 429 if fault == "throttle" else 503
        else:
            status = 429 if (wait := enforcer.admit(price, now())) else 200
        served = Served(now(), status)
        if self._keep_log:
            self.log.append(served)
        if status != 200:
            await asyncio.sleep(self.latency.refusal)
            too_large = price > (self.quota.tpm or math.inf)
            message = (
                "Overloaded" if status == 503 else "Request too large" if too_large else "Rate limit reached"
            )
            yield Response(status, enforcer.headers(wait), message)
            return
        served.charged_at_once, served.real_tokens = price, prompt_tokens
        try:
            yield Response(200, enforcer.headers(0), self._parts(request, served, fault))
        finally:
            served.ended = now()
            served.charged_at_end = enforcer.finish(served.real_tokens - prompt_tokens, served.ended)

    async def _parts(self, request: Request, served: Served, fault: str | None) -> AsyncGenerator[Part, None]:
        latency, now, prompt_tokens = self.latency, asyncio.get_running_loop().time, served.real_tokens
        chunks = _chunks(self._reply(request), latency.tokens_per_chunk * self._chars_per_token)
        breaks_at = self._random.randint(0, len(chunks)) if fault else None
        first_token = served.arrived + self._draw_first_token()
        sent = 0
        for index, (chunk, chars) in enumerate(chunks):
            if index == breaks_at:
                break
            if self._tokens(sent + chars) > (request.max_tokens or math.inf):
                yield TokenCap()
                break
            sent += chars
            await asyncio.sleep(first_token + (self._tokens(sent) - 1) / latency.tokens_per_second - now())
            served.real_tokens = prompt_tokens + self._tokens(sent)
            yield chunk
        if fault == "stall":
            await asyncio.Event().wait()
        if fault == "cut":
            raise ConnectionResetError("the stream was cut")
        yield Usage(input_tokens=prompt_tokens, output_tokens=self._tokens(sent))

    def _tokens(self, chars: int) -> int:
        return math.ceil(chars / self._chars_per_token)

    def _draw_fault(self) -> str | None:
        roll = self._random.random()
        for name, share in vars(self.faults).items():
            if (roll := roll - share) < 0:
                return name
        return None

    def _draw_first_token(self) -> float:
        if self.latency.samples:
            return self._random.choice(self.latency.samples)
        return self.latency.first_token * self._random.lognormvariate(0, self.latency.sigma)


def _chunks(reply: str | Sequence[str | ToolCall], size: int) -> list[tuple[str | ToolCall, int]]:
    """The reply in chunks, each with the characters that it costs."""
    chunks: list[tuple[str | ToolCall, int]] = []
    for number, part in enumerate([reply] if isinstance(reply, str) else reply, 1):
        if isinstance(part, str):
            chunks += [(text, len(text)) for text in _cut(part, size)]
        else:
            id = part.id or f"call_{number}"
            chunks.append((ToolCall(part.name, "", id=id), len(part.name)))
            chunks += [(ToolCall("", text, id=id), len(text)) for text in _cut(part.arguments, size)]
    return chunks


def _cut(text: str, size: int) -> list[str]:
    return [text[start : start + size] for start in range(0, len(text), size)]


def _prompt_chars(request: Request) -> int:
    texts = [message.text for message in request.messages]
    texts += [call.name + call.arguments for message in request.messages for call in message.tool_calls]
    texts += [tool.name + tool.description + json.dumps(tool.schema) for tool in request.tools]
    return sum(map(len, texts))
