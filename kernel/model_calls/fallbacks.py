"""What the kernel learns of each model, and which model a call tries next."""

import asyncio
import math
import weakref
from collections.abc import Callable
from dataclasses import dataclass

from fanjoin.dispatch.faults import Fault
from fanjoin.dispatch.hedging import Hedging
from fanjoin.dispatch.retry import Retries
from fanjoin.kernel.models.model import Model
from fanjoin.kernel.models.tokens import Accountant

_DOWN_SECONDS = 30


@dataclass(slots=True)
class ModelState:
    """What the calls of one model have shown, in whichever kernel: its speed, its tokens, its outages."""

    hedging: Hedging
    accountant: Accountant
    down_until: float = -math.inf


# By id, since a user's model need not be hashable. It is kept here, so that a model holds only settings.
_states: dict[int, ModelState] = {}


def state_of(model: Model) -> ModelState:
    if (state := _states.get(id(model))) is None:
        state = _states[id(model)] = ModelState(Hedging(model.hedge), Accountant(model.accounting))
        weakref.finalize(model, _states.pop, id(model))
    return state


class FallbackChain:
    """The models that one call may try, in turn. `model` is the one whose turn it is."""

    __slots__ = ("_deadline", "_now", "_retries", "_untried", "model", "state")

    _retries: Retries | None
    """Made at the model's first fault, which most calls never meet."""

    def __init__(self, model: Model, deadline: Callable[[], float]) -> None:
        """`deadline` is a function, since the run's clock may stand still while the call waits."""
        self._deadline, self._now = deadline, asyncio.get_running_loop().time
        self._untried = {id(each): each for each in model.with_fallbacks()}
        self._take_next()

    def delay_after(self, fault: Fault) -> float | None:
        """Seconds to wait before trying `model`, which may now be another one. `None` is to give up."""
        self._retries = self._retries or Retries(
            self.model.retries, self._deadline(), waits_if_throttled=self.model.waits_if_throttled
        )
        if (delay := self._retries.delay_after(fault)) is not None or fault.kind == "final":
            return delay
        is_about_this_call = fault.kind in ("refused", "malformed") or self._retries.out_of_time
        if not is_about_this_call:
            self.state.down_until = self._now() + _DOWN_SECONDS
        if not self._untried:
            return None
        self._take_next()
        return 0

    def _take_next(self) -> None:
        """A model that was down lately is tried last, so that not every call has to find that out."""
        now = self._now()
        model = min(
            self._untried.values(), key=lambda each: now < state_of(each).down_until <= now + _DOWN_SECONDS
        )
        self.model, self.state = self._untried.pop(id(model)), state_of(model)
        if -math.inf < self.state.down_until <= now:
            # This call finds out whether it is back; the others stay away.
            self.state.down_until = now + _DOWN_SECONDS
        self._retries = None
