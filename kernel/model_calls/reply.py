"""A model's reply as a planner reads it."""

from typing import Self

from fanjoin.kernel.errors import CutOff, ModelError
from fanjoin.kernel.model_calls.call import LiveReply
from fanjoin.kernel.models.model import Opaque, ToolCall


class Reply:
    """A model's reply. Iterate it for text as it comes, and for each `ToolCall` once it is whole.

    If the reply ends early, iteration gives all that came and then raises `CutOff` or `ModelError`.
    """

    __slots__ = ("_source",)

    def __init__(self, _source: LiveReply) -> None:
        self._source = _source

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> str | ToolCall:
        source = self._source
        while source.unwanted_after is None:
            buffer = source.buffer
            while buffer.read < len(buffer.parts):
                part = buffer.parts[buffer.read]
                buffer.read += 1
                if not isinstance(part, Opaque):
                    return part
            if buffer.error is not None:
                raise buffer.error
            if buffer.is_complete:
                break
            await source.scope.services.idle.wait(source.more())
        raise StopAsyncIteration

    def merge_text(self) -> None:
        """Give text that has piled up in one piece, for a reader to whom the pieces do not matter."""
        self._source.merges_text = True

    @property
    def opaque(self) -> tuple[Opaque, ...]:
        """What the provider wants back, in the `Message` that repeats this reply to it."""
        return tuple(each for each in self._source.buffer.parts if isinstance(each, Opaque))

    @property
    def recorded_format(self) -> int | None:
        """The journal format in which it was recorded, if it is replayed. Then read it as it was read."""
        return self._source.recorded_format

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

        That happens by itself until the first part has come. After that, only the reader knows whether it
        has acted on any.
        """
        return self._source.retry()

    def enough(self) -> None:
        """Stop iterating, and let the request end in the background: by itself if soon, or else cancelled."""
        self._source.stop_reading()
