"""A model made of a function, for tests."""

import inspect
from collections.abc import AsyncGenerator, Callable
from typing import Unpack

from fanjoin.kernel.models.model import Model, ModelOptions, Part, Request


class FunctionModel(Model):
    """A model made of `fn(request)`, an async generator of text, or of `ToolCall`s and `Usage`.

    What it raises counts as the provider's failure, and is retried only if `retries` says so.
    """

    caps_replies = False

    def __init__(
        self, fn: Callable[[Request], AsyncGenerator[Part, None]], **options: Unpack[ModelOptions]
    ) -> None:
        if not callable(fn) or inspect.iscoroutinefunction(fn) or inspect.isgeneratorfunction(fn):
            raise TypeError("FunctionModel needs an `async def` that yields its reply")
        super().__init__("function", **ModelOptions(retries=0) | options)
        self.waits_if_throttled = options.get("retries") != 0
        self._fn = fn

    def stream(self, request: Request) -> AsyncGenerator[Part, None]:
        return self._fn(request)
