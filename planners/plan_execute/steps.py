"""A plan in JSON. Each step is given the moment its closing brace arrives."""

import re
from dataclasses import dataclass, field
from typing import Any

from fanjoin.planners.language.arguments import ArgumentReader
from fanjoin.planners.language.labels import skip_thinking
from fanjoin.planners.language.scanner import Parser, Reading
from fanjoin.planners.language.strings import MAX_NESTING, BadSyntax

_PROSE = re.compile(r"[^\[{<]*")
_OPENS_LIST = re.compile(r"(?:\A|[\n:]|```\w*)\s*\Z")  # within a sentence, a list of words is no plan
_GAP = re.compile(r"\s{0,64}")
_SEPARATORS = re.compile(r"[\s,:]*")

_SPELLINGS = {
    "goal": ("goal", "description", "task", "step"),
    "dependencies": ("dependencies", "depends_on", "deps", "needs"),
    "success_criteria": ("success_criteria", "criteria", "success"),
    "assumption": ("assumption", "assumes"),
    "args": ("args", "arguments", "parameters", "params", "input", "inputs", "tool_input", "tool_args"),
}


@dataclass(frozen=True, kw_only=True)
class Step:
    """One step of a plan, as `review` is shown it."""

    id: str
    goal: str
    dependencies: tuple[str, ...] | None = ()
    """`None` for a step that is just a sentence, which needs all before it."""
    success_criteria: str = ""
    assumption: str = ""
    """What the rest of the plan takes for granted about this step's result."""
    tool: str | None = None
    args: Any = field(default_factory=dict)


@dataclass(frozen=True)
class BadStep:
    """What stood in the place of a step, and could not be read as one."""

    cause: str


class StepParser(Parser[Step | BadStep]):
    """A parser that finds the list of steps: alone, in a fence, in prose, or within objects."""

    def __init__(self, first_number: int) -> None:
        super().__init__()
        self._number = first_number
        self._values = ArgumentReader(self.scanner, None, references=False)
        self.response: Any = None
        """Given instead of steps, if the planner has the answer."""
        self.listed = False
        """Whether there was a list of steps, even an empty one."""
        self.more = False
        """Whether these steps are only a stage."""

    def _read(self) -> Reading[None]:
        while True:
            prose = ""
            while piece := (yield from self.scanner.piece(_PROSE)):
                prose = (prose + piece)[-64:]
            if not (char := (yield from self.scanner.peek())):
                return None
            if (yield from skip_thinking(self.scanner)):
                continue
            self.scanner.advance()
            yield from self.scanner.take(_GAP)
            first = yield from self.scanner.peek()
            try:
                if char == "[" and (first == "{" or (first in ('"', "'", "]") and _OPENS_LIST.search(prose))):
                    return (yield from self._steps())
                if char == "{" and first in ('"', "'"):
                    return (yield from self._object(0))
            except BadSyntax as error:
                self._found.append(BadStep(str(error)))
                return None

    def _object(self, depth: int) -> Reading[None]:
        while (yield from self.scanner.skip(_SEPARATORS)) != "}":
            key = yield from self._values.value()
            char = yield from self.scanner.skip(_SEPARATORS)
            if char == "[" and key in ("steps", "plan"):
                self.scanner.advance()
                yield from self._steps()
            elif char == "{" and key not in ("response", "answer") and depth < MAX_NESTING:
                self.scanner.advance()
                yield from self._object(depth + 1)
            else:
                value = yield from self._values.value()
                self.response = value if key in ("response", "answer") else self.response
                self.more |= key == "more" and value is True
        self.scanner.advance()

    def _steps(self) -> Reading[None]:
        self.listed = True
        while (yield from self.scanner.skip(_SEPARATORS)) != "]":
            self._found.append(_step((yield from self._values.value()), str(self._number)))
            self._number += 1
        self.scanner.advance()


def _step(written: Any, number: str) -> Step | BadStep:
    if isinstance(written, str) and written.strip():
        return Step(id=number, goal=written, dependencies=None)
    if not isinstance(written, dict):
        return BadStep(f"step {number} is neither a sentence nor an object")
    given = {
        name: next((written[each] for each in spellings if written.get(each) is not None), None)
        for name, spellings in _SPELLINGS.items()
    }
    goal = next(
        (each for name in _SPELLINGS["goal"] if isinstance(each := written.get(name), str) and each.strip()),
        "",
    )
    id, tool = str(written.get("id", number)), written.get("tool") or None
    if not (goal or tool):
        return BadStep(f"step {id} has neither a goal nor a tool")
    stray = [
        key for key, value in written.items() if isinstance(value, dict) and key not in _SPELLINGS["args"]
    ]
    if tool and stray and given["args"] is None:
        return BadStep(f'step {id} must give its arguments under "args", not {stray[0]!r}')
    needs = given["dependencies"]
    return Step(
        id=id,
        goal=goal or f"Call {tool}",
        dependencies=tuple(
            str(each).removeprefix("$")
            for each in (needs if isinstance(needs, list) else [] if needs in (None, "") else [needs])
        ),
        success_criteria=_sentence(given["success_criteria"]),
        assumption=_sentence(given["assumption"]),
        tool=None if tool is None else str(tool),
        args={} if given["args"] is None else given["args"],
    )


def _sentence(value: Any) -> str:
    return "; ".join(map(str, value)) if isinstance(value, list) else str(value or "")
