"""A timeout that can be paused, for a tool's `timeout` and a budget's `seconds` alike."""

import asyncio
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

_INSTANT = 1e-5  # less than this is rounding, not time


class Deadline:
    """A timeout whose time stands still while it is paused, or while the deadline around it is.

    Its time runs within `async with`, which cancels the block and raises `TimeoutError` when none is left.
    """

    __slots__ = ("_inner", "_is_open", "_left", "_now", "_outer", "_pauses", "_since", "_timeout")

    def __init__(self, seconds: float, outer: "Deadline | None" = None) -> None:
        self._now = asyncio.get_running_loop().time
        self._left, self._since = seconds, 0.0
        self._outer = outer
        self._inner: dict[Deadline, None] = {}
        self._pauses = 0
        self._is_open = False
        self._timeout = asyncio.timeout(None)

    async def __aenter__(self) -> Self:
        await self._timeout.__aenter__()
        self._is_open, self._since = True, self._now()
        if self._outer is not None:
            self._outer._inner[self] = None
        self._add_pauses(self._outer._pauses if self._outer else 0)
        return self

    async def __aexit__(self, *raised: Any) -> None:
        self._left, self._is_open = self.left, False
        if self._outer is not None:
            del self._outer._inner[self]
        await self._timeout.__aexit__(*raised)

    @property
    def left(self) -> float:
        """In seconds."""
        return self._left - (self._now() - self._since) if self._is_open and not self._pauses else self._left

    @property
    def expired(self) -> bool:
        """Whether it has cancelled its block."""
        return self._timeout.expired()

    @property
    def is_due(self) -> bool:
        """Whether it is about to."""
        return not self._pauses and self.left < _INSTANT

    def shorten(self, seconds: float) -> None:
        self._left -= seconds
        self._add_pauses(0)

    @contextmanager
    def paused(self) -> Iterator[None]:
        self._add_pauses(1)
        try:
            yield
        finally:
            self._add_pauses(-1)

    def _add_pauses(self, count: int) -> None:
        self._left, self._since = self.left, self._now()
        self._pauses += count
        if self._is_open and not self.expired:
            stands_still = self._pauses or self._left == math.inf
            self._timeout.reschedule(None if stands_still else self._since + self._left)
        for inner in self._inner:
            inner._add_pauses(count)
