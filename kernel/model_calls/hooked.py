"""An attempt at a model's reply, with the kernel's hooks around it."""

from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import AsyncExitStack, aclosing
from functools import partial
from typing import Any

from fanjoin.dispatch.checks import require_instance
from fanjoin.kernel.errors import FINAL, CutOff, RunError, leaf
from fanjoin.kernel.hooks import AroundModel, CallModel
from fanjoin.kernel.model_calls.attempt import AT_TOKEN_CAP, as_model_error, at_size_limit, text_of
from fanjoin.kernel.models.model import Part, Request, TokenCap
from fanjoin.kernel.scope import Services


class HookedStream:
    """A reply that comes through hooks.

    They stand outside the budget and the quota. So each request that they `send` is counted as it is sent,
    and an answer of their own is not counted at all.
    """

    def __init__(self, services: Services, send: Callable[[Request], AsyncGenerator[Part, None]]) -> None:
        self._services, self._send = services, send
        self._opened = AsyncExitStack()
        self._cut_off: CutOff | None = None
        self._is_over = False

    async def stream(self, request: Request) -> AsyncGenerator[Part, None]:
        services, chars = self._services, 0
        call: CallModel = partial(self._open, self._to_its_cap)
        for hook in reversed(services.hooks.around_model):
            call = partial(self._open, _around(hook, services.context, call))
        try:
            async with self._opened:
                try:
                    async for part in call(request):
                        chars += len(text_of(part, "a hook")) or 1
                        if chars > services.max_reply_chars:
                            raise CutOff(at_size_limit(services.max_reply_chars))
                        if isinstance(part, TokenCap):
                            self._cut_off = self._cut_off or CutOff(AT_TOKEN_CAP)
                        yield part
                finally:
                    self._is_over = True
        except Exception as error:
            if isinstance(own := leaf(error), RunError):
                raise own from own.__cause__
            raise as_model_error(error, FINAL) from error  # asking the model again would not mend a hook
        if self._cut_off is not None:
            raise self._cut_off

    def _open(self, stream: CallModel, request: Request) -> AsyncIterator[Part]:
        """A hook that stops reading need not close what it was given: the end of the attempt does."""
        if self._is_over:
            raise RuntimeError("a hook called the model after its reply had ended")
        require_instance("the request that a hook passes on", request, Request)
        if isinstance(parts := stream(request), AsyncGenerator):
            self._opened.push_async_callback(parts.aclose)
        return parts

    async def _to_its_cap(self, request: Request) -> AsyncGenerator[Part, None]:
        """A reply that is cut off ends normally for hooks, so that they can give what they have held back."""
        self._cut_off, has_said_so = None, False
        try:
            async with aclosing(self._send(request)) as parts:
                async for part in parts:
                    has_said_so |= isinstance(part, TokenCap)
                    yield part
        except CutOff as cut_off:
            self._cut_off = cut_off
        if self._cut_off is not None and not has_said_so:
            yield TokenCap()


def _around(hook: AroundModel, context: Any, call: CallModel) -> CallModel:
    return lambda request: hook(request, context, call)
