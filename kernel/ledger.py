"""The account of what a run has spent and reserved of its budget."""

import asyncio
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Literal, NamedTuple

from fanjoin.dispatch.concurrency import Notifier
from fanjoin.dispatch.deadline import Deadline
from fanjoin.dispatch.limits.limits import Limits
from fanjoin.kernel.budget import require_price
from fanjoin.kernel.errors import Exhausted
from fanjoin.kernel.models.model import Model
from fanjoin.kernel.models.price import Price
from fanjoin.kernel.records import Usage

# Under a token or cost budget, a model without a cap of its own gets one between these. The larger is what
# OpenAI advises for models that reason. Calls that are made together share the room, down to the smaller.
SHORT_REPLY_TOKENS = 4096
LONG_REPLY_TOKENS = 25_000

_REPLIES_PER_QUOTA = 20  # providers charge the cap to a minute's quota, of which one call must not take much

_PROVISIONAL = "for now, "  # before a refusal that its planner may take back

_Rates = dict[str, tuple[float, float]]
"""What a token of the prompt and one of the reply take from each kind of budget."""

_DUST = 1e-12  # the share of a cap that rounding may leave reserved when all is settled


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
        self.changed: Notifier = parent.changed if parent else Notifier()
        self._requests = 0
        """How many have a reservation or wait for one."""
        self._kept = self._kept_tentatively = 0
        self.refusal: str | None = None

    @property
    def ends_at(self) -> float:
        """When this budget, or one around it, runs out in the event loop's time. A pause moves it."""
        return asyncio.get_running_loop().time() + min([each.deadline.left for each in self._chain])

    @property
    def exhausted(self) -> str | None:
        """Why this budget, or one around it, has refused a call."""
        refusal = next((ledger.refusal for ledger in self._chain if ledger.refusal), None)
        return refusal and refusal.removeprefix(_PROVISIONAL)

    @property
    def is_at_last_model_call(self) -> bool:
        return self.left("model_calls") == 1 and all(
            each._caps.get("model_calls") != 1 for each in self._chain
        )

    def mark_partial(self, is_partial: bool) -> None:
        """Count as exhausted by the cap on model calls, or take that back. A real refusal always stands.

        It is kept as a refusal so that the journal has it: a resumed run then ends in the same way, or asks
        anew if its budget has been raised.
        """
        if is_partial and not self.refusal:
            tightest = min(self._chain, key=lambda ledger: ledger._left("model_calls"))
            self.refusal = _PROVISIONAL + tightest._reason("model_calls")
        elif not is_partial and self._is_marked_partial:
            self.refusal = None

    @property
    def may_need_next_call(self) -> bool:
        """Whether the next model call could be one that is kept tentatively."""
        tentative = sum([ledger._kept_tentatively for ledger in self._chain])
        return tentative > 0 and 0 < self.left("model_calls") <= tentative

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
        # After the last model call, no model could read a tool's result.
        if self.refusal and kind == "tool_calls" and self._is_marked_partial:
            raise Exhausted(self.exhausted or "")
        kept = 0
        for ledger in self._chain:
            kept += ledger._kept if kind == "model_calls" else 0
            if ledger._left(kind) <= kept:
                raise ledger._refuse(kind)
        for ledger in self._chain:
            ledger._spent[kind] += 1

    def left(self, kind: Literal["model_calls", "tool_calls"]) -> float:
        least, kept = math.inf, 0
        for ledger in self._chain:
            kept += ledger._kept if kind == "model_calls" else 0
            least = min(least, ledger._left(kind) - kept)
        return least

    def require_price(self, model: Model) -> None:
        for ledger in self._chain:
            require_price(ledger._caps, model)

    def refund(self, kind: Literal["model_calls", "tool_calls"]) -> None:
        """The call was never made."""
        for ledger in self._chain:
            ledger._spent[kind] -= 1

    async def reserve(
        self, input_tokens: int, max_tokens: int | None, price: Price | None, quota: Limits | None
    ) -> "Reservation":
        """Set aside the most tokens and money that one request can use.

        If requests in flight have reserved what is left, this waits to see how much they really need.

        Args:
            quota: The limits to which the provider charges a reply's cap, if it does.
        """
        if not self.caps_replies:
            return _NO_RESERVATION
        longest = min(LONG_REPLY_TOKENS, ((quota and quota.stats().tpm) or math.inf) / _REPLIES_PER_QUOTA)
        input_tokens += input_tokens // 3  # the count is an estimate, and code or numbers run above it
        rates = {"tokens": (1.0, 1.0), "cost": price.at_most() if price else (0.0, 0.0)}
        self._count_request(1)
        try:
            while True:
                wanted = max_tokens or await self._fair_cap(input_tokens, rates, longest)
                if reservation := self._try_to_reserve(input_tokens, rates, wanted):
                    return reservation
                await self.changed.wait()
        except BaseException:
            self._count_request(-1)
            raise

    async def _fair_cap(self, input_tokens: int, rates: _Rates, longest: float) -> int:
        """An equal share of what is not reserved, among the requests that are under way."""
        await asyncio.sleep(0)  # so that those which start together are all counted
        for ledger, kind in self._capped(rates):
            per_input, per_output = rates[kind]
            share = (ledger._left(kind) - ledger._reserved[kind]) / ledger._requests
            longest = min(longest, (share - input_tokens * per_input) / per_output) if per_output else longest
        await asyncio.sleep(0)  # and that all have worked out their shares before one takes its own
        return int(max(longest, SHORT_REPLY_TOKENS))

    def _try_to_reserve(self, input_tokens: int, rates: _Rates, reply_cap: int) -> "Reservation | None":
        capped = self._capped(rates)
        for ledger, kind in capped:
            per_input, per_output = rates[kind]
            if (left := ledger._left(kind) - input_tokens * per_input) < per_output:
                raise ledger._refuse(kind)
            reply_cap = int(min(reply_cap, left / per_output)) if per_output else reply_cap
        needed = {kind: input_tokens * rate[0] + reply_cap * rate[1] for kind, rate in rates.items()}
        if any(
            needed[kind] > each._left(kind) - each._reserved[kind] + _DUST * each._caps[kind]
            for each, kind in capped
        ):
            return None
        for ledger in self._chain:
            for kind, amount in needed.items():
                ledger._reserved[kind] += amount
        return Reservation(needed, reply_cap)

    def _capped(self, kinds: Iterable[str]) -> list[tuple["Ledger", str]]:
        return [(ledger, kind) for ledger in self._chain for kind in kinds if kind in ledger._caps]

    def settle(self, reservation: "Reservation", usage: Usage) -> None:
        if reservation is not _NO_RESERVATION:
            self._count_request(-1)
        for ledger in self._chain:
            for kind, amount in reservation.amounts.items():
                ledger._reserved[kind] -= amount
            ledger._spend(usage)
        self.changed.notify_all()

    def _spend(self, usage: Usage) -> None:
        self._spent["tokens"] += usage.input_tokens + usage.output_tokens
        self._spent["cost"] += usage.cost or 0

    def _count_request(self, change: int) -> None:
        for ledger in self._chain:
            ledger._requests += change

    def _left(self, kind: str) -> float:
        return self._caps.get(kind, math.inf) - self._spent[kind]

    @property
    def _is_marked_partial(self) -> bool:
        return self.refusal is not None and self.refusal.startswith(_PROVISIONAL)

    def _refuse(self, kind: str) -> Exhausted:
        if not self.refusal or self._is_marked_partial:
            self.refusal = self._reason(kind)
        return Exhausted(self._reason(kind))

    def _reason(self, kind: str) -> str:
        cap = self._caps[kind]
        budget = (
            f"cost budget of {cap:g}" if kind == "cost" else f"budget of {cap:,} {kind.replace('_', ' ')}"
        )
        return f"the {budget} is spent"


class KeptCall:
    """Within it, a ledger and those within that must leave one model call of every cap."""

    __slots__ = ("_is_needed", "_ledger")

    def __init__(self, ledger: Ledger, *, tentatively: bool) -> None:
        self._ledger, self._is_needed = ledger, None if tentatively else True

    def __enter__(self) -> Callable[[bool], None]:
        self._count(1)
        return self._decide

    def __exit__(self, *_: object) -> None:
        self._decide(False)

    def _decide(self, is_needed: bool) -> None:
        self._count(-1)
        self._is_needed = is_needed
        self._count(1)
        self._ledger.changed.notify_all()

    def _count(self, change: int) -> None:
        if self._is_needed is None:
            self._ledger._kept_tentatively += change
        elif self._is_needed:
            self._ledger._kept += change


class Reservation(NamedTuple):
    """What a ledger has set aside for one request, and the cap that keeps its reply within that."""

    amounts: dict[str, float]
    reply_cap: int | None


_NO_RESERVATION = Reservation({}, None)
