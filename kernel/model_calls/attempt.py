"""One request to one model: its share of the budget and the quota, and the size of its reply."""

import asyncio
import math
import sys
from collections.abc import Callable
from contextlib import aclosing
from dataclasses import replace
from functools import partial

from fanjoin.dispatch.faults import Fault, Refused, Throttled
from fanjoin.dispatch.hedging import Racer
from fanjoin.dispatch.limits.permit import DoublePermit, Permit
from fanjoin.kernel.errors import CutOff, ModelError, describe, leaf
from fanjoin.kernel.model_calls.fallbacks import state_of
from fanjoin.kernel.models.model import (
    BYTES_PER_TOKEN,
    Accepted,
    Model,
    Part,
    Reasoning,
    Request,
    TokenCap,
    ToolCall,
    byte_length,
    estimate_input_tokens,
)
from fanjoin.kernel.records import ModelCall, Usage
from fanjoin.kernel.scope import Scope

AT_TOKEN_CAP = "the reply was cut off at the model's token cap"

_PARTS_PER_TURN = 64  # a model that never awaits must not keep the loop to itself

TakePart = Callable[[Part], bool | None]
"""It gives `True` if it wants no more."""


class ModelAttempt:
    """One request to a model, under one permit of its quota.

    Args:
        sent: Called once its limits have let it through.
        bills: Its usage is added here, however it ends.
    """

    def __init__(
        self,
        scope: Scope,
        call: ModelCall,
        model: Model,
        racer: Racer,
        sent: Callable[[], None],
        bills: list[Usage],
        request: Request,
    ) -> None:
        self._scope, self._call, self._model, self._state = scope, call, model, state_of(model)
        self._racer, self._sent, self._bills, self._request = racer, sent, bills, request
        self._estimate = estimate_input_tokens(request)
        self._own_cap = request.max_tokens or model.max_tokens
        self._budget_cap: int | None = None
        self._reported: Usage | None = None
        self._chars = self._bytes = 0
        self._max_chars, self._max_bytes = scope.services.max_reply_chars, sys.maxsize
        self._is_capped = self._was_turned_away = False

    async def read(self, take: TakePart) -> bool:
        """Pass the model's parts to `take`, and tell whether it took them all.

        Raises `ModelError`, `CutOff` or `Exhausted`.
        """
        ledger, services, count = self._scope.ledger, self._scope.services, 0
        recorder = services.recorder
        recorder.asked(self._call, self._request)
        model = self._model
        chosen_cap = None if self._own_cap == model.default_max_tokens else self._own_cap
        quota = None if model.accounting == "anthropic" else model.limits
        reservation = await ledger.reserve(self._estimate, chosen_cap, model.price, quota)
        permit, usage = self._permit_within(reservation.reply_cap), None
        try:
            if (place := services.place) is None:
                await self._racer.begin(permit)
            else:
                with place.waiting(services.control.uncharged, self._model.limits, services.limits):
                    await self._racer.begin(permit)
            self._sent()
            try:
                with recorder.within(self._call.path):
                    async with aclosing(self._model.stream(self._request)) as parts:
                        async for part in parts:
                            if not count:
                                permit.accepted(part.advertised if isinstance(part, Accepted) else {})
                            count += 1
                            if (room := self._measure(part)) is not None:
                                if isinstance(part, str) and take(part[:room]):
                                    return False
                                raise CutOff(self._why_cut_off())
                            if take(part):
                                return False
                            if count % _PARTS_PER_TURN == 0:
                                await asyncio.sleep(0)
            except CutOff:
                raise
            except Exception as error:
                failure = _as_model_error(leaf(error))
                self._was_turned_away = not count or (failure.fault.kind == "throttled" and not self._bytes)
                permit.failed(failure.fault)
                raise failure from failure.__cause__
            else:
                self._state.accountant.learn(self._estimate, self._usage() or Usage())
            finally:
                usage = self._settle(permit)
        except Refused as error:
            raise ModelError(f"{self._model.name}: {error}", fault=Fault("refused")) from None
        finally:
            permit.release()
            ledger.settle(reservation, usage or Usage())
        if self._is_capped:
            raise CutOff(self._why_cut_off())
        return True

    def _permit_within(self, budget_cap: int | None) -> Permit:
        if budget_cap is not None:
            self._budget_cap, self._request = budget_cap, replace(self._request, max_tokens=budget_cap)
            if not self._model.caps_replies:
                # Text cannot be counted exactly, so we enforce the cap only on a model that may ignore it.
                self._max_bytes = budget_cap * BYTES_PER_TOKEN
        accountant, cap = self._state.accountant, budget_cap or self._own_cap
        expected = partial(accountant.expected, self._estimate, cap)
        request = self._model.limits, self._scope.caller(), expected, accountant.least(self._estimate, cap)
        own = self._scope.services.limits
        return Permit(*request) if own is None or own is request[0] else DoublePermit(own, *request)

    def _measure(self, part: Part) -> int | None:
        """Count a part. If it takes the reply over a limit, give the number of its characters that fit."""
        text = part if isinstance(part, str) else self._note(part)
        chars_before, bytes_before = self._chars, self._bytes
        self._chars += len(text) or 1  # or a stream of empty parts would have no end
        self._bytes += byte_length(text)
        if text and not bytes_before:
            self._state.down_until = -math.inf
        if self._chars <= self._max_chars and self._bytes <= self._max_bytes:
            return None
        return min(self._max_chars - chars_before, self._max_bytes - bytes_before)

    def _note(self, part: Part) -> str:
        if isinstance(part, Usage):
            self._reported = part
        self._is_capped |= isinstance(part, TokenCap)
        return text_of(part, "a model")

    def _why_cut_off(self) -> str:
        if self._chars > self._max_chars:
            return at_size_limit(self._max_chars)
        if self._budget_cap in (None, self._own_cap):
            return AT_TOKEN_CAP
        return f"the reply was cut off at {self._budget_cap:,} tokens, its cap under the budget"

    def _settle(self, permit: Permit) -> Usage | None:
        usage, price = self._usage(), self._model.price
        permit.settle(self._state.accountant.used(self._estimate, self._budget_cap or self._own_cap, usage))
        if price is not None:  # then a request that was turned away is known to cost nothing
            usage = replace(usage or Usage(), cost=price.of(usage or Usage()))
        self._bills += [usage] if usage else []
        return usage

    def _usage(self) -> Usage | None:
        reported = self._reported
        if self._was_turned_away or (reported is not None and not reported.estimated):
            return reported
        # A provider may have counted a part, such as the prompt of a reply that it never ended.
        known = reported or Usage(estimated=True)
        seen = min(math.ceil(self._bytes / BYTES_PER_TOKEN), self._budget_cap or self._bytes)
        return replace(
            known,
            input_tokens=known.input_tokens or self._estimate,
            output_tokens=max(known.output_tokens, seen),
        )


def text_of(part: object, source: str) -> str:
    """The text that a part adds to the size of a reply."""
    if isinstance(part, ToolCall):
        return part.name + part.arguments
    if not isinstance(part, Part):
        raise TypeError(f"{source} must yield text, not {type(part).__name__}")
    return part if isinstance(part, str) else part.text if isinstance(part, Reasoning) else ""


def at_size_limit(max_chars: int) -> str:
    return f"the reply was cut off at the limit of {max_chars:,} characters"


def _as_model_error(error: BaseException) -> ModelError:
    if isinstance(error, ModelError):
        return error
    fault = Fault("throttled", error.retry_after) if isinstance(error, Throttled) else None
    failure = ModelError(describe(error), fault=fault)
    failure.__cause__ = error
    return failure
