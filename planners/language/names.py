"""The tools and lines that a reply can name. What a text names tells code from prose."""

import ast
import re
from collections.abc import Collection, Container
from typing import Literal

from fanjoin.kernel.tools.names import folded, known_name, tool_named
from fanjoin.planners.interpreter.checker import BUILT_INS, CONSTANTS
from fanjoin.planners.language.identifiers import IDENTIFIER, NAME_CHARS
from fanjoin.planners.language.scanner import fold
from fanjoin.planners.language.statements import Expression
from fanjoin.planners.language.stray_calls import as_python

Kind = Literal["code", "literals", "prose"]

REFERENCE = re.compile(r"\$\{?([0-9]{1,9})(?![0-9]|\.[0-9]|,[0-9]{2})")
_CALLED = re.compile(rf"(?<![{NAME_CHARS}.-])([{NAME_CHARS}.-]{{1,128}}+)[*`]{{0,8}}\(")
# Unlike "Oslo (Norway)" or "item(s)".
_CALL_WITH_ARGUMENTS = re.compile(rf"[{NAME_CHARS}]\((?!{IDENTIFIER}\))")
_IDENTIFIER = re.compile(IDENTIFIER)


class Names:
    """What one reply can name so far. `known` has the numbers and names of earlier replies' lines."""

    __slots__ = ("_known", "_tools", "written")

    def __init__(self, tools: Collection[str], known: Container[int | str]) -> None:
        self._tools, self._known = tools, known
        self.written: set[int | str | None] = set()

    def is_line(self, name: str) -> bool:
        key = int(name[1:]) if name.startswith("$") else folded(name)
        return key in self.written or key in self._known

    def lines_in(self, text: str) -> list[int | str]:
        named = [f"${each}" for each in REFERENCE.findall(text)] + _IDENTIFIER.findall(folded(text))
        return [int(each[1:]) if each.startswith("$") else each for each in named if self.is_line(each)]

    def calls_in(self, text: str) -> list[str]:
        called = (name for each in _CALLED.findall(text) for name in (each, each.rpartition("-")[2]))
        return [tool for name in called if (tool := tool_named(name, self._tools))]

    def kind_of(self, line: Expression) -> Kind:
        """Much prose is valid Python too."""
        nodes, text = list(ast.walk(line.tree)), fold(line.source)
        names = [each.id for each in nodes if isinstance(each, ast.Name)]
        if any(each.startswith("$") or self.is_line(each) for each in names) or self._refers(text):
            return "code"
        if any(isinstance(each, ast.Call) for each in nodes):
            is_known = any(each in BUILT_INS or known_name(each, self._tools) for each in names)
            has_tool = (is_known and _CALLED.search(text)) or self.calls_in(text)
            return "code" if has_tool or _CALL_WITH_ARGUMENTS.search(text) else "prose"
        return "literals" if all(each in CONSTANTS for each in names) else "prose"

    def is_meant_as_code(self, text: str, *, in_plan: bool) -> bool:
        """For a numbered line that is no expression. Until a plan has begun, `$1` may be money."""
        if self.calls_in(text) or not in_plan:
            return bool(self.calls_in(text))
        statements = as_python(text) or ()
        return self._refers(text) or any(
            not isinstance(each, ast.Expr | ast.AnnAssign) for each in statements
        )

    def _refers(self, text: str) -> bool:
        return any(self.is_line(f"${each}") for each in REFERENCE.findall(text))
