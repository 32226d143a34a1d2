"""Plan, run, join, and replan if need be."""

from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, partial
from itertools import count
from typing import Any, Literal, TypeVar

from fanjoin.dispatch.checks import require_choice
from fanjoin.kernel.errors import Exhausted
from fanjoin.kernel.models.model import Message, Model
from fanjoin.kernel.records import Task
from fanjoin.kernel.run import Run
from fanjoin.kernel.tasks.plan import Handle, Plan
from fanjoin.planners.compiler import prompts
from fanjoin.planners.compiler.joiner_parser import JoinerParser
from fanjoin.planners.compiler.native import solve_natively
from fanjoin.planners.language.linker import Finish, Linker
from fanjoin.planners.language.plan_parser import PlanParser
from fanjoin.planners.toolkit.history import earlier_turns
from fanjoin.planners.toolkit.prompting import Example, is_edited, paragraphs, reminder
from fanjoin.planners.toolkit.reading import ReplyReading, own_words
from fanjoin.planners.toolkit.settings import check_settings
from fanjoin.planners.toolkit.stopping import LAST_CALL, RepeatWatch, give_up
from fanjoin.planners.toolkit.tool_list import describe_tools

P = TypeVar("P", bound=PlanParser)


@dataclass(frozen=True, kw_only=True)
class Compiler:
    """The LLMCompiler strategy.

    A planner streams tasks, each starts once its inputs exist, and a joiner answers or replans.
    """

    protocol: Literal["text", "native"] = "text"
    """With "native", the model calls tools as under parallel `ReAct`, and may pass plans to `run_plan`."""
    max_replans: int = 3
    max_tasks: int = 1000
    """The most tasks in one plan."""
    max_each: int = 1000
    """The most items in one `each()`."""
    max_result_chars: int = 8000
    """The most of one result that the joiner is shown. References always get the whole value."""
    examples: Sequence[Example] = field(default=prompts.EXAMPLES, repr=False)
    planner_model: Model | None = None
    joiner_model: Model | None = None
    planner_prompt: str = field(default=prompts.PLANNER, repr=False)
    """The system prompt, before the list of tools."""
    joiner_prompt: str = field(default=prompts.JOINER, repr=False)
    """Follows the results. `{next}` stands for the next free task number."""

    def __post_init__(self) -> None:
        check_settings(self, max_replans=0, max_tasks=1, max_each=1, max_result_chars=1)
        require_choice("protocol", self.protocol, ("text", "native"))

    @cached_property
    def _example_turns(self) -> list[Message]:
        return list(prompts.example_turns(self.examples, self.joiner_prompt))

    async def solve(self, run: Run, question: str) -> Any:
        if self.protocol == "native":
            return await solve_natively(self, run, question)
        # A reply stays open until the end, so that its last bytes need not be waited for or thrown away.
        async with AsyncExitStack() as open_replies:
            return await _Compilation(self, run, question, open_replies).solve()


@lru_cache(maxsize=32)
def _system_message(*texts: str) -> Message:
    """Cached so that runs share it, as it is the largest thing that a waiting run holds."""
    return Message("system", paragraphs(*texts))


@dataclass(slots=True)
class _Round:
    """The outcome of one reply: its tasks, an answer, or a request to plan again."""

    tasks: list[Task] = field(default_factory=list)
    note: str = ""
    """For the joiner, beside the results."""
    answered: bool = False
    answer: Any = None
    wants_planner: bool = False


class _Compilation:
    """The state of one compiler run: its conversation, and the tasks of every round by number."""

    __slots__ = ("_known", "_messages", "_open_replies", "_question", "_run", "_settings", "_tool_names")

    def __init__(self, settings: Compiler, run: Run, question: str, open_replies: AsyncExitStack) -> None:
        self._settings, self._run, self._question, self._open_replies = settings, run, question, open_replies
        self._tool_names = run.tools.names
        self._known: dict[int, Handle] = {}
        self._messages = [
            _system_message(settings.planner_prompt, describe_tools(run.tools), run.instructions),
            *settings._example_turns,
            *earlier_turns(run),
        ]

    async def solve(self) -> Any:
        settings, repeats = self._settings, RepeatWatch("rounds")
        round = await self._plan(self._question)
        for replans in count():
            if round.answered:
                break
            results = paragraphs(
                prompts.report(round.tasks, settings.max_result_chars), round.note, reminder(self._question)
            )
            if reason := self._run.exhausted or repeats.check(round.tasks):
                raise await give_up(reason, self._last_call(results, reason))
            round = await self._join(results, may_replan=replans < settings.max_replans)
            if replans == settings.max_replans and not round.answered:
                raise Exhausted(f"the joiner had no answer after {replans} replans, which is the limit")
            if round.wants_planner:
                round = await self._plan(self._numbered(prompts.REPLAN))
        return round.answer

    async def _plan(self, request: str) -> _Round:
        self._add_user_message(request)
        round, _ = await self._run_reply(
            lambda: PlanParser(self._tool_names), "plan", self._settings.max_tasks
        )
        return round

    async def _join(self, results: str, *, may_replan: bool) -> _Round:
        self._add_user_message(results, self._numbered(self._settings.joiner_prompt))
        new_parser = partial(JoinerParser, self._tool_names, self._run, self._next_number)
        round, parser = await self._run_reply(
            new_parser, "join", self._settings.max_tasks if may_replan else 0
        )
        if parser.answer:
            round.answered, round.answer = True, parser.answer
        round.wants_planner = parser.replans and not (round.answered or round.tasks)
        return round

    async def _last_call(self, results: str, reason: str) -> str:
        self._add_user_message(results, LAST_CALL.format(reason=reason))
        parser = JoinerParser(self._tool_names, None, self._next_number)
        parser.feed(await self._run.ask(self._messages, model=self._settings.joiner_model, purpose="join"))
        parser.close()
        return parser.answer or ""

    async def _run_reply(self, new_parser: Callable[[], P], purpose: str, max_tasks: int) -> tuple[_Round, P]:
        """Ask the model, and run the tasks in its reply as they stream."""
        run, settings, round = self._run, self._settings, _Round()
        model = settings.planner_model if purpose == "plan" else settings.joiner_model
        reply = await self._open_replies.enter_async_context(
            run.stream(self._messages, model=model, purpose=purpose)
        )
        reading = ReplyReading(run, reply, new_parser)
        async with run.plan() as plan:
            finish, round.note = await self._link(reading, plan, max_tasks)
        self._messages.append(Message("assistant", own_words(reading.parser.text)))
        round.tasks = plan.tasks
        # The answer was written before an approver changed a call, so it may no longer be true.
        if finish is not None and all(task.state == "done" and not is_edited(task) for task in round.tasks):
            await self._finish(finish, plan, round)
        return round, reading.parser

    async def _link(self, reading: ReplyReading[P], plan: Plan, max_tasks: int) -> tuple[Finish | None, str]:
        """Add the reply's statements to the plan. Give its `finish`, and a note if it was cut off."""
        # The linker keeps every statement, so it must not last through the wait for the tasks.
        linker = Linker(plan, self._run.tools, self._known, self._question, self._settings.max_each)
        async for statement in reading:
            if len(plan) >= max_tasks and statement.name != "finish":
                if max_tasks:
                    cause = f"a plan may hold {max_tasks:,} tasks, so the rest of this one was not read"
                    plan.reject(statement.name, cause, id=statement.number)
                reading.stop()
            else:
                linker.link(statement)
        cut = reading.salvage(plan, answer=reading.parser.answer)
        linker.close()
        return linker.finish, f"The plan is incomplete: {cut}." if cut else ""

    async def _finish(self, finish: Finish, plan: Plan, round: _Round) -> None:
        try:
            round.answer, round.answered = plan.resolve(finish.value), True
        except LookupError as error:
            async with self._run.plan() as postscript:
                round.tasks.append(postscript.reject("finish", str(error), id=finish.number).task)

    def _add_user_message(self, *texts: str) -> None:
        self._messages.append(Message("user", paragraphs(*texts, self._run.output_request)))

    def _numbered(self, prompt: str) -> str:
        return prompts.numbered(prompt, self._next_number)

    @property
    def _next_number(self) -> int:
        return max(self._known, default=0) + 1
