"""Plan a stage, carry it out, and replan only for a named reason."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from typing import Any

from pydantic import TypeAdapter

from fanjoin.kernel.budget import Budget
from fanjoin.kernel.errors import Exhausted, InvalidOutput
from fanjoin.kernel.models.model import Message, Model
from fanjoin.kernel.models.output import MAX_REPAIRS
from fanjoin.kernel.run import Planner, Run, require_planner
from fanjoin.kernel.tools.tool import tool
from fanjoin.kernel.values.convert import to_json, to_text
from fanjoin.planners.language.stray_calls import tries_to_call
from fanjoin.planners.plan_execute import prompts
from fanjoin.planners.plan_execute.stage import Entry, Stage, check
from fanjoin.planners.plan_execute.steps import BadStep, Step, StepParser
from fanjoin.planners.react.react import ReAct
from fanjoin.planners.toolkit.asking import ask_and_read, ask_for_text, plain_answer
from fanjoin.planners.toolkit.callbacks import run_callback
from fanjoin.planners.toolkit.last_call import announce_last_call, settle_last_call, without_mark
from fanjoin.planners.toolkit.prompting import (
    Example,
    conversation,
    in_one_sentence,
    paragraphs,
    section,
)
from fanjoin.planners.toolkit.reading import own_words
from fanjoin.planners.toolkit.results import Results
from fanjoin.planners.toolkit.settings import check_settings, require_functions
from fanjoin.planners.toolkit.stopping import give_up
from fanjoin.planners.toolkit.tool_list import describe_tools

_MAX_REPORT_CHARS = 100_000


@dataclass(frozen=True, kw_only=True)
class PlanAndExecute:
    """A strategy that streams steps, has a tool or the `executor` carry out each, and sums up an answer."""

    executor: Planner = field(default_factory=ReAct)
    review: Callable[[Run, list[Step]], Awaitable[bool | str]] | bool | None = None
    """Sees each plan before any of it runs. Gives true, false to stop, or text to have it replanned.

    `True` asks for approval of each plan instead. Denying with a reason has it replanned.
    """
    max_replans: int = 2
    max_stages: int = 5
    max_steps: int = 20
    """In one stage. The planner is asked again for the rest."""
    attempts: int = 2
    """Of the executor at one step."""
    step_budget: Budget = field(default_factory=lambda: Budget(model_calls=20))
    check_goal: bool = True
    max_result_chars: int = 8000
    examples: Sequence[Example] | None = field(default=None, repr=False)
    """Shown as plans of direct calls. By default there is one, which also has a step for the executor."""
    planner_model: Model | None = None
    replanner_model: Model | None = None
    """By default, the planner's."""
    executor_model: Model | None = None
    checker_model: Model | None = None
    aggregator_model: Model | None = None
    planner_prompt: str = field(default=prompts.PLAN, repr=False)
    replanner_prompt: str = field(default=prompts.REPLAN, repr=False)
    """Follows the results so far. `{next}` stands for the next free id."""
    checker_prompt: str = field(default=prompts.CHECK, repr=False)
    aggregator_prompt: str = field(default=prompts.AGGREGATE, repr=False)

    def __post_init__(self) -> None:
        check_settings(self, max_replans=0, max_stages=1, max_steps=1, attempts=1, max_result_chars=1)
        require_planner(self.executor)
        if not isinstance(self.review, bool):
            require_functions(self, "review")

    async def solve(self, run: Run, question: str) -> Any:
        return await _Solver(self, run, question).solve()


_STEPS = TypeAdapter(list[Step])


def _are_steps(args: dict[str, Any], _context: object) -> bool:
    _STEPS.validate_python(args["steps"])  # an approver may have edited them
    return True


@tool(name="review_plan", effect="read", approval=True, guard=_are_steps)
async def _review_plan(steps: list[dict[str, Any]]) -> bool:
    return True


async def _ask_approval(run: Run, steps: list[Step]) -> list[Step] | bool | str:
    async with run.plan() as plan:
        task = plan.add(_review_plan, {"steps": to_json(steps)}).task
    if task.state == "done":
        return True if task.original_args is None else _STEPS.validate_python(task.args["steps"])
    if task.cause == "budget":
        raise Exhausted(run.exhausted or str(task.error))
    return (task.denial_reason if task.cause == "denied" else task.error) or False


@dataclass
class _Outcome:
    """What a stage leaves to be done: reasons to replan, a further stage, or just to give its response."""

    triggers: list[str] = field(default_factory=list)
    more: bool = False
    response: Any = None
    plain_answer: str = ""
    """What was said instead of a first plan."""


class _Solver:
    """The state of one run of `PlanAndExecute`."""

    def __init__(self, settings: PlanAndExecute, run: Run, question: str) -> None:
        self._settings, self._run, self._question = settings, run, question
        self._known: dict[str, Entry] = {}
        self._entries: list[Entry] = []
        self._replanning = False
        self._results = Results(question)
        prompt = paragraphs(settings.planner_prompt, describe_tools(run.tools))
        examples = prompts.example_turns(settings.examples, run.tools)
        self._messages = conversation(run, prompt, question, examples=examples)

    async def solve(self) -> Any:
        settings, run = self._settings, self._run
        replans: list[list[str]] = []
        stages = 1
        outcome = await self._plan("plan", settings.planner_model)
        if outcome.plain_answer:
            return outcome.plain_answer
        while True:
            if run.exhausted:
                return await self._aggregate()  # the kernel makes it the partial answer
            if not (outcome.triggers or outcome.more):
                answer = await self._aggregate() if outcome.response is None else outcome.response
                run.keep(answer)
                if not (missed := await self._missed_goal(answer)):
                    return answer
                outcome.triggers = [missed]
            if outcome.triggers:
                if len(replans) == settings.max_replans:
                    raise await give_up(
                        f"{len(replans)} replans are the limit, and {outcome.triggers[0]}", self._aggregate()
                    )
                replans.append(outcome.triggers)
                run.note(replans=replans)
            elif (stages := stages + 1) > settings.max_stages:
                raise await give_up(
                    f"the plan needs more than {settings.max_stages} stages", self._aggregate()
                )
            if last_request := announce_last_call(run):
                answer = await self._aggregate(last_request)
                if settings.check_goal:  # no call is left to check it, so it stays partial
                    return without_mark(answer)
                return settle_last_call(run, answer, answer, rounds=stages + len(replans))
            self._replanning = bool(outcome.triggers)
            request = settings.replanner_prompt.replace("{next}", str(self._next_number))
            why = section("The plan must change", "\n".join(map(in_one_sentence, outcome.triggers)))
            self._messages.append(Message("user", paragraphs(self._report(), why, request)))
            outcome = await self._plan("replan", settings.replanner_model or settings.planner_model)

    async def _plan(self, purpose: str, model: Model | None) -> _Outcome:
        """Ask for steps and carry them out, repairing a reply that has none."""
        for repairs in range(1 + MAX_REPAIRS):
            # Later on, words are more likely an apology or a comment than an answer.
            outcome, usable = await self._stage(purpose, model, may_answer=purpose == "plan" and not repairs)
            if usable or outcome.plain_answer or outcome.response is not None:
                return outcome
            cause = "".join(f": {each}" for each in outcome.triggers[:1])
            self._messages.append(Message("user", prompts.REPAIR.format(cause=cause)))
        raise InvalidOutput(
            f"the {purpose!r} reply still held no usable plan after {MAX_REPAIRS} repairs{cause}"
        )

    async def _stage(self, purpose: str, model: Model | None, *, may_answer: bool) -> tuple[_Outcome, bool]:
        settings, run, outcome = self._settings, self._run, _Outcome()
        steps: list[Step] = []
        first_number = self._next_number
        async with AsyncExitStack() as opened:
            reading = await ask_and_read(
                run,
                opened,
                self._messages,
                lambda _: StepParser(first_number),
                results=self._results,
                model=model,
                purpose=purpose,
            )
            opened.enter_context(run.keep_model_call())
            plan = await opened.enter_async_context(run.plan())
            is_format_1 = reading.reply.recorded_format == 1
            stage = Stage(
                settings,
                run,
                plan,
                self._known,
                self._question,
                replanning=self._replanning,
                is_format_1=is_format_1,
            )
            async for step in reading:
                if len(steps) + len(stage.faults) >= settings.max_steps:
                    outcome.more = True
                    reading.stop()
                elif isinstance(step, BadStep):
                    stage.refuse(step.cause)
                else:
                    steps.append(step)
                    if not settings.review:
                        stage.add(step)
            cut = reading.salvage(plan, answer=None)
            if settings.review and steps:
                await self._review(steps, stage, outcome)
            stage.close()
        self._messages.append(
            Message("assistant", own_words(reading.parser.text), opaque=reading.reply.opaque)
        )
        self._entries += stage.entries
        run.note(
            steps=[
                {"id": each.step.id, "goal": each.step.goal, "finished": each.finished}
                for each in self._entries
            ]
        )
        if failure := stage.provider_failure:
            raise failure
        outcome.triggers += [
            *stage.faults,
            *filter(None, (entry.trigger for entry in stage.entries)),
            *([cut] if cut else []),
        ]
        outcome.more |= reading.parser.more
        outcome.response = None if steps or outcome.triggers else reading.parser.response
        if not is_format_1 and tries_to_call(to_text(outcome.response), run.tools.names):
            outcome.response, outcome.triggers = (
                None,
                ["its response is a tool call, which only a step can make"],
            )
        if may_answer and not (steps or outcome.triggers or reading.parser.listed):
            outcome.plain_answer = plain_answer(run, reading)
        nothing_left = reading.parser.listed and bool(self._entries) and not outcome.triggers
        return outcome, bool(steps) or nothing_left

    async def _review(self, steps: list[Step], stage: Stage, outcome: _Outcome) -> None:
        review = self._settings.review if callable(self._settings.review) else _ask_approval
        verdict = await run_callback(self._run, ("review", steps), review, steps)
        if verdict is True or (isinstance(verdict, list) and review is _ask_approval):
            for step in steps if verdict is True else verdict:
                stage.add(step)
        elif isinstance(verdict, str) and verdict:
            outcome.triggers.append(f"the reviewer sent it back: {verdict}")
        else:
            raise Exhausted("the reviewer refused the plan")

    async def _aggregate(self, request: str = "") -> str:
        settings, run = self._settings, self._run
        given = self._report(), f"Task:\n{self._question}", request, run.output_request
        messages = conversation(run, settings.aggregator_prompt, *given)
        return await ask_for_text(
            run, messages, purpose="aggregate", results=self._results, model=settings.aggregator_model
        )

    async def _missed_goal(self, answer: Any) -> str | None:
        if not self._settings.check_goal:
            return None
        verdict = await check(
            self._settings,
            self._run,
            self._report(),
            prompts.GOAL.format(question=self._question),
            answer,
            self._results,
        )
        return None if verdict.passed else f"the answer missed the goal: {verdict.feedback}"

    def _report(self) -> str:
        entries = self._entries
        texts = self._results.show(
            [each.work.task for each in entries],
            each=self._settings.max_result_chars,
            total=_MAX_REPORT_CHARS,
            quoted=True,
        )
        lines = [
            in_one_sentence(f"Step {entry.step.id} ({entry.step.goal}),")
            + f" {'' if entry.finished else 'not '}finished: {text}"
            for entry, text in zip(entries, texts, strict=True)
        ]
        return "Results:\n" + "\n".join(lines) if lines else ""

    @property
    def _next_number(self) -> int:
        return (
            max((int(id) for id in self._known if id.isascii() and id.isdigit() and len(id) < 10), default=0)
            + 1
        )
