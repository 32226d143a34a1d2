"""Recorded customer-service conversations through the native compiler: as they were, and as plans.

A model turn joins the plan of the turns before it if each value in its arguments either stood in the
conversation before that plan, or is a whole field of one of the plan's results. A plan ends at a write, at an
error and at the user's next message. The plans are really run. They are an upper bound on what a model would
save, since it may have had to read a result to know which call to make next.
"""

import json
from collections import Counter
from collections.abc import AsyncGenerator, Iterator
from functools import partial
from typing import Any

from fanjoin.adapters.function_model import FunctionModel
from fanjoin.bench.cases.support.load import Table, public_data
from fanjoin.bench.cases.support.recorded import exchanges
from fanjoin.bench.simulation.virtual_time import in_virtual_time
from fanjoin.kernel.errors import ToolError
from fanjoin.kernel.kernel import Kernel
from fanjoin.kernel.models.model import Message, Part, Request, ToolCall
from fanjoin.kernel.tools.tool import Tool
from fanjoin.kernel.values.convert import to_text
from fanjoin.planners.compiler.compiler import Compiler

FILES = ("tau_traces/train.jsonl.gz", "tau_traces/test.jsonl.gz")

Step = dict[str, Any]


class _Recording:
    """The model and the tools of one user's message."""

    def __init__(self, turns: list[Step], replies: list[list[Part]]) -> None:
        self._calls = [call for turn in turns for call in turn["calls"]]
        self._replies = iter(replies)
        self.counts = Counter[str]()

    @property
    def tools(self) -> list[Tool[..., Any]]:
        effects = {call["name"]: call["effect"] for call in self._calls}
        return [
            Tool(
                partial(self._call, name),
                name=name,
                schema={"type": "object"},
                effect="write" if effect == "write" else "read",
            )
            for name, effect in {"think": "pure", **effects}.items()
        ]

    async def reply(self, _: Request) -> AsyncGenerator[Part, None]:
        parts = next(self._replies, None)
        self.counts["past the record" if parts is None else "model calls"] += 1
        for part in parts or ["(The recording ends here.)"]:
            yield part

    async def _call(self, called: str, /, **arguments: Any) -> Any:
        for call in self._calls:
            if (call["name"], call["arguments"]) == (called, arguments):
                if call["error"]:
                    raise ToolError(to_text(call["result"]))
                return call["result"]
        self.counts["unrecorded calls"] += 1
        raise ToolError("the recording has no such call")


async def replay(conversation: dict[str, Any], *, as_plans: bool) -> Counter[str]:
    """Make a run of each user's message, with the conversation so far as its history."""
    counts, said = Counter[str](), ""
    history: list[Message] = []
    for question, turns in exchanges(conversation["steps"]):
        said += f"\n{question}"
        replies: list[list[Part]] = []
        for group, plan in _plans(turns, said):
            if as_plans and len(group) > 1:
                replies.append([ToolCall("run_plan", json.dumps({"plan": plan}))])
                counts.update({"plans": 1, "turns in plans": len(group)})
            else:
                replies += map(_as_recorded, group)
        recording = _Recording(turns, replies)
        kernel = Kernel(
            Compiler(protocol="native"), model=FunctionModel(recording.reply), tools=recording.tools
        )
        result = await kernel.run(question, history=history)
        if turns[-1]["calls"] or not turns[-1]["text"].strip():
            del recording.counts["past the record"]  # it stops without an answer, as after a transfer
        elif result.answer != turns[-1]["text"].strip():
            counts["other answers"] += 1
        counts += recording.counts
        counts["invalid calls"] += sum(task.cause == "invalid" for task in result.tasks)
        counts.update({"turns": len(turns), "turns with calls": sum(bool(turn["calls"]) for turn in turns)})
        history += [Message("user", question), Message("assistant", turns[-1]["text"])]
        said += _words(turns)
    return counts


def _as_recorded(turn: Step) -> list[Part]:
    return [turn["text"], *(ToolCall(call["name"], json.dumps(call["arguments"])) for call in turn["calls"])]


def _plans(turns: list[Step], said: str) -> Iterator[tuple[list[Step], str]]:
    """The turns in groups, each with the plan that makes all of its calls."""
    start = 0
    while start < len(turns):
        lines: list[str] = []
        fields: dict[str, str] = {}
        end = start
        for turn in turns[start:]:
            try:
                written = [_line(call, said if lines else None, fields) for call in turn["calls"]]
            except LookupError:
                break
            if not written:
                break
            end += 1
            for line, call in zip(written, turn["calls"], strict=True):
                lines.append(f"{len(lines) + 1}. {line}")
                fields = dict(_fields(call["result"], f"${len(lines)}")) | fields
            if any(call["error"] or call["effect"] == "write" for call in turn["calls"]):
                break
        group = turns[start : max(end, start + 1)]
        yield group, "\n".join(lines)
        start, said = start + len(group), said + _words(group)


def _line(call: Step, said: str | None, fields: dict[str, str]) -> str:
    """Raises `LookupError` for a value that was neither `said` nor is among the `fields`."""

    def written(value: Any) -> str:
        if isinstance(value, list):
            return f"[{', '.join(map(written, value))}]"
        if isinstance(value, dict):
            return "{" + ", ".join(f"{json.dumps(key)}: {written(each)}" for key, each in value.items()) + "}"
        if said is None or to_text(value) in said:
            return json.dumps(value).replace("$", r"\$")
        return fields[json.dumps(value)]

    return (
        f"{call['name']}({', '.join(f'{name}={written(each)}' for name, each in call['arguments'].items())})"
    )


def _fields(value: Any, reference: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, list | dict):
        for key, each in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _fields(each, f"{reference}[{json.dumps(key)}]")
    else:
        yield json.dumps(value), reference


def _words(turns: list[Step]) -> str:
    return "".join(f"\n{turn['text']}\n{to_text(turn['calls'])}" for turn in turns)


def report() -> Table:
    table = [["Model", "Turns", "With calls", "Replayed", "Turns in plans", "Plans", "Replayed as plans"]]
    recorded: dict[str, Counter[str]] = {}
    planned: dict[str, Counter[str]] = {}
    for conversation in (each for name in FILES for each in public_data(name)):
        for totals, as_plans in ((recorded, False), (planned, True)):
            counts = in_virtual_time(replay(conversation, as_plans=as_plans))
            for name in (conversation["model"], "All"):
                totals.setdefault(name, Counter()).update(counts)
    for name in sorted(recorded, key=lambda name: (name == "All", name)):
        plain, plans = recorded[name], planned[name]
        figures = [plain[each] for each in ("turns", "turns with calls", "model calls")]
        figures += [plans[each] for each in ("turns in plans", "plans", "model calls")]
        table.append([name, *(f"{each:,}" for each in figures)])
    return table
