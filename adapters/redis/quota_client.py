"""One process's side of a shared quota, and the thread that reports it to Redis.

Each exchange with Redis states how many slots the process holds. That one number renews those slots, gives
back any others, and repairs whatever a lost reply left behind.
"""

import atexit
import json
import math
import os
import secrets
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from fanjoin.adapters.redis import connection
from fanjoin.adapters.redis.connection import Connection, RedisFailure
from fanjoin.adapters.stores.server import RETRY_SECONDS
from fanjoin.dispatch.faults import Refused
from fanjoin.dispatch.limits import pause
from fanjoin.dispatch.limits.caller import Group
from fanjoin.dispatch.limits.meter import BURST_LEFT, WINDOW
from fanjoin.dispatch.limits.quota import PRIORITY_MEMORY
from fanjoin.dispatch.limits.rates import Amounts

_FORMAT = 1
_KEEP_TURN_SECONDS = 0.5
_LINGER_SECONDS = 1.0
_RAMP = {"first_gap": pause.FIRST_GAP, "half_life": pause.HALF_LIFE, "halvings": pause.HALVINGS}


@dataclass(eq=False)
class Claim:
    """A request to Redis for a slot, and for its share of the rates."""

    amounts: Amounts
    deadline: float
    """On the monotonic clock, as all times here are."""
    group: Group = (0, None)
    returning: bool = False
    only_if_spare: bool = False
    id: str = field(default_factory=lambda: secrets.token_hex(8))
    granted_at: float | None = None
    is_recalled: bool = False
    answer: Future[bool] = field(default_factory=Future)
    """Whether it was granted. False if waiting longer would not help."""

    def __post_init__(self) -> None:
        self.answer.set_running_or_notify_cancel()  # so that only `withdraw` can cancel it


class QuotaClient:
    """One process's client of a shared quota, which talks to Redis from a background thread.

    Its public methods do not wait for Redis, except `flush`. That thread calls `on_pause`, and `on_grant`
    for each call of another process, with the seconds' worth of the rates that it took.
    """

    def __init__(
        self,
        redis: Connection,
        key: str,
        lease: float,
        on_pause: Callable[[float], None],
        on_grant: Callable[[Group, float], None],
    ) -> None:
        self._redis, self._key, self._lease = redis, key, lease
        self._on_pause, self._on_grant = on_pause, on_grant
        self.concurrency: int | None = None
        self.rates: dict[str, dict[str, float]] = {}
        self.room: float = 0
        """How many more claims would have been granted, the last time that one was."""

        self.pid = os.getpid()
        self._id, self._serial = secrets.token_hex(8), 0
        self._answered: dict[str, float] | None = None
        self._answered_at = self._failed_at = self._down_since = -math.inf
        self._pending: list[Claim] = []
        self._held = 0
        self._reports: list[dict[str, Any]] = []
        self._paused_until, self._pause_unsent = -math.inf, False

        self._lock = threading.Condition()
        self._changed = self._unsent = self._running = self._listening = False
        _clients.add(self)

    def ask(self, claim: Claim) -> None:
        with self._lock:
            self._pending.append(claim)
            self._pending.sort(key=lambda each: not each.returning)
            self._notify()

    def withdraw(self, claim: Claim) -> None:
        """Undo the claim, however far it has come."""
        with self._lock:
            if claim in self._pending:
                self._answer(claim, False)
            elif claim.granted_at is not None:
                self._held -= 1
                self.settle(claim, dict.fromkeys(claim.amounts, 0))
            self._notify()

    def recall(self, claim: Claim) -> None:
        """Answer no, unless the claim has its answer already."""
        with self._lock:
            if not claim.answer.done():
                claim.is_recalled = True
                self.withdraw(claim)

    def release(self, places: float = 1) -> None:
        with self._lock:
            if self._held:
                self._held = int(max(self._held - places, 0))
                self._notify()

    def settle(self, claim: Claim, used: Amounts) -> None:
        changed = {
            name: used[name] for name, amount in claim.amounts.items() if used.get(name, amount) != amount
        }
        overrun = {name: max(amount - claim.amounts[name], 0) for name, amount in changed.items()}
        if changed:
            self._report(id=claim.id, used=changed, overrun=overrun)

    def postpone(self, claim: Claim) -> None:
        if claim.amounts:
            self._report(id=claim.id, postponed=claim.amounts)

    def pause(self, seconds: float) -> None:
        with self._lock:
            self._paused_until, self._pause_unsent = time.monotonic() + seconds, True
            self._notify()

    def ask_again(self) -> None:
        with self._lock:
            if self._pending:
                self._notify()

    def flush(self) -> None:
        """Send what is left at exit, so that the last slots are freed now and need not expire."""
        with self._lock:
            self._lock.wait_for(lambda: not (self._running and self._unsent), _LINGER_SECONDS)

    def _report(self, **report: Any) -> None:
        with self._lock:
            self._reports.append(report)
            self._notify()

    def _notify(self) -> None:
        self._changed = self._unsent = True
        self._lock.notify_all()
        if not self._running:
            self._running = True
            threading.Thread(target=self._run, name="fanjoin-quota", daemon=True).start()

    def _run(self) -> None:
        while True:
            with self._lock:
                self._changed, claims, sent = False, list(self._pending), time.monotonic()
                request = self._request(claims, sent)
            try:
                reply = json.loads(self._redis.run([self._key], [json.dumps(request)]))
            except RedisFailure as error:
                with self._lock:
                    wait = self._on_error(error, request, sent)
                time.sleep(wait / 4)  # wait even if there are changes to send
            else:
                with self._lock:
                    wait = self._on_reply(reply, request, claims, sent)
            with self._lock:
                self._lock.notify_all()
                idle = not (self._pending or self._held or self._unsent)
                if not self._lock.wait_for(lambda: self._changed, _LINGER_SECONDS if idle else wait) and idle:
                    self._running = False
                    return

    def _request(self, claims: list[Claim], now: float) -> dict[str, Any]:
        self._serial += 1
        rates, send_pause, self._pause_unsent = self.rates, self._pause_unsent, False
        # Redis remembers a process for two minutes. What is older than one no longer counts anyway.
        remembered = self._answered if self._held or now - self._answered_at < WINDOW else None
        request = {
            "format": _FORMAT,
            "window": WINDOW,
            "ramp": _RAMP,
            "burst_left": BURST_LEFT,
            "priority_memory": PRIORITY_MEMORY,
            "lease": self._lease,
            "member": self._id,
            "serial": self._serial,
            "answered": remembered,
            "concurrency": self.concurrency,
            "rates": rates,
            "held": self._held,
            "pause": max(self._paused_until - now, 0) if send_pause else 0,
            "reports": list(self._reports),
            "claims": [
                {
                    "id": claim.id,
                    "amounts": {
                        name: min(amount, rates[name]["limit"])
                        for name, amount in claim.amounts.items()
                        if name in rates
                    },
                    "priority": claim.group[0],
                    "group": json.dumps(claim.group),
                    "returning": claim.returning,
                    "seconds_left": min(claim.deadline - now, 2 * WINDOW),
                }
                for claim in claims
            ],
        }
        return {name: value for name, value in request.items() if value is not None}

    def _on_reply(
        self, reply: dict[str, Any], request: dict[str, Any], claims: list[Claim], sent: float
    ) -> float:
        """Apply Redis's reply. Gives the seconds until the next exchange, unless something changes."""
        now, granted = time.monotonic(), reply["granted"]
        self._answered, self._answered_at = {"serial": request["serial"], "at": reply["at"]}, sent
        self._failed_at, self._unsent = -math.inf, self._changed
        del self._reports[: len(request["reports"])]
        if reply["forgotten"] and self._paused_until > now:
            self.pause(self._paused_until - now)
        if reply["paused"] > 0:
            self._paused_until = max(self._paused_until, sent + reply["paused"])
            self._on_pause(reply["paused"])
        for grant in reply["grants"]:
            self._on_grant(tuple(json.loads(grant["group"])), grant["seconds"])
        if claims:
            self.room = reply["room"]
        for claim in claims[:granted]:
            self._held, claim.granted_at = self._held + 1, sent
            if claim in self._pending:
                self._answer(claim, True)
            else:
                self.withdraw(claim)
        for claim in claims[granted:]:
            if refusal := _refusal(claim, reply, now):
                self._answer(claim, refusal)
            elif claim.only_if_spare or (reply["hopeless"] and claim is claims[granted]):
                self._answer(claim, False)
            if claim not in self._pending:
                self._notify()
        if not self._pending:
            return self._lease / 3
        if claims[granted:] and not self._listening:
            self._listening = True
            threading.Thread(target=self._listen, name="fanjoin-quota", daemon=True).start()
        return float(min(reply["wait"], _KEEP_TURN_SECONDS, self._lease / 3))

    def _on_error(self, error: RedisFailure, request: dict[str, Any], sent: float) -> float:
        now = time.monotonic()
        if sent - self._failed_at > connection.OUTAGE_SECONDS:
            self._down_since = sent
        self._failed_at, self._pause_unsent = now, self._pause_unsent or request["pause"] > 0
        outage = now - self._down_since if error.transient else math.inf
        if outage > connection.OUTAGE_SECONDS:
            self.room = math.inf  # so that a backlog is refused in batches, and not a timeout apart
        for claim in list(self._pending):
            if claim.only_if_spare:
                self._answer(claim, False)
            elif outage > connection.OUTAGE_SECONDS or claim.deadline < now + 2 * RETRY_SECONDS:
                self._answer(claim, Refused(f"the shared quota's {error}"))
        self._unsent = self._changed or outage < WINDOW  # after that, reports wait for the next call
        return min(RETRY_SECONDS, self._lease / 3)

    def _answer(self, claim: Claim, outcome: bool | Refused) -> None:
        if claim in self._pending:
            self._pending.remove(claim)
            if isinstance(outcome, Refused):
                claim.answer.set_exception(outcome)
            else:
                claim.answer.set_result(outcome)

    def _listen(self) -> None:
        """Subscribe to the quota's channel, to ask again as soon as another process frees something."""
        try:
            with self._redis.translating_errors(), self._redis.client.pubsub() as channel:
                # The confirmation also makes us ask again, which covers anything freed before it.
                channel.subscribe(self._key)
                while (message := channel.get_message(timeout=_LINGER_SECONDS)) or self._pending:
                    if not self._running:
                        break
                    if message and message["data"] != self._id.encode():
                        self.ask_again()
        except RedisFailure:
            time.sleep(_LINGER_SECONDS)
        finally:
            self._listening = False


def _refusal(claim: Claim, reply: dict[str, Any], now: float) -> Refused | None:
    left = max(claim.deadline - now, 0)
    if reply["closed"] > left:
        return Refused(
            f"Redis lost the shared quota's counts, so it is closed for {reply['closed']:.0f} s more,"
            " which is past the deadline"
        )
    return pause.too_long(reply["paused"]) if reply["paused"] > left and not claim.returning else None


_clients = weakref.WeakSet[QuotaClient]()


@atexit.register
def _flush() -> None:
    for quota_client in list(_clients):
        if quota_client.pid == os.getpid():
            quota_client.flush()
