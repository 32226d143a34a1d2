"""Running a comparison: one run at a time, with the planners taking turns."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import product
from typing import Any

from fanjoin.bench.comparison.estimates import NEVER
from fanjoin.bench.comparison.results import Comparison, Trial
from fanjoin.bench.questions.marking import is_right
from fanjoin.bench.questions.question import Question
from fanjoin.dispatch.checks import require_count, require_instance
from fanjoin.kernel.budget import Budget
from fanjoin.kernel.kernel import Kernel
from fanjoin.kernel.models.model import Model
from fanjoin.kernel.run import Planner, require_planner
from fanjoin.kernel.tools.tool import Toolbox, ToolLike
from fanjoin.kernel.trace.result import Result
from fanjoin.planners.compiler.compiler import Compiler
from fanjoin.planners.react.react import ReAct

PLANNERS: Mapping[str, Planner] = {
    "react": ReAct(),
    "react-parallel": ReAct(parallel=True),
    "compiler": Compiler(),
}


async def compare(
    questions: Iterable[str | tuple[str, Any]],
    *,
    model: Model,
    tools: Iterable[ToolLike] = (),
    planners: Mapping[str, Planner] = PLANNERS,
    repeats: int = 1,
    instructions: str | None = None,
    budget: Budget | None = None,
    context: Any = None,
    mark: Callable[[Question, Any], bool] = is_right,
    allow_writes: bool = False,
    on_trial: Callable[[Trial], object] | None = None,
) -> Comparison:
    """Put each question to each planner, and measure.

    Args:
        questions: Each alone, or paired with its right answer.
        planners: By name, baselines first.
        mark: `mark(question, answer)` tells whether an answer is right, where the right one is known.
        allow_writes: Every planner makes its own calls, so a side effect happens once for each.
        on_trial: Is given each run as it ends.
    """
    asked, toolbox = _read(questions), Toolbox(tools)
    _check(planners, repeats)
    if not allow_writes:
        refuse_writes(toolbox, "allow_writes=True")
    names, trials = list(planners), []
    async with Kernel(
        planners[names[0]], model=model, tools=toolbox, instructions=instructions, budget=budget
    ) as kernel:
        for turn, (repeat, (number, question)) in enumerate(product(range(repeats), enumerate(asked, 1))):
            for name in _order(names, turn):
                result, first_token = await _run(kernel, planners[name], question.text, context)
                right = None
                if question.answer is not None:
                    right = result.status == "finished" and bool(mark(question, result.answer))
                trial = Trial(
                    planner=name,
                    number=number,
                    repeat=repeat + 1,
                    question=question,
                    result=result,
                    first_token=first_token,
                    right=right,
                )
                trials.append(trial)
                if on_trial is not None:
                    on_trial(trial)
    return Comparison.of(trials)


def refuse_writes(tools: Toolbox, permission: str) -> None:
    if writes := [tool.name for tool in tools if tool.may_write]:
        raise ValueError(
            f"every planner would repeat the side effects of {', '.join(writes)}: "
            f"put harmless tools in their place, or give {permission}"
        )


def _order(names: Sequence[str], turn: int) -> Sequence[str]:
    """The planners' order for one turn. Each precedes each other half the time, as caches warm up."""
    first = turn // 2 % len(names)
    order = [*names[first:], *names[:first]]
    return order[::-1] if turn % 2 else order


async def _run(kernel: Kernel, planner: Planner, question: str, context: Any) -> tuple[Result, float]:
    """Gives the result, and when its answer began."""
    first_token = NEVER
    async with kernel.stream(question, planner=planner, context=context) as events:
        async for event in events:
            if event.type == "answer_delta":
                first_token = min(first_token, event.time)
            elif event.type == "answer_reset":
                first_token = NEVER
            elif event.type == "result":
                result = event.result
    return result, min(first_token, result.seconds) if result.status == "finished" else NEVER


def _read(questions: Iterable[str | tuple[str, Any]]) -> list[Question]:
    if isinstance(questions, str):
        raise TypeError("questions must be a list; read_questions(path) reads one from a file")
    asked = []
    for each in questions:
        match each:
            case str(text) | [str(text), None] if text.strip():
                asked.append(Question(text))
            case [str(text), [*answers]] if text.strip():
                asked.append(Question(text, tuple(map(str, answers)) or None))
            case [str(text), answer] if text.strip():
                asked.append(Question(text, str(answer)))
            case _:
                raise ValueError(f"a question must be text, or a pair of text and its answer, not {each!r}")
    if not asked:
        raise ValueError("there are no questions")
    return asked


def _check(planners: Mapping[str, Planner], repeats: int) -> None:
    require_count("repeats", repeats, least=1)
    require_instance("planners", planners, Mapping)
    if not planners:
        raise ValueError("there are no planners")
    for planner in planners.values():
        require_planner(planner)
