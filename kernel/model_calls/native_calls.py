"""Joining the streamed pieces of native tool calls, so that each can start the moment it is whole."""

import re
from collections.abc import Collection

from fanjoin.kernel.models.model import ToolCall
from fanjoin.kernel.models.pieces import CallPiece

_STRUCTURE = re.compile(r'["\\{}\[\]]')


class _Pieces:
    """One call so far. It follows brackets and strings as they come, instead of parsing again and again."""

    def __init__(self, id: str) -> None:
        self.id, self.name, self.given = id, "", False
        self._texts: list[str] = []
        self._length = self._depth = self._texts_given = 0
        self._escaped_at = -1
        self._in_string = self._closed = False

    def add(self, piece: ToolCall) -> None:
        self.name = self.name or piece.name
        for found in _STRUCTURE.finditer(piece.arguments):
            char, at = found.group(), self._length + found.start()
            if at == self._escaped_at:
                continue
            if char == '"':
                self._in_string = not self._in_string
            elif self._in_string:
                self._escaped_at = at + 1 if char == "\\" else -1
            elif char != "\\":
                self._depth += 1 if char in "{[" else -1
                self._closed = self._closed or self._depth == 0
        self._texts.append(piece.arguments)
        self._length += len(piece.arguments)

    @property
    def whole(self) -> bool:
        return self._closed and bool(self.name)

    def give_piece(self) -> CallPiece:
        """All that has not been given as a piece, since the name may come after some of the arguments."""
        given, self._texts_given = self._texts_given, len(self._texts)
        return CallPiece(self.name, "".join(self._texts[given:]), id=self.id)

    def give(self) -> ToolCall:
        self.given = True
        return ToolCall(self.name, "".join(self._texts), id=self.id)


class CallJoiner:
    """The native calls of one reply, by their ids."""

    __slots__ = ("_calls",)

    def __init__(self) -> None:
        self._calls: dict[str, _Pieces] = {}

    def add(self, piece: ToolCall, pieces_of: Collection[str]) -> ToolCall | None:
        """Give the call that this piece completes, or else a `CallPiece` if it is wanted.

        A piece without an id is a call of its own.
        """
        id = piece.id or f"call_{len(self._calls) + 1}"
        call = self._calls.get(id) or self._calls.setdefault(id, _Pieces(id))
        call.add(piece)
        if call.given:
            return None
        if call.whole or not piece.id:
            return call.give()
        return call.give_piece() if call.name in pieces_of else None

    def rest(self) -> list[ToolCall]:
        """The calls that never closed: they have no arguments, or broken ones."""
        return [call.give() for call in self._calls.values() if not call.given]
