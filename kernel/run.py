"""The one door. A planner reaches models, tools and other planners only through `Run`."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import Any, Protocol, TypeVar

from fanjoin.kernel.budget import Budget, Ledger, caps
from fanjoin.kernel.errors import Exhausted
from fanjoin.kernel.journal.entries import StepEntry
from fanjoin.kernel.model_calls.reply import Reply, open_reply
from fanjoin.kernel.models.model import Message, Model, Request, read_messages, require_model
from fanjoin.kernel.models.output import output_type, without_thinking
from fanjoin.kernel.nesting import Branches, name_of
from fanjoin.kernel.pausing.idle import awaited
from fanjoin.kernel.records import ModelCall, Step, Task
from fanjoin.kernel.scope import Scope
from fanjoin.kernel.solving import solve_in
from fanjoin.kernel.tasks.plan import Plan
from fanjoin.kernel.tasks.round import Round
from fanjoin.kernel.tools.tool import Toolbox, ToolLike
from fanjoin.kernel.trace.recorder import ROOT
from fanjoin.kernel.values.convert import to_json

T = TypeVar("T")
Item = TypeVar("Item")

MAX_PLANNER_DEPTH = 32


class Strategy(Protocol):
    async def solve(self, run: "Run", question: str, /) -> Any: ...


Planner = Strategy | Callable[["Run", str], Awaitable[Any]]
"""Returns the answer, or raises `Exhausted`."""

Prompt = str | Sequence[Message]


class Run:
    """A planner's view of a run. Limits, budgets and events are applied here, so every planner gets them."""

    __slots__ = ("_scope",)

    def __init__(self, scope: Scope) -> None:
        self._scope = scope

    @property
    def run_id(self) -> str:
        return self._scope.shared.recorder.run_id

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
        return self._scope.shared.context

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
        return self._scope.shared.recorder.tasks_under(self._scope.position)

    @property
    def model_calls(self) -> list[ModelCall]:
        """The model calls made through this `Run` and its children."""
        return [
            call for call in self._scope.shared.recorder.model_calls if call.path.startswith(f"{self.path}/")
        ]

    @property
    def exhausted(self) -> str | None:
        """Why the budget has refused a call, if it has. An answer given after that is only `partial`."""
        return self._scope.ledger.exhausted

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

        Text is sent after the run's instructions and history. A list of messages is sent as it is.

        Raises:
            Exhausted: The budget refused the call, or the reply was cut off.
            ModelError: The provider failed.
            InvalidOutput: The reply did not fit `output`, even after repairs.
        """
        messages = self._messages(prompt)
        if output is not None and (request := output_type(output).request):
            messages = _with_request(messages, request)
        text = await self._text(messages, model, purpose, temperature, output)
        return (
            text
            if output is None
            else await self._read(output, text, messages, model, f"the {purpose!r} reply")
        )

    @asynccontextmanager
    async def stream(
        self,
        prompt: Prompt,
        *,
        model: Model | None = None,
        purpose: str = "ask",
        tools: Iterable[ToolLike] = (),
        parallel_tool_calls: bool = True,
        temperature: float | None = None,
    ) -> AsyncIterator[Reply]:
        """Give a reply's parts as they come, offering `tools` for native calls. Leaving abandons it."""
        request = Request(
            messages=self._messages(prompt),
            purpose=purpose,
            tools=tuple(Toolbox(tools)),
            parallel_tool_calls=parallel_tool_calls,
            temperature=self._scope.temperature if temperature is None else temperature,
            logprobs=self._scope.logprobs,
        )
        async with (
            self._scope.waiting(),
            open_reply(self._scope, _checked(model), request, streamed=True) as reply,
        ):
            yield reply

    async def call(self, tool: str | ToolLike, args: Mapping[str, Any] | None = None) -> Any:
        """Run a plan of one task. Give its value, or raise `TaskFailed`."""
        async with self.plan() as plan:
            handle = plan.add(tool, args)
        return await handle

    @asynccontextmanager
    async def plan(self) -> AsyncIterator[Plan]:
        """Open the fetching unit. A clean exit releases the writes and waits for every task to end."""
        async with self._scope.waiting(), Round(self._scope) as round:
            yield Plan(round)

    async def solve(
        self,
        planner: Planner,
        question: str,
        *,
        name: str | None = None,
        tools: Iterable[ToolLike] | None = None,
        model: Model | None = None,
        instructions: str | None = None,
        history: Iterable[Message] | None = None,
        output: Any = None,
        budget: Budget | None = None,
        temperature: float | None = None,
        logprobs: bool = False,
    ) -> Any:
        """Give a nested planner's answer. It inherits all but `output`; its `budget` is a cap within ours."""
        scope = self._scope
        require_planner(planner)
        if scope.depth >= MAX_PLANNER_DEPTH:
            raise Exhausted(f"planners are nested more than {MAX_PLANNER_DEPTH} deep")
        child = scope.child(
            scope.path_for("solve", [name or name_of(planner), question]),
            scope.next_position(),
            depth=scope.depth + 1,
            ledger=Ledger(caps(budget), scope.ledger),
            model=_checked(model) or scope.model,
            tools=scope.tools if tools is None else Toolbox(tools),
            instructions=scope.instructions if instructions is None else instructions,
            history=scope.history if history is None else read_messages(history),
            output=output,
            temperature=scope.temperature if temperature is None else temperature,
            logprobs=logprobs or scope.logprobs,
        )
        async with scope.waiting():
            return await solve_in(child, planner, question)

    async def map(
        self,
        fn: Callable[["Run", Item], Awaitable[T]],
        items: Iterable[Item],
        *,
        name: str | None = None,
        record: bool = False,
    ) -> list[T]:
        """Run `fn(run, item)` for all items at once. Results are in order; an error cancels the rest.

        With `record`, a replay gets each result, as from `step`, and does not execute `fn` for it again.
        """
        async with self._scope.waiting(), Branches(self._scope, fn, items, name, record=record) as branches:
            return await branches.results()

    @asynccontextmanager
    async def as_completed(
        self, fn: Callable[["Run", Item], Awaitable[T]], items: Iterable[Item], *, name: str | None = None
    ) -> AsyncIterator[AsyncIterator[tuple[int, T | Exception]]]:
        """Like `map`, giving each index with its value or exception as it ends. Leaving cancels the rest."""
        async with self._scope.waiting(), Branches(self._scope, fn, items, name) as branches:
            yield branches

    async def step(self, name: str, fn: Callable[[], T | Awaitable[T]]) -> T:
        """Give `fn()`, or on a replay what it gave. Use it for the clock, random numbers and the like."""
        scope, shared = self._scope, self._scope.shared
        path = scope.path_for("step", name)
        value: T
        if shared.replay and (record := shared.replay.claim(path)) and isinstance(record.last, StepEntry):
            await shared.replay.turn(scope, record.last, record.order)
            value, ended = shared.replay.value(record.last.value), record.last.time
        else:
            await shared.sitting.live()
            with shared.activity.work():
                value, ended = await awaited(fn()), shared.recorder.now()
            shared.transcript.write(scope, StepEntry(path=path, name=name, value=value))
        shared.recorder.steps.append(Step(path=path, name=name, value=to_json(value), ended=ended))
        return value

    def note(self, **details: Any) -> None:
        """Add to `result.details`, under this run's path."""
        notes = self._scope.shared.recorder.details.setdefault(self.path, {})
        notes |= {name: to_json(value) for name, value in details.items()}

    def keep(self, partial: Any) -> None:
        """Make this the `partial`, if the planner ends without an answer, even by its deadline."""
        self._scope.kept = partial

    def answer_delta(self, text: str) -> None:
        """Stream the next piece of the answer. Only the outermost planner's reaches the caller."""
        if self.path == ROOT:
            self._scope.shared.recorder.extend_answer(text)

    def answer_reset(self) -> None:
        """Withdraw what `answer_delta` has streamed so far."""
        if self.path == ROOT:
            self._scope.shared.recorder.reset_answer()

    def _messages(self, prompt: Prompt) -> tuple[Message, ...]:
        if not isinstance(prompt, str):
            return read_messages(prompt)
        system = [Message("system", self.instructions)] if self.instructions else []
        return (*system, *self._scope.history, Message("user", prompt))

    async def _text(
        self,
        messages: Sequence[Message],
        model: Model | None,
        purpose: str,
        temperature: float | None,
        output: Any,
    ) -> str:
        scope = self._scope
        request = Request(
            messages=tuple(messages),
            purpose=purpose,
            temperature=scope.temperature if temperature is None else temperature,
            logprobs=scope.logprobs,
            output_schema=None if output is None else output_type(output).schema,
        )
        async with scope.waiting(), open_reply(scope, _checked(model), request, streamed=False) as reply:
            return without_thinking(await reply.text())

    async def _read(
        self, output: Any, answer: Any, messages: Sequence[Message], model: Model | None, what: str
    ) -> Any:
        return await output_type(output).read(
            what,
            answer,
            messages,
            lambda conversation: self._text(conversation, model, "repair", None, output),
        )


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


def _with_request(messages: tuple[Message, ...], request: str) -> tuple[Message, ...]:
    if messages and messages[-1].role == "user":
        return (*messages[:-1], Message("user", f"{messages[-1].text}\n\n{request}"))
    return (*messages, Message("user", request))
