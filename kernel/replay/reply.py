"""A model's reply in a resumed run."""

from collections import deque
from dataclasses import replace

from fanjoin.dispatch.concurrency import Nursery
from fanjoin.dispatch.faults import Fault
from fanjoin.kernel.errors import CutOff, Exhausted, ModelError, RunError
from fanjoin.kernel.journal.entries import Ending, ReplyEntry
from fanjoin.kernel.model_calls.buffer import ReplyBuffer
from fanjoin.kernel.model_calls.call import Listener, LiveReply
from fanjoin.kernel.models.model import Model, Request
from fanjoin.kernel.models.pieces import CallPiece
from fanjoin.kernel.replay.replay import Replay
from fanjoin.kernel.scope import Scope

_INTERRUPTED = "the reply was cut off when the run was stopped"


class ReplayedReply(LiveReply):
    """A reply that goes through its recorded attempts, with their endings, before any model is asked."""

    _is_recorded = False
    """Whether the attempt that is being read comes from the journal."""
    _ending_read: Ending | None = None

    def __init__(
        self, replay: Replay, scope: Scope, nursery: Nursery, model: Model, request: Request
    ) -> None:
        super().__init__(scope, nursery, model, request)
        self._replay = replay

    async def open(self, path: str, *, is_read_early: bool) -> None:
        if (history := self._replay.claim(path)) is None:
            return await super().open(path, is_read_early=is_read_early)
        self._is_recorded, self._is_read_early = True, is_read_early
        self.call = self._replay.decoder.model_call(history)
        *earlier, last = history.attempts
        self._attempts = deque([*(each for each in earlier if each[-1].entry.ending), last])
        if self.call.started is not None:
            self._services.recorder.model_calls.append(self.call)
            self._services.recorder.model_call_changed(self.call)
        return self._begin_recorded_attempt()

    async def more(self, listener: Listener | None = None) -> object:
        if not self._is_recorded:
            return await super().more(listener)
        if self._chunks:
            await self._replay.wait_turn(self._chunks[0].entry, self._chunks[0].order, self.scope.ledger)
            self._take_entry(self._chunks.popleft().entry)
        else:
            # If the reader stopped early the first time, it does so again before the run is live.
            await self._services.control.wait_until_live()
            self._go_past_the_record()
        return None

    def retry(self) -> bool:
        if not self._is_recorded:
            return super().retry()
        if self.buffer.error is None or not (self._attempts or self._ending_read == "interrupted"):
            return False
        self._begin_recorded_attempt()
        return True

    def stop_reading(self) -> None:
        if self._is_recorded:
            self.unwanted_after = 0
        else:
            super().stop_reading()

    def _begin_recorded_attempt(self) -> None:
        chunks = self._attempts.popleft() if self._attempts else []
        self._chunks = deque(each for each in chunks if each.entry.parts or each.entry.ending)
        self.buffer, self._ending_read = ReplyBuffer(), None
        self.recorded_format = self._chunks[0].entry.written_in if self._chunks else None

    def _go_past_the_record(self) -> None:
        """Half a reply cannot be continued, so it is cut off. If nothing came, the model is asked now."""
        call = self.call
        if self.buffer.parts:
            call.state, call.error, call.ended = "cut", _INTERRUPTED, self._services.recorder.now()
            cut = ReplyEntry(path=call.path, call=replace(call), parts=(), afresh=False, ending="interrupted")
            self.scope.record(cut)
            self._take_entry(cut)
        else:
            call.state, call.replayed = "pending", False
            call.error = call.first_token = call.ended = None
            self._begin()
            self._is_recorded, self.recorded_format = False, None

    def _take_entry(self, entry: ReplyEntry) -> None:
        buffer, reason = self.buffer, entry.call.error or ""
        wanted = self._request.pieces_of  # a deploy may have changed them
        buffer.parts += (
            each for each in entry.parts if not isinstance(each, CallPiece) or each.name in wanted
        )
        self._ending_read, buffer.is_complete = entry.ending, entry.ending is not None
        error: RunError
        match entry.ending:
            case "cut" | "interrupted":
                error = CutOff(reason, partial=buffer.text or None)
            case "failed":
                error = ModelError(reason)
            case "overflow":
                error = ModelError(reason, fault=Fault("final", context_full=True))
            case "refused":
                error = Exhausted(reason)
            case _:
                return
        buffer.error, error.path = error, entry.path
