"""Act, observe, and ask again."""

from collections.abc import Iterator, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import count
from typing import Any, Literal

from fanjoin.dispatch.checks import require_choice, require_instance
from fanjoin.kernel.errors import Rejected
from fanjoin.kernel.models.model import Message, Model
from fanjoin.kernel.records import Task
from fanjoin.kernel.run import Run
from fanjoin.kernel.tasks.plan import Handle, Plan
from fanjoin.kernel.tasks.references import Reference
from fanjoin.planners.language.answers import AnswerSink
from fanjoin.planners.language.stray_calls import tries_to_call
from fanjoin.planners.language.strings import BadSyntax
from fanjoin.planners.react import prompts
from fanjoin.planners.react.history import History, without_native_calls
from fanjoin.planners.react.native import NativeTurn
from fanjoin.planners.react.text import TextTurn
from fanjoin.planners.react.turn import Action, Turn
from fanjoin.planners.toolkit.asking import ask_and_read
from fanjoin.planners.toolkit.last_call import announce_last_call, requests_for_partial, settle_last_call
from fanjoin.planners.toolkit.prompting import EXAMPLES, Example, paragraphs, reminder
from fanjoin.planners.toolkit.reading import ReplyReading, own_words
from fanjoin.planners.toolkit.results import Results
from fanjoin.planners.toolkit.settings import check_settings
from fanjoin.planners.toolkit.stopping import RepeatWatch, give_up
from fanjoin.planners.toolkit.tool_list import describe_tools


@dataclass(frozen=True, kw_only=True)
class ReAct:
    """A planner whose model calls a tool, sees its result, and decides again.

    `ReAct()` is the serial baseline.
    """

    parallel: bool = False
    """Let one turn make several calls, which then run at once."""
    protocol: Literal["native", "text"] = "native"
    """The provider's tool calls, or `Action:` lines for a model that has none."""
    max_tasks: int = 1000
    """The most calls in one turn."""
    max_result_chars: int = 8000
    max_history_chars: int = 100_000
    """The most text kept of this run's turns. Past it, the oldest are left out."""
    examples: Sequence[Example] = field(default=EXAMPLES, repr=False)
    """For the text protocol. Each needs its results and answer."""
    model: Model | None = None
    prompt: str | None = field(default=None, repr=False)
    """The system prompt, before the list of tools."""

    def __post_init__(self) -> None:
        check_settings(self, max_tasks=1, max_result_chars=1, max_history_chars=1)
        require_instance("parallel", self.parallel, bool)
        require_choice("protocol", self.protocol, ("native", "text"))
        _ = self._example_turns  # a faulty example raises now

    @cached_property
    def _example_turns(self) -> tuple[Message, ...]:
        return tuple(prompts.example_turns(self.examples, parallel=self.parallel))

    async def solve(self, run: Run, question: str) -> str:
        # A reply stays open until the end, so that its last bytes need not be waited for or thrown away.
        async with AsyncExitStack() as open_replies:
            answer: str = await Episode(self, run, question, open_replies).solve()
            return answer


class Episode:
    """The state of one ReAct run: its conversation, and the numbering of its tasks.

    The native compiler is a subclass, with one more kind of action.
    """

    _can_plan = False

    def __init__(self, settings: ReAct, run: Run, question: str, open_replies: AsyncExitStack) -> None:
        self._settings, self._run, self._open_replies = settings, run, open_replies
        self._native = settings.protocol == "native"
        self._ids: Iterator[int] = count(1)
        self._results, self._rounds = Results(question), 0
        self._tool_names, self._has_acted = run.tools.names, False
        self._options: dict[str, Any] = {
            "model": settings.model,
            "purpose": "react",
            "tools": run.tools if self._native else (),
            "parallel_tool_calls": settings.parallel,
        }
        self._reminder = "" if self._native else reminder(question)
        question = paragraphs(question, run.output_request)
        opening = [*self._opening(), *run.earlier_turns(native=self._native)]
        self._history = History(opening, question, settings.max_history_chars)

    async def solve(self, first: ReplyReading[Turn] | None = None) -> Any:
        """Give the answer. A `first` turn is taken without asking the model."""
        repeats = RepeatWatch("turns")
        while True:
            reading, first = first or await self._next_turn(), None
            with self._run.keep_model_call(tentatively=True) as set_needed:
                async with self._run.plan() as plan:
                    note = await self._add_actions(reading, plan)
                    set_needed(not self._may_finish())
            if answers := self._conclude(reading, plan, note):
                return answers[0]
            if reason := self._run.exhausted or repeats.check(plan.tasks):
                raise await give_up(reason, self._last_call(reason))
            self._rounds += 1

    async def _next_turn(self) -> ReplyReading[Turn]:
        may_be_last = self._rounds or not self._can_plan
        return await self._ask(announce_last_call(self._run) if may_be_last else "", streamed=True)

    def _may_finish(self) -> bool:
        """Whether the turn's calls may give the answer, with no further model call."""
        return False

    def _conclude(self, reading: ReplyReading[Turn], plan: Plan, note: str) -> list[Any]:
        """Give the turn's answer, in a list as it may be any value. A turn without one joins the history."""
        if len(plan):
            self._observe(reading, plan.tasks, note)
        elif answer := self._answer(reading):
            reply, is_text = reading.parser.text, not self._native
            return [settle_last_call(self._run, reply, answer, rounds=self._rounds, is_text=is_text)]
        else:
            self._run.answer_reset()
            stray = prompts.STRAY_NATIVE if self._native else prompts.STRAY_TEXT
            nudge = Message("user", stray if reading.parser.answer else prompts.NUDGE)
            said = Message("assistant", own_words(reading.parser.text), opaque=reading.reply.opaque)
            self._history.add([said, nudge])
        return []

    async def _add_actions(self, reading: ReplyReading[Turn], plan: Plan) -> str:
        """Add a turn's actions to its plan as they come. Gives a note if the reply ended early."""
        earlier: list[Reference] = []
        async for action in reading:
            if len(plan) >= self._settings.max_tasks and action.is_task:
                action = replace(action, fault=f"a turn may make {self._settings.max_tasks:,} calls")
                reading.stop()
            if reading.broken and not action.fault:
                # The action ended only because the reply broke off, so it may be incomplete.
                action = replace(action, fault="cut off: the reply ended inside the call")
            after = [plan.ended(*earlier)] if earlier else []
            handle = self._add(action, plan, after)
            # The model was asked for one call. If it makes more, run them in order.
            if handle is not None and not self._settings.parallel:
                earlier = [*after, handle]
        cut = reading.salvage(plan, answer=None if len(plan) else self._answer(reading))
        return f"Your turn is incomplete: {cut}." if cut else ""

    def _observe(self, reading: ReplyReading[Turn], tasks: list[Task], note: str) -> None:
        self._has_acted = True
        turn, ending = reading.parser, paragraphs(note, self._reminder)
        bare = [*turn.messages(self._observations(tasks, 0), ()), Message("user", ending)]
        texts = self._observations(tasks, self._history.room_beside(bare))
        texts[-1] = paragraphs(texts[-1], ending)
        said, *results = turn.messages(texts, reading.reply.opaque)
        if self._native:
            results = [
                replace(each, is_error=True) if has_failed else each
                for each, has_failed in zip(results, self._failures(tasks), strict=True)
            ]
        self._history.add([said, *results])

    def _failures(self, tasks: list[Task]) -> list[bool]:
        """Whether each call of the turn has failed."""
        return [task.state != "done" for task in tasks]

    def _observations(self, tasks: list[Task], room: int) -> list[str]:
        """What each call of the turn is answered with."""
        each = self._settings.max_result_chars
        texts = self._results.show(tasks, each=each, total=room, quoted=not self._native)
        return [text or '""' for text in texts]

    def _answer(self, reading: ReplyReading[Turn]) -> str:
        """The text of a turn that has no action, unless that was meant as one."""
        turn = reading.parser
        is_call = reading.reply.recorded_format != 1 and tries_to_call(
            turn.text,
            self._tool_names,
            in_lists=not self._has_acted,
            as_json=not self._run.output_request,
            answer=turn.answer,
        )
        return "" if is_call else turn.answer

    async def _last_call(self, reason: str) -> str:
        for request in requests_for_partial(self._run, reason):
            reading = await self._ask(request, streamed=False)
            if await anext(reading, None) is None and (answer := self._answer(reading)):
                return answer
        return ""

    async def _ask(self, last_request: str, *, streamed: bool) -> ReplyReading[Turn]:
        """With a `last_request`, which asks for the answer, no tools are offered."""
        sink, messages, options = self._run if streamed else None, self._history.messages, self._options
        if last_request:
            messages = without_native_calls([*messages, Message("user", last_request)], self._results)
            options = options | {"tools": (), "pieces_of": ()}
        return await ask_and_read(
            self._run,
            self._open_replies,
            messages,
            lambda _: self._new_turn(sink),
            results=self._results,
            **options,
        )

    def _add(self, action: Action, plan: Plan, after: list[Reference]) -> Handle | None:
        try:
            if action.fault:
                raise Rejected(action.fault)
            args = action.arguments.by_name(self._run.tools.find(action.name))
        except (Rejected, BadSyntax) as error:
            return plan.reject(action.name, str(error), id=next(self._ids))
        return plan.add(action.name, args, after=after, id=next(self._ids))

    def _new_turn(self, sink: AnswerSink | None) -> Turn:
        if self._native:
            return NativeTurn(sink)
        return TextTurn([tool.name for tool in self._run.tools], sink, several=self._settings.parallel)

    def _opening(self) -> list[Message]:
        settings, run = self._settings, self._run
        if self._native:
            prompt = settings.prompt or (prompts.NATIVE_PARALLEL if settings.parallel else prompts.NATIVE)
            return [Message("system", paragraphs(prompt, run.instructions))]
        prompt = settings.prompt or (prompts.TEXT_PARALLEL if settings.parallel else prompts.TEXT)
        system = Message("system", paragraphs(prompt, describe_tools(run.tools), run.instructions))
        return [system, *settings._example_turns]
