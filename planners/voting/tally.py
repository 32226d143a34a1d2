"""Counting votes, and knowing when more could not matter. No I/O."""

import math
from dataclasses import dataclass, field
from typing import Any

_CONFIDENCE = 0.95


@dataclass(eq=False)
class Group:
    """The samples that gave one answer."""

    keys: list[object]
    answers: dict[int, Any] = field(default_factory=dict)
    weights: list[float] = field(default_factory=list)

    @property
    def weight(self) -> float:
        return math.fsum(self.weights)  # exact, so that the order of arrival cannot break a tie

    @property
    def answer(self) -> Any:
        return self.answers[min(self.answers)]


class Tally:
    """The votes so far, grouped by answer."""

    def __init__(self) -> None:
        self._groups: list[Group] = []
        self.abstained: list[int] = []
        self.taken = 0

    @property
    def ranking(self) -> list[Group]:
        """A tie goes to the group with the earliest-numbered sample."""
        return sorted(self._groups, key=lambda group: (-group.weight, min(group.answers)))

    def group_of(self, key: object) -> Group | None:
        # A key need not be hashable.
        return next((group for group in self._groups if key in group.keys), None)

    def vote(self, sample: int, answer: Any, weight: float, key: object, group: Group | None) -> None:
        if group is None:
            self._groups.append(group := Group([]))
        if key not in group.keys:
            group.keys.append(key)
        group.answers[sample] = answer
        group.weights.append(weight)
        self.taken += 1

    def abstain(self, sample: int) -> None:
        self.abstained.append(sample)
        self.taken += 1

    def cannot_be_caught(self, samples_left: int) -> bool:
        leader, runner_up = self._top_two()
        return leader - runner_up > samples_left

    def is_confident(self) -> bool:
        """Whether P(the leader's share is over a half) reaches 95% under Beta(leader + 1, runner-up + 1)."""
        leader, runner_up = self._top_two()
        wins, trials = math.floor(leader), math.floor(leader) + math.ceil(runner_up) + 1
        return bool(sum(math.comb(trials, each) for each in range(wins + 1)) / 2**trials >= _CONFIDENCE)

    def summary(self) -> list[dict[str, Any]]:
        return [
            {
                "answer": group.answer,
                "votes": len(group.answers),
                "weight": group.weight,
                "samples": sorted(group.answers),
            }
            for group in self.ranking
        ]

    def _top_two(self) -> tuple[float, float]:
        leader, runner_up, *_ = [*(group.weight for group in self.ranking), 0, 0]
        return leader, runner_up
