"""What a run may spend, and the account of what it has."""

import asyncio
import math
from dataclasses import dataclass, fields
from enum import Enum
from typing import Literal

from fanjoin.dispatch.bell import Bell
from fanjoin.dispatch.checks import require_count, require_instance, require_seconds
from fanjoin.kernel.errors import Exhausted
from fanjoin.kernel.records import Usage


class _Omitted(Enum):
    INHERIT = "inherit"

    def __repr__(self) -> str:
        return self.value


@dataclass(frozen=True, kw_only=True)
class Budget:
    """Caps on a run, nested planners included. An omitted field inherits, and `None` lifts the cap.

    The defaults are 300 seconds, 500 model calls, 1,000 tool calls and no cap on tokens.
    """

    seconds: float | _Omitted | None = _Omitted.INHERIT
    model_calls: int | _Omitted | None = _Omitted.INHERIT
    tool_calls: int | _Omitted | None = _Omitted.INHERIT
    tokens: int | _Omitted | None = _Omitted.INHERIT

    def __post_init__(self) -> None:
        for name, cap in caps(self).items():
            (require_seconds if name == "seconds" else require_count)(name, cap)


DEFAULT_CAPS: dict[str, float] = {"seconds": 300, "model_calls": 500, "tool_calls": 1000}

# Without a cap of the model's own, this much is set aside for each reply under a token budget.
DEFAULT_REPLY_TOKENS = 4096


def caps(budget: Budget | None, inherited: dict[str, float] | None = None) -> dict[str, float]:
    """The caps in force, by field name, when `budget` is laid over `inherited` ones."""
    merged = dict(inherited or {})
    if budget is not None:
        require_instance("budget", budget, Budget)
        given = {field.name: getattr(budget, field.name) for field in fields(budget)}
        merged |= {name: cap for name, cap in given.items() if cap is not _Omitted.INHERIT}
    return {name: cap for name, cap in merged.items() if cap is not None}


class Ledger:
    """The account of one budget. A call is charged to its own ledger and to every one around it."""

    def __init__(self, caps: dict[str, float], parent: "Ledger | None" = None) -> None:
        self.seconds = caps.get("seconds")
        own_deadline = asyncio.get_running_loop().time() + caps.get("seconds", math.inf)
        self.deadline: float = min(own_deadline, parent.deadline) if parent else own_deadline
        self.caps_tokens: bool = "tokens" in caps or bool(parent and parent.caps_tokens)
        self._caps = caps
        self._chain: tuple[Ledger, ...] = (self, *parent._chain) if parent else (self,)
        self._spent = {"model_calls": 0, "tool_calls": 0, "tokens": 0}
        self._reserved_tokens = 0
        self._settled: Bell = parent._settled if parent else Bell()
        self.refusal: str | None = None

    @property
    def exhausted(self) -> str | None:
        """Why this budget, or one around it, has refused a call."""
        return next((ledger.refusal for ledger in self._chain if ledger.refusal), None)

    def charge(self, kind: Literal["model_calls", "tool_calls"]) -> None:
        for ledger in self._chain:
            if kind in ledger._caps and ledger._spent[kind] >= ledger._caps[kind]:
                raise ledger._refuse(kind)
        for ledger in self._chain:
            ledger._spent[kind] += 1

    def refund(self, kind: Literal["model_calls", "tool_calls"]) -> None:
        """The call was never made."""
        for ledger in self._chain:
            ledger._spent[kind] -= 1

    async def reserve(self, input_tokens: int, reply_tokens: int | None) -> "Reservation":
        """Set aside the most tokens that one request can use.

        If requests in flight have reserved what is left, this waits to see how much they really need.
        """
        capped = [ledger for ledger in self._chain if "tokens" in ledger._caps]
        if not capped:
            return Reservation(0, None)
        input_tokens += input_tokens // 3  # the count is an estimate, and code or numbers run above it
        while True:
            tightest = min(capped, key=Ledger._unspent_tokens)
            reply_cap = min(tightest._unspent_tokens() - input_tokens, reply_tokens or DEFAULT_REPLY_TOKENS)
            if reply_cap <= 0:
                raise tightest._refuse("tokens")
            needed = input_tokens + reply_cap
            if all(needed <= ledger._unspent_tokens() - ledger._reserved_tokens for ledger in capped):
                break
            await self._settled.wait()
        for ledger in self._chain:
            ledger._reserved_tokens += needed
        return Reservation(needed, reply_cap)

    def settle(self, reservation: "Reservation", usage: Usage) -> None:
        for ledger in self._chain:
            ledger._reserved_tokens -= reservation.tokens
            ledger._spent["tokens"] += usage.input_tokens + usage.output_tokens
        self._settled.ring()

    def _unspent_tokens(self) -> int:
        return int(self._caps["tokens"]) - self._spent["tokens"]

    def _refuse(self, kind: str) -> Exhausted:
        reason = f"the budget of {self._caps[kind]:,} {kind.replace('_', ' ')} is spent"
        self.refusal = self.refusal or reason
        return Exhausted(reason)


@dataclass(frozen=True, slots=True)
class Reservation:
    tokens: int
    reply_cap: int | None
