"""The arguments of one call: Python or JSON literals, and references."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from fanjoin.kernel.tools.tool import AnyTool
from fanjoin.planners.interpreter.checker import by_name
from fanjoin.planners.interpreter.paths import with_backslashes
from fanjoin.planners.language.backslashes import spell_out
from fanjoin.planners.language.identifiers import NAME_CHARS
from fanjoin.planners.language.scanner import LINE, Reading, Scanner
from fanjoin.planners.language.strings import (
    MAX_NESTING,
    NUMBER,
    QUOTES,
    BadSyntax,
    Ref,
    read_quoted,
    unescape,
    with_references,
)

_SPACES = re.compile(r"[^\S\n]*")
_GAP = re.compile(r"[ \t]{0,64}")
_WORD = re.compile(rf"[{NAME_CHARS}.-]{{0,128}}")
_FIELD = re.compile(rf"[{NAME_CHARS}]{{0,128}}")
_DIGITS = re.compile(r"[0-9]{0,10}")
_NUMERAL = re.compile(r"[+-]?(?:[\w.](?:(?<=[eE])[+-])?){0,400}")
_TASK_NUMBER = re.compile(NUMBER)
_WHOLE_NUMBER = re.compile(r"[+-]?(?:[0-9_]+|0[xob]\w+)")
_PLAIN_TEXT = re.compile(r"""[^()\n"'“‘]*""")
_CONSTANTS = {"True": True, "true": True, "False": False, "false": False, "None": None, "null": None}


@dataclass(slots=True)
class Arguments:
    """A call's arguments as they were written: by position, and by name."""

    positional: list[Any] = field(default_factory=list)
    keywords: dict[str, Any] = field(default_factory=dict)
    has_escapes: bool = field(default=False, compare=False, repr=False)
    """Whether escapes in its strings may have to be undone. Journal format 1 never did that."""

    def by_name(self, tool: AnyTool) -> dict[str, Any]:
        named = by_name(tool.parameters, self.positional, self.keywords)
        if not self.has_escapes:
            return named
        return {name: with_backslashes(tool, name, value) for name, value in named.items()}


@dataclass(frozen=True, slots=True)
class EachOf:
    """An `each(...)` argument, which makes one call for every item."""

    items: Any


class ArgumentReader:
    """The reader of one call's arguments. After a syntax error, it finds where reading can go on.

    Args:
        interrupts: Tells, at the start of a line, whether that line ends an unclosed call.
        references: Whether `$1` and `each()` mean anything.
        is_strict: Whether to refuse `each()` and `//`, which are left to the reader of expressions.
    """

    __slots__ = (
        "_in",
        "_interrupts",
        "_is_strict",
        "_open_parens",
        "_quote_ended",
        "_references",
        "has_comment",
        "interrupted",
        "strings",
    )

    def __init__(
        self,
        scanner: Scanner,
        interrupts: Callable[[], Reading[object]] | None,
        *,
        references: bool,
        is_strict: bool = False,
    ) -> None:
        self._in, self._interrupts, self._references = scanner, interrupts, references
        self._is_strict, self.has_comment = is_strict, False
        self._open_parens = 0
        self._quote_ended = -1
        self.interrupted = False
        """Whether the cursor stands at the start of a line that ended the call."""
        self.strings: list[str] = []

    def arguments(self) -> Reading[Arguments]:
        """Read from just after a call's opening parenthesis, through its closing one."""
        self._open_parens = 1
        found = Arguments(has_escapes=not self._in.is_format_1)
        while (char := (yield from self._blank())) != ")":
            if char.isalpha() or char.isidentifier():
                keyword, value = yield from self._keyword_or_value()
            else:
                keyword, value = None, (yield from self._value(char, 0))
            if keyword in found.keywords:
                raise BadSyntax(f"bad syntax: {keyword} is given twice")
            if keyword is not None:
                found.keywords[keyword] = value
            elif found.keywords:
                raise BadSyntax("bad syntax: an argument without a name follows one with a name")
            else:
                found.positional.append(value)
            if self._in.next == ")" or not (yield from self._comma_or(")")):
                break
        self._in.advance()
        return found

    def value(self, depth: int = 0) -> Reading[Any]:
        return (yield from self._value((yield from self._blank()), depth))

    def recover(self, *, to_line_end: bool = False) -> Reading[None]:
        """Pass the rest of a broken call, without ever going back.

        It ends at its closing parenthesis or, given `to_line_end`, with the first line that leaves none open.
        """
        if self._in.offset == self._quote_ended:
            return  # the error follows a string, whose quotes may be mismatched, so skip nothing by them
        while (self._open_parens > 0 or to_line_end) and not self.interrupted:
            char = yield from self._in.skip(_PLAIN_TEXT)
            if not char or (char == "\n" and self._open_parens <= 0):
                return
            if char in QUOTES and not (char == "'" and self._in.previous.isalnum()):
                yield from self._string_body()
            elif char == "\n":
                yield from self._next_line()
            else:
                self._in.advance()
                self._open_parens += (char == "(") - (char == ")")

    def _keyword_or_value(self) -> Reading[tuple[str | None, Any]]:
        start = self._in.offset
        word = (yield from self._in.take(_WORD)).group()
        yield from self._in.take(_GAP)
        if self._in.next == "=":
            self._in.advance()
            return word, (yield from self.value())
        self._in.rewind(start)
        return None, (yield from self.value())

    def _value(self, char: str, depth: int) -> Reading[Any]:
        if char in QUOTES:
            return (yield from self._string())
        if char == "$" and self._references:
            return (yield from self._reference())
        if char and char in "+-.0123456789":
            return _number((yield from self._in.take(_NUMERAL)).group())
        if char and char in "[({":
            if depth >= MAX_NESTING:
                raise BadSyntax(f"bad syntax: values are nested more than {MAX_NESTING} deep")
            self._in.advance()
            return (yield from self._collection(char, depth + 1))
        if not char.isalpha():
            raise _unexpected(char, "a value")
        word = (yield from self._in.take(_WORD)).group()
        if word in _CONSTANTS:
            return _CONSTANTS[word]
        following = self._in.next
        if word in ("r", "R") and following in QUOTES:
            return (yield from self._string(raw=True))
        if word == "each" and following == "(" and self._references and not (depth or self._is_strict):
            return EachOf((yield from self._value("(", depth)))
        if word == "each" and following == "(" and self._references:
            raise BadSyntax("bad syntax: each() must be a whole argument")
        raise BadSyntax(f"bad syntax: {word!r} is not a value; put text in quotes, and write no code")

    def _collection(self, opener: str, depth: int) -> Reading[Any]:
        closer = {"[": "]", "(": ")", "{": "}"}[opener]
        self._open_parens += opener == "("
        items: list[Any] = []
        pairs, had_comma = {}, False
        while (char := (yield from self._blank())) != closer:
            item = yield from self._value(char, depth)
            if opener == "{" and not items and (yield from self._blank()) == ":":
                if isinstance(item, list | Mapping):
                    raise BadSyntax("bad syntax: a key must be text or a number")
                self._in.advance()
                pairs[item] = yield from self.value(depth)
            elif pairs:
                raise _unexpected((yield from self._blank()), "':'")
            else:
                items.append(item)
            had_comma |= yield from self._comma_or(closer)
        self._in.advance()
        self._open_parens -= opener == "("
        if opener == "(" and len(items) == 1 and not had_comma:
            return items[0]
        return pairs if opener == "{" and not items else items  # tuples and sets become lists, as in JSON

    def _reference(self) -> Reading[Ref]:
        self._in.advance()
        if braced := (yield from self._in.peek()) == "{":
            self._in.advance()
        number = (yield from self._in.take(_DIGITS)).group()
        if not _TASK_NUMBER.fullmatch(number):
            raise BadSyntax("bad syntax: $ must be followed by a task's number")
        path: list[str | int] = []
        while (char := (yield from self._in.peek())) and (char in ".[" or (braced and char == "}")):
            self._in.advance()
            if char == "}":
                braced = False
            else:
                path.append((yield from self._field() if char == "." else self._index()))
            if len(path) > MAX_NESTING:
                raise BadSyntax(f"bad syntax: a path has more than {MAX_NESTING} steps")
        if braced:
            raise _unexpected(char, "'}'")
        return Ref(int(number), tuple(path))

    def _field(self) -> Reading[str | int]:
        name = (yield from self._in.take(_FIELD)).group()
        if not name or name[0].isdigit():
            raise BadSyntax("bad syntax: a field's name must follow the dot; put money in quotes")
        return name

    def _index(self) -> Reading[str | int]:
        char = yield from self._blank()
        key = unescape(self._spelled_out((yield from self._closed_string()))) if char in QUOTES else None
        index = _number((yield from self._in.take(_NUMERAL)).group() or char) if key is None else key
        if isinstance(index, float) or (yield from self._blank()) != "]":
            raise BadSyntax("bad syntax: brackets after a reference hold one whole number or one quoted key")
        self._in.advance()
        return index

    def _string(self, *, raw: bool = False) -> Reading[Any]:
        body = yield from self._closed_string()
        try:
            body, raw = self._spelled_out(body, raw=raw), raw and self._in.is_format_1
            if not self._references:
                return body if raw else unescape(body)
            return with_references(body, raw=raw, is_strict=self._is_strict)
        except BadSyntax:
            self._quote_ended = -1  # the fault is within the string, so its quotes are sound
            raise

    def _spelled_out(self, body: str, *, raw: bool = False) -> str:
        return body if self._in.is_format_1 else spell_out(body, raw=raw, has_references=self._references)

    def _closed_string(self) -> Reading[str]:
        if not (yield from self._string_body()):
            raise BadSyntax("cut off: the reply ended inside a string")
        self._quote_ended = self._in.offset
        return self.strings[-1]

    def _string_body(self) -> Reading[bool]:
        body, closed = yield from read_quoted(self._in)
        self.strings.append(body)
        return closed

    def _comma_or(self, closer: str) -> Reading[bool]:
        if (char := (yield from self._blank())) == ",":
            self._in.advance()
        elif char != closer:
            raise _unexpected(char, f"',' or '{closer}'")
        return char == ","

    def _blank(self) -> Reading[str]:
        """Pass spaces, line breaks and comments, and peek at what follows."""
        if (char := self._in.next) not in "#/" and not char.isspace():  # "" is in every string
            return char
        while True:
            char = yield from self._in.skip(_SPACES)
            if char == "#" or (
                char == "/" and not self._is_strict and (yield from self._in.take_word(["//"]))
            ):
                self.has_comment = True
                yield from self._in.skip(LINE)
            elif char != "\n":
                return char
            elif not (yield from self._next_line()):
                raise BadSyntax("bad syntax: the call was never closed")

    def _next_line(self) -> Reading[bool]:
        """Pass a line break, and tell whether the call goes on."""
        self._in.advance()
        yield from self._in.skip(_SPACES)
        self.interrupted = self._interrupts is not None and (
            yield from self._in.lookahead(self._interrupts())
        )
        return not self.interrupted


def _number(text: str) -> int | float:
    try:
        number = int(text, 0) if _WHOLE_NUMBER.fullmatch(text) else float(text)
    except ValueError:
        number = math.nan
    if isinstance(number, float) and not math.isfinite(number):
        raise BadSyntax(f"bad syntax: {text[:40]!r} is not a number; put text in quotes")
    return number


def _unexpected(char: str, wanted: str) -> BadSyntax:
    if not char:
        return BadSyntax("cut off: the reply ended inside the call")
    return BadSyntax(f"bad syntax: expected {wanted} but found {char!r}")
