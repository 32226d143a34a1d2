"""An example whose plan has expressions, played through with its results, to learn which calls it makes."""

import ast
import re
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple, cast

from fanjoin.kernel.errors import Rejected
from fanjoin.kernel.tasks.plan import Plan
from fanjoin.kernel.tasks.references import Reference, field_of
from fanjoin.kernel.tools.tool import Toolbox
from fanjoin.kernel.values.convert import to_text
from fanjoin.planners.interpreter.bounds import Bounds, PlanBounds
from fanjoin.planners.interpreter.checker import BUILT_INS, Checker
from fanjoin.planners.interpreter.lists import FalseCondition, Frame
from fanjoin.planners.interpreter.terms import Known
from fanjoin.planners.interpreter.trees import answer_in
from fanjoin.planners.language.call_parser import Opening
from fanjoin.planners.language.identifiers import IDENTIFIER, NAME_CHARS, TOOL_NAME
from fanjoin.planners.language.plan_parser import PlanParser
from fanjoin.planners.language.scanner import Reading
from fanjoin.planners.language.statements import Call, Expression, InvalidCall
from fanjoin.planners.language.strings import Ref, Template
from fanjoin.planners.toolkit.prompting import Example

_CALLED = re.compile(rf"(?<![{NAME_CHARS}.]){TOOL_NAME}(?=\()|(?<=key=)(?!lambda\b){IDENTIFIER}")


class PlayedCall(NamedTuple):
    tool: str
    args: tuple[Any, ...]
    keywords: dict[str, Any]
    result: Any


class Played(NamedTuple):
    calls: list[PlayedCall]
    lines: dict[int, Any]
    """The value of each line that was taken."""
    answer: str


def has_expressions(example: Example) -> bool:
    """A call with `each` does not count."""
    found = _parse(PlanParser, example)
    return any(isinstance(each, Expression) and "each(" not in each.source for each in found)


def play(example: Example) -> Played | None:
    """`None` if the plan is faulty, or does not make one call for each result. It is then shown as it is."""
    player = _Player(example)
    try:
        for line in _parse(_ExpressionParser, example):
            if isinstance(line, InvalidCall):
                raise Rejected(line.cause)
            if isinstance(line, Expression):
                player.run(line)
    except Exception:  # an example's results are often abbreviated, so anything may go wrong
        return None
    if len(player.calls) < len(example.results):
        return None
    lines = {key: value for key, value in player.values.items() if isinstance(key, int)}
    return Played(player.calls, lines, example.answer or player.answer)


def _parse(kind: type[PlanParser], example: Example) -> list[Any]:
    parser = kind(_tool_names(example))
    return parser.feed(example.plan) + parser.close()


def _tool_names(example: Example) -> set[str]:
    return {name for name in _CALLED.findall(example.plan) if name not in (*BUILT_INS, "join", "finish")}


class _ExpressionParser(PlanParser):
    """A parser to which plain calls are expressions too."""

    def _plain_call(self, opening: Opening) -> Reading[Call | None]:
        yield from ()
        return None


class _Player:
    """The example's tools, which give its results in turn. So every value exists at once."""

    def __init__(self, example: Example) -> None:
        self._results: Iterator[Any] = iter(example.results)
        self._tools = {name: partial(self._call, name) for name in _tool_names(example)}
        self.calls: list[PlayedCall] = []
        self.values: dict[int | str, Any] = {}
        self.answer = ""

    def run(self, line: Expression) -> None:
        tree: ast.expr = answer_in(line.tree) if line.name == "finish" else line.tree
        term = Checker(Toolbox(), self, self._tools).line(tree)
        # Nothing is planned, so the frame needs no plan, and the evaluation no event loop.
        evaluation = term.value(Frame(cast(Plan, None), Bounds(PlanBounds(1)), {})).__await__()
        try:
            while True:
                next(evaluation)
        except FalseCondition:
            return
        except StopIteration as end:
            if line.name == "finish":
                self.answer = to_text(end.value)
            else:
                self.values |= dict.fromkeys((line.number, line.variable or line.number), end.value)

    def line(self, name: str) -> Known | None:
        key = int(name[1:]) if name.startswith("$") else name
        return Known(self.values[key]) if key in self.values else None

    def literal(self, written: Any) -> Any:
        if not isinstance(written, Template):
            return written
        parts = [self._value_of(each) if isinstance(each, Ref) else each for each in written.parts]
        return parts[0] if len(parts) == 1 else "".join(map(to_text, parts))

    def after(self, written: Any) -> list[Reference]:
        return []

    def _value_of(self, ref: Ref) -> Any:
        value = self.values.get(ref.number, f"${ref.number}")
        for key in ref.path:
            value = field_of(value, key, f"${ref.number}")
        return value

    def _call(self, tool: str, bounds: Bounds, /, *args: Any, **keywords: Any) -> Any:
        for result in self._results:
            keywords.pop("after", None)
            self.calls.append(PlayedCall(tool, args, keywords, result))
            return result
        raise Rejected("it has fewer results than calls")
