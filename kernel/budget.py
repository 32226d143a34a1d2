"""What a run may spend, and the account of what it has."""

import asyncio
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, is_dataclass
from enum import Enum
from typing import Literal, NamedTuple

from fanjoin.dispatch.checks import require_amount, require_count, require_instance, require_seconds
from fanjoin.dispatch.concurrency import Notifier
from fanjoin.dispatch.deadline import Deadline
from fanjoin.kernel.errors import Exhausted
from fanjoin.kernel.models.model import Model
from fanjoin.kernel.models.price import Price
from fanjoin.kernel.records import Usage


class _Omitted(Enum):
    """The default of a budget's fields, for which `None` has another meaning."""

    INHERIT = "inherit"

    def __repr__(self) -> str:
        return self.value


@dataclass(frozen=True, kw_only=True)
class Budget:
    """Caps on a run, nested planners included. An omitted field inherits, and `None` lifts the cap.

    The defaults are 300 seconds, 500 model calls, 1,000 tool calls and no cap on tokens or cost.
    """

    seconds: float | _Omitted | None = _Omitted.INHERIT
    model_calls: int | _Omitted | None = _Omitted.INHERIT
    tool_calls: int | _Omitted | None = _Omitted.INHERIT
    tokens: int | _Omitted | None = _Omitted.INHERIT
    cost: float | _Omitted | None = _Omitted.INHERIT
    """In the currency of the models' prices. Every model that the run calls then needs one."""

    def __post_init__(self) -> None:
        for name, cap in caps(self).items():
            {"seconds": require_seconds, "cost": require_amount}.get(name, require_count)(name, cap)


DEFAULT_CAPS: dict[str, float] = {"seconds": 300, "model_calls": 500, "tool_calls": 1000}

# Without a cap of the model's own, this much is set aside for each reply under a token or cost budget.
DEFAULT_REPLY_TOKENS = 4096

_DUST = 1e-12  # the share of a cap that rounding may leave reserved when all is settled


def caps(budget: Budget | None, inherited: dict[str, float] | None = None) -> dict[str, float]:
    """The caps in force, by field name, when `budget` is laid over `inherited` ones."""
    merged = dict(inherited or {})
    if budget is not None:
        require_instance("budget", budget, Budget)
        given = {field.name: getattr(budget, field.name) for field in fields(budget)}
        merged |= {name: cap for name, cap in given.items() if cap is not _Omitted.INHERIT}
    return {name: cap for name, cap in merged.items() if cap is not None}


def require_price(caps: dict[str, float], *models_or_planners: object) -> None:
    if "cost" in caps and (unpriced := [each for each in _models(*models_or_planners) if each.price is None]):
        raise ValueError(
            f"a cost budget needs a price, and the model {unpriced[0].name!r} has none: "
            "give it price=Price(input=..., output=...)"
        )


def _models(*settings: object) -> Iterator[Model]:
    """With their fallbacks, and those that a strategy names for its roles or its inner planner."""
    for each in settings:
        if isinstance(each, Model):
            yield from each.with_fallbacks()
        elif is_dataclass(each) and hasattr(each, "solve"):
            yield from _models(*(getattr(each, field.name, None) for field in fields(each)))


class Ledger:
    """The account of one budget. A call is charged to its own ledger and to every one around it."""

    def __init__(self, caps: dict[str, float], parent: "Ledger | None" = None) -> None:
        self.seconds = caps.get("seconds")
        self.deadline: Deadline = Deadline(caps.get("seconds", math.inf), parent.deadline if parent else None)
        self.caps_replies: bool = "tokens" in caps or "cost" in caps or bool(parent and parent.caps_replies)
        self._caps = caps
        self._chain: tuple[Ledger, ...] = (self, *parent._chain) if parent else (self,)
        self._spent: dict[str, float] = {"model_calls": 0, "tool_calls": 0, "tokens": 0, "cost": 0}
        self._reserved: dict[str, float] = {"tokens": 0, "cost": 0}
        self._settled: Notifier = parent._settled if parent else Notifier()
        self.refusal: str | None = None

    @property
    def ends_at(self) -> float:
        """When this budget, or one around it, runs out in the event loop's time. A pause moves it."""
        return asyncio.get_running_loop().time() + min([each.deadline.left for each in self._chain])

    @property
    def exhausted(self) -> str | None:
        """Why this budget, or one around it, has refused a call."""
        return next((ledger.refusal for ledger in self._chain if ledger.refusal), None)

    def refusals(self) -> Sequence[str | None]:
        for ledger in self._chain:
            if ledger.refusal:
                return [each.refusal for each in self._chain]
        return ()

    def restore_refusals(self, refusals: Sequence[str | None]) -> None:
        for ledger, refusal in zip(self._chain, refusals, strict=False):
            ledger.refusal = ledger.refusal or refusal

    def restore(self, seconds: float, tool_calls: int, usage: Usage) -> None:
        """Take up what was spent before the run was resumed. The ledgers around this one have it already."""
        self.deadline.shorten(seconds)
        self._spent["tool_calls"] += tool_calls
        self._spent["model_calls"] += usage.model_calls
        self._spend(usage)

    def charge(self, kind: Literal["model_calls", "tool_calls"]) -> None:
        for ledger in self._chain:
            if ledger._spent[kind] >= ledger._caps.get(kind, math.inf):
                raise ledger._refuse(kind)
        for ledger in self._chain:
            ledger._spent[kind] += 1

    def left(self, kind: Literal["model_calls", "tool_calls"]) -> float:
        return min(ledger._caps.get(kind, math.inf) - ledger._spent[kind] for ledger in self._chain)

    def require_price(self, model: Model) -> None:
        for ledger in self._chain:
            require_price(ledger._caps, model)

    def refund(self, kind: Literal["model_calls", "tool_calls"]) -> None:
        """The call was never made."""
        for ledger in self._chain:
            ledger._spent[kind] -= 1

    async def reserve(self, input_tokens: int, max_tokens: int | None, price: Price | None) -> "Reservation":
        """Set aside the most tokens and money that one request can use.

        If requests in flight have reserved what is left, this waits to see how much they really need.
        """
        if not self.caps_replies:
            return _NO_RESERVATION
        input_tokens += input_tokens // 3  # the count is an estimate, and code or numbers run above it
        rates = {"tokens": (1.0, 1.0), "cost": price.at_most() if price else (0.0, 0.0)}
        capped = [(ledger, kind) for ledger in self._chain for kind in rates if kind in ledger._caps]
        while True:
            reply_cap = max_tokens or DEFAULT_REPLY_TOKENS
            for ledger, kind in capped:
                per_input, per_output = rates[kind]
                if (left := ledger._unspent(kind) - input_tokens * per_input) < per_output:
                    raise ledger._refuse(kind)
                reply_cap = int(min(reply_cap, left / per_output)) if per_output else reply_cap
            needed = {kind: input_tokens * rate[0] + reply_cap * rate[1] for kind, rate in rates.items()}
            if all(
                needed[kind] <= each._unspent(kind) - each._reserved[kind] + _DUST * each._caps[kind]
                for each, kind in capped
            ):
                break
            await self._settled.wait()
        for ledger in self._chain:
            for kind, amount in needed.items():
                ledger._reserved[kind] += amount
        return Reservation(needed, reply_cap)

    def settle(self, reservation: "Reservation", usage: Usage) -> None:
        for ledger in self._chain:
            for kind, amount in reservation.amounts.items():
                ledger._reserved[kind] -= amount
            ledger._spend(usage)
        self._settled.notify_all()

    def _spend(self, usage: Usage) -> None:
        self._spent["tokens"] += usage.input_tokens + usage.output_tokens
        self._spent["cost"] += usage.cost or 0

    def _unspent(self, kind: str) -> float:
        return self._caps[kind] - self._spent[kind]

    def _refuse(self, kind: str) -> Exhausted:
        cap = self._caps[kind]
        budget = (
            f"cost budget of {cap:g}" if kind == "cost" else f"budget of {cap:,} {kind.replace('_', ' ')}"
        )
        self.refusal = self.refusal or f"the {budget} is spent"
        return Exhausted(f"the {budget} is spent")


class Reservation(NamedTuple):
    """What a ledger has set aside for one request, and the cap that keeps its reply within that."""

    amounts: dict[str, float]
    reply_cap: int | None


_NO_RESERVATION = Reservation({}, None)
