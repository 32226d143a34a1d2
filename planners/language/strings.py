"""Strings: their quotes and escapes, and the references and money within them."""

import re
import unicodedata
from dataclasses import dataclass

from fanjoin.planners.language.identifiers import NAME_CHARS, NAME_START
from fanjoin.planners.language.scanner import Reading, Scanner

MAX_NESTING = 64

QUOTES = {'"': '"', "'": "'", "“": "”", "‘": "’", "＂": "＂", "＇": "＇"}
_UNTIL = {closer: re.compile(rf"[^{closer}\\\r\n]*") for closer in QUOTES.values()}

NUMBER = r"(?:0|[1-9][0-9]{0,8})"
_NOT_MONEY = r"(?![0-9]|\.[0-9]|,[0-9]{2})"
_INDEX = r"""\[ *+(?:-?[0-9]{1,9}|"[^"]{0,256}"|'[^']{0,256}') *+\]"""
_STEP = rf"\.{NAME_START}[{NAME_CHARS}-]*+|{_INDEX}"
_PATH = rf"(?:{_STEP}){{0,{MAX_NESTING}}}"

_STEPS = re.compile(_STEP)
_WHOLE = re.compile(rf"\$(?P<number>{NUMBER})(?P<path>{_PATH})")
_BARE = re.compile(rf"\$({NUMBER}){_NOT_MONEY}")
_EMBEDDED = re.compile(
    rf"\$\{{ *(?P<braced>{NUMBER})(?P<path>{_PATH}) *\}}|{_BARE.pattern}|(?P<broken>\$\{{[0-9])"
)

_ESCAPE = re.compile(
    r"\\(?:u(?P<high>[dD][89abAB][0-9a-fA-F]{2})\\u(?P<low>[dD][c-fC-F][0-9a-fA-F]{2})"
    r"|(?P<hex>x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8})"
    r"|(?P<octal>[0-7]{1,3})|N\{(?P<name>[\w -]{1,100})\}|(?P<char>\r\n|.))",
    re.DOTALL,
)
_SIMPLE_ESCAPES = dict(zip("abfnrtv\\'\"", "\a\b\f\n\r\t\v\\'\"", strict=True)) | {"\n": "", "\r\n": ""}


class BadSyntax(Exception):
    """A syntax error in a model's reply. Its message is written for the model."""


@dataclass(slots=True, unsafe_hash=True)  # never changed, but a frozen one is slow to make
class Ref:
    """A reference to a task's result, such as `$1` or `$1.name[0]`."""

    number: int
    path: tuple[str | int, ...] = ()
    unbraced: bool = False
    """Written in a string as `$1`, which could also be money."""


@dataclass(frozen=True, slots=True)
class Template:
    """A string that holds references."""

    parts: tuple[str | Ref, ...]
    text: str
    is_strict: bool = False
    """Whether it marks some references with braces, so that a bare `$1` may as well be money."""


def read_opening_quote(scanner: Scanner) -> Reading[str]:
    """Pass the quote at the cursor, and give the one that will close it."""
    opener = scanner.advance()
    is_triple = (
        opener in "\"'"
        and (scanner.next or (yield from scanner.peek())) == opener
        and (yield from scanner.take_word([opener * 2]))
    )
    return opener * 3 if is_triple else QUOTES[opener]


def read_quoted(scanner: Scanner, *, multiline: bool = True) -> Reading[tuple[str, bool]]:
    """Give the body of the string at the cursor, as it was written, and whether it was closed."""
    closer = yield from read_opening_quote(scanner)
    pieces = []
    while True:
        while piece := (yield from scanner.piece(_UNTIL[closer[0]])):
            pieces.append(piece)
        if not (char := scanner.next) or (char == "\n" and not multiline and len(closer) == 1):
            return "".join(pieces), False
        if len(closer) == 3 and (yield from scanner.take_word([closer])):
            return "".join(pieces), True
        if (char := scanner.advance()) == closer:
            return "".join(pieces), True
        pieces.append(char)
        if char == "\\" and (yield from scanner.peek()):
            pieces.append(scanner.advance())


def unescape(body: str) -> str:
    return _ESCAPE.sub(_escaped, body) if "\\" in body else body


def with_references(body: str, *, raw: bool = False, is_strict: bool = False) -> str | Template:
    """Read a string of a plan."""
    if "$" not in body:
        return body if raw else unescape(body)
    segments = [each if raw else unescape(each) for each in _split_at_escaped_dollars(body)]
    text = "$".join(segments)
    if len(segments) == 1 and (whole := _WHOLE.fullmatch(text)):
        return Template((Ref(int(whole["number"]), _path(whole["path"]), unbraced=True),), text)
    parts: list[str | Ref] = []
    for segment in segments:
        parts += ["$", *_split_at_references(segment)]
    parts = [part for part in parts[1:] if part != ""]
    if not (references := [part for part in parts if isinstance(part, Ref)]):
        return text
    return Template(tuple(parts), text, is_strict and not all(each.unbraced for each in references))


def within_text(body: str) -> str | Template:
    """Read a part of a longer string. A reference in it is always filled in as text."""
    found = with_references(f" {body}")
    if isinstance(found, str):
        return found[1:]
    first, *rest = found.parts
    return Template((str(first)[1:], *rest), found.text[1:])


def dollar_amounts(text: str) -> set[int]:
    """The sums of money in `text` that read like references."""
    return set(map(int, _BARE.findall(text)))


def _split_at_escaped_dollars(body: str) -> list[str]:
    segments, start = [], 0
    for escape in re.finditer(r"\\.", body, re.DOTALL):
        if escape.group() == "\\$":
            segments.append(body[start : escape.start()])
            start = escape.end()
    return [*segments, body[start:]]


def _split_at_references(text: str) -> list[str | Ref]:
    parts: list[str | Ref] = []
    start = 0
    for found in _EMBEDDED.finditer(text):
        if found["broken"]:
            written = text[found.start() : found.start() + 30]
            raise BadSyntax(
                f"bad reference at {written!r}: write ${{1}} or ${{1.field}}, or \\$ for a dollar sign"
            )
        if found["braced"]:
            ref = Ref(int(found["braced"]), _path(found["path"]))
        else:
            ref = Ref(int(found.group()[1:]), unbraced=True)
        parts += [text[start : found.start()], ref]
        start = found.end()
    return [*parts, text[start:]]


def _path(text: str) -> tuple[str | int, ...]:
    return tuple(map(_key, _STEPS.findall(text)))


def _key(step: str) -> str | int:
    if step.startswith("."):
        return step[1:]
    index = step[1:-1].strip()
    return index[1:-1] if index[0] in "\"'" else int(index)


def _escaped(escape: re.Match[str]) -> str:
    try:
        if escape["high"]:  # how JSON writes an emoji
            return bytes.fromhex(escape["high"] + escape["low"]).decode("utf-16-be")
        if escape["hex"]:
            return chr(int(escape["hex"][1:], 16)).encode().decode()  # half a surrogate pair fails here
        if escape["octal"]:
            return chr(int(escape["octal"], 8))
        if escape["name"]:
            return unicodedata.lookup(escape["name"])
    except (KeyError, ValueError, OverflowError):
        return escape.group()
    return _SIMPLE_ESCAPES.get(escape["char"], escape.group())
