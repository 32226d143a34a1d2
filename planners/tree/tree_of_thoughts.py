"""The settings of a tree search, and their wiring to a problem and a search."""

import inspect
import math
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

from fanjoin.dispatch.checks import require_choice
from fanjoin.kernel.callbacks import awaited
from fanjoin.kernel.errors import Exhausted
from fanjoin.kernel.models.model import Model
from fanjoin.kernel.run import Run
from fanjoin.planners.toolkit.callbacks import run_callback
from fanjoin.planners.toolkit.extraction import extract_answer
from fanjoin.planners.toolkit.settings import check_settings, require_functions
from fanjoin.planners.tree import searches
from fanjoin.planners.tree.model_roles import JUDGE, PROPOSE, ModelRoles, is_answer
from fanjoin.planners.tree.problem import Emit, Path, Problem, Roles, Solved, State

# Journals hold this name, so it must never change.
_STORED_NAME = "TreeOfThoughts.solve.<locals>.explore"


@dataclass(frozen=True, kw_only=True)
class TreeOfThoughts:
    """A planner that searches over paths of thoughts. The answer is the best path's last thought."""

    propose: Literal["list", "sample"] | Callable[[Run, str, Path], Awaitable[Iterable[Any]]] = "list"
    """The model lists thoughts in one reply, or is sampled for each; or a function gives them."""
    evaluate: Literal["score", "vote"] | Callable[[Run, str, Path], Awaitable[float]] = "score"
    """The model scores each path, or votes among them; or a function scores. Higher is better."""
    solved: Callable[..., bool | Awaitable[bool]] | None = None
    """`solved(run, question, path)` or `solved(path)`. With it, only a solved path is an answer."""
    search: Literal["beam", "bfs", "dfs", "mcts"] = "beam"
    width: int = 5
    """The states kept: of each level in a beam, and of each parent otherwise."""
    depth: int = 4
    prune_below: float | None = None
    expansions: int = 30
    """The most expansions that "mcts" makes."""
    branches: int = 3
    """The thoughts that the model proposes for each state."""
    judges: int = 1
    """The model's scores for each path, or its votes on each level."""
    temperature: float | None = 0.7
    proposer_model: Model | None = None
    judge_model: Model | None = None
    proposer_prompt: str = field(default=PROPOSE, repr=False)
    judge_prompt: str = field(default=JUDGE, repr=False)

    def __post_init__(self) -> None:
        check_settings(self, width=1, depth=1, expansions=1, branches=1, judges=1)
        require_functions(self, "solved")
        require_choice("search", self.search, ("beam", "bfs", "dfs", "mcts"))
        if not callable(self.propose):
            require_choice("propose", self.propose, ("list", "sample"))
        if not callable(self.evaluate):
            require_choice("evaluate", self.evaluate, ("score", "vote"))

    async def solve(self, run: Run, question: str) -> Any:
        async def explore(branch_run: Run, _: str) -> State:
            problem = Problem(
                branch_run,
                self._roles(question),
                self.prune_below,
                lambda state: run.keep(self._answer(state)),
            )
            try:
                states, solved = await self._search(problem), False
            except Solved as found:
                states, solved = [found.state], True
            finally:
                run.note(expanded=problem.expanded, judged=problem.judged, pruned=problem.pruned)
            run.note(
                beam=[{"path": state.path, "score": None if solved else state.score} for state in states]
            )
            if states:
                run.keep(self._answer(states[0]))
            if self.solved is not None and not solved:
                raise Exhausted(f"no path was solved in {problem.expanded} expansions")
            # A path that just has no further thoughts is complete. One that was cut short is not.
            if not states or not (solved or states[0].final or states[0].childless):
                raise Exhausted(
                    f"no path got to its end in {problem.expanded} expansions; {problem.pruned} were pruned"
                )
            return states[0]

        tools = run.tools.without_writes()
        return self._answer(await run.solve(explore, question, name=_STORED_NAME, tools=tools))

    async def _search(self, problem: Problem) -> list[State]:
        match self.search:
            case "beam":
                return await searches.by_level(problem, per_level=self.width)
            case "bfs":
                return await searches.by_level(problem, per_parent=self.width)
            case "dfs":
                return await searches.depth_first(problem, self.width)
            case "mcts":
                return await searches.monte_carlo(problem, self.width, self.expansions)

    def _answer(self, state: State) -> Any:
        return state.path[-1] if callable(self.propose) else extract_answer(state.path[-1])

    def _roles(self, question: str) -> Roles:
        model_roles = ModelRoles(
            question=question,
            has_goal=self.solved is not None,
            depth=self.depth,
            branches=self.branches,
            judges=self.judges,
            temperature=self.temperature,
            proposer_model=self.proposer_model,
            judge_model=self.judge_model,
            proposer_prompt=self.proposer_prompt,
            judge_prompt=self.judge_prompt,
        )
        own_propose: Any = self.propose
        own_evaluate: Any = self.evaluate
        own_solved: Any = self.solved

        async def thoughts_after(run: Run, path: Path) -> list[Any]:
            if isinstance(thoughts := await awaited(own_propose(run, question, path)), str):
                raise TypeError("propose must give a list of thoughts, not one text")
            return list(thoughts)

        async def propose(run: Run, path: Path, emit: Emit) -> None:
            for index, thought in enumerate(await run_callback(run, "thoughts", thoughts_after, path)):
                emit(index, thought)

        async def score(run: Run, path: Path) -> float:
            if math.isnan(value := float(await awaited(own_evaluate(run, question, path)))):
                raise ValueError("evaluate gave NaN, which cannot be ranked")
            return value

        async def solves(run: Run, path: Path) -> bool:
            args = (path,) if _takes_path_alone(own_solved) else (run, question, path)
            return bool(await awaited(own_solved(*args)))

        by_model = model_roles.list_thoughts if self.propose == "list" else model_roles.sample_thoughts
        return Roles(
            propose=propose if callable(self.propose) else by_model,
            solves=solves if self.solved else None,
            score=score
            if callable(self.evaluate)
            else model_roles.score
            if self.evaluate == "score"
            else None,
            vote=model_roles.vote if self.evaluate == "vote" else None,
            is_final=lambda path: (
                len(path) >= self.depth or (not callable(self.propose) and is_answer(path[-1]))
            ),
        )


def _takes_path_alone(solved: Callable[..., Any]) -> bool:
    parameters = inspect.signature(solved).parameters.values()
    named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    return sum(each.default is each.empty for each in named) == 1
