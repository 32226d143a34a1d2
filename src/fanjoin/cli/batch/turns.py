"""The questions of a batch, named by what they say, so that an edit of their file repeats none."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from fanjoin.bench.questions.question import FollowUp, Question
from fanjoin.kernel.values.convert import digest


@dataclass(slots=True, eq=False)
class Turn:
    """A question, linked to the others of its conversation."""

    id: str
    index: int
    question: Question
    before: "Turn | None"
    after: "Turn | None" = None


def turns_of(questions: Iterable[Question]) -> list[Turn]:
    """An id is a digest of the conversation's questions so far. Duplicates are numbered: each is asked."""
    turns: list[Turn] = []
    name, seen = "", Counter[str]()
    for index, question in enumerate(questions):
        before = turns[-1] if isinstance(question, FollowUp) else None
        name = digest([name if before else "", question.text])[:16]
        seen[name] += 1
        turns.append(Turn(name if seen[name] == 1 else f"{name}.{seen[name]}", index, question, before))
        if before:
            before.after = turns[-1]
    return turns
