"""Sending thinking back only to the model that wrote it, while valid, and in its first order. No I/O."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from fanjoin.kernel.models.model import Message, Opaque, ToolCall, ToolSpec
from fanjoin.kernel.values.convert import digest


def filter_opaque(
    messages: Sequence[Message], tools: Sequence[ToolSpec], origin: str, *, bound: bool
) -> tuple[list[Message], str]:
    """Drop the opaque fields that `origin` did not write. Also gives the origin for the next reply.

    Claude's signatures are `bound` to everything before them, and are refused once any of that changes, as
    when a history is trimmed. So for Claude, the origin includes a digest of the earlier messages.
    """
    if bound:
        origin = digest([origin, [[tool.name, tool.description, tool.schema] for tool in tools]])
    sent = []
    for message in messages:
        if message.opaque:
            message = replace(message, opaque=tuple(each for each in message.opaque if each.origin == origin))
        if bound:
            # Attachments come last, so that a conversation without any keeps the origins in its journal.
            calls, attached = message.tool_calls, [each.id for each in message.attachments]
            origin = digest(
                [origin, message.role, message.text, [each.arguments for each in calls], *attached]
            )
        sent.append(message)
    return sent, origin


class PartOrder:
    """A record of the order of a reply's thinking, text and calls, for APIs that want it back so."""

    def __init__(self, origin: str) -> None:
        self._origin = origin
        self._notes: list[Opaque] = []
        self._needed = False

    def note(
        self, kind: str, fields: dict[str, Any], *, chars: int = 0, needed: bool = False
    ) -> list[Opaque]:
        """Give the notes so far, once any is `needed`.

        Args:
            kind: "text", "call", "thinking" or "commentary". The last is no part of the reply's text, so
                `fields` has its "text".
        """
        self._notes.append(Opaque(self._origin, json.dumps([kind, chars, fields], ensure_ascii=False)))
        self._needed |= needed
        if not self._needed:
            return []
        notes, self._notes = self._notes, []
        return notes


def ordered_parts(message: Message) -> list[tuple[str | ToolCall | None, dict[str, Any]]]:
    """A reply's text, calls and thinking (`None`) in their first order, each with the fields noted for it.

    Thinking is wanted back only with calls.
    """
    pieces = [each for each in _pieces(message) if not isinstance(each[0], str) or each[0].strip()]
    while pieces and pieces[-1][0] is None:
        pieces.pop()  # providers refuse thinking that no text or call follows
    return pieces


def _pieces(message: Message) -> Iterator[tuple[str | ToolCall | None, dict[str, Any]]]:
    notes = [json.loads(each.data) for each in message.opaque]
    texts_left = sum(kind == "text" for kind, _, _ in notes)
    text, calls = message.text, iter(message.tool_calls)
    for kind, chars, fields in notes:
        if kind == "thinking":
            if message.tool_calls:
                yield None, fields
        elif kind == "commentary":
            yield fields.pop("text"), fields
        elif kind == "text":
            texts_left -= 1
            end = chars if texts_left else len(text)
            yield text[:end], fields
            text = text[end:]
        elif call := next(calls, None):
            yield call, fields
    yield text, {}
    yield from ((call, {}) for call in calls)
