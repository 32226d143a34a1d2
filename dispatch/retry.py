"""The loop that retries and hedges every call, of a tool or a model, and the rules for when to try again."""

import asyncio
import random
from abc import abstractmethod
from collections.abc import Coroutine
from typing import Any, Generic, Protocol, TypeVar

from fanjoin.dispatch.concurrency import Nursery
from fanjoin.dispatch.faults import Fault
from fanjoin.dispatch.hedging import Hedging, Racer

T = TypeVar("T")

_FIRST_BACKOFF = 0.5
_LONGEST_BACKOFF = 8.0
_THROTTLE_RETRIES = 25
_AT_ONCE = {"stale": 8, "malformed": 3}  # the next request differs, so waiting would not help


class Counts(Protocol):
    """The part of a call's record that the loop keeps up to date."""

    attempts: int
    queued: float


class RetriedCall(Generic[T]):
    """A call that is attempted until it succeeds or may not be tried again, and hedged when it is slow."""

    __slots__ = ("_failed_at", "hedging")

    def __init__(self, hedging: Hedging | None = None) -> None:
        self.hedging = hedging
        self._failed_at: float | None = None

    @abstractmethod
    def attempt(self, racer: Racer) -> Coroutine[Any, Any, T]:
        """Make one attempt. It must call `count_attempt` once its limits have let it through."""

    @abstractmethod
    def delay_after(self, error: Exception) -> float | None:
        """Seconds to wait before the next attempt, or `None` to give up."""

    async def keep_trying(self, nursery: Nursery, delay: float | None = 0) -> T:
        while True:
            if delay:
                await asyncio.sleep(delay)
            try:
                if self.hedging is not None and self.hedging.share:
                    return await self.hedging.race(self.attempt, nursery)
                return await self.attempt(Racer(nursery))
            except Exception as error:
                if self._failed_at is None:
                    self._failed_at = asyncio.get_running_loop().time()
                if nursery.stopping or (delay := self.delay_after(error)) is None:
                    raise

    def count_attempt(self, record: Counts) -> None:
        if self._failed_at is not None and record.attempts:
            record.queued += asyncio.get_running_loop().time() - self._failed_at
        self._failed_at = None
        record.attempts += 1


class Retries:
    """The allowances of one call. Being throttled is waiting, so it does not use up `retries`."""

    def __init__(self, retries: int, deadline: float, *, waits_if_throttled: bool) -> None:
        throttles = max(_THROTTLE_RETRIES, 2 * retries) if waits_if_throttled else 0
        self._allowed = {"transient": retries, "throttled": throttles, **_AT_ONCE}
        self._used: dict[str, int] = {}
        self._deadline = deadline
        self.out_of_time = False

    def delay_after(self, fault: Fault) -> float | None:
        """Seconds to wait before the next try, or `None` to give up."""
        if (used := self._used.get(fault.kind, 0)) >= self._allowed.get(fault.kind, 0):
            return None
        self._used[fault.kind] = used + 1
        if fault.kind in _AT_ONCE:
            return 0
        left = self._deadline - asyncio.get_running_loop().time()
        if fault.retry_after:
            delay = fault.retry_after + random.uniform(0, min(fault.retry_after / 4, left / 100, 1))
        else:
            delay = min(_FIRST_BACKOFF * 2 ** min(used, 16), _LONGEST_BACKOFF) * random.uniform(0.5, 1)
        self.out_of_time = delay >= left
        return None if self.out_of_time else delay
