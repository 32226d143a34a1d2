"""One request to one model: its share of the budget and the quota, and the size of its reply."""

import asyncio
import math
import sys
from collections.abc import Callable
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from typing import Protocol, cast

from fanjoin.dispatch.faults import Fault, Refused, Throttled
from fanjoin.dispatch.hedging import Attempt
from fanjoin.dispatch.limits.permit import Permit
from fanjoin.kernel.errors import CutOff, ModelError, describe, leaf
from fanjoin.kernel.models.model import (
    BYTES_PER_TOKEN,
    Accepted,
    LogProbs,
    Model,
    Opaque,
    Part,
    Reasoning,
    Request,
    TokenCap,
    ToolCall,
    byte_length,
    estimate_input_tokens,
)
from fanjoin.kernel.records import Usage
from fanjoin.kernel.scope import Scope

_PARTS_PER_TURN = 64  # a model that never awaits must not keep the loop to itself


class Receiver(Protocol):
    def sent(self, model: Model) -> None: ...
    def arrived(self, part: str | ToolCall | Reasoning) -> None: ...
    def scored(self, logprobs: LogProbs) -> None: ...
    def attached(self, opaque: Opaque) -> None: ...
    def billed(self, usage: Usage) -> None: ...


class ModelAttempt:
    def __init__(
        self, scope: Scope, model: Model, request: Request, receiver: Receiver, wanted: Callable[[], bool]
    ) -> None:
        self._scope, self._model, self._request = scope, model, request
        self._receiver, self._wanted = receiver, wanted
        self._estimate = estimate_input_tokens(request)
        self._budget_cap: int | None = None
        self._reported: Usage | None = None
        self._chars = self._bytes = 0
        self._max_chars, self._max_bytes = scope.shared.max_reply_chars, sys.maxsize
        self._capped = self._turned_away = False

    async def run(self, leg: Attempt, path: str) -> bool:
        """Tell whether the reply was read to its end. Raises `ModelError`, `CutOff` or `Exhausted`."""
        model, ledger, accountant = self._model, self._scope.ledger, self._model.accountant
        reservation = await ledger.reserve(self._estimate, model)
        self._budget_cap, usage = reservation.reply_cap, None
        if reservation.reply_cap is not None and not model.caps_replies:
            # Text cannot be counted exactly, so the cap is enforced here only for a model that may ignore it.
            self._max_bytes = reservation.reply_cap * BYTES_PER_TOKEN
        cap = reservation.reply_cap or model.max_tokens
        expected = partial(accountant.expected, self._estimate, cap)
        permit = Permit(model.limits, self._scope.caller(), expected, accountant.least(self._estimate, cap))
        try:
            await leg.begin(permit)
            self._receiver.sent(model)
            try:
                with self._scope.shared.recorder.within(path):
                    return await self._read(leg, permit)
            finally:
                usage = self._usage()
                permit.settle(accountant.used(self._estimate, cap, usage))
                if model.price is not None:  # then a request that was turned away is known to cost nothing
                    usage = replace(usage or Usage(), cost=model.price.of(usage or Usage()))
        except Refused as error:
            raise ModelError(f"{model.name}: {error}", fault=Fault("refused")) from None
        finally:
            permit.release()
            ledger.settle(reservation, usage or Usage())
            if usage is not None:
                self._receiver.billed(usage)

    async def _read(self, leg: Attempt, permit: Permit) -> bool:
        request, count = self._request, 0
        if self._budget_cap is not None:
            request = replace(request, max_tokens=self._budget_cap)
        try:
            async with aclosing(self._model.stream(request)) as parts:
                async for part in parts:
                    if not count:
                        permit.accepted(part.advertised if isinstance(part, Accepted) else {})
                    self._take(part, leg)
                    if not self._wanted():
                        return False
                    if (count := count + 1) % _PARTS_PER_TURN == 0:
                        await asyncio.sleep(0)
        except CutOff:
            raise
        except Exception as error:
            failure = _as_model_error(leaf(error))
            self._turned_away = not count or (failure.fault.kind == "throttled" and not self._bytes)
            permit.failed(failure.fault)
            if failure.fault.kind == "final":
                leg.win()  # a second try would meet the same
            raise failure from failure.__cause__
        self._model.accountant.learn(self._estimate, self._usage() or Usage())
        if self._capped:
            raise CutOff(self._cap_reason())
        return True

    def _take(self, part: Part, leg: Attempt) -> None:
        text = part if isinstance(part, str) else self._note(part, leg)
        chars, bytes_before = self._chars, self._bytes
        self._chars += len(text) or 1  # or a stream of empty parts would have no end
        self._bytes += byte_length(text)
        fits = self._chars <= self._max_chars and self._bytes <= self._max_bytes
        if text:
            if not bytes_before:
                leg.win()
                self._model.down_until = -math.inf
            if fits:
                self._receiver.arrived(cast("str | ToolCall | Reasoning", part))
            elif isinstance(part, str):
                self._receiver.arrived(part[: min(self._max_chars - chars, self._max_bytes - bytes_before)])
        if self._chars > self._max_chars:
            raise CutOff(f"the reply was cut off at the limit of {self._max_chars:,} characters")
        if not fits:
            raise CutOff(self._cap_reason())

    def _note(self, part: Part, leg: Attempt) -> str:
        """Give the text that a part adds to the reply's size."""
        match part:
            case ToolCall():
                return part.name + part.arguments
            case Reasoning():
                return part.text
            case LogProbs():
                self._receiver.scored(part)
            case Opaque():
                leg.win()
                self._receiver.attached(part)
            case Usage():
                self._reported = part
            case TokenCap():
                self._capped = True
            case Accepted():
                pass
            case _:
                raise TypeError(f"a model must yield text, not {type(part).__name__}")
        return ""

    def _cap_reason(self) -> str:
        if self._budget_cap in (None, self._model.max_tokens):
            return "the reply was cut off at the model's token cap"
        return f"the reply was cut off at {self._budget_cap:,} tokens, its cap under the budget"

    def _usage(self) -> Usage | None:
        reported = self._reported
        if self._turned_away or (reported is not None and not reported.estimated):
            return reported
        # A provider may have counted a part, such as the prompt of a reply that it never ended.
        known = reported or Usage(estimated=True)
        seen = min(math.ceil(self._bytes / BYTES_PER_TOKEN), self._budget_cap or self._bytes)
        return replace(
            known,
            input_tokens=known.input_tokens or self._estimate,
            output_tokens=max(known.output_tokens, seen),
        )


def _as_model_error(error: BaseException) -> ModelError:
    if isinstance(error, ModelError):
        return error
    failure = ModelError(
        describe(error), fault=Fault("throttled", error.retry_after) if isinstance(error, Throttled) else None
    )
    failure.__cause__ = error
    return failure
