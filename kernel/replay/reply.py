"""A model's reply, read out of the journal."""

from collections import deque
from collections.abc import Callable
from dataclasses import replace
from typing import Self

from fanjoin.kernel.errors import CutOff, Exhausted, ModelError, RunError
from fanjoin.kernel.journal.entries import Ending, ReplyEntry, ReplyPart
from fanjoin.kernel.journal.index import PathHistory
from fanjoin.kernel.model_calls.call import LiveReply
from fanjoin.kernel.models.model import Opaque, ToolCall
from fanjoin.kernel.records import ModelCall
from fanjoin.kernel.replay.replay import Replay
from fanjoin.kernel.scope import Scope

_INTERRUPTED = "the reply was cut off when the run was stopped"


class ReplayedReply:
    """It stands in for a `LiveReply`, and goes through the same attempts with the same endings."""

    error: RunError | None
    _ending: Ending | None
    merges_text = False

    def __init__(
        self, scope: Scope, replay: Replay, record: PathHistory, deliver: Callable[[ModelCall], LiveReply]
    ) -> None:
        self.scope, self._replay, self._deliver = scope, replay, deliver
        self._call = replay.model_call(record)
        *earlier, last = record.takes
        self._takes = deque([*(take for take in earlier if take[-1].entry.ending), last])
        self.unwanted_after: int | None = None
        if self._call.started is not None:
            scope.shared.recorder.model_calls.append(self._call)
            scope.shared.recorder.model_call_changed(self._call)
        self._begin_take()

    async def more(self) -> LiveReply | None:
        """Give the next piece in its turn. If nothing at all was recorded, the model is asked after all."""
        call, shared = self._call, self.scope.shared
        if self._pieces:
            await self._replay.turn(self.scope, self._pieces[0].entry, self._pieces[0].order)
            self._take(self._pieces.popleft().entry)
            return None
        await shared.sitting.live()  # an early stop that is being replayed cancels it before then
        if not self.parts:
            call.state, call.replayed = "pending", False
            call.error = call.first_token = call.ended = None
            return self._deliver(call)
        call.state, call.error, call.ended = "cut", _INTERRUPTED, shared.recorder.now()
        cut = ReplyEntry(path=call.path, call=replace(call), parts=(), afresh=False, ending="interrupted")
        shared.transcript.write(self.scope, cut)
        self._take(cut)
        return None

    def again(self) -> Self | None:
        if self.error is None or not (self._takes or self._ending == "interrupted"):
            return None
        self._begin_take()
        return self

    def linger(self) -> None:
        self.unwanted_after = 0

    @property
    def is_over(self) -> bool:
        return self._ending is not None

    def _begin_take(self) -> None:
        take = self._takes.popleft() if self._takes else []
        self._pieces = deque(each for each in take if each.entry.parts or each.entry.ending)
        self.parts: list[ReplyPart] = []
        self.unread: deque[str | ToolCall] = deque()
        self.error, self._ending = None, None

    def _take(self, piece: ReplyEntry) -> None:
        self.parts += piece.parts
        self.unread += [each for each in piece.parts if not isinstance(each, Opaque)]
        self._ending, reason = piece.ending, piece.call.error or ""
        match piece.ending:
            case "cut" | "interrupted":
                self.error = CutOff(
                    reason, partial="".join(each for each in self.parts if isinstance(each, str)) or None
                )
            case "failed":
                self.error = ModelError(reason)
            case "refused":
                self.error = Exhausted(reason)
        if self.error is not None:
            self.error.path = piece.path
