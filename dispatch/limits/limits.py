"""`Limits`: the public way to set a quota and read its statistics."""

import math
from dataclasses import asdict, dataclass
from typing import Any, Literal, TypedDict, Unpack

from fanjoin.dispatch.checks import require_count, require_known
from fanjoin.dispatch.limits.quota import Quota
from fanjoin.dispatch.limits.rates import RATES


class LimitOptions(TypedDict, total=False):
    """The arguments of `Limits`, as `update` takes them."""

    concurrency: int | Literal["auto"] | None
    rpm: int | None
    tpm: int | None
    input_tpm: int | None
    output_tpm: int | None
    burst: int | None


@dataclass(frozen=True, kw_only=True)
class LimitStats:
    """A snapshot of a quota: its load, its totals, and the limits in force."""

    in_flight: int
    queued: int
    admitted: int
    waits: int
    """How many of the admitted calls had to wait."""
    wait_seconds: float
    throttles: int
    paused_seconds: float
    """What is left of a pause that the provider asked for."""
    concurrency: int | None
    """This, `rpm` and `tpm` are the limits in force, including what "auto" has found."""
    rpm: int | None
    tpm: int | None


class Limits:
    """One quota, shared by every model, tool, run and kernel that is given this object.

    Use it from one event loop at a time. What is left out, or `None`, is not limited.

    Args:
        concurrency: The most calls that may work at once. "auto" finds the provider's capacity.
        rpm: The most requests in any minute, retries and hedges included.
        tpm: The most tokens in any minute, as the provider counts them.
        input_tpm: The same, for a provider that limits prompts apart.
        output_tpm: The same, for a provider that limits replies apart.
        burst: How many requests may start together under `rpm`. By default ten, or one second's worth.
    """

    def __init__(
        self,
        *,
        concurrency: int | Literal["auto"] | None = None,
        rpm: int | None = None,
        tpm: int | None = None,
        input_tpm: int | None = None,
        output_tpm: int | None = None,
        burst: int | None = None,
    ) -> None:
        self._quota = Quota()
        self._settings: dict[str, Any] = {}
        self.update(
            concurrency=concurrency, rpm=rpm, tpm=tpm, input_tpm=input_tpm, output_tpm=output_tpm, burst=burst
        )

    def __repr__(self) -> str:
        return f"Limits({', '.join(f'{name}={value!r}' for name, value in self._settings.items())})"

    def update(self, **changes: Unpack[LimitOptions]) -> None:
        """Change the named settings at once. Calls in flight go on. A changed rate counts the last minute."""
        require_known("Limits has no setting", changes, LimitOptions.__annotations__)
        merged: dict[str, Any] = {**self._settings, **changes}
        settings = {name: value for name, value in merged.items() if value is not None}
        for name, value in settings.items():
            if (name, value) != ("concurrency", "auto"):
                require_count(name, value, least=1)
        self._settings = settings
        rates = {name: settings[name] for name in RATES if name in settings}
        self._quota.configure(settings.get("concurrency"), rates, settings.get("burst"))

    def stats(self) -> LimitStats:
        """How things stand now. The counts are since the object was made."""
        quota, now = self._quota, self._quota.now()
        rates = {name: meter.limit for name, meter in quota.rates.meters.items()}
        found = 60 * quota.capacity.rate if quota.capacity else math.inf
        in_flight, queued = quota.load()
        return LimitStats(
            in_flight=in_flight,
            queued=queued,
            paused_seconds=max(quota.pause.until - now, 0),
            concurrency=_if_finite(quota.slots()),
            rpm=_if_finite(min(rates.get("rpm", math.inf), found)),
            tpm=rates.get("tpm"),
            **asdict(quota.counters),
        )


def _if_finite(limit: float) -> int | None:
    return round(limit) if limit < math.inf else None
