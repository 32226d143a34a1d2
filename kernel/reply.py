"""One call of a model: budget, permit, and a reply that is read whatever its consumer does."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from dataclasses import replace
from typing import Self

from fanjoin.dispatch.bell import Bell
from fanjoin.dispatch.crew import Crew
from fanjoin.dispatch.limits import Permit
from fanjoin.kernel.budget import Reservation
from fanjoin.kernel.errors import CutOff, ModelError, describe, leaf
from fanjoin.kernel.model import (
    BYTES_PER_TOKEN,
    Model,
    Part,
    Reasoning,
    Request,
    TokenCap,
    ToolCall,
    byte_length,
    estimate_input_tokens,
)
from fanjoin.kernel.native_calls import CallJoiner
from fanjoin.kernel.records import ModelCall, Usage
from fanjoin.kernel.scope import Scope

# After `enough()`, the end of the stream is worth a short wait: it brings the usage and saves the connection.
_LINGER_SECONDS = 0.2
_LINGER_CHARS = 64

_PARTS_PER_TURN = 64  # a model that never awaits must not keep the loop to itself


@asynccontextmanager
async def open_reply(scope: Scope, model: Model, request: Request) -> AsyncIterator["Reply"]:
    offered = [tool.name for tool in request.tools]
    path = scope.path_for(
        request.purpose, [model.name, [(m.role, m.text) for m in request.messages], offered]
    )
    recorder = scope.shared.recorder
    call = ModelCall(path=path, model=model.name, purpose=request.purpose, ready=recorder.now())
    async with Crew(scope.crew) as crew:
        input_tokens = estimate_input_tokens(request)
        reservation = await scope.ledger.reserve(input_tokens, model.max_tokens)
        scope.shared.adopt_model(model)
        recorder.model_calls.append(call)
        reply = Reply(scope, call, reservation, input_tokens)
        reply._start(crew, model, replace(request, max_tokens=reservation.reply_cap))
        yield reply


class Reply:
    """Iterate it for text as it comes, and for each `ToolCall` once it is whole.

    If the reply ends early, iteration gives all that came and then raises `CutOff` or `ModelError`.
    """

    def __init__(self, scope: Scope, call: ModelCall, reservation: Reservation, input_tokens: int) -> None:
        self._scope, self._call = scope, call
        self._reservation, self._input_tokens = reservation, input_tokens
        self._unread: deque[str | ToolCall] = deque()
        self._texts: list[str] = []
        self._joiner = CallJoiner()
        self._usage: Usage | None = None
        self._chars = self._bytes = 0
        self._token_cap_reached = False
        self._unwanted_after: int | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._error: BaseException | None = None
        self._arrival = Bell()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> str | ToolCall:
        while self._unwanted_after is None:
            if self._unread:
                return self._unread.popleft()
            if self._error is not None:
                raise self._error
            if self._call.state != "pending":
                break
            await self._arrival.wait()
        raise StopAsyncIteration

    def enough(self) -> None:
        """Stop iterating, and let the request end in the background: by itself if soon, or else cancelled."""
        if self._unwanted_after is None:
            self._unwanted_after = self._chars
            if self._call.state == "pending":
                self._timer = asyncio.get_running_loop().call_later(_LINGER_SECONDS, self._cancel)

    def _start(self, crew: Crew, model: Model, request: Request) -> None:
        self._crew = crew
        self._reader = crew.spawn(self._read(model, request))
        self._reader.add_done_callback(
            self._end
        )  # unlike a `finally`, this runs even if the task never began

    def _cancel(self) -> None:
        if not self._crew.stopping:
            self._reader.cancel()

    async def _read(self, model: Model, request: Request) -> bool:
        """Tell whether the reply was read to its end."""
        recorder = self._scope.shared.recorder
        async with Permit(model.limits):
            self._call.started = recorder.now()
            recorder.model_call_changed(self._call)
            async with aclosing(model.stream(request)) as parts:
                count = 0
                async for part in parts:
                    self._take(part)
                    if (
                        self._unwanted_after is not None
                        and self._chars > self._unwanted_after + _LINGER_CHARS
                    ):
                        return False
                    if (count := count + 1) % _PARTS_PER_TURN == 0:
                        await asyncio.sleep(0)
        if self._token_cap_reached:
            raise CutOff(self._cap_reason())
        self._unread += self._joiner.rest()
        return True

    def _take(self, part: Part) -> None:
        match part:
            case str():
                kept = self._count(part)
                self._texts.append(kept)
                self._give(kept)
            case ToolCall():
                self._count(part.name + part.arguments)
                if not self._overflow():
                    self._give(self._joiner.add(part))
            case Reasoning():
                self._count(part.text)
            case Usage():
                self._usage = part
                self._count("")
            case TokenCap():
                self._token_cap_reached = True
                self._count("")
            case _:
                raise TypeError(f"a model must yield text, not {type(part).__name__}")
        if reason := self._overflow():
            raise CutOff(reason)

    def _count(self, text: str) -> str:
        """Count `text` towards the reply's size, and give as much of it as fits."""
        if text and self._call.first_token is None:
            self._call.first_token = self._scope.shared.recorder.now()
        room = self._scope.shared.max_reply_chars - self._chars
        if (cap := self._reservation.reply_cap) is not None:
            room = min(room, cap * BYTES_PER_TOKEN - self._bytes)
        self._chars += len(text) or 1  # or a stream of empty parts would have no end
        self._bytes += byte_length(text)
        return text[:room]

    def _overflow(self) -> str | None:
        if self._chars > (limit := self._scope.shared.max_reply_chars):
            return f"the reply was cut off at the limit of {limit:,} characters"
        # A provider should stop at `max_tokens` by itself, but the budget must hold if it does not.
        if (cap := self._reservation.reply_cap) is not None and self._bytes > cap * BYTES_PER_TOKEN:
            return self._cap_reason()
        return None

    def _cap_reason(self) -> str:
        if (cap := self._reservation.reply_cap) is None:
            return "the reply was cut off at the model's token cap"
        return f"the reply was cut off at {cap:,} tokens, its cap under the token budget"

    def _give(self, part: str | ToolCall | None) -> None:
        if part:
            self._unread.append(part)
            self._arrival.ring()

    def _end(self, reader: asyncio.Task[bool]) -> None:
        call = self._call
        call.reply = "".join(self._texts)
        if self._timer is not None:
            self._timer.cancel()
        if reader.cancelled() and (self._crew.stopping or self._timer is not None):
            call.state, self._error = "cancelled", asyncio.CancelledError()
        elif (error := asyncio.CancelledError() if reader.cancelled() else reader.exception()) is None:
            call.state = "done" if reader.result() else "cancelled"
        else:
            self._fail(leaf(error))
        if call.started is not None:
            call.usage = replace(self._usage or self._estimate_usage(), model_calls=1)
        call.ended = self._scope.shared.recorder.now()
        self._scope.ledger.settle(self._reservation.tokens, None if call.started is None else call.usage)
        self._scope.shared.recorder.model_call_changed(call)
        self._arrival.ring()

    def _fail(self, error: BaseException) -> None:
        call = self._call
        call.error = describe(error)
        if isinstance(error, CutOff):
            call.state, self._error = "cut", CutOff(call.error, partial=call.reply or None)
        else:
            call.state, self._error = (
                "failed",
                error if isinstance(error, ModelError) else ModelError(call.error),
            )
            if self._error is not error:
                self._error.__cause__ = error

    def _estimate_usage(self) -> Usage:
        if self._call.state == "failed" and not self._bytes:
            return Usage()  # a refused request is not billed
        output_tokens = -(-self._bytes // BYTES_PER_TOKEN)
        output_tokens = min(output_tokens, self._reservation.reply_cap or output_tokens)
        return Usage(input_tokens=self._input_tokens, output_tokens=output_tokens, estimated=True)
