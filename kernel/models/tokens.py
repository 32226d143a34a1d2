"""What a request counts for against a token quota. Providers differ.

openai      the larger of the reply's cap and the prompt, fixed at admission, even if the request fails
anthropic   the prompt less what was cached, and the real reply; the cap is not charged
strict      the larger of the cap and all real tokens, which is safe under either
"""

import math
from typing import Literal, get_args

from fanjoin.dispatch.checks import require_choice
from fanjoin.dispatch.limits.rates import Amounts
from fanjoin.kernel.records import Usage

Accounting = Literal["strict", "openai", "anthropic"]

_FIRST_GUESS_OF_REPLY = 256
_MEMORY = 20  # replies


class Accountant:
    """Estimates for one model. It learns how long replies are, and how dense prompts are."""

    def __init__(self, accounting: Accounting) -> None:
        require_choice("accounting", accounting, get_args(Accounting))
        self._accounting = accounting
        self._reply_tokens: float = _FIRST_GUESS_OF_REPLY
        self._estimated = self._reported = 0.0
        self._replies = 0

    def least(self, estimate: int, cap: int | None) -> Amounts:
        return self._amounts(estimate, 0, cap)

    def expected(self, estimate: int, cap: int | None) -> Amounts:
        density = max(self._reported / self._estimated, 1) if self._estimated else 1
        return self._amounts(round(estimate * density), round(min(self._reply_tokens, cap or math.inf)), cap)

    def used(self, estimate: int, cap: int | None, usage: Usage | None) -> Amounts:
        """`usage` is `None` if the provider turned the request away."""
        if self._accounting == "anthropic":
            usage = usage or Usage()
            return self._amounts(max(usage.input_tokens - usage.cached_tokens, 0), usage.output_tokens, cap)
        if usage is None:
            return self.least(estimate, cap)
        floor = estimate if self._accounting == "openai" else 0
        return self._amounts(max(usage.input_tokens, floor), usage.output_tokens, cap)

    def learn(self, estimate: int, usage: Usage) -> None:
        self._replies += 1
        weight = 1 / min(self._replies, _MEMORY)
        self._reply_tokens += weight * (usage.output_tokens - self._reply_tokens)
        self._estimated += weight * (estimate - self._estimated)
        self._reported += weight * (usage.input_tokens - self._reported)

    def _amounts(self, prompt: int, reply: int, cap: int | None) -> Amounts:
        total = {
            "openai": max(prompt, cap or 0),
            "anthropic": prompt + reply,
            "strict": max(prompt + reply, cap or 0),
        }[self._accounting]
        return {"tpm": total, "input_tpm": prompt, "output_tpm": reply}
