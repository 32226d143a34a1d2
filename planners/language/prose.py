"""The text around a plan's tasks. A condition may be written in it, so it decides whether writes may run."""

import re

from fanjoin.planners.language.scanner import fold

# Code fences, bold marks, rules, closing punctuation, and a second end of the plan.
_MARKS = re.compile(
    r"(?:(?:```|~~~)[\w+-]{0,16}\s*\Z|(?:[0-9]{1,9}\.)?\s*join\(\)|[0-9]{1,9}\.\s*\Z|[\s`~*_.,;!-])*+"
)

_HELD = "this reply has other text too. If its writes are meant, write them again in a plan with nothing else"


class Prose:
    """What has been passed over in one reply."""

    __slots__ = ("_after_task", "_before_task", "_thoughts", "has_task", "is_closed", "is_excused", "unused")

    def __init__(self) -> None:
        self.has_task = self.is_closed = self._before_task = self._after_task = False
        self._thoughts = 0
        self.is_excused = False
        """Whether the next text is the reason after a `Replan:`."""
        self.unused: list[set[int | str | None]] = []
        """The number and name of each line of literals that no later line has used. Such a line is prose."""

    @property
    def holds_writes(self) -> str | None:
        """Why the reply's writes must not run, if they must not."""
        is_unclean = (
            self._after_task or self._thoughts or self.unused or (self._before_task and not self.is_closed)
        )
        return _HELD if is_unclean else None

    def add(self, text: str) -> None:
        is_excused, self.is_excused = self.is_excused, False
        if not (is_excused or _MARKS.fullmatch(fold(text))):
            self._after_task |= self.has_task
            self._before_task |= not self.has_task

    def add_thought(self) -> None:
        self._thoughts += self.has_task

    def add_task(self) -> None:
        self.has_task, self.is_excused = True, False
        self._after_task |= self._thoughts > 0

    def add_join(self) -> None:
        """The paper's prompt asks for a thought just before it."""
        self._after_task |= self._thoughts > 1
        self._thoughts, self.is_closed = 0, True
