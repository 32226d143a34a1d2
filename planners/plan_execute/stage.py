"""One reply's steps as tasks of the fetching unit, and what their outcomes mean for the plan."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from fanjoin.kernel.budget import Budget
from fanjoin.kernel.errors import Exhausted, ModelError, RunError, ToolError, feedback
from fanjoin.kernel.models.model import Message, Model
from fanjoin.kernel.run import Planner, Run, ToolContext
from fanjoin.kernel.tasks.plan import Handle, Plan, Promise
from fanjoin.kernel.tasks.references import Reference
from fanjoin.kernel.tools.names import tool_named
from fanjoin.kernel.tools.tool import Tool
from fanjoin.kernel.values.attachment import labels_in, with_labels
from fanjoin.kernel.values.convert import to_text
from fanjoin.kernel.values.previews import preview
from fanjoin.planners.interpreter.paths import with_backslashes
from fanjoin.planners.language.identifiers import NAME_CHARS
from fanjoin.planners.plan_execute.steps import Step
from fanjoin.planners.toolkit.asking import with_room
from fanjoin.planners.toolkit.judging import Check
from fanjoin.planners.toolkit.prompting import (
    conversation,
    data_line,
    data_section,
    in_one_sentence,
    paragraphs,
    section,
)
from fanjoin.planners.toolkit.results import Results

_REFERENCE = re.compile(rf"\$\{{([{NAME_CHARS}-]+)\}}|\$([{NAME_CHARS}-]+)(?![.,]?\d)")
_MAX_INPUT_CHARS = 100_000


class StepSettings(Protocol):
    """The settings of `PlanAndExecute` that say how a step is carried out and checked."""

    @property
    def executor(self) -> Planner: ...
    @property
    def executor_model(self) -> Model | None: ...
    @property
    def attempts(self) -> int: ...
    @property
    def step_budget(self) -> Budget: ...
    @property
    def checker_model(self) -> Model | None: ...
    @property
    def checker_prompt(self) -> str: ...
    @property
    def max_result_chars(self) -> int: ...


@dataclass(eq=False)
class Entry:
    """A step, with its task and those that check it."""

    step: Step
    work: Handle
    check: Handle | None = None
    assumption: Handle | None = None

    @property
    def handles(self) -> list[Handle]:
        return [each for each in (self.work, self.check, self.assumption) if each is not None]

    @property
    def finished(self) -> bool:
        """A changed assumption is a fault of the plan, so the step's result stands."""
        return all(each.task.state == "done" for each in (self.work, self.check) if each is not None)

    @property
    def trigger(self) -> str | None:
        """Why this step calls for a new plan, if it does."""
        for task in (each.task for each in self.handles):
            if task.state in ("failed", "rejected", "unknown"):
                named = task.tool in ("step", "check") and task.state == "failed"
                return f"step {self.step.id}: {'' if named else f'the call {task.state}: '}{task.feedback}"
        return None


class Stage:
    """The steps of one reply. `known` holds the steps of every stage by id, and is updated."""

    def __init__(
        self,
        settings: StepSettings,
        run: Run,
        plan: Plan,
        known: dict[str, Entry],
        question: str,
        *,
        replanning: bool,
        is_format_1: bool,
    ) -> None:
        self._settings, self._run, self._plan, self._known = settings, run, plan, known
        earlier = [str(each) for message in run.history for each in message.attachments]
        self._labels = [*earlier, *labels_in(question)]
        self._finished = [entry for entry in known.values() if entry.finished and replanning]
        self._is_format_1 = is_format_1
        self._or_text: dict[Promise, str] = {}
        self._forward: dict[str, list[Promise]] = {}
        self._ids: set[str] = set()
        self._step_tool = Tool(self._execute, name="step", delegates_to=run.tools)
        self._check_tool = Tool(self._check, name="check", delegates_to=())
        self.entries: list[Entry] = []
        self.faults: list[str] = []
        self._provider_failure: ModelError | None = None

    @property
    def provider_failure(self) -> ModelError | None:
        """A task that is replayed is not executed, so only its record tells."""
        tasks = (each.task for entry in self.entries for each in entry.handles)
        failed = (task for task in tasks if task.tool in ("step", "check") and task.cause == "model_error")
        return self._provider_failure or next((ModelError(task.error or "") for task in failed), None)

    def add(self, step: Step) -> None:
        if step.id in self._ids:
            self.refuse(f"two steps have the id {step.id}")
            return
        self._ids.add(step.id)
        if (entry := self._restated(step)) is None:
            self.entries.append(entry := self._start(step))
        self._known[step.id] = entry
        for promise in self._forward.pop(step.id, ()):
            promise.keep(self._result(step.id))

    def refuse(self, cause: str) -> None:
        self.faults.append(cause)
        self._plan.reject("step", cause)

    def close(self) -> None:
        """A text such as "$5" that named no step after all is money."""
        for promise in (
            each for waiting in self._forward.values() for each in waiting if each in self._or_text
        ):
            promise.keep(self._or_text[promise])

    def _restated(self, step: Step) -> Entry | None:
        """The finished step that a replan merely repeats, with the same inputs."""
        if step.dependencies is None:  # a sentence is numbered anew, and needs all before it
            return next(
                (each for each in self._finished if each.step.goal == step.goal and not self.entries), None
            )
        named = {found[1] or found[2] for found in _REFERENCE.finditer(to_text(step.args))}
        if {each.step.id for each in self.entries} & {*step.dependencies, *named}:
            return None
        return next((each for each in self._finished if each.step == step), None)

    def _start(self, step: Step) -> Entry:
        plan = self._plan
        before = [id for id, entry in self._known.items() if entry.finished or entry in self.entries]
        inputs = {id: self._result(id) for id in (before if step.dependencies is None else step.dependencies)}
        if step.tool is None:
            named = {self._title(id): each for id, each in inputs.items()}
            work = plan.add(self._step_tool, {"goal": step.goal, "inputs": named})
        else:
            work = self._call(step, step.tool, inputs)

        def check(name: str, requirement: str) -> Handle | None:
            args = {"name": name, "goal": step.goal, "requirement": requirement, "result": work}
            return plan.add(self._check_tool, args) if requirement else None

        return Entry(
            step,
            work,
            check("failed check", step.success_criteria),
            check("changed assumption", step.assumption),
        )

    def _title(self, id: str) -> str:
        return f"step {id} ({self._known[id].step.goal})" if id in self._known else f"step {id}"

    def _call(self, step: Step, name: str, inputs: dict[str, Reference]) -> Handle:
        tools = self._run.tools
        parameters = tool.parameters if (tool := tools.get(tool_named(name, tools.names) or name)) else []
        args = step.args if isinstance(step.args, dict) else dict(zip(parameters, [step.args], strict=False))
        if tool and not self._is_format_1:
            args = {key: with_backslashes(tool, str(key), value) for key, value in args.items()}
        return self._plan.add(name, self._linked(args, inputs), after=inputs.values())

    def _linked(self, value: Any, inputs: dict[str, Reference]) -> Any:
        """`$1` may be money, unless it is in braces or names a step that is known by now."""
        if isinstance(value, list):
            return [self._linked(each, inputs) for each in value]
        if isinstance(value, dict):
            return {key: self._linked(each, inputs) for key, each in value.items()}
        if not isinstance(value, str):
            return value
        parts: list[Any] = []
        start = 0
        for found in _REFERENCE.finditer(value):
            id = found[1] or found[2]
            sure = found[1] or id in inputs or id in self._known
            if sure or found.group() == value:
                parts += [value[start : found.start()], result := inputs.get(id) or self._result(id)]
                if not sure and isinstance(result, Promise):
                    self._or_text[result] = value
                start = found.end()
        parts = [part for part in (*parts, value[start:]) if not isinstance(part, str) or part]
        if len(parts) <= 1:
            return parts[0] if parts else ""
        return self._plan.derive(
            lambda *filled: "".join(preview(each, _MAX_INPUT_CHARS) for each in filled), *parts, label=value
        )

    def _result(self, id: str) -> Reference:
        """A step's value, once it has passed its checks."""
        if (entry := self._known.get(id)) is None or not (entry.finished or entry in self.entries):
            self._forward.setdefault(id, []).append(promise := self._plan.promise(f"step {id}"))
            return promise
        needed = entry.handles if entry in self.entries else [entry.work]
        return self._plan.derive(lambda value, *_: value, *needed, label=f"${id}")

    def _with_attachments(self, goal: str) -> str:
        """A goal cannot restate an image or a document, so it gets the user's unless it names its own."""
        return goal if labels_in(goal) else with_labels(goal, self._labels)

    async def _execute(self, goal: str, inputs: dict[str, Any], ctx: ToolContext[Any]) -> Any:
        settings, goal = self._settings, self._with_attachments(goal)
        task = paragraphs(
            goal,
            *(
                data_section(f"Result of {in_one_sentence(name)}", value, settings.max_result_chars)
                for name, value in inputs.items()
            ),
        )
        results = Results(goal)
        for value in inputs.values():
            results.add(value, settings.max_result_chars, data_line)

        async def solve(sent: Sequence[Message]) -> Any:
            try:
                return await ctx.run.solve(
                    settings.executor,
                    sent[0].text,
                    model=settings.executor_model,
                    history=(),
                    budget=settings.step_budget,
                )
            except ModelError as error:
                if error.fault.context_full and any(
                    each.effect != "read" and each.attempts for each in ctx.run.tasks
                ):
                    raise ModelError(error.reason) from error  # starting again could repeat an effect
                raise

        for _ in range(settings.attempts):
            try:
                return await with_room(ctx.run, solve, [Message("user", task)], results)
            except ModelError as error:
                self._provider_failure = error
                raise
            except Exhausted as error:
                raise ToolError(f"step overrun: {error.reason}") from None
            except RunError as error:
                failure = feedback(error)
        raise ToolError(f"repeated failure, in {settings.attempts} attempts: {failure}")

    async def _check(
        self, name: str, goal: str, requirement: str, result: Any, ctx: ToolContext[Any]
    ) -> bool:
        goal = self._with_attachments(goal)
        results = Results(paragraphs(goal, requirement))
        results.add(result, self._settings.max_result_chars, data_line)
        try:
            verdict = await check(
                self._settings, ctx.run, section("Step", goal), requirement, result, results
            )
        except ModelError as error:
            self._provider_failure = error
            raise
        if not verdict.passed:
            raise ToolError(f"{name} ({requirement}): {verdict.feedback}")
        return True


async def check(
    settings: StepSettings,
    run: Run,
    context: str,
    requirement: str,
    result: Any,
    results: Results,
) -> Check:
    shown = data_section("Result", result, settings.max_result_chars) or "The result is empty."
    messages = conversation(run, settings.checker_prompt, context, f"Requirement:\n{requirement}", shown)
    ask = partial(run.ask, output=Check, model=settings.checker_model, purpose="check")
    verdict: Check = await with_room(run, ask, messages, results)
    return verdict
