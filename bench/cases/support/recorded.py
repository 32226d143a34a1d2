"""Recorded conversations, replayed through a kernel with the simulation's default times.

A conversation is as in tau_traces: `steps`, each a user's `text`, or a model's `text` and `calls`. Every time
follows from its place in the record, so two replays differ only by what a prefetcher does.

The model says what was recorded. It skips a turn only if the request shows the results of all its calls. So
this cannot tell what a real model would do on seeing results that it had not asked for.
"""

import asyncio
import json
import random
from collections import Counter
from collections.abc import AsyncGenerator, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from fanjoin.adapters.function_model import FunctionModel
from fanjoin.bench.comparison.running import timed_run
from fanjoin.bench.simulation.provider import CHARS_PER_TOKEN, Latency
from fanjoin.bench.simulation.world import ToolTime
from fanjoin.kernel.errors import ToolError
from fanjoin.kernel.kernel import Kernel
from fanjoin.kernel.models.model import Message, Part, Request, ToolCall
from fanjoin.kernel.prefetch.prefetcher import Prefetcher
from fanjoin.kernel.run import ToolContext
from fanjoin.kernel.tools.tool import AnyTool, Tool
from fanjoin.kernel.values.convert import to_text
from fanjoin.planners.compiler.compiler import Compiler

Record = dict[str, Any]
"""A conversation, a step or a call."""

_OWN_ID = "recorded_"
_NO_ANSWER: Record = {"text": "(The recording ends here.)", "calls": []}


class Replayed(NamedTuple):
    """The run of one user's message."""

    first_token: float | None
    """Of its answer. `None` if the recording ends without one."""
    reads: int
    """Those in the record."""
    early: int
    """Those of them that a guess served."""
    guesses: int


def exchanges(steps: list[Record]) -> list[tuple[str, list[Record]]]:
    """Each user's message, with the model's turns that follow it."""
    found: list[tuple[str, list[Record]]] = []
    for step in steps:
        if step["role"] == "user":
            found.append((step["text"], []))
        elif found:
            found[-1][1].append(step)
    return [(question, turns) for question, turns in found if turns]


def calls_in(steps: Iterable[Record]) -> list[Record]:
    return [call for step in steps for call in step.get("calls", ())]


class Service:
    """The tools that some conversations call. `lookups` are results for reads that no model made."""

    def __init__(self, conversations: Iterable[Record], lookups: Iterable[Record] = ()) -> None:
        calls = calls_in(step for each in conversations for step in each["steps"])
        self._known = _by_key(call for call in calls if call["effect"] == "read") | _by_key(lookups)
        names = dict.fromkeys(call["name"] for call in calls)
        self._tools = [self._tool([call for call in calls if call["name"] == name]) for name in names]

    async def replay(self, conversations: Iterable[Record], prefetcher: Prefetcher | None) -> list[Replayed]:
        """Make a run of each user's message, with the conversation so far as its history."""
        runs: list[Replayed] = []
        model = FunctionModel(lambda request: exchange.reply(request))
        planner = Compiler(protocol="native")
        async with Kernel(planner, model=model, tools=self._tools, prefetcher=prefetcher) as kernel:
            for conversation in conversations:
                history: list[Message] = []
                for number, (question, turns) in enumerate(exchanges(conversation["steps"])):
                    exchange = _Exchange(f"{conversation['id']} {number}", turns, self._known)
                    result, first_token = await timed_run(kernel, question, history=history, context=exchange)
                    result.raise_for_status()
                    history = result.messages
                    runs.append(_count(turns, first_token, result.trace.get("guesses", [])))
        return runs

    @staticmethod
    def _tool(calls: Sequence[Record]) -> AnyTool:
        """The recordings have no schemas, so any parameter that was ever given may be, with any value."""
        name, effect = calls[0]["name"], calls[0]["effect"]
        return Tool(
            partial(_call, name, effect),
            name=name,
            schema={"properties": {parameter: {} for call in calls for parameter in call["arguments"]}},
            effect="write" if effect == "write" else "read",
            prefetch=effect == "read",
        )


class _Exchange:
    """The model and the results for one user's message."""

    def __init__(self, seed: str, turns: list[Record], known: Mapping[str, Record]) -> None:
        self.seed, self._turns, self._known = seed, turns, known
        self._next = self._latest = 0
        self._messages_before_write = 0

    async def reply(self, request: Request) -> AsyncGenerator[Part, None]:
        shown = self._shown(request.messages)
        while (turn := self._turn(self._next))["calls"] and self._is_shown(self._next, shown):
            self._next += 1
        self._latest, self._next = self._next, self._next + 1
        if any(call["effect"] == "write" for call in turn["calls"]):
            self._messages_before_write = len(request.messages)

        await asyncio.sleep(_draw(Latency.first_token, Latency.sigma, f"{self.seed} {self._latest}"))
        if text := turn["text"].strip():
            yield text
            await _write(text)
        for number, call in enumerate(turn["calls"]):
            arguments = json.dumps(call["arguments"])
            await _write(call["name"] + arguments)
            yield ToolCall(call["name"], arguments, id=f"{_OWN_ID}{self._latest}_{number}")

    def recorded(self, key: str) -> Record | None:
        """The next such call in the record, since a write may have changed what an earlier one gave."""
        return _by_key(calls_in(self._turns[self._latest :])).get(key) or self._known.get(key)

    def _turn(self, index: int) -> Record:
        return self._turns[index] if index < len(self._turns) else _NO_ANSWER

    def _shown(self, messages: Sequence[Message]) -> set[str]:
        """The calls that it did not make, and whose results it is shown since its last write."""
        calls = (call for each in messages[self._messages_before_write :] for call in each.tool_calls)
        return {_key(each.name, json.loads(each.arguments)) for each in calls if _OWN_ID not in each.id}

    def _is_shown(self, index: int, shown: set[str]) -> bool:
        """A model that read the same thing twice is taken to do so again."""
        before = _by_key(calls_in(self._turns[:index]))
        return _by_key(self._turns[index]["calls"]).keys() <= shown - before.keys()


async def _call(called: str, kind: str, /, ctx: ToolContext[_Exchange], **arguments: Any) -> Any:
    exchange, key = ctx.context, _key(called, arguments)
    if kind != "pure":
        await asyncio.sleep(_draw(ToolTime.median, ToolTime.sigma, f"{exchange.seed} {key}"))
    if (call := exchange.recorded(key)) is None:
        raise ToolError("not found")
    if call.get("error"):
        raise ToolError(to_text(call["result"]))
    return call["result"]


def _count(turns: list[Record], first_token: float, guesses: list[Record]) -> Replayed:
    reads = Counter(_key(c["name"], c["arguments"]) for c in calls_in(turns) if c["effect"] == "read")
    used = Counter(_key(guess["tool"], guess["args"]) for guess in guesses if guess["used_by"])
    is_answered = turns[-1]["text"].strip() and not turns[-1]["calls"]
    return Replayed(first_token if is_answered else None, reads.total(), (reads & used).total(), len(guesses))


def _key(name: str, arguments: Mapping[str, Any]) -> str:
    return json.dumps([name, arguments], sort_keys=True)


def _by_key(calls: Iterable[Record]) -> dict[str, Record]:
    """The first of each."""
    return {_key(call["name"], call["arguments"]): call for call in reversed(list(calls))}


def _draw(median: float, sigma: float, seed: str) -> float:
    return median * random.Random(seed).lognormvariate(0, sigma)


async def _write(text: str) -> None:
    await asyncio.sleep(len(text) / CHARS_PER_TOKEN / Latency.tokens_per_second)
