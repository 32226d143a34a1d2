"""Finding a stalled reply, with one timer for the request instead of a timeout for every chunk."""

import asyncio
from collections.abc import Awaitable
from typing import Any, TypeVar

T = TypeVar("T")

# A model may think in silence before it writes, but hardly between two tokens.
# Both are below a run's default budget, which leaves time for a retry or a fallback.
_THINKING_SECONDS = 180
_WRITING_SECONDS = 60


class Watchdog:
    """The deadline of one request, which moves on whenever its reply makes progress."""

    def __init__(self, timeout: float | None) -> None:
        self._thinking, self._writing = timeout or _THINKING_SECONDS, timeout or _WRITING_SECONDS
        self._loop = asyncio.get_running_loop()
        self._deadline = self._latest = self._loop.time() + self._thinking
        self._timer: asyncio.TimerHandle | None = None
        self._waiter: asyncio.Task[Any] | None = None
        self._expired = False

    def progress(self, *, in_text: bool) -> None:
        now = self._loop.time()
        self._latest = now + self._thinking
        self._deadline = now + self._writing if in_text else self._latest

    def keep_alive(self) -> None:
        """Extend to the thinking timeout, but never past it: a stalled server may send these for ever."""
        self._deadline = self._latest

    def shorten_deadline(self, seconds: float) -> None:
        self._deadline = self._latest = min(self._deadline, self._loop.time() + seconds)

    async def wait(self, work: Awaitable[T]) -> T:
        """Raises `TimeoutError` at the deadline."""
        if self._timer is None or self._timer.when() > self._deadline:
            self._set_timer()
        task = self._waiter = asyncio.current_task()
        assert task is not None
        cancellations = task.cancelling()
        try:
            return await work
        except asyncio.CancelledError:
            if self._expired and task.cancelling() == cancellations + 1:
                raise TimeoutError from None
            raise
        finally:
            self._waiter = None
            if self._expired:
                self._expired = False
                task.uncancel()

    def stop(self) -> None:
        if self._timer is not None:
            self._timer.cancel()

    def _set_timer(self) -> None:
        self.stop()
        self._timer = self._loop.call_at(self._deadline, self._check, self._deadline)

    def _check(self, due: float) -> None:
        self._timer = None
        if self._waiter is None:
            return  # the next wait sets the timer again
        if self._deadline > due:
            self._set_timer()
        else:
            self._expired = True
            self._waiter.cancel()
