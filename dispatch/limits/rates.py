"""The meters of one quota: those that its owner declared, and those that the provider advertised."""

import math
from collections.abc import Mapping

from fanjoin.dispatch.limits.meter import Meter

RATES = ("rpm", "tpm", "input_tpm", "output_tpm")

Amounts = Mapping[str, int]
"""Limits, or what a call counts for, by the names in `RATES`."""


class Rates:
    """A meter for each limit per minute, set to the lower of the declared and the advertised limit."""

    def __init__(self) -> None:
        self.meters: dict[str, Meter] = {}
        self._declared: dict[str, int] = {}
        self._advertised: dict[str, int] = {}
        self._burst: int | None = None

    def declare(self, limits: Amounts, burst: int | None, *, keep_advertised: bool) -> None:
        self._declared, self._burst = dict(limits), burst
        self._advertised = self._advertised if keep_advertised else {}
        self._set_meters()

    def learn(self, advertised: Amounts) -> None:
        if advertised.items() - self._advertised.items():
            self._advertised |= advertised
            self._set_meters()

    def restart(self, *, forget: bool) -> None:
        for meter in self.meters.values():
            meter.restart_pacer()
        if forget:
            self.meters = {}
            self._set_meters()

    def charges(self, expected: Amounts) -> list[tuple[str, Meter, int]]:
        # A guess at the reply's length must not keep out a request that could fit.
        return [
            (name, meter, min(expected[name], meter.limit))
            for name, meter in self.meters.items()
            if name in expected
        ]

    def too_large(self, least: Amounts) -> str | None:
        """Why the request can never fit a declared limit, or `None` if it can.

        Advertised limits are not checked: they may be out of date, and only a request can tell.
        """
        for name, limit in self._declared.items():
            if least.get(name, 0) > limit:
                return f"the request counts as {least[name]:,} tokens, and can never fit {name}={limit:,}"
        return None

    def _set_meters(self) -> None:
        for name in RATES:
            limits = [each[name] for each in (self._declared, self._advertised) if name in each]
            if not limits:
                self.meters.pop(name, None)
            elif name in self.meters:
                self.meters[name].set(min(limits), self._burst_of(name, min(limits)))
            else:
                self.meters[name] = Meter(min(limits), self._burst_of(name, min(limits)))

    def _burst_of(self, name: str, limit: int) -> float:
        ten_seconds = math.ceil(limit / 6)
        return ten_seconds if name != "rpm" else self._burst or min(max(limit // 60, 10), ten_seconds)
