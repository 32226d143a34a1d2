"""Holding a reply's parts between the model, the planner and the journal."""

from collections.abc import Collection
from dataclasses import replace
from itertools import groupby
from typing import cast

from fanjoin.kernel.journal.entries import ReplyPart
from fanjoin.kernel.model_calls.native_calls import CallJoiner
from fanjoin.kernel.models.model import Opaque, ToolCall
from fanjoin.kernel.models.pieces import CallPiece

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
        self._has_pieces = False

    @property
    def text(self) -> str:
        return "".join([each for each in self.parts if isinstance(each, str)])

    @property
    def opaque(self) -> tuple[Opaque, ...]:
        return tuple(each for each in self.parts if isinstance(each, Opaque))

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

    def add_piece_of_call(self, piece: ToolCall, pieces_of: Collection[str]) -> bool:
        """Tell whether there is now more to read."""
        self.chars += 1
        self.is_visible = True
        if part := self._joiner.add(piece, pieces_of):
            self.parts.append(part)
            self._has_pieces |= isinstance(part, CallPiece)
        return part is not None

    def next_part(self) -> str | ToolCall | None:
        """The next that the reader has not had, if it has come."""
        while self.read < len(self.parts):
            part = self.parts[self.read]
            self.read += 1
            if not isinstance(part, Opaque):
                return part
        return None

    def has_ended(self) -> bool:
        """Ask this once all is read. Raises the error that ended it early."""
        if self.error is not None:
            raise self.error
        return self.is_complete

    def complete(self) -> None:
        self.parts += self._joiner.rest()
        self.is_complete = True

    def take_unrecorded(self) -> list[ReplyPart]:
        recorded, self.recorded = self.recorded, len(self.parts)
        if not self._has_pieces:
            return self.parts[recorded:]
        parts: list[ReplyPart] = []
        # A piece is stored with its call's name and id, which are several times as long as a token.
        for first, alike in groupby(self.parts[recorded:], _call_of_piece):
            if first is None:
                parts += alike
            else:
                parts.append(
                    replace(first, arguments="".join(cast("CallPiece", each).arguments for each in alike))
                )
        return parts


def _call_of_piece(part: ReplyPart) -> CallPiece | None:
    return replace(part, arguments="") if isinstance(part, CallPiece) else None
