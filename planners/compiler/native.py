"""The compiler for models that are trained on tool calls: parallel ReAct, plus a tool that takes a plan.

All the calls of one reply, plain or planned, join one `Plan` in the order in which they were written. So its
writes wait for the end of the reply, keep that order, and are skipped if any part of it is unsound.

A line keeps the number that the model gave it, since causes must speak in the model's numbers. As in a
replan, a number stands for the last line that took it. The kernel gives each task a path of its own.
"""

import json
from collections.abc import Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from itertools import filterfalse, pairwise
from typing import Any, Protocol

from fanjoin.kernel.errors import Rejected
from fanjoin.kernel.models.model import Message, Model, Opaque, ToolCall
from fanjoin.kernel.models.pieces import CallPiece
from fanjoin.kernel.records import Task
from fanjoin.kernel.run import Run
from fanjoin.kernel.tasks.plan import Handle, Plan
from fanjoin.kernel.tasks.references import Reference
from fanjoin.kernel.tools.tool import AnyTool, Tool
from fanjoin.kernel.values.convert import has_count_mark
from fanjoin.planners.compiler.opening import WrittenReply
from fanjoin.planners.compiler.plan_argument import PlanArgument
from fanjoin.planners.compiler.prompts import PLANNER, result_lines
from fanjoin.planners.compiler.written_plan import WrittenPlan
from fanjoin.planners.interpreter.terms import Known
from fanjoin.planners.language.answers import AnswerSink
from fanjoin.planners.language.linker import Finish, Lines
from fanjoin.planners.language.plan_parser import PlanParser
from fanjoin.planners.language.statements import Found, Statement
from fanjoin.planners.react.native import NativeTurn
from fanjoin.planners.react.react import Episode, ReAct
from fanjoin.planners.react.turn import Action, Turn
from fanjoin.planners.toolkit.reading import ReplyReading
from fanjoin.planners.toolkit.tool_list import with_result_type

RUN_PLAN = """\
Make several calls of the other tools in one turn, when some need the results of others. \
The plan is numbered lines and nothing else. Each line is a Python expression, which may have comprehensions \
and conditions, and $N is the value of line N, also of an earlier plan. \
Each call starts once its arguments exist. \
End with finish(...) if you can word the answer without seeing the results. For example, with imaginary tools:
1. search("heat pumps")
2. [fetch(hit.url) for hit in $1 if hit.score > 0.5]
3. reorder("A-7", 100) if stock("A-7") < 10
4. finish(f"I found {len($2)} pages.")"""

_OPENING_ID = "opening01"  # Mistral takes only ids of nine letters and digits
_NO_LINES = 'bad arguments: the plan has no numbered call, such as 1. tool("text")'
_UNUSED_FINISH = "finish(...) was not sent to the user{why}."


class NativeSettings(Protocol):
    """The settings of `Compiler` that apply to native calls."""

    @property
    def max_tasks(self) -> int: ...
    @property
    def max_each(self) -> int: ...
    @property
    def max_result_chars(self) -> int: ...
    @property
    def planner_model(self) -> Model | None: ...
    @property
    def joiner_model(self) -> Model | None: ...
    @property
    def planner_prompt(self) -> str: ...


async def solve_natively(settings: NativeSettings, run: Run, question: str, opening: str | None) -> Any:
    async with AsyncExitStack() as open_replies:
        episode = _PlanningEpisode(settings, run, question, open_replies)
        return await episode.solve(episode.read_opening(opening) if opening else None)


@dataclass(eq=False)
class _PlanCall:
    """One call of `run_plan`, from its first piece to its `finish`."""

    id: str
    parser: PlanParser
    argument: PlanArgument = field(default_factory=PlanArgument)
    has_lines: bool = False
    written: WrittenPlan | None = None


@dataclass(frozen=True, kw_only=True)
class _Line(Action):
    """What was found in a plan, or else the `fault` of the call that holds it."""

    call: _PlanCall
    found: Found | None = None

    @property
    def is_task(self) -> bool:
        return self.name not in ("", "finish")


class _PlanningTurn(NativeTurn):
    """A turn in which a call of `run_plan` gives each of its lines as that is complete."""

    def __init__(self, sink: AnswerSink | None, plan_tool: str, new_parser: Callable[[], PlanParser]) -> None:
        super().__init__(sink)
        self._plan_tool, self._new_parser = plan_tool, new_parser
        self._open: _PlanCall | None = None
        self._waiting: list[ToolCall] = []
        """What has come of later calls while a plan is open. Writes must not overtake its lines."""

    def feed_call(self, call: ToolCall) -> list[Action]:
        if self._open is None:
            if call.name != self._plan_tool:
                return super().feed_call(call)
            self._open = _PlanCall(call.id, self._new_parser())
            self._keep(ToolCall(call.name, "{}", id=call.id))
        elif call.id != self._open.id:
            self._waiting.append(call)
            return []
        plan = self._open
        if isinstance(call, CallPiece):
            return self._lines(plan, plan.parser.feed(plan.argument.feed(call.arguments)))
        try:
            lines = self._lines(
                plan, plan.parser.feed(plan.argument.close(call.arguments)) + plan.parser.close()
            )
        except Rejected as error:
            return self._end_plan(plan, str(error))
        return lines + self._end_plan(plan, None if plan.has_lines else _NO_LINES, call.arguments)

    def close(self) -> list[Action]:
        actions = super().close()
        while self._open is not None:  # its parser is not closed, as half a line may mean something else
            actions += self._end_plan(self._open, "cut off: the reply ended inside the plan")
        return actions

    def messages(self, observations: list[str], opaque: tuple[Opaque, ...]) -> list[Message]:
        if self._open is not None:  # the reading was stopped
            self._keep_arguments(self._open, "")
        return super().messages(observations, opaque)

    def _keep_arguments(self, plan: _PlanCall, arguments: str) -> None:
        try:
            json.loads(arguments)
        except ValueError:  # servers refuse a history that holds broken JSON
            arguments = json.dumps({"plan": plan.argument.text}, ensure_ascii=False)
        self._calls[-1] = replace(self._calls[-1], arguments=arguments)

    def _lines(self, plan: _PlanCall, found: list[Found]) -> list[Action]:
        plan.has_lines |= any(isinstance(each, Statement) for each in found)
        self.done |= plan.parser.ran_away is not None
        return [
            _Line(each.name if isinstance(each, Statement) else "", call=plan, found=each) for each in found
        ]

    def _end_plan(self, plan: _PlanCall, fault: str | None, arguments: str = "") -> list[Action]:
        self._keep_arguments(plan, arguments)
        self._open, waiting, self._waiting = None, self._waiting, []
        actions: list[Action] = [_Line(self._plan_tool, fault=fault, call=plan)] if fault else []
        return actions + [action for call in waiting for action in self.feed_call(call)]


class _PlanningEpisode(Episode):
    """A run of parallel ReAct whose actions may be the lines of plans."""

    _can_plan = True

    def __init__(
        self, settings: NativeSettings, run: Run, question: str, open_replies: AsyncExitStack
    ) -> None:
        react = ReAct(
            parallel=True,
            max_tasks=settings.max_tasks,
            max_result_chars=settings.max_result_chars,
            prompt=None if settings.planner_prompt == PLANNER else settings.planner_prompt,
        )
        super().__init__(react, run, question, open_replies)
        self._compiler, self._question = settings, question
        self._plan_tool = "run_plan"
        while self._plan_tool in run.tools:
            self._plan_tool += "_"
        self._options["model"], self._tool_names = settings.planner_model, [*run.tools.names, self._plan_tool]
        if run.tools:
            self._options["tools"] = [*map(with_result_type, run.tools), _plan_tool(self._plan_tool)]
            self._options["pieces_of"] = [self._plan_tool]
        self._known: Lines = {}
        self._ids = filterfalse(self._known.__contains__, self._ids)  # a plain call takes no line's number
        self._calls: list[tuple[_PlanCall | None, int]] = []
        """This turn's calls, `None` for a plain one, each with the index of its first task."""
        self._why_unfinished = ""
        self._plain: dict[int, Handle] = {}
        """This turn's plain calls, by their numbers."""

    def read_opening(self, text: str) -> ReplyReading[Turn]:
        call = ToolCall(self._plan_tool, json.dumps({"plan": text}, ensure_ascii=False), id=_OPENING_ID)
        return ReplyReading(self._run, WrittenReply(call), lambda _: self._new_turn(self._run))

    def _new_turn(self, sink: AnswerSink | None) -> Turn:
        new_parser = partial(PlanParser, self._run.tools.names, self._known, previews=sink is not None)
        return _PlanningTurn(sink, self._plan_tool, new_parser)

    async def _add_actions(self, reading: ReplyReading[Turn], plan: Plan) -> str:
        self._calls, self._plain, self._why_unfinished = [], {}, ""
        self._options["model"] = self._compiler.joiner_model
        note = await super()._add_actions(reading, plan)
        for call, _ in self._calls:
            if call and call.written and (cut := call.written.close(call.parser)):
                note = note or f"The plan is incomplete: {cut}."
        return note

    def _add(self, action: Action, plan: Plan, after: list[Reference]) -> Handle | None:
        if not isinstance(action, _Line):
            self._calls.append((None, len(plan)))
            if (handle := super()._add(action, plan, after)) is not None:
                self._plain[handle.task.id] = handle
            return handle
        call = action.call
        if call.written is None:
            call.written = WrittenPlan(self._run, plan, self._known, self._question, self._compiler.max_each)
            self._calls.append((call, len(plan)))
        if action.found is None or (action.fault and action.name):
            return super()._add(action, plan, after)
        call.written.take(action.found)
        return None

    def _conclude(self, reading: ReplyReading[Turn], plan: Plan, note: str) -> list[Any]:
        if not self._calls:
            return super()._conclude(reading, plan, note)
        finishes = self._finishes()
        if len(finishes) == 1 and not note and finishes[0].stands(plan.tasks):
            try:
                return [plan.resolve(finishes[0].value)]
            except LookupError as error:
                self._why_unfinished = f": {error}"
        self._run.answer_reset()
        self._observe(reading, plan.tasks, note)
        return []

    def _finishes(self) -> list[Finish]:
        plans = (call.written for call, _ in self._calls if call and call.written)
        return [each.finish for each in plans if each.finish]

    def _may_finish(self) -> bool:
        return bool(self._finishes())

    def _groups(self, tasks: list[Task]) -> list[tuple[_PlanCall | None, list[Task]]]:
        """Each call of the turn, with its tasks."""
        ends = pairwise([*(start for _, start in self._calls), len(tasks)])
        return [(call, tasks[start:end]) for (call, _), (start, end) in zip(self._calls, ends, strict=True)]

    def _failures(self, tasks: list[Task]) -> list[bool]:
        """A plan has failed if one of its lines has."""
        return [
            any(task.state != "done" and task.cause != "not_taken" for task in group)
            for _, group in self._groups(tasks)
        ]

    def _observations(self, tasks: list[Task], room: int) -> list[str]:
        groups = self._groups(tasks)
        plain = [task for call, group in groups if call is None for task in group]
        shown = super()._observations(plain, room * len(plain) // max(len(tasks), 1))
        plain_texts = (self._reachable(*each) if room else each[1] for each in zip(plain, shown, strict=True))
        return [
            next(plain_texts)
            if call is None
            else self._report(call, group, room * len(group) // max(len(tasks), 1))
            for call, group in groups
        ]

    def _reachable(self, task: Task, text: str) -> str:
        """A plain call is given a number for plans only if its list was shortened, and the model is told."""
        if not has_count_mark(text) or task.id in self._known:
            return text
        self._known[task.id] = Known(self._plain[task.id])
        return self._results.show([task], each=len(text), total=len(text), sliceable=True)[0]

    def _report(self, call: _PlanCall, tasks: list[Task], room: int) -> str:
        each = self._compiler.max_result_chars
        texts = self._results.show(tasks, each=each, total=room, quoted=True, sliceable=True)
        # The fault of a whole call has no number in the plan.
        lines = [
            text if task.tool == self._plan_tool else line
            for task, text, line in zip(tasks, texts, result_lines(tasks, texts), strict=True)
        ]
        if call.written is not None and call.written.finish is not None:
            lines.append(_UNUSED_FINISH.format(why=self._why_unfinished))
        return "\n".join(lines) or "Nothing ran."


@lru_cache(maxsize=8)
def _plan_tool(name: str) -> AnyTool:
    def only_offered(plan: str) -> None: ...

    return Tool(only_offered, name=name, description=RUN_PLAN)
