"""A timeout that can be paused, for a tool's `timeout` and a budget's `seconds` alike."""

import asyncio
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

from fanjoin.dispatch.concurrency import GRACE_SECONDS

_INSTANT = 1e-5  # less than this is rounding, not time


class Deadline:
    """A timeout whose time stands still while it is paused, or while the deadline around it is.

    Its time runs within `async with`, which cancels the block and raises `TimeoutError` when none is left.
    As in a nursery, a block that goes on is cancelled again after each grace period.
    """

    __slots__ = (
        "_cancels",
        "_earlier_cancels",
        "_inner",
        "_left",
        "_now",
        "_outer",
        "_pauses",
        "_since",
        "_task",
        "_timer",
    )

    def __init__(self, seconds: float, outer: "Deadline | None" = None) -> None:
        self._now = asyncio.get_running_loop().time
        self._left, self._since = seconds, 0.0
        self._outer = outer
        self._inner: dict[Deadline, None] = {}
        self._pauses = self._cancels = self._earlier_cancels = 0
        self._task: asyncio.Task[Any] | None = None
        """The task that is within the block."""
        self._timer: asyncio.Handle | None = None

    async def __aenter__(self) -> Self:
        task = asyncio.current_task()
        assert task is not None
        self._task, self._earlier_cancels, self._since = task, task.cancelling(), self._now()
        if self._outer is not None:
            self._outer._inner[self] = None
        self._add_pauses(self._outer._pauses if self._outer else 0)
        return self

    async def __aexit__(self, _: object, error: BaseException | None, __: object) -> None:
        task = self._task
        assert task is not None
        self._left, self._task = self.left, None
        if self._timer is not None:
            self._timer.cancel()
        if self._outer is not None:
            del self._outer._inner[self]
        for _ in range(self._cancels):
            task.uncancel()
        is_only_ours = self._cancels and task.cancelling() <= self._earlier_cancels
        if is_only_ours and isinstance(error, asyncio.CancelledError):
            raise TimeoutError from error

    @property
    def left(self) -> float:
        """In seconds."""
        return self._left - (self._now() - self._since) if self._task and not self._pauses else self._left

    @property
    def expired(self) -> bool:
        """Whether it has cancelled its block."""
        return self._cancels > 0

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
        if self._task is not None and not self.expired:
            if self._timer is not None:
                self._timer.cancel()
            if not self._pauses and self._left < math.inf:
                self._cancel_after(self._left, self._task)
        for inner in self._inner:
            inner._add_pauses(count)

    def _cancel_after(self, seconds: float, task: asyncio.Task[Any]) -> None:
        loop = task.get_loop()
        if seconds > 0:
            self._timer = loop.call_later(seconds, self._cancel, task)
        else:  # a timer would run after the task's next step
            self._timer = loop.call_soon(self._cancel, task)

    def _cancel(self, task: asyncio.Task[Any]) -> None:
        self._cancels += 1
        task.cancel()
        self._cancel_after(GRACE_SECONDS, task)
