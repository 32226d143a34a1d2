"""What a Reflexion run remembers between trials, and what it may leave for later runs."""

from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

from fanjoin.planners.toolkit.prompting import data_section, numbered_list, paragraphs, section


@dataclass(frozen=True, kw_only=True)
class Lesson:
    """A reflection that came before a success."""

    text: str
    question: str
    run_id: str
    version: str
    scope: str


class LessonStore(Protocol):
    """Storage that carries lessons from one run to later ones."""

    async def recall(self, question: str, scope: str) -> Iterable[Lesson]:
        """The lessons for a question, the most useful last."""

    async def remember(self, lessons: Sequence[Lesson]) -> None: ...


class Memory:
    """The last few reflections word for word, and a summary of those before."""

    def __init__(self, size: int, recalled: Sequence[str]) -> None:
        self._size, self._recalled = size, recalled
        self._summary = ""
        self.reflections: list[str] = []

    async def add(self, reflection: str, summarise: Callable[[str], Awaitable[str]]) -> None:
        self.reflections.append(reflection)
        if len(self.reflections) > self._size:
            oldest = self.reflections[-self._size - 1]
            self._summary = await summarise(
                paragraphs(data_section("Summary so far", self._summary), data_section("To add", oldest))
            )

    def __str__(self) -> str:
        return paragraphs(
            section("Lessons from similar tasks", numbered_list(self._recalled)),
            data_section("In short, from your oldest attempts", self._summary, 2000),
            section(
                "Your reflections on earlier attempts",
                numbered_list(self.reflections[-self._size :]),
                100_000,
            ),
        )
