"""Running a comparison: one run at a time, with the planners taking turns."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import product
from typing import Any, Unpack

from fanjoin.bench.comparison.estimates import NEVER
from fanjoin.bench.comparison.results import WITH_PREFETCHER, Comparison, Prefetch, Trial
from fanjoin.bench.questions.marking import is_right
from fanjoin.bench.questions.question import WARM_UP, FollowUp, Question, answer_text, conversations
from fanjoin.bench.simulation.transports import InProcessModel
from fanjoin.dispatch.checks import require_count, require_instance
from fanjoin.kernel.budget import Budget
from fanjoin.kernel.kernel import Kernel
from fanjoin.kernel.models.model import Message, Model, WrapperModel
from fanjoin.kernel.options import RunOptions
from fanjoin.kernel.prefetch.prefetcher import Prefetcher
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
    prefetch: Prefetch = False,
    repeats: int = 1,
    instructions: str | None = None,
    budget: Budget | None = None,
    context: Any = None,
    mark: Callable[[Question, Any], bool] = is_right,
    allow_writes: bool = False,
    warm_up: bool = True,
    on_trial: Callable[[Trial], object] | None = None,
) -> Comparison:
    """Put each question to each planner, and measure.

    Args:
        questions: Each alone, or paired with its right answer. A `FollowUp` is asked with the history
            of its conversation, as that went under the same planner.
        planners: By name, baselines first.
        prefetch: Also run each planner with a `Prefetcher` of its own, as "NAME+prefetch". With "show", that
            has `show=True`. It starts every repeat untrained, so it never knows a question beforehand.
        mark: `mark(question, answer)` tells whether an answer is right, where the right one is known.
        allow_writes: Every planner makes its own calls, so a side effect happens once for each.
        warm_up: Whether each planner first makes one model call that is neither timed nor counted, so
            that the provider has its prompt in the cache. A simulated model has no cache, and gets none.
        on_trial: Is given each run as it ends.
    """
    asked = [each for turns in conversations(_read(questions)) for each in enumerate(turns, 1)]
    toolbox = Toolbox(tools)
    _check(planners, repeats)
    if not allow_writes:
        refuse_writes(toolbox, "allow_writes=True")
    check_prefetch(prefetch, toolbox)
    entrants = entrants_of(planners, prefetch)
    names, trials = list(entrants), []
    histories: dict[str, list[Message]] = {}
    async with Kernel(
        planners[names[0]], model=model, tools=toolbox, instructions=instructions, budget=budget
    ) as kernel:
        if warm_up and not _is_simulated(model):
            for planner in planners.values():
                await _warm_up(kernel, planner, context)
        rounds = product(range(repeats), enumerate(asked, 1))
        for round, (repeat, (number, (turn, question))) in enumerate(rounds):
            if number == 1:
                prefetchers = {name: _prefetcher(mode) for name, (_, mode) in entrants.items()}
            for name in _order(names, round):
                planner, mode = entrants[name]
                history = histories[name] if turn > 1 else []
                result, first_token = await timed_run(
                    kernel,
                    question.text,
                    planner=planner,
                    prefetcher=prefetchers[name],
                    history=history,
                    context=context,
                )
                histories[name] = result.messages
                right = None
                if question.answer is not None:
                    right = result.status == "finished" and bool(mark(question, result.answer))
                trial = Trial(
                    planner=name,
                    prefetch=mode,
                    number=number,
                    turn=turn,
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


def check_prefetch(prefetch: Prefetch, tools: Toolbox) -> None:
    if not isinstance(prefetch, bool) and prefetch != "show":
        raise ValueError(f'prefetch must be True, False or "show", not {prefetch!r}')
    if prefetch and not _has_prefetch(tools):
        raise ValueError(
            "no tool may be prefetched: mark those that are safe to call on a guess "
            'with tool(effect="read", prefetch=True)'
        )


def entrants_of(planners: Mapping[str, Planner], prefetch: Prefetch) -> dict[str, tuple[Planner, Prefetch]]:
    """Each planner by name, followed by itself with a prefetcher if that is asked for."""
    entrants: dict[str, tuple[Planner, Prefetch]] = {}
    for name, planner in planners.items():
        entrants[name] = planner, False
        if prefetch:
            if (twin := name + WITH_PREFETCHER) in planners:
                raise ValueError(f"the name {twin!r} is needed for {name!r} with a prefetcher")
            entrants[twin] = planner, prefetch
    return entrants


def _has_prefetch(tools: Toolbox) -> bool:
    return any(each.prefetch or (each.delegates_to and _has_prefetch(each.delegates_to)) for each in tools)


def _prefetcher(prefetch: Prefetch) -> Prefetcher | None:
    return Prefetcher(show=prefetch == "show") if prefetch else None


def _is_simulated(model: Model) -> bool:
    """A warm-up would use up one of its random draws, and so change every time after it."""
    return (
        _is_simulated(model.wrapped) if isinstance(model, WrapperModel) else isinstance(model, InProcessModel)
    )


async def _warm_up(kernel: Kernel, planner: Planner, context: Any) -> None:
    """The budget refuses every tool call. If the model is down, the timed runs will say so."""
    budget = Budget(model_calls=1, tool_calls=0)
    with suppress(Exception):  # a user's planner may know only the real questions
        await kernel.run(WARM_UP, planner=planner, context=context, budget=budget)


def _order(names: Sequence[str], round: int) -> Sequence[str]:
    """The planners' order for one question. Each precedes each other half the time, as caches warm up."""
    first = round // 2 % len(names)
    order = [*names[first:], *names[:first]]
    return order[::-1] if round % 2 else order


async def timed_run(kernel: Kernel, question: str, **options: Unpack[RunOptions]) -> tuple[Result, float]:
    """Gives the result, and when its answer began."""
    first_token = NEVER
    async with kernel.stream(question, **options) as events:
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
        kind = FollowUp if isinstance(each, FollowUp) else Question
        match each:
            case str(text) | [str(text), None] if text.strip():
                asked.append(kind(text))
            case [str(text), [*answers]] if text.strip():
                asked.append(kind(text, tuple(map(answer_text, answers)) or None))
            case [str(text), answer] if text.strip():
                asked.append(kind(text, answer_text(answer)))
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
