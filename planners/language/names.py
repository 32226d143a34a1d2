"""The tools and lines that a reply can name. What a text names tells code from prose."""

import ast
import re
from collections.abc import Collection, Container
from typing import Literal

from fanjoin.planners.interpreter.checker import BUILT_INS, CONSTANTS
from fanjoin.planners.language.scanner import fold
from fanjoin.planners.language.statements import Expression

_CALLED = re.compile(r"(?<![\w.-])([\w.-]{1,128}+)[*`]{0,8}\(")
_CALL_WITH_ARGUMENTS = re.compile(r"\w\((?!\w+\))")  # unlike "Oslo (Norway)" or "item(s)"
REFERENCE = re.compile(r"\$\{?([0-9]{1,9})(?![0-9]|\.[0-9]|,[0-9]{2})")


class Names:
    """What one reply can name so far. `known` has the numbers and names of earlier replies' lines."""

    __slots__ = ("_known", "_tools", "unused", "written")

    def __init__(self, tools: Collection[str], known: Container[int | str]) -> None:
        self._tools, self._known = tools, known
        self.written: set[int | str | None] = set()
        self.unused: dict[int | str, Expression] = {}
        """Lines of literals, such as `1. names = ["a"]`. They are prose unless a later line uses them."""

    def is_line(self, name: str) -> bool:
        key = int(name[1:]) if name.startswith("$") else name
        return key in self.written or key in self._known or key in self.unused

    def calls_in(self, text: str) -> list[str]:
        called = (name for each in _CALLED.findall(text) for name in (each, each.rpartition("-")[2]))
        return [name for name in called if name in self._tools]

    def refers(self, text: str) -> bool:
        return any(self.is_line(f"${each}") for each in REFERENCE.findall(text))

    def is_meant_as_code(self, text: str, *, in_plan: bool) -> bool:
        """For a line that is no expression. Until a plan has begun, `$1` may be money."""
        return bool(self.calls_in(text)) or (in_plan and self.refers(text))

    def kind_of(self, line: Expression, *, in_plan: bool) -> Literal["code", "literals", "prose"]:
        """Much prose is valid Python too."""
        nodes, text = list(ast.walk(line.tree)), fold(line.source)
        names = [each.id for each in nodes if isinstance(each, ast.Name)]
        if any(self.is_line(each) or (in_plan and each.startswith("$")) for each in names):
            return "code"
        if any(isinstance(each, ast.Call) for each in nodes):
            is_known = any(each in self._tools or each in BUILT_INS for each in names) and _CALLED.search(
                text
            )
            return "code" if is_known or _CALL_WITH_ARGUMENTS.search(text) else "prose"
        if not all(each.startswith("$") or each in CONSTANTS for each in names):
            return "prose"
        return "code" if self.refers(text) else "literals"

    def set_aside(self, line: Expression) -> None:
        self.unused |= dict.fromkeys((line.number, line.variable or line.number), line)

    def take_used(self, text: str) -> list[Expression]:
        """The lines that were set aside, and that `text` uses."""
        used = []
        for key in (*map(int, REFERENCE.findall(text)), *re.findall(r"\w+", text)):
            if (line := self.unused.get(key)) is not None:
                for name in (line.number, line.variable or line.number):
                    if self.unused.get(name) is line:
                        del self.unused[name]
                self.written |= {line.number, line.variable}
                used.append(line)
        return used
