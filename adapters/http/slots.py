"""Keeping a conversation in the llama.cpp slot that holds its cached prefix.

A planner may ask again before the server has finished the reply of which it has had enough. That reply's slot
is then busy, so the server takes another, and reads the whole prompt again. A short wait is far cheaper.
"""

import asyncio
import math
from collections.abc import Sequence
from contextlib import suppress

from fanjoin.kernel.models.model import Message

_LONGEST_WAIT = 2.0  # another run may have asked the same, and still want its reply
_TOKENS_TO_NOTICE = 2  # the server learns that a connection has closed when it next writes to it


class Slot:
    """The server's work on one request."""

    def __init__(self, messages: Sequence[Message]) -> None:
        self.messages = messages
        self.closed = asyncio.Event()
        self.free_at = math.inf
        self._first_chunk = 0.0
        self._chunks = 0

    def note_chunk(self) -> None:
        self._first_chunk = self._first_chunk if self._chunks else _now()
        self._chunks += 1

    def close(self, *, is_abandoned: bool) -> None:
        token_seconds = (_now() - self._first_chunk) / self._chunks if is_abandoned and self._chunks else 0
        self.free_at = _now() + min(_TOKENS_TO_NOTICE * token_seconds, _LONGEST_WAIT)
        self.closed.set()


class Slots:
    """The slots that one model's requests may still be keeping busy."""

    def __init__(self) -> None:
        self._busy: list[Slot] = []

    def take(self, messages: Sequence[Message]) -> Slot:
        self._busy = [*(each for each in self._busy if each.free_at > _now()), slot := Slot(messages)]
        return slot

    async def wait_for_own(self, messages: Sequence[Message]) -> None:
        """Wait for the slot of the request that these messages go on from, if it is busy."""
        for slot in reversed(self._busy):
            length = len(slot.messages)
            if slot.free_at > _now() and len(messages) > length and messages[:length] == slot.messages:
                with suppress(TimeoutError):
                    await asyncio.wait_for(slot.closed.wait(), _LONGEST_WAIT)
                    await asyncio.sleep(slot.free_at - _now())
                return


def _now() -> float:
    return asyncio.get_running_loop().time()
