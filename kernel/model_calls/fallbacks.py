"""Which model a call tries next: the same one again, or a fallback."""

import asyncio
import math

from fanjoin.dispatch.faults import Fault
from fanjoin.dispatch.retry import Retries
from fanjoin.kernel.models.model import Model

_DOWN_SECONDS = 30


class FallbackChain:
    def __init__(self, model: Model, deadline: float) -> None:
        self._deadline, self._now = deadline, asyncio.get_running_loop().time
        self._untried = list(dict.fromkeys(model.with_fallbacks()))
        self._take_next()

    def delay_after(self, fault: Fault) -> float | None:
        """Seconds to wait before trying `model`, which may now be another one. `None` is to give up."""
        if (delay := self._retries.delay_after(fault)) is not None or fault.kind == "final":
            return delay
        if fault.kind != "refused" and not self._retries.out_of_time:  # those are about this call alone
            self.model.down_until = self._now() + _DOWN_SECONDS
        if not self._untried:
            return None
        self._take_next()
        return 0

    def _take_next(self) -> None:
        """A model that was down lately is tried last, so that not every call has to find that out."""
        now = self._now()
        self.model = model = min(self._untried, key=lambda each: now < each.down_until <= now + _DOWN_SECONDS)
        self._untried.remove(model)
        if -math.inf < model.down_until <= now:
            # This call finds out whether it is back; the others stay away.
            model.down_until = now + _DOWN_SECONDS
        self._retries = Retries(model.retries, self._deadline, waits_if_throttled=model.waits_if_throttled)
