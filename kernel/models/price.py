"""What tokens cost."""

import math
from dataclasses import dataclass

from fanjoin.kernel.records import Usage

RATES = ("input", "output", "cache_read", "cache_write")

_MILLION = 1_000_000


@dataclass(frozen=True, kw_only=True)
class Price:
    """Of a million tokens. Reading from and writing to the provider's cache cost `input` unless given."""

    input: float
    output: float
    cache_read: float | None = None
    cache_write: float | None = None

    def __post_init__(self) -> None:
        for name in RATES:
            rate = getattr(self, name)
            if rate is None and name.startswith("cache"):
                continue
            if isinstance(rate, bool) or not isinstance(rate, int | float) or not 0 <= rate < math.inf:
                raise ValueError(f"{name} must be the price of a million tokens, not {rate!r}")

    def of(self, usage: Usage) -> float:
        read, written = usage.cached_tokens, usage.cache_write_tokens
        return (
            max(usage.input_tokens - read - written, 0) * self.input
            + read * (self.input if self.cache_read is None else self.cache_read)
            + written * (self.input if self.cache_write is None else self.cache_write)
            + usage.output_tokens * self.output
        ) / _MILLION

    def at_most(self) -> tuple[float, float]:
        """Of one token of the prompt and one of the reply, whatever the cache does."""
        return max(self.input, self.cache_read or 0, self.cache_write or 0) / _MILLION, self.output / _MILLION
