"""Plan, run, join, and replan if need be."""

from collections.abc import Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, partial
from itertools import count
from typing import Any, Literal

from fanjoin.dispatch.checks import require_choice
from fanjoin.kernel.errors import Exhausted
from fanjoin.kernel.model_calls.reply import Reply
from fanjoin.kernel.models.model import Message, Model
from fanjoin.kernel.records import Task
from fanjoin.kernel.run import Run
from fanjoin.kernel.tasks.plan import Plan
from fanjoin.planners.compiler import prompts
from fanjoin.planners.compiler.native import solve_natively
from fanjoin.planners.compiler.opening import Opening, WrittenReply, check_opening, opening_plan
from fanjoin.planners.compiler.reply_parser import JoinerParser, ReplyParser
from fanjoin.planners.compiler.written_plan import WrittenPlan
from fanjoin.planners.language.call_parser import CallParser
from fanjoin.planners.language.linker import Finish, Lines
from fanjoin.planners.language.statements import Statement
from fanjoin.planners.language.stray_calls import STRAY_CALL, tries_to_call
from fanjoin.planners.toolkit.asking import ask_and_read
from fanjoin.planners.toolkit.last_call import announce_last_call, requests_for_partial, settle_last_call
from fanjoin.planners.toolkit.prompting import EXAMPLES, Example, paragraphs, reminder
from fanjoin.planners.toolkit.reading import ReplyReading, own_words
from fanjoin.planners.toolkit.results import Results
from fanjoin.planners.toolkit.settings import check_settings
from fanjoin.planners.toolkit.stopping import LAST_CALL, RepeatWatch, give_up
from fanjoin.planners.toolkit.tool_list import describe_tools


@dataclass(frozen=True, kw_only=True)
class Compiler:
    """The LLMCompiler strategy.

    A planner streams tasks, each starts once its inputs exist, and a joiner answers or replans.
    """

    protocol: Literal["text", "native"] = "text"
    """With "native", the model calls tools as under parallel `ReAct`, and may pass plans to `run_plan`."""
    opening: Opening | None = None
    """A plan to run before the model is asked. `opening(question, context)` may give one, or `None`."""
    max_replans: int = 3
    max_tasks: int = 1000
    """The most tasks in one plan."""
    max_each: int = 1000
    """The most calls that one comprehension or `each()` makes of a tool."""
    max_result_chars: int = 8000
    """The most of one result that the joiner is shown. References always get the whole value."""
    examples: Sequence[Example] = field(default=EXAMPLES, repr=False)
    planner_model: Model | None = None
    joiner_model: Model | None = None
    planner_prompt: str = field(default=prompts.PLANNER, repr=False)
    """The system prompt, before the list of tools."""
    joiner_prompt: str = field(default=prompts.JOINER, repr=False)
    """Follows the results. `{next}` stands for the next free task number."""

    def __post_init__(self) -> None:
        check_settings(self, max_replans=0, max_tasks=1, max_each=1, max_result_chars=1)
        require_choice("protocol", self.protocol, ("text", "native"))
        check_opening(self.opening)

    @cached_property
    def _example_turns(self) -> list[Message]:
        return prompts.example_turns(self.examples, self.joiner_prompt)

    async def solve(self, run: Run, question: str) -> Any:
        opening = await opening_plan(self.opening, run, question) if self.opening else None
        if self.protocol == "native":
            return await solve_natively(self, run, question, opening)
        # A reply stays open until the end, so that its last bytes need not be waited for or thrown away.
        async with AsyncExitStack() as open_replies:
            return await _Compilation(self, run, question, open_replies).solve(opening)


@lru_cache(maxsize=32)
def _system_message(*texts: str) -> Message:
    """Cached so that runs share it, as it is the largest thing that a waiting run holds."""
    return Message("system", paragraphs(*texts))


def _is_finish(found: object) -> bool:
    return isinstance(found, Statement) and found.name == "finish"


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
    """The state of one compiler run: its conversation, and the lines of every round."""

    __slots__ = (
        "_known",
        "_messages",
        "_open_replies",
        "_question",
        "_results",
        "_rounds",
        "_run",
        "_settings",
    )

    def __init__(self, settings: Compiler, run: Run, question: str, open_replies: AsyncExitStack) -> None:
        self._settings, self._run, self._question, self._open_replies = settings, run, question, open_replies
        self._known: Lines = {}
        self._rounds = 0
        self._results = Results(question)
        self._messages = [
            _system_message(settings.planner_prompt, describe_tools(run.tools), run.instructions),
            *settings._example_turns,
            *run.earlier_turns(),
        ]

    async def solve(self, opening: str | None) -> Any:
        settings, repeats = self._settings, RepeatWatch("rounds")
        round = await (self._run_opening(opening) if opening else self._run_reply("plan", self._question))
        for replans in count(-1 if opening else 0):  # the model's own first plan is no replan
            if round.answered:
                break
            results = paragraphs(self._report(round), reminder(self._question))
            if reason := self._run.exhausted or repeats.check(round.tasks):
                raise await give_up(reason, self._last_call(results, reason))
            may_plan = replans < settings.max_replans
            self._rounds += 1
            request = self._request(round, may_plan)
            round = await self._run_reply("join", results, request, may_plan=may_plan)
            if not (may_plan or round.answered):
                raise Exhausted(f"the joiner had no answer after {replans} replans, which is the limit")
            if round.wants_planner:
                round = await self._run_reply("plan", self._numbered(prompts.REPLAN))
        return round.answer

    def _report(self, round: _Round) -> str:
        if not round.tasks:
            return round.note or prompts.NO_TASKS
        each = self._settings.max_result_chars
        total = max(prompts.MAX_REPORT_CHARS, each)
        texts = self._results.show(round.tasks, each=each, total=total, quoted=True, sliceable=True)
        return paragraphs(prompts.report(prompts.result_lines(round.tasks, texts)), round.note)

    def _request(self, round: _Round, may_plan: bool) -> str:
        """What follows the results. If all went well that is nothing, as each token delays the answer."""
        if self._settings.joiner_prompt:
            return self._numbered(self._settings.joiner_prompt)
        if not round.note and {task.state for task in round.tasks} == {"done"}:
            return ""
        return (
            self._numbered(prompts.AFTER_FAULTS) if may_plan else LAST_CALL.format(reason=prompts.NO_REPLANS)
        )

    async def _last_call(self, results: str, reason: str) -> str:
        for request in requests_for_partial(self._run, reason):
            reading = await self._ask("join", results, request, is_streamed=False)
            if (
                await anext(reading, None) is None
                and not reading.broken
                and (answer := self._answer(reading))
            ):
                return answer
            self._messages.pop()
        return ""

    async def _run_reply(self, purpose: str, *texts: str, may_plan: bool = True) -> _Round:
        """Ask the model, and run the tasks in its reply as they stream."""
        last = announce_last_call(self._run) if self._rounds else ""
        return await self._run_plan(await self._ask(purpose, *texts, last), purpose, may_plan=may_plan)

    async def _run_opening(self, text: str) -> _Round:
        self._messages.append(Message("user", paragraphs(self._question, self._run.output_request)))
        reading = ReplyReading(self._run, WrittenReply(text), partial(self._new_parser, True, self._run))
        return await self._run_plan(reading, "plan")

    async def _run_plan(
        self, reading: ReplyReading[CallParser], purpose: str, *, may_plan: bool = True
    ) -> _Round:
        round = _Round()
        if self._run.exhausted and any(map(_is_finish, await reading.read_ahead())):
            self._run.mark_last_call(is_partial=False)  # this plan needs no further model call
        with self._run.keep_model_call(tentatively=True) as set_needed:
            async with self._run.plan() as plan:
                max_tasks = self._settings.max_tasks if may_plan else 0
                finish, round.note = await self._link(reading, plan, max_tasks)
                set_needed(finish is None)
        parser, round.tasks = reading.parser, plan.tasks
        self._messages.append(Message("assistant", own_words(parser.text), opaque=reading.reply.opaque))
        if finish is not None and finish.stands(round.tasks):
            await self._finish(finish, plan, round)
        elif answer := self._answer(reading):
            rounds = self._rounds if may_plan else 0  # then the budget has taken nothing from it
            answer = settle_last_call(self._run, parser.text, answer, rounds=rounds, is_text=True)
            round.answered, round.answer = bool(answer), answer
        elif parser.answer:
            round.note = STRAY_CALL
        if not round.answered:
            self._run.answer_reset()
            round.wants_planner = purpose == "join" and parser.replans and not round.tasks
        return round

    async def _ask(self, purpose: str, *texts: str, is_streamed: bool = True) -> ReplyReading[CallParser]:
        self._messages.append(Message("user", paragraphs(*texts, self._run.output_request)))
        return await ask_and_read(
            self._run,
            self._open_replies,
            self._messages,
            partial(self._new_parser, purpose == "plan", self._run if is_streamed else None),
            results=self._results,
            model=self._settings.planner_model if purpose == "plan" else self._settings.joiner_model,
            purpose=purpose,
        )

    def _new_parser(self, is_planner: bool, sink: Run | None, reply: Reply) -> CallParser:
        names = self._run.tools.names
        if reply.recorded_format == 1:
            return CallParser(names) if is_planner else JoinerParser(names, sink, self._next_number)
        return ReplyParser(names, sink, self._next_number, self._known, is_planner=is_planner)

    async def _link(
        self, reading: ReplyReading[CallParser], plan: Plan, max_tasks: int
    ) -> tuple[Finish | None, str]:
        """Add the reply's statements to the plan. Give its `finish`, and a note if it was cut off."""
        written = WrittenPlan(self._run, plan, self._known, self._question, self._settings.max_each)
        async for found in reading:
            if len(plan) >= max_tasks and isinstance(found, Statement) and found.name != "finish":
                if max_tasks:
                    cause = f"a plan may hold {max_tasks:,} tasks, so the rest of this one was not read"
                    plan.reject(found.name, cause, id=found.number)
                reading.stop()
            elif not written.take(found):
                reading.stop()
        answer = reading.parser.answer
        # A planner that was cut off before its first word may yet be asked again.
        cut = reading.salvage(plan, answer=answer if self._known else answer or None)
        cut = written.close(reading.parser) or cut
        return written.finish, f"The plan is incomplete: {cut}." if cut else ""

    async def _finish(self, finish: Finish, plan: Plan, round: _Round) -> None:
        try:
            round.answer, round.answered = plan.resolve(finish.value), True
        except LookupError as error:
            async with self._run.plan() as postscript:
                round.tasks.append(postscript.reject("finish", str(error), id=finish.number).task)

    def _answer(self, reading: ReplyReading[CallParser]) -> str | None:
        """The text of a reply that is no plan, unless it was meant as one."""
        parser, is_old = reading.parser, reading.reply.recorded_format == 1
        names = self._run.tools.names
        if is_old or not parser.answer:
            return parser.answer
        as_json = not self._run.output_request
        is_call = tries_to_call(
            parser.text, names, in_lists=not self._known, as_json=as_json, answer=parser.answer
        )
        return None if is_call else parser.answer

    def _numbered(self, prompt: str) -> str:
        return prompts.numbered(prompt, self._next_number)

    @property
    def _next_number(self) -> int:
        return max([each for each in self._known if type(each) is int], default=0) + 1
