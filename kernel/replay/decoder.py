"""Turning what a journal stores back into values and records."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from fanjoin.kernel.journal.index import PathHistory
from fanjoin.kernel.records import ModelCall, Pending, Task, mark_in_doubt
from fanjoin.kernel.tools.tool import AnyTool
from fanjoin.kernel.values.classes import Classes
from fanjoin.kernel.values.codec import decode


class Decoder:
    """A reader of one run's stored values, which finds their classes through the run's type hints."""

    def __init__(self, kept: list[Any] | None, tools: Iterable[AnyTool], output: Any) -> None:
        self._kept = kept
        self._classes = Classes([output, *(hint for tool in tools for hint in tool.hints)])

    def value(self, stored: Any, tool: AnyTool | None = None) -> Any:
        return decode(stored, self._classes if tool is None else Classes(tool.hints), self._kept)

    def arguments(self, stored: dict[str, Any], tool: AnyTool | None = None) -> dict[str, Any]:
        return {name: self.value(each, tool) for name, each in stored.items()}

    def task(self, stored: Task, tool: AnyTool | None = None) -> Task:
        task = replace(
            stored,
            args=self.arguments(stored.args, tool),
            original_args=stored.original_args and self.arguments(stored.original_args, tool),
            value=self.value(stored.value, tool),
            items=tuple(self.task(each, tool) for each in stored.items),
            replayed=True,
        )
        if task.state == "pending":
            mark_in_doubt(task)
        return task

    def pending(self, stored: Pending) -> Pending:
        return replace(stored, args=self.arguments(stored.args))

    def model_call(self, history: PathHistory) -> ModelCall:
        call, parts = history.call, [part for chunk in history.attempts[-1] for part in chunk.entry.parts]
        text = "".join(each for each in parts if isinstance(each, str))
        return replace(
            call, reply=text, state="cut" if call.state == "pending" else call.state, replayed=True
        )
