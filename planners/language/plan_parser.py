"""The lines of a plan. Each task is given the moment its closing parenthesis arrives."""

import re
from collections.abc import Collection
from dataclasses import dataclass

from fanjoin.planners.language.arguments import ArgumentReader, Arguments
from fanjoin.planners.language.labels import THINKING_ENDS, opens_thinking, read_label, skip_thinking
from fanjoin.planners.language.scanner import LINE, WHITESPACE, Parser, Reading, fold
from fanjoin.planners.language.strings import QUOTES, BadSyntax

_END_OF_PLAN = ("<end_of_plan>",)

# Every part is optional, because the scanner waits for as long as the text so far matches.
_HEAD = re.compile(
    r"""[ \t*`•>+-]{0,64}
    (?P<dollar>\$\{?)?
    (?:(?P<number>[0-9]{1,9}) \}? [ *`]{0,8}
        (?:(?P<mark>(?(dollar)[=:]|[.):=])) [ \t*`]{0,64}
            (?:(?P<name>[^\W\d][\w.-]{0,127}) [*`]{0,8} (?P<gap>[ \t]{0,64}))?
        )?
    )?""",
    re.VERBOSE,
)
_LEAD_IN = re.compile(r"(?:\$[0-9]{0,9})?[\s=:`]{0,16}(?P<name>[^\W\d][\w.-]{0,127})?")
_GAP = re.compile(r"[ \t]{0,64}")
_SEPARATORS = re.compile(r"[ \t,;`*]*")
_PROSE = re.compile(r"[^\n<]*")


@dataclass(slots=True)
class Call:
    """A numbered call, as the plan wrote it."""

    number: int
    name: str
    arguments: Arguments


@dataclass(slots=True)
class InvalidCall:
    """A numbered call that cannot run."""

    number: int
    name: str
    cause: str


Statement = Call | InvalidCall


@dataclass(slots=True)
class Opening:
    """The start of a task's line, `N. name(`."""

    number: int
    name: str
    fault: str | None = None
    """Why what follows the name is no argument list. If it is one, its parenthesis has been passed."""


class PlanParser(Parser[Statement]):
    """The parser of a plan, which gives `Call`s and `InvalidCall`s.

    A `finish` is given like a call, and is the last.
    """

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

    def _read(self) -> Reading[None]:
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
            self._found += _calls_inside_strings(reader.strings, opening.number)
            return reader.interrupted or (yield from self._prose())
        return opening.name != "finish" and (yield from self._after_call())

    def _after_call(self) -> Reading[bool]:
        if (yield from self.scanner.skip(_SEPARATORS)) == "\n":
            return True
        start = self.scanner.offset
        if not (another := (yield from self.scanner.attempt(self._opening()))):
            return (yield from self._prose())
        self.scanner.rewind(start)
        another.fault = "bad syntax: a task must start its own line"
        return (yield from self._task(another))

    def _prose(self) -> Reading[bool]:
        """Pass the rest of a line, and tell whether the plan goes on."""
        start = self.scanner.offset
        if (yield from self.scanner.take_word(("#", "//"))):
            yield from self.scanner.skip(LINE)
        label = yield from self.scanner.attempt(read_label(self.scanner))
        while (yield from self.scanner.skip(_PROSE)) == "<":
            at_start = self.scanner.offset == start
            if (yield from skip_thinking(self.scanner)) or (yield from self.scanner.take_word(THINKING_ENDS)):
                break
            if not (yield from self.scanner.take_word(_END_OF_PLAN)):
                self.scanner.advance()
            elif at_start:
                return False
            elif self._any_task and not label and (yield from self.scanner.skip(_SEPARATORS)) in ("\n", ""):
                # The mark ends a line after the tasks. Elsewhere, the model is only quoting its instructions.
                return False
        return True

    def _opening(self) -> Reading[Opening | None]:
        """Read `N. name(`, or what was meant as that. For `Scanner.attempt`."""
        head = yield from self.scanner.take(_HEAD)
        if not (name := head["name"]):
            if head["mark"]:
                return (yield from self._prefixed_call(int(head["number"])))
            word = "" if head["number"] or head["dollar"] else (yield from self._unnumbered_ending())
            return Opening(0, word) if word else None
        number, char = int(head["number"]), self.scanner.next
        if char == "(":
            self.scanner.advance()
            ends_plan = (
                name.lower() in ("join", "finish") and not head["gap"] and name not in self._tool_names
            )
            return Opening(number, name.lower() if ends_plan else name)
        if name == "join" and char in ("", "\n", "<"):
            return Opening(number, name)
        if name.lower() in map(str.lower, self._tool_names) and (
            yield from self._misplaced_arguments(char, head["gap"])
        ):
            return Opening(number, name, f"bad syntax: write {name}(...), with its arguments in parentheses")
        return None if char == "\n" else (yield from self._prefixed_call(number))

    def _prefixed_call(self, number: int) -> Reading[Opening | None]:
        """A known tool's call after a variable, a word such as `await`, or a line break."""
        name = (yield from self.scanner.take(_LEAD_IN))["name"]
        if name in self._tool_names and self.scanner.next == "(":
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
            return not (yield from self.scanner.lookahead(self.scanner.take_word(["'s "])))
        if char == ":":
            self.scanner.advance()
            yield from self.scanner.take(_GAP)
            return self.scanner.next in (*QUOTES, "[", "{", "$")
        return char in (*QUOTES, "[", "{", "$", "\n", "")

    def _interruption(self) -> Reading[object]:
        if (yield from self.scanner.peek()) == "<":
            return (yield from self.scanner.take_word(_END_OF_PLAN)) or (
                yield from opens_thinking(self.scanner)
            )
        return (yield from self._opening())


def _calls_inside_strings(strings: list[str], broken_task: int) -> list[InvalidCall]:
    """The task lines within the strings of a broken call. Perhaps a quote was missing, but they never run."""
    cause = f"bad syntax: it is inside a string of task {broken_task}, whose quotes may not be closed"
    faults = []
    for line in (line.lstrip() for string in strings for line in fold(string).split("\n")[1:]):
        head = _HEAD.match(line)
        if head and head["name"] not in (None, "join") and line.startswith("(", head.end()):
            faults.append(InvalidCall(int(head["number"]), head["name"], cause))
    return faults
