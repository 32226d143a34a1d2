"""The turns of a ReAct run, kept within a size."""

from collections import deque
from dataclasses import replace

from fanjoin.kernel.models.model import Message, ToolCall
from fanjoin.kernel.values.previews import fair_share, preview, shorten
from fanjoin.kernel.values.quoting import one_line
from fanjoin.planners.react.prompts import OMITTED
from fanjoin.planners.toolkit.prompting import in_one_sentence, paragraphs
from fanjoin.planners.toolkit.results import Results

_MAX_ARGUMENT_CHARS = 2000


class History:
    """A ReAct conversation within a size limit.

    The opening and the question always stay. Turns are dropped whole, oldest first.

    Turns that stay keep their opaque fields, which most providers require. Where trimming invalidates a
    provider's signatures, its adapter leaves them out.
    """

    def __init__(self, opening: list[Message], question: str, max_chars: int) -> None:
        self._opening, self._question, self._max_chars = opening, question, max_chars
        self._turns: deque[list[Message]] = deque()
        self._chars = self._dropped = 0

    @property
    def messages(self) -> list[Message]:
        note = OMITTED.format(count=self._dropped) if self._dropped else ""
        question = Message("user", paragraphs(self._question, note))
        return [*self._opening, question, *(message for turn in self._turns for message in turn)]

    def room_beside(self, turn: list[Message]) -> int:
        """The room for results in a turn that lacks them. `add` would cut through a list's items."""
        return max(self._max_chars - _size(turn), self._max_chars // 2, 1)

    def add(self, turn: list[Message]) -> None:
        if _size(turn) > self._max_chars:
            turn = _shrunk(turn, self._max_chars)
        self._turns.append(turn)
        self._chars += _size(turn)
        if self._chars > self._max_chars:
            # Dropping a turn breaks the provider's cached prefix, so drop many at once and seldom.
            while self._chars > self._max_chars // 2 and len(self._turns) > 1:
                self._chars -= _size(self._turns.popleft())
                self._dropped += 1


def without_native_calls(messages: list[Message], results: Results) -> list[Message]:
    """For a request that offers no tools, in which providers refuse calls. Their results become text."""
    plain: list[Message] = []
    calls: dict[str | None, ToolCall] = {}
    for message in results.within(messages):
        if message.role == "tool":
            call = calls[message.tool_call_id]
            results.add(message.text, len(message.text), lambda text, limit: one_line(preview(text, limit)))
            made = in_one_sentence(f"{call.name}({shorten(call.arguments, _MAX_ARGUMENT_CHARS)})")
            text = f"Result of {made}: {one_line(message.text)}"
            message = Message("user", text, attachments=message.attachments)
        elif message.tool_calls:
            calls = {call.id: call for call in message.tool_calls}
            if not message.text.strip():
                continue
            message = Message("assistant", message.text)
        if plain and plain[-1].role == message.role == "user":  # some chat templates demand turns
            text, attached = paragraphs(plain[-1].text, message.text), plain[-1].attachments
            plain[-1] = Message("user", text, attachments=(*attached, *message.attachments))
        else:
            plain.append(message)
    return plain


def _size(turn: list[Message]) -> int:
    return sum(
        len(message.text) + sum(len(call.arguments) for call in message.tool_calls) for message in turn
    )


def _shrunk(turn: list[Message], limit: int) -> list[Message]:
    first, *rest = turn
    if sum(len(call.arguments) for call in first.tool_calls) > limit // 2:
        first = replace(first, tool_calls=tuple(replace(call, arguments="{}") for call in first.tool_calls))
    room = max(limit - sum(len(call.arguments) for call in first.tool_calls), 1)
    share = fair_share([len(message.text) for message in turn], room)
    return [replace(message, text=shorten(message.text, share)) for message in (first, *rest)]
