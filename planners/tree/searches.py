"""The searches. Each gives the states that it ended with, best first."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

from fanjoin.planners.tree.problem import Problem, State

_EXPLORATION = math.sqrt(2)


def best_of(states: Iterable[State], count: int | None = None) -> list[State]:
    """The sort is stable, so ties keep parent order and then proposal order."""
    return sorted(states, key=lambda state: -state.score)[:count]


async def by_level(
    problem: Problem, *, per_level: int | None = None, per_parent: int | None = None
) -> list[State]:
    """Beam search keeps the best of each level, and breadth-first search the best of each parent."""
    level = [State(())]
    while parents := [state for state in level if not state.final]:
        # With a `solved` function, a final state is one that failed it, so it is dropped.
        answers = [] if problem.has_goal else [state for state in level if state.final]
        sibling_groups = await problem.children(parents, competitors=answers)
        children = [child for siblings in sibling_groups for child in best_of(siblings, per_parent)]
        if not (answers or children):
            break
        level = best_of([*answers, *children], per_level)
    return [state for state in level if state.path]


async def depth_first(problem: Problem, width: int) -> list[State]:
    """Follows the best child, and backtracks from a dead end."""
    stack = [State(())]
    while stack:
        if not (state := stack.pop()).final:
            (siblings,) = await problem.children([state])
            stack += reversed(best_of(siblings, width))
        elif not problem.has_goal:
            return [state]
    return [problem.best] if problem.best else []


@dataclass(eq=False)
class _Node:
    """A state in the Monte Carlo tree, with its statistics."""

    state: State
    parent: "_Node | None" = None
    children: "list[_Node] | None" = None
    values: list[float] = field(default_factory=list)
    """The scores that were found at and below it."""
    in_flight: int = 0

    @property
    def is_open(self) -> bool:
        """Whether there is anything left to expand at or below it."""
        if self.children is None:
            return not (self.state.final or self.in_flight)
        return any(child.is_open for child in self.children)

    def path_to_root(self) -> "list[_Node]":
        return [self, *(self.parent.path_to_root() if self.parent else ())]


async def monte_carlo(problem: Problem, width: int, expansions: int) -> list[State]:
    """UCT, with a judge's score in place of a random playout. Up to half of `width` leaves expand at once."""
    root, low, high = _Node(State(())), math.inf, -math.inf

    def uct(node: _Node) -> float:
        assert node.parent is not None
        mean = sum(node.values) / len(node.values)
        visits = len(node.values) + node.in_flight
        return (mean - low) / (high - low or 1) + _EXPLORATION * math.sqrt(
            math.log(len(node.parent.values)) / visits
        )

    while root.is_open and problem.expanded < expansions:
        leaves: list[_Node] = []
        while root.is_open and len(leaves) < min(math.ceil(width / 2), expansions - problem.expanded):
            node = root
            while node.children is not None:
                node = max((child for child in node.children if child.is_open), key=uct)
            leaves.append(node)
            for each in node.path_to_root():
                each.in_flight += 1
        for leaf, siblings in zip(
            leaves, await problem.children([leaf.state for leaf in leaves]), strict=True
        ):
            kept = best_of(siblings, width)
            leaf.children = [_Node(state, leaf, values=[state.score]) for state in kept]
            low, high = (
                min([low, *(state.score for state in kept)]),
                max([high, *(state.score for state in kept)]),
            )
            for each in leaf.path_to_root():
                each.in_flight -= 1
                each.values.append(kept[0].score if kept else low)
    return [problem.best] if problem.best else []
