"""A model's reply as a planner reads it, whether it comes from the model or from the journal."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from typing import Self

from fanjoin.dispatch.concurrency import Nursery
from fanjoin.kernel.errors import CutOff, Exhausted, ModelError
from fanjoin.kernel.journal.entries import ReplyEntry
from fanjoin.kernel.model_calls.call import LiveReply
from fanjoin.kernel.models.model import Model, Opaque, Request, ToolCall
from fanjoin.kernel.records import ModelCall
from fanjoin.kernel.replay.reply import ReplayedReply
from fanjoin.kernel.scope import Scope


@asynccontextmanager
async def open_reply(
    scope: Scope, model: Model | None, request: Request, *, streamed: bool
) -> AsyncIterator["Reply"]:
    """Without a `model` it is the scope's, which a resumed run may change without changing any path."""
    shared, offered = scope.shared, [tool.name for tool in request.tools]
    path = scope.path_for(
        request.purpose, [model and model.name, [(m.role, m.text) for m in request.messages], offered]
    )
    model = model or scope.model
    scope.ledger.require_price(model)  # here it raises as the caller's mistake, not the provider's failure
    async with Nursery(scope.nursery) as nursery:
        deliver = partial(_deliver, scope, nursery, model, request, streamed)
        if shared.replay is not None and (record := shared.replay.claim(path)):
            yield Reply(ReplayedReply(scope, shared.replay, record, deliver))
        else:
            await shared.sitting.live()
            call = ModelCall(
                path=path, model=model.name, purpose=request.purpose, ready=shared.recorder.now()
            )
            yield Reply(deliver(call))


def _deliver(
    scope: Scope, nursery: Nursery, model: Model, request: Request, streamed: bool, call: ModelCall
) -> LiveReply:
    """A call that was started before the run was resumed has been charged and listed."""
    if call.started is None:
        try:
            scope.ledger.charge("model_calls")
        except Exhausted as error:
            call.state, call.error = "failed", error.reason
            scope.shared.transcript.write(
                scope, ReplyEntry(path=call.path, call=call, parts=(), afresh=True, ending="refused")
            )
            raise
        scope.shared.recorder.model_calls.append(call)
    return LiveReply(scope, nursery, call, model, request, streamed=streamed)


class Reply:
    """Iterate it for text as it comes, and for each `ToolCall` once it is whole.

    If the reply ends early, iteration gives all that came and then raises `CutOff` or `ModelError`.
    """

    def __init__(self, source: LiveReply | ReplayedReply) -> None:
        self._source = source

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> str | ToolCall:
        while (source := self._source).unwanted_after is None:
            if source.unread:
                return source.unread.popleft()
            if source.error is not None:
                raise source.error
            if source.is_over:
                break
            # A recital hands over to a delivery where its record ends.
            self._source = await source.scope.shared.activity.wait(source.more()) or source
        raise StopAsyncIteration

    def merge_text(self) -> None:
        """Give text that has piled up in one piece, for a reader to whom the pieces do not matter."""
        self._source.merges_text = True

    @property
    def opaque(self) -> tuple[Opaque, ...]:
        """What the provider wants back, in the `Message` that repeats this reply to it."""
        return tuple(each for each in self._source.parts if isinstance(each, Opaque))

    async def text(self) -> str:
        """The whole reply. If it breaks off, it is asked for again."""
        while True:
            try:
                return "".join([part async for part in self if isinstance(part, str)])
            except (ModelError, CutOff):
                if not self.retry():
                    raise

    def retry(self) -> bool:
        """After it broke off, start the reply afresh if its retries or fallbacks allow, or a crash cut it.

        That happens by itself until the first part has come. After that, only the consumer knows
        whether it has acted on any.
        """
        again = self._source.again()
        self._source = again or self._source
        return again is not None

    def enough(self) -> None:
        """Stop iterating, and let the request end in the background: by itself if soon, or else cancelled."""
        self._source.linger()
