"""Runs that are large in one way each. A scale of 1 is a usual size, and the work grows in step with it."""

import re
from collections.abc import AsyncGenerator, Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Any, Literal

from pydantic import BaseModel

from fanjoin.adapters.function_model import FunctionModel
from fanjoin.kernel.as_tool import as_tool
from fanjoin.kernel.models.model import Message, Part, PastCall, Request, ToolCall
from fanjoin.kernel.run import Run
from fanjoin.kernel.tools.tool import AnyTool, tool
from fanjoin.planners.compiler.compiler import Compiler
from fanjoin.planners.react.react import ReAct

ANSWER = "Final Answer: done"
UNBOUNDED = 1_000_000


@dataclass
class LargeRun:
    """A scripted run. Its model gives the `replies` in turn, and then the answer."""

    replies: Sequence[Sequence[Part]]
    tools: Sequence[AnyTool]
    planner: Any = field(default=Compiler(max_tasks=UNBOUNDED, max_each=UNBOUNDED, max_replans=UNBOUNDED))
    history: Sequence[Message] = ()
    ends_as: str = "done"
    """The state of every task. A run that goes otherwise measures nothing."""

    def model(self) -> FunctionModel:
        asked = count()

        async def reply(_: Request) -> AsyncGenerator[Part, None]:
            for part in self.replies[turn] if (turn := next(asked)) < len(self.replies) else [ANSWER]:
                yield part

        return FunctionModel(reply)


class Row(BaseModel):
    """A row of a table."""

    id: int
    name: str


@tool(effect="read")
async def look(n: int) -> int:
    return n


@tool(effect="write")
async def save(n: int) -> int:
    return n


@tool(effect="read")
async def pick(rows: object, n: int) -> int:
    return n


def _plan(lines: Iterable[str]) -> list[str]:
    return ["".join(f"{number}. {line}\n" for number, line in enumerate(lines, 1)) + "join()"]


def _giving(value: object) -> AnyTool:
    async def table() -> object:
        return value

    return tool(table, effect="read")


def wide(scale: int, called: AnyTool = look) -> LargeRun:
    return LargeRun([_plan(f"{called.name}({n})" for n in range(1000 * scale))], [called])


def by_token(scale: int) -> LargeRun:
    return LargeRun([re.findall(r".{1,4}", str(wide(scale).replies[0][0]), re.DOTALL)], [look])


def deep(scale: int) -> LargeRun:
    return LargeRun([_plan(["look(0)", *(f"look(${n})" for n in range(1, 1000 * scale))])], [look])


def after_one(scale: int) -> LargeRun:
    """All its tasks become ready at once, as they wait for the last line."""
    size = 1000 * scale
    return LargeRun([_plan([*(f"pick(${size + 1}, {n})" for n in range(size)), "look(0)"])], [look, pick])


def over_list(scale: int, line: str, called: AnyTool = look) -> LargeRun:
    return LargeRun([_plan(["table()", line])], [_giving(list(range(1000 * scale))), called])


def nested_writes(scale: int) -> LargeRun:
    async def saver(run: Run, question: str) -> Any:
        return await run.call("save", {"n": int(question)})

    nested = as_tool(saver, name="nested", description="Saves a number.", tools=[save])
    return LargeRun([_plan(f'nested("{n}")' for n in range(100 * scale))], [nested])


def approvals(scale: int) -> LargeRun:
    return LargeRun([_plan(f"save({n})" for n in range(100 * scale))], [tool(save, approval=True)])


def _rows(scale: int) -> object:
    return [{"id": n, "name": "abcdefghij"} for n in range(6000 * scale)]


def _models(scale: int) -> object:
    return [Row(id=n, name="abcdefghij") for n in range(6000 * scale)]


def _text(scale: int) -> object:
    return "abcdefghi " * 50_000 * scale


def result(scale: int, make: Callable[[int], object]) -> LargeRun:
    return LargeRun([_plan(["table()", "pick($1, 0)"])], [_giving(make(scale)), pick])


def shared(scale: int, value: Callable[[], object], called: AnyTool = pick) -> LargeRun:
    line = f"pick($1, each({list(range(10 * scale))}))"
    return LargeRun([_plan(["table()", line])], [_giving(value()), called])


def doubled(scale: int) -> LargeRun:
    """Each task names the value before it twice, so that the last could never be written out."""

    async def pair(both: object) -> object:
        return both

    lines = ["table()", *(f"pair([${n}, ${n}])" for n in range(1, 30))]
    return LargeRun([_plan(lines)], [_giving(_text(scale)), tool(pair, effect="read")])


def history(scale: int) -> LargeRun:
    messages = []
    for n in range(250 * scale):
        calls = tuple(
            PastCall(tool=name, args=f'{{"n": {n}}}', effect=effect, state="done", outcome=f'["{"x" * 200}"]')
            for name, effect in (("look", "read"), ("save", "write"))
        )
        messages += [Message("user", f"Question {n}", calls=calls), Message("assistant", "Done.")]
    return LargeRun([_plan(["look(0)"])], [look], history=messages)


def _many_tools(scale: int) -> list[AnyTool]:
    return [tool(look, name=f"github_list_repository_thing_{n}") for n in range(100 * scale)]


def tool_list(scale: int) -> LargeRun:
    tools = _many_tools(scale)
    return LargeRun([_plan(f"{each.name}(0)" for each in tools)], tools)


def unknown_tools(scale: int) -> LargeRun:
    lines = (f"github_get_repository_thing_{n}(${n + 2})" for n in range(10 * scale))
    return LargeRun([_plan(lines)], _many_tools(scale), ends_as="rejected")


def turns(scale: int, protocol: Literal["native", "text"]) -> LargeRun:
    replies: list[list[Part]] = [
        [ToolCall("look", f'{{"n": {n}}}', id=f"c{n}") if protocol == "native" else f"Action: look({n})\n"]
        for n in range(50 * scale)
    ]
    return LargeRun(replies, [look], ReAct(protocol=protocol))


def replans(scale: int) -> LargeRun:
    return LargeRun([[f"{n}. look({n})\n"] for n in range(1, 30 * scale + 1)], [look])


RUNS: dict[str, Callable[[int], LargeRun]] = {
    "wide": wide,
    "by-token": by_token,
    "deep": deep,
    "after-one": after_one,
    "each": partial(over_list, line="look(each($1))"),
    "comprehension": partial(over_list, line="[look(n) for n in $1]"),
    "writes": partial(wide, called=save),
    "each-write": partial(over_list, line="save(each($1))", called=save),
    "nested-writes": nested_writes,
    "approvals": approvals,
    "rows": partial(result, make=_rows),
    "models": partial(result, make=_models),
    "text": partial(result, make=_text),
    "shared-rows": partial(shared, value=lambda: _rows(3)),
    "shared-models": partial(shared, value=lambda: _models(1)),
    "shared-text": partial(shared, value=lambda: _text(10)),
    "shared-by-writes": partial(shared, value=lambda: _rows(3), called=tool(pick, effect="write")),
    "doubled": doubled,
    "history": history,
    "tool-list": tool_list,
    "unknown-tools": unknown_tools,
    "native-turns": partial(turns, protocol="native"),
    "text-turns": partial(turns, protocol="text"),
    "replans": replans,
}
