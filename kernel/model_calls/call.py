"""One call of a model: its charge to the budget, and its retries, hedges and fallbacks."""

import asyncio
from collections.abc import Awaitable, Callable
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any

from fanjoin.dispatch.concurrency import Notifier, Nursery
from fanjoin.dispatch.hedging import Racer
from fanjoin.dispatch.retry import RetriedCall
from fanjoin.kernel.errors import CutOff, Exhausted, ModelError, RunError, describe
from fanjoin.kernel.journal.entries import Ending, Entry, ReplyEntry
from fanjoin.kernel.model_calls.attempt import ModelAttempt
from fanjoin.kernel.model_calls.buffer import ReplyBuffer
from fanjoin.kernel.model_calls.fallbacks import FallbackChain
from fanjoin.kernel.model_calls.hooked import HookedStream
from fanjoin.kernel.models.model import (
    BYTES_PER_TOKEN,
    Commentary,
    LogProbs,
    Message,
    Model,
    Opaque,
    Part,
    Reasoning,
    Request,
    ResponseInfo,
    ToolCall,
    estimate_input_tokens,
)
from fanjoin.kernel.records import ModelCall, Usage, total_usage
from fanjoin.kernel.scope import Scope

# After `enough()`, the end of the stream is worth a short wait: it brings the usage and saves the connection.
_LINGER_SECONDS = 0.2
_LINGER_CHARS = 64

Listener = Callable[[str | ToolCall], object]
"""It is given the parts of a reply, until it returns something true."""


class LiveReply(RetriedCall[bool]):
    """The call of a model, through all its attempts. A task of its own reads the reply into `buffer`."""

    call: ModelCall
    recorded_format: int | None = None

    def __init__(self, scope: Scope, nursery: Nursery, model: Model, request: Request) -> None:
        super().__init__()
        self.scope, self._services, self._nursery = scope, scope.services, nursery
        self._model, self._request = model, request
        self.buffer = ReplyBuffer()
        self.merges_text = self._is_read_early = False
        self.unwanted_after: int | None = None
        """How many characters had come when the reader had enough."""
        self._reader: asyncio.Task[bool] | None = None
        self._linger: asyncio.TimerHandle | None = None
        self._responses: list[tuple[Racer, ResponseInfo]] = []
        self._winner: Racer | None = None
        self._arrival = Notifier()
        self._listening: tuple[Listener, asyncio.Future[object]] | None = None

    # What the reader does

    async def open(self, path: str, *, is_read_early: bool) -> None:
        """A reply that `is_read_early` may be acted on before it ends, so it is recorded as it comes."""
        await self._services.control.wait_until_live(is_harmless=True)
        while self.scope.ledger.may_need_next_call:
            await self._services.idle.wait(self.scope.ledger.changed.wait())
        self._is_read_early, now = is_read_early, self._services.recorder.now()
        self.call = ModelCall(path=path, model=self._model.name, purpose=self._request.purpose, ready=now)
        self._begin()

    def more(self, listener: Listener | None = None) -> Awaitable[object]:
        """Wait for more to read. With a `listener`, parts go to that meanwhile, and it may give `True`."""
        waiter: asyncio.Future[Any] = self._arrival.wait()
        self._listening = None if listener is None else (listener, waiter)
        return waiter

    def retry(self) -> bool:
        error, call = self.buffer.error, self.call
        if not isinstance(error, ModelError) or not self.buffer.is_visible or self._nursery.stopping:
            return False
        if (delay := self._chain.delay_after(error.fault)) is None:
            return False
        call.state, call.ended, call.first_token = "pending", None, None
        self._add_feedback(error)
        self._start_reading(delay)
        self.scope.record(self._entry(call))  # so that the journal knows that there was another attempt
        return True

    def stop_reading(self) -> None:
        if self.unwanted_after is None:
            self.unwanted_after = self.buffer.chars
            self._listening = None
            if self.call.state == "pending":
                self._linger = asyncio.get_running_loop().call_later(_LINGER_SECONDS, self._cancel)

    # The call, from its start to its end

    def _begin(self) -> None:
        call = self.call
        if call.started is None:  # or it began before the run was resumed, and is charged and listed already
            try:
                self.scope.ledger.charge("model_calls")
            except Exhausted as error:
                call.state, call.error = "failed", error.reason
                self.scope.record(
                    ReplyEntry(path=call.path, call=call, parts=(), afresh=True, ending="refused")
                )
                raise
            self._services.recorder.model_calls.append(call)
        self._bills = [] if call.started is None else [call.usage]
        ledger = self.scope.ledger
        self._chain = FallbackChain(self._model, lambda: ledger.ends_at)
        self._start_reading(0)

    def _start_reading(self, delay: float) -> None:
        self.buffer = ReplyBuffer()
        self._choose_hedging()
        self._reader = self._nursery.spawn(self.keep_trying(self._nursery, delay))
        self._reader.add_done_callback(self._end)  # unlike a `finally`, it runs even if the task never began
        self._services.idle.begin(self)
        if self._is_read_early:
            self._services.writer.open_replies[self.call.path] = self._unrecorded_entry

    async def attempt(self, racer: Racer) -> bool:
        """Tell whether the reply was read to its end."""

        def new_attempt(request: Request) -> ModelAttempt:
            model = self._chain.model
            return ModelAttempt(self.scope, self.call, model, racer, self._sent, self._bills, request)

        take = partial(self._take, racer)
        try:
            if self._services.hooks.around_model:
                return await HookedStream(self._services, new_attempt).read(self._request, take)
            return await new_attempt(self._request).read(take)
        except ModelError as error:
            if error.fault.kind == "final":
                racer.win()  # a hedge would meet the same
            raise

    def delay_after(self, error: Exception) -> float | None:
        """Once the reader may have acted on a part, only the reader can ask for another attempt."""
        if not isinstance(error, ModelError) or self.buffer.is_visible:
            return None
        if (delay := self._chain.delay_after(error.fault)) is not None:
            self._add_feedback(error)
            self.buffer, self.call.error, self.call.first_token = ReplyBuffer(), error.reason, None
            self._choose_hedging()
            self._services.recorder.model_call_changed(self.call)
        return delay

    def _add_feedback(self, error: ModelError) -> None:
        """After a malformed reply, the next attempt shows the model what it wrote, and what was wrong."""
        if feedback := error.fault.feedback:
            text, opaque = self.buffer.text, self.buffer.opaque
            written = [Message("assistant", text, opaque=opaque)] if text or opaque else []
            messages = (*self._request.messages, *written, Message("user", feedback))
            self._request = replace(self._request, messages=messages)

    def _choose_hedging(self) -> None:
        # Under a cap on tokens or cost, a hedge would spend what the run may yet need.
        self.hedging = None if self.scope.ledger.caps_replies else self._chain.state.hedging

    def _sent(self) -> None:
        self._services.adopt_model(self._chain.model)
        self.count_attempt(self.call)
        self._note_start()

    def _note_start(self) -> None:
        call, model, recorder = self.call, self._chain.model, self._services.recorder
        call.model, call.provider, call.max_tokens = model.name, model.provider, model.max_tokens
        call.address = model.address
        if call.started is None:
            call.started = recorder.now()
            recorder.model_call_changed(call)

    def _take(self, racer: Racer, part: Part) -> bool:
        """Tell whether the rest of the reply is unwanted."""
        if not isinstance(part, str):
            self._take_other(racer, part)
        elif part:
            self._note_token(racer)
            self.buffer.add_text(part, merge=self.merges_text)
            self._pass_on()
        return self.unwanted_after is not None and self.buffer.chars > self.unwanted_after + _LINGER_CHARS

    def _take_other(self, racer: Racer, part: Part) -> None:
        buffer = self.buffer
        match part:
            case ToolCall() if part.name or part.arguments:
                self._note_token(racer)
                if buffer.add_piece_of_call(part, self._request.pieces_of):
                    self._pass_on()
            case Reasoning() if part.text:
                self._note_token(racer)
                buffer.chars += 1
                if isinstance(part, Commentary):
                    self.call.commentary += part.text
            case ResponseInfo():
                self._responses.append((racer, part))
            case Opaque():
                racer.win()
                buffer.parts.append(part)
            case LogProbs():
                buffer.logprobs += part.values

    def _pass_on(self) -> None:
        """Call the listener, if one waits: waking the planner's task costs more than parsing a token does."""
        if self._listening is None or self._listening[1].done():
            self._arrival.notify_all()
            return
        listener, waiter = self._listening
        try:
            if (part := self.buffer.next_part()) is not None and listener(part):
                waiter.set_result(True)
        except Exception as error:  # it is the planner's, and says nothing about the model
            waiter.set_exception(error)

    def _note_token(self, racer: Racer) -> None:
        racer.win()
        if self.call.first_token is None:
            self._winner = racer
            self._note_start()  # a hook may answer without a request
            self.call.first_token, self.call.error = self._services.recorder.now(), None
            self._services.recorder.model_call_changed(self.call)

    def _cancel(self) -> None:
        if self._reader is not None and not self._nursery.stopping:
            self._reader.cancel()

    def _end(self, reader: asyncio.Task[bool]) -> None:
        call, buffer, services = self.call, self.buffer, self._services
        self._reader = self._listening = None  # the reply may stay open for as long as its planner runs
        call.reply = buffer.text
        call.logprob = sum(buffer.logprobs) / len(buffer.logprobs) if buffer.logprobs else None
        self._note_response()
        if self._linger is not None:
            self._linger.cancel()
        self._take_outcome(reader)
        if call.started is None:
            self.scope.ledger.refund("model_calls")
        else:
            bills = self._bills if call.attempts else [Usage(cost=0)]
            call.usage = replace(total_usage(bills), model_calls=1)
        call.ended = services.recorder.now()
        if call.state == "cancelled" and services.control.nursery.stopping:
            # The reply stays open. Unless something comes of its last parts, it can then be asked for afresh.
            self.scope.record(self._entry(call, has_parts=False))
        else:
            self.scope.record(self._entry(call, self._ending()))
            services.writer.open_replies.pop(call.path, None)
        services.recorder.model_call_changed(call)
        services.idle.end(self)
        self._arrival.notify_all()

    def _note_response(self) -> None:
        """Record what the provider said of the attempt that gave the reply, or else of the last one."""
        call, responses, self._responses = self.call, self._responses, []
        chosen = responses[-1][0] if responses and call.first_token is None else self._winner
        said = [info for racer, info in reversed(responses) if racer is chosen]
        call.response_id = next((each.id for each in said if each.id), "")
        call.response_model = next((each.model for each in said if each.model), "")
        call.finish_reason = next((each.finish_reason for each in said if each.finish_reason), "")
        self._winner = None

    def _take_outcome(self, reader: asyncio.Task[bool]) -> None:
        call, buffer = self.call, self.buffer
        if reader.cancelled() and (self._nursery.stopping or self._linger is not None):
            call.state, buffer.error = "cancelled", asyncio.CancelledError()
        elif (error := asyncio.CancelledError() if reader.cancelled() else reader.exception()) is None:
            self._note_start()
            call.state, call.error = "done" if reader.result() else "cancelled", None
            buffer.complete()
        else:
            call.state, call.error = "cut" if isinstance(error, CutOff) else "failed", describe(error)
            buffer.error = error if isinstance(error, RunError) else ModelError(call.error)
            buffer.error.path = call.path
            if isinstance(error, CutOff):
                error.partial = call.reply or None

    # What the journal is told

    def _ending(self) -> Ending | None:
        if self.call.state == "failed":
            if not isinstance(error := self.buffer.error, ModelError):
                return "refused" if isinstance(error, Exhausted) else "failed"
            return "overflow" if error.fault.context_full else "failed"
        return self.call.state if self.call.state in ("done", "cut") else None

    def _unrecorded_entry(self) -> Entry | None:
        """What the journal lacks of a reply that is under way. Its cost can only be estimated as yet."""
        if self.buffer.recorded == len(self.buffer.parts):
            return None
        if self.call.state != "pending":
            return self.scope.stamped(self._entry(self.call))
        usage = Usage(
            input_tokens=estimate_input_tokens(self._request),
            output_tokens=self.buffer.chars // BYTES_PER_TOKEN,
            estimated=True,
        )
        if price := self._chain.model.price:
            usage = replace(usage, cost=price.of(usage))
        usage = replace(total_usage([*self._bills, usage]), model_calls=1)
        return self.scope.stamped(self._entry(replace(self.call, usage=usage)))

    def _entry(self, call: ModelCall, ending: Ending | None = None, *, has_parts: bool = True) -> ReplyEntry:
        afresh, self.buffer.recorded = self.buffer.recorded is None, self.buffer.recorded or 0
        return ReplyEntry(
            path=call.path,
            call=copy(call),
            parts=self.buffer.take_unrecorded() if has_parts else (),
            afresh=afresh,
            ending=ending,
            optional=call.state == "cancelled",
        )
