"""A plan that the developer wrote, which is read just as if the model had replied with it."""

from collections.abc import Awaitable, Callable, Collection
from typing import Any

from fanjoin.kernel.callbacks import awaited
from fanjoin.kernel.model_calls.reply import Reply
from fanjoin.kernel.models.model import Opaque, ToolCall
from fanjoin.kernel.run import Run
from fanjoin.kernel.values.previews import shorten
from fanjoin.planners.language.plan_parser import PlanParser
from fanjoin.planners.language.statements import Statement

Opening = str | Callable[[str, Any], str | Awaitable[str | None] | None]


def check_opening(opening: object) -> None:
    if isinstance(opening, str):
        _require_plan(opening, ())
    elif opening is not None and not callable(opening):
        raise TypeError(f"opening must be plan text or a function of (question, context), not {opening!r}")


async def opening_plan(opening: Opening, run: Run, question: str) -> str | None:
    """It is recorded, so that a resumed run keeps the plan that it began with, even after a deploy."""

    async def write() -> str | None:
        text = opening if isinstance(opening, str) else await awaited(opening(question, run.context))
        if text is None:
            return None
        if not isinstance(text, str):
            raise TypeError(f"opening must give plan text or None, not {type(text).__name__}")
        _require_plan(text, run.tools.names)
        return text.strip() or None

    return await run.step("opening", write)


def _require_plan(text: str, tool_names: Collection[str]) -> None:
    """Words without a line would be taken for the answer."""
    parser = PlanParser(tool_names)
    if text.strip() and not any(isinstance(each, Statement) for each in parser.feed(text) + parser.close()):
        raise ValueError(
            f'an opening needs a line such as 1. tool("text"), and {shorten(text, 80)!r} has none'
        )


class WrittenReply(Reply):
    """A reply that no model gave, and that is whole from the start."""

    def __init__(self, part: str | ToolCall) -> None:
        self._unread = [part]

    async def read_until(self, listener: Callable[[str | ToolCall], object]) -> bool:
        return bool(self._unread and listener(self._unread.pop()))

    @property
    def opaque(self) -> tuple[Opaque, ...]:
        return ()

    @property
    def recorded_format(self) -> None:
        return None

    def merge_text(self) -> None:
        pass

    def enough(self) -> None:
        self._unread.clear()
