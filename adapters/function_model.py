"""A model made of a function, for tests."""

import inspect
from collections.abc import AsyncGenerator, Callable

from fanjoin.dispatch.checks import require_instance
from fanjoin.dispatch.limits import Limits
from fanjoin.kernel.model import Part, Request


class FunctionModel:
    """`fn(request)` is an async generator of text, or of `ToolCall`s and `Usage`.

    What it raises counts as the provider's failure.
    """

    name = "function"
    max_tokens = None

    def __init__(
        self, fn: Callable[[Request], AsyncGenerator[Part, None]], *, limits: Limits | None = None
    ) -> None:
        if not callable(fn) or inspect.iscoroutinefunction(fn) or inspect.isgeneratorfunction(fn):
            raise TypeError("FunctionModel needs an `async def` that yields its reply")
        if limits is not None:
            require_instance("limits", limits, Limits)
        self._fn = fn
        self.limits = limits

    def stream(self, request: Request) -> AsyncGenerator[Part, None]:
        return self._fn(request)

    async def aclose(self) -> None:
        """A function has no connections."""
