"""The lines of a plan. Each is given the moment it ends.

Most lines are one plain call, which `CallParser` reads at little cost, and `simple_calls.py` at less. Any
other is read again from its start, as a Python expression.
"""

import re
from collections.abc import Collection, Container

from fanjoin.kernel.records import EXPRESSION
from fanjoin.kernel.tools.names import folded
from fanjoin.planners.interpreter.checker import BUILT_INS
from fanjoin.planners.language.arguments import ArgumentReader
from fanjoin.planners.language.call_parser import GAP, SEPARATORS, CallParser, Opening, calls_inside_strings
from fanjoin.planners.language.expressions import ExpressionReader
from fanjoin.planners.language.identifiers import NAME_CHARS, TOOL_NAME
from fanjoin.planners.language.labels import END_OF_PLAN, Label
from fanjoin.planners.language.names import REFERENCE, Names
from fanjoin.planners.language.previews import preview_answer
from fanjoin.planners.language.prose import Prose
from fanjoin.planners.language.scanner import LINE, WHITESPACE, Reading, fold
from fanjoin.planners.language.simple_calls import SIMPLE_LINE, simple_call
from fanjoin.planners.language.statements import Call, End, Expression, InvalidCall, Statement
from fanjoin.planners.language.stray_calls import tries_to_call
from fanjoin.planners.language.strings import QUOTES, BadSyntax

RUNAWAY_LINES = 5

# Every part is optional, because the scanner waits for as long as the text so far matches.
_NUMBERING = re.compile(
    r"""[ \t*`•>+-]{0,64} (?P<dollar>\$\{?)?
    (?:(?P<number>[0-9]{1,9}) \}? [ *`]{0,8}
        (?:(?P<mark>(?(dollar)[=:]|[.):=])) (?P<gap>[ \t*`]{0,64}))?)?""",
    re.VERBOSE,
)
_WORDS = re.compile(rf"(?:(?P<first>{TOOL_NAME})(?P<gap>[ \t]{{0,8}})(?P<second>[^\W\d]\w{{0,7}}|==?)?)?")
_OPERATOR_WORDS = ("if", "in", "is", "not", "and", "or")
_ARGUMENT = re.compile(rf"[ \t]{{0,8}}(?P<word>[{NAME_CHARS}]{{0,128}})")
# After a whole call, the first is more of an expression even if the line is faulty. The second is a remark
# even if Python can read it.
_OPERAND = re.compile(
    rf"""[ \t`]*(?:[-+*/%<>]|//|[<>=!]=|&&|\|\|)[ \t`]*(?:\$[0-9{{]|[0-9]|{TOOL_NAME}\()
    | \.\w | \[ | \ if\ (?:\S+\ ?[<>=!]|.*\ else\ )""",
    re.VERBOSE,
)
_REMARK = re.compile(r"""[ \t]*(?:,|//|-(?=\ *[^\x00-\x7f]))\ *[^\W\d][^$("']*""")
_FORM = '1. tool("text")'
_NOT_AN_EXPRESSION = "bad syntax: a numbered line is one Python expression, with no words around it"


class PlanParser(CallParser):
    """The parser of a plan. It gives statements, of which a `finish` is the last, and then perhaps an `End`.

    Args:
        known: The numbers and names of the lines of earlier replies.
        previews: Whether to give the pieces of a `finish("...")` as they come.
    """

    def __init__(
        self, tool_names: Collection[str], known: Container[int | str] = (), *, previews: bool = False
    ) -> None:
        self._names, self._previews = Names(tool_names, known), previews
        self._prose_seen = Prose()
        self._idle_lines = self._read_to = 0
        self._is_whole_line = False
        self._ended_at: int | None = None
        super().__init__(tool_names)

    @property
    def text(self) -> str:
        if self._ended_at is None or self.holds_writes:
            return self.scanner.since(0)
        return self.scanner.since(0)[: self._ended_at] + self._missing_end

    @property
    def holds_writes(self) -> str | None:
        return self._prose_seen.holds_writes

    @property
    def ran_away(self) -> str | None:
        if self._idle_lines < RUNAWAY_LINES:
            return None
        return f"it was stopped after {RUNAWAY_LINES} numbered lines in a row that use no tool and no result"

    def _read_lines(self, opening: Opening | None = None) -> Reading[None]:
        if self._prose_seen.is_excused and (yield from self.scanner.skip(SEPARATORS)) == "\n":
            self._prose_seen.is_excused = False
        goes_on = opening is None or (yield from self._task(opening))
        while goes_on:
            yield from self._simple_calls()
            if not (yield from self.scanner.skip(WHITESPACE)):
                return
            start = self.scanner.offset
            if not (opening := (yield from self._opening_at(start))):
                self.scanner.rewind(start)
            goes_on = yield from self._task(opening) if opening else self._line_of_prose()
            if opening and opening.name in self._tool_names:
                self._idle_lines = 0
            elif goes_on and self._any_task and self._runs_away(fold(self.scanner.since(start))):
                return
        yield from self._after_the_end()

    def _simple_calls(self) -> Reading[None]:
        """Read lines for as long as each is a simple call of a tool."""
        scanner = self.scanner
        while True:
            line = yield from scanner.take(SIMPLE_LINE)
            number, _, end = line.groups()
            call = None if end is None else simple_call(int(number), scanner.as_written(line, "call"))
            if call is None or call.name not in self._tool_names:
                break
            self._any_task, self._idle_lines = True, 0
            self._prose_seen.add_task()
            self._give(call, call.text)
        scanner.rewind(scanner.offset_of(line, 0))

    def _runs_away(self, line: str) -> bool:
        if (numbering := _NUMBERING.match(line)) and numbering["mark"]:
            is_idle = not (self._names.calls_in(line) or REFERENCE.search(line, numbering.end()))
            self._idle_lines = self._idle_lines + 1 if is_idle else 0
        return self._idle_lines == RUNAWAY_LINES

    def _after_the_end(self) -> Reading[None]:
        self._prose_seen.is_closed, self._ended_at = True, self.scanner.offset
        self._found.append(End())
        if self._missing_end:
            yield from self.scanner.take(GAP)
            yield from self.scanner.take_word([")"])
        while not self._prose_seen.holds_writes and (yield from self.scanner.skip(WHITESPACE)):
            yield from self._prose()

    # Telling a task from prose

    def _opening(self) -> Reading[Opening | None]:
        return self._opening_at(self.scanner.offset)

    def _opening_at(self, start: int) -> Reading[Opening | None]:
        call = yield from super()._opening()
        if call and not call.fault and (call.name in self._tool_names or call.name in ("join", "finish")):
            return call
        if call and not call.fault and call.name not in BUILT_INS and (yield from self._has_arguments(call)):
            return call  # of an unknown tool
        after_call = self.scanner.offset
        self.scanner.rewind(start)
        other = yield from self._other_opening()
        is_invalid = other and other.read and isinstance(other.read[0], InvalidCall)
        if other and not (is_invalid and call and call.fault):  # that fault says more
            return other
        if call and call.fault:
            self.scanner.rewind(after_call)
        return call if call and call.fault else None

    def _tool(self, written: str) -> str | None:
        """If a line is named `tools`, `tools.get(...)` is a method of its value."""
        owner, dot, _ = written.partition(".")
        is_method = dot and written not in self._tool_names and self._names.is_line(owner)
        return None if is_method else super()._tool(written)

    def _has_arguments(self, call: Opening) -> Reading[bool]:
        """`1. Oslo (Norway)` and `1. Item(s)` are prose. `1. hit.get(...)` is an expression."""
        start = self.scanner.offset
        if self._names.is_line(call.name.partition(".")[0]) or call.start + len(call.name) + 1 < start:
            return False
        word, following = (yield from self.scanner.take(_ARGUMENT))["word"], self.scanner.next
        self.scanner.rewind(start)
        return self._any_task or (following == "=" if word else following in (*QUOTES, "$", ")"))

    def _other_opening(self) -> Reading[Opening | None]:
        numbering = yield from self.scanner.take(_NUMBERING)
        if not numbering["mark"] or (not numbering["gap"] and self.scanner.next.isdigit()):
            return None
        number, variable, start = int(numbering["number"]), None, self.scanner.offset
        words = yield from self.scanner.take(_WORDS)
        if words["second"] == "=" and words["first"].isidentifier():
            yield from self.scanner.take(GAP)
            variable, start = folded(words["first"]), self.scanner.offset
            words = yield from self.scanner.take(_WORDS)
            name = self._tool(words["first"] or "")
            if name and not words["second"] and self.scanner.next == "(":
                self.scanner.advance()
                return Opening(number, name, start=start, variable=variable)
        # Two words in a row are prose, which can then stream without waiting for the end of its line.
        is_word = words["second"] and words["second"] not in (*_OPERATOR_WORDS, "==")
        if is_word and words["first"] not in ("not", "lambda"):
            return None
        return (
            yield from self._expression_opening(Opening(number, EXPRESSION, start=start, variable=variable))
        )

    def _expression_opening(self, opening: Opening) -> Reading[Opening | None]:
        found, reader = opening.read = yield from self._expression(opening)
        if isinstance(found, Expression):
            kind = self._names.kind_of(found)
            opening.is_literals = kind == "literals"
            return None if kind == "prose" else opening
        text = fold(self.scanner.since(opening.start))
        is_code = reader.has_long_string or self._names.is_meant_as_code(text, in_plan=self._any_task)
        return opening if is_code else None

    def _interruption(self) -> Reading[object]:
        if (yield from self.scanner.peek()) == "<":
            return (yield from super()._interruption())
        if (yield from self.scanner.lookahead(super()._opening())):
            return True
        numbering = yield from self.scanner.take(_NUMBERING)
        return numbering["mark"] == "." and numbering["gap"] and self.scanner.next not in ",+-*/)]}\n"

    # Reading a task

    def _task(self, opening: Opening) -> Reading[bool]:
        if opening.name == "join":
            self._prose_seen.add_join()
            return (yield from super()._task(opening))
        self._any_task = True
        self._prose_seen.add_task()
        if opening.fault:
            self._names.written.add(opening.number)
            return (yield from super()._task(opening))
        if opening.name == "finish" and self._previews:
            yield from preview_answer(self.scanner, self._tool_names, self._found.append)
        call = None if opening.read else (yield from self._plain_call(opening))
        if call and ((is_alone := self.scanner.next == "\n") or (yield from self._ends_after_call(opening))):
            self._give(call, opening.start)
            return call.name != "finish" and (is_alone or (yield from self._after_call()))
        return (yield from self._other_task(opening, call))

    def _plain_call(self, opening: Opening) -> Reading[Call | None]:
        reader = ArgumentReader(self.scanner, self._interruption, references=True, is_strict=True)
        try:
            arguments = yield from reader.arguments()
        except BadSyntax:
            return None
        if reader.has_comment:
            self._prose_seen.add("#")
        return Call(opening.number, opening.name, arguments, opening.variable)

    def _ends_after_call(self, opening: Opening) -> Reading[bool]:
        """Whether what follows a whole call cannot be more of an expression."""
        opening.end = self.scanner.offset
        if (yield from self.scanner.skip(SEPARATORS)) in "\n#(" or (
            yield from self.scanner.lookahead(super()._opening())
        ):
            return True
        if self.scanner.next == ".":
            start = self.scanner.offset
            self.scanner.advance()
            is_full_stop = not (yield from self.scanner.peek()).isidentifier()
            self.scanner.rewind(start)
            return is_full_stop
        return (yield from self.scanner.comes(*END_OF_PLAN))

    def _other_task(self, opening: Opening, call: Call | None) -> Reading[bool]:
        found, reader = opening.read or (yield from self._expression(opening, call))
        self._give_line(opening, found, reader)
        if found.name == "finish":
            return False
        if isinstance(found, InvalidCall):
            self._found += calls_inside_strings(reader.strings, opening.number)
        return reader.interrupted or (yield from self._prose())

    def _give_line(self, opening: Opening, found: Statement, reader: ExpressionReader) -> None:
        if reader.has_comment:
            self._prose_seen.add("#")
        self._give(found, found.source if isinstance(found, Expression) else opening.start)
        if opening.is_literals:
            self._prose_seen.unused.append({found.number, found.variable})

    def _expression(
        self, opening: Opening, call: Call | None = None
    ) -> Reading[tuple[Statement, ExpressionReader]]:
        """Read the line from its start. If it is a whole call and a remark, stop after the call."""
        scanner, name = self.scanner, "finish" if opening.name == "finish" else EXPRESSION
        scanner.rewind(opening.start)
        # Lines within a bracket that led nowhere are read one by one, or each could go through all the rest.
        interrupts = scanner.peek if opening.start < self._read_to else self._interruption
        reader = ExpressionReader(scanner, interrupts, self._tool_names)
        try:
            tree = yield from reader.line()
            rest = fold(scanner.since(opening.end)) if opening.end else ""
            if _REMARK.fullmatch(rest) and not self._names.lines_in(rest):
                raise BadSyntax("bad syntax: words follow the call")
        except BadSyntax as error:
            self._read_to = max(self._read_to, scanner.offset)
            if not reader.interrupted:
                yield from scanner.skip(LINE)
            invalid = InvalidCall(opening.number, opening.name, str(error), opening.variable)
            first = None if call else reader.first_call()
            end = first[1] if first else opening.end
            if end is None or reader.has_long_string or _OPERAND.match(fold(scanner.since(end))):
                return invalid, reader
            scanner.rewind(end)
            reader.interrupted = False
            if first is None:
                return call or invalid, reader
            tree = first[0]
        source = scanner.since(opening.start).strip(" \t`")
        return Expression(opening.number, name, source, tree, opening.variable), reader

    def _give(self, statement: Statement, text: str | int) -> None:
        """`text` is the line, or its offset."""
        if prose := self._prose_seen.unused:
            used = self._names.lines_in(fold(text if isinstance(text, str) else self.scanner.since(text)))
            prose[:] = [line for line in prose if line.isdisjoint(used)]
        self._names.written.add(statement.number)
        if statement.variable:
            self._names.written.add(statement.variable)
        self._found.append(statement)

    # Prose

    def _line_of_prose(self) -> Reading[bool]:
        self._is_whole_line = True
        goes_on = yield from self._prose()
        self._is_whole_line = False
        return goes_on

    def _passed(self, text: str, label: Label | None) -> None:
        if label and label.kind == "thought" and not self._prose_seen.is_closed:
            self._prose_seen.add_thought()
            return
        if not (self._prose_seen.is_excused or self._prose_seen.is_closed):
            self._found += self._unread_code(text, is_whole_line=self._is_whole_line)
        self._prose_seen.add(text)

    def _unread_code(self, text: str, *, is_whole_line: bool = True) -> list[InvalidCall]:
        """A call among words, or one without a number, is rejected rather than dropped in silence."""
        numbering = _NUMBERING.match(text := fold(text).strip())
        assert numbering is not None
        rest, number = text[numbering.end() :], int(numbering["number"] if numbering["mark"] else 0)
        called = self._names.calls_in(text.partition("#")[0])
        if is_whole_line and numbering["mark"] and self._names.is_meant_as_code(rest, in_plan=self._any_task):
            cause = _NOT_AN_EXPRESSION
        elif tries_to_call(text, self._tool_names) or (called and not is_whole_line and text[0] not in "-("):
            cause = f"bad syntax: number each line, and give it one call or expression, as in {_FORM}"
        else:
            return []
        return [InvalidCall(number, called[0] if called else EXPRESSION, cause)]
