"""A question, and the names that files give to its parts."""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from decimal import Decimal
from typing import NamedTuple

# The likeliest first: a file with both "input" and "question" asks the latter.
QUESTION_NAMES = ("question", "questions", "questiontext", "query", "prompt", "input", "q")
ANSWER_NAMES = (
    *("expectedanswer", "correctanswer", "referenceanswer", "goldanswer", "finalanswer", "answer", "answers"),
    *("expected", "expectedoutput", "groundtruth", "gold", "target", "reference", "a"),
)
CONVERSATION_NAMES = ("conversation", "conversationid")

WARM_UP = "Say OK."


class Question(NamedTuple):
    """A question to measure with, and its expected answer."""

    text: str
    answer: str | tuple[str, ...] | None = None
    """The right one, or several of which any is right, if that is known."""


class NumericAnswer(str):
    """An expected answer that was a number in JSON or Python, so that its dot is surely a decimal point."""

    __slots__ = ()


def answer_text(answer: object) -> str:
    if isinstance(answer, float | Decimal) and Decimal(answer).is_finite():
        return NumericAnswer(answer)
    return answer if isinstance(answer, NumericAnswer) else str(answer).strip()


class FollowUp(Question):
    """A question that continues the conversation of the one before it."""

    __slots__ = ()


class Row(NamedTuple):
    """A question as a file has it."""

    line: int
    question: Question
    conversation: str
    """The name that the turns of a conversation share, or nothing."""


class BadLine(ValueError):
    """An error in a file of questions, which names the line."""

    def __init__(self, line: int, cause: str) -> None:
        super().__init__(f"line {line}: {cause}")


def conversations(questions: Iterable[Question]) -> list[list[Question]]:
    """Each question that stands by itself, with its follow-ups."""
    found: list[list[Question]] = []
    for question in questions:
        if not isinstance(question, FollowUp):
            found.append([])
        elif not found:
            raise ValueError(f"the follow-up {question.text!r} needs a question before it")
        found[-1].append(question)
    return found


def with_follow_ups(rows: Iterable[Row]) -> Iterator[Question]:
    seen, current, turns = set[str](), "", 0
    for line, question, written in rows:
        name = unicodedata.normalize("NFKC", written).casefold()
        if name and name == current:
            turns += 1
            yield FollowUp(*question)
            continue
        if name in seen:
            raise BadLine(line, f"the conversation {written!r} began earlier; keep its turns together")
        if current and turns == 1 and not name:  # merged cells are saved like this
            raise BadLine(
                line,
                f"it is unclear whether this continues the conversation {current!r}; "
                "name a conversation on each of its turns, and none on a single question",
            )
        seen |= {name} - {""}
        current, turns = name, 1
        yield question


def places_of(names: Sequence[str], among: Sequence[str]) -> list[int]:
    """The indexes in `among` of the first of `names` that it has, ignoring case and punctuation."""
    plain = [re.sub(r"[\W_]", "", each.casefold()) for each in among]
    found = next((name for name in names if name in plain), None)
    return [place for place, each in enumerate(plain) if each == found]
