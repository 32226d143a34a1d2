"""Act, evaluate, reflect, and start afresh with what was learnt."""

import math
from collections.abc import Awaitable, Callable
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from fanjoin.kernel.budget import Budget
from fanjoin.kernel.errors import Exhausted, ModelError, RunError, feedback
from fanjoin.kernel.models.model import Model
from fanjoin.kernel.records import Task
from fanjoin.kernel.run import Planner, Run, require_planner
from fanjoin.kernel.values.previews import preview
from fanjoin.kernel.values.quoting import escaped
from fanjoin.planners.language.stray_calls import tries_to_call
from fanjoin.planners.react.react import ReAct
from fanjoin.planners.reflexion.memory import Lesson, LessonStore, Memory
from fanjoin.planners.toolkit.callbacks import run_callback
from fanjoin.planners.toolkit.judging import Check
from fanjoin.planners.toolkit.prompting import answer_section, conversation, outcomes, paragraphs, section
from fanjoin.planners.toolkit.settings import check_settings, require_functions

JUDGE = "Decide whether the attempt solves the task rightly and in full. If it does not, say what is wrong."
REFLECT = (
    "Your attempt at the task failed. In two or three sentences, name the likeliest cause, "
    "and say what you will do differently in a fresh attempt."
)
SUMMARISE = "Merge these notes on failed attempts into two or three sentences that would help the next one."

_MAX_TRAJECTORY_CHARS = 20_000


# An evaluator's judgement of one attempt. Not a docstring: as an `output=` type, that would enter the prompt,
# whose digest stored journals hold.
@dataclass(frozen=True)
class Verdict:
    passed: bool
    score: float | None = None
    """Higher is better. It picks the best attempt, and shows when trials have stopped improving."""
    feedback: str = ""


@dataclass(frozen=True)
class Attempt:
    """One trial of the inner planner: its answer, and the tasks that it ran."""

    answer: Any
    tasks: list[Task]
    failure: str | None = None
    """Why the actor gave no answer. Then `answer` is its partial one."""


@dataclass(frozen=True)
class Reflexion:
    """A planner that runs `inner` until an attempt passes, telling each what the failed ones taught."""

    inner: Planner = field(default_factory=ReAct)
    _: KW_ONLY
    evaluate: Callable[[Run, str, Attempt], Awaitable[bool | Verdict]] | None = None
    """Judges each attempt, in place of a model."""
    trials: int = 3
    memory: int = 3
    """The reflections shown word for word. Older ones are summarised."""
    patience: int = 2
    """How many trials in a row may fail to beat the best score."""
    trial_budget: Budget | None = None
    store: LessonStore | None = None
    scope: str | Callable[[Any], str] = ""
    """Whose lessons these are, or a function of the run's `context` that says so."""
    version: str = ""
    """Lessons of another version are not used. Change it with your tools or prompts."""
    actor_model: Model | None = None
    judge_model: Model | None = None
    reflector_model: Model | None = None
    judge_prompt: str = field(default=JUDGE, repr=False)
    reflector_prompt: str = field(default=REFLECT, repr=False)
    summary_prompt: str = field(default=SUMMARISE, repr=False)

    def __post_init__(self) -> None:
        check_settings(self, trials=1, memory=1, patience=1)
        require_planner(self.inner)
        require_functions(self, "evaluate")
        if self.store is not None and not (hasattr(self.store, "recall") and hasattr(self.store, "remember")):
            raise TypeError("store must have `async recall(question, scope)` and `async remember(lessons)`")

    async def solve(self, run: Run, question: str) -> Any:
        return await _Trials(self, run, question).solve()


class _Trials:
    """The state of one Reflexion run."""

    def __init__(self, settings: Reflexion, run: Run, question: str) -> None:
        self._settings, self._run, self._question = settings, run, question
        self._scope = settings.scope(run.context) if callable(settings.scope) else settings.scope

    async def solve(self) -> Any:
        settings, run = self._settings, self._run
        memory = Memory(
            settings.memory, await run.step("recall", self._recall) if settings.store is not None else []
        )
        verdicts: list[Verdict] = []
        best_rank, best_score, stale = (False, -math.inf), -math.inf, 0
        for trial in range(1, settings.trials + 1):
            attempt = await run_callback(
                run, ("trial", trial), self._act, paragraphs(self._question, str(memory)), record=False
            )
            if trial == 1:
                run.keep(attempt.answer)
            verdicts.append(verdict := await self._evaluate(attempt, trial))
            run.note(trials=verdicts, reflections=memory.reflections)
            if verdict.passed:
                await self._remember(memory.reflections)
                return attempt.answer

            rank = (attempt.failure is None, -math.inf if verdict.score is None else verdict.score)
            if attempt.answer is not None and rank >= best_rank:
                best_rank = rank
                run.keep(attempt.answer)
            if verdict.score is not None:
                best_score, stale = (
                    (verdict.score, 0) if verdict.score > best_score else (best_score, stale + 1)
                )
            if run.exhausted or stale >= settings.patience:
                raise Exhausted(
                    run.exhausted or f"the scores stopped improving after {trial - stale} of {trial} trials"
                )
            if trial < settings.trials and (trajectory := _trajectory(run, attempt)):
                await self._reflect(memory, trajectory, verdict)
        raise Exhausted(f"none of {settings.trials} trials passed")

    async def _act(self, run: Run, question: str) -> Attempt:
        settings = self._settings
        try:
            answer = await run.solve(
                settings.inner,
                question,
                model=settings.actor_model,
                output=run.output,
                budget=settings.trial_budget,
            )
        except ModelError:
            raise
        except RunError as error:
            return Attempt(error.partial, run.tasks, feedback(error))
        return Attempt(answer, run.tasks)

    async def _evaluate(self, attempt: Attempt, trial: int) -> Verdict:
        settings, run = self._settings, self._run
        if attempt.failure is not None:
            return Verdict(False, feedback=attempt.failure)
        if settings.evaluate is None:
            messages = conversation(
                run, settings.judge_prompt, f"Task:\n{self._question}", _trajectory(run, attempt)
            )
            check = await run.ask(messages, output=Check, model=settings.judge_model, purpose="judge")
            return Verdict(check.passed, feedback=check.feedback)
        verdict = await run_callback(run, ("evaluate", trial), settings.evaluate, self._question, attempt)
        if not isinstance(verdict, bool | Verdict):
            raise TypeError(f"evaluate must give a bool or a Verdict, not {type(verdict).__name__}")
        return Verdict(verdict) if isinstance(verdict, bool) else verdict

    async def _reflect(self, memory: Memory, trajectory: str, verdict: Verdict) -> None:
        settings, run = self._settings, self._run

        async def ask(prompt: str, purpose: str, *texts: str) -> str:
            reply: str = await run.ask(
                conversation(run, prompt, *texts), model=settings.reflector_model, purpose=purpose
            )
            return "" if tries_to_call(reply, run.tools.names) else reply.strip()

        given = (
            f"Task:\n{self._question}",
            str(memory),
            trajectory,
            answer_section(run, "Feedback", verdict.feedback),
        )
        if reflection := await ask(settings.reflector_prompt, "reflect", *given):
            await memory.add(reflection, lambda notes: ask(settings.summary_prompt, "summarise", notes))

    async def _recall(self) -> list[str]:
        settings = self._settings
        assert settings.store is not None
        lessons = await settings.store.recall(self._question, self._scope)
        return [
            each.text for each in lessons if (each.scope, each.version) == (self._scope, settings.version)
        ][-settings.memory :]

    async def _remember(self, reflections: list[str]) -> None:
        store, run = self._settings.store, self._run
        source = {
            "question": self._question,
            "run_id": run.run_id,
            "version": self._settings.version,
            "scope": self._scope,
        }
        if store is not None and reflections:
            lessons = [Lesson(text=text, **source) for text in reflections]
            await run_callback(run, "remember", lambda _: store.remember(lessons))


def _trajectory(run: Run, attempt: Attempt) -> str:
    """An attempt's calls and answer, for a prompt. Empty if it has neither."""
    tasks = attempt.tasks[-100:]
    texts = outcomes(tasks, each=2000, total=_MAX_TRAJECTORY_CHARS, quoted=True)
    calls = [
        f"{task.tool}({escaped(preview(task.args, 300))}) -> {text}"
        for task, text in zip(tasks, texts, strict=True)
    ]
    return paragraphs(
        section("Calls", "\n".join(calls), 3 * _MAX_TRAJECTORY_CHARS),
        answer_section(run, "Answer", attempt.answer, _MAX_TRAJECTORY_CHARS),
    )
