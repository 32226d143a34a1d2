"""Holding a reply's parts between the model, the planner and the journal."""

from fanjoin.kernel.journal.entries import ReplyPart
from fanjoin.kernel.model_calls.native_calls import CallJoiner
from fanjoin.kernel.models.model import ToolCall

_MERGED_CHARS = 4096


class ReplyBuffer:
    """What has come of one attempt at a reply, and how much of it the reader and the journal have had."""

    def __init__(self) -> None:
        self.parts: list[ReplyPart] = []
        self.read = 0
        """How many parts the reader has had."""
        self.recorded: int | None = None
        """How many parts the journal has, or `None` if it has not heard of this attempt."""
        self.logprobs: list[float] = []
        self.chars = 0
        self.is_visible = False
        """Whether text or a tool call has begun to come, on which the reader may act."""
        self.is_complete = False
        self.error: BaseException | None = None
        """To be raised once all is read."""
        self._joiner = CallJoiner()

    @property
    def text(self) -> str:
        return "".join([each for each in self.parts if isinstance(each, str)])

    def add_text(self, text: str, *, merge: bool) -> None:
        """With `merge`, it joins the text before it if neither the reader nor the journal has had that."""
        self.chars += len(text)
        self.is_visible = True
        parts = self.parts
        if merge and len(parts) not in (self.read, self.recorded):
            last = parts[-1]
            if isinstance(last, str) and len(last) < _MERGED_CHARS:
                parts[-1] = last + text
                return
        parts.append(text)

    def add_piece_of_call(self, piece: ToolCall) -> bool:
        """Tell whether the call is now whole."""
        self.chars += 1
        self.is_visible = True
        if whole := self._joiner.add(piece):
            self.parts.append(whole)
        return whole is not None

    def complete(self) -> None:
        self.parts += self._joiner.rest()
        self.is_complete = True

    def take_unrecorded(self) -> list[ReplyPart]:
        recorded, self.recorded = self.recorded, len(self.parts)
        return self.parts[recorded:]
