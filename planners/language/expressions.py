"""Reading a line that is a Python expression.

The reader finds where the line ends, and spells what Python lacks (`$1`, `[*]`, a tool's name with a hyphen)
in a way that Python's parser takes. Strings are read by the plan's own rules, so Python gets only their
numbers. Both are put back in the syntax tree. Nothing here is run.
"""

import ast
import keyword
import re
import warnings
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any, cast

from fanjoin.kernel.tools.names import is_name_char
from fanjoin.planners.language.backslashes import spell_out, spell_out_parts
from fanjoin.planners.language.identifiers import NAME_CHARS, TOOL_NAME
from fanjoin.planners.language.labels import END_OF_PLAN, opens_thinking
from fanjoin.planners.language.scanner import LINE, Reading, Scanner, fold
from fanjoin.planners.language.strings import (
    MAX_NESTING,
    NUMBER,
    QUOTES,
    BadSyntax,
    Template,
    read_opening_quote,
    read_quoted,
    with_references,
    within_text,
)

MAX_CODE_CHARS = 20_000

# A letter that no keyboard has starts the names that stand for something else.
_MARK = "\u01c2"
_TEXT, _FIELD, _NO_ELSE = (_MARK + each for each in ("text", "field", "nothing"))

_CODE = re.compile(r"""[^\n"'“‘()\[\]{}#/<:!]*""")
_SPACES = re.compile(r"[^\S\n]*")
_PREFIX = re.compile(r"(?<![\w.])(?:[rf]|rf|fr)\Z", re.IGNORECASE)
_F_TEXT = re.compile(r"""[^"'”’＂＇\\{}$\r\n]*""")
_BRACED_NUMBER = re.compile(r"(?:\$(?:\{[0-9]?)?)?")
_FORMAT = re.compile(r"""(?:!(?P<conversion>[rs])?)?(?::(?P<spec>[^{}"\n]{0,64}))?""")
_BEFORE_TOOL = rf"(?<![{NAME_CHARS}.])(?:functions\.)?"
_CLOSING_MARKS = " \t`*.,;!"
_FOREIGN = re.compile(
    rf"""\$\{{\ *(?P<braced>{NUMBER})(?P<path>[^{{}}]{{0,256}})\}} | \$(?P<bare>{NUMBER})(?![0-9])
    | (?P<star>\[\ *\*\ *\])
    | (?<=[{NAME_CHARS})\]]\.)(?P<attribute>{"|".join(keyword.kwlist)})(?![{NAME_CHARS}])
    | (?<=[(,])\ *(?P<parameter>{TOOL_NAME})(?=\ *=[^=])""",
    re.VERBOSE,
)


class ExpressionReader:
    """The reader of one line.

    Args:
        interrupts: Tells, at the start of a line, whether that line ends an unclosed bracket.
    """

    def __init__(
        self, scanner: Scanner, interrupts: Callable[[], Reading[object]] | None, tool_names: Collection[str]
    ) -> None:
        self._in, self._interrupts, self._tool_names = scanner, interrupts, tool_names
        self._code: list[str] = []
        self._values: list[Any] = []
        self._names: list[str] = []
        self._brackets: list[bool] = []
        """For each one that is open, whether it is a call's."""
        self._string_ended: tuple[int, bool] | None = None
        """How much code there was after the last string, and whether that was an f-string."""
        self._first_call: tuple[int, int] | None = None
        """How much code there was, and the cursor, when the first parenthesis closed."""
        self.strings: list[str] = []
        self.has_comment = self.has_long_string = self.interrupted = False

    def line(self) -> Reading[ast.expr]:
        """Read up to the line's end. An `if` without `else` has `None` there. Raises `BadSyntax`."""
        yield from self._read_code()
        return self._parse(self._code)

    def first_call(self) -> tuple[ast.expr, int] | None:
        """If the line begins with a whole call: that, and the offset of what follows it."""
        if self._first_call is None or self.has_long_string:
            return None
        try:
            tree = self._parse(self._code[: self._first_call[0]])
        except BadSyntax:
            return None
        return (tree, self._first_call[1]) if isinstance(tree, ast.Call) else None

    def field(self) -> Reading[ast.expr | None]:
        """Read the `{...}` of an f-string that comes next, if one does."""
        return self._parse(self._code) if (yield from self._read_field()) else None

    def _read_code(self, *, in_field: bool = False) -> Reading[None]:
        outer = len(self._brackets)
        while True:
            start = self._in.offset
            char = yield from self._in.skip(_CODE)
            self._code.append(fold(self._in.since(start)))
            is_outermost = len(self._brackets) == outer
            if char in QUOTES:
                yield from self._read_string()
            elif not char:
                if self._brackets:
                    raise BadSyntax("cut off: the reply ended inside the call")
                return
            elif is_outermost and (yield from self._ends_here(char, in_field)):
                return
            elif char == "\n":
                yield from self._next_line()
            elif char == "#" or (char == "/" and (yield from self._opens_json_comment())):
                self.has_comment = True
                yield from self._in.skip(LINE)
            else:
                self._take_mark(char, outer)

    def _ends_here(self, char: str, in_field: bool) -> Reading[bool]:
        if in_field:
            return char in "}:\n" or (char == "!" and not (yield from self._in.comes("!=")))
        if char == "<":
            return (yield from self._in.comes(*END_OF_PLAN)) or (
                yield from self._in.lookahead(opens_thinking(self._in))
            )
        return char == "\n"

    def _take_mark(self, char: str, outer: int) -> None:
        if char in "([{":
            self._brackets.append(char == "(" and is_name_char(self._in.previous or " "))
            if len(self._brackets) > MAX_NESTING + 1:
                raise BadSyntax(f"bad syntax: values are nested more than {MAX_NESTING} deep")
        self._in.advance()
        self._code.append(char)
        if char in ")]}":
            if len(self._brackets) == outer:
                raise BadSyntax(f"bad syntax: {char!r} closes nothing")
            self._brackets.pop()
            if not self._brackets and self._first_call is None:
                self._first_call = (len(self._code), self._in.offset)

    def _opens_json_comment(self) -> Reading[bool]:
        """`//` divides, except where no value stands before it."""
        before = "".join(self._code[-2:]).rstrip()
        return before.endswith((",", "(", "[", "{")) and (yield from self._in.comes("//"))

    def _next_line(self) -> Reading[None]:
        self._in.advance()
        yield from self._in.skip(_SPACES)
        if self._interrupts is not None and (yield from self._in.lookahead(self._interrupts())):
            self.interrupted = True
            raise BadSyntax("bad syntax: the call was never closed")
        self._code[-1] += " "

    # Strings

    def _read_string(self) -> Reading[None]:
        prefix = found.group().lower() if (found := _PREFIX.search(self._code[-1][-3:])) else ""
        if self._in.previous.isalnum() and not prefix:
            raise BadSyntax("bad syntax: a quote follows a word")
        self._code[-1] = self._code[-1][: len(self._code[-1]) - len(prefix)]
        if (last := self._string_ended) and (last[1] or "f" in prefix):
            is_adjacent = len(self._code) - last[0] < 9 and not "".join(self._code[last[0] :]).strip()
            self._code += ["+"] * is_adjacent  # Python joins adjacent strings, but an f-string is a call here
        # Outside a call, a quote may be prose. It must not swallow the lines that follow.
        multiline = any(self._brackets)
        if "f" in prefix:
            yield from self._read_f_string(raw="r" in prefix, multiline=multiline)
        else:
            body, is_closed = yield from read_quoted(self._in, multiline=multiline)
            self._note_string(body, is_closed)
            body = spell_out(body, raw=bool(prefix), has_references=True)
            self._add_value(with_references(body, is_strict=True))
        self._string_ended = (len(self._code), "f" in prefix)
        if (yield from self._in.peek()).isalnum() and not (yield from self._in.comes(*keyword.kwlist)):
            raise BadSyntax("bad syntax: a word follows a string; look to its quotes")

    def _read_f_string(self, *, raw: bool, multiline: bool) -> Reading[None]:
        start, closer = self._in.offset, fold((yield from read_opening_quote(self._in)))
        pieces: list[str] = []
        texts: dict[int, str] = {}  # by their places among the values
        self._code.append(f" {_TEXT}(")
        while not (yield from self._in.take_word([closer])):
            char = yield from self._in.peek()
            if not char or (char == "\n" and not multiline and len(closer) == 1):
                self._note_string(self._in.since(start), is_closed=False)
            if piece := (yield from self._in.piece(_F_TEXT)):
                pieces.append(piece)
            elif doubled := (yield from self._in.take_word(["{{", "}}"])):
                pieces.append(doubled[0])
            elif (yield from self._in.lookahead(self._opens_field())):
                texts[self._leave_place()] = "".join(pieces)
                pieces.clear()
                yield from self._read_field()
                self._code.append(",")
            else:
                pieces.append(self._in.advance())
                if char == "\\" and (yield from self._in.peek()) not in ("", "{"):
                    pieces.append(self._in.advance())
        self._note_string(self._in.since(start), is_closed=True)
        texts[self._leave_place()] = "".join(pieces)
        bodies = spell_out_parts([*texts.values()], raw=raw, has_references=True)
        for place, body in zip(texts, bodies, strict=True):
            text = within_text(body)
            self._values[place] = (
                replace(text, is_strict=len(texts) > 1) if isinstance(text, Template) else text
            )
        self._code.append(")")

    def _opens_field(self) -> Reading[str]:
        """Pass `{`, or the `${` of `${1}`, which means `{$1}`."""
        start = self._in.offset
        is_reference = len((yield from self._in.take(_BRACED_NUMBER)).group()) == 3
        self._in.rewind(start)
        return (yield from self._in.take_word(["${" if is_reference else "{"]))

    def _read_field(self) -> Reading[bool]:
        if not (opener := (yield from self._opens_field())):
            return False
        self._code.append(f"{_FIELD}(({opener[:-1]}")
        self._brackets.append(False)
        if len(self._brackets) > MAX_NESTING:
            raise BadSyntax(f"bad syntax: values are nested more than {MAX_NESTING} deep")
        yield from self._read_code(in_field=True)
        self._brackets.pop()
        how = yield from self._in.take(_FORMAT)
        if not (yield from self._in.take_word(["}"])):
            raise BadSyntax("bad syntax: in an f-string, write {value} or {value:.2f}, and {{ for a brace")
        self._code.append("),")
        self._add_value((how["conversion"], how["spec"] or ""))
        self._code.append(")")
        return True

    def _leave_place(self) -> int:
        """For a text of an f-string. Only the whole string tells what its backslashes mean."""
        self._add_value(None)
        self._code.append(",")
        return len(self._values) - 1

    def _add_value(self, value: Any) -> None:
        self._code.append(f' "{len(self._values)},"')
        self._values.append(value)

    def _note_string(self, body: str, is_closed: bool) -> None:
        self.strings.append(body)
        self.has_long_string |= "\n" in fold(body)
        if not is_closed:
            is_cut = not self._in.next
            raise BadSyntax(
                "cut off: the reply ended inside a string" if is_cut else "bad syntax: a quote is open"
            )

    # Parsing

    def _parse(self, pieces: list[str]) -> ast.expr:
        code = "".join(pieces).strip().rstrip(_CLOSING_MARKS)
        if len(code) > MAX_CODE_CHARS:
            raise BadSyntax(
                f"too large: an expression may have {MAX_CODE_CHARS:,} characters outside its strings"
            )
        odd = [name for name in self._tool_names if not _is_python_name(name) and name in code]
        for name in sorted(odd, key=len, reverse=True):
            code = re.sub(rf"{_BEFORE_TOOL}{re.escape(name)}(?= *\()", self._stand_in(name), code)
        code = _FOREIGN.sub(self._in_python, code).lstrip()
        try:
            try:
                tree = _python(code)
            except SyntaxError:
                if not re.search(r"\bif\b", code):
                    raise
                tree = _python(f"{code} else {_NO_ELSE}")
            restored: ast.expr = _Restorer(self._names, self._values).visit(tree)
        except (SyntaxError, ValueError) as error:
            said = error.msg.partition(". ")[0] if isinstance(error, SyntaxError) else "invalid characters"
            detail = "" if said == "invalid syntax" else f"{said[:200]}; "
            raise BadSyntax(
                f"bad syntax: {detail}a line is one Python expression, and nothing else"
            ) from None
        except (RecursionError, MemoryError):
            raise BadSyntax("bad syntax: the expression is nested too deeply; use several lines") from None
        return restored

    def _in_python(self, found: re.Match[str]) -> str:
        if found["star"]:
            return "[...]"
        if number := found["braced"] or found["bare"]:
            return f" {self._stand_in(f'${number}')}{found['path'] or ''}"
        name = found["attribute"] or found["parameter"]
        return name if _is_python_name(name) else self._stand_in(name)

    def _stand_in(self, name: str) -> str:
        self._names.append(name)
        return f"{_MARK}{len(self._names) - 1}"


class _Restorer(ast.NodeTransformer):
    """Puts back what the reader had replaced."""

    def __init__(self, names: list[str], values: list[Any]) -> None:
        self._names = {f"{_MARK}{at}": name for at, name in enumerate(names)}
        self._values = values

    def visit_Constant(self, node: ast.Constant) -> ast.AST:
        if not isinstance(node.value, str):
            return node
        parts: list[ast.expr] = [ast.Constant(self._values[int(at)]) for at in node.value.split(",")[:-1]]
        return parts[0] if len(parts) == 1 else ast.JoinedStr(parts)

    def visit_Name(self, node: ast.Name) -> ast.AST | None:
        return ast.Name(self._names.get(node.id, node.id))

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        return ast.Attribute(self.visit(node.value), self._names.get(node.attr, node.attr))

    def visit_keyword(self, node: ast.keyword) -> ast.AST:
        return ast.keyword(node.arg and self._names.get(node.arg, node.arg), self.visit(node.value))

    def visit_IfExp(self, node: ast.IfExp) -> ast.AST:
        has_else = not (isinstance(node.orelse, ast.Name) and node.orelse.id == _NO_ELSE)
        otherwise: Any = self.visit(node.orelse) if has_else else None
        return ast.IfExp(self.visit(node.test), self.visit(node.body), otherwise)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        match node:
            case ast.Call(ast.Name(name), [value, ast.Constant(how)]) if name == _FIELD:
                conversion, spec = cast(tuple[str | None, str], how)
                return ast.FormattedValue(value, ord(conversion) if conversion else -1, ast.Constant(spec))
            case ast.Call(ast.Name(name), parts) if name == _TEXT:
                return ast.JoinedStr(parts)
        return node


def _python(code: str) -> ast.expr:
    with warnings.catch_warnings(action="ignore"):  # such as for `1if`, which is not the host's concern
        return ast.parse(code, mode="eval").body


def _is_python_name(name: str) -> bool:
    """Python would change a letter such as µ, so only ASCII is passed as it is."""
    return name.isascii() and name.isidentifier() and not keyword.iskeyword(name)
