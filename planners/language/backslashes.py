r"""Telling the backslashes that a model means as they stand from those that begin an escape.

Models write Windows paths, regular expressions and LaTeX without doubling their backslashes. Read as Python
or JSON, "C:\temp\new" would hold a tab and a line break. So each string is first searched for signs of this:
the root of a path, an escape that does not exist or that nobody means (\d, \b), or a command such as \times.
A string without any keeps all its escapes. One that could be read either way is refused.
"""

import re
from collections.abc import Sequence
from itertools import accumulate

from fanjoin.planners.language.strings import BadSyntax

_UNCLEAR = (
    "unclear backslashes in {}: double each one that stands for itself, as in a path, "
    "and put a space before a \\n or \\t that is a line break or a tab"
)

# The patterns below see each doubled backslash as this, so any backslash that they find is a single one.
_PAIR = "\x01\x01"

_UNICODE = r"u[0-9a-fA-F]{4}"
_NO_ESCAPE = re.compile(
    rf"""\\(?! [ntr"'/\r\n] | [av](?![a-z]) | f(?![a-z]{{2}}) | \$(?![\[(\\?]) | (?:[0-7]{{3}}|0)(?![0-9])
             | (?<![a-zA-Z]{{3}}\\)b(?![a-zA-Z]{{2}}|[a-zA-Z]\\b|[(\[][\w?]|[0-9]{{3}})
             | {_UNICODE} | x[0-9a-fA-F]{{2}} | U[0-9a-fA-F]{{8}} | N\{{ )""",
    re.VERBOSE,
)
_COMMAND = re.compile(
    r"""\\(?: (?:text[a-z]*|tag|ref|tfrac|tbinom|title)\{ | nabla | notin | nonumber | noindent | nolimits
            | new(?:line|page|command) | n[lg]eq | nmid | nexists | times | theta | tilde | triangle
            | therefore | tableofcontents | rho | right | rangle | rceil | rfloor | r[vV]ert )""",
    re.VERBOSE,
)
# These could as well be a line break or a tab and then a short name, as in a program.
_SHORT = r"\\(?:neq?|neg|not|nu|tanh?|tau|top?|rm)(?![^\W_]|\.)"
_SHORT_COMMAND = re.compile(_SHORT)
_SURE_SHORT_COMMAND = re.compile(rf"(?<![^ $({{^_=]){_SHORT}(?<!\\ne)|{_SHORT}(?=\$| [\w\\]+\$)")
_LONG_WORD = re.compile(r"\\[a-zA-Z]{2}")

_EXTENSION = r"\.[a-zA-Z]\w{0,4}\b"
_LIKE_ESCAPES = r"(?:\\[ntr][\w-]++)++"
# "Plan B:\nwait" and "if x:\n\tpass" are no paths.
_ROOT = re.compile(
    rf"""(?<![\w\\]) (?: [A-Za-z]: (?=\\(?![ntr"'/\r\n]|\$[0-9]|{_UNICODE}))
                       | [A-Za-z]: (?={_LIKE_ESCAPES}\\(?!{_UNICODE})[^\Wntr])
                       | [C-PR-Z]: (?={_LIKE_ESCAPES}{_EXTENSION}(?![\\\w]))
                       | [C-PR-Z]: (?=\\[tr][a-z])
                       | (?:%\w{{2,64}}%|HK[A-Z_]{{2,32}}) (?=\\\w) )
      | \A (?:[C-PR-Zc-h]:|\.\.?|~) (?=\\[ntr][a-z]|\\(?!{_UNICODE})[^\Wntr])
      | (?<![^\s"'(=]) (?P<host>{_PAIR}(?:[?.]|[\w.-]{{2,255}}+)) (?=\\(?:[ntr][a-z]|[^\Wntr]))""",
    re.VERBOSE,
)
_BREAK = re.compile(r"\\n")
_SURE_BREAK = re.compile(r"\\n(?=[A-Z])")
_BREAK_IN_PATH = re.compile(r"""\\n(?![a-z0-9_])|(?:[\s.,;!?"']\)?|\\n|\.[a-zA-Z]\w{0,4})\\n""")
_FOLDER = re.compile(r"\\n[a-z][\w-]{1,255}+(?=\\)")
_HALF_DOUBLED_PATH = re.compile(rf"\A[A-Za-z]:(?:{_PAIR}[\w-]++)++\\[ntr][a-z]\S*\Z")
_PERHAPS_PATH = re.compile(
    rf"""\A[\w-]++{_LIKE_ESCAPES}(?!\.(?:com|org|net|edu|gov|io)\Z){_EXTENSION}\Z
       | \b[a-z]{{1,32}}\ [C-H]:\\n[a-z]""",
    re.VERBOSE,
)
_AMBIGUOUS_PAIR = re.compile(rf"{_PAIR}(?!\s)")  # before a space, it ends a row in LaTeX
_BACKSLASH = re.compile(r"""[\\\x01](?<!\\(?=["']))""")
_IN_PAIR = re.compile("\x01")
_CODE_POINT = re.compile(rf"\\{_UNICODE}")
_SPACE = re.compile(r"\s")
_REFERENCE = re.compile(r"\$[0-9{]")
_AS_ESCAPES = str.maketrans({"\b": r"\b", "\f": r"\f", "\t": r"\t", "\r": r"\r"})
_LOST_ESCAPE = re.compile(r"[\b\f\t\r]|\A[A-Za-z]:\n")


def spell_out(body: str, *, raw: bool = False, has_references: bool = False, is_native: bool = False) -> str:
    """The body of a string, with each backslash doubled that stands for itself. Raises `BadSyntax`.

    Models seldom get the JSON of a native call wrong, so one that `is_native` has the benefit of the doubt.
    """
    if is_native and not (
        _ROOT.search(text := _masked(body)) or _HALF_DOUBLED_PATH.match(text) or _signs(text)
    ):
        return body
    if "\\" in body:
        return spell_out_parts([body], raw=raw, has_references=has_references)[0]
    if raw or not _LOST_ESCAPE.search(body):
        return body
    # A plan within JSON has been decoded once already, which made control characters of its escapes.
    written = body.translate(_AS_ESCAPES)
    if _ROOT.match(path := written.replace("\n", r"\n")):
        written = path
    return spell_out(written, has_references=has_references) if literal_backslashes(written) else body


def spell_out_parts(parts: Sequence[str], *, raw: bool, has_references: bool) -> list[str]:
    """`spell_out` for the texts around the fields of an f-string, which are judged together."""
    body = "_".join(parts)
    if "\\" not in body:
        return list(parts)
    chars = list(body)
    # In a path, a reference may follow a backslash. Elsewhere, that marks a plain dollar sign.
    keeps_dollars = has_references and not _ROOT.search(_masked(body))
    for at in [at for at, char in enumerate(body) if char == "\\"] if raw else literal_backslashes(body):
        chars[at] = "\\" * (3 if keeps_dollars and _REFERENCE.match(body, at + 1) else 2)
    starts = accumulate((len(part) + 1 for part in parts), initial=0)
    return ["".join(chars[start : start + len(part)]) for start, part in zip(starts, parts, strict=False)]


def literal_backslashes(body: str) -> set[int]:
    """The offsets of those that stand for themselves. Raises `BadSyntax`."""
    text = _masked(body)
    is_one_word = not _SPACE.search(text)
    if root := _ROOT.search(text):
        has_other_pairs = text.count(_PAIR) > bool(root["host"])
        if has_other_pairs and root["host"] and not _signs(text):  # such as "\\item\nnext \\item"
            return set()
        if has_other_pairs or "\\n" in text[: root.start()] or _BREAK_IN_PATH.search(text, root.start()):
            raise _unclear(body, root.start())
        return _offsets(_BACKSLASH, text)
    if not (signs := _signs(text)):
        if doubtful := _HALF_DOUBLED_PATH.match(text) or _PERHAPS_PATH.search(text):
            raise _unclear(body, doubtful.start())
        return set()
    if pair := _AMBIGUOUS_PAIR.search(text):
        raise _unclear(body, pair.start())
    if not _offsets(_SURE_BREAK if is_one_word else _BREAK, text) - signs:
        return _offsets(_BACKSLASH, text) - (set() if is_one_word else _offsets(_CODE_POINT, text))
    for folder in _FOLDER.finditer(text):
        if folder.start() not in signs and folder.end() in signs:
            raise _unclear(body, folder.start())
    return signs | _offsets(_IN_PAIR, text)  # lines of prose or code, with a formula among them


def _signs(text: str) -> set[int]:
    """The offsets of the backslashes that cannot be meant as escapes."""
    signs = _offsets(_NO_ESCAPE, text) | _offsets(_COMMAND, text)
    is_latex = any(_LONG_WORD.match(text, at) for at in signs)
    return signs | _offsets(_SHORT_COMMAND if is_latex else _SURE_SHORT_COMMAND, text)


def _masked(body: str) -> str:
    return body.replace("\x01", "?").replace("\\\\", _PAIR)


def _offsets(pattern: re.Pattern[str], text: str) -> set[int]:
    return {found.start() for found in pattern.finditer(text)}


def _unclear(body: str, at: int) -> BadSyntax:
    return BadSyntax(_UNCLEAR.format(body[max(at - 20, 0) : at + 40]))
