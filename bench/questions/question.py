"""A question, and the names that files give to its parts."""

import re
from collections.abc import Sequence
from typing import NamedTuple

# The likeliest first: a file with both "input" and "question" asks the latter.
QUESTION_NAMES = ("question", "questions", "questiontext", "query", "prompt", "input", "q")
ANSWER_NAMES = (
    *("expectedanswer", "correctanswer", "referenceanswer", "goldanswer", "finalanswer", "answer", "answers"),
    *("expected", "expectedoutput", "groundtruth", "gold", "target", "reference", "a"),
)


class Question(NamedTuple):
    """A question to measure with, and its expected answer."""

    text: str
    answer: str | tuple[str, ...] | None = None
    """The right one, or several of which any is right, if that is known."""


class BadLine(ValueError):
    """An error in a file of questions, which names the line."""

    def __init__(self, line: int, cause: str) -> None:
        super().__init__(f"line {line}: {cause}")


def places_of(names: Sequence[str], among: Sequence[str]) -> list[int]:
    """The indexes in `among` of the first of `names` that it has, ignoring case and punctuation."""
    plain = [re.sub(r"[\W_]", "", each.casefold()) for each in among]
    found = next((name for name in names if name in plain), None)
    return [place for place, each in enumerate(plain) if each == found]
