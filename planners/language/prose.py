"""The text around a plan's tasks. A condition may be written in it, so it decides whether writes may run."""

import re
from collections.abc import Iterable

from fanjoin.planners.language.scanner import fold
from fanjoin.planners.language.statements import Expression

# Code fences, bold marks, rules and closing punctuation.
_MARKS = re.compile(r"(?:```[\w+-]{0,16}\s*\Z|[\s`*_.,;!-])*+")

_HELD = (
    "there is other text in this reply, so they are held. "
    "If they are meant, write them again in a plan with nothing else"
)


class Prose:
    """What has been passed over in one reply."""

    __slots__ = (
        "_after_task",
        "_before_task",
        "_literals",
        "_thoughts",
        "has_task",
        "is_closed",
        "is_excused",
    )

    def __init__(self) -> None:
        self.has_task = self.is_closed = self._before_task = self._after_task = False
        self._thoughts = 0
        self._literals: dict[int, bool] = {}
        """For each line of literals, whether it came after the first task."""
        self.is_excused = False
        """Whether the next text is the reason after a `Replan:`."""

    def holds_writes(self, *, still_unused: Iterable[Expression] = ()) -> str | None:
        """Why the reply's writes must not run, if they must not. Unused lines of literals are prose."""
        places = {self._literals[each.number] for each in still_unused}
        before, after = self._before_task or False in places, self._after_task or True in places
        return _HELD if after or self._thoughts or (before and not self.is_closed) else None

    def add_literals(self, line: Expression) -> None:
        self._literals[line.number] = self.has_task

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
