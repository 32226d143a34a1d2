"""A model's reply as a planner reads it."""

from typing import Self

from fanjoin.kernel.errors import CutOff, ModelError
from fanjoin.kernel.model_calls.call import Listener, LiveReply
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
            if (part := source.buffer.next_part()) is not None:
                return part
            if source.buffer.has_ended():
                break
            await source.scope.services.idle.wait(source.more())
        raise StopAsyncIteration

    async def read_until(self, listener: Listener) -> bool:
        """Call `listener` with each part until it returns something true, or else give `False` at the end.

        It costs less than iterating, as the caller's task sleeps meanwhile. It raises as iterating does.
        """
        source = self._source
        while source.unwanted_after is None:
            if (part := source.buffer.next_part()) is not None:
                if listener(part):
                    return True
            elif source.buffer.has_ended():
                break
            elif await source.scope.services.idle.wait(source.more(listener)):
                return True
        return False

    def merge_text(self) -> None:
        """Give text that has piled up in one piece, for a reader to whom the pieces do not matter."""
        self._source.merges_text = True

    @property
    def opaque(self) -> tuple[Opaque, ...]:
        """What the provider wants back, in the `Message` that repeats this reply to it."""
        return self._source.buffer.opaque

    @property
    def recorded_format(self) -> int | None:
        """The journal format in which it was recorded, if it is replayed. Then read it as it was read."""
        return self._source.recorded_format

    async def text(self) -> str:
        """The whole reply. If it breaks off, it is asked for again."""
        while True:
            parts: list[str | ToolCall] = []
            try:
                await self.read_until(parts.append)
                return "".join([part for part in parts if isinstance(part, str)])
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
