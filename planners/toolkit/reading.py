"""Passing a reply through a parser as it streams."""

import asyncio
from collections.abc import Callable
from typing import Any, Generic, Self, TypeVar

from fanjoin.kernel.errors import CutOff, ModelError
from fanjoin.kernel.model_calls.reply import Reply
from fanjoin.kernel.models.model import ToolCall
from fanjoin.kernel.run import Run
from fanjoin.kernel.tasks.plan import Plan
from fanjoin.kernel.values.previews import shorten
from fanjoin.planners.language.labels import strip_thinking
from fanjoin.planners.language.scanner import Parser

P = TypeVar("P", bound=Parser[Any])

_MAX_ECHO_CHARS = 100_000
_CHARS_AT_ONCE = 512


class ReplyReading(Generic[P]):
    """An async iterator over what a parser finds in a streaming reply.

    If the reply ends early, iteration just ends, and `broken` says why.

    A reply that breaks before anything was found is asked for again, and read by a new parser.
    """

    def __init__(self, run: Run, reply: Reply, new_parser: Callable[[Reply], P]) -> None:
        self._run, self.reply, self._new_parser = run, reply, new_parser
        reply.merge_text()
        self.parser = self._parser()
        self._found_any = False
        self._found: list[Any] = []
        """Found but not yet given, in reverse order."""
        self._unread: list[str] = []
        """The rest of a long part, in reverse order."""
        self._over = False
        self.broken: CutOff | ModelError | None = None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        while not self._found:
            if self._over:
                raise StopAsyncIteration
            await self._read_on()
        self._found_any = True
        return self._found.pop()

    async def wait(self) -> None:
        """Read on until something is found or the reply ends."""
        while not (self._found or self._over):
            await self._read_on()

    async def read_ahead(self) -> list[Any]:
        """Read to the end, and tell what iteration has yet to give."""
        found = [each async for each in self]
        self._found = found[::-1]
        return found

    def stop(self) -> None:
        self._found.clear()
        self._end()

    def salvage(self, plan: Plan, *, answer: str | None) -> str | None:
        """If the reply ended early, block the plan's writes, and give the reason to tell the model.

        A reply is not requested again once it has started tasks. If it started none, the provider's failure
        is raised. An `answer` that ended early always raises, so that it cannot pass for a whole one.
        """
        if self.broken is None:
            return None
        failed = isinstance(self.broken, ModelError)
        if answer is not None or (failed and all(task.state == "rejected" for task in plan.tasks)):
            self.broken.partial = answer or None
            raise self.broken
        reason = "the reply was cut off by the provider's failure" if failed else self.broken.reason
        plan.cut(reason)
        return reason

    def _parser(self) -> P:
        parser = self._new_parser(self.reply)
        parser.scanner.is_format_1 = self.reply.recorded_format == 1
        run = self._run  # a closure over `self` would make a cycle
        parser.scanner.is_last_call = lambda: run.exhausted
        return parser

    async def _read_on(self) -> None:
        if self._unread:
            await asyncio.sleep(0)  # so that the tasks found so far can start, and other runs go on
            self._parse(self._unread.pop())
        else:
            await self._read_reply()
        if self.parser.done:
            self._end()

    async def _read_reply(self) -> None:
        try:
            if await self.reply.read_until(self._parse):
                return
        except (CutOff, ModelError) as error:
            if not self._found_any and self.reply.retry():
                self._run.answer_reset()
                self.parser = self._parser()
                return
            self.broken = error
        self._found = self.parser.close()[::-1]

    def _parse(self, part: str | ToolCall) -> object:
        """Tell whether the planner has something to act on."""
        if isinstance(part, str):
            if len(part) > _CHARS_AT_ONCE:
                self._unread += reversed(_in_pieces(part))
                part = self._unread.pop()
            found = self.parser.feed(part)
        else:
            found = self.parser.feed_call(part)
        self._found = found[::-1]
        return found or self._unread or self.parser.done

    def _end(self) -> None:
        self._over = True
        self.parser.stop()
        self.reply.enough()


def _in_pieces(text: str) -> list[str]:
    """Each but the last ends with a line."""
    pieces, start = [], 0
    while start < len(text):
        end = text.find("\n", start + _CHARS_AT_ONCE) + 1 or len(text)
        pieces.append(text[start:end])
        start = end
    return pieces


def own_words(text: str) -> str:
    """A reply as it goes back to its model. Some providers refuse an empty message."""
    return shorten(strip_thinking(text), _MAX_ECHO_CHARS) or "(nothing)"
