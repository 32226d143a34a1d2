"""The text of a `finish("...")`, piece by piece as it is written, so that the answer can stream."""

import ast
import re
from collections.abc import Callable, Collection

from fanjoin.planners.language.backslashes import literal_backslashes
from fanjoin.planners.language.expressions import ExpressionReader
from fanjoin.planners.language.scanner import Reading, Scanner, fold
from fanjoin.planners.language.statements import AnswerPiece
from fanjoin.planners.language.strings import (
    QUOTES,
    BadSyntax,
    Template,
    read_opening_quote,
    unescape,
    within_text,
)

_LEAD_IN = re.compile(r"\s{0,64}(?P<f>[fF]?)")
_GAP = re.compile(r"\s{0,64}")
_TEXT = re.compile(r"""[^"'”’＂＇\\{}$]*""")
# Each takes all that could belong to an escape or a reference, and perhaps a little more.
_ESCAPE = re.compile(
    r"\\(?:u[0-9a-fA-F]{0,4}(?:(?<=[dD][89abAB]..)\\(?:u[0-9a-fA-F]{0,4})?)?|[xU0-7][0-9a-fA-F]{0,8}|.)?",
    re.DOTALL,
)
_REST_OF_WORD = re.compile(r"[a-z]{0,16}\{?")
_CONTEXT_CHARS = 64
_DOLLAR = re.compile(r"\$(?:\{(?:[0-9][^{}\n]{0,256}\}?)?|[0-9]{1,10}(?:[.,][0-9]{0,2})?)?")


def preview_answer(
    scanner: Scanner, tool_names: Collection[str], give: Callable[[AnswerPiece], None]
) -> Reading[None]:
    """Read from just after `finish(`, and leave the cursor there. The pieces may stop short of the end."""
    start = scanner.offset
    is_formatted = bool((yield from scanner.take(_LEAD_IN))["f"])
    if scanner.next in QUOTES:
        closer = fold((yield from read_opening_quote(scanner)))
        text_start = scanner.offset
        # A whole string such as "$1.kg" is a value with its type, and no text.
        is_text = is_formatted or (yield from scanner.peek()) != "$" or (yield from scanner.comes("${"))
        while is_text and not (yield from scanner.take_word([closer])):
            try:
                piece = yield from _piece(scanner, tool_names, is_formatted, text_start)
            except BadSyntax:
                piece = None
            if piece is None:
                break
            give(AnswerPiece(piece))
        else:
            yield from scanner.take(_GAP)
            if scanner.next.isalpha():  # a condition follows, so the text may not be the answer after all
                give(AnswerPiece(None))
    scanner.rewind(start)


def _piece(
    scanner: Scanner, tool_names: Collection[str], is_formatted: bool, text_start: int
) -> Reading[str | Template | ast.expr | None]:
    if text := (yield from scanner.piece(_TEXT)):
        return text
    if is_formatted and (doubled := (yield from scanner.take_word(["{{", "}}"]))):
        return doubled[0]
    if is_formatted and (field := (yield from ExpressionReader(scanner, None, tool_names).field())):
        return field
    start, char = scanner.offset, scanner.next
    if char not in ("\\", "$"):
        return scanner.advance() if char else None
    if char == "$" and is_formatted and (yield from scanner.comes("${")):
        return scanner.advance()
    yield from scanner.take(_ESCAPE if char == "\\" else _DOLLAR)
    written = scanner.since(start)
    if char == "\\":
        if (yield from _stands_for_itself(scanner, text_start, start)):
            return written
        return None if written == "\\N" else "$" if written == "\\$" else unescape(written)
    return within_text(written)


def _stands_for_itself(scanner: Scanner, text_start: int, backslash: int) -> Reading[bool]:
    """A guess from the text around it. If the whole string says otherwise, the answer is streamed anew."""
    start, end = max(text_start, backslash - _CONTEXT_CHARS), scanner.offset
    if scanner.previous.isalpha():
        yield from scanner.take(_REST_OF_WORD)
    around = scanner.since(start)
    scanner.rewind(end)
    return backslash - start in literal_backslashes(around)
