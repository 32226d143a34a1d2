"""A scripted agent to kill, and a log that notes each of its calls apart from the journal.

Every call gives a random mark, so a result that was lost and fetched again cannot pass for the first.
"""

import asyncio
import json
import os
import random
import re
import secrets
from collections import Counter
from collections.abc import AsyncGenerator, Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from fanjoin.adapters.function_model import FunctionModel
from fanjoin.kernel.as_tool import as_tool
from fanjoin.kernel.journal.index import JournalIndex
from fanjoin.kernel.journal.store import Journal
from fanjoin.kernel.kernel import Kernel
from fanjoin.kernel.models.model import Request
from fanjoin.kernel.run import Run
from fanjoin.kernel.tools.tool import AnyTool, Effect, tool
from fanjoin.kernel.trace.result import Result
from fanjoin.kernel.values.convert import digest
from fanjoin.planners.compiler.compiler import Compiler
from fanjoin.planners.reflexion.reflexion import Reflexion
from fanjoin.planners.toolkit.tool_list import describe_tools

EFFECTS: dict[str, Effect] = {"quote": "read", "reserve": "once", "charge": "write", "ship": "write"}

# Each step is a tool, an item, and the step whose result it takes.
_ORDER = [
    ("quote", "a", None),
    ("reserve", "a", 0),
    ("quote", "b", None),
    ("reserve", "b", 2),
    ("charge", "a", 1),
    ("ship", "a", 4),
]
_TWO_ORDERS = [("delegate", "left", None), ("delegate", "right", None)]


class Call(NamedTuple):
    """One tool call or model call, as the log holds it."""

    kind: str
    """A tool's name, or a model call's purpose."""
    subject: str
    """With the kind, it is the same for a call and its repeat."""
    given: str
    mark: str
    process: int


class CallLog:
    """A file that notes when each call begins and ends.

    Each line is a single write, so no kill can tear or lose it.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        path.touch()

    def begin(self, kind: str, subject: str, given: str = "") -> Call:
        self._note("began", call := Call(kind, subject, given, secrets.token_hex(8), os.getpid()))
        return call

    def end(self, call: Call) -> str:
        self._note("ended", call)
        return call.mark

    def calls(self, which: str = "began") -> list[Call]:
        lines = map(json.loads, self._path.read_text().split("\n")[:-1])
        return [Call(*call) for event, *call in lines if event == which]

    def under_way(self) -> list[Call]:
        ended = set(self.calls("ended"))
        return [call for call in self.calls() if call not in ended]

    def _note(self, event: str, call: Call) -> None:
        with self._path.open("ab", buffering=0) as file:
            file.write(f"{json.dumps([event, *call])}\n".encode())


def crash_kernel(call_log: CallLog, journal: Journal, *, nested: bool, seconds: float) -> Kernel:
    """The agent to kill. If `nested`, Reflexion over a compiler that hands two orders to compilers.

    A tool, or a line of a reply, takes about `seconds`.
    """

    async def reply(request: Request) -> AsyncGenerator[str, None]:
        call = call_log.begin(request.purpose, digest([each.text for each in request.messages]))
        for line in _lines(request, call.mark):
            await asyncio.sleep(seconds)
            yield f"{line}\n"
        call_log.end(call)

    async def passes(run: Run, question: str, _: object) -> bool:
        return bool(await run.ask(f"Is {question} done?"))

    tools, compiler = [_tool(name, call_log, seconds) for name in EFFECTS], Compiler(examples=())
    describe_tools(tools)  # which builds their schemas, so that a run spends none of its steps on those
    if not nested:
        return Kernel(compiler, model=FunctionModel(reply), tools=tools, journal=journal)
    delegate = as_tool(compiler, name="delegate", description="Place an order.", tools=tools)
    planner = Reflexion(compiler, evaluate=passes)
    return Kernel(planner, model=FunctionModel(reply), tools=[delegate], journal=journal)


def _tool(name: str, call_log: CallLog, seconds: float) -> AnyTool:
    async def work(item: str, given: str = "") -> str:
        call = call_log.begin(name, item, given)
        await asyncio.sleep(seconds * random.Random(name + item).uniform(0.5, 2))
        return call_log.end(call)

    return tool(work, name=name, effect=EFFECTS[name])


def _lines(request: Request, mark: str) -> Iterable[str]:
    """Like a sensible model, it follows a plan that was cut with the steps that have not been made."""
    texts = [each.text for each in request.messages]
    if request.purpose != "plan" and "The plan is incomplete" not in texts[-1]:
        yield f"Final Answer: {mark}"
        return
    yield f"{'Thought' if request.purpose == 'plan' else 'Replan'}: {mark}"
    said = "\n".join(texts[1:])
    made = re.findall(r"(?m)^\$(\d+) (?:=|\(\w+\) unknown)", said)
    numbers = {
        call: number for number, call in re.findall(r'(?m)^(\d+)\. (\w+\("[^"]+")', said) if number in made
    }
    steps: Sequence[tuple[str, str, int | None]] = _TWO_ORDERS if "delegate(" in texts[0] else _ORDER
    calls = [f'{name}("{texts[1]}/{item}"' for name, item, _ in steps]
    number = int(found[1]) if (found := re.search(r"numbered from (\d+)", texts[-1])) else 1
    for call, (_, _, needed) in zip(calls, steps, strict=True):
        if call not in numbers:
            numbers[call], number = str(number), number + 1
            yield f"{numbers[call]}. {call}{'' if needed is None else f', ${numbers[calls[needed]]}'})"
    yield f"{number}. join()"


def recorded_marks(run_id: str, entries: Sequence[str]) -> set[str]:
    """The marks of the calls whose outcome a journal holds."""
    outcomes: list[Any] = []
    for record in JournalIndex(run_id, entries).histories.values():
        if record.called and record.called.task.state == "done" and record.called.task.tool in EFFECTS:
            outcomes.append(record.called.task.value)
        outcomes += [
            piece.entry.parts for take in record.attempts if take[-1].entry.ending == "done" for piece in take
        ]
    return set(re.findall("[0-9a-f]{16}", str(outcomes)))


def faults(calls: Sequence[Call], recorded: set[str], results: Iterable[Result]) -> dict[str, int]:
    """Count breaches of durability, from the log and from runs whose calls in doubt were all denied."""
    tasks = [task for result in results for task in result.tasks if task.tool in EFFECTS]
    values = {task.value for task in tasks if task.state == "done"}
    unknown = {(task.tool, task.args["item"]) for task in tasks if task.state == "unknown"}
    effects = [call for call in calls if EFFECTS.get(call.kind, "read") != "read"]
    last = {call[:2]: call for call in calls}

    def count(among: Iterable[Call], is_fault: Callable[[Call], object]) -> int:
        return sum(bool(is_fault(call)) for call in among)

    on_record = [call for call in calls if call.mark in recorded]
    return {
        "Side effects made twice": sum(times - 1 for times in Counter(each[:2] for each in effects).values()),
        "Recorded calls made again": count(on_record, lambda call: last[call[:2]] != call),
        "Recorded results lost": count(
            on_record, lambda call: call.kind in EFFECTS and call.mark not in values
        ),
        "Side effects whose input was lost": count(effects, lambda call: call.given not in values),
        "Side effects neither done nor named unknown": count(
            effects, lambda call: call.mark not in values and call[:2] not in unknown
        ),
    }
