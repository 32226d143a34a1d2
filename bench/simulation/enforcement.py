"""A simulated provider's own quota. It shares no code with `Limits`, so that each can check the other."""

import math
from collections import deque
from dataclasses import dataclass
from typing import Literal


@dataclass(kw_only=True)
class ProviderQuota:
    """The limits that a simulated provider enforces. They may be changed while it serves."""

    concurrency: int | None = None
    rpm: int | None = None
    tpm: int | None = None
    accounting: Literal["openai", "anthropic"] = "openai"
    """OpenAI charges the larger of cap and prompt at once; Anthropic the prompt, then the real reply."""
    enforcement: Literal["window", "bucket", "second"] = "window"
    """Over any 60 seconds; by a bucket that holds a minute's worth; or for requests, a second's worth."""
    sends_retry_after: bool = True
    sends_limits: bool = False
    """Whether responses state the limits in rate-limit headers."""


class _Account:
    """The use of one limit, kept both as a sliding window and as a leaky bucket."""

    def __init__(self) -> None:
        self._charges: deque[tuple[float, int]] = deque()
        self._in_window = 0
        self._owed = self._updated = 0.0

    def wait(self, amount: int, limit: int | None, now: float, bucket_seconds: float | None) -> float:
        """Seconds until `amount` would be allowed."""
        while self._charges and self._charges[0][0] <= now - 60:
            self._in_window -= self._charges.popleft()[1]
        if limit is None:
            self._owed = 0
            return 0
        per_second = limit / 60
        self._owed, self._updated = max(self._owed - (now - self._updated) * per_second, 0), now
        if bucket_seconds is not None:
            depth = max(per_second * bucket_seconds, 1)
            self._owed = min(self._owed, depth)
            return max(round((self._owed + amount - depth) / per_second, 5), 0)
        excess = self._in_window + amount - limit
        if excess <= 0:
            return 0
        for time, charged in self._charges:
            if (excess := excess - charged) <= 0:
                return time + 60 - now
        return 60

    def charge(self, amount: int, now: float) -> None:
        self._charges.append((now, amount))
        self._in_window += amount
        self._owed += amount


class Enforcer:
    """The part of a simulated provider that admits or throttles each request."""

    def __init__(self, quota: ProviderQuota) -> None:
        self.quota = quota
        self.serving = 0
        self._requests, self._tokens = _Account(), _Account()

    def price(self, prompt_tokens: int, cap: int | None) -> int:
        return max(prompt_tokens, cap or 0) if self.quota.accounting == "openai" else prompt_tokens

    def admit(self, price: int, now: float) -> float:
        """Charge a request and give 0, or give the seconds that it should wait."""
        quota = self.quota
        bucket = None if quota.enforcement == "window" else 60
        wait = max(
            self._requests.wait(1, quota.rpm, now, 1 if quota.enforcement == "second" else bucket),
            self._tokens.wait(price, quota.tpm, now, bucket),
            1 if self.serving >= (quota.concurrency or math.inf) else 0,
        )
        if not wait:
            self._requests.charge(1, now)
            self._tokens.charge(price, now)
            self.serving += 1
        return wait

    def finish(self, reply_tokens: int, now: float) -> int:
        """Give what was charged for the reply."""
        self.serving -= 1
        charged = reply_tokens if self.quota.accounting == "anthropic" else 0
        self._tokens.charge(charged, now)
        return charged

    def headers(self, wait: float) -> dict[str, str]:
        quota, headers = self.quota, {}
        if wait and quota.sends_retry_after:
            headers["retry-after"] = str(math.ceil(wait))
        for name, limit in (("requests", quota.rpm), ("tokens", quota.tpm)):
            if limit is not None and quota.sends_limits:
                headers[f"x-ratelimit-limit-{name}"] = str(limit)
        return headers
