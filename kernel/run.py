"""`Run`, through which alone a planner reaches models, tools and other planners, and `ToolContext`."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from contextlib import AbstractContextManager, asynccontextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Generic, Protocol, TypeVar

from fanjoin.dispatch.checks import require_instance
from fanjoin.dispatch.concurrency import Nursery
from fanjoin.kernel.budget import Budget, caps
from fanjoin.kernel.callbacks import awaited, name_of
from fanjoin.kernel.conversation.reading import History, read_messages
from fanjoin.kernel.conversation.showing import earlier_turns
from fanjoin.kernel.errors import Exhausted, RunError
from fanjoin.kernel.executor import Executor
from fanjoin.kernel.journal.entries import StepEntry
from fanjoin.kernel.ledger import KeptCall, Ledger
from fanjoin.kernel.model_calls.ask import ModelClient, Prompt, messages_of
from fanjoin.kernel.model_calls.reply import Reply
from fanjoin.kernel.models.model import Message, Model, Request, require_model
from fanjoin.kernel.models.output import output_type
from fanjoin.kernel.nesting import Branches, answer_of, within_deadline
from fanjoin.kernel.records import ModelCall, Step, Task
from fanjoin.kernel.scope import SOLVE, STEP, Scope
from fanjoin.kernel.tasks.plan import Plan
from fanjoin.kernel.tasks.round import Round
from fanjoin.kernel.tools.parameters import ContextParameter
from fanjoin.kernel.tools.tool import Toolbox, ToolLike
from fanjoin.kernel.values.convert import digest, to_json, to_text

T = TypeVar("T")
Item = TypeVar("Item")

MAX_PLANNER_DEPTH = 32


class Run:
    """A planner's view of a run. Limits, budgets and events are applied here, so every planner gets them."""

    __slots__ = ("_executor", "_scope")

    def __init__(self, _scope: Scope, _executor: Executor) -> None:
        self._scope, self._executor = _scope, _executor

    @property
    def run_id(self) -> str:
        return self._scope.services.recorder.run_id

    @property
    def path(self) -> str:
        return self._scope.path

    @property
    def tools(self) -> Toolbox:
        return self._scope.tools

    @property
    def instructions(self) -> str:
        return self._scope.instructions

    @property
    def history(self) -> list[Message]:
        return list(self._scope.history)

    @property
    def context(self) -> Any:
        return self._scope.services.context

    @property
    def output(self) -> Any:
        """The type that this planner's answer will be validated into, if any."""
        return self._scope.output

    @property
    def output_request(self) -> str:
        """What to tell a model so that its answer fits `output`. Empty if any text will do."""
        return "" if self.output is None else output_type(self.output).request

    @property
    def tasks(self) -> list[Task]:
        """The tasks planned through this `Run` and its children, in plan order."""
        return self._scope.services.recorder.tasks_under(self._scope.position)

    @property
    def model_calls(self) -> list[ModelCall]:
        """The model calls made through this `Run` and its children."""
        return [
            call
            for call in self._scope.services.recorder.model_calls
            if call.path.startswith(f"{self.path}/")
        ]

    @property
    def exhausted(self) -> str | None:
        """Why the budget has refused a call, if it has. An answer given after that is only `partial`."""
        return self._scope.ledger.exhausted

    def keep_model_call(self, *, tentatively: bool = False) -> AbstractContextManager[Callable[[bool], None]]:
        """Within this block, tools and nested planners must leave a model call, to read their results.

        Args:
            tentatively: It is not yet known whether one is needed, so whoever wants the last call waits until
                the function that the block gives is told whether it is. Await no task before that.
        """
        return KeptCall(self._scope.ledger, tentatively=tentatively)

    def mark_last_call(self, *, is_partial: bool = True) -> bool:
        """If the next model call is the budget's last, make this planner `exhausted`, and give `True`.

        Then no tool starts, and the answer is only `partial`. `is_partial=False` takes that back, for an
        answer that has proved to be whole. Neither a budget's first call nor a replayed one is marked.
        """
        ledger = self._scope.ledger
        if is_partial and not (ledger.is_at_last_model_call and self._scope.services.control.is_live):
            return False
        ledger.mark_partial(is_partial)
        return is_partial

    def earlier_turns(self, *, native: bool = False) -> list[Message]:
        """The `history` as a model should be sent it, with the calls of each turn written out.

        Args:
            native: The request will offer this run's tools, so the history's native calls can stay native.
        """
        return earlier_turns(self._scope.history, self.tools, native=native and bool(self.tools.names))

    async def ask(
        self,
        prompt: Prompt,
        *,
        output: Any = None,
        model: Model | None = None,
        purpose: str = "ask",
        temperature: float | None = None,
    ) -> Any:
        """Give the reply's text, or an `output` made from it.

        Text is sent after the run's instructions and `earlier_turns`. A list of messages is sent as it is.

        Raises:
            Exhausted: The budget refused the call, or the reply was cut off.
            ModelError: The provider failed.
            InvalidOutput: The reply did not fit `output`, even after repairs.
        """
        request = Request(messages=messages_of(prompt, self._scope), purpose=purpose, temperature=temperature)
        return await self._client(model).ask(request, output)

    @asynccontextmanager
    async def stream(
        self,
        prompt: Prompt,
        *,
        model: Model | None = None,
        purpose: str = "ask",
        tools: Iterable[ToolLike] = (),
        parallel_tool_calls: bool = True,
        pieces_of: Iterable[str] = (),
        temperature: float | None = None,
    ) -> AsyncIterator[Reply]:
        """Give a reply's parts as they come, offering `tools` for native calls. Leaving abandons it.

        Args:
            pieces_of: The names of the tools whose calls also come early, as `CallPiece`s.
        """
        if isinstance(pieces_of, str):
            raise TypeError("pieces_of must be a list of names")
        request = Request(
            messages=messages_of(prompt, self._scope),
            purpose=purpose,
            tools=tuple(Toolbox(tools)),
            parallel_tool_calls=parallel_tool_calls,
            pieces_of=tuple(pieces_of),
            temperature=temperature,
        )
        async with self._client(model).stream(request) as reply:
            yield reply

    async def call(self, tool: str | ToolLike, args: Mapping[str, Any] | None = None) -> Any:
        """Run a plan of one task. Give its value, or raise `TaskFailed`."""
        async with self.plan() as plan:
            handle = plan.add(tool, args)
        return await handle

    @asynccontextmanager
    async def plan(self) -> AsyncIterator[Plan]:
        """Open the fetching unit. A clean exit releases the writes and waits for every task to end."""
        async with self._scope.waiting(), Round(self._scope, self._executor.new_task) as round:
            yield Plan(round)

    async def solve(
        self,
        planner: "Planner",
        question: str,
        *,
        name: str | None = None,
        tools: Iterable[ToolLike] | None = None,
        model: Model | None = None,
        instructions: str | None = None,
        history: History | None = None,
        output: Any = None,
        budget: Budget | None = None,
        temperature: float | None = None,
        logprobs: bool = False,
        stream_answer: bool = False,
    ) -> Any:
        """Give a nested planner's answer. It inherits all but `output`; its `budget` is a cap within ours.

        Args:
            name: Stands for the planner in journals. By default it is the name of its class or function.
            stream_answer: Stream its answer as the next part of this planner's.
        """
        scope = self._scope
        require_planner(planner)
        if scope.depth >= MAX_PLANNER_DEPTH:
            raise Exhausted(f"planners are nested more than {MAX_PLANNER_DEPTH} deep")
        if output is not None:
            output_type(output)  # a type that cannot work should cost no model call
        ledger, position = Ledger(caps(budget), scope.ledger), scope.next_position()
        settings: dict[str, Any] = {
            "depth": scope.depth + 1,
            "ledger": ledger,
            "deadlines": scope.deadlines if ledger.seconds is None else (*scope.deadlines, ledger.deadline),
            "model": _checked(model) or scope.model,
            "tools": scope.tools if tools is None else self._executor.toolbox(Toolbox(tools)),
            "instructions": scope.instructions if instructions is None else instructions,
            "history": scope.history if history is None else read_messages(history),
            "output": output,
            "temperature": scope.temperature if temperature is None else temperature,
            "logprobs": logprobs or scope.logprobs,
        }
        if history is not None:
            scope.services.attachments.add_from(settings["history"])
        async with scope.waiting():
            label = name or name_of(planner)
            path = await scope.find_path(scope.nested(SOLVE, label, [question]), [label, question])
            child = scope.child(path, position, nursery=Nursery(scope.nursery), **settings)
            work = partial(run_planner, child, self._executor, planner, question)
            solving = within_deadline(child, self._executor, work)
            is_streamed = stream_answer and scope.answer_start is not None
            return await (_streamed(scope, child, solving) if is_streamed else solving)

    async def map(
        self,
        fn: Callable[["Run", Item], Awaitable[T]],
        items: Iterable[Item],
        *,
        name: str | None = None,
        record: bool = False,
    ) -> list[T]:
        """Run `fn(run, item)` for all items at once. Results are in order; an error cancels the rest.

        Args:
            name: Stands for `fn` in journals. By default it is the function's own name.
            record: Store each result, as `step` does, so that a resumed run does not execute `fn` for it.
        """
        async with self._scope.waiting(), self._branches(fn, items, name, record) as branches:
            return await branches.results()

    @asynccontextmanager
    async def as_completed(
        self, fn: Callable[["Run", Item], Awaitable[T]], items: Iterable[Item], *, name: str | None = None
    ) -> AsyncIterator[AsyncIterator[tuple[int, T | Exception]]]:
        """Like `map`, giving each index with its value or exception as it ends. Leaving cancels the rest."""
        async with self._scope.waiting(), self._branches(fn, items, name, False) as branches:
            yield branches

    async def step(self, name: str, fn: Callable[[], T | Awaitable[T]]) -> T:
        """Give `fn()`, or on a replay what it gave. Use it for the clock, random numbers and the like."""
        scope, services = self._scope, self._scope.services
        path = scope.path_for(STEP, name)

        async def work() -> StepEntry:
            await services.control.wait_until_live(is_harmless=True)
            with services.idle.working():
                return StepEntry(path=path, name=name, value=await awaited(fn()))

        entry: StepEntry = await self._executor.recorded(scope, path, StepEntry, work)
        services.recorder.steps.append(
            Step(path=path, name=name, value=to_json(entry.value), ended=entry.time)
        )
        value: T = entry.value
        return value

    def note(self, **details: Any) -> None:
        """Add to `result.details`, under this run's path."""
        notes = self._scope.services.recorder.details.setdefault(self.path, {})
        notes |= {name: to_json(value) for name, value in details.items()}

    def keep(self, partial: Any) -> None:
        """Make this the `partial`, if the planner ends without an answer, even by its deadline."""
        self._scope.partial = partial

    def answer_delta(self, text: str) -> None:
        """Stream the next piece of the answer. A nested planner's is muted without `stream_answer`."""
        if self._scope.answer_start is not None:
            self._scope.services.recorder.extend_answer(text)

    def answer_reset(self) -> None:
        """Withdraw what this planner has streamed so far."""
        if self._scope.answer_start is not None:
            self._scope.services.recorder.replace_answer("", start=self._scope.answer_start)

    def _client(self, model: Model | None) -> ModelClient:
        return ModelClient(self._scope, self._executor.new_reply, _checked(model))

    def _branches(
        self, fn: Callable[["Run", Item], Awaitable[T]], items: Iterable[Item], name: str | None, record: bool
    ) -> Branches[T]:
        def branch(scope: Scope, item: Item) -> Awaitable[T]:
            return fn(Run(scope, self._executor), item)

        return Branches(self._scope, self._executor, branch, items, name=name or name_of(fn), record=record)


class Strategy(Protocol):
    """A planner that is an object."""

    async def solve(self, run: Run, question: str, /) -> Any: ...


Planner = Strategy | Callable[[Run, str], Awaitable[Any]]
"""Returns the answer, or raises `Exhausted`."""


@dataclass(frozen=True)
class ToolContext(ContextParameter, Generic[T]):
    """A tool's view of its run. A parameter of this type is hidden from the model, and filled in."""

    context: T
    """The object that the caller passed as `context`."""
    run: Run
    """For calling models, tools and planners within this run's limits and budget."""
    path: str
    idempotency_key: str
    """The same whenever this call is made under this `run_id`, and different for every other call."""
    _report: Callable[[str], None] | None = field(default=None, repr=False, compare=False, kw_only=True)

    async def progress(self, text: str) -> None:
        """Tell the readers of `kernel.stream` how the work is going. No journal or model gets it."""
        require_instance("progress", text, str)
        if self._report is not None:
            self._report(text)
        await asyncio.sleep(0)  # a tool that computes between reports would give its readers no turn


def tool_context(scope: Scope, executor: Executor, task: Task) -> ToolContext[Any]:
    recorder = scope.services.recorder
    key, report = digest([recorder.run_id, task.path]), partial(recorder.task_progressed, task)
    return ToolContext(scope.services.context, Run(scope, executor), task.path, key, _report=report)


async def run_planner(scope: Scope, executor: Executor, planner: Planner, question: str) -> Any:
    solve: Any = getattr(planner, "solve", planner)
    return await answer_of(scope, executor, partial(solve, Run(scope, executor)), question)


async def _streamed(outer: Scope, scope: Scope, solving: Awaitable[Any]) -> Any:
    """What a nested planner has streamed ends up as its answer, or is withdrawn if it has none."""
    recorder, start = scope.services.recorder, len(scope.services.recorder.answer)
    # The outer planner hands over the stream, so that two nested ones at once cannot mix their words.
    outer_start, outer.answer_start, scope.answer_start = outer.answer_start, None, start
    try:
        answer = await solving
    except BaseException as error:
        if isinstance(error, RunError) and error.partial is None:
            error.partial = recorder.answer[start:] or None
        if (
            not outer.nursery.stopping
        ):  # or the outer planner is ending too, and this is part of its `partial`
            recorder.replace_answer("", start=start)
        raise
    finally:
        outer.answer_start = outer_start
    recorder.replace_answer(to_text(answer), start=start)
    return answer


def require_planner(planner: object) -> None:
    if isinstance(planner, type):
        raise TypeError(f"planner must be an instance: write {planner.__name__}(), with the parentheses")
    if not callable(getattr(planner, "solve", planner)):
        raise TypeError(
            "planner must have `async solve(run, question)`, or be an async function of that shape"
        )


def _checked(model: Model | None) -> Model | None:
    if model is not None:
        require_model("model", model)
    return model
