"""An attempt at a model's reply, with the kernel's hooks around it."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import AsyncExitStack
from functools import partial
from typing import Any, cast

from fanjoin.dispatch.checks import require_instance
from fanjoin.dispatch.concurrency import Nursery
from fanjoin.kernel.errors import FINAL, CutOff, Exhausted, ModelError, describe, leaf
from fanjoin.kernel.hooks import AroundModel, CallModel
from fanjoin.kernel.model_calls.attempt import AT_TOKEN_CAP, ModelAttempt, TakePart, at_size_limit, text_of
from fanjoin.kernel.models.model import Part, Request, TokenCap
from fanjoin.kernel.scope import Services


class HookedStream:
    """A reply that comes through hooks.

    They stand outside the quota and the budget of tokens. So each request that they send is counted as it
    is sent, and an answer of their own is not counted at all.
    """

    def __init__(self, services: Services, new_attempt: Callable[[Request], ModelAttempt]) -> None:
        self._services, self._new_attempt = services, new_attempt
        self._opened = AsyncExitStack()
        self._cut_off: CutOff | None = None
        self._model_errors: list[BaseException] = []
        self._is_over = False

    async def read(self, request: Request, take: TakePart) -> bool:
        """Like `ModelAttempt.read`."""
        services, chars = self._services, 0
        call: CallModel = partial(self._open, self._from_the_model)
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
                        if take(part):
                            return False
                finally:
                    self._is_over = True
        except Exception as raised:
            if (error := leaf(raised)) in self._model_errors or isinstance(error, Exhausted):
                raise error from error.__cause__
            # A hook's failure says nothing about the model, which must not be retried or taken to be down.
            raise ModelError(describe(error), fault=FINAL) from error
        if self._cut_off is not None:
            raise self._cut_off
        return True

    def _open(
        self, stream: Callable[[Request], AsyncIterator[Part]], request: Request
    ) -> AsyncGenerator[Part, None]:
        """A hook that stops reading need not close what it was given: the end of the attempt does."""
        if self._is_over:
            raise RuntimeError("a hook called the model after its reply had ended")
        require_instance("the request that a hook passes on", request, Request)
        if isinstance(parts := stream(request), AsyncGenerator):
            self._opened.push_async_callback(parts.aclose)
        return cast("AsyncGenerator[Part, None]", parts)

    async def _from_the_model(self, request: Request) -> AsyncGenerator[Part, None]:
        """A task of its own reads the model, so that a hook that is slow or stops reading holds no permit."""
        self._cut_off, has_shown_cap = None, False
        arrived: asyncio.Queue[Part | None] = asyncio.Queue()
        async with Nursery() as nursery:
            reader = nursery.spawn(self._new_attempt(request).read(arrived.put_nowait))
            reader.add_done_callback(lambda _: arrived.put_nowait(None))
            while (part := await arrived.get()) is not None:
                has_shown_cap |= isinstance(part, TokenCap)
                yield part
        try:
            reader.result()
        except (
            CutOff
        ) as cut_off:  # for hooks it ends normally, so that they can give what they have held back
            self._cut_off = cut_off
        except ModelError as error:
            self._model_errors.append(error)
            raise
        if self._cut_off is not None and not has_shown_cap:
            yield TokenCap()


def _around(hook: AroundModel, context: Any, call: CallModel) -> Callable[[Request], AsyncIterator[Part]]:
    return lambda request: hook(request, context, call)
