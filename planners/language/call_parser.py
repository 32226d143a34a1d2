"""Numbered plain calls, and the marks and prose around them.

In journal format 1 that was the whole plan language. Replies that were recorded then are still read by this
parser alone, so what it makes of a text must not change.
"""

import re
from collections.abc import Collection
from dataclasses import dataclass

from fanjoin.kernel.tools.names import tool_named
from fanjoin.planners.language.arguments import ArgumentReader
from fanjoin.planners.language.expressions import ExpressionReader
from fanjoin.planners.language.identifiers import TOOL_NAME
from fanjoin.planners.language.labels import (
    END_OF_PLAN,
    THINKING_ENDS,
    Label,
    opens_thinking,
    read_label,
    skip_thinking,
)
from fanjoin.planners.language.scanner import LINE, WHITESPACE, Parser, Reading, fold
from fanjoin.planners.language.statements import Call, Found, InvalidCall, Statement
from fanjoin.planners.language.strings import QUOTES, BadSyntax

# Every part is optional, because the scanner waits for as long as the text so far matches.
_HEAD = re.compile(
    r"""[ \t*`•>+-]{0,64}
    (?P<dollar>\$\{?)?
    (?:(?P<number>[0-9]{1,9}) \}? [ *`]{0,8}
        (?:(?P<mark>(?(dollar)[=:]|[.):=])) [ \t*`]{0,64}
            (?:(?P<name>NAME) [*`]{0,8} (?P<gap>[ \t]{0,64}))?
        )?
    )?""".replace("NAME", TOOL_NAME),
    re.VERBOSE,
)
_LEAD_IN = re.compile(rf"(?:\$[0-9]{{0,9}})?[\s=:`]{{0,16}}(?P<name>{TOOL_NAME})?")
GAP = re.compile(r"[ \t]{0,64}")
SEPARATORS = re.compile(r"[ \t,;`*]*")
_PROSE = re.compile(r"[^\n<]*")


@dataclass(slots=True)
class Opening:
    """The start of a task's line, `N. name(`."""

    number: int
    name: str
    fault: str | None = None
    """Why what follows the name is no argument list. If it is one, its parenthesis has been passed."""
    start: int = 0
    """The offset of the name."""
    end: int | None = None
    """The offset after its closing parenthesis, if it has proved to be a plain call."""
    variable: str | None = None
    read: tuple[Statement, ExpressionReader] | None = None
    """The whole line, if it had to be read to tell it from prose."""
    is_literals: bool = False
    """Whether the line has no call and no reference."""


class CallParser(Parser[Found]):
    """A parser that gives each call at its closing parenthesis. A `finish` is the last of them."""

    replans = False
    """Whether a reply that might have been an answer has proved to be a plan."""

    def __init__(self, tool_names: Collection[str]) -> None:
        self._tool_names = tool_names
        self._any_task = False
        self._missing_end = ""
        super().__init__()

    @property
    def answer(self) -> str | None:
        """`None` if the reply is a plan."""
        return None

    @property
    def text(self) -> str:
        # The plan ends at `join(`, without waiting for one more token.
        return super().text + self._missing_end

    @property
    def holds_writes(self) -> str | None:
        """Why the writes of this reply must not run, if it is not clean."""
        return None

    @property
    def ran_away(self) -> str | None:
        """Why the reply was not read to its end, if it went on to no purpose."""
        return None

    def _read(self) -> Reading[None]:
        return self._read_lines()

    def _read_lines(self, opening: Opening | None = None) -> Reading[None]:
        """Read the rest of the plan, from a line's start or from a task whose `opening` has been passed."""
        if opening is not None and not (yield from self._task(opening)):
            return
        while (yield from self.scanner.skip(WHITESPACE)):
            opening = yield from self.scanner.attempt(self._opening())
            if not (yield from self._task(opening) if opening else self._prose()):
                return

    def _task(self, opening: Opening) -> Reading[bool]:
        """Read a task through the end of its line, and tell whether the plan goes on."""
        if opening.name == "join":
            self._missing_end = ")" if self.scanner.previous == "(" else ""
            return False
        self._any_task = True
        reader = ArgumentReader(self.scanner, self._interruption, references=True)
        try:
            if opening.fault:
                raise BadSyntax(opening.fault)
            self._found.append(Call(opening.number, opening.name, (yield from reader.arguments())))
        except BadSyntax as error:
            self._found.append(InvalidCall(opening.number, opening.name, str(error)))
            if opening.name == "finish":
                return False
            yield from reader.recover(to_line_end=opening.fault is not None)
            self._found += calls_inside_strings(reader.strings, opening.number)
            return reader.interrupted or (yield from self._prose())
        return opening.name != "finish" and (yield from self._after_call())

    def _after_call(self) -> Reading[bool]:
        if (yield from self.scanner.skip(SEPARATORS)) == "\n":
            return True
        start = self.scanner.offset
        if not (another := (yield from self.scanner.attempt(CallParser._opening(self)))):
            return (yield from self._prose())
        self.scanner.rewind(start)
        another.fault = "bad syntax: a task must start its own line"
        return (yield from self._task(another))

    def _prose(self) -> Reading[bool]:
        """Pass the rest of a line, and tell whether the plan goes on."""
        scanner, start, goes_on = self.scanner, self.scanner.offset, True
        if (yield from scanner.take_word(("#", "//"))):
            yield from scanner.skip(LINE)
        label = yield from scanner.attempt(read_label(scanner))
        while goes_on:
            char, end = (yield from scanner.skip(_PROSE)), scanner.offset
            if (
                char != "<"
                or (yield from skip_thinking(scanner))
                or (yield from scanner.take_word(THINKING_ENDS))
            ):
                break
            if not (yield from scanner.take_word(END_OF_PLAN)):
                scanner.advance()
            elif end == start or (
                # The mark ends a line after the tasks. Elsewhere, the model is only quoting its instructions.
                self._any_task and not label and (yield from scanner.skip(SEPARATORS)) in ("\n", "")
            ):
                goes_on = False
        self._passed(scanner.since(start)[: end - start], label)
        return goes_on

    def _passed(self, text: str, label: Label | None) -> None:
        """Take note of some text that is no task. `label` is the one that it begins with."""

    def _opening(self) -> Reading[Opening | None]:
        """Read `N. name(`, or what was meant as that. For `Scanner.attempt`."""
        head = yield from self.scanner.take(_HEAD)
        if not (name := head["name"]):
            if head["mark"]:
                return (yield from self._prefixed_call(int(head["number"])))
            word = "" if head["number"] or head["dollar"] else (yield from self._unnumbered_ending())
            return Opening(0, word, start=self.scanner.offset - len(word) - 1) if word else None
        number, char, name = int(head["number"]), self.scanner.next, self._tool(name) or name
        if char == "(":
            start = self.scanner.offset_of(head, "name")
            self.scanner.advance()
            ends_plan = (
                name not in self._tool_names and not head["gap"] and name.lower() in ("join", "finish")
            )
            return Opening(number, name.lower() if ends_plan else name, start=start)
        if name == "join" and char in ("", "\n", "<"):
            return Opening(number, name)
        if name.lower() in map(str.lower, self._tool_names) and (
            yield from self._misplaced_arguments(char, head["gap"])
        ):
            return Opening(number, name, f"bad syntax: write {name}(...), with its arguments in parentheses")
        return None if char == "\n" else (yield from self._prefixed_call(number))

    def _tool(self, written: str) -> str | None:
        if written in self._tool_names:
            return written
        return None if self.scanner.is_format_1 else tool_named(written, self._tool_names)

    def _prefixed_call(self, number: int) -> Reading[Opening | None]:
        """A known tool's call after a variable, a word such as `await`, or a line break."""
        name = self._tool((yield from self.scanner.take(_LEAD_IN))["name"] or "")
        if name and self.scanner.next == "(":
            return Opening(
                number, name, f"bad syntax: write {number}. {name}(...), with no variable or other word"
            )
        return None

    def _unnumbered_ending(self) -> Reading[str]:
        # Before any task, a capitalised `Finish(` is the joiner's label, and no end of a plan.
        if (yield from self.scanner.peek()) not in (("j", "f", "J", "F") if self._any_task else ("j", "f")):
            return ""
        return (yield from self.scanner.take_word(("join(", "finish("))).removesuffix("(")

    def _misplaced_arguments(self, char: str, gap: str) -> Reading[bool]:
        """Tell whether what follows a tool's name was meant as its arguments."""
        if char == "'" and not gap:
            return not (yield from self.scanner.comes("'s "))
        if char == ":":
            self.scanner.advance()
            yield from self.scanner.take(GAP)
            return self.scanner.next in (*QUOTES, "[", "{", "$")
        return char in (*QUOTES, "[", "{", "$", "\n", "")

    def _interruption(self) -> Reading[object]:
        if (yield from self.scanner.peek()) == "<":
            return (yield from self.scanner.take_word(END_OF_PLAN)) or (
                yield from opens_thinking(self.scanner)
            )
        return (yield from self._opening())


def calls_inside_strings(strings: list[str], broken_task: int) -> list[InvalidCall]:
    """The task lines within the strings of a broken call. Perhaps a quote was missing, but they never run."""
    cause = f"bad syntax: it is inside a string of task {broken_task}, whose quotes may not be closed"
    faults = []
    for line in (line.lstrip() for string in strings for line in fold(string).split("\n")[1:]):
        head = _HEAD.match(line)
        if head and head["name"] not in (None, "join") and line.startswith("(", head.end()):
            faults.append(InvalidCall(int(head["number"]), head["name"], cause))
    return faults
