"""Turning what a journal stores back into values and records."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from fanjoin.kernel.journal.index import PathHistory
from fanjoin.kernel.journal.store import JournalError
from fanjoin.kernel.records import ModelCall, Pending, Task, mark_in_doubt
from fanjoin.kernel.tools.tool import AnyTool
from fanjoin.kernel.values.classes import Classes
from fanjoin.kernel.values.codec import decode


class Decoder:
    """A reader of one run's stored values, which finds their classes through the run's type hints.

    Args:
        for_replay: False if no model will see the values, so that none need be withheld.
    """

    def __init__(
        self, kept: list[Any] | None, tools: Iterable[AnyTool], output: Any, *, for_replay: bool = True
    ) -> None:
        self._kept, self._for_replay = kept, for_replay
        self._classes = self._classes_of(list(tools), output)
        self.has_stand_ins = False
        """Whether it has given a placeholder for a record whose class is gone. No tool may be given one."""
        self._arguments: dict[str, Any] = {}
        """Their large parts. Stored arguments are only looked at, so all the tasks can hold one object."""

    def value(self, stored: Any, tool: AnyTool | None = None) -> Any:
        return self._decode(stored, tool, None)

    def arguments(self, stored: dict[str, Any], tool: AnyTool | None = None) -> dict[str, Any]:
        return {name: self._decode(each, tool, self._arguments) for name, each in stored.items()}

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

    def _decode(self, stored: Any, tool: AnyTool | None, built: dict[str, Any] | None) -> Any:
        classes = self._classes if tool is None else self._classes_of([tool], None)
        try:
            value = decode(stored, classes, self._kept, built)
        except LookupError as error:
            raise JournalError(f"the journal is damaged: a stored value lacks {error}") from None
        self.has_stand_ins |= classes.has_stand_ins
        return value

    def _classes_of(self, tools: list[AnyTool], output: Any) -> Classes:
        hints, results = [hint for tool in tools for hint in tool.hints], [tool.hints[0] for tool in tools]
        return Classes([output, *hints], [output, *results], withholds=self._for_replay)
