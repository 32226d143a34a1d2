"""The step that every search shares: expanding states into scored children."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from fanjoin.kernel.errors import RunError
from fanjoin.kernel.run import Run
from fanjoin.planners.toolkit.callbacks import run_callback

Path = tuple[Any, ...]
Emit = Callable[[int, Any], None]
"""Takes a thought's index among its siblings, and the thought, as soon as it is proposed."""


@dataclass(eq=False)
class State:
    """A node of the search: the thoughts so far, and their score."""

    path: Path
    score: float = 0
    final: bool = False
    """It is at the depth cap, or is an answer, so it is not expanded."""
    childless: bool = False


class Solved(Exception):
    """The signal that a state solves the problem. Raising it cancels the rest of the search."""

    def __init__(self, state: State) -> None:
        self.state = state


@dataclass(frozen=True, kw_only=True)
class Roles:
    """The functions that propose and judge thoughts, whether the model's or the caller's."""

    propose: Callable[[Run, Path, Emit], Awaitable[None]]
    solves: Callable[[Run, Path], Awaitable[bool]] | None
    score: Callable[[Run, Path], Awaitable[float]] | None
    vote: Callable[[Run, list[Path]], Awaitable[list[float]]] | None
    """Scores the candidates of one expansion against each other."""
    is_final: Callable[[Path], bool]


class Problem:
    """The expansion of states for one search, with its counts and the best state so far."""

    def __init__(
        self, run: Run, roles: Roles, prune_below: float | None, on_best: Callable[[State], None]
    ) -> None:
        self._run, self._roles, self._prune_below, self._on_best = run, roles, prune_below, on_best
        self.has_goal = roles.solves is not None
        self.expanded = self.judged = self.pruned = 0
        self.best: State | None = None
        """The best of the states that got furthest."""

    async def children(
        self, parents: Sequence[State], competitors: Sequence[State] = ()
    ) -> list[list[State]]:
        """Each parent's children, in the order proposed. All expand at once; each is judged on arrival.

        Shares from different votes cannot be compared, so `competitors` join the children's vote.
        """
        sibling_groups: list[list[tuple[int, State]]] = [[] for _ in parents]
        self.expanded += len(parents)
        try:
            async with asyncio.TaskGroup() as group:
                for parent, siblings in zip(parents, sibling_groups, strict=True):
                    emit = partial(self._add_child, group, parent, siblings)
                    group.create_task(
                        run_callback(
                            self._run,
                            ("propose", parent.path),
                            self._roles.propose,
                            parent.path,
                            emit,
                            record=False,
                        )
                    )
        except ExceptionGroup as errors:
            raise min(errors.exceptions, key=_precedence) from None

        ordered = [
            list(dict.fromkeys(state for _, state in sorted(siblings, key=lambda each: each[0])))
            for siblings in sibling_groups
        ]
        states = [state for siblings in ordered for state in siblings]
        for parent, siblings in zip(parents, sibling_groups, strict=True):
            parent.childless = not siblings
        if self._roles.vote is not None and states:
            candidates = [*competitors, *states]
            shares = await self._roles.vote(self._run, [state.path for state in candidates])
            for state, share in zip(candidates, shares, strict=True):
                state.score = share
        self.pruned += sum(not self._survives(state) for state in states)
        for state in filter(self._survives, states):
            if self.best is None or _progress(state) > _progress(self.best):
                self.best = state
                self._on_best(state)
        return [[state for state in siblings if self._survives(state)] for siblings in ordered]

    def _add_child(
        self,
        group: asyncio.TaskGroup,
        parent: State,
        siblings: list[tuple[int, State]],
        index: int,
        thought: Any,
    ) -> None:
        path = (*parent.path, thought)
        state = next((each for _, each in siblings if each.path == path), None)
        if state is None:
            state = State(path, final=self._roles.is_final(path))
            if self.best is None and (state.final or not self.judged):
                self._on_best(state)  # the budget may end the search before a level is judged
            judging = self._judge(state)
            try:
                group.create_task(judging)
            except RuntimeError:  # the level has ended, and this proposer is about to be cancelled
                judging.close()
        siblings.append((index, state))

    async def _judge(self, state: State) -> None:
        self.judged += 1
        solved, state.score = await run_callback(self._run, ("judge", state.path), self._assess, state)
        if solved:
            raise Solved(state)

    async def _assess(self, run: Run, state: State) -> tuple[bool, float]:
        if self._roles.solves is not None and await self._roles.solves(run, state.path):
            return True, state.score
        return False, state.score if self._roles.score is None else await self._roles.score(run, state.path)

    def _survives(self, state: State) -> bool:
        return self._prune_below is None or state.score >= self._prune_below


def _progress(state: State) -> tuple[bool, int, float]:
    return state.final, 0 if state.final else len(state.path), state.score


def _precedence(error: Exception) -> int:
    """Which of several errors to raise: a bug first, then a solution, then a sibling's `RunError`."""
    return 2 if isinstance(error, RunError) else 1 if isinstance(error, Solved) else 0
