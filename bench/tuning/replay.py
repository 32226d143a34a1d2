"""Scripts played on a real kernel, whose models and tools only take the recorded time and tokens."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Mapping, Sequence
from contextlib import AsyncExitStack, suppress
from functools import partial
from itertools import cycle
from typing import Any, NamedTuple

from fanjoin.bench.traces.causes import Step
from fanjoin.bench.traces.spans import Span
from fanjoin.bench.tuning.script import Script
from fanjoin.dispatch.concurrency import Nursery
from fanjoin.dispatch.limits.limits import Limits
from fanjoin.kernel.budget import Budget
from fanjoin.kernel.errors import TaskFailed
from fanjoin.kernel.kernel import Kernel
from fanjoin.kernel.model_calls.reply import Reply
from fanjoin.kernel.models.model import (
    BYTES_PER_TOKEN,
    Message,
    Model,
    Part,
    Request,
    ToolCall,
    estimate_input_tokens,
)
from fanjoin.kernel.models.tokens import Accounting
from fanjoin.kernel.records import ModelCall, Task
from fanjoin.kernel.run import Run, ToolContext
from fanjoin.kernel.tasks.plan import Handle, Plan, Promise
from fanjoin.kernel.tasks.references import Reference
from fanjoin.kernel.tools.tool import AnyTool, Tool
from fanjoin.kernel.trace.result import Result

MODEL = ""
"""Stands for the models, among the names of tools that have limits."""

# No run is cut short. It still has a deadline, since that is what puts older runs first in a queue.
_NO_BUDGET = Budget(seconds=1e9, model_calls=None, tool_calls=None)
_LONGEST_PROMPT = 10_000_000
_TOKENS_OF_A_MESSAGE = estimate_input_tokens(Request(messages=(Message("assistant", ""),)))


class Stream(NamedTuple):
    """The runs of one class."""

    priority: int
    arrivals: Sequence[tuple[float, Script]] = ()
    backlog: Sequence[Script] = ()
    """In place of arrivals: what an endless batch goes round."""


class Ended(NamedTuple):
    """When a run ended, and how long it took."""

    moment: float
    seconds: float


async def replay(
    arrivals: Sequence[tuple[float, Script]], limits: Mapping[str, Limits], accounting: Accounting
) -> list[float]:
    """Start each script at its moment, and give the seconds that each took."""
    (ended,) = await replay_mix([Stream(0, arrivals)], limits, accounting, 0)
    return [run.seconds for run in ended]


async def replay_mix(
    streams: Sequence[Stream], limits: Mapping[str, Limits], accounting: Accounting, seconds: float
) -> list[list[Ended]]:
    """Give each stream's runs: all its arrivals in order, or what its batch ended within `seconds`."""
    planner, clock = _ReplayPlanner(limits, accounting), asyncio.get_running_loop().time
    began = clock()

    def ended(result: Result) -> Ended:
        result.raise_for_status()
        return Ended(clock() - began, result.seconds)

    async def arrive(stream: Stream) -> list[Ended]:
        async def timed(script: Script) -> Ended:
            return ended(await kernel.run("", context=script, priority=stream.priority))

        runs = []
        for moment, script in stream.arrivals:
            await asyncio.sleep(began + moment - clock())
            runs.append(nursery.spawn(timed(script)))
        return await asyncio.gather(*runs)

    async def work_off(stream: Stream) -> list[Ended]:
        runs, items = [], ({"question": "", "context": script} for script in cycle(stream.backlog))
        async with kernel.run_many(items, priority=stream.priority) as results:
            with suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    async for _, result in results:
                        runs.append(ended(result))
        return runs

    async with Kernel(planner, model=planner.model(None), budget=_NO_BUDGET) as kernel, Nursery() as nursery:
        feeds = [nursery.spawn(work_off(each) if each.backlog else arrive(each)) for each in streams]
        return await asyncio.gather(*feeds)


class _ReplayModel(Model):
    """A model that only takes the recorded time and tokens.

    A request's purpose is the key in `replies` of its delays between chunks, and of its usage.
    """

    def __init__(self, max_tokens: int | None, limits: Limits | None, accounting: Accounting) -> None:
        super().__init__("replay", max_tokens=max_tokens, limits=limits, accounting=accounting)
        self.replies: dict[str, tuple[list[float], ModelCall]] = {}

    async def stream(self, request: Request) -> AsyncGenerator[Part, None]:
        chunk_delays, call = self.replies.pop(request.purpose)
        for seconds in chunk_delays:
            await asyncio.sleep(seconds)
            yield "."
        yield call.usage


class _ReplayPlanner:
    """The planner of every replayed run. A run's script is its context."""

    def __init__(self, limits: Mapping[str, Limits], accounting: Accounting) -> None:
        self._limits, self._accounting = limits, accounting
        self._models: dict[int | None, _ReplayModel] = {}
        self._tools: dict[tuple[Limits | None, bool], AnyTool] = {}
        self._requests = 0

    async def solve(self, run: Run, _: str) -> None:
        await self.play(run, run.context.root)

    async def play(self, run: Run, span: Span) -> None:
        part = run.context.parts[span]
        await _pause(part.before)
        if part.steps:
            async with AsyncExitStack() as replies, Nursery() as nursery, run.plan() as plan:
                scope = _ScopeReplay(self, run, plan, nursery, replies)
                for step, pause in part.steps:
                    await scope.wait(step)
                    await _pause(pause)
                    await scope.begin(step.span)
                await scope.wait(part.closing)
        await _pause(part.after)

    def model(self, max_tokens: int | None) -> _ReplayModel:
        if max_tokens not in self._models:
            self._models[max_tokens] = _ReplayModel(max_tokens, self._limits.get(MODEL), self._accounting)
        return self._models[max_tokens]

    def request(self, chunk_delays: list[float], call: ModelCall) -> tuple[list[Message], Model, str]:
        self._requests += 1
        model, purpose = self.model(call.max_tokens), str(self._requests)
        model.replies[purpose] = chunk_delays, call
        # The filler goes in a tool call's arguments: those count as tokens, but are not hashed for the path.
        tokens = min(call.usage.input_tokens, _LONGEST_PROMPT) - _TOKENS_OF_A_MESSAGE
        filler = ToolCall("", " " * BYTES_PER_TOKEN * tokens)
        return [Message("assistant", "", tool_calls=(filler,))], model, purpose

    def tool(self, task: Task, *, nests: bool) -> AnyTool:
        """A task that made no attempt of its own, such as an expression or a shared read, used no quota."""
        key = self._limits.get(task.tool) if task.attempts else None, nests
        if key not in self._tools:
            self._tools[key] = Tool(partial(_nest, planner=self) if nests else _work, limits=key[0])
        return self._tools[key]


class _ScopeReplay:
    """The replay of the calls of one planner, branch or tool."""

    def __init__(
        self, planner: _ReplayPlanner, run: Run, plan: Plan, nursery: Nursery, replies: AsyncExitStack
    ) -> None:
        self._planner, self._run, self._plan, self._nursery, self._open = (
            planner,
            run,
            plan,
            nursery,
            replies,
        )
        self._script: Script = run.context
        self._replies: dict[Span, Reply] = {}
        self._handles: dict[Span, Handle] = {}
        self._promises: dict[Span, Promise] = {}
        self._endings: dict[Span, Awaitable[Any]] = {}

    async def wait(self, step: Step) -> None:
        if step.writer in self._replies:
            await anext(self._replies[step.writer], None)
        for span in step.after:
            if span in self._replies:
                await self._replies[span].text()
            else:
                with suppress(TaskFailed):  # tasks in a cycle are rejected again
                    await self._endings[span]

    async def begin(self, span: Span) -> None:
        if call := self._script.calls.get(span):
            prompt, model, purpose = self._planner.request(self._script.chunk_delays(span), call)
            reply = self._run.stream(prompt, model=model, purpose=purpose)
            self._replies[span] = await self._open.enter_async_context(reply)
        elif isinstance(span.record, Task):
            self._endings[span] = self._handles[span] = self._add(span, span.record)
            if promise := self._promises.pop(span, None):
                promise.keep(self._handles[span])
        else:
            self._endings[span] = self._nursery.spawn(self._planner.play(self._run, span))

    def _add(self, span: Span, task: Task) -> Handle:
        for need in span.needs:
            if need not in self._handles and need not in self._promises and need.released < span.ended:
                self._promises[need] = self._plan.promise()
        known = (self._handles.get(need) or self._promises.get(need) for need in span.needs)
        after: list[Reference] = [each for each in known if each is not None]
        if span.line and after:
            # A real item is made only after its input has ended, and so after that one's permit is passed on.
            after = [self._plan.ended(*after)]
        tool = self._planner.tool(task, nests=bool(span.children))
        args = {"span": span} if span.children else {"seconds": self._script.parts[span].before}
        return self._plan.add(tool, args, after=after, id=len(self._handles) + 1)


async def _work(seconds: float) -> None:
    await asyncio.sleep(seconds)


async def _nest(span: Any, ctx: ToolContext[Script], planner: _ReplayPlanner) -> None:
    await planner.play(ctx.run, span)


async def _pause(seconds: float) -> None:
    if seconds:
        await asyncio.sleep(seconds)
