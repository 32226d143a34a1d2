"""The text around a plan's tasks. A condition may be written in it, so it decides whether writes may run."""

import re

from fanjoin.planners.language.scanner import fold

# Code fences, bold marks, rules and closing punctuation.
_MARKS = re.compile(r"(?:```[\w+-]{0,16}\s*\Z|[\s`*_.,;!-])*+")

_HELD = (
    "there is other text in this reply, so they are held. "
    "If they are meant, write them again in a plan with nothing else"
)


class Prose:
    """What has been passed over in one reply."""

    __slots__ = ("_after_task", "_before_task", "_thoughts", "has_task", "is_closed", "is_excused")

    def __init__(self) -> None:
        self.has_task = self.is_closed = self._before_task = self._after_task = False
        self._thoughts = 0
        self.is_excused = False
        """Whether the next text is the reason after a `Replan:`."""

    @property
    def holds_writes(self) -> str | None:
        """Why the reply's writes must not run, if they must not."""
        is_clean = not (self._after_task or self._thoughts or (self._before_task and not self.is_closed))
        return None if is_clean else _HELD

    def add(self, text: str, *, is_after_task: bool | None = None) -> None:
        is_excused, self.is_excused = self.is_excused, False
        if not (is_excused or _MARKS.fullmatch(fold(text))):
            is_after_task = self.has_task if is_after_task is None else is_after_task
            self._after_task |= is_after_task
            self._before_task |= not is_after_task

    def add_thought(self) -> None:
        self._thoughts += self.has_task

    def add_task(self) -> None:
        self.has_task, self.is_excused = True, False
        self._after_task |= self._thoughts > 0

    def add_join(self) -> None:
        """The paper's prompt asks for a thought just before it."""
        self._after_task |= self._thoughts > 1
        self._thoughts, self.is_closed = 0, True
