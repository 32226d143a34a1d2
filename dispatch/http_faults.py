"""What an HTTP status and its headers say about trying again, for models and for tools that call services."""

import math
import re
import time
from collections.abc import Mapping
from contextlib import suppress

from fanjoin.dispatch.faults import Fault, FaultKind

_LIMIT_HEADERS = {
    "rpm": ("x-ratelimit-{}-requests", "x-ratelimit-{}-req-minute", "anthropic-ratelimit-requests-{}"),
    "tpm": ("x-ratelimit-{}-tokens", "x-ratelimit-{}-tokens-minute"),
    "input_tpm": ("anthropic-ratelimit-input-tokens-{}",),
    "output_tpm": ("anthropic-ratelimit-output-tokens-{}",),
}
_UNIT_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600}


def status_fault(status: int, headers: Mapping[str, str]) -> Fault:
    kind: FaultKind = "final"
    if status == 429:
        kind = "throttled"
    elif status >= 500 or status in (408, 409):
        kind = "transient"
    elif status in (401, 402, 403, 404, 405) or status < 400:
        kind = "unavailable"
    if headers.get("x-should-retry") == "false" and kind != "final":
        kind = "unavailable"
    elif headers.get("x-should-retry") == "true" and kind != "throttled":
        kind = "transient"
    return Fault(kind, _retry_after(headers), advertised_limits(headers))


def advertised_limits(headers: Mapping[str, str]) -> dict[str, int]:
    """The limits per minute that the headers name."""
    found = {}
    for name, spellings in _LIMIT_HEADERS.items():
        for spelling in spellings:
            limit, left = (_number(headers.get(spelling.format(each))) for each in ("limit", "remaining"))
            if not limit or limit < 1:
                continue
            if period := _number(headers.get(spelling.format("renewalperiod"))):  # Azure's, in seconds
                if 1 <= period <= 60:  # a longer one allows its whole limit within a minute
                    found[name] = int(limit) * 60 // int(period)
            elif _is_per_minute(limit, left, headers.get(spelling.format("reset"), "")):
                found[name] = int(limit)
    return found


def _is_per_minute(limit: float, left: float | None, reset: str) -> bool:
    """Most headers do not say. Groq counts requests by the day, and some gateways by the second."""
    units = re.findall(r"(\d{1,9}(?:\.\d{1,9})?)(ms|s|m|h)", reset)
    seconds = _number(reset) or sum(float(number) * _UNIT_SECONDS[unit] for number, unit in units)
    if not units and _number(reset) is None:
        return True
    time_to_refill = seconds * limit / (limit - left) if left is not None and left < limit else 0
    return 30 <= seconds <= 61 or 50 <= time_to_refill <= 70


def _retry_after(headers: Mapping[str, str]) -> float | None:
    if (milliseconds := _number(headers.get("retry-after-ms"))) is not None:
        return milliseconds / 1000
    if not (text := headers.get("retry-after")):
        return None
    from email.utils import mktime_tz, parsedate_tz  # slow to import

    with suppress(ValueError, OverflowError):
        if _number(text) is None and (date := parsedate_tz(text)):
            return max(mktime_tz(date) - time.time(), 0)
    return _number(text)


def _number(text: str | None) -> float | None:
    """Azure sends -1 for what it does not know."""
    with suppress(ValueError):
        if text is not None and 0 <= (number := float(text)) < math.inf:
            return number
    return None
