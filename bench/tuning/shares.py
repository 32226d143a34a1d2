"""How a quota is divided between classes of runs, on paper: higher priorities take what they need first."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from fanjoin.bench.tuning.demand import Cap, Caps
from fanjoin.bench.tuning.traffic import RunClass

_DUST = 1e-9  # the share of a full limit that rounding may leave free


class Share(NamedTuple):
    """What one class gets."""

    throughput: float
    """In runs a second."""
    load: float
    """The share of its scarcest limit that it needs, with the classes that it does not go before."""


def loads(caps: Caps, rates: Mapping[RunClass, float]) -> dict[Cap, float]:
    """The share of each limit that these rates need. Every request must fit."""
    return {
        cap: sum(rate / each.demand.capacity({cap: limit}) for each, rate in rates.items())
        for cap, limit in caps.items()
    }


def divide(caps: Caps, rates: Mapping[RunClass, float], batches: list[RunClass]) -> dict[RunClass, Share]:
    shares: dict[RunClass, Share] = {}

    def used() -> dict[Cap, float]:
        return loads(caps, {each: share.throughput for each, share in shares.items()})

    for priority in sorted({each.priority for each in rates}, reverse=True):
        level = {each: rate for each, rate in rates.items() if each.priority == priority}
        taken, needed = used(), loads(caps, level)
        for each, rate in level.items():
            own = _used_by(each, caps)
            served = min([1, *(_free(taken[cap]) / needed[cap] for cap in own)])
            shares[each] = Share(rate * served, max((taken[cap] + needed[cap] for cap in own), default=0))
    for priority in sorted({each.priority for each in batches}, reverse=True):
        level = {each: 1 for each in batches if each.priority == priority}
        taken, needed = used(), loads(caps, level)
        for each in level:
            shares[each] = Share(min(_free(taken[cap]) / needed[cap] for cap in _used_by(each, caps)), 1)
    return shares


def _free(load: float) -> float:
    return 1 - load if load < 1 - _DUST else 0


def _used_by(runs: RunClass, caps: Caps) -> list[Cap]:
    return [cap for cap, limit in caps.items() if runs.demand.capacity({cap: limit}) < math.inf]
