"""One call of a model, through its retries and fallbacks. The reply is read whatever its consumer does."""

import asyncio
from collections import deque
from collections.abc import Awaitable
from copy import copy
from dataclasses import replace
from typing import Self

from fanjoin.dispatch.concurrency import Notifier, Nursery
from fanjoin.dispatch.hedging import Attempt
from fanjoin.kernel.errors import CutOff, Exhausted, ModelError, RunError, describe
from fanjoin.kernel.journal.entries import Ending, ReplyEntry, ReplyPart
from fanjoin.kernel.model_calls.attempt import ModelAttempt
from fanjoin.kernel.model_calls.fallbacks import FallbackChain
from fanjoin.kernel.model_calls.native_calls import CallJoiner
from fanjoin.kernel.models.model import (
    BYTES_PER_TOKEN,
    LogProbs,
    Model,
    Opaque,
    Reasoning,
    Request,
    ToolCall,
    estimate_input_tokens,
)
from fanjoin.kernel.records import ModelCall, Usage, total_usage
from fanjoin.kernel.scope import Scope

# After `enough()`, the end of the stream is worth a short wait: it brings the usage and saves the connection.
_LINGER_SECONDS = 0.2
_LINGER_CHARS = 64

_MERGED_CHARS = 4096


class LiveReply:
    def __init__(
        self,
        scope: Scope,
        nursery: Nursery,
        call: ModelCall,
        model: Model,
        request: Request,
        *,
        streamed: bool,
    ) -> None:
        self.scope, self._nursery, self.call, self._request = scope, nursery, call, request
        self._streamed, self.merges_text = streamed, False
        self._route = FallbackChain(model, scope.ledger.deadline)
        self._bills = [] if call.started is None else [call.usage]  # from before the run was resumed
        self._timer: asyncio.TimerHandle | None = None
        self._failed_at: float | None = None
        self.unread: deque[str | ToolCall] = deque()
        self.unwanted_after: int | None = None
        self._arrival = Notifier()
        self._start(0)

    @property
    def is_over(self) -> bool:
        return self.call.state != "pending"

    def more(self) -> Awaitable[None]:
        return self._arrival.wait()

    def again(self) -> Self | None:
        if not isinstance(self.error, ModelError) or not self._delivered or self._nursery.stopping:
            return None
        if (delay := self._route.delay_after(self.error.fault)) is None:
            return None
        self._failed_at = self.call.ended
        self.call.state, self.call.ended, self.call.first_token = "pending", None, None
        self._start(delay)
        self.scope.shared.transcript.write(
            self.scope, self._entry(self.call)
        )  # so that a replay tries again too
        return self

    def news(self) -> ReplyEntry | None:
        """What the journal lacks of a reply that is under way. Its cost can only be estimated as yet."""
        if self._recorded == len(self.parts):
            return None
        usage = Usage(
            input_tokens=estimate_input_tokens(self._request),
            output_tokens=self._chars // BYTES_PER_TOKEN,
            estimated=True,
        )
        if price := self._route.model.price:
            usage = replace(usage, cost=price.of(usage))
        return self._entry(
            replace(self.call, usage=replace(total_usage([*self._bills, usage]), model_calls=1))
        )

    def linger(self) -> None:
        if self.unwanted_after is None:
            self.unwanted_after = self._chars
            if self.call.state == "pending":
                self._timer = asyncio.get_running_loop().call_later(_LINGER_SECONDS, self._cancel)

    def sent(self, model: Model) -> None:
        call, shared = self.call, self.scope.shared
        shared.adopt_model(model)
        call.model, call.attempts = model.name, call.attempts + 1
        call.provider, call.max_tokens = model.provider, model.max_tokens
        if self._failed_at is not None:
            call.queued, self._failed_at = call.queued + shared.recorder.now() - self._failed_at, None
        if call.started is None:
            call.started = shared.recorder.now()
            shared.recorder.model_call_changed(call)

    def arrived(self, part: str | ToolCall | Reasoning) -> None:
        if self.call.first_token is None:
            self.call.first_token, self.call.error = self.scope.shared.recorder.now(), None
            self.scope.shared.recorder.model_call_changed(self.call)
        self._chars += len(part) if isinstance(part, str) else 1
        if not isinstance(part, Reasoning):
            self._delivered = True
            if whole := (part if isinstance(part, str) else self._joiner.add(part)):
                self._hand_over(whole)

    def scored(self, logprobs: LogProbs) -> None:
        self._logprobs += logprobs.values

    def attached(self, opaque: Opaque) -> None:
        self.parts.append(opaque)

    def billed(self, usage: Usage) -> None:
        self._bills.append(usage)

    def _hand_over(self, part: str | ToolCall) -> None:
        unread, parts = self.unread, self.parts
        if self.merges_text and unread and len(parts) != self._recorded:
            last = parts[-1]
            if isinstance(part, str) and isinstance(last, str) and len(last) < _MERGED_CHARS:
                unread[-1] = parts[-1] = last + part
                return
        unread.append(part)
        parts.append(part)
        self._arrival.notify_all()

    def _start(self, delay: float) -> None:
        self.error: BaseException | None = None
        self.parts: list[ReplyPart] = []
        self._recorded: int | None = None
        self._logprobs: list[float] = []
        self._joiner, self._chars, self._delivered = CallJoiner(), 0, False
        self._reader = self._nursery.spawn(self._read(delay))
        self.scope.shared.activity.begin(self)
        if self._streamed:
            self.scope.shared.transcript.open_replies[self] = None
        # Unlike a `finally`, this runs even if the task never began.
        self._reader.add_done_callback(self._end)

    async def _read(self, delay: float | None) -> bool:
        """Tell whether the reply was read to its end."""
        while True:
            if delay:
                await asyncio.sleep(delay)
            try:
                if self.scope.ledger.caps_replies:  # a hedge would need tokens that the run may yet miss
                    return await self._attempt(Attempt(self._nursery))
                return await self._route.model.hedging.run(self._attempt, self._nursery)
            except ModelError as error:
                if self._delivered or (delay := self._route.delay_after(error.fault)) is None:
                    raise
                self.call.error, self.call.first_token = error.reason, None
                self.parts, self._recorded = [], None  # nothing was delivered, so these were opaque
                if self._failed_at is None and self.call.started is not None:
                    self._failed_at = self.scope.shared.recorder.now()
                self.scope.shared.recorder.model_call_changed(self.call)

    async def _attempt(self, leg: Attempt) -> bool:
        self.scope.shared.recorder.asked(self.call, self._request)
        exchange = ModelAttempt(self.scope, self._route.model, self._request, self, self._wanted)
        return await exchange.run(leg, self.call.path)

    def _wanted(self) -> bool:
        return self.unwanted_after is None or self._chars <= self.unwanted_after + _LINGER_CHARS

    def _cancel(self) -> None:
        if not self._nursery.stopping:
            self._reader.cancel()

    def _end(self, reader: asyncio.Task[bool]) -> None:
        call = self.call
        call.reply = "".join([each for each in self.parts if isinstance(each, str)])
        call.logprob = sum(self._logprobs) / len(self._logprobs) if self._logprobs else None
        if self._timer is not None:
            self._timer.cancel()
        if reader.cancelled() and (self._nursery.stopping or self._timer is not None):
            call.state, self.error = "cancelled", asyncio.CancelledError()
        elif (error := asyncio.CancelledError() if reader.cancelled() else reader.exception()) is None:
            call.state, call.error = "done" if reader.result() else "cancelled", None
            self.unread += (rest := self._joiner.rest())
            self.parts += rest
        else:
            call.state, call.error = "cut" if isinstance(error, CutOff) else "failed", describe(error)
            self.error = error if isinstance(error, RunError) else ModelError(call.error)
            self.error.path = call.path
            if isinstance(error, CutOff):
                error.partial = call.reply or None
        if call.started is None:
            self.scope.ledger.refund("model_calls")
        else:
            call.usage = replace(total_usage(self._bills), model_calls=1)
        call.ended = self.scope.shared.recorder.now()
        shared = self.scope.shared
        shared.transcript.write(self.scope, self._entry(call, self._ending()))
        shared.transcript.open_replies.pop(self, None)
        shared.recorder.model_call_changed(call)
        shared.activity.end(self)
        self._arrival.notify_all()

    def _ending(self) -> Ending | None:
        if self.call.state == "failed":
            return "refused" if isinstance(self.error, Exhausted) else "failed"
        return self.call.state if self.call.state in ("done", "cut") else None

    def _entry(self, call: ModelCall, ending: Ending | None = None) -> ReplyEntry:
        recorded, self._recorded = self._recorded, len(self.parts)
        # If the run is being stopped, nothing will come of the rest, and it can be asked for afresh.
        abandoned = call.state == "cancelled" and self.scope.shared.sitting.root.nursery.stopping
        return ReplyEntry(
            path=call.path,
            call=copy(call),
            parts=() if abandoned else self.parts[recorded:],
            afresh=recorded is None,
            ending=ending,
            optional=call.state == "cancelled",
        )
